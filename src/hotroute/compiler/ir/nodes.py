"""The tensor graph. A node is one immutable tensor; `hotroute.compiler.ir.ops` builds nodes and infers their shapes.

There is no convolution or pooling node: both are a `View` of sliding windows under a `Matmul` or a `Reduce`.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal, TypeAlias

import numpy as np

from hotroute.compiler.ir.annotations import Annotation
from hotroute.compiler.ir.routines.routine import Routine
from hotroute.core.sizes import Index, Shape, Size, product
from hotroute.core.tensors import (
    BFLOAT16,
    BOOL,
    FLOAT8,
    FLOAT16,
    FLOAT32,
    FLOAT64,
    INT8,
    Array,
    DType,
    TensorSpec,
    is_float,
)
from hotroute.plan.program import Guard, State
from hotroute.plugins.recipe import Recipe

ReduceOp: TypeAlias = Literal["sum", "max", "min", "prod"]
Precision: TypeAlias = Literal["fp64", "fp32", "tf32", "fp16", "bf16", "fp8", "int8"]
OPERAND_TYPES: dict[str, DType] = {
    "fp64": FLOAT64,
    "fp32": FLOAT32,
    "tf32": FLOAT32,
    "fp16": FLOAT16,
    "bf16": BFLOAT16,
    "fp8": FLOAT8,
    "int8": INT8,
}
MARGIN_ROWS = 64
"""Attention's margins are the same for each block of this many rows."""


@dataclass(frozen=True, eq=False, repr=False)
class Node:
    """Nodes compare by identity."""

    shape: Shape
    dtype: DType
    args: tuple[Node, ...]
    origins: list[str] = field(default_factory=list, kw_only=True)
    """The ONNX nodes that this one came from. The importer's is first. Once passes have run, they are only labels."""

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> Size:
        return product(self.shape)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({getattr(self, 'op', '')}{list(self.shape)} {self.dtype})"


@dataclass(frozen=True, eq=False, repr=False)
class Input(Node):
    name: str
    layout: Shape | None = field(default=None, kw_only=True)
    """For state that is updated in place: the shape of its memory, of which it is the leading corner."""


@dataclass(frozen=True, eq=False, repr=False)
class Const(Node):
    """A literal, unless it is a `Param`. `value` may be any strided view. An axis with stride 0 is stored once."""

    value: Array


@dataclass(frozen=True, eq=False, repr=False)
class Param(Const):
    """A weight of the model, or a constant that is folded from one."""

    opaque: bool = False
    """Kernels load it whatever it holds, and no identity such as `x * 1` removes it. So its value may change."""


@dataclass(frozen=True, eq=False, repr=False)
class Iota(Node):
    """Each element is `value`, an integer expression of the element's `axes` and the size symbols."""

    value: Size


@dataclass(frozen=True, eq=False, repr=False)
class Map(Node):
    """An operation of `hotroute.compiler.ir.pointwise` on arguments that all have this node's shape."""

    op: str


@dataclass(frozen=True, eq=False, repr=False)
class Reshape(Node):
    pass


@dataclass(frozen=True, eq=False, repr=False)
class Transpose(Node):
    """Axis i is the argument's axis `perm[i]`."""

    perm: tuple[int, ...]


@dataclass(frozen=True, eq=False, repr=False)
class View(Node):
    """Each element is the argument's at `index`, written in this node's `axes`: a slice, broadcast, pad or window.

    An index outside the argument gives `fill`. With no `fill`, every index must lie inside.
    """

    index: Shape
    fill: float | int | None = None


@dataclass(frozen=True, eq=False, repr=False)
class Concat(Node):
    axis: int


@dataclass(frozen=True, eq=False, repr=False)
class Gather(Node):
    """`args[0]` at `index`, where the k-th `None` stands for the element of `args[k + 1]` at the same position.

    Those arguments have this node's shape. Their negative values count from the end of the axis.
    """

    index: tuple[Size | None, ...]


@dataclass(frozen=True, eq=False, repr=False)
class Update(Node):
    """A cache: `args[0]`, extended with zeros along `axis`, with `args[1]` written over it from the position `args[2]`.

    The positions have this node's rank and broadcast, with size 1 on `axis`. Nothing is written where not all of it
    would fit. With no positions, `args[1]` follows the end of `args[0]`.
    """

    axis: int
    clears: bool = False
    """What follows the written part is of no further use. It is zero, unless the update is in place."""
    state: str | None = None
    """The input whose memory it overwrites, and has the `layout` of. Other updates are expanded by the first pass."""
    layout: Shape | None = None


