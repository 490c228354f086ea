"""Element types, and the description of a model's inputs and outputs."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np

from hotroute.core.errors import Error
from hotroute.core.sizes import Shape

Array: TypeAlias = np.ndarray[Any, Any]
DType: TypeAlias = np.dtype[Any]
Feed: TypeAlias = Mapping[str, Array]

BOOL: DType = np.dtype(np.bool_)
INT8: DType = np.dtype(np.int8)
INT32: DType = np.dtype(np.int32)
INT64: DType = np.dtype(np.int64)
FLOAT8: DType = np.dtype(ml_dtypes.float8_e4m3fn)
FLOAT16: DType = np.dtype(np.float16)
BFLOAT16: DType = np.dtype(ml_dtypes.bfloat16)
FLOAT32: DType = np.dtype(np.float32)
FLOAT64: DType = np.dtype(np.float64)

_PIECE = 1 << 18


def is_float(dtype: DType) -> bool:
    return dtype.kind == "f" or dtype in (BFLOAT16, FLOAT8)


def raw_bytes(array: Array) -> Array:
    """The bytes of `array`, without a copy if it is C-contiguous."""
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def pieces(shape: Sequence[int], axis: int) -> list[slice]:
    """Cuts an axis so that each piece fits the processor's cache, where a transposing copy is several times faster."""
    step = max(_PIECE * shape[axis] // max(math.prod(shape), 1), 1)
    return [slice(start, start + step) for start in range(0, shape[axis], step)]


def require_tensors(outputs: Mapping[str, object], refused: str) -> None:
    """On the CPU, an ONNX sequence, map or empty optional comes back as a list, a dict or None."""
    for name, value in outputs.items():
        if not isinstance(value, np.ndarray | np.generic):
            raise Error(f"Output {name!r} is not a tensor, so {refused}; read it from Python")


@dataclass(frozen=True)
class TensorSpec:
    """An input or output. Each axis of an input is an integer or one bare symbol."""

    name: str
    dtype: DType
    shape: Shape
    valid: tuple[int, int] | None = None
    """For an input that indexes a table: the least and greatest value that it may hold."""
    values: Shape | None = None
    """For a small input that decides shapes: each element, as an integer or a bare symbol that the host binds.

    A float is given by its `floats.ordinal`.
    """

    @property
    def sizes(self) -> Shape:
        """All that an input can bind symbols from."""
        return (*self.shape, *(self.values or ()))
