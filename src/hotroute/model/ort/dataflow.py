"""What can be told of a model's tensors without running it: their types, and which depend on its inputs' values."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper

from hotroute.core.tensors import Array
from hotroute.model import Model
from hotroute.model.weights import to_array
from hotroute.model.wiring import domain_of, nested_nodes, reads

_LITERALS = {"value_float": np.float32, "value_floats": np.float32, "value_int": np.int64, "value_ints": np.int64}
_VALUES_READ = {"Shape": 0, "Size": 0, "EyeLike": 0, "CastLike": 1}
"""Of their other inputs, these operators read only the shape or the type."""
_WIDE_INTEGERS = frozenset(getattr(TensorProto, f"{sign}INT{bits}") for sign in ("", "U") for bits in (16, 32, 64))
_FIRST_OPERAND = frozenset(
    {"Cast", "CastLike", "Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Expand", "Tile", "Pad"}
    | {"Slice", "Split", "Gather", "GatherElements", "GatherND", "Neg", "Abs", "Floor", "Ceil", "Round", "Clip", "Mod"}
    | {"CumSum", "ReduceSum", "ReduceMean", "ReduceMax", "ReduceMin"}
)
_SUMS = frozenset({"Add", "Sub", "Sum", "Min", "Max", "Concat", "Where"})
_PRODUCTS = frozenset({"Mul", "Div", "Pow", "MatMul", "Gemm", "Einsum"})


def all_nodes(proto: onnx.ModelProto) -> Iterator[onnx.NodeProto]:
    """Those of the graph and of its functions, at any depth."""
    for body in (proto.graph, *proto.functions):
        for node in body.node:
            yield from nested_nodes(node)


def attributes_of(node: onnx.NodeProto) -> Mapping[str, Any]:
    """In a function, without those that refer to the caller's."""
    return {each.name: helper.get_attribute_value(each) for each in node.attribute if not each.ref_attr_name}


def constant_of(node: onnx.NodeProto) -> Array | None:
    """What a `Constant` gives, if that is a dense tensor or numbers. None for any other node."""
    if node.op_type == "Constant" and not domain_of(node.domain):
        for form, value in attributes_of(node).items():
            if form == "value":
                return to_array(value)
            if form in _LITERALS:
                return np.array(value, _LITERALS[form])
    return None


def opset(model: Model) -> int:
    return max((entry.version for entry in model.proto.opset_import if not domain_of(entry.domain)), default=0)


def element_types(proto: onnx.ModelProto) -> dict[str, int]:
    """Of the tensors that ONNX can infer one for, in subgraphs too."""
    try:
        top = onnx.shape_inference.infer_shapes(proto).graph
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
        top = proto.graph
    graphs = [top, *(a.g for node in top.node for inner in nested_nodes(node) for a in inner.attribute if a.g.node)]
    types = {v.name: v.type.tensor_type.elem_type for g in graphs for v in (*g.input, *g.value_info, *g.output)}
    types |= {tensor.name: tensor.data_type for graph in graphs for tensor in graph.initializer}
    return {name: code for name, code in types.items() if code}


def data_dependent(graph: onnx.GraphProto) -> set[str]:
    """The inputs, and the top-level tensors that depend on their values. Reading only a shape does not count."""
    found = {value.name for value in graph.input}
    for node in graph.node:
        if not found.isdisjoint(reads(node)[: _VALUES_READ.get(node.op_type)]):
            found.update(filter(None, node.output))
    return found


def carrying_integers(graph: onnx.GraphProto, types: Mapping[str, int]) -> set[str]:
    """The top-level tensors that hold integers of over 8 bits, or unbounded arithmetic on them, whatever their type.

    Positions, counts and ids grow beyond any sample, and their last digit matters. A sine, a softmax, a norm or a
    table lookup ends that, and so does a product with other data, as of a mask and an activation.
    """
    found = {name for name, code in types.items() if code in _WIDE_INTEGERS}
    variable = {value.name for value in graph.input}
    for node in graph.node:
        if not variable.isdisjoint(reads(node)):
            variable.update(node.output)
        operands = [name for name in node.input if name in variable]
        if node.op_type in _FIRST_OPERAND:
            carries = node.input[0] in found and node.input[0] in variable
        elif node.op_type in _PRODUCTS:
            carries = bool(operands) and found.issuperset(operands)
        else:
            carries = node.op_type in _SUMS and not found.isdisjoint(operands)
        if carries or node.op_type == "Range":
            found.update(node.output)
    return found
