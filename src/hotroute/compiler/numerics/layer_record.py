"""What a GPU plan keeps of its layers' precisions and of what its samples showed, as `settings["layers"]`."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from hotroute.compiler.ir.annotations import Channels
from hotroute.compiler.numerics.calibration import METHODS
from hotroute.compiler.numerics.mix import Effect
from hotroute.core.errors import Error
from hotroute.plan.codec import Malformed, decode, encode


@dataclass(frozen=True)
class Calibration:
    """All that any 8-bit route needs of the samples."""

    clips: Mapping[str, Mapping[str, float]] = field(default_factory=dict)
    """By layer, and then by method."""
    ranking: tuple[str, ...] | None = None
    """The most sensitive first, in a record that has this in place of `effects`."""
    channels: Mapping[str, Channels] = field(default_factory=dict)
    effects: Mapping[str, tuple[Effect, ...]] = field(default_factory=dict)
    """For each precision and kind of scales that they were measured at, as in `int8 row`."""


@dataclass(frozen=True)
class LayerRecord:
    """Its field names are the format. Three are those of `PrecisionPolicy`, and four stand for `Calibration`."""

    precisions: Mapping[str, Literal["fp32", "tf32", "fp16", "bf16", "fp8", "int8"]] = field(default_factory=dict)
    wide: tuple[str, ...] = ()
    clips: Mapping[str, float] = field(default_factory=dict)
    calibration: Mapping[str, Mapping[str, float]] | None = None
    ranking: tuple[str, ...] | None = None
    measured: bool | None = None
    """Whether the model was run on samples. A calibration table gives clips without them."""
    checked: bool = False
    """Kernels check 8-bit inputs against the peaks in `calibration`. A table's ranges are meant to saturate."""
    channels: Mapping[str, Channels] = field(default_factory=dict)
    """By layer. One without them has one scale for its input."""
    effects: Mapping[str, tuple[Effect, ...]] = field(default_factory=dict)

    @staticmethod
    def from_json(stored: Mapping[str, Any] | None) -> "LayerRecord":
        try:
            record = decode(LayerRecord, {} if stored is None else stored, "settings.layers")
            if any(set(METHODS) - clips.keys() for clips in (record.calibration or {}).values()):
                raise Malformed("settings.layers.calibration lacks a method")
            for name, seen in record.channels.items():
                if not seen.values or len(seen.values) % 16 or not np.isfinite(seen.table).all():
                    raise Malformed(f"settings.layers.channels.{name} is not a table of finite numbers")
                if len(seen.common) % seen.count:
                    raise Malformed(f"settings.layers.channels.{name} lacks the factors of some channels")
            if not all(x.loss >= 0 and 0 < x.gain <= 1 for each in record.effects.values() for x in each):
                raise Malformed("settings.layers.effects has a loss or a gain that is out of range")
        except Malformed as error:
            raise Error(
                f"The plan is damaged: its per-layer precisions cannot be read ({error}); build it again"
            ) from None
        return record

    def to_json(self) -> dict[str, Any]:
        always: dict[str, Any] = {"precisions": {}, "wide": [], "clips": {}}
        return always | ({} if self.calibration is None else {"ranking": None}) | encode(self)

    @property
    def rests_on_samples(self) -> bool:
        return bool(self.wide or self.clips) if self.measured is None else self.measured

    @property
    def calibrated(self) -> Calibration:
        """A record with only the clips in use, as from a calibration table, has them for every method."""
        if self.calibration is not None:
            return Calibration(self.calibration, self.ranking, self.channels, self.effects)
        kept = tuple(name for name, precision in self.precisions.items() if precision == "fp16" and name in self.clips)
        return Calibration({name: dict.fromkeys(METHODS, clip) for name, clip in self.clips.items()}, kept or None)
