"""Gives a quantized model's int8 operands to ONNX Runtime as uint8, with their zero points moved to match.

On x86 without VNNI, its product of uint8 by int8 clips each sum of two terms to 16 bits, and uint8 by uint8 does not.
Its own `session.x64quantprecision` fails on shared weights, on absent zero points and on int8 activations.
"""

from collections.abc import Collection
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from hotroute.core.tensors import Array
from hotroute.model import Model
from hotroute.model.editing import set_nodes
from hotroute.model.ort.dataflow import all_nodes, data_dependent, element_types
from hotroute.model.weights import reference_to
from hotroute.model.wiring import subgraphs

_PLACES = {
    "DequantizeLinear": (0, 2, None),
    "DynamicQuantizeMatMul": (1, 3, None),
    "MatMulInteger": (1, 3, 2),
    "ConvInteger": (1, 3, 2),
    "MatMulIntegerToFloat": (1, 5, 4),
    "QLinearMatMul": (3, 5, 2),
    "QLinearConv": (3, 5, 2),
    "QGemm": (3, 5, 2),
}
"""Of the operand that may be int8, of its zero point, and of the zero point of input 0 if that is an integer too."""
_SAFE = 64
"""Weights up to this size cannot saturate."""


def has_integer_products(model: Model) -> bool:
    return any(node.op_type in _PLACES for node in all_nodes(model.proto))


def as_unsigned(model: Model, unsaturable: Collection[str]) -> Model:
    """`model`, with each int8 operand unsigned that is, or may be fused into, the second of an integer product."""
    proto = onnx.ModelProto()
    proto.CopyFrom(model.proto)
    converter = _Converter(model, proto.graph, unsaturable)
    converter.convert(proto.graph)
    return Model(proto, converter.weights)


class _Converter:
    def __init__(self, model: Model, top: onnx.GraphProto, unsaturable: Collection[str]) -> None:
        self.weights = dict(model.weights)
        self._model, self._top, self._unsaturable = model, top, unsaturable
        self._stored = {tensor.name: tensor for tensor in model.proto.graph.initializer}
        self._types = element_types(model.proto)
        self._constant = {*self._stored, *(name for node in top.node for name in node.output)} - data_dependent(top)
        self._converted: set[str] = set()
        self._count = 0

    def convert(self, graph: onnx.GraphProto) -> None:
        nodes = []
        for node in graph.node:
            for inner in subgraphs(node):
                self.convert(inner)
            nodes += [*(self._conversions(node) if node.op_type in _PLACES else ()), node]
        if len(nodes) > len(graph.node):
            set_nodes(graph, nodes)

    def _conversions(self, node: onnx.NodeProto) -> list[onnx.NodeProto]:
        """Changes `node`'s inputs if they need it, and returns the nodes that must then precede it."""
        place, zero_place, other_zero = _PLACES[node.op_type]
        inputs = [*node.input, *[""] * (zero_place + 1 - len(node.input))]
        name, zero = inputs[place], inputs[zero_place]
        if TensorProto.INT8 not in (self._types.get(name), self._types.get(zero)) or name in self._unsaturable:
            return []
        if other_zero and TensorProto.UINT8 not in (self._types.get(inputs[0]), self._types.get(inputs[other_zero])):
            return []
        is_widening = node.op_type == "DequantizeLinear"
        if is_widening and name not in self._constant:  # The optimizer makes activations unsigned itself.
            return []
        if name in self._stored and _is_safe(self._model.value_of(self._stored[name])):
            return []
        nodes: list[onnx.NodeProto] = []
        inputs[place] = self._shifted(name, nodes)
        if zero:
            inputs[zero_place] = self._shifted(zero, nodes)
        elif is_widening:
            middle = numpy_helper.from_array(np.array([128], np.uint8))
            inputs[zero_place] = self._emit(
                nodes, "ConstantOfShape", self._emit(nodes, "Shape", inputs[1]), value=middle
            )
        else:
            inputs[zero_place] = self._emit(nodes, "Constant", value=numpy_helper.from_array(np.array(128, np.uint8)))
        node.input[:] = inputs
        return nodes

    def _shifted(self, name: str, nodes: list[onnx.NodeProto]) -> str:
        """The name of `name + 128` as uint8."""
        if name not in self._stored:
            middle = self._emit(nodes, "Constant", value=numpy_helper.from_array(np.array(128, np.int32)))
            wide = self._emit(nodes, "Add", self._emit(nodes, "Cast", name, to=TensorProto.INT32), middle)
            return self._emit(nodes, "Cast", wide, to=TensorProto.UINT8)
        shifted = f"{name} as uint8"
        if name not in self._converted:
            self._converted.add(name)
            values = np.asarray(self._model.value_of(self._stored[name]).view(np.uint8) ^ np.uint8(128))
            if name in self.weights:
                self.weights[shifted] = values
                self._top.initializer.append(reference_to(shifted, values, shifted))
            else:
                self._top.initializer.append(numpy_helper.from_array(values, shifted))
        return shifted

    def _emit(self, nodes: list[onnx.NodeProto], operator: str, *inputs: str, **attributes: Any) -> str:
        self._count += 1
        nodes.append(helper.make_node(operator, inputs, [f"hotroute/unsigned {self._count}"], **attributes))
        return f"hotroute/unsigned {self._count}"


def _is_safe(codes: Array) -> bool:
    return bool(codes.min(initial=0) >= -_SAFE and codes.max(initial=0) <= _SAFE)
