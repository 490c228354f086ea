"""Lets attention skip the keys that a mask hides, whatever made the mask: a window, padding or a constant.

How many keys are hidden at each end of a row is worked out by ordinary nodes, which the layers share. They fold if
the mask is a constant.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from typing import TypeGuard

import numpy as np

from hotroute.compiler.ir import nodes as ir
from hotroute.compiler.ir import ops
from hotroute.compiler.ir.evaluate import compact
from hotroute.compiler.ir.nodes import MARGIN_ROWS, Graph, Node
from hotroute.compiler.ir.patterns import is_map, is_opaque, literal, scoring_steps
from hotroute.compiler.passes.attention import hiding_offset
from hotroute.core.knobs import Route, switch
from hotroute.core.sizes import ceil_div, leaves, typical
from hotroute.core.tensors import BOOL, FLOAT32, INT32, INT64, is_float

SKIP_HIDDEN = switch("attention.skip", True, "Skip the blocks of keys that a window, padding or any other mask hides.")

_FEWEST_KEYS = 512
_FEWEST_SHARERS = 4
"""Of heads that have one mask. With fewer, searching it takes as long as that could save."""


def skip_hidden_keys(graph: Graph, route: Route) -> Graph:
    if not route[SKIP_HIDDEN] or not any(map(_is_long, graph.nodes)):
        return graph
    offsets_of, margins_of = _Offsets(), cache(_margins)

    def with_margins(node: Node, _: Node) -> Node | None:
        if not _is_long(node) or node.causal is not None:
            return None
        steps = scoring_steps(logits.args[0] if isinstance(logits := node.args[3], ir.Reshape) else logits)
        offsets = offsets_of(steps)
        if not (margins := offsets and margins_of(offsets, max(hiding_offset(step.dtype) for step in steps))):
            return None
        return replace(node, args=(*node.args, *(ops.reshape(x, (*node.shape[:-1], 1)) for x in margins)))

    graph = graph.rewrite(with_margins)
    logits = (node.args[3] for node in graph.nodes if _is_long(node))
    pointwise = ir.ancestors(logits, lambda node: not isinstance(node, (ir.Map, *ir.VIEWS)))
    masks = {arg for node in pointwise for arg in node.args}
    return graph.rewrite(lambda node, _: _as_band(node) if isinstance(node, ir.Const) and node in masks else None)


def _is_long(node: Node) -> TypeGuard[ir.Attention]:
    """Whether it is attention over many keys. With few queries, the keys are split among programs instead."""
    if not isinstance(node, ir.Attention):
        return False
    rows, keys = map(typical, node.args[3].shape[-2:])
    return _FEWEST_KEYS <= keys < 4 * rows


class _Offsets:
    """Finds what a mask adds to the scores, in float32. Layers that have one mask get one node."""

    def __init__(self) -> None:
        self._apply, self._cast, self._zero = cache(ops.apply), cache(ops.cast), ops.const(0, FLOAT32)

    def __call__(self, steps: Sequence[Node]) -> Node | None:
        """None if nothing is added, or if a step could make the scores outweigh what is."""
        found: dict[Node, Node] = {}
        for node in steps:
            args = [found.get(arg) or (self._cast(arg, FLOAT32) if is_float(arg.dtype) else arg) for arg in node.args]
            added = [arg for arg in args if arg is not self._zero]
            if isinstance(node, ir.Scores) or (args[0] is self._zero and _only_scales(node)):
                found[node] = self._zero
            elif is_map(node, "add", "cast") and is_float(node.dtype) and len(added) == 1:
                found[node] = added[0]
            elif isinstance(node, ir.Map) and node.op in ("add", "sub", "max", "where") and added:
                found[node] = self._apply(node.op, *args)
            else:
                return None
        return found[steps[-1]] if steps and found[steps[-1]] is not self._zero else None


def _only_scales(node: Node) -> bool:
    """Its first argument, as a soft cap does."""
    keeps = isinstance(node, ir.Reshape) or (is_map(node, "cast", "tanh") and is_float(node.dtype))
    return keeps or (is_map(node, "mul", "div") and literal(node.args[1]) is not None)


def _margins(offsets: Node, hiding: float) -> tuple[Node, Node] | None:
    """A key is hidden only by comparison with the others of its row. If a mask hides them all, none is skipped."""
    last, varying, shared = offsets.rank - 1, _varying_axes(offsets), offsets
    for axis in set(range(last)) - varying:
        shared = ops.narrow(shared, axis, 0, 1)
    if last not in varying or typical(shared.size) * _FEWEST_SHARERS > typical(offsets.size):
        return None
    top = ops.reduce("max", shared, [last])
    # Below a very negative top, the gap must also be too wide for any rounding to close.
    hidden = ops.apply("lt", shared, ops.apply("add", ops.apply("sub", top, ops.apply("abs", top)), hiding))
    keys = offsets.shape[last]
    (place,) = ir.axes((keys,))
    before, after = (
        ops.reduce("min", ops.apply("where", hidden, ir.identity("min", INT32), ops.iota((keys,), x, INT32)), [last])
        for x in (place, keys - 1 - place)
    )
    if literal(before) == literal(after) == 0:
        return None
    shape = (*offsets.shape[:last], 1)
    return ops.broadcast(_least_of_each_block(before), shape), ops.broadcast(_least_of_each_block(after), shape)


def _least_of_each_block(margin: Node) -> Node:
    *batch, rows, _ = margin.shape
    if rows == 1:
        return margin
    blocks, none = ceil_div(rows, MARGIN_ROWS), (0,) * len(batch)
    padded = ops.pad(margin, (*none, 0, 0), (*none, blocks * MARGIN_ROWS - rows, 0), ir.identity("min", INT32))
    least = ops.reduce("min", ops.reshape(padded, (*batch, blocks, MARGIN_ROWS)), [margin.rank - 1])
    *heads, row, _ = ir.axes(margin.shape)
    return ops.view(least, margin.shape, (*heads, row // MARGIN_ROWS, 0))


def _varying_axes(root: Node) -> set[int]:
    """Those along which it is not known to be a broadcast."""
    found: dict[Node, set[int]] = {}

    def of(node: Node) -> set[int]:
        shape = compact(node.value).shape if isinstance(node, ir.Const) else node.shape
        return found.get(node, {axis for axis, size in enumerate(shape) if size != 1})

    for node in ir.ancestors([root], lambda node: not isinstance(node, ir.Map | ir.View | ir.Iota)):
        if isinstance(node, ir.Map):
            found[node] = set().union(*map(of, node.args))
            continue
        if isinstance(node, ir.View):
            index = [i for axis, i in enumerate(node.index) if node.fill is not None or axis in of(node.args[0])]
        else:
            index = [getattr(node, "value", 0)]
        used = {leaf for i in index for leaf in leaves(i)}
        found[node] = {axis for axis, i in enumerate(ir.axes(node.shape)) if leaves(i) & used}
    return of(root)


def _as_band(mask: ir.Const) -> Node | None:
    """A matrix with one value in a band of diagonals and another outside it, as a test of positions."""
    if is_opaque(mask) or mask.rank < 2 or min((values := compact(mask.value)).shape[-2:]) < MARGIN_ROWS:
        return None
    bits, corner = values.view(f"u{values.itemsize}"), (0,) * (mask.rank - 2)
    first = bits[corner]
    diagonals = np.concatenate([first[:0:-1, 0], first[0]])
    edges = np.flatnonzero(diagonals[1:] != diagonals[:-1]) + 1
    if not (len(edges) == 1 or (len(edges) == 2 and diagonals[0] == diagonals[-1])):
        return None
    if not (np.array_equal(first[1:, 1:], first[:-1, :-1]) and (bits == first).all()):
        return None
    *_, row, column = ir.axes(mask.shape)
    diagonal = ir.Iota(mask.shape, INT64, (), column - row + len(first) - 1)
    inside = ops.apply("le", int(edges[0]), diagonal)
    if len(edges) == 2:
        inside = ops.apply("and", inside, ops.apply("lt", diagonal, int(edges[1])))
    outer, inner = (ops.const(value) for value in diagonals[[0, edges[0]]].view(mask.dtype))
    if mask.dtype == BOOL:
        return inside if inner.value else ops.apply("not", inside)
    return ops.apply("where", inside, inner, outer)
