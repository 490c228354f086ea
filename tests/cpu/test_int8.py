"""int8, against NumPy."""

from collections import Counter
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator

import hotroute
from hotroute import Error
from hotroute.core.accuracy.gate import Gate
from hotroute.cpu.calibrate import calibrate
from hotroute.cpu.knobs import KNOBS
from hotroute.cpu.measurements import Measured
from hotroute.cpu.shrinking import shrinking
from hotroute.model import Model
from hotroute.model.ort.session import onnxruntime, saturates
from hotroute.plan.file import read_plan
from tests.cpu.models import (
    DOWN,
    FEEDS,
    IMAGES,
    KERNELS,
    PROVIDERS,
    UP,
    X,
    build,
    compiler,
    mlp,
    mlp_answer,
    relative_error,
    residual,
    residual_answer,
)
from tests.model.text import model, normal

INT8 = "-precision=int8"
STATIC = f"{INT8} -ranges=static"


def linear(w, **more):
    tail = "p = MatMul(x, w)  y = Add(b, p)" if more else "y = MatMul(x, w)"
    return model(f"(float[n, {len(w)}] x) => (float[n, {w.shape[1]}] y) {{ {tail} }}", w=w.astype(np.float32), **more)


def without_guard(proto):
    """ONNX's checker wants a shape for each output, which the guard's do not state."""
    copy = onnx.ModelProto()
    copy.CopyFrom(proto)
    del copy.graph.output[1:]
    return copy


def loss(got, wanted):
    return np.square(got - wanted).mean() / (2 * wanted.var())


@pytest.mark.parametrize("per_channel", [True, False])
@pytest.mark.parametrize("opset", [11, 18])
def test_dynamic_int8_rounds_each_row_at_its_own_scale(per_channel, opset):
    def rounded(values, axis):
        step = np.abs(values).max(axis, keepdims=True) / np.float32(127)
        return np.rint(values / step) * step.astype(np.float64)

    proto, x = linear(UP), X * np.logspace(-12, 12, len(X), dtype=np.float32)[:, None]
    proto.opset_import[0].version = opset
    got = build(f"{INT8} -per_channel={per_channel} -reduce_range=off", proto).run({"x": x})["y"]
    assert max(map(relative_error, got, rounded(x, 1) @ rounded(UP, 0 if per_channel else None))) < 1e-6


@pytest.mark.parametrize("shape", [(32,), (0, 32), (1, 32), (2, 3, 32), (2, 1, 3, 32)])
def test_dynamic_int8_takes_any_rank(shape):
    proto = model("(float[] x) => (float[] y) { y = MatMul(x, w) }", w=UP)
    x = normal(*shape)
    np.testing.assert_allclose(build(INT8, proto).run({"x": x})["y"], x @ UP, atol=0.3, strict=True)


@pytest.mark.parametrize("place", [0, 17, 31])
def test_a_rows_result_owes_nothing_to_its_batch(place):
    engine, batch = build(INT8, linear(UP), inputs=FEEDS), np.vstack([X[:1], 1e6 * X[1:5]])
    batch[2, place], batch[3, place], batch[4] = np.nan, np.inf, 0
    got = engine.run({"x": batch})["y"]
    np.testing.assert_array_equal(got[:1], engine.run({"x": X[:1]})["y"])
    assert relative_error(got[1], batch[1] @ UP) < 0.02
    assert np.isnan(got[2]).all() and not np.isfinite(got[3]).any() and np.abs(got[4]).max() < 0.02


def test_loud_channels_an_offset_and_unlike_rows_lose_little():
    random = np.random.default_rng(0)
    gains, w, b = np.where(np.arange(128) % 40 == 0, 60, 1), normal(128, 64), normal(64)
    w /= gains[:, None].astype(np.float32)

    def sample():
        x = random.standard_normal((64, 128)) * gains * random.uniform(0.1, 3, (64, 1)) + 40
        return {"x": x.astype(np.float32)}

    feeds, x = [sample() for _ in range(4)], sample()["x"]
    centred = (x - 40).astype(np.float64) @ w  # The offset's own share would flatter the loss.
    losses = [
        loss(
            build(f"{INT8} -balance={on}", linear(w, b=b), inputs=feeds).run({"x": x})["y"] - 40 * w.sum(0) - b, centred
        )
        for on in (True, False)
    ]
    assert losses[0] < 5e-4 < 1e-2 < losses[1]


