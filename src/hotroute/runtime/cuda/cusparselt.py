"""Sparse `Gemm` steps on cuSPARSELt, through ctypes. The numbers here are those of cusparseLt.h and cusparse.h.

The library's bias runs down its result's rows, so it is given the transposed problem: its sparse A is our weights,
n x k, and its column-major result is our row-major one.
"""

import ctypes
import threading
from collections.abc import Callable, Hashable
from ctypes import byref, c_char_p, c_float, c_int, c_int64, c_size_t, c_uint32, c_void_p
from functools import cache, partial
from typing import Any
from weakref import WeakValueDictionary

from hotroute.core.errors import Error
from hotroute.core.sizes import Sizes, evaluate
from hotroute.core.tensors import BFLOAT16, FLOAT16
from hotroute.plan.program import Gemm, Pointer
from hotroute.runtime.cuda.cublaslt import aligned_workspace
from hotroute.runtime.cuda.driver import PrimaryContext, cu
from hotroute.runtime.cuda.recording import Call, library_work
from hotroute.runtime.cuda.resources import Memory, Stream

_DATA_TYPES = {FLOAT16: 2, BFLOAT16: 14}
_COLUMN_MAJOR, _ROW_MAJOR = 1, 2
_AS_IS, _TRANSPOSED = 0, 1
_HALF_ZEROS, _COMPUTE_32F, _DEFAULT_ALGORITHM = 0, 2, 0
_MATMUL_RELU, _MATMUL_BIAS_POINTER = 0, 8
_CONFIG_ID, _CONFIG_COUNT = 0, 1

_USABLE_CONFIGS = 36
"""Version 0.8 plans 50 on an H100, and those from here on end in an illegal instruction, which kills the context."""
_OVERREAD = 1 << 14
"""Its kernels copy whole tiles of metadata, which may end past the size that it reports for small weights."""
_ALIGNMENT = 16
_OLDEST, _NEWEST = (0, 8), (0, 10)
"""The versions whose headers declare these numbers, signatures and sizes. All three have changed between others."""
_WANTED = "and hotroute needs 0.8 to 0.10; run `pip install 'hotroute[sparse]'`"
_MAJOR_VERSION, _MINOR_VERSION = 0, 1
_OPAQUE_BYTES = 512
_ZERO, _ONE = c_float(0), c_float(1)

_MATRIX = [c_void_p, c_void_p, c_int64, c_int64, c_int64, c_uint32, c_int, c_int]
_ATTRIBUTE = [c_void_p, c_void_p, c_int, c_void_p, c_size_t]
_SIGNATURES: dict[str, list[Any]] = {
    "Init": [c_void_p],
    "Destroy": [c_void_p],
    "GetErrorName": [c_int],
    "DenseDescriptorInit": _MATRIX,
    "StructuredDescriptorInit": [*_MATRIX, c_int],
    "MatDescriptorDestroy": [c_void_p],
    "MatmulDescriptorInit": [c_void_p, c_void_p, c_int, c_int, *[c_void_p] * 4, c_int],
    "MatmulDescSetAttribute": _ATTRIBUTE,
    "MatmulAlgSelectionInit": [c_void_p, c_void_p, c_void_p, c_int],
    "MatmulAlgSelectionDestroy": [c_void_p],
    "MatmulAlgSetAttribute": _ATTRIBUTE,
    "MatmulAlgGetAttribute": _ATTRIBUTE,
    "MatmulPlanInit": [c_void_p] * 4,
    "MatmulPlanDestroy": [c_void_p],
    "MatmulGetWorkspace": [c_void_p] * 3,
    "Matmul": [*[c_void_p] * 10, c_int],
    "SpMMAPruneCheck2": [c_void_p, c_void_p, c_int, c_int, *[c_void_p] * 3],
    "SpMMACompressedSize2": [c_void_p] * 4,
    "SpMMACompress2": [c_void_p, c_void_p, c_int, c_int, *[c_void_p] * 4],
}


class Refused(Error):
    """The library is missing or cannot run this matmul, which a dense one still can."""


@cache
def _library() -> ctypes.CDLL:
    try:
        from cuda.pathfinder import load_nvidia_dynamic_lib

        library = ctypes.CDLL(load_nvidia_dynamic_lib("cusparseLt").abs_path)
        version = _version(library)
        if not _OLDEST <= version <= _NEWEST:
            raise Refused(f"cuSPARSELt is version {version[0]}.{version[1]}, {_WANTED}")
        for name, parameters in _SIGNATURES.items():
            getattr(library, f"cusparseLt{name}").argtypes = parameters
    except Refused:
        raise
    except (ImportError, RuntimeError, OSError, AttributeError, ValueError) as error:
        raise Refused(f"cuSPARSELt was not found, {_WANTED}") from error
    library.cusparseLtGetErrorName.restype = c_char_p
    return library


