"""Finds the values that static int8 clipped in a run, and works out again what they were.

An integer convolution or sum writes only codes, and the last code may stand for any larger value. Ranges with room for
every ordinary input would lose several times as much, so the few values at the ends are computed from their operands.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import onnx
from onnx import helper

from hotroute.core.tensors import FLOAT32, Array, Feed
from hotroute.cpu.layers import operator
from hotroute.model import Model
from hotroute.model.ort.dataflow import attributes_of, constant_of
from hotroute.model.weights import to_array

PREFIX = "hotroute.int8/guard/"
LAST_CODE = 255

Places: TypeAlias = tuple[Array, ...]
"""An index array for each axis of a tensor, with its channels last."""

_PRODUCTS_AT_ONCE = 1 << 20


@dataclass(frozen=True)
class Coded:
    """A rounded tensor. A run gives its codes with channels last, which is how the providers hold them."""

    name: str
    rank: int
    scale: float
    zero: int

    @property
    def output(self) -> str:
        return PREFIX + self.name

    @property
    def node(self) -> onnx.NodeProto:
        return helper.make_node("Transpose", [self.name], [self.output], perm=[0, *range(2, self.rank), 1])

    def value(self, code: Any) -> Any:
        return (code - np.float32(self.zero)) * self.scale

    def places_of(self, code: int, run: Feed) -> Places | None:
        """Where it has the first code or the last. One pass over the tensor finds the few lines to search."""
        codes = run[self.output]
        if not codes.size:
            return None
        lines = codes.reshape(math.prod(codes.shape[:2]), -1)
        (hit,) = ((lines.max(axis=1) if code else lines.min(axis=1)) == code).nonzero()
        if not hit.size:
            return None
        line, column = np.divmod(np.flatnonzero(lines[hit] == code), lines.shape[1])
        return np.unravel_index(hit[line] * lines.shape[1] + column, codes.shape)


@dataclass(frozen=True)
class Result:
    """Of an integer convolution or sum, with its activation."""

    coded: Coded
    operands: tuple[Coded, ...]
    floor: float
    ceiling: float
    """What it cannot pass, whatever the input."""
    unclipped: Callable[[Places, tuple[int, ...], Feed], Array]
    """Its values before the activation, given its shape and a run's outputs."""

    def extremes(self, places: Places, run: Feed) -> tuple[float, float]:
        values = self.unclipped(places, run[self.coded.output].shape, run).clip(self.floor, self.ceiling)
        return float(values.min()), float(values.max())


class Results:
    """Reads them off a model that `quantize` wrote."""

    def __init__(self, model: Model) -> None:
        graph = model.proto.graph
        self._model, self._initializers = model, {tensor.name: tensor for tensor in graph.initializer}
        self._producers = {name: node for node in graph.node for name in node.output}
        self._ranks = {tensor.name: len(tensor.dims) for tensor in graph.initializer}
        for node in graph.node:  # It is right for the tensors that are rounded, which all touch a convolution.
            operands = node.input[1:2] if operator(node) == "Conv" else node.input
            self._ranks |= dict.fromkeys(node.output, max((self._ranks.get(name, 0) for name in operands), default=0))

    def __getitem__(self, tensor: str) -> Result:
        coded = self._coded(tensor, self._ranks[tensor])
        node, floor, ceiling = self._producers[self._producers[coded.name].input[0]], -math.inf, math.inf
        if node.op_type in ("Relu", "Clip"):
            least, most = map(self._constant, [*node.input[1:], "", ""][:2])
            floor = 0 if node.op_type == "Relu" else floor if least is None else least.item()
            node, ceiling = self._producers[node.input[0]], ceiling if most is None else most.item()
        if node.op_type == "Conv":
            x = self._coded(node.input[0], coded.rank)
            terms = [[self._constant(name) for name in self._producers[each].input[:2]] for each in node.input[1:]]
            return Result(coded, (x,), floor, ceiling, _Convolution(x, attributes_of(node), *terms))
        a, b = (self._coded(name, self._ranks[name]) for name in node.input)
        floor, ceiling = np.clip([a.value(code) + b.value(code) for code in (0, LAST_CODE)], floor, ceiling).tolist()
        return Result(coded, (a, b), floor, ceiling, _Sum((a, b)))

    def _coded(self, tensor: str, rank: int) -> Coded:
        codes, *grid = self._producers[tensor].input
        return Coded(codes, rank, *(to_array(self._initializers[name]).item() for name in grid))

    def _constant(self, name: str) -> Array | None:
        if name in self._initializers:
            return self._model.value_of(self._initializers[name])
        if (node := self._producers.get(name)) is None:
            return None
        return (
            self._constant(node.input[0]) if operator(node) in ("Identity", "Cast", "CastLike") else constant_of(node)
        )


@dataclass(frozen=True)
class _Sum:
    operands: tuple[Coded, Coded]

    def __call__(self, places: Places, shape: tuple[int, ...], run: Feed) -> Array:
        def at_places(codes: Array) -> Array:
            if codes.shape != shape:  # Axes are matched with channels second.
                codes = np.moveaxis(codes, -1, 1)
                codes = np.moveaxis(np.broadcast_to(codes, (shape[0], shape[-1], *shape[1:-1])), 1, -1)
            return np.asarray(codes[places])

        a, b = (each.value(at_places(run[each.output])) for each in self.operands)
        return np.asarray(a + b)


class _Convolution:
    def __init__(self, x: Coded, attributes: Mapping[str, Any], weight: list[Any], bias: Any = (0, 0)) -> None:
        """`weight` and `bias` are each integers and their scales."""
        filters, depth, *window = weight[0].shape
        self._x, self._kernel = x, weight[0].reshape(filters, depth, -1)
        self._scales, self._bias = (
            np.broadcast_to(each, filters) for each in (weight[1] * x.scale, np.multiply(*bias))
        )
        self._groups, self._auto_pad = attributes.get("group", 1), attributes.get("auto_pad", b"")
        self._strides, self._pads, dilations = (
            np.array(attributes.get(name, [default] * len(window))[: len(window)])[:, None, None]
            for name, default in (("strides", 1), ("pads", 0), ("dilations", 1))
        )
        self._taps = np.indices(window).reshape(len(window), 1, -1) * dilations

    def __call__(self, places: Places, shape: tuple[int, ...], run: Feed) -> Array:
        codes, (filters, depth, taps) = run[self._x.output], self._kernel.shape
        sizes, pads = np.array(codes.shape[1:-1])[:, None, None], self._pads
        if self._auto_pad.startswith(b"SAME"):
            reach = (np.array(shape[1:-1])[:, None, None] - 1) * self._strides + self._taps[..., -1:] + 1
            pads = (np.maximum(reach - sizes, 0) + (self._auto_pad == b"SAME_LOWER")) // 2
        codes, indices = codes.reshape(*codes.shape[:-1], self._groups, depth), np.array(places)
        sums, count = [], math.ceil(_PRODUCTS_AT_ONCE / (depth * taps))
        for start in range(0, indices.shape[1], count):
            part = indices[:, start : start + count, None]
            wanted = part[1:-1] * self._strides - pads + self._taps
            inside = np.minimum(np.maximum(wanted, 0), sizes - 1)
            patches = codes[(part[0], *inside, part[-1] // (filters // self._groups))].astype(FLOAT32) - self._x.zero
            patches[(inside != wanted).any(axis=0)] = 0
            sums.append(np.einsum("ptd,pdt->p", patches, self._kernel[part[-1, :, 0]].astype(FLOAT32)))
        return np.asarray(np.concatenate(sums) * self._scales[places[-1]] + self._bias[places[-1]])
