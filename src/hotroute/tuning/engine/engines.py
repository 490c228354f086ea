"""The tuner's side of the worker: which engines it holds, how long a step may take, and when to replace it."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from hotroute.core.accuracy.gate import Gate
from hotroute.core.errors import Error
from hotroute.core.knobs import KnobSet
from hotroute.core.tensors import Feed
from hotroute.tuning.evaluator import BuiltRoute
from hotroute.tuning.trial import Status
from hotroute.tuning.worker import Failure, Worker

_LIMIT = 3600.0
_LEAST_PATIENCE = 60.0
_PATIENCE_OVER_SLOWEST = 5


class OutOfTime(Exception):
    """A step was cut short by the budget, which says nothing about its route."""


class Engines:
    """Calls an `EngineWorker`. Any step on a route can raise `Failure`, after which `held` may be empty."""

    def __init__(self, worker: Worker, timeout: float | None, clock: Callable[[], float]) -> None:
        self.held: dict[str, BuiltRoute] = {}
        self._cutoff = math.inf
        self._worker, self._timeout, self._clock = worker, timeout, clock
        self._is_open = False
        self._opening_seconds = 0.0
        self._slowest: dict[str, float] = {}
        self._quickest: dict[str, float] = {}
        self._block_seconds: dict[str, float] = {}

    @contextmanager
    def until(self, cutoff: float) -> Iterator[None]:
        """At this time on the clock a build is asked to give up, and soon after any step ends with `OutOfTime`."""
        self._cutoff = cutoff
        try:
            yield
        finally:
            self._cutoff = math.inf

    def ask(self, method: str, *arguments: Any) -> Any:
        """A step that belongs to no route, so that its failure is the end of the sweep."""
        try:
            return self._call(method, *arguments)
        except Failure as failure:
            plain = failure.status is Status.RUN_ERROR
            raise Error(str(failure) if plain else f"Cannot prepare the model for tuning: {failure}") from None

    def open(self) -> KnobSet:
        start = self._clock()
        knobs: KnobSet = self.ask("open")
        self._is_open, self._opening_seconds = True, self._clock() - start
        return knobs

    def build(self, route: str) -> BuiltRoute:
        """Builds the route, unless its engine is held."""
        if route not in self.held:
            if self._clock() >= self._cutoff:
                raise OutOfTime
            if not self._is_open:
                self.open()
            try:
                built = self._step("build", route, self._cutoff - self._clock())
            except Failure as failure:
                if failure.status is not Status.RUN_ERROR:
                    raise
                self._check_device()
                raise Failure(Status.BUILD_ERROR, str(failure)) from None
            if built is None:
                raise OutOfTime
            self.held[route] = built
        return self.held[route]

    def run(self, route: str) -> Any:
        """The outputs for every sample."""
        return self._execute("run", route)

    def probe(self, route: str, feeds: Sequence[Feed]) -> Any:
        """The outputs for inputs other than the samples."""
        return self._execute("probe", route, feeds) if feeds else []

    def time(self, route: str, settled: bool = False) -> float:
        start = self._clock()
        milliseconds: float = self._execute("time", route, settled)
        if not settled:
            self._block_seconds[route] = self._clock() - start
        return milliseconds

    def save(self, route: str, gate: Gate, path: str) -> None:
        self.ask("save", route, gate.to_json(), path)

    def keep(self, routes: Iterable[str]) -> None:
        """Frees every other engine."""
        self.held = {route: self.held[route] for route in routes if route in self.held}
        if self._is_open:
            try:
                self._call("keep", list(self.held), limit=_LEAST_PATIENCE)
            except Failure:
                self.stop()

    def stop(self) -> None:
        self.held, self._is_open = {}, False
        self._worker.stop()

    @property
    def block_seconds(self) -> float:
        """What one timing of the slowest engine that is held takes."""
        return max((self._block_seconds.get(route, 0.0) for route in self.held.copy()), default=0.0)

    @property
    def build_seconds(self) -> float:
        """What a build has taken at most."""
        return self._slowest.get("build", 0.0)

    @property
    def probe_seconds(self) -> float:
        """What running the probes has taken at least."""
        return self._quickest.get("probe", 0.0)

    @property
    def check_seconds(self) -> float:
        """What running every sample and probe has taken at most."""
        return self._slowest.get("run", 0.0) + self._slowest.get("probe", 0.0)

    def _step(self, method: str, *arguments: Any) -> Any:
        """With no `timeout`, a hang is told by silence: a cold build can take far longer than the cached ones did."""
        slowest, start = self._slowest.get(method), self._clock()
        patience = math.inf if slowest is None else max(_LEAST_PATIENCE, _PATIENCE_OVER_SLOWEST * slowest)
        answer = self._call(method, *arguments, limit=self._timeout or _LIMIT, patience=self._timeout or patience)
        seconds = self._clock() - start
        self._slowest[method] = max(slowest or 0, seconds)
        self._quickest[method] = min(self._quickest.get(method, math.inf), seconds)
        return answer

    def _execute(self, method: str, route: str, *arguments: Any) -> Any:
        try:
            return self._step(method, route, *arguments)
        except Failure:
            self.stop()  # A fault on a GPU spoils every later call in that process.
            raise

    def _check_device(self) -> None:
        """A build runs kernels too. The worker, and all that it has cached, is kept only if an engine still runs."""
        try:
            if self.held:
                self.time(next(iter(self.held)))
            else:
                self.stop()
        except Failure:
            pass

    def _call(self, method: str, *arguments: Any, limit: float = _LIMIT, patience: float = math.inf) -> Any:
        # Killing the worker loses the default's engine and the best one, so a step may run over by their cost.
        grace = self._opening_seconds + 2 * self._quickest.get("build", 0.0)
        left = self._cutoff - self._clock()
        if left + grace <= 0:
            raise OutOfTime
        allowed = max(left, 0) + grace
        try:
            return self._worker.call(method, *arguments, limit=min(limit, allowed), patience=patience)
        except Failure as failure:
            if failure.status is not Status.RUN_ERROR:
                self.stop()
            if failure.status is Status.TIMEOUT and self._clock() >= self._cutoff:
                raise OutOfTime from None
            raise
        except BaseException:
            self.stop()
            raise
