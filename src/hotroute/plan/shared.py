"""Stores no weight twice: of a tensor that the kernels' weights hold, the source keeps only what rounding dropped."""

import bisect
import math
import weakref
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import TypeVar

import numpy as np

from hotroute.core.errors import Error
from hotroute.core.tensors import BFLOAT16, FLOAT16, FLOAT32, Array, DType, pieces, raw_bytes
from hotroute.plan.archive import LazyBytes, length_of, read_span
from hotroute.plan.codec import Malformed

T = TypeVar("T")

FLOATS = (FLOAT32, FLOAT16, BFLOAT16)
_BITS, _DIFFERENCE = np.dtype("<i4"), np.dtype("<i2")
_OUTLIER = np.iinfo(_DIFFERENCE).min
_MOST_OUTLIERS = 1 / 4
_MOST_AXES = 32
_CHUNK_BYTES = 64 << 20


@dataclass(frozen=True)
class Shared:
    """A tensor at the byte `start` of the source's weights, and a strided view of `weights.bin` that holds it.

    If the view is rounded, a residue stands in the tensor's place: for each element, an int16 to add to its bits once
    it is widened. Where no int16 will do, that has its least value, and the element's own bits follow all of them.
    """

    start: int
    dtype: DType
    shape: tuple[int, ...]
    place: int
    stored: DType
    strides: tuple[int, ...]
    """In elements."""
    outliers: int | None = None
    """None if there is no residue."""

    @property
    def end(self) -> int:
        return self.start + math.prod(self.shape) * self.dtype.itemsize

    @property
    def view_end(self) -> int:
        last = sum((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True))
        return self.place + (last + 1) * self.stored.itemsize

    @property
    def residue_bytes(self) -> int:
        if self.outliers is None:
            return 0
        return math.prod(self.shape) * _DIFFERENCE.itemsize + self.outliers * _BITS.itemsize

    def each_piece(self, weights: Sequence[Array], work: Callable[[slice, Array], T]) -> list[T]:
        """Gives `work` each run of the tensor's flat indices, with the view's elements there in the tensor's type."""
        flat = read_span(weights, self.place, self.view_end).view(self.stored)
        view = np.lib.stride_tricks.as_strided(flat, self.shape, [n * flat.itemsize for n in self.strides])
        row = math.prod(self.shape[1:])

        def one(rows: slice) -> T:
            with np.errstate(all="ignore"):
                near = view[rows].astype(self.dtype, order="K").ravel()
            return work(slice(rows.start * row, rows.start * row + near.size), near)

        with ThreadPoolExecutor() as threads:
            return list(threads.map(one, pieces(self.shape, 0)))


def residue(view: Shared, tensor: Array, weights: Sequence[Array]) -> tuple[Shared, list[Array]] | None:
    """What must be stored to restore the bytes of `tensor` exactly, or None if `view` holds something else."""

    def is_exact(part: slice, near: Array) -> bool:
        same = np.array_equal(raw_bytes(near), raw_bytes(tensor.view(view.dtype)[part]))
        return same and (view.stored == view.dtype or not np.isnan(near).any())

    if view.stored.itemsize >= view.dtype.itemsize:
        return (view, []) if all(view.each_piece(weights, is_exact)) else None
    bits = tensor.view(_BITS)
    shorts = np.empty(bits.size, _DIFFERENCE)

    def subtract(part: slice, near: Array) -> Array:
        """Fills its part of `shorts`, and returns the bits of its outliers."""
        short = shorts[part]
        short[:] = difference = bits[part] - near.view(_BITS)
        odd = (short != difference) | (short == _OUTLIER) | np.isnan(near)  # How a NaN widens is up to NumPy.
        short[odd] = _OUTLIER
        return np.compress(odd, bits[part])

    outliers = np.concatenate(view.each_piece(weights, subtract))
    if outliers.size > _MOST_OUTLIERS * bits.size:
        return None
    return replace(view, outliers=outliers.size), [shorts, outliers]


