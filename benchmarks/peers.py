"""PyTorch's fastest ways to run a workload.

On a GPU every way runs in float16, with frozen weights and the inputs already on the device, and convolutional
networks are channels-last. All but `eager` are replayed from one CUDA graph.
"""

import time
from dataclasses import dataclass
from functools import partial

import torch
import torch._inductor.config
from torch.utils.flop_counter import FlopCounterMode
from transformers import masking_utils

from benchmarks.networks import Decoder
from benchmarks.timing import Run
from benchmarks.workloads import Inputs


@dataclass(frozen=True)
class Built:
    """`run` fills `output`. `call` keeps alive the weights and inputs that a captured graph points to."""

    run: Run
    output: torch.Tensor
    call: Run
    build_s: float
    build_cpu_s: float


class Peer:
    """A workload on the device, and its float32 answer. It converts `model` in place."""

    def __init__(self, model: torch.nn.Module, inputs: Inputs, device: str) -> None:
        torch.backends.cudnn.allow_tf32 = False
        torch.backends.cudnn.benchmark = True
        torch._inductor.config.freezing = True
        args = [value.to(device) for value in inputs.values()]
        args = model.for_pytorch(args) if isinstance(model, Decoder) else args
        with FlopCounterMode(display=False) as counter:
            self.reference: torch.Tensor = model.to(device)(*args)
        self.flops, self.weight_bytes = counter.get_total_flops(), 2 * sum(p.numel() for p in model.parameters())
        if "attention_mask" not in inputs:
            _skip_needless_masks()
        if device == "cuda":
            model.half()
            args = [a.half() if a.is_floating_point() else a for a in args]
        if sum(isinstance(m, torch.nn.Conv2d) for m in model.modules()) > 1:
            model.to(memory_format=torch.channels_last)
            args = [a.contiguous(memory_format=torch.channels_last) if a.ndim == 4 else a for a in args]
        self._model, self._args, self._device = model, args, device

    def build(self, way: str) -> Built:
        began, used, forward = time.monotonic(), time.process_time(), self._model
        if way in ("compile", "max-autotune"):
            forward = torch.compile(forward, mode="max-autotune-no-cudagraphs" if way == "max-autotune" else None)
        run = call = partial(forward, *self._args)
        for _ in range(3):
            output = call()
        if way != "eager" and self._device == "cuda":
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph):
                output = call()
            run = graph.replay
        return Built(run, output, call, time.monotonic() - began, time.process_time() - used)


def _skip_needless_masks() -> None:
    """Under tracing, transformers builds masks even without padding, which costs PyTorch its fast attention."""
    masking_utils._ignore_causal_mask_sdpa = lambda *_, **__: True
    masking_utils._ignore_bidirectional_mask_sdpa = lambda *_, **__: True
    masking_utils.find_packed_sequence_indices = lambda *_: None
