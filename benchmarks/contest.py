"""One workload's process: it builds the PyTorch ways, then times them and our plan on one stream."""

import os
import signal
import statistics
from collections.abc import Iterator, Sequence
from functools import partial
from importlib.metadata import version
from pathlib import Path

import torch

from benchmarks.ours import as_feed
from benchmarks.peers import Built, Peer
from benchmarks.results import BYTES_PER_MS, FLOPS_PER_MS, Timing
from benchmarks.timing import ROUNDS, RUNS, cosine_loss, count_kernels, host_microseconds, median_ms
from benchmarks.workers import summary
from benchmarks.workloads import Inputs, load


class BuildTooSlow(BaseException):
    """Not an Exception, so that the compiler's own handlers let it through."""


def machine(device: str) -> dict[str, str]:
    """Names the device and the libraries, after showing that this process can use the device."""
    torch.ones(1, device=device).sum().item()
    name = torch.cuda.get_device_name() if device == "cuda" else "CPU (a rehearsal in float32)"
    libraries = {library: version(library) for library in ("torch", "triton", "transformers")}
    return {"device": name, "cores": str(len(os.sched_getaffinity(0)))} | libraries


def contest(name: str, ways: Sequence[str], limit: int, plan: Path, device: str) -> Iterator[object]:
    """Yields the ways that failed; the peers' timings and the floor; ours and its host time; the peers' launches.

    The peers go first, so that a fault in our kernels cannot take their figures with it. Counting goes last, since
    the profiler can leave launches slower for the rest of the process.
    """
    torch.set_grad_enabled(False)
    if device == "cuda":
        torch.set_num_threads(1)  # the workloads are loaded side by side
    model, inputs = load(name)
    peer = Peer(model, inputs, device)
    built, errors = _build(peer, ways, limit)
    stream = 0
    if device == "cuda":
        torch.cuda.synchronize()
        # Not the default stream: its handle is 0, which an engine could mistake for "any stream".
        torch.cuda.set_stream(torch.cuda.Stream())
        stream = torch.cuda.current_stream().cuda_stream
    yield errors

    timings = {}
    for way, one in built.items():
        ms = median_ms(one.run, device)
        timings[way] = Timing(
            ms, cosine_loss(one.output, peer.reference), build_s=one.build_s, build_cpu_s=one.build_cpu_s
        )
    yield timings, _floor_ms(peer) if device == "cuda" else None

    yield _time_plan(plan, inputs, peer.reference, device, stream) if plan.exists() else (None, None)
    yield {way: count_kernels(one.run) for way, one in built.items()} if device == "cuda" else {}


def _floor_ms(peer: Peer) -> float | None:
    rates = (rate for gpu, rate in BYTES_PER_MS.items() if gpu in torch.cuda.get_device_name())
    return next((max(peer.flops / FLOPS_PER_MS, peer.weight_bytes / rate) for rate in rates), None)


def _build(peer: Peer, ways: Sequence[str], limit: int) -> tuple[dict[str, Built], dict[str, str]]:
    def give_up(*_: object) -> None:
        raise BuildTooSlow

    built, errors = {}, {}
    signal.signal(signal.SIGALRM, give_up)
    signal.alarm(limit)
    try:
        for way in ways:
            try:
                built[way] = peer.build(way)
            except Exception as error:
                errors[way] = summary(error)
        signal.alarm(0)
    except BuildTooSlow:
        errors = {way: f"not built in {limit} s" for way in ways if way not in built} | errors
    return built, errors


def _time_plan(
    plan: Path, inputs: Inputs, reference: torch.Tensor, device: str, stream: int
) -> tuple[Timing, float | None]:
    import hotroute  # not at the top, where every PyTorch process would depend on it

    engine = hotroute.load(plan)
    context = engine.context()
    feed = as_feed({name: value.numpy() for name, value in inputs.items()}, device)
    context.run(feed)
    if any(name.startswith("past.") for name in inputs):  # `enqueue` would move the state on, and `time` repeats a step
        ms, host = statistics.median(context.time(RUNS) for _ in range(ROUNDS)), None
    else:
        enqueue = partial(context.enqueue, stream)
        ms, host = median_ms(enqueue, device), host_microseconds(enqueue) if device == "cuda" else None
    # Checked after the timing, so that the answer comes from the replayed graph and from well-used buffers.
    output = torch.from_numpy(context.run(feed)["output"])
    return Timing(ms, cosine_loss(output, reference), len(engine.describe()["steps"])), host
