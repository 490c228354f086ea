"""Flash attention: the softmax is kept as a running maximum and sum, so the scores never leave registers."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce

from hotroute.compiler.codegen.decoding import Segment, last_key, segments
from hotroute.compiler.codegen.formulas import LOG2_E, type_name
from hotroute.compiler.codegen.matmul import dot
from hotroute.compiler.codegen.printer import Printer, Role, loads
from hotroute.compiler.codegen.splits import last_to_finish, tile_number
from hotroute.compiler.codegen.strided import strided
from hotroute.compiler.codegen.tactic import Candidate, dot_side
from hotroute.compiler.codegen.writer import PREFETCH, Writer
from hotroute.compiler.ir import scalar
from hotroute.compiler.ir.groups import Attention
from hotroute.compiler.ir.nodes import MARGIN_ROWS, OPERAND_TYPES
from hotroute.compiler.ir.scalar import Expr, Rewriter
from hotroute.compiler.ir.target import Target
from hotroute.core.knobs import Route
from hotroute.core.sizes import (
    Index,
    Size,
    always_le,
    ceil_div,
    is_multiple,
    largest,
    minimum,
    product,
    typical,
    unflatten,
)
from hotroute.core.tensors import FLOAT32
from hotroute.plan.program import Pointer, TensorMap

_MINUS_INFINITY = 'float("-inf")'
_PEELED_LENGTH = 512
"""From this many keys, the blocks that need no mask get a loop of their own."""
_PREFETCHED_KEYS = 512
_LINE = 128


@dataclass(frozen=True)
class Tiling:
    m: int
    n: int
    warps: int
    stages: int
    tma: bool = False
    splits: int = 1
    """Programs that share a block of rows, each taking a part of the keys. Not with a causal mask."""
    shared: bool = False
    """The rows are those of all the query heads that share keys and values."""

    def __str__(self) -> str:
        notes = ["tma"] * self.tma + [f"split {self.splits}"] * (self.splits > 1) + ["shared heads"] * self.shared
        return " ".join([f"{self.m}x{self.n} w{self.warps} s{self.stages}", *notes])


def write_attention(group: Attention, target: Target, route: Route, tiling: Tiling) -> Candidate:
    assert tiling.splits == 1 or group.causal is None
    return _Flash(group, target, route, tiling).write()


def is_decoding(group: Attention) -> bool:
    """Whether there are so few rows that reading the keys and values takes all the time."""
    return typical(group.m) <= 16 and typical(group.n) >= 4 * typical(group.m)


def unmasked_keys(p: Printer, group: Attention, rows: int, least: str) -> tuple[str, str]:
    """Where the keys begin and end that the margins leave to `rows` rows from `m0`. `least` is the dialect's minimum.

    The end is rounded up, so that the made-up margins of 0 and 1 with which tactics are compared skip nothing.
    """
    first = Index("m0", group.m).dim
    places = [Rewriter({"m": minimum(first + step, group.m - 1)}) for step in range(0, rows, MARGIN_ROWS)]
    before, after = (
        reduce(lambda a, b: p.named(f"{least}({a}, {b})"), dict.fromkeys(p.value(at(margin)) for at in places))
        for margin in group.margins
    )
    return before, p.named(f"{p.size(group.n)} - ({after} & -16)")


def suits_tma(group: Attention) -> bool:
    return group.q.dtype.itemsize == 2 and always_le(1, group.n) and all(_planes(group, name) for name in "kv")


def _planes(group: Attention, name: str) -> tuple[TensorMap, Size, Size] | None:
    """Describes the keys or values as [planes, n, pitch]; also gives this head's plane and first column."""
    column, width = ("d", group.d) if name == "k" else ("e", group.e)
    access = strided(group.k if name == "k" else group.v, "n", column)
    if access is None or not access.aligned or width != dot_side(width) or not isinstance(access.row, int):
        return None
    size, area = group.operands[access.operand].size, group.n * access.row
    plane, first = access.start // area, access.start % area
    if size // area * area != size or not always_le(first + width, access.row) or largest(size) >= 2**30:
        return None
    shape, strides = (size // area, group.n, access.row), (area, access.row, 1)
    return TensorMap(Pointer(access.operand), access.dtype, shape, strides, (1, 0, width)), plane, first


class _Flash:
    def __init__(self, group: Attention, target: Target, route: Route, tiling: Tiling) -> None:
        self.group, self.target, self.route, self.tiling = group, target, route, tiling
        self.depth, self.width = dot_side(group.d), dot_side(group.e)
        self.scale = plain_scale(group.logits)
        self.factor = (self.scale or 1) * LOG2_E
        """What turns a difference of two peaks into an exponent of two."""

    def write(self) -> Candidate:
        group, tiling = self.group, self.tiling
        blocks, heads = ceil_div(group.m, tiling.m), product(group.batch)
        self.w = w = Writer(group, self.target, self.route, tiling.warps, heads * blocks * tiling.splits)
        w.contiguous |= {"dq", "dk", "e"}
        w.define("tile", Role.SCALAR, tile_number(tiling.splits))
        tile = Index("tile", heads * blocks).dim
        # With a causal mask the last rows have the most work, so they start first.
        head, block = (
            (tile // blocks, tile % blocks) if group.causal is None else (tile % heads, blocks - 1 - tile // heads)
        )
        for axis, position in enumerate(unflatten(head, group.batch)):
            w.define(f"b{axis}", Role.SCALAR, w.size(position))
        w.define("m0", Role.SCALAR, f"{w.size(block)} * {tiling.m}")
        w.tile("m", Role.ROW, "m0", tiling.m, group.m)
        w.tile("dq", Role.COLUMN, "0", self.depth, group.d)
        w.tile("dk", Role.ROW, "0", self.depth, group.d)
        w.tile("e", Role.COLUMN, "0", self.width, group.e)
        q = Rewriter({"d": scalar.variable("dq", group.d)})(group.q)

        if always_le(group.n, tiling.n):
            self._enter(Segment(0, group.n, group.k, group.v, group.logits))
            self._columns("0", None if group.n == tiling.n else group.n)
            w.wait([q, self.k, self.v])
            w.preload([q, *([] if tiling.tma else [self.k, self.v]), group.logits])
            self._block(w.padded(q, ["dq"], (tiling.m, self.depth)), "0", first=True, masked=True)
        else:
            parts = segments(group)
            last = last_key(group) if len(parts) == 1 else None
            if w.dependent and self.route[PREFETCH] and is_decoding(group) and not last:
                self._prefetch(parts[0])
            w.wait([q])
            self._loops(w.padded(q, ["dq"], (tiling.m, self.depth)), parts, last)
        w.main_loop_done()
        if tiling.splits > 1:
            self._join_splits(heads * blocks)
        else:
            self._epilogue("acc", "total")
        return w.finish(str(tiling), tiling.stages)

    def _join_splits(self, tiles: Size) -> None:
        """Each part is relative to its own peak, and is scaled down to the highest."""
        w, m, width = self.w, self.tiling.m, self.width
        places = {
            "top": f"{m * width} + {w.lanes(m)}",
            "total": f"{m * width + m} + {w.lanes(m)}",
            "acc": f"{w.lanes(m, Role.ROW)} * {width} + {w.lanes(width, Role.COLUMN)}",
        }
        with last_to_finish(w, tiles, self.tiling.splits, FLOAT32, m * (width + 2), places) as parts:
            shift = self._finite(reduce(lambda a, b: w.named(f"tl.maximum({a}, {b})"), parts["top"]))
            decays = [w.named(f"hr.fast_exp2(({top} - {shift}) * {self.factor})") for top in parts["top"]]
            sums = " + ".join(f"{acc} * {decay}[:, None]" for acc, decay in zip(parts["acc"], decays, strict=True))
            totals = " + ".join(f"{total} * {decay}" for total, decay in zip(parts["total"], decays, strict=True))
            self._epilogue(w.named(sums), w.named(totals))

    def _epilogue(self, sums: str, total: str) -> None:
        w = self.w
        w.line(f"acc = {sums} * hr.fast_rcp({total})[:, None]")
        if self.group.zero_nan:
            w.line(f"acc = tl.where({total}[:, None] > 0, acc, 0.0)")
        for store in self.group.stores:
            w.store(store, ["m", "e"])

    def _finite(self, peak: str) -> str:
        """What to subtract from logits with this peak, which is -inf where a mask hides them all."""
        return self.w.named(f"tl.where({peak} == {_MINUS_INFINITY}, 0.0, {peak})")

    def _enter(self, segment: Segment) -> None:
        self.segment = segment
        self.k = Rewriter({"d": scalar.variable("dk", self.group.d)})(segment.k)
        self.v = Rewriter({"n": scalar.variable("nv", segment.count)})(segment.v)

    def _share(self, count: Size, reverse: bool = False) -> tuple[str, str]:
        """Where this program's part of `count` keys begins and ends. The last part is the least, unless `reverse`."""
        w, splits = self.w, self.tiling.splits
        end = w.size(count)
        if splits == 1:
            return "0", end
        each = w.size(ceil_div(ceil_div(count, self.tiling.n), splits) * self.tiling.n)
        begin = w.named(f"({splits - 1} - pid % {splits}) * {each}" if reverse else f"pid % {splits} * {each}")
        return begin, w.named(f"tl.minimum({begin} + {each}, {end})")

    def _prefetch(self, segment: Segment) -> None:
        """A cache is older than the kernel ahead, so it can be on its way to L2 while that runs."""
        w, threads = self.w, 32 * self.tiling.warps
        begin, end = self._share(segment.count)
        with w.block(f"for ahead in range({begin}, tl.minimum({begin} + {_PREFETCHED_KEYS}, {end}), {threads})"):
            row = w.named(f"tl.minimum(ahead + {w.lanes(threads)}, {end} - 1)")
            for expr, column, width in ((segment.k, "d", self.group.d), (segment.v, "e", self.group.e)):
                loaded = [load for load in loads([expr]) if load.variables >= {"n", column}]
                if len(loaded) == 1 and (access := strided(loaded[0], "n", column)) and access.column == 1:
                    first = w.named(
                        f"{w.pointer(access.operand)} + {w.size(access.start)} + {row} * {w.size(access.row)}"
                    )
                    for offset in range(0, width, _LINE // access.dtype.itemsize):
                        w.line(f"hr.prefetch({first} + {offset})")

    def _loops(self, q: str, parts: Sequence[Segment], last: Expr | None) -> None:
        w, tiling = self.w, self.tiling
        w.line(f"top = tl.full([{tiling.m}], {_MINUS_INFINITY}, tl.float32)")
        w.line(f"total = tl.full([{tiling.m}], 0, tl.float32)")
        w.line(f"acc = tl.full([{tiling.m}, {self.width}], 0, tl.float32)")
        for segment in parts:
            self._enter(segment)
            self._loop(q, self._visible(last) if last else segment.count)

    def _visible(self, last: Expr) -> Size:
        """How many keys the rows of this tile can see."""
        w, keys = self.w, self.group.n
        w.tile_variables = {"m"}
        rows = w.padded(last, ["m"], (self.tiling.m, 1), -1)
        count = f"tl.minimum(tl.maximum(tl.max({rows}), -1), {w.size(keys)} - 1) + 1"
        w.define("visible", Role.SCALAR, f"({count}).to(tl.int{64 if w.wide else 32})")
        return Index("visible", keys + 1).dim

    def _loop(self, q: str, count: Size) -> None:
        w, group, tiling, first = self.w, self.group, self.tiling, self.segment.start
        end, clear = w.size(count), w.size(count // tiling.n * tiling.n)
        if group.causal is not None:
            end = w.named(f"tl.minimum(m0 + {w.size(tiling.m + group.causal - first)}, {end})")
            seen = f"(m0 + {w.size(group.causal + 1 - first)})"
            seen = seen if first == 0 else f"tl.maximum({seen}, 0)"
            clear = w.named(f"tl.minimum({seen} // {tiling.n} * {tiling.n}, {clear})")
        begin, ragged = "0", end != clear
        if tiling.splits > 1:
            begin, end = self._share(count, reverse=first != 0)
        elif group.margins:
            low, high = unmasked_keys(w, group, tiling.m, "tl.minimum")
            begin = w.named(f"tl.maximum({low} - {w.size(first)}, 0) // {tiling.n} * {tiling.n}")
            end = w.named(f"tl.minimum({high} - {w.size(first)}, {end})")
        if begin != "0":
            clear = w.named(f"tl.maximum(tl.minimum({end}, {clear}), {begin})")
        spans = [(f"{begin}, {end}, {tiling.n}{', num_stages=1' * always_le(count, tiling.n)}", ragged)]
        if ragged and typical(self.segment.count) >= _PEELED_LENGTH and not is_decoding(group):
            spans = [(f"{begin}, {clear}, {tiling.n}", False), (f"{clear}, {end}, {tiling.n}, num_stages=1", True)]
        for span, masked in spans:
            with w.block(f"for start in tl.range({span})"):
                self._columns("start", count if masked and not is_multiple(count, tiling.n) else None)
                self._block(q, "start", first=False, masked=masked)

    def _columns(self, start: str, below: Size | None) -> None:
        for name, role in (("n", Role.COLUMN), ("nv", Role.ROW)):
            self.w.define(name, role, f"{start} + {self.w.lanes(self.tiling.n, role)}", below)

    def _block(self, q: str, start: str, first: bool, masked: bool) -> None:
        """Takes one block of keys into `acc` and `total`."""
        w, group, tiling = self.w, self.group, self.tiling
        if tiling.tma:
            k, v = w.named(f"tl.trans({self._copied('k', start)})"), self._copied("v", start)
        else:
            k, v = w.padded(self.k, ["dk"], (self.depth, tiling.n)), w.padded(self.v, ["nv"], (tiling.n, self.width))
        w.line(f"scores = {dot(q, k, None, group.precision)}")
        w.tile_variables = {"m", "n"}
        scale, factor = self.scale, self.factor
        logits, sides = "scores", [tiling.m, tiling.n]
        if not scale:
            logits = w.named(f"tl.broadcast_to({w.value(self.segment.logits)}, {sides})")
        seen = [w.mask(["n"])]
        if masked and group.causal is not None:
            seen.append(f"(n <= m + {w.size(group.causal - self.segment.start)})")
        if any(seen):
            logits = w.named(f"tl.where({' & '.join(filter(None, seen))}, {logits}, {_MINUS_INFINITY})")
        peak = w.named(f"tl.max({logits}, 1)" if first else f"tl.maximum(top, tl.max({logits}, 1))")
        shift = self._finite(peak)
        # One multiply-add would be cheaper, but a large peak times the factor overflows, or is rounded by more than 1.
        exponent = f"({logits} - {shift}[:, None]) * {factor}"
        # `tl.exp2` spends three more instructions on subnormal results, which are nothing beside a row's peak of 1.
        weights = w.named(f"hr.fast_exp2({exponent})")
        rounded = f"{weights}.to({type_name(OPERAND_TYPES[group.precision])})"
        if first:
            w.line(f"total = tl.sum({weights}, 1)")
            w.line(f"acc = {dot(rounded, v, None, group.precision)}")
            return
        decay = w.named(f"hr.fast_exp2((top - {shift}) * {factor})")
        w.line(f"total = total * {decay} + tl.sum({weights}, 1)")
        w.line(f"acc = {dot(rounded, v, f'acc * {decay}[:, None]', group.precision)}")
        w.line(f"top = {peak}")

    def _copied(self, name: str, start: str) -> str:
        found = _planes(self.group, name)
        assert found is not None
        recipe, plane, first = found
        w, block = self.w, (1, self.tiling.n, recipe.block[2])
        descriptor = w.descriptor(TensorMap(recipe.base, recipe.dtype, recipe.shape, recipe.strides, block))
        return w.named(f"tl.reshape({descriptor}.load([{w.size(plane)}, {start}, {w.size(first)}]), {list(block[1:])})")


def plain_scale(logits: Expr) -> float | None:
    """`c` if the logits are just the scores times a positive number c."""
    if isinstance(logits, scalar.Tile):
        return 1.0
    match logits:
        case scalar.Apply(op="mul", args=(scalar.Tile(), scalar.Literal(value=scale))) if scale > 0:
            return scale
    return None
