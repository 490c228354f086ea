"""Builds each workload with Hotroute in float16, times it beside PyTorch, and checks its answer against float32.

The exports and PyTorch's compiles run side by side. From then on one thing runs at a time, with the GPU and the
cores to itself: each workload's cold build and the timing of both sides, then the warm builds and start-up times.
Four files in --out are kept up to date throughout: results.json, results.md, engines.json and log.txt.
"""

import argparse
import contextlib
import multiprocessing
import os
import shlex
import shutil
import signal
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from benchmarks.ours import activation_memory
from benchmarks.results import EXTRA, SURVEY, TEN, WAYS, WIDE, Results, Row, write_json
from benchmarks.table import markdown
from benchmarks.workers import Failed, Starter, Worker

SPAWN = multiprocessing.get_context("spawn")
STEP_LIMIT = 60
"""Seconds for a step that compiles nothing."""


def usual_ways(name: str) -> list[str]:
    """max-autotune takes minutes to build, and on an H100 it has been PyTorch's fastest way only for GPT-2."""
    return ["graph", "compile", "max-autotune"] if name == "gpt2-b1" else ["graph", "compile"]


class Benchmark:
    """One run. Each stage records its figures or its failure in the workload's row, and the run goes on."""

    def __init__(self, options: argparse.Namespace, scratch: Path, cleanup: contextlib.ExitStack) -> None:
        self.options, self.cleanup = options, cleanup
        self.began = time.monotonic()
        self.work: Path = options.work or scratch
        self.log: Path = options.out / "log.txt"
        self.rows = [Row(name) for name in dict.fromkeys(options.names)]
        self.results = Results(f"python -m benchmarks.run {shlex.join(sys.argv[1:])}", {}, self.rows)
        self.engines: dict[str, Any] = {}
        self.contests: dict[str, Worker] = {}

    def run(self) -> None:
        for folder in (self.options.out, self.work):
            folder.mkdir(parents=True, exist_ok=True)
        self.log.write_text("")
        self.prepare(self.torch_starter())
        for row in self.rows:
            if "export" not in row.errors:
                self.build(row)
            if row.workload in self.contests:
                self.time(row)
        self.count_kernels()
        for row in self.rows:
            if row.workload in self.engines:
                self.restart(row)

    def torch_starter(self) -> Starter:
        """Imports PyTorch once and forks it, unless an import has touched CUDA, which a fork cannot then use."""
        os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # makes `torch.cuda.is_available()` safe before a fork
        fork = multiprocessing.get_context("forkserver")
        fork.set_forkserver_preload(["benchmarks.contest", "transformers.modeling_utils", "onnxscript"])
        for starter in (fork, SPAWN):
            try:
                self.results.machine = self.call(starter, 180, "benchmarks.contest:machine", self.options.device)
            except Failed as failure:
                self.say(f"PyTorch did not start by {starter.get_start_method()}: {failure}")
            else:
                self.say(", ".join(f"{key} {value}" for key, value in self.results.machine.items()))
                return starter
        sys.exit(f"PyTorch cannot use the device {self.options.device}; see {self.log}")

    def prepare(self, starter: Starter) -> None:
        """Exports the models and builds the PyTorch ways, all at once."""
        limit, device, exports, contests = self.options.peer_limit, self.options.device, {}, {}
        for name in (row.workload for row in self.rows):
            plan = self.file(name, "plan")
            plan.unlink(missing_ok=True)
            ways = self.options.ways or usual_ways(name)
            contests[name] = self.start(starter, "benchmarks.contest:contest", name, ways, limit, plan, device)
            if not (self.file(name, "onnx").exists() and self.file(name, "npz").exists()):
                exports[name] = self.start(starter, "benchmarks.workloads:export", name, self.work)
        deadline = self.deadline(limit + STEP_LIMIT)
        for row in self.rows:
            if row.workload in exports:
                with self.stage(row, "export"):
                    exports[row.workload].result(deadline)
                    exports[row.workload].close()
        for row in self.rows:
            with self.stage(row, "PyTorch"):
                row.errors |= contests[row.workload].result(deadline)
                self.contests[row.workload] = contests[row.workload]
                self.say(f"{row.workload}: PyTorch is ready {row.errors or ''}")

    def build(self, row: Row) -> None:
        name = row.workload
        row.weight_bytes = sum(path.stat().st_size for path in self.work.glob(f"{name}.onnx*"))
        shutil.rmtree(self.file(name, "cache"), ignore_errors=True)
        with self.stage(row, "build"):
            seconds, row.build_peak_bytes, self.engines[name] = self.call_build(name, self.file(name, "plan"))
            if self.options.cache:
                row.shared_cache_build_s = seconds
            else:
                row.cold_build_s = seconds
            write_json(self.options.out / "engines.json", self.engines)
            self.say(f"{name}: built in {seconds:.1f} s, {len(self.engines[name]['steps'])} steps")

    def time(self, row: Row) -> None:
        contest = self.contests.pop(row.workload)
        with self.stage(row, "timing"):
            deadline = self.deadline(STEP_LIMIT)
            contest.resume()
            row.peers, row.floor_ms = contest.result(deadline)
            contest.resume()
            row.ours, row.enqueue_us = contest.result(deadline)
            self.contests[row.workload] = contest
            timings = row.peers | ({"hotroute": row.ours} if row.ours else {})
            self.say(f"{row.workload}: " + ", ".join(f"{way} {timing.ms:.3f} ms" for way, timing in timings.items()))

    def count_kernels(self) -> None:
        """Nothing is being timed, so the profilers start side by side. The PyTorch processes end here."""
        for contest in self.contests.values():
            contest.resume()
        deadline = self.deadline(STEP_LIMIT)
        for row in self.rows:
            if contest := self.contests.get(row.workload):
                with self.stage(row, "kernel count"):
                    for way, count in contest.result(deadline).items():
                        row.peers[way].launches = count
                contest.close()

    def restart(self, row: Row) -> None:
        """What a second process sees: the time to a plan's first result, and a build with warm caches."""
        name = row.workload
        with self.stage(row, "first result"):
            files = self.file(name, "plan"), self.file(name, "npz")
            target = "benchmarks.ours:first_result"
            row.first_result_s = self.call(SPAWN, STEP_LIMIT, target, *files, self.options.device)
            row.arena_bytes, row.live_bytes = activation_memory(self.file(name, "plan"))
        if not self.options.cache:
            with self.stage(row, "warm build"):
                row.warm_build_s, _, _ = self.call_build(name, None)

    def call_build(self, name: str, plan: Path | None) -> Any:
        cache = (self.options.cache or self.file(name, "cache")).resolve()
        environment = {"XDG_CACHE_HOME": str(cache), "TRITON_CACHE_DIR": str(cache / "triton")}
        arguments = self.file(name, "onnx"), plan, self.options.device, self.options.route
        return self.call(SPAWN, self.options.build_limit, "benchmarks.ours:build", *arguments, **environment)

    def start(self, starter: Starter, target: str, *arguments: object, **environment: str) -> Worker:
        worker = Worker(starter, self.log, target, *arguments, environment=environment)
        self.cleanup.callback(worker.close)
        return worker

    def call(self, starter: Starter, limit: float, target: str, *arguments: object, **environment: str) -> Any:
        deadline = self.deadline(limit)
        if time.monotonic() > deadline:
            raise Failed("not started: the run's time was up")
        with contextlib.closing(self.start(starter, target, *arguments, **environment)) as worker:
            return worker.result(deadline)

    @contextlib.contextmanager
    def stage(self, row: Row, name: str) -> Iterator[None]:
        try:
            yield
        except Failed as failure:
            row.errors[name] = str(failure)
            self.say(f"{row.workload}: {name} failed: {failure}")
        self.results.write(self.options.out / "results.json")
        (self.options.out / "results.md").write_text(markdown([self.results]), encoding="utf-8")

    def deadline(self, limit: float) -> float:
        return float(min(time.monotonic() + limit, self.began + self.options.limit))

    def file(self, name: str, suffix: str) -> Path:
        return self.work / f"{name}.{suffix}"

    def say(self, message: str) -> None:
        print(f"[{time.monotonic() - self.began:4.0f} s] {message}", file=sys.stderr, flush=True)


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.run", description=__doc__)
    add = parser.add_argument
    add("names", nargs="*", default=[*TEN, *EXTRA], metavar="NAME", help=f"default: {' '.join(TEN + EXTRA)}")
    add("--wide", action="store_true", help=f"run the wide set instead: {' '.join(WIDE)}")
    add("--survey", action="store_true", help=f"run these instead: {' '.join(SURVEY)}")
    add("--out", type=Path, required=True, metavar="DIR", help="where the results go")
    add("--ways", nargs="+", choices=WAYS, help="default: graph and compile, and max-autotune for gpt2-b1")
    add("--route", default="", help='knobs for every build, as --route="-knob=value ..."')
    add("--work", type=Path, metavar="DIR", help="keep the exports, plans and caches here, and reuse the exports")
    add("--cache", type=Path, metavar="DIR", help="build once with this cache, in place of a cold and a warm build")
    add("--device", choices=("cuda", "cpu"), default="cuda", help="cpu rehearses the flow in float32")
    add("--peer-limit", type=int, default=480, metavar="S", help="seconds for PyTorch's builds (%(default)s)")
    add("--build-limit", type=int, default=180, metavar="S", help="seconds for each of our builds (%(default)s)")
    add("--limit", type=int, default=3600, metavar="S", help="seconds for the whole run (%(default)s)")
    options = parser.parse_args()
    known = TEN + EXTRA + WIDE + SURVEY
    if unknown := [name for name in options.names if name not in known]:
        parser.error(f"unknown workload {unknown[0]}; choose from {' '.join(known)}")
    options.names = WIDE if options.wide else SURVEY if options.survey else options.names
    return options


def main() -> int:
    """The exit status is 1 if anything failed or an answer broke the accuracy rule."""
    options = parse_options()
    # Workers are killed when they are done, and the resource tracker would complain as it tidies up after them.
    os.environ.setdefault("PYTHONWARNINGS", "ignore:resource_tracker")
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("Terminated"))
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch, contextlib.ExitStack() as cleanup:
        benchmark = Benchmark(options, Path(scratch), cleanup)
        benchmark.run()
    benchmark.say("finished")
    print(markdown([benchmark.results]))
    return int(any(row.errors or not row.accurate for row in benchmark.rows))


if __name__ == "__main__":
    sys.exit(main())
