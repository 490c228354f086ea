"""ONNX Runtime's `ReduceMax` and `ReduceMin` pass over a NaN, depending on where it lies. ONNX's are NumPy's."""

import re

import onnx

from hotroute.core.tensors import is_float
from hotroute.model.ort.departures.scope import Scope
from hotroute.model.ort.departures.writer import Writer

_OWN_NAME = re.compile(r"(^|/)hotroute[./]")
"""The reductions that calibration and quantization add have a sum beside them, which shows a NaN."""


def keeping_nan(w: Writer) -> str | None:
    """`ReduceL1` is NaN just where the result should be. It is slow, so it runs only if the whole sum is NaN."""
    x, is_max = w.input(0), w.node.op_type == "ReduceMax"
    if _OWN_NAME.search(w.node.output[0]) or _only_shifts_a_softmax(w.node, w.scope) or not is_float(w.dtype()):
        return None
    if (source := w.scope.producer(x)) and source.op_type == "DequantizeLinear":
        return None

    def exact() -> str:
        bound = w("Abs", w.again(operator="ReduceL1"))
        return w("Min", w.again(), bound) if is_max else w("Max", w.again(), w("Neg", bound))

    return exact() if w.opset < 9 else w.choose(w("IsNaN", w("ReduceSum", x, keepdims=0)), exact, w.again)


def _only_shifts_a_softmax(peak: onnx.NodeProto, scope: Scope) -> bool:
    """In e / sum(e), where e = exp(x - peak(x)), a NaN spreads over its row whatever the peak is."""

    def readers(node: onnx.NodeProto, *operators: str) -> list[onnx.NodeProto]:
        found = sorted(scope.readers(node.output[0]), key=lambda reader: reader.op_type)
        return found if tuple(reader.op_type for reader in found) == operators else []

    def axes(node: onnx.NodeProto) -> list[int] | None:
        """None unless they are known and kept."""
        attributes = {attribute.name: attribute for attribute in node.attribute}
        if "keepdims" in attributes and not attributes["keepdims"].i:
            return None
        if "axes" in attributes:
            return list(attributes["axes"].ints)
        given = scope.elements(node.input[1]) if node.input[1:] else None
        return given.tolist() if given is not None and given.size else None

    shift = readers(peak, "Sub")
    exp = shift and readers(shift[0], "Exp")
    if not (users := exp and readers(exp[0], "Div", "ReduceSum")):
        return False
    quotient, total = users
    is_wired = shift[0].input[0] == peak.input[0] and readers(total, "Div") == [quotient]
    return is_wired and axes(peak) is not None and axes(peak) == axes(total)
