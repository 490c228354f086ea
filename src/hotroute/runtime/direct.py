"""The context of a plan that runs wholly on the GPU."""

from collections.abc import Mapping
from contextlib import AbstractContextManager

import numpy as np

from hotroute.core.engine import require_rebound
from hotroute.core.errors import Error
from hotroute.core.tensors import Array, Feed
from hotroute.runtime.context import ProgramContext, bad_stream, check_runs
from hotroute.runtime.loaded import LoadedPlan, select
from hotroute.runtime.profile import step_times
from hotroute.runtime.schedule import Placement, Schedule


class DirectContext(ProgramContext):
    def __init__(self, plan: LoadedPlan) -> None:
        super().__init__(plan, plan.programs[0])
        self._current: Schedule | None = None
        self._deciding = list({spec.name: 0 for program in plan.programs for spec in program.inputs if spec.values})
        """The inputs whose values decide shapes."""

    def run(self, inputs: Feed) -> dict[str, Array]:
        """The feed takes the place of any bound inputs. Bound outputs are left for `enqueue` and not written."""
        return self.run_into(inputs, {})

    def run_into(self, inputs: Feed, given: Feed) -> dict[str, Array]:
        """As `run`, but an output that is `given` a C-contiguous array of its shape and type is written there."""
        arrays = self._converted(inputs)
        placed = {name: Placement(self._storage.inputs[name].address, array.shape) for name, array in arrays.items()}
        device = self._device
        with self._lock:
            schedule = self._schedule(placed, {}, {name: arrays[name] for name in self._deciding})
            self._inputs, self._current = placed, None
            retired = self._unbind_inputs()
            with self._checked_run() as stream:
                for name, array in arrays.items():
                    device.upload(placed[name].address, array, stream)
                schedule(stream)
                outputs = {}
                for name, shape in schedule.output_shapes.items():
                    outputs[name] = given[name] if name in given else np.empty(shape, self._output_specs[name].dtype)
                    device.download(outputs[name], self._storage.outputs[name].address, stream)
            del retired  # only now has the GPU finished with those arrays
        return outputs

    def enqueue(self, stream: int = 0) -> None:
        """On a stream that is being captured, the steps join the caller's graph, and ordering it is up to them."""
        if not isinstance(stream, int) or stream < 0:
            raise bad_stream(stream)
        with self._lock:
            require_rebound(self._replaced)
            schedule = self._current or self._resolve(stream)
            self._unchecked = True
            if self._gpu is None or self._finished is None:
                schedule(stream)
            elif self._gpu.is_capturing(stream):
                schedule.launch_steps(stream)
            else:
                self._finished.wait(stream)
                try:
                    schedule(stream)
                finally:
                    self._finished.record(stream)

    def time(self, runs: int = 10) -> float:
        check_runs(runs)
        with self._lock:
            schedule = self._current or self._resolve(self._stream.handle)
            with self._measured_run() as stream:
                while not schedule.captured:  # A graph's first launch also uploads it, so that one is not timed.
                    schedule(stream)
                return self._device.time(schedule, runs, stream)

    def profile(self) -> list[float]:
        with self._lock:
            schedule = self._current or self._resolve(self._stream.handle)
            with self._measured_run() as stream:
                return step_times(self._device, schedule, self._plan.weights.memory.nbytes, stream)

    def _measured_run(self) -> AbstractContextManager[int]:
        return self._checked_run()

    def _rebound(self, name: str) -> None:
        self._current = None

    def _resolve(self, stream: int) -> Schedule:
        """Values may change in place between runs, so a schedule that depends on them is never current."""
        self._require_inputs(self._inputs)
        outputs = {} if self._replaced else self._outputs  # They belong with the inputs that were bound.
        schedule = self._schedule(self._inputs, outputs, {name: self._read(name, stream) for name in self._deciding})
        self._current = None if self._deciding else schedule
        return schedule

    def _read(self, name: str, stream: int) -> Array:
        if self._gpu and self._gpu.is_capturing(stream):
            raise Error(
                f"The values of input {name!r} decide shapes, so a CUDA graph cannot capture this engine; "
                "call `enqueue` outside the capture, or build with that input among the constants"
            )
        address, shape = self._inputs[name]
        array = np.empty(shape, self._input_specs[name].dtype)
        self._wait(stream)
        self._device.download(array, address, stream)
        self._device.synchronize(stream)
        return array

    def _schedule(self, inputs: Mapping[str, Placement], outputs: Mapping[str, Placement], values: Feed) -> Schedule:
        """The shapes and `values` decide the program and its sizes, so they and the addresses are the whole key."""

        def make() -> Schedule:
            program, sizes = select(self._plan.programs, {name: at.shape for name, at in inputs.items()}, values)
            return Schedule(self._plan, program, sizes, self._storage, inputs, outputs)

        places = (*map(inputs.get, self._input_specs), *map(outputs.get, self._output_specs))
        return self._kept((*places, *(array.tobytes() for array in values.values())), make)
