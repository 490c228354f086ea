"""Building and loading engines."""

from __future__ import annotations

import logging
import os
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from numbers import Integral
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

from hotroute.backends import knob_set, open_compiler, parse_device, require_gpu, resolve_device
from hotroute.compiler.autotune.timing_cache import CacheFiles, prepare
from hotroute.core.accuracy.gate import MetricLike
from hotroute.core.engine import Engine, Progress
from hotroute.core.errors import Error
from hotroute.core.knobs import KnobSet, Route
from hotroute.core.options import BuildOptions, Profile, as_feeds
from hotroute.core.sizes import bounds, typical
from hotroute.core.tensors import Feed, TensorSpec
from hotroute.plan.file import Plan, read_plan, write_plan
from hotroute.runtime.deferred import DeferredEngine, plan_of, unwrapped
from hotroute.runtime.engine import ProgramEngine

if TYPE_CHECKING:
    from hotroute.model import ModelLike

    Weights: TypeAlias = ModelLike | Mapping[str, Any]

_log = logging.getLogger("hotroute")
_refitting = threading.Lock()
"""A refit starts from the weights that the one before it left."""


def build(
    model: ModelLike,
    device: str = "auto",
    precision: str = "fp32",
    io: str | None = None,
    route: str = "",
    profile: Profile | Sequence[Profile] | None = None,
    strict: bool = False,
    inputs: Feed | Sequence[Feed] | None = None,
    target: str | None = None,
    *,
    constants: Mapping[str, Any] | None = None,
    state: Mapping[str, str] | None = None,
    refittable: bool = False,
    timing_cache: CacheFiles | None = None,
    dump: str | os.PathLike[str] | None = None,
    progress: Progress | None = None,
) -> Engine:
    """Builds one engine, with no search over routes.

    Args:
        model: An ONNX file's path, its bytes, or an `onnx.ModelProto`, which is left unchanged.
        device: `cuda`, `cuda:N`, `cpu`, `sim`, or `auto`: cuda if it is usable, else cpu.
        precision: The value of the knob `-precision`, unless `route` sets it.
        io: `"fp16"` makes float inputs and outputs float16. None keeps the model's types.
        route: `-knob=value ...`. `knobs(device)` lists the knobs.
        profile: `{input: (min, opt, max)}` shapes, or a list of these. A glob covers many inputs.
        strict: Makes it an error for a node to fall back to the CPU.
        inputs: Sample feeds. Axes that no profile covers take their range from these.
        target: A GPU architecture, such as `"sm_90"`, to compile for with no GPU. The engine saves but does not run.
        constants: `{input: value}`. These inputs become constants, and the engine does not take them.
        state: `{input: output}`. A context keeps these inputs, and each output is its input's next value. Names with
            `*` are paired by what it matches.
        refittable: Keeps the values of weights out of the kernels, so that `refit` can change them.
        timing_cache: A file of tactic timings to read and extend, in place of the user's own. Given a list, the first
            is that file, and gains the records of the others.
        dump: A folder for the graph after each pass, the reasons that fusions were refused, and each kernel's source.
        progress: Called with a stage's name, how many of its items are done, and how many it has.
    """
    from hotroute.model import Model
    from hotroute.model.arguments import specialized

    options = BuildOptions(resolve_device(device, target), io, None, strict, as_feeds(inputs), target)
    chosen = _route(knob_set(options.device), options.device, precision, route)
    if dump is not None and options.device == "cpu":
        raise Error("A dump shows the stages of the GPU compiler; give a target such as sm_90, or the device sim")
    opened, options = specialized(Model.open(model), options, profile, constants, state)
    options = replace(options, dump=None if dump is None else Path(dump))
    options = replace(options, refittable=bool(refittable), timing_cache=prepare(timing_cache))
    return open_compiler(opened, options).build(chosen, progress)


def load(path: str | os.PathLike[str] | bytes, device: str = "auto", *, weight_budget: int | None = None) -> Engine:
    """Loads a plan file, or its bytes. A GPU plan holds native code: load only plans that you trust.

    With `auto`, a plan runs on the kind of device that it was built for. `cpu` runs any plan from the ONNX model
    inside it, and `sim` compiles that model again for the simulator. A stripped plan runs only after a `refit`.

    With a `weight_budget`, at most that many bytes of weights are on the GPU. Each run copies the rest from pinned
    host memory, while earlier kernels run.
    """
    device = parse_device(device)
    if weight_budget is not None and (not isinstance(weight_budget, Integral) or weight_budget < 0):
        raise Error(f"weight_budget is a whole number of bytes, such as 2**30, not {weight_budget!r}")
    return open_plan(read_plan(path), device, None if weight_budget is None else int(weight_budget))


def device_for(plan: Plan, device: str) -> str:
    """Where a plan will run: with `auto`, on the kind of device that it was built for."""
    if device != "auto":
        return device
    return "cpu" if plan.device == "cpu" else "cuda:0"


