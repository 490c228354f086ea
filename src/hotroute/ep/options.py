"""Reads a session's settings: the TensorRT provider's options under their own names, and our own."""

import difflib
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from hotroute.backends import knob_set, parse_device, resolve_device
from hotroute.core.errors import Error
from hotroute.core.knobs import Route
from hotroute.core.layer_rules import LAYERS
from hotroute.core.options import BuildOptions, Profile
from hotroute.core.text import parse_shape
from hotroute.ep.calibration import read_table
from hotroute.ep.context import GPU_PROVIDER_NAME, PROVIDER_NAME, ContextOptions
from hotroute.ep.journals import journal_route
from hotroute.model import Model
from hotroute.plugins import load_library
from hotroute.trt import routes

_SWITCH = {"1": True, "true": True, "0": False, "false": False}
_OTHER_SOURCES = ("CUBLAS", "CUDNN", "EDGE_MASK_CONVOLUTIONS", "JIT_CONVOLUTIONS")
_PER_THREAD_STREAM = 2
_NORM_OPERATORS = frozenset(
    {
        "LayerNormalization",
        "RMSNormalization",
        "SimplifiedLayerNormalization",
        "SkipLayerNormalization",
        "CustomSkipLayerNormPluginDynamic",
        "Pow",
        "ReduceMean",
    }
)


@dataclass(frozen=True)
class Options:
    device: str
    """`cuda:N`, `cpu` or `sim`."""
    device_is_auto: bool
    route: Route
    profiles: tuple[Profile, ...]
    attempts: int
    fewest_nodes: int
    excluded: frozenset[str]
    workspace: int
    """The most bytes of working memory, or 0 for no limit."""
    engine_cache: Path | None
    engine_prefix: str
    timing_cache: Path | None
    cuda_graphs: bool
    sequential: bool
    detailed_log: bool
    dump_subgraphs: bool
    shared_memory: bool
    any_gpu: bool
    """Whether a plan for another architecture is built again."""
    wide_norms: bool
    """Whether the tensors into and out of a norm are stored in float32. Its arithmetic always is."""
    stripped: bool
    """Whether the plans that are written leave out their weights."""
    context: ContextOptions
    table: Mapping[str, float]
    """The calibrated range of each tensor."""
    clips: Mapping[str, float] = field(default_factory=dict)
    """For one partition: where each layer clips its input, by the node's name."""

    def route_for(self, model: Model) -> Route:
        """A rule that matches nothing is an error, so each partition gets only those for the norms that it has."""
        narrow = self.device != "cpu" and self.route.settings.get("precision", "fp32") not in ("fp32", "tf32")
        found = sorted(_NORM_OPERATORS.intersection(node.op_type for node in model.proto.graph.node))
        if not (self.wide_norms and narrow and found):
            return self.route
        rules = [*(f"op={name}:fp32" for name in found), self.route[LAYERS]]
        return self.route.set(LAYERS, ",".join(filter(None, rules)))

    @property
    def int8_on_gpu(self) -> bool:
        return _is_int8_on_gpu(self.device, self.route)


def read_options(settings: Mapping[str, str], gpu: int | None, model_path: str) -> Options:
    """`settings` are all of the session's configuration entries. Its tensors are on `gpu`, or with None on the host."""
    given = _own(settings, PROVIDER_NAME if gpu is None else GPU_PROVIDER_NAME)
    _refuse_dla(given)
    _load_plugins(given)
    given.text("hotroute_python")  # The library has acted on it.
    _check_stream(given, gpu)
    asked = _device(given) if gpu is None else _own_gpu(given, gpu)
    device = resolve_device(asked)
    cache_folder = Path(given.text("trt_engine_cache_path")).absolute()
    timing_folder = (cache_folder if not (path := given.text("trt_timing_cache_path")) else Path(path)).absolute()
    route = _route(given, device, model_path)
    options = Options(
        device=device,
        device_is_auto=asked == "auto",
        route=route,
        profiles=BuildOptions(device, profile=_profiles(given)).profiles,
        attempts=given.integer("trt_max_partition_iterations", 1000, least=1),
        fewest_nodes=given.integer("trt_min_subgraph_size", 1, least=1),
        excluded=frozenset(given.items("trt_op_types_to_exclude")),
        workspace=given.integer("trt_max_workspace_size", 0),
        engine_cache=cache_folder if given.switch("trt_engine_cache_enable") else None,
        engine_prefix=given.text("trt_engine_cache_prefix") or "hotroute",
        timing_cache=timing_folder / "timings.jsonl" if given.switch("trt_timing_cache_enable") else None,
        cuda_graphs=given.switch("trt_cuda_graph_enable", default=device != "cpu"),
        sequential=given.switch("trt_force_sequential_engine_build"),
        detailed_log=given.switch("trt_detailed_build_log"),
        dump_subgraphs=given.switch("trt_dump_subgraphs"),
        shared_memory=given.switch("trt_context_memory_sharing_enable"),
        any_gpu=given.switch("trt_engine_hw_compatible"),
        wide_norms=given.switch("trt_layer_norm_fp32_fallback"),
        stripped=given.switch("trt_weight_stripped_engine_enable"),
        context=_context(given, _Given(settings)),
        table=_table(given, cache_folder, _is_int8_on_gpu(device, route)),
    )
    given.refuse_unread()
    if "/" in options.engine_prefix:
        raise Error("trt_engine_cache_prefix must not hold a '/'; name the folder with trt_engine_cache_path")
    for_gpus = {
        "trt_max_workspace_size": options.workspace,
        "trt_timing_cache_enable": options.timing_cache,
        "trt_cuda_graph_enable": options.cuda_graphs,
        "trt_context_memory_sharing_enable": options.shared_memory,
        "trt_engine_hw_compatible": options.any_gpu,
        "trt_int8_calibration_table_name": options.table,
    }
    if device == "cpu" and (names := [name for name, value in for_gpus.items() if value]):
        raise Error(f"{names[0]} needs a GPU, and the device is cpu; leave it out")
    return options


