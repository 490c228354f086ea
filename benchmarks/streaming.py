"""Runs plans with a budget of half their weights, beside the same plans whole and a plain copy from pinned memory.

Each plan's inputs are in the .npz file of its name, as `benchmarks.run --work` leaves them. The copy is of the bytes
that a run streams, in one piece.
"""

import argparse
import sys
from functools import partial
from pathlib import Path

import numpy as np

import hotroute
from benchmarks.ours import as_feed
from hotroute.plan.file import read_plan
from hotroute.runtime.cuda.device import CudaDevice
from hotroute.runtime.residency import divide

ROUNDS, RUNS = 15, 3


def compare(device: CudaDevice, plan: Path) -> bool:
    feed, whole = as_feed(np.load(plan.with_suffix(".npz")), "cuda"), hotroute.load(plan)
    weights = whole.describe()["weights_bytes"]
    contexts = whole.context(), hotroute.load(plan, weight_budget=weights // 2).context()
    expected, actual = (context.run(feed) for context in contexts)
    copied = sum(divide(read_plan(plan).all_programs, weights // 2).streamed.values())
    source, target, stream = device.allocate_mapped(copied), device.allocate(copied), device.stream()
    copy = partial(device.send, target.address, source.address, copied)
    timers = *(partial(context.time, RUNS) for context in contexts), partial(device.time, copy, RUNS, stream.handle)
    whole_ms, streamed_ms, copy_ms = np.median([[timer() for timer in timers] for _ in range(ROUNDS)], axis=0)
    same = all(
        outputs[name].tobytes() == array.tobytes()
        for outputs in (actual, contexts[1].run(feed))
        for name, array in expected.items()
    )
    times = f"{whole_ms:.3f} | {copy_ms:.3f} | {streamed_ms:.3f} | {streamed_ms / max(whole_ms, copy_ms):.3f}"
    print(
        f"| {plan.stem} | {weights / 1e6:.0f} | {copied / 1e6:.0f} | {'Yes' if same else 'NO'} | {times} |", flush=True
    )
    return same


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.streaming", description=__doc__)
    parser.add_argument("plans", nargs="+", type=Path, metavar="PLAN")
    plans, device = parser.parse_args().plans, CudaDevice(0)
    print("| Plan | Weights, MB | Copied, MB | Same bits | Whole, ms | Copy, ms | Streamed, ms | Over the larger |")
    print("|---|---:|---:|---|---:|---:|---:|---:|")
    return sum(not compare(device, plan) for plan in plans)


if __name__ == "__main__":
    sys.exit(main())
