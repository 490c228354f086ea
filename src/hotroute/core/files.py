"""Writing files so that a failure never damages what was there."""

import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from hotroute.core.errors import Error


def make_folder(folder: Path, refusal: str) -> None:
    """Makes it and its parents, if they are missing. `refusal` starts the error, and the system's reason ends it."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise Error(f"{refusal}: {error.strerror}") from error


@contextmanager
def replace_atomically(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """A binary file that takes the place of `path` when the block ends, and vanishes if the block raises."""
    target = Path(os.path.realpath(path))
    draft = target.parent / f".{target.name[:40]}.{secrets.token_hex(4)}.tmp"
    try:
        if target.exists() and not target.is_file():
            raise Error(f"Cannot write {path}: it is a folder or a device; give the name of a file")
        with open(draft, "xb") as file:
            with suppress(FileNotFoundError):
                draft.chmod(target.stat().st_mode)
            yield file
            file.flush()
            os.fsync(file.fileno())
        os.replace(draft, target)
    except OSError as error:
        raise Error(
            f"Cannot write {path}: {error.strerror or error}; check that its folder exists, is writable and has room"
        ) from error
    finally:
        with suppress(OSError):
            draft.unlink()
