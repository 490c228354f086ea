"""The worker's side of a sweep: it builds engines, holds on to them, and runs and times them when asked."""

import logging
import math
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol

from hotroute.core.engine import Compiler, Context, Engine, FinishEarly, Progress, can_finish_early
from hotroute.core.errors import Error
from hotroute.core.files import scratch_folder
from hotroute.core.knobs import KnobSet
from hotroute.core.state import run_whole
from hotroute.core.tensors import Feed
from hotroute.tuning.engine.accuracy import References, Refusal
from hotroute.tuning.engine.measured import WITHOUT_SAMPLES, route_without_samples
from hotroute.tuning.evaluator import BuiltRoute
from hotroute.tuning.trial import Status, Trial
from hotroute.tuning.worker import Failure

_BLOCK_MS = 10
"""Runs are timed in blocks of about this length: far above a timer's step, and short beside a machine's drift."""
_MOST_RUNS = 200
_SETTLING_MS, _SETTLED_BLOCK_MS = 150, 50
_SELF_WARMING_MS = 100
_FINISHING = 0.2
"""About what it takes to check a build's tactics, assemble it and try it, over the time that it has taken so far."""


class Tunable(Protocol):
    """A model with its samples. It must be picklable."""

    @property
    def samples(self) -> Sequence[Feed]: ...

    @property
    def timed(self) -> Feed:
        """The sample on which engines are timed."""

    @property
    def state(self) -> Mapping[str, str]:
        """For each input that is state, the output that is its next value."""

    def compiler(self) -> Compiler: ...

    def allows_narrow(self) -> bool:
        """Whether the gate can vouch for a route of under 16 bits."""

    def references(self, budget: float, amplified: bool) -> References:
        """What is optional in them takes only a small share of the `budget`. `amplified` asks for that probe too."""

    def rebuild(self, winner: Engine, trial: Trial) -> Engine:
        """Another route of the model that is in `winner`, built in this process. It has its gate, if it passed."""

    def fingerprints(self) -> dict[str, Any]:
        """JSON-ready: whatever must be the same for a journal to be resumed."""

    def save(self, engine: Engine, gate: Mapping[str, Any], path: str) -> None:
        """Writes the engine as it is, with a record of the gate that judged it."""


@dataclass
class _Held:
    engine: Engine
    context: Context
    once: float = 0
    """Milliseconds for a run. It is 0 until the context has run the sample that is timed."""
    has_run: bool = False
    """Whether it has run the first sample without an error."""


class _Late(BaseException):
    """Unwinds a build from its progress callback. It is no `Exception`, so that no compiler takes it for a fault."""


