"""Where a model can make NaN, which OpenVINO's `Relu`, `Max`, `Exp` and others turn into a number.

Watching those operators would stop their fusion. So the causes are watched: an operand outside its domain, an infinite
constant, and whatever can overflow from ordinary values in one step. `magnitudes.py` covers what builds up.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

import numpy as np
from onnx import TensorProto

from hotroute.core.tensors import Array
from hotroute.cpu.openvino.graph import MOVES, NamedNode, TypedGraph, largest
from hotroute.model.weights import to_array

Hazard: TypeAlias = tuple[str, Callable[..., Any], tuple[str, ...]]
"""What it means if a condition fails, the condition, and the tensors that it takes."""

LARGE = 2.0**40
"""A product of three such values is still finite."""
_CLIPPED_INFINITY = float(np.finfo(np.float32).max)
_COPIES = MOVES | {"Cast", "Neg", "Pad", "Trilu", "Where"}
_COMPARISONS = ("Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual", "IsNaN", "Shape")
_DOMAIN, OVERFLOW = "has an operand outside its domain", "has an operand that may lead to an overflow"
_NOT_FINITE = "gets NaN or an infinity from the model's constants"


class FloatHazards:
    """`of` takes the nodes in the graph's order."""

    def __init__(self, graph: TypedGraph) -> None:
        self._graph, self.signs = graph, _Signs(graph)
        self._readers: dict[str, list[NamedNode]] = defaultdict(list)
        for node in graph.nodes:
            for name in node.proto.input:
                self._readers[name].append(node)
        self._fed = {each.name for each in graph.model.inputs if graph.type_of(each.name) == TensorProto.FLOAT}
        """The float inputs that nothing has checked yet, and their copies."""
        self.moderate: set[str] = set()
        """Those that a run checks against `LARGE`."""
        self._not_finite = {name for name, value in graph.constants.items() if not _is_finite(value)}

    def of(self, node: NamedNode) -> Iterator[Hazard]:
        yield from self._from_inputs(node)
        yield from self._from_constants(node)
        if self._graph.type_of(node.input(0)) == TensorProto.FLOAT:
            yield from self._from_operands(node)

    def _from_inputs(self, node: NamedNode) -> Iterator[Hazard]:
        for name in filter(self._fed.__contains__, node.proto.input):
            if node.op in MOVES:
                self._fed.update(node.proto.output)
            elif node.op not in _COMPARISONS and not self._masks_a_softmax(node):
                self._fed.remove(name)
                self.moderate.add(name)
                yield OVERFLOW, lambda x: largest(x) < LARGE, (name,)

    def _from_constants(self, node: NamedNode) -> Iterator[Hazard]:
        operands = [name for name in node.proto.input if name in self._not_finite]
        fill = node.attributes.get("value", 0.0) if node.op in ("ConstantOfShape", "Pad") else 0.0
        if not _is_finite(np.array(fill) if isinstance(fill, float) else to_array(fill)):
            self._not_finite.update(node.proto.output)
        if not operands or node.op in _COMPARISONS:
            return
        if node.op in _COPIES:
            self._not_finite.update(node.proto.output)
        elif node.op in ("Clip", "Max", "Min", "MaxPool"):  # An infinite bound, or padding, is usually not chosen.
            yield _NOT_FINITE, lambda *xs: not any(np.isnan(x).any() for x in xs), tuple(operands)
            yield _NOT_FINITE, lambda y: largest(y) < _CLIPPED_INFINITY, (node.proto.output[0],)
        elif is_row_softmax(node) or (len(operands) == 1 and self._masks_a_softmax(node)):
            yield _NOT_FINITE, _has_finite_peaks, tuple(operands)
        else:
            yield from ((_NOT_FINITE, _is_finite, (name,)) for name in operands)

    def _from_operands(self, node: NamedNode) -> Iterator[Hazard]:
        x = node.input(1 if node.op == "Div" else 0)
        if node.op == "Exp":
            yield OVERFLOW, lambda x: (x < np.log(LARGE)).all(), (x,)
        elif node.op == "Pow":
            if small_power(node, self._graph) is None:
                yield _DOMAIN, _has_a_moderate_power, (x, node.input(1))
        elif x in self.signs.positive:
            return
        elif node.op in ("Div", "Reciprocal"):
            yield _DOMAIN, lambda x: (np.abs(x) > 1 / LARGE).all(), (x,)
        elif node.op == "Log":
            yield _DOMAIN, lambda x: (x > 0).all(), (x,)
        elif node.op == "Sqrt" and x not in self.signs.not_negative:
            yield _DOMAIN, lambda x: (x >= 0).all(), (x,)

    def _masks_a_softmax(self, node: NamedNode) -> bool:
        return node.op == "Add" and all(map(is_row_softmax, self._readers[node.proto.output[0]] or [node]))


def is_row_softmax(node: NamedNode) -> bool:
    return node.op == "Softmax" and node.attributes.get("axis", -1) == -1


def small_power(node: NamedNode, graph: TypedGraph) -> int | None:
    """The highest exponent of a `Pow`, if all are constant whole numbers up to 3."""
    power = graph.constants.get(node.input(1))
    return int(power.max(initial=0)) if power is not None and np.isin(power, (0, 1, 2, 3)).all() else None


def _is_finite(array: Array) -> bool:
    return array.dtype.kind != "f" or bool(np.isfinite(array).all())


def _has_finite_peaks(rows: Array) -> bool:
    return _is_finite(np.atleast_1d(rows).max(-1, initial=-np.inf))


def _has_a_moderate_power(base: Array, exponent: Array) -> bool:
    with np.errstate(all="ignore"):
        return bool((np.abs(np.power(base, exponent)) < LARGE).all())


class _Signs:
    """The tensors whose sign follows from the graph. Watching a norm's variance would stop its fusion."""

    def __init__(self, graph: TypedGraph) -> None:
        scalars = {name: value.item() for name, value in graph.constants.items() if value.size == 1}
        self.positive = {name for name, value in scalars.items() if value > 0}
        self.not_negative = {name for name, value in scalars.items() if value >= 0}
        self._even = {name for name, value in scalars.items() if value % 2 == 0}
        for node in graph.nodes:
            if node.op != "Constant":
                is_positive, is_not_negative = self._of(node)
                self.positive.update(node.proto.output if is_positive else ())
                self.not_negative.update(node.proto.output if is_positive or is_not_negative else ())

    def _of(self, node: NamedNode) -> tuple[bool, bool]:
        operands = node.moved if node.op in MOVES else list(node.proto.input)
        positive, not_negative = ([name in known for name in operands] for known in (self.positive, self.not_negative))
        match node.op:
            case op if op in MOVES or op in ("Sqrt", "ReduceMean"):
                count = len(operands) if op == "Concat" else 1
                return all(positive[:count]), all(not_negative[:count])
            case "Add":
                return all(not_negative) and any(positive), all(not_negative)
            case "Max":
                return any(positive), any(not_negative)
            case "Clip" if not node.input(2) and "max" not in node.attributes:
                return any(positive) or node.attributes.get("min", 0) > 0, any(not_negative)
            case "Mul":
                return False, all(not_negative) or operands[0] == operands[1]
            case "Pow":
                return False, operands[1] in self._even
            case "ReduceSum":
                return False, not_negative[0]
        return False, node.op in ("Abs", "Exp", "ReduceL2", "Relu", "Sigmoid")
