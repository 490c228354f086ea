"""A sweep from start to finish, whatever is tuned: its journal, its limits, Ctrl-C, and what it tells the user."""

import logging
import math
import random
import time
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any, Protocol, TypeVar

from hotroute.tuning.events import Event, Observer, Progressed, Warned
from hotroute.tuning.final import Decision
from hotroute.tuning.journal import Journal
from hotroute.tuning.request import Request
from hotroute.tuning.strategies.registry import Search
from hotroute.tuning.sweep import Executor, Stop, Sweep
from hotroute.tuning.trial import Config, Trial

Result = TypeVar("Result", covariant=True)

_PREPARING_SHARE = 0.25
"""The most of the budget that is charged for references and calibration."""

_log = logging.getLogger("hotroute")


class Subject(Protocol[Result]):
    """What is tuned: a model's engine, or one kernel. The driver calls these in order."""

    def open(self, resources: ExitStack) -> None:
        """Refuses what cannot be tuned, before a journal is touched."""

    def fingerprints(self) -> Mapping[str, Any]:
        """JSON-ready: whatever a resumed sweep must share with its journal."""

    def rescores(self) -> bool:
        """Whether trials that an earlier version of the gate scored must be run again."""

    def start(self) -> Executor:
        """What runs the trials. Those in the journal are in `Driver.trials` by now."""

    def search(self) -> None:
        """Calls `Driver.explore` for each stage, the default route first."""

    def decide(self, deadline: float) -> Decision | None:
        """Runs the final. None if there is nothing to time."""

    def result(self, decision: Decision | None) -> Result:
        """Raises `NothingPassed` if there is no winner."""


class Driver:
    """Used once. The budget runs from its creation."""

    def __init__(
        self, request: Request, observer: Observer | None = None, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self.clock, self.rng = clock, random.Random(request.seed)
        self.budget = request.budget or math.inf
        self.trials: list[Trial] = []
        self.outdated: tuple[Trial, ...] = ()
        """The journal's trials that an earlier gate scored. They are no part of this sweep."""
        self.dropped = frozenset[str]()
        """The routes that passed their trials and failed in a final, of this run or an earlier one."""
        self.stopped, self.warnings = Stop.FINISHED, list[str]()
        self._request, self._observer = request, observer
        self._start, self._preparing_seconds = clock(), 0.0
        self._journal: Journal | None = None

    def run(self, subject: Subject[Result]) -> Result:
        with ExitStack() as resources:
            subject.open(resources)
            if (path := self._request.journal) is not None:
                journal = resources.enter_context(Journal(path, subject.fingerprints(), subject.rescores()))
                self._journal = journal
                self.trials, self.outdated, self.dropped = list(journal.trials), journal.outdated, journal.dropped
                if self.outdated and not self.trials:
                    self.warn(f"An earlier version of the accuracy gate scored {path}, so its routes are tried again")
            self._sweep = Sweep(subject.start(), self._journal, self._observer)
            self.trials = self._sweep.trials
            try:
                subject.search()
                decision = subject.decide(self.deadline)
            except KeyboardInterrupt:
                if self._sweep.best is None:
                    raise
                self.warn("Interrupted: confirming the best route so far. Press Ctrl-C again to stop with none")
                self.stopped = Stop.INTERRUPTED
                decision = subject.decide(self.clock())
            return subject.result(decision)

    def explore(self, routes: Search | Iterable[Config], has_time: Callable[[], bool] | None) -> bool:
        """Tries routes while the limits allow, and says if it came to their end. With no `has_time`, none apply."""

        def more(started: int) -> bool:
            return has_time is None or (started < (self._request.trials or math.inf) and has_time())

        stop = self._sweep.run(routes, more) if isinstance(routes, Search) else self._sweep.run_each(routes, more)
        if stop is Stop.BUDGET:
            self.stopped = stop
        return stop is Stop.FINISHED

    def compare_with(self, config: Config) -> None:
        """Tries a route that the search does not list."""
        self._sweep.run_unlisted(config)

    def drop(self, fingerprints: Container[str | None]) -> None:
        """Records that these programs failed in the final, for those who take a route other than the winner."""
        for trial in self.trials:
            if trial.ok and trial.fingerprint in fingerprints:
                self.dropped |= {trial.route}
                if self._journal:
                    self._journal.drop(trial.route)

    @contextmanager
    def preparing(self) -> Iterator[None]:
        """Around work that a large model makes slow, and that must not leave the search without time."""
        start, before = self.clock(), self._extension
        yield
        self._preparing_seconds += self.clock() - start
        if before <= 1 < self._extension:
            self.warn("References and calibration take over a quarter of the budget, so the sweep runs past it")

    @property
    def deadline(self) -> float:
        return self._start + self.budget + self._extension

    @property
    def seconds(self) -> float:
        return self.clock() - self._start

    @property
    def numbered(self) -> tuple[Trial, ...]:
        """The trials of the search, without one that was only for comparison."""
        return tuple(trial for trial in self.trials if trial.index >= 0)

    @property
    def out_of_trials(self) -> bool:
        """Whether it was the limit on trials that ended the search, not the one on time."""
        return self.stopped is Stop.BUDGET and len(self.numbered) >= (self._request.trials or math.inf)

    def warn(self, message: str) -> None:
        if message not in self.warnings:
            self.warnings.append(message)
            if self._observer:
                self._observer(Warned(message))
            else:
                _log.warning("%s", message)

    def progress(self, stage: str, done: int, total: int) -> None:
        self.emit(Progressed(stage, done, total))

    def emit(self, event: Event) -> None:
        if self._observer:
            self._observer(event)

    @property
    def _extension(self) -> float:
        return max(self._preparing_seconds - _PREPARING_SHARE * self.budget, 0)
