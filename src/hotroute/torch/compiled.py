"""The `torch.compile` backend."""

from __future__ import annotations

import logging
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch

from hotroute.core.errors import Error, Unsupported
from hotroute.torch.captured import Captured
from hotroute.torch.export import require_exporter
from hotroute.torch.options import BackendOptions
from hotroute.torch.proof import is_provable, prove
from hotroute.torch.runner import TensorRunner
from hotroute.torch.weights import Stamp, stamps

_CHANGES_BUILT_IN = 1
"""A weight that changes more often than this becomes an input of the engine."""
_MOST_VARIANTS = 8
"""How many values of a graph's Python numbers get an engine, and how many ONNX forms of one range of sizes."""

_log = logging.getLogger("hotroute")


def backend(
    module: torch.fx.GraphModule,
    example_inputs: Sequence[Any],
    *,
    options: Mapping[str, Any] | None = None,
    mode: str | None = None,
) -> Callable[..., Any]:
    """Compiles one graph. A graph that an engine cannot stand in for is left to PyTorch, with a warning.

    Args:
        options: `device`, `precision`, `route` and `strict`, as for `hotroute.build`. With `frozen`, you promise that
            no weight changes, and calls neither check that nor wait for the GPU.
    """
    if mode is not None:
        raise Error(f"The hotroute backend has no mode {mode!r}; give options={{'route': ...}}")
    require_exporter()
    chosen, captured = BackendOptions.read(options or {}), Captured(module, example_inputs)
    try:
        return _Compiled(captured, chosen.device_for(captured.check()), chosen)
    except Unsupported as reason:
        _decline(reason, chosen)
        return module.forward  # type: ignore[no-any-return]


def _decline(reason: Error, options: BackendOptions) -> None:
    if options.strict:
        raise Error(f"hotroute cannot run this graph: {reason}") from reason
    _log.warning("A graph is left to PyTorch: %s", reason)


@dataclass
class _Instance:
    """The engines for one set of weight tensors. Dynamo uses one graph for every instance of a module's class."""

    watchers: list[weakref.ref[torch.Tensor]]
    constants: dict[int, Stamp]
    """The weights that are built in, by position."""
    changes: Counter[int] = field(default_factory=Counter)
    runners: dict[tuple[str, ...], list[TensorRunner]] = field(default_factory=dict)
    """By the values of the graph's numbers."""

    def refresh(self, arguments: Sequence[Any]) -> None:
        """Drops the engines if a weight in them has changed."""
        now = stamps([arguments[i] for i in self.constants])
        if now == list(self.constants.values()):
            return
        _log.info("Weights have changed, so the engine is built again.")
        self.runners.clear()
        self.changes.update(i for (i, old), new in zip(self.constants.items(), now, strict=True) if new != old)
        pairs = zip(self.constants, now, strict=True)
        self.constants = {i: new for i, new in pairs if self.changes[i] <= _CHANGES_BUILT_IN}


class _Compiled:
    """Builds at the first call, when the arguments are real and no tracing is under way."""

    def __init__(self, captured: Captured, device: str, options: BackendOptions) -> None:
        self._captured, self._device, self._options = captured, device, options
        self._instances: dict[tuple[int, ...], _Instance] = {}
        self._unproven: weakref.WeakSet[TensorRunner] = weakref.WeakSet()
        self._declined = False
        self._lock = threading.Lock()

    def __call__(self, *arguments: Any) -> Any:
        with self._lock:
            runner = None if self._declined else self._runner(arguments)
        if runner is None:
            return self._captured.module.forward(*arguments)
        runner.check_earlier_calls()
        sizes = self._captured.result_sizes(arguments)
        try:
            outputs = runner(arguments, [size for size in sizes if isinstance(size, tuple)])
            if runner in self._unproven:
                prove(outputs, self._captured.module.forward(*arguments))
                self._unproven.discard(runner)
        except Error as reason:
            if self._options.strict:
                raise
            results = self._captured.module.forward(*arguments)  # If the inputs are at fault, this raises too.
            with self._lock:
                self._give_up(reason)
            return results
        tensors = iter(outputs)
        return tuple(next(tensors) if isinstance(size, tuple) else size for size in sizes)

    def _runner(self, arguments: Sequence[Any]) -> TensorRunner | None:
        instance, numbers = self._instance(arguments), self._captured.number_values(arguments)
        for runner in instance.runners.get(numbers, ()):
            if runner.admits(arguments):
                return runner
        inputs = [i for i in self._captured.tensors if i not in instance.constants]
        try:
            self._captured.check_weights(arguments)
            if numbers not in instance.runners and len(instance.runners) == _MOST_VARIANTS:
                raise Unsupported(f"its Python numbers have had over {_MOST_VARIANTS} values; pass them as tensors")
            if sum(runner.covers(arguments) for runner in instance.runners.get(numbers, ())) >= _MOST_VARIANTS:
                raise Unsupported(f"its ONNX form depends on its sizes, and over {_MOST_VARIANTS} forms were needed")
            runner = TensorRunner(self._captured, arguments, inputs, self._device, self._options)
        except Error as reason:
            self._give_up(reason)
            return None
        if is_provable(self._captured, self._options):
            self._unproven.add(runner)
        instance.runners.setdefault(numbers, []).append(runner)
        return runner

    def _give_up(self, reason: Error) -> None:
        _decline(reason, self._options)
        self._declined = True
        self._instances.clear()

    def _instance(self, arguments: Sequence[Any]) -> _Instance:
        weights = [arguments[i] for i in self._captured.weights]
        key = tuple(map(id, weights))
        if instance := self._instances.get(key):
            if not self._options.frozen:
                instance.refresh(arguments)
            return instance
        constants = dict(zip(self._captured.weights, stamps(weights), strict=True))
        forget = partial(self._instances.pop, key)  # It is given the dead reference, which serves as the default.
        instance = self._instances[key] = _Instance([weakref.ref(weight, forget) for weight in weights], constants)
        return instance
