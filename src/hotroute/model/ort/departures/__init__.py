"""Rewrites the nodes that ONNX Runtime's CPU provider computes otherwise than ONNX defines them.

Every session loads the rewritten model. Its tensors keep their names, and nothing outside the session sees it.
"""

from collections.abc import Callable

import onnx

from hotroute.core.errors import Error
from hotroute.core.layer_rules import node_name
from hotroute.model import Model
from hotroute.model.editing import set_nodes
from hotroute.model.inlining import inlined
from hotroute.model.ort.dataflow import all_nodes
from hotroute.model.ort.departures import extremes, integers, masked_pools, pools, resize, simple
from hotroute.model.ort.departures.opsets import with_arithmetic, with_kernels
from hotroute.model.ort.departures.scope import Prober, Scope
from hotroute.model.ort.departures.writer import Writer
from hotroute.model.wiring import domain_of

REWRITES: dict[str, Callable[[Writer], str | None]] = {
    "Bernoulli": simple.bernoulli,
    "Clip": simple.clip,
    "Dropout": simple.dropout,
    "OneHot": simple.one_hot,
    "Slice": simple.backward_slice,
    **dict.fromkeys(("AveragePool", "LpPool"), pools.dilated),
    **dict.fromkeys(("GlobalMaxPool", "MaxPool"), masked_pools.maximum),
    **dict.fromkeys(("Resize", "Upsample"), resize.same_size),
    **dict.fromkeys(("ReduceMax", "ReduceMin"), extremes.keeping_nan),
    **dict.fromkeys(("ReduceL1", "ReduceMean", "ReduceSum", "ReduceSumSquare"), integers.total),
    "Einsum": integers.einsum,
    "Pow": integers.power,
    "ReduceProd": integers.product,
}
"""Each writes what replaces a node and returns its first output, or returns None where the departure cannot occur."""


def conforming(model: Model, prober: Prober) -> Model:
    """`model` itself if no node needs a rewrite. Raises `Error`, naming the node, if one cannot have it."""
    if any(node.op_type in REWRITES for node in all_nodes(model.proto)):
        rewritten = with_arithmetic(Model(inlined(model.proto), model.weights))
        if _rewrite(Scope.of(rewritten, lambda probe: prober(with_kernels(probe)))):
            model = rewritten
    return with_kernels(model)


def _rewrite(top: Scope) -> bool:
    """All is decided before the first graph is changed, since types are found only when they are asked for."""
    changes = [(scope.graph, found) for scope in top.innermost_first() if (found := _replacements(scope))]
    for graph, found in changes:
        set_nodes(graph, (new for place, node in enumerate(graph.node) for new in found.get(place, [node])))
    return bool(changes)


def _replacements(scope: Scope) -> dict[int, list[onnx.NodeProto]]:
    found = {}
    for place, node in enumerate(scope.graph.node):
        if node.op_type in REWRITES and not domain_of(node.domain) and node.input and node.output:
            name = node_name(node.name, node.op_type, place)
            writer = Writer(node, name, scope)
            try:
                if result := REWRITES[node.op_type](writer):
                    found[place] = writer.finished(result)
            except Error as error:
                raise Error(f"Node {name!r} ({node.op_type}) cannot run on the CPU: {error}") from error
    return found
