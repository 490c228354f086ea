"""ONNX Runtime sessions that read a model's weights where they already lie."""

from __future__ import annotations

import functools
import importlib
import os
import re
import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import onnx
from onnx import helper

from hotroute.core.errors import Error
from hotroute.core.tensors import FLOAT32, Array, Feed, raw_bytes
from hotroute.model import Model
from hotroute.model.ort.cores import usable_cores
from hotroute.model.ort.dataflow import all_nodes
from hotroute.model.ort.departures import conforming
from hotroute.model.ort.foreign import carry_as_float, is_foreign
from hotroute.model.ort.forks import ForkSafe
from hotroute.model.ort.inputs import Inputs
from hotroute.model.ort.norms import has_layer_norms, with_centred_norms
from hotroute.model.ort.staged import StagedSession, StageRunner, has_plugins
from hotroute.model.ort.stated import without_stated_shapes
from hotroute.model.ort.unsigned import as_unsigned, has_integer_products
from hotroute.model.weights import dtype_of, reference_to
from hotroute.plan.pipeline import GraphLevel
from hotroute.plugins.nodes import all_wanted
from hotroute.plugins.registry import why_missing

GRAPH_LEVELS: tuple[GraphLevel, ...] = ("all", "extended", "basic", "none")
_LEVEL_NAMES = {
    "all": "ORT_ENABLE_ALL",
    "extended": "ORT_ENABLE_EXTENDED",
    "basic": "ORT_ENABLE_BASIC",
    "none": "ORT_DISABLE_ALL",
}
# ONNX Runtime logs each error that it also raises, and warns about much that a user cannot change.
_LOG_FATAL_ONLY = 4
_PROTOBUF_LIMIT = 2**31


@functools.cache
def onnxruntime() -> Any:
    """The module, with its telemetry off. The variable must be set first: importing it already sends an event."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    module = importlib.import_module("onnxruntime")
    module.disable_telemetry_events()
    return module


@dataclass(frozen=True)
class Settings:
    threads: int = field(default_factory=usable_cores)
    spin: bool = False
    graph_level: GraphLevel = "none"
    """Off unless asked for: some of the optimizer's rewrites change results, so `open_optimized` checks it."""
    disabled: frozenset[str] = field(default=frozenset(), repr=False)
    """The names of rewrites that the optimizer must skip."""
    time_limit: float | None = None
    """The seconds after which a run fails."""
    in_order: bool = False
    """Runs each node as soon as it can, earliest in the file first. Otherwise a side branch may wait to the end."""
    unsaturable: frozenset[str] = field(default=frozenset(), repr=False)
    """The int8 weights that were rounded so that their products cannot saturate, and may have the faster kernels."""


def safe_threads(model: Model, threads: int) -> int:
    """ONNX Runtime's ScatterND shares the updates among its threads, which race to reduce into a repeated index."""
    scatters = (node for node in all_nodes(model.proto) if node.op_type == "ScatterND")
    races = any(each.name == "reduction" and each.s != b"none" for node in scatters for each in node.attribute)
    return 1 if races else threads


class Session:
    """A model on the CPU: in ONNX Runtime, but for its plugins. It can run on several threads at once."""

    def __init__(self, model: Model, settings: Settings) -> None:
        model = without_stated_shapes(model)
        if has_integer_products(model) and saturates():
            model = as_unsigned(model, settings.unsaturable)
        if has_layer_norms(model) and norm_cancels():
            model = with_centred_norms(model)
        settings = replace(settings, threads=safe_threads(model, settings.threads))
        opener = functools.partial(_conforming_session, settings=settings)
        self._runner: StageRunner = StagedSession(model, opener) if has_plugins(model.proto) else opener(model)

    def run(self, arrays: Feed) -> dict[str, Array]:
        """Runs on arrays that have the model's own types. The outputs are the caller's to keep."""
        return self._runner.run(arrays)

    def output_types(self) -> dict[str, onnx.TypeProto]:
        """What is inferred of tensors. ONNX Runtime reports a scalar as it does an unknown rank, so neither has one."""
        return self._runner.output_types()


