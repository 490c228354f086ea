"""Drops the shapes that a file states for anything but its inputs.

A model that was exported at one size, and given other inputs later, still states the old shapes. ONNX Runtime
believes them: it folds `Shape` from them, and plans its buffers by them. It infers what holds from the inputs.
"""

from collections.abc import Iterable

import onnx

from hotroute.model import Model
from hotroute.model.ort.dataflow import all_nodes
from hotroute.model.wiring import subgraphs


def without_stated_shapes(model: Model) -> Model:
    """Types stay, and so do the shapes in a body that ONNX Runtime's kernels cannot do without."""
    proto = onnx.ModelProto()
    proto.CopyFrom(model.proto)
    _clear([*proto.graph.output, *(value for body in (proto.graph, *proto.functions) for value in body.value_info)])
    for node in all_nodes(proto):
        for body in subgraphs(node):
            _clear(body.value_info)
            if node.op_type == "Loop":
                # It needs the ranks of the counter and the condition, and what it would stack if it makes no turn.
                _clear([*body.input[2:], *body.output[1 : len(body.input) - 1]])
            elif node.op_type == "Scan":  # It needs the rank of each output.
                _clear(body.input)
                for axis in (axis for value in body.output for axis in value.type.tensor_type.shape.dim):
                    axis.Clear()
            else:
                _clear([*body.input, *body.output])
    return Model(proto, model.weights)


def _clear(values: Iterable[onnx.ValueInfoProto]) -> None:
    for kind in (value.type for value in values):
        while (wrapper := kind.WhichOneof("value")) in ("sequence_type", "optional_type"):
            kind = getattr(kind, wrapper).elem_type
        if wrapper == "tensor_type":
            kind.tensor_type.ClearField("shape")
