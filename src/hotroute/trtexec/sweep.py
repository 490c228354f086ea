"""A sweep: hotroute's tuner, reported as trtexec reports its own."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

from hotroute.api import load
from hotroute.backends import knob_set, resolve_device
from hotroute.core.errors import Error
from hotroute.core.knobs import KnobSet
from hotroute.core.tensors import Feed
from hotroute.model.ort import reference
from hotroute.trt.export import BOUNDARY
from hotroute.trtexec import accuracy, flags
from hotroute.trtexec.arguments import Arguments
from hotroute.trtexec.building import implied_route
from hotroute.trtexec.cache import TuningCache
from hotroute.trtexec.log import log, mark, progress
from hotroute.trtexec.run import asked_device, open_model, report, save
from hotroute.trtexec.workload import RunWorkload
from hotroute.tuning import events
from hotroute.tuning.driver import Driver
from hotroute.tuning.engine.model import TunedModel
from hotroute.tuning.engine.request import EngineRequest
from hotroute.tuning.engine.result import TuneResult
from hotroute.tuning.engine.subject import EngineSubject
from hotroute.tuning.expression import parse_expression, read_expression
from hotroute.tuning.space import Space
from hotroute.tuning.strategies.registry import check_size, planned
from hotroute.tuning.sweep import Stop
from hotroute.tuning.trial import Config, NothingPassed, Trial, route_text


@dataclass
class _EventLogger:
    """Turns the tuner's events into log lines and rows of the cache."""

    arguments: Arguments
    knobs: KnobSet
    space: Space
    cache: TuningCache | None = None
    _task: str | None = None

    def spell(self, route: str) -> str:
        """Only the expression's own knobs, without those that other flags set."""
        config: Config = self.knobs.parse(route).settings
        return route_text({axis.name: config[axis.name] for axis in self.space.axes})

    def observe(self, event: events.Event) -> None:
        match event:
            case events.Started():
                log.info("Tuning on %s: the %s loss must be below %g", event.device, event.metric, event.threshold)
                if event.resumed:
                    log.info("Resuming after %d iterations", len(event.resumed))
                if self.cache:
                    self.cache.restore(event.resumed)
            case events.TrialStarted(index=index) if index >= 0:
                self._task = f"[iter={index}] BuildRoute = '{self.spell(event.route)}'"
                mark(f"TASK_BEGIN {self._task}")
            case events.TrialStarted():
                log.info("Timing the default route, to compare with: %s", self.spell(event.route))
            case events.TrialFinished(trial=trial) if trial.index >= 0:
                self._finish(trial)
            case events.Progressed():
                progress(event.stage, event.done, event.total)
            case events.Warned():
                log.warning("%s", event.message)

    def end_task(self, passed: bool) -> None:
        if self._task:
            mark(f"{'TASK_END' if passed else 'TASK_ABORT'} {self._task}")
        self._task = None

    def _finish(self, trial: Trial) -> None:
        if self.cache:
            self.cache.append(trial)
        accuracy.log_losses(self.arguments, trial.losses)
        for name, reason in trial.details.get("overrides", {}).items():
            log.warning("In iteration %d, -%s is not as asked: %s", trial.index, name, reason)
        if trial.ok:
            shared = "" if trial.same_as is None else ", shared with an earlier route that built the same program"
            log.info("Iteration %d took %g ms%s", trial.index, trial.value, shared)
        else:
            log.error("Iteration %d failed (%s): %s", trial.index, trial.status, trial.message)
        self.end_task(trial.ok)


