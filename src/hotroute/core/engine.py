"""What every device offers: a compiler that makes engines, and engines that make contexts."""

from __future__ import annotations

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, Protocol, TypeAlias

from hotroute.core.errors import Error
from hotroute.core.knobs import KnobSet, Route
from hotroute.core.tensors import Array, Feed

Progress: TypeAlias = Callable[[str, int, int], None]
"""Told a stage's name, how many of its items are done, and how many it has so far."""

TIMING, REFINING = "Compiling and timing", "Timing the whole model"


class FinishEarly(Exception):
    """Raised by a `Progress` where `can_finish_early`, to have the build finish with the tactics that it has so far."""


def can_finish_early(stage: str, done: int, total: int) -> bool:
    """By the time that one kernel has been timed, every kernel has some tactics compiled or under way."""
    return done < total and (stage == REFINING or (stage == TIMING and done > 0))


def require_rebound(replaced: Collection[str]) -> None:
    """`replaced` has the inputs whose bound arrays `run` has let go of. The caller may still be writing to those."""
    if replaced:
        raise Error(
            f"`run` has replaced the array that was bound to input {next(iter(replaced))!r}; "
            "bind it again before `enqueue`, or give `run` a context of its own"
        )


class Context(ABC):
    """One set of buffers over an engine's weights. Calls from several threads take turns."""

    @abstractmethod
    def run(self, inputs: Feed) -> dict[str, Array]:
        """Runs on host arrays and returns the outputs, which are the caller's to keep."""

    @abstractmethod
    def bind(self, name: str, array: Any) -> None:
        """Uses the memory of `array` for an input or output, without a copy."""

    @abstractmethod
    def enqueue(self, stream: int = 0) -> None:
        """Starts a run on a CUDA stream with the last inputs. Without a GPU, it has finished on return.

        It raises if `run` has replaced a bound input, until that is bound again.
        """

    def check(self, wait: bool = True) -> None:  # noqa: B027 (on a CPU, `enqueue` itself raises)
        """Waits for the enqueued runs, and raises if a kernel met a bad index or a value that its type cannot hold.

        Without `wait` it costs a microsecond, and raises only a fault that the GPU has already flagged.
        """

    def state(self) -> dict[str, Array]:
        """A copy of the state that this context keeps, by input name."""
        return {}

    def reset(self) -> None:  # noqa: B027 (there may be no state)
        """Takes each growing axis of the state to its least size, and all else to zeros."""

    @abstractmethod
    def time(self, runs: int = 10) -> float:
        """Runs `runs` times back to back on the last inputs, and returns milliseconds per run, without transfers.

        With state, it repeats the last run, and so leaves the state as that did.
        """


class Engine(ABC):
    """A built model."""

    @abstractmethod
    def run(self, inputs: Feed) -> dict[str, Array]:
        """Runs on host arrays and returns the outputs, which are the caller's to keep. Safe from any thread."""

    @abstractmethod
    def context(self) -> Context:
        """A new context, with its own buffers."""

    @abstractmethod
    def save(self, path: str | os.PathLike[str], source: bool = True) -> None:
        """Writes the plan file. A file already there is replaced only by a complete one.

        Without its `source`, the ONNX model, a GPU plan is lean: it runs, and cannot be rebuilt, refitted or checked.
        """

    @abstractmethod
    def describe(self) -> dict[str, Any]:
        """JSON-ready facts, to which each device adds its own.

        All have `device`, `route`, `overrides`, `inputs`, `outputs`, `steps`, `fallback`, `stripped` and `fingerprint`.
        Two engines of one model with the same `fingerprint` run the same program.
        """


class Compiler(Protocol):
    """One model, opened for one device. It keeps what builds share, so that a second route is cheap."""

    @property
    def knobs(self) -> KnobSet: ...

    def space(self, base: Route) -> Mapping[str, Sequence[bool | int | str]]:
        """The knobs worth searching for this model on top of `base`, most promising first, with their values."""

    def build(self, route: Route, progress: Progress | None = None) -> Engine: ...
