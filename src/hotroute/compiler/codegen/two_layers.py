"""Two small matrix-vector products in one kernel, as in squeeze-and-excite. Every program computes the whole first."""

from collections.abc import Iterator
from functools import partial

from hotroute.compiler.codegen.printer import Role
from hotroute.compiler.codegen.row import reduce_in_registers
from hotroute.compiler.codegen.tactic import Candidate, Tactic, power_of_two
from hotroute.compiler.codegen.writer import Writer
from hotroute.compiler.ir.groups import Contraction
from hotroute.compiler.ir.scalar import Tile
from hotroute.compiler.ir.target import Target
from hotroute.core.knobs import Route
from hotroute.core.sizes import Index, ceil_div, largest, typical
from hotroute.core.tensors import FLOAT32

_MOST_PER_THREAD = 128


def two_layer_tactics(group: Contraction, target: Target, route: Route) -> Iterator[Tactic]:
    assert group.inner_depth is not None
    hidden, inputs, outputs = (power_of_two(largest(size)) for size in (group.k, group.inner_depth, group.n))
    for width in {min(width, outputs) for width in (32, 128)}:
        for warps in (1, 2, 4, 8, 16):
            each = hidden * (inputs + width) / (32 * warps)
            if each <= _MOST_PER_THREAD and (each >= 4 or warps == 1):
                waves = -(-typical(group.m * ceil_div(group.n, width)) // target.multiprocessors)
                estimate = waves * (500 + each * max(warps, 8) + 60 * warps.bit_length())
                yield Tactic(estimate, partial(_write, group, target, route, (hidden, inputs, width), warps))


def _write(group: Contraction, target: Target, route: Route, sides: tuple[int, int, int], warps: int) -> Candidate:
    assert group.inner_depth is not None
    hidden, inputs, width = sides
    programs = group.m * ceil_div(group.n, width)
    w = Writer(group, target, route, warps, programs)
    w.contiguous |= {"c", "n"}
    w.define("pid", Role.SCALAR)
    program = Index("pid", programs).dim
    w.define("m", Role.SCALAR, w.size(program % group.m))
    w.tile("k", Role.ROW, "0", hidden, group.k)
    w.tile("c", Role.COLUMN, "0", inputs, group.inner_depth)
    w.tile("n", Role.COLUMN, f"{w.size(program // group.m)} * {width}", width, group.n)
    w.wait(group.expressions)
    w.preload(group.expressions)
    reduce_in_registers(w, group.statistics, (hidden, inputs))
    left, right = w.padded(group.left, ["k"], (hidden, 1)), w.padded(group.right, ["k"], (hidden, width))
    w.main_loop_done()
    w.provide(Tile(FLOAT32, (), "acc"), f"tl.sum({left}.to(tl.float32) * {right}.to(tl.float32), 0, keep_dims=True)")
    for store in group.stores:
        w.store(store, ["n"])
    return w.finish(f"two layers {hidden}x{inputs}x{width} w{warps}")
