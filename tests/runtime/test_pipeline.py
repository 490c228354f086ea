"""An engine with islands, through every call that an engine has."""

import dataclasses
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_allclose

import hotroute
from hotroute.compiler.build import GpuCompiler
from hotroute.core.knobs import Route
from hotroute.core.options import BuildOptions
from hotroute.model import Model
from hotroute.plan.file import read_plan, write_plan
from hotroute.runtime.describe import describe_plan
from tests.compiler.frontend.islands import assert_matches, assert_same, expected, model
from tests.compiler.frontend.models import normal
from tests.runtime.programs import Bench

BATCH = {"x": ((1, 3, 3), (2, 3, 3), (5, 3, 3))}
MODEL = model(
    "(float[n, 3, 3] x) => (float y, float d, int64 where)",
    """t = Tanh(x)  i = com.microsoft.Inverse(t)  d = Det(x)  m = Mul(i, t)  y = Add(m, x)
    g = Greater(t, zero)  where = NonZero(g)""",
    zero=np.float32(0),
)


@pytest.fixture(scope="module")
def engine(device_name):
    return hotroute.build(MODEL, device_name, profile=BATCH)


@pytest.fixture(scope="module")
def bench(device_name, tmp_path_factory):
    return Bench(device_name, tmp_path_factory.mktemp("kernels"))


def test_a_plan_saves_describes_and_loads(engine, device_name, tmp_path):
    engine.save(path := tmp_path / "model.plan")
    assert describe_plan(read_plan(path)) == json.loads(json.dumps(engine.describe())) | {"device": "cuda"}
    for device in (device_name, "cpu"):
        assert_matches(hotroute.load(path, device), MODEL, x=normal(4, 3, 3))


def test_a_plan_for_a_target_is_described_without_onnx_runtime(tmp_path):
    proto = model("(float[2, 3, 3] x) => (float y)", "[volume] d = Det(x)  y = Relu(d)")
    hotroute.build(proto, target="sm_90").save(tmp_path / "model.plan")
    script = """import sys
from hotroute.plan.file import read_plan
from hotroute.runtime.describe import describe_plan
found = describe_plan(read_plan("model.plan"))
print(found["fallback"], len(found["steps"]), {"onnx", "onnxruntime"} & sys.modules.keys())"""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert (done.stdout, done.stderr) == ("['volume'] 1 set()\n", "")


def test_enqueue_reads_and_writes_bound_arrays(engine, bench):
    context, x = engine.context(), bench.array(normal(3, 3, 3))
    outputs = {"y": bench.array(np.zeros((3, 3, 3), np.float32)), "d": bench.array(np.zeros(3, np.float32))}
    for name, array in {"x": x, **outputs}.items():
        context.bind(name, array.bindable)
    for gain in (1, 2, 3):
        x.write(normal(3, 3, 3) / gain)
        context.enqueue(bench.stream.handle)
        wanted = expected(MODEL, {"x": normal(3, 3, 3) / gain})
        assert_same({name: array.read() for name, array in outputs.items()}, {name: wanted[name] for name in outputs})
    context.bind("x", bench.array(normal(2, 3, 3)).bindable)
    with pytest.raises(hotroute.Error, match=r"'y' has shape \[2, 3, 3\]"):
        context.enqueue(bench.stream.handle)


def test_enqueue_repeats_the_last_run(engine, bench):
    context, x, d = engine.context(), normal(2, 3, 3), bench.array(np.zeros(2, np.float32))
    with pytest.raises(hotroute.Error, match="'x' has no value yet"):
        context.enqueue()
    context.run({"x": x})
    x[...] = 0
    with pytest.raises(hotroute.Error, match="range 1 to 5"):
        context.run({"x": normal(6, 3, 3)})
    context.bind("d", d.bindable)
    context.enqueue(bench.stream.handle)
    assert_allclose(d.read(), np.linalg.det(normal(2, 3, 3)), rtol=1e-4)


def test_an_output_sized_by_data_cannot_be_bound(engine, bench):
    with pytest.raises(hotroute.Error, match="'where' cannot be bound"):
        engine.context().bind("where", bench.array(np.zeros(999, np.int64)).bindable)


