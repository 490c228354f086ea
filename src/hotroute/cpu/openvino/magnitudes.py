"""Bounds every float tensor, to show that no sum or product overflows. Where a bound grows too far, a run checks it."""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import partial

import numpy as np
from onnx import TensorProto

from hotroute.core.tensors import Array
from hotroute.cpu.openvino.floats import LARGE, OVERFLOW, FloatHazards, Hazard, is_row_softmax, small_power
from hotroute.cpu.openvino.graph import INTEGERS, MOVES, NamedNode, TypedGraph, largest
from hotroute.model.weights import to_array

_LARGEST = float(np.finfo(np.float32).max)
_INFINITE = _LARGEST + 2.0**103
"""What is smaller rounds to a finite float32, as a score plus the most negative mask does."""
_LONGEST = 2.0**31
"""No sum has more terms."""
_SLACK = 1.01
"""For the roundings of a sum or product, also in bf16."""
_UNIT = {"Cos", "Erf", "HardSigmoid", "Sigmoid", "Sin", "Softmax", "Tanh"}
_NO_LARGER = MOVES | {"Abs", "Cast", "Clip", "Gelu", "HardSwish", "Max", "MaxPool", "Min", "Mish", "Neg", "ReduceMax"}
_NO_LARGER |= {"ReduceMin", "Relu", "Resize", "Trilu", "Where"}
_AVERAGES = {"AveragePool", "GlobalAveragePool", "ReduceMean"}
_BY_TYPE: dict[int, float] = {TensorProto.BOOL: 1, TensorProto.INT8: 128, TensorProto.UINT8: 255}
_BY_TYPE |= dict.fromkeys(INTEGERS, 2.0**31)


