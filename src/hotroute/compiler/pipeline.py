"""The passes, in order."""

from collections.abc import Callable, Iterable, Sequence
from typing import TypeAlias

from hotroute.compiler.fusion.cluster import Cluster
from hotroute.compiler.fusion.fuse import fuse
from hotroute.compiler.fusion.lower import Task, lower
from hotroute.compiler.fusion.storage import absorb_roundings
from hotroute.compiler.ir import nodes as ir
from hotroute.compiler.ir.annotations import Annotation
from hotroute.compiler.ir.nodes import Graph, Node
from hotroute.compiler.ir.patterns import under_views
from hotroute.compiler.numerics.divisors import widen_divisors
from hotroute.compiler.numerics.quantize import quantize
from hotroute.compiler.numerics.rounding import place_roundings
from hotroute.compiler.numerics.underflow import may_underflow
from hotroute.compiler.numerics.weights import pack_weights
from hotroute.compiler.passes.attention import expand_softmax, match_attention
from hotroute.compiler.passes.custom import store_custom_inputs
from hotroute.compiler.passes.layout import arrange_windows, sink_transposes, trim_windows
from hotroute.compiler.passes.masks import skip_hidden_keys
from hotroute.compiler.passes.moments import split_pixel_sums
from hotroute.compiler.passes.rotary import fuse_rotary
from hotroute.compiler.passes.siblings import interleave_gates, merge_siblings
from hotroute.compiler.passes.simplify import simplify
from hotroute.compiler.passes.splitting import split_into_norms, split_reductions
from hotroute.compiler.passes.updates import prepare_caches
from hotroute.compiler.passes.upsampling import fold_upsampling
from hotroute.core.knobs import Route
from hotroute.core.tensors import FLOAT16, FLOAT32

Pass: TypeAlias = Callable[[Graph, Route], Graph]

PASSES: tuple[Pass, ...] = (
    prepare_caches,
    simplify,
    match_attention,
    skip_hidden_keys,
    expand_softmax,
    fuse_rotary,
    trim_windows,
    sink_transposes,
    simplify,
    fold_upsampling,
    arrange_windows,
    interleave_gates,
    merge_siblings,
    widen_divisors,
    quantize,
    pack_weights,
    split_into_norms,
    split_pixel_sums,
    split_reductions,
    store_custom_inputs,
    place_roundings,
)


class Observer:
    """Sees each stage of a compilation, for a caller that overrides these."""

    def run_pass(self, run: Pass, graph: Graph, route: Route) -> Graph:
        return run(graph, route)

    def fused(self, graph: Graph, clusters: Sequence[Cluster]) -> None:
        """There is a cluster for each task, in the same order."""


def schedule(graph: Graph, route: Route, observer: Observer | None = None) -> tuple[Graph, list[Task]]:
    """The work of the graph's kernels, in the order that it is done, and the final graph, whose nodes they name."""
    observer = observer or Observer()
    for run in PASSES:
        graph = observer.run_pass(run, graph, route)
    graph, storage = absorb_roundings(graph)
    tasks = lower(graph, fuse(graph, route, storage), storage)
    observer.fused(graph, list(tasks))
    return graph, list(tasks.values())


def record_assumptions(report: dict[str, list[str]], graph: Graph, tasks: Sequence[Task]) -> None:
    """Adds what one program assumes of float16 to a plan's report."""
    operands = (pair for task in tasks for pair in zip(task.tensors, task.group.operands, strict=True))
    rounded = {tensor for tensor, operand in operands if operand.dtype == FLOAT16 and tensor.dtype == FLOAT32}
    rounded.update(arg for node in graph.nodes if getattr(node, "precision", "") == "fp16" for arg in node.args[:3])
    found = {"assumed": _assumed_to_fit(graph, rounded), "may_underflow": may_underflow(graph, rounded)}
    for key, names in found.items():
        report[key] = list(dict.fromkeys((*report.get(key, ()), *names)))


def _assumed_to_fit(graph: Graph, rounded: Iterable[object]) -> list[str]:
    """The inputs and ONNX nodes whose values are rounded to float16 with no proof or sample that they fit."""
    sources = {under_views(tensor) for tensor in rounded if isinstance(tensor, Node)}
    assumed = (node for node in graph.nodes if node in sources and graph.annotations.get(node, Annotation()).assumed)
    return list(dict.fromkeys(name for node in assumed for name in _labels(node)))


def _labels(node: Node) -> Sequence[str]:
    while not node.origins and node.args:
        node = node.args[0]
    return [node.name] if isinstance(node, ir.Input) and not node.origins else node.origins