@dataclass(frozen=True, eq=False, repr=False)
class Reduce(Node):
    """Reduced axes are kept, with size 1."""

    op: ReduceOp
    over: tuple[int, ...]


@dataclass(frozen=True, eq=False, repr=False)
class Peak(Reduce):
    """The maximum that scales a row to 8 bits and back. Its error cancels, so it needs nothing of its argument."""


@dataclass(frozen=True, eq=False, repr=False)
class Softmax(Node):
    """Kept whole until attention has been matched."""

    axis: int


@dataclass(frozen=True, eq=False, repr=False)
class Matmul(Node):
    """[..., m, k] @ [..., k, n] with the same leading axes; or [..., k] @ [k, n], whose leading axes are all rows.

    The product of 8-bit operands is float32, or for int8 may be int32, which is exact.
    """

    precision: Precision | None = field(default=None, kw_only=True)
    """What its operands are rounded to, once that is decided."""


@dataclass(frozen=True, eq=False, repr=False)
class Scores(Node):
    """Stands for `q @ k` inside the logits of an `Attention`."""


@dataclass(frozen=True, eq=False, repr=False)
class Attention(Node):
    """softmax(logits) @ v, for args q [..., m, d], k [..., d, n], v [..., n, e] and logits [..., m, n].

    The logits are any pointwise function of `Scores` and other tensors. Two margins [..., m, 1] may follow them. Those
    change no result: they say that so many keys at the start and at the end of a row are hidden.
    """

    causal: int | None
    """If set, row i sees only the keys up to i + causal."""
    zero_nan: bool
    """A row whose softmax is NaN, as when all its logits are -inf, gives zeros."""
    precision: Precision | None = field(default=None, kw_only=True)


@dataclass(frozen=True, eq=False, repr=False)
class Round(Node):
    """Its argument, rounded to the type `to`. It is the only reader of that argument, so every other sees its result.

    `to` is also the tensor's type in memory. Fusion may elide the rounding where the value stays in registers, which
    is excess precision. If it is `strict`, it may not, and the value is computed only once.
    """

    to: DType
    strict: bool = False


@dataclass(frozen=True, eq=False, repr=False)
class Stored(Node):
    """Its argument, which must be written to memory in this shape: in this type if `exact`, else as any tensor is."""

    exact: bool = False


@dataclass(frozen=True, eq=False, repr=False)
class Custom(Node):
    """One output of a plugin or routine. The args are its inputs, then its constants. Equal ones share a run."""

    recipe: Recipe | Routine
    output: int


VIEWS = (Reshape, Transpose, View)


def identity(op: ReduceOp, dtype: DType) -> float | int:
    """What reducing no elements gives."""
    if op in ("sum", "prod"):
        return int(op == "prod")
    if is_float(dtype):
        return -math.inf if op == "max" else math.inf
    if dtype == BOOL:
        return op == "min"
    return int(np.iinfo(dtype).min if op == "max" else np.iinfo(dtype).max)


def axes(shape: Shape) -> Shape:
    """The position of an element in a tensor of `shape`, as `View`, `Iota` and `Gather` write it."""
    return tuple(0 if size == 1 else Index(f"a{axis}", size).dim for axis, size in enumerate(shape))


def at(shape: Shape, index: Shape) -> dict[Index, Size]:
    """The substitution that puts `index` in place of `axes(shape)`."""
    return {Index(f"a{axis}", size): position for axis, (size, position) in enumerate(zip(shape, index, strict=True))}


def with_args(node: Node, args: Sequence[Node]) -> Node:
    """`node` over other arguments of the same shapes."""
    if all(new is old for new, old in zip(args, node.args, strict=True)):
        return node
    return dataclasses.replace(node, args=tuple(args), origins=list(node.origins))


def ancestors(roots: Iterable[Node], stop: Callable[[Node], bool] = lambda _: False) -> list[Node]:
    """The roots and all that they depend on, arguments first. Nodes that `stop` accepts are left out, unexplored."""
    order: list[Node] = []
    seen: set[Node] = set()
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        node, expanded = stack.pop()
        if expanded:
            order.append(node)
        elif node not in seen and not stop(node):
            seen.add(node)
            stack.append((node, True))
            stack.extend((arg, False) for arg in reversed(node.args))
    return order


