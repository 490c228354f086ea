"""Prepares a layer `x @ weight + bias` for 8 bits, without changing what it computes.

    x @ weight = ((x - centre) / factors) @ (weight * factors[:, None]) + centre @ weight

Centring takes a channel's offset out of its range. Balancing, as in SmoothQuant, moves the size of a large channel
into its weights. Both serve any 8-bit format, and any granularity of the activations' scale.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from hotroute.core.tensors import FLOAT32, FLOAT64, Array

_FLOOR = 0.25
"""No channel counts as smaller than this share of the median: one that the samples left idle may not stay so."""
_PEAK_FLOOR = 2.0
"""A fixed range evens out only peaks this far above the median. Lower ones differ mostly by chance."""
_STRENGTH = 0.8
"""SmoothQuant's migration strength. Weights take most, since their errors can be made to cancel. Nearer to 1, a quiet
channel has too little room for inputs that the samples did not show.
"""
_MOST_FOR_PEAKS = 2.0
"""One rare value must not swell its channel's weights until the others round to nothing."""


@dataclass(frozen=True, eq=False)
class Balance:
    """For each input channel. The layer's input becomes `(x - centre) / factors`."""

    centre: Array
    factors: Array

    def folded(self, weight: Array) -> Array:
        return np.asarray(weight * self.factors[:, None])


def balance(mean: Array, deviation: Array, weights: Sequence[Array]) -> Balance:
    """From the moments of an input's channels, and the `[channels, columns]` weights of the layers that read it."""
    centre = centre_of(mean, deviation)
    inputs = _floored(np.hypot(mean.astype(FLOAT64) - centre, deviation))
    # An input's error reaches the output through its weights and a weight's through its input, so their sum is least
    # where both have the same profile over the channels.
    factors = np.sqrt(inputs / _norms(weights))
    return Balance(centre, (factors / np.median(factors)).astype(FLOAT32))


def centre_of(mean: Array, deviation: Array) -> Array:
    """Centring a channel that is mostly zero, as after a ReLU, would turn its exact zeros into rounded values."""
    return np.where(np.abs(mean) > deviation, mean, 0).astype(FLOAT32)


def peak_factors(peaks: Array, weights: Sequence[Array], floor: float = _PEAK_FLOOR) -> Array:
    """For an input with a fixed range, whose step is set by the peaks of its centred channels."""
    return np.asarray(_floored(peaks, floor) ** _STRENGTH / _norms(weights) ** (1 - _STRENGTH))


def towards_peaks(found: Balance, peaks: Array, weights: Sequence[Array]) -> Balance:
    """For an input whose rows each take their step from their own peak."""
    change = peak_factors(peaks, weights, _FLOOR) / found.factors
    change = (change / np.median(change)).clip(1 / _MOST_FOR_PEAKS, _MOST_FOR_PEAKS)
    return Balance(found.centre, (found.factors * change).astype(FLOAT32))


def bias_correction(mean: Array, weight: Array, rounded: Array, balance: Balance | None = None) -> Array:
    """What to add to the product with `rounded`, so that the output keeps its mean over the samples.

    `rounded` stands for `weight`, with `balance` folded in. The result includes what centring took away.
    """
    mean = mean.astype(FLOAT64)
    seen = mean if balance is None else (mean - balance.centre) / balance.factors
    return np.asarray(np.einsum("k,kn->n", mean, weight) - np.einsum("k,kn->n", seen, rounded), FLOAT32)


def _norms(weights: Sequence[Array]) -> Array:
    energy = sum(np.einsum("kn,kn->k", weight, weight, dtype=FLOAT64) for weight in weights)
    return _floored(np.sqrt(energy), share=_FLOOR**8)


def _floored(sizes: Array, share: float = _FLOOR) -> Array:
    live = sizes[sizes > 0]
    return np.maximum(sizes, share * np.median(live)) if live.size else np.ones_like(sizes)
