"""What session.c calls for one session: claiming nodes, and compiling each group into a function."""

import ctypes
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path

import onnx

from hotroute.core.engine import Engine
from hotroute.core.errors import Error
from hotroute.core.feeds import unknown_name
from hotroute.core.files import make_folder, replace_atomically
from hotroute.core.tensors import DType
from hotroute.ep import abi, calibration, context, stripping
from hotroute.ep.claims import find_groups
from hotroute.ep.contexts import Contexts
from hotroute.ep.engines import load_engine
from hotroute.ep.graph import Constant, OrtGraph, OrtNode
from hotroute.ep.kernels import GpuKernel, HostKernel, PartitionKernel
from hotroute.ep.options import Options, read_options
from hotroute.ep.overrides import LateKernel, Overrides, replaced
from hotroute.ep.partition import Partition, Prebuilt
from hotroute.ep.reader import is_nested, read_graph, value_names
from hotroute.ep.shapes import Ranges, ranges_of
from hotroute.model import Model
from hotroute.model.parsing import protect_model
from hotroute.model.profiles import limits
from hotroute.model.weights import dtype_of
from hotroute.runtime.cuda.device import CudaDevice
from hotroute.runtime.cuda.driver import PrimaryContext

_NAMES_SHOWN = 3


class Provider:
    """Its arguments, and those of its methods, are the addresses of ONNX Runtime's objects."""

    def __init__(self, api_base: int, session_options: int, settings: int, logger: int, gpu: int, stream: int) -> None:
        """The session's tensors are on `gpu`, and its work on `stream`; or with a `gpu` of -1, on the host."""
        self._ordinal, self._stream = None if gpu < 0 else gpu, stream
        self._ort = abi.Ort(api_base)
        self._log = abi.Log(self._ort, logger)
        self._settings = self._ort.pairs(settings)
        self._overrides = Overrides(self._ort, session_options)
        self._options: Options | Exception | None = None
        self._given: list[Ranges] = []
        self._interface: tuple[list[onnx.ValueInfoProto], list[onnx.ValueInfoProto]] = ([], [])
        """The whole model's inputs and outputs."""
        self._clips: dict[str, float] = {}
        """By each layer's first output, since a node's name may be one that the reader made up."""

    def claim(self, handle: int, claims: int) -> None:
        """ONNX Runtime answers an error here, or from the constructor, by running the model without us.

        So an error is kept for `compile`, from where it reaches the caller, and a node is claimed to get there.
        """
        if is_nested(self._ort, handle):
            return
        try:
            path = self._ort.text("Graph_GetModelPath", handle)
            self._options = options = read_options(self._settings, self._ordinal, path)
            graph = read_graph(self._ort, handle, copy=False)
            groups = [
                ([node.handle for node in group], bool(self._overridden(graph, group, options)))
                for group in self._groups(graph, options)
            ]
        except Exception as error:
            self._options = error
            self._log.warning(f"Cannot claim any node. {error}")
            nodes = self._ort.items("Graph_GetNodes", handle)
            groups = [([node], False) for node in nodes if not self._ort.text("Node_GetEpName", node)][-1:]
        for group, keep_constants in groups:
            self._ort.fuse(claims, group, keep_constants)

    def compile(self, handle: int, fused: int, context_node: int) -> PartitionKernel | LateKernel:
        """`context_node` is where ONNX Runtime takes an EPContext node, if it is writing a model of them."""
        if isinstance(options := self._options, Exception):
            raise options
        assert options is not None
        ort, graph = self._ort, read_graph(self._ort, handle, copy=True)
        name = ort.text("Node_GetName", fused)
        arguments, outputs = value_names(ort, "Node_GetInputs", fused), value_names(ort, "Node_GetOutputs", fused)
        inputs = [each for each in arguments if each not in graph.constants]

        def build(given: Mapping[str, Constant]) -> PartitionKernel:
            if given:
                self._log.warning(f"Building {name} during its first run, when add_initializer's values are known")
            final = replace(graph, constants=replaced(graph.constants, given))
            return self._kernel(name, final, inputs, outputs, options, context_node)

        if overridden := self._overridden(graph, graph.nodes, options):
            return LateKernel(ort, arguments, graph.constants, overridden, build)
        return build({})

    def _kernel(
        self, name: str, graph: OrtGraph, inputs: list[str], outputs: list[str], options: Options, context_node: int
    ) -> PartitionKernel:
        runner: Prebuilt | Partition
        wanted, weights_in = options.context, None
        if context.is_context(first := graph.nodes[0].proto):
            plan = context.open_plan(first, wanted.folder(graph.path))
            source = partial(context.find_source, first, wanted, graph.path)
            engine = load_engine(plan, lambda: Model.open(source()), options, self._log)
            _check_interface(engine, graph, inputs, outputs)
            runner = Prebuilt(engine)
        else:
            model = graph.model(graph.nodes, inputs, outputs)
            if options.dump_subgraphs:
                self._log.warning(f"Wrote {name} to {_dump(model)}")
            if options.stripped and (wanted.written_by_ort or wanted.written_by_us):
                weights_in = stripping.source_name(model, graph.path)
            nodes = (node.proto for node in graph.nodes)
            clips = {node.name: self._clips[node.output[0]] for node in nodes if node.output[0] in self._clips}
            runner = Partition(name, model, self._given, replace(options, clips=clips), self._log)

        if wanted.written_by_ort or wanted.written_by_us:
            engine = runner.finished_engine()
            if wanted.written_by_us:
                path = wanted.destination(graph.path)
                make_folder(path.parent, f"Cannot make the folder {path.parent} for the EPContext model")
                context.write_model(engine, path, wanted.embed, *self._interface, weights_in)
            else:
                beside = None if wanted.embed else wanted.destination(graph.path)
                node = context.make_node(engine, name, inputs, outputs, beside, weights_in)
                ctypes.c_size_t.from_address(context_node).value = self._ort.create_node(node)
        takes, gives = ({name: _dtype(graph, name) for name in names} for names in (inputs, outputs))
        if self._ordinal is None:
            return HostKernel(runner, takes, gives, self._contexts)
        return GpuKernel(runner, takes, gives, self._contexts, self._gpu, self._stream)

    def _overridden(self, graph: OrtGraph, nodes: Sequence[OrtNode], options: Options) -> list[str]:
        """The constants of these nodes that `add_initializer` replaces."""
        read = dict.fromkeys(name for node in nodes for name in node.reads if name in graph.constants)
        names = self._overrides.among(read)
        if names and (options.context.written_by_ort or options.context.written_by_us):
            raise Error(
                f"add_initializer replaces {_some(names)}, whose values a provider sees only in a run, so no "
                "EPContext model can hold them; put them in the model's file"
            )
        if names and self._ordinal is not None:
            # ONNX Runtime would run the file's weight in place of one that is not in the GPU's memory.
            raise Error(
                f"add_initializer replaces {_some(names)}, which {context.GPU_PROVIDER_NAME} cannot take; "
                f"use {context.PROVIDER_NAME}, or put the values in the model's file"
            )
        return names

    def synchronize(self) -> None:
        """Waits for all of the GPU's work, on the application's streams too."""
        assert self._ordinal is not None
        PrimaryContext(self._ordinal).synchronize()
        self.end_run(True)

    def end_run(self, is_finished: int) -> None:
        """Raises what the kernels of this thread's run have flagged."""
        if isinstance(self._options, Options):
            self._contexts.end_run(bool(is_finished))

    @cached_property
    def _contexts(self) -> Contexts:
        assert isinstance(self._options, Options)
        return Contexts(self._options.shared_memory)

    @cached_property
    def _gpu(self) -> CudaDevice:
        assert self._ordinal is not None
        return CudaDevice(self._ordinal)

    def _groups(self, graph: OrtGraph, options: Options) -> list[Sequence[OrtNode]]:
        self._given = self._given or _given_ranges(graph, options)
        self._interface = [graph.values[name] for name in graph.inputs], [graph.values[name] for name in graph.outputs]
        found, left = find_groups(graph, options, self._given)
        if options.int8_on_gpu and found and not any(node.taken for node in graph.nodes):
            self._calibrate(graph, options.table)
        groups: list[Sequence[OrtNode]] = list(found)
        offered = [node for node in graph.nodes if not node.taken]
        for node in (node for node in offered if context.is_context(node.proto)):
            if context.is_ours(node.proto, options.context.folder(graph.path)):
                groups.append([node])
            else:
                left[node] = "it does not hold a Hotroute plan"
        self._report(left)
        claimed = f"{len(offered) - len(left)} of {len(offered)} nodes"
        summary = f"Claimed {claimed}, as {len(groups)} partition(s) on {options.device}"
        unasked_cpu = options.device_is_auto and options.device == "cpu"
        (self._log.warning if left or unasked_cpu else self._log.info)(summary)
        whole = [len(group) for group in groups] == [len(graph.nodes)] and graph.constants.keys().isdisjoint(
            graph.outputs
        )
        if options.context.written_by_us and not whole:
            raise Error("trt_dump_ep_context_model needs the model to be one partition; use ep.context_enable")
        wanted = options.context
        # ModelCompiler replaces any file, its own input too. With no path, it may be writing to memory.
        if groups and (wanted.written_by_us or (wanted.written_by_ort and wanted.path)):
            if graph.path:
                protect_model(graph.path)
            context.check_destination(wanted.destination(graph.path))
        return groups

    def _calibrate(self, graph: OrtGraph, table: Mapping[str, float]) -> None:
        if not table:
            if not any(node.proto.op_type == "DequantizeLinear" for node in graph.nodes):
                raise Error(
                    "int8 needs ranges: give trt_int8_calibration_table_name, or a model with QuantizeLinear and "
                    "DequantizeLinear nodes"
                )
            return
        found = calibration.clips(graph, table)
        self._clips = {name: clip for name, clip in found.items() if clip}
        if not self._clips:
            raise Error(
                "The calibration table has no range for the input of any layer with weights; is it this model's?"
            )
        if missing := [name for name in found if name not in self._clips]:
            self._log.warning(
                f"The layers that give {_some(missing)} stay in fp16: their inputs have no calibrated range"
            )

    def _report(self, left: Mapping[OrtNode, str]) -> None:
        names = defaultdict(list)
        for node, reason in left.items():
            names[node.proto.op_type, reason].append(node.proto.name)
        for (op_type, reason), found in names.items():
            self._log.warning(f"Left {op_type} {_some(found)} to ONNX Runtime: {reason}")


