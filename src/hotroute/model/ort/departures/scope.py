"""What a rewrite may know of the tensors that one graph sees. Stated shapes are not among it: they are often stale."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cached_property
from itertools import count
from typing import TypeAlias

import numpy as np
import onnx
from onnx import TensorProto, TypeProto, helper

from hotroute.core.errors import Error
from hotroute.core.tensors import Array
from hotroute.model import Model
from hotroute.model.ort.dataflow import constant_of, opset
from hotroute.model.weights import to_array
from hotroute.model.wiring import domain_of, reads, subgraphs

Prober: TypeAlias = Callable[[Model], dict[str, TypeProto]]
"""Gives the types that ONNX Runtime infers for a model's outputs."""

_RESHAPES = ("Identity", "Reshape", "Squeeze", "Unsqueeze")
_DEEPEST = 8
"""Exporters spell a constant vector in fewer steps."""


class Scope:
    def __init__(
        self,
        model: Model,
        graph: onnx.GraphProto,
        prober: Prober,
        outer: Scope | None = None,
        holder: onnx.NodeProto | None = None,
    ) -> None:
        self.graph, self._model, self._prober, self._outer, self._holder = graph, model, prober, outer, holder
        self.opset = opset(model)
        self.numbers: Iterator[int] = outer.numbers if outer else count()
        self._stored = {tensor.name: tensor for tensor in graph.initializer}
        self._producers = {name: node for node in graph.node for name in node.output if name}
        self._own = {*self._stored, *self._producers, *(value.name for value in graph.input)}
        self._inner = [Scope(model, each, prober, self, node) for node, each in _subgraphs(graph)]

    @classmethod
    def of(cls, model: Model, prober: Prober) -> Scope:
        return cls(model, model.proto.graph, prober)

    def innermost_first(self) -> Iterator[Scope]:
        for inner in self._inner:
            yield from inner.innermost_first()
        yield self

    def producer(self, name: str) -> onnx.NodeProto | None:
        return self._owner(name)._producers.get(name)

    def readers(self, name: str) -> list[onnx.NodeProto]:
        """Of a tensor that this graph makes. If it is an output, one of them has no operator."""
        return self._readers.get(name, [])

    def elements(self, name: str, depth: int = _DEEPEST) -> Array | None:
        """A constant as a vector."""
        owner, node = self._owner(name), self.producer(name)
        if (tensor := owner._stored.get(name)) is not None:
            return (to_array(tensor) if owner._outer else self._model.value_of(tensor)).ravel()
        if node is None or domain_of(node.domain) or not depth:
            return None
        if (value := constant_of(node)) is not None:
            return value.ravel()
        if node.op_type not in (*_RESHAPES, "Concat"):
            return None
        parts = [self.elements(each, depth - 1) for each in node.input[: None if node.op_type == "Concat" else 1]]
        known = [part for part in parts if part is not None]
        return np.concatenate(known) if known and len(known) == len(parts) else None

    def type_of(self, name: str) -> int:
        cause = f"ONNX Runtime gets it wrong for some types, and that of {name!r} cannot be inferred; state it"
        try:
            code = self._type(name).tensor_type.elem_type
        except Error as error:
            raise Error(f"{cause}. {error}") from error
        if not code:
            raise Error(cause)
        return int(code)

    def _type(self, name: str) -> TypeProto:
        owner = self._owner(name)
        if name in owner._inferred:
            return owner._inferred[name]
        return owner._probed.get(name, TypeProto()) if name in owner._producers else owner._passed(name)

    def _passed(self, name: str) -> TypeProto:
        """The type of a body's input, by the operand that it gets. Operands and inputs are aligned at their ends."""
        names = [value.name for value in self.graph.input]
        if not (self._outer and self._holder) or name not in names:
            return TypeProto()
        place, operator, operands = names.index(name), self._holder.op_type, self._holder.input
        if operator == "Loop" and place < 2:
            return helper.make_tensor_type_proto((TensorProto.INT64, TensorProto.BOOL)[place], [])
        if operator not in ("Loop", "Scan") or len(operands) < len(names):
            return TypeProto()
        kind = self._outer._type(operands[place - len(names)])
        return helper.make_tensor_type_proto(code, None) if (code := kind.tensor_type.elem_type) else kind

    def _owner(self, name: str) -> Scope:
        return self._outer._owner(name) if self._outer and name not in self._own else self

    @cached_property
    def _readers(self) -> dict[str, list[onnx.NodeProto]]:
        found = defaultdict(list, {value.name: [onnx.NodeProto()] for value in self.graph.output})
        for node in self.graph.node:
            for name in reads(node):
                found[name].append(node)
        return found

    @cached_property
    def _annotated(self) -> onnx.GraphProto:
        if self._outer:
            return _subgraphs(self._outer._annotated)[self._outer._inner.index(self)][1]
        with suppress(onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
            return onnx.shape_inference.infer_shapes(self._model.proto).graph
        return self.graph

    @cached_property
    def _inferred(self) -> dict[str, TypeProto]:
        graph = self._annotated
        found = {value.name: value.type for value in (*graph.value_info, *graph.output, *graph.input)}
        for tensor in graph.initializer:
            found[tensor.name] = helper.make_tensor_type_proto(tensor.data_type, tensor.dims)
        for sparse in graph.sparse_initializer:
            found[sparse.values.name] = helper.make_tensor_type_proto(sparse.values.data_type, sparse.dims)
        return {name: kind for name, kind in found.items() if _is_stated(kind)}

    @cached_property
    def _probed(self) -> dict[str, TypeProto]:
        """ONNX infers none from an operator of another domain onwards. ONNX Runtime does, and needs no weights."""
        source, graph = self._model.proto, onnx.GraphProto(name="types", node=self.graph.node)
        small = {name for name, tensor in self._stored.items() if tensor.data_location != TensorProto.EXTERNAL}
        graph.initializer.extend(self._stored[name] for name in small)
        for name in {name for node in graph.node for name in reads(node)} - self._producers.keys() - small:
            graph.input.add(name=name, type=self._type(name))
        graph.output.extend(onnx.ValueInfoProto(name=name) for name in self._producers if name not in self._inferred)
        proto = onnx.ModelProto(ir_version=source.ir_version, opset_import=source.opset_import, graph=graph)
        return self._prober(Model(proto, {}))


def _is_stated(kind: TypeProto) -> bool:
    return bool(kind.tensor_type.elem_type) or kind.WhichOneof("value") not in (None, "tensor_type")


def _subgraphs(graph: onnx.GraphProto) -> list[tuple[onnx.NodeProto, onnx.GraphProto]]:
    return [(node, inner) for node in graph.node for inner in subgraphs(node)]
