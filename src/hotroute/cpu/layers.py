"""Finds the nodes that int8 applies to: matmuls and convolutions with constant float32 weights."""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import dataclass, replace

import numpy as np
import onnx

from hotroute.core.layer_rules import node_name
from hotroute.core.tensors import FLOAT32, Array
from hotroute.model import Model
from hotroute.model.ort.dataflow import attributes_of
from hotroute.model.weights import to_array
from hotroute.model.wiring import reads

_STANDARD = ("", "ai.onnx")


@dataclass(frozen=True, eq=False)
class Layer:
    """A node of the top-level graph. Unless it is a convolution, it computes `x @ weight`, and maybe adds a bias."""

    position: int
    name: str
    node: onnx.NodeProto
    weight: Array
    bias: Array | None = None
    """Its constant bias: a convolution's or a Gemm's own, or that of the `Add` at `bias_position`."""
    bias_position: int | None = None

    @property
    def is_convolution(self) -> bool:
        return bool(self.node.op_type == "Conv")

    @property
    def groups(self) -> int:
        return int(attributes_of(self.node).get("group", 1))

    @property
    def channels(self) -> int:
        """Of its input."""
        return int(self.weight.shape[1] * self.groups if self.is_convolution else len(self.weight))

    @property
    def work_per_row(self) -> float:
        """Its multiplications, for each position of its input."""
        return float(self.weight.size / math.prod(attributes_of(self.node).get("strides", ())))

    @property
    def channel_axis(self) -> int:
        return 1 if self.is_convolution else -1

    @property
    def channels_key(self) -> str:
        """Names its input's channels. Layers with the same key share statistics, balancing and rounding."""
        return f"{self.channel_axis}:{self.node.input[0]}"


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
            case "Constant", _ if "value" in (attributes := attributes_of(node)):
                constants[node.output[0]] = to_array(attributes["value"])
            case "Identity", [np.ndarray() as value]:
                constants[node.output[0]] = value
            case "Transpose", [np.ndarray(ndim=2) as value] if attributes_of(node).get("perm", [1, 0]) == [1, 0]:
                constants[node.output[0]] = value.T
            case "MatMul" | "Gemm", [_, np.ndarray(ndim=2) as weight, *_] if _roundable(weight):
                attributes = attributes_of(node)
                if not attributes.get("transA") and attributes.get("alpha", 1) == attributes.get("beta", 1) == 1:
                    layers.append(Layer(position, name, node, weight.T if attributes.get("transB") else weight))
            case "Conv", [_, np.ndarray() as weight, *_] if _roundable(weight):
                bias = node.input[2] if len(node.input) > 2 else ""
                if not bias or (bias in constants and _roundable(constants[bias])):
                    layers.append(Layer(position, name, node, weight, constants.get(bias)))
    uses = Counter([*(name for node in graph.node for name in reads(node)), *(value.name for value in graph.output)])
    sums = {name: (n, node) for n, node in enumerate(graph.node) if operator(node) == "Add" for name in node.input}

    def with_bias(layer: Layer) -> Layer:
        product, position, operands = layer.node.output[0], None, [name for name in layer.node.input[2:] if name]
        if not operands and uses[product] == 1 and product in sums:
            position, operands = sums[product][0], [name for name in sums[product][1].input if name != product]
        bias = constants.get(operands[0]) if operands else None
        if bias is None or bias.shape != layer.weight.shape[1:] or not _roundable(bias):
            return layer
        return replace(layer, bias=bias, bias_position=position)

    return tuple(layer if layer.is_convolution else with_bias(layer) for layer in layers)


def _roundable(array: Array) -> bool:
    return bool(array.dtype == FLOAT32 and array.size and np.isfinite(array).all())
