"""Which knobs are worth the tuner's time for one model."""

from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any

from hotroute.compiler.autotune import ptxas
from hotroute.compiler.autotune.timed import BUDGET, PER_KERNEL
from hotroute.compiler.codegen import writer
from hotroute.compiler.codegen.tactics import TRAITS, tactics
from hotroute.compiler.fusion.lower import Task
from hotroute.compiler.ir.nodes import Const, Graph, Matmul
from hotroute.compiler.ir.target import Target
from hotroute.compiler.link.streams import STREAMS
from hotroute.compiler.numerics import quantize
from hotroute.compiler.numerics.weights import WEIGHTS, is_packable
from hotroute.compiler.passes import layout, masks, rotary, siblings, splitting, upsampling
from hotroute.compiler.pipeline import Observer, Pass, schedule
from hotroute.core.knobs import Knob, Route
from hotroute.core.sizes import product, typical

_SOMETIMES_SLOWER: dict[Pass, Sequence[Knob[Any]]] = {
    quantize.quantize: [quantize.ROUND_RESIDUALS],
    splitting.split_into_norms: [splitting.SPLIT_INTO_NORM],
    masks.skip_hidden_keys: [masks.SKIP_HIDDEN],
    siblings.interleave_gates: [siblings.FUSE_GATES],
    rotary.fuse_rotary: [rotary.FUSE_ROTARY],
    siblings.merge_siblings: [siblings.MERGE_SIBLINGS],
    splitting.split_reductions: [splitting.SPLIT_REDUCTIONS],
    upsampling.fold_upsampling: [upsampling.FOLD_UPSAMPLING],
    layout.arrange_windows: [layout.STACK_ROWS, layout.PAD_CHANNELS],
}
"""The passes whose default is a guess. The other fusions are knobs for finding faults, not speed."""
_BOUND_BY_WEIGHTS = 64
"""Up to about this many rows, a matmul's time is that of reading its weights."""


class _Alternatives(Observer):
    """Finds the values of each pass's knob that give different graphs."""

    def __init__(self) -> None:
        self.space: dict[str, Sequence[Any]] = {}

    def run_pass(self, run: Pass, graph: Graph, route: Route) -> Graph:
        after = run(graph, route)
        for knob in _SOMETIMES_SLOWER.get(run, ()):
            outcomes = {_outline(after): route[knob]}
            for value in knob.values:
                if value != route[knob]:
                    outcomes.setdefault(_outline(run(graph, route.set(knob, value))), value)
            if len(outcomes) > 1:
                self.space[knob.name] = list(outcomes.values())
        return after


def promising(graph: Graph, base: Route, target: Target, timed: bool) -> Mapping[str, Sequence[bool | int | str]]:
    """Knobs that change this model's program, those that promise most for their trials' time first."""
    final, tasks = schedule(graph, base, alternatives := _Alternatives())
    passes = alternatives.space
    space = {name: values for name, values in passes.items() if name == quantize.ROUND_RESIDUALS.name}
    if _is_bound_by_weights(final):
        space[WEIGHTS.name] = [kind for kind in WEIGHTS.values if kind != "fp8" or target.has_fp8]
    if any(_are_independent(*pair) for pair in pairwise(tasks)):
        space[STREAMS.name] = [1, 2, 4]
    if timed:
        space[PER_KERNEL.name] = [False, True]
    space |= passes
    groups = {task.group for task in tasks}
    present = {knob for group in groups for tactic in tactics(group, target, base) for knob in tactic.traits}
    # Timing has already given a feature to each kernel that it suits, but has not seen the whole model without it.
    space |= {knob.name: (knob.default, "off") if timed else knob.values for knob in TRAITS if knob in present}
    if target.hopper:
        space |= {
            knob.name: knob.values for knob in (writer.RELEASE, writer.PREFETCH, writer.PRELOAD, writer.DEPENDENT)
        }
    if timed:  # These compile hundreds of kernels, and once kept would slow every later trial that has a new one.
        space[BUDGET.name] = [value for value in BUDGET.values if value >= base[BUDGET]]
        space[ptxas.SEARCH.name] = [False, True]
    return space


def _is_bound_by_weights(graph: Graph) -> bool:
    """Whether most of its weights could be packed, and are read for only a few rows."""
    layers = [node for node in graph.nodes if isinstance(node, Matmul) and isinstance(node.args[1], Const)]
    bound = [node for node in layers if is_packable(node) and typical(product(node.shape[:-1])) <= _BOUND_BY_WEIGHTS]
    light, every = (sum(typical(node.args[1].size) for node in nodes) for nodes in (bound, layers))
    return 2 * light > every


def _are_independent(first: Task, second: Task) -> bool:
    return not any(first.tensors[store.operand] in second.tensors for store in first.group.stores)


def _outline(graph: Graph) -> tuple[object, ...]:
    return tuple((type(node), node.shape) for node in graph.nodes)
