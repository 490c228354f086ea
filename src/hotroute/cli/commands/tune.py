"""`hotroute tune`."""

import itertools
from pathlib import Path
from typing import Annotated

import typer

import hotroute
from hotroute.cli.flags import (
    Constants,
    Device,
    Inputs,
    Io,
    Json,
    Model,
    NoSource,
    PlanOutput,
    Plugins,
    Profile,
    Refittable,
    State,
    Strict,
    TimingCache,
)

_MOST_LISTED = 10_000


def tune(
    model: Model,
    output: PlanOutput = None,
    inputs: Inputs = None,
    device: Device = "auto",
    precision: Annotated[
        str | None, typer.Option(help="Fix it, as fp16, or list some, as fp16,fp8. Default: all.")
    ] = None,
    io: Io = None,
    profile: Profile = None,
    metric: Annotated[
        str | None, typer.Option(help="relative (the default), cos, centred, top1, top5, l0, l1, l2 or lInf.")
    ] = None,
    threshold: Annotated[float | None, typer.Option(help="A route passes if its loss is below this.")] = None,
    space: Annotated[str | None, typer.Option(help='What to search, as "-knob=[a|b] ...". Default: all.')] = None,
    space_file: Annotated[Path | None, typer.Option(help="A file whose lines make the space.")] = None,
    search: Annotated[str, typer.Option(help="auto, fast, full, mixed, mixed-fast, bayes or evolve.")] = "auto",
    budget: Annotated[float, typer.Option(metavar="SECONDS", help="How long to tune.")] = 300,
    journal: Annotated[Path | None, typer.Option(help="A JSON Lines record of trials, resumed if it exists.")] = None,
    strict: Strict = False,
    constants: Constants = None,
    state: State = None,
    trials: Annotated[int | None, typer.Option(help="The most trials, those in the journal included.")] = None,
    timeout: Annotated[float | None, typer.Option(metavar="SECONDS", help="The limit on one build or run.")] = None,
    seed: Annotated[int, typer.Option(help="For the search and the order of timings.")] = 0,
    hints: Annotated[Path | None, typer.Option(help="Another sweep's journal, whose best routes go first.")] = None,
    references: Annotated[
        list[Path] | None, typer.Option(metavar="PATH...", help="The right outputs for each sample, in order.")
    ] = None,
    ignore_output: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="An output, or a glob, for the gate to leave unchecked.")
    ] = None,
    save_all: Annotated[Path | None, typer.Option(metavar="NAME", help="Save trial N's plan as NAME.iterN.")] = None,
    report: Annotated[Path | None, typer.Option(help="An HTML file to write about the sweep.")] = None,
    ep_context: Annotated[Path | None, typer.Option(help="Also save the winner as a model for ONNX Runtime.")] = None,
    cluster: Annotated[str | None, typer.Option(metavar="ADDRESS", help="A Dask scheduler to run trials on.")] = None,
    refittable: Refittable = False,
    timing_cache: TimingCache = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only list the routes of a fast or full search.")] = False,
    pick: Annotated[
        int | None, typer.Option(metavar="TRIAL", help="Search nothing, and save this trial of the journal.")
    ] = None,
    no_source: NoSource = False,
    plugins: Plugins = None,
    as_json: Json = False,
) -> None:
    """Find the fastest accurate route, and save its plan."""
    from hotroute.cli import arrays, outputs, profiles, progress, reports

    if space is not None and space_file:
        raise hotroute.Error("--space and --space-file both say what to search; keep one")
    samples, ranges = arrays.read_for_model(inputs, model, io=io), profiles.parse(profile)
    if dry_run:
        from hotroute.tuning.engine.tune import dry_run as list_routes

        if trials is not None and trials < 1:
            raise hotroute.Error(f"--trials must be at least 1, not {trials}")
        with progress.shown():
            routes = list_routes(
                model,
                samples,
                device,
                io,
                ranges,
                precision,
                space_file or space,
                search,
                profiles.parse_constants(constants),
                profiles.parse_state(state),
            )
        reports.show({"routes": list(itertools.islice(routes, trials or _MOST_LISTED))}, reports.listed, as_json)
        return
    used = [*arrays.files_of(inputs), *arrays.files_of(references), *(timing_cache or []), space_file, journal, hints]
    path = outputs.plan_path(output, model, [*used, report, ep_context], tunes=pick is None)
    if report:
        outputs.check(report, [model, *used], "--report")
    if ep_context:
        outputs.check(ep_context, [model, *used, report], "--ep-context", is_model=True)
    if pick is not None:
        from hotroute.tuning.engine.tune import build_trial

        if journal is None or report or cluster:
            raise hotroute.Error(
                "--pick builds a trial of a --journal, here and with no sweep; give that, and no --report or --cluster"
            )
        with progress.shown() as view:
            trial, engine = build_trial(
                journal,
                pick,
                model,
                samples,
                device,
                io,
                ranges,
                strict=strict,
                refittable=refittable,
                constants=profiles.parse_constants(constants),
                state=profiles.parse_state(state),
                timing_cache=timing_cache,
                progress=view.advance,
            )
            outputs.save(engine, path, ep_context, source=not no_source)
        verdict = {"passed": trial.ok, "complaint": trial.message}
        reports.show({"plan": str(path), **verdict, **engine.describe()}, reports.picked, as_json)
        return
    with progress.shown() as view:
        result = hotroute.tune(
            model,
            inputs=samples,
            device=device,
            io=io,
            profile=ranges,
            precision=precision,
            metric=metric,
            threshold=threshold,
            space=space_file or space,
            search=search,
            budget=budget,
            journal=journal,
            strict=strict,
            constants=profiles.parse_constants(constants),
            state=profiles.parse_state(state),
            trials=trials,
            timeout=timeout,
            seed=seed,
            hints=hints,
            references=arrays.read_for_model(references, model, outputs=True, io=io),
            ignore_outputs=ignore_output,
            save_all=save_all,
            report=report,
            cluster=cluster,
            refittable=refittable,
            timing_cache=timing_cache,
            observer=view.observe,
        )
        outputs.save(result.engine, path, ep_context, source=not no_source)
    files = {"plan": str(path), "report": report and str(report), "ep_context": ep_context and str(ep_context)}
    reports.show(files | result.to_json(), reports.tuned, as_json)