class _OrtSession:
    """A model loaded into ONNX Runtime's CPU provider."""

    def __init__(self, model: Model, settings: Settings) -> None:
        options = _options(settings)
        proto = onnx.ModelProto()
        proto.CopyFrom(model.proto)
        self._shared_buffers = _share_weights(model.weights, proto, options)
        kinds = {output.name: output.type.tensor_type.elem_type for output in proto.graph.output}
        self._carriers = carry_as_float(proto.graph)
        self._time_limit = settings.time_limit
        self._session = _held(proto, options, settings)
        if found := {each.name: kind for each in self._session().get_outputs() if is_foreign(kind := _type_of(each))}:
            for output in (output for output in proto.graph.output if output.name in found):  # It stated no type.
                output.type.CopyFrom(found[output.name])
                kinds[output.name] = output.type.tensor_type.elem_type
            self._carriers |= carry_as_float(proto.graph)
            self._session = _held(proto, options, settings)
        self._outputs = {name: self._carriers.get(name, name) for name in kinds}
        self._foreign = {name: dtype_of(kind, name) for name, kind in kinds.items() if name in self._carriers}
        computed = {name for node in proto.graph.node if node.op_type != "Constant" for name in node.output}
        self._aliased = [name for name in self._outputs if name not in computed]

    def run(self, arrays: Feed) -> dict[str, Array]:
        if carriers := self._carriers:
            arrays = {
                carriers.get(name, name): a.astype(FLOAT32) if name in carriers else a for name, a in arrays.items()
            }
        try:
            outputs = dict(zip(self._outputs, self._run(arrays), strict=True))
        except Exception as error:  # Its exceptions have no other base in common.
            raise Error(f"The model failed on these inputs: {_reason(error)}") from error
        outputs |= {name: outputs[name].astype(dtype) for name, dtype in self._foreign.items()}
        return outputs | {name: outputs[name].copy() for name in self._aliased}

    def _run(self, arrays: Feed) -> Any:
        session, names = self._session(), list(self._outputs.values())
        if self._time_limit is None:
            return session.run(names, arrays)
        options = onnxruntime().RunOptions()
        options.log_severity_level = _LOG_FATAL_ONLY
        timer = threading.Timer(self._time_limit, setattr, (options, "terminate", True))
        timer.start()
        try:
            return session.run(names, arrays, options)
        finally:
            timer.cancel()

    def output_types(self) -> dict[str, onnx.TypeProto]:
        found = {output.name: _type_of(output) for output in self._session().get_outputs()}
        types = {name: found[carrier] for name, carrier in self._outputs.items()}
        for name, dtype in self._foreign.items():
            types[name].tensor_type.elem_type = helper.np_dtype_to_tensor_dtype(dtype)
        return types


def reference(model: Model, in_order: bool = False) -> Callable[[Feed], dict[str, Array]]:
    """The model in ONNX Runtime, unoptimized, in its own types and on any shape: what engines are checked against."""
    inputs, session = Inputs(model), Session(model, Settings(in_order=in_order))
    return lambda feed: session.run(inputs.check(feed))


@functools.cache
def saturates() -> bool:
    """Whether this processor's int8 matmul clips sums of two products to 16 bits, as x86 without VNNI does."""
    graph = "g (uint8[4, 16] x, int8[16, 16] w) => (int32[4, 16] y) { y = MatMulInteger(x, w) }"
    sums = _as_written(graph).run({"x": np.full((4, 16), 255, np.uint8), "w": np.full((16, 16), 127, np.int8)})["y"]
    return bool((sums != 16 * 255 * 127).any())


@functools.cache
def norm_cancels() -> bool:
    """Whether this version's `LayerNormalization` loses the variance of a row that has a large offset."""
    graph = "g (float[1, 64] x, float[64] gain) => (float[1, 64] y) { y = LayerNormalization(x, gain) }"
    signs = np.array([[1, -1] * 32], FLOAT32)
    normalized = _as_written(graph).run({"x": 10_000 + signs, "gain": np.ones(64, FLOAT32)})["y"]
    return not np.allclose(normalized, signs, atol=0.01)


def _conforming_session(model: Model, settings: Settings) -> _OrtSession:
    try:
        model = conforming(model, lambda probe: _OrtSession(probe, Settings(1)).output_types())
    except Error:
        _OrtSession(model, settings)  # If it does not load at all, that is the cause to give.
        raise
    return _OrtSession(model, settings)


def _as_written(graph: str) -> _OrtSession:
    return _OrtSession(
        Model.open(onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 17]> {graph}')), Settings(1)
    )


def _type_of(output: Any) -> onnx.TypeProto:
    def parsed(text: str, shape: Any = None) -> onnx.TypeProto:
        wrapper, _, inner = text.removesuffix(")").partition("(")
        if wrapper == "tensor":
            return helper.make_tensor_type_proto(onnx.TensorProto.DataType.Value(inner.upper()), shape)
        wrap = {"seq": helper.make_sequence_type_proto, "optional": helper.make_optional_type_proto}.get(wrapper)
        return wrap(kind) if wrap and (kind := parsed(inner)).WhichOneof("value") else onnx.TypeProto()

    return parsed(output.type, output.shape or None)


