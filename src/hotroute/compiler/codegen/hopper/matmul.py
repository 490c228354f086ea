"""Fills in the template of the warp-specialised matmul, `matmul.cuh`, for one group and tiling."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Literal

from hotroute.compiler.codegen.hopper.epilogue import Epilogue, sum_at
from hotroute.compiler.codegen.hopper.operands import Copies, Operands
from hotroute.compiler.codegen.hopper.printer import CudaPrinter
from hotroute.compiler.codegen.hopper.templates import SHARED_OVERHEAD, declarations, template, wgmma
from hotroute.compiler.codegen.printer import loads
from hotroute.compiler.codegen.tactic import Candidate, Counters
from hotroute.compiler.codegen.writer import DEPENDENT, PREFETCH, PREFETCH_LIMIT, PRELOAD
from hotroute.compiler.ir.groups import Contraction, Operand, Store
from hotroute.compiler.ir.scalar import Expr, Rewriter, Tile, variable
from hotroute.compiler.ir.target import Target
from hotroute.core.knobs import Route
from hotroute.core.sizes import Size, ceil_div, is_multiple, largest, minimum
from hotroute.core.tensors import FLOAT32, INT32

_RUN = 8
_WORKING_REGISTERS = 44
"""What a consumer needs beside its accumulators and what it has fetched."""


@dataclass(frozen=True)
class SpecialisedTiling:
    m: int
    n: int
    depth: int
    """Bytes of K in one stage."""
    consumers: Literal["single", "cooperative", "pingpong"]
    stages: int
    cluster: tuple[int, int] = (1, 1)
    """Blocks down and across."""
    resident: int = 1
    """Blocks on one multiprocessor."""
    splits: int = 1
    """The parts of K that each tile of the last, partial wave is cut into."""

    def __str__(self) -> str:
        notes = [f"cluster {self.cluster[0]}x{self.cluster[1]}"] * (self.blocks > 1)
        notes += [f"split {self.splits}"] * (self.splits > 1) + [f"{self.resident} blocks"] * (self.resident > 1)
        return " ".join([f"{self.m}x{self.n}x{self.depth}B s{self.stages} {self.consumers}", *notes])

    @property
    def blocks(self) -> int:
        return self.cluster[0] * self.cluster[1]

    @property
    def sharers(self) -> int:
        """The warpgroups that work on one tile."""
        return 2 if self.consumers == "cooperative" else 1

    @property
    def accumulators(self) -> int:
        """In each thread."""
        return self.m * self.n // (128 * self.sharers)

    @property
    def threads(self) -> int:
        """Only a whole warpgroup of producers can give its registers to the consumers."""
        return 160 if self.consumers == "single" else 384 if self.accumulators > 64 else 288

    @property
    def registers(self) -> int:
        """Of a consumer's thread. A quarter of a multiprocessor has 512 for each lane, and holds whole warps."""
        return 232 if self.threads == 384 else min(512 // -(-self.threads * self.resident // 128) // 8 * 8, 255)

    def copied_rows(self, group: Contraction) -> int:
        """Of the left operand, into each stage."""
        return self.m if self.blocks > 1 else min(self.m, (max(largest(group.m), 1) + 7) // 8 * 8)

    def stage_bytes(self, group: Contraction) -> int:
        return (self.copied_rows(group) + self.n) * self.depth

    def shared_bytes(self, group: Contraction) -> int:
        return self.stages * self.stage_bytes(group) + (self.m - self.copied_rows(group)) * self.depth + SHARED_OVERHEAD

    def grid(self, group: Contraction) -> tuple[Size, Size]:
        """How many clusters' worth of tiles there are, down and across."""
        return ceil_div(group.m, self.m * self.cluster[0]), ceil_div(group.n, self.n * self.cluster[1])

    def wave(self, target: Target) -> int:
        """The clusters that run at once."""
        return target.multiprocessors * self.resident // self.blocks


def write_matmul(
    group: Contraction, operands: Operands, target: Target, route: Route, tiling: SpecialisedTiling
) -> Candidate:
    p, item = CudaPrinter(group, route), group.left.dtype.itemsize
    (down, across), wave, depth = tiling.grid(group), tiling.wave(target), tiling.depth // item
    high, wide = tiling.cluster
    copies = Copies(p, group, operands, (tiling.copied_rows(group) // wide, tiling.n // high, depth))
    p.declare("b", "m", "v")
    epilogue, total = Epilogue(p, _stores_of_a_run(group)), INT32 if group.precision == "int8" else FLOAT32

    whole, units, sections = 0, group.batch * down * across, {"parts": "(void*)0", "counters": "(void*)0"}
    if tiling.splits > 1:
        assert isinstance(units, int)
        whole, cut = units // wave * wave, units % wave * tiling.blocks
        units = whole + (units - whole) * tiling.splits
        sections["parts"] = p.pointer(p.add(Operand(total, cut * tiling.splits * tiling.m * tiling.n)), writes=True)
        sections["counters"] = p.pointer(p.add(Counters(INT32, cut * 4 * tiling.sharers)), writes=True)

    lines, runs = tiling.m // tiling.sharers // 32, tiling.n // 32
    spare = tiling.registers - tiling.accumulators - _WORKING_REGISTERS
    fitting = max(spare // epilogue.registers(lines), 0)
    ahead = runs if fitting >= runs else max(fitting - 1, min(fitting, 1))
    dependent = route[DEPENDENT]
    constants: dict[str, float] = {
        **{"ROWS": tiling.m, "COLUMNS": tiling.n, "DEPTH_BYTES": tiling.depth, "STAGES": tiling.stages},
        **{"THREADS": tiling.threads, "RESIDENT": tiling.resident, "CLUSTER_ROWS": high, "CLUSTER_COLUMNS": wide},
        **{"CONSUMERS": 1 + (tiling.consumers != "single"), "PINGPONG": int(tiling.consumers == "pingpong")},
        **{"SPLITS": tiling.splits, "WHOLE": whole, "AHEAD": ahead, "HELD": ahead * (tiling.splits == 1)},
        **{"COPIED_ROWS": tiling.copied_rows(group), "BATCHED": int(group.batch != 1)},
        "RAGGED_ROWS": int(not is_multiple(group.m, tiling.m * high)),
        "RAGGED_COLUMNS": int(not is_multiple(group.n, tiling.n * wide)),
        "EARLY_WEIGHTS": int(route[PRELOAD] and group.operands[operands.right.operand].constant),
    }
    sizes = {"rows": group.m, "columns": group.n, "down": down, "across": across, "units": units}
    sizes["steps"] = operands.steps(depth)
    sections |= {
        "constants": declarations(p, constants, Sum=total, Product=group.product),
        "multiply": wgmma(group.precision, tiling.n),
        "cluster": f"__cluster_dims__({tiling.blocks}, 1, 1)" if tiling.blocks > 1 else "",
        "sizes": p.section(1, lambda: p.define(sizes)),
        "prefetch_maps": p.section(2, p.prefetch_maps),
        "copy_right": p.section(4, lambda: copies.copy_right(multicast=high > 1)),
        "locate_left": p.section(4, copies.locate_left),
        "copy_left": p.section(5, lambda: copies.copy_left(multicast=wide > 1)),
        "prefetch": p.section(1, lambda: _prefetch(p, group) if dependent and route[PREFETCH] else None),
        **epilogue.sections(),
    }
    sections["sizes"] = p.lengths() + sections["sizes"]
    text = template("matmul").substitute(sections, entry=group.kind, parameters=p.parameters())
    shared = tiling.shared_bytes(group)
    blocks = minimum(units, wave) * tiling.blocks
    return p.finish(text, tiling.threads, shared, copies.layouts, blocks, dependent, str(tiling))


@lru_cache(maxsize=64)
def _stores_of_a_run(group: Contraction) -> Sequence[Store]:
    stores, dtype = [], group.product
    column, count = ("j", _RUN // 2) if group.paired else ("n", _RUN)
    for place in range(count):
        sums = {"even": 2 * place, "odd": 2 * place + 1} if group.paired else {"acc": place}
        tiles: dict[Expr, Expr] = {Tile(dtype, (), name): sum_at(dtype, at) for name, at in sums.items()}
        rewriter = Rewriter({column: count * variable("v", group.n // _RUN) + place}, tiles.get)
        stores += [store.rewritten(rewriter) for store in group.stores]
    return stores


def _prefetch(p: CudaPrinter, group: Contraction) -> None:
    used = loads(group.expressions)
    for slot in sorted({load.operand for load in used} - {load.operand for load in used if load.children}):
        if (operand := group.operands[slot]).constant and operand.nbytes <= PREFETCH_LIMIT:
            p.line(f"prefetch({p.pointer(slot)}, {operand.nbytes});")
