"""The accuracy gate: whether a program's outputs are close enough to the references."""

import functools
import math
import numbers
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np

from hotroute.core.accuracy.functions import identity
from hotroute.core.accuracy.metrics import RELATIVE, Metric, named, restored
from hotroute.core.errors import Error
from hotroute.core.tensors import Array, Feed

LossFunction: TypeAlias = Callable[[dict[str, Array], dict[str, Array]], float]
"""Takes one sample's outputs and its references, both by name."""
MetricLike: TypeAlias = str | Metric | LossFunction | None

GATE_VERSION = 2
"""Raised whenever a route that used to pass may now fail, so that stored verdicts are not trusted."""

_WHOLE = "*"
"""Stands for all the outputs, which a function scores together."""
_TOLERATED_NOISE = 0.03
"""As a share of an output's standard deviation: just under what the default gate allows."""
_LOOSE = 5
_MOST_JOINED = 2**18
_NAMELESS = ("<lambda>", "function")
_COSINES = ("cos", "centred")
"""Their thresholds are in the units of `relative`."""


@dataclass(frozen=True)
class Verdict:
    loss: float | None
    """The worst of `losses`; None if the outputs could not be scored."""
    losses: Mapping[str, float] = field(default_factory=dict)
    """The worst loss of each output over the samples."""
    complaint: str = ""

    @property
    def passed(self) -> bool:
        return not self.complaint


class _Unscorable(Exception):
    """Outputs that fail whatever the threshold."""


def check_gate(metric: MetricLike, threshold: float | None) -> Metric | LossFunction:
    """Refuses bad arguments before any reference has been computed, and returns the metric that they name."""
    if threshold is not None and not (isinstance(threshold, numbers.Real) and float(threshold) > 0):
        raise Error(f"The threshold must be a number above 0, not {threshold!r}: a loss passes only if it is below it")
    if threshold == math.inf:
        raise Error("The threshold must be finite; give a large number to accept any loss")
    if metric is None or isinstance(metric, str):
        return RELATIVE if metric is None else named(metric)
    if not isinstance(metric, Metric) and not callable(metric):
        raise Error(f"The metric must be a name or a function (outputs, reference) -> loss, not {metric!r}")
    return metric


def recalled(record: object, metric: MetricLike, threshold: float | None) -> tuple[MetricLike, float | None]:
    """Fills in what was not given from a `Gate.to_json()`, if there is one. Its threshold goes only with its metric."""
    match record:
        case None:
            return metric, threshold
        case {"function": str(name), "threshold": float()} if metric is None:
            raise Error(
                f"The plan was tuned with your function {name!r}, and holds only its name; "
                "give that function to hotroute.check as metric=, or name another metric with --metric"
            )
        case {"metric": str(name), "threshold": float(tuned)} if metric is None:
            return restored(name), tuned if threshold is None else threshold
        case {"threshold": float(tuned), **tuned_with} if metric is not None:
            same = _is_of(tuned_with, check_gate(metric, threshold))
            return metric, tuned if same and threshold is None else threshold
    if metric is None:
        raise Error("The plan's record of its accuracy gate is damaged; name a metric with --metric")
    return metric, threshold


def recorded_gate(record: object, answers: Sequence[Feed], metric: MetricLike, threshold: float | None) -> "Gate":
    """The gate that `recalled` gives, on a model's own answers. It treats each output as the record says."""
    metric, threshold = recalled(record, metric, threshold)
    metric, record = check_gate(metric, threshold), record if isinstance(record, Mapping) else {}
    ignored, apart = (names if isinstance(names := record.get(key), list) else [] for key in ("ignored", "others"))
    answers = [{name: x for name, x in feed.items() if name not in ignored} for feed in answers]
    if not apart or not _is_of(record, metric):
        return Gate(answers, metric, threshold)
    others = [{name: x for name, x in feed.items() if name in apart} for feed in answers]
    if isinstance(metric, Metric):
        answers = [{name: x for name, x in feed.items() if name not in apart} or feed for feed in answers]
    return Gate(answers, metric, threshold, others)


def _is_of(record: Mapping[Any, Any], metric: Metric | LossFunction) -> bool:
    return {key: record[key] for key in ("metric", "function", "code") if key in record} == _named(metric)


def _name(metric: Metric | LossFunction) -> str:
    return str(getattr(metric, "name", None) or getattr(metric, "__name__", "function"))


def _named(metric: Metric | LossFunction) -> dict[str, str]:
    """A function may share its name with a metric. One with no name of its own is known by its code."""
    if isinstance(metric, Metric):
        return {"metric": metric.name}
    name = _name(metric)
    return {"function": name, "code": identity(metric)} if name in _NAMELESS else {"function": name}


