"""The final: the best routes and the default are timed afresh, side by side, and the one chosen is checked again."""

import math
import statistics
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NoReturn, TypeVar

from hotroute.core.engine import Progress
from hotroute.core.errors import Error
from hotroute.core.timing import FEWEST_PAIRS, NO_GAIN, Gain, gain, race, shuffled_rounds
from hotroute.tuning.evaluator import CONTENDING, Evaluator
from hotroute.tuning.trial import Config, Trial, ranked, route_text
from hotroute.tuning.worker import Failure

T = TypeVar("T")

RACE_ROUNDS = 20
PROOF_ROUNDS = 60

_FINALISTS = 3


def finalists(best_first: Iterable[Trial]) -> list[Trial]:
    """The few fastest distinct programs, each by the first trial that built it."""
    distinct: dict[str | None, Trial] = {}
    for trial in best_first:
        distinct.setdefault(trial.fingerprint, trial)
    best = list(distinct.values())[:_FINALISTS]
    return [trial for trial in best if (trial.value or 0) <= CONTENDING * (best[0].value or 0)]


@dataclass(frozen=True)
class Finalists:
    """The routes to time beside the default."""

    rivals: Sequence[Config]
    """Simplest first. Each must be proven faster than the default, and than the last one before it that was."""
    others: Sequence[Config] = ()
    """These are only for comparison."""


@dataclass(frozen=True)
class Decision:
    winner: Config
    loss: float | None
    lineup: Finalists
    dropped: frozenset[str | None]
    """The fingerprints of programs that passed their trials and failed here."""
    _times: Mapping[str, Sequence[float]]
    """By route. Routes that built one program share one list."""

    def time(self, config: Config) -> float | None:
        """The median; None if the route was not timed."""
        times = self._times.get(route_text(config))
        return statistics.median(times) if times else None

    def gain(self, before: Config, after: Config) -> Gain | None:
        """None unless both were timed."""
        return _gain(self._times, before, after)


@dataclass
class Final:
    """Past the `deadline`, it takes only the fewest timings that give an interval."""

    evaluator: Evaluator
    trials: Sequence[Trial]
    default: Config
    deadline: float
    progress: Progress
    warn: Callable[[str], None]
    most_seconds: float = math.inf
    """For its timings."""
    needs_default: bool = False
    """Whether a default that fails here is the end of the sweep."""
    _out: set[str] = field(default_factory=set)
    dropped: set[str | None] = field(default_factory=set)
    _programs: dict[str, Config] = field(default_factory=dict)
    """For each fingerprint, the route that stands for it: the first to enter."""

    def decide(self, line_up: Callable[["Final", list[Trial]], Finalists]) -> Decision | None:
        """`line_up` is given the trials that may win, best first. None if no route that passed its trial does again."""
        self._out |= {trial.route for trial in self.trials if trial.value is None}
        while passed := [
            t for t in ranked(self.trials) if t.fingerprint not in self.dropped and t.route not in self._out
        ]:
            self._programs.clear()
            try:
                self.enter(self.default)
                return self._decide(line_up(self, passed))
            except _Dropped:
                continue
        return None

    def enter(self, config: Config) -> Config | None:
        """Builds a route, and returns the one that stands for its program. None if it is known not to run."""
        if route_text(config) in self._out:
            return None
        return self._programs.setdefault(self._step(config, self.evaluator.build).fingerprint, config)

    def race(self, trials: Sequence[Trial]) -> Config:
        """The fastest of these, which are given best first."""
        configs = [self.enter(trial.config) or trial.config for trial in trials]
        clock = self.evaluator.clock
        until = clock() + min(self.deadline - clock(), self.most_seconds) / 3
        if until <= clock():
            return configs[0]

        def more(rounds: int) -> bool:
            self.progress("comparing finalists", rounds, RACE_ROUNDS)
            return rounds < RACE_ROUNDS and clock() < until

        return configs[race(lambda at: self._time(configs[at]), range(len(configs)), self.evaluator.rng, more)]

    def _decide(self, lineup: Finalists) -> Decision:
        asked = [self.default, *lineup.rivals, *lineup.others]
        entered = {route_text(config): stand_in for config in asked if (stand_in := self.enter(config)) is not None}
        by_program = self._prove({route_text(config): config for config in entered.values()})
        times = {route: by_program[route_text(config)] for route, config in entered.items()}

        lossy = {trial.route for trial in self.trials if not trial.ok}
        while True:
            routes = [route for route in map(route_text, (self.default, *lineup.rivals)) if route in entered]
            if not (eligible := [entered[route] for route in routes if route not in lossy]):
                self._drop(lineup.rivals[-1], "it failed the gate when it was run again")
            winner = eligible[0]
            for rival in eligible[1:]:
                if all((over := _gain(times, base, rival)) and over.proven for base in (eligible[0], winner)):
                    winner = rival
            # Checking comes last, so that it also catches a program that goes wrong only once it has run many times.
            if (verdict := self._step(winner, self.evaluator.check)).passed:
                return Decision(winner, verdict.loss, lineup, frozenset(self.dropped), times)
            if self.needs_default or winner != self.default or len(eligible) == 1:
                self._drop(winner, verdict.complaint)
            self._leave_out(winner, verdict.complaint)  # The default stays in the timings, as their yardstick.
            lossy |= {route for route, config in entered.items() if config == winner}

    def _prove(self, entrants: Mapping[str, Config]) -> dict[str, list[float]]:
        """Times that played no part in picking the entrants, and so do not flatter them."""
        clock, most = self.evaluator.clock, PROOF_ROUNDS if len(entrants) > 1 else FEWEST_PAIRS
        until = min(self.deadline, clock() + self.most_seconds * 2 / 3)
        timings = shuffled_rounds(lambda route: self._time(entrants[route]), entrants, self.evaluator.rng)
        for rounds, times in enumerate(timings, start=1):  # noqa: B007
            self.progress("timing against the default", rounds, most)
            if rounds == most or (rounds >= FEWEST_PAIRS and clock() >= until):
                break
        return times

    def _time(self, config: Config) -> float:
        return self._step(config, self.evaluator.time)

    def _step(self, config: Config, step: Callable[[Config], T]) -> T:
        try:
            return step(config)
        except Failure as failure:
            self._drop(config, str(failure))

    def _drop(self, config: Config, reason: str) -> NoReturn:
        if self.needs_default and config == self.default:
            raise Error(f"The default route failed when it was run again: {reason}")
        self._leave_out(config, reason)
        self._out.add(route_text(config))
        raise _Dropped

    def _leave_out(self, config: Config, reason: str) -> None:
        route = route_text(config)
        self.warn(f"The route '{route}' was left out of the final comparison: {reason}")
        self.dropped |= {trial.fingerprint for trial in self.trials if trial.route == route}


class _Dropped(Exception):
    """A route has been ruled out, and the final must start again without it."""


def _gain(times: Mapping[str, Sequence[float]], before: Config, after: Config) -> Gain | None:
    first, second = times.get(route_text(before)), times.get(route_text(after))
    return None if first is None or second is None else NO_GAIN if first is second else gain(first, second)
