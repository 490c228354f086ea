"""The sections of a template that store one run of adjacent results, and load what that needs ahead of time."""

from collections.abc import Sequence

from hotroute.compiler.codegen.hopper.printer import TYPES, CudaPrinter, adjacent
from hotroute.compiler.ir.groups import Store
from hotroute.compiler.ir.scalar import Expr, Load, Tile, walk
from hotroute.core.tensors import DType


def sum_at(dtype: DType, place: int) -> Expr:
    """Stands for one of the run's accumulators."""
    return Tile(dtype, (), f"sum[{place}]")


class Epilogue:
    """`stores` are those of the run of columns `v` in the row `m`. A thread has `LINES` rows."""

    def __init__(self, p: CudaPrinter, stores: Sequence[Store]) -> None:
        self.p, self.stores = p, stores
        self.expressions = walk(expr for store in stores for expr in (store.value, *store.indices))
        direct = (x for x in self.expressions if isinstance(x, Load) and not x.children)
        self.runs = {f"vector{number}": run for number, run in enumerate(adjacent(direct))}
        self.by_row = {name for name, run in self.runs.items() if "m" in run[0].variables}

    def registers(self, lines: int) -> int:
        """For what one run of columns fetches."""
        words = {name: -(-len(run) * run[0].dtype.itemsize // 4) for name, run in self.runs.items()}
        return max(sum(count * (lines if name in self.by_row else 1) for name, count in words.items()), 1)

    def sections(self) -> dict[str, str]:
        p = self.p
        fields = (
            f"    Vector<{TYPES[run[0].dtype]}, {len(run)}> {name}{'[LINES]' * (name in self.by_row)};"
            for name, run in self.runs.items()
        )
        return {
            "fetched": "\n".join(fields),
            "fetch_columns": p.section(3, lambda: self._fetch(by_row=False)),
            "fetch_rows": p.section(4, lambda: self._fetch(by_row=True)),
            "epilogue": p.section(4, self._finish),
            "report": p.section(1, lambda: p.report_faults(self.expressions)),
        }

    def _field(self, name: str) -> str:
        return f"found.{name}{'[line]' * (name in self.by_row)}"

    def _fetch(self, by_row: bool) -> None:
        for name, run in self.runs.items():
            if (name in self.by_row) == by_row:
                self.p.line(f"{self._field(name)} = {self.p.load(run)};")

    def _finish(self) -> None:
        for name, run in self.runs.items():
            for place, load in enumerate(run):
                self.p.provide(load, f"{self._field(name)}.at[{place}]")
        for tile in (x for x in self.expressions if isinstance(x, Tile)):
            self.p.provide(tile, tile.name)
        for stores in adjacent(self.stores):
            self.p.store(stores)
