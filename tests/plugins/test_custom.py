"""A user's plugins in a model: on each device, in plans, and under the timed builder and the tuner."""

import logging
import os
import subprocess
import sys

import numpy as np
import onnx
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import hotroute
from hotroute import plugins
from hotroute.compiler.autotune.timed import TimedChoice
from hotroute.compiler.autotune.timing_cache import TimingCache
from hotroute.compiler.frontend.importer import import_graph
from hotroute.compiler.frontend.interface import with_interface
from hotroute.compiler.knobs import KNOBS
from hotroute.compiler.numerics.calibration import peaks
from hotroute.compiler.pipeline import schedule
from hotroute.core.options import BuildOptions
from hotroute.model import Model
from hotroute.model.profiles import signatures
from hotroute.plugins import Tensor, TritonLaunch, registry
from tests.compiler.autotune.test_timed import NoCompiler, ScriptedGpu, favouring
from tests.model.text import normal
from tests.plugins import library
from tests.plugins.models import kinds, model, single

OURS = {"plugin_namespace": "tests"}
W, GAINS, X = normal(8, 6, seed=1), normal(6, seed=2) * 2, normal(5, 8) * np.float32([[1], [0.1], [1], [0.1], [1]])
PROFILE = {"x": ((1, 8), (4, 8), (9, 8))}


def sandwich(**attributes):
    return model(
        """(float[n, 8] x) => (float[n, 6] y, bool[n] large) {
            p = MatMul(x, w)  t = Tanh(p)  [energy] e, large = TRT.Energy(t, gains)  y = Add(e, t)
        }""",
        OURS | {"offset": 2, "table": [1.0, -1.0]} | attributes,
        w=W,
        gains=GAINS,
    )


def assert_sandwich(outputs, x, atol=1e-5):
    t = np.tanh(np.float64(x) @ W)
    sums = ((t * GAINS) ** 2).sum(1)
    assert_allclose(outputs["y"], t / (sums[:, None] + 2) + [1, -1] * 3 + t, atol=atol)
    assert_array_equal(outputs["large"], sums > 4)


def test_a_plugin_between_other_nodes(device, tmp_path):
    engine = hotroute.build(sandwich(), device, profile=PROFILE, strict=True)
    for x in (X, X[:1]):
        assert_sandwich(engine.run({"x": x}), x)
    assert set(engine.run({"x": X})["large"]) == {False, True}
    steps = [step for step in engine.describe()["steps"] if step["kind"] == "plugin"]
    assert [step["nodes"] for step in steps] == ([] if device == "cpu" else [["energy"]] * 2)
    engine.save(tmp_path / "model.plan")
    assert_sandwich(hotroute.load(tmp_path / "model.plan", "cpu").run({"x": X}), X)
    assert hotroute.check(tmp_path / "model.plan", {"x": X}, device).passed


@pytest.mark.parametrize("io", [None, "fp16"])
def test_a_plugin_keeps_the_models_types_at_any_precision(device_name, io):
    engine = hotroute.build(sandwich(), device_name, "fp16", io, profile=PROFILE, inputs=[{"x": X}])
    assert_sandwich(engine.run({"x": X}), X, atol=5e-3)
    assert {step["precision"] for step in engine.describe()["steps"] if step["kind"] == "plugin"} == {"fp32"}


def test_ranges_are_measured_after_a_plugin():
    proto = model("(float[5, 8] x) => (float[5, 8] y) { a = TRT.Axpy(x, x)  [big] b = Exp(a)  y = Neg(b) }", OURS)
    assert peaks(Model.open(proto), [{"x": X}])["big"] == pytest.approx(np.exp(-1.5 * X).max())


