"""Compiles libhotroute and the ONNX Runtime provider. The build hook runs this, so it imports nothing of ours."""

import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

FOLDER = Path(__file__).absolute().parent
INCLUDE = FOLDER / "include"
_PACKAGE = FOLDER.parents[1]

# With nodelete, unloading a library does not unmap what threads and the interpreter still point into.
_FLAGS = ("-std=gnu11", "-O2", "-Wall", "-shared", "-fPIC", "-fvisibility=hidden", "-pthread", "-Wl,-z,nodelete")
_LIBRARIES = _PACKAGE.parent / "nvidia/cu13/lib"
"""Where pip puts cuBLASLt."""


class Library(NamedTuple):
    path: Path
    folders: tuple[Path, ...]
    """Those whose C files it is made of."""
    flags: tuple[str, ...]

    def is_stale(self) -> bool:
        edited = max(file.stat().st_mtime for folder in self.folders for file in folder.rglob("*.[ch]"))
        return not self.path.exists() or self.path.stat().st_mtime < edited

    def compile(self, version: str, target: Path | None = None, flags: Sequence[str] = ()) -> None:
        """Raises OSError with the reason if it cannot. A library already there is replaced only by a complete one."""
        if sys.platform != "linux":
            raise OSError("it is written for Linux")
        compiler = shlex.split(os.environ.get("CC") or next(filter(shutil.which, ("cc", "gcc", "clang")), "cc"))
        if shutil.which(compiler[0]) is None:
            raise OSError(f"there is no C compiler called {compiler[0]}")
        target, sources = target or self.path, sorted(file for folder in self.folders for file in folder.glob("*.c"))
        with tempfile.TemporaryDirectory(dir=target.parent) as folder:
            draft = Path(folder, target.name)
            run_path = f"-Wl,--enable-new-dtags,-rpath,$ORIGIN/{os.path.relpath(_LIBRARIES, self.path.parent)}"
            options = [*_FLAGS, run_path, *self.flags, *flags, f'-DHOTROUTE_VERSION="{version}"']
            command = [*compiler, *options, *map(str, sources), "-ldl", "-lm", "-o", str(draft)]
            result = subprocess.run(command, stderr=subprocess.PIPE, text=True, errors="replace")
            if result.returncode:
                raise OSError(f"{compiler[0]} failed:\n{result.stderr}")
            draft.replace(target)


RUNTIME = Library(FOLDER / "libhotroute.so", (FOLDER,), ("-Wl,-soname,libhotroute.so",))
PROVIDER = Library(_PACKAGE / "ep/libhotroute_ep.so", (FOLDER, _PACKAGE / "ep"), ("-DHOTROUTE_API=",))
"""It holds the runtime, unexported, so that it is one file to ship."""
