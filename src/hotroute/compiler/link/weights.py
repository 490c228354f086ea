"""Packs constants into the one block of memory that a plan's programs share."""

from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from weakref import WeakValueDictionary

import numpy as np

from hotroute.compiler.fusion.lower import Weight
from hotroute.core.tensors import Array, pieces
from hotroute.plan.program import ALIGNMENT


class Packer:
    """Hands out the same block for the same weights: the latest, or any that an engine still holds."""

    def __init__(self) -> None:
        self._blocks: WeakValueDictionary[tuple[tuple[Weight, int], ...], Array] = WeakValueDictionary()
        self._latest: Array | None = None

    def pack(self, places: Mapping[Weight, int], nbytes: int) -> Array:
        # A weight is known by its address, which the key keeps from being reused.
        self._latest = self._blocks.get(key := tuple(places.items()))
        if self._latest is None:
            self._latest = self._blocks[key] = pack(key, nbytes)
        return self._latest


class WeightTable:
    def __init__(self, packer: Packer | None = None) -> None:
        self._packer = packer or Packer()
        self._places: dict[Weight, int] = {}
        self._aliases: dict[Weight, int] = {}
        self._unclaimed: list[Weight] = []
        self.nbytes = 0

    def reuse(self) -> None:
        """Lets the next program share places with equal weights, though it has folded copies of its own.

        Each place is claimed once and in order, so that layers whose weights happen to be equal can still be refitted.
        """
        self._unclaimed = list(self._places)

    def place(self, weight: Weight) -> int:
        if weight in self._aliases:
            return self._aliases[weight]
        if weight not in self._places:
            if twin := next((other for other in self._unclaimed if _is_copy(weight, other)), None):
                self._unclaimed.remove(twin)
                return self._aliases.setdefault(weight, self._places[twin])
            self._places[weight] = self.nbytes
            self.nbytes += -(-weight.values.size * weight.dtype.itemsize // ALIGNMENT) * ALIGNMENT
        return self._places[weight]

    def pack(self) -> Array:
        return self._packer.pack(self._places, self.nbytes)


def _is_copy(one: Weight, other: Weight) -> bool:
    a, b = one.values, other.values
    if (one.dtype, a.dtype, a.shape) != (other.dtype, b.dtype, b.shape):
        return False
    return bool(np.array_equal(a.flat[:16], b.flat[:16]) and np.array_equal(a, b))


def pack(places: Iterable[tuple[Weight, int]], nbytes: int) -> Array:
    """A block of at least `nbytes`, with each weight at its byte offset."""
    block = np.zeros(nbytes + -nbytes % ALIGNMENT, np.uint8)
    copies = []
    for weight, place in places:
        values = np.atleast_1d(weight.values)
        target = block[place : place + values.size * weight.dtype.itemsize].view(weight.dtype).reshape(values.shape)
        axis = max(values.ndim - 2, 0)
        for piece in pieces(values.shape, axis):
            part = (*[slice(None)] * axis, piece)
            copies.append((target[part], values[part]))
    with ThreadPoolExecutor() as threads:
        list(threads.map(lambda copy: np.copyto(copy[0], copy[1], "unsafe"), copies))
    return block