def test_plugins_in_a_row_and_through_views(device):
    proto = model(
        """(float[5, 8] x) => (float[4, 10] y, float[8, 5] first) {
            t = Transpose(x)
            first = TRT.Axpy<plugin_namespace="tests", a=3.0>(t, t)
            r = Reshape(first, shape)
            s = Reshape(x, shape)
            y = TRT.Axpy<plugin_namespace="tests">(r, s)
        }""",
        shape=np.int64([4, 10]),
    )
    engine = hotroute.build(proto, device)
    outputs = engine.run({"x": X})
    assert_allclose(outputs["first"], 4 * X.T, atol=1e-6)
    assert_allclose(outputs["y"], -10 * X.T.reshape(4, 10) + X.reshape(4, 10), atol=1e-5)
    assert sorted(kinds(engine)) == ([] if device == "cpu" else ["plugin", "plugin", "pointwise", "pointwise"])


def test_what_a_plugin_expects_of_changing_sizes_is_checked_in_each_run(device):
    proto = model("(float[a] x, float[b] z) => (float[a] y) { y = TRT.Axpy(x, z) }", OURS)
    engine = hotroute.build(proto, device, profile=dict.fromkeys("xz", ((1,), (100,), (200,))))
    x, z = normal(130), normal(130, seed=1)
    assert_allclose(engine.run({"x": x, "z": z})["y"], z - 2.5 * np.float64(x), atol=1e-6)
    with pytest.raises(hotroute.Error, match="Axpy"):
        engine.run({"x": x, "z": z[:1]})


def test_a_plugin_without_kernels_runs_on_the_cpu_between_gpu_stages(device_name):
    text = "(float[n, 8] x) => (float[n, 8] y) { a = Neg(x)  [sort] s = TRT.Sorted(a)  y = Add(s, a) }"
    proto = model(text, OURS | {"plugin_version": "2"})
    engine = hotroute.build(proto, device_name, profile=PROFILE)
    assert_array_equal(engine.run({"x": X})["y"], np.sort(-X) - X)
    assert engine.describe()["fallback"] == ["sort"]
    with pytest.raises(hotroute.Error, match=r"'Sorted' .* offers no GPU kernel"):
        hotroute.build(proto, device_name, profile=PROFILE, strict=True)


def test_outputs_of_one_plugin_on_both_sides_of_an_island(device_name):
    proto = model("""(float[5, 8] x) => (float[5, 8] y) {
        e, large = TRT.Energy<plugin_namespace="tests">(x)
        s = TRT.Sorted<plugin_namespace="tests", plugin_version="2">(e)
        axes = Constant<value_ints=[1]>()
        column = Unsqueeze(large, axes)
        y = Where(column, s, x)
    }""")
    sums = np.square(np.float64(X)).sum(1, keepdims=True)
    y = hotroute.build(proto, device_name).run({"x": X})["y"]
    assert_allclose(y, np.where(sums > 4, np.sort(X / (sums + 0.5)), X), atol=1e-6)


def test_without_a_numpy_form_only_a_gpu_runs_cuda():
    proto = single("BareAxpy", feed := {"x": X, "z": X}, ["y"], **OURS)
    with pytest.raises(hotroute.Error, match=r"'BareAxpy' .* has no numpy method"):
        hotroute.build(proto, "cpu")
    with pytest.raises(hotroute.Error, match=r"CUDA C.*'BareAxpy' .* has no numpy method"):
        hotroute.build(proto, "sim").run(feed)


def test_cuda_is_compiled_into_the_plan_and_checked_against_its_launch(tmp_path):
    pytest.importorskip("cuda.bindings.nvrtc")

    def build(old="", new=""):
        proto = single("Axpy", {"x": X, "z": X}, ["y"], source=library.AXPY.replace(old, new), **OURS)
        return hotroute.build(proto, target="sm_90").plan

    plan = build()
    (binary,), (step,) = plan.binaries.values(), plan.programs[0].steps
    assert binary.cubin.startswith(b"\x7fELF") and binary.entry.encode() in binary.cubin
    assert (binary.entry, binary.threads, binary.shared, binary.hidden) == ("_Z4axpyPKfS0_Pffi", 96, 384, 0)
    assert [argument.value for argument in step.call.arguments[3:]] == [np.float32(-2.5).view(np.int32), 40]
    with pytest.raises(hotroute.Error, match=r"(?s)No tactic of the plugin 'Axpy'.*undefined") as refusal:
        build("float* y, float a, int size) {", "double* y, double a, int size, int more) { nothing;")
    for claim in ("5 arguments", "*fp32 for parameter 2", "fp32 for parameter 3"):
        assert f'failed with "the launch passes {claim}"' in str(refusal.value)