def _version(library: ctypes.CDLL) -> tuple[int, int]:
    """Asked for without a handle, whose size depends on the answer."""
    major, minor = c_int(), c_int()
    library.cusparseLtGetProperty(_MAJOR_VERSION, byref(major))
    library.cusparseLtGetProperty(_MINOR_VERSION, byref(minor))
    return major.value, minor.value


def _call(name: str, *arguments: Any) -> None:
    _check(name, getattr(_library(), f"cusparseLt{name}")(*arguments))


def _check(name: str, status: int) -> None:
    if status:
        raise Refused(f"cusparseLt{name} gave {_library().cusparseLtGetErrorName(status).decode()}")


class _Opaque:
    """An object in our memory, which ctypes passes as its address. It keeps alive those that it was made from."""

    def __init__(
        self, context: PrimaryContext, make: str, destroy: str | None, handle: "_Opaque | None", *arguments: Any
    ) -> None:
        storage = ctypes.create_string_buffer(_OPAQUE_BYTES + _ALIGNMENT)
        address = ctypes.addressof(storage) + -ctypes.addressof(storage) % _ALIGNMENT
        self._as_parameter_, self._held = c_void_p(address), (storage, handle, arguments)
        _call(make, *([handle] if handle else []), self, *arguments)
        if destroy:
            function = getattr(_library(), f"cusparseLt{destroy}")
            context.own(self, lambda _: function(address), self._held)


class Handle(_Opaque):
    """The library's state for one GPU, and the plans and compressed weights that its calls share."""

    def __init__(self, context: PrimaryContext) -> None:
        self.context, self._lock = context, threading.RLock()
        self._compressed: WeakValueDictionary[tuple[int, Hashable], _Compressed] = WeakValueDictionary()
        self._plans: WeakValueDictionary[Hashable, _Opaque] = WeakValueDictionary()
        self.launching = threading.Lock()
        """The library does not say that two threads may use one plan."""
        with context.current():
            super().__init__(context, "Init", "Destroy", None)

    def make(self, make: str, destroy: str | None, *arguments: Any) -> _Opaque:
        return _Opaque(self.context, make, destroy, self, *arguments)

    def plan(self, key: Hashable, make: Callable[[], _Opaque]) -> _Opaque:
        """Version 0.8 takes about half a second to make a plan, even one just like the last."""
        with self._lock:
            if (found := self._plans.get(key)) is None:
                found = self._plans[key] = make()
            return found

    def compressed(self, address: int, layout: Hashable, weights: _Opaque) -> "_Compressed":
        with self._lock:
            if (found := self._compressed.get((address, layout))) is None:
                found = self._compressed[address, layout] = _Compressed(self, weights, address)
            return found

    def forget(self, address: int, nbytes: int) -> None:
        """This memory is new, so what was compressed from its addresses was other weights."""
        with self._lock:
            for key in self._within(address, nbytes):
                self._compressed.pop(key, None)

    def renew(self, address: int, nbytes: int) -> None:
        with self._lock, self.context.current():
            for compressed in self._within(address, nbytes).values():
                compressed.fill()

    def _within(self, address: int, nbytes: int) -> dict[tuple[int, Hashable], "_Compressed"]:
        return {key: found for key, found in self._compressed.items() if 0 <= key[0] - address < nbytes}


class _Compressed:
    """The library's own form of the weights at `source`."""

    def __init__(self, handle: Handle, weights: _Opaque, source: int) -> None:
        self._handle, self._weights, self._source = handle, weights, source
        nbytes, self._scratch_bytes = c_size_t(), c_size_t()
        _call("SpMMACompressedSize2", handle, weights, byref(nbytes), byref(self._scratch_bytes))
        self.memory = Memory(handle.context, nbytes.value + _OVERREAD)
        self.fill()

    def fill(self) -> None:
        """Compressing would drop values from weights that are not 2:4, so they are checked."""
        context, faults = self._handle.context, c_int(1)
        dense = self._handle, self._weights, 1, _AS_IS, self._source
        scratch, flag, stream = Memory(context, self._scratch_bytes.value), Memory(context, 4), Stream(context)
        try:
            context.call("clear a flag", cu.cuMemsetD8Async, flag.address, 0, 4, stream.handle)
            _call("SpMMAPruneCheck2", *dense, flag.address, stream.handle)
            context.call("read a flag", cu.cuMemcpyDtoHAsync, ctypes.addressof(faults), flag.address, 4, stream.handle)
            _call("SpMMACompress2", *dense, self.memory.address, scratch.address, stream.handle)
        finally:
            context.call("compress sparse weights", cu.cuStreamSynchronize, stream.handle)
        if faults.value:
            raise Refused("its weights are not 2:4 sparse")


