"""Finds the sizes at which one export of a module gives the module's results.

The export's guards say so, but too strictly. PyTorch also guards the sizes at which only a layout in memory changes,
such as a length of 1, or the full width of a mask. So where a guard shuts out only a few sizes, each of them is tried.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cache, cached_property
from pathlib import Path
from typing import TypeAlias

import sympy
import torch

from hotroute.api import build
from hotroute.core.accuracy.gate import Gate, MetricLike
from hotroute.core.errors import Error, Unsupported
from hotroute.core.tensors import Array
from hotroute.torch.assumptions import Assumptions, Expression, Place, holds
from hotroute.torch.export import input_names, trace
from hotroute.torch.tensors import as_array

Sizes: TypeAlias = tuple[int, ...]
"""Of every dynamic axis."""

_SMALL, _HUGE = 64, 1 << 14
"""Every size up to the first may be tried, and single ones below the second."""


class Domain:
    def __init__(
        self,
        module: torch.nn.Module,
        path: Path,
        example: Sequence[torch.Tensor],
        dynamic: Sequence[Collection[int]],
        metric: MetricLike,
        threshold: float | None,
    ) -> None:
        self._module, self._path, self._example, self._dynamic = module, path, example, dynamic
        self._gate = metric, threshold
        self.symbols: dict[Place, Expression] = {
            (number, axis): sympy.Symbol(f"{name}.shape[{axis}]", integer=True, nonnegative=True)
            for number, name in enumerate(input_names(len(example)))
            for axis in dynamic[number]
        }
        self._agrees, self._needed_at = cache(self._compare), cache(self._trace_again)

    def conditions(self, assumptions: Assumptions, samples: Sequence[Sequence[torch.Tensor]]) -> list[Expression]:
        """What the sizes must satisfy. A sample that does not is let in too, if the export suits it."""
        formulas = assumptions.in_terms_of(self.symbols)[1]
        alike = {self.symbols[place]: x for place, x in formulas.items() if x.is_Symbol}  # An engine checks these.
        needed = (each.xreplace(alike) for each in self._needed(assumptions, self._sizes_of(self._example)))
        conditions = [each for each in dict.fromkeys(needed) if each is not sympy.true]
        for number, sizes in enumerate(map(self._sizes_of, samples)):
            if broken := [each for each in conditions if not holds(each, self._values(sizes))]:
                if not self._agrees(sizes):
                    raise Unsupported(
                        f"its export suits only {broken[0]}, and so not sample {number}; tune that one by itself"
                    )
                these = sympy.And(*(sympy.Eq(*pair) for pair in self._values(sizes).items()))
                conditions = [each | these if each in broken else each for each in conditions]
        return conditions

    def _needed(self, assumptions: Assumptions, base: Sizes) -> list[Expression]:
        """`base` is what was traced. PyTorch takes it for granted, with no guard, that no size is 0 or 1."""
        guards, formulas = assumptions.in_terms_of(self.symbols)
        free = sorted({symbol for size in formulas.values() for symbol in size.free_symbols}, key=str)
        guards += [sympy.Ne(symbol, size) for symbol in free for size in (0, 1)]
        ties = {self.symbols[place]: formula for place, formula in formulas.items()}
        return [each for guard in dict.fromkeys(guards) for each in self._relaxed(guard, ties, base)]

    def _relaxed(self, guard: Expression, ties: Mapping[Expression, Expression], base: Sizes) -> list[Expression]:
        """What is left of `guard`, after trying the sizes that break it."""
        tied, values, left = guard.xreplace(ties), self._values(base), list[Expression]()
        if not (lines := _few_breaches(tied, values)):
            return [guard]
        for moved, numbers in lines.items():
            points = {n: values | dict.fromkeys(moved, sympy.Integer(n)) for n in numbers}
            tried = {n: tuple(int(ties.get(x, x).xreplace(point)) for x in values) for n, point in points.items()}
            if wrong := [n for n, sizes in tried.items() if self._agrees(sizes) is False]:
                if len(tied.free_symbols) > 1 or wrong == numbers:
                    return [guard]
                left += [sympy.Ne(moved[0], n) for n in wrong]
            # At those sizes the module may take another path, and branch there on the other axes.
            others = tuple(x for x, formula in ties.items() if formula.free_symbols - set(moved))
            if others and (sizes := next((each for each in tried.values() if all(each) and self._agrees(each)), None)):
                left += [guard | each for each in self._needed_at(sizes, others)]
        return left

    def _trace_again(self, sizes: Sizes, free: Collection[Expression]) -> list[Expression]:
        places = [place for place, symbol in self.symbols.items() if symbol in free]
        dynamic = [[axis for each, axis in places if each == number] for number in range(len(self._example))]
        try:
            return self._needed(Assumptions(trace(self._module, self._resized(sizes), dynamic)), sizes)
        except Unsupported:
            return [sympy.false]

    def _compare(self, sizes: Sizes) -> bool | None:
        """Whether the export gives the module's results, or None if it refuses these sizes by itself."""
        if min(sizes) < 0:
            return None
        inputs = self._resized(sizes)
        try:
            with torch.no_grad():
                results, expected = self._exported(*inputs), list(map(as_array, self._module(*inputs)))
        except Error:
            return None
        except Exception:  # PyTorch may refuse a size in any way.
            return False
        if [x.shape for x in results] != [x.shape for x in expected]:
            return False
        ours, theirs = ({str(i): x for i, x in enumerate(each) if x.size} for each in (results, expected))
        return not theirs or Gate([theirs], *self._gate).judge([ours]).passed

    @cached_property
    def _exported(self) -> Callable[..., list[Array]]:
        """The ONNX model on the CPU. If it does not run there, as in bfloat16, the trace that it was made from."""

        def run(*inputs: torch.Tensor) -> list[Array]:
            return list(engine.run(dict(zip(input_names(len(inputs)), map(as_array, inputs), strict=True))).values())

        try:
            engine = build(self._path, "cpu", route="-graph_opt=none")
            run(*self._example)
        except Error:
            traced = trace(self._module, self._example, self._dynamic).module(check_guards=False)
            traced.validate_inputs = False
            return lambda *inputs: list(map(as_array, traced(*inputs)))
        return run

    def _resized(self, sizes: Sizes) -> list[torch.Tensor]:
        """The example, cut or repeated, so that its values stay valid."""
        inputs = list(self._example)
        for (number, axis), size in zip(self.symbols, sizes, strict=True):
            x = inputs[number]
            inputs[number] = x.index_select(axis, torch.arange(size, device=x.device) % max(x.shape[axis], 1))
        return inputs

    def _sizes_of(self, inputs: Sequence[torch.Tensor]) -> Sizes:
        return tuple(inputs[number].shape[axis] for number, axis in self.symbols)

    def _values(self, sizes: Sizes) -> dict[Expression, int]:
        return {symbol: sympy.Integer(size) for symbol, size in zip(self.symbols.values(), sizes, strict=True)}


