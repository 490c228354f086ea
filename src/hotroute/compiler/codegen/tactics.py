"""Lists the ways to run a group, and narrows them to the few that are worth compiling."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial

from hotroute.compiler.codegen import overflow
from hotroute.compiler.codegen.attention_tactics import ATTENTION_TMA, SHARE_HEADS, SPLIT_KEYS, attention_tactics
from hotroute.compiler.codegen.custom import Offered, custom_tactics
from hotroute.compiler.codegen.gemv import gemv_tactics
from hotroute.compiler.codegen.hopper.attention import SPECIALISED_ATTENTION, specialised_attention
from hotroute.compiler.codegen.hopper.gemv import packed_gemv_tactics
from hotroute.compiler.codegen.hopper.tactics import CLUSTER, SPECIALISED, specialised_tactics
from hotroute.compiler.codegen.library import CUBLASLT, SPARSE, library_call, library_cycles, sparse_call
from hotroute.compiler.codegen.matmul_tactics import PERSISTENT, RESIDENT, SPLIT_K, TMA, UNEVEN, matmul_tactics
from hotroute.compiler.codegen.pointwise import UNROLL, pointwise_tactics, window_tactics
from hotroute.compiler.codegen.regroup import (
    Dots,
    as_rows,
    without_computed_segments,
    without_epilogue,
    without_prologues,
    without_statistics,
)
from hotroute.compiler.codegen.routines.recurrence import CLUSTERED, STEPWISE
from hotroute.compiler.codegen.routines.tactics import routine_tactics
from hotroute.compiler.codegen.row import row_tactics
from hotroute.compiler.codegen.tactic import Candidate, Tactic, trait
from hotroute.compiler.codegen.two_layers import two_layer_tactics
from hotroute.compiler.ir import groups
from hotroute.compiler.ir.groups import Group
from hotroute.compiler.ir.target import Target
from hotroute.core.knobs import Route
from hotroute.core.sizes import symbols_in, typical
from hotroute.plugins.recipe import Recipe

ROWWISE = trait("matmul.rowwise", "Run a matmul of very few rows as a row reduction, without tensor cores.")
STAGE_OPERANDS = trait("tactic.stage_operands", "Compute a dot's fused prologue in a kernel of its own after all.")

TRAITS = (
    *(CUBLASLT, SPARSE, TMA, PERSISTENT, SPLIT_K, RESIDENT, UNEVEN, ROWWISE, STAGE_OPERANDS),
    *(SPECIALISED, CLUSTER, SPECIALISED_ATTENTION, ATTENTION_TMA, SPLIT_KEYS, SHARE_HEADS, UNROLL),
    *(CLUSTERED, STEPWISE),
)

_SCALES_COLUMNS = 90
"""The one architecture on which cuBLASLt takes a scale for each column."""
_MOST_EXPANDED = 1 << 26
"""Packed weights of more elements are never expanded into the arena, which would undo what packing saves."""
_LAUNCH_CYCLES = 2500
_PRUNING_RATIO = 1.9
"""A kind of tactic is not tried if its estimate is this many times the best one."""
_LONG_SHOT_RATIO = 1.25


def tactics(group: Group, target: Target, route: Route) -> list[Tactic]:
    """Every way to run `group`, most promising first."""
    found = sorted(_tactics(group, target, route), key=lambda tactic: tactic.estimate)
    if _spans_a_length(group):  # A descriptor or a library call holds its sizes, and would tie a CUDA graph to them.
        return [
            tactic
            for tactic in found
            if tactic.traits.isdisjoint((TMA, ATTENTION_TMA, SPECIALISED_ATTENTION, CUBLASLT))
        ]
    return found


def _spans_a_length(group: Group) -> bool:
    sizes = (*(x.size for x in group.operands), *(getattr(group, side, 0) for side in "mn"))
    depth = [group.k] if isinstance(group, groups.Contraction) else []
    return not set(group.lengths).isdisjoint(symbols_in((*sizes, *depth)))


def allowed(every: Sequence[Tactic], route: Route) -> list[Tactic]:
    """The tactics that the route's knobs leave. A knob that would leave none does not apply to this group."""
    kept = list(every)
    for knob in TRAITS:
        if route[knob] != "auto":
            kept = [tactic for tactic in kept if (knob in tactic.traits) == (route[knob] == "on")] or kept
    return kept


def shortlist(ranked: Sequence[Tactic], count: int) -> list[Tactic]:
    """Up to `count` tactics. Estimates are best at comparing like with like, so each kind takes turns.

    A plugin's tactics have no real estimates, so all of them are kept.
    """
    if isinstance(ranked[0], Offered):
        return list(ranked)
    place: dict[object, int] = {}
    scored = []
    for number, tactic in enumerate(ranked):
        place[tactic.traits] = turn = place.get(tactic.traits, -1) + 1
        if tactic.estimate + _LAUNCH_CYCLES <= _PRUNING_RATIO * (ranked[0].estimate + _LAUNCH_CYCLES):
            scored.append(((tactic.estimate + _LAUNCH_CYCLES) * (1 + 0.08 * turn), number))
    return [ranked[number] for _, number in sorted(scored)[:count]]


def without_long_shots(listed: Sequence[Tactic]) -> list[Tactic]:
    """A shortlist without the Triton kernels that are far behind, which take most of the time to compile."""
    cheap = {SPECIALISED, SPECIALISED_ATTENTION, CUBLASLT}
    slow = [] if isinstance(listed[0], Offered) else [tactic for tactic in listed if cheap.isdisjoint(tactic.traits)]
    limit = _LONG_SHOT_RATIO * (listed[0].estimate + _LAUNCH_CYCLES) - _LAUNCH_CYCLES
    dropped = [tactic for tactic in slow[4 if SPECIALISED in listed[0].traits else 8 :] if tactic.estimate > limit]
    return [tactic for tactic in listed if tactic not in dropped]


