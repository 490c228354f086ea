"""`hotroute rebuild`."""

from pathlib import Path
from typing import Annotated

import typer

import hotroute
from hotroute.cli.flags import (
    WEIGHTS,
    Device,
    Inputs,
    Json,
    NoCheck,
    NoSource,
    Output,
    Plan,
    Plugins,
    Target,
    TimingCache,
)


def rebuild(
    plan: Plan,
    output: Output,
    device: Device = "auto",
    target: Target = None,
    route: Annotated[str, typer.Option(help='Values for knobs in place of the plan\'s, as "-knob=value ...".')] = "",
    weights: Annotated[Path | None, WEIGHTS] = None,
    inputs: Inputs = None,
    timing_cache: TimingCache = None,
    no_check: NoCheck = False,
    no_source: NoSource = False,
    plugins: Plugins = None,
    as_json: Json = False,
) -> None:
    """Build a plan again, for another GPU."""
    from hotroute.cli import arrays, outputs, progress, reports

    outputs.protect_models([weights])
    outputs.check(output, [weights, *arrays.files_of(inputs), *(timing_cache or [])])
    with progress.shown() as view:
        engine = hotroute.rebuild(
            plan,
            device,
            target,
            route=route,
            weights=arrays.read_weights(weights) if weights else None,
            inputs=arrays.read_for_plan(inputs or [], plan),
            timing_cache=timing_cache,
            progress=view.advance,
            check=not no_check,
        )
        engine.save(output, source=not no_source)
    reports.show({"plan": str(output), **engine.describe()}, reports.built, as_json)
