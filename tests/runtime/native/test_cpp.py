import ctypes
import os
import shlex
import shutil
import subprocess
import sys
from ctypes import c_size_t, c_void_p
from importlib.metadata import files
from pathlib import Path

import numpy as np
import onnx
import pytest
from typer.testing import CliRunner

from hotroute.cli.app import app
from hotroute.plan.file import read_plan
from tests.compiler.models import Case
from tests.ep.sessions import needs_real_kernels
from tests.runtime.native.binding import Context, Engine, assert_same_bits, library
from tests.runtime.native.models import BRANCHES, ROUTES, built, saved

ROOT = Path(__file__).parents[3]
STRICT = ["c++", "-std=c++14", "-Wall", "-Wextra", "-Werror"]


def printed(*flags):
    library()
    return CliRunner().invoke(app, ["native", *flags]).stdout


def installed(package, name):
    return next(file.locate() for file in files(package) if file.name == name)


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    target, flags = tmp_path_factory.mktemp("cpp") / "program.so", shlex.split(printed("--cflags", "--libs"))
    subprocess.run(
        [*STRICT, "-shared", "-fPIC", ROOT / "tests/runtime/native/program.cpp", *flags, "-o", target], check=True
    )
    return ctypes.CDLL(target)


@pytest.mark.gpu
def test_a_program_for_tensorrt_gives_pythons_bits(program, tmp_path):
    python, feed = built(BRANCHES, ROUTES["kernels"], precision="fp16"), BRANCHES.feeds[0]
    plan = saved(python, tmp_path).read_bytes()
    with Engine(plan) as engine, Context(engine) as memory:
        memory.give(feed)
        addresses = map(c_void_p, [*memory.addresses.values(), memory.stream.handle])
        assert program.infer(plan, c_size_t(len(plan)), *addresses) == 0
        assert_same_bits(memory.fetch({name: memory.empty(name) for name in "yz"}), python.run(feed))


@pytest.fixture
def command(tmp_path, monkeypatch):
    (tmp_path / "hotroute").write_text(f'#!/bin/sh\nexec "{sys.executable}" -m hotroute "$@"\n')
    (tmp_path / "hotroute").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "src"))
    return tmp_path / "hotroute"


@pytest.mark.parametrize("change", ["none", "copied again", "model", "weights", "in the build"])
def test_a_model_that_changes_after_parsing_is_refused(program, command, tmp_path, change):
    def save(folder, op, weight):
        model = Case(f"(float[4] x) => (float[4] y) {{ y = {op}(x, w) }}", {"w": np.full(4, weight, "f4")}, []).model
        (tmp_path / folder).mkdir()
        onnx.save(model, tmp_path / folder / "m.onnx", save_as_external_data=True, location="w.bin", size_threshold=0)
        return tmp_path / folder / "m.onnx"

    model, same, other = save("used", "Add", 1), save("same", "Add", 1), save("other", "Mul", 2)
    os.utime(model.with_name("w.bin"), (0, 0))
    script = command.read_text()
    changes = {
        "none": lambda: None,
        "copied again": lambda: shutil.copy(same, model),
        "model": lambda: shutil.copy(other, model),
        "weights": lambda: shutil.copy(other.with_name("w.bin"), model.parent),
        "in the build": lambda: command.write_text(script.replace("exec", f"cp '{other}' '{model}'; exec", 1)),
    }
    is_refused = ctypes.c_bool(change not in ("none", "copied again"))
    assert program.build_after(bytes(model), ctypes.CFUNCTYPE(None)(changes[change]), is_refused) == 0


def test_the_builder_runs_the_command(program, command, tmp_path):
    onnx.save(Case("(float[n, 4] x) => (float[n, 4] y) { y = Relu(x) }", {}, []).model, model := tmp_path / "a b.onnx")
    assert program.build(bytes(model), bytes(tmp_path / "a.plan")) == 0
    plan = read_plan(tmp_path / "a.plan")
    assert (plan.route, plan.settings["profile"]) == ("-precision=fp16", [{"x": [[1, 4], [2, 4], [3, 4]]}])


@pytest.mark.skipif(not shutil.which("cmake"), reason="needs CMake")
def test_cmake_finds_the_library(tmp_path):
    (tmp_path / "main.c").write_text("#include <hotroute/runtime.h>\nint main(void) { return !*hotroute_version(); }")
    (tmp_path / "CMakeLists.txt").write_text(
        "cmake_minimum_required(VERSION 3.17)\nproject(main C)\nfind_package(hotroute REQUIRED)\n"
        "add_executable(main main.c)\ntarget_link_libraries(main hotroute::hotroute)"
    )
    for command in (
        ["cmake", ".", f"-Dhotroute_DIR={printed('--cmake').strip()}"],
        ["cmake", "--build", "."],
        "./main",
    ):
        subprocess.run(command, cwd=tmp_path, check=True)


@pytest.fixture
def example(tmp_path):
    runtime = installed("nvidia-cuda-runtime", "libcudart.so.13")
    flags = ["-isystem", installed("triton", "cuda_runtime_api.h").parent, runtime, f"-Wl,-rpath,{runtime.parent}"]
    flags += shlex.split(printed("--cflags", "--libs"))

    def run(*arguments):
        subprocess.run([*STRICT, ROOT / "examples/native/infer.cpp", *flags, "-o", tmp_path / "infer"], check=True)
        return subprocess.run(["./infer", *arguments], cwd=tmp_path, capture_output=True, text=True)

    return run


def test_the_example_says_why_a_plan_is_refused(example):
    result = example(ROOT / "tests/formats/v1/kernels.plan")
    assert result.returncode == 1 and "hotroute rebuild" in result.stderr


@pytest.mark.gpu
def test_the_example_gives_pythons_bits(example, tmp_path):
    needs_real_kernels("cuda")
    python, feed = built(BRANCHES, ROUTES["kernels"], precision="fp16"), BRANCHES.feeds[0]
    feed["x"].tofile(tmp_path / "x.bin")
    result = example(saved(python, tmp_path), "x=5x64:x.bin")
    assert result.stdout == "y 0.out\nz 1.out\n", result.stderr
    assert np.fromfile(tmp_path / "0.out", np.float32).tobytes() == python.run(feed)["y"].tobytes()
