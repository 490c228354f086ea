"""Fills in the template of warp-specialised attention, `attention.cuh`, and ranks its tilings."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import islice

from hotroute.compiler.codegen.attention import plain_scale, unmasked_keys
from hotroute.compiler.codegen.attention_tactics import ATTENTION_TMA
from hotroute.compiler.codegen.formulas import LOG2_E
from hotroute.compiler.codegen.hopper.epilogue import Epilogue, sum_at
from hotroute.compiler.codegen.hopper.printer import CudaPrinter, can_print
from hotroute.compiler.codegen.hopper.templates import SHARED_OVERHEAD, declarations, template, wgmma
from hotroute.compiler.codegen.strided import strided
from hotroute.compiler.codegen.tactic import Candidate, Tactic, trait
from hotroute.compiler.codegen.writer import DEPENDENT
from hotroute.compiler.ir.groups import Attention
from hotroute.compiler.ir.scalar import Apply, Expr, Rewriter, Tile, cast, variable, walk
from hotroute.compiler.ir.target import Target
from hotroute.core.knobs import Route
from hotroute.core.sizes import Size, always_le, ceil_div, is_multiple, largest, minimum, product, typical, unflatten
from hotroute.core.tensors import BOOL, FLOAT32
from hotroute.plan.program import MapLayout, Pointer, TensorMap

SPECIALISED_ATTENTION = trait("attention.specialised", "On sm_90, run attention as a warp-specialised CUDA kernel.")

_UNIT, _PANEL, _RUN = 8, 64, 4
"""Elements in 16 bytes, in a row of a tile in shared memory, and in a thread's run of adjacent results."""
_REGISTERS = {1: 232, 2: 232, 3: 160}
"""Of a consumer's thread, by the number of consumers."""


@dataclass(frozen=True)
class FlashTiling:
    consumers: int
    keys: int
    stages: int
    query_stages: int
    ordered: bool

    def __str__(self) -> str:
        return f"{64 * self.consumers}x{self.keys} s{self.stages} specialised{' in turn' * self.ordered}"


def specialised_attention(group: Attention, target: Target, route: Route) -> Iterator[Tactic]:
    small = all(largest(operand.size) < 2**30 for operand in group.operands)
    if not (target.warp_specialised and small and group.precision in ("fp16", "bf16") and always_le(1, group.n)):
        return
    printable = can_print([group.logits, *group.margins, *(store.value for store in group.stores)])
    has_checks = any(isinstance(x, Apply) and x.op.startswith("check") for x in walk([group.logits]))
    if printable and not has_checks and group.e % _RUN == 0 and all(_heads(group, name, 1) for name in "qkv"):
        for tiling in _tilings(group, target):
            write = partial(_write, group, target, route, tiling)
            yield Tactic(_cycles(group, target, tiling), write, frozenset([SPECIALISED_ATTENTION, ATTENTION_TMA]))


def _tilings(group: Attention, target: Target) -> Iterator[FlashTiling]:
    rows, length = typical(group.m), typical(group.n)
    for consumers, registers in _REGISTERS.items():
        for keys in (64, 96, 128, 160, 192):
            needed = keys * 3 // 4 + _rounded(group.e, 16) // 2 + 28
            if 64 * consumers >= rows + 64 or keys >= max(length + 32, 96) or needed > registers or rows < 32:
                continue
            ordered = consumers > 1 and length > 2 * keys
            fitting = (FlashTiling(consumers, keys, *stages, ordered) for stages in ((4, 2), (3, 2), (2, 2), (2, 1)))
            yield from islice((tiling for tiling in fitting if _shared(group, tiling) <= target.shared), 1)


