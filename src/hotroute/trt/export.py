"""Writes a network as the ONNX model that is built."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

import onnx
from onnx import version_converter

from hotroute.core.errors import Error
from hotroute.core.tensors import FLOAT32, INT64, Array, DType, is_float
from hotroute.model import Model
from hotroute.model.canonical import canonicalize
from hotroute.model.editing import rename
from hotroute.model.weights import CarriedData, detach_weights
from hotroute.model.wiring import reads
from hotroute.plugins.inference import state_types
from hotroute.trt import python_plugins
from hotroute.trt.enums import TensorFormat
from hotroute.trt.formats import Packing
from hotroute.trt.graph import OLDEST_OPSET, Graph, ILayer, ITensor, naming_in_errors, node_of, unwritten, write
from hotroute.trt.inference import Axis, value_info
from hotroute.trt.layers.control import BoundaryLayer, IAssertionLayer
from hotroute.trt.metadata import ASSERTION_OUTPUT, DEBUG_OUTPUT, LayerWeights, Metadata, ShapeInput
from hotroute.trt.narrowing import CHECKING_OPSET, checked_cast, is_checked
from hotroute.trt.writer import ADDED, Writer

ShapeValues: TypeAlias = Mapping[str, Sequence[int]]
"""For each shape input, every value that a profile gives it."""

BOUNDARY = f"{ADDED}cast:"
"""Starts the name of each node that converts an input or output."""


@dataclass(frozen=True)
class Exported:
    model: Model
    metadata: Metadata
    nodes: Mapping[ILayer, Sequence[str]]
    """The main graph's nodes for each layer."""
    enclosed: Mapping[ILayer, Sequence[str]]
    """For each layer inside a loop or conditional, the nodes that hold it."""
    tensors: Mapping[str, ITensor]
    """By their names in the model."""


def export(
    graph: Graph, metadata: Metadata, shape_values: ShapeValues, weight_names: Sequence[tuple[Array, str]], device: str
) -> Exported:
    graph.types.clear()  # A script may have changed a setting in place.
    _check_interface(graph, shape_values)
    return _Exporter(graph, shape_values, device).export(metadata, weight_names)


