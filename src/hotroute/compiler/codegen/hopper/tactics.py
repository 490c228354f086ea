"""The tilings worth trying for the warp-specialised matmul, and a model of their time."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Literal

from hotroute.compiler.codegen.hopper.matmul import SpecialisedTiling, write_matmul
from hotroute.compiler.codegen.hopper.operands import Operands, operands_of
from hotroute.compiler.codegen.hopper.printer import can_print
from hotroute.compiler.codegen.hopper.templates import INSTRUCTIONS
from hotroute.compiler.codegen.matmul_tactics import SPLIT_K, TMA
from hotroute.compiler.codegen.splits import WORKSPACE_LIMIT
from hotroute.compiler.codegen.tactic import Tactic, trait
from hotroute.compiler.ir.groups import Contraction
from hotroute.compiler.ir.scalar import walk
from hotroute.compiler.ir.target import Target
from hotroute.core.knobs import Route
from hotroute.core.sizes import largest, typical

SPECIALISED = trait("matmul.specialised", "On sm_90, run a matmul or convolution as a warp-specialised CUDA kernel.")
CLUSTER = trait("matmul.cluster", "Pair the blocks of such a kernel, so that a tile they share is loaded once.")

_SHAPES: dict[Literal["single", "cooperative", "pingpong"], dict[int, tuple[int, ...]]] = {
    "single": {64: (32, 64, 96, 128)},
    "cooperative": {128: (32, 64, 96, 128, 160, 192, 224, 256), 256: (32, 64, 96, 128, 160)},
    "pingpong": {64: (128, 192, 256), 128: (32, 64, 96, 128, 160)},
}
"""The columns that go with each number of rows."""
_MOST_STAGES = 24


def specialised_tactics(group: Contraction, target: Target, route: Route) -> Iterator[Tactic]:
    small = all(largest(operand.size) < 2**30 for operand in group.operands)
    if not (target.warp_specialised and small and group.precision in INSTRUCTIONS):
        return
    if can_print(group.stored) and (operands := operands_of(group)):
        model = _SpecialisedCosts(group, operands, target)
        for tiling in model.tilings():
            traits = [SPECIALISED, TMA, *[CLUSTER] * (tiling.blocks > 1), *[SPLIT_K] * (tiling.splits > 1)]
            write = partial(write_matmul, group, operands, target, route, tiling)
            yield Tactic(model.cycles(tiling), write, frozenset(traits))


class _SpecialisedCosts:
    """Constants are in clock cycles and bytes per cycle, fitted to timings on an H100."""

    def __init__(self, group: Contraction, operands: Operands, target: Target) -> None:
        self.group, self.operands, self.target = group, operands, target
        self.m, self.n, self.item = max(typical(group.m), 1), typical(group.n), group.left.dtype.itemsize
        self.epilogue = len(walk(store.value for store in group.stores))
        self.depth = min((128, 64, 32), key=lambda depth: typical(operands.steps(depth // self.item)) * (depth + 32))
        self.steps = typical(operands.steps(self.depth // self.item))

    def tilings(self) -> Iterator[SpecialisedTiling]:
        for consumers, shapes in _SHAPES.items():
            for m, widths in shapes.items():
                for n in widths:
                    if m <= max(self.m + 63, 64) and n <= self.n:
                        yield from self._variants(SpecialisedTiling(m, n, self.depth, consumers, 0))

    def _variants(self, base: SpecialisedTiling) -> Iterator[SpecialisedTiling]:
        tiles, sms = self._tiles(base), self.target.multiprocessors
        if (base.consumers == "pingpong" and tiles <= sms) or (
            base.consumers == "single" and tiles > 4 * sms and self.m > 64
        ):
            return
        # Half of the shared memory leaves room for a second block, or for the next kernel to start.
        for resident in (1, 2) if base.accumulators <= (64 if base.consumers == "single" else 32) else (1,):
            room = (self.target.shared + 1024) // resident - 1024 - base.shared_bytes(self.group)
            needed = self.steps * math.ceil(tiles / sms / resident)
            stages = min(room // base.stage_bytes(self.group), _MOST_STAGES, max(needed, 2))
            if resident > 1 or stages * base.stage_bytes(self.group) > self.target.shared // 2 or base.threads > 160:
                for tiling in self._clustered(replace(base, stages=stages, resident=resident)):
                    yield tiling
                    yield from self._split(tiling)

    def _clustered(self, base: SpecialisedTiling) -> Iterator[SpecialisedTiling]:
        yield base
        if base.resident == 1 and base.m * base.n >= 128 * 96 and self.m >= base.m:
            if base.n % 64 == 0 and self.m > base.m:
                yield replace(base, cluster=(2, 1))
            if self.n > base.n:
                yield replace(base, cluster=(1, 2))

    def _split(self, base: SpecialisedTiling) -> Iterator[SpecialisedTiling]:
        fixed = all(isinstance(size, int) for size in (self.group.batch, self.group.m, self.group.n, self.group.k))
        wave = self.target.multiprocessors // base.blocks
        if fixed and (tail := self._tiles(base) % base.wave(self.target)):
            most = min(wave // tail, self.steps // 4, 8)
            for splits in {most, most // 2} - {0, 1}:
                if tail * base.blocks * splits * base.m * base.n * 4 <= WORKSPACE_LIMIT:
                    yield replace(base, splits=splits)

    def _tiles(self, tiling: SpecialisedTiling) -> int:
        down, across = tiling.grid(self.group)
        return max(typical(self.group.batch * down), 1) * typical(across)

    def cycles(self, t: SpecialisedTiling) -> float:
        tiles, wave = self._tiles(t), self.target.multiprocessors // t.blocks
        full, tail = divmod(tiles, wave)
        waves = full + bool(tail)
        busy = min(tiles * t.splits, wave) * t.blocks
        slabs, fraction = t.m // 64, t.depth / 128
        tensor = slabs * max(2 * t.n, 64 + t.n) * fraction
        moved = (t.copied_rows(self.group) / t.cluster[1] + t.n / t.cluster[0]) * t.depth
        memory = max(moved * busy / 7500, t.stage_bytes(self.group) / 90)
        step = max(tensor, memory, 900 / (t.stages - 1)) + 0.12 * min(tensor, memory) + 20
        main = (full + bool(tail) / t.splits) * self.steps * step
        epilogue = 500 + t.accumulators * (self.epilogue + 4) * (1.3 if t.sharers == 2 else 0.9)
        hidden = t.consumers == "pingpong" or t.resident > 1
        exposed = epilogue + (waves - 1) * (max(epilogue - self.steps * step, 0) / 2 if hidden else epilogue)
        joining = (t.splits > 1) * (1500 + (t.splits + 1) * t.m * t.n / 12)
        return 1.2 * (500 * (t.blocks > 1) + main + exposed + joining - 500)
