"""Chooses how tensors lie in memory.

Every buffer is row-major in its node's shape, so a layout is a transpose. The importer puts one on each side of
a convolution; moving them down the graph makes neighbours cancel, which leaves whole networks channels-last.
"""

import math
from dataclasses import replace

import numpy as np

from hotroute.compiler.ir import nodes as ir
from hotroute.compiler.ir import ops
from hotroute.compiler.ir.nodes import Graph, Node
from hotroute.compiler.ir.patterns import Windows, repeats, slides
from hotroute.core.knobs import Route, switch
from hotroute.core.sizes import flatten, maximum, minimum, product, round_up, substitute, typical, unflatten
from hotroute.core.tensors import DType

CHANNELS_LAST = switch("layout.channels_last", True, "Keep images channels-last, also between convolutions.")
PAD_CHANNELS = switch(
    "layout.pad_channels", True, "Pad an image with few channels, so that a convolution can read 16 bytes at a time."
)
STACK_ROWS = switch(
    "layout.stack_rows", True, "Before a tall, strided filter, store such an image with a window's rows as channels."
)

_VECTOR = 8
"""Half-precision elements in one 16-byte load."""


def sink_transposes(graph: Graph, route: Route) -> Graph:
    flattened: set[Node] = set()

    def rule(node: Node, original: Node) -> Node | None:
        if not flattened.isdisjoint(node.args) and isinstance(node, ir.Map | ir.Reduce):
            unflattened = _before_flattening(node, flattened)
        elif (sunk := _sunk(node)) or not any(_reduces_joined_axes(user, node) for user in graph.users[original]):
            return sunk
        else:
            unflattened = _split_only(node)
        if unflattened is None:
            return None
        result = ops.reshape(_sunk(unflattened) or unflattened, node.shape)
        flattened.update([result] if isinstance(node, ir.Reshape | ir.Map) and isinstance(result, ir.Reshape) else [])
        return result

    return graph.rewrite(rule) if route[CHANNELS_LAST] else graph


def _reduces_joined_axes(user: Node | None, node: Node) -> bool:
    """A layer norm does not: its one axis passes through the reshape whole."""
    if not isinstance(user, ir.Reduce) or not node.args:
        return False
    return user.over != (node.rank - 1,) or node.shape[-1:] != node.args[0].shape[-1:]


def _split_only(node: Node) -> Node | None:
    """A reshape of a transpose, short of joining axes: a group norm joins channels with pixels, which lie apart."""
    if not isinstance(node, ir.Reshape) or not isinstance(moved := node.args[0], ir.Transpose):
        return None
    pending, shape = list(moved.shape), []
    for size in node.shape:
        while size != 1 and pending:
            taken = size if typical(size) < typical(pending[0]) else pending[0]
            if taken == 0 or size // taken * taken != size or pending[0] // taken * taken != pending[0]:
                return None
            shape.append(taken)
            size, pending[0] = size // taken, pending[0] // taken
            pending = pending[pending[0] == 1 :]
    return ir.Reshape(tuple(shape), node.dtype, (moved,)) if product(shape) == node.size else None


def _before_flattening(node: ir.Map | ir.Reduce, flattened: set[Node]) -> Node | None:
    """`node`, on the tensor that its argument is a flattening of."""
    fine = next(arg.args[0] for arg in node.args if arg in flattened)
    coarse, owners = node.args[0].shape, list[int]()
    for axis, size in enumerate(coarse):
        start = len(owners)
        while product(fine.shape[start : len(owners)]) != size:
            owners.append(axis)
    if isinstance(node, ir.Reduce):
        return ops.reduce(node.op, fine, [axis for axis, owner in enumerate(owners) if owner in node.over])
    place = ir.at(coarse, unflatten(flatten(ir.axes(fine.shape), fine.shape), coarse))
    args = [
        ops.view(arg.args[0], fine.shape, tuple(substitute(i, place) for i in arg.index), arg.fill)
        if isinstance(arg, ir.View)
        else ops.reshape(arg, fine.shape)
        for arg in node.args
    ]
    return ops.cast(args[0], node.dtype) if node.op == "cast" else ops.apply(node.op, *args)


