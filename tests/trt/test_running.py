"""Engines and contexts, on the CPU, the simulator and the GPU."""

import gc
import io
import json
from functools import cache

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import hotroute
import hotroute.trt as trt
from examples.trt.buffers import allocate, buffer_for, cuda
from hotroute import Error
from hotroute.backends import resolve_device
from hotroute.trt.memory import AddressSpace
from tests.trt.scripts import BATCHES, DEVICES, Script, W, collect, dense, dense_answer, infer, normal, onnx_text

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


def profiled(device, model, x, call, has_profiler=True):
    """What three runs leave in the one buffer of an input and an output."""
    engine = Script(device).parse(model).load()
    context, buffer, results = engine.create_execution_context(), buffer_for(engine, "x", x), []
    context.profiler, context.enqueue_emits_profile = trt.Profiler() if has_profiler else None, call != "later"
    for name in engine:
        context.set_tensor_address(name, buffer.address)
    for _ in range(3):
        buffer.write(x)
        assert context.execute_v2([buffer.address] * 2) if call == "waiting" else context.execute_async_v3(0)
        if call == "later":
            assert context.report_to_profiler()
        results.append(buffer.read())
    return np.array(results)


@pytest.mark.parametrize("call", ["waiting", "enqueued", "later"])
@pytest.mark.parametrize("device", ["cpu", "sim", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_profiler_does_not_change_an_output_that_lies_on_its_input(device, call):
    model = onnx_text("(float[4] x) => (float[4] y) { y = Add(x, one) }", one=np.float32(1))
    assert_array_equal(profiled(device, model, x := normal(4), call), [x + 1] * 3)


@pytest.mark.parametrize("call", ["waiting", "enqueued"])
def test_a_profiler_does_not_take_an_output_for_indices(device_name, call):
    text = "(int32[2] x) => (int32[2] y) { rows = Abs(x)  y = Gather(table, rows) }"
    model = onnx_text(text, table=np.int32([70, 80, 90]))
    assert_array_equal(profiled(device_name, model, np.int32([2, 0]), call), [[90, 70]] * 3)


def test_a_profiler_does_not_change_seeded_noise(device_name):
    model = onnx_text("(float[4] x) => (float[4] y) { y = RandomUniformLike<seed=3.0>(x) }")
    assert_array_equal(*(profiled(device_name, model, normal(4), "waiting", is_on) for is_on in (True, False)))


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


@pytest.mark.parametrize("device", DEVICES[1:])
def test_an_output_sized_for_its_bound_needs_no_allocator(device):
    engine = Script(device).parse(onnx_text("(float[4] x) => (int64[1, m] y) { y = NonZero(x) }")).build()
    context = engine.create_execution_context()
    assert context.get_max_output_size("y") == 32
    x, y = buffer_for(engine, "x", np.float32([0, 1, 0, 1])), buffer_for(engine, "y", np.full(4, -1))
    assert context.execute_v2([x.address, y.address])
    assert (context.get_tensor_shape("y"), y.read().tolist()) == ((1, 2), [1, 3, -1, -1])


def test_an_allocator_also_serves_an_output_of_a_known_shape(engine):
    context = engine.create_execution_context()
    assert context.get_max_output_size("y") == 8 * 32 * 4
    for rows in (2, 7):
        assert_allclose(collect(context, x=normal(rows, 64))["y"], dense_answer(normal(rows, 64)), atol=1e-5)
    context.get_output_allocator("y").reallocate_output = lambda *_: None
    with pytest.raises(Error, match="did not supply 896 bytes"):
        context.execute_async_v3(0)


@pytest.mark.parametrize("device", DEVICES)
def test_a_shape_input_decides_shapes_with_no_node_on_the_cpu(device):
    graph = "(float[12] x, int64[2] shape, int32 k) => (float[a, b] y, float[c] z)"
    body = "{ y = Reshape(x, shape) wide = Cast<to=7>(k) count = Unsqueeze(wide, zero) z, i = TopK(x, count) }"
    s, x = Script(device).parse(onnx_text(graph + body, zero=np.array([0]))), normal(12)
    inputs = [s.network.get_input(index) for index in range(3)]
    assert [(t.is_shape_tensor, t.is_execution_tensor) for t in inputs] == [(False, True), (True, False), (True, False)]
    profile = s.builder.create_optimization_profile()
    profile.set_shape_input("shape", (1, 1), (3, 4), (12, 12))
    profile.set_shape_input("k", (1,), (2,), (5,))
    s.config.add_optimization_profile(profile)
    engine = s.load()
    assert (list(engine), engine["k"], engine.get_tensor_shape("k")) == (["x", "shape", "k", "y", "z"], 2, ())
    assert engine.is_shape_inference_io("k") and engine.get_tensor_location("k") == trt.TensorLocation.HOST
    assert (
        engine.get_tensor_profile_values("shape", 0) == profile.get_shape_input("shape") == [[1, 1], [3, 4], [12, 12]]
    )
    assert not [text for _, text in s.logger.messages if "on the CPU" in text]
    context = engine.create_execution_context()
    assert (context.all_shape_inputs_specified, context.infer_shapes()) == (False, ["shape", "k"])
    for shape, k in (((2, 6), 5), ((12, 1), 1)):
        outputs = infer(context, x=x, shape=np.int64(shape), k=np.int32(k))
        assert_array_equal(outputs["y"], x.reshape(shape), strict=True)
        assert_array_equal(outputs["z"], np.sort(x)[::-1][:k], strict=True)
    with pytest.raises(Error, match=r"'k' holds \[6\], but the profile allows only \[1\] to \[5\]"):
        infer(context, x=x, shape=np.int64([3, 4]), k=np.int32(6))


@pytest.mark.parametrize("device", DEVICES[:2])
def test_a_shape_input_may_be_negative(device):
    s = Script(device)
    shuffle = s.network.add_shuffle(s.input(normal(12)))
    shuffle.set_input(1, s.network.add_input("shape", trt.int32, (2,)))
    profile = s.builder.create_optimization_profile()
    profile.set_shape_input("shape", (-1, 1), (-1, 2), (-1, 6))
    s.config.add_optimization_profile(profile)
    assert_array_equal(s.output(shuffle).run(shape=np.int32([-1, 3]))["y"], normal(12).reshape(4, 3), strict=True)


def packed(x, format):
    """[N][C / lanes]...[lanes], or [N]...[C], with the channels padded to whole vectors."""
    lanes = int(format.name.lstrip("CDHW") or 1)
    x = np.pad(x, [(0, 0), (0, -x.shape[1] % lanes), *[(0, 0)] * (x.ndim - 2)])
    if format.name.startswith("C"):
        return np.moveaxis(x.reshape(len(x), -1, lanes, *x.shape[2:]), 2, -1), lanes
    return np.moveaxis(x, 1, -1), lanes


@pytest.mark.parametrize("device", DEVICES)
def test_inputs_and_outputs_in_other_formats(device):
    s, shapes = Script(device), {}
    formats = [each for each in trt.TensorFormat if each.name != "LINEAR" and "DLA" not in each.name]
    for format in formats:
        shapes[format] = shape = (2, 5, *[2] * ("D" in format.name), 3, 2)
        x = s.network.add_input(f"x{format.name}", trt.float32, (-1, *shape[1:]))
        layer = s.network.add_scale_nd(x, trt.ScaleMode.CHANNEL, scale=normal(5), channel_axis=1)
        x.allowed_formats = layer.get_output(0).allowed_formats = 1 << int(format)
        s.output(layer, f"y{format.name}")
    engine = s.profile(**{f"x{f.name}": [(n, *shapes[f][1:]) for n in (1, 2, 2)] for f in formats}).build()
    context, buffers = engine.create_execution_context(), {}
    for format, shape in shapes.items():
        context.set_input_shape(f"x{format.name}", shape)
        for name in (f"x{format.name}", f"y{format.name}"):
            buffers[name] = buffer_for(engine, name, packed(normal(*shape), format)[0])
    assert context.execute_v2([buffers[name].address for name in engine])
    for format, shape in shapes.items():
        name, answer = f"y{format.name}", np.einsum("nc...,c->nc...", normal(*shape), normal(5))
        stored, lanes = packed(answer, format)
        assert_allclose(buffers[name].read(), stored, rtol=1e-6, err_msg=name)
        assert engine.get_tensor_format(name) == format and context.get_tensor_shape(name) == shape
        assert engine.get_tensor_components_per_element(name) == lanes
        assert engine.get_tensor_vectorized_dim(name) == (1 if lanes > 1 else -1)
        last = np.subtract(shape, 1)
        vector = np.dot([last[0], last[1] // lanes, *last[2:]], context.get_tensor_strides(name))
        assert stored.ravel()[vector * lanes + last[1] % lanes] == answer[tuple(last)]


def test_int8_inputs_and_outputs_are_in_steps_of_their_range(device_name):
    s = Script(device_name)
    x = s.network.add_input("x", trt.float32, (4,))
    y = s.output(s.network.add_unary(x, trt.UnaryOperation.NEG)).network.get_output(0)
    x.dtype, x.dynamic_range, y.dtype, y.dynamic_range = trt.int8, (-4, 4), trt.int8, (-1, 2)
    assert s.run(x=np.int8([-100, -3, 20, 127]))["y"].tolist() == [127, 6, -40, -128]


def two_layers(device):
    s = Script(device).parse(
        onnx_text("(float[4, 64] x) => (float[4, 4] y) { p = MatMul(x, w) t = Transpose(p) y = MatMul(p, t) }", w=W)
    )
    return s, normal(4, 64).astype(np.float64) @ W


def test_contexts_use_the_memory_that_they_are_given(device_name):
    s, inner = two_layers(device_name)
    engine = s.build()
    size = engine.device_memory_size
    assert 0 < size == engine.get_device_memory_size_for_profile(0)
    memory = buffer_for(engine, "x", np.zeros(size + 256, np.uint8))
    start = -memory.address % 256
    first = engine.create_execution_context_without_device_memory()
    second = engine.create_execution_context(trt.ExecutionContextAllocationStrategy.USER_MANAGED)
    second.set_device_memory(memory.address + start, second.update_device_memory_size_for_shapes() - 1)
    for context in (first, second):
        with pytest.raises(Error, match=f"needs {size:,} bytes"):
            infer(context, x=normal(4, 64))
        context.device_memory = memory.address + start
        memory.write(0)
        assert_allclose(infer(context, x=normal(4, 64))["y"], inner @ inner.T, atol=1e-4)
        assert memory.read()[start : start + size].any() and not memory.read()[start + size :].any()


@pytest.mark.parametrize("device", DEVICES)
def test_a_debug_listener_is_given_marked_tensors(device):
    class Listener(trt.IDebugListener):
        def process_debug_tensor(self, addr, location, type, shape, name, stream):
            assert location == engine.get_tensor_location("x")
            seen.append((name, AddressSpace(resolve_device(device)).read(addr, shape, trt.nptype(type), stream)))

    (s, inner), seen = two_layers(device), []
    assert s.network.mark_debug(s.network[0].get_output(0))
    engine = s.load()
    context = engine.create_execution_context()
    context.set_debug_listener(Listener())
    assert list(engine) == ["x", "y"] and engine.is_debug_tensor("p") and context.get_debug_state("p")
    infer(context, x=normal(4, 64))
    context.set_tensor_debug_state("p", False)
    assert_allclose(infer(context, x=normal(4, 64))["y"], inner @ inner.T, atol=1e-4)
    ((name, values),) = seen
    assert name == "p"
    assert_allclose(values, inner, atol=1e-5)


def test_an_engine_is_serialized_without_weights_and_read_from_a_stream():
    class Reader(trt.IStreamReader):
        def read(self, size):
            return file.read(min(size, 1000))

    config = engine_on("cpu").create_serialization_config()
    assert config.set_flag(trt.SerializationFlag.EXCLUDE_WEIGHTS)
    file = io.BytesIO(engine_on("cpu").serialize_with_config(config))
    engine = trt.Runtime(trt.Logger()).deserialize_cuda_engine(Reader())
    assert trt.Refitter(engine, trt.Logger()).get_missing_weights() == ["w"]


@pytest.mark.gpu
def test_the_input_consumed_event_is_recorded():
    context, start, end = engine_on("cuda").create_execution_context(), *(cuda("cuEventCreate", 0)[0] for _ in "ab")
    cuda("cuEventRecord", start, 0)
    assert context.set_input_consumed_event(end) and context.get_input_consumed_event() == int(end)
    infer(context, x=normal(2, 64))
    assert cuda("cuEventElapsedTime", start, end)[0] >= 0  # The driver refuses an event that was never recorded.


def test_a_script_hears_of_a_bad_index_without_asking(device_name):
    graph = "(float[4] x, int64[2] i) => (float[2] y) { j = Add(i, i) y = Gather(x, j) }"
    s = Script(device_name).parse(onnx_text(graph))
    context = (engine := s.build()).create_execution_context()
    with pytest.raises(Error, match="index"):
        infer(context, x=normal(4), i=np.array([0, 9]))
    assert_array_equal(infer(context, x=normal(4), i=np.array([0, 1]))["y"], normal(4)[::2])

    buffers = {name: allocate(context, name) for name in engine}
    for name, buffer in buffers.items():
        context.set_tensor_address(name, buffer.address)
    with pytest.raises(Error, match="index"):
        for index in (9, 0):
            buffers["i"].write(index)
            context.execute_async_v3(0)
            buffers["y"].read()

    buffers["i"].write(9)
    context._run(0)  # As far as an asynchronous call gets on a GPU that is still busy.
    buffers["y"].read()
    del context
    gc.collect()
    assert s.logger.messages[-1][0] == trt.Logger.ERROR and "index" in s.logger.messages[-1][1]
