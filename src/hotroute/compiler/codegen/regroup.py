"""Other ways to cut one group's work into kernels, for tactics that cannot or should not fuse all of it."""

from dataclasses import replace
from typing import Any, TypeVar

from hotroute.compiler.codegen.strided import strided
from hotroute.compiler.codegen.tactic import FAULTS
from hotroute.compiler.ir import scalar
from hotroute.compiler.ir.groups import Attention, Contraction, Operand, Pointwise, Row, Store
from hotroute.compiler.ir.scalar import Expr, Load, Rewriter, cast, variable, walk
from hotroute.core.sizes import Shape, Size, always_le, flatten, product, unflatten
from hotroute.core.tensors import FLOAT32, FLOAT64

Dots = TypeVar("Dots", Contraction, Attention)


def without_prologues(group: Dots) -> tuple[list[Pointwise], Dots] | None:
    """Stores each computed operand first, so that it is computed once and the dots read it plainly."""
    if isinstance(group, Contraction):
        spans = {
            "left": {"b": group.batch, "m": group.m, "k": group.k},
            "right": {"b": group.batch, "n": group.n, "k": group.k},
        }
    else:
        batch = {f"b{axis}": size for axis, size in enumerate(group.batch)}
        spans = {"k": {**batch, "n": group.n, "d": group.d}, "v": {**batch, "n": group.n, "e": group.e}}
    first: list[tuple[Store, list[str], Shape]] = []
    for field, span in spans.items():
        value = getattr(group, field)
        if isinstance(value, Load) or (field == "left" and getattr(group, "sliding", False)):
            continue
        shape = tuple(size if name in value.variables else 1 for name, size in span.items())
        slot, operands = len(group.operands), (*group.operands, Operand(value.dtype, product(shape)))
        store = Store(slot, flatten(tuple(map(variable, span, shape)), shape), value)
        first.append((store, list(span), shape))
        changes: dict[str, Any] = {"operands": operands, field: Load(value.dtype, (), slot, store.offset)}
        changes |= {"packing": None} if field == "right" else {}
        group = replace(group, **changes)
    group = replace(group, operands=_with_faults(group.operands))
    return (
        ([_pointwise(group.operands, (store,), names, shape) for store, names, shape in first], group)
        if first
        else None
    )


def without_statistics(group: Contraction) -> tuple[list[Row], Contraction]:
    """Leaves the reductions of the left operand to a row kernel."""
    slot, dtype, m, k = len(group.operands), group.left.dtype, group.m, group.k
    operands = _with_faults((*group.operands, Operand(dtype, m * k)))
    store = Store(slot, variable("m", m) * k + variable("k", k), group.left)
    rows, columns = (m * k, group.inner_depth) if group.inner_depth else (m, k)
    place = unflatten(variable("r", rows), (m, k)) if group.inner_depth else (variable("r", m), variable("c", k))
    first = Row(operands, (store.rewritten(Rewriter(dict(zip("mk", place, strict=True)))),), rows, columns)
    return [first], replace(group, operands=operands, left=Load(dtype, (), slot, store.offset), inner_depth=None)


def segments(group: Contraction) -> list[tuple[int, Size, Expr]]:
    """The parts of K that a concatenation made: the start, length and left operand of each, whose `k` starts at 0."""
    k = variable("k", group.k)
    edges = (value + k + 1 for x in walk([group.left]) if isinstance(x, scalar.Select) for value in x.when)
    starts = sorted(
        {0, *(edge for edge in edges if isinstance(edge, int) and edge > 0 and always_le(edge + 1, group.k))}
    )
    lengths = [end - start for start, end in zip(starts, [*starts[1:], group.k], strict=True)]
    return [(a, n, Rewriter({"k": a + variable("k", n)})(group.left)) for a, n in zip(starts, lengths, strict=True)]


