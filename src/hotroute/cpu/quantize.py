"""Rewrites a model's layers in int8, in the forms that the providers fuse into integer kernels.

ONNX Runtime's own quantizer is not used because it needs the whole model in memory and on disk, and passes over what
it cannot handle in silence.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from hotroute.core.tensors import Array
from hotroute.cpu.calibrate import Moments, Ranges
from hotroute.cpu.layers import Layer, operator
from hotroute.cpu.shrinking import shrinking
from hotroute.model import Model
from hotroute.model.ort.dataflow import opset
from hotroute.model.quantization.balancing import Balance, balance, bias_correction
from hotroute.model.quantization.rounding import codes, column_scales, usable
from hotroute.model.weights import reference_to
from hotroute.model.wiring import reads

FIRST_OPSET = 11
SWITCH = "hotroute.int8/switch"

_FIRST_OPSET_WITH_AXIS = 13
_FIRST_OPSET_WITH_AXES_INPUT = 18
_MICROSOFT = "com.microsoft"
_PREFIX = "hotroute.int8/"
_ROW_STEP = np.float32(1 / 127)
_LARGEST_BIAS = 2**30
"""It leaves half of an int32 for the sum of the products."""


@dataclass(frozen=True)
class Int8Recipe:
    layers: tuple[Layer, ...]
    static: bool
    per_channel: bool
    reduce_range: bool
    """Whether weights are kept small enough that no two adjacent products can saturate."""
    balance: bool = True
    """Whether it uses the moments of each layer's input channels."""
    wide: frozenset[int] = frozenset()
    """The positions of other nodes that must stay in float32, even between layers that do not."""


def quantize(model: Model, recipe: Int8Recipe, ranges: Ranges, moments: Mapping[str, Moments]) -> Model:
    """`model` with the recipe's layers in int8. It shares every other weight with `model`."""
    graph, writer = model.proto.graph, _QuantizedGraph(model, recipe, ranges, moments)
    layers, stored = {layer.position: layer for layer in recipe.layers}, _stored_in_int8(graph, recipe)
    absorbed = {layer.bias_position for layer in recipe.layers}
    nodes = []
    for position, node in enumerate(graph.node):
        result = node.output[0] if node.output else ""
        exact = f"{_PREFIX}exact/{result}" if result in stored else result
        if layer := layers.get(position):
            output = exact if layer.bias_position is None else graph.node[layer.bias_position].output[0]
            nodes += writer.layer(layer, output, input_is_rounded=node.input[0] in stored)
        elif position not in absorbed:
            nodes.append(_writing(node, exact) if result in stored else node)
        if result in stored:
            nodes += writer.rounding(exact, result, stored[result])
    return writer.model(nodes)


def rounded_tensors(model: Model, recipe: Int8Recipe) -> tuple[list[str], list[str]]:
    """Where a static recipe rounds: the float tensors that layers read, and the results that exist only as int8."""
    stored = _stored_in_int8(model.proto.graph, recipe)
    read = dict.fromkeys(layer.node.input[0] for layer in recipe.layers)
    return [name for name in read if name not in stored], [name for name, owner in stored.items() if name == owner]


def own_weights(model: Model, recipe: Int8Recipe) -> frozenset[str]:
    """Those that a recipe rounded so that their products cannot saturate."""
    return frozenset(name for name in model.weights if recipe.reduce_range and name.startswith(_PREFIX))


