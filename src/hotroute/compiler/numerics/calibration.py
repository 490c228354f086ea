"""What the GPU's numerics need to know of sample inputs, by node. `model.ort.collector` measures the tensors."""

from collections import Counter
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np
from onnx import NodeProto, TensorProto

from hotroute.compiler.ir.annotations import Channels
from hotroute.core.tensors import FLOAT32, Array, Feed
from hotroute.model import Model
from hotroute.model.ort import collector
from hotroute.model.ort.dataflow import data_dependent
from hotroute.model.quantization.compensation import CommonFactors
from hotroute.model.quantization.statistics import METHODS, ChannelMoments, DistinctMoments, Distribution, Histogram
from hotroute.model.wiring import named_nodes

__all__ = ["DOTS", "METHODS", "Seen", "layer_inputs", "peaks", "results_of"]

DOTS = ("MatMul", "Gemm", "Conv", "ConvTranspose")

_KEEP_VALUES = ("Constant", "Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose")
"""These compute nothing, so their peaks decide nothing."""
_PICK_VALUES = (*_KEEP_VALUES, "Cast", "Concat", "MaxPool", "Pad", "Relu", "Slice", "Split")
_FEW_PEAK = 8
"""The most that one of a few values can be, over their coarse size."""


def peaks(model: Model, feeds: Sequence[Feed]) -> dict[str, float]:
    """The largest magnitude that each node's float32 outputs reach, and each float32 input, by name."""
    types = collector.tensor_types(model)
    nodes = ((name, node) for name, node in named_nodes(model.proto.graph) if node.op_type not in _KEEP_VALUES)
    makers = {output: name for name, node in nodes for output in node.output if types.get(output) == TensorProto.FLOAT}
    found = dict.fromkeys(makers.values(), 0.0)
    for tensor, peak in collector.peaks(model, feeds, makers).items():
        found[makers[tensor]] = max(found[makers[tensor]], peak)
    for name in (declared.name for declared in model.inputs if declared.dtype == FLOAT32):
        each = (np.nan_to_num(np.abs(np.asarray(feed[name], np.float64)).max(initial=0), nan=np.inf) for feed in feeds)
        found[name] = float(max([found.get(name, 0.0), *each]))
    return found


def results_of(model: Model, names: Collection[str]) -> set[str]:
    """The tensors that these nodes or inputs give, also once reshaped. A GPU stage knows an island's results so."""
    found = {declared.name for declared in model.inputs if declared.name in names}
    for name, node in named_nodes(model.proto.graph):
        if name in names or (node.op_type in _KEEP_VALUES and not found.isdisjoint(node.input[:1])):
            found.update(filter(None, node.output))
    return found


class Seen(NamedTuple):
    """Of a layer's input."""

    histogram: Histogram
    channels: Channels | None
    """None unless all its values were finite, and every sample had as many channels."""


class _ChannelStatistics(ChannelMoments):
    def __init__(self, axis: int) -> None:
        super().__init__(axis)
        self._low: Array = np.array(np.inf)
        self._high: Array = np.array(-np.inf)
        self._common, self._counts = CommonFactors(axis), set[int]()
        self._first = DistinctMoments(axis)

    def add(self, values: Array) -> None:
        self._counts.add(values.shape[self._axis])
        if len(self._counts) > 1:
            return
        super().add(values)
        self._common.add(values)
        if self._first.are_few:
            self._first.add(values)
        others = tuple(axis for axis in range(values.ndim) if axis != self._axis % values.ndim)
        self._low = np.minimum(self._low, values.min(others, initial=np.inf))
        self._high = np.maximum(self._high, values.max(others, initial=-np.inf))

    def channels(self) -> Channels | None:
        if not self.rows or len(self._counts) > 1:
            return None
        if self._first.are_few:
            mean, deviation = self._first.storable()
            low, high = (
                np.maximum(-_FEW_PEAK * deviation, self._low.min()),
                np.minimum(_FEW_PEAK * deviation, self._high.max()),
            )
            loadings = None
        else:
            mean, deviation, low, high = self.mean, self.deviation, self._low, self._high
            loadings = self._common.loadings()
        found = Channels.of(mean, deviation, low, high, self._axis == 1, loadings)
        return found if np.isfinite(found.table).all() else None


def layer_inputs(model: Model, feeds: Sequence[Feed]) -> dict[str, Seen]:
    """The first input of each matmul and convolution with weights, by the node's name."""
    inputs = {name: (node.input[0], _channel_axis(node)) for name, node in _layers(model).items()}
    whole = {tensor: Distribution() for tensor, _ in inputs.values()}
    apart = {key: _ChannelStatistics(key[1]) for key in inputs.values()}
    collector.collect(model, feeds, [*whole.items(), *((tensor, each) for (tensor, _), each in apart.items())])
    histograms = {tensor: distribution.magnitudes() for tensor, distribution in whole.items()}
    return {name: Seen(found, apart[key].channels()) for name, key in inputs.items() if (found := histograms[key[0]])}


def _layers(model: Model) -> dict[str, NodeProto]:
    """Those with weights. It leaves out a layer that the model quantizes itself, and one whose name is another's."""
    nodes, varying, rounded = named_nodes(model.proto.graph), data_dependent(model.proto.graph), set[str]()
    for _, node in nodes:
        if node.op_type == "DequantizeLinear" or (node.op_type in _PICK_VALUES and rounded & set(node.input[:1])):
            rounded.update(node.output)
    uses = Counter(name for name, _ in nodes)
    dots = ((name, node) for name, node in nodes if node.op_type in DOTS and uses[name] == 1)
    return {name: node for name, node in dots if node.input[1] not in varying and not rounded >= {*node.input[:2]}}


def _channel_axis(layer: NodeProto) -> int:
    """Of its input."""
    if layer.op_type.startswith("Conv"):
        return 1
    return 0 if any(each.name == "transA" and each.i for each in layer.attribute) else -1
