"""Settles each ONNX node's precision for one route, from its rules and from what sample inputs show."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

from hotroute.builder import calibration
from hotroute.core.errors import Error, NeedsSamples
from hotroute.core.knobs import Knob, Route, switch
from hotroute.core.layer_rules import LAYERS, parse_rules, resolve
from hotroute.core.options import BuildOptions
from hotroute.ir.nodes import Layers
from hotroute.kernels.tactic import Target
from hotroute.model import Model
from hotroute.model.wiring import named_nodes
from hotroute.passes.precision import PRECISION
from hotroute.passes.quantize import LIMITS

MEASURE_RANGES = switch(
    "precision.ranges", True, "With sample inputs, keep in float32 each tensor that float16's range would not hold."
)
CALIBRATION = Knob(
    "precision.calibration",
    "mse",
    calibration.METHODS,
    "Where int8 clips a layer's input: for the least squared error, at its maximum, or at its 99.99th percentile.",
)
KEEP = Knob(
    "precision.keep",
    0,
    (0, 1, 2, 4, 8, 16, 32),
    "At fp8 and int8, leave this many layers in fp16: those that lose most for the work that they would save.",
)

_ROOMY = 2.0**-11, 65504 / 4
"""Peaks in this range suit float16, with room for inputs that the samples did not show."""


class LayerChoice:
    """Measurements are made once, when a route first needs them."""

    def __init__(self, model: Model, options: BuildOptions, target: Target) -> None:
        self._model, self._options, self._target = model, options, target
        self._nodes = [(name, node.op_type) for name, node in named_nodes(model.proto.graph)]

    @property
    def _offered(self) -> set[str]:
        """The precisions that this model, its samples and the GPU allow."""
        offered = set(PRECISION.values) - LIMITS.keys()
        if self._options.inputs:
            return offered | ({"fp8", "int8"} if self._target.has_fp8 else {"int8"})
        return offered | {"int8" for _, op in self._nodes if op == "DequantizeLinear"}

    def space(self, base: Route) -> dict[str, Sequence[bool | int | str]]:
        """The precisions that can be built, and at 8 bits the knobs that win accuracy back."""
        space: dict[str, Sequence[Any]] = {PRECISION.name: [p for p in PRECISION.values if p in self._offered]}
        if base[PRECISION] in LIMITS and self._options.inputs:
            space[KEEP.name] = [count for count in KEEP.values if count < len(self._histograms)]
        if base[PRECISION] == "int8" and self._options.inputs:
            space[CALIBRATION.name] = CALIBRATION.values
        return space

    def layers(self, route: Route) -> Layers:
        precisions = resolve(parse_rules(route[LAYERS]), self._nodes, PRECISION.values)
        if self._options.layers is not None:
            if "fp8" in (route[PRECISION], *precisions.values()):
                self._require_hardware()
            return _recalled(self._options.layers, route, precisions)
        asked = {route[PRECISION], *precisions.values()}
        for precision in sorted(asked & LIMITS.keys()):
            self._require(precision)
        clips = {}
        for name, _ in self._nodes if self._options.inputs and asked & LIMITS.keys() else ():
            if (precision := precisions.get(name, route[PRECISION])) in LIMITS and name in self._histograms:
                clips[name] = self._histograms[name].clip(precision, route[CALIBRATION])
        if route[KEEP] and route[PRECISION] in LIMITS and clips:
            free = {name: self._histograms[name] for name in clips if name not in precisions}
            ranking = calibration.by_sensitivity(self._model, free, clips, route[PRECISION])
            precisions |= dict.fromkeys(ranking[: route[KEEP]], "fp16")
        peaks = self._peaks if self._options.inputs and _measures_ranges(route, asked) else {}
        wide = frozenset(name for name, peak in peaks.items() if peak and not _ROOMY[0] <= peak <= _ROOMY[1])
        return Layers(precisions, wide, clips)

    def is_measured(self, route: Route, layers: Layers) -> bool:
        """Whether `layers` rest on samples. That no tensor was seen to be wide is a measurement too."""
        earlier = self._options.layers
        had_samples = bool(self._options.inputs) if earlier is None else was_measured(earlier)
        asked = {route[PRECISION], *layers.precisions.values()}
        return had_samples and (_measures_ranges(route, asked) or bool(layers.clips and asked & LIMITS.keys()))

    def _require_hardware(self) -> None:
        if not self._target.has_fp8:
            raise Error(
                f"fp8 needs sm_89 or later, and this build is for sm_{self._target.capability}; use int8 or fp16"
            )

    def _require(self, precision: str) -> None:
        if precision == "fp8":
            self._require_hardware()
        if precision not in self._offered:
            own = "Without QuantizeLinear and DequantizeLinear nodes, " * (precision == "int8")
            raise NeedsSamples(f"{own}{precision} needs real sample inputs to calibrate on")

    @cached_property
    def _peaks(self) -> dict[str, float]:
        return calibration.peaks(self._model, self._options.inputs)

    @cached_property
    def _histograms(self) -> dict[str, calibration.Histogram]:
        """From every other sample, so that the tuner's gate also scores inputs that calibration has not seen."""
        return calibration.histograms(self._model, self._options.inputs[::2])


def _recalled(stored: Mapping[str, Any], route: Route, ruled: Mapping[str, str]) -> Layers:
    """An earlier build's measurements, under a route that may be another."""
    earlier = from_json(stored)
    if route[PRECISION] not in LIMITS or not earlier.clips:
        return replace(earlier, precisions=ruled)
    # Only `-precision.keep` leaves a layer with a clip in fp16. They are stored the most sensitive first.
    kept = [name for name, precision in earlier.precisions.items() if precision == "fp16" and name in earlier.clips]
    too_few = isinstance(count := stored.get("keep"), int) and count < route[KEEP]
    if too_few or stored.get("calibration", route[CALIBRATION]) != route[CALIBRATION]:
        knob: Knob[Any] = KEEP if too_few else CALIBRATION
        raise NeedsSamples(f"-{knob.name}={route[knob]} needs measuring again on sample inputs")
    return replace(earlier, precisions=dict.fromkeys(kept[: route[KEEP]], "fp16") | dict(ruled))


def _measures_ranges(route: Route, precisions: set[str]) -> bool:
    return route[MEASURE_RANGES] and bool(precisions - {"fp32", "tf32", "bf16"})


def was_measured(stored: Mapping[str, Any]) -> bool:
    return bool(stored.get("measured", stored.get("wide") or stored.get("clips")))


def to_json(layers: Layers, route: Route, measured: bool) -> dict[str, Any]:
    """What a plan keeps, so that it can be built again without the samples."""
    stored = {"precisions": dict(layers.precisions), "wide": sorted(layers.wide), "clips": dict(layers.clips)}
    fitted = {"keep": route[KEEP] * (route[PRECISION] in LIMITS), "calibration": route[CALIBRATION]}
    return {**stored, **(fitted if layers.clips else {}), "measured": measured}


def from_json(stored: Mapping[str, Any]) -> Layers:
    try:
        precisions = {str(name): PRECISION.parse(value) for name, value in stored.get("precisions", {}).items()}
        clips = {str(name): float(clip) for name, clip in stored.get("clips", {}).items()}
        return Layers(precisions, frozenset(map(str, stored.get("wide", ()))), clips)
    except (TypeError, ValueError, AttributeError):
        raise Error("The plan is damaged: its per-layer precisions cannot be read; build it again") from None
