"""What every context on a device has: its memory, its stream, the arrays bound to it, and its CUDA graphs."""

import math
import threading
from abc import abstractmethod
from collections import OrderedDict
from collections.abc import Callable, Container, Hashable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import cache, partial
from typing import Any

from hotroute.core.engine import Context
from hotroute.core.errors import Error
from hotroute.core.feeds import check_names, convert, unknown_name
from hotroute.core.sizes import largest
from hotroute.core.tensors import Array, Feed, TensorSpec
from hotroute.plan.pipeline import Pipeline, Value
from hotroute.plan.program import Program
from hotroute.runtime.arrays import ForeignArray, locate
from hotroute.runtime.device import Memory
from hotroute.runtime.faults import FaultFlags
from hotroute.runtime.loaded import LoadedPlan, space_bytes
from hotroute.runtime.ordering import RunOrder
from hotroute.runtime.schedule import Placement, Schedule, Storage
from hotroute.runtime.underflow import check_underflow

SCHEDULES_KEPT = 64
"""How many combinations of shapes and addresses keep their CUDA graph. The least recently used one goes first."""


class ProgramContext(Context):
    """Its runs share buffers, so each waits for the one before it, whichever streams they are on."""

    def __init__(self, plan: LoadedPlan, interface: Program | Pipeline) -> None:
        self._plan, self._device, self._gpu = plan, plan.device, plan.gpu
        self._input_specs = {spec.name: spec for spec in interface.inputs}
        self._output_specs: dict[str, TensorSpec | Value] = {spec.name: spec for spec in interface.outputs}
        outputs = self._allocate(
            spec for program in plan.programs for spec in (*program.outputs, *_state_outputs(program))
        )
        inputs = (spec for program in plan.programs for spec in (*program.inputs, *_state_inputs(program)))
        made = outputs if plan.pipelines else {}  # A stage reads what an earlier one made where it lies.
        self._storage = Storage(
            arena=self._device.allocate(space_bytes(plan.specialized, "arena")),
            general_arena=cache(partial(self._device.allocate, space_bytes(plan.programs, "arena"))),
            counters=self._device.allocate(space_bytes(plan.programs, "counters")),
            faults=FaultFlags(self._device, plan.programs),
            inputs=self._allocate(spec for spec in inputs if spec.name not in made) | made,
            outputs=outputs,
            lengths=self._device.allocate(lengths) if (lengths := space_bytes(plan.programs, "lengths")) else None,
            window=self._device.allocate(plan.weights.window) if plan.weights.window else None,
        )
        self._stream = self._device.stream()
        self._device.fill(self._storage.counters.address, 0, self._storage.counters.nbytes, self._stream.handle)
        self._device.synchronize(self._stream.handle)
        self._finished = RunOrder(self._gpu) if self._gpu else None

        self._lock = threading.Lock()
        self._inputs: dict[str, Placement] = {}
        self._outputs: dict[str, Placement] = {}
        self._bound: dict[str, ForeignArray] = {}
        self._replaced: list[str] = []
        """The inputs whose bound arrays `run` has taken the place of."""
        self._schedules: OrderedDict[Hashable, Schedule] = OrderedDict()
        self._room = SCHEDULES_KEPT * max([1, *(len(pipeline.programs) for pipeline in plan.pipelines)])
        self._unchecked = False
        """Whether work has been started whose flags nothing has read."""
        self._fault: Error | None = None
        """A fault of that work, kept for `check` while `run` used the flags."""
        plan.register(self)

    def check(self, wait: bool = True) -> None:
        if wait or self._fault or self._storage.faults.raised():
            with self._lock:
                self._collect_faults()
                fault, self._fault = self._fault, None
            if fault:
                raise fault

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Waits for the runs under way, and holds back new ones."""
        with self._lock:
            self._wait(self._stream.handle)
            self._device.synchronize(self._stream.handle)
            yield

    def use_arena(self, arena: Memory) -> None:
        """Gives up its own memory for the tensors between steps. The caller sees to it that `arena` is large enough."""
        with self.paused():
            self._storage = self._storage._replace(arena=arena)
            self._schedules.clear()
            self._rebound("")

    def bind(self, name: str, array: Any) -> None:
        """Whether the shapes suit a profile and each other is checked by the next run, when all of them are known."""
        is_input = name in self._input_specs
        spec = self._input_specs[name] if is_input else self._output_specs.get(name)
        if spec is None:
            raise unknown_name("input or output", name, [*self._input_specs, *self._output_specs])
        found = locate(name, array)
        self._check(spec, found, is_input)
        with self._lock:
            if self._finished:
                self._finished.bind(name, found)
            (self._inputs if is_input else self._outputs)[name] = Placement(found.address, found.shape)
            self._bound[name] = found
            if name in self._replaced:
                self._replaced.remove(name)
            self._rebound(name)

    @abstractmethod
    def profile(self) -> list[float]:
        """The milliseconds that each step adds to a run on the last inputs."""

    @abstractmethod
    def _rebound(self, name: str) -> None:
        """Forgets whatever was worked out from the array that `name` had before."""

    def _unbind_inputs(self) -> list[ForeignArray]:
        """The arrays must be held until the GPU has finished with them."""
        names = [name for name in self._bound if name in self._input_specs]
        self._replaced += names
        return [self._bound.pop(name) for name in names]

    def _converted(self, inputs: Feed) -> dict[str, Array]:
        if not isinstance(inputs, Mapping):
            raise Error(f"Inputs must be a dict from name to array, not {type(inputs).__name__}")
        check_names(self._input_specs, inputs)
        arrays = {name: convert(spec, inputs[name]) for name, spec in self._input_specs.items()}
        for name in filter(arrays.__contains__, self._plan.may_underflow):
            check_underflow(name, arrays[name])
        return arrays

    def _require_inputs(self, given: Container[str]) -> None:
        if missing := [name for name in self._input_specs if name not in given]:
            raise Error(f"Input {missing[0]!r} has no value yet; call `run` or `bind` first")

    def _kept(self, key: Hashable, make: Callable[[], Schedule]) -> Schedule:
        if key in self._schedules:
            self._schedules.move_to_end(key)
        else:
            self._schedules[key] = make()
            if len(self._schedules) > self._room:
                self._schedules.popitem(last=False)
        return self._schedules[key]

    def _allocate(self, specs: Iterable[TensorSpec]) -> dict[str, Memory]:
        needs: dict[str, int] = {}
        for spec in specs:
            nbytes = math.prod(map(largest, spec.shape)) * spec.dtype.itemsize
            needs[spec.name] = max(needs.get(spec.name, 0), nbytes)
        return {name: self._device.allocate(nbytes) for name, nbytes in needs.items()}

    def _check(self, spec: TensorSpec | Value, array: ForeignArray, is_input: bool) -> None:
        what = f"The array for {'input' if is_input else 'output'} {spec.name!r}"
        if array.dtype != spec.dtype:
            raise Error(f"{what} has type {array.dtype}, but must be {spec.dtype}; convert it first")
        if not array.contiguous:
            raise Error(f"{what} is not C-contiguous; bind a contiguous copy")
        if not is_input and not array.writable:
            raise Error(f"{what} is read-only; bind one that can be written")
        if self._gpu is None and not array.on_host:
            raise Error(f"{what} is on a GPU, but the simulator uses host memory; bind a NumPy array")
        if self._gpu and array.on_host:
            raise Error(f"{what} is in host memory; move it to the GPU, or pass it to `run`")
        if self._gpu and all(array.shape) and not self._gpu.holds(array.address):
            raise Error(f"{what} is not on this engine's GPU; move it there")

    def _collect_faults(self) -> None:
        """Waits for the enqueued runs, and keeps their first fault."""
        self._wait(self._stream.handle)
        self._device.synchronize(self._stream.handle)
        found = self._storage.faults.take()
        self._fault, self._unchecked = self._fault or found, False

    @contextmanager
    def _checked_run(self) -> Iterator[int]:
        """The stream for a run that has ended on exit, and then raises its own fault and no other's."""
        if self._unchecked:
            self._collect_faults()
        stream = self._stream.handle
        self._wait(stream)
        try:
            yield stream
        finally:
            self._device.synchronize(stream)
            if fault := self._storage.faults.take():
                raise fault

    def _wait(self, stream: int) -> None:
        if self._finished:
            self._finished.wait(stream)


def _state_inputs(program: Program) -> list[TensorSpec]:
    """What the memory of each input that is state must also hold."""
    types = {spec.name: spec.dtype for spec in program.inputs}
    return [TensorSpec(state.input, types[state.input], state.layout or state.next) for state in program.state]


def _state_outputs(program: Program) -> list[TensorSpec]:
    """State that is not updated in place trades buffers with its output, which must therefore hold it."""
    specs = {spec.name: spec for spec in program.inputs}
    return [replace(specs[state.input], name=state.output) for state in program.state if state.layout is None]


def bad_stream(stream: object) -> Error:
    return Error(f"The stream must be a raw CUDA handle, such as torch's stream.cuda_stream, not {stream!r}")


def check_runs(runs: int) -> None:
    if runs < 1:
        raise Error(f"Cannot time {runs} runs; ask for at least one")
