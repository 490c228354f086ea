"""What an export took for granted about its dynamic sizes, which the ONNX file does not say."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any, TypeAlias

import torch

Place: TypeAlias = tuple[int, int]
"""An input's number and one of its axes."""
Expression: TypeAlias = Any
"""Of SymPy, in which PyTorch traces sizes."""

_SHAPES_KEPT = 1024


class Assumptions:
    """An adaptive pool, for one, becomes a plain pool whose window suits only the example's size."""

    def __init__(self, traced: torch.export.ExportedProgram) -> None:
        """`traced` has been converted to ONNX, which adds to the guards of its sizes."""
        values = {node.name: node.meta["val"] for node in traced.graph.find_nodes(op="placeholder")}
        sizes = {
            (number, axis): size.node
            for number, name in enumerate(traced.graph_signature.user_inputs)
            for axis, size in enumerate(values[name].shape)
            if isinstance(size, torch.SymInt)
        }
        self._places = list(sizes)
        self._sizes = [size.expr for size in sizes.values()]
        self._symbols = [size._expr for size in sizes.values()]  # Its `expr` follows substitutions, and guards do not.
        guards = dict.fromkeys(guard.expr for size in sizes.values() for guard in size.shape_env.guards)
        self._guards = [guard for guard in guards if guard.free_symbols <= set(self._symbols)]
        self._hold = lru_cache(_SHAPES_KEPT)(self._evaluate)

    def hold(self, inputs: Sequence[torch.Tensor]) -> bool:
        return not self._guards or self._hold(tuple(inputs[number].shape[axis] for number, axis in self._places))

    def in_terms_of(self, symbols: Mapping[Place, Expression]) -> tuple[list[Expression], dict[Place, Expression]]:
        """The guards, and each dynamic size as it follows from those that are free."""
        names = {old: symbols[place] for old, place in zip(self._symbols, self._places, strict=True)}
        sizes = {place: size.xreplace(names) for place, size in zip(self._places, self._sizes, strict=True)}
        return [guard.xreplace(names) for guard in self._guards], sizes

    def _evaluate(self, sizes: tuple[int, ...]) -> bool:
        values = dict(zip(self._symbols, sizes, strict=True))
        return all(holds(guard, values) for guard in self._guards)


def holds(guard: Expression, values: Mapping[Expression, int]) -> bool:
    try:
        return bool(guard.xreplace(values))
    except ZeroDivisionError:  # One guard may divide by what another keeps from being zero.
        return False
