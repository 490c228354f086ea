"""Rounds weights so that their errors cancel on inputs like the samples, as GPTQ does.

A trained layer's input channels are correlated, so later weights of a column can make up for the errors of earlier
ones. GPTQ uses the channels' whole covariance. Here that is a few common factors and a variance of each channel's own,
which keeps most of the gain, is small enough to store in a plan, and makes rounding linear in the channels.
"""

from collections.abc import Callable
from itertools import pairwise

import numpy as np

from hotroute.core.tensors import FLOAT32, FLOAT64, Array
from hotroute.model.quantization.statistics import ChannelMoments

_FACTORS = 32
_CHANNELS_FOR_A_FACTOR = 4
_MOST_ROWS = 1 << 12
"""Of one sample. More hardly change the factors."""
_LEAST_OWN = 0.1
"""The share of a channel's variance that is taken for its own, however well the factors explain the samples."""
_DAMPING = 0.1
"""Of the mean variance, added to each channel's own. One that the samples left quiet must not get far-off weights."""
_BLOCKS = 64
"""The channels of a block are rounded together, and do not make up for each other."""


class CommonFactors:
    """How channels vary together, from their covariance with a few mixtures of them: Nystrom's approximation."""

    def __init__(self, axis: int) -> None:
        self._axis = axis
        self._channels, self._signals = ChannelMoments(-1), ChannelMoments(-1)
        self._mixtures: Array | None = None
        self._products: Array = np.zeros(())

    def add(self, values: Array) -> None:
        if not values.size:
            return
        moved = np.atleast_2d(np.moveaxis(values, self._axis, -1))
        count = values.size // moved.shape[-1]
        picked = np.random.default_rng(0).choice(count, min(count, _MOST_ROWS), replace=False)
        rows = moved[np.unravel_index(np.sort(picked), moved.shape[:-1])].astype(FLOAT64)
        with np.errstate(all="ignore"):
            self._channels.add(rows)
            if self._mixtures is None:
                self._mixtures = _strong_mixtures(rows - self._channels.mean, self._channels.deviation)
            self._signals.add(signals := rows @ self._mixtures)
            self._products = self._products + rows.T @ signals

    def loadings(self) -> Array | None:
        """`[channels, factors]`: each channel's correlation with some uncorrelated factors. None if nothing shows."""
        channels, mixtures = self._channels, self._mixtures
        if mixtures is None or not mixtures.size or not np.isfinite(self._products).all():
            return None
        covariance = self._products / channels.rows - np.outer(channels.mean, self._signals.mean)
        variances, turned = np.linalg.eigh(mixtures.T @ covariance)
        live = variances > 1e-9 * max(variances.max(), 0)
        found = covariance @ turned[:, live] / np.sqrt(variances[live]) / _or_infinite(channels.deviation)[:, None]
        # A factor explains about 1 / rows of any channel by chance.
        found *= np.sqrt(max(1 - mixtures.shape[1] / channels.rows, 0))
        return np.asarray(found.clip(-1, 1)) if found.any() else None


def _strong_mixtures(centred: Array, deviation: Array) -> Array:
    """Random ones, turned towards the principal components of the standardised channels by power iteration."""
    channels, gains = centred.shape[1], 1 / _or_infinite(deviation)[:, None]
    mixtures = np.random.default_rng(0).standard_normal((channels, min(_FACTORS, channels // _CHANNELS_FOR_A_FACTOR)))
    for _ in range(2):
        stretched = gains * (centred.T @ (centred @ (gains * mixtures))) / len(centred)
        mixtures = np.linalg.qr(np.nan_to_num(stretched) + 0.01 * mixtures).Q
    return np.asarray(mixtures * (gains if gains.any() else 1))


def _or_infinite(deviation: Array) -> Array:
    """A channel that hardly varies, beside the others, says nothing of them."""
    return np.where(deviation > 1e-6 * deviation.max(), deviation, np.inf)


def compensated(steps: Array, deviation: Array, loadings: Array, rounded: Callable[[Array], Array]) -> Array:
    """The codes of `[channels, columns]` weights, which are given in steps, for an input with these statistics."""
    sizes = np.maximum(deviation / (deviation.max() or 1), 1e-6).astype(FLOAT64)
    shared = loadings * sizes[:, None]
    own = np.maximum(1 - np.square(loadings).sum(1), _LEAST_OWN) * np.square(sizes)
    own += _DAMPING * np.square(sizes).mean()
    order = np.argsort(-sizes, kind="stable")  # No channel makes up for the last ones, so those are the quietest.
    blocks = [order[start:end] for start, end in pairwise(np.linspace(0, len(order), _BLOCKS + 1, dtype=int))]

    # What the channels from a block on can do about an error in the factors, and that block's part in it.
    gains, stiffness = [], np.eye(shared.shape[1])
    for block in reversed(blocks):
        pull = shared[block] / own[block, None]
        stiffness += shared[block].T @ pull
        gains.append(np.linalg.solve(stiffness, pull.T).T.astype(FLOAT32))

    codes = np.empty(steps.shape, rounded(steps[:0]).dtype)
    error = np.zeros((shared.shape[1], steps.shape[1]), FLOAT32)
    for block, gain in zip(blocks, reversed(gains), strict=True):
        codes[block] = found = rounded((wanted := steps[block]) - gain @ error)
        error += shared[block].T.astype(FLOAT32) @ (found.astype(FLOAT32) - wanted)
    return codes
