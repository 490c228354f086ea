"""The gate that a plan was tuned under, on new samples."""

from collections.abc import Sequence

from hotroute.core.accuracy.gate import Gate, MetricLike, recorded_gate
from hotroute.core.options import BuildOptions
from hotroute.core.tensors import FLOAT16, Feed
from hotroute.model import Model
from hotroute.model.ort import reference
from hotroute.model.ort.inputs import Inputs


def gate_on(
    samples: Sequence[Feed], model: Model, options: BuildOptions, metric: MetricLike, threshold: float | None
) -> tuple[Gate, list[Feed]]:
    """It comes with the samples in the engine's own types."""
    given = Inputs(model, floats=FLOAT16 if options.io else None)
    feeds: list[Feed] = [given.check(feed) for feed in samples]
    return recorded_gate(options.gate, list(map(reference(model), feeds)), metric, threshold), feeds
