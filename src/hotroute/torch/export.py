"""Exports a module to an ONNX file that computes the same thing, or refuses."""

from __future__ import annotations

import importlib.util
import logging
import operator
import warnings
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import torch

from hotroute.core.errors import Error, Unsupported
from hotroute.torch.assumptions import Assumptions
from hotroute.torch.export_checks import check_export
from hotroute.torch.refusals import add_refusals


def require_exporter() -> None:
    if importlib.util.find_spec("onnxscript") is None:
        raise Error("PyTorch's ONNX exporter needs onnxscript; install it with `pip install 'hotroute[torch]'`")


def input_names(count: int) -> list[str]:
    return [f"input{number}" for number in range(count)]


def export(
    module: torch.nn.Module,
    inputs: Sequence[torch.Tensor],
    dynamic: Sequence[Collection[int]],
    device: str,
    folder: str,
) -> tuple[Path, Assumptions]:
    """`module.forward(*inputs)` returns a flat sequence of tensors. `dynamic` has each input's axes that may vary."""
    from hotroute.torch.simplify import simplify  # These two need onnxscript.
    from hotroute.torch.translations import translations

    traced = trace(module, inputs, dynamic)
    add_refusals(traced)
    with _exporting():
        program = torch.onnx.export(
            traced,
            input_names=input_names(len(inputs)),
            dynamo=True,
            custom_translation_table=translations(device),
            optimize=False,
            verbose=False,
        )
        simplify(program.model, device)
    _restore_input_names(program)
    check_export(traced, program)
    program.save(path := Path(folder, "model.onnx"), external_data=True)
    return path, Assumptions(traced)


def trace(
    module: torch.nn.Module, inputs: Sequence[torch.Tensor], dynamic: Sequence[Collection[int]]
) -> torch.export.ExportedProgram:
    shapes = tuple(dict.fromkeys(axes, torch.export.Dim.AUTO) or None for axes in dynamic)
    # The exporter would take one tensor that is passed twice for one input.
    examples = tuple(tensor.detach().clone() for tensor in inputs)
    with _exporting():
        return torch.export.export(module, examples, dynamic_shapes=(shapes,) if inputs else None, strict=False)


def _restore_input_names(program: torch.onnx.ONNXProgram) -> None:
    """When an input is returned, the exporter gives its name to that output."""
    graph = program.model.graph
    names = input_names(len(graph.inputs))
    for output in graph.outputs:
        if output.name in names:
            output.name += "_returned"
    for value, name in zip(graph.inputs, names, strict=True):
        value.name = name


@contextmanager
def _exporting() -> Iterator[None]:
    """The exporter warns of absent libraries and of its own deprecations, which our caller cannot act on."""
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    # PyTorch 2.11's gives the same numbers, but ties every pool to the parity of the example's size.
    floor_division = patch("torch._meta_registrations.div_rtn", operator.floordiv, create=True)
    try:
        with torch.no_grad(), warnings.catch_warnings(action="ignore"), floor_division:
            yield
    except Exception as error:  # Its exceptions have no other base in common.
        raise Unsupported(f"PyTorch cannot export it to ONNX: {_root_cause(error)}") from error
    finally:
        logger.setLevel(level)


def _root_cause(error: BaseException) -> str:
    while error.__cause__ is not None:
        error = error.__cause__
    return str(error).strip().partition("\n")[0]
