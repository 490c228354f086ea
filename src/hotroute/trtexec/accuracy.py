"""The accuracy flags, as a gate and as log lines."""

from collections.abc import Mapping, Sequence

from hotroute.core.accuracy import metrics
from hotroute.core.accuracy.outputs import ignored, not_checked, only, unnamed
from hotroute.core.engine import Engine
from hotroute.core.errors import Error
from hotroute.core.tensors import Feed
from hotroute.model.ort import reference
from hotroute.model.refitting import model_of
from hotroute.runtime.deferred import plan_of
from hotroute.trt.writer import ADDED
from hotroute.trtexec import flags
from hotroute.trtexec.arguments import Arguments
from hotroute.trtexec.log import log


def metric(arguments: Arguments) -> metrics.Metric:
    name = arguments[flags.METRIC]
    return metrics.l0(arguments[flags.ATOL], arguments[flags.RTOL]) if name == "l0" else metrics.named(name)


def other_answers(arguments: Arguments, engine: Engine, feeds: Sequence[Feed], given: Sequence[Feed]) -> list[Feed]:
    """ONNX Runtime's, with the engine's present weights, for the outputs that have no file."""
    outputs = [each["name"] for each in engine.describe()["outputs"] if not each["name"].startswith(ADDED)]
    if names := unnamed(outputs, given, ignored(arguments[flags.IGNORED], outputs, given)):
        try:
            return [only(names, answer) for answer in map(reference(model_of(plan_of(engine))), feeds)]
        except Error as cause:
            log.warning("%s", not_checked(names, cause))
    return [{} for _ in feeds]


def log_losses(arguments: Arguments, losses: Mapping[str, float]) -> None:
    if (threshold := arguments[flags.THRESHOLD]) is None:
        return
    title = flags.METRIC_TITLES[arguments[flags.METRIC]]
    for name, loss in losses.items():
        verdict = f" [FAIL: >= threshold {threshold:g}]" if loss >= threshold else ""
        log.info("Accuracy loss for tensor %s (%s): %.6f%s", name, title, loss, verdict)
