"""ptxas controls for a model's hottest kernels. A kernel's PTX is cached, so a control costs one run of ptxas."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

from hotroute.compiler.codegen.tactic import Call, Candidate
from hotroute.core.knobs import Knob, Route, switch
from hotroute.plan.kernel import CudaSource

KERNELS = Knob("ptxas.kernels", 4, (1, 4, 16), "How many distinct kernels get the ptxas controls, hottest first.")
SEARCH = switch("ptxas.search", False, "Time other values of the ptxas controls in the whole model, kernel by kernel.")


def _control(name: str, values: str, help: str) -> Knob[str]:
    return Knob(f"ptxas.{name}", "default", ("default", *values.split()), help)


_MAX_REGISTERS = _control("max_registers", "64 128 168", "The most registers for a thread of a Triton kernel.")
CONTROLS = {
    _control("opt_level", "1 2", "The optimisation level; the default is 3."): "--opt-level={}",
    _control("register_usage", "0 10", "How readily registers are spent for speed; the default is 5."): (
        "--register-usage-level={}"
    ),
    _MAX_REGISTERS: "--maxrregcount={} --override-directive-values",
    _control("load_cache", "cg cs", "Loads bypass L1 (cg) or are evicted first (cs)."): "--def-load-cache={}",
    _control("store_cache", "cs wt", "Stores are evicted first (cs) or written through (wt)."): "--def-store-cache={}",
}
"""Each with its flags. None of them changes a result."""


def is_compiled(candidate: Candidate) -> bool:
    """Whether it has a kernel of ours, and not only library calls."""
    return any(call.source for call in candidate.calls)


def controlled(candidate: Candidate, route: Route) -> Candidate:
    """`candidate` under the controls that the route sets."""
    chosen = {knob: route[knob] for knob in CONTROLS if route[knob] != knob.default}
    return replace(candidate, calls=tuple(_with(call, chosen) for call in candidate.calls)) if chosen else candidate


def rivals(candidate: Candidate, route: Route) -> Iterator[Candidate]:
    """The same, with one more control off its default."""
    for knob in CONTROLS:
        if knob not in route:
            yield from (controlled(candidate, route.set(knob, value)) for value in knob.values[1:])


def _with(call: Call, chosen: Mapping[Knob[str], str]) -> Call:
    if isinstance(call.source, CudaSource):  # Its warps may trade registers, and under a cap would wait for ever.
        chosen = {knob: value for knob, value in chosen.items() if knob is not _MAX_REGISTERS}
    if call.source is None or not chosen:
        return call
    flags = " ".join(CONTROLS[knob].format(value) for knob, value in chosen.items())
    note = " ".join(f"{knob.name}={value}" for knob, value in chosen.items())
    return replace(call.launching(replace(call.source, ptxas=flags)), tactic=f"{call.tactic} {note}")
