"""Conditions on a run's values, outside which OpenVINO's answer cannot be trusted.

It holds integers in int32 and computes with them in float32. It does not check indices. Its `Relu`, `Max`, `Softmax`
and others turn NaN into a number. So the operands at risk become extra outputs, which are checked after each run.
Where a bad operand would crash the process before that, the graph also replaces it by a harmless one.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from hotroute.core.tensors import Array
from hotroute.cpu.openvino import bf16
from hotroute.cpu.openvino.floats import FloatHazards
from hotroute.cpu.openvino.graph import INTEGERS, MOVES, NamedNode, TypedGraph, largest
from hotroute.cpu.openvino.magnitudes import Magnitudes
from hotroute.cpu.openvino.quotients import deciding_quotients
from hotroute.model import Model
from hotroute.model.weights import to_array

_EXACT = 2**24
"""float32 holds every integer up to this one."""
_PREFIX = "hotroute.guard/"
_INEXACT = "computes with integers that are too large for OpenVINO to keep exact"
_BAD_INDEX = "has an index outside its table"


@dataclass(frozen=True)
class RunCondition:
    cause: str
    """What it means if the condition fails."""
    tensors: tuple[str, ...]
    condition: Callable[..., Any]

    def holds(self, values: Mapping[str, Array]) -> bool:
        return bool(self.condition(*(values[name] for name in self.tensors)))


@dataclass(frozen=True)
class Guarded:
    model: Model
    """Its outputs are the original's, and then those of `watched`."""
    watched: list[str]
    constants: dict[str, Array]
    guards: list[RunCondition]
    """In the order of the graph. Each reads inputs, `watched` and `constants`."""


def add_guards(graph: TypedGraph, in_bf16: bool) -> Guarded:
    writer, floats, small = _GuardedGraph(graph), FloatHazards(graph), _small_integers(graph)
    magnitudes = Magnitudes(graph, floats)
    masks = {node.proto.output[0] for node in bf16.masks(graph)} if in_bf16 else set()
    quotients = deciding_quotients(graph)
    for node in graph.nodes:
        rewritten = onnx.NodeProto()
        rewritten.CopyFrom(node.proto)
        if node.op.startswith("Gather"):
            _guard_indices(node, rewritten, writer)
        elif node.op in ("ArgMax", "ReduceMax", "ReduceMin"):
            writer.guard(node, "reduces an empty tensor", np.all, writer.emit("Shape", node.input(0)))
        elif node.op == "Cast":
            _guard_cast(node, graph, writer, is_mask=node.proto.output[0] in masks)
        elif node.proto.output[0] in quotients:
            writer.guard(node, "is not exact", _is_quotient, *node.proto.input, node.proto.output[0])
        elif graph.type_of(node.input(1 if node.op == "Where" else 0)) in INTEGERS:
            _guard_integers(node, rewritten, graph, small, writer)
        for cause, condition, tensors in [*floats.of(node), *magnitudes.of(node)]:
            writer.guard(node, cause, condition, *tensors)
        if node.op == "Abs":  # OpenVINO moves it before a Concat, even one that other nodes read.
            rewritten.op_type = "Max"
            rewritten.input.append(writer.emit("Neg", node.input(0)))
        writer.nodes.append(rewritten)
    return writer.finish()


class _GuardedGraph:
    def __init__(self, graph: TypedGraph) -> None:
        self._graph = graph
        self._guards: list[RunCondition] = []
        self.nodes: list[onnx.NodeProto] = []

    def guard(self, node: NamedNode, cause: str, condition: Callable[..., Any], *tensors: str) -> None:
        self._guards.append(RunCondition(f"{node} {cause}", tensors, condition))

    def emit(self, op: str, *inputs: str, **attributes: Any) -> str:
        name = f"{_PREFIX}{len(self.nodes)}"
        self.nodes.append(helper.make_node(op, inputs, [name], **attributes))
        return name

    def constant(self, value: Any, kind: int = TensorProto.INT64) -> str:
        array = np.array(value, helper.tensor_dtype_to_np_dtype(kind))
        return self.emit("Constant", value=numpy_helper.from_array(array))

    def finish(self) -> Guarded:
        graph, proto = self._graph, onnx.ModelProto()
        needed = dict.fromkeys(name for guard in self._guards for name in guard.tensors)
        constants = {name: graph.constants[name] for name in needed if name in graph.constants}
        known = {*constants, *(declared.name for declared in graph.model.inputs)}
        watched = [name for name in needed if name not in known]
        proto.CopyFrom(graph.model.proto)
        proto.graph.output.extend([onnx.ValueInfoProto(name=self.emit("Identity", name)) for name in watched])
        del proto.graph.node[:]
        proto.graph.node.extend(self.nodes)
        return Guarded(Model(proto, graph.model.weights), watched, constants, self._guards)


