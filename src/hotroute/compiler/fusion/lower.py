"""Turns clusters of nodes into groups of scalar expressions."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate, zip_longest
from typing import TypeAlias

import numpy as np

from hotroute.compiler.fusion.cluster import Cluster, row_index
from hotroute.compiler.fusion.packed import expansion
from hotroute.compiler.fusion.storage import Storage
from hotroute.compiler.fusion.updates import followed
from hotroute.compiler.ir import groups, patterns, scalar
from hotroute.compiler.ir import nodes as ir
from hotroute.compiler.ir.evaluate import compact
from hotroute.compiler.ir.groups import Group, Operand, Store
from hotroute.compiler.ir.nodes import OPERAND_TYPES, Graph, Node
from hotroute.compiler.ir.packed import Packed
from hotroute.compiler.ir.patterns import Windows, is_map, is_two_of_four, slides
from hotroute.compiler.ir.pointwise import CHECKS
from hotroute.compiler.ir.scalar import Conditions, Expr, cast, conditions, in_registers, literal, select, variable
from hotroute.compiler.numerics.quantize import scalings
from hotroute.core.sizes import Dim, Index, Shape, Size, flatten, product, substitute, symbols_in, total, unflatten
from hotroute.core.tensors import BOOL, FLOAT32, INT32, INT64, Array, DType
from hotroute.plan.program import FaultKind


@dataclass(frozen=True, eq=False)
class Weight:
    """A constant as a kernel wants it: `values` in row-major order, converted to `dtype`."""

    values: Array
    dtype: DType

    @property
    def key(self) -> Hashable:
        return self.values.ctypes.data, self.values.shape, self.values.strides, self.values.dtype, self.dtype

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Weight) and self.key == other.key

    def __hash__(self) -> int:
        return hash(self.key)


Tensor: TypeAlias = Node | Weight


@dataclass(frozen=True)
class Task:
    """A group, with the tensors that are its operands in one place of the model."""

    group: Group
    tensors: tuple[Tensor, ...]
    origins: tuple[str, ...]
    checked: Mapping[FaultKind, tuple[str, ...]] = field(default_factory=dict)
    """The origins of the checks that are nodes of the graph."""


def lower(graph: Graph, clusters: list[Cluster], storage: Storage) -> dict[Cluster, Task]:
    """One task for each cluster, in an order that can be run."""
    writer = {node: cluster for cluster in clusters for node in cluster.stores}
    scales = {node: [_as_weight(arg) for arg in node.args] for node in scalings(graph)}
    lowerings = {cluster: _Lowering(cluster, writer, storage, scales) for cluster in clusters}
    working = {name for each in lowerings.values() for name in _origins(each.computed, views=False)}
    tasks = {cluster: each.task(working) for cluster, each in lowerings.items()}
    if graph.lengths:
        table = Node((len(graph.lengths),), INT32, ())
        tasks = {cluster: _reading_lengths(task, graph.lengths, table) for cluster, task in tasks.items()}
    ordered: dict[Cluster, Task] = {}
    pending = sorted(clusters, key=lambda cluster: cluster.kind == "pointwise")[::-1]
    while pending:
        cluster = pending[-1]
        needed = [writer[t] for t in tasks[cluster].tensors if isinstance(t, Node) and t in writer]
        if waiting := [other for other in needed if other is not cluster and other not in ordered]:
            pending += waiting
        else:
            ordered.setdefault(pending.pop(), tasks[cluster])
    return ordered


def _reading_lengths(task: Task, lengths: tuple[Size, ...], table: Node) -> Task:
    """Gives a group that depends on any of `lengths` the operand that holds them."""
    group = task.group
    sizes = [x for value in vars(group).values() for x in (value if isinstance(value, tuple) else [value])]
    sizes += [size for expr in scalar.walk(group.expressions) for size in expr.positions]
    sizes += [size for store in group.stores for size in (store.offset, *store.when)]
    sizes += [leaf.extent for x in sizes if isinstance(x, Dim) for leaf in x.leaves if isinstance(leaf, Index)]
    used = {each.dim for each in symbols_in(size for size in sizes if isinstance(size, Dim))}
    if isinstance(group, groups.Custom) or used.isdisjoint(lengths):
        return task
    group = replace(group, operands=(*group.operands, groups.Lengths(INT32, len(lengths), True, lengths)))
    return replace(task, group=group, tensors=(*task.tensors, table))


def _layout(node: Node) -> Shape:
    """The shape of a tensor's memory."""
    return getattr(node, "layout", None) or node.shape


