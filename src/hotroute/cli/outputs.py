"""Checks where a command will write, before it spends any time."""

import os
import tempfile
from collections.abc import Iterable
from pathlib import Path

from hotroute.core.errors import Error


def plan_path(given: Path | None, model: Path, sources: Iterable[Path | None]) -> Path:
    """Where the plan goes: by default the working directory, under the model's name."""
    path = given or Path(f"{model.stem}.plan")
    check(path, [model, *sources])
    return path


def check(path: Path, sources: Iterable[Path | None], flag: str = "-o", is_model: bool = False) -> None:
    """Refuses a path that cannot be written, or that is one of the command's own `sources`.

    Only a model may have a model's name, so that a slip of the shell's completion cannot destroy one.
    """
    target = Path(os.path.realpath(path))
    if any(source and Path(os.path.realpath(source)) == target for source in sources):
        raise Error(f"Writing {path} would replace a file that this command uses; give {flag} another name")
    if not is_model and path.name.lower().endswith((".onnx", ".onnx.data", ".onnx_data")):
        raise Error(f"{path} is named like an ONNX model or its weights; give {flag} another name")
    try:
        if target.exists() and not target.is_file():
            raise Error(f"Cannot write {path}: it is a folder or a device; give {flag} the name of a file")
        tempfile.TemporaryFile(dir=target.parent).close()
    except OSError as error:
        raise Error(f"Cannot write {path}: {error.strerror}; check that its folder exists and is writable") from error
