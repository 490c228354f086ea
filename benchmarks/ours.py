"""Hotroute's builds and start-up. Each function is run in a new process, which never imports PyTorch."""

import resource
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

STATE = {"past.*": "present.*"}


def as_feed(inputs: Mapping[str, np.ndarray], device: str) -> dict[str, np.ndarray]:
    """The inputs in the types that `build` gives the engine."""
    half = device == "cuda"
    return {name: a.astype(np.float16) if half and a.dtype.kind == "f" else a for name, a in inputs.items()}


def cosine_loss(output: np.ndarray, reference: np.ndarray) -> float:
    a, b = output.astype(np.float64).ravel(), reference.astype(np.float64).ravel()
    return float(1 - a @ b / np.sqrt((a @ a) * (b @ b)))


def build(model: Path, plan: Path | None, device: str, route: str) -> tuple[float, int, dict[str, Any]]:
    """Returns the seconds taken, imports included; this process's peak memory in bytes; and the description.

    Its `stages` are the seconds at which each stage of the build began and ended.
    """
    began = time.perf_counter()
    import hotroute

    precision, io = ("fp16", "fp16") if device == "cuda" else ("fp32", None)
    state = {"state": STATE} if "_step-" in model.name else {}
    stages: dict[str, list[float]] = {}

    def progress(stage: str, *_: int) -> None:
        now = round(time.perf_counter() - began, 2)
        stages.setdefault(stage, [now, now])[1] = now

    engine = hotroute.build(model, device, precision, io, route, strict=True, progress=progress, **state)
    seconds = time.perf_counter() - began
    if plan:
        engine.save(plan)
    return seconds, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024, engine.describe() | {"stages": stages}


def first_result(plan: Path, inputs: Path, device: str) -> float:
    """Seconds from `load` to the first answer, once CUDA is up."""
    import hotroute

    feed = as_feed(np.load(inputs), device)
    if device == "cuda":
        _start_cuda()
    began = time.perf_counter()
    hotroute.load(plan).context().run(feed)
    return time.perf_counter() - began


def activation_memory(plan: Path) -> tuple[int | None, int | None]:
    """A plan's arena, and the most bytes that its tensors need at any one step. Library workspace is no tensor."""
    from hotroute.plan.file import read_plan
    from hotroute.plan.program import Gemm

    for program in read_plan(plan).programs:
        arena = {number: buffer for number, buffer in enumerate(program.buffers) if buffer.space == "arena"}
        workspaces = {step.call.workspace.buffer for step in program.steps if isinstance(step.call, Gemm)}
        live = [0] * len(program.steps)
        for number in arena.keys() - workspaces:
            uses = [moment for moment, step in enumerate(program.steps) if number in (*step.reads, *step.writes)]
            for moment in range(uses[0], uses[-1] + 1):
                live[moment] += arena[number].nbytes
        return max((buffer.place + buffer.nbytes for buffer in arena.values()), default=0), max(live)
    return None, None


def _start_cuda() -> None:
    from cuda.bindings import driver

    def checked(status: driver.CUresult, value: Any = None) -> Any:
        if status != driver.CUresult.CUDA_SUCCESS:
            raise RuntimeError(f"CUDA did not start: {status!r}")
        return value

    checked(*driver.cuInit(0))
    context = checked(*driver.cuDevicePrimaryCtxRetain(checked(*driver.cuDeviceGet(0))))
    checked(*driver.cuCtxSetCurrent(context))
