"""The context of a plan in stages: one that runs partly on the CPU, or has sizes that depend on data."""

import copy
import math
from collections.abc import Iterable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from hotroute.core.engine import require_rebound
from hotroute.core.errors import Error
from hotroute.core.feeds import symbol_of
from hotroute.core.sizes import Dim, Shape, Size, Sizes, Symbol, bounds, evaluate, leaves, symbols_in
from hotroute.core.tensors import Array, DType, Feed
from hotroute.plan.pipeline import Count, Island, Pipeline, Value
from hotroute.plan.program import Program
from hotroute.runtime.context import ProgramContext, bad_stream, check_runs
from hotroute.runtime.device import Device
from hotroute.runtime.loaded import LoadedPlan, check_guards, select
from hotroute.runtime.profile import step_times
from hotroute.runtime.schedule import Placement, Schedule, check_room
from hotroute.runtime.state import sizes_in


class _Resident(NamedTuple):
    address: int
    shape: Shape
    dtype: DType


class _Run:
    """Where the tensors of one run are. Each crosses between the host and the device at most once, when needed."""

    def __init__(self, device: Device, stream: int, pipeline: Pipeline, sizes: dict[str, int]) -> None:
        self.device, self.stream, self.pipeline, self.sizes = device, stream, pipeline, sizes
        self.on_host: dict[str, Any] = {}
        self.on_device: dict[str, _Resident] = {}
        self.schedules: list[Schedule] = []
        self.counts: dict[Size, Count] = {}
        """By each symbol that they set. `sizes` has it only once the host has needed it."""

    def evaluate(self, shape: Iterable[Size]) -> tuple[int, ...]:
        """Waits for the counts that it needs."""
        for each in symbols_in(shape := tuple(shape)):
            if each.name not in self.sizes:
                self.read(self.counts[each.dim])
        return tuple(evaluate(size, self.sizes) for size in shape)

    def read(self, count: Count) -> None:
        for size, value in zip(count.sizes, self.fetch(count.tensor).ravel().tolist(), strict=True):
            low, high = bounds(size)
            if not low <= value <= high:
                raise Error(
                    f"{count.subject} has a size of {value} for these inputs, but the engine was built for {low} to "
                    f"{high}; give the tensors that it sizes a wider range in the profile"
                )
            self.sizes |= {each.name: value for each in symbols_in([size])}
        self.evaluate(guard.value for guard in count.guards)
        check_guards(count.guards, self.sizes)

    def address_of(self, size: Size) -> int:
        """Of a count's value, whose first four bytes are an int32 of it."""
        address, _, dtype = self.on_device[(count := self.counts[size]).tensor]
        return address + count.sizes.index(size) * dtype.itemsize

    def fetch(self, name: str) -> Any:
        if name not in self.on_host:
            address, shape, dtype = self.on_device[name]
            self.on_host[name] = np.empty(self.evaluate(shape), dtype)
            self.device.download(self.on_host[name], address, self.stream)
        return self.on_host[name]

    def send(self, name: str, address: int) -> int:
        """The tensor's address on the device, which is `address` unless it is there already."""
        if name not in self.on_device:
            array = np.asarray(self.on_host[name], order="C")
            self.device.upload(address, array, self.stream)
            self.on_device[name] = _Resident(address, array.shape, array.dtype)
        return self.on_device[name].address


