"""Runs a fused group in NumPy. It shares nothing with the kernel generators, so it is the reference for any tactic."""

from collections.abc import Mapping, Sequence
from functools import reduce
from typing import Any

import numpy as np

from hotroute.compiler.ir import groups, scalar
from hotroute.compiler.ir.evaluate import reduce_array, softmax_array
from hotroute.compiler.ir.groups import Group
from hotroute.compiler.ir.pointwise import OPERATIONS
from hotroute.compiler.ir.routines.routine import numpy_results
from hotroute.compiler.ir.scalar import Conditions, Expr
from hotroute.core.sizes import Index, Size, Sizes, Symbol, compute, evaluate
from hotroute.core.tensors import FLOAT64, Array


def run_group(group: Group, operands: Sequence[Array], sizes: Sizes) -> None:
    """Fills the operands that `group` writes. Each operand is a flat array of its type.

    Dots accumulate in float64, so a kernel may differ by the rounding of its own sums. An access that no mask keeps
    inside its operand raises `IndexError`.
    """
    if isinstance(group, groups.Custom):
        return _run_plugin(group, operands, sizes)
    with np.errstate(all="ignore"):
        grid = _anchored(group, operands, sizes)
        for store in group.stores if grid.has_results else ():
            parts = grid.position(store.offset), grid.value(store.value), grid.holds(store.when)
            offsets, values, wanted = np.broadcast_arrays(*parts)
            operands[store.operand][_inside(offsets[wanted], operands[store.operand])] = values[wanted]


class _Grid:
    """Evaluates expressions for every value of the loop variables at once. Each variable has an axis of its own."""

    def __init__(self, extents: Mapping[str, Size], operands: Sequence[Array], sizes: Sizes) -> None:
        self._operands, self._sizes = operands, sizes
        self.shape = tuple(evaluate(extent, sizes) for extent in extents.values())
        self._variables = dict(zip(extents, np.indices(self.shape, sparse=True), strict=True))
        self.values: dict[Expr, Array] = {}
        self.tiles: dict[str, Array] = {}

    @property
    def has_results(self) -> bool:
        """Reducing no columns still gives a value for each row."""
        return all(line.size for name, line in self._variables.items() if name != "c")

    def dense(self, expr: Expr) -> Array:
        return np.broadcast_to(self.value(expr), self.shape)

    def position(self, size: Size) -> Array:
        return np.asarray(compute(size, self._leaf), np.int64)

    def value(self, expr: Expr) -> Array:
        if expr not in self.values:
            self.values[expr] = np.asarray(self._compute(expr)).astype(expr.dtype, copy=False)
        return self.values[expr]

    def _leaf(self, leaf: Symbol | Index) -> Any:
        if isinstance(leaf, scalar.Lookup):
            index, extent = self.value(leaf.value).astype(np.int64), self.position(leaf.extent)
            return np.clip(np.where(index < 0, index + extent, index), 0, extent - 1)
        return self._sizes[leaf.name] if isinstance(leaf, Symbol) else self._variables[leaf.name]

    def holds(self, when: Conditions) -> Array:
        return reduce(np.logical_and, (self.position(value) >= 0 for value in when), np.asarray(True))

    def _compute(self, expr: Expr) -> Any:
        match expr:
            case scalar.Literal():
                return expr.value
            case scalar.Position():
                return self.position(expr.value)
            case scalar.Load():
                offsets, wanted = np.broadcast_arrays(self.position(expr.offset), self.holds(expr.when))
                loaded, source = np.zeros(offsets.shape, expr.dtype), self._operands[expr.operand]
                loaded[wanted] = source[_inside(offsets[wanted], source)]
                return loaded
            case scalar.Apply():
                return OPERATIONS[expr.op](*map(self.value, expr.args))
            case scalar.Select():
                return np.where(self.holds(expr.when), *map(self.value, expr.args))
            case scalar.Tile():
                return self.tiles[expr.name]
            case scalar.Reduced():
                return reduce_array(expr.op, self.dense(expr.args[0]), (len(self.shape) - 1,), expr.dtype)
        raise TypeError(f"The interpreter has no rule for {type(expr).__name__}")


def _anchored(group: Group, operands: Sequence[Array], sizes: Sizes) -> _Grid:
    """The grid of the group's stores, with the tiles that its anchor gives."""

    def grid(**extents: Size) -> _Grid:
        return _Grid(extents, operands, sizes)

    def matrix(expr: Expr, **extents: Size) -> Array:
        return grid(**extents).dense(expr).astype(FLOAT64)

    match group:
        case groups.Pointwise():
            return grid(x=group.size)
        case groups.Row():
            return grid(r=group.rows, c=group.columns)
        case groups.Window():
            return grid(**{f"a{axis}": size for axis, size in enumerate(group.shape)}, c=group.taps)
        case groups.Contraction():
            b, m, n, k = group.batch, group.m, group.n, group.k
            whole = grid(b=b, m=m, k=k, c=group.inner_depth) if group.inner_depth else grid(b=b, m=m, k=1, c=k)
            rows = grid(b=b, m=m, k=k)
            rows.values |= {expr: whole.value(expr)[..., 0] for expr in group.statistics}
            product = rows.dense(group.left).astype(FLOAT64) @ matrix(group.right, b=b, k=k, n=n)
            epilogue = grid(b=b, m=m, j=n // 2) if group.paired else grid(b=b, m=m, n=n)
            epilogue.tiles = {"acc": product, "even": product[..., 0::2], "odd": product[..., 1::2]}
            return epilogue
        case groups.Attention():
            batch = {f"b{axis}": size for axis, size in enumerate(group.batch)}
            m, n, d, e = group.m, group.n, group.d, group.e
            inner, epilogue = grid(**batch, m=m, n=n), grid(**batch, m=m, e=e)
            inner.tiles["scores"] = matrix(group.q, **batch, m=m, d=d) @ matrix(group.k, **batch, d=d, n=n)
            weights = softmax_array(inner.dense(group.logits).astype(FLOAT64), -1, group.causal, group.zero_nan)
            epilogue.tiles["acc"] = weights @ matrix(group.v, **batch, n=n, e=e)
            return epilogue
    raise TypeError(f"The interpreter has no rule for {type(group).__name__}")


def _run_plugin(group: groups.Custom, operands: Sequence[Array], sizes: Sizes) -> None:
    for slot, result in zip(group.written, numpy_results(group.recipe, operands, sizes), strict=True):
        operands[slot][:] = np.ravel(result)


def _inside(offsets: Array, operand: Array) -> Array:
    """NumPy would count a negative offset from the end."""
    if offsets.size and not 0 <= offsets.min() <= offsets.max() < operand.size:
        raise IndexError(f"offsets {offsets.min()} to {offsets.max()} leave an operand of {operand.size} elements")
    return offsets
