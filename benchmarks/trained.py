"""What tuning gains on trained models over a plain fp16 build, and what it loses on inputs that it never saw.

    python -m benchmarks.trained FOLDER/minilm.npz [--metric cos --threshold 5e-3]

`benchmarks.trained_models` makes the files. Their weights are rounded to float16, for the reference too.
"""

import argparse
import math
import statistics
import sys
import tempfile
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Literal

import numpy as np
import onnx
from onnx import numpy_helper

import hotroute
from benchmarks.cpu import IMAGENET_MEAN, IMAGENET_STD
from benchmarks.neighbours import nearest
from hotroute.compiler.autotune.timed import PER_KERNEL
from hotroute.core.accuracy.gate import Gate
from hotroute.core.engine import Engine
from hotroute.core.tensors import Array, Feed
from hotroute.events import Event, TrialFinished, Warned
from hotroute.model import Model
from hotroute.model.ort import reference

HELD_OUT = 2
"""In batches."""
ROUNDS, RUNS = 30, 10
TOKENS, SIDE, FRAMES = 128, 224, 3000
MOST_NEIGHBOURS = 2000
LEAST_ROUNDED = 1024
"""Smaller tensors, such as epsilons, keep their values."""
TITLES = (
    "Model",
    "Plain, ms",
    "Tuned, ms",
    "Speed-up",
    "The sweep's own",
    "Loss",
    "Loss, unseen",
    "Task",
    "Trials",
    "Route",
)


@dataclass(frozen=True)
class Workload:
    inputs: Literal["tokens", "photos", "spectrogram"]
    batch: int
    classifies: bool = False


WORKLOADS = {
    "minilm": Workload("tokens", 256),
    "resnet50": Workload("photos", 64, classifies=True),
    "dinov2_small": Workload("photos", 64),
    "whisper_base_encoder": Workload("spectrogram", 8),
}


def batch_of(workload: Workload, source: Array, size: int, random: np.random.Generator) -> Array:
    """Random windows of a text, a set of photographs or a spectrogram."""

    def window(length: int, axis: int) -> slice:
        return slice(start := random.integers(source.shape[axis] - length + 1), start + length)

    match workload.inputs:
        case "tokens":
            return np.stack([source[window(TOKENS, 0)] for _ in range(size)]).astype(np.int64)
        case "spectrogram":
            return np.stack([source[:, window(FRAMES, 1)] for _ in range(size)]).astype(np.float32)
    crops = np.stack([source[n % len(source), window(SIDE, 1), window(SIDE, 2)] for n in range(size)])
    return np.ascontiguousarray(((crops / np.float32(255) - IMAGENET_MEAN) / IMAGENET_STD).transpose(0, 3, 1, 2))


def halves(workload: Workload, source: Array) -> list[Array]:
    """One for each sample. Calibration sees only the first."""
    if workload.inputs == "photos":
        return [source[0::2], source[1::2]]
    return np.array_split(source, 2, axis=-1)


def sustained_ms(engine: Engine, feed: Feed) -> float:
    """As `benchmarks.timing` does. A model that fills a GPU soon holds it at its power limit."""
    context = engine.context()
    context.run(feed)
    context.time(2 * RUNS)
    return statistics.median(context.time(RUNS) for _ in range(ROUNDS))


def pack(model: onnx.ModelProto, seen: Array, unseen: Array, path: Path) -> None:
    weights = {}
    for number, tensor in enumerate(model.graph.initializer):
        if tensor.data_type == tensor.FLOAT and math.prod(tensor.dims) >= LEAST_ROUNDED:
            weights[str(number)] = numpy_helper.to_array(tensor).astype(np.float16)
            tensor.ClearField("raw_data")
    graph = np.frombuffer(model.SerializeToString(), np.uint8)
    np.savez_compressed(path, graph=graph, seen=seen, unseen=unseen, **weights)


