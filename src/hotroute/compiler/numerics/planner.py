"""Settles each ONNX node's precision for one route, from its rules and from what sample inputs show."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import chain
from typing import Any, TypeAlias

from hotroute.compiler.ir.annotations import Channels
from hotroute.compiler.ir.target import Target
from hotroute.compiler.numerics import calibration, mix
from hotroute.compiler.numerics.coding import HEADROOM, roomy_clip
from hotroute.compiler.numerics.layer_inputs import SCALES
from hotroute.compiler.numerics.layer_record import Calibration, LayerRecord
from hotroute.compiler.numerics.mix import KEEP, LOSS, Effect
from hotroute.compiler.numerics.precision import PRECISION, PrecisionPolicy
from hotroute.compiler.numerics.weights import WEIGHTS
from hotroute.core.errors import Error, NeedsSamples
from hotroute.core.knobs import Knob, Route, switch
from hotroute.core.layer_rules import LAYERS, parse_rules, resolve
from hotroute.core.options import BuildOptions
from hotroute.model import Model
from hotroute.model.quantization.statistics import LIMITS, Histogram
from hotroute.model.wiring import inner_nodes, named_nodes

MEASURE_RANGES = switch(
    "precision.ranges", True, "With sample inputs, keep in float32 each tensor that float16's range would not hold."
)
CALIBRATION = Knob(
    "precision.calibration",
    "auto",
    ("auto", *calibration.METHODS),
    "Where int8 clips a layer's input: for the least squared error, at its maximum, or at its 99.99th percentile. "
    "Where channels are balanced, `auto` is the maximum, or more if many values come near to it. Otherwise it is the "
    "least squared error.",
)

Measure: TypeAlias = Callable[[Route, PrecisionPolicy, LayerRecord], tuple[Effect, ...]]
"""Finds each layer's effect on the samples, given a route that has them all in 8 bits, and its policy and record."""

_SAFE_PEAKS = 2.0**-11, 65504 / 4
"""Peaks in this range suit float16, with room for inputs that the samples did not show."""


