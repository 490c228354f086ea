"""The CPU engine and its contexts."""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Mapping
from typing import Any

import numpy as np

from hotroute.core.engine import Context, Engine, require_rebound
from hotroute.core.errors import Error
from hotroute.core.feeds import unknown_name
from hotroute.core.knobs import Route
from hotroute.core.options import BuildOptions
from hotroute.core.state import needs_context, not_bindable, nothing_to_repeat, refused_step
from hotroute.core.tensors import FLOAT16, Array, Feed, is_float
from hotroute.cpu.state import initial_state, split
from hotroute.model import Declared, Model
from hotroute.model.ort import Inputs
from hotroute.model.ort.proof import Runs
from hotroute.plan.codec import encode
from hotroute.plan.file import Plan, write_plan
from hotroute.plan.lean import for_saving
from hotroute.plan.pipeline import Optimization


class CpuEngine(Engine):
    """A provider's session. Its plan holds the model and the route, from which loading builds it again."""

    def __init__(
        self,
        model: Model,
        options: BuildOptions,
        route: Route,
        inputs: Inputs,
        session: Runs,
        details: Mapping[str, Any],
        optimization: Optimization | None,
    ) -> None:
        self._model, self._options, self._route, self._details = model, options, route, details
        self._inputs, self._session, self._optimization = inputs, session, optimization

    def run(self, inputs: Feed) -> dict[str, Array]:
        if self._options.state:
            raise needs_context()
        return self._execute(self._inputs.check(inputs))

    def context(self) -> CpuContext:
        return StatefulCpuContext(self) if self._options.state else CpuContext(self)

    @property
    def plan(self) -> Plan:
        proved = {"optimization": encode(self._optimization)} if self._optimization else {}
        return Plan("cpu", "", str(self._route), self._options.to_json() | proved, self._model.source)

    def adopt(self, other: CpuEngine) -> None:
        """Takes the weights of an engine that differs in nothing else. A run under way ends on the old ones."""
        self._model, self._details = other._model, other._details
        self._inputs, self._session, self._optimization = other._inputs, other._session, other._optimization

    def save(self, path: str | os.PathLike[str], source: bool = True) -> None:
        write_plan(for_saving(self.plan, source), path)

    def describe(self) -> dict[str, Any]:
        state = {"state": dict(self._options.state)} if self._options.state else {}
        return {**outline(self._model, self._options.io, str(self._route)), **state, **self._details}

    def _execute(self, arrays: Feed) -> dict[str, Array]:
        """Runs on arrays that have been checked."""
        if self._options.io is None:
            return self._session.run(arrays)
        outputs = self._session.run({d.name: arrays[d.name].astype(d.dtype, copy=False) for d in self._model.inputs})
        return outputs | {d.name: _as_half(d.name, outputs[d.name]) for d in self._model.outputs if is_float(d.dtype)}


class CpuContext(Context):
    """The last inputs and the bound arrays. The provider gives each run its own working memory."""

    def __init__(self, engine: CpuEngine) -> None:
        self._engine = engine
        self._lock = threading.Lock()
        self._last: dict[str, Array] = {}
        self._bound_inputs: dict[str, Array | None] = {}
        """None where `run` has taken the array's place."""
        self._bound_outputs: dict[str, Array] = {}

    def run(self, inputs: Feed) -> dict[str, Array]:
        """The feed takes the place of any bound inputs. Bound outputs are left for `enqueue` and not written."""
        arrays = {name: array.copy() for name, array in self._engine._inputs.check(inputs).items()}
        with self._lock:
            self._replace_inputs(arrays)
            return self._engine._execute(arrays)

    def bind(self, name: str, array: Any) -> None:
        """Inputs are read where they lie. Outputs are copied into `array` by `enqueue`."""
        model = self._engine._model
        tensors = {declared.name: declared for declared in (*model.outputs, *model.inputs)}
        if name not in tensors:
            raise unknown_name("input or output", name, tensors)
        view, dtype = _host_view(name, array), tensors[name].outer_type(self._engine._options.io)
        if view.dtype != dtype or not view.flags.c_contiguous:
            found = view.dtype if view.dtype != dtype else "strided"
            raise Error(f"To be bound without a copy, {name!r} must be a contiguous {dtype} array, not a {found} one")
        with self._lock:
            if tensors[name] in model.inputs:
                self._last[name] = self._bound_inputs[name] = view
            elif view.flags.writeable:
                self._bound_outputs[name] = view
            else:
                raise Error(f"The array for output {name!r} is read-only; bind one that can be written")

    def enqueue(self, stream: int = 0) -> None:
        with self._lock:
            self._require_rebound()
            self._deliver(self._engine._execute(self._last_inputs()))

    def time(self, runs: int = 10) -> float:
        if runs < 1:
            raise Error(f"Cannot time {runs} runs; ask for at least one")
        with self._lock:
            arrays = self._last_inputs()
            start = time.perf_counter()
            for _ in range(runs):
                self._engine._execute(arrays)
            return (time.perf_counter() - start) * 1e3 / runs

    def _replace_inputs(self, arrays: dict[str, Array]) -> None:
        self._last, self._bound_inputs = arrays, dict.fromkeys(self._bound_inputs)

    def _require_rebound(self) -> None:
        require_rebound([name for name, array in self._bound_inputs.items() if array is None])

    def _last_inputs(self) -> dict[str, Array]:
        for declared in self._engine._model.inputs:
            if declared.name not in self._last:
                raise Error(f"Input {declared.name!r} has no value yet; call run first, or bind it")
        return self._engine._inputs.check(self._last)

    def _deliver(self, outputs: Feed) -> None:
        for name, target in self._bound_outputs.items():
            if target.shape != outputs[name].shape:
                raise Error(
                    f"Output {name!r} has shape {list(outputs[name].shape)} for these inputs, but the array bound "
                    f"to it has {list(target.shape)}; bind one of the right shape"
                )
        for name, target in self._bound_outputs.items():
            np.copyto(target, outputs[name])