class _Exporter:
    def __init__(self, graph: Graph, shape_values: ShapeValues, device: str) -> None:
        self._graph, self._shape_values, self._device = graph, shape_values, device
        self._parsed = [layer for layer in graph.layers if layer._node]
        self._nodes: dict[ILayer, list[str]] = {}
        self._enclosed: dict[ILayer, list[str]] = {}
        self._shape_inputs: dict[str, ShapeInput] = {}
        self._packings: dict[str, Packing] = {}
        self._public: dict[str, str] = {}
        """The names that values take in the end."""
        self._proto = self._parsed_part() if graph.parsed else graph.empty_model()
        self._w = Writer(self._proto)

    def export(self, metadata: Metadata, weight_names: Sequence[tuple[Array, str]]) -> Exported:
        graph, w, main = self._graph, self._w, self._proto.graph
        parsed_nodes = onnx.GraphProto(node=main.node).node
        del main.node[:]
        for tensor in graph.inputs:
            self._add_input(tensor)
        main.node.extend(parsed_nodes)
        w.defined.update(tensor._key for layer in self._parsed for tensor in layer._outputs)
        assertions = [layer for layer in graph.layers if isinstance(layer, IAssertionLayer)]
        needed = [tensor for layer in (*self._parsed, *assertions) for tensor in layer._sources()]
        for layer in unwritten([*graph.outputs, *graph.debugged, *needed], w):
            self._write(layer)
        for tensor in graph.outputs:
            self._add_output(tensor)
        for tensor in graph.debugged:
            w.begin(BOUNDARY + DEBUG_OUTPUT + tensor.name)
            copy = w.op("Identity", tensor._key)
            main.output.append(self._declare(copy, DEBUG_OUTPUT + tensor.name, *graph.type_of(tensor)))
        for number, assertion in enumerate(assertions):
            with naming_in_errors(assertion):
                main.output.append(self._declare(assertion._check(w), f"{ASSERTION_OUTPUT}{number}", FLOAT32, [None]))

        by_layer = self._name_weights(weight_names)
        renames = {name: f"{ADDED}displaced:{name}" for name in self._public.values()} | self._public
        rename(main, renames)
        metadata = replace(
            metadata,
            shape_inputs=self._shape_inputs,
            packings=self._packings,
            weights=by_layer,
            layer_metadata={n: str(x.metadata) for x, names in self._nodes.items() if x.metadata for n in names},
        )
        metadata.store(self._proto)
        python_plugins.state_device(self._proto, self._device)
        canonicalize(self._proto)
        lean, weights = detach_weights(self._proto, CarriedData(graph.parsed.source.weights) if graph.parsed else None)
        state_types(lean, shapes=False)
        tensors = {renames.get(tensor._key, tensor._key): tensor for tensor in graph.tensors}
        return Exported(Model(lean, weights), metadata, self._nodes, self._enclosed, tensors)

    def _parsed_part(self) -> onnx.ModelProto:
        """The nodes of the parsed layers, under the names that those have now."""
        graph = self._graph
        proto, counts = graph.parsed_model(map(node_of, self._parsed)), Counter[str]()
        for layer, node in zip(self._parsed, proto.graph.node, strict=True):
            counts[name := str(layer.name)] += 1
            node.name = name if counts[name] == 1 else f"{name}/{node.op_type}_{counts[name]}"
            self._nodes[layer] = [node.name]
        if not (opsets := [entry.version for entry in proto.opset_import if entry.domain in ("", "ai.onnx")]):
            proto.opset_import.extend(graph.empty_model().opset_import)
        elif (opsets[0] < OLDEST_OPSET and self._adds_more_than_casts) or (opsets[0] < CHECKING_OPSET and self._checks):
            return _upgraded(proto, graph, opsets[0])
        return proto

    @property
    def _adds_more_than_casts(self) -> bool:
        ends = (*self._graph.inputs, *self._graph.outputs)
        is_converted = any(TensorFormat.LINEAR not in t._formats or _int8_scale(t) for t in ends)
        return len(self._parsed) < len(self._graph.layers) or is_converted or bool(self._shape_values)

    @property
    def _checks(self) -> bool:
        inputs = any(is_checked(t._outer_dtype, t._dtype) for t in self._graph.inputs)
        return inputs or any(is_checked(t._dtype, t._outer_dtype) for t in self._graph.outputs)

    def _write(self, layer: ILayer) -> None:
        first = len(self._w.node_names)
        write(layer, self._w)
        self._nodes[layer] = self._w.node_names[first:]
        if isinstance(layer, BoundaryLayer):
            self._enclosed |= dict.fromkeys(layer._region._body(), self._nodes[layer])

    def _declare(self, value: str, name: str, dtype: DType, shape: Sequence[Axis] | None) -> onnx.ValueInfoProto:
        """For an input or output, which will be called `name`."""
        self._public[value] = name
        return value_info(value, dtype, shape)

    def _add_input(self, tensor: ITensor) -> None:
        w, inputs, (dtype, shape) = self._w, self._proto.graph.input, self._graph.type_of(tensor)
        w.begin(BOUNDARY + tensor.name)
        if tensor.name in self._shape_values:
            return w.name_result(w.cast(self._add_shape_input(tensor), INT64, dtype), tensor._key)
        packing, outer = self._packing(tensor), tensor._outer_dtype
        given = value = tensor._key if packing is None and outer == dtype else w.fresh()
        inputs.append(
            self._declare(given, tensor.name, outer, packing.stored_shape(tensor._axes) if packing else shape)
        )
        if given != tensor._key:
            value = packing.unpack(w, value, tensor._rank) if packing else value
            value = checked_cast(w, value, outer, dtype, BOUNDARY + tensor.name, self._device)
            value = w.op("Mul", value, w.constant(scale, dtype)) if (scale := _int8_scale(tensor)) else value
            w.name_result(value, tensor._key)

    def _add_shape_input(self, tensor: ITensor) -> str:
        w, lengths = self._w, []
        carriers = tuple(f"{ADDED}shape:{tensor.name}:{index}" for index in range(math.prod(tensor.shape)))
        offset = max(-min(self._shape_values[tensor.name]), 0)
        self._shape_inputs[tensor.name] = ShapeInput(tensor._outer_dtype, tuple(tensor.shape), carriers, offset)
        for name in carriers:
            self._proto.graph.input.append(self._declare(carrier := w.fresh(), name, FLOAT32, [0, None]))
            lengths.append(w.op("Gather", w.op("Shape", carrier), w.integers([1])))
        values = w.op("Concat", *lengths, axis=0)
        values = w.op("Sub", values, w.integer(offset)) if offset else values
        return values if tensor._rank == 1 else w.reshape(values, tensor.shape)

    def _add_output(self, tensor: ITensor) -> None:
        w, (dtype, shape), value = self._w, self._graph.type_of(tensor), tensor._key
        w.begin(BOUNDARY + tensor.name)
        if scale := _int8_scale(tensor):
            codes = w.op("Round", w.op("Div", value, w.constant(scale, dtype)))
            value = w.op("Clip", codes, w.constant(-128, dtype), w.constant(127, dtype))
            value = w.cast(value, dtype, tensor._outer_dtype)
        elif is_float(dtype) and tensor._outer_dtype.name == "int8":
            raise Error(f"Output {tensor.name!r} needs a range to be int8; set its dynamic_range, or use add_cast")
        else:
            value = checked_cast(w, value, dtype, tensor._outer_dtype, BOUNDARY + tensor.name, self._device)
        if packing := self._packing(tensor):
            value, shape = packing.pack(w, value, tensor._rank), packing.stored_shape(tensor._axes)
        self._proto.graph.output.append(self._declare(value, tensor.name, tensor._outer_dtype, shape))

    def _packing(self, tensor: ITensor) -> Packing | None:
        if (format := min(tensor._formats)) == TensorFormat.LINEAR:
            return None
        return self._packings.setdefault(tensor.name, Packing.of(format, tensor.name, tensor.shape))

    def _name_weights(self, weight_names: Sequence[tuple[Array, str]]) -> tuple[LayerWeights, ...]:
        """Weights are known by their memory, and layers that share named ones share one initializer."""
        names, initializers = {_memory_of(array): name for array, name in weight_names}, self._proto.graph.initializer
        first, repeated = dict[str, onnx.TensorProto](), set[str]()
        found, counts = [], Counter[tuple[str, str]]()
        for layer, role, array, stored in self._w.weights:
            if (name := names.get(_memory_of(array))) is not None and stored.name not in self._public:
                self._public[stored.name] = name
                if (earlier := first.setdefault(name, stored)) is not stored:
                    if (earlier.dims, earlier.data_type) != (stored.dims, stored.data_type):
                        raise Error(f"Layer {layer!r} has the weights {name!r} in another shape or type than before")
                    repeated.add(stored.name)
            counts[layer, role.name] += 1
            title = layer if (count := counts[layer, role.name]) == 1 else f"{layer}/{role.name.title()}_{count - 1}"
            found.append(LayerWeights(title, role.name, self._public.get(stored.name, stored.name)))
        for place in reversed(range(len(initializers))):
            if initializers[place].name in repeated:
                del initializers[place]
        return tuple(found)


