"""What a benchmark run records, and the rules that turn it into ratios."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

TEN = (
    "resnet50-b1", "resnet50-b32", "efficientnet_b0-b1", "convnext_tiny-b8", "vit_b16-b8",
    "bert_base-b1", "bert_base-b32", "gpt2-b1", "whisper_base_encoder-b1", "smollm2_135m-b1",
)  # fmt: skip
WIDE = (
    "llama_1b_step-b1", "smollm2_360m_step-b16", "qwen_05b_prefill-b1", "bert_large-b16", "dinov2_base-b4",
    "sd15_unet-b2", "sd15_vae-b1", "detector-b1", "detector-b16", "crnn-b8",
)  # fmt: skip
"""Heavier and odder models, with a mean of their own."""
EXTRA = ("unet-b3", "deit_small-b5")
"""Other architectures at odd sizes. They show whether the ratio generalises, and stay out of the mean."""
SURVEY = (
    "swin_tiny-b16", "mobilenet_v2-b32", "regnet_y-b16", "convnext_v2-b8", "mobilevit-b16", "segformer_b0-b4",
    "depth_anything-b2", "wav2vec2-b4", "hifigan-b2", "t5_encoder-b16", "deberta-b8", "modernbert-b2",
    "mistral_window-b2", "mistral_padded-b2",
)  # fmt: skip
"""Architectures with layers that no other workload has, in which to look for launches far above their floor."""

WAYS = ("eager", "graph", "compile", "max-autotune")
NEGLIGIBLE_LOSS = 2e-6
FLOPS_PER_MS = 798e9
BYTES_PER_MS = {"H100": 3.0e9, "H200": 4.3e9}
"""What these GPUs reach in practice, for a workload's floor."""


@dataclass
class Timing:
    """One way of running a workload. `loss` is 1 - cosine against float32, or None if that is not finite."""

    ms: float
    loss: float | None
    launches: int | None = None
    build_s: float | None = None
    build_cpu_s: float | None = None


@dataclass
class Row:
    """One workload. What could not be measured is None, with the reason in `errors` under the stage's name."""

    workload: str
    peers: dict[str, Timing] = field(default_factory=dict)
    ours: Timing | None = None
    floor_ms: float | None = None
    """The longer of its arithmetic, and of reading its float16 weights once."""
    cold_build_s: float | None = None
    shared_cache_build_s: float | None = None
    warm_build_s: float | None = None
    build_peak_bytes: int | None = None
    weight_bytes: int | None = None
    arena_bytes: int | None = None
    live_bytes: int | None = None
    enqueue_us: float | None = None
    first_result_s: float | None = None
    errors: dict[str, str] = field(default_factory=dict)

    @property
    def best(self) -> Timing | None:
        return min(self.peers.values(), key=lambda timing: timing.ms, default=None)

    @property
    def accurate(self) -> bool:
        """Whether our loss is negligible, or at most twice that of the fastest PyTorch way."""
        if self.ours is None or self.ours.loss is None:
            return False
        allowed = 2 * self.best.loss if self.best and self.best.loss else 0
        return self.ours.loss < NEGLIGIBLE_LOSS or self.ours.loss <= allowed

    def ratio(self, peer: Timing | None) -> float | None:
        """How many times faster than `peer` we ran. An inaccurate answer has no ratio."""
        return peer.ms / self.ours.ms if peer and self.ours and self.accurate else None


@dataclass
class Results:
    """One command's measurements. `machine` names the device and the library versions."""

    command: str
    machine: dict[str, str]
    rows: list[Row]

    def write(self, path: Path) -> None:
        write_json(path, asdict(self))

    @classmethod
    def read(cls, path: Path) -> Results:
        data = json.loads(path.read_text())
        rows = [Row(**row | _timings(row)) for row in data["rows"]]
        return cls(data["command"], data["machine"], rows)


def _timings(row: dict[str, Any]) -> dict[str, Any]:
    peers = {way: Timing(**timing) for way, timing in row["peers"].items()}
    return {"peers": peers, "ours": row["ours"] and Timing(**row["ours"])}


def write_json(path: Path, data: object) -> None:
    """A run that is killed part-way leaves the last complete version."""
    partial = path.with_suffix(".partial")
    partial.write_text(json.dumps(data, indent=1) + "\n")
    partial.replace(path)
