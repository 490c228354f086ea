"""EPContext nodes, which stand for a built engine in an ONNX model. They hold its plan, or name a file that does."""

import hashlib
import io
import os
import re
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError  # type: ignore[import-untyped, unused-ignore]
from onnx import helper

from hotroute.api import save_stripped
from hotroute.core.engine import Engine
from hotroute.core.errors import Error
from hotroute.core.files import replace_atomically, require_replaceable, scratch_folder
from hotroute.core.state import require_stateless
from hotroute.plan.archive import Archive, begins_with
from hotroute.plan.file import OtherPlan, Plan, read_plan

PROVIDER_NAME = "HotrouteExecutionProvider"
GPU_PROVIDER_NAME = "HotrouteCudaExecutionProvider"
"""Its tensors are in a GPU's memory. Both providers read and write the same EPContext nodes."""

_DOMAIN = "com.microsoft"
_DIGEST = "plan_digest="
"""Starts the `notes` of a node whose plan is a file."""
_LARGEST_MODEL = 2**31
_LARGEST_EMBEDDED = _LARGEST_MODEL - 2**20


@dataclass(frozen=True)
class ContextOptions:
    written_by_ort: bool
    written_by_us: bool
    path: Path | None
    embed: bool
    source_folder: Path
    """Where the model that a stripped plan was built from is, starting at the EPContext model's folder."""

    def destination(self, source: Path | None) -> Path:
        """Where the EPContext model of the model at `source` goes."""
        if self.path and self.path.suffix and not self.path.is_dir():
            return self.path
        if source is None:
            raise Error("The model was loaded from memory; name the EPContext model's file with ep.context_file_path")
        return (self.path or source.parent) / f"{source.stem}_ctx.onnx"

    def folder(self, source: Path | None) -> Path | None:
        """Where the plans of the EPContext model at `source` are."""
        if source is not None:
            return source.absolute().parent
        return self.path and (self.path if self.path.is_dir() else self.path.parent)


def save_context_model(engine: Engine, path: str | os.PathLike[str], embed: bool = False, source: bool = True) -> None:
    """Writes an ONNX model that runs `engine` through the execution provider, with nothing left to build.

    The plan goes into a file beside the model, or with `embed` into the model, which must then be under 2 GB. Without
    its `source` it is lean.
    """
    if not isinstance(engine, Engine):
        raise Error(f"Expected an engine, such as hotroute.load(plan) or result.engine, not {type(engine).__name__}")
    require_stateless(described := engine.describe(), "the execution provider")
    inputs = [_value(tensor["name"], tensor["dtype"], tensor["shape"]) for tensor in described["inputs"]]
    outputs = [_value(tensor["name"], tensor["dtype"], tensor["shape"]) for tensor in described["outputs"]]
    write_model(engine, Path(path), embed, inputs, outputs, source=source)


def write_model(
    engine: Engine,
    path: Path,
    embed: bool,
    inputs: Sequence[onnx.ValueInfoProto],
    outputs: Sequence[onnx.ValueInfoProto],
    weights_in: str | None = None,
    source: bool = True,
) -> None:
    check_destination(path)  # before a plan is written beside it
    described = engine.describe()
    reads, writes = ([tensor["name"] for tensor in described[side]] for side in ("inputs", "outputs"))
    writes = [name for name in writes if name not in reads]
    node = make_node(engine, "engine", reads, writes, None if embed else path, weights_in, source)
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid(_DOMAIN, 1)]
    graph = helper.make_graph([node], path.stem, inputs, outputs)
    with replace_atomically(path) as file:
        file.write(helper.make_model(graph, opset_imports=opsets, ir_version=10).SerializeToString())


def check_destination(path: Path, cure: str = "give the output another name") -> None:
    """An EPContext model replaces only another, or an empty file."""
    require_replaceable(path, cure=cure)
    try:
        if path.exists() and not path.is_file():
            raise Error(f"Cannot write {path}: it is a folder or a device; give the name of a file")
        if path.exists() and path.stat().st_size and not _is_context_model(path):
            raise Error(f"Writing {path} would replace a file that is not an EPContext model; {cure}")
    except OSError as error:
        raise Error(f"Cannot tell whether {path} may be replaced: {error.strerror}; {cure}") from error


