"""Writes the nodes that replace one node, in the model's own opset."""

from collections.abc import Callable
from typing import Any

import numpy as np
import onnx
from numpy.typing import ArrayLike, DTypeLike
from onnx import TensorProto, helper, numpy_helper

from hotroute.core.tensors import DType
from hotroute.model.ort.dataflow import attributes_of
from hotroute.model.ort.departures.scope import Scope


class Writer:
    """Calling it adds a node, and gives its output."""

    def __init__(self, node: onnx.NodeProto, name: str, scope: Scope) -> None:
        self.node, self.scope, self.opset, self._name = node, scope, scope.opset, name
        self.nodes: list[onnx.NodeProto] = []

    def __call__(self, operator: str, *inputs: str, **attributes: Any) -> str:
        output = self._fresh()
        self.nodes.append(helper.make_node(operator, inputs, [output], output, **attributes))
        return output

    def input(self, position: int) -> str:
        """Empty if it is left out."""
        return self.node.input[position] if position < len(self.node.input) else ""

    def attribute(self, name: str, default: Any = None) -> Any:
        value = attributes_of(self.node).get(name, default)
        return value.decode(errors="replace") if isinstance(value, bytes) else value

    def dtype(self, position: int = 0) -> DType:
        return helper.tensor_dtype_to_np_dtype(self.scope.type_of(self.input(position)))

    def constant(self, value: ArrayLike, dtype: DTypeLike = np.int64) -> str:
        return self("Constant", value=numpy_helper.from_array(np.asarray(value, dtype)))

    def cast(self, x: str, dtype: DTypeLike) -> str:
        return self("Cast", x, to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))

    def reshape(self, x: str, *shape: int | str) -> str:
        """A name is that of a vector of sizes."""
        sizes = (size if isinstance(size, str) else self.constant([size]) for size in shape)
        return self("Reshape", x, self("Concat", *sizes, axis=0))

    def again(self, *inputs: str, operator: str = "", **changes: Any) -> str:
        """The node once more, with other leading inputs or attributes. None removes an attribute."""
        output = self(operator or self.node.op_type, *inputs, *self.node.input[len(inputs) :], **changes)
        self.nodes[-1].attribute.extend(each for each in self.node.attribute if each.name not in changes)
        return output

    def choose(self, condition: str, then: Callable[[], str], otherwise: Callable[[], str]) -> str:
        """Only the chosen branch is computed. Each must add the node that gives its result."""
        branches = {"then_branch": self._graph(lambda: [then()]), "else_branch": self._graph(lambda: [otherwise()])}
        return self("If", condition, **branches)

    def repeat(self, count: str, initial: str, step: Callable[[str, str], str]) -> str:
        """`step` takes its number, as a vector of one element, and the state, which has the type of the first input."""
        number, going, state = self._fresh(), self._fresh(), self._fresh()
        body = self._graph(lambda: [self("Identity", going), step(self.reshape(number, 1), state)])
        body.input.extend(
            [
                helper.make_tensor_value_info(number, TensorProto.INT64, []),
                helper.make_tensor_value_info(going, TensorProto.BOOL, []),
                helper.make_tensor_value_info(state, self.scope.type_of(self.input(0)), None),
            ]
        )
        return self("Loop", count, self.constant(True, bool), initial, body=body)

    def by_axis(self, x: str, shape: str, step: Callable[[str, str], str]) -> str:
        """Applies `step` along each axis of a tensor of any rank, which must not be empty. The result is flat.

        `step` takes the axis, and a matrix whose rows lie along it. Each pass moves the first axis to the end.
        """

        def turn(axis: str, values: str) -> str:
            rows = self("Transpose", self.reshape(values, self("Gather", shape, axis), -1), perm=[1, 0])
            return self.reshape(step(axis, rows), -1)

        return self.repeat(self("Size", shape), self.reshape(x, -1), turn)

    def unless(self, condition: str, cause: str, value: str) -> str:
        """`value`, but the run fails if `condition` holds. ONNX Runtime's error quotes the name of the node."""
        result = self("Gather", self.reshape(value, 1, -1), self.cast(condition, np.int64))
        self.nodes[-1].name = f"{self._name} ({self.node.op_type}): {cause} ({next(self.scope.numbers)})"
        return result

    def finished(self, result: str) -> list[onnx.NodeProto]:
        """The node that gives `result` takes over the name and the first output of the one that is replaced."""
        last = next(node for node in self.nodes if node.output[0] == result)
        last.name, last.output[0] = self.node.name or last.name, self.node.output[0]
        return self.nodes

    def _graph(self, write: Callable[[], list[str]]) -> onnx.GraphProto:
        outer, self.nodes = self.nodes, []
        outputs = [onnx.ValueInfoProto(name=name) for name in write()]
        inner, self.nodes = self.nodes, outer
        return helper.make_graph(inner, self._fresh(), [], outputs)

    def _fresh(self) -> str:
        return f"{self._name}/hotroute/step {next(self.scope.numbers)}"
