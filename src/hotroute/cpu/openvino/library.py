"""The OpenVINO package. Nothing else imports it, so that its telemetry is always blocked first."""

import functools
import importlib
import importlib.util
import os
import re
import sys
from pathlib import Path
from typing import Any

from hotroute.core.errors import Error
from hotroute.core.files import scratch_folder
from hotroute.core.tensors import raw_bytes
from hotroute.model import Model
from hotroute.model.ort.forks import ForkSafe
from hotroute.model.ort.stated import without_stated_shapes
from hotroute.model.weights import reference_to


def is_installed() -> bool:
    return importlib.util.find_spec("openvino") is not None


def has_bf16() -> bool:
    """Whether the processor has bfloat16 instructions. Without them, OpenVINO ignores a request or emulates it."""
    return "BF16" in core().get_property("CPU", "OPTIMIZATION_CAPABILITIES")


def version() -> str:
    return str(core().get_versions("CPU")["CPU"].build_number)


def is_forked() -> bool:
    """Whether OpenVINO was started by an ancestor of this process, so that its threads are missing."""
    return _first_pid() != os.getpid()


@functools.cache
def _first_pid() -> int:
    return os.getpid()


def core() -> Any:
    return _core().get()


@functools.cache
def _core() -> ForkSafe[Any]:
    if not is_installed():
        raise Error("bf16 and -provider=openvino need OpenVINO; install it with `pip install 'hotroute[openvino]'`")
    # Importing OpenVINO hands an event to this package. If that cannot be imported, it uses a stub of its own.
    sys.modules.setdefault("openvino_telemetry", None)  # type: ignore[arg-type]
    _first_pid()
    return ForkSafe(importlib.import_module("openvino").Core)


def read(model: Model) -> Any:
    """OpenVINO takes ONNX weights only from a protobuf, which holds 2 GB, or from files, which it maps."""
    proto = without_stated_shapes(model).proto  # A copy.
    with scratch_folder() as folder:
        with Path(folder, "weights").open("wb") as file:
            for tensor in proto.graph.initializer:
                if (array := model.weights.get(tensor.name)) is not None:
                    file.write(bytes(-file.tell() % 64))
                    tensor.CopyFrom(reference_to(tensor.name, array, "weights", file.tell()))
                    file.write(raw_bytes(array).data)
        (path := Path(folder, "model.onnx")).write_bytes(proto.SerializeToString())
        return core().read_model(path)


def reason(error: Exception) -> str:
    """OpenVINO's message on one line, without its C++ source locations."""
    return " ".join(re.sub(r"(?:Exception from|Check '.*' failed at) \S+:\d+:", "", str(error)).split())