def test_time_and_profile(engine):
    context = engine.context()
    context.run({"x": normal(2, 3, 3)})
    assert context.time(2) > 0
    assert len(context.profile()) == len(engine.describe()["steps"]) > 1


def test_only_what_an_island_needs_leaves_the_device(monkeypatch):
    proto = model(
        "(float[2, 3, 3] x) => (float y)", "e = Exp(x)  t = Tanh(e)  d = Det(t)  s = ReduceSum(d)  y = Mul(e, s)"
    )
    context, moved = hotroute.build(proto, "sim").context(), []
    device = context._device
    upload, download = device.upload, device.download
    monkeypatch.setattr(device, "upload", lambda to, a, stream: moved.append(("up", a.size)) or upload(to, a, stream))
    monkeypatch.setattr(
        device, "download", lambda a, at, stream: moved.append(("down", a.size)) or download(a, at, stream)
    )
    context.run({"x": normal(2, 3, 3)})
    assert moved == [("up", 18), ("down", 18), ("up", 2), ("down", 18)]


def test_threads_share_an_engine(engine):
    feeds = [{"x": normal(n, 3, 3)} for n in (1, 2, 3, 4) * 2]
    with ThreadPoolExecutor(4) as threads:
        for feed, outputs in zip(feeds, threads.map(engine.run, feeds), strict=True):
            assert_same(outputs, expected(MODEL, feed))


def test_a_failing_island_leaves_the_context_usable(device_name):
    proto = model("(float[6] x, int64[2] s) => (float y)", "t = Tanh(x)  y = Reshape(t, s)")
    engine = hotroute.build(proto, device_name)
    with pytest.raises(hotroute.Error, match="failed on these inputs"):
        engine.run({"x": normal(6), "s": np.array([4, 4])})
    assert_matches(engine, proto, x=normal(6), s=np.array([2, 3]))


def test_a_result_of_another_shape_than_inferred_is_not_uploaded():
    engine = hotroute.build(model("(float[2, 3, 3] x) => (float y)", "d = Det(x)  y = Relu(d)"), "sim")
    engine.adopt(engine.plan, dict.fromkeys(engine.plan.extras, lambda _: [normal(9)]))
    with pytest.raises(hotroute.Error, match=r"'d' the shape \[9\]"):
        engine.run({"x": normal(2, 3, 3)})


def test_the_search_space_covers_the_gpu_stages():
    spaces = [
        GpuCompiler(Model.open(proto), BuildOptions("sim", profile=BATCH)).space(Route())
        for proto in (MODEL, model("(float[n, 3, 3] x) => (float y)", "y = Det(x)"))
    ]
    assert spaces[0].keys() > spaces[1].keys()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda p: {"stages": p.stages[1:]}, "no program makes the integers"),
        (lambda p: {"results": ("gone", *p.results[1:])}, "is read before anything makes it"),
        (lambda p: {"results": p.results[1:]}, "one result for each output"),
        (lambda p: {"inputs": (dataclasses.replace(p.inputs[0], shape=(2, 3, 3)),)}, "before anything sets it"),
        (lambda p: {"inputs": (dataclasses.replace(p.inputs[0], dtype=np.dtype("f2")),)}, "another type or shape"),
        (lambda p: {"stages": (*p.stages, dataclasses.replace(p.islands[0], model="gone"))}, "gone has no model"),
    ],
)
def test_an_inconsistent_pipeline_is_refused(tmp_path, change, message):
    plan = hotroute.build(MODEL, "sim", profile=BATCH).plan
    broken = dataclasses.replace(plan.pipelines[0], **change(plan.pipelines[0]))
    with pytest.raises(hotroute.Error, match=message):
        write_plan(dataclasses.replace(plan, pipelines=(broken,)), tmp_path / "model.plan")


@pytest.mark.gpu
def test_a_callers_graph_cannot_capture_an_island():
    context = hotroute.build(MODEL, "cuda", profile=BATCH).context()
    context.run({"x": normal(2, 3, 3)})
    with pytest.raises(hotroute.Error, match="cannot capture"):
        context._device.capture([context.enqueue])
