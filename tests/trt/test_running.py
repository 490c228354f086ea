"""Engines and contexts, on the CPU, the simulator and the GPU."""

import json
from functools import cache

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import hotroute
import hotroute.trt as trt
from examples.trt.buffers import allocate
from hotroute import Error
from tests.trt.scripts import BATCHES, Script, dense, dense_answer, infer, normal, onnx_text

LARGE = ((9, 64), (16, 64), (20, 64))


@cache
def engine_on(device):
    return Script(device).parse(dense()).profile(x=BATCHES).profile(x=LARGE).load()


@pytest.fixture(params=["cpu", "sim", pytest.param("cuda", marks=pytest.mark.gpu)])
def engine(request):
    return engine_on(request.param)


def test_tensor_queries(engine):
    assert [engine.get_tensor_name(index) for index in range(engine.num_io_tensors)] == list(engine) == ["x", "y"]
    assert [engine.get_tensor_mode(name).name for name in "xyz"] == ["INPUT", "OUTPUT", "NONE"]
    assert [engine.get_tensor_shape(name) for name in engine] == [(-1, 64), (-1, 32)]
    assert (engine.get_tensor_dtype("y"), engine.num_optimization_profiles) == (trt.float32, 2)
    assert [engine.get_tensor_profile_shape("x", index) for index in (0, 1)] == [list(BATCHES), list(LARGE)]
    with pytest.raises(Error, match="no input or output 'z'"):
        engine.get_tensor_shape("z")


def test_shapes_are_checked_against_the_active_profile(engine):
    context = engine.create_execution_context()
    assert (context.infer_shapes(), context.get_tensor_shape("y")) == (["x"], (-1, 32))
    with pytest.raises(Error, match="set_input_shape"):
        context.execute_async_v3(0)
    assert context.set_input_shape("x", (3, 64))
    with pytest.raises(Error, match="range 1 to 8"):
        context.set_input_shape("x", (9, 64))
    assert (context.get_tensor_shape("y"), context.get_tensor_strides("y")) == ((3, 32), (32, 1))
    with pytest.raises(Error, match="'x' has no address"):
        context.execute_async_v3(0)
    for wrong in (normal(1), 1.5, None):
        with pytest.raises(Error, match="must be an integer"):
            context.set_tensor_address("x", wrong)
    with pytest.raises(Error, match="one for each"):
        context.execute_v2([0])
    context.set_optimization_profile_async(1, 0)
    assert not context.all_binding_shapes_specified
    assert_allclose(infer(context, x=normal(17, 64))["y"], dense_answer(normal(17, 64)), atol=1e-5)


def test_buffers_for_the_largest_shape_serve_every_shape_and_are_read_afresh(engine):
    context = engine.create_execution_context()
    context.set_input_shape("x", (8, 64))
    x, y = allocate(context, "x"), allocate(context, "y")
    context.set_tensor_address("x", x.address)
    context.set_tensor_address("y", y.address)
    for seed, rows in enumerate((8, 3, 3, 3, 1)):
        x.write(values := normal(8, 64, seed=seed))
        y.write(-1)
        context.set_input_shape("x", (rows, 64))
        assert context.execute_async_v3(stream_handle=0)
        assert_allclose(y.read()[:rows], dense_answer(values[:rows]), atol=1e-5)
        assert (y.read()[rows:] == -1).all()


def test_the_profiler_reports_the_inspectors_layers(engine):
    class Times(trt.IProfiler):
        def __init__(self):
            trt.IProfiler.__init__(self)
            self.seen = []

        def report_layer_time(self, layer_name, ms):
            self.seen.append((layer_name, ms))

    context, inspector = engine.create_execution_context(), engine.create_engine_inspector()
    context.profiler = Times()
    assert_allclose(infer(context, x=normal(2, 64))["y"], dense_answer(normal(2, 64)), atol=1e-5)
    inspector.execution_context = context
    layers = json.loads(inspector.get_engine_information(trt.LayerInformationFormat.JSON))["Layers"]
    assert {node for layer in layers for node in layer["Nodes"]} == {"product", "clamp"}
    assert [name for name, _ in context.profiler.seen] == [layer["Name"] for layer in layers]
    assert sum(ms for _, ms in context.profiler.seen) > 0
    assert layers[0]["Name"] in inspector.get_layer_information(0, trt.LayerInformationFormat.ONELINE)


