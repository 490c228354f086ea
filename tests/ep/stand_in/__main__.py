"""Runs a module as if this machine had two H100s: `python -m tests.ep.stand_in pytest -m gpu tests/ep`.

The driver is the one beside this file, and kernels run on the simulator. Everything else is the product's own.
"""

import ctypes
import dataclasses
import json
import os
import runpy
import sys
from concurrent.futures import Future
from contextlib import AbstractContextManager
from functools import partial
from types import SimpleNamespace

from tests.ep.stand_in import cublaslt, driver, modules


class SourcePool(AbstractContextManager):
    """Its "binaries" hold the kernel's source."""

    def start(self):
        pass

    def close(self):
        pass

    def __exit__(self, *_):
        pass

    def submit(self, source):
        from hotroute.plan.program import Binary, MapLayout

        descriptors = (kind for kind in source.signature if kind.startswith("tensordesc"))
        maps = tuple(MapLayout(0, 0, (1,) * (1 + kind.count(","))) for kind in descriptors)
        future = Future()
        future.set_result(Binary(source.entry, json.dumps(dataclasses.asdict(source)).encode(), 32, 0, 0, maps))
        return future


def simulate_kernels():
    from hotroute.compiler import build as compiler
    from hotroute.compiler.autotune import timed
    from hotroute.plan.program import Launch
    from hotroute.runtime.cuda.device import CudaDevice
    from hotroute.runtime.cuda.driver import check, cu
    from hotroute.runtime.cuda.launch import KernelLaunch
    from hotroute.runtime.cuda.recording import Call, library_work
    from hotroute.runtime.sim.device import SimDevice

    modules.install(simulator := SimDevice())
    choose = compiler.GpuCompiler._choose

    def load(self, binary):
        return modules.load(simulator, binary.cubin)

    def prepare(self, step, *arguments):
        work = partial(simulator.prepare(step, *arguments), 0)
        if isinstance(step.call, Launch):
            binary = SimpleNamespace(entry=step.call.kernel, shared=0)
            kernel = SimpleNamespace(binary=binary, function=cu.CUfunction(driver.kernel(work)))
            return KernelLaunch(self._context, kernel, (1, 1, 1), (1, 1, 1), [], step.call.dependent)
        library = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_size_t)(partial(driver.launch, work))
        return library_work(self._context, lambda stream: Call(library, (stream,)), lambda s: check((s,), "multiply"))

    def untimed(self, graph, tasks, route, *rest):
        return choose(self, graph, tasks, route.set(compiler.BUDGET, 0), *rest)

    CudaDevice.load, CudaDevice.prepare, CudaDevice.library_version = load, prepare, lambda self: 0
    timed.has_nvrtc = lambda: False
    compiler.CompilePool, compiler.GpuCompiler._choose = lambda *_, **__: SourcePool(), untimed


def main():
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    driver.install()
    cublaslt.install()
    simulate_kernels()
    del sys.argv[0]
    try:
        runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
        status = 0
    except SystemExit as stop:
        status = stop.code or 0
    if isinstance(status, str):
        print(status, file=sys.stderr)
    sys.stdout.flush()
    os._exit(status if isinstance(status, int) else 1)  # The driver is Python, so nothing may call it during exit.


if __name__ == "__main__":
    main()
