"""The plugins that this process knows, and the three ways in which they arrive."""

from __future__ import annotations

import hashlib
import importlib
import importlib.metadata
import importlib.util
import logging
import os
import sys
import threading
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import NamedTuple, TypeVar

from hotroute.core.errors import Error
from hotroute.core.files import protect
from hotroute.plugins import edits

C = TypeVar("C", bound=type)

ENTRY_POINTS = "hotroute.plugins"
_SHIPPED = "hotroute.plugins.shipped"
_FROM_FILE = "hotroute_plugin_library_"

_log = logging.getLogger("hotroute")


class Key(NamedTuple):
    name: str
    version: str = "1"
    namespace: str = ""

    def __str__(self) -> str:
        return f"{self.name!r} (version {self.version}{f', namespace {self.namespace!r}' if self.namespace else ''})"


@dataclass(frozen=True)
class Definition:
    key: Key
    cls: type

    @property
    def library(self) -> str | None:
        """What another process gives to `load_library` to get this plugin. None if that would not define it."""
        module = self.cls.__module__
        if module == "__main__" or module not in sys.modules or "<locals>" in self.cls.__qualname__:
            return None
        return sys.modules[module].__file__ if module.startswith(_FROM_FILE) else module


_DEFINITIONS: dict[Key, Definition] = {}
_LOADING = threading.RLock()


def register(name: str, version: str = "1", namespace: str = "") -> Callable[[C], C]:
    """A class decorator. The class then stands for the ONNX nodes whose operator is `name`.

    It is made with a node's attributes as keyword arguments, and has these methods:

    - `outputs(*inputs)` takes a `Tensor` for each input, and returns one for each output.
    - `tactics(inputs, outputs)` returns ways to compute them on a GPU: `{name: a launch, or a list of launches}`.
    - `numpy(*inputs)` computes them from arrays.

    One of the last two may be left out.
    """
    key = Key(name, version, namespace)
    if not all(isinstance(part, str) for part in key) or not name or not version:
        raise Error('A plugin\'s name, version and namespace are strings, as in @register("Name", version="1")')

    def decorate(cls: C) -> C:
        has = {method for method in ("outputs", "tactics", "numpy") if callable(getattr(cls, method, None))}
        if not isinstance(cls, type) or "outputs" not in has or len(has) < 2:
            raise Error(f"The plugin {key} must be a class with the method outputs, and with tactics, numpy or both")
        _load_shipped()
        if (earlier := _DEFINITIONS.get(key)) and not _is_rerun(earlier.cls, cls):
            raise Error(f"The plugin {key} is already {_dotted(earlier.cls)}; choose another version or namespace")
        _DEFINITIONS[key] = Definition(key, cls)
        edits.remember(cls.__module__)
        return cls

    return decorate


def unregister(key: Key) -> bool:
    """Whether there was such a plugin."""
    return _DEFINITIONS.pop(key, None) is not None


def load_library(library: str | os.PathLike[str]) -> None:
    """Runs a Python file, or imports a module by name, so that its plugins are registered.

    A second call does nothing, and is an error if the file has been edited since.
    """
    if not isinstance(library, str | os.PathLike):
        raise Error(f"A plugin library is a Python file's path or a module's name, not {type(library).__name__}")
    text, path = os.fspath(library), Path(library)
    if {".so", ".dll", ".dylib"}.intersection(path.suffixes):
        raise Error(f"The plugin library {text} is native code, which cannot be loaded; see docs/reference/plugins.md")
    is_module = isinstance(library, str) and path.suffix != ".py" and all(map(str.isidentifier, text.split(".")))
    if not is_module and (path.suffix != ".py" or not path.is_file()):
        raise Error(f"The plugin library {text!r} is not an existing .py file, nor a module's name")
    try:
        with _LOADING:
            if is_module:
                importlib.import_module(text)
                edits.require_unedited(text)
            else:
                protect(path, "a plugin library")
                edits.require_unedited(_run_file(path.resolve()))
    except Exception as error:
        raise Error(f"Cannot load the plugin library {text}: {describe(error)}") from error


def find(key: Key) -> Definition | None:
    """Installed packages are imported only when a plugin is not found without them."""
    _load_shipped()
    if key not in _DEFINITIONS:
        _load_entry_points()
    return _DEFINITIONS.get(key)


def definitions() -> dict[Key, Definition]:
    """Those of installed packages too."""
    _load_shipped()
    _load_entry_points()
    return dict(_DEFINITIONS)


def libraries() -> dict[Key, str | None]:
    """Where each plugin that has been registered so far comes from."""
    return {key: definition.library for key, definition in dict(_DEFINITIONS).items()}


def share_shipped(namespace: str) -> None:
    """Makes the shipped plugins known in another namespace too."""
    _load_shipped()
    for key, definition in dict(_DEFINITIONS).items():
        if definition.cls.__module__.startswith(_SHIPPED):
            _DEFINITIONS.setdefault(key._replace(namespace=namespace), definition)


def why_missing(key: Key) -> str:
    """A clause that names the plugin, and says what to do."""
    others = ", ".join(str(other) for other in sorted(definitions()) if other.name == key.name)
    hints = [f"there is {others}"] * bool(others) + _load_entry_points()
    return f"the plugin {key} is not registered; " + "; ".join(
        [*hints, "load its library with hotroute.plugins.load_library, or install the package that has it"]
    )


def describe(error: Exception) -> str:
    return str(error) if isinstance(error, Error) else f"{type(error).__name__}: {error}"


def _dotted(cls: type) -> str:
    return f"{cls.__module__}.{cls.__qualname__}"


def _is_rerun(earlier: type, cls: type) -> bool:
    """Whether one definition ran twice: in a notebook's cell, or in a file that was loaded and then imported."""
    files = [getattr(sys.modules.get(each.__module__), "__file__", None) for each in (earlier, cls)]
    same_file = bool(files[0] and files[1] and Path(files[0]).resolve() == Path(files[1]).resolve())
    return earlier.__qualname__ == cls.__qualname__ and (same_file or earlier.__module__ == cls.__module__)


def _load_shipped() -> None:
    importlib.import_module(_SHIPPED)


@cache
def _load_entry_points() -> list[str]:
    """What went wrong. A broken package does not keep the plugins of others from being used."""
    failures = []
    for entry in importlib.metadata.entry_points(group=ENTRY_POINTS):
        try:
            entry.load()
        except Exception as error:
            failures.append(f"the entry point {entry.name} = {entry.value} failed with {describe(error)}")
            _log.warning("Some plugins are missing: %s.", failures[-1])
    return failures


def _run_file(path: Path) -> str:
    """Its module's name. Does nothing for a file that has been imported, under whatever name."""
    for name, module in reversed(list(sys.modules.items())):
        file = getattr(module, "__dict__", {}).get("__file__")
        if isinstance(file, str) and file.endswith(path.name) and Path(file).resolve() == path:
            return name
    name = _FROM_FILE + hashlib.sha256(os.fsencode(path)).hexdigest()[:12]
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None
    sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        # Cached bytecode misses an edit that keeps the file's size and the second of its time.
        exec(compile(path.read_bytes(), path, "exec", dont_inherit=True), vars(sys.modules[name]))
    except BaseException:
        del sys.modules[name]
        for key in [key for key, definition in _DEFINITIONS.items() if definition.cls.__module__ == name]:
            del _DEFINITIONS[key]
        raise
    return name