class PipelineContext(ProgramContext):
    """Each GPU stage is a CUDA graph of its own. The calling thread waits for the GPU and runs the islands."""

    def __init__(self, plan: LoadedPlan) -> None:
        super().__init__(plan, plan.pipelines[0])
        self._fed: dict[str, Array] = {}
        """The inputs that `run` last gave, and `bind` has not replaced. `_inputs` has those that are on the device."""
        self._symbols: dict[int, tuple[Program, list[Symbol], list[Symbol]]] = {}

    def run(self, inputs: Feed) -> dict[str, Array]:
        """The feed takes the place of any bound inputs. Bound outputs are left for `enqueue` and not written."""
        arrays = {name: array.copy() for name, array in self._converted(inputs).items()}
        select(self._plan.pipelines, {name: array.shape for name, array in arrays.items()})
        with self._lock:
            self._fed, self._inputs = arrays, {}
            try:
                with self._checked_run() as stream:
                    run = self._execute(stream)
                    results = zip(run.pipeline.outputs, run.pipeline.results, strict=True)
                    return {output.name: _result(run, output, name) for output, name in results}
            finally:
                self._unbind_inputs()

    def bind(self, name: str, array: Any) -> None:
        """Inputs are read where they lie. Outputs are copied into `array` at the end of `enqueue`."""
        if name not in self._input_specs and any(_depends_on_data(p, name) for p in self._plan.pipelines):
            raise Error(f"Output {name!r} cannot be bound, as only running the model reveals its shape; use `run`")
        super().bind(name, array)

    def enqueue(self, stream: int = 0) -> None:
        """Returns once the last island has run. What follows that is still under way on the stream."""
        if not isinstance(stream, int) or stream < 0:
            raise bad_stream(stream)
        if self._gpu and self._gpu.is_capturing(stream):
            if any(pipeline.islands for pipeline in self._plan.pipelines):
                raise Error(
                    "This engine runs some nodes on the CPU, so a CUDA graph cannot capture it; call `enqueue` outside "
                    "the capture, or build with strict=True to see which node has no GPU kernel"
                )
            if any(map(self._waits, self._plan.pipelines)):
                raise Error(
                    "This engine waits for a size that depends on data, so a CUDA graph cannot capture it; "
                    "call `enqueue` outside the capture"
                )
            with self._lock:
                require_rebound(self._replaced)
                self._unchecked = True
                return self._deliver(self._execute(stream, capturing=True))
        with self._lock:
            require_rebound(self._replaced)
            self._wait(stream)
            self._unchecked = True
            try:
                self._deliver(self._execute(stream))
            finally:
                if self._finished:
                    self._finished.record(stream)

    def time(self, runs: int = 10) -> float:
        """The islands count, and so do the transfers to and from them."""
        check_runs(runs)

        def work(stream: int) -> None:
            run = self._execute(stream)
            if not self._replaced:
                self._deliver(run)

        with self._lock, self._checked_run() as stream:
            work(stream)
            work(stream)  # The second use captures each stage.
            return self._device.time(work, runs, stream)

    def profile(self) -> list[float]:
        """Islands are not steps, so what `time` shows beyond the sum of these is theirs."""
        weights = self._plan.weights.memory.nbytes
        with self._lock, self._checked_run() as stream:
            return [ms for s in self._execute(stream).schedules for ms in step_times(self._device, s, weights, stream)]

    def _rebound(self, name: str) -> None:
        self._fed.pop(name, None)

    def _execute(self, stream: int, capturing: bool = False) -> _Run:
        shapes = {name: array.shape for name, array in self._fed.items()}
        shapes |= {name: placed.shape for name, placed in self._inputs.items()}
        self._require_inputs(shapes)
        run = _Run(self._device, stream, *select(self._plan.pipelines, shapes))
        run.on_host |= self._fed
        run.on_device |= {name: _Resident(*at, self._input_specs[name].dtype) for name, at in self._inputs.items()}
        for stage in run.pipeline.stages:
            if isinstance(stage, Program):
                self._launch(stage, run, capturing)
            elif isinstance(stage, Island):
                self._call(stage, run)
            else:
                run.counts |= dict.fromkeys(stage.sizes, stage)
                if stage.is_checked:
                    run.read(stage)
        for name in self._fed.keys() & run.on_device.keys():
            self._inputs[name] = Placement(run.on_device[name].address, self._fed[name].shape)
        return run

    def _launch(self, program: Program, run: _Run, capturing: bool) -> None:
        """A count that kernels read from memory stands at its bound, so one schedule serves for all its values."""
        held, free = self._symbols_of(program)
        used = dict(zip((each.name for each in held), run.evaluate(each.dim for each in held), strict=True))
        used |= {each.name: each.high for each in free}
        placed = {}
        for spec in program.inputs:
            own, shape = self._storage.inputs[spec.name].address, tuple(evaluate(s, used) for s in spec.shape)
            is_empty = any(leaves(size).isdisjoint(free) and not evaluate(size, used) for size in spec.shape)
            placed[spec.name] = Placement(own if is_empty else run.send(spec.name, own), shape)
        for place, size in enumerate(program.lengths):
            assert self._storage.lengths is not None
            self._device.copy(self._storage.lengths.address + 4 * place, run.address_of(size), 4, run.stream)
        key = (id(program), *placed.values(), *used.values())
        schedule = self._kept(key, partial(Schedule, self._plan, program, used, self._storage, placed, {}))
        (schedule.launch_steps if capturing else schedule)(run.stream)
        run.schedules.append(schedule)
        for spec in program.outputs:
            run.on_device[spec.name] = _Resident(self._storage.outputs[spec.name].address, spec.shape, spec.dtype)

    def _symbols_of(self, program: Program) -> tuple[list[Symbol], list[Symbol]]:
        if id(program) not in self._symbols:  # The entry keeps the program alive, which a refit might not.
            self._symbols[id(program)] = program, *_held_and_free(program)
        return self._symbols[id(program)][1:]

    def _waits(self, pipeline: Pipeline) -> bool:
        """Whether the host has to wait for the GPU between its stages."""
        counts = [stage for stage in pipeline.stages if isinstance(stage, Count)]
        held = {each.dim for program in pipeline.programs for each in self._symbols_of(program)[0]}
        return bool(pipeline.islands) or any(count.is_checked or held & set(count.sizes) for count in counts)

    def _call(self, island: Island, run: _Run) -> None:
        for tensor in island.size_tensors:
            run.on_host[tensor.name] = np.array(run.evaluate(tensor.elements), tensor.dtype).reshape(tensor.shape)
        results = self._plan.islands[island.model]([run.fetch(name) for name in island.inputs])
        made = [
            (output, np.shape(x)) for output, x in zip(island.outputs, results, strict=True) if output.shape is not None
        ]
        axes = (size for output, _ in made for size in output.shape or () if size is not None)
        run.evaluate(each.dim for each in symbols_in(axes) if each.dim in run.counts)
        for output, shape in made:
            _learn_counts(output, shape, run.sizes)
        for output, shape in made:
            _check_shape(output, shape, run.sizes)
        run.on_host |= {output.name: result for output, result in zip(island.outputs, results, strict=True)}

    def _deliver(self, run: _Run) -> None:
        for output, name in zip(run.pipeline.outputs, run.pipeline.results, strict=True):
            if (bound := self._outputs.get(output.name)) is None:
                continue
            if name in run.on_device and run.on_device[name].dtype == output.dtype:
                address, shape = run.on_device[name].address, run.evaluate(run.on_device[name].shape)
                check_room(output.name, bound.shape, shape)
                self._device.copy(bound.address, address, math.prod(shape) * output.dtype.itemsize, run.stream)
            else:
                array = _result(run, output, name)
                check_room(output.name, bound.shape, array.shape)
                self._device.upload(bound.address, array, run.stream)