def _sunk(node: Node) -> Node | None:
    if isinstance(node, ir.Transpose):
        return ops.transpose(node.args[0], node.perm)
    moved = [a for a in node.args if isinstance(a, ir.Transpose) and not (len(node.args) > 1 and repeats(a.args[0]))]
    if not moved:
        return None
    if isinstance(node, ir.Reshape):
        return _reshaped_first(node, moved[0])
    perm = moved[0].perm
    back = [int(axis) for axis in np.argsort(perm)]
    match node:
        case ir.Map(op="cast"):
            inner = ops.cast(moved[0].args[0], node.dtype)
        case ir.Map():
            inner = ops.apply(node.op, *(_transposed(arg, back) for arg in node.args))
        case ir.Concat():
            inner = ops.concat([_transposed(arg, back) for arg in node.args], perm[node.axis])
        case ir.Reduce():
            inner = ops.reduce(node.op, moved[0].args[0], [perm[axis] for axis in node.over])
        case ir.View() if node.rank == len(perm) and not slides(node):
            over_source = ops.view(moved[0].args[0], node.shape, tuple(node.index[a] for a in back), node.fill)
            inner = _transposed(over_source, back)
        case _:
            return None
    return ops.transpose(inner, perm)


def _reshaped_first(node: ir.Reshape, moved: ir.Transpose) -> Node | None:
    """The reshape ahead of the transpose, if each run of axes that it joins or splits lies together in the source."""
    (source,) = moved.args
    real = [axis for axis, size in enumerate(source.shape) if size != 1]
    pending = [axis for axis in moved.perm if axis in real]
    runs: list[tuple[int, range]] = []  # where each starts among the real axes, and the axes that it becomes
    end = 0
    while pending:
        start, taken = end, [pending.pop(0)]
        while (have := product(source.shape[a] for a in taken)) != (want := product(node.shape[start:end])):
            if typical(want) <= typical(have) and end < node.rank:
                end += 1
            elif pending and real.index(pending[0]) == real.index(taken[-1]) + 1:
                taken.append(pending.pop(0))
            else:
                return None
        runs.append((real.index(taken[0]), range(start, end)))
    order = [axis for _, axes in sorted(runs, key=lambda run: run[0]) for axis in axes] + list(range(end, node.rank))
    # Where an axis of size 1 stands makes no difference to memory, so it keeps its place and forces no transpose.
    moving = iter(axis for axis in order if node.shape[axis] != 1)
    order = [axis if size == 1 else next(moving) for axis, size in enumerate(node.shape)]
    inner = ops.reshape(source, tuple(node.shape[axis] for axis in order))
    return ops.transpose(inner, [order.index(axis) for axis in range(node.rank)])


def _transposed(node: Node, perm: list[int]) -> Node:
    """A transpose, folded into `node` if that is a view."""
    if not isinstance(node, ir.View):
        return ops.transpose(node, perm)
    shape = tuple(node.shape[axis] for axis in perm)
    position = ir.at(node.shape, tuple(ir.axes(shape)[perm.index(axis)] for axis in range(node.rank)))
    return ops.view(node.args[0], shape, tuple(substitute(i, position) for i in node.index), node.fill)


def trim_windows(graph: Graph, route: Route) -> Graph:
    """Drops the taps of a pooling window that always fall beyond the image, where they add nothing."""

    def rule(node: Node, _: Node) -> Node | None:
        view = node.args[0] if isinstance(node, ir.Reduce) else None
        if (
            not isinstance(node, ir.Reduce)
            or not isinstance(view, ir.View)
            or view.fill != ir.identity(node.op, node.dtype)
        ):
            return None
        trimmed: Node = view
        for axis in node.over:
            for index, size in zip(view.index, view.args[0].shape, strict=True):
                others = index - ir.axes(view.shape)[axis]
                if isinstance(others, int):
                    trimmed = ops.narrow(trimmed, axis, 0, minimum(view.shape[axis], maximum(size - others, 1)))
        return None if trimmed is view else ops.reduce(node.op, trimmed, node.over)

    return graph.rewrite(rule)


def arrange_windows(graph: Graph, route: Route) -> Graph:
    """Gives each convolution an input whose channels are contiguous in memory."""
    copies: dict[Node, Node] = {}

    def rule(node: Node, _: Node) -> Node | None:
        if route[PAD_CHANNELS] and isinstance(node, ir.Matmul) and (padded := _with_padded_channels(node, route)):
            return padded
        source = node.args[0] if slides(node) else None
        is_transposed = isinstance(source, ir.Transpose) and source.perm[-1] != source.rank - 1
        if source and route[CHANNELS_LAST] and (is_transposed or repeats(source)):  # TMA cannot repeat pixels
            copy = copies.setdefault(source, ir.Stored(source.shape, source.dtype, (source,)))
            return ir.with_args(node, [copy])
        return None

    return graph.rewrite(rule)


