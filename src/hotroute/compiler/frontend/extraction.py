"""Cuts nodes out of an ONNX model as a model of their own, and works out the types of what they compute."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np
import onnx
from onnx import TensorProto, TypeProto, helper

from hotroute.compiler.frontend import schemas
from hotroute.compiler.frontend.workarounds import correct_sizes
from hotroute.core.errors import Error
from hotroute.core.sizes import Size
from hotroute.core.tensors import DType
from hotroute.model import Model
from hotroute.model.ort import Session, Settings
from hotroute.model.ort.foreign import carry_as_float
from hotroute.model.weights import dtype_of, is_external
from hotroute.model.wiring import domain_of, nested_nodes, subgraphs
from hotroute.plan.pipeline import Value


class Extractor:
    """Symbolic sizes pass through ONNX's shape inference as named axes. Any other name of an axis is dropped."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self._opsets = {domain_of(entry.domain): entry.version for entry in model.proto.opset_import}
        self._functions = {(function.domain, function.name) for function in model.proto.functions}
        self._sizes: dict[str, Size] = {}

    def type_of(self, dtype: DType, shape: Sequence[Size]) -> TypeProto:
        axes = [size if isinstance(size, int) else f"<{size}>" for size in shape]
        self._sizes |= {axis: size for axis, size in zip(axes, shape, strict=True) if isinstance(axis, str)}
        return helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(dtype), axes)

    def value_of(self, name: str, kind: TypeProto) -> Value:
        tensor = kind.tensor_type
        dtype = dtype_of(tensor.elem_type, name) if tensor.elem_type else np.dtype(object)
        shape = (dim.dim_value if dim.HasField("dim_value") else self._sizes.get(dim.dim_param) for dim in _dims(kind))
        return Value(name, dtype, tuple(shape) if tensor.HasField("shape") else None)

    def extract(
        self,
        nodes: Sequence[onnx.NodeProto],
        operands: Mapping[str, TypeProto | TensorProto],
        outputs: Mapping[str, TypeProto],
    ) -> onnx.ModelProto:
        """The operands that are types become its inputs, in order. Types that NumPy lacks come and go as float32."""
        proto, source = onnx.ModelProto(), self._model.proto
        proto.ir_version, graph = source.ir_version, proto.graph
        proto.opset_import.extend(source.opset_import)
        graph.name = "island"
        if any((inner.domain, inner.op_type) in self._functions for node in nodes for inner in nested_nodes(node)):
            proto.functions.extend(source.functions)
        for name, operand in operands.items():
            if isinstance(operand, TensorProto):
                graph.initializer.append(operand)
                graph.initializer[-1].name = name
            else:
                graph.input.append(helper.make_value_info(name, operand))
        graph.node.extend(nodes)
        graph.output.extend(helper.make_value_info(name, kind) for name, kind in outputs.items())
        carry_as_float(graph)
        for value in graph.output:
            value.ClearField("type")
        return proto

    def infer(self, node: onnx.NodeProto, operands: Mapping[str, TypeProto | TensorProto]) -> dict[str, TypeProto]:
        """The type of each output, as far as the operands decide it. Raises `Error` if nothing can run the node."""
        proto = self.extract([node], operands, {name: TypeProto() for name in node.output if name})
        for graph in _bodies(proto.graph.node[-1]):  # Exporters state there the shapes that they happened to trace.
            graph.ClearField("value_info")
            for value in (*graph.input, *graph.output):
                if _element(value.type).HasField("tensor_type"):
                    _element(value.type).tensor_type.ClearField("shape")
        domain = domain_of(node.domain)
        if proto.functions or schemas.find_schema(domain, node.op_type, self._opsets[domain]):
            found = self._shape_preserving_loop(proto, operands) or _inferred(proto).graph.output
            if all(value.type.WhichOneof("value") for value in found):
                for value in found:
                    correct_sizes(node, operands, value.type)
                return {value.name: self._with_known_axes(value.type) for value in found}
        weights = {
            n: self._model.weights[x.name] for n, x in operands.items() if isinstance(x, TensorProto) and is_external(x)
        }
        session = Session(Model(proto, weights), Settings(threads=1, graph_level="none"))
        return {name: self._with_known_axes(kind) for name, kind in session.output_types().items()}

    def _shape_preserving_loop(
        self, proto: onnx.ModelProto, operands: Mapping[str, TypeProto | TensorProto]
    ) -> Sequence[onnx.ValueInfoProto]:
        """The outputs of a Loop whose body keeps the shapes of what it carries. ONNX assumes that any may change."""
        loop = proto.graph.node[-1]
        if (domain_of(loop.domain), loop.op_type) != ("", "Loop") or not all([*loop.input[2:], *loop.output]):
            return ()
        initial = [operands[name] for name in loop.input[2:]]
        carried = [
            helper.make_tensor_type_proto(x.data_type, x.dims) if isinstance(x, TensorProto) else x for x in initial
        ]
        trial = onnx.ModelProto()
        trial.CopyFrom(proto)
        for value, kind in zip(_body(trial).input[2:], carried, strict=False):
            value.type.CopyFrom(kind)
        trial = _inferred(trial)
        for output, after, kind in zip(trial.graph.output, _body(trial).output[1:], carried, strict=False):
            if self._with_known_axes(after.type) != kind or not kind.HasField("tensor_type"):
                return ()
            output.type.CopyFrom(kind)
        return list(trial.graph.output)

    def _with_known_axes(self, kind: TypeProto) -> TypeProto:
        result = TypeProto()
        result.CopyFrom(kind)
        for dim in _dims(_element(result)):
            if dim.dim_value < 0 or (dim.HasField("dim_param") and dim.dim_param not in self._sizes):
                dim.Clear()
        return result


def _inferred(proto: onnx.ModelProto) -> onnx.ModelProto:
    try:
        return onnx.shape_inference.infer_shapes(proto)
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError) as error:
        raise Error(f"ONNX finds it invalid: {error}") from error


def _dims(kind: TypeProto) -> Sequence[onnx.TensorShapeProto.Dimension]:
    return list(kind.tensor_type.shape.dim)


def _body(proto: onnx.ModelProto) -> onnx.GraphProto:
    body: onnx.GraphProto = helper.get_node_attr_value(proto.graph.node[-1], "body")
    return body


def _bodies(node: onnx.NodeProto) -> Iterable[onnx.GraphProto]:
    return [graph for inner in nested_nodes(node) for graph in subgraphs(inner)]


def _element(kind: TypeProto) -> TypeProto:
    """The type inside any sequences and optionals."""
    while (wrapper := kind.WhichOneof("value")) in ("sequence_type", "optional_type"):
        kind = getattr(kind, wrapper).elem_type
    return kind
