"""Notices that a plugin library's file is no longer the one that ran."""

import sys
from contextlib import suppress
from pathlib import Path
from types import ModuleType

from hotroute.core.errors import Error

_SOURCES: dict[str, tuple[object, bytes]] = {}
"""By a module's name, its spec and its file's text. Each import or reload makes a new spec."""


def remember(name: str) -> None:
    """Called while the module runs."""
    if (module := sys.modules.get(name)) and (source := _source(module)) is not None:
        _SOURCES[name] = module.__spec__, source


def require_unedited(name: str) -> None:
    """Of this module, and those within it that registered plugins. Running one again would change engines in use."""
    for each, (spec, source) in dict(_SOURCES).items():
        module = sys.modules.get(each)
        if not module or module.__spec__ is not spec:
            del _SOURCES[each]
        elif f"{each}.".startswith(f"{name}.") and _source(module) not in (source, None):
            raise Error(f"{module.__file__} has changed since it was loaded; start a new process to use the new code")
    if name not in _SOURCES:
        remember(name)


def _source(module: ModuleType) -> bytes | None:
    if file := getattr(module, "__file__", None):
        with suppress(OSError):
            return Path(file).read_bytes()
    return None
