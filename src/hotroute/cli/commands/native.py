"""`hotroute native`."""

import shlex
from typing import Annotated

import typer

import hotroute


def native(
    cflags: Annotated[bool, typer.Option("--cflags", help="The compiler's flags.")] = False,
    libs: Annotated[bool, typer.Option("--libs", help="The linker's flags.")] = False,
    cmake: Annotated[bool, typer.Option("--cmake", help="The folder for CMake's hotroute_DIR.")] = False,
) -> None:
    """Print what a C or C++ program needs to use libhotroute."""
    from hotroute.runtime.native.library import FOLDER, INCLUDE, RUNTIME

    if cmake == (cflags or libs):
        raise typer.BadParameter("give --cflags, --libs or both, or else --cmake")
    if (libs or cmake) and not RUNTIME.path.exists():
        try:
            RUNTIME.compile(hotroute.__version__)
        except OSError as error:
            raise hotroute.Error(f"{RUNTIME.path} is missing, and cannot be built: {error}") from error
    flags = [f"-I{INCLUDE}"] * cflags + [f"-L{FOLDER}", f"-Wl,-rpath,{FOLDER}", "-lhotroute"] * libs
    print(FOLDER / "cmake" if cmake else shlex.join(flags))
