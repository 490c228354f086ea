"""Collects the ONNX nodes and constants that layers write."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from hotroute.core.errors import Error
from hotroute.core.tensors import INT64, Array, DType
from hotroute.model.editing import rename
from hotroute.trt.enums import WeightsRole
from hotroute.trt.inference import value_info

ADDED = "trt:"
"""Starts the name of every tensor that the network API adds to a model."""
_READ_BY_INFERENCE = 64
"""A constant with more elements than this cannot be a shape."""


class Writer:
    """Appends to a model's graph. A `sketch` is only for shape inference, so its weights are typed inputs."""

    def __init__(self, proto: onnx.ModelProto, sketch: bool = False) -> None:
        self.opset = next(entry.version for entry in proto.opset_import if entry.domain in ("", "ai.onnx"))
        self.defined: set[str] = set()
        """The outputs of the layers that are in scope."""
        self.node_names: list[str] = []
        """Of the nodes that it has added to the main graph, in order."""
        self.weights: list[tuple[str, WeightsRole, Array, onnx.TensorProto]] = []
        """For each layer's weights: the layer's name, their role, the script's array and the initializer."""
        self._main = self._graph = proto.graph
        self._sketch, self._layer, self._count = sketch, "", 0
        self._newest: tuple[str, Callable[[str], None]] | None = None
        """The last value made, which nothing reads yet, and how to rename it."""
        self._taken = {node.name for node in proto.graph.node}

    def begin(self, layer: str) -> None:
        """The nodes that follow are named after `layer`."""
        self._layer = layer

    def op(self, op_type: str, *inputs: str, **attributes: Any) -> str:
        """Adds a node, and returns the name of its output."""
        (output,) = self.op_with_outputs(1, op_type, *inputs, **attributes)
        self._newest = output, partial(self._graph.node[-1].output.__setitem__, 0)
        return output

    def op_with_outputs(self, count: int, op_type: str, *inputs: str, **attributes: Any) -> list[str]:
        if not onnx.defs.has(op_type, self.opset):
            raise Error(f"the parsed model has opset {self.opset}, which lacks {op_type}; export it with a later one")
        outputs = [self.fresh() for _ in range(count)]
        self.add(helper.make_node(op_type, inputs, outputs, **attributes))
        return outputs

    def add(self, node: onnx.NodeProto) -> None:
        is_free = self._layer not in self._taken
        node.name = self._layer if is_free else f"{self._layer}/{node.op_type}_{len(self._taken)}"
        self._taken.add(node.name)
        self._graph.node.append(node)
        if self._graph is self._main:
            self.node_names.append(node.name)
        self._newest = None

    def name_result(self, value: str, name: str) -> None:
        """Gives a layer's result the name by which other layers read it. An Identity would hide a constant shape."""
        if self._newest is None or value != self._newest[0]:
            return self.name_result(self.op("Identity", value), name)
        self._newest[1](name)
        self._newest = None

    @contextmanager
    def subgraph(self, bound: Iterable[str] = ()) -> Iterator[onnx.GraphProto]:
        """Nodes go to a new graph, where `bound` are defined too. Constants still go to the main one."""
        outer = self._graph, self.defined, self._layer
        self._graph, self.defined = onnx.GraphProto(name=self.fresh()), self.defined | set(bound)
        try:
            yield self._graph
        finally:
            (self._graph, self.defined, self._layer), self._newest = outer, None

    def inline(self, graph: onnx.GraphProto, result: str) -> str:
        """Adds the nodes of a subgraph with new names for their outputs, and returns the new name of `result`."""
        renames = {name: self.fresh() for node in graph.node for name in node.output}
        rename(graph, renames)
        for node in graph.node:
            self.add(node)
        return renames.get(result, result)

    def constant(self, values: Array | float, dtype: DType, role: WeightsRole | None = None) -> str:
        name, array = self.fresh(), np.asarray(values)
        if self._sketch and array.size > _READ_BY_INFERENCE:
            self._main.input.append(value_info(name, dtype, array.shape))
            return name
        self._main.initializer.append(numpy_helper.from_array(array.astype(dtype, copy=False), name))
        self._newest = name, partial(setattr, self._main.initializer[-1], "name")
        if role is not None:
            self.weights.append((self._layer, role, array, self._main.initializer[-1]))
        return name

    def integers(self, values: Iterable[int]) -> str:
        return self.constant(np.array(list(values), INT64), INT64)

    def integer(self, value: int) -> str:
        return self.constant(value, INT64)

    def cast(self, value: str, source: DType | None, target: DType) -> str:
        if source is not None and source == target:
            return value
        return self.op("Cast", value, to=helper.np_dtype_to_tensor_dtype(target))

    def reshape(self, value: str, shape: Iterable[int]) -> str:
        return self.op("Reshape", value, self.integers(shape))

    def transpose(self, value: str, order: Iterable[int]) -> str:
        perm = list(order)
        return value if perm == sorted(perm) else self.op("Transpose", value, perm=perm)

    def length(self, value: str, axis: int) -> str:
        """The size of an axis, as a scalar."""
        return self.op("Gather", self.op("Shape", value), self.integer(axis))

    def arange(self, count: str) -> str:
        return self.op("Range", self.integer(0), count, self.integer(1))

    def reduce(self, op_type: str, value: str, axes: list[int], keep: bool) -> str:
        if self.opset >= 18 or op_type == "ReduceSum":
            return self.op(op_type, value, self.integers(axes), keepdims=int(keep))
        return self.op(op_type, value, axes=axes, keepdims=int(keep))

    def fresh(self) -> str:
        self._count += 1
        return f"{ADDED}{self._count}"
