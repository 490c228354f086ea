"""The tilings worth trying for a matmul, with a model of their time that ranks them before anything is compiled."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from hotroute.compiler.codegen.matmul import Tiling, tma_operands, write_matmul
from hotroute.compiler.codegen.panels import UNEVEN_WIDTHS
from hotroute.compiler.codegen.printer import loads
from hotroute.compiler.codegen.splits import WORKSPACE_LIMIT
from hotroute.compiler.codegen.strided import strided
from hotroute.compiler.codegen.tactic import Tactic, dot_side, trait
from hotroute.compiler.ir.groups import Contraction
from hotroute.compiler.ir.packed import run_length
from hotroute.compiler.ir.scalar import Expr, Load, variables, walk
from hotroute.compiler.ir.target import Target
from hotroute.core.knobs import Route
from hotroute.core.sizes import Operation, largest, terms, typical

TMA = trait("matmul.tma", "On sm_90 and later, move a matmul's tiles with the tensor memory accelerator.")
PERSISTENT = trait("matmul.persistent", "Keep one program on each multiprocessor, looping over a matmul's tiles.")
SPLIT_K = trait("matmul.split_k", "Share each tile of a small, deep matmul among several programs.")
RESIDENT = trait("matmul.resident", "Load all of a small matmul's weights before waiting for its input.")
UNEVEN = trait("matmul.uneven", "Use tiles whose width is no power of two, to share a matmul's work out evenly.")

_SIDES = (16, 32, 64, 128, 256)


def matmul_tactics(group: Contraction, target: Target, route: Route) -> Iterator[Tactic]:
    model = _MatmulCosts(group, target)
    for tiling in model.tilings():
        flags = {
            TMA: tiling.loads == "tma",
            RESIDENT: tiling.loads == "resident",
            PERSISTENT: tiling.persistent,
            SPLIT_K: tiling.splits > 1,
            UNEVEN: tiling.n in UNEVEN_WIDTHS,
        }
        traits = frozenset(knob for knob, present in flags.items() if present)
        yield Tactic(model.cycles(tiling), partial(write_matmul, group, target, route, tiling), traits)


class _MatmulCosts:
    """Constants are in clock cycles and bytes per cycle, fitted to timings on an H100 and an H200."""

    def __init__(self, group: Contraction, target: Target) -> None:
        self.group, self.target = group, target
        self.batch, self.m, self.n, self.k = (max(typical(x), 1) for x in (group.batch, group.m, group.n, group.k))
        self.item = group.left.dtype.itemsize
        self.has_tma = target.hopper and group.precision != "fp32" and tma_operands(group) is not None
        self.has_tma &= all(largest(operand.size) < 2**30 for operand in group.operands)
        self.epilogue = len(walk(store.value for store in group.stores))
        self.prologue = sum(len(walk([x])) - 1 for x in (group.left, *[group.right] * (not group.packing)))
        positions = [size for expr in walk([group.left]) for size in expr.positions]
        atoms = {atom for size in positions for monomial, _ in terms(size) for atom in monomial}
        divisors = [a.right for a in atoms if isinstance(a, Operation) and a.op == "//" and "k" in variables(a.left)]
        self.run = math.gcd(*map(typical, divisors))
        """K is a sequence of runs this long, such as a convolution's channels; 0 if it is one run."""
        self.has_windows = self.run > 0
        self.loaded = self._loaded(group.left, "m"), self.item if group.packing else self._loaded(group.right, "n")
        """The bytes that are loaded for an element of each operand: more, if it is computed or concatenated."""
        stored, column = [store.value for store in group.stores], "j" if group.paired else "n"
        added = [x for x in loads(stored) if x.variables >= {"m", column} and strided(x, "m", column)]
        self.copied = sum(x.dtype.itemsize for x in (*stored, *added))
        """The bytes that TMA moves in the epilogue, for an element of the result."""

    def _loaded(self, operand: Expr, side: str) -> int:
        return max(sum(x.dtype.itemsize for x in loads([operand]) if x.variables >= {side, "k"}), self.item)

    def tilings(self) -> Iterator[Tiling]:
        most = 128 * 64 if self.group.precision == "fp32" else 128 * 256 // (1 if self.target.hopper else 2)
        for m, n in (*itertools.product(_SIDES, _SIDES), *self._uneven_sides()):
            too_large = m > dot_side(self.m) or n > dot_side(self.n)
            if too_large or m * n > most or max(m, n) > 8 * min(m, n):
                continue
            for k in self._depths(m, n):
                for warps in (8,) if m * n > 128 * 128 else (4, 8) if m * n == 128 * 128 else (4,):
                    yield from self._variants(Tiling(m, n, k, warps, 1))
            yield from self._resident(m, n)

    def _uneven_sides(self) -> Iterator[tuple[int, int]]:
        """The narrowest tiles that need no more columns than an even width does, or that just fill whole waves."""
        widths = sorted(_SIDES + UNEVEN_WIDTHS)
        for m in (64, 128):
            down = self.batch * math.ceil(self.m / m)
            counts = {math.ceil(self.n / n) for n in _SIDES}
            counts |= {max(waves * self.target.multiprocessors // down, 1) for waves in (1, 2, 3)}
            fitting = {next((n for n in widths if n * count >= self.n), 0) for count in counts}
            yield from ((m, n) for n in UNEVEN_WIDTHS if n in fitting)

    def _depths(self, m: int, n: int) -> list[int]:
        wanted = (16, 32) if self.group.precision == "fp32" else (64, 128, 256) if m * n <= 64 * 64 else (64,)
        found = {min(min(k * 2 // self.item, 256) if k > 32 else k, dot_side(self.k)) for k in wanted}
        whole = self.run or self.k
        if whole % min(found) and (divisor := math.gcd(whole, min(found))) >= 32:
            found.add(divisor)
        return sorted({max(k, run_length(4)) for k in found} if self.group.packing else found)

    def _variants(self, base: Tiling) -> Iterator[Tiling]:
        steps, tiles = math.ceil(self.k / base.k), self._tiles(base)
        sms = self.target.multiprocessors
        splits = {1}
        if isinstance(self.group.k, int) and tiles <= sms // 2:
            splits |= {math.ceil(steps / math.ceil(steps / n)) for n in (min(sms // tiles, 8), min(sms // tiles, 4))}
        for split in sorted(splits):
            workspace = largest(self.group.batch * (self.group.m + base.m) * (self.group.n + base.n)) * 4 * split
            if split > 1 and (steps < 2 * split or workspace > WORKSPACE_LIMIT):
                continue
            for stages in self._stage_counts(base, tiles * split, math.ceil(steps / split)):
                tiling = replace(base, stages=stages, splits=split)
                yield tiling
                if self.has_tma and base.m >= 64:
                    yield replace(tiling, loads="tma")
        room = self.target.shared - self.copied * base.m * base.n - 1024
        stages = min(room // ((base.m + base.n) * base.k * self.item), 5)
        # In a persistent loop with two dots, each instruction of the tensor cores waits for the one before it.
        suited = base.m * base.n >= 128 * 128 and base.n not in UNEVEN_WIDTHS
        if self.has_tma and tiles > sms and suited and stages >= 3:
            yield replace(base, loads="tma", stages=stages, persistent=True)

    def _stage_counts(self, base: Tiling, programs: int, steps: int) -> list[int]:
        """Half of the shared memory leaves room for a second program, or for the next kernel to start."""
        stage, sms = (base.m + base.n) * base.k * self.item, self.target.multiprocessors
        deepest = min(8 if programs <= 2 * sms else 4, steps + 1)
        half, whole = (min(self.target.shared // parts // stage, deepest) for parts in (2, 1))
        counts = {whole} if base.warps == 8 else {half, min(whole, 5)} if programs <= sms and half < 4 else {half}
        fewest = min(3, max(steps, 2))
        # Programs that share a multiprocessor hide each other's waits, which can be worth more than a deep pipeline.
        fitting = replace(base, stages=fewest).most_together(self.group, self.target)
        if (together := min(math.ceil(programs / sms), fitting, 4)) > 1:
            counts.add(min(self.target.shared // together // stage, deepest))
        if steps > 1 and base.m * base.n > _SIDES[0] ** 2:  # One step has no pipeline, and one tile must remain.
            counts = {min(count, self._most_stages(base)) for count in counts}
        return sorted(count for count in counts if count >= fewest)

    def _most_stages(self, base: Tiling) -> int:
        """Triton keeps the loads of all stages but one, and that one's tile if it is computed or wgmma reads it."""
        sides, wgmma = (base.m, base.n), self.target.hopper and base.m >= 64
        operands = zip(sides, (self.group.left, self.group.right), strict=True)
        current = sum(side for side, x in operands if wgmma or not isinstance(x, Load)) * base.k * self.item
        return 1 + (self.target.shared - current) // ((base.m * self.loaded[0] + base.n * self.loaded[1]) * base.k)

    def _resident(self, m: int, n: int) -> Iterator[Tiling]:
        is_weight = isinstance(self.group.right, Load) and self.group.operands[self.group.right.operand].constant
        if not isinstance(self.group.k, int) or not is_weight or self.item > 2 or m * n > 64 * 128:
            return
        if (m + n) * (self.k + 16) * self.item > self.target.shared * 0.7:
            return
        inputs = m * (1 + self.prologue // 3) * self.k // 2
        for warps in (4, 8):
            # Triton spreads the warps of a chain of dots along one side of the tile only.
            spreads = self.k <= 256 or m >= 16 * warps or (m < 64 and m < n >= 8 * warps)
            if spreads and (inputs + m * n) / (32 * warps) <= 200 and (warps == 4 or (m + n) * self.k > 1 << 15):
                yield Tiling(m, n, min(256, dot_side(self.k)), warps, 1, "resident")

    def _tiles(self, tiling: Tiling) -> int:
        return self.batch * math.ceil(self.m / tiling.m) * math.ceil(self.n / tiling.n)

    def cycles(self, t: Tiling) -> float:
        programs, sms = self._tiles(t) * t.splits, self.target.multiprocessors
        per_sm = math.ceil(programs / sms)
        resident = t.loads == "resident"
        steps = math.ceil(math.ceil(self.k / t.k) / t.splits)
        depth = self.k if resident else steps * t.k
        together = 1 if t.persistent else min(t.most_together(self.group, self.target), per_sm)
        waves = math.ceil(per_sm / together)

        moved = (min(t.m, self.m) + min(t.n, self.n) * (1.5 if resident else 1)) * min(depth, self.k) * self.item
        memory = max(per_sm * moved / 300, programs * moved / (70 * sms))
        rate = 4096 * 2 / self.item * (t.n / max(t.n, 32 + t.n / 2) if t.m >= 64 and self.target.hopper else 0.28)
        rate *= 1 if t.loads == "tma" else 0.9
        if self.group.precision == "fp32":  # The fewer results a thread has, the more of its time goes on loads.
            rate = 6 * (t.m * t.n / (32 * t.warps)) ** 0.65
        arithmetic = per_sm * t.m * depth * (2 * t.n / rate + self.prologue / 36 + self.has_windows / 56)
        arithmetic += per_sm * t.n * depth / 16 if self.group.packing else 0
        latency = waves * (1.75 * depth if resident else steps * (133 + 178 / (t.stages - 1)))
        epilogue = per_sm * t.m * t.n * (self.epilogue + 8) / 96 / (1.3 if together > 1 else 1)
        starts = 1 if t.persistent else waves
        joining = (t.splits > 1) * (1300 + (t.splits + 1) * t.m * t.n / 8)
        parts = memory, arithmetic, latency
        main = max(parts) + 0.42 * (sum(parts) - max(parts))
        first_slice = 300 if resident else (t.m + t.n) * t.k * self.item / 60
        total = main + epilogue + joining + 2500 * (starts - 1) + 440 * starts * (t.loads == "tma") + first_slice
        return total * (1.1 if t.n in UNEVEN_WIDTHS else 1)
