"""Fills in the template of the matrix-vector product with packed weights, `gemv.cuh`."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial

from hotroute.compiler.codegen.hopper.printer import CudaPrinter, adjacent, can_print
from hotroute.compiler.codegen.hopper.templates import declarations, template
from hotroute.compiler.codegen.printer import loads
from hotroute.compiler.codegen.tactic import Candidate, Tactic
from hotroute.compiler.codegen.writer import DEPENDENT
from hotroute.compiler.ir.few_rows import are_few
from hotroute.compiler.ir.groups import Contraction, Packing
from hotroute.compiler.ir.packed import run_length
from hotroute.compiler.ir.scalar import Expr, Load, Rewriter, Tile, variable, walk
from hotroute.compiler.ir.target import Target
from hotroute.core.knobs import Route
from hotroute.core.sizes import Size, symbols_in, typical
from hotroute.core.tensors import FLOAT16, FLOAT32, DType

_VECTOR = 8
_MOST_VECTORS = 8
"""Of inputs, for one thread."""
_COMBINE = {"sum": "{} + {}", "max": "larger({}, {})", "min": "smaller({}, {})"}


def packed_gemv_tactics(group: Contraction, target: Target, route: Route) -> Iterator[Tactic]:
    if not (target.warp_specialised and group.packing and _suits(group)):
        return
    steps = math.ceil(typical(group.k) / (4 * run_length(group.packing.bits)))
    for rows in (16, 32, 64):
        for warps in (4,) if steps <= 4 else (8, 16) if steps * rows >= 1024 else (8,):
            layout = _Layout(group, group.packing, rows, warps)
            fits = layout.shared_bytes <= target.shared and layout.vectors <= _MOST_VECTORS
            if fits and rows < typical(group.n) + 16:
                yield Tactic(layout.cycles(target), partial(_write, layout, route))


def _suits(group: Contraction) -> bool:
    fixed = isinstance(group.k, int) and isinstance(group.n, int) and group.batch == 1 and not group.sliding
    few = are_few(group.m) and set(group.lengths).isdisjoint(symbols_in([group.m]))
    plain = all(x.dtype == FLOAT32 and x.op in _COMBINE for x in group.statistics)
    return fixed and few and plain and group.left.dtype == FLOAT16 and can_print((group.left, *group.stored))


@dataclass(frozen=True)
class _Layout:
    group: Contraction
    packing: Packing
    rows: int
    """Of the weights, in one block."""
    warps: int

    @property
    def runs(self) -> int:
        return typical(self.group.k) // run_length(self.packing.bits)

    @property
    def vectors(self) -> int:
        return math.ceil(typical(self.group.k) / _VECTOR / (32 * self.warps))

    @property
    def tiles(self) -> int:
        return math.ceil(typical(self.group.n) / self.rows)

    @cached_property
    def factor(self) -> DType:
        """The type that holds every scale and zero point exactly."""
        operands, packing = self.group.operands, self.packing
        small = abs(packing.zero) <= 2048 if packing.zeros is None else operands[packing.zeros].dtype.itemsize == 1
        return FLOAT16 if small and operands[packing.scales].dtype == FLOAT16 else FLOAT32

    @property
    def pitches(self) -> tuple[int, int]:
        """Of the words and of the factors: the least that are 4 more than a multiple of 8."""
        blocks = typical(self.group.k) // self.packing.block
        return self.runs + (4 - self.runs) % 8, blocks + (4 - blocks) % 8

    @property
    def shared_bytes(self) -> int:
        words, factors = self.pitches
        weights = self.rows * (16 * words + 2 * self.factor.itemsize * factors)
        sums = self.runs + self.warps * (self.rows + len(self.group.statistics) + 1)
        return weights + 2 * typical(self.group.k) + 4 * sums + 32

    def cycles(self, target: Target) -> float:
        per_sm = math.ceil(max(typical(self.group.m), 1) * self.tiles / target.multiprocessors)
        together = min(target.shared // (self.shared_bytes + 1024) or 1, 32 // self.warps, per_sm)
        inputs = typical(self.group.k) * (len(walk([self.group.left])) + 3) / 128
        work = per_sm * (self.rows * self.runs * 16 / 80 + inputs)
        return work + math.ceil(per_sm / together) * 600 / min(together * self.warps / 8, 2)


def _write(layout: _Layout, route: Route) -> Candidate:
    group, packing, p = layout.group, layout.packing, CudaPrinter(layout.group, route)
    constants = {
        **{"ROWS": layout.rows, "THREADS": 32 * layout.warps, "DEPTH": typical(group.k), "COLUMNS": typical(group.n)},
        **{"BITS": packing.bits, "BLOCK": packing.block, "STATISTICS": len(group.statistics)},
        **dict(zip(("WORDS_PITCH", "FACTORS_PITCH"), layout.pitches, strict=True)),
        "SHARED_BYTES": layout.shared_bytes,
    }
    body = p.section(1, _Body(p, layout).write)
    body = p.lengths() + body
    sections = {"constants": declarations(p, constants, Factor=layout.factor), "body": body}
    text = template("gemv").substitute(sections, entry=group.kind, parameters=p.parameters())
    name, blocks = f"gemv {layout.rows} rows w{layout.warps}", group.m * layout.tiles
    return p.finish(text, 32 * layout.warps, layout.shared_bytes, (), blocks, route[DEPENDENT], name)


class _Body:
    """A thread takes some vectors of the inputs, `v0` and so on, and then at most one column of the result."""

    def __init__(self, p: CudaPrinter, layout: _Layout) -> None:
        self.p, self.layout, self.group = p, layout, layout.group
        self.statistics: dict[Expr, Expr] = {
            reduced: Tile(FLOAT32, (), f"statistic{number}") for number, reduced in enumerate(self.group.statistics)
        }

    def write(self) -> None:
        p, group, packing = self.p, self.group, self.layout.packing
        owns_a_column = self._define_variables()
        zeros = packing.zero if packing.zeros is None else p.pointer(packing.zeros)
        p.line(f"copy_weights(shared, tile * ROWS, {p.pointer(packing.words)}, {p.pointer(packing.scales)}, {zeros});")
        inputs, terms = self._elements(group.left, "k"), [self._elements(x.args[0], "c") for x in self.statistics]
        needed = [*(x for vectors in (inputs, *terms) for vector in vectors for x in vector), *group.stored]
        self._fetch(needed, lambda load: group.operands[load.operand].constant)
        p.line("wait_for_kernel_ahead();")
        p.line("if (RELEASE == STARTED) release_next_kernel();")
        self._fetch(needed, lambda _: True)
        for number, (reduced, vectors) in enumerate(zip(group.statistics, terms, strict=True)):
            p.provide(self.statistics[reduced], self._reduced(reduced.op, vectors, number))
        for number, vector in enumerate(inputs):
            p.line(f"keep_inputs(shared, thread + {number} * THREADS, {{{', '.join(map(p.value, vector))}}});")
        for load in loads(group.stored):
            if not any(isinstance(x, Tile) for x in walk([load])):
                p.value(load)
        p.line("multiply_rows(shared);")
        rows = {"even": "2 * thread", "odd": "2 * thread + 1"} if group.paired else {"acc": "thread"}
        with p.block(f"if ({owns_a_column}) "):
            for name, row in rows.items():
                p.provide(Tile(FLOAT32, (), name), p.named(f"sum_of(shared, {row})"))
            for store in group.stores:
                p.store([store])
        p.report_faults(walk(needed))

    def _define_variables(self) -> str:
        """A thread with no vector or column of its own repeats another's loads. Returns the test for a column."""
        p, group, layout = self.p, self.group, self.layout
        column, each = ("j", 2) if group.paired else ("n", 1)
        width, columns, rows = layout.rows // each, typical(group.n) // each, p.size(group.m)
        p.line(f"const Offset m = blockIdx.x % {rows}, tile = blockIdx.x / {rows};")
        p.line(f"const Offset {column} = min(tile * {width} + thread % {width}, Offset({columns - 1}));")
        p.declare("m", column)
        for number in range(layout.vectors):
            p.line(f"const Offset v{number} = min(thread + {number} * THREADS, (RUNS - 1) * PARTS + thread % PARTS);")
            p.declare(f"v{number}")
        return f"thread < {width} && tile * {width} + thread < {columns}"

    def _elements(self, expr: Expr, over: str) -> list[list[Expr]]:
        """`expr` at each place of each vector: four neighbours in a run's first half, and the same in its second."""
        length = run_length(self.layout.packing.bits)
        parts, places = length // _VECTOR, [i + half * length // 2 for i in range(4) for half in range(2)]

        def first(number: int) -> Size:
            vector = variable(f"v{number}", self.layout.runs * parts)
            return vector // parts * length + vector % parts * 4

        return [
            [Rewriter({over: first(number) + place}, self.statistics.get)(expr) for place in places]
            for number in range(self.layout.vectors)
        ]

    def _fetch(self, roots: Iterable[Expr], wanted: Callable[[Load], bool]) -> None:
        p = self.p
        for run in adjacent(x for x in loads(roots) if not x.children and not p.has(x) and wanted(x)):
            vector = p.named(p.load(run))
            for place, load in enumerate(run):
                p.provide(load, f"{vector}.at[{place}]")

    def _reduced(self, op: str, vectors: Sequence[Sequence[Expr]], number: int) -> str:
        p, combine, parts = self.p, _COMBINE[op].format, []
        for place, vector in enumerate(vectors):
            part = self._folded(combine, map(p.value, vector))
            if op == "sum" and (place + 1) * 32 * self.layout.warps * _VECTOR > typical(self.group.k):
                part = p.named(f"v{place} == thread + {place} * THREADS ? {part} : 0.0f")
            parts.append(part)
        function = f"[](float a, float b) {{ return {combine('a', 'b')}; }}"
        return p.named(f"across_block(shared.statistics[{number}], {self._folded(combine, parts)}, {function})")

    def _folded(self, combine: Callable[[str, str], str], values: Iterable[str]) -> str:
        first, *rest = values
        for value in rest:
            first = self.p.named(combine(first, value))
        return first
