"""TensorRT's plain values: element types, dimensions, weights and blocks of bytes."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterable
from numbers import Integral
from typing import Any, ClassVar, Self

import numpy as np

from hotroute.core.errors import Error
from hotroute.core.tensors import Array, DType
from hotroute.trt.surface import Choice, Interface


class DataType(Choice):
    FLOAT = 0
    HALF = 1
    INT8 = 2
    INT32 = 3
    BOOL = 4
    UINT8 = 5
    FP8 = 6
    BF16 = 7
    INT64 = 8

    @property
    def itemsize(self) -> int:
        return numpy_type(self).itemsize


_NAMES = ("float32", "float16", "int8", "int32", "bool", "uint8", "float8_e4m3fn", "bfloat16", "int64")
_NUMPY = {member: np.dtype(name) for member, name in zip(DataType, _NAMES, strict=True)}
_MEMBERS = {dtype: member for member, dtype in _NUMPY.items()}


def numpy_type(dtype: DataType) -> DType:
    return _NUMPY[DataType.of(dtype)]


def data_type(dtype: DType, owner: str) -> DataType:
    if dtype not in _MEMBERS:
        raise Error(f"{owner} has type {dtype}, which TensorRT's API cannot name; use one of {', '.join(_NAMES)}")
    return _MEMBERS[dtype]


def nptype(trt_type: DataType) -> type[np.generic]:
    """The NumPy scalar type. Those for BF16 and FP8 come from ml_dtypes."""
    scalar: type[np.generic] = numpy_type(trt_type).type
    return scalar


def volume(iterable: Iterable[int]) -> int:
    return math.prod(iterable)


class Dims(tuple[int, ...]):
    """A shape, in which -1 is a size that varies. It equals a tuple or a list of the same sizes."""

    MAX_DIMS: ClassVar[int] = 8

    def __new__(cls, shape: Iterable[int] = ()) -> Self:
        try:
            return super().__new__(cls, map(operator.index, shape))
        except TypeError:
            raise Error(f"A shape is a sequence of integers, not {shape!r}") from None

    def __eq__(self, other: object) -> bool:
        return isinstance(other, tuple | list) and tuple(self) == tuple(other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    __hash__ = tuple.__hash__


class _FixedRank(Dims):
    _RANK: ClassVar[int]

    def __new__(cls, *sizes: Any) -> Self:
        dims = super().__new__(cls, sizes[0] if len(sizes) == 1 else sizes)
        if len(dims) != cls._RANK:
            raise Error(f"{cls.__name__} takes {cls._RANK} sizes, not {dims}")
        return dims


class Dims2(_FixedRank):
    _RANK = 2


class DimsHW(Dims2):
    h = property(operator.itemgetter(0))
    w = property(operator.itemgetter(1))


class Dims3(_FixedRank):
    _RANK = 3


class Dims4(_FixedRank):
    _RANK = 4


class Permutation(Dims):
    """Axis `i` of the result is axis `self[i]` of the input."""


class Weights(Interface):
    """A flat view of an array, or with only a type, no weights. The values are read when the network is built."""

    def __init__(self, a: Array | Weights | DataType = DataType.FLOAT) -> None:
        if isinstance(a, DataType):
            a = np.empty(0, numpy_type(a))
        elif isinstance(a, Weights):
            a = a.numpy()
        elif not isinstance(a, np.ndarray):
            raise Error(f"Weights are made from a NumPy array, not {type(a).__name__}")
        self._dtype = data_type(a.dtype, "An array of weights")
        self._values = a.reshape(-1)

    def __len__(self) -> int:
        return self.size

    @property
    def dtype(self) -> DataType:
        return self._dtype

    @property
    def size(self) -> int:
        return self._values.size

    @property
    def nbytes(self) -> int:
        return self._values.nbytes

    def numpy(self) -> Array:
        return self._values


class IHostMemory(Interface, bytes):
    """A serialized engine or timing cache."""

    @property
    def nbytes(self) -> int:
        return len(self)

    @property
    def dtype(self) -> DataType:
        return DataType.INT8


def as_integer(value: Any, setting: str) -> int:
    if not isinstance(value, Integral):
        raise Error(f"its {setting} must be an integer, not {value!r}")
    return int(value)


def as_float(value: Any, setting: str) -> float:
    try:
        return float(value)
    except (TypeError, ValueError):
        raise Error(f"its {setting} must be a number, not {value!r}") from None


def as_bytes(data: Any, what: str) -> bytes:
    try:
        return data if isinstance(data, bytes) else memoryview(data).tobytes()
    except TypeError:
        raise Error(f"{what} must be bytes or a buffer, not {type(data).__name__}; read a file with 'rb'") from None
