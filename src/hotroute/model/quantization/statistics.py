"""What calibration measures of a tensor. Each statistic is fed one sample at a time, and needs one pass."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from hotroute.core.tensors import FLOAT32, Array, pieces

LIMITS = {"fp8": 448.0, "int8": 127.0}
"""The largest magnitude that each format holds."""
METHODS = ("mse", "max", "percentile")
FEWEST_ROWS = 8
"""Statistics of each channel over fewer distinct rows would give those rows away, so only coarse sizes are kept."""

_DROPPED_BITS = 17
"""A value's bin is its float32 pattern without these bits, which makes 64 bins an octave."""
_BINS = 1 << (31 - _DROPPED_BITS)
_INFINITY = 0x7F800000
_MOST_KEYS = 1 << 12
_PERCENTILE = 0.9999
_SHARES = np.geomspace(1, 1 / 2, 17)
"""The parts of a tensor's whole range that are tried as its clipping range."""


class Statistic(Protocol):
    def add(self, values: Array) -> None:
        """Takes the tensor's float32 value on one sample."""


@dataclass(frozen=True)
class Histogram:
    magnitudes: Array
    """The upper edge of each bin that is not empty, rising."""
    counts: Array

    def clip(self, method: str) -> float:
        """The magnitude that the format's largest value should stand for. `mse` is for int8."""
        if method == "max":
            return float(self.magnitudes[-1])
        if method == "percentile":
            return float(self.magnitudes[np.searchsorted(np.cumsum(self.counts), _PERCENTILE * self.counts.sum())])
        return min(map(float, self.magnitudes[-256:]), key=lambda clip: self.noise("int8", clip))

    def noise(self, precision: str, clip: float) -> float:
        """The squared error of rounding and clipping, over the signal's energy."""
        values = self.magnitudes.astype(np.float64)
        step = clip / LIMITS[precision]
        spacing = step if precision == "int8" else np.maximum(values / 11, step * 2.0**-9)
        errors = np.where(values > clip, (values - clip) ** 2, np.minimum(spacing**2 / 12, values**2))
        return float(self.counts @ errors / (self.counts @ values**2))


class Distribution:
    """A tensor's values in logarithmic bins, which need no range in advance."""

    def __init__(self) -> None:
        self._counts = np.zeros((2, _BINS), np.int64)  # Positive values, then negative ones.
        self.low = self.high = 0.0
        """The extremes, widened to hold zero. NaN if a value was."""

    def add(self, values: Array) -> None:
        bits = values.reshape(-1).view(np.uint32)
        for piece in pieces(bits.shape, 0):
            self._counts += np.bincount(bits[piece] >> _DROPPED_BITS, None, 2 * _BINS).reshape(2, -1)
        self.low, self.high = float(values.min(initial=self.low)), float(values.max(initial=self.high))

    def magnitudes(self) -> Histogram | None:
        """Of the finite values other than zero, if there is any."""
        counts = self._finite().sum(axis=0)
        return Histogram(_edges()[counts > 0], counts[counts > 0]) if counts.any() else None

    def affine_range(self) -> tuple[float, float]:
        """The range whose 256 steps give the least squared error. It may clip rare large values, by up to half."""
        values, counts = self._points()
        clipping = np.square(values - values.clip(_SHARES[:, None] * self.low, _SHARES[:, None] * self.high))
        rounding = np.square(_SHARES[:, None] * (self.high - self.low) / 255) / 12
        share = float(_SHARES[np.argmin(np.maximum(clipping, rounding) @ counts)])
        return share * self.low, share * self.high

    def share_outside(self, low: float, high: float) -> float:
        values, counts = self._points()
        return float(counts[(values < low) | (values > high)].sum() / max(self._counts.sum(), 1))

    def _finite(self) -> Array:
        """Zero is left out too, since every range holds it exactly."""
        counts = self._counts.copy()
        counts[:, 0] = counts[:, _INFINITY >> _DROPPED_BITS :] = 0
        return counts

    def _points(self) -> tuple[Array, Array]:
        """A value for each bin that is not empty, and its count."""
        counts = self._finite()
        signs, bins = np.nonzero(counts)
        return ((1 - 2.0 * signs) * _edges()[bins]).clip(self.low, self.high), counts[signs, bins]


class ChannelMoments:
    """The mean and standard deviation at each index of one axis: a matmul's last, or a convolution's second."""

    def __init__(self, axis: int) -> None:
        self._axis = axis
        self.rows = 0
        """How many values each channel has had."""
        self.mean: Array = np.zeros(())
        self._squares: Array = np.zeros(())

    def add(self, values: Array) -> None:
        """Merges by Chan's formula, which an offset far larger than the deviation does not upset."""
        if not values.size:
            return
        rows = np.moveaxis(values, self._axis, -1).reshape(-1, values.shape[self._axis])
        with np.errstate(all="ignore"):
            step, total = rows.mean(axis=0, dtype=np.float64) - self.mean, self.rows + len(rows)
            between = np.square(step) * (self.rows * len(rows) / total)
            self._squares = self._squares + rows.var(axis=0, dtype=np.float64) * len(rows) + between
            self.mean, self.rows = self.mean + step * (len(rows) / total), total

    @property
    def deviation(self) -> Array:
        return np.asarray(np.sqrt(self._squares / max(self.rows, 1)))


class DistinctMoments:
    """`ChannelMoments` with each row counted once, so that the mean is not a row that the samples keep repeating.

    A sample is compared with itself, and with the first few thousand rows.
    """

    def __init__(self, axis: int) -> None:
        self._axis = axis
        self._keys: Array = np.zeros(0, np.uint64)
        self.distinct = ChannelMoments(-1)
        self.rows = 0
        """With the repeats."""

    def add(self, values: Array) -> None:
        if not values.size:
            return
        rows = np.moveaxis(values, self._axis, -1).reshape(-1, values.shape[self._axis]) + np.float32(0)  # No -0.
        factors = np.random.default_rng(0).integers(1 << 64, size=rows.shape[1], dtype=np.uint64)
        keys = np.concatenate([self._keys, np.einsum("rk,k->r", rows.view(np.uint32), factors)])
        known, firsts = len(self._keys), np.sort(np.unique(keys, return_index=True)[1])
        self.distinct.add(rows[firsts[known:] - known])
        self._keys, self.rows = keys[firsts[:_MOST_KEYS]], self.rows + len(rows)

    @property
    def are_few(self) -> bool:
        return self.distinct.rows < FEWEST_ROWS

    def storable(self) -> tuple[Array, Array]:
        """Means and deviations. Of few rows, they are zero, and each channel's size to the nearest power of 4."""
        mean, deviation = self.distinct.mean, self.distinct.deviation
        if not self.are_few:
            return mean, deviation
        with np.errstate(divide="ignore"):
            return np.zeros_like(mean), 4 ** np.rint(np.log2(np.hypot(mean, deviation)) / 2)


class SmallestItem:
    """The least mean magnitude of any item of a batch, other than zero."""

    def __init__(self) -> None:
        self.magnitude = math.inf

    def add(self, values: Array) -> None:
        if values.size:
            means = np.abs(values).reshape(len(values) if values.ndim > 1 else 1, -1).mean(axis=1)
            self.magnitude = float(means[means > 0].min(initial=self.magnitude))


def _edges() -> Array:
    return (np.arange(1, _BINS + 1, dtype=np.uint32) << _DROPPED_BITS).view(FLOAT32)
