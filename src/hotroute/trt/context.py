"""Runs an engine on raw addresses."""

from __future__ import annotations

import math
import os
import weakref
from collections.abc import Iterable, Mapping, Sequence
from contextlib import nullcontext

from hotroute.core.engine import Context
from hotroute.core.errors import Error
from hotroute.core.feeds import bind_sizes, unknown_name
from hotroute.core.tensors import Feed
from hotroute.runtime.arrays import host_view
from hotroute.runtime.context import ProgramContext
from hotroute.trt.enums import ErrorCodeTRT, ProfilingVerbosity
from hotroute.trt.formats import row_major_strides
from hotroute.trt.memory import ALIGNMENT, Allocation
from hotroute.trt.metadata import DEBUG_OUTPUT
from hotroute.trt.queries import EngineQueries
from hotroute.trt.reporting import IDebugListener, ILogger, IProfiler, Recording, coded, without_effect
from hotroute.trt.shapes import Shapes
from hotroute.trt.surface import expect, item, only
from hotroute.trt.values import Dims, as_address, data_type


class IOutputAllocator:
    """Supplies an output's memory once its size is known. A subclass defines one of the two ways to reallocate."""

    def reallocate_output(self, tensor_name: str, memory: int, size: int, alignment: int) -> int | None:
        """The address of at least `size` bytes. `memory` is what `set_tensor_address` gave, or 0."""
        raise Error(f"{type(self).__name__} must define reallocate_output or reallocate_output_async")

    def reallocate_output_async(
        self, tensor_name: str, memory: int, size: int, alignment: int, stream: int
    ) -> int | None:
        return self.reallocate_output(tensor_name, memory, size, alignment)

    def notify_shape(self, tensor_name: str, shape: Dims) -> None:
        pass


