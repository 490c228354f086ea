"""Finds the scales and reshapes that ONNX Runtime's optimizer fuses into something that means less."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np
import onnx

from hotroute.core.tensors import Array
from hotroute.model.ort.dataflow import attributes_of, constant_of
from hotroute.model.weights import is_external, to_array

_COPIES = ("Cast", "Identity", "Squeeze", "Unsqueeze")
_BESIDE_A_MATMUL = (*_COPIES, "Div", "Dropout", "Mul", "Reshape", "Transpose")
_ORDINARY_SCALE = 2.0**10
"""Attention divides by the root of a head's size, and an image by 255."""
_FEW = 16


@dataclass(frozen=True)
class Wiring:
    producers: Mapping[str, onnx.NodeProto]
    constants: Mapping[str, onnx.TensorProto]

    def has_extreme_scale(self, node: onnx.NodeProto) -> bool:
        """In (x * s) @ z, the fusion applies s last, when the product may have overflowed or vanished."""
        if node.op_type != "MatMul":
            return False
        scalings = (n for n in self._upstream(node.input, _BESIDE_A_MATMUL) if n.op_type in ("Mul", "Div"))
        factors = [name for scaling in scalings for name in scaling.input]
        roots = self._upstream(factors, (*_COPIES, "Pow", "Reciprocal", "Sqrt", "Neg"))
        values = map(self._value, [*factors, *(root.input[0] for root in roots)])
        sizes = (abs(float(value[0])) for value in values if value is not None and value.size == 1)
        return any(not 1 / _ORDINARY_SCALE <= size <= _ORDINARY_SCALE for size in sizes)

    def has_unchecked_size(self, node: onnx.NodeProto) -> bool:
        """The fusion writes -1 for a size that it cannot work out, so a `Reshape` takes any value for it."""
        shape = (
            self.producers.get(self._source(node.input[1])) if node.op_type == "Reshape" and node.input[1:] else None
        )
        if shape is None or shape.op_type != "Concat":
            return False
        parts = list(map(self._value, shape.input))
        if any(part is not None and (part == -1).any() for part in parts):
            return False
        unknown = ((axis, name) for axis, name in enumerate(shape.input) if parts[axis] is None)
        return not all(self._is_size(name, node.input[0], axis) for axis, name in unknown)

    def _is_size(self, name: str, tensor: str, axis: int) -> bool:
        gather = self.producers.get(self._source(name))
        shape = self.producers.get(gather.input[0]) if gather and gather.op_type == "Gather" else None
        if not gather or not shape or shape.op_type != "Shape" or attributes_of(shape).get("start"):
            return False
        index = self._value(gather.input[1])
        return shape.input[0] == tensor and index is not None and index.tolist() == [axis]

    def _source(self, name: str) -> str:
        seen = set()  # Functions and branches may reuse names, which can look like a cycle.
        while name not in seen and name in self.producers and self.producers[name].op_type in _COPIES:
            seen.add(name)
            name = self.producers[name].input[0]
        return name

    def _value(self, name: str) -> Array | None:
        """A small constant, as a vector."""
        name = self._source(name)
        if (tensor := self.constants.get(name)) is not None:
            return None if is_external(tensor) or np.prod(tensor.dims) > _FEW else to_array(tensor).ravel()
        value = constant_of(self.producers[name]) if name in self.producers else None
        return None if value is None else value.ravel()

    def _upstream(self, names: Iterable[str], operators: tuple[str, ...]) -> Iterator[onnx.NodeProto]:
        """The nodes that lead to these tensors by only these operators."""
        pending, seen = list(names), set()
        while pending:
            name = pending.pop()
            if name not in seen and (node := self.producers.get(name)) and node.op_type in operators:
                seen.add(name)
                pending.extend(node.input)
                yield node