def _options(settings: Settings) -> Any:
    options = onnxruntime().SessionOptions()
    options.log_severity_level = _LOG_FATAL_ONLY
    options.intra_op_num_threads = settings.threads
    options.graph_optimization_level = getattr(onnxruntime().GraphOptimizationLevel, _LEVEL_NAMES[settings.graph_level])
    if settings.in_order:
        options.execution_order = onnxruntime().ExecutionOrder.PRIORITY_BASED
    options.add_session_config_entry("session.intra_op.allow_spinning", str(int(settings.spin)))
    # Otherwise an idle session keeps its cores busy after each run, and slows whatever is timed next.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    # Otherwise a matmul of quantized weights has its float input rounded to int8 as well.
    options.add_session_config_entry("session.qdq_matmulnbits_accuracy_level", "1")
    # Versions that lack this entry ignore it, and copy the weights.
    options.add_session_config_entry("session.use_external_initializer_file_buffers_directly", "1")
    return options


def _share_weights(weights: Mapping[str, Array], proto: onnx.ModelProto, options: Any) -> list[Any]:
    """Points `proto` and `options` at the weights' memory. What is returned must outlive the session."""
    files, values = {}, {}
    for number, tensor in enumerate(proto.graph.initializer):
        if tensor.name not in weights:
            continue
        array = np.require(weights[tensor.name], requirements=["C", "ALIGNED"])
        if array.nbytes < _PROTOBUF_LIMIT:
            # Each is a file of its own, so that none has to be copied into a larger one.
            files[f"weight{number}"] = raw_bytes(array)
            tensor.CopyFrom(reference_to(tensor.name, array, f"weight{number}"))
        else:
            # Some versions, such as 1.30, copy an in-memory file into a protobuf.
            values[tensor.name] = onnxruntime().OrtValue.ortvalue_from_numpy_with_onnx_type(array, tensor.data_type)
    if files:
        buffers = list(files.values())
        options.add_external_initializers_from_files_in_memory(list(files), buffers, list(map(len, buffers)))
    if values:
        options.add_external_initializers(list(values), list(values.values()))
    return [*files.values(), *values.values()]


def _held(proto: onnx.ModelProto, options: Any, settings: Settings) -> Callable[[], Any]:
    """Gives the session for this process. With one thread it has no pool, so a forked child can share it."""
    opener = functools.partial(_open, proto, options, settings.disabled)
    if settings.threads != 1:
        return ForkSafe(opener).get
    session = opener()
    return lambda: session


def _open(proto: onnx.ModelProto, options: Any, disabled: frozenset[str]) -> Any:
    try:
        return _load(proto, options, disabled)
    except Error:
        if all(node.op_type != "DequantizeLinear" for node in proto.graph.node):
            raise
    # Its fusions of Q/DQ nodes make some valid graphs invalid, as with int8 before a Transpose in opset 21.
    options.add_session_config_entry("session.disable_quant_qdq", "1")
    return _load(proto, options, disabled)


def _load(proto: onnx.ModelProto, options: Any, disabled: frozenset[str]) -> Any:
    try:
        return onnxruntime().InferenceSession(
            proto.SerializeToString(),
            options,
            providers=["CPUExecutionProvider"],
            enable_fallback=False,
            disabled_optimizers=set(disabled),
        )
    except Exception as error:
        # The onnx package stamps models with its newest IR version, which is often one ahead of ONNX Runtime's.
        # A type or operator that is really new is still refused, by name.
        newest = re.search(r"max supported IR version: (\d+)", str(error))
        if newest is None or int(newest[1]) >= proto.ir_version:
            absent = "".join(f"; {why_missing(key)}" for key in all_wanted(proto) if key.name in str(error))
            raise Error(f"ONNX Runtime cannot load the model: {_reason(error)}{absent}") from error
        proto.ir_version = int(newest[1])
    return _load(proto, options, disabled)


def _reason(error: Exception) -> str:
    """ONNX Runtime's message on one line, without its status code and its C++ source locations."""
    text = re.sub(r"^\[ONNXRuntimeError\] : \d+ : \w+ : ", "", str(error))
    text = re.sub(r"\S+\.(?:cc|cpp|h):\d+ [^(\n]*\((?:[^()]|\([^()]*\))*\)(?: const)?(?: \[with [^\]]*\])? ?", "", text)
    return " ".join(text.split())
