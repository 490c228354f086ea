"""Finds the tensor that each 8-bit layer reads, and how it can be coded in the kernel that makes it."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from hotroute.compiler.ir import nodes as ir
from hotroute.compiler.ir.annotations import Annotation, Channels
from hotroute.compiler.ir.nodes import VIEWS, Graph, Node
from hotroute.compiler.ir.patterns import is_map, literal
from hotroute.compiler.ir.pointwise import OPERATIONS
from hotroute.compiler.numerics.coding import Coding, fixed_coding, row_coding
from hotroute.core.knobs import Knob
from hotroute.core.sizes import is_multiple, largest, typical
from hotroute.core.tensors import Array, is_float

SCALES = Knob(
    "precision.scales",
    "row",
    ("row", "row_only", "channel", "tensor"),
    "How an 8-bit layer's input is scaled. `channel` balances its channels and fixes its range; `row` finds each "
    "row's range at run time instead, wherever that costs little; `row_only` leaves the other layers in fp16, so that "
    "nothing can clip; `tensor` gives it one fixed scale.",
)

_DEEPEST = 1 << 16
"""Beyond this, a sum of int8 products could pass int32."""
_LONGEST_ROW = 1 << 14
"""One thread block holds a row of this length."""
_LONGEST_ACTIVATION = 16
"""In pointwise operations."""
_PROBES = np.outer([-1, 1], [*np.geomspace(1e-2, 1e2, 256), 1e12]).astype(np.float32)


@dataclass(frozen=True, eq=False)
class LayerInput:
    """A tensor that is coded once for all the `layers` that read it. They read its channels from `first` on."""

    source: Node
    first: int
    precision: str
    asked: Annotation
    maker: Node | None
    """The latest dot or reduction that it depends on, in whose kernel it is computed if it can be."""
    may_scale_rows: bool
    layers: list[Node] = field(default_factory=list)

    @property
    def by_row(self) -> bool:
        """Whether each row is a row of every layer, and one thread block makes it whole.

        A pooled tensor is worth a launch for that: each sample shows only one value of each of its channels.
        """
        own_kernel = self.maker is None or _reduces_rows_of(self.maker, self.source) or self.is_pooled
        plain = all(layer.args[0] is self.source for layer in self.layers)
        return self.may_scale_rows and own_kernel and plain and largest(self.source.shape[-1]) <= _LONGEST_ROW

    @property
    def is_pooled(self) -> bool:
        maker = self.maker
        has_one_row = all(size == 1 for size in self.source.shape[1:-1])
        return has_one_row and isinstance(maker, ir.Reduce) and not _reduces_rows_of(maker, self.source)

    @property
    def is_normalized(self) -> bool:
        """Whether its rows come from a norm. Any others may be of any size."""
        return self.maker is not None and not self.is_pooled

    @property
    def padded(self) -> bool:
        views = (view for layer in self.layers for view in views_between(layer.args[0], self.source))
        return any(getattr(view, "fill", None) is not None for view in views)

    @cached_property
    def centred(self) -> bool:
        """Whether each channel has a shift of its own. Padding is a code of zero.

        After a rectifier int8 has a zero point instead. FP8 cannot do with that, since its error grows with an offset.
        """
        return self.by_row or not (self.padded or (self.precision == "int8" and math.isfinite(_floor(self.source))))

    @cached_property
    def floor(self) -> float | None:
        """Its least possible value, if all channels are to share a zero point that leaves no codes below that."""
        return None if self.centred or self.padded else _floor(self.source)

    @cached_property
    def coding(self) -> Coding:
        seen, weights = self.asked.channels, [weight_of(layer) for layer in self.layers]
        assert seen is not None
        if self.by_row:
            return row_coding(seen, weights, self.precision, self.is_normalized)
        return fixed_coding(seen, weights, self.precision, self.asked.clip, self.centred, self.floor)


def layer_inputs(graph: Graph, layers: Mapping[Node, str], scales: str) -> dict[Node, LayerInput]:
    """For each of these layers, with its precision, whose channels were measured and can be told apart."""
    shared: dict[tuple[Node, int, str, Annotation], list[Node]] = defaultdict(list)
    for layer, precision in layers.items() if scales != "tensor" else ():
        asked = graph.annotations[layer]
        if asked.channels and (found := _source(layer.args[0], asked.channels)):
            measured = Annotation(clip=asked.clip, limit=asked.limit, channels=asked.channels)
            shared[*found, precision, measured].append(layer)
    makers = _makers(graph.nodes) if shared else {}
    inputs = (LayerInput(*key, makers[key[0]], scales != "channel", readers) for key, readers in shared.items())
    return {layer: each for each in inputs if each.by_row or scales != "row_only" for layer in each.layers}


def is_eligible(node: Node) -> bool:
    """8-bit tensor cores read 16 bytes of K at a time, and multiply 32."""
    if not isinstance(node, ir.Matmul) or not isinstance(weight := node.args[1], ir.Const) or weight.rank != 2:
        return False
    source, views = under_windows(node.args[0])
    padded_with_zeros = all(getattr(view, "fill", None) in (None, 0) for view in views)
    aligned = is_multiple(weight.shape[0], 16) and is_multiple(source.shape[-1], 16)
    return (
        is_float(node.dtype)
        and node.dtype.itemsize <= 4
        and padded_with_zeros
        and aligned
        and 32 <= largest(weight.shape[0]) <= _DEEPEST
    )


def weight_of(layer: Node) -> Array:
    weight = layer.args[1]
    assert isinstance(weight, ir.Const)
    return weight.value


def under_windows(x: Node) -> tuple[Node, list[Node]]:
    """The image under a convolution's windows, and the views that lead from it to `x`. Any other `x` is its own."""
    chain = [x]
    while isinstance(chain[-1], ir.Reshape | ir.View):
        chain.append(chain[-1].args[0])
    while len(chain) > 1 and not isinstance(chain[-2], ir.View):
        chain.pop()
    return chain[-1], chain[-2::-1]