class Gate:
    """Passes outputs whose loss is below the threshold, for every output of every sample.

    A missing output, another shape, or a NaN or infinity that differs from the reference fails under any metric.

    `others` has ONNX Runtime's answers for the outputs that `references` leave out. `relative` judges those, since
    another metric and its threshold were chosen for the outputs that were named.
    """

    def __init__(
        self,
        references: Sequence[Feed],
        metric: MetricLike = None,
        threshold: float | None = None,
        others: Sequence[Feed] = (),
    ) -> None:
        if not references or not all(references):
            raise Error("The accuracy gate needs at least one reference output for each sample")
        self.metric = check_gate(metric, threshold)
        self.name = _name(self.metric)
        if any(others) and self.metric is RELATIVE:
            references, others = completed(references, others), ()
        preset = self.metric.threshold if isinstance(self.metric, Metric) else None
        try:
            self.references = [{name: _array(name, value) for name, value in feed.items()} for feed in references]
            self._scorers = [self._scorers_for(feed) for feed in self.references]
            self._joined = self._scorers_for(_joined(self.references) if self.metric is RELATIVE else {})
            floor = max(self._losses(self.references).values())
            self.threshold = float(threshold or preset or self._noise_threshold(floor))
        except _Unscorable as problem:
            raise Error(f"The metric cannot score even the reference: {problem}") from problem.__cause__
        allowed = self.threshold if preset and self.name in _COSINES else 0
        self._others = Gate(others, None, max(allowed, RELATIVE.threshold or 0)) if any(others) else None

    def judge(self, outputs: Sequence[Feed]) -> Verdict:
        """Takes the outputs of each sample, in the order of the references."""
        try:
            losses = self._losses(outputs)
        except _Unscorable as problem:
            return Verdict(None, complaint=str(problem))
        worst = max(losses, key=losses.__getitem__)
        if losses[worst] < self.threshold:
            if self._others and not (verdict := self._others.judge(outputs)).passed:
                return Verdict(None, losses, f"against ONNX Runtime, {verdict.complaint}")
            return Verdict(losses[worst], losses)
        where = "" if worst == _WHOLE else f" of output {worst!r}"
        complaint = f"the {self.name} loss{where} is {losses[worst]:.3g}, and must be below {self.threshold:.3g}"
        return Verdict(losses[worst], losses, complaint)

    def to_json(self) -> dict[str, Any]:
        """What a plan records. Of a function, that is only enough to know it again."""
        others = {"others": sorted(self._others.references[0])} if self._others else {}
        return {**_named(self.metric), "threshold": self.threshold, **others}

    def looseness(self) -> str | None:
        """A warning if the answer to one sample nearly passes as the answer to the next."""
        gaps = []
        for sample, other in enumerate(self.references[1:9]):
            try:
                gaps.append(max(self._sample_losses(other, sample).values()))
            except _Unscorable:
                continue
        gap = float(np.median(gaps)) if gaps else math.inf
        if not 0 < gap < _LOOSE * self.threshold:
            return None
        return (
            f"The answers to two different samples are only {gap:.3g} apart by {self.name}, so a threshold of "
            f"{self.threshold:.3g} may pass a broken engine; lower it, or use a metric such as centred or top1"
        )

    def _noise_threshold(self, floor: float) -> float:
        """The loss that slight noise causes, on the output where that is least. The reference itself always passes."""
        rng = np.random.default_rng(0)
        noisy = [{name: _jittered(array, rng) for name, array in feed.items()} for feed in self.references]
        raised = [loss for loss in self._losses(noisy).values() if loss > floor]
        return min(raised, default=floor + 1e-12 * max(1, abs(floor)))

    def _losses(self, outputs: Sequence[Feed]) -> dict[str, float]:
        worst: dict[str, float] = {}
        for sample, (actual, _) in enumerate(zip(outputs, self.references, strict=True)):
            try:
                losses = self._sample_losses(actual, sample)
            except _Unscorable as problem:
                raise _Unscorable(f"{problem} (sample {sample})") from problem.__cause__
            worst |= {name: max(loss, worst.get(name, loss)) for name, loss in losses.items()}
        for name, score in self._joined.items():
            worst[name] = max(worst[name], score(_join([np.asarray(feed[name]) for feed in outputs])))
        return worst

    def _scorers_for(self, references: Feed) -> dict[str, Callable[[Array], float]]:
        metric = self.metric
        return {name: _scorer(metric, array) for name, array in references.items() if isinstance(metric, Metric)}

    def _sample_losses(self, outputs: Feed, sample: int) -> dict[str, float]:
        references = self.references[sample]
        for name, reference in references.items():
            if name not in outputs:
                raise _Unscorable(f"there is no output {name!r}, only {', '.join(map(repr, outputs))}")
            _check_form(name, _array(name, outputs[name]), reference)
        if isinstance(metric := self.metric, Metric):
            losses = {name: score(np.asarray(outputs[name])) for name, score in self._scorers[sample].items()}
        else:
            try:  # Copies, since the function may work in place.
                losses = {_WHOLE: float(metric(_copied(outputs), _copied(references)))}
            except Exception as error:
                raise _Unscorable(f"{self.name} raised {type(error).__name__}: {error}") from error
        for loss in losses.values():
            if not math.isfinite(loss):
                raise _Unscorable(f"the {self.name} loss is {loss}")
        return losses


