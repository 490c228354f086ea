"""Makes a traced program fail on the indices and values that PyTorch refuses, and that its ONNX form would take.

An engine has one way to fail: an index outside [-n, n). So each of these checks ends in such an index.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch.fx import Node, Proxy

from hotroute.core.errors import Unsupported
from hotroute.torch.export_checks import read_call
from hotroute.torch.signs import never_negative

aten = torch.ops.aten

_ALONG_DIM = ("gather", "index_select", "index_add", "index_copy", "scatter", "scatter_add", "scatter_reduce")
_LOSSES = ("nll_loss", "nll_loss_nd", "nll_loss2d", "cross_entropy_loss", "multi_margin_loss")
_INDICES = (
    dict.fromkeys(_ALONG_DIM, "index")
    | dict.fromkeys(_LOSSES, "target")
    | dict.fromkeys(("embedding", "embedding_bag", "take_along_dim"), "indices")
    | {"one_hot": "self"}
)
"""For each operator, the argument whose indices do not count from the end."""


@torch.library.custom_op("hotroute::provided", mutates_args=())  # type: ignore[untyped-decorator]
def provided(x: torch.Tensor, condition: torch.Tensor, claim: str) -> torch.Tensor:
    """`x`, if the scalar `condition` holds. The exporter deletes PyTorch's own assertions."""
    torch._assert_async(condition, claim)
    return x.clone()


provided.register_fake(lambda x, condition, claim: torch.empty_like(x))
PROVIDED = torch.ops.hotroute.provided.default


def add_refusals(traced: torch.export.ExportedProgram) -> None:
    """Rewrites it in place."""
    parts = [part for part in traced.graph_module.modules() if isinstance(part, torch.fx.GraphModule)]
    calls = [node for part in parts for node in part.graph.nodes if isinstance(node.target, torch._ops.OpOverload)]
    trusted = never_negative(traced, calls)
    for node in calls:
        name, given = read_call(node)
        name = name.rstrip("_")
        if name in ("_assert_async", "_assert_scalar"):
            _keep_assertion(traced, node, given["self"], given.get("assert_msg", "an assertion holds"))
            continue
        with node.graph.inserting_before(node):
            if name in _INDICES and not _is_special(name, given):
                _check_indices(node, name, given, trusted)
            for argument, condition, claim in _conditions(node, name, given):
                _set_argument(node, argument, _provided(given[argument], aten.all.default(condition), claim))
    for part in parts:
        part.recompile()


def _is_special(name: str, given: dict[str, Any]) -> bool:
    """Along an axis, take_along_dim wraps. With no count of classes, one_hot has no greatest index."""
    return (name == "take_along_dim" and given["dim"] is not None) or given.get("num_classes") == -1


def _check_indices(node: Node, name: str, given: dict[str, Any], trusted: set[Node]) -> None:
    """Element by element, so that on a GPU the check joins the kernel that reads them."""
    source, classes = given[_INDICES[name]], given.get("num_classes")
    if (example := source.meta["val"]).is_floating_point() or (source in trusted and classes is None):
        return
    bad, size = aten.lt.Scalar(indices := Proxy(source), 0), _axis_size(name, given, indices.tracer)
    if (ignored := given.get("ignore_index")) is not None:
        bad, size = aten.logical_and.default(bad, aten.ne.Scalar(indices, ignored)), size + abs(ignored)
    if classes is not None:
        bad = aten.logical_or.default(bad, aten.ge.Scalar(indices, classes))
    # Just outside the axis. A larger number would keep the model from OpenVINO, whose integers are inexact.
    outside = _call(indices, aten.scalar_tensor.default, -1 - size, dtype=example.dtype, device=example.device)
    indices = aten.where.self(bad, outside, indices)
    if classes is not None:  # one_hot only compares, so its indices pass through a table.
        indices = aten.index.Tensor(_call(indices, aten.arange.default, size, device=example.device), [indices])
    _set_argument(node, _INDICES[name], indices.node)


def _axis_size(name: str, given: dict[str, Any], tracer: Any) -> Proxy | int:
    if name == "one_hot":  # With a table of one entry, a kernel would not look at the index.
        classes = given["num_classes"]
        return (Proxy(classes, tracer) if isinstance(classes, Node) else classes) + 1
    table = given["weight" if name.startswith("embedding") else "self"]
    if name == "take_along_dim" or not (rank := table.meta["val"].ndim):
        return aten.sym_numel.default(Proxy(table, tracer))
    return aten.sym_size.int(
        Proxy(table, tracer), (min(1, rank - 1) if name in _LOSSES else given.get("dim", 0)) % rank
    )


