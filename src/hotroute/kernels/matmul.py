"""The tiled matmul kernel. Convolutions are the same kernel, with sliding windows in the left operand's offsets."""

import math
from dataclasses import dataclass
from typing import Literal

from hotroute.core.knobs import Knob, Route
from hotroute.core.sizes import Index, Size, always_le, ceil_div, is_multiple, largest, minimum, typical
from hotroute.core.tensors import BOOL, FLOAT32, INT32
from hotroute.ir.groups import Contraction, Operand, Precision, Store
from hotroute.ir.scalar import Expr, Rewriter, Tile
from hotroute.kernels.strided import Strided, strided
from hotroute.kernels.tactic import Candidate, Counters, Target, power_of_two
from hotroute.kernels.writer import Role, Writer, loads
from hotroute.plan.program import Pointer, TensorMap

UNROLL = Knob(
    "matmul.unroll",
    "small",
    ("none", "small", "all"),
    "The tiles whose loop ptxas may unroll. From 128x128 up, that can take it seconds for each tactic.",
)

_ROLLED_AREA = {"none": 0, "small": 128 * 128, "all": math.inf}
_GROUPED_BYTES = 12 << 20
"""When both operands are larger than this, tiles are visited in bands, so that what they share stays in L2."""
_BAND = 8


@dataclass(frozen=True)
class Tiling:
    m: int
    n: int
    k: int
    warps: int
    stages: int
    loads: Literal["pipelined", "resident", "tma"] = "pipelined"
    """`resident` has no loop: all of the weights' tile is loaded before the wait, and all of the input's after it."""
    splits: int = 1
    """Programs that share a tile, each taking a part of K. The last to finish adds the parts in a fixed order."""
    persistent: bool = False

    def __str__(self) -> str:
        notes = [self.loads] * (self.loads != "pipelined") + ["persistent"] * self.persistent
        notes += [f"split {self.splits}"] * (self.splits > 1)
        return " ".join([f"{self.m}x{self.n}x{self.k} w{self.warps} s{self.stages}", *notes])


def dot(left: str, right: str, accumulator: str | None, precision: Precision) -> str:
    options = {"fp32": 'input_precision="ieee"', "tf32": 'input_precision="tf32"', "int8": "out_dtype=tl.int32"}
    option = f", {options[precision]}" if precision in options else ""
    return f"tl.dot({left}, {right}{f', {accumulator}' if accumulator else ''}{option})"


def tma_operands(group: Contraction) -> tuple[Strided, Strided] | None:
    left, right = strided(group.left, "m", "k"), strided(group.right, "n", "k")
    if group.batch == 1 and always_le(1, group.k) and left and right and _suits_tma(left) and _suits_tma(right):
        return left, right
    return None


def _suits_tma(access: Strided) -> bool:
    return access.aligned and isinstance(access.start, int) and access.dtype.itemsize <= 4 and access.dtype != BOOL


def write_matmul(group: Contraction, target: Target, route: Route, tiling: Tiling) -> Candidate:
    return _Matmul(group, target, route, tiling).write()