def _with_padded_channels(conv: ir.Matmul, route: Route) -> Node | None:
    """Stores the image with its border and with spare channels, which makes each window's rows aligned runs."""
    rows, weight = conv.args
    view = rows.args[0] if isinstance(rows, ir.Reshape) else rows
    windows = Windows.of(view)
    if (
        windows is None
        or not slides(view)
        or not isinstance(view, ir.View)
        or view.fill not in (None, 0)
        or weight.rank != 2
    ):
        return None
    channels, width = view.shape[-1], windows.kernel[-1]
    if not isinstance(channels, int) or not isinstance(width, int) or channels % _VECTOR == 0:
        return None
    if rows.shape[:-1] != view.shape[: len(windows.out) + 1] or not isinstance(weight, ir.Const):
        return None
    source = windows.source.args[0] if isinstance(windows.source, ir.Stored) else windows.source
    filters = ops.reshape(ops.transpose(weight, (1, 0)), (weight.shape[1], *windows.kernel, channels))
    windows = replace(windows, source=source)
    is_tall = len(windows.kernel) == 2 and windows.kernel[0] in range(_VECTOR // 2 + 1, _VECTOR + 1)
    if route[STACK_ROWS] and is_tall and windows.strides[0] > 1 and channels <= _VECTOR // 2:
        windows, filters = _with_rows_stacked(windows, filters)
    return _over_padded_image(windows, filters, conv.dtype)


def _with_rows_stacked(windows: Windows, filters: Node) -> tuple[Windows, Node]:
    """The same convolution with a filter one row high. Copying a window takes time for each row, however short."""
    (batch, _, width, channels), (height, taps) = windows.source.shape, windows.kernel
    n, row, column, channel, tap = ir.axes(shape := (batch, windows.out[0], width, channels, height))
    place = row * windows.strides[0] + tap * windows.dilations[0] - windows.before[0]

    def joined(x: Node) -> Node:
        padded = ops.pad(x, (0,) * x.rank, (0, 0, 0, 0, _VECTOR - height))
        return ops.reshape(padded, (*x.shape[:3], channels * _VECTOR))

    image = joined(ops.view(windows.source, shape, (n, place, column, channel), 0))
    flat = ops.reshape(ops.transpose(filters, (0, 2, 3, 1)), (filters.shape[0], 1, taps, channels, height))
    strides, dilations, before = (1, windows.strides[1]), (1, windows.dilations[1]), (0, windows.before[1])
    stacked = replace(windows, source=image, kernel=(1, taps), strides=strides, dilations=dilations, before=before)
    return stacked, joined(flat)


def _over_padded_image(windows: Windows, filters: Node, dtype: DType) -> Node:
    source, kernel = windows.source, windows.kernel
    channels, width = typical(filters.shape[-1]), typical(kernel[-1])
    step = _VECTOR // math.gcd(_VECTOR, windows.strides[-1]) if windows.dilations[-1] == 1 else _VECTOR
    depth = -(-channels // step) * step
    run = _VECTOR // math.gcd(_VECTOR, depth)
    reach = zip(windows.out, windows.strides, kernel, windows.dilations, strict=True)
    *space, last = ((out - 1) * stride + (taps - 1) * dilation + 1 for out, stride, taps, dilation in reach)
    shape = (source.shape[0], *space, round_up(last, run), depth)
    index = tuple(i - before for i, before in zip(ir.axes(shape), (0, *windows.before, 0), strict=True))
    image = ir.Stored(shape, dtype, (ops.view(source, shape, index, 0),))

    none = (0,) * len(kernel)
    patches = ops.windows(image, kernel, windows.out, windows.strides, windows.dilations, none, 0)
    # Spare taps make each row of a window a whole number of vectors. They must read zeros, and not the next pixels:
    # a weight of zero would turn a NaN or an infinity beside the window into a NaN in it.
    spare = round_up(width, run) - width
    patches = ops.pad(patches, (0,) * patches.rank, (*(0,) * (patches.rank - 2), spare, 0))
    return ops.convolve(patches, ops.pad(filters, (0, *none, 0), (*none, spare, depth - channels)))
