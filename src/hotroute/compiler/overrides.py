"""The knobs that a route set and the build could not honour."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from hotroute.compiler.autotune import ptxas
from hotroute.compiler.autotune.timed import BUDGET, PER_KERNEL
from hotroute.compiler.autotune.whole_model_timing import REHEARSE
from hotroute.compiler.codegen.tactics import TRAITS, allowed, tactics
from hotroute.compiler.codegen.writer import DEPENDENT, PREFETCH, PRELOAD
from hotroute.compiler.ir.groups import Contraction, Group
from hotroute.compiler.ir.packed import WORD
from hotroute.compiler.ir.target import Target
from hotroute.compiler.numerics.layer_inputs import SCALES
from hotroute.compiler.numerics.precision import PRECISION
from hotroute.compiler.numerics.quantize import ROUND_RESIDUALS, rounds_residuals
from hotroute.compiler.numerics.weights import WEIGHTS
from hotroute.core.knobs import Knob, Route
from hotroute.core.tensors import FLOAT8
from hotroute.model.quantization.statistics import LIMITS


class Override(NamedTuple):
    knob: Knob[Any]
    value: bool | int | str
    reason: str


def overrides(route: Route, groups: Sequence[Group], target: Target, timed: bool) -> list[Override]:
    found = _possible(route, groups, target, timed)
    return [override for override in found if override.knob in route and route[override.knob] != override.value]


def _possible(route: Route, groups: Sequence[Group], target: Target, timed: bool) -> Iterator[Override]:
    if route[PRECISION] in LIMITS and all(getattr(group, "precision", "") != route[PRECISION] for group in groups):
        able = "can have a scale for each row" if route[SCALES] == "row_only" else "is calibrated and can be quantized"
        yield Override(PRECISION, "fp16", f"no matmul or convolution of this model {able}")
    if not rounds_residuals(route):
        yield Override(ROUND_RESIDUALS, False, "-precision.loss cannot allow for what it would lose")
    stored = (operand.dtype for group in groups if isinstance(group, Contraction) for operand in group.operands)
    if {WORD, FLOAT8}.isdisjoint(stored):
        yield Override(WEIGHTS, "same", "no matmul of this model has float weights whose depth is a multiple of 32")
    if not timed:
        yield Override(BUDGET, 0, "tactics cannot be timed without a GPU")
    if not timed or not route[BUDGET]:
        yield Override(REHEARSE, False, "tactics were not timed")
        controls: list[Knob[Any]] = [ptxas.SEARCH, *ptxas.CONTROLS]
        for control in controls:
            yield Override(control, control.default, "the hottest kernels are known only when tactics are timed")
    if not timed or not route[BUDGET] or not route[REHEARSE]:
        yield Override(PER_KERNEL, False, "the whole model was not timed")
    if not target.hopper:
        yield Override(DEPENDENT, False, "dependent launch needs sm_90 or later")
    if not target.hopper or not route[DEPENDENT]:
        yield from (Override(knob, False, "there is no wait without dependent launch") for knob in (PREFETCH, PRELOAD))
    if forced := [knob for knob in TRAITS if route[knob] != "auto"]:
        left = [tactic for group in groups for tactic in allowed(tactics(group, target, route), route)]
        for knob in forced:
            if not any(knob in tactic.traits for tactic in left):
                yield Override(knob, "off", f"no kernel of this model can use it on sm_{target.capability}")
            elif route[knob] == "off":
                yield Override(knob, "auto", "a kernel of this model has no other tactic")
