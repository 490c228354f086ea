"""Static int8 on inputs unlike its samples."""

import json

import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator

import hotroute
from hotroute.cpu.knobs import KNOBS
from hotroute.cpu.measurements import Measured
from hotroute.model import Model
from hotroute.model.ort import Session, Settings, reference
from tests.cpu.models import (
    FEEDS,
    IMAGES,
    PROVIDERS,
    X,
    build,
    compiler,
    mlp_answer,
    relative_error,
    residual,
    residual_answer,
)
from tests.model.text import model, normal

STATIC = "-precision=int8 -ranges=static"
FRESH = normal(4, 8, 8, 8, seed=99)


def changed(index, value):
    x = FRESH.copy()
    x[index] = value
    return x


OUTSIDE = {
    "larger": 4 * FRESH,
    "smaller": FRESH / 20,
    "shifted": FRESH + 5,
    "one larger item": changed(2, 4 * FRESH[2]),
    "one smaller item": changed(2, FRESH[2] / 20),
    "one outlier": changed((1, 2, 3, 5), -50),
    "within the extremes, but always near them": 3.5 * np.sign(FRESH),
}


@pytest.fixture(scope="module", params=PROVIDERS)
def engine(request, tmp_path_factory):
    path = tmp_path_factory.mktemp("guard") / "m.plan"
    build(f"{STATIC} -provider={request.param}", residual(), inputs=IMAGES).save(path)
    return hotroute.load(path)


@pytest.mark.parametrize("case", OUTSIDE)
def test_an_input_outside_the_calibration_is_computed_in_float32(engine, case):
    assert relative_error(engine.run({"x": OUTSIDE[case]})["y"], residual_answer(OUTSIDE[case])) < 1e-5


def test_inputs_like_the_samples_stay_in_int8(engine):
    for x in (changed(0, 0), *(normal(4, 8, 8, 8, seed=seed) for seed in range(30))):
        outputs = engine.run({"x": x})
        assert list(outputs) == ["y"] and 1e-3 < relative_error(outputs["y"], residual_answer(x)) < 0.05


@pytest.mark.parametrize("provider", PROVIDERS)
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_what_is_not_finite_does_not_become_a_number(provider, value, caplog):
    graph = "(float[n, 8, 8, 8] x) => (float[n, 4, 8, 8] y) { a = Neg(x)  y = Conv(a, w) }"
    proto, feed = model(graph, w=normal(4, 8, 1, 1)), {"x": changed((1, 2, 3, 5), value)}
    got = build(f"{STATIC} -provider={provider}", proto, inputs=IMAGES).run(feed)["y"]
    with np.errstate(invalid="ignore"):
        np.testing.assert_allclose(got, ReferenceEvaluator(proto).run(None, feed)[0], atol=1e-5)
    assert "computed in float32, which is slower: 'a'" in caplog.text


PATTERN = normal(16, 32, 3, 3, seed=1) / 12
NOISE = [np.random.default_rng(seed).uniform(-1, 1, (2, 32, 24, 24)).astype(np.float32) for seed in range(8)]
TAILS = {
    "a heat map": "y = Relu(c)",
    "a pooled heat map": "r = Relu(c)  y = MaxPool<kernel_shape = [2, 2]>(r)",
    "an inner result": "r = Relu(c)  y = Conv(r, v)",
    "a trough": "y = Conv(c, v)",
}


def matching(tail, provider="onnxruntime", **constants):
    """An engine of a convolution that one pattern excites, and what it should give."""
    graph = f"(float[2, 32, 24, 24] x) => (float[2, 16, h, w] y) {{ c = Conv<pads = [1, 1, 1, 1]>(x, k)  {tail} }}"
    proto = model(graph, k=PATTERN, v=normal(16, 16, 1, 1) / 4, **constants)
    engine = build(f"{STATIC} -provider={provider}", proto, inputs=[{"x": x} for x in NOISE[:6]])
    return lambda x: (engine.run({"x": x})["y"], reference(Model.open(proto))({"x": x})["y"])


def with_pattern(strength, row=10, column=10):
    x = NOISE[6].copy()
    x[1, :, row : row + 3, column : column + 3] = strength * np.sign(PATTERN[5])
    return x


@pytest.mark.parametrize("provider", PROVIDERS)
@pytest.mark.parametrize("case", TAILS)
def test_one_value_that_is_clipped_far_sends_the_run_to_float32(provider, case):
    run, sign = matching(TAILS[case], provider), -1 if case == "a trough" else 1
    assert 1e-3 < relative_error(*run(NOISE[7])) < 0.05
    for place in ((0, 0), (10, 13), (21, 21)):
        np.testing.assert_allclose(*run(with_pattern(sign, *place)), atol=1e-4)


@pytest.mark.parametrize("strength", [0.2, 0.25, 0.3, 0.35, 0.5])
def test_the_peak_of_an_output_is_never_clipped(strength):
    got, wanted = matching(TAILS["a heat map"])(with_pattern(strength))
    assert abs(got - wanted).max() < 0.1


def test_an_inner_value_that_is_clipped_a_little_stays_in_int8():
    assert 1e-3 < relative_error(*matching(TAILS["an inner result"])(with_pattern(0.3))) < 0.05


