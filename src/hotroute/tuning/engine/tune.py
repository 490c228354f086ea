"""Finding the fastest engine that still gives the right answers."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from typing import Any

from hotroute.api import load
from hotroute.backends import resolve_device
from hotroute.compiler.autotune.timing_cache import CacheFiles, prepare
from hotroute.core.accuracy.gate import GATE_VERSION, MetricLike
from hotroute.core.accuracy.outputs import as_names
from hotroute.core.engine import Engine, Progress
from hotroute.core.errors import Error
from hotroute.core.options import BuildOptions, Profile, as_feeds
from hotroute.core.tensors import Feed
from hotroute.model import Model, ModelLike
from hotroute.model.arguments import specialized
from hotroute.plan.file import read_plan
from hotroute.runtime.engine import ProgramEngine
from hotroute.tuning.driver import Driver
from hotroute.tuning.engine.model import TunedModel
from hotroute.tuning.engine.reporting import Reporter
from hotroute.tuning.engine.request import EngineRequest
from hotroute.tuning.engine.result import TuneResult, find_trial
from hotroute.tuning.engine.routes import Routes
from hotroute.tuning.engine.subject import EngineSubject
from hotroute.tuning.engine.trials import GATE
from hotroute.tuning.events import Observer
from hotroute.tuning.expression import read_expression
from hotroute.tuning.journal import read_journal
from hotroute.tuning.strategies.registry import planned
from hotroute.tuning.trial import Trial, route_text

_GENERATED = (
    "No sample inputs were given, so accuracy is checked on generated ones; real ones may lose more. "
    "Nothing under 16 bits is tried unless you name it"
)
_SUBJECT = (
    "model",
    "weights",
    "inputs",
    "io",
    "profile",
    "values",
    "bounds",
    "state",
    "strict",
    "refittable",
    "plugins",
)
"""The fingerprints that decide what a route builds."""


def tune(
    model: ModelLike,
    inputs: Feed | Sequence[Feed] | None = None,
    device: str = "auto",
    io: str | None = None,
    profile: Profile | Sequence[Profile] | None = None,
    precision: str | None = None,
    metric: MetricLike = None,
    threshold: float | None = None,
    space: str | os.PathLike[str] | None = None,
    search: str = "auto",
    budget: float | None = 300,
    journal: str | os.PathLike[str] | None = None,
    *,
    strict: bool = False,
    constants: Mapping[str, Any] | None = None,
    state: Mapping[str, str] | None = None,
    references: Feed | Sequence[Feed] | None = None,
    ignore_outputs: str | Sequence[str] | None = None,
    trials: int | None = None,
    timeout: float | None = None,
    seed: int = 0,
    hints: str | os.PathLike[str] | None = None,
    save_all: str | os.PathLike[str] | None = None,
    report: str | os.PathLike[str] | None = None,
    cluster: str | None = None,
    refittable: bool = False,
    timing_cache: CacheFiles | None = None,
    observer: Observer | None = None,
) -> TuneResult:
    """Searches routes, and returns the fastest engine that passes the accuracy gate. Ctrl-C keeps the best so far.

    Args:
        model: An ONNX file's path, its bytes, or an `onnx.ModelProto`.
        inputs: Real sample feeds, which may differ in shape. Without them, some are generated, with a warning.
        device: As for `build`; so are `io`, `profile`, `strict`, `constants`, `state`, `refittable` and `timing_cache`.
        precision: Fixes the precision, for the default route too. None searches it, unless `space` is given.
            A list such as `fp16,fp8,int8` searches those alone, and the default route has the first.
        metric: `relative` (the default), `cos`, `centred`, `top1`, `top5`, `l0`, `l1`, `l2`, `lInf`, or a function
            `(outputs, reference) -> loss` of one sample's dicts of arrays.
        threshold: Every loss must be below it. Each metric has a default.
        space: A route expression such as `-a=[on|off] -b=2`, or the `Path` of a file that holds one. None searches
            the knobs that apply to this model.
        search: `auto`, `fast`, `full`, `mixed`, `mixed-fast`, `bayes` or `evolve`.
        budget: Seconds for the whole call; None for no limit. The default route is always built and timed.
        journal: A JSON Lines file that records each trial, and is resumed if it exists.
        references: The right outputs for each sample, in place of ONNX Runtime's. Outputs that they leave out are
            still held to ONNX Runtime's, by `relative`.
        ignore_outputs: Names or globs of outputs that the gate leaves unchecked. The plan records them.
        trials: The most trials, those in the journal included.
        timeout: Seconds that one build or run may take. By default, it is stopped after a long silence.
        seed: For the search and for the order of timings.
        hints: The journal of any other sweep. Its best routes are tried first, and measured afresh.
        save_all: Saves the engine of trial N as `<save_all>.iter<N>`.
        report: An HTML file to write about the sweep, even if no route passes. It is made outside the budget.
        cluster: The address of a Dask scheduler, whose workers run the trials. `device` is then theirs.
        observer: Called with each event of `hotroute.events`. Warnings go to it in place of the log.

    Raises:
        Error: Also if no route passes; it then says which came closest.
    """
    with ExitStack() as stack:
        selector = None
        if cluster is not None:
            from hotroute.tuning.engine.cluster.remote import DaskCluster
            from hotroute.tuning.engine.cluster.selector import WorkerSelector

            selector = WorkerSelector(stack.enter_context(closing(DaskCluster(cluster))), device)
        options = BuildOptions(
            selector.device if selector else resolve_device(device), io, None, strict, as_feeds(inputs)
        )
        if selector and timing_cache is not None:
            raise Error("A cluster's workers keep their own timing caches; leave out timing_cache or cluster")
        options = replace(options, refittable=refittable, timing_cache=prepare(timing_cache))
        request = EngineRequest(
            device=options.device,
            precision=precision,
            metric=metric,
            threshold=threshold,
            space=_expression(space),
            search=search,
            budget=budget,
            trials=trials,
            timeout=timeout,
            seed=seed,
            journal=journal,
            hints=hints,
            save_all=save_all,
            report=report,
        )
        request.check_outputs(model, options.timing_cache)
        answers = as_feeds(references)
        if references is not None and len(answers) != (count := len(options.inputs)):
            raise Error(f"There are {len(answers)} references for {count} sample inputs; give one for each")
        driver = Driver(request, observer)
        tuned = _tuned(model, options, profile, constants, state)
        tuned = replace(tuned, given_references=answers, ignore_outputs=as_names(ignore_outputs))
        sent = replace(tuned, source=tuned.model) if selector else tuned  # A path would mean nothing on a cluster.
        opener = partial(_load_if_able, options.device) if selector else partial(load, device=options.device)
        caveat = None if options.inputs else _GENERATED
        sweep = partial(driver.run, EngineSubject(driver, sent, request, opener, selector=selector, caveat=caveat))
        return (
            sweep()
            if report is None
            else Reporter(report, tuned, inputs, driver.warn, constants or {}, model).cover(sweep)
        )


def _tuned(
    model: ModelLike,
    options: BuildOptions,
    profile: Profile | Sequence[Profile] | None,
    constants: Mapping[str, Any] | None,
    state: Mapping[str, str] | None,
) -> TunedModel:
    """Workers open a path themselves, unless constants have changed the model."""
    source = model if isinstance(model, str | os.PathLike) else Model.open(model)
    if profile is None and constants is None and state is None:
        return TunedModel(source, options)
    opened, options = specialized(
        source if isinstance(source, Model) else Model.open(source), options, profile, constants, state
    )
    return TunedModel(opened if constants else source, options)


def build_trial(
    journal: str | os.PathLike[str],
    index: int,
    model: ModelLike,
    inputs: Feed | Sequence[Feed] | None = None,
    device: str = "auto",
    io: str | None = None,
    profile: Profile | Sequence[Profile] | None = None,
    *,
    strict: bool = False,
    constants: Mapping[str, Any] | None = None,
    state: Mapping[str, str] | None = None,
    refittable: bool = False,
    timing_cache: CacheFiles | None = None,
    progress: Progress | None = None,
) -> tuple[Trial, Engine]:
    """One trial of a journal, and its engine built again from the model, samples and options that its sweep had."""
    options = BuildOptions(resolve_device(device), io, None, strict, as_feeds(inputs))
    options = replace(options, refittable=refittable, timing_cache=prepare(timing_cache))
    recorded, tuned = read_journal(journal), _tuned(model, options, profile, constants, state)
    if recorded.gate != GATE_VERSION:
        raise Error(f"An earlier version of the accuracy gate scored {journal}; resume its sweep to score it again")
    trial, ours = find_trial(recorded.trials, index, recorded.dropped), tuned.fingerprints()
    if changed := [name for name in _SUBJECT if ours.get(name) != recorded.fingerprints.get(name)]:
        raise Error(f"The sweep in {journal} differs in its {', '.join(changed)}; give the same as it was given")
    if trial.ok and isinstance(gate := recorded.trials[0].details.get(GATE), Mapping):
        ignored = {name: value for name, value in recorded.fingerprints.items() if name == "ignored"}
        tuned = replace(tuned, options=replace(tuned.options, gate={**gate, **ignored}))
    compiler = tuned.compiler()
    return trial, compiler.build(compiler.knobs.parse(trial.route), progress)


def dry_run(
    model: ModelLike,
    inputs: Feed | Sequence[Feed] | None = None,
    device: str = "auto",
    io: str | None = None,
    profile: Profile | Sequence[Profile] | None = None,
    precision: str | None = None,
    space: str | os.PathLike[str] | None = None,
    search: str = "fast",
    constants: Mapping[str, Any] | None = None,
    state: Mapping[str, str] | None = None,
) -> Iterator[str]:
    """The routes that `tune` would try with a `fast` or `full` search, in order. Nothing is built."""
    options = BuildOptions(resolve_device(device), io, inputs=as_feeds(inputs))
    compiler = (tuned := _tuned(model, options, profile, constants, state)).compiler()
    knobs = compiler.knobs
    routes = Routes(
        knobs, lambda base: compiler.space(knobs.parse(base)), _expression(space), precision, tuned.allows_narrow()
    )
    return map(route_text, planned(routes.space, search))


def _expression(space: str | os.PathLike[str] | None) -> str | None:
    if isinstance(space, os.PathLike):
        return read_expression(space)
    if not isinstance(space, str | None):
        raise Error(f'space must be a route expression such as "-precision=[fp32|fp16]", not {type(space).__name__}')
    return space


def _load_if_able(device: str, path: str) -> Engine:
    """A plan from a cluster. If this machine lacks its GPU, the engine saves but does not run."""
    try:
        return load(path, device)
    except Error:
        if device == "cpu":
            raise
        return ProgramEngine(read_plan(path), None)
