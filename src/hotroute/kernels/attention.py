"""Flash attention: the softmax is kept as a running maximum and sum, so the scores never leave registers."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

from hotroute.core.knobs import Route
from hotroute.core.sizes import Index, Size, always_le, ceil_div, is_multiple, largest, product, typical, unflatten
from hotroute.ir import scalar
from hotroute.ir.groups import OPERAND_TYPES, Attention
from hotroute.ir.scalar import Expr, Rewriter, walk
from hotroute.kernels.formulas import LOG2_E, type_name
from hotroute.kernels.matmul import dot
from hotroute.kernels.strided import strided
from hotroute.kernels.tactic import Candidate, Tactic, Target, power_of_two, trait
from hotroute.kernels.writer import Role, Writer
from hotroute.plan.program import Pointer, TensorMap

ATTENTION_TMA = trait("attention.tma", "On sm_90 and later, load attention's keys and values with TMA.")

_MINUS_INFINITY = 'float("-inf")'
_PEELED_LENGTH = 512
"""From this many keys, the blocks that need no mask get a loop of their own."""


@dataclass(frozen=True)
class _Tiling:
    m: int
    n: int
    warps: int
    stages: int
    tma: bool

    def __str__(self) -> str:
        return f"{self.m}x{self.n} w{self.warps} s{self.stages}{' tma' * self.tma}"


def attention_tactics(group: Attention, target: Target, route: Route) -> Iterator[Tactic]:
    heads, rows, keys = (max(typical(size), 1) for size in (product(group.batch), group.m, group.n))
    width, item = _padded(group.d) + _padded(group.e), group.q.dtype.itemsize
    prologue = len(walk([group.k, group.v])) - 2
    has_tma = target.hopper and item == 2 and always_le(1, group.n) and all(_planes(group, name) for name in "kv")
    most = 64 * 32 if group.precision == "fp32" else 128 * 128
    for m, warps in ((16, 4), (32, 4), (64, 4), (128, 8), (128, 4)):
        for n in (16, 32, 64, 128, 256):
            block = n * width * item
            useful = n >= min(64, _padded(keys)) or block * 4 > target.shared or group.precision == "fp32"
            if m > _padded(rows) or n > _padded(keys) or m * n > most or not useful:
                continue
            single = always_le(group.n, n)
            stages = 1 if single else min(3, (target.shared - 8192 - m * width * item) // block)
            crowded = m * (n + _padded(group.e)) > 32 * warps * 200
            if stages < 1 or block > target.shared // 2 or crowded or (n == 256 and not single):
                continue
            steps = math.ceil(keys / n) * (1 if group.causal is None else 0.75)
            per_sm = math.ceil(heads * math.ceil(rows / m) / target.multiprocessors)
            work = m * n * (width / (2048 if m >= 64 else 700) + 1 / 14) + block * (1 + prologue / 4) / 56
            estimate = (
                per_sm * steps * work / (1.25 if per_sm > 1 or warps == 8 else 1) + steps * 250 + 500 * (not single)
            )
            for tma in (False, True) if has_tma and m >= 64 else (False,):
                write = partial(_Flash(group, target, route, _Tiling(m, n, warps, stages, tma)).write)
                yield Tactic(estimate * (0.95 if tma else 1) + 200 * tma, write, frozenset([ATTENTION_TMA] * tma))


def _padded(size: int) -> int:
    return max(power_of_two(size), 16)


def _planes(group: Attention, name: str) -> tuple[TensorMap, Size, Size] | None:
    """Describes the keys or values as [planes, n, pitch]; also gives this head's plane and first column."""
    column, width = ("d", group.d) if name == "k" else ("e", group.e)
    access = strided(group.k if name == "k" else group.v, "n", column)
    if access is None or not access.aligned or width != _padded(width) or not isinstance(access.row, int):
        return None
    size, area = group.operands[access.operand].size, group.n * access.row
    plane, first = access.start // area, access.start % area
    if size // area * area != size or not always_le(first + width, access.row) or largest(size) >= 2**30:
        return None
    shape, strides = (size // area, group.n, access.row), (area, access.row, 1)
    return TensorMap(Pointer(access.operand), access.dtype, shape, strides, (1, 0, width)), plane, first


class _Flash:
    def __init__(self, group: Attention, target: Target, route: Route, tiling: _Tiling) -> None:
        self.group, self.target, self.route, self.tiling = group, target, route, tiling
        self.depth, self.width = _padded(group.d), _padded(group.e)

    def write(self) -> Candidate:
        group, tiling = self.group, self.tiling
        blocks, heads = ceil_div(group.m, tiling.m), product(group.batch)
        self.w = w = Writer(group, self.target, self.route, tiling.warps, heads * blocks)
        w.contiguous |= {"dq", "dk", "e"}
        w.define("pid", Role.SCALAR)
        program = Index("pid", heads * blocks).dim
        # With a causal mask the last rows have the most work, so they start first.
        head, block = (
            (program // blocks, program % blocks)
            if group.causal is None
            else (program % heads, blocks - 1 - program // heads)
        )
        for axis, position in enumerate(unflatten(head, group.batch)):
            w.define(f"b{axis}", Role.SCALAR, w.size(position))
        w.line(f"m0 = {w.size(block)} * {tiling.m}")
        w.tile("m", Role.ROW, "m0", tiling.m, group.m)
        w.tile("dq", Role.COLUMN, "0", self.depth, group.d)
        w.tile("dk", Role.ROW, "0", self.depth, group.d)
        w.tile("e", Role.COLUMN, "0", self.width, group.e)
        q = Rewriter({"d": scalar.variable("dq", group.d)})(group.q)
        self.k = Rewriter({"d": scalar.variable("dk", group.d)})(group.k)
        self.v = Rewriter({"n": scalar.variable("nv", group.n)})(group.v)

        if always_le(group.n, tiling.n):
            self._columns("0", masked=group.n != tiling.n)
            w.wait([q, self.k, self.v])
            w.preload([q, *([] if tiling.tma else [self.k, self.v]), group.logits])
            self._block(w.padded(q, ["dq"], (tiling.m, self.depth)), "0", first=True, masked=True)
        else:
            w.wait([q])
            self._loops(w.padded(q, ["dq"], (tiling.m, self.depth)))
        w.main_loop_done()
        w.line("acc = acc * hr.fast_rcp(total)[:, None]")
        if group.zero_nan:
            w.line("acc = tl.where(total[:, None] > 0, acc, 0.0)")
        for store in group.stores:
            w.store(store, ["m", "e"])
        return w.finish(str(tiling), tiling.stages)

    def _loops(self, q: str) -> None:
        w, group, tiling = self.w, self.group, self.tiling
        w.line(f"top = tl.full([{tiling.m}], {_MINUS_INFINITY}, tl.float32)")
        w.line(f"total = tl.full([{tiling.m}], 0, tl.float32)")
        w.line(f"acc = tl.full([{tiling.m}, {self.width}], 0, tl.float32)")
        end, clear = w.size(group.n), w.size(group.n // tiling.n * tiling.n)
        if group.causal is not None:
            end = w.named(f"tl.minimum(m0 + {tiling.m + group.causal}, {end})")
            clear = w.named(f"tl.minimum((m0 + {group.causal + 1}) // {tiling.n} * {tiling.n}, {clear})")
        spans = [("0", end, end != clear)]
        if end != clear and typical(group.n) >= _PEELED_LENGTH:
            spans = [("0", clear, False), (clear, end, True)]
        for first, last, masked in spans:
            stages = ", num_stages=1" if first != "0" else ""
            with w.block(f"for start in tl.range({first}, {last}, {tiling.n}{stages})"):
                self._columns("start", masked and not is_multiple(group.n, tiling.n))
                self._block(q, "start", first=False, masked=masked)

    def _columns(self, start: str, masked: bool) -> None:
        for name, role in (("n", Role.COLUMN), ("nv", Role.ROW)):
            self.w.define(
                name, role, f"{start} + {self.w.lanes(self.tiling.n, role)}", self.group.n if masked else None
            )

    def _block(self, q: str, start: str, first: bool, masked: bool) -> None:
        """Takes one block of keys into `acc` and `total`."""
        w, group, tiling = self.w, self.group, self.tiling
        if tiling.tma:
            k, v = w.named(f"tl.trans({self._copied('k', start)})"), self._copied("v", start)
        else:
            k, v = w.padded(self.k, ["dk"], (self.depth, tiling.n)), w.padded(self.v, ["nv"], (tiling.n, self.width))
        w.line(f"scores = {dot(q, k, None, group.precision)}")
        scale = _plain_scale(group.logits)
        logits = "scores" if scale else w.named(f"tl.broadcast_to({w.value(group.logits)}, [{tiling.m}, {tiling.n}])")
        seen = [w.mask(["n"]), f"(n <= m + {group.causal})" if masked and group.causal is not None else None]
        if any(seen):
            logits = w.named(f"tl.where({' & '.join(filter(None, seen))}, {logits}, {_MINUS_INFINITY})")
        peak = w.named(f"tl.max({logits}, 1)" if first else f"tl.maximum(top, tl.max({logits}, 1))")
        if scale:
            shift, factor = peak, scale * LOG2_E
            exponent = f"{logits} * {factor} - ({peak} * {factor})[:, None]"
        else:
            # A mask may hide a whole block, and -3e38 times log2(e) would overflow: subtract first, and never -inf.
            shift, factor = w.named(f"tl.where({peak} == {_MINUS_INFINITY}, 0.0, {peak})"), LOG2_E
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


def _plain_scale(logits: Expr) -> float | None:
    """`c` if the logits are just the scores times a positive number c."""
    if isinstance(logits, scalar.Tile):
        return 1.0
    match logits:
        case scalar.Apply(op="mul", args=(scalar.Tile(), scalar.Literal(value=scale))) if scale > 0:
            return scale
    return None
