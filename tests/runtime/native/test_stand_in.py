"""Runs this folder's GPU tests with no GPU, on a libhotroute built with AddressSanitizer and UBSan."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import hotroute
from hotroute.runtime.native.library import RUNTIME

ROOT = Path(__file__).parents[3]
SANITIZED = ("-O1", "-g", "-Wextra", "-Wno-missing-field-initializers", "-Werror", "-fsanitize=address,undefined")


def runtime_library(name):
    return subprocess.run(["gcc", f"-print-file-name={name}"], capture_output=True, text=True).stdout.strip()


def test_the_gpu_tests_pass_on_the_stand_in_under_the_sanitizers(tmp_path, monkeypatch):
    pytest.importorskip("cuda.bindings")
    monkeypatch.setenv("CC", "gcc")
    RUNTIME.compile(hotroute.__version__, library := tmp_path / RUNTIME.path.name, SANITIZED)
    tests = [*sorted(ROOT.glob("tests/runtime/native/test_*.py")), ROOT / "tests/runtime/native/on_stand_in.py"]
    command = [
        sys.executable,
        "-m",
        "tests.ep.stand_in",
        "pytest",
        "-qs",
        "-m",
        "gpu",
        "-p",
        "no:cacheprovider",
        *tests,
    ]
    environment = os.environ | {
        "PYTHONPATH": ":".join(sys.path),
        "LD_PRELOAD": f"{runtime_library('libasan.so')} {runtime_library('libstdc++.so')} {library}",
        "ASAN_OPTIONS": "detect_leaks=0:allocator_may_return_null=1:malloc_context_size=0",  # Python frees little.
        "UBSAN_OPTIONS": "halt_on_error=1",
    }
    result = subprocess.run(command, capture_output=True, text=True, cwd=ROOT, env=environment)
    assert result.returncode == 0 and re.search(r"\d+ passed", result.stdout), result.stdout[-4000:] + result.stderr
