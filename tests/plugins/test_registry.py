"""How plugins are found."""

import importlib
import os
import py_compile
import sys

import numpy as np
import onnx
import pytest
from numpy.testing import assert_array_equal

import hotroute
from hotroute import cli, plugins, trtexec
from hotroute.plugins import registry
from tests.plugins.models import single

pytestmark = pytest.mark.usefixtures("scratch_registry")

FEED = {"x": np.float32([1, -2])}
LIBRARY = """
from hotroute import plugins

@plugins.register({key})
class Times:
    def outputs(self, x):
        return x

    def numpy(self, x):
        return x * {factor}
"""


def write(path, key, factor):
    path.write_text(LIBRARY.format(key=key, factor=factor))
    return path


def run(op_type, **attributes):
    return hotroute.build(single(op_type, FEED, ["y"], **attributes), "cpu").run(FEED)["y"].tolist()


def test_the_public_names():
    assert plugins.__all__ == ["CudaLaunch", "Tensor", "TritonLaunch", "load_library", "register"]


def test_files_and_modules_fill_the_registry_by_name_version_and_namespace(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    write(tmp_path / "times_in_a_namespace.py", "'Times', namespace='mine'", 4)
    for library in (write(tmp_path / "a.py", "'Times'", 2), str(write(tmp_path / "b.py", "'Times', '2'", 3))):
        plugins.load_library(library)
        plugins.load_library(library)
    plugins.load_library("times_in_a_namespace")
    assert (run("Times"), run("Times", plugin_version="2")) == ([2, -4], [3, -6])
    assert run("Times", plugin_namespace="mine") == [4, -8]
    assert registry.libraries()["Times", "2", ""] == str(tmp_path / "b.py")
    with pytest.raises(
        hotroute.Error, match=r"'Times' \(version 3\) is not registered; there is 'Times' \(version 1\)"
    ):
        run("Times", plugin_version="3")
    with pytest.raises(hotroute.Error, match=r"c.py: The plugin 'Times' .* is already"):
        plugins.load_library(write(tmp_path / "c.py", "'Times'", 5))
    assert run("Times") == [2, -4]


@pytest.mark.parametrize("way", ["file", "module", "package", "imported"])
def test_a_library_that_was_edited_is_refused(way, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    path = tmp_path / f"{(name := f'edited_{way}')}.py"
    if way == "package":
        (tmp_path / name).mkdir()
        (tmp_path / name / "__init__.py").write_text("from . import times")
        path = tmp_path / name / "times.py"
    library = name if way in ("module", "package") else path
    write(path, "'Times'", 2)
    importlib.import_module(name) if way == "imported" else plugins.load_library(library)
    write(path, "'Times'", 3)
    with pytest.raises(hotroute.Error, match=f"{path.name} has changed since it was loaded"):
        plugins.load_library(library)
    write(path, "'Times'", 2)
    plugins.load_library(library)
    assert run("Times") == [2, -4]


def test_a_library_that_gains_its_first_plugin_is_refused_until_python_reloads_it(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (path := tmp_path / "reloaded_times.py").touch()
    plugins.load_library(path.stem)
    write(path, "'Times'", 3)
    with pytest.raises(hotroute.Error, match="has changed"):
        plugins.load_library(path.stem)
    importlib.reload(sys.modules[path.stem])
    plugins.load_library(path.stem)
    assert run("Times") == [3, -6]


def test_a_file_is_not_run_from_the_bytecode_of_an_earlier_text(tmp_path):
    path = write(tmp_path / "quick.py", "'Times'", 2)
    py_compile.compile(path, invalidation_mode=py_compile.PycInvalidationMode.TIMESTAMP)
    written = path.stat().st_mtime
    os.utime(write(path, "'Times'", 3), (written, written))
    plugins.load_library(path)
    assert run("Times") == [3, -6]


KERNEL_LIBRARY = """
import triton
import triton.language as tl
from hotroute import plugins

@triton.jit
def scaled(x):
    return x * 2

@triton.jit
def kernel(x, y):
    tl.store(y + tl.arange(0, 2), scaled(tl.load(x + tl.arange(0, 2))) + 1)

@plugins.register("Affine")
class Affine:
    def outputs(self, x):
        return x

    def tactics(self, inputs, outputs):
        return {"only": plugins.TritonLaunch(kernel, 1, *inputs, *outputs)}
"""


def test_an_edit_does_not_reach_a_kernel_that_is_loaded(tmp_path):
    pytest.importorskip("triton")
    (path := tmp_path / "affine.py").write_text(KERNEL_LIBRARY)
    plugins.load_library(path)
    path.write_text(KERNEL_LIBRARY.replace("* 2", "* 30").replace("+ 1", "+ 100"))
    assert_array_equal(hotroute.build(single("Affine", FEED, ["y"]), "sim").run(FEED)["y"], FEED["x"] * 2 + 1)


def test_both_commands_load_a_library_when_asked(tmp_path, capsys):
    write(library := tmp_path / "for_commands.py", "'ForCommands'", 6)
    write(other := tmp_path / "for_exec.py", "'ForExec'", 6)
    for name in ("ForCommands", "ForExec"):
        onnx.save(single(name, FEED, ["y"]), tmp_path / f"{name}.onnx")
    build = ["build", str(tmp_path / "ForCommands.onnx"), "--device=cpu", "-o", str(tmp_path / "a.plan")]
    skip = [f"--onnx={tmp_path / 'ForExec.onnx'}", "--hotrouteDevice=cpu", "--skipInference"]
    for main, words, flag in ((cli.main, build, f"--plugins={library}"), (trtexec.main, skip, f"--plugins={other}")):
        for extra, status in (([], 1), ([flag], 0)):
            with pytest.raises(SystemExit) as exit:
                main([*words, *extra])
            assert exit.value.code == status, capsys.readouterr()


def test_an_entry_point_is_loaded_when_needed_and_a_broken_one_is_named(tmp_path, monkeypatch):
    write(tmp_path / "installed_times.py", "'Installed'", 7)
    (folder := tmp_path / "installed-1.0.dist-info").mkdir()
    (folder / "METADATA").write_text("Metadata-Version: 2.1\nName: installed\nVersion: 1.0\n")
    (folder / "entry_points.txt").write_text("[hotroute.plugins]\nbad = no_such_module\ngood = installed_times\n")
    monkeypatch.syspath_prepend(tmp_path)
    registry._load_entry_points.cache_clear()
    assert run("Installed") == [7, -14]
    with pytest.raises(
        hotroute.Error, match=r"'Absent' .* not registered; the entry point bad = no_such_module failed"
    ):
        run("Absent")


def test_a_standard_operator_is_replaced_only_where_a_node_asks(tmp_path):
    plugins.load_library(write(tmp_path / "relu.py", "'Relu'", 9))
    assert_array_equal(run("Relu", domain=""), [1, 0])
    assert_array_equal(run("Relu", domain="", plugin_version="1"), [9, -18])


def test_a_library_that_fails_leaves_nothing_behind(tmp_path):
    path = write(tmp_path / "half.py", "'Half'", 1)
    path.write_text(path.read_text() + "\n1 / 0\n")
    with pytest.raises(hotroute.Error, match=r"half.py: ZeroDivisionError"):
        plugins.load_library(path)
    assert registry.find(registry.Key("Half")) is None


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda: plugins.load_library("libplugins.so.10"), "native code"),
        (lambda: plugins.load_library("absent/file.py"), "not an existing .py file"),
        (lambda: plugins.load_library("no_such_module"), "No module named"),
        (lambda: plugins.load_library(None), "not NoneType"),
        (lambda: plugins.register(dict), "are strings"),
        (lambda: plugins.register("Name", 1), "are strings"),
        (lambda: plugins.register("Name")(dict), "must be a class with the method outputs"),
        (
            lambda: plugins.register("ROIAlign_TRT")(type("Mine", (), dict.fromkeys(("outputs", "numpy"), id))),
            "already",
        ),
    ],
)
def test_refusals(use, message):
    with pytest.raises(hotroute.Error, match=message):
        use()
