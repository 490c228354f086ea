"""Corrects the shapes that ONNX infers for an island, where ONNX Runtime makes others."""

from collections.abc import Mapping

import numpy as np
import onnx
from onnx import TensorProto, TypeProto, helper

from hotroute.model.weights import to_array
from hotroute.model.wiring import domain_of


def correct_sizes(node: onnx.NodeProto, operands: Mapping[str, TypeProto | TensorProto], inferred: TypeProto) -> None:
    """Shape inference scales an axis in float64, where 10 * 0.7f is below 7. ONNX Runtime does so in float32."""
    if domain_of(node.domain) or node.op_type not in ("Resize", "Upsample"):
        return
    attributes = {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}
    x, given = operands[node.input[0]], operands.get(node.input[:3][-1])
    scales = to_array(given).tolist() if len(node.input) > 1 and isinstance(given, TensorProto) else []
    sizes = x.dims if isinstance(x, TensorProto) else [dim.dim_value for dim in x.tensor_type.shape.dim]
    dims = inferred.tensor_type.shape.dim
    for axis, scale in zip(attributes.get("axes", range(len(dims))), attributes.get("scales", scales), strict=False):
        if dims and dims[axis].HasField("dim_value"):
            dims[axis].dim_value = int(np.float32(scale) * np.float32(sizes[axis]))