class Magnitudes:
    """`of` takes the nodes in the graph's order, each after `hazards` has.

    A bound is on the finite elements, since `hazards` covers an infinity from an input or a constant.
    """

    def __init__(self, graph: TypedGraph, hazards: FloatHazards) -> None:
        self._graph, self._hazards = graph, hazards
        self._producers = {name: node for node in graph.nodes for name in node.proto.output}
        self._bounds = {"": 0.0} | {name: _peak(value) for name, value in graph.constants.items()}
        self._masks = {name for name, bound in self._bounds.items() if bound > LARGE}
        """The tensors that are large by design."""

    def of(self, node: NamedNode) -> Iterator[Hazard]:
        result = node.proto.output[0]
        if self._graph.type_of(result) != TensorProto.FLOAT or result in self._graph.constants:
            return
        bound, peak = self._rule(node)
        for name in sorted(dict.fromkeys(node.proto.input), key=self._bound):
            if peak >= _INFINITE and self._bound(name) > LARGE and name not in self._masks:
                self._bounds[name] = LARGE
                yield OVERFLOW, partial(_is_below, LARGE), (name,)
                bound, peak = self._rule(node)
        is_mask = node.op in ("ConstantOfShape", "Pad") or not self._masks.isdisjoint(node.proto.input)
        if peak >= _INFINITE:  # A tensor that is watched is not fused with what would hide its NaN.
            bound = _LARGEST if is_mask else LARGE
            yield OVERFLOW, partial(_is_below, bound), (result,)
        self._bounds |= dict.fromkeys(node.proto.output, min(bound, _LARGEST))
        self._masks.update(node.proto.output if is_mask and bound > LARGE else ())

    def _bound(self, name: str) -> float:
        bound = self._bounds.get(name, _BY_TYPE.get(self._graph.type_of(name), _LARGEST))
        return min(bound, LARGE) if name in self._hazards.moderate else bound

    def _rule(self, node: NamedNode) -> tuple[float, float]:
        """The bound of the result, and that of the largest value on the way to it."""
        x, y, z = (self._bound(node.input(position)) for position in range(3))
        match node.op:
            case op if op in _AVERAGES:
                return x * _SLACK, x * _LONGEST
            case "ReduceL2":
                return x * math.sqrt(_LONGEST), x * x * _LONGEST
            case "InstanceNormalization" | "LayerNormalization":
                result = y * math.sqrt(_LONGEST) + z
                return result, max(result, 4 * x * x * _LONGEST)
        result = self._result(node, x, y, z)
        return result, result

    def _result(self, node: NamedNode, x: float, y: float, z: float) -> float:
        """`FloatHazards` keeps an exponential, and a power other than 0 to 3, under `LARGE`."""
        attributes, constants = node.attributes, self._graph.constants
        match node.op:
            case op if op in _UNIT:
                return 1.0
            case op if op in _NO_LARGER:
                operands = node.moved if op in MOVES else node.proto.input
                return float(max(*map(self._bound, operands), attributes.get("min", 0), -attributes.get("max", 0)))
            case "ConstantOfShape":
                return _peak(to_array(attributes["value"])) if "value" in attributes else 0.0
            case "Pad":
                return max(x, z, _peak(np.array(attributes.get("value", 0.0))))
            case "Add" | "Sub":
                return x + y
            case "Mul":
                factor = self._producers.get(node.input(1))
                is_norm = factor and factor.op == "Reciprocal" and self._normalizes(node.input(0), factor.input(0))
                return math.sqrt(_LONGEST) if is_norm else x * y
            case "PRelu" | "LeakyRelu" | "Elu":
                return max(x, 1) * max(y, abs(attributes.get("alpha", 1)), 1)
            case "Ceil" | "Floor":
                return x + 1
            case "Sqrt":
                return math.sqrt(x)
            case "Log":
                return 128.0
            case "Exp":
                return LARGE
            case "Pow":
                power = small_power(node, self._graph)
                return LARGE if power is None else max(x, 1) ** power
            case "Reciprocal":
                return self._inverse(node.input(0))
            case "Div":
                is_norm = self._normalizes(node.input(0), node.input(1))
                return math.sqrt(_LONGEST) if is_norm else max(x, 1) * self._inverse(node.input(1))
            case "CumSum" | "ReduceSum":
                return x * _LONGEST
            case "DequantizeLinear":
                return (x + z) * y
            case "MatMul" | "Gemm" | "Conv" | "ConvTranspose":
                product = x * y * self._terms(node) * abs(attributes.get("alpha", 1))
                return float(product * _SLACK + z * abs(attributes.get("beta", 1)))
            case "BatchNormalization" if (variance := constants.get(node.input(4))) is not None:
                deviation = math.sqrt(max(float(variance.min()) + attributes.get("epsilon", 1e-5), 0))
                return (x + self._bound(node.input(3))) * y / deviation + z if deviation else math.inf
        return math.inf

    def _terms(self, node: NamedNode) -> float:
        """A product is at most this many times that of its operands' bounds."""
        left, weights = self._producers.get(node.input(0)), self._graph.constants.get(node.input(1))
        if node.op == "MatMul" and left and is_row_softmax(left):
            return 1.0
        if weights is None or not (peak := self._bound(node.input(1))):
            return _LONGEST
        outer = {"Conv": 0, "ConvTranspose": 1, "Gemm": 1 - node.attributes.get("transB", 0)}.get(node.op, -1)
        axes = tuple(axis for axis in range(weights.ndim) if weights.ndim == 1 or axis != outer % weights.ndim)
        return float(np.abs(weights).sum(axes, np.float64).max()) / peak

    def _inverse(self, name: str) -> float:
        """The bound of a divisor's reciprocal. `FloatHazards` watches those that it does not know to be positive."""
        if (value := self._graph.constants.get(name)) is not None:
            least = float(np.abs(value).min(initial=np.inf))
            return 1 / least if least else math.inf
        signs, node = self._hazards.signs, self._producers.get(name)
        if node is None or name not in signs.positive:
            return LARGE
        terms = [self._inverse(each) for each in node.proto.input if each in signs.positive]
        if node.op == "Sqrt":
            return math.sqrt(terms[0])
        return min(terms, default=math.inf) if node.op in ("Add", "Max") else math.inf

    def _normalizes(self, x: str, name: str) -> bool:
        """Whether the tensor `name` is `sqrt(mean(x ** 2) + epsilon)`, with the mean's axes kept."""
        if name not in self._hazards.signs.positive:
            return False
        for op in ("Sqrt", "Add", "ReduceMean"):
            if (node := self._producers.get(name)) is None or node.op != op or not node.attributes.get("keepdims", 1):
                return False
            name = node.input(0)
        square = self._producers.get(name)
        if square is None or square.input(0) != x:
            return False
        power = self._graph.constants.get(square.input(1))
        is_second_power = square.op == "Pow" and power is not None and bool((power == 2).all())
        return is_second_power or (square.op == "Mul" and square.input(1) == square.input(0))


def _peak(array: Array) -> float:
    """Of the finite elements."""
    peak = largest(array)
    return peak if math.isfinite(peak) else _peak(array[np.isfinite(array)])


def _is_below(limit: float, array: Array) -> bool:
    return largest(array) <= limit
