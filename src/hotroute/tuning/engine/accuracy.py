"""Whether a route is accurate: on the samples by the user's gate, and then on inputs beyond them."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from hotroute.core.accuracy.gate import Gate, MetricLike, Verdict, completed
from hotroute.core.accuracy.metrics import RELATIVE
from hotroute.core.errors import Error
from hotroute.core.tensors import Array, Feed
from hotroute.tuning.engine.probes import Probe

_OVER_SAMPLES = 4
"""Under another metric, how many times its `relative` loss on the samples a route may have at the end of a profile."""
_AMPLIFIED_SLACK = 10
"""Rounding may cost more on louder inputs. Clipping them costs far more than this."""
_FEW_ELEMENTS = 64


@dataclass(frozen=True)
class References:
    """The right answers."""

    outputs: Sequence[Feed]
    """For each sample."""
    again: Sequence[Feed]
    """The same, with some of them obtained a second time."""
    probes: Sequence[Probe] = ()
    warnings: Sequence[str] = ()
    others: Sequence[Feed] = ()
    """ONNX Runtime's, for the outputs that the user's references leave out."""


@dataclass(frozen=True)
class Refusal:
    """In place of outputs: the engine raised an error for these inputs, and is otherwise sound."""

    message: str


class RouteGate:
    """Probes are scored by `relative`, since a task's own metric may mean nothing on inputs that were made up."""

    def __init__(self, references: References, metric: MetricLike, threshold: float | None) -> None:
        self.gate = gate = Gate(references.outputs, metric, threshold, references.others)
        whole = completed(references.outputs, references.others)
        if not (verdict := gate.judge(whole)).passed:
            raise Error(
                f"Even the reference fails against itself: {verdict.complaint}. Lower must be better in a metric"
            )
        if not (verdict := gate.judge(references.again)).passed:
            raise Error(
                f"The model gives different answers to the same inputs: {verdict.complaint}. "
                "Turn off its random operators, give a metric that allows for them, or name that output in "
                "ignore_outputs (--ignore-output)"
            )
        self._relative = gate if gate.metric is RELATIVE or not references.probes else Gate(whole)
        self._probes = [(probe, self._gate_of(probe)) for probe in references.probes]

    def on_samples(self, outputs: Sequence[Feed | Refusal]) -> Verdict:
        for number, output in enumerate(outputs):
            if isinstance(output, Refusal):
                return Verdict(None, complaint=f"it refused sample {number}: {output.message}")
        return self.gate.judge([output for output in outputs if not isinstance(output, Refusal)])

    def probes(self, narrow: bool, without: Collection[str] = ()) -> list[Probe]:
        """Those for one route. Only one that computes in under 16 bits has ranges that louder inputs could exceed."""
        return [p for p, _ in self._probes if (narrow or not p.amplified) and p.description not in without]

    def on_probe(self, probe: Probe, output: Feed | Refusal, on_samples: Sequence[Any]) -> Verdict | None:
        """The verdict of a route that fails here, given its outputs on the samples, which passed."""
        if isinstance(output, Refusal):
            return (
                None
                if probe.amplified
                else Verdict(None, complaint=f"it refused {probe.description}: {output.message}")
            )
        gate = next((gate for each, gate in self._probes if each is probe), None) or self._gate_of(probe)
        verdict = gate.judge([self._padded(output, on_samples)])
        if verdict.loss is None:
            return Verdict(None, complaint=f"on {probe.description}, {verdict.complaint.removesuffix(' (sample 0)')}")
        losses = {name: loss / self._shrinkage(probe, name) for name, loss in verdict.losses.items()}
        loss = losses[worst := max(losses, key=losses.__getitem__)]
        own, slack = self._relative is self.gate, _AMPLIFIED_SLACK if probe.amplified else 1
        limit = slack * self._relative.threshold
        if loss >= limit and not own:
            limit = max(limit, slack * _OVER_SAMPLES * (self._relative.judge(on_samples).loss or 0))
        if loss < limit:
            return None
        complaint = (
            f"on {probe.description}, the relative loss of output {worst!r} is {loss:.3g}, "
            f"and must be below {limit:.3g}"
        )
        return Verdict(loss, losses, complaint) if own else Verdict(None, complaint=complaint)

    def _gate_of(self, probe: Probe) -> Gate:
        return Gate([self._padded(probe.reference, self._relative.references)])

    def _shrinkage(self, probe: Probe, name: str) -> float:
        """An output that shrinks with the inputs may keep the error that it has on the samples."""
        if not probe.quiet:
            return 1.0
        usual = max(_variance(feed[name]) for feed in self._relative.references if name in feed)
        own = _variance(probe.reference[name])
        return usual / own if usual > own > 0 else 1.0

    def _padded(self, outputs: Feed, on_samples: Sequence[Feed]) -> Feed:
        """An output of a few numbers has too few to show its scale, so it is scored among those of a sample."""
        references = self._relative.references
        padded = dict(outputs)
        for name in outputs.keys() & references[0].keys():
            sample = max(range(len(references)), key=lambda number: np.size(references[number].get(name, ())))
            if np.size(outputs[name]) < min(_FEW_ELEMENTS, np.size(references[sample][name])):
                padded[name] = np.concatenate([np.ravel(outputs[name]), np.ravel(on_samples[sample][name])])
        return padded


def _variance(array: Array) -> float:
    finite = array[np.isfinite(array)].astype(np.float64)
    return float(finite.var()) if finite.size else 0.0
