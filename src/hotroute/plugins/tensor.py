"""A tensor as a plugin sees it while an engine is built."""

from __future__ import annotations

import operator
from collections.abc import Iterable
from typing import Any

import numpy as np

from hotroute.core.errors import Error
from hotroute.core.sizes import Dim, Shape, Size, always_le, largest, product
from hotroute.core.tensors import DType


class Tensor:
    """A shape and a NumPy type. In memory it is row-major, and starts at a multiple of 16 bytes.

    A size is an `int`, or if it varies between runs, an expression that supports `+`, `-`, `*`, `//` and `%`.
    """

    def __init__(self, shape: Iterable[Size], dtype: Any) -> None:
        self._shape = tuple(map(as_size, shape))
        self._dtype: DType = np.dtype(dtype)
        if any(always_le(size, -1) for size in self._shape):
            raise Error(f"a tensor cannot have the shape {list(self._shape)}")
        self._assumed: list[tuple[Size, Size]] = []
        """The sizes that `expect` needs to be equal, and that only a run can compare."""

    @property
    def shape(self) -> Shape:
        return self._shape

    @property
    def dtype(self) -> DType:
        return self._dtype

    @property
    def size(self) -> Size:
        """The number of elements."""
        return product(self._shape)

    @property
    def max_shape(self) -> tuple[int, ...]:
        """Integers that no run's shape exceeds. In `tactics` they follow from the profile."""
        return tuple(map(largest, self._shape))

    def expect(self, shape: Iterable[Size | None]) -> None:
        """Refuses any other shape: at once, or for a size that varies, when a run sets it. None accepts any size."""
        wanted = [None if size is None else as_size(size) for size in shape]
        pairs = [(a, b) for a, b in zip(self._shape, wanted, strict=False) if b is not None and a != b]
        if len(wanted) != len(self._shape) or any(isinstance(a - b, int) for a, b in pairs):
            text = ", ".join("any" if size is None else str(size) for size in wanted)
            raise Error(f"expected a tensor of shape [{text}], got {list(self._shape)}")
        self._assumed = [*self._assumed, *pairs]

    def __repr__(self) -> str:
        return f"Tensor({list(self._shape)}, {self._dtype})"


def as_size(value: Any) -> Size:
    try:
        return value if isinstance(value, Dim) else operator.index(value)
    except TypeError:
        raise Error(f"{value!r} is not a size; use integers and tensors' sizes, and divide with //") from None
