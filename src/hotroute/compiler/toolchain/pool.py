"""Compiles kernels on all cores, in worker processes, so that a crash in the compiler costs one candidate."""

import base64
import contextlib
import dataclasses
import errno
import json
import os
import select
import signal
import struct
import subprocess
import sys
import tempfile
import threading
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any, Self

from hotroute.compiler.toolchain.kernel_cache import KernelCache, binary_from
from hotroute.core.errors import Error
from hotroute.core.files import scratch_folder
from hotroute.model.ort.cores import usable_threads
from hotroute.plan.kernel import CudaSource, KernelSource
from hotroute.plan.program import Binary

_COMPILER_SETTINGS = (
    "TRITON_",
    "MLIR_",
    "LLVM_",
    "PTXAS_",
    "NVPTX_",
    "DISABLE_LLVM_",
    "DISABLE_PTXAS_",
    "DISABLE_MMA_",
)
"""Workers do not inherit variables with these prefixes, which would change a kernel and not its cache key."""
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_ROOM = 4 << 20
"""With less than this to spare, a failure is put down to the temporary folder."""
_ELF_TABLES = struct.Struct("<32xQQ6xHHHH")


class CompileError(Error):
    """A kernel that did not compile. The message holds the compiler's own."""


class CompilePool:
    """Starts workers as they are needed, up to `workers` or the usable cores. A compile may take `timeout` seconds.

    Leaving the `with` block finishes what was submitted, or abandons it if an exception is on its way out.
    """

    def __init__(self, capability: int, cache: KernelCache, workers: int | None = None, timeout: float = 300) -> None:
        if capability < 80:
            raise Error(f"Kernels need compute capability 8.0 (sm_80) or later, not sm_{capability}")
        if workers is not None and workers < 1:
            raise Error(f"Compiling needs at least one worker, not {workers}")
        self._capability, self._cache, self._timeout = capability, cache, timeout
        self._size = workers or usable_threads()
        self._threads = ThreadPoolExecutor(self._size, "hotroute-compile")
        self._lock = threading.Lock()
        self._futures: dict[str, Future[Binary]] = {}
        self._idle: list[_Worker] = []
        self._busy: set[_Worker] = set()
        self._abandoned = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        try:
            if failure is None:
                self._threads.shutdown()
        finally:
            self.close()

    def close(self) -> None:
        """Abandons what was submitted, and ends the workers."""
        with self._lock:
            self._abandoned = True
            for worker in self._busy:
                worker.kill()
        self._threads.shutdown(cancel_futures=True)
        while self._idle:
            self._idle.pop().close()

    def start(self) -> None:
        """Has workers import the compiler now, on the cores that the caller leaves free."""
        for _ in range(self._size - 1 - len(self._idle)):
            self._threads.submit(self._add_worker)

    def _add_worker(self) -> None:
        with contextlib.suppress(Error), self._lock:  # The first compile will meet the same error.
            if not self._abandoned and len(self._idle) + len(self._busy) < self._size:
                self._idle.append(_Worker())

    def settle(self) -> None:
        """Leaves the workers idle, so that none competes with a timing. What has not started is dropped."""
        wait([future for future in list(self._futures.values()) if not future.cancel()])

    def submit(self, source: KernelSource) -> Future[Binary]:
        """Equal sources share one future, which fails with a `CompileError`, or an `Error` if the disk is at fault."""
        if source.reserve:  # It changes only the launch.
            return _reserving(self.submit(dataclasses.replace(source, reserve=0)), source.reserve)
        with self._lock:
            future = self._futures.get(source.key)
            if future is None or future.cancelled():
                if cached := self._cache.get(source, self._capability):
                    future = Future()
                    future.set_result(cached)
                else:
                    future = self._threads.submit(self._compile, source)
                self._futures[source.key] = future
            return future

    def _compile(self, source: KernelSource) -> Binary:
        worker = self._take_worker()
        try:
            if source.ptxas and not isinstance(source, CudaSource):
                return self._reassemble(worker, source)
            return self._translate(worker, source)[0]
        finally:
            with self._lock:
                self._busy.remove(worker)
                self._idle.append(worker)

    def _translate(self, worker: "_Worker", source: KernelSource) -> tuple[Binary, str]:
        reply = worker.ask(source, self._capability, self._timeout)
        binary = binary_from(reply, base64.b64decode(reply["cubin"]))
        self._cache.put(source, self._capability, binary, reply["ptx"])
        return binary, reply["ptx"]

    def _reassemble(self, worker: "_Worker", source: KernelSource) -> Binary:
        """Runs ptxas alone, on the PTX of the same kernel without its flags."""
        plain = dataclasses.replace(source, ptxas="")
        binary, ptx = self._cache.get_with_ptx(plain, self._capability) or self._translate(worker, plain)
        reply = worker.ask(source, self._capability, self._timeout, ptx)
        binary = dataclasses.replace(binary, cubin=base64.b64decode(reply["cubin"]))
        self._cache.put(source, self._capability, binary)
        return binary

    def _take_worker(self) -> "_Worker":
        with self._lock:
            if self._abandoned:
                raise CancelledError
            while self._idle and not self._idle[-1].alive:
                self._idle.pop().close()
            worker = self._idle.pop() if self._idle else _Worker()
            self._busy.add(worker)
            return worker


