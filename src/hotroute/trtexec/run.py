"""One engine: building or loading it, then checking, timing and reporting on it."""

import json
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from hotroute.api import device_for, open_plan, rebuild, save_stripped
from hotroute.backends import knob_set, open_compiler, resolve_device
from hotroute.compiler.autotune.timing_cache import TimingCache
from hotroute.core.accuracy.gate import Gate
from hotroute.core.engine import Engine
from hotroute.core.errors import Error
from hotroute.core.files import replace_atomically, scratch_folder
from hotroute.core.options import BuildOptions
from hotroute.core.raw import dimensions
from hotroute.core.state import require_stateless
from hotroute.core.tensors import Feed, require_tensors
from hotroute.core.text import parse_bytes
from hotroute.model import Model
from hotroute.model.profiles import signatures
from hotroute.model.refitting import model_of
from hotroute.plan.file import read_plan
from hotroute.runtime.deferred import unwrapped
from hotroute.runtime.engine import ProgramEngine
from hotroute.trt import routes
from hotroute.trt.metadata import DEBUG_OUTPUT
from hotroute.trt.runtime import needs_rebuild
from hotroute.trt.writer import ADDED
from hotroute.trtexec import accuracy, flags, layers, tensors
from hotroute.trtexec.arguments import Arguments
from hotroute.trtexec.building import build_options, calibration, implied_route, needs_calibration
from hotroute.trtexec.interface import adapted
from hotroute.trtexec.log import log, progress
from hotroute.trtexec.refitting import is_stripped, refitted
from hotroute.trtexec.shapes import by_tensor
from hotroute.trtexec.summary import log_summary
from hotroute.trtexec.timing import measure
from hotroute.trtexec.workload import RunWorkload


def asked_device(arguments: Arguments) -> str:
    """`auto`, `cuda:N`, `cpu` or `sim`."""
    kind, ordinal = arguments[flags.KIND], arguments[flags.DEVICE]
    return f"cuda:{ordinal}" if kind == "cuda" or ordinal else kind


def open_model(arguments: Arguments, device: str) -> tuple[BuildOptions, RunWorkload]:
    path = arguments[flags.ONNX]
    assert path is not None
    model, io = adapted(arguments, Model.open(path), device)
    options = build_options(arguments, model, device, io)
    return options, RunWorkload(arguments, model, options.io, signatures(model, options))


def run_once(arguments: Arguments) -> None:
    device, plan_file = asked_device(arguments), arguments[flags.LOAD_ENGINE]
    if plan_file:
        plan = read_plan(plan_file)
        require_stateless(plan.settings, "hotroute-exec")
        device = device_for(plan, device)
        model, options = model_of(plan), BuildOptions.from_json(plan.settings)
        inputs = plan.signatures or signatures(model, options)
        workload = RunWorkload(arguments, model, options.io, inputs)
    else:
        device = resolve_device(device)
        options, workload = open_model(arguments, device)
    feeds = [] if arguments[flags.SKIP_INFERENCE] else workload.feeds()
    start = time.monotonic()
    if not plan_file:
        engine = _build(workload, options, feeds)
    elif needs_rebuild(plan, device):
        engine = rebuild(plan_file, device)
    else:
        engine = open_plan(plan, device, lazy=flags.WEIGHT_BUDGET in arguments)
    log.info("Engine %s in %g sec.", "loaded" if plan_file else "built", time.monotonic() - start)
    try:
        is_sampled = flags.REFIT_FROM in arguments and workload.is_loaded
        engine = refitted(arguments, engine, (feeds or workload.feeds()) if is_sampled else ())
        _limit_weights(arguments[flags.WEIGHT_BUDGET], unwrapped(engine))
        failures = _check(workload, engine, feeds)
    except (Error, OSError, MemoryError, KeyboardInterrupt):
        _set_aside(arguments, engine)
        raise
    if failures:
        _set_aside(arguments, engine)
    elif not plan_file:
        save(arguments, engine, arguments[flags.SAVE_ENGINE])
    report(workload, engine, feeds, device)
    if failures:
        raise Error(f"The accuracy check failed: {'; '.join(failures)}")


def save(arguments: Arguments, engine: Engine, path: Path | None) -> None:
    """With no file to save to, a temporary one gives the size."""
    with scratch_folder() as folder:
        path = path or Path(folder, "engine.plan")
        if is_stripped(arguments):
            save_stripped(engine, path)
        else:
            engine.save(path)
        log.info("Created engine with size: %g MiB", path.stat().st_size / 2**20)


def _set_aside(arguments: Arguments, engine: Engine) -> None:
    """Keeps a build that did not pass, since the fault may lie in the samples or the threshold."""
    if path := arguments[flags.SAVE_ENGINE]:
        try:
            save(arguments, engine, aside := Path(f"{path}.failed"))
            log.warning("The engine did not pass, so it is saved as %s, and %s is not written", aside, path)
        except Error as error:
            log.warning("%s", error)