@dataclass(frozen=True)
class Graph:
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[tuple[str, Node], ...]
    guards: tuple[Guard, ...] = ()
    annotations: Mapping[Node, Annotation] = field(default_factory=dict)
    """Most nodes have none. `rewrite` carries them over to the nodes that it makes."""
    state: tuple[State, ...] = ()
    lengths: tuple[Size, ...] = ()
    """The symbols that change with every step, and that kernels therefore read from memory."""
    shares_weights: bool = False
    """Whether its weights must keep the form that they have in other profiles."""

    @property
    def results(self) -> tuple[tuple[str, Node], ...]:
        """The outputs that have buffers of their own."""
        return tuple((name, node) for name, node in self.outputs if not isinstance(node, Update))

    @cached_property
    def nodes(self) -> list[Node]:
        """Every node that an output needs, arguments first."""
        return ancestors(node for _, node in self.outputs)

    @cached_property
    def users(self) -> dict[Node, list[Node | None]]:
        """The distinct nodes that read each node. `None` stands for the graph's outputs."""
        users: dict[Node, list[Node | None]] = {node: [] for node in self.nodes}
        for node in self.nodes:
            for arg in dict.fromkeys(node.args):
                users[arg].append(node)
        for node in dict.fromkeys(node for _, node in self.outputs):
            users[node].append(None)
        return users

    def rewrite(self, rule: Callable[[Node, Node], Node | None]) -> Graph:
        """Calls `rule(node, original)` on each node, arguments first, and uses what it returns in the node's place.

        `node` already has its rewritten arguments; `original` is for looking up `users`. New nodes take over the
        origins and the annotations of the nodes that they make dead.
        """
        new: dict[Node, Node] = {}
        known: set[Node] = set()
        annotations: dict[Node, Annotation] = {}
        replacements: list[tuple[Node, Node, list[Node]]] = []
        made_with: dict[Node, list[Node]] = {}
        for original in self.nodes:
            node = with_args(original, [new[arg] for arg in original.args])
            new[original] = result = rule(node, original) or node
            assert result.shape == original.shape, f"{original} was rewritten as {result}"
            if original in self.annotations:
                annotations[node] = self.annotations[original]
            made = ancestors([result], known.__contains__)
            known.update(made)
            if result is not node:
                fresh = [each for each in made if each is not node and not isinstance(each, Const)]
                work = [each for each in fresh if not isinstance(each, VIEWS)]
                if fresh and not work:  # it may be a part of what an earlier call made
                    fresh += made_with.get(fresh[0].args[0], ())
                made_with |= dict.fromkeys(made, work)
                replacements.append((node, result, fresh))
        outputs = tuple((name, new[node]) for name, node in self.outputs)
        graph = dataclasses.replace(self, outputs=outputs, annotations=annotations)
        live = set(graph.nodes)
        for node, result, fresh in replacements:
            successions = list(_successions(node, fresh, live)) if fresh else []
            for dead, successor in successions:
                successor.origins[:] = dict.fromkeys((*successor.origins, *dead.origins))
            if annotations:
                _carry(annotations, node, result, fresh, successions)
        for node in annotations.keys() - live:
            del annotations[node]
        return graph


def _successions(replaced: Node, fresh: Sequence[Node], live: set[Node]) -> Iterator[tuple[Node, Node]]:
    """Pairs a replaced node, and those that only it needed, with the new nodes that do work of the same kind."""
    views = ancestors(replaced.args, lambda node: node in live or not isinstance(node, VIEWS))
    work = (node for node in ancestors(replaced.args, live.__contains__) if not isinstance(node, (*VIEWS, Const)))
    for dead in (*work, *views, replaced):
        alike = [node for node in fresh if type(node) is type(dead)]
        for successor in alike or [node for node in fresh if isinstance(node, VIEWS) == isinstance(dead, VIEWS)]:
            yield dead, successor


def _carry(
    annotations: dict[Node, Annotation],
    replaced: Node,
    result: Node,
    fresh: Sequence[Node],
    successions: Sequence[tuple[Node, Node]],
) -> None:
    """What was asked of an operation goes to those that do its work, and what was seen of a value to that value."""

    def add(node: Node, annotation: Annotation) -> None:
        if annotation:
            annotations[node] = annotations.get(node, Annotation()) | annotation

    merged = [(replaced, result)] if type(replaced) is type(result) else []
    for dead, successor in (*successions, *merged):
        add(successor, annotations.get(dead, Annotation()).of_operation)
    seen = annotations.get(replaced, Annotation()).of_value
    holders = [result]
    while isinstance(holders[-1], VIEWS) and (holders[-1] in fresh or seen.seen == "exceeds"):
        holders.append(holders[-1].args[0])
    for node in (*holders, *(fresh if seen.seen == "exceeds" else ())):
        add(node, seen)