def _held_and_free(program: Program) -> tuple[list[Symbol], list[Symbol]]:
    """The symbols whose values a CUDA graph of the program holds, and those that it only reads from memory."""
    passed = symbols_in(sizes_in([step.call for step in program.steps]))
    symbols = symbols_in(size for spec in program.inputs for size in spec.shape)
    free = [each for each in symbols if each.dim in program.lengths and each not in passed]
    return [each for each in symbols if each not in free], free


def _result(run: _Run, output: Value, name: str) -> Any:
    """An output of the model that shares no memory with an input or another output."""
    value = run.fetch(name)
    if output.dtype.kind == "O":
        return copy.deepcopy(value)
    try:
        with np.errstate(over="raise"):
            return value.astype(output.dtype, order="C")
    except FloatingPointError:
        raise Error(f"Output {output.name!r} is too large for float16; build with io='fp32' (--io fp32)") from None


def _depends_on_data(pipeline: Pipeline, name: str) -> bool:
    given = {leaf for spec in pipeline.inputs for size in spec.shape for leaf in leaves(size)}
    return any(
        output.dtype.kind == "O" or output.shape is None or any(s is None or leaves(s) - given for s in output.shape)
        for output in pipeline.outputs
        if output.name == name
    )


def _learn_counts(output: Value, shape: tuple[int, ...], sizes: dict[str, int]) -> None:
    for wanted, size in zip(output.shape or (), shape, strict=False):
        if isinstance(wanted, Dim) and len(wanted.leaves) == 1 and (count := symbol_of(wanted)).dim == wanted:
            sizes.setdefault(count.name, min(max(size, count.low), count.high))


def _check_shape(output: Value, shape: tuple[int, ...], sizes: Sizes) -> None:
    """The GPU's buffers and kernels were made for the inferred shape."""
    assert output.shape is not None
    same_rank = len(shape) == len(output.shape)
    if not same_rank or any(
        w is not None and evaluate(w, sizes) != s for w, s in zip(output.shape, shape, strict=True)
    ):
        raise Error(
            f"ONNX Runtime gave {output.name!r} the shape {list(shape)}, but shape inference had given it "
            f'{list(output.shape)}; use device="cpu" for this model, and please report this bug'
        )