def test_bfloat16_crosses_the_boundary(device_name):
    s, x = Script(device_name), normal(2, 8).astype(ml_dtypes.bfloat16)
    assert_array_equal(s.output(s.network.add_unary(s.input(x), trt.UnaryOperation.NEG)).run()["y"], -x)


def test_plans_are_hotroutes_own(tmp_path):
    x, runtime = normal(11, 64), trt.Runtime(trt.Logger())
    with engine_on("cpu").serialize() as plan:
        assert_allclose(hotroute.load(plan).run({"x": x})["y"], dense_answer(x), atol=1e-5)
    hotroute.build(dense(), device="cpu").save(tmp_path / "model.plan")
    engine = runtime.deserialize_cuda_engine(bytearray((tmp_path / "model.plan").read_bytes()))
    assert_allclose(infer(engine.create_execution_context(), x=x)["y"], dense_answer(x), atol=1e-5)
    for data, message in [(plan[:-100], "cut short"), (b"ftrt", "not a hotroute plan"), ("model.plan", "bytes")]:
        with pytest.raises(Error, match=message):
            runtime.deserialize_cuda_engine(data)


def test_the_cpu_finds_output_shapes_that_onnx_cannot_infer():
    model = onnx_text(
        "(float[n] x) => (float[m] y)"
        "{ s = Shape(x) f = Cast<to=1>(s) r = Sqrt(f) e = Cast<to=7>(r) y = Slice(x, z, e) }",
        z=np.array([0]),
    )
    outputs = Script().parse(model).profile(x=((1,), (4,), (9,))).run(x=normal(9))
    assert_array_equal(outputs["y"], normal(9)[:3])


@pytest.mark.parametrize("node", ["Slice(x, z, n)", "Slice(x, n, z8)", "Reshape(x, n8)"])
def test_the_cpu_does_not_take_a_shape_on_zeros_for_one_that_the_data_decides(node):
    graph = f"(float[8] x, int64[1] n) => (float[m] y) {{ n8 = Add(n, z5) y = {node} }}"
    engine = Script().parse(onnx_text(graph, z=np.array([0]), z5=np.array([5]), z8=np.array([8]))).load()
    x, n, y = normal(8), np.array([3]), np.zeros(8, np.float32)
    assert engine.get_tensor_shape("y") == (-1,)
    with pytest.raises(Error, match=r"depends? on the data"):
        engine.create_execution_context().execute_v2([array.ctypes.data for array in (x, n, y)])


def test_a_node_with_no_kernel_falls_back_with_a_warning():
    model = onnx_text("(float[n, 2, 2] x) => (float[n] y) { r = Relu(x) [det] d = Det(r) y = Neg(d) }")
    s, x = Script("sim").parse(model).profile(x=((1, 2, 2), (2, 2, 2), (4, 2, 2))), normal(3, 2, 2) + 1
    context = s.load().create_execution_context()
    context.profiler = trt.Profiler()
    assert_allclose(infer(context, x=x)["y"], -np.linalg.det(x.clip(0)), atol=1e-5)
    assert (trt.Logger.WARNING, "These nodes run on the CPU: ['det']") in s.logger.messages


@pytest.mark.parametrize("device", ["cpu", "sim"])
def test_an_output_whose_shape_depends_on_the_data_is_refused(device):
    engine = Script(device).parse(onnx_text("(float[4] x) => (int64[1, m] y) { y = NonZero(x) }")).build()
    x, y = np.ones(4, np.float32), np.zeros(4, np.int64)
    assert engine.get_tensor_shape("y") == (1, -1)
    with pytest.raises(Error, match="depends on the data"):
        engine.create_execution_context().execute_v2([x.ctypes.data, y.ctypes.data])