def without_computed_segments(group: Contraction) -> tuple[list[Pointwise], Contraction] | None:
    """Stores the parts of a concatenated left operand that are not matrices in memory, and leaves those that are."""
    parts = segments(group)
    if group.batch != 1 or len({strided(value, "m", "k") is None for _, _, value in parts}) < 2:
        return None
    operands, stores, k = list(group.operands), [], variable("k", group.k)
    left: Expr | None = None
    for start, length, value in reversed(parts):
        if strided(value, "m", "k") is None:
            offset = variable("m", group.m) * length + variable("k", length)
            stores.append((Store(len(operands), offset, value), length))
            value = Load(value.dtype, (), len(operands), offset)
            operands.append(Operand(value.dtype, group.m * length))
        assert isinstance(value, Load)
        offset = Rewriter({"k": k - start}).size(value.offset)
        before_end = scalar.conditions([start + length - 1 - k])
        load = Load(value.dtype, (), value.operand, offset, scalar.conditions([k - start, *before_end]))
        left = load if left is None else scalar.Select(load.dtype, (load, left), before_end)
    assert left is not None
    group = replace(group, operands=_with_faults(tuple(operands)), left=left)
    return [_pointwise(group.operands, (store,), ["m", "k"], (group.m, length)) for store, length in stores], group


def without_epilogue(group: Contraction) -> tuple[Contraction, Pointwise]:
    """Stores the bare product, and leaves the rest to a pointwise kernel.

    The product is float32, as it is in a fused kernel: it may pass float16's range before the epilogue scales it.
    """
    shape = (group.batch, group.m, group.n)
    slot, operands = len(group.operands), _with_faults((*group.operands, Operand(FLOAT32, product(shape))))
    offset = flatten(tuple(map(variable, "bmn", shape)), shape)
    bare = Store(slot, offset, scalar.Tile(FLOAT32, (), "acc"))
    stores, names, extents = _with_product(group, Load(FLOAT32, (), slot, offset))
    return replace(group, operands=operands, stores=(bare,), paired=False), _pointwise(operands, stores, names, extents)


def as_rows(group: Contraction) -> Row:
    """One row of threads for each output. It wins when there is too little to fill a tensor core's tile."""
    dtype = FLOAT64 if group.precision == "fp64" else group.product
    term = scalar.Apply(dtype, (cast(group.left, dtype), cast(group.right, dtype)), "mul")
    summed = scalar.Reduced(dtype, (Rewriter({"k": variable("c", group.k)})(term),), "sum")
    stores, names, shape = _with_product(group, summed)
    rewriter = Rewriter(dict(zip(names, unflatten(variable("r", product(shape)), shape), strict=True)))
    return Row(group.operands, tuple(store.rewritten(rewriter) for store in stores), product(shape), group.k)


def _with_faults(operands: tuple[Operand, ...]) -> tuple[Operand, ...]:
    """The kernels of one tactic number their operands alike, so they share their fault flags."""
    return operands if FAULTS in operands else (*operands, FAULTS)


def _with_product(group: Contraction, element: Expr) -> tuple[tuple[Store, ...], list[str], Shape]:
    """The stores with `element`, which mentions `n`, in place of the accumulator; and their variables and extents."""
    tiles, names, shape = {"acc": element}, ["b", "m", "n"], (group.batch, group.m, group.n)
    if group.paired:
        names, shape = ["b", "m", "j"], (group.batch, group.m, group.n // 2)
        column = 2 * variable("j", shape[2])
        tiles = {name: Rewriter({"n": column + lane})(element) for lane, name in enumerate(("even", "odd"))}
    rewriter = Rewriter({}, lambda expr: tiles[expr.name] if isinstance(expr, scalar.Tile) else None)
    return tuple(store.rewritten(rewriter) for store in group.stores), names, shape


def _pointwise(operands: tuple[Operand, ...], stores: tuple[Store, ...], names: list[str], shape: Shape) -> Pointwise:
    rewriter = Rewriter(dict(zip(names, unflatten(variable("x", product(shape)), shape), strict=True)))
    return Pointwise(operands, tuple(store.rewritten(rewriter) for store in stores), product(shape))