@pytest.mark.parametrize("offset", [0.5, 3, 40])
@pytest.mark.parametrize("opset", [11, 18])
def test_rows_far_smaller_than_the_samples_keep_their_digits(opset, offset):
    feeds = [{"x": feed["x"] + offset} for feed in FEEDS]
    engine = build(INT8, mlp(opset), inputs=feeds)
    x = (X + offset) * np.float32([1, 0.6, 0.4, 0.1, 1e-2, 1e-6, -1, 100, 0])[:, None]
    got, wanted = engine.run({"x": x})["y"], mlp_answer(x.astype(np.float64))
    assert max(map(relative_error, got[:-1], wanted[:-1])) < 0.03 and not got[-1].any()
    assert engine.run({"x": x[:0]})["y"].shape == (0, 32)
    x[0, 17] = np.nan
    assert np.isnan(build(INT8, linear(UP), inputs=feeds).run({"x": x})["y"][0]).all()


def test_a_small_bias_does_not_hold_up_a_layers_input():
    graph = "(float[n, 32] x) => (float[n, 64] y) { a = Add(x, b)  y = MatMul(a, w) }"
    b = normal(32, seed=3) / 1000
    engine = build(INT8, model(graph, b=b, w=UP), inputs=[{"x": feed["x"] + 3} for feed in FEEDS])
    assert relative_error(engine.run({"x": X / 100})["y"], (X.astype(np.float64) / 100 + b) @ UP) < 0.02


@pytest.mark.parametrize(
    ("body", "shrinks"),
    [
        ("y = LayerNormalization(x, c)", False),
        ("p = Pow(x, c)  m = ReduceMean(p)  e = Add(m, c)  s = Sqrt(e)  y = Div(x, s)", False),
        ("p = Mul(x, x)  m = ReduceMean(p)  s = Sqrt(m)  r = Div(c, s)  y = Mul(x, r)", False),
        ("i = Cast<to = 7>(x)  y = Gather(c, i)", False),
        ("p = Mul(x, x)  m = ReduceMean(p)  s = Sqrt(m)  y = Mul(x, s)", True),
        ("p = Mul(z, z)  m = ReduceMean(p)  s = Sqrt(m)  y = Div(x, s)", True),
        ("n = LayerNormalization(x, c)  y = Mul(n, z)", True),
    ],
)
def test_what_can_shrink_with_an_input(body, shrinks):
    proto = model(f"(float[4, 4] x, float[4, 4] z) => (float[] y) {{ {body} }}", c=np.full(4, 2, np.float32))
    assert ("y" in shrinking(proto.graph)) == shrinks


@pytest.mark.parametrize("ranges", ["dynamic", "static"])
@pytest.mark.parametrize("rows", [[0], [0, 1], range(7), [0] * 20, [0, 1] * 10, range(8), [0] * 500 + [*range(8)]])
def test_a_plan_gives_no_sample_away(tmp_path, ranges, rows):
    feeds = [{"x": x} for x in np.array_split(X[list(rows)], min(len(rows), 3)) for _ in range(2)]
    engine = build(f"{INT8} -ranges={ranges}", inputs=feeds)
    hotroute.save_stripped(engine, tmp_path / "m.plan")
    proto = onnx.ModelProto.FromString(read_plan(tmp_path / "m.plan").source.graph)
    stored = Measured.read_from(Model(proto, {})).moments
    if len(set(rows)) < 8:
        assert not stored["-1:x"].mean.any() and not (np.log2(stored["-1:x"].deviation) % 2).any()
    else:
        np.testing.assert_allclose(stored["-1:x"].mean, X[:8].mean(0, np.float64), atol=1e-6)


def test_a_channel_that_the_samples_left_idle_may_wake():
    feeds = [{"x": feed["x"] * (np.arange(32) > 3)} for feed in FEEDS]
    assert relative_error(build(INT8, linear(UP), inputs=feeds).run({"x": X})["y"], X @ UP) < 0.03


@pytest.mark.parametrize("reduce_range", ["auto", "off"])
@pytest.mark.parametrize("ranges", ["dynamic", "static"])
def test_the_largest_products_do_not_saturate(ranges, reduce_range):
    w, x = np.abs(normal(64, 16)) + 20, np.ones((4, 64), np.float32)
    engine = build(f"{INT8} -ranges={ranges} -reduce_range={reduce_range}", linear(w), inputs=[{"x": x}])
    assert engine.describe()["graph_opt"] == "all"
    np.testing.assert_allclose(engine.run({"x": x})["y"], x @ w, rtol=0.01)


