"""Finds the nodes that int8 applies to: matmuls and convolutions with constant float32 weights."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from onnx import helper

from hotroute.core.layer_rules import node_name
from hotroute.core.tensors import FLOAT32, Array
from hotroute.model import Model
from hotroute.model.weights import to_array

_STANDARD = ("", "ai.onnx")


@dataclass(frozen=True, eq=False)
class Layer:
    """A node of the top-level graph. Unless it is a convolution, it computes `x @ weight`, and maybe adds a bias."""

    position: int
    name: str
    node: onnx.NodeProto
    weight: Array
    bias: Array | None = None
    """A convolution's, which is rounded too."""

    @property
    def is_convolution(self) -> bool:
        return bool(self.node.op_type == "Conv")


def opset(model: Model) -> int:
    return max((entry.version for entry in model.proto.opset_import if entry.domain in _STANDARD), default=0)


def operator(node: onnx.NodeProto) -> str | None:
    """The node's type, if that is one of ONNX's own."""
    return node.op_type if node.domain in _STANDARD else None


def find_layers(model: Model) -> tuple[Layer, ...]:
    graph = model.proto.graph
    constants = {
        tensor.name: model.value_of(tensor)
        for tensor in graph.initializer
        if tensor.data_type == onnx.TensorProto.FLOAT
    }
    layers = []
    for position, node in enumerate(graph.node):
        name = node_name(node.name, node.op_type, position)
        match operator(node), [constants.get(value) for value in node.input]:
            case "Constant", _ if "value" in (attributes := _attributes(node)):
                constants[node.output[0]] = to_array(attributes["value"])
            case "Identity", [np.ndarray() as value]:
                constants[node.output[0]] = value
            case "Transpose", [np.ndarray(ndim=2) as value] if _attributes(node).get("perm", [1, 0]) == [1, 0]:
                constants[node.output[0]] = value.T
            case "MatMul" | "Gemm", [_, np.ndarray(ndim=2) as weight, *_] if _roundable(weight):
                attributes = _attributes(node)
                if not attributes.get("transA") and attributes.get("alpha", 1) == attributes.get("beta", 1) == 1:
                    layers.append(Layer(position, name, node, weight.T if attributes.get("transB") else weight))
            case "Conv", [_, np.ndarray() as weight, *_] if _roundable(weight):
                bias = node.input[2] if len(node.input) > 2 else ""
                if not bias or (bias in constants and _roundable(constants[bias])):
                    layers.append(Layer(position, name, node, weight, constants.get(bias)))
    return tuple(layers)


def _roundable(array: Array) -> bool:
    return bool(array.dtype == FLOAT32 and array.size and np.isfinite(array).all())


def _attributes(node: onnx.NodeProto) -> Mapping[str, Any]:
    return {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}
