"""Builds an engine for one call of a captured graph, and runs it on tensors."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from typing import Any

import onnx
import torch

from hotroute.api import build
from hotroute.core.errors import Error, Unsupported
from hotroute.core.files import scratch_folder
from hotroute.core.options import Profile
from hotroute.torch.captured import Captured, Range, Specialized, memory_order
from hotroute.torch.export import export, input_names
from hotroute.torch.options import BackendOptions
from hotroute.torch.tensors import as_array

_ANY_SIZE = 2**31 - 1


class TensorRunner:
    """One engine and its context. The tensors at `inputs` are its inputs, and all other arguments are built in."""

    def __init__(
        self, captured: Captured, arguments: Sequence[Any], inputs: list[int], device: str, options: BackendOptions
    ) -> None:
        self._inputs = dict(zip(input_names(len(inputs)), inputs, strict=True))
        with scratch_folder() as folder:
            tensors, dynamic = [arguments[i] for i in inputs], list(map(captured.dynamic_axes, inputs))
            path, self._assumptions = export(Specialized(captured, arguments, inputs), tensors, dynamic, device, folder)
            self._ranges = self._choose_ranges(onnx.load(path, load_external_data=False), captured, arguments, device)
            profile = self._profile(arguments)
            engine = build(path, device, options.precision, None, options.route, profile, options.strict)
        self._results = [x for x in captured.results if torch.is_tensor(x)]
        self._orders = list(map(memory_order, self._results))
        self._outputs = {output["name"]: f"torch.{output['dtype']}" for output in engine.describe()["outputs"]}
        if list(self._outputs.values()) != [str(x.dtype) for x in self._results]:
            raise Unsupported("its ONNX form has other result types, as it may under autocast")
        self._context, self._lock = engine.context(), threading.Lock()
        self._frozen, self._has_run = options.frozen, False

    def admits(self, arguments: Sequence[Any]) -> bool:
        return self.covers(arguments) and self._assumptions.hold([arguments[i] for i in self._inputs.values()])

    def covers(self, arguments: Sequence[Any]) -> bool:
        """Whether the sizes are in its ranges, though its export may not suit them."""
        return all(low <= arguments[i].shape[axis] <= high for (i, axis), (low, _, high) in self._ranges.items())

    def __call__(self, arguments: Sequence[Any], shapes: Sequence[tuple[int, ...]]) -> list[torch.Tensor]:
        device = self._results[0].device
        outputs = [torch.empty(s, dtype=x.dtype, device=device) for s, x in zip(shapes, self._results, strict=True)]
        tensors = {name: arguments[i].detach().to(device).contiguous() for name, i in self._inputs.items()}
        tensors.update(zip(self._outputs, outputs, strict=True))
        with self._lock:
            for name, tensor in tensors.items():
                self._context.bind(name, _DeviceView(tensor) if tensor.is_cuda else as_array(tensor))
            self._run(device)
        return [_in_layout(output, order) for output, order in zip(outputs, self._orders, strict=True)]

    def check_earlier_calls(self) -> None:
        """A frozen or captured call does not wait for the GPU, so its fault surfaces later, as CUDA's own errors do."""
        try:
            self._context.check(wait=False)
        except Error as fault:
            raise Error(f"An earlier call of this graph gave wrong results: {fault}") from fault

    def _run(self, device: Any) -> None:
        on_gpu = device.type == "cuda"
        stream, capturing = _current_stream(device) if on_gpu else (0, False)
        self._context.enqueue(stream)
        if not (on_gpu and self._has_run and (self._frozen or capturing)):
            self._context.check()
        self._has_run = True

    def _choose_ranges(
        self, model: onnx.ModelProto, captured: Captured, arguments: Sequence[Any], device: str
    ) -> dict[tuple[int, int], Range]:
        """For each dynamic axis. The exporter may have fixed one, and those that it names alike share a range."""
        ranges, named = {}, dict[str, Range]()
        for declared in model.graph.input:
            position = self._inputs[declared.name]
            for axis in captured.dynamic_axes(position):
                size, name = arguments[position].shape[axis], declared.type.tensor_type.shape.dim[axis].dim_param
                low, _, high = captured.range_for(position, axis, size)
                chosen = (low, size, _ANY_SIZE if device == "cpu" else high)
                ranges[position, axis] = named.setdefault(name, chosen) if name else (size, size, size)
        return ranges

    def _profile(self, arguments: Sequence[Any]) -> Profile:
        def ranges(i: int) -> list[Range]:
            return [self._ranges.get((i, axis), (size, size, size)) for axis, size in enumerate(arguments[i].shape)]

        return {name: list(zip(*ranges(i), strict=True)) for name, i in self._inputs.items() if arguments[i].ndim}


def _current_stream(device: Any) -> tuple[int, bool]:
    """Its handle, and whether it is being captured."""
    with torch.cuda.device(device):
        return torch.cuda.current_stream(device).cuda_stream, torch.cuda.is_current_stream_capturing()


def _in_layout(tensor: torch.Tensor, order: list[int] | None) -> torch.Tensor:
    """Code after the graph may rely on the strides that PyTorch would have given."""
    if order is None:
        return tensor
    return torch.empty_permuted(tensor.shape, order, dtype=tensor.dtype, device=tensor.device).copy_(tensor)


class _DeviceView:
    """A CUDA tensor's own interface has no bfloat16, and a context would keep the tensor's memory until the next call.

    Like any operator's, this memory may be freed as soon as the run is enqueued: PyTorch reuses it in stream order.
    """

    def __init__(self, tensor: torch.Tensor) -> None:
        dtype, shape = str(tensor.dtype).removeprefix("torch."), tuple(tensor.shape)
        self.__cuda_array_interface__ = {"data": (tensor.data_ptr(), False), "shape": shape, "typestr": dtype}
