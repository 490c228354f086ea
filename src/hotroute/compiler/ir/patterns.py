"""Questions that several passes ask of nodes."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from hotroute.compiler.ir import nodes as ir
from hotroute.compiler.ir import ops
from hotroute.compiler.ir.evaluate import compact
from hotroute.compiler.ir.nodes import Node
from hotroute.core.sizes import Index, Shape, Size, leaves, substitute, typical
from hotroute.core.tensors import Array, is_float

NEVER_NEGATIVE = ("abs", "exp", "sigmoid", "cosh", "acos")


def is_map(node: Node, *names: str) -> bool:
    return isinstance(node, ir.Map) and node.op in names


def constant(node: Node) -> Array | None:
    """The value of a constant, also when it is broadcast to symbolic sizes. Broadcast axes have size 1."""
    if isinstance(node, ir.Const):
        return compact(node.value)
    if isinstance(node, ir.View) and node.fill is None and isinstance(node.args[0], ir.Const):
        used = {leaf for i in node.index for leaf in leaves(i)}
        shape = tuple(n if leaves(i) & used else 1 for n, i in zip(node.shape, ir.axes(node.shape), strict=True))
        folded = ops.view(node.args[0], shape, node.index)
        return compact(folded.value) if isinstance(folded, ir.Const) else None
    return None


def only_moves(node: Node) -> bool:
    """Whether `node` is a view whose elements are all its argument's, or padding that any float type holds."""
    return isinstance(node, ir.VIEWS) and getattr(node, "fill", None) in (None, 0, math.inf, -math.inf)


def under_views(node: Node) -> Node:
    """The tensor whose elements `node` only moves."""
    while only_moves(node):
        node = node.args[0]
    return node


def is_opaque(node: Node) -> bool:
    """Whether `node` is an opaque parameter, or a view of one."""
    while isinstance(node, ir.VIEWS):
        node = node.args[0]
    return isinstance(node, ir.Param) and node.opaque


def literal(node: Node) -> Any:
    """The one value that every element of `node` holds, if a kernel may rely on it; else None.

    A negative zero is never one, since it compares equal to the zeros of masked loads.
    """
    value = None if is_opaque(node) else ops.uniform(node)
    return None if value == 0 and has_negative_zero(node) else value


def has_negative_zero(node: Node) -> bool:
    """Of a constant, or a view of one."""
    source = under_views(node)
    if not isinstance(source, ir.Const) or not is_float(source.dtype):
        return False
    values = compact(source.value)
    return bool(np.signbit(values[values == 0].astype(np.float32)).any())


def is_never_negative(node: Node, depth: int = 8) -> bool:
    """Whether its last few operations show that it has no sign bit set, as with a variance."""
    if (values := constant(node)) is not None:
        return values.size == 1 and not np.signbit(values.astype(np.float64)).any()
    if is_map(node, *NEVER_NEGATIVE) or (is_map(node, "mul") and node.args[0] is node.args[1]):
        return True
    keeps = is_map(node, "add", "mul", "div", "sqrt") or isinstance(node, ir.Reduce | ir.Reshape | ir.Transpose)
    keeps |= isinstance(node, ir.View) and not node.fill
    return bool(depth) and keeps and all(is_never_negative(arg, depth - 1) for arg in node.args)


def with_scalar(node: Node, op: str, value_of: Callable[[Node], Any] = ops.uniform) -> tuple[Node, float] | None:
    """`(x, c)` if `node` is the commutative `op` of a tensor and one number."""
    if is_map(node, op):
        for x, other in (node.args, node.args[::-1]):
            if (value := value_of(other)) is not None:
                return x, value
    return None


def scoring_steps(logits: Node) -> list[Node]:
    """The steps from attention's scores to `logits`, in order, such as the scale and the mask."""
    found: dict[Node, None] = {}
    for node in ir.ancestors([logits], lambda node: not isinstance(node, ir.Map | ir.Reshape | ir.Scores)):
        if isinstance(node, ir.Scores) or any(arg in found for arg in node.args):
            found[node] = None
    return list(found)


def repeats(node: Node) -> bool:
    """Whether `node` is a view that reads elements more than once."""
    return isinstance(node, ir.View) and typical(node.size) > typical(node.args[0].size) and not _only_pads(node)


def _only_pads(node: ir.View) -> bool:
    own = ir.axes(node.shape)
    same_rank = len(own) == len(node.index)
    return same_rank and node.fill is not None and all(_is_size(i - a) for i, a in zip(node.index, own, strict=True))


def _is_size(value: Size) -> bool:
    return not any(isinstance(leaf, Index) for leaf in leaves(value))


def slides(node: Node) -> bool:
    """Whether `node` is a view of sliding windows."""
    return isinstance(node, ir.View) and any(sum(isinstance(leaf, Index) for leaf in leaves(i)) > 1 for i in node.index)


@dataclass(frozen=True)
class Windows:
    """The arguments of the `ops.windows` call that made a view."""

    source: Node
    kernel: Shape
    out: Shape
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    before: Shape

    @staticmethod
    def of(node: Node) -> "Windows | None":
        if not isinstance(node, ir.View) or node.rank != 2 * len(node.index) - 2 or node.rank < 4:
            return None
        rank = len(node.index) - 2

        def position(axis: int, moved: int | None) -> Size:
            point = tuple(int(a == moved) for a in range(node.rank))
            return substitute(node.index[1 + axis], ir.at(node.shape, point))

        before = tuple(-position(axis, None) for axis in range(rank))
        steps = [position(a, 1 + part * rank + a) + before[a] or 1 for part in (0, 1) for a in range(rank)]
        whole = tuple(step for step in steps if isinstance(step, int) and step > 0)
        (source,) = node.args
        if len(whole) < len(steps) or (node.shape[0], node.shape[-1]) != (source.shape[0], source.shape[-1]):
            return None
        kernel, out = node.shape[1 + rank : -1], node.shape[1 : 1 + rank]
        i = ir.axes(node.shape)
        space = (i[1 + a] * whole[a] + i[1 + rank + a] * whole[rank + a] - before[a] for a in range(rank))
        if node.index != (i[0], *space, i[-1]):
            return None
        return Windows(source, kernel, out, whole[:rank], whole[rank:], before)


def is_two_of_four(weight: Array) -> bool:
    """Whether each column of a matrix has at most two nonzeros in every aligned run of four, in tensor-core sizes."""
    if weight.ndim != 2 or any(size % 16 for size in weight.shape) or 0 in (*weight.shape, *weight.strides):
        return False
    # A dense weight is turned away by its first rows.
    if not all(((part != 0).reshape(-1, 4, weight.shape[1]).sum(1) <= 2).all() for part in (weight[:4], weight)):
        return False
    return bool((weight != 0).sum() > weight.size // 4)  # Zeros that wait for a refit were not pruned.
