"""The arguments and flags that several commands take."""

from pathlib import Path
from typing import Annotated

import typer

from hotroute.core.text import parse_bytes

Model = Annotated[Path, typer.Argument(metavar="MODEL", help="An ONNX file.")]
Plan = Annotated[Path, typer.Argument(metavar="PLAN", help="A plan file from build or tune.")]
PlanOutput = Annotated[
    Path | None, typer.Option("--output", "-o", help="The plan to write. Default: the model's name, in this folder.")
]
Device = Annotated[str, typer.Option(help="cuda, cuda:N, cpu, sim, or auto: cuda if it is usable, else cpu.")]
PlanDevice = Annotated[str, typer.Option(help="cuda, cuda:N, cpu, sim, or auto: what the plan was built for.")]
Inputs = Annotated[list[Path] | None, typer.Option(metavar="PATH...", help=".npz, .npy, .pb, .json, .bin or folders.")]
Io = Annotated[str | None, typer.Option(help="fp16 makes float inputs and outputs float16.")]
Profile = Annotated[
    list[str] | None,
    typer.Option(metavar="NAME=MIN:OPT:MAX", help="An input's shapes, as ids=1x1:8x128:32x512. Repeatable."),
]
Constants = Annotated[
    list[str] | None,
    typer.Option("--constant", metavar="NAME=VALUE", help="Fix an input, as use_cache_branch=true. Repeatable."),
]
State = Annotated[
    list[str] | None,
    typer.Option(metavar="INPUT=OUTPUT", help="Keep an input in the context, as 'past.*=present.*'. Repeatable."),
]
Strict = Annotated[bool, typer.Option("--strict", help="Refuse a node that would fall back to the CPU.")]
Target = Annotated[str | None, typer.Option(help="Compile for a GPU that is not present, such as sm_90.")]
TimingCache = Annotated[
    list[Path] | None,
    typer.Option(metavar="FILE", help="Timings to read and extend. Repeat it to merge other files into the first."),
]
Refittable = Annotated[bool, typer.Option("--refittable", help="Let a refit give weights any values.")]
NoSource = Annotated[bool, typer.Option("--no-source", help="Leave the ONNX model out: the plan then only runs.")]
NoCheck = Annotated[bool, typer.Option("--no-check", help="Do not hold a tuned plan to its gate on --inputs.")]
Output = Annotated[Path, typer.Option("--output", "-o", help="The plan to write.")]
WEIGHTS = typer.Option(metavar="FILE", help="The model with other weights, or an .npz file of weights by name.")


def _load_plugins(libraries: list[str] | None) -> None:
    for library in libraries or ():
        from hotroute.plugins import load_library

        load_library(library)


def _bytes(text: str) -> int:
    if (nbytes := parse_bytes(text, bare="B")) is None:
        raise typer.BadParameter(f"{text!r} is not a size; write it like 500M or 2G")
    return nbytes


WeightBudget = Annotated[
    int | None,
    typer.Option(metavar="SIZE", parser=_bytes, help="Keep this much of the weights on the GPU, and stream the rest."),
]
Plugins = Annotated[
    list[str] | None,
    typer.Option(
        metavar="FILE", callback=_load_plugins, help="A Python file or a module that registers plugins. Repeatable."
    ),
]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON object on stdout.")]
