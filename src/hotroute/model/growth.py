"""Finds the axes of a model's state that new rows are joined to, without compiling it."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from weakref import WeakKeyDictionary

import onnx

from hotroute.model.inlining import inlined
from hotroute.model.model import Model
from hotroute.model.wiring import subgraphs

_PASTS = {"Attention": slice(4, 6), "MultiHeadAttention": slice(6, 8)}
"""The operands that these extend along their last axis but one."""
_KEEPING_AXES = ("Slice", "Cast", "Identity")

_found: WeakKeyDictionary[Model, set[tuple[str, int]]] = WeakKeyDictionary()


def grows(model: Model, name: str, axis: int) -> bool:
    """Whether an open axis of a state input does."""
    if model not in _found:
        _found[model] = set(_joined(model))
    return (name, axis) in _found[model]


def _joined(model: Model) -> Iterator[tuple[str, int]]:
    """Each input and axis that is extended. Inference follows the axes."""
    proto, places = inlined(model.proto), {}
    for graph in _graphs(proto.graph):
        del graph.value_info[:]
        for value in (value for value in graph.output if value.type.HasField("tensor_type")):
            value.type.tensor_type.ClearField("shape")
    for value in proto.graph.input:
        for axis, size in enumerate(value.type.tensor_type.shape.dim):
            if size.dim_value <= 0:
                size.dim_param = f"{value.name} {axis}"
                places[size.dim_param] = value.name, axis
    with suppress(onnx.shape_inference.InferenceError):
        proto = onnx.shape_inference.infer_shapes(proto)
    graphs = list(_graphs(proto.graph))
    shapes = {x.name: x.type.tensor_type.shape.dim for g in graphs for x in (*g.output, *g.value_info, *g.input)}
    nodes = [node for graph in graphs for node in graph.node]
    sources = {node.output[0]: node.input[0] for node in nodes if node.op_type in _KEEPING_AXES}
    for node in nodes:
        if node.op_type == "Concat":
            operands, axis = node.input[:], next((a.i for a in node.attribute), 1)
        else:
            operands, axis = node.input[_PASTS.get(node.op_type, slice(0))], -2
        for shape in (shapes.get(_origin(operand, sources), ()) for operand in operands):
            if -len(shape) <= axis < len(shape) and shape[axis].dim_param in places:
                yield places[shape[axis].dim_param]


def _origin(name: str, sources: Mapping[str, str]) -> str:
    return _origin(sources[name], sources) if name in sources else name


def _graphs(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    yield graph
    for node in graph.node:
        for inner in subgraphs(node):
            yield from _graphs(inner)