def timed_choice(proto, word, folder):
    opened, route = Model.open(proto), KNOBS.parse("-tactic.budget=100 -tactic.rehearse=off -matmul.cublaslt=off")
    (inputs,) = signatures(opened, BuildOptions("sim"))
    graph, tasks = schedule(with_interface(import_graph(opened.proto, opened.weights, inputs), False), route)
    gpu, timings = ScriptedGpu(favouring(word)), TimingCache(folder / f"{word}.jsonl")
    (chosen,) = TimedChoice(graph, tasks, route, gpu, NoCompiler(), timings, lambda *_: None).choose().values()
    return chosen.name


def test_every_tactic_is_timed_and_a_wrong_one_is_dropped(tmp_path, caplog):
    proto = single("Energy", {"x": X}, ["y", "large"], faulty=1, **OURS)
    assert "warps 2 stages 3" in timed_choice(proto, "warps 2 stages 3", tmp_path)
    with caplog.at_level(logging.WARNING, "hotroute"):
        assert "hasty" not in timed_choice(proto, "hasty", tmp_path)
    assert "hasty gives other results" in caplog.text


def test_the_tuners_worker_finds_the_plugin(tmp_path):
    onnx.save(sandwich(), tmp_path / "model.onnx")
    result = hotroute.tune(tmp_path / "model.onnx", [{"x": X}], device="cpu", space="-threads=[1]", budget=30)
    assert_sandwich(result.engine.run({"x": X}), X)


@pytest.mark.parametrize("device", ["cpu", "sim"])
def test_a_plan_that_needs_a_missing_plugin_names_it(device, tmp_path, scratch_registry):
    hotroute.build(sandwich(), "cpu", profile=PROFILE).save(tmp_path / "model.plan")
    del registry._DEFINITIONS["Energy", "1", "tests"]
    with pytest.raises(hotroute.Error, match=r"'Energy' \(version 1, namespace 'tests'\) is not registered"):
        hotroute.load(tmp_path / "model.plan", device)


RUN_PLAN = """
import sys, numpy as np, hotroute
np.savez("y.npz", **hotroute.load("model.plan").run({"x": np.load("x.npy")}))
assert not [name for name in sys.modules if name.startswith(("triton", "onnx", "hotroute.plugins", "tests"))]
"""


@pytest.mark.gpu
def test_a_gpu_plan_runs_without_the_plugin(tmp_path):
    hotroute.build(sandwich(faulty=1), "cuda", profile=PROFILE).save(tmp_path / "model.plan")
    np.save(tmp_path / "x.npy", X)
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    subprocess.run([sys.executable, "-c", RUN_PLAN], cwd=tmp_path, env=environment, check=True)
    assert_sandwich(np.load(tmp_path / "y.npz"), X)


def overrun(x, y):
    tl.store(y + tl.arange(0, 64), tl.load(x))  # noqa: F821


def uses_numpy(x, y):
    tl.store(y, np.pi)  # noqa: F821


