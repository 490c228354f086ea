"""The engine of a plan that holds GPU programs."""

import os
import threading
import traceback
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, TypeVar
from weakref import WeakSet

from hotroute.core.engine import Engine
from hotroute.core.errors import Error
from hotroute.core.state import needs_context
from hotroute.core.tensors import Array, Feed
from hotroute.plan.file import Plan, needs_refit, write_plan
from hotroute.plan.lean import for_saving
from hotroute.runtime.context import ProgramContext
from hotroute.runtime.describe import describe_plan
from hotroute.runtime.device import Device
from hotroute.runtime.direct import DirectContext
from hotroute.runtime.loaded import LoadedPlan, RunIsland, space_bytes
from hotroute.runtime.pipeline import PipelineContext
from hotroute.runtime.stateful import StatefulContext

T = TypeVar("T")


class ProgramEngine(Engine):
    """With no `device` it only saves and describes. The simulator's `kernels` stand in for the plan's binaries.

    `islands` runs each island of the plan, by the name of its model. If it is `lazy`, the weights go to the device
    with the first context.
    """

    def __init__(
        self,
        plan: Plan,
        device: Device | None,
        kernels: Mapping[str, Any] | None = None,
        name: str = "cuda",
        islands: Mapping[str, RunIsland] | None = None,
        weight_budget: int | None = None,
        lazy: bool = False,
    ) -> None:
        if not plan.profiles:
            raise Error("This plan holds no GPU program; load it on the cpu device, or build the model for the GPU")
        self.plan, self._name, self._device = plan, name, device
        self._kernels = plan.binaries if kernels is None else kernels
        self._has_state = any(program.state for program in plan.programs)
        self._loaded: LoadedPlan | None = None
        self._idle: deque[ProgramContext] = deque()
        self._contexts: WeakSet[ProgramContext] = WeakSet()
        self.weight_budget, self._islands, self._lazy = weight_budget, islands or {}, lazy
        self._loading = threading.Lock()
        if not plan.stripped:
            self.adopt(plan, self._islands)

    def adopt(self, plan: Plan, islands: Mapping[str, RunIsland]) -> None:
        """Takes the weights of a plan with the same programs. If that fails, the engine is as it was."""
        with self._loading:
            if self._loaded is not None:
                self._loaded.refit(plan, islands)
            elif not self._lazy:
                self._load(plan, islands)
            self.plan, self._islands = plan, islands

    def with_weights(self, plan: Plan, islands: Mapping[str, RunIsland]) -> "ProgramEngine":
        """A second engine that is what `adopt` would make of this one."""
        return ProgramEngine(plan, self._device, self._kernels, self._name, islands, self.weight_budget, lazy=True)

    @property
    def has_device(self) -> bool:
        return self._device is not None

    def set_weight_budget(self, budget: int | None) -> None:
        """Frees the weights on the device. The next context loads as many as fit."""
        with self._loading:
            if budget != self.weight_budget:
                if len(self._contexts) > len(self._idle):
                    raise Error("The weight budget cannot change while the engine has contexts; delete them first")
                self._idle.clear()
                self.weight_budget, self._loaded = budget, None

    def automatic_weight_budget(self) -> int:
        """As much as leaves room for a context, and a tenth of the free memory for the rest of the program."""
        held = self._loaded.weights.memory.nbytes if self._loaded else 0
        free = self._device.free_bytes() + held if self._device else 0
        programs, own = self.plan.all_programs, ("input", "output", "state")
        tensors = max((sum(x.nbytes for x in each.buffers if x.space in own) for each in programs), default=0)
        needed = space_bytes(programs, "arena") + tensors
        return min(max(free * 9 // 10 - needed, 0), self.plan.weights_bytes)

    def _load(self, plan: Plan, islands: Mapping[str, RunIsland]) -> None:
        if self._device is not None:
            with _freeing():
                self._loaded = LoadedPlan(plan, self._device, self._kernels, islands, self.weight_budget)

    @property
    def built_on(self) -> tuple[str, str | None]:
        """The device and the target that build an engine like this one."""
        gpu = getattr(self._device, "info", None)
        return (f"cuda:{gpu.ordinal}", None) if gpu else ("cuda:0", self.plan.target)

    def require_no_contexts(self, cause: str) -> None:
        if len(self._contexts) > len(self._idle):
            raise Error(f"{cause}, and its contexts cannot take new kernels; refit it before you make any")

    def become(self, other: Engine) -> None:
        """Takes the programs and weights of another engine. Its own contexts must all be idle."""
        assert isinstance(other, ProgramEngine)
        self.plan, self._device, self._kernels, self._loaded = other.plan, other._device, other._kernels, other._loaded
        self._idle, self._contexts, self._islands = other._idle, other._contexts, other._islands
        budget, self.weight_budget = self.weight_budget, other.weight_budget
        self.set_weight_budget(budget)

    def run(self, inputs: Feed) -> dict[str, Array]:
        return self.with_context(lambda context: context.run(inputs))

    def with_context(self, use: Callable[[ProgramContext], T]) -> T:
        """Lends out a context that no other thread is using."""
        if self._has_state:
            raise needs_context()
        idle = self._idle
        try:
            context = idle.pop()
        except IndexError:
            context = self.context()
        try:
            return use(context)
        finally:
            idle.append(context)

    def context(self) -> ProgramContext:
        if self.plan.stripped:
            raise needs_refit()
        with self._loading, _freeing():
            if self._loaded is None:
                self._load(self.plan, self._islands)
            if self._loaded is None:
                raise Error(
                    f"This engine was built for the target {self.plan.target} with no GPU, so it cannot run here; "
                    "save it, then load the plan on such a GPU or on the cpu device"
                )
            kind = PipelineContext if self.plan.pipelines else StatefulContext if self._has_state else DirectContext
            self._contexts.add(context := kind(self._loaded))
        return context

    def save(self, path: str | os.PathLike[str], source: bool = True) -> None:
        write_plan(for_saving(self.plan, source), path)

    def describe(self) -> dict[str, Any]:
        return describe_plan(self.plan) | {"device": self._name}


@contextmanager
def _freeing() -> Iterator[None]:
    """An error's traceback would hold whatever had been allocated, just when its handler needs the memory."""
    try:
        yield
    except Error as error:
        traceback.clear_frames(error.__traceback__)
        raise
