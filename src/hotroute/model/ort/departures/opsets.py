"""Moves a model to an opset in which it means the same, and for which ONNX Runtime has the kernels."""

import onnx
import onnx.version_converter

from hotroute.model import Model
from hotroute.model.inlining import inlined
from hotroute.model.ort.dataflow import all_nodes, opset
from hotroute.model.wiring import domain_of

_OPSET = 21
_WITHOUT_OPSET_22 = frozenset({
    "GlobalLpPool", "MaxRoiPool", "Multinomial", "RandomNormal", "RandomNormalLike", "RandomUniform",
    "RandomUniformLike", "RoiAlign",
})  # fmt: skip
"""Opset 22 only added bfloat16 to these, but ONNX Runtime 1.32 has no kernels for that version."""
_FIRST_WITH_ARITHMETIC = 7
"""ONNX Runtime has no older `Add`, `Div` or `Less`, and the rewrites need them."""


def with_arithmetic(model: Model) -> Model:
    """Of a model without functions. Changes the opset only if no operator of the model has changed since."""
    if not 0 < (version := opset(model)) < _FIRST_WITH_ARITHMETIC:
        return model
    for operator in {node.op_type for node in all_nodes(model.proto) if not domain_of(node.domain)}:
        if (
            onnx.defs.has(operator, version)
            and onnx.defs.get_schema(operator, _FIRST_WITH_ARITHMETIC).since_version > version
        ):
            return model
    return _in_opset(model, _FIRST_WITH_ARITHMETIC)


def with_kernels(model: Model) -> Model:
    """Changes the opset only if ONNX's converter finds that every node means the same in both."""
    if opset(model) <= _OPSET or all(n.op_type not in _WITHOUT_OPSET_22 for n in all_nodes(model.proto)):
        return model
    proto = inlined(model.proto)
    try:
        converted = onnx.version_converter.convert_version(proto, _OPSET)
    except (RuntimeError, onnx.version_converter.ConvertError, onnx.shape_inference.InferenceError):
        return model
    if _operations(converted) != _operations(proto):
        return model
    return _in_opset(model, _OPSET)


def _in_opset(model: Model, version: int) -> Model:
    proto = inlined(model.proto)
    for entry in proto.opset_import:
        if not domain_of(entry.domain):
            entry.version = version
    return Model(proto, model.weights)


def _operations(proto: onnx.ModelProto) -> list[tuple[str, set[str]]]:
    return [(node.op_type, {attribute.name for attribute in node.attribute}) for node in all_nodes(proto)]
