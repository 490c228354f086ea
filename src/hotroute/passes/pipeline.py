"""The passes, in order."""

import dataclasses
from collections.abc import Callable
from typing import TypeAlias

from hotroute.core.knobs import Route
from hotroute.core.tensors import FLOAT16, FLOAT32, DType, TensorSpec
from hotroute.ir import nodes as ir
from hotroute.ir import ops
from hotroute.ir.nodes import Graph, Node
from hotroute.passes.attention import expand_softmax, match_attention
from hotroute.passes.custom import store_custom_inputs
from hotroute.passes.fuse import fuse
from hotroute.passes.layout import arrange_windows, sink_transposes, trim_windows
from hotroute.passes.lower import Task, lower
from hotroute.passes.precision import Types
from hotroute.passes.quantize import quantize
from hotroute.passes.rotary import fuse_rotary
from hotroute.passes.siblings import interleave_gates, merge_siblings
from hotroute.passes.simplify import simplify
from hotroute.passes.splitting import split_into_norms, split_reductions

Pass: TypeAlias = Callable[[Graph, Route], Graph]
Around: TypeAlias = Callable[[Pass, Graph, Route], Graph]
"""Runs one pass, for a caller that watches it or changes what it sees."""

PASSES: tuple[Pass, ...] = (
    simplify,
    match_attention,
    expand_softmax,
    fuse_rotary,
    trim_windows,
    sink_transposes,
    simplify,
    arrange_windows,
    interleave_gates,
    merge_siblings,
    quantize,
    split_into_norms,
    split_reductions,
    store_custom_inputs,
)


def optimise(graph: Graph, route: Route, around: Around = lambda run, graph, route: run(graph, route)) -> Graph:
    for run in PASSES:
        graph = around(run, graph, route)
    return graph


def tasks_of(graph: Graph, route: Route) -> list[Task]:
    """The work of an optimised graph's kernels, in the order that it is done."""
    return lower(graph, fuse(graph, route), Types(graph, route))


def schedule(graph: Graph, route: Route) -> tuple[Graph, list[Task]]:
    graph = optimise(graph, route)
    return graph, tasks_of(graph, route)


def with_interface(graph: Graph, half: bool) -> Graph:
    """Gives each output a buffer of its own, and with `half` makes float32 inputs and outputs float16."""

    def outer(dtype: DType) -> DType:
        return FLOAT16 if half and dtype == FLOAT32 else dtype

    def rule(node: Node, _: Node) -> Node | None:
        if isinstance(node, ir.Input):
            return ops.cast(dataclasses.replace(node, dtype=outer(node.dtype), origins=[]), node.dtype)
        return None

    graph = graph.rewrite(rule) if half else graph
    inputs: list[TensorSpec] = [dataclasses.replace(spec, dtype=outer(spec.dtype)) for spec in graph.inputs]
    outputs = [(name, ir.Stored(x.shape, outer(x.dtype), (x,), exact=True)) for name, x in graph.outputs]
    return Graph(tuple(inputs), tuple(outputs), graph.guards)