def open_plan(plan: Plan, device: str, weight_budget: int | None = None, lazy: bool = False) -> Engine:
    """`load`, for a plan that has been read and a device that has been parsed. See `ProgramEngine` for `lazy`."""
    device = device_for(plan, device)
    if device in ("cpu", "sim"):
        engine = _deferred(plan, device) if plan.stripped else build_again(plan, device)
        if isinstance(engine, ProgramEngine):
            engine.set_weight_budget(weight_budget)
        return engine
    if plan.device == "cpu":
        raise Error(f'The plan was built for the CPU and has no kernels; use device="cpu", or build for {device}')
    if plan.binaries and "assumed" not in plan.report:
        _log.warning("This plan's kernels check neither indices nor float16 overflow; run `hotroute rebuild` on it.")
    ordinal, islands = require_gpu(device), None
    from hotroute.runtime.cuda.device import CudaDevice

    if plan.islands and not plan.stripped:
        from hotroute.model.ort.islands import open_islands

        islands = open_islands(plan.islands, plan.extras, plan.source)
    return ProgramEngine(plan, CudaDevice(ordinal), islands=islands, weight_budget=weight_budget, lazy=lazy)


def rebuild(
    path: str | os.PathLike[str] | bytes,
    device: str = "auto",
    target: str | None = None,
    *,
    route: str = "",
    weights: Weights | None = None,
    inputs: Feed | Sequence[Feed] | None = None,
    timing_cache: CacheFiles | None = None,
    progress: Progress | None = None,
    metric: MetricLike = None,
    check: bool = True,
) -> Engine:
    """Builds a plan's model again, for this machine or for `target`, with its shapes, route and calibration.

    None of the plan's kernels is loaded. Its route is a hint: it is kept only between two GPUs or two CPUs, without
    any term that this version does not know, and `route` overrides it. `weights` is as for `refit`. With `inputs`,
    ranges are measured again, and a tuned plan must pass its gate on them. `metric` and `check` are as for `refit`.
    """
    plan, device = read_plan(path), resolve_device(device, target)
    judged = _judge(plan, inputs, metric, check)
    if plan.route and not plan.suits(device):
        _log.warning("The plan's route '%s' is left out: a GPU and the CPU have different knobs.", plan.route)
    return judged(build_again(plan, device, target, route, weights, inputs, timing_cache, progress, measure=True))


def refit(
    engine: Engine,
    weights: Weights,
    inputs: Feed | Sequence[Feed] | None = None,
    *,
    metric: MetricLike = None,
    check: bool = True,
) -> None:
    """Gives an engine and its contexts new weights. On a GPU, nothing is compiled or timed.

    Only a plan from another version of hotroute, if its kernels no longer match, is built again.

    Values that the engine's kernels do not suit are refused by name. After any refusal, the engine is as it was.

    Args:
        engine: From `build`, `load`, `rebuild` or `tune`.
        weights: A dict of arrays by their ONNX names, or a model that differs from the engine's only in its weights.
            Weights left out keep their values, so a stripped engine needs them all.
        inputs: Sample feeds. An engine that measured ranges on samples needs them, to measure again. A tuned
            engine must pass its gate on them with the new weights.
        metric: In place of the gate's. A plan holds only the name of a function, so `relative` stands in for one that
            is not given again.
        check: False skips the gate.
    """
    from hotroute.compiler.refit.new_weights import applied
    from hotroute.cpu.engine import CpuEngine

    with _refitting:
        engine = unwrapped(engine)
        plan = plan_of(engine)
        judged = _judge(plan, inputs, metric, check)
        if isinstance(engine, ProgramEngine):
            from hotroute.compiler.refit.refit import Outdated, refitted
            from hotroute.model.ort.islands import open_islands, with_optimizations

            try:
                plan = refitted(plan, *applied(plan, weights, as_feeds(inputs)))
            except Outdated as outdated:
                engine.require_no_contexts(str(outdated))
                _log.warning("%s, so it is built again.", outdated)
                device, target = engine.built_on
                return engine.become(judged(build_again(plan, device, target, weights=weights, inputs=inputs)))
            except MemoryError as error:
                raise Error(f"The weights do not fit in memory, or the plan is damaged ({error})") from None
            islands = open_islands(plan.islands, plan.extras, plan.source)
            plan = replace(plan, pipelines=tuple(with_optimizations(each, islands) for each in plan.pipelines))
            judged(engine.with_weights(plan, islands))
            engine.adopt(plan, islands)
        elif isinstance(engine, DeferredEngine):
            engine.built = judged(build_again(plan, engine.device, weights=weights, inputs=inputs))
        else:
            built = judged(build_again(plan, "cpu", weights=weights, inputs=inputs))
            assert isinstance(engine, CpuEngine) and isinstance(built, CpuEngine)
            engine.adopt(built)