class PrecisionPlanner:
    """Measurements are made once, when a route first needs them."""

    def __init__(self, model: Model, options: BuildOptions, target: Target, measure: Measure | None = None) -> None:
        self._model, self._options, self._target, self._measure = model, options, target, measure
        self._earlier = None if options.layers is None else LayerRecord.from_json(options.layers)
        self._effects = dict(self._earlier.effects if self._earlier else {})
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
        if base[PRECISION] == "int8" and self._options.inputs:
            space[CALIBRATION.name] = CALIBRATION.values
        if base[PRECISION] in LIMITS and self._options.inputs:
            space[SCALES.name] = ["row", "row_only"]
            space[KEEP.name] = [count for count in KEEP.values if count < len(self._seen)]
        return space

    def policy(self, route: Route) -> PrecisionPolicy:
        if route[WEIGHTS] == "fp8" and not self._target.has_fp8:
            raise Error(f"-{WEIGHTS.name}=fp8 needs sm_89 or later, and this is sm_{self._target.capability}; use int8")
        ruled = self._ruled(route)
        asked = {route[PRECISION], *ruled.values()}
        for precision in sorted(asked & LIMITS.keys()):
            self._require(precision)
        known = self._calibration(asked)
        clips = {
            name: each.get(_method(precision, route, name in known.channels), each["max"])
            for name, each in known.clips.items()
            if (precision := ruled.get(name, route[PRECISION])) in LIMITS
        }
        kept = self._kept(route, ruled)
        if self._earlier is not None:
            wide = frozenset(self._earlier.wide)
        else:
            wide = self._wide if self._options.inputs and _measures_ranges(route, asked) else frozenset()
        had_samples = bool(self._earlier.measured if self._earlier else self._options.inputs)
        measured = _measured_names(self._model, route, asked, had_samples)
        limits = _limits(known, clips) if self._checks else {}
        channels = _channels(known, clips)
        return PrecisionPolicy(ruled | dict.fromkeys(kept, "fp16"), wide, clips, measured, limits, channels)

    def record(self, route: Route, policy: PrecisionPolicy) -> LayerRecord | None:
        """What a plan keeps, so that it can be refitted and built again without the samples."""
        asked = {route[PRECISION], *policy.precisions.values()}
        known = self._calibration(asked)
        had_samples = bool(self._options.inputs) if self._earlier is None else self._earlier.rests_on_samples
        # That no tensor was seen to be wide is a measurement too.
        measured = had_samples and (_measures_ranges(route, asked) or bool(policy.clips))
        if not measured and not known.clips and policy == PrecisionPolicy():
            return None
        precisions: Any = policy.precisions
        checked = self._checks and bool(known.clips)
        calibrated, ranking = (known.clips, known.ranking) if known.clips else (None, None)
        wide = tuple(sorted(policy.wide))
        effects = known.effects
        if mix.mixes(route) and (key := _recipe(route)) in self._effects:  # and not what other routes had measured
            effects = {**effects, key: self._effects[key]}
        return LayerRecord(
            precisions, wide, policy.clips, calibrated, ranking, measured, checked, known.channels, effects
        )

    def why_all_are_kept(self, route: Route) -> str | None:
        """For a route that asks for 8 bits and has no layer in them, if its own knobs are the cause."""
        if not mix.mixes(route) or not (effects := self._effects.get(_recipe(route))):
            return None
        best = min(effects, key=lambda effect: effect.loss)
        if best.loss <= mix.allowed_loss(route):
            return "its other knobs leave every layer in more bits"
        return (
            f"no layer can be spared within -{LOSS.name}={route[LOSS]}: "
            f"the least sensitive, {best.layers[0]!r}, alone loses {best.loss:.2g}"
        )

    @property
    def _checks(self) -> bool:
        return self._earlier is None or self._earlier.checked

    def _ruled(self, route: Route) -> dict[str, str]:
        ruled: dict[str, str] = {}
        for rule in parse_rules(route[LAYERS]):
            selected = resolve([rule], chain(self._nodes, *self._inner.values()), PRECISION.values)
            ruled |= dict.fromkeys(self._with_inner(selected), rule.precision)
        return ruled

    def _with_inner(self, names: Iterable[str]) -> list[str]:
        return [each for name in names for each in (name, *(inner for inner, _ in self._inner.get(name, ())))]

    def _calibration(self, precisions: set[str]) -> Calibration:
        if self._earlier is not None:
            return self._earlier.calibrated
        return self._measured if self._options.inputs and precisions & LIMITS.keys() else Calibration()

    def _kept(self, route: Route, ruled: Mapping[str, str]) -> list[str]:
        """The layers that the route's knobs leave in fp16. One that has a rule of its own follows that."""
        known = self._calibration({route[PRECISION]})
        if not mix.mixes(route) or route[PRECISION] not in LIMITS or not known.clips:
            return []
        effects = self._effects_at(route)
        if effects is None and not route[LOSS]:  # The order at another precision will do, though not the losses.
            if known.ranking is not None:
                return [name for name in known.ranking if name not in ruled][: route[KEEP]]
            effects = next(iter(known.effects.values()), None)
        if effects is None:
            knob = LOSS if route[LOSS] else KEEP
            raise NeedsSamples(f"-{knob.name} ranks the layers on sample inputs, which the earlier build did not do")
        free = (replace(each, layers=tuple(name for name in each.layers if name not in ruled)) for each in effects)
        return mix.kept([each for each in free if each.layers], route)

    def _effects_at(self, route: Route) -> tuple[Effect, ...] | None:
        if (key := _recipe(route)) not in self._effects and self._earlier is None and self._measure:
            knobs: list[Knob[Any]] = [PRECISION, SCALES, CALIBRATION, MEASURE_RANGES]
            plain = Route({knob.name: route[knob] for knob in knobs})
            record = self.record(plain, policy := self.policy(plain)) or LayerRecord()
            self._effects[key] = self._measure(plain, policy, replace(record, checked=False))
        return self._effects.get(key)

    def _require_hardware(self) -> None:
        if not self._target.has_fp8:
            raise Error(
                f"fp8 needs sm_89 or later, and this build is for sm_{self._target.capability}; use int8 or fp16"
            )

    def _require(self, precision: str) -> None:
        if precision == "fp8":
            self._require_hardware()
        if self._earlier is None and precision not in self._offered:
            own = "Without QuantizeLinear and DequantizeLinear nodes, " * (precision == "int8")
            raise NeedsSamples(f"{own}{precision} needs real sample inputs to calibrate on")

    @cached_property
    def _inner(self) -> dict[str, list[tuple[str, str]]]:
        return inner_nodes(self._model.proto)

    @cached_property
    def _wide(self) -> frozenset[str]:
        peaks = calibration.peaks(self._model, self._options.inputs)
        names = {name for name, peak in peaks.items() if peak and not _SAFE_PEAKS[0] <= peak <= _SAFE_PEAKS[1]}
        return frozenset([*self._with_inner(names), *calibration.results_of(self._model, names)])

    @cached_property
    def _seen(self) -> dict[str, calibration.Seen]:
        """From every other sample, so that the tuner's gate also scores inputs that calibration has not seen."""
        return calibration.layer_inputs(self._model, self._options.inputs[::2])

    @cached_property
    def _measured(self) -> Calibration:
        seen = self._seen.items()
        clips = {name: _clips(each.histogram) for name, each in seen}
        return Calibration(clips, None, {name: each.channels for name, each in seen if each.channels})


