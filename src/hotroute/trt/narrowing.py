"""Casts at an engine's boundary, which fail the run where a value does not fit."""

import numpy as np
from numpy.typing import ArrayLike
from onnx import TensorProto, numpy_helper

from hotroute.core.tensors import FLOAT16, FLOAT32, FLOAT64, INT64, DType, is_float
from hotroute.plan.intrinsics import HALF_OVERFLOW
from hotroute.trt.writer import Writer

CHECKING_OPSET = 9
"""The first that compares integers."""


def is_checked(source: DType, target: DType) -> bool:
    return (target == FLOAT16 or target.kind in "iu") and not np.can_cast(source, target)


def checked_cast(w: Writer, value: str, source: DType, target: DType, layer: str, device: str) -> str:
    """ONNX cannot assert, so each value is multiplied by a 1 from a table, which a misfit indexes out of range."""
    if not is_checked(source, target):
        return w.cast(value, source, target)
    wide = FLOAT64 if source == FLOAT64 else FLOAT32 if is_float(source) or is_float(target) else INT64
    value = w.cast(value, source, wide)
    index = w.op("Cast", _misfits(w, value, wide, target), to=TensorProto.INT32)
    if device == "cpu":  # A lookup for each value is slow there, and a sum is on a GPU.
        index = w.op("ReduceSum", index, keepdims=0)
    table = _constant(w, [1], wide)
    w.begin(f"{layer}: a value does not fit in {target}")
    one = w.op("Gather", table, index)
    w.begin(layer)
    return w.cast(w.op("Mul", value, one), wide, target)


def _misfits(w: Writer, value: str, dtype: DType, target: DType) -> str:
    if target == FLOAT16:
        size, most = w.op("Abs", value), np.nextafter(dtype.type(HALF_OVERFLOW), dtype.type(0))
        is_large = w.op("Greater", size, _constant(w, most, dtype))
        return w.op("And", is_large, w.op("Less", size, _constant(w, np.inf, dtype)))
    least, most = np.iinfo(target).min, np.iinfo(target).max
    below = least - max(1, int(np.spacing(dtype.type(-least))) if is_float(dtype) else 1)
    is_above = w.op("Greater", value, _constant(w, below, dtype))
    return w.op("Not", w.op("And", is_above, w.op("Less", value, _constant(w, most + 1, dtype))))


def _constant(w: Writer, values: ArrayLike, dtype: DType) -> str:
    """A node, since an initializer would be a weight, which a stripped plan leaves out."""
    return w.op("Constant", value=numpy_helper.from_array(np.array(values, dtype)))