def completed(references: Sequence[Feed], others: Sequence[Feed]) -> Sequence[Feed]:
    return [{**rest, **given} for given, rest in zip(references, others, strict=True)] if others else references


def _array(name: str, value: object) -> Array:
    try:
        return np.asarray(value)
    except ValueError:
        raise _Unscorable(f"output {name!r} is a sequence of tensors that differ in shape") from None


def _check_form(name: str, actual: Array, reference: Array) -> None:
    if actual.shape != reference.shape:
        raise _Unscorable(f"output {name!r} has shape {list(actual.shape)}, not {list(reference.shape)}")
    if _is_number(actual) != _is_number(reference):
        raise _Unscorable(f"output {name!r} has type {actual.dtype}, not {reference.dtype}")
    if (_is_real(actual) or _is_real(reference)) and not (np.isfinite(actual).all() and np.isfinite(reference).all()):
        odd = ~(np.isfinite(actual) & np.isfinite(reference))
        actual, reference = _widened(actual[odd]), _widened(reference[odd])
        if (wrong := (actual != reference) & ~(np.isnan(actual) & np.isnan(reference))).any():
            raise _Unscorable(f"output {name!r} holds {actual[wrong][0]} where the reference has {reference[wrong][0]}")


def _joined(references: Sequence[Feed]) -> dict[str, Array]:
    """The small outputs of all the samples as one batch. One row of boxes and a score has no columns to tell apart."""
    joined = {}
    for name in references[0] if len(references) > 1 else ():
        arrays = [feed[name] for feed in references if name in feed and "float" in feed[name].dtype.name]
        rows = {np.atleast_2d(array).shape[1:] for array in arrays}
        if len(arrays) == len(references) and len(rows) == 1 and sum(array.size for array in arrays) <= _MOST_JOINED:
            joined[name] = _join(arrays)
    return joined


def _join(arrays: Sequence[Array]) -> Array:
    return np.concatenate([np.atleast_2d(_widened(array)) for array in arrays])


def _scorer(metric: Metric, reference: Array) -> Callable[[Array], float]:
    if reference.size == 0:
        return lambda actual: 0.0
    if not _is_number(reference) or (metric.labels and not _is_real(reference)):
        return lambda actual: float(np.mean(actual != reference))
    prepared = _widened if metric.against is None or reference.dtype.kind == "c" else np.asarray
    loss = metric.against(prepared(reference)) if metric.against else functools.partial(_loss, metric, reference)

    def score(actual: Array) -> float:
        with np.errstate(over="ignore", invalid="ignore"):
            return loss(prepared(actual))

    return score


def _loss(metric: Metric, reference: Array, actual: Array) -> float:
    return metric.loss(actual, _widened(reference))


def _is_number(array: Array) -> bool:
    return array.dtype.kind not in "OSUT"


def _is_real(array: Array) -> bool:
    """Whether the values are quantities with fractions, in any width, NumPy's own or not."""
    return array.dtype.kind == "c" or "float" in array.dtype.name


def _widened(array: Array) -> Array:
    if array.dtype.kind == "c":
        return np.stack([array.real, array.imag], axis=-1).astype(np.float64)
    # float64 cannot tell neighbouring 64-bit integers apart.
    return array.astype(np.longdouble if array.dtype.kind in "iu" and array.itemsize == 8 else np.float64)


def _jittered(array: Array, rng: np.random.Generator) -> Array:
    if "float" not in array.dtype.name or not (finite := np.isfinite(wide := _widened(array))).any():
        return array
    spread = wide[finite].std() or np.abs(wide[finite]).max()
    return np.asarray(wide + _TOLERATED_NOISE * spread * rng.standard_normal(array.shape)).astype(array.dtype)


def _copied(feed: Feed) -> dict[str, Array]:
    return {name: np.array(array) for name, array in feed.items()}
