"""Compiles CUDA C++ kernels. Only compile workers call `compile_cuda`."""

import base64
from contextlib import suppress
from functools import cache
from typing import Any

_WHEELS = ("cuda-bindings", "nvidia-cuda-nvrtc", "nvidia-cuda-runtime")
_ELEMENTS = {
    "fp32": "float",
    "fp64": "double",
    "i32": "int",
    "u32": "unsigned",
    "i64": "long long",
    "u64": "unsigned long long",
}
# A launch cannot tell what a kernel's parameters are, so the compiler is made to compare them with the arguments.
# A pointer to anything but a plain number, such as float4 or __half, is taken on trust.
_CHECKS = """
#line 1 "the launch"
namespace hotroute_check {
enum Kind { other, whole, real };
template <class T> struct is { static constexpr Kind kind = other; static constexpr int size = 0; };
template <class T> struct is<const T> : is<T> {};
#define HOTROUTE_IS(T, K) \\
    template <> struct is<T> { static constexpr Kind kind = K; static constexpr int size = sizeof(T); };
HOTROUTE_IS(float, real) HOTROUTE_IS(double, real) HOTROUTE_IS(int, whole) HOTROUTE_IS(unsigned, whole)
HOTROUTE_IS(long, whole) HOTROUTE_IS(unsigned long, whole)
HOTROUTE_IS(long long, whole) HOTROUTE_IS(unsigned long long, whole)
template <class A, class B> constexpr bool alike = is<A>::kind == is<B>::kind && is<A>::size == is<B>::size;
template <class P, class A> constexpr bool takes = is<P>::kind != other && alike<P, A>;
template <class P, class A> constexpr bool takes<P*, A*> = is<P>::kind == other || alike<P, A>;
template <int N, class... P> struct nth { using type = void; };
template <class F, class... P> struct nth<0, F, P...> { using type = F; };
template <int N, class F, class... P> struct nth<N, F, P...> : nth<N - 1, P...> {};
template <class F> struct kernel;
template <class... P> struct kernel<void (*)(P...)> {
    static constexpr int count = sizeof...(P);
    template <int N, class A> static constexpr bool fits = takes<typename nth<N, P...>::type, A>;
};
}
"""


def toolchain() -> str:
    """What decides the cubin, besides the source and this file."""
    import importlib.metadata  # slow to import, and every compile worker imports this module

    found = []
    for wheel in _WHEELS:
        with suppress(importlib.metadata.PackageNotFoundError):
            found.append(f"{wheel} {importlib.metadata.version(wheel)}")
    return ", ".join(found)


@cache
def has_nvrtc() -> bool:
    try:
        from cuda.bindings import nvrtc

        return bool(nvrtc.nvrtcVersion()[1] >= 12)
    except Exception:  # A missing library is not an ImportError.
        return False


def compile_cuda(
    entry: str,
    text: str,
    signature: list[str],
    threads: int,
    shared: int,
    ptxas: str,
    capability: int,
    maps: list[dict[str, Any]] | None = None,
    **_: object,
) -> dict[str, Any]:
    """The compiler's own kernels come with their `maps`. A plugin's get headers, and a check of their parameters."""
    if not has_nvrtc():
        raise ValueError("CUDA C++ needs NVRTC; run: pip install 'hotroute[cuda]'")
    from cuda.bindings import nvrtc

    def call(function: Any, *arguments: Any) -> Any:
        status, *results = function(*arguments)
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            raise ValueError(f"NVRTC failed with {status.name}")
        return results[0] if results else None

    flags = [f"--gpu-architecture=sm_{capability}{'a' * (capability == 90)}", "--std=c++17"]
    if maps is None:
        text += _checks(entry, signature)
        flags += [f"--include-path={folder}" for folder in _headers()]
    else:
        flags.append("--device-as-default-execution-space")  # NVRTC 13.0 takes a generic lambda for host code
    flags += [f"--ptxas-options={flag}" for flag in (f"--maxntid={threads}", *ptxas.split())]
    program = call(nvrtc.nvrtcCreateProgram, text.encode(), b"source", 0, [], [])
    try:
        call(nvrtc.nvrtcAddNameExpression, program, entry.encode())
        if nvrtc.nvrtcCompileProgram(program, len(flags), [flag.encode() for flag in flags])[0]:
            log = bytearray(call(nvrtc.nvrtcGetProgramLogSize, program))
            call(nvrtc.nvrtcGetProgramLog, program, log)
            raise ValueError(log.rstrip(b"\0").decode(errors="replace").strip())
        cubin = bytearray(call(nvrtc.nvrtcGetCUBINSize, program))
        call(nvrtc.nvrtcGetCUBIN, program, cubin)
        name = call(nvrtc.nvrtcGetLoweredName, program, entry.encode()).decode()
    finally:
        nvrtc.nvrtcDestroyProgram(program)
    launch = {"threads": threads, "shared": shared, "hidden": 0, "maps": maps or []}
    return {"entry": name, "cubin": base64.b64encode(cubin).decode(), "ptx": "", **launch}


def _checks(entry: str, signature: list[str]) -> str:
    kernel = f"hotroute_check::kernel<decltype(&{entry})>"
    claims = {f"{kernel}::count == {len(signature)}": f"the launch passes {len(signature)} arguments"}
    for place, kind in enumerate(signature):
        passed = _ELEMENTS.get(kind.lstrip("*"), "void") + "*" * kind.startswith("*")
        claims[f"{kernel}::fits<{place}, {passed}>"] = f"the launch passes {kind} for parameter {place}"
    return _CHECKS + "".join(f'static_assert({claim}, "{reason}");\n' for claim, reason in claims.items())


def _headers() -> list[str]:
    """Where cuda_fp16.h and its like are, if they are installed."""
    from cuda import pathfinder

    folders = (pathfinder.find_nvidia_header_directory(name) for name in ("cudart", "cccl"))
    return [folder for folder in folders if folder]
