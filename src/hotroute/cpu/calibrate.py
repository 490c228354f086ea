"""What int8 measures on sample inputs, in the form that a plan stores."""

from __future__ import annotations

import logging
import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from hotroute.core.engine import Progress
from hotroute.core.errors import Error
from hotroute.core.tensors import Array, Feed, is_float
from hotroute.cpu.layers import Layer
from hotroute.model import Model
from hotroute.model.ort.collector import collect
from hotroute.model.quantization.statistics import DistinctMoments, Distribution, SmallestItem

Ranges: TypeAlias = Mapping[str, tuple[float, float]]
"""For each activation, the values that 0 and 255 stand for. Zero lies between them."""

LARGER = 1.5
"""How far beyond the samples' extremes a run may go."""

_STORED = np.dtype("<f4")
_LEAST_ITEM = 16
"""The size of an item with fewer values says little."""

_log = logging.getLogger("hotroute")


@dataclass(frozen=True)
class Moments:
    """Of each channel of a layer's input, as little-endian float32."""

    rows: int
    means: bytes
    deviations: bytes

    @property
    def mean(self) -> Array:
        return np.frombuffer(self.means, _STORED)

    @property
    def deviation(self) -> Array:
        return np.frombuffer(self.deviations, _STORED)


@dataclass(frozen=True)
class Seen:
    """What the samples showed of a tensor that has a static range, for each run to be compared with."""

    low: float
    high: float
    clipped: float
    """The share of its values that the range clips."""
    strides: tuple[int, ...] = ()
    """Unused. Stored plans have it."""


def calibrate(
    model: Model, tensors: Sequence[str], samples: Sequence[Feed], progress: Progress, final: Collection[str] = ()
) -> tuple[Ranges, dict[str, Seen]]:
    """For each tensor, the range whose 256 steps give the least squared error, and what it was fitted to.

    A `final` tensor, whose peak may be the very answer, gets room for all that a run may hold.
    """
    found = {name: Distribution() for name in tensors}
    collect(model, samples, found.items(), progress)
    for name, each in found.items():
        if not np.isfinite([each.low, each.high]).all():
            raise Error(f"Tensor {name!r} is not finite on the sample inputs, so it has no int8 range; use fp32")
    if dead := [name for name, each in found.items() if each.low == each.high]:
        _log.warning("Tensor %r is zero on all the calibration samples, so its int8 range is a guess.", dead[0])
    ranges = {
        name: (LARGER * each.low, LARGER * each.high) if name in final else each.affine_range()
        for name, each in found.items()
    }
    return ranges, {name: _seen(each, *ranges[name]) for name, each in found.items()}


def smallest_items(model: Model, samples: Sequence[Feed]) -> dict[str, float]:
    """For each float input, the least mean magnitude of any item of its batches."""
    found = {}
    for name in (declared.name for declared in model.inputs if is_float(declared.dtype)):
        smallest = SmallestItem()
        for values in (feed[name] for feed in samples):
            if math.prod(values.shape[values.ndim > 1 :]) >= _LEAST_ITEM:
                smallest.add(values)
        if math.isfinite(smallest.magnitude):
            found[name] = smallest.magnitude
    return found


def channel_moments(
    model: Model, layers: Sequence[Layer], samples: Sequence[Feed], progress: Progress
) -> dict[str, Moments]:
    """By each layer's `channels_key`. An input has none if it is not finite on the samples."""
    readers = {layer.channels_key: layer for layer in layers}
    found = {key: DistinctMoments(layer.channel_axis) for key, layer in readers.items()}
    collect(model, samples, [(readers[key].node.input[0], each) for key, each in found.items()], progress)
    tables = {key: np.array(each.storable(), _STORED) for key, each in found.items() if each.rows}
    return {
        key: Moments(found[key].rows, table[0].tobytes(), table[1].tobytes())
        for key, table in tables.items()
        if np.isfinite(table).all()
    }


def _seen(values: Distribution, low: float, high: float) -> Seen:
    half_step = (high - low) / 255 / 2
    clipped = values.share_outside(low + half_step if low < 0 else 0, high - half_step if high > 0 else 0)
    return Seen(values.low, values.high, clipped)
