"""The gate that a plan was tuned under, on new samples."""

from collections.abc import Callable, Mapping, Sequence

from hotroute.core.accuracy.gate import Gate, MetricLike, recorded_gate
from hotroute.core.engine import Engine
from hotroute.core.errors import Error
from hotroute.core.options import BuildOptions
from hotroute.core.state import run_once
from hotroute.core.tensors import FLOAT16, Feed
from hotroute.model import Model
from hotroute.model.ort import reference
from hotroute.model.ort.inputs import Inputs
from hotroute.plan.file import Plan

_UNCHECKED = "check=False (--no-check) skips the gate"


def gate_on(
    samples: Sequence[Feed], model: Model, options: BuildOptions, metric: MetricLike, threshold: float | None
) -> tuple[Gate, list[Feed]]:
    """It comes with the samples in the engine's own types."""
    given = Inputs(model, floats=FLOAT16 if options.io else None)
    feeds: list[Feed] = [given.check(feed) for feed in samples]
    return recorded_gate(options.gate, list(map(reference(model), feeds)), metric, threshold), feeds


def require_gate(plan: Plan, opened: Callable[[], Engine], samples: Sequence[Feed], metric: MetricLike) -> None:
    """`opened` gives an engine that runs the plan. The default metric stands in for a function that is not given."""
    options, remedy = BuildOptions.from_json(plan.settings), "Tune a model with these weights, or use a wider precision"
    if metric is None and isinstance(options.gate, Mapping) and (function := options.gate.get("function")):
        metric, remedy = "relative", f"That stood in for your function {function!r}, which Python takes as metric="
    try:
        gate, feeds = gate_on(samples, Model.from_source(plan.source), options, metric, None)
        engine = opened()
        verdict = gate.judge([run_once(engine, feed) for feed in feeds])
    except Error as cause:
        raise Error(f"The plan's accuracy gate cannot be run on these samples. {cause}; {_UNCHECKED}") from None
    if not verdict.passed:
        raise Error(
            f"The result fails the gate that the plan was tuned under: {verdict.complaint}. {remedy}; {_UNCHECKED}"
        )
