"""What a route's int8 knobs come to for one model."""

from __future__ import annotations

import logging
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache

from hotroute.core.engine import Progress
from hotroute.core.errors import Error
from hotroute.core.knobs import Route
from hotroute.core.layer_rules import LAYERS, parse_rules, resolve
from hotroute.core.options import BuildOptions
from hotroute.cpu import quantize, range_guard
from hotroute.cpu.clipping import Results
from hotroute.cpu.knobs import BALANCE, KEEP_SENSITIVE, PER_CHANNEL, PRECISION, PROVIDER, RANGES, REDUCE_RANGE
from hotroute.cpu.layers import Layer, find_layers
from hotroute.cpu.measurements import Measured, Measurements
from hotroute.cpu.quantize import Int8Recipe
from hotroute.cpu.range_guard import FloatWatch, ResultWatch, Watch
from hotroute.model import Model
from hotroute.model.ort import Inputs
from hotroute.model.ort.dataflow import carrying_integers, element_types, opset
from hotroute.model.ort.session import saturates
from hotroute.model.wiring import named_nodes

_ALREADY_QUANTIZED = frozenset({"DequantizeLinear", "MatMulInteger", "ConvInteger", "QLinearMatMul", "QLinearConv"})
_CACHED_RECIPES = 8

_log = logging.getLogger("hotroute")


@dataclass(frozen=True)
class Quantized:
    model: Model
    recipe: Int8Recipe
    measured: Measured
    watches: tuple[Watch, ...]
    """With static ranges, what the outputs that `model` has after the original ones report on."""


class Int8:
    """Routes that differ only in how they run share one quantized model."""

    def __init__(self, model: Model, options: BuildOptions, inputs: Inputs) -> None:
        self._model, self._options, self._inputs = model, options, inputs
        self._rewritten = lru_cache(_CACHED_RECIPES)(self._rewrite)

    @cached_property
    def measurements(self) -> Measurements:
        return Measurements(self._model, self._layers, self._inputs, self._options)

    def is_static(self, route: Route) -> bool:
        if route[RANGES] == "auto":
            return route[PROVIDER] == "openvino" or self._is_convolutional
        return route[RANGES] == "static"

    def is_reduced(self, route: Route) -> bool:
        """Where products saturate, ONNX Runtime has slower kernels that do not, and OpenVINO has none."""
        return route[REDUCE_RANGE] != "off" or (route[PROVIDER] == "openvino" and saturates())

    def candidates(self, route: Route) -> tuple[Layer, ...]:
        """The layers that the route's kind of int8 applies to. Dynamic int8 would make a convolution slower."""
        static = self.is_static(route)
        return tuple(layer for layer in self._layers if static or not layer.is_convolution)

    def apply(self, route: Route, progress: Progress) -> Quantized | None:
        """None if the model is to run as it is. A request for int8 that would change nothing is refused."""
        if route[KEEP_SENSITIVE] < 0:
            raise Error(f"-keep_sensitive={route[KEEP_SENSITIVE]} is negative; give a number of layers")
        ruled, everywhere = self._ruled(route), route[PRECISION] == "int8"
        if not everywhere and "int8" not in ruled.values():
            return None
        recipe = Int8Recipe(
            self.candidates(route), self.is_static(route), route[PER_CHANNEL], self.is_reduced(route), route[BALANCE]
        )
        if not recipe.layers:
            if everywhere and any(node.op_type in _ALREADY_QUANTIZED for node in self._model.proto.graph.node):
                return None
            raise Error(self._why_no_layers())
        if not recipe.static and route[PROVIDER] == "openvino":
            raise Error("OpenVINO has no kernels for dynamic int8; use -ranges=static, or -provider=onnxruntime")
        ranking = self.measurements.ranking(recipe, progress) if everywhere and route[KEEP_SENSITIVE] else ()
        precisions = dict.fromkeys(ranking[: route[KEEP_SENSITIVE]], "fp32") | ruled
        layers = tuple(layer for layer in recipe.layers if precisions.get(layer.name, route[PRECISION]) == "int8")
        if not layers:
            raise Error(
                f"-{LAYERS.name} and -keep_sensitive leave none of the {len(recipe.layers)} layers that could run in "
                f"int8, such as {recipe.layers[0].name!r}; change them, or use fp32"
            )
        wide = frozenset(position for position, (name, _) in enumerate(self._nodes) if ruled.get(name) == "fp32")
        recipe = replace(recipe, layers=layers, wide=wide)
        measured = replace(self.measurements.calibration(recipe, progress), ranking=ranking)
        if not recipe.static and self._is_convolutional:
            _log.warning("Dynamic int8 leaves convolutions in float32, and they hold most of these weights.")
        progress("quantize", 0, 1)
        model, watches = self._rewritten(recipe)
        progress("quantize", 1, 1)
        return Quantized(model, recipe, measured, watches)

    def _rewrite(self, recipe: Int8Recipe) -> tuple[Model, tuple[Watch, ...]]:
        measured = self.measurements.calibration(recipe, lambda *_: None)
        model = quantize.quantize(self._model, recipe, measured.ranges, measured.moments)
        if not recipe.static:
            return model, ()
        read, stored = quantize.rounded_tensors(self._model, recipe)
        results, final = Results(model), quantize.final_results(self._model, self._layers)
        known = {name: (name, *measured.ranges[name], measured.seen_of(name)) for name in (*read, *stored)}
        watches: tuple[Watch, ...] = (
            *(FloatWatch(*known[name]) for name in read),
            *(ResultWatch(*known[name], results[name], name in final) for name in stored),
        )
        return range_guard.watched(model, watches), watches

    @cached_property
    def _layers(self) -> tuple[Layer, ...]:
        """Those that may be rounded: a layer that reads positions, counts or ids keeps them exact."""
        proto = self._model.proto
        exact = carrying_integers(proto.graph, element_types(proto)) if self._all_layers else ()
        return tuple(layer for layer in self._all_layers if layer.node.input[0] not in exact)

    @cached_property
    def _all_layers(self) -> tuple[Layer, ...]:
        return find_layers(self._model) if opset(self._model) >= quantize.FIRST_OPSET else ()

    @cached_property
    def _nodes(self) -> list[tuple[str, str]]:
        return [(name, node.op_type) for name, node in named_nodes(self._model.proto.graph)]

    @cached_property
    def _is_convolutional(self) -> bool:
        in_convolutions = sum(layer.weight.size for layer in self._layers if layer.is_convolution)
        return 2 * in_convolutions > sum(layer.weight.size for layer in self._layers)

    def _ruled(self, route: Route) -> dict[str, str]:
        if route[LAYERS] and route[PRECISION] == "bf16":
            raise Error(f"OpenVINO applies bf16 to a whole model, so -{LAYERS.name} needs -precision=fp32 or int8")
        return resolve(parse_rules(route[LAYERS]), self._nodes, ("fp32", "int8"))

    def _why_no_layers(self) -> str:
        if (version := opset(self._model)) < quantize.FIRST_OPSET:
            return f"int8 needs opset {quantize.FIRST_OPSET} or later, and the model has {version}; export it again"
        if self._layers:
            return "Dynamic int8 applies to matmuls, and this model has only convolutions; use -ranges=static"
        if self._all_layers:
            return "Every layer of this model reads values that come from integers, which int8 would round; use fp32"
        return "int8 on the CPU needs a MatMul, Gemm or Conv with constant float32 weights, and there is none; use fp32"
