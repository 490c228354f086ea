"""How close a decoder comes to the speed of memory, and what Python adds to each token.

python -m benchmarks.generation step exports/llama_1b_step-b1.onnx     # from `benchmarks.run --work exports`
python -m benchmarks.generation export llama_1b_step-b1 greedy.onnx    # needs PyTorch
python -m benchmarks.generation tokens greedy.onnx
"""

import argparse
import math
import time
from functools import partial
from pathlib import Path

import numpy as np
import onnx

import hotroute
from benchmarks.ours import STATE, as_feed

ROUNDS, RUNS = 30, 10
TOKENS, PROMPT = 256, 768
COPY_BYTES = 1 << 30


def step(model: Path) -> None:
    """One step with float16 and with int4 weights, in turn with a copy. The copy's bandwidth counts both directions."""
    from hotroute.runtime.cuda.device import CudaDevice

    feed, device = as_feed(np.load(model.with_suffix(".npz")), "cuda"), CudaDevice(0)
    source, target, stream = device.allocate(COPY_BYTES), device.allocate(COPY_BYTES), device.stream()
    timers = [
        partial(device.time, partial(device.copy, target.address, source.address, COPY_BYTES), RUNS, stream.handle)
    ]
    half = 2 * sum(math.prod(x.dims) for x in onnx.load(model, load_external_data=False).graph.initializer)
    for name, route in (("fp16", ""), ("int4", "-precision.weights=int4")):
        if not (plan := model.with_suffix(".int4.plan" if route else ".plan")).exists():
            hotroute.build(model, "cuda", "fp16", "fp16", route, strict=True, state=STATE).save(plan, source=False)
        context = (engine := hotroute.load(plan)).context()
        context.run(feed)
        timers.append(partial(context.time, RUNS))
        stored = engine.describe()["weights_bytes"]
        print(f"{name} weights take {stored / 1e6:.0f} MB, {stored / half:.1%} of the model's in float16")
    copy_ms, half_ms, int4_ms = np.median([[timer() for timer in timers] for _ in range(ROUNDS)], axis=0)
    rate = 2 * COPY_BYTES / copy_ms
    print(f"A copy moves {rate / 1e9:.2f} TB/s")
    print(f"fp16: {half_ms:.3f} ms, {half / half_ms / rate:.1%} of that")
    print(f"int4: {int4_ms:.3f} ms, {half_ms / int4_ms:.2f} times as fast")


def export(name: str, model: Path, logits: bool = False) -> None:
    """The workload with a past of any length, and the likeliest token in place of the logits."""
    import torch

    from benchmarks.workloads import load

    decoder, inputs = load(name)
    if not logits:
        decoder.register_forward_hook(lambda _module, _inputs, outputs: (outputs[0].argmax(-1), *outputs[1:]))
    past, length = [key for key in inputs if key.startswith("past.")], torch.export.Dim("past")
    outputs = ["output" if logits else "token", *(key.replace("past", "present") for key in past)]
    torch.onnx.export(
        decoder, tuple(inputs.values()), model, dynamic_shapes=(None, None, tuple({2: length} for _ in past)),
        input_names=list(inputs), output_names=outputs, dynamo=True, verbose=False,
    )  # fmt: skip


def tokens(model: Path) -> None:
    """Each token is fed back from Python. Every step is at a length that the context has not seen."""
    first = next(x for x in onnx.load(model, load_external_data=False).graph.input if x.name.startswith("past."))
    batch, heads, _, size = (axis.dim_value for axis in first.type.tensor_type.shape.dim)
    profile = {"past.*": [(batch, heads, length, size) for length in (0, PROMPT + TOKENS // 2, 2 * PROMPT)]}
    if not (plan := model.with_suffix(".plan")).exists():
        hotroute.build(model, "cuda", "fp16", "fp16", profile=profile, strict=True, state=STATE).save(
            plan, source=False
        )
    context = hotroute.load(plan).context()

    def generate(timed: bool) -> np.ndarray:
        context.reset()
        token, times = np.full((batch, 1), 1000), []
        for position in range(PROMPT + TOKENS):
            began = time.perf_counter()
            token = context.run({"input_ids": token, "position": np.array([position])})["token"]
            if position >= PROMPT:
                times.append(context.time(RUNS) if timed else (time.perf_counter() - began) * 1e3)
        return np.array(times)

    wall, device = generate(timed=False), generate(timed=True)
    print(f"{TOKENS} tokens: {wall.sum():.1f} ms of wall time, and {device.sum():.1f} ms of device time")
    print(f"The slowest step takes {wall.max() - np.median(wall):.3f} ms more than the median")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.generation", description=__doc__)
    commands = parser.add_subparsers(required=True)
    for command in (step, export, tokens):
        own = commands.add_parser(command.__name__, help=command.__doc__)
        if command is export:
            own.add_argument("name")
            own.add_argument("--logits", action="store_true", help="return those after all")
        own.add_argument("model", type=Path)
        own.set_defaults(command=command)
    arguments = vars(parser.parse_args())
    arguments.pop("command")(**arguments)


if __name__ == "__main__":
    main()