def switchable(model: Model, recipe: Int8Recipe, ranges: Ranges, moments: Mapping[str, Moments]) -> Model:
    """`model` with one more input, `SWITCH`: the position of the one layer that is to run in int8."""
    writer, layers = _QuantizedGraph(model, recipe, ranges, moments), {layer.position: layer for layer in recipe.layers}

    def branch(nodes: Sequence[onnx.NodeProto]) -> onnx.GraphProto:
        result = helper.make_tensor_value_info(nodes[-1].output[0], onnx.TensorProto.FLOAT, None)
        return helper.make_graph(nodes, result.name, [], [result])

    nodes = []
    for position, node in enumerate(model.proto.graph.node):
        if position not in layers:
            nodes.append(node)
            continue
        here = f"{SWITCH}/{position}"
        alone = layers[position]
        if alone.bias_position is not None:
            alone = replace(alone, bias=None, bias_position=None)
        narrow = branch(writer.layer(alone, f"{here}/int8", input_is_rounded=False, shares=False))
        wide = branch([_writing(node, f"{here}/fp32")])
        nodes.append(helper.make_node("Equal", [SWITCH, writer.constant(here, np.int64(position))], [f"{here}/on"]))
        nodes.append(helper.make_node("If", [f"{here}/on"], node.output, then_branch=narrow, else_branch=wide))
    return writer.model(nodes, [helper.make_tensor_value_info(SWITCH, onnx.TensorProto.INT64, [])])


def activations(model: Model, layers: tuple[Layer, ...]) -> list[str]:
    """The tensors whose ranges a static recipe over any of `layers` may need."""
    stored = _stored_in_int8(model.proto.graph, Int8Recipe(layers, static=True, per_channel=True, reduce_range=False))
    return list(dict.fromkeys([*(layer.node.input[0] for layer in layers), *stored.values()]))


def final_results(model: Model, layers: tuple[Layer, ...]) -> frozenset[str]:
    """Of those tensors, the results that reach an output with no more rounding."""
    graph, positions = model.proto.graph, {layer.position for layer in layers}
    stored = _stored_in_int8(graph, Int8Recipe(layers, static=True, per_channel=True, reduce_range=False))
    reaching = {output.name for output in graph.output}
    for position, node in reversed(list(enumerate(graph.node))):
        if position not in positions and operator(node) != "Shape" and (reaching & set(node.output)) - stored.keys():
            reaching.update(reads(node))
    return frozenset(stored[name] for name in reaching & stored.keys())


def _stored_in_int8(graph: onnx.GraphProto, recipe: Int8Recipe) -> dict[str, str]:
    """The tensors that are rounded where they are made, each with the tensor whose range it takes.

    An integer convolution writes int8, with its ReLU applied. Sums and pools of such results stay in int8 too, so that
    a network is not widened and narrowed again around each of them.
    """
    readers: defaultdict[str, list[onnx.NodeProto | None]] = defaultdict(list)
    for node in graph.node:
        for name in reads(node):
            readers[name].append(node)
    for output in graph.output:
        readers[output.name].append(None)
    convolutions = {layer.position for layer in recipe.layers if layer.is_convolution}
    stored: dict[str, str] = {}
    for position, node in enumerate(graph.node):
        follows = position not in recipe.wide and all(name in stored for name in node.input)
        if position in convolutions or (follows and operator(node) == "Add"):
            match readers[result := node.output[0]]:
                case [onnx.NodeProto() as reader] if operator(reader) in ("Relu", "Clip") and reader.input[0] == result:
                    result = reader.output[0]
            stored[result] = result
        elif follows and operator(node) == "MaxPool" and len(node.output) == 1:
            stored[node.output[0]] = stored[node.input[0]]
    return stored


