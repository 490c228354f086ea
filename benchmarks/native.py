"""Runs plans from a C++ program and from Python, and compares the bits and the times. It needs nvcc.

Each plan's inputs are in the .npz file of its name, as `benchmarks.run --work` leaves them. A time is the median over
30 rounds of the wall time of 20 enqueues and a wait. Each round starts from a reset state, and the outputs compared
are those of the last run.
"""

import argparse
import shlex
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import hotroute

ROUNDS, RUNS = 30, 20


def compiled(folder: Path) -> Path:
    command = [sys.executable, "-m", "hotroute", "native", "--cflags", "--libs"]
    flags = shlex.split(subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout)
    flags = [word for flag in flags for word in (["-Xlinker", flag[4:]] if flag.startswith("-Wl,") else [flag])]
    subprocess.run(["nvcc", "-O2", Path(__file__).with_suffix(".cpp"), *flags, "-o", folder / "native"], check=True)
    return folder / "native"


def in_python(engine: hotroute.Engine, feed: dict[str, np.ndarray]) -> tuple[float, list[np.ndarray]]:
    context, times = engine.context(), []
    context.run(feed)
    for _ in range(ROUNDS):
        context.reset()
        began = time.perf_counter()
        for _ in range(RUNS):
            context.enqueue()
        context.check()
        times.append((time.perf_counter() - began) / RUNS * 1e3)
    context.reset()
    for _ in range(RUNS):
        outputs = context.run(feed)
    return statistics.median(times), list(outputs.values())


def compare(program: Path, plan: Path) -> bool:
    engine, given, folder = hotroute.load(plan), np.load(plan.with_suffix(".npz")), program.parent
    inputs = [spec for spec in engine.describe()["inputs"] if spec["name"] in given]  # State starts from a reset.
    feed = {spec["name"]: given[spec["name"]].astype(spec["dtype"]) for spec in inputs}
    engine.save(folder / "lean.plan", source=False)
    for number, array in enumerate(feed.values()):
        array.tofile(folder / f"{number}.in")
        (folder / f"{number}.shape").write_text(" ".join(map(str, array.shape)))
    python_ms, outputs = in_python(engine, feed)
    command = [str(program), "lean.plan", str(ROUNDS), str(RUNS)]
    printed = subprocess.run(command, cwd=folder, check=True, stdout=subprocess.PIPE, text=True).stdout
    load_ms, native_ms, enqueue_us = map(float, printed.split())
    same = all((folder / f"{n}.out").read_bytes() == x.tobytes() for n, x in enumerate(outputs, len(feed)))
    cells = f"{python_ms:.4f} | {native_ms:.4f} | {enqueue_us:.1f} | {load_ms:.0f}"
    print(f"| {plan.stem} | {'Yes' if same else 'NO'} | {cells} |", flush=True)
    return same


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.native", description=__doc__)
    parser.add_argument("plans", nargs="+", type=Path, metavar="PLAN")
    plans = parser.parse_args().plans
    with tempfile.TemporaryDirectory() as folder:
        program = compiled(Path(folder))
        print("| Plan | Same bits | Python, ms | C++, ms | Enqueue, µs | Load, ms |\n|---|---|---:|---:|---:|---:|")
        return sum(not compare(program, plan) for plan in plans)


if __name__ == "__main__":
    sys.exit(main())