@pytest.mark.parametrize(
    ("methods", "message"),
    [
        ({"outputs": lambda self, x: x.shape}, r"outputs\(\) must return a Tensor"),
        ({"outputs": lambda self, x: Tensor([x.size / 2], x.dtype)}, "20.0 is not a size"),
        ({"outputs": lambda self, x: {}["oops"]}, "KeyError: 'oops'"),
        ({"tactics": lambda self, i, o: [TritonLaunch(overrun, 1, *i, *o)]}, "must return a dict"),
        ({"tactics": lambda self, i, o: {"a": TritonLaunch(overrun, 1, *i, *i)}}, r"no launch is given outputs\[0\]"),
        ({"tactics": lambda self, i, o: {"a": TritonLaunch(overrun, 1, *o)}}, "arguments do not fit overrun"),
        ({"tactics": lambda self, i, o: {"a": TritonLaunch(overrun, (1, 70000), *i, *o)}}, "the grid"),
        ({"tactics": lambda self, i, o: {"a": TritonLaunch(uses_numpy, 1, *i, *o)}}, "uses np, a module"),
        ({"tactics": lambda self, i, o: {"a": TritonLaunch(overrun, 1, *i, *o)}}, "writes bytes 0 to 256"),
        ({"tactics": lambda self, i, o: {"a": TritonLaunch(overrun, 1, *o, *i)}}, "writes"),
        ({"numpy": lambda self, x: x[0]}, r"shapes \[\[8\]\], but outputs\(\) states \[\[5, 8\]\]"),
        ({"numpy": lambda self, x: np.negative(x, out=x)}, "read-only"),
    ],
)
def test_a_faulty_plugin_gets_an_error_that_names_the_node(methods, message, scratch_registry):
    plugins.register("Faulty")(type("Faulty", (), {"outputs": lambda self, x: x, "numpy": lambda self, x: x} | methods))
    with pytest.raises(hotroute.Error, match=f"(?s)node.*{message}"):
        hotroute.build(single("Faulty", {"x": X}, ["y"]), "sim").run({"x": X})


@pytest.mark.parametrize("device_name", ["cpu", "sim"])
@pytest.mark.parametrize(
    ("given", "stated", "fitting", "beyond"),
    [
        (np.int64, np.int32, [-(2**31), 2**31 - 1], 2**31),
        (np.int32, np.uint8, [0, 255], -1),
        (np.uint64, np.int64, [0, 2**63 - 1], 2**63),
    ],
)
def test_a_result_that_its_output_cannot_hold_is_refused(device_name, given, stated, fitting, beyond, scratch_registry):
    @plugins.register("Pick")
    class Pick:
        def outputs(self, x):
            return Tensor(x.shape, stated)

        def numpy(self, x):
            return np.array([*fitting, beyond], given)[x]

    engine = hotroute.build(single("Pick", feed := {"x": np.int32([0, 1])}, ["y"]), device_name)
    assert_array_equal(engine.run(feed)["y"], np.array(fitting, stated), strict=True)
    with pytest.raises(hotroute.Error, match=f"'Pick'.* returned {beyond}, .* {np.dtype(stated)}"):
        engine.run({"x": np.int32([0, 2])})


def test_a_complex_result_does_not_lose_its_imaginary_part(scratch_registry):
    @plugins.register("Spectrum")
    class Spectrum:
        def outputs(self, x):
            return x

        def numpy(self, x):
            return np.fft.fft(x)

    feed = {"x": np.float32([1, 2, 4])}
    with pytest.raises(hotroute.Error, match=r"returned complex\d+ for an output of type float32"):
        hotroute.build(single("Spectrum", feed, ["y"]), "cpu").run(feed)


def test_what_a_plugin_expects_of_its_own_output_is_checked_in_each_run(device, monkeypatch):
    def outputs(self, x, z):
        (y := plugins.Tensor(x.shape, x.dtype)).expect(z.shape)
        return y

    monkeypatch.setattr(library.BareAxpy, "outputs", outputs)
    proto = model("(float[a] x, float[b] z) => (float[a] y) { y = TRT.Axpy(x, z) }", OURS)
    engine = hotroute.build(proto, device, profile=dict.fromkeys("xz", ((1,), (100,), (200,))))
    with pytest.raises(hotroute.Error, match="Axpy"):
        engine.run({"x": normal(130), "z": normal(1)})