@pytest.mark.parametrize("provider", PROVIDERS)
@pytest.mark.parametrize(("channels", "groups"), [(3, 1), (8, 1), (6, 2), (16, 16)])
def test_nor_do_those_of_a_convolution(provider, channels, groups):
    w, x = 1 + normal(16, channels // groups, 3, 3).clip(-1, 1), np.ones((1, channels, 3, 3), np.float32)
    graph = f"(float[1, {channels}, 3, 3] x) => (float[1, 16, 1, 1] y) {{ y = Conv<group = {groups}>(x, w) }}"
    engine = build(f"{STATIC} -provider={provider} -balance=off", model(graph, w=w), inputs=[{"x": x}] * 2)
    assert not engine.describe()["overrides"]
    np.testing.assert_allclose(engine.run({"x": x})["y"].ravel(), w.sum((1, 2, 3)), rtol=0.02)


@pytest.mark.parametrize("groups", [1, 2])
def test_bias_correction_keeps_a_convolutions_mean(groups):
    w = np.full((4, 8 // groups, 3, 3), 0.4, np.float32) * np.float32([1, -1, 1, 1])[:, None, None, None]
    w[:, 0, 0, 0] = 127  # The others round to zero.
    graph = f"(float[n, 8, 8, 8] x) => (float[n, 4, 6, 6] y) {{ y = Conv<group = {groups}>(x, w) }}"
    offsets = np.float32([0, 1, 2, 3, 0, 4, 5, 6])[:, None, None]
    feeds = [{"x": feed["x"] / 4 + offsets} for feed in IMAGES]
    (wanted,) = ReferenceEvaluator(proto := model(graph, w=w)).run(None, feeds[1])
    on, off = (build(f"{STATIC} -balance={b}", proto, inputs=feeds).run(feeds[1])["y"] for b in ("on", "off"))
    assert np.abs((on - wanted).mean((0, 2, 3))).max() < 1 < 15 < np.abs((off - wanted).mean((0, 2, 3))).min()


@pytest.mark.parametrize("provider", PROVIDERS)
def test_static_int8_is_exact_on_its_grid(provider):
    rng = np.random.default_rng(0)
    w = np.vstack([np.full(16, 127), np.zeros(16), rng.integers(-63, 64, (30, 16))]) / 2.0 ** np.arange(16)
    sample = {"x": rng.choice(np.float32([-55, 200]), (64, 32))}
    engine = build(f"{STATIC} -provider={provider}", linear(w), inputs=[sample, sample])
    x = rng.integers(-55, 200, (9, 32)).astype(np.float32)
    np.testing.assert_allclose(engine.run({"x": x + 0.25})["y"], x @ w, rtol=1e-6)


@pytest.mark.parametrize("ranges", ["dynamic", "static"])
def test_a_layer_that_reads_integers_stays_exact(ranges):
    graph = """(float[n, 32] x, int64[n] at, int64[n] mask) => (float[n, 64] y, float[n, 32] angles) {
        f = Cast<to=1>(at)  h = Mul(f, half)  u = Unsqueeze(h, one)  [turn] angles = MatMul(u, rates)  s = Sin(angles)
        m = Cast<to=1>(mask)  k = Unsqueeze(m, one)  z = Mul(x, k)  a = Add(z, s)  [mix] y = MatMul(a, w) }"""
    rates, ones = np.abs(normal(1, 32)), np.ones(len(X), np.int64)
    proto = model(graph, half=np.float32(0.5), one=[1], rates=rates, w=UP)
    engine = build(f"{INT8} -ranges={ranges}", proto, inputs=[{"x": X, "at": np.arange(len(X)), "mask": ones}] * 2)
    assert engine.describe()["quantized"] == ["mix"]
    at = np.arange(len(X)) + 100_001
    got = engine.run({"x": X, "at": at, "mask": ones})["angles"]
    np.testing.assert_array_equal(got, np.float32(at / 2)[:, None] * rates)


@pytest.mark.parametrize("provider", PROVIDERS)
@pytest.mark.parametrize("opset", [11, 18])
@pytest.mark.parametrize("per_channel", ["on", "off"])
def test_a_residual_network_in_static_int8(provider, opset, per_channel):
    engine = build(f"{STATIC} -provider={provider} -per_channel={per_channel}", residual(opset), inputs=IMAGES)
    assert engine.describe()["quantized"] == ["stem", "block", "head"]
    assert 1e-3 < relative_error(engine.run(IMAGES[1])["y"], residual_answer(IMAGES[1]["x"])) < 0.05


@pytest.mark.parametrize("opset", [11, 18])
@pytest.mark.parametrize(
    ("rules", "expected"),
    [
        ("", {"QLinearConv": 2, "QLinearAdd": 1, "MatMulIntegerToFloat": 1}),
        ("stem:fp32,head:fp32", {"QLinearConv": 1, "QLinearAdd": 0, "MatMulIntegerToFloat": 0}),
        ("skip:fp32", {"QLinearConv": 2, "QLinearAdd": 0, "MatMulIntegerToFloat": 1}),
    ],
)
def test_onnx_runtime_runs_static_int8_in_integer_kernels(tmp_path, opset, rules, expected):
    route = KNOBS.parse(f"{STATIC} -precision.layers={rules}")
    rewritten = compiler(residual(opset), inputs=IMAGES)._int8.apply(route, lambda *report: None).model
    for tensor in rewritten.proto.graph.initializer:
        if tensor.name in rewritten.weights:
            tensor.CopyFrom(onnx.numpy_helper.from_array(rewritten.weights[tensor.name], tensor.name))
    onnx.checker.check_model(without_guard(rewritten.proto))
    options = onnxruntime().SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = str(tmp_path / "optimized.onnx"), 3
    onnxruntime().InferenceSession(rewritten.proto.SerializeToString(), options)
    kernels = Counter(node.op_type for node in onnx.load(tmp_path / "optimized.onnx").graph.node)
    assert {name: kernels[name] for name in expected} == expected


def test_a_bias_far_larger_than_its_weights_does_not_overflow():
    faint = KERNELS["k1"] * np.float32(1e-12)
    engine = build(STATIC, residual(k1=faint), inputs=IMAGES)
    assert relative_error(engine.run(IMAGES[1])["y"], residual_answer(IMAGES[1]["x"], faint)) < 0.05


@pytest.mark.parametrize("ranges", ["dynamic", "static"])
@pytest.mark.parametrize(
    ("body", "quantized"),
    [
        ("y = Gemm<transB = 1>(x, w, b)", ["Gemm_0"]),
        ("v = Identity(w)  t = Transpose(v)  p = MatMul(x, t)  y = Add(p, b)", ["MatMul_2"]),
        ("p = Gemm<transB = 1>(x, w)  q = Gemm<transB = 1, alpha = 2.0>(x, w, b)  y = Sub(q, p)", ["Gemm_0"]),
    ],
)
def test_the_forms_of_a_linear_layer(ranges, body, quantized):
    w, b = normal(32, 32, seed=4), 5 * normal(32, seed=3)
    w[5] = 0
    proto = model(f"(float[n, 32] x) => (float[n, 32] y) {{ {body} }}", w=w, b=b)
    engine = build(f"{INT8} -ranges={ranges}", proto, inputs=FEEDS)
    assert engine.describe()["quantized"] == quantized
    assert relative_error(engine.run({"x": X})["y"], X @ w.T + b) < 0.02


def test_convolutions_are_never_dynamic(caplog):
    proto = residual(w=normal(128, 1))
    assert build(INT8, proto, inputs=IMAGES).describe()["ranges"] == "static"
    assert build(INT8, inputs=FEEDS).describe()["ranges"] == "dynamic"
    assert build(f"{INT8} -ranges=dynamic", proto).describe()["quantized"] == ["head"]
    assert "leaves convolutions in float32" in caplog.text


def test_only_even_numbered_samples_calibrate(caplog):
    def answer(*scales):
        feeds = [{"x": scale * feed["x"]} for scale, feed in zip(scales, FEEDS, strict=False)]
        return build(STATIC, inputs=feeds).run({"x": X})["y"].tolist()

    assert answer(1, 1, 1, 1) == answer(1, 9, 1, 9) != answer(1, 1, 9, 1)
    assert not caplog.text
    assert answer(1) == answer(1, 9)
    assert "none is left to check it on" in caplog.text


def test_calibration_clips_a_long_tail_if_that_lowers_the_error():
    x = np.random.default_rng(0).laplace(size=(1 << 14, 32)).astype(np.float32)
    low, high = calibrate(Model.open(mlp()), ["x"], [{"x": x}], lambda *report: None)[0]["x"]

    def error(share):
        step = share * (high - low) / 255
        return np.square(np.rint(x.clip(share * low, share * high) / step) * step - x).mean()

    assert error(1) < min(error(0.8), error(x.max() / high))


def test_a_model_that_is_already_quantized_runs_as_it_is(tmp_path):
    from onnxruntime.quantization import quantize_dynamic

    quantize_dynamic(mlp(), path := tmp_path / "q.onnx", reduce_range=True)
    (theirs,) = onnxruntime().InferenceSession(path).run(None, {"x": X})
    assert relative_error(hotroute.build(path, device="cpu", precision="int8").run({"x": X})["y"], theirs) < 1e-6


def test_a_pruned_filter_keeps_its_bias():
    weight, feed = normal(2, 3, 1, 1) * np.float32([1e-3, 0]).reshape(2, 1, 1, 1), {"x": normal(1, 3, 4, 4) * 100}
    proto = model(
        "(float[1, 3, 4, 4] x) => (float[1, 2, 4, 4] y) { y = Conv(x, w, b) }", w=weight, b=np.float32([0, 0.4])
    )
    np.testing.assert_allclose(build(STATIC, proto, inputs=[feed, feed]).run(feed)["y"][0, 1], 0.4, atol=0.01)


def test_a_tensor_that_calibration_saw_only_as_zero_gets_a_warning(caplog):
    build(STATIC, inputs=[{"x": np.zeros((1, 32), np.float32)}, FEEDS[0]])
    assert "'x' is zero on all the calibration samples" in caplog.text


def test_samples_that_are_not_finite_cannot_calibrate():
    with pytest.raises(Error, match="'x' is not finite"):
        build(STATIC, inputs=[{"x": np.full((1, 32), np.nan, np.float32)}, FEEDS[0]])


@pytest.mark.parametrize("ranges", ["dynamic", "static"])
@pytest.mark.parametrize("sensitive", ["up", "down"])
def test_the_layer_that_reads_an_outlier_is_found_and_kept(ranges, sensitive):
    up, down, scales = UP.copy(), DOWN.copy(), np.ones(32, np.float32)
    if sensitive == "up":
        scales[0], up[0] = 300, up[0] / 300
    else:
        up[:, 0], down[0] = up[:, 0] * 300, down[0] / 300
    feeds = [{"x": feed["x"] * scales} for feed in FEEDS]
    whole, kept = (
        build(f"{INT8} -balance=off -ranges={ranges} -keep_sensitive={n}", mlp(18, up, down), inputs=feeds)
        for n in "01"
    )
    assert set(kept.describe()["quantized"]) == {"up", "down"} - {sensitive}
    errors = [relative_error(engine.run(feeds[1])["y"], mlp_answer(FEEDS[1]["x"])) for engine in (whole, kept)]
    assert errors[0] > 0.3 and errors[1] < 0.03
    route = f"{INT8} -balance=off -ranges={ranges} -keep_sensitive=1 -precision.layers={sensitive}:int8"
    assert build(route, mlp(18, up, down), inputs=feeds).describe()["quantized"] == ["up", "down"]


def test_of_two_layers_that_lose_alike_the_smaller_is_kept():
    graph = (
        "(float[n, 32] x) => (float[n, 512] y, float[n, 32] z) { [large] y = MatMul(x, a)  [small] z = MatMul(x, b) }"
    )
    engine = build(f"{INT8} -keep_sensitive=1", model(graph, a=normal(32, 512), b=normal(32, 32)), inputs=FEEDS)
    assert engine.describe()["quantized"] == ["large"]


def test_top1_rejects_a_broken_classifier_that_cosine_passes_with_a_warning():
    graph = "(float[n, 32] x) => (float[n, 64] y) { h = MatMul(x, w)  y = Add(h, offset) }"
    proto = model(graph, w=UP, offset=np.float32(-100))
    references = [{"y": feed["x"] @ UP - 100} for feed in FEEDS]
    outputs = [build(INT8, proto).run({"x": feed["x"].clip(-0.1, 0.1)}) for feed in FEEDS]
    cosine = Gate(references, "cos", 0.01)
    assert cosine.judge(outputs).passed and "may pass a broken engine" in cosine.looseness()
    assert not Gate(references, "top1").judge(outputs).passed


def test_tuning_rescues_int8_by_keeping_one_layer():
    down = DOWN * np.where(np.arange(64) == 0, 1 / 300, 1).astype(np.float32)[:, None]
    proto, feeds = mlp(18, UP * np.where(np.arange(64) == 0, 300, 1).astype(np.float32), down), FEEDS

    def worst_row(outputs, reference):
        return max(map(relative_error, outputs["y"], reference["y"]))

    searched = f"{INT8} -balance=off -keep_sensitive=[0|1] -threads=1"
    result = hotroute.tune(proto, feeds, "cpu", metric=worst_row, threshold=0.1, space=searched, search="full")
    assert [trial.status for trial in result.trials] == ["inaccurate", "ok"]
    assert result.engine.describe()["quantized"] == ["up"]


def test_saturation_is_detected_where_the_processor_lacks_vnni():
    flags = Path("/proc/cpuinfo").read_text() if Path("/proc/cpuinfo").exists() else ""
    if "avx2" not in flags:
        pytest.skip("needs Linux on an x86 processor with AVX2")
    assert saturates() == ("vnni" not in flags)