class StatefulCpuContext(CpuContext):
    def __init__(self, engine: CpuEngine) -> None:
        super().__init__(engine)
        self._pairs = dict(engine._options.state)
        self._state: dict[str, Array] | None = None
        self._repeatable: dict[str, Array] | None = None

    def run(self, inputs: Feed) -> dict[str, Array]:
        with self._lock:
            arrays = {name: x.copy() if name in inputs else x for name, x in self._with_state(inputs).items()}
            results, self._state = split(self._engine._execute(arrays), self._pairs)
            self._replace_inputs({name: array for name, array in arrays.items() if name not in self._pairs})
            self._repeatable = arrays
            return results

    def enqueue(self, stream: int = 0) -> None:
        with self._lock:
            self._require_rebound()
            arrays = self._with_state(self._last)
            results, following = split(self._engine._execute(arrays), self._pairs)
            self._deliver(results)
            self._state, self._repeatable = following, arrays

    def bind(self, name: str, array: Any) -> None:
        if name in (*self._pairs, *self._pairs.values()):
            raise not_bindable(name)
        super().bind(name, array)
        self._repeatable = None

    def state(self) -> dict[str, Array]:
        with self._lock:
            return {name: array.copy() for name, array in self._kept({}).items()}

    def reset(self) -> None:
        with self._lock:
            self._state = self._repeatable = None

    def _kept(self, passed: Feed) -> dict[str, Array]:
        return self._state or initial_state(self._engine._model, self._engine._options, passed)

    def _with_state(self, inputs: Feed) -> dict[str, Array]:
        try:
            return self._engine._inputs.check(
                {**self._kept(inputs), **inputs} if isinstance(inputs, Mapping) else inputs
            )
        except Error as refusal:
            raise refused_step(refusal) from None

    def _last_inputs(self) -> dict[str, Array]:
        if self._repeatable is None:
            raise nothing_to_repeat()
        return self._repeatable


def outline(model: Model, io: str | None, route: str) -> dict[str, Any]:
    """The part of a description that needs no weights."""

    def described(declared: Declared) -> dict[str, Any]:
        shape = None if declared.shape is None else list(declared.shape)
        return {"name": declared.name, "dtype": declared.outer_type(io).name, "shape": shape}

    return {
        "device": "cpu",
        "route": route,
        "inputs": list(map(described, model.inputs)),
        "outputs": list(map(described, model.outputs)),
        "steps": [],
        "fallback": [],
        "stripped": False,
    }


def _as_half(name: str, values: Array) -> Array:
    with np.errstate(over="ignore"):
        narrowed = values.astype(FLOAT16)
    if (lost := np.isinf(narrowed) & np.isfinite(values)).any():
        raise Error(
            f"Output {name!r} holds {float(values[lost][0]):g}, which overflows float16; build without io='fp16'"
        )
    return narrowed


def _host_view(name: str, array: Any) -> Array:
    try:
        return array if isinstance(array, np.ndarray) else np.from_dlpack(array)
    except (AttributeError, TypeError, BufferError, RuntimeError) as error:
        raise Error(
            f"Cannot bind {name!r} to a {type(array).__name__}; use a NumPy or DLPack array in host memory"
        ) from error
