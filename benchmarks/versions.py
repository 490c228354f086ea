"""Builds models with this version of hotroute and with another, from cold caches, and times the engines in turn.

    git worktree add ../release COMMIT
    python -m benchmarks.versions ../release/src exports/resnet50-b1.onnx ...

A model's inputs are in the .npz file of its name, as `benchmarks.run --work` leaves them. The build is that of
`benchmarks.run`, and this version's plan is left beside the model.
"""

import argparse
import contextlib
import multiprocessing
import signal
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


def cold_build(source: Path, model: Path, plan: Path) -> tuple[float, object]:
    sys.path.insert(0, str(source))
    seconds, _, description = build(model, plan, "cuda", "")
    return seconds, description["stages"]


def timings(source: Path, model: Path, plan: Path) -> Iterator[float]:
    sys.path.insert(0, str(source))
    import hotroute

    context = hotroute.load(plan).context()
    context.run(as_feed(np.load(model.with_suffix(".npz")), "cuda"))
    while True:
        yield context.time(RUNS)


def compare(sources: list[Path], model: Path) -> dict[Path, tuple[float, float]]:
    """For each source, the seconds of its build and the milliseconds of a run. They build in the order given."""
    with tempfile.TemporaryDirectory() as scratch, contextlib.ExitStack() as cleanup:

        def start(function: str, source: Path) -> Worker:
            own = Path(scratch, str(sources.index(source)))
            plan = model.with_suffix(".plan") if source == SOURCE else own.with_suffix(".plan")
            environment = {"XDG_CACHE_HOME": str(own), "TRITON_CACHE_DIR": str(own / "triton")}
            arguments = model.with_suffix(".log"), f"benchmarks.versions:{function}", source, model, plan
            worker = Worker(multiprocessing.get_context("spawn"), *arguments, environment=environment)
            return cleanup.enter_context(contextlib.closing(worker))

        def timed(worker: Worker) -> float:
            worker.resume()
            return float(worker.result(time.monotonic() + LIMIT))

        builds = []
        for source in sources:
            seconds, stages = (worker := start("cold_build", source)).result(time.monotonic() + LIMIT)
            worker.close()
            print(f"{model.stem}, {source}: {seconds:.1f} s, {stages}", file=sys.stderr, flush=True)
            builds.append(seconds)
        workers = [start("timings", source) for source in sources]
        for worker in workers:
            worker.result(time.monotonic() + LIMIT)
        runs = np.median([list(map(timed, workers)) for _ in range(ROUNDS)], axis=0)
        return dict(zip(sources, zip(builds, runs, strict=True), strict=True))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.versions", description=__doc__)
    parser.add_argument("other", type=Path, help="the other version's src folder")
    parser.add_argument("models", nargs="+", type=Path, metavar="MODEL")
    options, rows = parser.parse_args(), []
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("Terminated"))  # so that the workers end too
    print("| Workload | Time | Speed over the other | Cold build, s | The other's, s |\n|---|---:|---:|---:|---:|")
    for number, model in enumerate(options.models):
        found = compare([other := options.other.resolve(), SOURCE][:: -1 if number % 2 else 1], model)
        (their_build, theirs), (our_build, ours) = found[other], found[SOURCE]
        rows.append((theirs / ours, our_build, their_build))
        print(f"| {model.stem} | {ours:.3f} | {theirs / ours:.3f} | {our_build:.1f} | {their_build:.1f} |", flush=True)
    ratios, ours, theirs = zip(*rows, strict=True)
    print(f"| **all** | | **{statistics.geometric_mean(ratios):.3f}** | {sum(ours):.0f} | {sum(theirs):.0f} |")


if __name__ == "__main__":
    main()
