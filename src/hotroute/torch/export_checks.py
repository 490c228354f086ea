"""Refuses what PyTorch's ONNX exporter turns into something else without a word."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_leaves

from hotroute.core.errors import Unsupported
from hotroute.model.wiring import RANDOM_PREFIXES

_DRAWS = "it draws random numbers; if that is dropout, call eval()"
_IN_PLACE = "it changes an input, a parameter or a buffer in place"
_IGNORED = {
    "avg_pool2d": "divisor_override",
    "avg_pool3d": "divisor_override",
    "cross_entropy_loss": "label_smoothing",
    "_upsample_bilinear2d_aa": "scale_factors",
    "_upsample_bicubic2d_aa": "scale_factors",
}
"""For each operator, an argument that the exporter does not read."""
_KEEP_FLOAT64 = {"add", "sub", "rsub", "mul", "div", "pow", "remainder", "floor_divide", "pad", "constant_pad_nd"}
_KEEP_FLOAT64 |= {"eq", "ne", "lt", "le", "gt", "ge", "logit"}
"""The exporter rounds the Python floats of other operators to float32."""
_HARMLESS_IN_FLOAT32 = {"eps", "momentum", "p", "dropout_p"}


def check_export(traced: torch.export.ExportedProgram, program: torch.onnx.ONNXProgram) -> None:
    if any(spec.kind.name != "USER_OUTPUT" for spec in program.exported_program.graph_signature.output_specs):
        raise Unsupported(_IN_PLACE)
    if any(node.op_type.startswith(RANDOM_PREFIXES) for node in program.model.graph.all_nodes()):
        raise Unsupported(_DRAWS)
    for part in traced.graph_module.modules():
        for node in part.graph.nodes if isinstance(part, torch.fx.GraphModule) else ():
            if isinstance(node.target, torch._ops.OpOverload):
                _check_operator(node)


def read_call(node: torch.fx.Node) -> tuple[str, dict[str, Any]]:
    """An ATen operator's name, and all its arguments by theirs."""
    schema = node.target._schema
    defaults = {each.name: each.default_value for each in schema.arguments}
    return schema.name.removeprefix("aten::"), defaults | dict(zip(defaults, node.args, strict=False)) | node.kwargs


def _check_operator(node: torch.fx.Node) -> None:
    name, given = read_call(node)
    if name.startswith("as_strided"):
        raise Unsupported("it calls as_strided, whose result depends on how a tensor lies in memory")
    if name == "instance_norm" and given["use_input_stats"] and given["running_mean"] is not None:
        raise Unsupported(_IN_PLACE)
    if name in _IGNORED and given.get(_IGNORED[name]):
        raise Unsupported(f"the export to ONNX would ignore the {_IGNORED[name]} of {name}")
    if name.startswith("scatter_reduce") and given["reduce"] == "mean":
        raise Unsupported("ONNX has no scatter_reduce that takes the mean")
    if name.startswith("multilabel_margin_loss"):
        raise Unsupported("the export to ONNX would misread the negative labels of multilabel_margin_loss")
    if name == "logdet":
        raise Unsupported("the export to ONNX would form the determinant of logdet, which overflows")
    if rounded := _rounded_float64(node, name, given):
        raise Unsupported(f"the export to ONNX would round the {rounded} of {name} from float64 to float32")
    if name.rstrip("_") in ("mul", "div") and _leaves_float16(node, given.get("other")):
        raise Unsupported(f"the export to ONNX would round {given['other']} to float16 before the {name}")
    dropping = given.get("dropout_p") or given.get("dropout")
    if torch.Tag.nondeterministic_seeded in node.target.tags and dropping and given.get("train", True):
        raise Unsupported(_DRAWS)


def _leaves_float16(node: torch.fx.Node, factor: object) -> bool:
    """PyTorch scales a float16 tensor in float32, so the factor need not fit."""
    half = torch.finfo(torch.float16)
    if not isinstance(factor, int | float) or getattr(node.meta.get("val"), "dtype", None) != torch.float16:
        return False
    return bool(0 < abs(factor) < half.tiny or half.max < abs(factor) < math.inf)


def _rounded_float64(node: torch.fx.Node, name: str, given: dict[str, Any]) -> str | None:
    """The argument of a float64 operator that float32 cannot hold, if the exporter would round it."""
    values = tree_leaves([each.meta.get("val") for each in (node, *node.all_input_nodes)])
    if not any(torch.is_tensor(value) and value.dtype == torch.float64 for value in values):
        return None
    for argument, value in given.items():
        kept = name.rstrip("_") in _KEEP_FLOAT64 and argument != "alpha"
        if isinstance(value, float) and not kept and argument not in _HARMLESS_IN_FLOAT32:
            with np.errstate(over="ignore"):
                if abs(float(np.float32(value)) - value) > 0:
                    return argument
    return None