def recorded_policy(record: LayerRecord, model: Model, route: Route) -> PrecisionPolicy:
    """The policy that a plan was built with."""
    measured = _measured_names(model, route, {route[PRECISION], *record.precisions.values()}, bool(record.measured))
    limits = _limits(record.calibrated, record.clips) if record.checked else {}
    channels = _channels(record.calibrated, record.clips)
    return PrecisionPolicy(record.precisions, frozenset(record.wide), record.clips, measured, limits, channels)


def _channels(known: Calibration, layers: Iterable[str]) -> dict[str, Channels]:
    return {name: known.channels[name] for name in layers if name in known.channels}


def _limits(known: Calibration, layers: Iterable[str]) -> dict[str, float]:
    return {name: HEADROOM * known.clips[name]["max"] for name in layers if name in known.clips}


def _measured_names(model: Model, route: Route, precisions: set[str], had_samples: bool) -> frozenset[str]:
    """Samples show the inputs and the nodes of the main graph, but not what is inside a subgraph or a function."""
    if not had_samples or not _measures_ranges(route, precisions):
        return frozenset()
    return frozenset((*(name for name, _ in named_nodes(model.proto.graph)), *(each.name for each in model.inputs)))


def _clips(histogram: Histogram) -> dict[str, float]:
    return {way: histogram.clip(way) for way in calibration.METHODS} | {"roomy": roomy_clip(histogram)}


def _method(precision: str, route: Route, has_channels: bool) -> str:
    """FP8 gains nothing by clipping. Nor does a balanced input, and a vision transformer needs its few huge values."""
    if precision == "int8" and route[CALIBRATION] != "auto":
        return route[CALIBRATION]
    return "max" if precision == "fp8" else "roomy" if has_channels and route[SCALES] != "tensor" else "mse"


def _recipe(route: Route) -> str:
    return f"{route[PRECISION]} {route[SCALES]}"


def _measures_ranges(route: Route, precisions: set[str]) -> bool:
    return route[MEASURE_RANGES] and bool(precisions - {"fp32", "tf32", "bf16"})
