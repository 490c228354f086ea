"""A model as it is checked for OpenVINO: its functions inlined, with each tensor's type and each constant's value."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import onnx
from onnx import TensorProto

from hotroute.core.errors import Error
from hotroute.core.layer_rules import node_name
from hotroute.core.tensors import Array
from hotroute.model import Model
from hotroute.model.inlining import inlined
from hotroute.model.ort.dataflow import attributes_of, constant_of, opset
from hotroute.model.wiring import domain_of, live_nodes

INTEGERS = frozenset({TensorProto.INT32, TensorProto.INT64})
MOVES = frozenset(
    {"Concat", "DepthToSpace", "Dropout", "Expand", "Flatten", "Gather", "GatherElements", "GatherND", "Identity"}
    | {"Reshape", "Slice", "SpaceToDepth", "Split", "Squeeze", "Transpose", "Unsqueeze"}
)
"""The operators that only copy elements: of every input for Concat, and of the first for the others."""

_QUANTIZERS = ("QuantizeLinear", "DequantizeLinear")


class Refused(Error):
    """A model that OpenVINO is not trusted with. The same route on ONNX Runtime, in fp32 or int8, can run it."""

    def __init__(self, cause: str) -> None:
        super().__init__(cause)
        self.cause = cause

    def __str__(self) -> str:
        return f"OpenVINO cannot be used: {self.cause}; use -provider=onnxruntime, with fp32 or int8"


@dataclass(frozen=True)
class NamedNode:
    name: str
    proto: onnx.NodeProto

    def __str__(self) -> str:
        return f"node {self.name!r} ({self.proto.op_type})"

    @property
    def op(self) -> str:
        """With its domain, unless that is ONNX's or the operator is ONNX Runtime's copy of a quantizer."""
        domain, op = domain_of(self.proto.domain), self.proto.op_type
        return op if not domain or (domain == "com.microsoft" and op in _QUANTIZERS) else f"{domain}.{op}"

    @property
    def attributes(self) -> dict[str, Any]:
        values = attributes_of(self.proto)
        return {name: v.decode(errors="replace") if isinstance(v, bytes) else v for name, v in values.items()}

    @property
    def moved(self) -> list[str]:
        """For one of `MOVES`, the inputs whose elements it copies."""
        return list(self.proto.input if self.op == "Concat" else self.proto.input[:1])

    def input(self, position: int) -> str:
        """Empty if it is left out."""
        return self.proto.input[position] if position < len(self.proto.input) else ""


class TypedGraph:
    """It has its own copy of the model's graph, and only the nodes that an output depends on."""

    def __init__(self, model: Model) -> None:
        proto = inlined(model.proto)
        try:
            self.types = _types(proto)
        except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError, RuntimeError) as error:
            raise Refused(f"ONNX cannot infer the model's types ({' '.join(str(error).split())})") from error
        self.model = Model(proto, model.weights)
        self.opset = opset(self.model)
        self.nodes = [
            NamedNode(node_name(node.name, node.op_type, place), node) for place, node in live_nodes(proto.graph)
        ]
        self.constants: dict[str, Array] = {tensor.name: model.value_of(tensor) for tensor in proto.graph.initializer}
        for node in self.nodes:
            if (value := self._literal(node)) is not None:
                self.constants[node.proto.output[0]] = value

    def type_of(self, tensor: str) -> int:
        return self.types.get(tensor, TensorProto.UNDEFINED)

    def _literal(self, node: NamedNode) -> Array | None:
        return self.constants.get(node.input(0)) if node.op == "Identity" else constant_of(node.proto)


def largest(array: Array) -> float:
    """In magnitude. NaN if an element is."""
    return max(-float(array.min()), float(array.max())) if array.size else 0


def _types(proto: onnx.ModelProto) -> dict[str, int]:
    bare = onnx.ModelProto()
    bare.CopyFrom(proto)
    del bare.graph.value_info[:], bare.graph.output[:]
    for node in bare.graph.node:
        if NamedNode("", node).op in _QUANTIZERS:
            node.domain = ""
    graph = onnx.shape_inference.infer_shapes(bare).graph
    types: dict[str, int] = {v.name: v.type.tensor_type.elem_type for v in (*graph.input, *graph.value_info)}
    return types | {tensor.name: tensor.data_type for tensor in graph.initializer}