def _guard_indices(node: NamedNode, rewritten: onnx.NodeProto, writer: _GuardedGraph) -> None:
    (table, indices), axis = node.proto.input, node.attributes.get("axis", 0)
    shape = writer.emit("Shape", table)
    if node.op == "Gather":  # It reads zeros for a bad index, and is the only one that stays within its table.
        writer.guard(node, _BAD_INDEX, lambda i, s: _indexes(i, s[axis]), indices, shape)
        return
    if node.op == "GatherND":
        writer.guard(node, _BAD_INDEX, lambda i, s: all(map(_indexes, np.moveaxis(i, -1, 0), s)), indices, shape)
        depth = writer.emit("Gather", writer.emit("Shape", indices), writer.constant([-1]))
        sizes = writer.emit("Slice", shape, writer.constant([0]), depth)
    else:
        cause = "has indices of another shape than its table"
        writer.guard(node, cause, lambda i, s: np.delete(i.shape == s, axis).all(), indices, shape)
        writer.guard(node, _BAD_INDEX, lambda i, s: _indexes(i, s[axis]), indices, shape)
        sizes = writer.emit("Gather", shape, writer.constant(axis))
    writer.guard(node, _INEXACT, _are_exact, shape)
    one = writer.constant(1)
    below = writer.emit("Min", writer.emit("Cast", indices, to=TensorProto.INT64), writer.emit("Sub", sizes, one))
    rewritten.input[1] = writer.emit("Max", below, writer.emit("Neg", sizes))
    # No index is harmless in an empty table. This Reshape fails for one, and does nothing to any other.
    rewritten.input[0] = writer.emit("Reshape", table, writer.emit("Max", shape, one))


def _guard_cast(node: NamedNode, graph: TypedGraph, writer: _GuardedGraph, is_mask: bool) -> None:
    source, result = graph.type_of(node.input(0)), node.attributes["to"]
    if is_mask:
        cause = "gets integers other than a mask's, which bf16 would round"
        writer.guard(node, cause, lambda x: largest(x) <= 1, node.input(0))
    elif source == TensorProto.FLOAT and result in INTEGERS:
        writer.guard(node, _INEXACT, _are_exact, node.input(0))


def _guard_integers(
    node: NamedNode, rewritten: onnx.NodeProto, graph: TypedGraph, small: set[str], writer: _GuardedGraph
) -> None:
    operands = list(node.proto.input)
    match node.op:
        case op if op in MOVES or op in ("Shape", "ConstantOfShape", "DequantizeLinear"):
            pass
        case "Equal" | "Greater" | "GreaterOrEqual" | "Less" | "LessOrEqual" if not small.isdisjoint(operands):
            pass  # Rounding a large integer does not bring it near a small one.
        case "Add" | "Sub" | "Mul" if small.issuperset(operands):
            pass
        case "Add" | "Sub":
            writer.guard(node, _INEXACT, lambda a, b: largest(a) + largest(b) < _EXACT, *operands)
        case "Mul":
            writer.guard(node, _INEXACT, lambda a, b: largest(a) * largest(b) < _EXACT, *operands)
        case "CumSum" | "ReduceSum":
            writer.guard(node, _INEXACT, lambda x: np.abs(x, dtype=np.float64).sum() < _EXACT, operands[0])
        case "Div" | "Mod":
            writer.guard(node, "divides by an integer below 1", lambda b: (b > 0).all(), operands[1])
            writer.guard(node, "divides a negative integer", lambda a: (a >= 0).all(), operands[0])
            writer.guard(node, _INEXACT, _are_exact, *operands)
            if operands[1] not in graph.constants or (graph.constants[operands[1]] < 1).any():
                rewritten.input[1] = writer.emit("Max", operands[1], writer.constant(1, graph.type_of(operands[1])))
        case "Where":
            writer.guard(node, _INEXACT, _are_exact, *(name for name in operands[1:] if name not in small))
        case _:
            writer.guard(node, _INEXACT, _are_exact, *(name for name in operands if name not in small))


def _small_integers(graph: TypedGraph) -> set[str]:
    """The tensors that the graph bounds so tightly that even a product of two is exact."""
    bounds = {name: largest(value) for name, value in graph.constants.items() if graph.type_of(name) in INTEGERS}
    for node in graph.nodes:
        operands = [bounds.get(name, math.inf) for name in (node.moved if node.op in MOVES else node.proto.input)]
        if node.op in MOVES:
            bounds |= dict.fromkeys(node.proto.output, max(operands))
        elif node.op == "Mul":
            bounds[node.proto.output[0]] = math.prod(max(bound, 1) for bound in operands)
        elif node.op == "ConstantOfShape" and "value" in node.attributes:
            bounds[node.proto.output[0]] = largest(to_array(node.attributes["value"]))
    return {name for name, bound in bounds.items() if bound * bound < _EXACT}


def _are_exact(*arrays: Array) -> bool:
    return all(largest(array) < _EXACT for array in arrays)


def _is_quotient(dividend: Array, divisor: Array, result: Array) -> bool:
    with np.errstate(all="ignore"):
        return bool((dividend / divisor == result).all())


def _indexes(indices: Array, size: int) -> bool:
    return not indices.size or bool(-size <= indices.min() and indices.max() < size)
