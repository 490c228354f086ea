"""Exports the trained models of `benchmarks.trained`, each with real inputs, as one file of under 64 MB.

    python -m benchmarks.trained_models FOLDER [NAME...] --photos PHOTOS

It downloads the weights, and needs torch, onnxscript, transformers, Pillow, SciPy and the espeak-ng program.
"""

import argparse
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
import transformers as hf
from PIL import Image, ImageOps
from scipy.io import wavfile
from scipy.signal import resample_poly

from benchmarks.neighbours import sentences
from benchmarks.trained import WORKLOADS, batch_of, pack
from hotroute.core.tensors import Array

PHOTO_SIDE = 256
SAMPLE_RATE = 16_000


class Deployed(torch.nn.Module):
    """A model with the one output that an application reads."""

    def __init__(self, model: torch.nn.Module, output: Callable[[Any], torch.Tensor]) -> None:
        super().__init__()
        self.model, self.output = model, output

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.output(self.model(x))


def text(repository: str) -> list[Array]:
    """The tokens of two halves of some prose."""
    tokenizer, prose = hf.AutoTokenizer.from_pretrained(repository), sentences()
    halves = (tokenizer(prose[half::2]).input_ids for half in range(2))
    return [np.concatenate(half) for half in halves]


def photos(folder: Path) -> list[Array]:
    """Two thirds of a folder's pictures and the other third, as rows, columns and colours."""
    pictures = (Image.open(path).convert("RGB") for path in sorted(folder.iterdir()))
    fitted = np.stack([ImageOps.fit(picture, (PHOTO_SIDE, PHOTO_SIDE)) for picture in pictures])
    return [np.delete(fitted, np.s_[::3], 0), fitted[::3]]


def speech() -> list[Array]:
    """The spectrograms of two synthetic voices that read different sentences, two minutes each."""
    found = []
    for half, voice in enumerate(("en-us", "en-gb+f3")):
        with tempfile.NamedTemporaryFile(suffix=".wav") as file:
            words = " ".join(sentences()[half:120:2]).encode()
            subprocess.run(["espeak-ng", "-v", voice, "-w", file.name], input=words, check=True)
            rate, sound = wavfile.read(file.name)
        clips = resample_poly(sound / 2**15, SAMPLE_RATE, rate)[: 120 * SAMPLE_RATE].reshape(4, -1)
        features = hf.WhisperFeatureExtractor()(list(clips), sampling_rate=SAMPLE_RATE, return_tensors="np")
        found.append(np.concatenate(features.input_features, axis=1).astype(np.float16))
    return found


def load(name: str, pictures: Path) -> tuple[Deployed, list[Array]]:
    match name:
        case "minilm":
            model = hf.AutoModel.from_pretrained(repository := "sentence-transformers/all-MiniLM-L6-v2")
            return Deployed(model, lambda out: out.last_hidden_state.mean(1)), text(repository)
        case "resnet50":
            model = hf.AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")
            return Deployed(model, lambda out: out.logits), photos(pictures)
        case "dinov2_small":
            model = hf.AutoModel.from_pretrained("facebook/dinov2-small")
            return Deployed(model, lambda out: out.pooler_output), photos(pictures)
        case _:
            model = hf.WhisperModel.from_pretrained("openai/whisper-base").encoder
            return Deployed(model, lambda out: out.last_hidden_state), speech()


def export(name: str, folder: Path, pictures: Path, batch: int | None) -> None:
    model, (seen, unseen) = load(name, pictures)
    workload = WORKLOADS[name]
    example = batch_of(workload, seen, batch or workload.batch, np.random.default_rng(0))
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch, "model.onnx")
        arguments = (torch.from_numpy(example),)
        torch.onnx.export(model.eval(), arguments, path, input_names=["x"], output_names=["y"], verbose=False)
        pack(onnx.load(path), seen, unseen, folder / f"{name}.npz")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.trained_models", description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"default: {', '.join(WORKLOADS)}")
    parser.add_argument("--photos", type=Path, required=True, help="a folder of about 60 pictures, all different")
    parser.add_argument("--batch", type=int, help="in place of each model's own, which fills an H100")
    options = parser.parse_args()
    if unknown := set(options.names) - WORKLOADS.keys():
        parser.error(f"there is no model {unknown.pop()}")
    options.folder.mkdir(parents=True, exist_ok=True)
    for each in options.names or WORKLOADS:
        export(each, options.folder, options.photos, options.batch)
