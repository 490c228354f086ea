"""Centres the input of `LayerNormalization`, for versions of ONNX Runtime whose kernel cancels.

1.24 takes the variance as E[x^2] - E[x]^2, which is noise, or negative, on a row whose offset dwarfs its spread.
"""

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from hotroute.model import Model
from hotroute.model.editing import set_nodes
from hotroute.model.ort.dataflow import all_nodes, attributes_of, element_types, opset
from hotroute.model.wiring import domain_of, subgraphs

_FIRST_OPSET = 17
_FIRST_OPSET_WITH_AXES_INPUT = 18


def has_layer_norms(model: Model) -> bool:
    return opset(model) >= _FIRST_OPSET and any(map(_is_norm, all_nodes(model.proto)))


def with_centred_norms(model: Model) -> Model:
    proto = onnx.ModelProto()
    proto.CopyFrom(model.proto)
    types = element_types(proto)

    def centre(graph: onnx.GraphProto) -> None:
        nodes = []
        for node in graph.node:
            for inner in subgraphs(node):
                centre(inner)
            if _is_norm(node) and types.get(node.input[0]) == TensorProto.FLOAT:
                nodes += _centring(node, opset(model))
                node.input[0] = nodes[-1].output[0]
            nodes.append(node)
        set_nodes(graph, nodes)

    centre(proto.graph)
    return Model(proto, model.weights)


def _is_norm(node: onnx.NodeProto) -> bool:
    """One whose mean is not an output."""
    return node.op_type == "LayerNormalization" and not domain_of(node.domain) and not any(node.output[1:2])


def _centring(norm: onnx.NodeProto, version: int) -> list[onnx.NodeProto]:
    x, axis = norm.input[0], attributes_of(norm).get("axis", -1)
    rows, axes, mean, centred, shape, result = (f"{norm.output[0]}/hotroute/centring {step}" for step in range(6))
    if version < _FIRST_OPSET_WITH_AXES_INPUT:
        averaging = [helper.make_node("ReduceMean", [rows], [mean], axes=[1])]
    else:
        averaging = [
            helper.make_node("Constant", [], [axes], value=numpy_helper.from_array(np.array([1], np.int64))),
            helper.make_node("ReduceMean", [rows, axes], [mean]),
        ]
    return [
        helper.make_node("Flatten", [x], [rows], axis=axis),
        *averaging,
        helper.make_node("Sub", [rows, mean], [centred]),
        helper.make_node("Shape", [x], [shape]),
        helper.make_node("Reshape", [centred, shape], [result], allowzero=1),
    ]
