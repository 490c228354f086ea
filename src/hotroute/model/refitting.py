"""Takes a model's weights out, and puts others in."""

import hashlib
import math
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, numpy_helper

from hotroute.core.errors import Error
from hotroute.core.feeds import unknown_name
from hotroute.core.tensors import Array, raw_bytes
from hotroute.model.model import Model
from hotroute.model.weights import (
    LARGE_ELEMENTS,
    STRIPPED,
    NamedData,
    detach_weights,
    dtype_of,
    is_detached,
    to_array,
)
from hotroute.plan.file import Plan, Source

_STRUCTURAL = (TensorProto.INT32, TensorProto.INT64, TensorProto.BOOL)
"""A small tensor of these types is a shape, an index or a switch."""
_NAMES_SHOWN = 5


def model_of(plan: Plan) -> Model:
    """The model in any plan. That of a stripped one can be described, stripped or given weights, and no more."""
    model = Model.from_stripped(plan.source) if plan.stripped else Model.from_source(plan.source)
    if {spec.name for profile in plan.profiles for spec in profile.inputs} - {each.name for each in model.inputs}:
        raise Error("The plan is damaged: its source has other inputs than it does; copy it again, or build it again")
    return model


def constants(proto: onnx.ModelProto) -> dict[str, TensorProto]:
    """What a refit can replace: the main graph's initializers and Constant nodes, by the names that nodes read."""
    found = {tensor.name: tensor for tensor in proto.graph.initializer}
    found |= {node.output[0]: node.attribute[0].t for node in proto.graph.node if holds_a_tensor(node)}
    return {name: tensor for name, tensor in found.items() if tensor.data_type != TensorProto.STRING}


def holds_a_tensor(node: onnx.NodeProto) -> bool:
    is_constant = node.op_type == "Constant" and node.domain in ("", "ai.onnx") and len(node.output) == 1
    return is_constant and len(node.attribute) == 1 and node.attribute[0].HasField("t")


def weights_of(proto: onnx.ModelProto) -> dict[str, TensorProto]:
    """The constants that stripping removes, and that a refittable build does not rely on."""
    initializers = {tensor.name for tensor in proto.graph.initializer}
    return {
        name: tensor
        for name, tensor in constants(proto).items()
        if math.prod(tensor.dims) >= LARGE_ELEMENTS or (name in initializers and tensor.data_type not in _STRUCTURAL)
    }


def missing(proto: onnx.ModelProto) -> list[str]:
    """The weights that were stripped."""
    return [name for name, tensor in constants(proto).items() if _stripped_digest(tensor) is not None]


def values_of(model: Model) -> dict[str, Array]:
    """Those of every constant that the model holds."""
    held = ((name, tensor) for name, tensor in constants(model.proto).items() if _stripped_digest(tensor) is None)
    return {name: model.weights[name] if name in model.weights else to_array(tensor) for name, tensor in held}


def stripped(model: Model) -> Source:
    """Each weight keeps its type, its shape, and a hash by which a refit can tell that it has not changed."""
    if kept := list(dict.fromkeys(_out_of_reach(model.proto))):
        raise Error(
            f"Cannot strip {listed(kept)}: a refit gives back only the main graph's dense tensors, and not weights in "
            "a subgraph, a function, a sparse tensor or an attribute; move them there, or keep the full plan"
        )
    proto, values = _copy(model.proto), values_of(model)
    for name, tensor in weights_of(proto).items():
        if name in values:
            _make_external(tensor, STRIPPED)
            tensor.external_data.add(key="sha256", value=_digest(values[name]))
    return Source(proto.SerializeToString(deterministic=True), ())


def with_weights(model: Model, given: Mapping[str, Any]) -> tuple[Model, list[str]]:
    """A model with copies of the given values, and the names of those that differ from what it had."""
    proto, old = _copy(model.proto), values_of(model)
    tensors, large, changed = constants(proto), dict(model.weights), []
    new = {name: checked(tensors, name, value) for name, value in given.items()}
    if lacking := [name for name in tensors if name not in old and name not in new]:
        raise Error(f"The plan is stripped, so a refit needs every weight; give {listed(lacking)} too")
    initializers = {tensor.name for tensor in proto.graph.initializer}
    for name, array in new.items():
        tensor = tensors[name]
        if name in old and np.array_equal(raw_bytes(old[name]), raw_bytes(array)):
            continue
        if name in old or _digest(array) != _stripped_digest(tensor):
            changed.append(name)
        if name in initializers and is_detached(array.size, array.dtype):
            large[name] = np.array(array)
            large[name].flags.writeable = False
            _make_external(tensor, "")
        else:
            tensor.CopyFrom(numpy_helper.from_array(array, tensor.name))
    return Model(*detach_weights(proto, NamedData(large))), changed