def run_sweep(arguments: Arguments, command: Sequence[str], resuming: bool) -> None:
    device = asked_device(arguments)
    if device == "auto" or flags.DRY_RUN not in arguments:  # A dry run needs a device's knobs, but not the device.
        device = resolve_device(device)
    knobs, file = knob_set(device), arguments[flags.EXPRESSION_FILE]
    expression = read_expression(file) if file else arguments[flags.EXPRESSION] or ""
    try:
        space = Space(parse_expression(expression, knobs))
    except Error as mistake:
        raise Error(f"Failed to parse {flags.EXPRESSION} expression: {mistake}") from None
    check_size(space, arguments[flags.SEARCH])
    implied = implied_route(arguments, device, {axis.name: axis.values for axis in space.axes})
    if arguments[flags.DRY_RUN]:
        return _list_routes(space, arguments[flags.SEARCH])

    options, workload = open_model(arguments, device)
    feeds = workload.feeds()
    references = _references(workload, feeds)
    if flags.SAVE_ENGINE not in arguments:
        log.warning("Without %s, the best engine will not be kept", flags.SAVE_ENGINE)
    if not workload.is_loaded:
        log.warning("With no %s, routes are calibrated and checked on generated inputs", flags.INPUTS)
    if implied.settings:
        log.info("Every route also has '%s'", implied)
    reporter = _EventLogger(arguments, knobs, space)
    if path := arguments[flags.CACHE]:
        reporter.cache = TuningCache(path, arguments, lambda trial: reporter.spell(trial.route))
        if not resuming:
            reporter.cache.begin(command, expression, knobs)
    request = EngineRequest(
        device=device,
        metric=accuracy.metric(arguments) if flags.THRESHOLD in arguments else None,
        threshold=arguments[flags.THRESHOLD],
        space=f"{implied} {expression}",
        search=arguments[flags.SEARCH],
        budget=max(arguments[flags.TIME_OUT], 0) or None,
        journal=reporter.cache.journal if reporter.cache else None,
        save_all=arguments[flags.SAVE_ENGINE] if arguments[flags.SAVE_ALL] else None,
    )
    driver = Driver(request, reporter.observe)
    is_edited = any(node.name.startswith(BOUNDARY) for node in workload.model.proto.graph.node)
    source = workload.model if is_edited or flags.COMPATIBILITY in arguments else str(arguments[flags.ONNX])
    options = replace(options, inputs=tuple(feeds))
    model = TunedModel(source, options, tuple(references or ()), ignore_outputs=arguments[flags.IGNORED])
    try:
        result = driver.run(EngineSubject(driver, model, request, partial(load, device=device)))
    except NothingPassed as failure:
        _log_count(failure.trials)
        raise
    finally:
        reporter.end_task(passed=False)  # one that the time limit or Ctrl-C cut short
    if not any(trial.ok for trial in result.trials):
        _log_count(result.trials)
        raise Error("No route of the expression passed; only the default route did, which is not among those tried")
    if flags.SAVE_ENGINE in arguments:
        save(arguments, result.engine, arguments[flags.SAVE_ENGINE])
    try:
        report(workload, result.engine, feeds, device)
    finally:
        _log_result(result, reporter)


def _list_routes(space: Space, search: str) -> None:
    count = space.size if search == "full" else sum(1 for _ in planned(space, search))
    log.info("%s: %d build routes would be tried:", flags.DRY_RUN, count)
    for index, config in enumerate(planned(space, search)):
        log.info("[%d]:%s", index, route_text(config))


def _references(workload: RunWorkload, feeds: Sequence[Feed]) -> list[Feed] | None:
    pairs = workload.arguments.blocks(flags.PAIR)
    if flags.REFERENCES not in pairs[0]:
        log.info("With no %s, each route is checked against ONNX Runtime", flags.REFERENCES)
        return None
    run = reference(workload.model)  # for the outputs' shapes, which the files do not state
    return [workload.references(pair, run(feed)) for pair, feed in zip(pairs, feeds, strict=True)]


def _log_result(result: TuneResult, reporter: _EventLogger) -> None:
    if result.stopped is not Stop.FINISHED:
        cause = "by Ctrl-C" if result.stopped is Stop.INTERRUPTED else f"at its {flags.TIME_OUT}"
        log.warning("The sweep was stopped %s, before the end of its search", cause)
    if result.route == result.default_route:
        log.info("Speed-up over the default route: none was shown")
    elif result.speedup is not None and result.interval is not None:
        log.info("Speed-up over the default route: %.3f (95%% interval %.3f to %.3f)", result.speedup, *result.interval)
    if rival := result.unproven:
        text = "The default route is kept: its best rival measured %.3f (95%% interval %.3f to %.3f)"
        log.info(text, rival.speedup, *rival.interval)
    log.info("Best iteration: %s (gpu_time_ms=%g)", reporter.spell(result.route), result.time_ms)
    _log_count(result.trials)


def _log_count(trials: Sequence[Trial]) -> None:
    log.info("Tuning summary: %d / %d iterations succeeded.", sum(trial.ok for trial in trials), len(trials))