def load_plugins(settings: Mapping[str, str]) -> None:
    for provider in (PROVIDER_NAME, GPU_PROVIDER_NAME):
        _load_plugins(_own(settings, provider))


class _Given:
    """Options as text. It notes which are read, so the names that exist are spelled in one place only."""

    def __init__(self, texts: Mapping[str, str]) -> None:
        self._texts = texts
        self._read: set[str] = set()

    def text(self, name: str) -> str:
        self._read.add(name)
        return self._texts.get(name, "").strip()

    def items(self, name: str) -> list[str]:
        return [item.strip() for item in self.text(name).split(",") if item.strip()]

    def switch(self, name: str, default: bool = False) -> bool:
        if (text := self.text(name)) and text.lower() not in _SWITCH:
            raise Error(f"{name} is {text!r}; use 1 or 0, or true or false")
        return _SWITCH.get(text.lower(), default)

    def integer(self, name: str, default: int, least: int = 0, most: int | None = None) -> int:
        if not (text := self.text(name)):
            return default
        if not re.fullmatch(r"-?[0-9]{1,20}", text) or int(text) < least or (most is not None and int(text) > most):
            raise Error(f"{name} is {text!r}; use an integer from {least}{'' if most is None else f' to {most}'}")
        return int(text)

    def refuse_unread(self) -> None:
        for name in sorted(self._texts.keys() - self._read):
            close = difflib.get_close_matches(name, self._read, n=1, cutoff=0.8)
            hint = f"did you mean {close[0]}?" if close else "docs/reference/onnxruntime.md lists them"
            raise Error(f"The provider has no option {name!r}; {hint}")


def _own(settings: Mapping[str, str], provider: str) -> _Given:
    prefix = f"ep.{provider.lower()}."
    return _Given({key.removeprefix(prefix): text for key, text in settings.items() if key.startswith(prefix)})


def _load_plugins(given: _Given) -> None:
    for library in given.text("trt_extra_plugin_lib_paths").split(";"):
        if library.strip():
            load_library(library.strip())


def _refuse_dla(given: _Given) -> None:
    for name in ("trt_dla_enable", "trt_dla_core"):
        if _SWITCH.get(given.text(name).lower() or "0", True):
            raise Error(f"{name} is not available: kernels are compiled for GPUs, not for the DLA")


def _device(given: _Given) -> str:
    name = given.text("hotroute_device").lower() or "auto"
    device, ordinal = parse_device(name), given.integer("device_id", 0, most=9999)
    if not ordinal:
        return device
    if name not in ("auto", "cuda", f"cuda:{ordinal}"):
        raise Error(f"device_id is {ordinal}, but hotroute_device is {name}; leave out one of them")
    return f"cuda:{ordinal}"


def _own_gpu(given: _Given, gpu: int) -> str:
    """The provider's device has settled it, and the options may only agree."""
    name, ordinal = given.text("hotroute_device").lower(), given.integer("device_id", gpu)
    if ordinal != gpu:
        raise Error(f"device_id is {ordinal}, but the provider was added for GPU {gpu}; add it for that GPU's device")
    if name not in ("", "auto", "cuda", f"cuda:{gpu}"):
        raise Error(f"hotroute_device is {name}, but {GPU_PROVIDER_NAME} was added for cuda:{gpu}; leave it out")
    return f"cuda:{gpu}"


def _check_stream(given: _Given, gpu: int | None) -> None:
    """The library has acted on the handle, if it is a number."""
    handle, promised = given.text("user_compute_stream"), given.switch("has_user_compute_stream")
    if (handle or promised) and gpu is None:
        raise Error(f"user_compute_stream needs tensors that stay on the GPU; add the provider {GPU_PROVIDER_NAME}")
    if (handle or promised) and not re.fullmatch(r"[0-9]{1,19}", handle):
        raise Error(f"user_compute_stream is {handle!r}; give a CUDA stream's handle as a decimal number")
    if handle and int(handle) == _PER_THREAD_STREAM:
        raise Error("user_compute_stream is CUDA's per-thread stream, and a session needs one stream for all threads")