def unpack(path: Path) -> tuple[onnx.ModelProto, Array, Array]:
    with np.load(path) as stored:
        model = onnx.load_from_string(stored["graph"].tobytes())
        for number in filter(str.isdigit, stored.files):
            model.graph.initializer[int(number)].raw_data = stored[number].astype(np.float32).tobytes()
        return model, stored["seen"], stored["unseen"]


def task_figure(workload: Workload, found: Array, wanted: Array) -> str:
    if workload.classifies:
        return f"{np.mean(found.argmax(-1) == wanted.argmax(-1)):.1%} same top-1"

    def neighbours(outputs: Array) -> Array:
        rows = outputs.reshape(-1, outputs.shape[-1]).astype(np.float64)
        rows = rows[:: -(-len(rows) // MOST_NEIGHBOURS)]
        return nearest(rows / np.linalg.norm(rows, axis=1, keepdims=True))[:, 0]

    return f"{np.mean(neighbours(found) == neighbours(wanted)):.1%} same nearest neighbour"


def observe(brief: bool, event: Event) -> None:
    match event:
        case TrialFinished(trial):
            figures = f"{trial.value or math.nan:.3f} ms, loss {trial.loss or math.nan:.1e}, in {trial.seconds:.1f} s"
            print(f"  {trial.status:11} {figures}  {trial.route}", file=sys.stderr, flush=True)
            if brief and trial.config.get(PER_KERNEL.name):
                raise KeyboardInterrupt
        case Warned(message):
            print(f"  {message}", file=sys.stderr, flush=True)


def measure(path: Path, options: argparse.Namespace) -> list[str]:
    workload, random = WORKLOADS[path.stem], np.random.default_rng(1)
    model, seen, unseen = unpack(path)
    size = model.graph.input[0].type.tensor_type.shape.dim[0].dim_value
    samples = [{"x": batch_of(workload, half, size, random)} for half in halves(workload, seen)]
    held_out = [{"x": batch_of(workload, unseen, size, random)} for _ in range(HELD_OUT)]
    gate = {"metric": options.metric, "threshold": options.threshold}
    observer = partial(observe, options.brief)
    with tempfile.TemporaryDirectory() as scratch:
        onnx.save(model, file := Path(scratch, "model.onnx"))
        result = hotroute.tune(file, samples, options.device, budget=options.budget, observer=observer, **gate)
        plain = hotroute.build(file, options.device, "fp32" if options.device == "cpu" else "fp16")
    before, after = (sustained_ms(engine, held_out[0]) for engine in (plain, result.engine))
    found, wanted = (list(map(run, held_out)) for run in (result.engine.run, reference(Model.open(model))))
    loss = Gate(wanted, options.metric, options.threshold).judge(found).loss
    task = task_figure(workload, *(np.concatenate([each["y"] for each in side]) for side in (found, wanted)))
    claimed = f"{result.baseline.gain.speedup:.3f}" if result.baseline else "not timed"
    figures = [f"{before:.3f}", f"{after:.3f}", f"{before / after:.3f}", claimed, f"{result.loss:.1e}", f"{loss:.1e}"]
    return [
        f"{path.stem}-b{size}",
        *figures,
        task,
        f"{len(result.trials)} in {result.seconds:.0f} s",
        f"`{result.route}`",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.trained", description=__doc__)
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--budget", type=float, default=300, help="seconds for each model (%(default)s)")
    parser.add_argument("--brief", action="store_true", help=f"stop, as Ctrl-C does, once -{PER_KERNEL.name} is tried")
    parser.add_argument("--metric", help="for the accuracy gate, in place of its default")
    parser.add_argument("--threshold", type=float, help="for the accuracy gate, in place of its default")
    options = parser.parse_args()
    print(f"| {' | '.join(TITLES)} |\n{'| --- ' * len(TITLES)}|")
    for path in options.files:
        print(f"| {' | '.join(measure(path, options))} |", flush=True)


if __name__ == "__main__":
    main()