def make_node(
    engine: Engine,
    name: str,
    inputs: Sequence[str],
    outputs: Sequence[str],
    model: Path | None,
    weights_in: str | None,
    source: bool = True,
) -> onnx.NodeProto:
    """With `model`, the plan is saved beside that file, under a name that no other plan has.

    With `weights_in`, the name of the ONNX file that has them, the plan is stripped of its weights.
    """
    folder = model and model.absolute().parent
    attributes: dict[str, Any] = {"embed_mode": int(model is None), "main_context": 1}
    try:
        with scratch_folder(folder) as scratch:
            plan = Path(scratch, "plan")
            save_stripped(engine, plan) if weights_in else engine.save(plan, source)
            if model is not None:
                with plan.open("rb") as file:
                    archive = Archive(file, plan.name)
                attributes["notes"] = f"{_DIGEST}{archive.digest} plan_identity={archive.identity}"
                kept = model.with_name(f"{model.stem}_{_content_hash(plan)}.plan")
                payload = os.fsencode(plan.replace(kept).name)
            elif plan.stat().st_size > _LARGEST_EMBEDDED:
                raise Error("The plan is too large to embed in an ONNX model, which holds 2 GB; use embed mode 0")
            else:
                payload = plan.read_bytes()
    except OSError as error:
        raise Error(f"Cannot write a plan in {folder or tempfile.gettempdir()}: {error.strerror}") from error
    attributes["ep_cache_context"] = payload
    if weights_in:
        attributes["onnx_model_filename"] = os.fsencode(weights_in)
    return helper.make_node("EPContext", inputs, outputs, name, domain=_DOMAIN, source=PROVIDER_NAME, **attributes)


def is_context(node: onnx.NodeProto) -> bool:
    return (node.domain, node.op_type) == (_DOMAIN, "EPContext")


def is_ours(node: onnx.NodeProto, folder: Path | None) -> bool:
    """A node that names no source is ours if it leads to a plan."""
    if source := _attribute(node, "source", b""):
        return bool(source == PROVIDER_NAME.encode())
    try:
        plan = find_plan(node, folder)
        with io.BytesIO(plan) if isinstance(plan, bytes) else plan.open("rb") as file:
            return begins_with(file, "manifest.json")
    except (Error, OSError):
        return False


def find_plan(node: onnx.NodeProto, folder: Path | None) -> bytes | Path:
    payload: bytes = _attribute(node, "ep_cache_context", b"")
    if _attribute(node, "embed_mode", 1):
        return payload
    name = os.fsdecode(payload)
    if folder is None:
        raise Error(
            f"Node {node.name!r} keeps its plan in {name!r}, and the model was loaded from memory; "
            "give the model's path as ep.context_file_path"
        )
    if "\0" in name or os.path.isabs(name) or not (folder / name).resolve().is_relative_to(folder.resolve()):
        raise Error(
            f"Node {node.name!r} keeps its plan in {name!r}, which is not a path within the model's folder, {folder}; "
            "keep plans beside the model or below it"
        )
    return folder / name


def open_plan(node: onnx.NodeProto, folder: Path | None) -> Plan:
    """The node's plan. Any other that has taken the place of its file is refused."""
    place, notes = find_plan(node, folder), _attribute(node, "notes", b"").decode(errors="replace")
    if isinstance(place, bytes):
        return read_plan(place)
    with suppress(OtherPlan):
        if notes.startswith(_DIGEST):
            return read_plan(place, digest=notes.removeprefix(_DIGEST).partition(" ")[0])
        plan = read_plan(place)
        # A node of format 1 has no digest. The name of its file holds a hash, which takes a read of all of it to check.
        named = re.fullmatch(r".*_([0-9a-f]{16})\.plan", place.name)
        if not named or named[1] == _content_hash(place):
            return plan
    raise Error(
        f"{place} is not the plan that node {node.name!r} was written with; put that one back, or write a model for "
        "this one with hotroute.ep.save_context_model"
    )


def find_source(node: onnx.NodeProto, options: ContextOptions, model: Path | None) -> Path:
    """The ONNX file that has the weights of the node's stripped plan."""
    name = os.fsdecode(_attribute(node, "onnx_model_filename", b""))
    if not name or "/" in name or "\0" in name:
        raise Error(
            f"Node {node.name!r} holds a stripped plan, and its onnx_model_filename, {name!r}, is no file's name"
        )
    path = (options.folder(model) or Path()) / options.source_folder / name
    if not path.is_file():
        raise Error(f"Node {node.name!r} needs the weights in {path}; give its folder as trt_onnx_model_folder_path")
    return path


def _is_context_model(path: Path) -> bool:
    if path.stat().st_size > _LARGEST_MODEL:
        return False
    try:
        return any(map(is_context, onnx.ModelProto.FromString(path.read_bytes()).graph.node))
    except DecodeError:
        return False


def _content_hash(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:16]


def _attribute(node: onnx.NodeProto, name: str, default: Any) -> Any:
    found = next((each for each in node.attribute if each.name == name), None)
    if found is None:
        return default
    kind, value = (found.STRING, found.s) if isinstance(default, bytes) else (found.INT, found.i)
    if found.type != kind:
        raise Error(f"The attribute {name} of node {node.name!r} has the wrong type; write the EPContext model again")
    return value


def _value(name: str, dtype: str, shape: Sequence[int | str | None] | None) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape)