def _reserving(compiling: Future[Binary], nbytes: int) -> Future[Binary]:
    future: Future[Binary] = Future()
    future.set_running_or_notify_cancel()

    def finish(_: object) -> None:
        try:
            binary = compiling.result()
            future.set_result(dataclasses.replace(binary, shared=max(binary.shared, nbytes)))
        except BaseException as error:
            future.set_exception(error)

    compiling.add_done_callback(finish)
    return future


class _Worker:
    """One process. It dies with the thread that started it, and the pool's threads last as long as the pool."""

    def __init__(self) -> None:
        self._resources = contextlib.ExitStack()
        try:
            self._scratch = self._resources.enter_context(scratch_folder(prefix="hotroute-compile-"))
            self._log = Path(self._scratch, "stderr")
            log = self._log.open("ab")
        except OSError as error:
            raise _unwritable(os.fsdecode(tempfile.tempdir or ""), error.strerror) from error
        with log:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "hotroute.compiler.toolchain.worker"],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                env=_environment(self._scratch),
                start_new_session=True,  # Ctrl-C goes to the parent alone, and ptxas can be killed with its worker
            )

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    def ask(self, source: KernelSource, capability: int, timeout: float, ptx: str = "") -> dict[str, Any]:
        requests, replies = self._process.stdin, self._process.stdout
        assert requests is not None and replies is not None
        try:
            os.truncate(self._log, 0)
        except OSError as error:
            raise self._folder_error(error.strerror) from error
        with contextlib.suppress(BrokenPipeError):  # a dead worker shows below, as a missing reply
            request = {**dataclasses.asdict(source), "capability": capability, "ptx": ptx}
            requests.write(json.dumps(request).encode() + b"\n")
            requests.flush()
        poller = select.poll()
        poller.register(replies, select.POLLIN)
        if not poller.poll(timeout * 1000):
            self.kill()
            reason = f"the compiler was stopped after {timeout:g} s"
        elif not (line := replies.readline()).endswith(b"\n"):
            reason = f"the compiler died with status {self._process.wait()}"
        elif "error" in (reply := json.loads(line)):
            reason = reply["error"]
        elif not _is_whole(base64.b64decode(reply["cubin"])):
            raise self._folder_error("a compiled kernel was cut short as it was written")
        else:
            return dict(reply)
        if cause := self._folder_fault(reason):
            raise self._folder_error(cause)
        raise CompileError(f"Kernel {source.entry} did not compile for sm_{capability}: {reason}{self._diagnostics()}")

    def kill(self) -> None:
        if self.alive:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()

    def close(self) -> None:
        self.kill()
        with contextlib.suppress(BrokenPipeError), self._process:  # closes the pipes
            self._resources.close()

    def _folder_fault(self, reason: str) -> str | None:
        """The compiler may not say why it failed, and has freed its own files by now, so this looks at both."""
        if named := [text for text in map(os.strerror, _NO_ROOM) if text in reason]:
            return named[0]
        try:
            with tempfile.TemporaryFile(dir=self._scratch) as probe:
                probe.write(bytes(_ROOM))
        except OSError as error:
            return error.strerror
        return None

    def _folder_error(self, cause: str | None) -> Error:
        return _unwritable(os.path.dirname(self._scratch), cause)

    def _diagnostics(self) -> str:
        """MLIR and LLVM write their reasons to stderr, among dumps of the whole program."""
        lines = self._log.read_text(errors="replace").splitlines()
        reasons = [line for line in lines if "error" in line.lower() or "Assertion" in line]
        return "".join(f"\n{line[:500]}" for line in reasons[:5] or lines[-5:])


def _environment(scratch: str) -> dict[str, str]:
    # Some distributions of Triton find ptxas and libdevice only through their TRITON_*_PATH variables.
    kept = {k: v for k, v in os.environ.items() if not k.startswith(_COMPILER_SETTINGS) or k.endswith("_PATH")}
    return kept | {
        "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
        "TMPDIR": scratch,
        "TRITON_HOME": scratch,
        "TRITON_BACKENDS_IN_TREE": "1",  # skips reading the entry points of every installed package
    }


def _is_whole(cubin: bytes) -> bool:
    """ptxas reports success when the disk cuts its output short. It writes the ELF header tables last."""
    if len(cubin) < _ELF_TABLES.size:
        return False
    programs, sections, program_size, program_count, section_size, section_count = _ELF_TABLES.unpack_from(cubin)
    return bool(max(programs + program_size * program_count, sections + section_size * section_count) <= len(cubin))


def _unwritable(folder: str, cause: str | None) -> Error:
    return Error(
        f"Cannot compile kernels in the temporary folder{folder and f' {folder}'}: {cause}; "
        "make room there, or set TMPDIR to a folder that can be written"
    )
