"""ONNX Runtime's `ReduceMax` and `ReduceMin` pass over a NaN, depending on where it lies. ONNX's are NumPy's."""

import re

import onnx

from hotroute.core.tensors import FLOAT16, is_float
from hotroute.model.ort.dataflow import attributes_of
from hotroute.model.ort.departures.scope import Scope
from hotroute.model.ort.departures.writer import Writer

_OWN_NAME = re.compile(r"(^|/)hotroute[./]")
"""The reductions that calibration and quantization add have a sum beside them, which shows a NaN."""


def keeping_nan(w: Writer) -> str | None:
    """`ReduceL1` is NaN just where the result should be. It is slow, so it runs only if the whole sum is NaN."""
    x = w.input(0)
    if _OWN_NAME.search(w.node.output[0]) or _only_shifts_a_softmax(w.node, w.scope) or not is_float(w.dtype()):
        return None
    if (source := w.scope.producer(x)) and source.op_type == "DequantizeLinear":
        return None

    def exact() -> str:
        positive = w("Add", w("Abs", w.again(operator="ReduceL1")), w.constant(1, w.dtype()))
        return w("Sub", w.again(), w("Div", w.constant(0, w.dtype()), positive))

    # ONNX Runtime carries float16 in float32 but rounds it at an `If`, after which a peak would equal no element.
    if w.opset < 9 or w.dtype() == FLOAT16:
        return exact()
    return w.choose(w("IsNaN", w("ReduceSum", x, keepdims=0)), exact, w.again)


def _only_shifts_a_softmax(peak: onnx.NodeProto, scope: Scope) -> bool:
    """In e / sum(e), where e = exp(x - peak(x)), a NaN spreads over its row whatever the peak is."""

    def readers(node: onnx.NodeProto, *operators: str) -> list[onnx.NodeProto]:
        found = sorted(scope.readers(node.output[0]), key=lambda reader: reader.op_type)
        return found if tuple(reader.op_type for reader in found) == operators else []

    def axes(node: onnx.NodeProto) -> list[int] | None:
        """None unless they are known and kept."""
        attributes = attributes_of(node)
        if not attributes.get("keepdims", 1):
            return None
        if "axes" in attributes:
            return list(attributes["axes"])
        given = scope.elements(node.input[1]) if node.input[1:] else None
        return given.tolist() if given is not None and given.size else None

    shift = readers(peak, "Sub")
    if not shift or shift[0].input[0] != peak.input[0] or axes(peak) is None:
        return False
    if softmax := readers(shift[0], "Softmax") or readers(shift[0], "LogSoftmax"):
        return axes(peak) == [attributes_of(softmax[0]).get("axis", -1 if scope.opset >= 13 else 1)]
    exp = readers(shift[0], "Exp")
    if not (users := exp and readers(exp[0], "Div", "ReduceSum")):
        return False
    quotient, total = users
    return readers(total, "Div") == [quotient] and axes(peak) == axes(total)
