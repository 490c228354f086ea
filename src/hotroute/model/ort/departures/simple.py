"""The departures that a changed operand or a few more nodes mend."""

import numpy as np
from onnx import numpy_helper

from hotroute.core.tensors import is_float
from hotroute.model.ort.departures.writer import Writer

_LARGEST = (2**31 - 1, 2**63 - 1)


def bernoulli(w: Writer) -> str:
    """ONNX Runtime runs ONNX's definition of it in other operators, which gives one with probability 1 - p."""
    p = w.input(0)
    below = w("Less", w.again(operator="RandomUniformLike", dtype=None), p)
    return w("Cast", below, to=w.attribute("dtype") or w.scope.type_of(p))


def clip(w: Writer) -> str | None:
    """ONNX Runtime clips an infinity on a side that has no bound. Before opset 11, every side has one."""
    if w.opset < 11 or (w.input(1) and w.input(2)) or not is_float(dtype := w.dtype()):
        return None
    return w.again(w.input(0), w.input(1) or w.constant(-np.inf, dtype), w.input(2) or w.constant(np.inf, dtype))


def dropout(w: Writer) -> str | None:
    """Before opset 12, ONNX Runtime's mask is all zeros. Before opset 10, it has the type of the data."""
    if not 7 <= w.opset < 12 or not any(map(w.scope.readers, w.node.output[1:])):
        return None
    x = w.input(0)
    if w.opset < 10:
        w("Pow", x, w.constant(0, w.dtype()))
    else:
        w("ConstantOfShape", w("Shape", x), value=numpy_helper.from_array(np.array([True])))
    w.nodes[-1].output[0] = w.node.output[1]
    return w("Identity", x)


def one_hot(w: Writer) -> str | None:
    """Before opset 11 a negative index matches no class. ONNX Runtime counts it from the end."""
    if not 9 <= w.opset < 11:
        return None
    negative = w("Less", w.cast(w.input(0), np.int64), w.constant(0))
    return w.again(w("Where", negative, w.constant(_LARGEST[0], w.dtype()), w.input(0)))


def backward_slice(w: Writer) -> str | None:
    """With a negative step, ONNX Runtime takes the largest int32 or int64 as an end that reaches the front."""
    if not w.input(4):
        return None
    ends, steps = w.scope.elements(w.input(2)), w.scope.elements(w.input(4))
    if (steps is not None and (steps > 0).all()) or (ends is not None and not np.isin(ends, _LARGEST).any()):
        return None
    end, step = w.cast(w.input(2), np.int64), w.cast(w.input(4), np.int64)
    is_largest = w("Or", *(w("Equal", end, w.constant(largest)) for largest in _LARGEST))
    misread = w("And", is_largest, w("Less", step, w.constant(0)))
    return w.again(w.input(0), w.input(1), w("Sub", w.input(2), w.cast(misread, w.dtype(2))))