class _QuantizedGraph:
    """Makes the nodes of one rewrite, and collects their constants."""

    def __init__(self, model: Model, recipe: Int8Recipe, ranges: Ranges, moments: Mapping[str, Moments]) -> None:
        self._model, self._recipe, self._ranges, self._moments = model, recipe, ranges, moments
        self._weights = dict(model.weights)
        self._constants: dict[str, onnx.TensorProto] = {}
        self._range_of: dict[str, str] = {}
        self._rounded_rows: set[str] = set()
        self._shrinking = shrinking(model.proto.graph)
        # Both providers know ONNX Runtime's copies of these operators, which have an axis in any opset.
        self._domain = _MICROSOFT if opset(model) < _FIRST_OPSET_WITH_AXIS else ""

    def layer(self, layer: Layer, output: str, input_is_rounded: bool, shares: bool = True) -> list[onnx.NodeProto]:
        """`output` includes the layer's bias. If it `shares`, it reuses an earlier layer's rounding of its input."""
        here, x = f"{_PREFIX}{layer.position}", layer.node.input[0]
        nodes = []
        if self._recipe.static and not input_is_rounded:  # The provider merges the copies.
            nodes, x = self.rounding(x, f"{here}/x", x), f"{here}/x"
        if layer.is_convolution:
            return nodes + self._convolution(layer, here, x, output)
        addends = [name for name in layer.node.input[2:] if name and layer.bias is None]
        if self._recipe.static:
            product, correction = self._static_product(layer, here, x)
        else:
            rows = f"{_PREFIX}rows/{x}" if shares else f"{here}/rows"
            product, correction = self._dynamic_product(layer, here, rows)
            if correction is not None and x in self._shrinking:
                factors = [f"{rows}/is centred", self.constant(f"{here}/centre", correction)]
                product.insert(-1, helper.make_node("Mul", factors, [f"{here}/offsets"]))
                addends, correction = [*addends, f"{here}/offsets"], None
        nodes += product
        if terms := [term for term in (layer.bias, correction) if term is not None]:
            addends.insert(0, self.constant(f"{here}/bias", sum(terms)))
        for number, addend in enumerate(addends):
            nodes.append(helper.make_node("Add", [nodes[-1].output[0], addend], [f"{here}/sum{number}"]))
        nodes[-1].output[0] = output
        return nodes

    def rounding(self, exact: str, rounded: str, range_of: str) -> list[onnx.NodeProto]:
        self._range_of[rounded] = range_of
        scale, zero = self._grid(range_of)
        here = f"{_PREFIX}grid/{rounded}"
        grid = [self.constant(f"{here}/scale", scale), self.constant(f"{here}/zero", zero)]
        return [
            helper.make_node("QuantizeLinear", [exact, *grid], [here], domain=self._domain),
            helper.make_node("DequantizeLinear", [here, *grid], [rounded], domain=self._domain),
        ]

    def constant(self, name: str, value: Any) -> str:
        self._constants[name] = numpy_helper.from_array(np.asarray(value), name)
        return name

    def model(self, nodes: Sequence[onnx.NodeProto], new_inputs: Sequence[onnx.ValueInfoProto] = ()) -> Model:
        proto = onnx.ModelProto()
        proto.CopyFrom(self._model.proto)
        graph = proto.graph
        used = {*(name for node in nodes for name in reads(node)), *(output.name for output in graph.output)}
        tensors = (*self._model.proto.graph.initializer, *self._constants.values())
        del graph.node[:], graph.initializer[:]
        graph.node.extend(nodes)
        graph.initializer.extend(tensor for tensor in tensors if tensor.name in used)
        graph.input.extend(new_inputs)
        if (self._domain or not self._recipe.static) and all(each.domain != _MICROSOFT for each in proto.opset_import):
            proto.opset_import.add(domain=_MICROSOFT, version=1)
        return Model(proto, {name: array for name, array in self._weights.items() if name in used})

    def _dynamic_product(self, layer: Layer, here: str, rows: str) -> tuple[list[onnx.NodeProto], Array | None]:
        """The nodes, and what must be added to their result: if the input can shrink, only in its centred rows."""
        moments, balanced = self._moments.get(layer.channels_key), None
        if moments:
            siblings = [other.weight for other in self._recipe.layers if other.channels_key == layer.channels_key]
            balanced = balance(moments.mean, moments.deviation, siblings)
        nodes = [] if rows in self._rounded_rows else self._round_rows(layer.node.input[0], rows, balanced)
        self._rounded_rows.add(rows)
        weight = balanced.folded(layer.weight) if balanced else layer.weight
        scales = self._scales(weight, len(weight))
        rounded = codes(weight, scales)
        w, w_scale, _ = self._weight(f"{here}/w", rounded, scales * _ROW_STEP)
        operands = [f"{rows}/codes", w, f"{rows}/peak", w_scale, f"{_PREFIX}row zero"]
        nodes.append(helper.make_node("MatMulIntegerToFloat", operands, [f"{here}/product"], domain=_MICROSOFT))
        if not (moments and balanced):
            return nodes, None
        # What suits the samples' mean could be all there is of a much smaller row's result.
        mean = balanced.centre if layer.node.input[0] in self._shrinking else moments.mean
        return nodes, bias_correction(mean, layer.weight, rounded * scales, balanced) if mean.any() else None

    def _round_rows(self, x: str, rows: str, balanced: Balance | None) -> list[onnx.NodeProto]:
        """Makes `rows/peak`, each row's largest magnitude, and `rows/codes`, the row in 127ths of that, plus 128.

        A row of zeros has arbitrary codes, which its peak multiplies away. If `x` can shrink, a row is centred only
        where that lowers its peak, and `rows/is centred` is 1 there and 0 elsewhere.
        """
        nodes = []

        def emit(name: str, operator: str, *inputs: str, **attributes: Any) -> str:
            nodes.append(helper.make_node(operator, inputs, [f"{rows}/{name}"], **attributes))
            return f"{rows}/{name}"

        def along_rows(name: str, operator: str, values: str) -> str:
            if opset(self._model) < _FIRST_OPSET_WITH_AXES_INPUT:
                return emit(name, operator, values, axes=[-1])
            return emit(name, operator, values, self.constant(f"{_PREFIX}index -1", np.array([-1], np.int64)))

        def column(name: str, peaks: str) -> str:
            """ONNX Runtime 1.24 leaves a negative axis unreduced if there are no rows."""
            first = [self.constant(f"{_PREFIX}index {index}", np.array([index], np.int64)) for index in (0, 1, -1)]
            return emit(name, "Slice", peaks, *first)

        chooses = x in self._shrinking
        if balanced and balanced.centre.any() and not chooses:
            x = emit("centred", "Sub", x, self.constant(f"{rows}/centre", balanced.centre))
        if balanced:
            x = emit("balanced", "Mul", x, self.constant(f"{rows}/factors", 1 / balanced.factors))
        sizes = emit("sizes", "Abs", x)
        # ReduceMax may pass over a NaN. The mean never exceeds it, and makes such a row's result NaN.
        peak = emit("largest", "Max", along_rows("max", "ReduceMax", sizes), along_rows("mean", "ReduceMean", sizes))
        if balanced and balanced.centre.any() and chooses:
            centre = self.constant(f"{rows}/centre", balanced.centre * (1 / balanced.factors))
            other = along_rows("other max", "ReduceMax", emit("other sizes", "Abs", emit("other", "Sub", x, centre)))
            is_lower = emit("is lower", "Less", other, peak)
            peak = emit("lower", "Where", is_lower, other, peak)
            choice = column("is centred", emit("choice", "Cast", is_lower, to=onnx.TensorProto.FLOAT))
            x = emit("centred", "Sub", x, emit("centres", "Mul", choice, centre))
        peak = column("peak", peak)
        grid = self.constant(f"{_PREFIX}row step", _ROW_STEP), self.constant(f"{_PREFIX}row zero", np.uint8(128))
        emit("codes", "QuantizeLinear", emit("unit", "Div", x, peak), *grid)
        return nodes

    def _static_product(self, layer: Layer, here: str, x: str) -> tuple[list[onnx.NodeProto], Array | None]:
        """The nodes, and a correction if the layer has a bias to take it at no cost."""
        scales, moments = self._scales(layer.weight, len(layer.weight)), self._moments.get(layer.channels_key)
        rounded = codes(layer.weight, scales)
        w = self._widening(self._weight(f"{here}/w", rounded, scales), axis=1)
        nodes = [w, helper.make_node("MatMul", [x, w.output[0]], [f"{here}/product"])]
        if moments is None or layer.bias is None:
            return nodes, None
        return nodes, bias_correction(moments.mean, layer.weight, rounded * scales)

    def _convolution(self, layer: Layer, here: str, x: str, output: str) -> list[onnx.NodeProto]:
        filters, depth, *window = layer.weight.shape
        # As the kernels multiply it: a column for each filter, and channels innermost.
        columns = np.moveaxis(layer.weight, 1, -1).reshape(filters, -1).T
        x_scale, _ = self._grid(self._range_of[x])
        # The bias is added to the integer sums, so a channel with tiny weights needs a scale at which it fits.
        least = 0 if layer.bias is None else np.abs(layer.bias) / (x_scale * np.float32(_LARGEST_BIAS))
        scales = self._scales(columns, depth, least)
        rounded = codes(columns, scales)
        terms = [] if layer.bias is None else [layer.bias]
        if moments := self._moments.get(layer.channels_key):
            means = np.tile(moments.mean.reshape(layer.groups, depth), len(columns) // depth)
            by_group = (np.split(each, layer.groups, axis=1) for each in (columns, rounded * scales))
            terms.append(np.concatenate(list(map(bias_correction, means, *by_group))))
        kernel = np.ascontiguousarray(np.moveaxis(rounded.T.reshape(filters, *window, depth), -1, 1))
        operands = [self._widening(self._weight(f"{here}/w", kernel, scales), axis=0)]
        if terms:
            bias = self.constant(f"{here}/b", np.rint(np.sum(terms, axis=0) / (x_scale * scales)).astype(np.int32))
            operands.append(self._widening([bias, self.constant(f"{bias}/scale", x_scale * scales)], axis=0))
        convolution = _writing(layer.node, output)
        convolution.input[:] = [x, *(operand.output[0] for operand in operands)]
        return [*operands, convolution]

    def _scales(self, columns: Array, depth: int, least: Array | float = 0) -> Array:
        """One for each column, or one in all. Each run of `depth` rows is the channels at one place of a window."""
        pairs = _adjacent_rows(len(columns), depth) if self._recipe.reduce_range else None
        steps = np.maximum(column_scales(columns, pairs), least)
        return usable(steps if self._recipe.per_channel else steps.max())

    def _weight(self, name: str, rounded: Array, scales: Array) -> list[str]:
        """The names of the int8 values, their scales and their zero points."""
        self._weights[name], self._constants[name] = rounded, reference_to(name, rounded, name)
        zeros = np.zeros(scales.shape, np.int8)
        return [name, self.constant(f"{name}/scale", scales), self.constant(f"{name}/zero", zeros)]

    def _widening(self, inputs: Sequence[str], axis: int) -> onnx.NodeProto:
        return helper.make_node("DequantizeLinear", inputs, [f"{inputs[0]}/float"], domain=self._domain, axis=axis)

    def _grid(self, tensor: str) -> tuple[Array, Array]:
        """The scale and zero point of an activation. It is unsigned, since x86 multiplies unsigned by signed bytes."""
        low, high = self._ranges[tensor]
        scale = usable(np.asarray((high - low) / 255, np.float32))
        return scale, np.rint(-low / scale).astype(np.uint8)


def _adjacent_rows(count: int, depth: int) -> Array:
    """The rows whose products x86 sums in 16 bits. A kernel starts again at each place of a window, or runs on."""
    rows = np.arange(count - 1)
    firsts = rows[(rows % 2 == 0) | ((rows % depth % 2 == 0) & (rows % depth < depth - 1))]
    return np.stack([firsts, firsts + 1], axis=1)


def _writing(node: onnx.NodeProto, output: str) -> onnx.NodeProto:
    copy = onnx.NodeProto()
    copy.CopyFrom(node)
    copy.output[0] = output
    return copy