def report(workload: RunWorkload, engine: Engine, feeds: Sequence[Feed], device: str) -> None:
    """Times the engine on the last feed, if there is one, and logs and writes whatever the flags ask for."""
    arguments = workload.arguments
    if flags.DUMP_LAYERS in arguments or flags.EXPORT_LAYERS in arguments:
        info = layers.layer_info(engine, workload, arguments[flags.VERBOSITY])
        _export(arguments[flags.EXPORT_LAYERS], info)
        if flags.DUMP_LAYERS in arguments:
            log.info("Layer Information:\n%s", json.dumps(info, indent=2))
    if flags.DUMP_RANGES in arguments:
        layers.log_profiles(workload)
    if not feeds:
        return
    _report_outputs(arguments, feeds[-1], engine.run(feeds[-1]))
    warm_ups, queries = measure(arguments, engine, feeds[-1], device)
    log_summary(arguments, warm_ups, queries)
    if flags.EXPORT_TIMES in arguments:
        _export(arguments[flags.EXPORT_TIMES], [query.to_json() for query in queries])
    if flags.DUMP_PROFILE in arguments or flags.EXPORT_PROFILE in arguments:
        table = layers.layer_times(engine, workload, feeds[-1])
        _export(arguments[flags.EXPORT_PROFILE], table)
        if flags.DUMP_PROFILE in arguments:
            layers.log_layer_times(table)


def _build(workload: RunWorkload, options: BuildOptions, feeds: Sequence[Feed]) -> Engine:
    arguments, model = workload.arguments, workload.model
    given = knob_set(options.device).parse(arguments[flags.ROUTE])
    route = implied_route(arguments, options.device, {name: [value] for name, value in given.settings.items()}) | given
    options = replace(options, layers=calibration(arguments, model, route, options.device))
    is_uncalibrated = not (workload.is_loaded or options.layers) and needs_calibration(route, model, options.device)
    if is_uncalibrated and any(flag in arguments for flag in flags.KEEP_RESULTS):
        route, is_uncalibrated = routes.without_8_bits(route, "fp16"), False
        log.warning("With no %s there is nothing to calibrate on, so fp16 is used in place of 8 bits", flags.INPUTS)
    log.info("Building for %s with the route '%s'", options.device, route)
    if workload.is_loaded or is_uncalibrated:
        options = replace(options, inputs=tuple(feeds or workload.feeds()))
        if not workload.is_loaded:
            log.warning("With no %s, scales are calibrated on generated inputs: fit only for timing", flags.INPUTS)
    known = TimingCache(options.timing_cache).count if flags.CACHE_MISS in arguments and options.timing_cache else None
    engine = open_compiler(model, options).build(route, progress)
    if options.timing_cache and known not in (None, TimingCache(options.timing_cache).count):
        raise Error(f"{options.timing_cache} lacked some of this build's tactics, and {flags.CACHE_MISS} is given")
    return engine


def _limit_weights(asked: str | None, engine: Engine) -> None:
    if asked in (None, "-2") or not isinstance(engine, ProgramEngine):
        return
    assert asked is not None
    total = engine.plan.weights_bytes
    if asked.endswith("%"):
        budget = int(total * float(asked[:-1]) / 100)
    else:
        budget = engine.automatic_weight_budget() if asked == "-1" else parse_bytes(asked, bare="B") or 0
    engine.set_weight_budget(budget)
    log.info("Weight streaming budget: %g of %g MiB", min(budget, total) / 2**20, total / 2**20)


def _check(workload: RunWorkload, engine: Engine, feeds: Sequence[Feed]) -> list[str]:
    """Logs the losses of each reference pair, and returns what is wrong."""
    arguments, failures = workload.arguments, []
    if flags.THRESHOLD in arguments:
        results = list(map(engine.run, feeds))
        given = list(map(workload.references, arguments.blocks(flags.PAIR), results))
        others = accuracy.other_answers(arguments, engine, feeds, given)
        for number, outputs in enumerate(results):
            gate = Gate([given[number]], accuracy.metric(arguments), arguments[flags.THRESHOLD], [others[number]])
            verdict = gate.judge([outputs])
            accuracy.log_losses(arguments, verdict.losses)
            if not verdict.passed:
                complaint = verdict.complaint.removesuffix(" (sample 0)")
                failures.append(f"in pair {number}, {complaint}" if len(feeds) > 1 else complaint)
    elif feeds and flags.SAVE_ENGINE in arguments:
        engine.run(feeds[-1])  # A fault in a kernel raises.
    return failures


def _report_outputs(arguments: Arguments, feed: Feed, outputs: Feed) -> None:
    marked = [name.removeprefix(DEBUG_OUTPUT) for name in outputs if name.startswith(DEBUG_OUTPUT)]
    for name, path in by_tensor(arguments[flags.SAVE_DEBUG], f"tensor marked by {flags.MARK_DEBUG}", marked).items():
        with replace_atomically(path) as file:
            file.write(outputs[DEBUG_OUTPUT + name].tobytes())
    feed, outputs = ({name: x for name, x in side.items() if not name.startswith(ADDED)} for side in (feed, outputs))
    for flag in (flags.EXPORT_OUTPUT, flags.DUMP_OUTPUT, flags.DUMP_RAW):
        if flag in arguments:
            require_tensors(outputs, f"{flag} cannot write it")
    if flags.EXPORT_OUTPUT in arguments:
        _export(arguments[flags.EXPORT_OUTPUT], tensors.as_json(outputs))
    if flags.DUMP_OUTPUT in arguments:
        log.info("Output Tensors:")
        for name, array in outputs.items():
            values = (f"{value:g}" if isinstance(value, float) else str(value) for value in array.ravel().tolist())
            log.info("%s: (%s)\n%s", name, dimensions(array.shape), " ".join(values))
    if flags.DUMP_RAW in arguments:
        tensors.write_raw(feed, "input")
        tensors.write_raw(outputs, "output")


def _export(path: Path | None, content: object) -> None:
    if path is not None:
        with replace_atomically(path) as file:
            file.write(json.dumps(content, allow_nan=False).encode() + b"\n")
