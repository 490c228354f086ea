"""Refuses what PyTorch's ONNX exporter turns into something else without a word."""

from __future__ import annotations

import torch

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


def require_faithful(traced: torch.export.ExportedProgram, program: torch.onnx.ONNXProgram) -> None:
    if any(spec.kind.name != "USER_OUTPUT" for spec in program.exported_program.graph_signature.output_specs):
        raise Unsupported(_IN_PLACE)
    if any(node.op_type.startswith(RANDOM_PREFIXES) for node in program.model.graph.all_nodes()):
        raise Unsupported(_DRAWS)
    for part in traced.graph_module.modules():
        for node in part.graph.nodes if isinstance(part, torch.fx.GraphModule) else ():
            if isinstance(node.target, torch._ops.OpOverload):
                _check_operator(node)


def _check_operator(node: torch.fx.Node) -> None:
    schema = node.target._schema
    name, given = schema.name.removeprefix("aten::"), {each.name: each.default_value for each in schema.arguments}
    given |= dict(zip(given, node.args, strict=False)) | node.kwargs
    if name.startswith("as_strided"):
        raise Unsupported("it calls as_strided, whose result depends on how a tensor lies in memory")
    if name == "instance_norm" and given["use_input_stats"] and given["running_mean"] is not None:
        raise Unsupported(_IN_PLACE)
    if name in _IGNORED and given.get(_IGNORED[name]):
        raise Unsupported(f"the export to ONNX would ignore the {_IGNORED[name]} of {name}")
    if name.startswith("scatter_reduce") and given["reduce"] == "mean":
        raise Unsupported("ONNX has no scatter_reduce that takes the mean")
    dropping = given.get("dropout_p") or given.get("dropout")
    if torch.Tag.nondeterministic_seeded in node.target.tags and dropping and given.get("train", True):
        raise Unsupported(_DRAWS)
