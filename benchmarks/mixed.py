"""Times speech synthesisers, detectors and a quantised model in this version of hotroute and in another.

    python -m benchmarks.mixed ../release/src FOLDER

Models and plans that are not in FOLDER are made first, side by side, so tactics are chosen by estimate. This version
builds with `strict`. A time is the median wall time of `run`, from and to NumPy. The error is the worst over the
outputs, as a share of each one's peak, against ONNX Runtime with its optimizer off.
"""

import argparse
import contextlib
import multiprocessing
import os
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.mixed_models import CASES
from benchmarks.versions import SOURCE
from benchmarks.workers import Failed, Worker

LIMIT, ROUNDS, SECONDS = 1200, 30, 3


def write(name: str, model: Path) -> None:
    """The model, and ONNX Runtime's outputs."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    if not model.exists():
        CASES[name].write(model)
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    np.savez(
        model.with_suffix(".expected.npz"), *onnxruntime.InferenceSession(model, options).run(None, CASES[name].feed)
    )


def build(source: Path, name: str, model: Path, plan: Path, precision: str, target: str | None) -> None:
    sys.path.insert(0, str(source))
    import hotroute

    case, ours = CASES[name], source == SOURCE
    profile = case.profile | (case.bounds if ours else {})
    hotroute.build(model, "auto", precision, None, "-tactic.budget=0", profile or None, ours, None, target).save(plan)


def runs(source: Path, name: str, plan: Path) -> Iterator[Any]:
    """The count of nodes on the CPU and the outputs, and then as many times as are asked for."""
    sys.path.insert(0, str(source))
    import hotroute

    context = (engine := hotroute.load(plan)).context()
    for _ in range(3):
        outputs = context.run(CASES[name].feed)
    yield len(engine.describe()["fallback"]), list(outputs.values())
    while True:
        began = time.perf_counter()
        context.run(CASES[name].feed)
        yield (time.perf_counter() - began) * 1e3


def error(outputs: list[np.ndarray], expected: list[np.ndarray]) -> float:
    pairs = zip(outputs, expected, strict=True)
    return max(np.abs(a - b).max() / np.abs(b).max() if a.shape == b.shape else np.inf for a, b in pairs)


class Comparison:
    def __init__(self, options: argparse.Namespace, cleanup: contextlib.ExitStack) -> None:
        self.options, self.cleanup, self.folder = options, cleanup, Path(options.folder)
        self.sources = {"other": options.other.resolve(), "ours": SOURCE}

    def prepare(self) -> None:
        models = {name: self.folder / f"{name}.onnx" for name in self.options.names}
        missing = [pair for pair in models.items() if not pair[1].with_suffix(".expected.npz").exists()]
        self.finish([self.start("write", *pair) for pair in missing])
        self.finish([
            self.start("build", source, name, model, self.plan(name, side), self.options.precision, self.options.target)
            for name, model in models.items()
            for side, source in self.sources.items()
            if not self.plan(name, side).exists()
        ])  # fmt: skip

    def cells(self, name: str, side: str) -> str:
        worker, times = self.start("runs", self.sources[side], name, self.plan(name, side)), list[float]()
        try:
            on_cpu, outputs = worker.result(time.monotonic() + LIMIT)
            while len(times) < ROUNDS and sum(times) < SECONDS * 1e3:
                worker.resume()
                times.append(worker.result(time.monotonic() + LIMIT))
        except Failed as failure:
            return f"{failure} | | "
        worker.close()
        np.savez(self.plan(name, side).with_suffix(".npz"), *outputs)
        expected = np.load(self.folder / f"{name}.expected.npz")
        return f"{np.median(times):.2f} | {on_cpu} | {error(outputs, list(expected.values())):.1e}"

    def plan(self, name: str, side: str) -> Path:
        return self.folder / f"{name}.{self.options.precision}.{side}.plan"

    def start(self, function: str, *arguments: object) -> Worker:
        spawn = multiprocessing.get_context("spawn")
        worker = Worker(spawn, self.folder / "log.txt", f"benchmarks.mixed:{function}", *arguments)
        self.cleanup.callback(worker.close)
        return worker

    def finish(self, workers: list[Worker]) -> None:
        for worker in workers:
            try:
                worker.result(time.monotonic() + LIMIT)
            except Failed as failure:
                print(failure, file=sys.stderr)
            worker.close()


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.mixed", description=__doc__)
    parser.add_argument("other", type=Path, help="the other version's src folder")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--names", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--precision", default="fp32")
    parser.add_argument("--target", help="only make the models and plans, for a GPU such as sm_90")
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    with contextlib.ExitStack() as cleanup:
        comparison = Comparison(options, cleanup)
        comparison.prepare()
        if not options.target:
            print("| Model | The other's ms | Nodes on the CPU | Error | Our ms | Nodes on the CPU | Error |")
            print("|---|---:|---:|---:|---:|---:|---:|")
            for name in options.names:
                print(f"| {name} | {comparison.cells(name, 'other')} | {comparison.cells(name, 'ours')} |", flush=True)


if __name__ == "__main__":
    main()