def _some(names: Sequence[str]) -> str:
    more = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
    return ", ".join(map(repr, names[:_NAMES_SHOWN])) + more


def _dtype(graph: OrtGraph, name: str) -> DType:
    return dtype_of(graph.values[name].type.tensor_type.elem_type, name)


def _given_ranges(graph: OrtGraph, options: Options) -> list[Ranges]:
    """A profile may name any tensor, since the inputs of a partition need not be the model's."""
    if not options.profiles:
        return []
    names = list(options.profiles[0])
    for name in names:
        if name not in graph.values:
            raise unknown_name("input", name, graph.inputs)
    model = graph.model([], names, names)
    for profile in options.profiles:
        limits(model, profile, {})  # refuses one that contradicts the model
    return [ranges_of(model, profile) for profile in options.profiles]


def _check_interface(engine: Engine, graph: OrtGraph, inputs: Sequence[str], outputs: Sequence[str]) -> None:
    described = engine.describe()
    takes, gives = ({(tensor["name"], tensor["dtype"]) for tensor in described[side]} for side in ("inputs", "outputs"))
    reads, writes = ({(name, _dtype(graph, name).name) for name in names} for names in (inputs, outputs))
    if reads != takes or not writes <= gives:
        raise Error(
            f"Node {graph.nodes[0].proto.name!r} reads {sorted(reads)} and writes {sorted(writes)}, but its plan takes "
            f"{sorted(takes)} and gives {sorted(gives)}; write the EPContext model again"
        )


def _dump(model: Model) -> Path:
    folder = Path(f"hotroute_subgraph_{model.fingerprint[:16]}").absolute()
    folder.mkdir(exist_ok=True)
    with replace_atomically(folder / "weights.bin") as file:
        file.writelines(chunk.data for chunk in model.source.weights)
    with replace_atomically(folder / "model.onnx") as file:
        file.write(model.source.graph)
    return folder
