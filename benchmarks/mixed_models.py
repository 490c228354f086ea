"""Models with more than dense layers: sizes that depend on data, sorts, recurrent layers and integer arithmetic."""

import shutil
import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

Shapes = dict[str, Any]

_SUPPRESSION = """
tail () => (float[found, 4] kept_boxes, float[found] kept_scores)
<int64[2] parts = {4, 80}, int64[1] second = {1}, int64[1] most = {100}, float overlap = {0.5}, float least = {0.25},
 int64 zero = {0}, int64 two = {2}> {
    sides, classes = Split<axis=1>(output, parts)
    distances = Transpose<perm=[0, 2, 1]>(sides)  offsets = Mul(distances, steps)  corners = Add(centres, offsets)
    best = ReduceMax(classes, second)
    chosen = NonMaxSuppression(corners, best, most, overlap, least)  kept = Gather<axis=1>(chosen, two)
    all_boxes = Gather(corners, zero)  kept_boxes = Gather(all_boxes, kept)
    one_image = Gather(best, zero)  all_scores = Gather(one_image, zero)  kept_scores = Gather(all_scores, kept)
}
"""


@dataclass(frozen=True)
class Case:
    write: Callable[[Path], None]
    feed: dict[str, np.ndarray]
    profile: Shapes = field(default_factory=dict)
    bounds: Shapes = field(default_factory=dict)
    """The shapes of outputs whose sizes depend on data."""


def download(repository: str, file: str, path: Path) -> None:
    from huggingface_hub import hf_hub_download

    shutil.copyfile(hf_hub_download(repository, file), path)


def picture(side: int) -> np.ndarray:
    return np.random.default_rng(0).standard_normal((1, 3, side, side), np.float32)


def seeded_rt_detr(pixels: Any, **settings: int) -> Any:
    """Call it without gradients. Norms fitted to the picture keep the scores apart, so that TopK meets no near ties."""
    import torch
    import transformers as hf

    torch.manual_seed(0)
    widths = [64, 128, 256, 512]
    backbone = hf.RTDetrResNetConfig(depths=[2] * 4, hidden_sizes=widths, layer_type="basic", out_indices=[2, 3, 4])
    config = hf.RTDetrConfig(backbone_config=backbone, encoder_in_channels=widths[1:], decoder_layers=3, **settings)
    model = hf.RTDetrForObjectDetection(config).eval()
    for weight in model.parameters():
        if weight.dim() > 1:
            weight.normal_(0, weight[0].numel() ** -0.5)

    def fit(norm: Any, inputs: Any) -> None:
        norm.running_mean.copy_(inputs[0].mean((0, 2, 3)))
        norm.running_var.copy_(inputs[0].var((0, 2, 3)) + 0.1)

    hooks = [module.register_forward_pre_hook(fit) for module in model.modules() if hasattr(module, "running_var")]
    model(pixels)
    for hook in hooks:
        hook.remove()
    return model


def rt_detr(path: Path) -> None:
    import torch

    torch.set_grad_enabled(False)
    model = seeded_rt_detr(pixels := torch.from_numpy(picture(640)), num_labels=80)
    model.register_forward_hook(lambda _module, _inputs, outputs: (outputs.logits, outputs.pred_boxes))
    torch.onnx.export(model, (pixels,), path, input_names=["pixel_values"], dynamo=True, verbose=False)


def detector_with_nms(path: Path) -> None:
    """The benchmark's seeded detector, with the suppression of its 8,400 boxes. It returns at most 100."""
    import onnx

    from benchmarks.workloads import export

    export("detector-b1", folder := Path(tempfile.mkdtemp(dir=path.parent)))
    model, tail = onnx.load(folder / "detector-b1.onnx"), onnx.parser.parse_graph(_SUPPRESSION)
    shutil.rmtree(folder)
    cells = [(x + 0.5, y + 0.5, step) for step in (8, 16, 32) for y, x in np.ndindex(640 // step, 640 // step)]
    centres, steps = np.split(np.array(cells, np.float32), [2], axis=1)
    tables = {"centres": np.tile(centres * steps, 2), "steps": steps * np.array([-1, -1, 1, 1], np.float32)}
    model.graph.initializer.extend([*tail.initializer, *map(onnx.numpy_helper.from_array, tables.values(), tables)])
    model.graph.node.extend(tail.node)
    del model.graph.output[:]
    model.graph.output.extend(tail.output)
    onnx.save(model, path)


def ids(low: int, high: int, *shape: int) -> np.ndarray:
    return np.random.default_rng(0).integers(low, high, shape)


_PIPER_HELLO = [20, 0, 59, 0, 24, 0, 120, 0, 27, 0, 100, 0, 3, 0]
_KOKORO_HELLO = [50, 83, 54, 156, 57, 135, 16]
CASES = {
    "piper": Case(
        partial(download, "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"),
        {
            "input": np.array([[1, 0, *_PIPER_HELLO * 8, 2]]),
            "input_lengths": np.array([115]),
            "scales": np.array([0, 1, 0], np.float32),
        },
        {"input": ((1, 1), (1, 128), (1, 512))},
        {"output": [(1, 1, 1, 256 * frames) for frames in (1, 256, 2048)]},
    ),
    "kokoro": Case(
        partial(download, "onnx-community/Kokoro-82M-v1.0-ONNX", "onnx/model.onnx"),
        {
            "input_ids": np.array([[0, *_KOKORO_HELLO * 8, 0]]),
            "style": np.zeros((1, 256), np.float32),
            "speed": np.ones(1, np.float32),
        },
        {"input_ids": ((1, 3), (1, 64), (1, 512))},
        {"waveform": ((1, 600), (1, 96000), (1, 720000))},
    ),
    "detector_with_nms": Case(detector_with_nms, {"pixel_values": picture(640)}),
    "rt_detr": Case(rt_detr, {"pixel_values": picture(640)}),
    "minilm_quantized": Case(
        partial(download, "Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx"),
        {
            "input_ids": ids(1000, 9000, 8, 128),
            "attention_mask": np.ones((8, 128), np.int64),
            "token_type_ids": np.zeros((8, 128), np.int64),
        },
        dict.fromkeys(("input_ids", "attention_mask", "token_type_ids"), ((1, 1), (8, 128), (32, 256))),
    ),
}
