"""The numbers that turn a layer's operands into 8-bit codes, from what calibration measured of its input's channels."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from hotroute.compiler.ir.annotations import Channels
from hotroute.core.tensors import FLOAT8, FLOAT32, FLOAT64, INT8, Array
from hotroute.model.quantization import rounding
from hotroute.model.quantization.balancing import (
    Balance,
    balance,
    bias_correction,
    centre_of,
    peak_factors,
    towards_peaks,
)
from hotroute.model.quantization.compensation import compensated
from hotroute.model.quantization.statistics import LIMITS, Histogram

CODE_TYPES = {"fp8": FLOAT8, "int8": INT8}
HEADROOM = 2.0
"""An 8-bit input saturates up to this many times its peak in calibration, and is a fault beyond."""

_CLIPPED_SHARE = 0.01
"""Of the energy of an input that is like the samples, and as loud as it can be without a fault."""
_CHANNEL_HEADROOM = 6.0
"""Balancing narrows the range of a quiet channel, which the limit on the whole tensor would not notice. Single values
of trained encoders reach twice that range on ordinary inputs, at little cost; beyond this many times it is a fault.
"""
_SPAN = {"int8": 1.0, "fp8": _CHANNEL_HEADROOM}
"""The codes' range over the samples'. FP8's error is relative, so it can hold all that is no fault at no cost."""


@dataclass(frozen=True, eq=False)
class Coding:
    """An input `x` is rounded as `(x - centre) / factors`, which the samples kept within the codes' range."""

    precision: str
    seen: Channels
    balance: Balance
    mean: Array
    """The input at which the layer's result is to have no error from its weights."""

    @property
    def gains(self) -> Array:
        return np.asarray(1 / self.balance.factors, FLOAT32)

    @property
    def shifts(self) -> Array:
        return np.asarray(-self.balance.centre / self.balance.factors, FLOAT32)

    def weights(self, weight: Array) -> tuple[Array, Array, Array]:
        """The codes of `[taps * channels, columns]` weights, and for each column a scale and what to add after it."""
        taps = len(weight) // len(self.mean)
        spread = Balance(np.tile(self.balance.centre, taps), np.tile(self.balance.factors, taps))
        weight = weight.astype(FLOAT32, copy=False)
        scales = _column_scales(folded := spread.folded(weight), self.precision)
        codes = self._rounded((folded / scales).reshape(taps, len(self.mean), -1)).reshape(weight.shape)
        return codes, scales, bias_correction(np.tile(self.mean, taps), weight, codes.astype(FLOAT32) * scales, spread)

    def _rounded(self, taps: Array) -> Array:
        """The channels of each tap make up for each other's errors."""
        if not self.seen.common:
            return rounded(taps, self.precision)
        deviation, nearest = self.seen.table[1] / self.balance.factors, partial(rounded, precision=self.precision)
        codes = compensated(np.concatenate(taps, axis=1), deviation, self.seen.loadings, nearest)
        return np.stack(np.split(codes, len(taps), axis=1))


def row_coding(seen: Channels, weights: Sequence[Array], precision: str, normalized: bool) -> Coding:
    """For an input whose rows get their scales at run time.

    Unless they are `normalized`, rows may be of any size, and a correction for the mean row would swamp a small one.
    """
    (mean, deviation, *ends), matrices = seen.table, _by_channel(weights, seen)
    found = balance(mean, deviation, matrices)
    if precision == "int8":
        found = towards_peaks(found, np.abs(np.array(ends, FLOAT64) - found.centre).max(0), matrices)
    return Coding(precision, seen, found, mean if normalized else found.centre)


def roomy_clip(histogram: Histogram) -> float:
    """The least range, from the samples' peak up, that clips little of a louder input.

    Where the peak is rare, as it is in most trained layers, that is the peak itself.
    """
    loud = HEADROOM * histogram.magnitudes.astype(FLOAT64)
    clips = np.linspace(loud[-1] / HEADROOM, loud[-1], 33)
    lost = np.square(np.maximum(loud - clips[:, None], 0)) @ histogram.counts
    return float(clips[np.argmax(lost <= _CLIPPED_SHARE * (np.square(loud) @ histogram.counts))])


def fixed_coding(
    seen: Channels, weights: Sequence[Array], precision: str, clip: float, centred: bool, floor: float | None
) -> Coding:
    """For an input whose range is fixed now, to hold what the samples showed within `clip`.

    Room beyond their peak goes to the channels that come near to it.

    One that is never below a `floor`, as after a ReLU, gets a zero point, and so the use of all of int8's codes.
    """
    mean, deviation, *ends = seen.table
    centre = centre_of(mean, deviation) if centred else np.zeros_like(mean)
    seen_ends = np.array(ends, FLOAT64)
    peak = np.abs(seen_ends).max()
    seen_ends = np.where(np.abs(seen_ends) * HEADROOM > peak, seen_ends * max(clip / (peak or clip), 1), seen_ends)
    # However much is clipped, the samples themselves stay well short of a fault.
    clipped, least_ends = seen_ends.clip(-clip, clip) - centre, (seen_ends - centre) * HEADROOM / _CHANNEL_HEADROOM
    low, high = np.where(np.abs(clipped) > np.abs(least_ends), clipped, least_ends)
    factors = peak_factors(np.maximum(high, -low), _by_channel(weights, seen))
    low, high = low / factors, high / factors
    least, most = min(low.min(), 0), max(high.max(), 0)
    step, zero = max(most, -least) / LIMITS[precision], 0
    if floor is not None and most > -(least := min(least, floor / factors.min())):
        step = (most - least) / 254
        zero = np.ceil(-least / step) - 128
    factors = rounding.usable((factors * (step or clip / LIMITS[precision]) * _SPAN[precision]).astype(FLOAT32))
    return Coding(precision, seen, Balance(centre - zero * factors.astype(FLOAT64), factors), mean)


def fault_level(precision: str) -> float:
    """The magnitude, in codes, beyond which an input with a fixed coding is a fault."""
    return LIMITS[precision] * _CHANNEL_HEADROOM / _SPAN[precision]


def quantized_weights(weight: Array, precision: str) -> tuple[Array, Array]:
    """Codes, and a scale for each column."""
    scales = _column_scales(weight, precision)
    return rounded(weight / scales, precision), scales


def _column_scales(weight: Array, precision: str) -> Array:
    return rounding.usable(rounding.column_scales(weight, largest=LIMITS[precision]))


def rounded(values: Array, precision: str) -> Array:
    clipped = np.clip(values, -LIMITS[precision], LIMITS[precision])
    return np.asarray(np.rint(clipped) if precision == "int8" else clipped).astype(CODE_TYPES[precision])


def _by_channel(weights: Sequence[Array], seen: Channels) -> list[Array]:
    """A `[channels, columns]` matrix for each tap of each layer."""
    taps = (tap for weight in weights for tap in weight.reshape(-1, seen.count, weight.shape[1]))
    return [tap.astype(FLOAT32, copy=False) for tap in taps]