def _call(beside: Proxy, target: Any, *arguments: Any, **more: Any) -> Proxy:
    """For an operator that may have no tensor among its arguments."""
    return beside.tracer.create_proxy("call_function", target, arguments, more)


def _conditions(node: Node, name: str, given: dict[str, Any]) -> Iterator[tuple[str, Proxy, str]]:
    """An argument, what must hold for it, and that in words."""

    def within(argument: str, low: float, high: float) -> tuple[str, Proxy, str]:
        x = Proxy(given[argument])
        inside = aten.logical_and.default(aten.ge.Scalar(x, low), aten.le.Scalar(x, high))
        return argument, inside, f"the argument {argument} of {name} is from {low} to {high}"

    examples = {key: x.meta.get("val") for key, x in given.items() if isinstance(x, Node)}
    tensors, result = {key for key, x in examples.items() if torch.is_tensor(x)}, node.meta.get("val")
    match name:
        case "binary_cross_entropy":
            yield from (within("self", 0, 1), within("target", 0, 1))
        case "quantile" | "nanquantile" if "q" in tensors:
            yield within("q", 0, 1)
        case "fake_quantize_per_channel_affine" if not examples["zero_point"].is_floating_point():
            yield within("zero_point", given["quant_min"], given["quant_max"])
        case "masked_fill" | "index_fill" if "value" in tensors and _is_integer(result):
            if examples["value"].itemsize > result.itemsize:
                limits = torch.iinfo(result.dtype)
                yield within("value", limits.min or -limits.max, limits.max)  # An unsigned type takes negatives.
        case "floor_divide" | "div" | "remainder" | "fmod" if "other" in tensors and _is_integer(result):
            if result.is_cpu:  # On CUDA, PyTorch does not look.
                yield "other", aten.ne.Scalar(Proxy(given["other"]), 0), "no integer is divided by zero"
        case "one_hot" if given["num_classes"] == -1:
            yield "self", aten.ge.Scalar(Proxy(given["self"]), 0), "no class of one_hot is negative"
        case "max_unpool2d" | "max_unpool3d":
            x = Proxy(given["indices"])
            area = math.prod(Proxy(n, x.tracer) if isinstance(n, Node) else n for n in given["output_size"])
            inside = aten.logical_and.default(aten.ge.Scalar(x, 0), aten.lt.Scalar(x, area))
            yield "indices", inside, f"the indices of {name} are within its output"
        case "embedding_bag":
            offsets = Proxy(given["offsets"])
            count = aten.sym_size.int(Proxy(given["indices"], offsets.tracer), 0)
            ends = aten.cat.default([aten.slice.Tensor(offsets, 0, 1), aten.new_full.default(offsets, [1], count)])
            from_zero = aten.eq.Scalar(aten.slice.Tensor(offsets, 0, 0, 1), 0)
            rising = aten.logical_and.default(from_zero, aten.le.Tensor(offsets, ends))
            yield "offsets", rising, "the offsets of embedding_bag rise from 0 to at most its length"


def _keep_assertion(traced: torch.export.ExportedProgram, node: Node, condition: Any, claim: str) -> None:
    """The program's first result rests on it. In a subgraph all do, since some may go unused."""
    graph, output = node.graph, node.graph.output_node()
    results = [x for x in output.all_input_nodes if _has_elements(x.meta.get("val"))]
    if not results:
        raise Unsupported("it asserts on a value, and has no result that the assertion could hold back")
    with graph.inserting_before(node):
        if not (isinstance(condition, Node) and torch.is_tensor(condition.meta["val"])):
            condition = graph.call_function(aten.scalar_tensor.default, (condition,), {"dtype": torch.bool})
        holds = aten.all.default(Proxy(condition))
    with graph.inserting_before(output):
        for x in results[:1] if graph is traced.graph else results:
            output.replace_input_with(x, _provided(x, holds, claim))
    for spec, x in zip(traced.graph_signature.output_specs, traced.graph.output_node().args[0], strict=True):
        spec.arg = replace(spec.arg, name=x.name)


def _provided(x: Node, condition: Proxy, claim: str) -> Node:
    held = x.graph.call_function(PROVIDED, (x, condition.node, claim))
    held.meta["val"] = x.meta["val"]
    return held


def _set_argument(node: Node, argument: str, new: Node) -> None:
    if argument in node.kwargs:
        node.update_kwarg(argument, new)
    else:
        node.update_arg([each.name for each in node.target._schema.arguments].index(argument), new)


def _is_integer(x: torch.Tensor) -> bool:
    return not (x.is_floating_point() or x.is_complex() or x.dtype == torch.bool)


def _has_elements(x: Any) -> bool:
    return torch.is_tensor(x) and all(isinstance(size, torch.SymInt) or size for size in x.shape)