def checked(tensors: Mapping[str, TensorProto], name: str, value: Any) -> Array:
    """`value` as a contiguous array, if it can stand for the constant called `name`."""
    if name not in tensors:
        raise unknown_name("weight", str(name), tensors)
    dtype, shape = dtype_of(tensors[name].data_type, name), tuple(tensors[name].dims)
    try:
        array = np.asarray(value, order="C")
    except (TypeError, ValueError, RuntimeError) as error:
        raise Error(f"Weight {name!r} must be an array in host memory, such as NumPy's: {error}") from None
    if (array.dtype, array.shape) != (dtype, shape):
        raise Error(
            f"Weight {name!r} must be {dtype}{list(shape)}, not {array.dtype}{list(array.shape)}; "
            "convert it, or build the model again"
        )
    return array


def listed(names: Collection[str]) -> str:
    rest = len(names) - _NAMES_SHOWN
    return ", ".join(map(repr, list(names)[:_NAMES_SHOWN])) + (f" and {rest} more" if rest > 0 else "")


def _out_of_reach(proto: onnx.ModelProto) -> Iterator[str]:
    """The weights that `constants` does not have. Those in an attribute go by their node's first output."""
    yield from _sparse_weights(proto.graph)
    yield from _weights_in_nodes(node for node in proto.graph.node if not holds_a_tensor(node))
    for function in proto.functions:
        yield from _weights_in_attributes(function.name, function.attribute_proto)
        yield from _weights_in_nodes(function.node)


def _weights_in_nodes(nodes: Iterable[onnx.NodeProto]) -> Iterator[str]:
    for node in nodes:
        yield from _weights_in_attributes(next(iter(node.output), node.op_type), node.attribute)


def _weights_in_attributes(owner: str, attributes: Iterable[onnx.AttributeProto]) -> Iterator[str]:
    for each in attributes:
        tensors = (each.t, *each.tensors, *(sparse.values for sparse in (each.sparse_tensor, *each.sparse_tensors)))
        if max(len(each.floats), len(each.ints), *map(_numbers_in, tensors)) >= LARGE_ELEMENTS:
            yield owner
        for graph in (each.g, *each.graphs):
            yield from (tensor.name for tensor in graph.initializer if _is_weight(tensor))
            yield from _sparse_weights(graph)
            yield from _weights_in_nodes(graph.node)


def _sparse_weights(graph: onnx.GraphProto) -> Iterator[str]:
    return (sparse.values.name for sparse in graph.sparse_initializer if _is_weight(sparse.values))


def _is_weight(initializer: TensorProto) -> bool:
    """A single number, such as an epsilon, is not."""
    return _numbers_in(initializer) >= (LARGE_ELEMENTS if initializer.data_type in _STRUCTURAL else 2)


def _numbers_in(tensor: TensorProto) -> int:
    return 0 if tensor.data_type == TensorProto.STRING else math.prod(tensor.dims)


def _make_external(tensor: TensorProto, location: str) -> None:
    empty = TensorProto(name=tensor.name, dims=tensor.dims, data_type=tensor.data_type)
    empty.data_location = TensorProto.EXTERNAL
    empty.external_data.add(key="location", value=location)
    tensor.CopyFrom(empty)


def _stripped_digest(tensor: TensorProto) -> str | None:
    entries = {entry.key: entry.value for entry in tensor.external_data}
    return entries.get("sha256", "") if entries.get("location") == STRIPPED else None


def _digest(array: Array) -> str:
    return hashlib.sha256(raw_bytes(array).data).hexdigest()


def _copy(proto: onnx.ModelProto) -> onnx.ModelProto:
    copy = onnx.ModelProto()
    copy.CopyFrom(proto)
    return copy
