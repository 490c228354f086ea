"""Where a window holds only -inf, as under a mask, ONNX Runtime's pools may give the lowest finite number."""

import numpy as np

from hotroute.core.tensors import is_float
from hotroute.model.ort.dataflow import attributes_of
from hotroute.model.ort.departures.pools import dilated
from hotroute.model.ort.departures.scope import Scope
from hotroute.model.ort.departures.writer import Writer

_BOUNDED_BELOW = {"Abs", "DequantizeLinear", "Erf", "Exp", "HardSigmoid", "Relu", "Sigmoid", "Softplus", "Tanh"}
_LAYERS = {
    "Conv",
    "ConvTranspose",
    "Gemm",
    "GroupNormalization",
    "InstanceNormalization",
    "LayerNormalization",
    "MatMul",
}
_ARITHMETIC = {
    "Add",
    "BatchNormalization",
    "Clip",
    "Concat",
    "Elu",
    "Gelu",
    "HardSwish",
    "LeakyRelu",
    "Mish",
    "Mul",
    "PRelu",
}
_MOVEMENT = {"Dropout", "Identity", "LRN", "MaxPool", "Reshape", "Slice", "Split", "Squeeze", "Transpose", "Unsqueeze"}


def maximum(w: Writer) -> str | None:
    """A second pool finds such windows. Its logarithm is -inf there, and 0 elsewhere."""
    x, peaks = w.input(0), dilated(w)
    if not _may_be_masked(x, w.scope) or not is_float(dtype := w.dtype()):
        return peaks
    if not peaks:
        peaks = w.again()
        w.nodes[-1].output.extend(w.node.output[1:])
    present = w.cast(w("Not", w("Less", x, w.constant(np.finfo(dtype).min, dtype))), dtype)
    return w("Sub", peaks, w("Abs", w("Log", dilated(w, present) or w.again(present))))


def _may_be_masked(name: str, scope: Scope) -> bool:
    """False for a layer's result, and what activations make of it. Those pools keep their speed."""
    seen, waiting = set(), [name]
    while waiting:
        if not (name := waiting.pop()) or name in seen:
            continue
        seen.add(name)
        if (constant := scope.elements(name)) is not None:
            if np.isinf(constant).any():
                return True
        elif (node := scope.producer(name)) is None:
            return True
        elif node.op_type in _MOVEMENT:
            waiting.append(node.input[0])
        elif node.op_type == "Pad" and np.isfinite(attributes_of(node).get("value", 0)):
            waiting += [node.input[0], *node.input[2:3]]
        elif node.op_type in _ARITHMETIC:
            waiting += node.input
        elif node.op_type not in _BOUNDED_BELOW | _LAYERS:
            return True
    return False
