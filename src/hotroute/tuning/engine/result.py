"""What `tune` returns."""

import logging
from collections.abc import Callable, Container, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from hotroute.core.engine import Engine
from hotroute.core.errors import Error
from hotroute.core.timing import Gain
from hotroute.tuning.sweep import Stop
from hotroute.tuning.trial import Status, Trial

_log = logging.getLogger("hotroute")


@dataclass(frozen=True)
class Baseline:
    """The winner against what one would deploy without a tuner."""

    name: str
    """In words: a plain fp16 build, or on a CPU, ONNX Runtime's default."""
    route: str
    time_ms: float
    passed: bool | None
    """Whether the baseline passes the gate. None if it was only timed."""
    gain: Gain
    from_precision: Gain | None
    """The winner's precision, with every other knob at its default, over the baseline. None if it was not timed."""
    from_knobs: Gain | None
    """The winner over that."""


@dataclass(frozen=True)
class TuneResult:
    """The winner of a sweep. Its figures come from the final re-timing and check, never from the search."""

    engine: Engine = field(repr=False)
    route: str
    loss: float
    speedup: float | None
    """Against the default route: exactly 1 if that was kept, and None if it does not run."""
    interval: tuple[float, float] | None
    """The 95% interval of `speedup`."""
    equal_precision: Gain | None
    """The part of the gain that is not from precision: against the default route at the winner's precision."""
    unproven: Gain | None
    """If the default was kept, what its best rival measured."""
    time_ms: float
    default_route: str
    default_time_ms: float | None
    device: str
    metric: str
    threshold: float
    trials: tuple[Trial, ...] = field(repr=False)
    stopped: Stop
    out_of_trials: bool
    """Where `stopped` is `budget`: it was the limit on trials that ended the search, not the one on time."""
    seconds: float
    warnings: tuple[str, ...]
    baseline: Baseline | None
    """None if the sweep ruled out fp16 and all below it, or if the baseline could not be built in time."""
    frontier: tuple[Trial, ...] = field(repr=False)
    """The trials that no other beats in both time and loss, fastest first, whether they passed the gate or not."""
    _rebuild: Callable[[Trial], Engine] = field(repr=False, compare=False)
    _dropped: Container[str] = field(repr=False, compare=False)

    def engine_of(self, trial: Trial | int) -> Engine:
        """The engine of any trial that ran, such as a point of the `frontier`, built with the sweep's own samples."""
        trial = find_trial(self.trials, trial.index if isinstance(trial, Trial) else trial, self._dropped)
        if not trial.ok:
            _log.warning("Trial %d fails the accuracy gate: %s.", trial.index, trial.message)
        return self.engine if trial.route == self.route else self._rebuild(trial)

    def to_json(self) -> dict[str, Any]:
        """Every field but the engine."""
        fields = {name: value for name, value in vars(self).items() if name != "engine" and not name.startswith("_")}
        fields |= {name: asdict(value) for name, value in fields.items() if isinstance(value, Gain | Baseline)}
        rows = {name: [trial.to_json() for trial in fields[name]] for name in ("frontier", "trials")}
        return {**fields, **rows, "stopped": self.stopped.value}


def find_trial(trials: Sequence[Trial], index: int, dropped: Container[str]) -> Trial:
    """The trial with this number, if its engine ran. It counts as failed if a final has `dropped` its route."""
    if (trial := next((trial for trial in trials if trial.index == index), None)) is None:
        raise Error(f"The sweep has no trial {index!r}; its last is {max((t.index for t in trials), default='none')}")
    if trial.value is None:
        raise Error(f"Trial {index} has no engine that runs ({trial.status}): {trial.message}")
    if trial.route in dropped:
        return replace(trial, status=Status.INACCURATE, message="it passed at first, and failed when it was run again")
    return trial
