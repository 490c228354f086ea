"""The gate for kernels. A miscompiled edge is a few elements among millions, which a mean would hide."""

from collections.abc import Mapping, Sequence

import ml_dtypes
import numpy as np

from hotroute.core.accuracy.gate import Gate, MetricLike, Verdict
from hotroute.core.tensors import Array, Feed

_LEAST_GAP, _SURE_GAP = 2, 20
"""In powers of two. By chance, n values lie g of them below all the others about once in 2 ** (n * g) times."""
_NEAR_ZERO, _HUGE = 2.0**-14, 2.0**10
"""Values near zero may be all that rounding left of sums like the next larger, unless those are huge."""


class KernelGate(Gate):
    def __init__(self, references: Sequence[Feed], metric: MetricLike, threshold: float | None) -> None:
        super().__init__(references, metric or elementwise, threshold or (None if metric else 1))
        self._same: Verdict | None = None

    def judge(self, outputs: Sequence[Feed]) -> Verdict:
        """Most controls change no bit, and seeing that is far cheaper than scoring."""
        pairs = zip(outputs, self.references, strict=True)
        if any(a[name].tobytes() != r[name].tobytes() for a, r in pairs for name in r):
            return super().judge(outputs)
        self._same = self._same or super().judge(outputs)
        return self._same

    def fingerprints(self) -> dict[str, str]:
        """Verdicts that one scale for each output gave still hold, unless an output has a gap."""
        arrays = (array for feed in self.references for array in feed.values() if _is_real(array))
        return {"scales": "split at gaps"} if self.metric is elementwise and any(map(_has_gaps, arrays)) else {}


def elementwise(outputs: Mapping[str, Array], references: Mapping[str, Array]) -> float:
    """The worst element's error, in units of what its type allows. For integers, how many differ."""
    return max(_worst(outputs[name], reference) for name, reference in references.items())


def _worst(actual: Array, reference: Array) -> float:
    if not _is_real(reference):
        return float(np.count_nonzero(actual != reference))
    info = ml_dtypes.finfo(reference.dtype)  # type: ignore[no-untyped-call]
    # Two thirds of the type's digits must agree, which leaves room for a sum taken in another order.
    tolerance: float = float(info.eps) ** (2 / 3)
    finite = np.isfinite(reference := _widened(reference))
    error, size = np.abs(_widened(actual[finite]) - reference[finite]), np.abs(reference[finite])
    if not error.any():
        return 0.0
    tops, means = _levels(size, float(info.smallest_normal))
    return float((error / 2 / (size / 2 + means[np.searchsorted(tops, size)] / 2)).max()) / tolerance


def _levels(size: Array, least: float = 0) -> tuple[Array, Array]:
    """The magnitudes at which gaps begin; and the mean of all up to each, and then of the whole.

    A sum that cancels is rounded at the scale of the other sums, but not at that of a mask far above them all.
    """
    values, counts = np.unique(size, return_counts=True)
    tops = np.flatnonzero(values[:-1] <= values[1:] / 2**_LEAST_GAP)
    low, high, zeros = values[tops], values[tops + 1], counts[0] * (values[0] == 0)
    with np.errstate(divide="ignore"):
        octaves = np.log2(high) - np.log2(low)
    # Copies of one value, as in equal rows, are no more evidence than one, unless they are much of the output.
    below, distinct = np.cumsum(counts), tops + (zeros == 0)
    evidence = np.maximum(distinct, 16 * (below[tops] - zeros - distinct) / (size.size - zeros)).clip(1)
    is_residue = (low < _NEAR_ZERO) & (high < _HUGE)
    tops = tops[(octaves * evidence >= _SURE_GAP) & ~is_residue]
    means = np.cumsum(values * (counts / size.size))[[*tops, -1]] * (size.size / below[[*tops, -1]])
    return values[tops], np.where(means > 0, means.clip(least), 1).clip(max=means[-1] or 1)


def _has_gaps(reference: Array) -> bool:
    size = np.abs(_widened(reference[np.isfinite(reference)]))
    return bool(size.size and _levels(size)[0].size)


def _is_real(array: Array) -> bool:
    return array.dtype.kind == "c" or "float" in array.dtype.name


def _widened(array: Array) -> Array:
    return array.astype(np.complex128 if array.dtype.kind == "c" else np.float64)