class IExecutionContext(Recording):
    """For one thread at a time. An address must hold its tensor at the current shapes; nothing can check that."""

    name: str = ""
    profiler: IProfiler | None = None
    enqueue_emits_profile: bool = True
    _stored: dict[str, tuple[int, ...]] | None
    _is_current: bool
    """Whether the engine's context has every shape and address already, and a run needs no callback."""
    debug_sync = without_effect("debug_sync", False, "kernels are not synchronized one by one")
    nvtx_verbosity = without_effect("nvtx_verbosity", ProfilingVerbosity.NONE, "no NVTX ranges are emitted")
    persistent_cache_limit = without_effect("persistent_cache_limit", 0, "no L2 cache is set aside")
    temporary_allocator = only(None, "IExecutionContext.temporary_allocator")

    def __init__(self, engine: EngineQueries, is_user_managed: bool) -> None:
        self._engine, self._memory, self._logger = engine, engine._memory, engine._logger
        self.error_recorder = engine.error_recorder
        self._made: Context | None = None
        self._timed: Context | None = None
        """The profiler's own, so that its runs write nothing of the script's and draw none of its random numbers."""
        self._arena = Allocation(0, 0) if is_user_managed else None
        """The script's memory for the tensors between layers."""
        self._addresses: dict[str, int] = {}
        self._bound: dict[str, tuple[int, tuple[int, ...]]] = {}
        self._allocators: dict[str, IOutputAllocator] = {}
        self._listener: IDebugListener | None = None
        self._debugged = dict.fromkeys(engine._debug_tensors, True)
        self._debug_memory: dict[str, Allocation] = {}
        self._consumed_event = 0
        self._select(0)
        if not engine._description["stripped"]:
            self._made = self._context

    @property
    def _context(self) -> Context:
        """That of a stripped engine is made on first use, which is an error before the refit."""
        if self._made is None:
            self._made = self._engine._engine.context()
            self._lend_arena()
            weakref.finalize(self, _report_last_fault, self._made, self._logger, os.getpid())
        return self._made

    @property
    def engine(self) -> EngineQueries:
        return self._engine

    @property
    def active_optimization_profile(self) -> int:
        return self._profile

    def set_optimization_profile_async(self, profile_index: int, stream_handle: int) -> bool:
        """Dynamic input shapes must be set again afterwards. Nothing is enqueued."""
        item(self._engine._shapes.signatures, profile_index, "optimization profile")
        if profile_index != self._profile:
            self._select(profile_index)
        return True

    def set_input_shape(self, name: str, shape: Iterable[int]) -> bool:
        """A shape outside the active profile raises, and the one before it stays."""
        if name not in self._input_shapes:
            raise unknown_name("input", name, self._input_shapes)
        dims, engine = tuple(Dims(shape)), self._engine
        if dims != self._input_shapes[name] or -1 in dims:
            stored = engine._metadata.stored_shape(name, dims)
            if engine.is_shape_inference_io(name) or engine._metadata.logical_shape(name, stored) != dims:
                raise Error(f"Input {name!r} has the shape {engine.get_tensor_shape(name)}, not {dims}")
            bind_sizes([spec for spec in engine._shapes.signatures[self._profile] if spec.name == name], {name: stored})
            self._input_shapes[name], self._stored, self._is_current = dims, None, False
        return True

    @property
    def all_binding_shapes_specified(self) -> bool:
        return not any(-1 in shape for shape in self._input_shapes.values())

    @property
    def all_shape_inputs_specified(self) -> bool:
        return all(map(self._addresses.get, self._engine._metadata.shape_inputs))

    def infer_shapes(self) -> list[str]:
        """The inputs that still need a shape, or values. If there are none, shapes that disagree raise."""
        if not (missing := self._unspecified()):
            self._stored_outputs()
        return missing

    def get_tensor_shape(self, name: str) -> Dims:
        """An output's shape may hold -1 until every input has one. A size that the data decides is the last run's."""
        if name in self._input_shapes:
            return Dims(self._input_shapes[name])
        declared = self._engine.get_tensor_shape(name)
        if self._unspecified():
            return declared
        has_run = name in self._last_shapes and self._last_inputs == self._stored_inputs()
        stored = (self._last_shapes if has_run else self._stored_outputs())[name]
        return Dims(self._engine._metadata.logical_shape(name, stored))

    def get_tensor_strides(self, name: str) -> Dims:
        shape, packing = self.get_tensor_shape(name), self._engine._metadata.packings.get(name)
        return Dims(packing.strides(shape) if packing else row_major_strides(shape))

    def get_max_output_size(self, name: str) -> int:
        """The most bytes that an output takes: at the current shapes, or if the data decides, in the whole profile."""
        engine = self._engine
        if name not in engine._outputs:
            raise unknown_name("output", name, engine._outputs)
        shape: Sequence[int] | None = None if self._unspecified() else self._stored_outputs()[name]
        if shape is None or -1 in shape:
            shape = engine._shapes.largest_output(self._profile, name)
            if shape is None:
                raise Error(f"No bound is known for the size of {name!r}; give it an output allocator")
            self._sized_for_bound.add(name)
        return math.prod(shape) * engine._dtypes[name].itemsize

    def set_tensor_address(self, name: str, memory: int) -> bool:
        address = as_address(memory, f"The address of {name!r}")
        self._is_current &= self._addresses.get(self._engine._known(name)) == address
        self._addresses[name] = address
        return True

    def get_tensor_address(self, name: str) -> int:
        return self._addresses.get(self._engine._known(name), 0)

    def set_output_allocator(self, name: str, output_allocator: IOutputAllocator | None) -> bool:
        if name not in self._engine._outputs:
            raise unknown_name("output", name, self._engine._outputs)
        self._is_current = False
        if output_allocator is None:
            self._allocators.pop(name, None)
        else:
            self._allocators[name] = expect(output_allocator, IOutputAllocator, "a trt.IOutputAllocator")
        return True

    def get_output_allocator(self, name: str) -> IOutputAllocator | None:
        return self._allocators.get(self._engine._known(name))

    @property
    def device_memory(self) -> int:
        """Setting it promises `engine.device_memory_size_v2` bytes."""
        return self._arena.address if self._arena else 0

    @device_memory.setter
    def device_memory(self, memory: int) -> None:
        self.set_device_memory(memory, self._engine.device_memory_size_v2)

    def set_device_memory(self, memory: int, size: int) -> None:
        """Contexts that do not run at the same time may share it."""
        arena = Allocation(as_address(memory or 0, "The device memory"), size)
        if arena.address % (ALIGNMENT if self._engine._device.startswith("cuda") else 16):
            raise Error(f"Device memory must be aligned as cudaMalloc's is, and {arena.address:#x} is not")
        if arena != self._arena:
            self._arena, self._is_current = arena, False
            self._lend_arena()

    def update_device_memory_size_for_shapes(self) -> int:
        """Memory is laid out for the largest shapes, so this is the same for all."""
        return self._engine.device_memory_size_v2

    def set_input_consumed_event(self, event: int) -> bool:
        """It is recorded at the end of each run."""
        self._consumed_event = as_address(event or 0, "The event")
        return True

    def get_input_consumed_event(self) -> int:
        return self._consumed_event

    def set_aux_streams(self, aux_streams: Sequence[int]) -> None:
        self._logger.log(ILogger.INFO, "set_aux_streams has no effect: branches run inside one CUDA graph.")

    def set_debug_listener(self, listener: IDebugListener | None) -> bool:
        self._listener, self._is_current = listener, False
        return True

    def get_debug_listener(self) -> IDebugListener | None:
        return self._listener

    def set_tensor_debug_state(self, name: str, flag: bool) -> bool:
        self.get_debug_state(name)
        self._debugged[name] = bool(flag)
        return True

    def get_debug_state(self, name: str) -> bool:
        if name not in self._debugged:
            raise unknown_name("debug tensor", name, self._debugged)
        return self._debugged[name]

    def set_all_tensors_debug_state(self, flag: bool) -> bool:
        self._debugged = dict.fromkeys(self._debugged, bool(flag))
        return True

    def execute_async_v3(self, stream_handle: int) -> bool:
        """Enqueues a run, and raises for a fault in any that has finished. Without a GPU, that includes this one."""
        stream = as_address(stream_handle, "The stream")
        if self.profiler is not None and self.enqueue_emits_profile:
            return self._run_and_report(stream)
        self._run(stream)
        self._check(wait=False)
        return True

    def execute_v2(self, bindings: Sequence[int]) -> bool:
        """Runs on one address for each of the engine's tensors, in its order, and waits."""
        if len(bindings) != len(self._engine):
            raise Error(f"execute_v2 got {len(bindings)} addresses; give one for each of {list(self._engine)}")
        for name, address in zip(self._engine, bindings, strict=True):
            self.set_tensor_address(name, address)
        if self.profiler is not None:
            return self._run_and_report(0)
        self._run(0)
        self._memory.synchronize(0)
        self._check(wait=True)
        return True

    def report_to_profiler(self) -> bool:
        """Times each layer on the last run's inputs, whose addresses must still be valid, and waits."""
        if self.profiler is None:
            raise Error("There is no profiler to report to; set context.profiler first")
        if self._last_inputs is None:
            raise Error("There is no run to report on; call execute_v2 or execute_async_v3 first")
        with self._context.paused() if isinstance(self._context, ProgramContext) else nullcontext():
            feed = self._read_inputs(self._last_inputs, self._last_addresses, 0)
        return self._report(feed)

    def _run_and_report(self, stream: int) -> bool:
        """The inputs are copied first, since an output may lie on one."""
        inputs = self._stored_inputs()
        feed = self._read_inputs(inputs, {name: self._address(name, shape) for name, shape in inputs.items()}, stream)
        self._run(stream)
        self._memory.synchronize(stream)
        self._check(wait=True)
        return self._report(feed)

    def _read_inputs(self, inputs: Shapes, addresses: Mapping[str, int], stream: int) -> Feed:
        types = self._engine._stored_types
        return {name: self._memory.read(addresses.get(name, 0), s, types[name], stream) for name, s in inputs.items()}

    def _report(self, feed: Feed) -> bool:
        assert self.profiler is not None
        context = self._timed = self._timed or self._engine._engine.context()
        copies = {name: self._memory.allocate(max(array.nbytes, 1)) for name, array in feed.items()}
        for name, array in feed.items():
            self._memory.write(copies[name].address, array)
            context.bind(name, self._memory.view(copies[name].address, array.shape, array.dtype))
        self._memory.synchronize(0)
        times = context.profile() if isinstance(context, ProgramContext) else [context.time(1)]
        for layer, milliseconds in zip(self._engine._shapes.layers(self._last_inputs), times, strict=True):
            self.profiler.report_layer_time(layer["Name"], milliseconds)
        return True

    def _check(self, wait: bool) -> None:
        try:
            self._context.check(wait=wait)
        except Error:  # A `with` around the call would cost every run.
            with coded(ErrorCodeTRT.FAILED_COMPUTATION):
                raise

    def _select(self, profile: int) -> None:
        self._profile, self._is_current = profile, False
        self._sized_for_bound: set[str] = set()
        """The outputs for which the script has asked the largest size in this profile."""
        self._input_shapes = {name: self._engine._dims[name] for name in self._engine._inputs}
        self._stored = None
        self._resolved: tuple[Shapes, Mapping[str, tuple[int, ...]]] | None = None
        self._last_inputs: Shapes | None = None
        self._last_shapes: Shapes = {}
        self._last_addresses: dict[str, int] = {}

    def _lend_arena(self) -> None:
        if self._arena is not None and isinstance(self._made, ProgramContext):
            self._made.use_arena(self._arena)

    def _unspecified(self) -> list[str]:
        sizes = self._engine._metadata.shape_inputs
        shapes = self._input_shapes.items()
        return [name for name, shape in shapes if -1 in shape or (name in sizes and not self._addresses.get(name))]

    def _stored_inputs(self) -> dict[str, tuple[int, ...]]:
        """The values of shape inputs are read afresh, since a script changes them without a word."""
        metadata = self._engine._metadata
        if self._stored is None or metadata.shape_inputs:
            for name in self._unspecified():
                call = "set_tensor_address" if name in metadata.shape_inputs else "set_input_shape"
                with coded(ErrorCodeTRT.INVALID_STATE):
                    raise Error(f"Input {name!r} has a dynamic shape, or gives one; call {call} for it first")
            stored: dict[str, tuple[int, ...]] = {}
            for name, shape in self._input_shapes.items():
                if sizes := metadata.shape_inputs.get(name):
                    stored |= sizes.carrier_shapes(self._shape_values(name))
                else:
                    stored[name] = metadata.stored_shape(name, shape)
            self._stored = stored
        return self._stored

    def _shape_values(self, name: str) -> list[int]:
        values: list[int] = host_view(
            self._addresses[name], [math.prod(self._input_shapes[name])], self._engine._dtypes[name]
        ).tolist()
        low, _, high = self._engine.get_tensor_profile_values(name, self._profile)
        if not all(a <= value <= b for a, value, b in zip(low, values, high, strict=True)):
            raise Error(f"Input {name!r} holds {values}, but the profile allows only {low} to {high}")
        return values

    def _stored_outputs(self) -> Mapping[str, tuple[int, ...]]:
        inputs = self._stored_inputs()
        if self._resolved is None or self._resolved[0] != inputs:
            outputs = self._engine._shapes.outputs(self._profile, inputs)
            self._resolved = inputs, {name: tuple(dims) for name, dims in outputs.items()}
        return self._resolved[1]

    def _run(self, stream: int) -> None:
        if self._is_current:
            self._context.enqueue(stream)
        else:
            self._bind_and_run(stream)
        if self._consumed_event:
            self._memory.record(self._consumed_event, stream)

    def _bind_and_run(self, stream: int) -> None:
        engine, context = self._engine, self._context
        if self._arena is not None:
            needed, given = self.update_device_memory_size_for_shapes(), self._arena.address and self._arena.nbytes
            if given < needed:
                raise Error(
                    f"The context needs {needed:,} bytes of device memory and has {given:,}; call set_device_memory"
                )
        watched = [DEBUG_OUTPUT + name for name, is_on in self._debugged.items() if is_on and self._listener]
        wanted, inputs = [*engine._outputs, *watched], self._stored_inputs()
        # On the CPU, an output's shape may be a guess from a run on zeros, which an allocator has no need of.
        shapes = None if self._allocators and engine._device == "cpu" else self._stored_outputs()
        if shapes is None or any(-1 in shapes[name] for name in wanted):
            shapes = self._run_through_host(inputs, wanted, shapes or {}, stream)
        else:
            for name, shape in inputs.items():
                self._bind(name, self._address(name, shape), shape)
            for name in wanted:
                self._bind(name, self._output_address(name, shapes[name], stream), shapes[name])
            for name in self._debug_memory.keys() - set(watched):  # It is still bound, so it must still fit.
                if name in self._bound:
                    self._bind(name, self._output_address(name, shapes[name], stream), shapes[name])
            context.enqueue(stream)
            self._is_current = not (self._allocators or self._listener or engine._metadata.shape_inputs)
        self._last_inputs, self._last_shapes, self._last_addresses = inputs, shapes, dict(self._addresses)
        for name in watched:
            assert self._listener is not None
            dtype, address = data_type(engine._stored_types[name], name), self._debug_memory[name].address
            title = name.removeprefix(DEBUG_OUTPUT)
            self._listener.process_debug_tensor(
                address, self._memory.location, dtype, Dims(shapes[name]), title, stream
            )

    def _run_through_host(self, inputs: Shapes, wanted: list[str], foreseen: Shapes, stream: int) -> Shapes:
        """For outputs whose shapes only the run reveals. It waits for the stream."""
        for name in self._engine._outputs:
            if -1 in foreseen.get(name, ()) and name not in self._allocators and name not in self._sized_for_bound:
                raise Error(
                    f"The shape of {name!r} depends on the data; call set_output_allocator for it, "
                    "or give it as many bytes as get_max_output_size says"
                )
        types = self._engine._stored_types
        feed = {name: self._memory.read(self._address(name, s), s, types[name], stream) for name, s in inputs.items()}
        self._bound = {name: place for name, place in self._bound.items() if name not in feed}
        results = self._context.run(feed)
        for name in wanted:
            if name not in self._allocators and not foreseen and results[name].shape != self._stored_outputs()[name]:
                raise Error(f"The shape of {name!r} depends on the data; call set_output_allocator for it")
            self._memory.write(self._output_address(name, results[name].shape, stream), results[name], stream)
        return {name: results[name].shape for name in wanted}

    def _address(self, name: str, shape: tuple[int, ...]) -> int:
        if not (address := self._addresses.get(name, 0)) and all(shape):
            with coded(ErrorCodeTRT.INVALID_STATE):
                raise Error(f"Tensor {name!r} has no address; call set_tensor_address for it first")
        return address

    def _output_address(self, name: str, shape: tuple[int, ...], stream: int) -> int:
        allocator = self._allocators.get(name)
        if allocator is None and not name.startswith(DEBUG_OUTPUT):
            return self._address(name, shape)
        nbytes = math.prod(shape) * self._engine._stored_types[name].itemsize
        if allocator is None:
            if name not in self._debug_memory or self._debug_memory[name].nbytes < nbytes:
                self._memory.synchronize(stream)
                self._debug_memory[name] = self._memory.allocate(nbytes)
            return self._debug_memory[name].address
        # At least a byte, since few allocators take 0.
        given = allocator.reallocate_output_async(name, self._addresses.get(name, 0), max(nbytes, 1), ALIGNMENT, stream)
        if not (address := as_address(given or 0, f"What the allocator of {name!r} returns")):
            with coded(ErrorCodeTRT.FAILED_ALLOCATION):
                raise Error(f"The output allocator of {name!r} did not supply {nbytes:,} bytes")
        allocator.notify_shape(name, Dims(self._engine._metadata.logical_shape(name, shape)))
        return address

    def _bind(self, name: str, address: int, shape: tuple[int, ...]) -> None:
        if self._bound.get(name) != (address, shape):
            self._context.bind(name, self._memory.view(address, shape, self._engine._stored_types[name]))
            self._bound[name] = address, shape


def _report_last_fault(context: Context, logger: ILogger, process: int) -> None:
    """A script's last asynchronous run has no later call that could raise."""
    try:
        if os.getpid() == process:
            context.check(wait=False)
    except Error as fault:
        logger.log(ILogger.ERROR, f"The outputs of a context's last run were wrong. {fault}")