def _judge(
    plan: Plan, inputs: Feed | Sequence[Feed] | None, metric: MetricLike, check: bool
) -> Callable[[Engine], Engine]:
    """Hands back an engine that was made from `plan`, unless it fails that plan's gate on the samples."""
    from hotroute.compiler.refit.gate import require_gate

    samples = as_feeds(inputs)
    if metric is not None and not samples:
        raise Error("A metric needs samples to score; give inputs too")

    def judged(engine: Engine) -> Engine:
        if check and samples and (metric is not None or plan.settings.get("gate")):
            require_gate(plan_of(engine), lambda: _runnable(engine), samples, metric)
        return engine

    return judged


def _runnable(engine: Engine) -> Engine:
    """For an engine that only saves, one that gives its answers on this machine."""
    if not isinstance(engine, ProgramEngine) or engine.has_device:
        return engine
    try:
        return open_plan(engine.plan, "auto")
    except Error:
        _log.warning("No GPU here takes the plan, so its gate runs on sim, slowly. check=False (--no-check) skips it.")
        return open_plan(engine.plan, "sim")


def save_stripped(engine: Engine, path: str | os.PathLike[str]) -> None:
    """Writes an engine's plan without its weights. Once loaded, it needs a `refit` before it runs."""
    from hotroute.compiler.refit.new_weights import without_weights

    write_plan(without_weights(plan_of(engine)), path)


def knobs(device: str = "auto") -> dict[str, Any]:
    """The knobs of a device, in TensorRT's JSON form. The device need not be present."""
    device = parse_device(device)
    return knob_set(resolve_device(device) if device == "auto" else device).database()


def _parsed(knobs: KnobSet, text: str) -> Route:
    if not isinstance(text, str):
        raise Error(f'A route is a string such as "-precision=fp32", not {type(text).__name__}')
    return knobs.parse(text)


def _route(knobs: KnobSet, device: str, precision: str, text: str) -> Route:
    """The route that `text` spells, on top of `precision`."""
    route, knob = _parsed(knobs, text), knobs["precision"]
    if knob in route:
        return route
    try:
        value = knob.parse(str(precision))
    except Error:
        raise Error(f"Precision {precision!r} is not offered on {device}; use {' or '.join(knob.values)}") from None
    return route if value == knob.default else Route().set(knob, value) | route


def build_again(
    plan: Plan,
    device: str,
    target: str | None = None,
    route: str = "",
    weights: Weights | None = None,
    inputs: Feed | Sequence[Feed] | None = None,
    timing_cache: CacheFiles | None = None,
    progress: Progress | None = None,
    measure: bool = False,
) -> Engine:
    """Without `measure`, `inputs` are used only if new weights have outdated what the plan measured."""
    from hotroute.model import Model

    options, chosen = _options_of(plan, device, target), _route_of(plan, device) | _parsed(knob_set(device), route)
    samples = as_feeds(inputs)
    if weights is None:
        model = Model.from_source(plan.source)
    else:
        from hotroute.compiler.refit.new_weights import applied

        model, _, needed = applied(plan, weights, samples, on_cpu=device == "cpu")
        measure |= bool(needed)
        options = replace(options, optimization=None)
    if measure and samples:
        options = replace(options, inputs=samples, layers=None)
    return open_compiler(model, replace(options, timing_cache=prepare(timing_cache))).build(chosen, progress)


def _deferred(plan: Plan, device: str) -> Engine:
    from hotroute.cpu.engine import outline
    from hotroute.model.refitting import model_of
    from hotroute.runtime.describe import describe_plan

    if device == "sim" and plan.profiles:
        return DeferredEngine(plan, device, describe_plan(plan))
    described = outline(model_of(plan), BuildOptions.from_json(plan.settings).io, str(_route_of(plan, device)))
    return DeferredEngine(plan, device, described | {"overrides": {}, "stripped": True, "fingerprint": ""})


def _options_of(plan: Plan, device: str, target: str | None = None) -> BuildOptions:
    options = replace(BuildOptions.from_json(plan.settings), device=device, target=target)
    if device != "cpu" and plan.profiles:
        # The ranges may have come from sample inputs, which a plan does not keep.
        from hotroute.model.profiles import value_ranges

        values = list(map(value_ranges, plan.signatures))
        options = replace(
            options, profile=list(map(_profile_of, plan.signatures)), values=values if any(values) else ()
        )
    return options


def _route_of(plan: Plan, device: str) -> Route:
    """A plan's route means something only to the kind of device that it was for."""
    route, knobs = Route(), knob_set(device)
    for term in plan.route.split() if plan.suits(device) else ():
        try:
            route |= knobs.parse(term)
        except Error as unknown:
            _log.warning("The plan's %s is left out. %s", term, unknown)
    return route


def _profile_of(inputs: Sequence[TensorSpec]) -> Profile:
    return {
        spec.name: (
            [bounds(size)[0] for size in spec.shape],
            [typical(size) for size in spec.shape],
            [bounds(size)[1] for size in spec.shape],
        )
        for spec in inputs
    }