class EngineWorker:
    """Routes are named by their text. An engine is checked and timed through one and the same context."""

    def __init__(self, model: Tunable, progress: Progress, clock: Callable[[], float] = time.monotonic) -> None:
        self._model, self._progress, self._clock = model, progress, clock
        self._held: dict[str, _Held] = {}
        self._references: Future[References] | None = None
        self._warnings = _Warnings()
        logging.getLogger("hotroute").addHandler(self._warnings)

    def open(self) -> KnobSet:
        """Does the slow work that no trial should be charged for."""
        self._model.samples  # noqa: B018 (checks them)
        return self._compiler.knobs

    def start_references(self, budget: float, amplified: bool) -> None:
        """ONNX Runtime leaves the interpreter free, so it can work while the compiler studies and builds the model."""
        self._references = ThreadPoolExecutor(1).submit(self._model.references, budget, amplified)

    def has_references(self, seconds: float) -> bool:
        """Waits for them for at most so long."""
        return self._references is None or bool(wait([self._references], seconds).done)

    def references(self, budget: float, amplified: bool) -> References:
        """Hands them over. A worker that has replaced a lost one has not started them."""
        started, self._references = self._references, None
        return started.result() if started else self._model.references(budget, amplified)

    def allows_narrow(self) -> bool:
        return self._model.allows_narrow()

    def fingerprints(self) -> dict[str, Any]:
        return self._model.fingerprints()

    def warnings(self) -> list[str]:
        """What has been logged so far."""
        return list(self._warnings.messages)

    def space(self, base: str) -> dict[str, tuple[Any, ...]]:
        space = self._compiler.space(self._compiler.knobs.parse(base))
        return {name: tuple(values) for name, values in space.items()}

    def build(self, route: str, seconds: float) -> BuiltRoute | None:
        """None if the build was abandoned, which it is when it reports unfinished work after `seconds`.

        One that already has a tactic for each kernel is told to finish instead, in time for its engine to be tried.
        """
        asked, start = self._compiler.knobs.parse(route), self._clock()

        def progress(stage: str, done: int, total: int) -> None:
            spent = self._clock() - start
            if can_finish_early(stage, done, total) and spent * (1 + _FINISHING) > seconds:
                raise FinishEarly
            if done < total and spent > seconds:
                raise _Late
            self._progress(stage, done, total)

        try:
            engine = self._compiler.build(asked, progress)
        except _Late:
            return None
        described = engine.describe()
        self._held[route] = _Held(engine, engine.context())
        overrides = described["overrides"]
        self._warnings.forget(overrides)  # They are this route's alone, and most routes lose.
        details = {"route": described.get("route_in_effect", described["route"]), "overrides": overrides}
        return BuiltRoute(described["fingerprint"], {**details, WITHOUT_SAMPLES: route_without_samples(engine, asked)})

    def run(self, route: str) -> list[Feed | Refusal]:
        return self._run_each(route, self._model.samples)

    def probe(self, route: str, feeds: Sequence[Feed]) -> list[Feed | Refusal]:
        """These feeds are the tuner's own, so what an engine logs about them is not passed on."""
        earlier = dict(self._warnings.messages)
        outputs = self._run_each(route, feeds)
        self._warnings.messages = earlier
        return outputs

    def _run_each(self, route: str, feeds: Sequence[Feed]) -> list[Feed | Refusal]:
        held = self._held[route]
        held.once = 0
        return [self._outputs(held, feed) for feed in feeds]

    def time(self, route: str, settled: bool) -> float:
        """Milliseconds per run over one block, after a few runs that refill the caches that other engines emptied.

        With `settled`, the runs before it last until a GPU's clock has found the level that this engine's power allows.
        """
        held = self._held[route]
        if not held.once:
            held.context.run(self._model.timed)
            held.once = _checked(held.context.time(1))
        runs = min(math.ceil(_BLOCK_MS / held.once), _MOST_RUNS)
        if held.once < _SELF_WARMING_MS:
            held.context.time(math.ceil(_SETTLING_MS / held.once if settled else runs / 4))
        return _checked(held.context.time(math.ceil(_SETTLED_BLOCK_MS / held.once) if settled else runs))

    def save(self, route: str, gate: Mapping[str, Any], path: str) -> None:
        self._model.save(self._held[route].engine, gate, path)

    def export(self, route: str, gate: Mapping[str, Any]) -> bytes:
        """The plan, for a tuner that cannot see this machine's disk."""
        with scratch_folder() as folder:
            self.save(route, gate, str(path := Path(folder, "export.plan")))
            return path.read_bytes()

    def keep(self, routes: Collection[str]) -> None:
        self._held = {route: held for route, held in self._held.items() if route in routes}

    def _outputs(self, held: _Held, feed: Feed) -> Feed | Refusal:
        """An engine raises an error for values that it cannot hold, and so does a device after a fault."""
        try:
            outputs = run_whole(held.context, self._model.state, feed)
        except Error as refusal:
            witness = next((other for other in self._held.values() if other.has_run), None)
            if witness is None or Failure.of(refusal).status is not Status.RUN_ERROR:
                raise
            witness.once = 0
            witness.context.run(self._model.samples[0])  # After a fault, this raises too.
            return Refusal(str(refusal))
        held.has_run |= feed is self._model.samples[0]
        return outputs

    @cached_property
    def _compiler(self) -> Compiler:
        return self._model.compiler()


class _Warnings(logging.Handler):
    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self.messages: dict[str, None] = {}

    def emit(self, record: logging.LogRecord) -> None:
        self.messages[record.getMessage()] = None

    def forget(self, knobs: Collection[str]) -> None:
        """Drops the warnings that are about these knobs."""
        starts = tuple(f"-{name} " for name in knobs)
        self.messages = {message: None for message in self.messages if not message.startswith(starts)}


def _checked(milliseconds: float) -> float:
    if not 0 < milliseconds < math.inf:
        raise Error(f"The engine reported a time of {milliseconds} ms")
    return float(milliseconds)
