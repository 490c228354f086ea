"""The rewrites of ONNX Runtime's optimizer that are known to change results, by the names that it gives them.

Several are wrong only on some values, which a test on a few inputs can miss. Those that buy little speed are always
off. The others are off for a model that has the pattern which they get wrong.
"""

from collections.abc import Mapping

import onnx
from onnx import TensorProto

from hotroute.model import Model
from hotroute.model.ort.dataflow import all_nodes, attributes_of
from hotroute.model.ort.departures.pools import may_be_dilated
from hotroute.model.ort.patterns import Wiring
from hotroute.model.ort.session import norm_cancels
from hotroute.model.weights import is_external, to_array

_ALWAYS = {
    "DivMulFusion": "(1 / z) * x becomes x / z, which differs for integers and can leave the graph invalid",
    "DoubleQDQPairsRemover": "two roundings in a row become one, on a grid that is neither's",
    "MatmulTransposeFusion": "x.T @ v is computed as if x were not transposed",
    "GatherToSliceFusion": "a Range of indices that crosses zero, or leaves the axis, becomes a shorter slice",
    "NoopElimination": "x + 0 becomes x, which keeps the sign of a negative zero",
    "AttentionFusion": "the mask is cast to integers",
    "EmbedLayerNormFusion": "indices are cast to int32, where one that is out of range may wrap into it",
}
_NORM_FUSIONS = ("LayerNormFusion", "LayerNormFusionL1", "LayerNormFusionL2", "SimplifiedLayerNormFusion")


def unsound_rewrites(model: Model) -> frozenset[str]:
    nodes = list(all_nodes(model.proto))
    operators, producers = {node.op_type for node in nodes}, {name: node for node in nodes for name in node.output}
    graphs = [model.proto.graph, *(attribute.g for node in nodes for attribute in node.attribute)]
    constants = {tensor.name: tensor for graph in graphs for tensor in graph.initializer}
    constants |= {n.output[0]: a.t for n in nodes if n.op_type == "Constant" for a in n.attribute if a.HasField("t")}
    off = set(_ALWAYS)
    if ("Pad" in operators and not operators.isdisjoint(("MaxPool", "AveragePool"))) or any(map(may_be_dilated, nodes)):
        off.add("Pad_Fusion")  # A pool's own padding is ignored, where the Pad's zeros count.
    if any(_is_float_layer_among_quantized(node, producers) for node in nodes):
        off.add("WeightBiasQuantization")  # It rounds the weights of a layer that the model leaves in float.
    wiring = Wiring(producers, constants)
    if any(map(wiring.has_extreme_scale, nodes)):
        off.add("MatMulScaleFusion")
    if any(map(wiring.has_unchecked_size, nodes)):
        off.add("ReshapeFusion")
    if "ReduceMean" in operators:
        roots = (node for node in nodes if node.op_type == "Sqrt")
        if any(_only_resembles_a_norm(root, producers, constants) for root in roots) or norm_cancels():
            off.update(_NORM_FUSIONS)
    return frozenset(off)


def _is_float_layer_among_quantized(node: onnx.NodeProto, producers: Mapping[str, onnx.NodeProto]) -> bool:
    if node.op_type not in ("Conv", "ConvTranspose", "Gemm"):
        return False
    rounded = [name in producers and producers[name].op_type == "DequantizeLinear" for name in node.input[:2]]
    return rounded == [True, False]


def _only_resembles_a_norm(
    root: onnx.NodeProto, producers: Mapping[str, onnx.NodeProto], constants: Mapping[str, TensorProto]
) -> bool:
    """The fusions match the operators of sqrt(mean((x - mean(x)) ** 2) + epsilon), and check little else."""

    def source(name: str) -> str:
        while name in producers and producers[name].op_type in ("Cast", "Identity"):
            name = producers[name].input[0]
        return name

    def made_by(operator: str, *names: str) -> onnx.NodeProto | None:
        found = (producers.get(source(name)) for name in names)
        return next((node for node in found if node is not None and node.op_type == operator), None)

    def scalar(name: str) -> float | None:
        tensor = constants.get(source(name))
        is_scalar = tensor is not None and not is_external(tensor) and all(size == 1 for size in tensor.dims)
        return float(to_array(tensor).item()) if tensor is not None and is_scalar else None

    def axes(mean: onnx.NodeProto) -> list[float | None] | None:
        """None if it drops them."""
        attributes = attributes_of(mean)
        return attributes.get("axes", list(map(scalar, mean.input[1:]))) if attributes.get("keepdims", 1) else None

    add = made_by("Add", root.input[0])
    variance = add and made_by("ReduceMean", *add.input)
    power = variance and made_by("Pow", variance.input[0])
    if not (add and variance and power):
        return False
    if scalar(add.input[1]) is None or scalar(power.input[1]) != 2 or axes(variance) != [-1]:
        return True
    difference = made_by("Sub", power.input[0])
    mean = difference and made_by("ReduceMean", *difference.input)
    return bool(difference and mean and (source(mean.input[0]) != source(difference.input[0]) or axes(mean) != [-1]))
