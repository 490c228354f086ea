"""Lowers the opset of a model that has an operator which ONNX Runtime lacks only in its newest version."""

import onnx
import onnx.version_converter

from hotroute.model import Model
from hotroute.model.ort.dataflow import all_nodes, opset_of
from hotroute.model.ort.inlining import inlined
from hotroute.model.wiring import domain_of

_OPSET = 21
_WITHOUT_OPSET_22 = frozenset({
    "GlobalLpPool", "MaxRoiPool", "Multinomial", "RandomNormal", "RandomNormalLike", "RandomUniform",
    "RandomUniformLike", "RoiAlign",
})  # fmt: skip
"""Opset 22 only added bfloat16 to these, but ONNX Runtime 1.32 has no kernels for that version."""


def with_kernels(model: Model) -> Model:
    """Changes the opset only if ONNX's converter finds that every node means the same in both."""
    if opset_of(model.proto) <= _OPSET or all(n.op_type not in _WITHOUT_OPSET_22 for n in all_nodes(model.proto)):
        return model
    proto = inlined(model.proto)
    try:
        converted = onnx.version_converter.convert_version(proto, _OPSET)
    except (RuntimeError, onnx.version_converter.ConvertError, onnx.shape_inference.InferenceError):
        return model
    if _operations(converted) != _operations(proto):
        return model
    for entry in proto.opset_import:
        if not domain_of(entry.domain):
            entry.version = _OPSET
    return Model(proto, model.weights)


def _operations(proto: onnx.ModelProto) -> list[tuple[str, set[str]]]:
    return [(node.op_type, {attribute.name for attribute in node.attribute}) for node in all_nodes(proto)]
