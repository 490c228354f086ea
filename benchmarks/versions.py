"""Builds models with this version of hotroute and with another, from cold caches, and times the engines in turn.

    git worktree add ../release COMMIT
    python -m benchmarks.versions ../release/src exports/resnet50-b1.onnx ...

A model's inputs are in the .npz file of its name, as `benchmarks.run --work` leaves them. The build is that of
`benchmarks.run`, and this version's plan is left beside the model.
"""

import argparse
import contextlib
import multiprocessing
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from benchmarks.ours import as_feed, build
from benchmarks.workers import Worker

SOURCE = Path(__file__).parents[1] / "src"
ROUNDS, RUNS, LIMIT = 40, 10, 600


def timings(source: Path, model: Path, plan: Path) -> Iterator[object]:
    """The seconds and the stages of a cold build, and then as many times of a run as are asked for."""
    sys.path.insert(0, str(source))
    seconds, _, description = build(model, plan, "cuda", "")
    import hotroute

    context = hotroute.load(plan).context()
    context.run(as_feed(np.load(model.with_suffix(".npz")), "cuda"))
    yield seconds, description["stages"]
    while True:
        yield context.time(RUNS)


def compare(other: Path, model: Path) -> np.ndarray:
    """The other's build and this one's in seconds, and then their runs in milliseconds."""
    workers, builds = [], []
    with tempfile.TemporaryDirectory() as scratch, contextlib.ExitStack() as cleanup:
        for source, plan in ((other, Path(scratch, "plan")), (SOURCE, model.with_suffix(".plan"))):
            cache = Path(scratch, str(len(workers)))
            variables = {"XDG_CACHE_HOME": cache, "TRITON_CACHE_DIR": cache / "triton", "PYTHONPATH": source}
            arguments = model.with_suffix(".log"), "benchmarks.versions:timings", source, model, plan
            environment = {name: str(value) for name, value in variables.items()}
            workers.append(Worker(multiprocessing.get_context("spawn"), *arguments, environment=environment))
            cleanup.callback(workers[-1].close)
            seconds, stages = workers[-1].result(time.monotonic() + LIMIT)
            print(f"{model.stem}, {source}: {seconds:.1f} s, {stages}", file=sys.stderr, flush=True)
            builds.append(seconds)

        def timed(worker: Worker) -> float:
            worker.resume()
            return float(worker.result(time.monotonic() + LIMIT))

        return np.array([*builds, *np.median([list(map(timed, workers)) for _ in range(ROUNDS)], axis=0)])


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.versions", description=__doc__)
    parser.add_argument("other", type=Path, help="the other version's src folder")
    parser.add_argument("models", nargs="+", type=Path, metavar="MODEL")
    options, rows = parser.parse_args(), []
    print("| Workload | Time | Speed over the other | Cold build, s | The other's, s |\n|---|---:|---:|---:|---:|")
    for model in options.models:
        their_build, our_build, theirs, ours = compare(options.other.resolve(), model)
        rows.append((theirs / ours, our_build, their_build))
        print(f"| {model.stem} | {ours:.3f} | {theirs / ours:.3f} | {our_build:.1f} | {their_build:.1f} |", flush=True)
    ratios, ours, theirs = zip(*rows, strict=True)
    print(f"| **all** | | **{statistics.geometric_mean(ratios):.3f}** | {sum(ours):.0f} | {sum(theirs):.0f} |")


if __name__ == "__main__":
    main()