def _restored(view: Shared, stored: Array, weights: Sequence[Array]) -> Array:
    """The tensor, from what `residue` gave."""
    tensor = np.empty(math.prod(view.shape), view.dtype)
    if view.outliers is None:
        view.each_piece(weights, tensor.__setitem__)
        return tensor
    bits, shorts = tensor.view(_BITS), stored[: tensor.size * _DIFFERENCE.itemsize].view(_DIFFERENCE)

    def add(part: slice, near: Array) -> Array:
        """Fills its part of `bits`, and returns the places of its outliers."""
        np.add(near.view(_BITS), shorts[part], out=bits[part])
        return np.flatnonzero(shorts[part] == _OUTLIER) + int(part.start)

    outliers = np.concatenate(view.each_piece(weights, add))
    if outliers.size != view.outliers:
        raise Error("The plan is damaged: a tensor of its source cannot be restored; build it again")
    bits[outliers] = stored[shorts.nbytes :].view(_BITS)
    return tensor


class Restored(LazyBytes):
    """The source's weights, from the kernels' `weights` and the `rest` that the plan stores."""

    def __init__(self, shared: Sequence[Shared], weights: Sequence[Array], rest: Sequence[Array]) -> None:
        self._weights, self._rest = weights, rest
        self._in_use: weakref.WeakValueDictionary[int, Array] = weakref.WeakValueDictionary()
        self._starts, self._parts = [0], list[tuple[int, Shared | None]]()
        """Each part's offset in `rest`, and its view if it has one."""
        offset, available = 0, length_of(weights)
        for each in shared:
            if not _is_sound(each, available) or each.start < self._starts[-1]:
                raise Malformed("a tensor of its source does not lie among its weights")
            gap = each.start - self._starts[-1]
            self._parts += [(offset, None), (offset + gap, each)]
            self._starts += [each.start, each.end]
            offset += gap + each.residue_bytes
        if offset > length_of(rest):
            raise Malformed("its source's weights are cut short")
        self._parts.append((offset, None))
        self.nbytes = self._starts[-1] + length_of(rest) - offset
        self._starts.append(self.nbytes)

    def read(self, start: int, end: int) -> Array:
        found, number = [], bisect.bisect_right(self._starts, start) - 1
        while number < len(self._parts) and (first := self._starts[number]) < end:
            (offset, shared), low, high = self._parts[number], max(start, first), min(end, self._starts[number + 1])
            if shared:
                found.append(self._tensor(shared, offset)[low - first : high - first])
            elif low < high:
                found.append(read_span(self._rest, offset + low - first, offset + high - first))
            number += 1
        data = found[0] if len(found) == 1 else np.concatenate([np.empty(0, np.uint8), *found])
        data.flags.writeable = False
        return data

    def _tensor(self, shared: Shared, offset: int) -> Array:
        if (data := self._in_use.get(shared.start)) is None:
            stored = read_span(self._rest, offset, offset + shared.residue_bytes)
            data = self._in_use[shared.start] = _restored(shared, stored, self._weights)
        return raw_bytes(data)

    def _spans(self) -> Iterator[tuple[int, int]]:
        for (_, shared), (start, end) in zip(self._parts, pairwise(self._starts), strict=True):
            step = end - start if shared else _CHUNK_BYTES
            yield from ((low, min(low + step, end)) for low in range(start, end, step))


def _is_sound(view: Shared, available: int) -> bool:
    same = view.dtype == view.stored and not view.dtype.hasobject and view.dtype.itemsize > 0
    rounded = view.dtype == FLOAT32 and view.stored in FLOATS[1:]
    return (
        (same or (view.dtype in FLOATS and view.stored in FLOATS))
        and (view.outliers is None or (rounded and view.outliers >= 0))
        and 0 < len(view.shape) == len(view.strides) <= _MOST_AXES
        and all(0 < n <= available for n in (*view.shape, *view.strides))
        and view.place >= 0
        and max(view.view_end, math.prod(view.shape) * view.stored.itemsize) <= available
    )