class _Matmul:
    def __init__(self, group: Contraction, target: Target, route: Route, tiling: Tiling) -> None:
        self.group, self.tiling = group, tiling
        self.down, self.across = ceil_div(group.m, tiling.m), ceil_div(group.n, tiling.n)
        self.tiles = group.batch * self.down * self.across
        programs = minimum(self.tiles, target.multiprocessors) if tiling.persistent else self.tiles * tiling.splits
        self.w = Writer(group, target, route, tiling.warps, programs)
        self.total = INT32 if group.precision == "int8" else FLOAT32
        self.column = "j" if group.paired else "n"
        self.w.contiguous |= {"ka", "kb", self.column}

    def write(self) -> Candidate:
        w, tiling = self.w, self.tiling
        if tiling.persistent:
            w.wait()
            with w.block(f"for tile in tl.range(pid, {w.size(self.tiles)}, {w.size(w.programs)}, flatten=True)"):
                self._locate()
                self._accumulate()
                self._epilogue()
            w.main_loop_done()
            return w.finish(str(tiling), tiling.stages)

        w.line(f"tile = pid // {tiling.splits}" if tiling.splits > 1 else "tile = pid")
        self._locate()
        # A small tile has registers to spare, and a short life in which every load's latency shows.
        small = tiling.m * tiling.n <= 32 * 32 * tiling.warps and tiling.splits == 1
        epilogue = [store.value for store in self.group.stores] if small else []
        if tiling.loads == "resident":
            self._resident(epilogue)
        else:
            w.wait(epilogue)
            w.preload(epilogue)
            self._accumulate()
        w.main_loop_done()
        if tiling.splits > 1:
            self._join_splits()
        else:
            self._epilogue()
        rolled = tiling.loads != "resident" and tiling.m * tiling.n >= _ROLLED_AREA[w.route[UNROLL]]
        return w.finish(str(tiling), tiling.stages, rolled)

    def _locate(self) -> None:
        """Finds the batch, rows and columns of tile number `tile`."""
        w, group, tiling = self.w, self.group, self.tiling
        w.define("tile", Role.SCALAR)
        tile, plane = Index("tile", self.tiles).dim, self.down * self.across
        if group.batch != 1:
            w.define("b", Role.SCALAR, w.size(tile // plane))
            w.define("place", Role.SCALAR, w.size(tile % plane))
            tile = Index("place", plane).dim
        rows, columns, depth = typical(group.m), typical(group.n), typical(group.k)
        if min(rows, columns) * depth * group.left.dtype.itemsize > _GROUPED_BYTES:
            band = _BAND * self.across
            height = w.size(minimum(self.down - tile // band * _BAND, _BAND))
            row = f"({w.size(tile // band * _BAND)} + {w.size(tile % band)} % {height})"
            column = f"{w.size(tile % band)} // {height}"
        elif rows < columns:  # neighbouring programs share the larger operand's tile, so it leaves memory once
            row, column = w.size(tile % self.down), w.size(tile // self.down)
        else:
            row, column = w.size(tile // self.across), w.size(tile % self.across)
        w.line(f"m0 = {row} * {tiling.m}")
        w.line(f"n0 = {column} * {tiling.n}")
        w.tile("m", Role.ROW, "m0", tiling.m, group.m)
        w.tile("n", Role.COLUMN, "n0", tiling.n, group.n)
        if group.paired:
            w.tile("j", Role.COLUMN, f"{column} * {tiling.n // 2}", tiling.n // 2, group.n // 2)

    def _accumulate(self) -> None:
        w, group, tiling = self.w, self.group, self.tiling
        steps = ceil_div(group.k, tiling.k)
        span = w.size(steps)
        if tiling.splits > 1:
            each = ceil_div(steps, tiling.splits)
            first = w.named(f"pid % {tiling.splits} * {each}")
            span = (
                f"{first}, {first} + {each}"
                if each * tiling.splits == steps
                else f"{first}, tl.minimum({first} + {each}, {steps})"
            )
        w.line(f"acc = tl.full([{tiling.m}, {tiling.n}], 0, tl.{self.total.name})")
        w.define("step", Role.STEP)
        if tiling.loads == "tma":
            operands = tma_operands(group)
            assert operands is not None
            left = w.descriptor(_recipe(operands[0], (group.m, group.k), (tiling.m, tiling.k)))
            right = w.descriptor(_recipe(operands[1], (group.n, group.k), (tiling.n, tiling.k)))
            with w.block(f"for step in range({span})"):
                a, b = (w.named(f"{d}.load([{i}, step * {tiling.k}])") for d, i in ((left, "m0"), (right, "n0")))
                w.line(f"acc = {dot(a, f'tl.trans({b})', 'acc', group.precision)}")
            return
        lanes = self._depth_lanes("", tiling.k)
        with w.block(f"for step in range({span})"):
            operands_here = self._operands(Index("step", steps).dim * tiling.k, lanes, tiling.k)
            w.line(f"acc = {dot(*self._tiles(operands_here, lanes, tiling.k), 'acc', group.precision)}")

    def _resident(self, epilogue: list[Expr]) -> None:
        w, tiling, depth = self.w, self.tiling, self.group.k
        assert isinstance(depth, int)
        chunks, start = [], 0
        while start < depth:
            size = (
                tiling.k
                if depth <= tiling.k
                else min(tiling.k, max(32 // self.group.left.dtype.itemsize, power_of_two(depth - start + 1) // 2))
            )
            lanes = self._depth_lanes(f"_{start}", size)
            chunks.append((self._operands(start, lanes, size), lanes, size))
            start += size
        w.wait([*(right for (_, right), _, _ in chunks), *epilogue])
        w.preload([*(left for (left, _), _, _ in chunks), *epilogue])
        for number, chunk in enumerate(chunks):
            w.line(f"acc = {dot(*self._tiles(*chunk), 'acc' if number else None, self.group.precision)}")

    def _depth_lanes(self, suffix: str, size: int) -> tuple[str, str]:
        """Positions within one slice of K: along the left operand's columns, and down the right one's rows."""
        names = f"ka{suffix}", f"kb{suffix}"
        for name, role in zip(names, (Role.COLUMN, Role.ROW), strict=True):
            self.w.define(name, role, self.w.lanes(size, role))
        self.w.contiguous.update(names)
        return names

    def _operands(self, start: Size, lanes: tuple[str, str], size: int) -> tuple[Expr, Expr]:
        w, group = self.w, self.group
        left = group.k - start
        if not (left >= size if isinstance(left, int) else is_multiple(group.k, size)):
            for name in lanes:
                w.limit([name], f"{name} < {w.size(left)}")
        a, b = (Rewriter({"k": start + Index(name, size).dim}) for name in lanes)
        return a(group.left), b(group.right)

    def _tiles(self, operands: tuple[Expr, Expr], lanes: tuple[str, str], size: int) -> tuple[str, str]:
        left = self.w.padded(operands[0], [lanes[0]], (self.tiling.m, size))
        return left, self.w.padded(operands[1], [lanes[1]], (size, self.tiling.n))

    def _join_splits(self) -> None:
        w, tiling = self.w, self.tiling
        area = tiling.m * tiling.n
        parts = w.add(Operand(self.total, largest(self.tiles) * tiling.splits * area))
        counters = w.add(Counters(INT32, largest(self.tiles)))
        rows, columns = w.lanes(tiling.m, Role.ROW), w.lanes(tiling.n, Role.COLUMN)
        cells = w.named(f"{w.pointer(parts, writes=True)} + {rows} * {tiling.n} + {columns}")
        counter = w.named(f"{w.pointer(counters, writes=True)} + tile")
        w.line(f"tl.store({cells} + pid * {area}, acc)")
        w.line("tl.debug_barrier()")  # the one thread that counts must be ordered after every thread's stores
        with w.block(f'if tl.atomic_add({counter}, 1, sem="acq_rel") == {tiling.splits - 1}'):
            first = w.named(f"{cells} + tile * {tiling.splits * area}")
            each = (f'tl.load({first} + {part * area}, cache_modifier=".cg")' for part in range(tiling.splits))
            w.line(f"total = {' + '.join(each)}")
            w.line(f"tl.store({counter}, 0)")
            self._epilogue("total")

    def _epilogue(self, accumulator: str = "acc") -> None:
        w, group, tiling = self.w, self.group, self.tiling
        width = tiling.n // 2 if group.paired else tiling.n
        accumulator = w.named(f"{accumulator}.to(tl.float32)") if self.total == INT32 else accumulator
        if group.paired:
            w.line(f"even, odd = tl.split(tl.reshape({accumulator}, [{tiling.m}, {width}, 2]))")
        else:
            w.provide(Tile(FLOAT32, (), "acc"), accumulator)
        shape, corner = (group.m, group.n // 2 if group.paired else group.n), f"[m0, n0{' // 2' * group.paired}]"

        def descriptor(access: Expr | Store) -> str | None:
            found = strided(access, "m", self.column) if tiling.loads == "tma" else None
            if found is None or not _suits_tma(found) or width * found.dtype.itemsize < 16:
                return None
            return w.descriptor(_recipe(found, shape, (tiling.m, width)), writes=isinstance(access, Store))

        for load in loads(store.value for store in group.stores):
            if not w.has(load) and (name := descriptor(load)):
                w.provide(load, f"{name}.load({corner})")
        for store in group.stores:
            if name := descriptor(store):
                w.line(f"{name}.store({corner}, tl.broadcast_to({w.value(store.value)}, [{tiling.m}, {width}]))")
            else:
                w.store(store, ["m", self.column])


def _recipe(access: Strided, shape: tuple[Size, Size], block: tuple[int, int]) -> TensorMap:
    assert isinstance(access.start, int)
    base = Pointer(access.operand, access.start * access.dtype.itemsize)
    return TensorMap(base, access.dtype, shape, (access.row, 1), block)