def views_between(x: Node, source: Node) -> list[Node]:
    """Those that lead from `source` to `x`."""
    return [] if x is source else [*views_between(x.args[0], source), x]


def rows_under(x: Node) -> Node:
    """The tensor whose rows `x` only puts in another order."""
    while isinstance(x, ir.Reshape | ir.Transpose) and x.args[0].shape[-1:] == x.shape[-1:]:
        if isinstance(x, ir.Transpose) and x.perm[-1] != x.rank - 1:
            break
        x = x.args[0]
    return x


def _source(x: Node, seen: Channels) -> tuple[Node, int] | None:
    """The tensor to code, and the first of its channels that was measured. Windows would repeat `x`'s elements."""
    view = x.args[0] if isinstance(x, ir.Reshape) else x
    if seen.of_image and isinstance(view, ir.View) and view.shape[-1:] == (seen.count,) and view.index:
        source, first = view.args[0], view.index[-1] - ir.axes(view.shape)[-1]
        inside = isinstance(first, int) and isinstance(total := source.shape[-1], int) and first + seen.count <= total
        if inside and typical(first) >= 0 and is_multiple(x.shape[-1], seen.count):
            return source, typical(first)
    return (x, 0) if x.shape[-1] == seen.count else None


def _makers(nodes: Iterable[Node]) -> dict[Node, Node | None]:
    order: dict[Node | None, int] = {None: 0}
    makers: dict[Node, Node | None] = {}
    for node in nodes:
        if isinstance(node, ir.Matmul | ir.Attention | ir.Reduce | ir.Softmax):
            order[node] = len(order)
            makers[node] = node
        else:  # A plugin has no epilogue, so what follows it has a kernel of its own.
            earlier = () if isinstance(node, ir.Custom) else (makers[arg] for arg in node.args)
            makers[node] = max(earlier, key=order.__getitem__, default=None)
    return makers


def _reduces_rows_of(maker: Node, x: Node) -> bool:
    is_row = isinstance(maker, ir.Reduce) and maker.over == (maker.rank - 1,)
    return is_row and maker.args[0].shape == rows_under(x).shape


def _floor(x: Node) -> float:
    """The least that `x` can be, if it comes from a rectifier such as ReLU, GELU or SiLU. Otherwise minus infinity."""
    while isinstance(x, (*VIEWS, ir.Stored)) or is_map(x, "cast") or (isinstance(x, ir.Reduce) and x.op == "max"):
        x = x.args[0]
    if isinstance(x, ir.Concat):
        return min(map(_floor, x.args))
    order = ir.ancestors([x], lambda node: not isinstance(node, ir.Map))
    run, free = list[ir.Map](), {x}
    while len(run) < _LONGEST_ACTIVATION and (steps := [node for node in free if isinstance(node, ir.Map)]):
        # An activation may read its argument at several depths, so the latest operation is taken in first.
        run.insert(0, last := max(steps, key=order.index))
        free = free - {last} | {arg for arg in last.args if literal(arg) is None}
        if len(free) == 1 and all(is_float(node.dtype) for node in (*free, *run)):
            values = _probed(run, *free)
            if -1 <= values.min() <= 0 and values.max() > 1:
                return float(values.min())
    return -math.inf


def _probed(run: Sequence[ir.Map], argument: Node) -> Array:
    """A function of one tensor, at arguments of all sizes."""
    values = {argument: _PROBES}
    with np.errstate(all="ignore"):
        for node in run:
            values[node] = OPERATIONS[node.op](*(values.get(arg, np.float32(literal(arg) or 0)) for arg in node.args))
    return values[run[-1]]