def _is_int8_on_gpu(device: str, route: Route) -> bool:
    return device != "cpu" and route.settings.get("precision") == "int8"


def _table(given: _Given, folder: Path, needed: bool) -> Mapping[str, float]:
    """As in TensorRT's provider, it lies in the engine cache's folder, and is read only for int8."""
    name, native = given.text("trt_int8_calibration_table_name"), given.switch("trt_int8_use_native_calibration_table")
    return read_table(folder / name, native) if name and (needed or given.switch("trt_int8_enable")) else {}


def _route(given: _Given, device: str, model_path: str) -> Route:
    """TensorRT's options, then the journal, then `hotroute_route`. A later one wins."""
    precisions = [name for name in ("fp16", "bf16", "int8") if given.switch(f"trt_{name}_enable")]
    if precisions == ["fp16", "bf16"]:
        raise Error("trt_fp16_enable and trt_bf16_enable are both set, and an engine has one precision; keep one")
    terms: dict[str, Route | str] = {f"trt_{name}_enable": routes.PRECISION.route(name) for name in precisions}
    level = given.integer("trt_builder_optimization_level", routes.DEFAULT_LEVEL, most=routes.HIGHEST_LEVEL)
    if level != routes.DEFAULT_LEVEL:
        terms["trt_builder_optimization_level"] = routes.OPTIMIZATION_LEVEL.route(level)
    if given.switch("trt_build_heuristics_enable"):
        terms["trt_build_heuristics_enable"] = routes.OPTIMIZATION_LEVEL.route(0)
    if given.text("trt_sparsity_enable") and (given.switch("trt_sparsity_enable") or device != "cpu"):
        terms["trt_sparsity_enable"] = routes.SPARSE_WEIGHTS.route(given.switch("trt_sparsity_enable"))
    if given.switch("trt_force_timing_cache"):
        terms["trt_force_timing_cache"] = routes.IGNORE_TIMING_MISMATCH.route(True)
    if (streams := given.integer("trt_auxiliary_streams", 0, least=-1)) > 0:
        terms["trt_auxiliary_streams"] = routes.AUXILIARY_STREAMS.route(streams)
    for source in given.items("trt_tactic_sources"):
        if source.upper() in ("+CUBLAS_LT", "-CUBLAS_LT"):
            terms["trt_tactic_sources"] = routes.CUBLAS_LT.route(source[0] == "+")
        elif source[0] != "-" or source[1:].upper() not in _OTHER_SOURCES:
            raise Error(f"trt_tactic_sources has {source!r}, but the only library in use is +CUBLAS_LT or -CUBLAS_LT")
    if journal := given.text("hotroute_journal"):
        has_table = bool(given.text("trt_int8_calibration_table_name"))
        terms["hotroute_journal"] = journal_route(journal, model_path, device, has_table)
    terms["hotroute_route"] = given.text("hotroute_route")

    route = Route()
    for name, text in terms.items():
        try:
            route |= knob_set(device).parse(str(text))
        except Error as error:
            raise Error(f"{name} asks for {text}, which {device} does not offer. {error}") from None
    return route


def _profiles(given: _Given) -> list[Profile]:
    """The nth time that the lists name an input belongs to the nth profile."""
    lists = [_shapes(given, f"trt_profile_{which}_shapes") for which in ("min", "opt", "max")]
    counts = [{name: len(shapes) for name, shapes in found.items()} for found in lists]
    if counts[0] != counts[1] or counts[0] != counts[2] or len(set(counts[0].values())) > 1:
        raise Error("trt_profile_min_shapes, _opt_shapes and _max_shapes must name the same inputs, equally often")
    return [
        {name: [found[name][number] for found in lists] for name in counts[0]}
        for number in range(max(counts[0].values(), default=0))
    ]


def _shapes(given: _Given, option: str) -> dict[str, list[tuple[int, ...]]]:
    shapes: dict[str, list[tuple[int, ...]]] = {}
    for entry in given.items(option):
        name, _, text = entry.rpartition(":")
        if not name or (shape := parse_shape(text)) is None:
            raise Error(f"Cannot read {entry!r} in {option}; write it like input_ids:1x128,attention_mask:1x128")
        shapes.setdefault(name, []).append(shape)
    return shapes


def _context(given: _Given, session: _Given) -> ContextOptions:
    """ONNX Runtime's own settings outrank the TensorRT provider's."""
    dump, path = given.switch("trt_dump_ep_context_model"), given.text("trt_ep_context_file_path")
    by_ort = session.switch("ep.context_enable")
    path = session.text("ep.context_file_path") or ("" if by_ort else path)
    return ContextOptions(
        written_by_ort=by_ort,
        written_by_us=dump and not session.text("ep.context_enable"),
        path=Path(path).absolute() if path else None,
        embed=session.switch("ep.context_embed_mode", default=given.switch("trt_ep_context_embed_mode")),
        source_folder=Path(given.text("trt_onnx_model_folder_path")),
    )