def _as_weight(node: Node) -> Array | None:
    return None if (value := patterns.literal(node)) is None else np.array(value, node.dtype)


def _origins(nodes: Iterable[Node], views: bool) -> list[str]:
    nodes = (node for node in nodes if not is_map(node, "check_range"))  # it is named for the layer that reads it
    return [name for node in nodes for name in node.origins if isinstance(node, ir.VIEWS) == views]


class _Lowering:
    def __init__(
        self,
        cluster: Cluster,
        writer: dict[Node, Cluster],
        storage: Storage,
        scales: Mapping[Node, Sequence[Array | None]],
    ) -> None:
        """`scales` has, for each operation that loads a number, the value of that argument."""
        self.cluster, self.writer, self.storage, self.scales = cluster, writer, storage, scales
        self.slots: dict[Tensor, int] = {}
        self.tensors: list[Tensor] = []
        self.operands: list[Operand] = []
        self.values: dict[tuple[Node, Shape, Conditions], Expr] = {}
        anchor = cluster.anchor
        self.group = (
            self._custom(anchor) if isinstance(anchor, ir.Custom) and cluster.kind == "custom" else self._group()
        )
        evaluated = dict.fromkeys((*(node for node, _, _ in self.values), *cluster.updates)) or cluster.members
        self.computed = [node for node in evaluated if self._computes(node) and not isinstance(node, ir.Const)]

    def task(self, working: set[str]) -> Task:
        """An ONNX node in `working` does more than move data, so reading through one of its views is not its work."""
        views = _origins(self.computed, views=True)
        own = {*_origins(self.computed, views=False), *(name for name in views if name not in working)} or {*views}
        origins = dict.fromkeys(name for node in self.computed for name in node.origins if name in own)
        checked = {
            kind: tuple(dict.fromkeys(name for node in self.computed if is_map(node, op) for name in node.origins))
            for op, kind in CHECKS.items()
        }
        return Task(self.group, tuple(self.tensors), tuple(origins), checked)

    def _custom(self, anchor: ir.Custom) -> Group:
        """An output that nothing reads still gets a buffer."""
        for x, slot in zip_longest(anchor.args, anchor.recipe.inputs):
            dtype = (slot or x).dtype
            self.tensors.append(Weight(x.value, dtype) if isinstance(x, ir.Const) else x)
            self.operands.append(Operand(dtype, x.size, isinstance(x, ir.Const)))
        kept = {
            source.output: node
            for node in self.cluster.stores
            if isinstance(source := node.args[0] if isinstance(node, ir.Stored) else node, ir.Custom)
        }
        for number, (shape, dtype) in enumerate(anchor.recipe.outputs):
            self.tensors.append(node := kept.get(number) or Node(shape, dtype, ()))
            self.operands.append(Operand(self.storage.type_of(node), product(shape)))
        return groups.Custom(tuple(self.operands), (), anchor.recipe)

    def _group(self) -> Group:
        anchor = self.cluster.anchor
        index = self.cluster.members[anchor]
        if self.cluster.kind == "pointwise":
            return groups.Pointwise(*self._stores(), anchor.size)
        if isinstance(anchor, ir.Reduce):
            columns = product(anchor.args[0].shape[axis] for axis in anchor.over)
            if self.cluster.kind == "window" and isinstance(columns, int):
                return groups.Window(*self._stores(), anchor.shape, columns)
            return groups.Row(*self._stores(), anchor.size, columns)
        assert isinstance(anchor, ir.Matmul | ir.Attention) and anchor.precision
        precision = anchor.precision
        dtype = OPERAND_TYPES[precision]
        if isinstance(anchor, ir.Attention):
            q, k, v, logits, *margins = anchor.args
            (depth, length), width, (*batch, m, e) = k.shape[-2:], v.shape[-1], index
            assert isinstance(depth, int) and isinstance(width, int)
            d, n = variable("d", depth), variable("n", length)
            queries, keys, values = (
                self._operand(x, (*batch, *i), dtype) for x, i in ((q, (m, d)), (k, (d, n)), (v, (n, e)))
            )
            scores = cast(self._value(logits, (*batch, m, n)), in_registers(dtype))
            unseen = tuple(self._value(margin, (*batch, m, 0)) for margin in margins)
            operands, stores = self._stores()
            return groups.Attention(
                operands, stores, anchor.shape[:-2], anchor.shape[-2], length, depth, width,
                queries, keys, values, scores, precision, anchor.causal, anchor.zero_nan, unseen,
            )  # fmt: skip
        a, b = anchor.args
        depth_index, lead = variable("k", a.shape[-1]), b.rank - 2
        left = self._operand(a, (*index[:-1], depth_index), dtype)
        packing = None
        if isinstance(b, Packed):
            right, packing = self._expansion(b, (depth_index, index[-1]), ())
            right = cast(right, dtype)
        elif isinstance(b, ir.Const):  # laid out with K innermost, which every tensor-core type can read
            right = self._constant(b.value.swapaxes(-1, -2), (*index[:lead], index[-1], depth_index), (), dtype)
            if dtype.itemsize == 2 and isinstance(right, scalar.Load) and is_two_of_four(b.value):
                self.operands[right.operand] = groups.Sparse(dtype, b.value.size, constant=True)
        else:
            right = self._operand(b, (*index[:lead], depth_index, index[-1]), dtype)
        counts = product(b.shape[:-2]), product(a.shape[lead:-1]), b.shape[-1], a.shape[-1]
        sliding = any(slides(node) for node, _, _ in self.values)
        image, paired = self._image(a, dtype) if lead == 0 else None, bool(self.cluster.lanes)
        has_runs = image is not None or any(isinstance(x, scalar.Select) for x in scalar.walk([left]))
        apart = has_runs and isinstance(b, ir.Const) and not packing and not np.isfinite(b.value).all()
        inner = (x for x, _, _ in self.values if isinstance(x, ir.Matmul) and x is not anchor and self._computes(x))
        inner_depth = next((x.args[0].shape[-1] for x in inner), None)
        operands, stores = self._stores()
        return groups.Contraction(
            operands, stores, *counts, left, right, precision, paired, sliding, image, packing, apart, inner_depth
        )

    def _inner_product(self, node: ir.Matmul, index: Shape) -> Expr:
        """An element of a matmul that is computed in another's prologue."""
        (rows, weight), dtype = node.args, OPERAND_TYPES[node.precision or ""]
        assert isinstance(weight, ir.Const)
        c = variable("c", weight.shape[0])
        sides = self._operand(rows, (*index[:-1], c), dtype), self._constant(weight.value.T, (index[-1], c), (), dtype)
        return scalar.Reduced(FLOAT32, (scalar.Apply(FLOAT32, tuple(cast(x, FLOAT32) for x in sides), "mul"),), "sum")

    def _expansion(self, node: Packed, index: Shape, when: Conditions) -> tuple[Expr, groups.Packing | None]:
        def load(array: Array, at: Shape) -> scalar.Load:
            return self._constant(array, at, when, array.dtype)

        row, column = index[::-1] if node.transposed else index
        return expansion(node.codes, row, column, load)

    def _image(self, rows: Node, dtype: DType) -> groups.Image | None:
        view = rows.args[0] if isinstance(rows, ir.Reshape) and self._computes(rows) else rows
        spare: Size = 0
        if isinstance(view, ir.View) and view.fill == 0 and view.index == ir.axes(view.shape) and self._computes(view):
            (inner,) = view.args
            if (inner.shape[:-2], inner.shape[-1]) == (view.shape[:-2], view.shape[-1]):
                view, spare = inner, view.shape[-2] - inner.shape[-2]
        if (found := Windows.of(view)) is None or getattr(view, "fill", None) or not self._computes(view):
            return None
        source, kernel = found.source, found.kernel
        if rows.shape[-1] != product(kernel[:-1]) * (kernel[-1] + spare) * source.shape[-1]:
            return None
        pixel = self._as(dtype, source, ir.axes(source.shape))
        return groups.Image(source.shape, pixel, kernel, found.out, found.strides, found.dilations, found.before, spare)

    def _stores(self) -> tuple[tuple[Operand, ...], tuple[Store, ...]]:
        stores = []
        for node in self.cluster.stores:
            source = self.cluster.updates.get(node, node)
            index, dtype = self.cluster.members[source], self.storage.type_of(node)
            parts = [(source, index)]
            if isinstance(source, ir.Concat) and self.cluster.lanes:
                axis = source.axis
                starts = accumulate((part.shape[axis] for part in source.args), initial=total(()))
                moved = ((*index[:axis], index[axis] + start, *index[axis + 1 :]) for start in starts)
                parts = list(zip(source.args, moved, strict=False))
            for part, place in parts:
                value, when = self._as(dtype, part, index), Conditions()
                if isinstance(node, ir.Update):
                    place, when = self._in_cache(node, *followed(source, place, node.args[1]))
                slot = self._slot(node, Operand(dtype, product(_layout(node))))
                stores.append(Store(slot, flatten(place, _layout(node)), value, when))
        return tuple(self.operands), tuple(stores)

    def _in_cache(self, node: ir.Update, index: Shape, when: Conditions) -> tuple[Shape, Conditions]:
        """Where the new element at `index` goes. A start that does not fit counts as the first that does not."""
        (old, new, *given), axis = node.args, node.axis
        start = old.shape[axis]
        for starts in given:
            at = tuple(0 if size == 1 else i for size, i in zip(starts.shape, index, strict=True))
            own = conditions(edge for i, size in zip(at, starts.shape, strict=True) for edge in (i, size - 1 - i))
            value, room = self._value(starts, at, own), node.shape[axis] - new.shape[axis] + 1
            negative = scalar.Apply(BOOL, (value, literal(0, INT64)), "lt")
            value = scalar.Apply(INT64, (negative, scalar.Position(INT64, (), room), value), "where")
            start = scalar.Lookup(value, room + 1).dim
            when = conditions((*when, room - 1 - start))
        return (*index[:axis], index[axis] + start, *index[axis + 1 :]), when

    def _slot(self, tensor: Tensor, operand: Operand) -> int:
        if tensor not in self.slots:
            self.slots[tensor] = len(self.operands)
            self.tensors.append(tensor)
            self.operands.append(operand)
        return self.slots[tensor]

    def _operand(self, node: Node, index: Shape, dtype: DType) -> Expr:
        if isinstance(node, ir.Const):
            return self._constant(node.value, index, (), dtype)
        return self._as(dtype, node, index)

    def _as(self, dtype: DType, node: Node, index: Shape) -> Expr:
        """The element of `node` in the type that was chosen for it."""
        source = node.args[0] if isinstance(node, ir.Stored) else node
        convert = scalar.narrow if source.dtype == FLOAT32 and not self._is_attended(node) else cast
        return convert(self._value(node, index), dtype)

    def _is_attended(self, node: Node) -> bool:
        """Whether `node` is the output of attention in float16: a weighted mean of values that fit."""
        while isinstance(node, (*ir.VIEWS, ir.Stored)) and not getattr(node, "fill", None):
            node = node.args[0]
        return isinstance(node, ir.Attention) and node.precision == "fp16"

    def _constant(self, array: Array, index: Shape, when: Conditions, dtype: DType) -> scalar.Load:
        values = compact(array)
        offset = flatten(tuple(0 if n == 1 else i for n, i in zip(values.shape, index, strict=True)), values.shape)
        slot = self._slot(Weight(values, dtype), Operand(dtype, values.size, constant=True))
        return scalar.Load(dtype, (), slot, offset, when)

    def _computes(self, node: Node) -> bool:
        return not isinstance(node, ir.Input) and self.writer.get(node, self.cluster) is self.cluster

    def _value(self, node: Node, index: Shape, when: Conditions = ()) -> Expr:
        """The element of `node` at `index`. It is not needed, and must not be loaded, where `when` fails."""
        if (node, index, when) not in self.values:
            rounded = node in self.cluster.rounded or node in self.storage.strict
            dtype = self.storage.type_of(node) if rounded else in_registers(node.dtype)
            value = self._element(node, index, when)
            value = scalar.narrow(value, dtype, when) if node.dtype == FLOAT32 else cast(value, dtype)
            self.values[node, index, when] = cast(value, in_registers(node.dtype))
        return self.values[node, index, when]

    def _element(self, node: Node, index: Shape, when: Conditions) -> Expr:
        dtype = in_registers(node.dtype)
        if not self._computes(node):
            stored = self.storage.type_of(node)
            slot = self._slot(node, Operand(stored, product(_layout(node))))
            return scalar.Load(stored, (), slot, flatten(index, _layout(node)), when)
        if node in self.cluster.lanes:
            self._value(self.cluster.anchor, ())
            return scalar.Tile(dtype, (), ("even", "odd")[self.cluster.lanes.index(node)])
        here = ir.at(node.shape, index) if isinstance(node, ir.Iota | ir.View | ir.Gather) else {}
        match node:
            case Packed():
                return self._expansion(node, index, when)[0]
            case ir.Const():
                if (value := patterns.literal(node)) is not None or not node.value.size:
                    return literal(value or 0, dtype)
                if compact(node.value).size == 1:
                    return self._constant(compact(node.value).reshape(()), (), when, node.dtype)
                return self._constant(node.value, index, when, self.storage.type_of(node))
            case ir.Iota():
                return scalar.Position(INT64, (), substitute(node.value, here))
            case ir.Map(op="cast"):
                return cast(self._value(node.args[0], index, when), node.dtype)
            case ir.Map() if node.op in CHECKS:
                value, limit = (self._value(arg, index, when) for arg in node.args)
                return scalar.Apply(dtype, (select(when, value, literal(0, dtype)), limit), node.op)
            case ir.Map() if node in self.scales:
                args = (
                    self._value(arg, index, when) if number is None else self._constant(number, (), (), dtype)
                    for arg, number in zip(node.args, self.scales[node], strict=True)
                )
                return scalar.Apply(dtype, tuple(args), node.op)
            case ir.Map():
                return scalar.Apply(dtype, tuple(self._value(arg, index, when) for arg in node.args), node.op)
            case ir.Stored():
                return self._value(node.args[0], index, when)
            case ir.Reshape() if self.cluster.members.get(node) == index and node.args[0] in self.cluster.members:
                # Undoing the reshape would give the same element, but not always in the same form.
                return self._value(node.args[0], self.cluster.members[node.args[0]], when)
            case ir.Reshape():
                return self._value(node.args[0], unflatten(flatten(index, node.shape), node.args[0].shape), when)
            case ir.Transpose():
                return self._value(node.args[0], tuple(index[node.perm.index(a)] for a in range(node.rank)), when)
            case ir.View():
                (source,) = node.args
                source_index = tuple(substitute(i, here) for i in node.index)
                if node.fill is None:
                    return self._value(source, source_index, when)
                edges = (edge for i, n in zip(node.index, source.shape, strict=True) for edge in (i, n - 1 - i))
                inside = conditions(substitute(edge, here) for edge in conditions(edges))
                value = self._value(source, source_index, conditions((*when, *inside)))
                return select(inside, value, literal(node.fill, dtype))
            case ir.Concat():
                return self._part(node, index, when)
            case ir.Gather():
                data, *given = node.args
                found = iter(indices := [self._value(arg, index, when) for arg in given])
                places = zip(node.index, data.shape, strict=True)
                where = (scalar.Lookup(next(found), n).dim if i is None else substitute(i, here) for i, n in places)
                return scalar.with_checks_of(indices, self._value(data, tuple(where), when))
            case ir.Matmul() if node is not self.cluster.anchor:
                return self._inner_product(node, index)
            case ir.Reduce():
                (source,) = node.args
                taps = row_index(source.shape, node.over)
                whole = tuple(taps[axis] if axis in node.over else i for axis, i in enumerate(index))
                return scalar.Reduced(dtype, (self._value(source, whole),), node.op)
        return scalar.Tile(dtype, (), "scores" if isinstance(node, ir.Scores) else "acc")

    def _part(self, node: ir.Concat, index: Shape, when: Conditions) -> Expr:
        result: Expr | None = None
        position, end = index[node.axis], node.shape[node.axis]
        for part in reversed(node.args):
            start = end - part.shape[node.axis]
            before_end = () if result is None else conditions([end - 1 - position])
            inside = conditions((*when, *before_end, *([position - start] if start != 0 else [])))
            value = self._value(part, (*index[: node.axis], position - start, *index[node.axis + 1 :]), inside)
            result = scalar.Select(value.dtype, (value, result), before_end) if result and before_end else value
            end = start
        assert result is not None
        return result
