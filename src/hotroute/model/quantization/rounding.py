"""Symmetric rounding of `[channels, columns]` weights to int8."""

import numpy as np

from hotroute.core.tensors import FLOAT32, INT8, Array


def column_scales(weight: Array, pairs: Array | None = None, largest: float = 127) -> Array:
    """The finest step at which each column fits the `largest` code; zero for a column of zeros.

    `pairs` lists rows, two by two, whose codes must also sum to at most 128 in size. With any uint8 inputs, the sum
    of those two products then fits the 16 bits that x86 without VNNI keeps of it. That costs a third of a bit or so,
    where halving the range would cost a whole one.
    """
    peaks = np.abs(weight).max(axis=0)
    if pairs is not None and len(pairs):
        peaks = np.maximum(peaks, np.abs(weight[pairs[:, 0]] + weight[pairs[:, 1]]).max(axis=0))
    return np.asarray(peaks / np.float32(largest), FLOAT32)


def usable(scales: Array) -> Array:
    """One in place of any that is too small to divide by."""
    return np.where(scales < np.finfo(FLOAT32).tiny, np.float32(1), scales)


def codes(weight: Array, scales: Array) -> Array:
    return np.rint(weight / scales).astype(INT8, order="C")