def _few_breaches(guard: Expression, values: Mapping[Expression, int]) -> dict[tuple[Expression, ...], list[int]]:
    """The sizes that break it as one axis moves from `values`, or else as all do. Nothing, if they are not few."""
    symbols = sorted(guard.free_symbols, key=str)
    may_recur = "Mod" in str(guard) or any(guard.count(x) > 1 for x in symbols)
    if may_recur or guard.func is sympy.Eq:
        return {}
    marks = {*map(int, values.values()), *(abs(int(number)) for number in guard.atoms(sympy.Integer)), _HUGE**4}
    candidates = {*range(_SMALL + 2), *(mark + step for mark in marks for step in range(3))}
    candidates = {0} if any(guard == sympy.Ne(x, 0) for x in symbols) else candidates - {0}

    def breaches(moved: tuple[Expression, ...]) -> list[int]:
        return [n for n in sorted(candidates) if not holds(guard, {**values, **dict.fromkeys(moved, sympy.Integer(n))})]

    lines: dict[tuple[Expression, ...], list[int]] = {(x,): found for x in symbols if (found := breaches((x,)))}
    if not lines and (found := breaches(tuple(symbols))):
        lines = {tuple(symbols): found}
    many = any(n >= _HUGE or (n > _SMALL and n + 1 in found) for found in lines.values() for n in found)
    return {} if many else lines
