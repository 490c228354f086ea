"""The context of a plan that has state."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np

from hotroute.core.engine import require_rebound
from hotroute.core.errors import Error
from hotroute.core.feeds import convert
from hotroute.core.state import not_bindable, nothing_to_repeat, refused_step
from hotroute.core.tensors import INT32, Array, Feed
from hotroute.plan.validate import KERNEL_ALIGNMENT
from hotroute.runtime.context import bad_stream
from hotroute.runtime.direct import DirectContext
from hotroute.runtime.loaded import LoadedPlan
from hotroute.runtime.mailbox import MOST_BYTES, Mailbox
from hotroute.runtime.schedule import Placement, Schedule, check_apart
from hotroute.runtime.snapshot import preserved
from hotroute.runtime.state import KeptState, Step

_LENGTHS = ""
"""Their name among the inputs. ONNX gives it to no tensor."""
_MOST_WORDS = 3
"""More lengths than this are cheaper to upload than to write one by one."""


class StatefulContext(DirectContext):
    """A run that is refused, or whose kernels flag a fault, does not advance the state."""

    def __init__(self, plan: LoadedPlan) -> None:
        super().__init__(plan)
        self._state = KeptState(self._device, plan.programs, self._storage)
        self._hidden = {name for state in plan.programs[0].state for name in (state.input, state.output)}
        self._input_specs = {name: x for name, x in self._input_specs.items() if name not in self._state.specs}
        following = {state.output for state in plan.programs[0].state}
        self._output_specs = {name: x for name, x in self._output_specs.items() if name not in following}
        storage = self._storage
        inputs = {name: storage.inputs[name].nbytes for name in self._input_specs}
        inputs |= {_LENGTHS: storage.lengths.nbytes} if storage.lengths else {}
        outputs = {name: storage.outputs[name].nbytes for name in self._output_specs}
        self._inbox, self._outbox = (
            Mailbox(self._device, {name: size for name, size in sizes.items() if size <= MOST_BYTES})
            for sizes in (inputs, outputs)
        )
        self._storage = storage._replace(
            inputs={**storage.inputs, **self._inbox.regions},
            outputs={**storage.outputs, **self._outbox.regions},
            lengths=self._inbox.regions.get(_LENGTHS),
        )
        self._lengths: list[int] = []
        """Those that `enqueue` last wrote, if they are still on the device."""
        self._spoilt = False
        """Whether a run has faulted after the host had already advanced the state, or after overwriting some."""
        self.reset()

    def run_into(self, inputs: Feed, given: Feed) -> dict[str, Array]:
        specs, state = self._state.specs, {}
        if isinstance(inputs, Mapping) and not specs.keys().isdisjoint(inputs):
            state = {name: convert(specs[name], array) for name, array in inputs.items() if name in specs}
            inputs = {name: array for name, array in inputs.items() if name not in specs}
        arrays = self._converted(inputs)
        placed = {name: Placement(self._storage.inputs[name].address, array.shape) for name, array in arrays.items()}
        with self._lock:
            if self._unchecked:
                self._collect_faults()
            if len(state) < len(specs):
                self._require_whole()
            step = self._step(placed, state, {name: arrays[name] for name in self._deciding})
            schedule = self._schedule_of(step, placed, {})
            self._inputs, self._current, self._spoilt = placed, None, False
            retired = self._unbind_inputs()
            with self._undoing(step, state), self._checked_run() as stream:
                if state:
                    self._state.replace(state, step, stream)
                self._send(arrays, step, stream)
                schedule(stream)
                after, outputs = self._state.after(step), self._fetch(schedule, stream)
            for name, array in outputs.items():
                if name in given:
                    given[name][...] = array
                outputs[name] = given[name] if name in given else array.copy() if array.base is not None else array
            self._state.advance(after)
            self._current = schedule
            del retired  # only now has the GPU finished with those arrays
        return outputs

    def enqueue(self, stream: int = 0) -> None:
        if not isinstance(stream, int) or stream < 0:
            raise bad_stream(stream)
        capturing = self._gpu is not None and self._gpu.is_capturing(stream)
        if capturing and self._state.moves:
            raise Error("This engine's state grows or moves with each run, so your own CUDA graph cannot capture it")
        with self._lock:
            self._require_whole()
            self._require_inputs(self._inputs)
            require_rebound(self._replaced)
            step = self._step(self._inputs, {}, {name: self._read(name, stream) for name in self._deciding})
            schedule = self._schedule_of(step, self._inputs, self._outputs)
            self._unchecked = True
            if capturing:
                schedule.launch_steps(stream)
            else:
                self._wait(stream)
                try:
                    self._write_lengths(step, stream)
                    schedule(stream)
                except BaseException:
                    self._spoilt = True
                    raise
                finally:
                    if self._finished:
                        self._finished.record(stream)
            self._state.advance(self._state.after(step))
            self._current = schedule

    def bind(self, name: str, array: Any) -> None:
        if name in self._hidden:
            raise not_bindable(name)
        super().bind(name, array)

    def state(self) -> dict[str, Array]:
        with self._lock:
            self._collect_faults()
            self._require_whole()
            return {name: self._state.read(name, self._stream.handle) for name in self._state.specs}

    def reset(self) -> None:
        with self._lock:
            self._collect_faults()
            self._state.reset(self._stream.handle)
            self._device.synchronize(self._stream.handle)
            self._current, self._spoilt = None, False

    def _resolve(self, stream: int) -> Schedule:
        raise nothing_to_repeat()

    @contextmanager
    def _measured_run(self) -> Iterator[int]:
        """Repeating the last run may write another state: a bound input may have changed, or the model is random."""
        with self._checked_run() as stream, preserved(self._device, self._state.memories, stream):
            yield stream

    def _collect_faults(self) -> None:
        self._wait(self._stream.handle)
        self._device.synchronize(self._stream.handle)
        self._spoilt |= self._storage.faults.raised()
        super()._collect_faults()

    def _require_whole(self) -> None:
        if self._spoilt:
            raise Error("A run failed, so the state is wrong; call `reset()`, or pass all of it to `run`")

    @contextmanager
    def _undoing(self, step: Step, given: Feed) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self._spoilt = True
            is_whole = self._state.discard(step, given, self._stream.handle)
            self._device.synchronize(self._stream.handle)
            self._spoilt = not is_whole
            raise

    def _step(self, inputs: Mapping[str, Placement], state: Feed, values: Feed) -> Step:
        shapes = {name: placement.shape for name, placement in inputs.items()}
        try:
            return self._state.step(shapes, {name: array.shape for name, array in state.items()}, values)
        except Error as refusal:
            raise refused_step(refusal) from None

    def _schedule_of(self, step: Step, inputs: Mapping[str, Placement], outputs: Mapping[str, Placement]) -> Schedule:
        """Lengths are no part of its key, unless an array is misaligned and so is copied."""

        def make() -> Schedule:
            kept, following = self._state.placements(step)
            program = step.profile.program
            return Schedule(
                self._plan, program, step.sizes, self._storage, {**inputs, **kept}, {**outputs, **following}
            )

        places = [(name, at if at.address % KERNEL_ALIGNMENT else at.address) for name, at in inputs.items()]
        fixed = map(step.sizes.__getitem__, step.profile.fixed)
        if outputs:  # An input may have grown into one since the schedule was made.
            check_apart([*self._spans("input", inputs), *self._spans("output", outputs)])
        return self._kept((step.profile, self._state.parity, *fixed, *places, *outputs.items()), make)

    def _spans(self, side: str, placements: Mapping[str, Placement]) -> Iterator[tuple[str, str, int, int]]:
        specs = self._input_specs if side == "input" else self._output_specs
        for name, (address, shape) in placements.items():
            yield side, name, address, address + math.prod(shape) * specs[name].dtype.itemsize

    def _send(self, arrays: Feed, step: Step, stream: int) -> None:
        small = {name: array for name, array in arrays.items() if name in self._inbox.regions}
        for name in arrays.keys() - small.keys():
            self._device.upload(self._storage.inputs[name].address, arrays[name], stream)
        self._lengths = []
        if step.profile.lengths:
            small[_LENGTHS] = np.array([step.sizes[name] for name in step.profile.lengths], INT32)
        self._inbox.send(small, stream)

    def _fetch(self, schedule: Schedule, stream: int) -> dict[str, Array]:
        """The small outputs are views of the outbox, which are filled once the stream is done."""
        outputs, small = {}, {}
        for name, spec in self._output_specs.items():
            if name in self._outbox.regions:
                outputs[name] = small[name] = self._outbox.view(name, schedule.output_shapes[name], spec.dtype)
            else:
                outputs[name] = np.empty(schedule.output_shapes[name], spec.dtype)
                self._device.download(outputs[name], self._storage.outputs[name].address, stream)
        self._outbox.fetch(small, stream)
        return outputs

    def _write_lengths(self, step: Step, stream: int) -> None:
        lengths, old = [step.sizes[name] for name in step.profile.lengths], self._lengths
        if lengths == old or self._storage.lengths is None:
            return
        address, self._lengths = self._storage.lengths.address, []
        if len(lengths) > _MOST_WORDS:
            self._device.upload(address, np.array(lengths, INT32), stream)
        else:
            for place, length in enumerate(lengths):
                self._device.write_word(address + place * INT32.itemsize, length, stream)
        self._lengths = lengths
