"""The process that runs Triton's compiler and NVRTC: one JSON line in for each kernel, and one JSON line out.

It starts once per core in every cold build, so it imports nothing else heavy, not even NumPy.
"""

import base64
import ctypes
import gc
import json
import linecache
import os
import re
import signal
import sys
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

from hotroute.compiler.toolchain.nvrtc import compile_cuda

_PR_SET_PDEATHSIG = 1
_TENSOR_MEMORY_COLUMNS = 512
"""On Blackwell."""
_FILENAME = "<kernel>"


def main() -> None:
    # The closing of stdin ends an idle worker; this also ends one that is stuck in the compiler.
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # Triton prints whole programs when it fails
    _start_triton()
    for line in sys.stdin:
        try:
            request = json.loads(line)
            step = compile_cuda if "threads" in request else _assemble if request["ptx"] else _compile
            reply = step(**request)
        except Exception as error:
            reply = {"error": _explain(error)}
        print(json.dumps(reply), file=replies, flush=True)


def _start_triton() -> None:
    gc.disable()  # imports make no garbage worth looking for
    import triton

    gc.freeze()
    gc.enable()
    triton.knobs.compilation.disable_line_info = True  # it triples a cubin's size and embeds local paths
    # Triton hashes its own library, hundreds of megabytes, to key a cache that we throw away.
    triton.runtime.cache.triton_key = lambda: triton.__version__


def _options(warps: int, stages: int, blocks: int, ptxas: str, **_: object) -> dict[str, Any]:
    flags = [*([f"--minnctapersm={blocks}"] if blocks else []), *ptxas.split()]
    return {
        "num_warps": warps,
        "num_stages": stages,
        "enable_fp_fusion": True,  # the default differs between Triton versions
        "enable_reflect_ftz": False,  # or libdevice takes subnormal numbers for zero
        "sanitize_overflow": False,  # outside debug mode its checks are built only to be deleted
        "ptx_options": " ".join(flags) or None,
    }


def _assemble(ptx: str, capability: int, **rest: Any) -> dict[str, Any]:
    """Triton's last stage alone, so that its own choice of ptxas and of flags holds."""
    import triton
    from triton.backends.compiler import GPUTarget

    backend = triton.compiler.make_backend(GPUTarget("cuda", capability, 32))
    text = zlib.decompress(base64.b64decode(ptx)).decode()
    cubin = backend.make_cubin(text, {}, backend.parse_options(_options(**rest)), capability)
    return {"cubin": base64.b64encode(cubin).decode()}


def _compile(entry: str, text: str, signature: list[str], rolled: bool, capability: int, **rest: Any) -> dict[str, Any]:
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.backends.nvidia.driver import TMA_DTYPE_DEVICE_TO_HOST

    from hotroute.plan import intrinsics

    if capability < 90 and any(kind.startswith("tensordesc") for kind in signature):
        raise ValueError("TMA descriptors need sm_90 or later")
    linecache.cache[_FILENAME] = (len(text), None, text.splitlines(keepends=True), _FILENAME)  # where Triton looks
    scope: dict[str, Any] = {"__name__": "kernel", "tl": triton.language, "hr": intrinsics}
    exec(compile(text, _FILENAME, "exec"), scope)
    function = triton.jit(scope[entry])
    if len(function.arg_names) != len(signature):
        raise ValueError(f"it has {len(function.arg_names)} parameters, but its signature has {len(signature)}")

    aligned = {(place,): [["tt.divisibility", 16]] for place, kind in enumerate(signature) if kind.startswith("*")}
    source = triton.compiler.ASTSource(function, dict(zip(function.arg_names, signature, strict=True)), attrs=aligned)
    with tempfile.TemporaryDirectory() as folder, _without_unrolling() if rolled else nullcontext():
        triton.knobs.cache.dir = folder
        kernel = triton.compile(source, GPUTarget("cuda", capability, 32), _options(**rest))

    metadata = kernel.metadata
    if metadata.global_scratch_size or metadata.profile_scratch_size:
        raise ValueError("it needs global scratch memory, which launches do not have; pass descriptors as arguments")
    if (metadata.tmem_size or 0) > _TENSOR_MEMORY_COLUMNS:  # Triton itself notices only when it launches
        raise ValueError(
            f"it needs {metadata.tmem_size} columns of tensor memory, and there are {_TENSOR_MEMORY_COLUMNS}"
        )
    return {
        "entry": metadata.name,
        "cubin": base64.b64encode(kernel.asm["cubin"]).decode(),
        "ptx": base64.b64encode(zlib.compress(kernel.asm["ptx"].encode(), 1)).decode(),
        "threads": metadata.num_warps * 32,
        "shared": metadata.shared,
        "hidden": _hidden_pointers(kernel.asm["ptx"], signature),
        "maps": [
            {"data_type": TMA_DTYPE_DEVICE_TO_HOST[m["elem_type"]], "swizzle": m["swizzle"], "box": m["block_size"]}
            for m in metadata.tensordesc_meta or ()
        ],
    }


@contextmanager
def _without_unrolling() -> Iterator[None]:
    """Puts PTX's `nounroll` pragma ahead of the kernel, for which neither Triton nor ptxas has an option."""
    from triton.backends.nvidia.compiler import CUDABackend

    make_ptx = CUDABackend.make_ptx
    CUDABackend.make_ptx = lambda *given: re.sub(r"\.address_size .*", r'\g<0>\n.pragma "nounroll";', make_ptx(*given))
    try:
        yield
    finally:
        CUDABackend.make_ptx = make_ptx


def _hidden_pointers(ptx: str, signature: list[str]) -> int:
    """How many pointers Triton appended, having checked that the other parameters are what a launch will pass."""
    declarations = ptx.partition(".entry")[2].partition(")")[0]
    parameters = re.findall(r"\.param .*?\.[ubsf](\d+) [^,\[]*(?:\[(\d+)\])?", declarations)
    found = [int(bits) // 8 * int(count or 1) for bits, count in parameters]
    expected = [size for kind in signature for size in _parameter_bytes(kind)]
    hidden = len(found) - len(expected)
    if found != expected + [8] * hidden:
        raise ValueError(f"its compiled parameters have {found} bytes, but a launch would pass {expected}")
    return hidden


def _parameter_bytes(kind: str) -> list[int]:
    if kind.startswith("tensordesc"):
        rank = kind.count(",") + 1
        return [128] + [4] * rank + [8] * rank
    return [8 if kind.startswith("*") else 4]


def _explain(error: BaseException) -> str:
    """Triton gives the place in one exception and the reason in its cause."""
    message = f"{type(error).__name__}: {error}"
    cause = error.__cause__
    return message if cause is None or repr(cause) in message else f"{message}\n{_explain(cause)}"


if __name__ == "__main__":
    main()
