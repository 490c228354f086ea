"""What int8 learns from sample inputs: made once for all routes, and carried by plans, which keep no samples."""

from __future__ import annotations

import json
import logging
import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

import onnx

from hotroute.core.engine import Progress
from hotroute.core.errors import Error, NeedsSamples
from hotroute.core.options import BuildOptions
from hotroute.core.tensors import Feed
from hotroute.cpu import quantize
from hotroute.cpu.calibrate import Moments, Ranges, Seen, calibrate, channel_moments, smallest_items
from hotroute.cpu.layers import Layer
from hotroute.cpu.quantize import Int8Recipe
from hotroute.cpu.sensitivity import rank
from hotroute.model import Model
from hotroute.model.ort import Inputs
from hotroute.plan.codec import Malformed, decode, encode

_METADATA_KEY = "hotroute.int8"
_RANKING_SAMPLES = 2
_UNRECORDED = 2
"""Where only a tensor's range is recorded, the samples are taken to have reached this far beyond it."""

_log = logging.getLogger("hotroute")


@dataclass(frozen=True)
class Measured:
    """What one build used."""

    ranges: Ranges = field(default_factory=dict)
    ranking: tuple[str, ...] = ()
    moments: Mapping[str, Moments] = field(default_factory=dict)
    seen: Mapping[str, Seen] = field(default_factory=dict)
    smallest: Mapping[str, float] = field(default_factory=dict)
    """For each float input, the least mean magnitude of an item in the samples."""

    def stored_in(self, model: Model) -> Model:
        """`model` with these in its metadata, in place of any that it had."""
        proto = onnx.ModelProto()
        proto.CopyFrom(model.proto)
        del proto.metadata_props[:]
        proto.metadata_props.extend(entry for entry in model.proto.metadata_props if entry.key != _METADATA_KEY)
        if fields := encode(self):
            proto.metadata_props.add(key=_METADATA_KEY, value=json.dumps(fields))
        return Model(proto, model.weights)

    @classmethod
    def read_from(cls, model: Model) -> Measured:
        text = next((entry.value for entry in model.proto.metadata_props if entry.key == _METADATA_KEY), "{}")
        try:
            stored = decode(cls, json.loads(text), "it")
            if not all(-math.inf < low <= 0 <= high < math.inf for low, high in stored.ranges.values()):
                raise Malformed("a range must be finite and hold zero")
            if not stored.smallest.keys() <= {value.name for value in model.proto.graph.input}:
                raise Malformed("it names an input that the model lacks")
        except (ValueError, Malformed) as error:
            raise _damaged(str(error)) from error
        return stored

    def seen_of(self, tensor: str) -> Seen:
        low, high = self.ranges[tensor]
        return self.seen.get(tensor, Seen(_UNRECORDED * low, _UNRECORDED * high, 0.0))


class Measurements:
    """Only the even-numbered samples are used, so that the accuracy gate also scores inputs that these never saw.

    With an earlier build's `options.layers`, what that build measured stands, and samples only fill its gaps.
    """

    def __init__(self, model: Model, layers: tuple[Layer, ...], inputs: Inputs, options: BuildOptions) -> None:
        self._model, self._layers, self._inputs, self._feeds = model, layers, inputs, options.inputs
        self._afresh = bool(options.inputs) and options.layers is None
        self._ranges: Measured | None = None
        self._moments: Mapping[str, Moments] | None = None
        self._rankings: dict[Int8Recipe, tuple[str, ...]] = {}

    @property
    def can_be_checked(self) -> bool:
        """Whether there is a sample to measure on, and another that is held out."""
        return len(self._feeds) > 1

    def calibration(self, recipe: Int8Recipe, progress: Progress) -> Measured:
        """All that the recipe uses, but for the ranking."""
        if recipe.static and self._ranges is None:
            self._ranges = self._measure_ranges(progress)
        if recipe.balance and self._moments is None:
            self._moments = self._measure_moments(progress)
        ranges = self._ranges if recipe.static else None
        return replace(ranges or Measured(), moments=(self._moments or {}) if recipe.balance else {})

    def ranking(self, recipe: Int8Recipe, progress: Progress) -> tuple[str, ...]:
        """The names of the recipe's layers, the most sensitive first."""
        if recipe not in self._rankings:
            if (names := {layer.name for layer in recipe.layers}) <= set(self._stored.ranking):
                self._rankings[recipe] = tuple(name for name in self._stored.ranking if name in names)
            elif self._feeds:
                known, samples = self.calibration(recipe, progress), self._samples[:_RANKING_SAMPLES]
                self._rankings[recipe] = rank(self._model, recipe, known.ranges, known.moments, samples, progress)
            else:
                raise NeedsSamples("-keep_sensitive measures layers on real sample inputs, and there are none")
        return self._rankings[recipe]

    def _measure_moments(self, progress: Progress) -> Mapping[str, Moments]:
        """int8 works without them, so they are not fitted to an only sample."""
        if self._afresh:
            return channel_moments(self._model, self._layers, self._samples, progress) if self.can_be_checked else {}
        for layer in self._layers:
            stored = self._stored.moments.get(layer.channels_key)
            if stored and {len(stored.means), len(stored.deviations)} != {4 * layer.channels}:
                raise _damaged(f"its statistics do not fit {layer.name!r}")
        return self._stored.moments

    def _measure_ranges(self, progress: Progress) -> Measured:
        known = replace(self._stored, ranking=())
        if missing := [name for name in quantize.activations(self._model, self._layers) if name not in known.ranges]:
            if not self._feeds:
                raise NeedsSamples("Static int8 is calibrated on real sample inputs, and there are none")
            final = quantize.final_results(self._model, self._layers)
            ranges, seen = calibrate(self._model, missing, self._samples, progress, final)
            smallest = known.smallest or smallest_items(self._model, self._samples)
            known = Measured({**known.ranges, **ranges}, seen={**known.seen, **seen}, smallest=smallest)
        return known

    @cached_property
    def _stored(self) -> Measured:
        return Measured() if self._afresh else Measured.read_from(self._model)

    @cached_property
    def _samples(self) -> list[Feed]:
        if self._afresh and not self.can_be_checked:
            _log.warning("int8 is fitted to the only sample input, so none is left to check it on; give several.")
        checked = map(self._inputs.check, self._feeds[::2])
        return [{d.name: feed[d.name].astype(d.dtype, copy=False) for d in self._model.inputs} for feed in checked]


def _damaged(cause: str) -> Error:
    return Error(f"The model's metadata {_METADATA_KEY!r} is damaged: {cause}; build the plan again")
