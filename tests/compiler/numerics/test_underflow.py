"""A tiny input gives the right answer at fp16, or an error where float16 would lose that answer's digits."""

import numpy as np
import pytest

import hotroute
from tests.compiler.models import Case, assert_close, dense, ints, normal, scalar

CONSTANTS = {"w": dense(32, 32), "b": normal(32), "k": scalar(1e4), "eps": scalar(1e-20), "last": ints(1)}
TINY = {"x": normal(4, 32) * np.float32(1e-7)}


def case(body):
    return Case(f"(float[4, 32] x) => (float[4, 32] y) {{ {body} }}", CONSTANTS, [])


@pytest.mark.parametrize(
    "body",
    [
        "y = MatMul(x, w)",
        "a = Neg(x) p = MatMul(a, w) r = Relu(p) q = MatMul(r, w) y = Add(q, x)",
    ],
)
def test_results_that_shrink_with_the_input_are_refused_until_samples_show_it(body, device_name):
    model = case(body)
    engine = hotroute.build(model.model, device_name, "fp16")
    with pytest.raises(hotroute.Error, match="'x' reaches only"):
        engine.run(TINY)
    sparse = {"x": np.float32(np.arange(128).reshape(4, 32) % 32 == 1)}
    for feed in (sparse, {"x": np.zeros((4, 32), "f")}):
        assert_close(engine.run(feed), model.expected(feed), 5e-3)
    measured = hotroute.build(model.model, device_name, "fp16", inputs=TINY)
    assert_close(measured.run(TINY), model.expected(TINY), 5e-3)


@pytest.mark.parametrize(
    "body", ["p = MatMul(x, w) y = Add(p, b)", "a = Mul(x, k) y = MatMul(a, w)", "p = MatMul(x, w) y = Sigmoid(p)"]
)
def test_other_results_are_right(body, device_name):
    model = case(body)
    assert_close(hotroute.build(model.model, device_name, "fp16").run(TINY), model.expected(TINY), 5e-3)


@pytest.mark.parametrize(
    "body",
    [
        "p = MatMul(x, w) s = ReduceL2(p, last) t = Add(s, eps) q = Div(p, t) y = Add(q, b)",
        "p = MatMul(x, w) r = Relu(p) q = MatMul(r, w) y = LpNormalization<axis=1>(q)",
        "p = MatMul(x, w) s = ReduceSumSquare(p, last) r = Sqrt(s) i = Reciprocal(r) y = Mul(p, i)",
        "p = MatMul(x, w) s = ReduceL1(x, last) y = Div(p, s)",
        "p = MatMul(x, w) s = ReduceL1(x, last) i = Reciprocal(s) y = Mul(p, i)",
        "p = MatMul(x, w) s = ReduceL1(p, last) l = Log(s) y = Add(l, b)",
    ],
)
def test_a_tiny_row_that_is_brought_back_to_size_keeps_its_digits(body, device_name):
    model, feed = case(body), {"x": normal(4, 32) * np.float32([[1], [1e-8], [1], [1e-6]])}
    assert_close(hotroute.build(model.model, device_name, "fp16").run(feed), model.expected(feed), 5e-3)


@pytest.mark.parametrize("function", ["Exp", "Sigmoid", "Softplus"])
def test_so_does_one_that_an_exponential_made_tiny(function, device_name):
    model = case(f"p = {function}(x) h = MatMul(p, w) s = ReduceSum(p, last) y = Div(h, s)")
    x = normal(4, 32) - np.float32([[0], [12], [20], [40]])
    tail = np.exp(x.astype(np.float64))
    p = {"Exp": tail, "Sigmoid": tail / (1 + tail), "Softplus": np.log1p(tail)}[function]
    expected = (p @ CONSTANTS["w"] / p.sum(1, keepdims=True)).astype(np.float32)
    assert_close(hotroute.build(model.model, device_name, "fp16").run({"x": x}), {"y": expected}, 5e-3)


def test_a_softmax_leaves_the_layer_after_it_in_fp16():
    body = "m = ReduceMax(x, last) d = Sub(x, m) p = Exp(d) h = MatMul(p, w) s = ReduceSum(p, last) y = Div(h, s)"
    steps = hotroute.build(case(body).model, "sim", "fp16").describe()["steps"]
    assert steps[-1]["precision"] == "fp16"


def test_a_bias_or_an_epsilon_leaves_the_layer_in_fp16():
    for body in ("a = Add(p, b) y = LpNormalization<axis=1>(a)", "y = LayerNormalization(p, b)"):
        steps = hotroute.build(case(f"p = MatMul(x, w) {body}").model, "sim", "fp16").describe()["steps"]
        assert steps[0]["precision"] == "fp16"
