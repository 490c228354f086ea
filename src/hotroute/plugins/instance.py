"""A plugin with its attributes. Every call into a plugin's own code is made, and checked, here."""

from __future__ import annotations

import copy
import inspect
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from hotroute.core.errors import Error
from hotroute.core.tensors import Array, DType
from hotroute.plugins.launches import CudaLaunch, TritonLaunch
from hotroute.plugins.registry import Definition, describe
from hotroute.plugins.tensor import Tensor

_ANNOTATION = re.compile(r"(?:\w+\.)*(int|float|bool|str|ndarray|NDArray|Array)(?:\[.*\])?(?: \| None)?")


class Instance:
    def __init__(self, definition: Definition, attributes: Mapping[str, Any]) -> None:
        self.key = definition.key
        self.has_tactics, self.has_numpy = (hasattr(definition.cls, name) for name in ("tactics", "numpy"))
        declared = parameters(definition)
        takes_any = any(p.kind is p.VAR_KEYWORD for p in inspect.signature(definition.cls).parameters.values())
        with self.naming_in_errors():
            for name in attributes:
                if name not in declared and not takes_any:
                    raise Error(f"it has no attribute {name!r}; it has {', '.join(declared) or 'none'}")
            for name, parameter in declared.items():
                if parameter.default is parameter.empty and name not in attributes:
                    raise Error(f"attribute {name!r} is required")
            self.object = definition.cls(
                **{name: _converted(name, value, kind_of(declared.get(name))) for name, value in attributes.items()}
            )

    @contextmanager
    def naming_in_errors(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            raise Error(f"plugin {self.key}: {describe(error)}") from error

    def outputs(self, inputs: Sequence[Tensor | None]) -> list[Tensor]:
        """Each is a new object, since a launch's arguments are told apart by identity."""
        with self.naming_in_errors():
            try:
                inspect.signature(self.object.outputs).bind(*inputs)
            except TypeError as error:
                raise Error(f"it cannot take {len(inputs)} inputs ({error})") from None
            results = _listed(self.object.outputs(*inputs))
            if not results or not all(isinstance(result, Tensor) for result in results):
                raise Error(f"outputs() must return a Tensor or a list of them, not {results!r}")
            return list(map(copy.copy, results))

    def tactics(
        self, inputs: Sequence[Tensor | None], outputs: Sequence[Tensor]
    ) -> dict[str, list[TritonLaunch | CudaLaunch]]:
        with self.naming_in_errors():
            offered = self.object.tactics(tuple(inputs), tuple(outputs)) if self.has_tactics else {}
            if not isinstance(offered, Mapping):
                raise Error(f"tactics() must return a dict of launches by name, not {type(offered).__name__}")
            tactics = {str(name): _listed(launches) for name, launches in offered.items()}
            for name, launches in tactics.items():
                if not launches or not all(isinstance(launch, TritonLaunch | CudaLaunch) for launch in launches):
                    raise Error(f"tactic {name!r} must be a TritonLaunch, a CudaLaunch or a list of these")
            return tactics

    def require_numpy(self) -> None:
        if not self.has_numpy:
            raise Error(f"the plugin {self.key} has no numpy method, so it cannot run on the CPU; add one")

    def run(self, arrays: Sequence[Array | None]) -> list[Array]:
        """The NumPy form. Its results are new arrays, with the shapes and types that `outputs` states."""
        self.require_numpy()
        stated = self.outputs([None if array is None else Tensor(array.shape, array.dtype) for array in arrays])
        with self.naming_in_errors():
            results = [np.asarray(result) for result in _listed(self.object.numpy(*map(_read_only, arrays)))]
            shapes, wanted = ([list(each.shape) for each in side] for side in (results, stated))
            if shapes != wanted:
                raise Error(f"numpy() returned arrays of the shapes {shapes}, but outputs() states {wanted}")
            return [_cast(result, tensor.dtype) for result, tensor in zip(results, stated, strict=True)]


def parameters(definition: Definition) -> dict[str, inspect.Parameter]:
    """The attributes that a plugin names."""
    every = inspect.signature(definition.cls).parameters
    return {name: p for name, p in every.items() if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)}


def kind_of(parameter: inspect.Parameter | None) -> str | None:
    """`int`, `float`, `bool`, `str` or `array`, if the annotation is one of these. It may be a string."""
    annotation = parameter and parameter.annotation
    match = _ANNOTATION.fullmatch(annotation.__name__ if isinstance(annotation, type) else str(annotation))
    return match and (match[1] if match[1] in ("int", "float", "bool", "str") else "array")


def _converted(name: str, value: Any, kind: str | None) -> Any:
    """Exporters write a number as a number, as a list of one or as a tensor, and flags as integers."""
    if kind is None:
        return value
    array = np.asarray(value)
    if kind == "array":
        return value if isinstance(value, np.ndarray) else np.atleast_1d(array.astype(_narrow(array)))
    if array.size == 1:
        item = array.item()
        if isinstance(item, str) and kind == "str":
            return item
        if isinstance(item, int | float) and kind == "float":
            return float(item)
        if isinstance(item, int | float) and kind in ("int", "bool") and float(item).is_integer():
            return int(item) if kind == "int" else bool(item)
    raise Error(f"attribute {name!r} must be one {kind}, not {value!r}")


def _cast(result: Array, dtype: DType) -> Array:
    """Rounds, but never wraps an integer or drops a part of a number."""
    if (result.dtype.kind not in "biu" and dtype.kind in "biu") or (result.dtype.kind == "c" and dtype.kind != "c"):
        raise Error(f"numpy() returned {result.dtype} for an output of type {dtype}")
    if dtype.kind in "iu" and result.size and not np.can_cast(result.dtype, dtype):
        for value in int(result.min()), int(result.max()):
            if not np.iinfo(dtype).min <= value <= np.iinfo(dtype).max:
                raise Error(f"numpy() returned {value}, which does not fit an output of type {dtype}")
    return result.astype(dtype, order="C")


def _narrow(array: Array) -> Any:
    """ONNX's float attributes are float32."""
    return np.float32 if array.dtype.kind == "f" else array.dtype


def _listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


def _read_only(array: Array | None) -> Array | None:
    if array is not None:
        array = array.view()
        array.flags.writeable = False
    return array
