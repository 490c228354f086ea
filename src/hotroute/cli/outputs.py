"""Checks where a command will write, before it spends any time."""

import os
import tempfile
from collections.abc import Iterable
from pathlib import Path

from hotroute.core.engine import Engine
from hotroute.core.errors import Error
from hotroute.core.files import require_replaceable


def plan_path(given: Path | None, model: Path, sources: Iterable[Path | None], tunes: bool = False) -> Path:
    """Where the plan goes: by default the working directory, under the model's name.

    That default replaces a tuned plan only for a command that `tunes` another.
    """
    path = given or Path(f"{model.stem}.plan")
    protect_models([model])
    check(path, [model, *sources])
    if given is None and not tunes and _is_tuned(path):
        raise Error(f"{path} is a tuned plan; give -o another name, or give `-o {path}` to replace it")
    return path


def protect_models(paths: Iterable[Path | None]) -> None:
    """So that `check` refuses their weight files. Weights given as an .npz file have none."""
    for path in paths:
        if path and path.suffix.lower() != ".npz":
            from hotroute.model.parsing import protect_model

            protect_model(path)


def check(path: Path, sources: Iterable[Path | None], flag: str = "-o", is_model: bool = False) -> None:
    """Refuses a path that cannot be written, or that is one of the command's own `sources`.

    Only a model may have a model's name, so that a slip of the shell's completion cannot destroy one. It replaces
    only an EPContext model.
    """
    target = Path(os.path.realpath(path))
    if any(source and _same(source, target) for source in sources):
        raise Error(f"Writing {path} would replace a file that this command uses; give {flag} another name")
    require_replaceable(path, cure=f"give {flag} another name")
    if not is_model and path.name.lower().endswith((".onnx", ".onnx.data", ".onnx_data")):
        raise Error(f"{path} is named like an ONNX model or its weights; give {flag} another name")
    try:
        if target.exists() and not target.is_file():
            raise Error(f"Cannot write {path}: it is a folder or a device; give {flag} the name of a file")
        tempfile.TemporaryFile(dir=target.parent).close()
    except OSError as error:
        raise Error(f"Cannot write {path}: {error.strerror}; check that its folder exists and is writable") from error
    if is_model:
        from hotroute.ep.context import check_destination

        check_destination(path, f"give {flag} another name")


def save(engine: Engine, path: Path, ep_context: Path | None, source: bool) -> None:
    """An engine that cannot be lean is saved whole before that is refused, so that its build is not lost."""
    from hotroute.plan.lean import for_saving
    from hotroute.runtime.deferred import plan_of

    try:
        for_saving(plan_of(engine), source)
    except Error as refusal:
        engine.save(path)
        raise Error(f"{refusal}; {path} is a full plan") from None
    engine.save(path, source)
    if ep_context:
        from hotroute.ep import save_context_model

        save_context_model(engine, ep_context, source=source)


def _is_tuned(path: Path) -> bool:
    from hotroute.plan.file import read_plan

    try:
        return bool(read_plan(path).settings.get("gate"))
    except Error:
        return False


def _same(source: Path, target: Path) -> bool:
    """Either may not exist yet."""
    try:
        return os.path.samefile(source, target)
    except OSError:
        return Path(os.path.realpath(source)) == target