def _rounded(size: int, step: int) -> int:
    return -(-size // step) * step


def _shared(group: Attention, t: FlashTiling) -> int:
    depth, width = _rounded(group.d, _PANEL), _rounded(group.e, _PANEL)
    stage = t.keys * (2 * (depth + width) + 4 * len(_by_key(group.logits)))
    return t.query_stages * 64 * t.consumers * depth * 2 + t.stages * stage + SHARED_OVERHEAD


def _cycles(group: Attention, target: Target, t: FlashTiling) -> float:
    """Exponentials and multiplies take about as long as each other, and more consumers overlap them better."""
    tiles = max(typical(product(group.batch) * ceil_div(group.m, 64 * t.consumers)), 1)
    steps: float = math.ceil(typical(group.n) / t.keys)
    laps: float = math.ceil(tiles / target.multiprocessors)
    if group.causal is not None and laps > 1:
        steps, laps = (steps + 64 * t.consumers / t.keys) / 2, max(tiles / target.multiprocessors, 1.8)
    parts = (
        t.keys * (_rounded(group.d, 16) + _rounded(group.e, 16)) / 32,
        t.keys * (4.5 + len(walk([group.logits])) / 4),
    )
    step = t.consumers * (max(parts) + min(parts) * {1: 0.9, 2: 0.45, 3: 0.15}[t.consumers]) + 150
    return 0.9 * laps * (steps * step + 900) + 600


def _heads(group: Attention, name: str, block_rows: int) -> tuple[TensorMap, Size] | None:
    """Describes an operand as [start, rows, columns], where a head may start on any 16 bytes; and gives that start."""
    rows, row, columns, column = {
        "q": (group.m, "m", group.d, "d"),
        "k": (group.n, "n", group.d, "d"),
        "v": (group.n, "n", group.e, "e"),
    }[name]
    access = strided(getattr(group, name), row, column)
    if access is None or not access.aligned:
        return None
    starts = (group.operands[access.operand].size - (rows - 1) * access.row - columns) // _UNIT + 1
    shape, strides = (starts, rows, columns), (_UNIT, access.row, 1)
    return TensorMap(
        Pointer(access.operand), access.dtype, shape, strides, (1, block_rows, _PANEL)
    ), access.start // _UNIT


def _by_key(logits: Expr) -> list[Expr]:
    """The largest parts of the logits that vary with the key and not with the query."""
    is_plain = "m" not in logits.variables and not any(isinstance(x, Tile) for x in walk([logits]))
    if is_plain and logits.dtype in (FLOAT32, BOOL):
        return [logits] * ("n" in logits.variables)
    return list(dict.fromkeys(part for arg in logits.args for part in _by_key(arg)))


def _write(group: Attention, target: Target, route: Route, tiling: FlashTiling) -> Candidate:
    p, rows, heads = CudaPrinter(group, route), 64 * tiling.consumers, product(group.batch)
    batch = {f"b{axis}": at for axis, at in enumerate(unflatten(variable("head", heads), group.batch))}
    p.declare("head", "m0", "m", "n", "v", *batch)
    maps, starts = {}, {}
    for name, count in (("query", rows), ("key", tiling.keys), ("value", tiling.keys)):
        found = _heads(group, name[0], count)
        assert found is not None
        maps[f"{name}_map"], starts[f"{name}_start"] = (p.descriptor(found[0]), found[0].block), found[1]
    scale, staged = plain_scale(group.logits), _by_key(group.logits)
    stores = []
    for place in range(_RUN):
        tiles: dict[Expr, Expr] = {Tile(FLOAT32, (), "acc"): sum_at(FLOAT32, place)}
        rewriter = Rewriter({"e": _RUN * variable("v", group.e // _RUN) + place}, tiles.get)
        stores += [store.rewritten(rewriter) for store in group.stores]

    def stage() -> None:
        for number, part in enumerate(staged):
            p.line(f"found[i][{number}] = {p.value(cast(part, FLOAT32))};")

    def logits() -> None:
        p.provide(Tile(FLOAT32, (), "scores"), "scores[i]")
        for number, part in enumerate(staged):
            p.provide(part, p.named(f"staged({number}){' != 0' * (part.dtype == BOOL)}"))
        p.line(f"scores[i] = {p.value(group.logits)};")

    def margins() -> None:
        if group.margins:
            p.define(batch)
            p.line("begin = {}, end = {};".format(*unmasked_keys(p, group, rows, "min")))

    constants: dict[str, float] = {
        **{"CONSUMERS": tiling.consumers, "KEYS": tiling.keys, "STAGES": tiling.stages, "ORDERED": tiling.ordered},
        **{"QUERY_STAGES": tiling.query_stages, "DEPTH": _rounded(group.d, 16), "WIDTH": _rounded(group.e, 16)},
        **{"OUTPUTS": group.e, "CAUSAL": group.causal is not None, "CAUSAL_OFFSET": group.causal or 0},
        **{"PLAIN": scale is not None, "FACTOR": (scale or 1) * LOG2_E, "STAGED": len(staged)},
        **{"RAGGED": not is_multiple(group.n, tiling.keys), "ZERO_NAN": group.zero_nan},
        "UNEVEN": group.causal is not None or any("m" in margin.variables for margin in group.margins),
    }
    blocks = ceil_div(group.m, rows)
    sections = {
        "constants": declarations(p, constants, Element=group.q.dtype),
        "score": wgmma(group.precision, tiling.keys),
        "mix": wgmma(group.precision, _rounded(group.e, 16), weighted=True),
        "sizes": p.section(1, lambda: p.define({"rows": group.m, "length": group.n, "heads": heads, "blocks": blocks})),
        "prefetch_maps": p.section(2, p.prefetch_maps),
        "margins": p.section(3, margins),
        "locate": p.section(4, lambda: p.define(batch)),
        "starts": p.section(4, lambda: p.define(starts)),
        "stage": p.section(6, stage),
        "logits": p.section(5, logits),
        **Epilogue(p, stores).sections(),
        **{field: name for field, (name, _) in maps.items()},
    }
    text = template("attention").substitute(sections, parameters=p.parameters())
    layouts = [MapLayout(1, 3, block) for _, block in sorted(maps.values())]
    programs, threads = minimum(heads * blocks, target.multiprocessors), 128 * (tiling.consumers + 1)
    return p.finish(text, threads, _shared(group, tiling), layouts, programs, route[DEPENDENT], str(tiling))
