"""The contexts in which one session runs its GPU engines."""

import threading
import weakref
from collections.abc import Mapping
from typing import Protocol, TypeGuard

from hotroute.core.tensors import Array, Feed
from hotroute.runtime.context import ProgramContext
from hotroute.runtime.device import Memory
from hotroute.runtime.direct import DirectContext
from hotroute.runtime.engine import ProgramEngine
from hotroute.runtime.schedule import Placement


class Runner(Protocol):
    def run(self, feed: Feed, /) -> Mapping[str, Array]: ...


class PlacedContext(DirectContext):
    """Takes tensors by their addresses, and can work in another context's memory."""

    @property
    def arena(self) -> Memory:
        return self._storage.arena

    def move_to(self, arena: Memory) -> None:
        with self._lock:
            self._storage = self._storage._replace(arena=arena)
            self._schedules.clear()
            self._current = None

    def enqueue_at(self, inputs: dict[str, Placement], outputs: dict[str, Placement], stream: int) -> None:
        """From one thread at a time. Given the same dicts as last time, it looks nothing up."""
        if inputs is not self._inputs or outputs is not self._outputs:
            self._inputs, self._outputs, self._current = inputs, outputs, None
        self.enqueue(stream)


class Contexts:
    """With `shared`, all engines keep their intermediate tensors in one arena, and take turns."""

    def __init__(self, shared: bool) -> None:
        self._shared = shared
        self._made: weakref.WeakKeyDictionary[ProgramEngine, PlacedContext] = weakref.WeakKeyDictionary()
        self.turn = threading.RLock()
        """Held while one of the contexts is in use."""

    def of(self, engine: ProgramEngine) -> PlacedContext:
        with self.turn:
            if engine not in self._made:
                assert engine._loaded is not None
                self._made[engine] = PlacedContext(engine._loaded)
                if self._shared:
                    self._share()
            return self._made[engine]

    def run_into(self, engine: ProgramEngine, feed: Feed, outputs: Feed) -> None:
        """Runs on host arrays. Safe from any thread."""

        def run(context: ProgramContext) -> None:
            assert isinstance(context, DirectContext)
            context.run_into(feed, outputs)

        if not self._shared:
            return engine.with_context(run)
        with self.turn:
            return run(self.of(engine))

    def _share(self) -> None:
        contexts = list(self._made.values())
        largest = max((context.arena for context in contexts), key=lambda arena: arena.nbytes)
        for context in contexts:
            if context.arena is not largest:
                context.move_to(largest)


def is_direct(runner: Runner) -> TypeGuard[ProgramEngine]:
    """Whether it runs wholly on the GPU."""
    return isinstance(runner, ProgramEngine) and not runner.plan.pipelines