def _tactics(group: Group, target: Target, route: Route) -> Iterator[Tactic]:
    match group:
        case groups.Pointwise():
            yield from pointwise_tactics(group, target, route)
        case groups.Custom(recipe=Recipe() as recipe):
            yield from custom_tactics(group, recipe)
        case groups.Custom():
            yield from routine_tactics(group, target, route)
        case groups.Row():
            yield from row_tactics(group, target, route)
        case groups.Window():
            yield from window_tactics(group, target, route)
        case groups.Attention():
            yield from attention_tactics(group, target, route)
            yield from specialised_attention(group, target, route)
            yield from _staged(without_prologues(group), target, route)
        case groups.Contraction() if group.statistics:
            yield from (two_layer_tactics if group.inner_depth else _matrix_vector)(group, target, route)
            yield from _staged(without_statistics(group), target, route)
        case groups.Contraction():
            yield from _matrix_vector(group, target, route)
            if group.precision == "fp64" or (typical(group.batch * group.m) <= 8 and not group.packing):
                for tactic in row_tactics(as_rows(group), target, route):
                    yield replace(tactic, write=_relabelled(tactic, group.kind), traits=frozenset([ROWWISE]))
            if group.precision != "fp64":
                yield from (generated := list(matmul_tactics(group, target, route)))
                yield from specialised_tactics(group, target, route)
                if group.precision != "fp8":
                    yield from _library(group, target, route)
                elif target.capability == _SCALES_COLUMNS and (call := library_call(group)):
                    # Whether the library has a kernel for it is known only on a GPU, so no estimate may choose it.
                    floor = min(tactic.estimate for tactic in generated) + 1
                    yield _scanned(group, call, max(library_cycles(group, target), floor), target, route)
                if not group.packing or typical(group.n * group.k) <= _MOST_EXPANDED:
                    yield from _staged(without_prologues(group), target, route)
                if target.warp_specialised and (parts := without_computed_segments(group)):
                    yield from _staged(parts, target, route, specialised_tactics)


def _matrix_vector(group: groups.Contraction, target: Target, route: Route) -> Iterator[Tactic]:
    for ways, traits in ((gemv_tactics, [ROWWISE]), (packed_gemv_tactics, [ROWWISE, SPECIALISED])):
        yield from (replace(tactic, traits=frozenset(traits)) for tactic in ways(group, target, route))


def _library(group: groups.Contraction, target: Target, route: Route) -> Iterator[Tactic]:
    if whole := library_call(group):
        yield _scanned(group, whole, library_cycles(group, target), target, route)
        if sparse := sparse_call(whole):
            # Its gain ranges from a loss to nearly twice, so only timing or the route may choose it.
            tactic = _scanned(group, sparse, library_cycles(group, target) + 1, target, route)
            yield replace(tactic, traits=tactic.traits | {SPARSE})
        return
    bare, rest = without_epilogue(group)
    if product := library_call(bare):
        first = Tactic(library_cycles(bare, target), lambda: product, frozenset([CUBLASLT]))
        yield _in_turn([first, _pass_over_memory(rest, target, route)])


def _scanned(group: groups.Contraction, call: Candidate, cycles: float, target: Target, route: Route) -> Tactic:
    """A library call, and the search of its result for an overflow if one would be a fault."""
    product = Tactic(cycles, lambda: call, frozenset([CUBLASLT]))
    if not overflow.needs_scan(group):
        return product
    reading = typical(group.m * group.n) * 2 * overflow.CYCLES_PER_BYTE
    return _in_turn([product, Tactic(reading, partial(overflow.scan, group, call.operands, target, route))])


def _staged(
    parts: tuple[Sequence[groups.Pointwise | groups.Row], Dots] | None,
    target: Target,
    route: Route,
    ways: Callable[[Dots, Target, Route], Iterator[Tactic]] = _tactics,
) -> Iterator[Tactic]:
    if parts:
        first: list[Tactic] = [_pass_over_memory(group, target, route) for group in parts[0]]
        for tactic in ways(parts[1], target, route):
            yield _in_turn([*first, replace(tactic, traits=tactic.traits | {STAGE_OPERANDS})])


def _pass_over_memory(group: groups.Pointwise | groups.Row, target: Target, route: Route) -> Tactic:
    best = tactics(group, target, route)[0]
    size = group.size if isinstance(group, groups.Pointwise) else group.rows * group.columns
    return replace(best, estimate=best.estimate + typical(size) * 6 / 2000)


def _in_turn(parts: Sequence[Tactic]) -> Tactic:
    """The parts number their operands alike, so the longest list of them serves for all."""

    def write() -> Candidate:
        written = [part.write() for part in parts]
        operands = max((c.operands for c in written), key=len)
        assert all(c.operands == operands[: len(c.operands)] for c in written)
        return Candidate(tuple(call for c in written for call in c.calls), operands)

    estimate = sum(part.estimate for part in parts) + _LAUNCH_CYCLES * (len(parts) - 1)
    return Tactic(estimate, write, frozenset().union(*(part.traits for part in parts)))


def _relabelled(tactic: Tactic, kind: str) -> Callable[[], Candidate]:
    def write() -> Candidate:
        candidate = tactic.write()
        return replace(
            candidate, calls=tuple(replace(c, kind=kind, tactic=f"rowwise {c.tactic}") for c in candidate.calls)
        )

    return write
