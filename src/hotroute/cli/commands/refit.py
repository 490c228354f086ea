"""`hotroute refit`."""

from pathlib import Path
from typing import Annotated

import hotroute
from hotroute.cli.flags import WEIGHTS, Inputs, Json, NoCheck, NoSource, Output, Plan, Plugins


def refit(
    plan: Plan,
    weights: Annotated[Path, WEIGHTS],
    output: Output,
    inputs: Inputs = None,
    no_check: NoCheck = False,
    no_source: NoSource = False,
    plugins: Plugins = None,
    as_json: Json = False,
) -> None:
    """Give a plan other weights. It needs no GPU."""
    from hotroute.cli import arrays, outputs, progress, reports
    from hotroute.plan.file import read_plan
    from hotroute.runtime.engine import ProgramEngine

    outputs.protect_models([weights])
    outputs.check(output, [weights, *arrays.files_of(inputs)])
    with progress.shown():
        opened = read_plan(plan)
        engine = hotroute.load(plan) if opened.device == "cpu" else ProgramEngine(opened, None)
        hotroute.refit(
            engine, arrays.read_weights(weights), arrays.read_for_plan(inputs or [], plan), check=not no_check
        )
        engine.save(output, source=not no_source)
    reports.show({"plan": str(output), **engine.describe()}, reports.built, as_json)
