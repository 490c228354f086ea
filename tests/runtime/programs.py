"""Hand-written kernels and programs, and a bench that runs them on either device."""

from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest

from hotroute.compiler.toolchain.kernel_cache import KernelCache
from hotroute.compiler.toolchain.pool import CompilePool
from hotroute.core.sizes import ceil_div, largest, symbol
from hotroute.core.tensors import FLOAT16, FLOAT32, TensorSpec
from hotroute.plan.file import Plan, Source
from hotroute.plan.kernel import KernelSource
from hotroute.plan.program import Buffer, Launch, Pointer, Program, Scalar, Step, TensorMap
from hotroute.runtime.cuda.device import CudaDevice
from hotroute.runtime.engine import ProgramEngine
from hotroute.runtime.sim.device import SimDevice

ROWS = symbol("rows", 0, 4, 40)
WEIGHTS = np.arange(64, dtype=np.float32)


def _flip(wait):
    text = f"""def flip(x, w, zero, y, rows):
    row, column = tl.program_id(0), tl.arange(0, 64)
    weights = tl.load(w + column)
    {"hr.wait(); hr.release()" if wait else "pass"}
    tl.store(y + row * 64 + column, tl.load(x + (rows - 1 - row) * 64 + column) * 2 + weights + tl.load(zero))
"""
    return KernelSource("flip", text, ("*fp32", "*fp32", "*i32", "*fp32", "i32"), 1, 1)


FLIP, DEPENDENT_FLIP = _flip(False), _flip(True)
GRAM = KernelSource(
    "gram",
    """def gram(x, y):
    tile = x.load([tl.program_id(0) * 64, 0])
    y.store([tl.program_id(0) * 64, 0], tl.dot(tile, tile.T))
""",
    ("tensordesc<fp16[64, 128]>", "tensordesc<fp32[64, 64]>"),
    4,
    1,
)


def step(call, reads, writes, constant=()):
    return Step(call, reads, writes, "pointwise", "by hand", "fp32", ("node",), 10, 20, constant)


def flips(count=3, rows=ROWS, dependent=False, guards=()):
    """`count` launches through two arena buffers. Each block reads what another block of the launch before wrote."""
    nbytes = largest(rows) * 256
    buffers = (
        Buffer("input", 0, nbytes),
        Buffer("output", 0, nbytes),
        Buffer("arena", 0, nbytes),
        Buffer("arena", nbytes, nbytes),
        Buffer("weights", 256, 256),
        Buffer("counters", 0, 4),
    )
    path = [0, *(2 + i % 2 for i in range(count - 1)), 1]
    kernel = DEPENDENT_FLIP if dependent else FLIP
    steps = []
    for source, target in pairwise(path):
        arguments = (Pointer(source), Pointer(4), Pointer(5), Pointer(target), Scalar(rows))
        steps.append(step(Launch(kernel.key, (rows, 1, 1), arguments, dependent), (source, 4, 5), (target,), (4,)))
    x, y = (TensorSpec(name, FLOAT32, (rows, 64)) for name in "xy")
    return Program((x,), (y,), guards, buffers, tuple(steps))


def flipped(x, count=3):
    for _ in range(count):
        x = x[::-1] * 2 + WEIGHTS
    return x


def sample(rows, seed=0):
    """Small integers, on which `flipped` is exact."""
    return np.random.default_rng(seed).integers(-8, 8, (rows, 64)).astype(np.float32)


def gram(rows):
    """Each 64-row tile of x[:, :100] times its own transpose, by TMA loads and stores that hang over the edges."""
    x = TensorMap(Pointer(0), FLOAT16, (rows, 100), (104, 1), (64, 128))
    y = TensorMap(Pointer(1), FLOAT32, (rows, 64), (64, 1), (64, 64))
    return Program(
        (TensorSpec("x", FLOAT16, (rows, 104)),),
        (TensorSpec("y", FLOAT32, (rows, 64)),),
        (),
        (Buffer("input", 0, largest(rows) * 208), Buffer("output", 0, largest(rows) * 256)),
        (step(Launch(GRAM.key, (ceil_div(rows, 64), 1, 1), (x, y), False), (0,), (1,)),),
    )


def plan_of(*programs, **fields):
    weights = [np.full(256, 255, np.uint8), WEIGHTS]
    return replace(Plan("cuda", "sm_90", "-a=1", {}, Source(b"", ()), programs, weights=weights), **fields)


class DeviceArray:
    def __init__(self, bench, array, offset):
        self.bench, self.shape, self.dtype = bench, array.shape, array.dtype
        self.memory = bench.device.allocate(array.nbytes + offset)
        self.address = self.memory.address + offset
        self.write(array)
        self.__cuda_array_interface__ = {
            "shape": array.shape,
            "typestr": array.dtype.str,
            "data": (self.address, False),
            "version": 3,
        }

    @property
    def bindable(self):
        if self.bench.on_gpu:
            return self
        return self.memory.data[self.address - self.memory.address :].view(self.dtype).reshape(self.shape)

    def write(self, array):
        self.bench.device.upload(self.address, array, self.bench.stream.handle)
        self.bench.device.synchronize(self.bench.stream.handle)

    def read(self):
        array = np.empty(self.shape, self.dtype)
        self.bench.device.download(array, self.address, self.bench.stream.handle)
        return array


class Bench:
    def __init__(self, name, cache_folder):
        self.name, self.on_gpu = name, name == "cuda"
        self.device = CudaDevice(0) if self.on_gpu else SimDevice()
        self.stream = self.device.stream()
        self.hopper = not self.on_gpu or self.device.info.capability >= 90
        self.kernels = {k.key: k for k in ((FLIP, DEPENDENT_FLIP, GRAM) if self.hopper else (FLIP,))}
        if self.on_gpu:
            with CompilePool(self.device.info.capability, KernelCache(cache_folder)) as pool:
                futures = {key: pool.submit(source) for key, source in self.kernels.items()}
            self.kernels = {key: future.result() for key, future in futures.items()}

    def need_hopper(self):
        if not self.hopper:
            pytest.skip("needs sm_90 or later")

    def engine(self, *programs, **fields):
        if self.on_gpu:
            fields = {"target": self.device.target, "binaries": self.kernels, "report": {"assumed": []}} | fields
            return ProgramEngine(plan_of(*programs, **fields), self.device)
        return ProgramEngine(plan_of(*programs, **fields), self.device, self.kernels, "sim")

    def array(self, array, offset=0):
        return DeviceArray(self, array, offset)