def _memory_of(array: Array) -> tuple[int, int]:
    return array.ctypes.data, array.nbytes


def _int8_scale(tensor: ITensor) -> float | None:
    """A float tensor that callers see as int8 is in steps of its dynamic range over 127."""
    if tensor._range is None or tensor._outer_dtype.name != "int8" or not is_float(tensor._dtype):
        return None
    return max(map(abs, tensor._range)) / 127


def _upgraded(proto: onnx.ModelProto, graph: Graph, opset: int) -> onnx.ModelProto:
    """Every tensor that is read is made an output meanwhile, so that the converter keeps its name."""
    main = proto.graph
    defined = {name for node in main.node for name in node.output} | {tensor.name for tensor in main.initializer}
    read = {name for node in main.node for name in reads(node)}
    for tensor in graph.tensors:
        known = graph.known_type(tensor)
        stated = onnx.ValueInfoProto(name=tensor._key) if known is None else value_info(tensor._key, *known)
        if tensor._key in defined or tensor._key in read:
            (main.output if tensor._key in defined else main.input).append(stated)
    try:
        converted = version_converter.convert_version(proto, OLDEST_OPSET)
    except (RuntimeError, version_converter.ConvertError, onnx.shape_inference.InferenceError) as error:
        raise Error(
            f"The parsed model has opset {opset}, and cannot be converted for the layers that were added ({error}); "
            f"export it with {OLDEST_OPSET} or later"
        ) from None
    del converted.graph.input[:], converted.graph.output[:], converted.graph.value_info[:]
    return converted


def _check_interface(graph: Graph, shape_values: ShapeValues) -> None:
    if not graph.outputs:
        raise Error("The network has no output; call network.mark_output(tensor), or check that parsing succeeded")
    names = [tensor.name for tensor in (*graph.inputs, *graph.outputs)]
    if wrong := [name for name in names if not (isinstance(name, str) and name)]:
        raise Error(f"An input or output is called {wrong[0]!r}; give it a string that is not empty")
    for kind, listed in (("inputs and outputs", names), ("debug tensors", [t.name for t in graph.debugged])):
        for name, count in Counter(listed).most_common(1):
            if count > 1:
                raise Error(f"{count} {kind} are called {name!r}; rename one, or add an identity layer")
    for tensor in (tensor for layer in graph.layers for tensor in layer._outputs if tensor not in graph.outputs):
        types = set[DType]() if tensor._outer is None else {tensor._outer, tensor._dtype}
        if len(types) > 1 and not all(map(is_float, types)):  # Another float type is only a hint.
            raise Error(f"A type was set on {tensor.name!r}, which is not an output; use network.add_cast")
    inputs = {tensor.name: tensor for tensor in graph.inputs}
    for name in shape_values:
        if (given := inputs.get(name)) is None or given._dtype.kind != "i" or min(given.shape, default=1) < 1:
            raise Error(f"set_shape_input was called for {name!r}, which is not an integer input of a fixed shape")
