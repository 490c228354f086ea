"""Moves rotary position embedding into the projection that makes the queries, keys and values.

The embedding mixes column j of a head with column j + half. With the weights' columns reordered so that the two
are neighbours, one thread holds both, and the mixing is an ordinary epilogue over the matmul's even and odd columns.
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby

import numpy as np

from hotroute.compiler.ir import nodes as ir
from hotroute.compiler.ir import ops
from hotroute.compiler.ir.evaluate import compact
from hotroute.compiler.ir.nodes import Graph, Node
from hotroute.compiler.ir.patterns import is_map
from hotroute.compiler.passes.siblings import Linear, families
from hotroute.core.knobs import Route, switch
from hotroute.core.sizes import flatten, leaves, product, total

FUSE_ROTARY = switch("fuse.rotary", True, "Apply rotary position embedding inside the Q, K and V projection.")

_HEADS_FIRST = (0, 2, 1, 3)


@dataclass(frozen=True)
class _Heads:
    """A projection split into heads, [batch, heads, length, width], and rotated unless `tables` is None."""

    linear: Linear
    result: Node
    tables: tuple[Node, Node] | None


def fuse_rotary(graph: Graph, route: Route) -> Graph:
    if not route[FUSE_ROTARY]:
        return graph
    merging: dict[Node, list[_Heads]] = {}
    for family in (*families(graph, route), *_packed_families(graph)):
        found = [heads for linear in family if (heads := _heads(linear, graph))]
        shapes = {(h.result.shape[0], *h.result.shape[2:]) for h in found}
        if any(heads.tables for heads in found) and len(shapes) == 1:
            merging |= dict.fromkeys((heads.result for heads in found), found)
    merged: dict[Node, Node] = {}
    inputs: dict[Node, Node] = {}

    def rule(node: Node, original: Node) -> Node | None:
        if isinstance(original, ir.Matmul):
            inputs[original.args[0]] = node.args[0]
        if not (family := merging.get(original)):
            return None
        if family[0].result not in merged:
            merged[family[0].result] = _projection(family, inputs[family[0].linear.matmul.args[0]])
        place = [heads.result for heads in family].index(original)
        first = total(heads.result.shape[1] for heads in family[:place])
        return ops.transpose(ops.narrow(merged[family[0].result], 2, first, node.shape[1]), _HEADS_FIRST)

    return graph.rewrite(rule)


def _packed_families(graph: Graph) -> Iterator[list[Linear]]:
    """The parts of each matmul that makes queries, keys and values side by side, as if each were a matmul."""
    for whole in filter(None, (Linear.of(node, graph) for node in graph.nodes)):
        family, (first, *others) = [], graph.users[whole.result]
        for part in graph.users[first if isinstance(first, ir.Reshape) and not others else whole.result]:
            if not isinstance(part, ir.View) or not (columns := _columns(part, whole.result)):
                break
            start, width = columns
            weight = ops.narrow(whole.weight, 1, start, width)
            assert isinstance(weight, ir.Const)
            family.append(Linear(whole.matmul, weight, whole.biases[start : start + width], part))
        else:
            if len(family) > 1 and all(_heads(linear, graph) for linear in family):
                yield family


def _columns(part: ir.View, whole: Node) -> tuple[int, int] | None:
    """The first and the number of the columns of `whole` that `part` is, however the last axis of either is split."""
    lead, own = whole.rank - 1, ir.axes(part.shape)
    if part.fill is not None or not part.shape[:lead] == part.args[0].shape[:lead] == whole.shape[:lead]:
        return None
    start = flatten(part.index[lead:], part.args[0].shape[lead:]) - flatten(own[lead:], part.shape[lead:])
    width = product(part.shape[lead:])
    in_place = part.index[:lead] == own[:lead]
    return (start, width) if in_place and isinstance(start, int) and isinstance(width, int) else None


def _heads(linear: Linear, graph: Graph) -> _Heads | None:
    split, *others = graph.users[linear.result]
    if others or not isinstance(split, ir.Reshape) or split.rank != 4 or product(split.shape[2:]) != linear.width:
        return None
    x, *others = graph.users[split]
    width = split.shape[3]
    if others or not isinstance(x, ir.Transpose) or x.perm != _HEADS_FIRST or not isinstance(width, int) or width % 16:
        return None
    for straight in graph.users[x]:
        result = graph.users[straight][0] if straight and is_map(straight, "mul") else None
        if straight and result and is_map(result, "add") and len(graph.users[x]) == 3:
            turned = result.args[result.args[0] is straight]
            halves = next((arg for arg in turned.args if _swaps_halves(arg, x)), None)
            if halves and is_map(turned, "mul"):
                tables = straight.args[straight.args[0] is x], turned.args[turned.args[0] is halves]
                private = all(len(graph.users[node]) == 1 for node in (straight, turned, halves))
                if private and all(map(_is_table, tables)):
                    return _Heads(linear, result, tables)
    return _Heads(linear, x, None)


def _swaps_halves(node: Node, x: Node) -> bool:
    """Whether `node` is minus the second half of each head of `x`, and then the first half."""
    if not isinstance(node, ir.Concat) or node.axis != 3 or len(node.args) != 2 or not is_map(node.args[0], "neg"):
        return False
    half = x.shape[3] // 2
    for part, start in ((node.args[0].args[0], half), (node.args[1], 0)):
        wanted = ops.narrow(x, 3, start, half)
        if not isinstance(part, ir.View) or not isinstance(wanted, ir.View):
            return False
        if (part.args, part.shape, part.index) != (wanted.args, wanted.shape, wanted.index):
            return False
    return True


def _is_table(node: Node) -> bool:
    """Whether `node` comes from positions alone, and so from nothing that this pass rewrites."""
    return not any(isinstance(source, ir.Attention) for source in ir.ancestors([node]))


def _projection(family: list[_Heads], x: Node) -> Node:
    """All of the family's heads, as [batch, length, heads, width]."""
    batch, _, length, width = family[0].result.shape
    assert isinstance(width, int)
    half, columns = width // 2, sum(heads.linear.width for heads in family)
    order = np.arange(columns).reshape(-1, 2, half).swapaxes(1, 2).ravel()
    depth, weight = x.shape[-1], ops.concat([heads.linear.weight for heads in family], 1)
    weight = ops.transpose(ops.reshape(weight, (depth, columns // width, 2, half)), (0, 1, 3, 2))
    joined = ops.matmul(x, ops.reshape(weight, (depth, columns)))
    biases = np.concatenate([heads.linear.biases for heads in family])[order]
    lanes = [ops.narrow(joined, x.rank - 1, lane, columns // 2, step=2) for lane in (0, 1)]
    shape = (batch, length, columns // width, half)
    biased = (ops.apply("add", y, ops.derived(biases[lane::2], weight)) for lane, y in enumerate(lanes))
    low, high = (ops.reshape(y, shape) for y in biased)

    def table(which: int, start: int) -> Node:
        """Heads that are not rotated have a cosine of 1 and a sine of 0."""
        tables = (h.tables[which] if h.tables else ops.full(h.result.shape, 1 - which, x.dtype) for h in family)
        return _side_by_side(
            [ops.transpose(ops.narrow(each, 3, start, half), _HEADS_FIRST) for each in _joined(tables)]
        )

    first = ops.apply("sub", ops.apply("mul", low, table(0, 0)), ops.apply("mul", high, table(1, 0)))
    second = ops.apply("add", ops.apply("mul", high, table(0, half)), ops.apply("mul", low, table(1, half)))
    return ops.concat([first, second], 3)


def _joined(tables: Iterable[Node]) -> Iterator[Node]:
    """Neighbours that repeat one table for all their heads, as one broadcast of it."""
    for _, run in groupby(tables, _repeated):
        first, *rest = run
        shape = (first.shape[0], total(table.shape[1] for table in (first, *rest)), *first.shape[2:])
        yield ops.broadcast(ops.narrow(first, 1, 0, 1), shape) if rest else first


def _repeated(table: Node) -> object:
    """What identifies the part that every head has. If they differ, the table itself."""
    if isinstance(table, ir.Const) and (values := compact(table.value)).shape[1] == 1:
        return values.ctypes.data, values.shape, values[:, 0].strides
    if isinstance(table, ir.View) and not any(leaves(i) & leaves(ir.axes(table.shape)[1]) for i in table.index):
        return table.args, table.index, table.fill
    return table


def _side_by_side(parts: Sequence[Node]) -> Node:
    """Not folded, which would copy a constant table for each head."""
    first = parts[0]
    shape = (*first.shape[:2], total(part.shape[2] for part in parts), first.shape[3])
    return ir.Concat(shape, first.dtype, tuple(parts), 2) if len(parts) > 1 else first
