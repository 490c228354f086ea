"""Kernels that reduce rows and may spread the result back over them: norms, softmax, means."""

import math
from collections.abc import Iterator, Sequence
from functools import partial

from hotroute.compiler.codegen import formulas
from hotroute.compiler.codegen.printer import Role, loads
from hotroute.compiler.codegen.tactic import Candidate, Tactic, power_of_two
from hotroute.compiler.codegen.writer import Writer
from hotroute.compiler.ir import scalar
from hotroute.compiler.ir.groups import Row, Store
from hotroute.compiler.ir.nodes import identity
from hotroute.compiler.ir.scalar import COMBINE, Expr, Load, walk
from hotroute.compiler.ir.target import Target
from hotroute.core.knobs import Route
from hotroute.core.sizes import Index, always_le, ceil_div, largest, terms, typical
from hotroute.core.tensors import BOOL, INT32

_LONGEST_TILE = 8192


def row_tactics(group: Row, target: Target, route: Route) -> Iterator[Tactic]:
    rows, columns, reads = typical(group.rows), max(typical(group.columns), 1), loads(group.expressions)
    whole = power_of_two(largest(group.columns))
    data = [load for load in reads if load.dtype != BOOL] or reads  # A mask does not decide the layout.
    strided = not any(_steps_by_one(load, "c") for load in data) and any(_steps_by_one(load, "r") for load in data)
    tiles = {(n, min(whole, max(size // n, 1))) for n in (8, 16, 32, 64) for size in (1024, 2048, 8192)}
    if not strided:
        width = whole if whole <= min(_LONGEST_TILE, 4 * power_of_two(columns)) else min(power_of_two(columns), 2048)
        tiles = {(max(size // width, 1), width) for size in (256, 512, 1024, 2048, 4096)}
    found = [expr for expr in walk(group.expressions) if isinstance(expr, scalar.Reduced)]
    reductions, passes = len(found), len(_passes(found)) + any(map(_is_spread, group.stores))
    for height, width in sorted({(min(h, power_of_two(largest(group.rows))), w) for h, w in tiles}):
        for warps in (1, 2, 4, 8):
            each = height * width / (32 * warps)
            if each > 64 or (each < 4 and warps > 1):
                continue
            per_sm = math.ceil(math.ceil(rows / height) / target.multiprocessors)
            loops = math.ceil(columns / width) * (1 if width == whole else passes)
            issue = loops * each * (len(reads) + 3 * reductions + 2) + 40 * reductions * (1 + (warps > 1))
            waves = math.ceil(per_sm / min(32, 2048 // (warps * (24 + 2 * each))))
            estimate = (math.ceil(per_sm * warps / 4) + 1) * issue + waves * loops * 500
            estimate *= max(64 / height, 1) ** 0.4 if strided else 1  # a shorter run uses part of each cache line
            yield Tactic(estimate, partial(_row, group, target, route, height, width, warps, strided))


def _steps_by_one(load: Load, name: str) -> bool:
    return any(c == 1 and len(m) == 1 and isinstance(m[0], Index) and m[0].name == name for m, c in terms(load.offset))


def _row(group: Row, target: Target, route: Route, height: int, width: int, warps: int, strided: bool) -> Candidate:
    w = Writer(group, target, route, warps, ceil_div(group.rows, height))
    w.contiguous.add("r" if strided else "c")
    w.tile("r", Role.ROW, f"pid * {height}", height, group.rows)
    reductions = [expr for expr in walk(group.expressions) if isinstance(expr, scalar.Reduced)]
    spread = [store for store in group.stores if _is_spread(store)]
    shape = (height, width)
    if always_le(group.columns, width):
        w.tile("c", Role.COLUMN, "0", width, group.columns)
        if not always_le(width, group.columns):
            w.limit(["c"], f"c < {w.size(group.columns)}")
        w.wait(group.expressions if height * width <= 32 * 32 * warps else ())
        w.preload(group.expressions)
        reduce_in_registers(w, reductions, shape)
        w.main_loop_done()
        for store in spread:
            w.store(store, ["r", "c"])
    else:
        w.wait()
        loop = f"for start in range(0, {w.size(group.columns)}, {width})"
        names = {expr: f"partial{number}" for number, expr in enumerate(reductions)}
        for together in _passes(reductions):
            w.preload(together, lambda load: "c" not in load.variables)
            for expr in together:
                start = formulas.number(int(v) if isinstance(v := identity(expr.op, expr.dtype), bool) else v)
                w.line(
                    f"{names[expr]} = tl.full({list(shape)}, {start}, {formulas.type_name(_accumulator(expr).dtype)})"
                )
            with w.block(loop):
                w.tile("c", Role.COLUMN, "start", width, group.columns)
                for expr in together:
                    terms_so_far = [names[expr], _lanes(w, expr, shape)]
                    w.line(
                        f"{names[expr]} = {formulas.formula(COMBINE[expr.op], _accumulator(expr).dtype, terms_so_far)}"
                    )
            for expr in together:
                w.provide(expr, _across(expr, names[expr]))
        w.main_loop_done()
        if spread:
            with w.block(loop):
                w.tile("c", Role.COLUMN, "start", width, group.columns)
                for store in spread:
                    w.store(store, ["r", "c"])
    for store in group.stores:
        if store not in spread:
            w.store(store, ["r"])
    return w.finish(f"{height}x{width} w{warps}")


def reduce_in_registers(w: Writer, reductions: Sequence[scalar.Reduced], shape: tuple[int, int]) -> None:
    """For a tile of `shape` that spans all of variable `c`."""
    for expr in reductions:
        w.provide(expr, _across(expr, _lanes(w, expr, shape)))


def _passes(reductions: Sequence[scalar.Reduced]) -> list[list[scalar.Reduced]]:
    """The reductions that can share each loop over a row, since none of them needs another's result."""
    depths: dict[Expr, int] = {}
    for expr in reductions:
        depths[expr] = 1 + max((depths.get(inner, 0) for inner in walk(expr.args)), default=0)
    return [[expr for expr in reductions if depths[expr] == depth] for depth in sorted(set(depths.values()))]


def _is_spread(store: Store) -> bool:
    return "c" in scalar.variables(store.offset)


def _accumulator(reduced: scalar.Reduced) -> Expr:
    return scalar.cast(reduced.args[0], INT32) if reduced.dtype == BOOL else reduced.args[0]


def _lanes(w: Writer, reduced: scalar.Reduced, shape: tuple[int, int]) -> str:
    return w.padded(_accumulator(reduced), ["c"], shape, identity(reduced.op, reduced.dtype) + 0)


def _across(reduced: scalar.Reduced, tile: str) -> str:
    text = f"tl.sum({tile}, 1, keep_dims=True)" if reduced.op == "sum" else f"hr.reduce_{reduced.op}({tile}, 1)"
    if reduced.dtype == BOOL:
        return f"{text} != 0"
    return text if reduced.dtype.itemsize >= 4 else f"{text}.to({formulas.type_name(reduced.dtype)})"