class Problem:
    """A sparse `Gemm` at fixed sizes and addresses. Every method may raise `Refused`."""

    def __init__(self, handle: Handle, gemm: Gemm, locate: Callable[[Pointer], int], sizes: Sizes) -> None:
        m, n, k = (evaluate(size, sizes) for size in (gemm.m, gemm.n, gemm.k))
        self._handle, self._gemm, self._locate, self._shape = handle, gemm, locate, (n, k)
        self._workspace, self._workspace_bytes = aligned_workspace(gemm, locate)
        addend = gemm.addend or gemm.out
        types = {matrix.dtype for matrix in (gemm.a, gemm.b, addend, gemm.out)}
        plain = (gemm.a.column_stride, gemm.b.row_stride, addend.row_stride) == (1, 1, gemm.out.row_stride)
        aligned = not any(locate(matrix.base) % _ALIGNMENT for matrix in (gemm.a, gemm.b, addend, gemm.out))
        if len(types) > 1 or gemm.a.dtype not in _DATA_TYPES or not plain or not aligned:
            raise Refused("its types or layouts do not suit cuSPARSELt")
        pitches = (evaluate(size, sizes) for size in (gemm.a.row_stride, gemm.b.column_stride, gemm.out.row_stride))
        self._facts = m, n, k, *pitches, gemm.a.dtype, gemm.activation, gemm.bias and locate(gemm.bias)
        """All that a plan is made from, but for its algorithm."""

        def matrix(kind: str, rows: int, columns: int, pitch: Any, *rest: int) -> _Opaque:
            facts = rows, columns, evaluate(pitch, sizes), _ALIGNMENT, _DATA_TYPES[gemm.a.dtype]
            return handle.make(f"{kind}DescriptorInit", "MatDescriptorDestroy", *facts, *rest)

        with handle.context.current():
            self._weights = matrix("Structured", n, k, gemm.b.column_stride, _ROW_MAJOR, _HALF_ZEROS)
            inputs = matrix("Dense", m, k, gemm.a.row_stride, _ROW_MAJOR)
            out = matrix("Dense", n, m, gemm.out.row_stride, _COLUMN_MAJOR)
            self._operation = handle.make(
                "MatmulDescriptorInit", None, _AS_IS, _TRANSPOSED, self._weights, inputs, out, out, _COMPUTE_32F
            )
            if gemm.bias is not None:
                self._set("MatmulDesc", self._operation, _MATMUL_BIAS_POINTER, c_void_p(locate(gemm.bias)))
            if gemm.activation == "relu":
                self._set("MatmulDesc", self._operation, _MATMUL_RELU, c_int(1))

    def algorithms(self, limit: int) -> list[bytes]:
        """The first `limit` of the library's configurations, which are in no order of merit."""
        count, found = c_int(), []
        with self._handle.context.current():
            _call("MatmulAlgGetAttribute", self._handle, self._selection(), _CONFIG_COUNT, byref(count), 4)
            for number in range(min(count.value, limit, _USABLE_CONFIGS)):
                try:
                    self._plan(algorithm := number.to_bytes(64, "little"))
                except Refused:
                    continue
                found.append(algorithm)
        return found

    def prepare(self) -> Callable[[int], None]:
        """The call. The weights must be in place."""
        gemm, locate, context = self._gemm, self._locate, self._handle.context
        layout = self._shape, gemm.b.column_stride, gemm.b.dtype
        with context.current():
            plan = self._plan(gemm.algorithm)
            compressed = self._handle.compressed(locate(gemm.b.base), layout, self._weights)
        beta = _ZERO if gemm.addend is None else _ONE
        addresses = [locate(matrix.base) for matrix in (gemm.addend or gemm.out, gemm.out)]

        def call_on(stream: int) -> Call:
            operands = byref(_ONE), compressed.memory.address, locate(gemm.a.base), byref(beta), *addresses
            arguments = self._handle, plan, *operands, self._workspace, byref(c_void_p(stream)), 1
            return Call(_library().cusparseLtMatmul, arguments, self._handle.launching)

        return library_work(context, call_on, partial(_check, "Matmul"))

    def _selection(self) -> _Opaque:
        return self._handle.make(
            "MatmulAlgSelectionInit", "MatmulAlgSelectionDestroy", self._operation, _DEFAULT_ALGORITHM
        )

    def _plan(self, algorithm: bytes) -> _Opaque:
        def make() -> _Opaque:
            selection = self._selection()  # This is the slow part, but version 0.8 crashes if two plans share one.
            if algorithm:
                self._set("MatmulAlg", selection, _CONFIG_ID, c_int(int.from_bytes(algorithm[:4], "little")))
            return self._handle.make("MatmulPlanInit", "MatmulPlanDestroy", self._operation, selection)

        plan, needed = self._handle.plan((self._facts, algorithm), make), c_size_t()
        _call("MatmulGetWorkspace", self._handle, plan, byref(needed))
        if needed.value > self._workspace_bytes:
            raise Refused(f"cuSPARSELt wants a workspace of {needed.value:,} bytes")
        return plan

    def _set(self, kind: str, target: _Opaque, attribute: int, value: Any) -> None:
        _call(f"{kind}SetAttribute", self._handle, target, attribute, byref(value), ctypes.sizeof(value))
