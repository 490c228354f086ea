"""Finds the axes of a model's state that new rows are joined to, without compiling it."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from weakref import WeakKeyDictionary

import onnx
import onnx.inliner

from hotroute.core.options import BuildOptions
from hotroute.model.model import Model

_PASTS = {"Attention": slice(4, 6), "MultiHeadAttention": slice(6, 8)}
"""The operands that these extend along their last axis but one."""
_KEEPING_AXES = ("Slice", "Cast", "Identity")

_found: WeakKeyDictionary[Model, set[tuple[str, int, str]]] = WeakKeyDictionary()


def grows(model: Model, options: BuildOptions, name: str, axis: int) -> bool:
    """Whether an open axis of a state input does. One that the profiles hold at one size is taken for a window."""
    if model not in _found:
        _found[model] = set(_joined(model, {each: len(x[0]) for p in options.profiles for each, x in p.items()}))
    results = {result for *place, result in _found[model] if place == [name, axis]}
    sizes = {shape[axis] for profile in options.profiles for shape in profile.get(name, ())}
    return dict(options.state)[name] in results if len(sizes) == 1 else bool(results)


def _joined(model: Model, ranks: Mapping[str, int]) -> Iterator[tuple[str, int, str]]:
    """Each input and axis that is extended, with the result if a `Concat` makes it. Inference follows the axes."""
    proto, places = onnx.inliner.inline_local_functions(model.proto), {}
    for graph in _graphs(proto.graph):
        del graph.value_info[:]
        for value in (value for value in graph.output if value.type.HasField("tensor_type")):
            value.type.tensor_type.ClearField("shape")
    for value in proto.graph.input:
        dims = value.type.tensor_type.shape.dim
        dims.extend([onnx.TensorShapeProto.Dimension()] * (ranks.get(value.name, 0) - len(dims)))
        for axis, size in enumerate(dims):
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
            operands, axis, result = node.input[:], next((a.i for a in node.attribute), 1), node.output[0]
        else:
            operands, axis, result = node.input[_PASTS.get(node.op_type, slice(0))], -2, ""
        for shape in (shapes.get(_origin(operand, sources), ()) for operand in operands):
            if -len(shape) <= axis < len(shape) and shape[axis].dim_param in places:
                yield *places[shape[axis].dim_param], result


def _origin(name: str, sources: Mapping[str, str]) -> str:
    return _origin(sources[name], sources) if name in sources else name


def _graphs(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    yield graph
    for attribute in (attribute for node in graph.node for attribute in node.attribute if attribute.HasField("g")):
        yield from _graphs(attribute.g)