def test_what_the_model_itself_clips_stays_in_int8():
    run = matching("top = Constant<value = float {2}>()  r = Clip(c, zero, top)  y = Conv(r, v)", zero=np.float32(0))
    assert 1e-3 < relative_error(*run(with_pattern(1))) < 0.05


def test_a_sum_is_watched_though_its_operands_are_ordinary():
    graph = """(float[n, 2, 8, 8] x) => (float[n, 1, 8, 8] y) {
        a = Conv(x, p)  b = Conv(x, q)  s = Add(a, b)  y = Conv(s, r) }"""
    p, q = np.eye(2, dtype=np.float32).reshape(2, 1, 2, 1, 1)
    proto, x = model(graph, p=p, q=q, r=p[:, :1]), normal(8, 1, 8, 8) * np.float32([1, -0.9])[:, None, None]
    engine = build(STATIC, proto, inputs=[{"x": x}] * 2)
    x[3, :, 4, 4] = 2
    np.testing.assert_allclose(engine.run({"x": x})["y"][:, 0], x.sum(1), atol=1e-6)


def test_a_rare_peak_of_the_samples_keeps_half_of_its_height():
    x = normal(1 << 17, 32)
    x[0, 0] = 100
    built = build(
        STATIC,
        model("(float[n, 32] x) => (float[n, 32] y) { y = MatMul(x, w) }", w=np.eye(32, dtype="f")),
        inputs=[{"x": x}],
    )
    assert built.run({"x": x[:9]})["y"][0, 0] > 49


@pytest.mark.parametrize("per_channel", ["on", "off"])
@pytest.mark.parametrize(
    ("attributes", "kernel", "sizes"),
    [
        ("pads = [2, 0, 1, 1], strides = [2, 1], dilations = [1, 2]", (8, 8, 3, 2), (9, 8)),
        ("group = 4, pads = [1, 1, 1, 1]", (12, 2, 3, 3), (5, 6)),
        ('auto_pad = "SAME_UPPER", strides = [2, 3]', (4, 8, 3, 2), (8, 7)),
        ('auto_pad = "SAME_LOWER", strides = [2, 1]', (4, 8, 3, 4), (8, 7)),
        ('auto_pad = "VALID"', (4, 8, 5), (12,)),
        ("pads = [1, 0, 1, 0, 1, 1]", (4, 8, 2, 3, 2), (4, 5, 3)),
    ],
)
def test_values_are_worked_out_again_as_the_model_has_them(attributes, kernel, sizes, per_channel):
    body = f"c = Conv<{attributes}>(x, k, b)  g = GlobalAveragePool(x)  d = Conv(g, v)  y = Add(c, d)"
    constants = {"k": normal(*kernel), "b": normal(kernel[0]) * 3, "v": normal(kernel[0], 8, *[1] * len(sizes)) * 9}
    proto, feed = model(f"(float[] x) => (float[] y) {{ {body} }}", **constants), {"x": normal(3, 8, *sizes, seed=1)}
    route = KNOBS.parse(f"{STATIC} -per_channel={per_channel}")
    quantized = compiler(proto, inputs=[feed] * 2)._int8.apply(route, lambda *report: None)
    run = Session(quantized.model, Settings()).run(feed)
    wanted = reference(Model.open(proto).exposing(["c", "d", "y"]))(feed)
    for name, result in {watch.tensor: watch.result for watch in quantized.watches[2:]}.items():
        shape = run[result.coded.output].shape
        got = result.unclipped(tuple(np.indices(shape).reshape(len(shape), -1)), shape, run)
        assert relative_error(got, np.moveaxis(wanted.pop(name), 1, -1).ravel()) < 0.03
    assert not wanted


def test_a_matmul_is_guarded_too():
    engine = build(STATIC, inputs=FEEDS)
    errors = [relative_error(engine.run({"x": X * scale})["y"], mlp_answer(X * scale)) for scale in (1, 4, 0.01)]
    assert errors[0] > 1e-3 and max(errors[1:]) < 1e-5
    assert engine.run({"x": X[:0]})["y"].shape == (0, 32)


def test_a_plan_that_records_only_ranges_is_guarded():
    built = build(STATIC, residual(), inputs=IMAGES)._model
    proto = residual()
    proto.metadata_props.extend(Measured(Measured.read_from(built).ranges).stored_in(built).proto.metadata_props)
    engine = build(STATIC, proto)
    errors = [relative_error(engine.run({"x": x})["y"], residual_answer(x)) for x in (FRESH, 4 * FRESH)]
    assert errors[0] > 1e-3 and errors[1] < 1e-5


def test_a_plan_that_records_strides_opens():
    (entry,) = build(STATIC, residual(), inputs=IMAGES)._model.proto.metadata_props
    stored, proto = json.loads(entry.value), residual()
    stored["seen"]["r"]["strides"] = [1, 3]
    proto.metadata_props.add(key=entry.key, value=json.dumps(stored))
    assert 1e-3 < relative_error(build(STATIC, proto).run({"x": FRESH})["y"], residual_answer(FRESH)) < 0.05
