"""Results that half-precision storage would change by far more than a rounding."""

import numpy as np
import pytest

import hotroute
from tests.compiler.models import Case, assert_close, dense, ints, normal, scalar

LONG = 40000
"""A row of this length is reduced by several kernels."""
FREQUENCIES = np.exp(-np.arange(8, dtype=np.float32) / 4)[None]
POSITIONS = np.array([[2981], [513.7]], np.float32)


def run(case, device, precision="fp16"):
    engine = hotroute.build(case.model, device, precision=precision, route="-tactic.budget=0", strict=True)
    return engine.run(case.feeds[0])


def check(case, device, precision="fp16", tolerance=5e-3):
    assert_close(run(case, device, precision), case.expected(case.feeds[0]), tolerance)


@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_the_greatest_of_a_long_row_is_found(device_name, precision):
    text = f"(float[2, {LONG}] x) => (int64[2, 1] y) {{ y = ArgMax<axis=1>(x) }}"
    check(Case(text, {}, [{"x": normal(2, LONG)}]), device_name, precision)


def test_the_greatest_of_a_long_half_precision_product_is_found(device_name):
    x, gain = normal(4, LONG).astype(np.float16), np.array(1.37, np.float16)
    text = f"(float16[4, {LONG}] x) => (int64[4, 1] y) {{ s = Mul(x, gain) y = ArgMax<axis=1>(s) }}"
    result = run(Case(text, {"gain": gain}, [{"x": x}]), device_name, "fp32")
    assert_close(result, {"y": (x * gain).argmax(1, keepdims=True)}, 0)


@pytest.mark.parametrize(
    "body",
    [
        "m = MaxPool<kernel_shape=[3, 3], pads=[1, 1, 1, 1]>(x) y = Equal(m, x)",
        "a = ReduceMin(x, two) m = ReduceMin(a, three) y = LessOrEqual(x, m)",
        "a = ReduceMax(x, two) m = ReduceMax(a, three) d = Sub(x, m) y = Equal(d, zero)",
    ],
)
def test_a_peak_equals_the_element_that_it_came_from(device_name, body):
    constants = {"two": ints(2), "three": ints(3), "zero": scalar(0)}
    text = f"(float[1, 4, 8, 8] x) => (bool[1, 4, 8, 8] y) {{ {body} }}"
    check(Case(text, constants, [{"x": normal(1, 4, 8, 8, scale=0.5)}]), device_name)


@pytest.mark.parametrize("start", ["t = Add(x, x2)", "a = ReduceSum(x, two) t = Sub(x, a)"])
def test_a_tie_is_not_computed_again_from_a_rounded_tensor(device_name, start):
    text = f"""(float[2, 8, 8] x, float[2, 8, 8] x2) => (bool[2, 8, 8] y, float[2, 8, 8] z) {{
        {start}  s = Mul(t, gain)  m = ReduceMax(s, two)  n = ReduceMax(m, one)  y = Equal(s, n)  z = MatMul(t, w) }}"""
    constants = {"one": ints(1), "two": ints(2), "gain": scalar(1.37), "w": dense(8, 8)}
    check(Case(text, constants, [{"x": normal(2, 8, 8), "x2": normal(2, 8, 8)}]), device_name)


@pytest.mark.parametrize(("precision", "tolerance"), [("fp16", 5e-3), ("bf16", 3e-2)])
def test_a_wide_image_is_sampled_at_the_right_pixels(device_name, precision, tolerance):
    text = "(float[1, 8, 4, 3000] x, float[1, 5, 9, 2] grid) => (float[1, 8, 5, 9] y) { y = GridSample(x, grid) }"
    feed = {"x": normal(1, 8, 4, 3000), "grid": np.tanh(normal(1, 5, 9, 2))}
    check(Case(text, {}, [feed]), device_name, precision, tolerance)


def test_a_table_of_whole_numbers_keeps_them(device_name):
    text = "(int64[2] i) => (int64[2, 2] y) { g = Gather(table, i) y = Cast<to=7>(g) }"
    table = np.arange(6000, dtype=np.float32).reshape(3000, 2)
    check(Case(text, {"table": table}, [{"i": ints(2981, 513)}]), device_name)


@pytest.mark.parametrize(
    "body",
    [
        "a = MatMul(x, f) k = Concat<axis=1>(a, a) y = Sin(k)",
        "i = Cast<to=7>(x) a = Gather(table, i) y0 = Cos(a) y = Flatten(y0)",
        "a = Mul(x, f) s = Sin(a) c = Cos(a) u = MatMul(s, w) v = MatMul(c, w) y = Add(u, v)",
    ],
)
def test_a_large_angle_keeps_its_fraction(device_name, body):
    constants = {"f": FREQUENCIES, "table": np.arange(3000, dtype=np.float32)[:, None] * FREQUENCIES, "w": dense(8, 16)}
    check(Case(f"(float[2, 1] x) => (float[2, n] y) {{ {body} }}", constants, [{"x": POSITIONS}]), device_name)


@pytest.mark.parametrize("guard", ["Add", "Max"])
def test_an_epsilon_keeps_a_divisor_off_zero(device_name, guard):
    text = f"""(float[2, 16] x) => (float[2, 16] y) {{
        m = MatMul(x, one)  e = {guard}(m, epsilon)  n = MatMul(x, w)  y = Div(n, e) }}"""
    x = abs(normal(2, 16)) * np.array([[0], [1]], np.float32)
    constants = {"one": abs(dense(16, 1)), "w": dense(16, 16), "epsilon": scalar(1e-15)}
    check(Case(text, constants, [{"x": x}]), device_name)


def quotient(body):
    x = (normal(4, 64) * np.float32([[400], [1], [1e-4], [9000]])).astype(np.float16)
    constants = {"last": ints(1), "power": np.float16(-0.5), "w": np.eye(64, dtype=np.float16)}
    return Case(f"(float16[4, 64] x) => (float16[4, 64] y) {{ {body} }}", constants, [{"x": x}])


QUOTIENTS = {
    "p = Mul(x, x) m = ReduceMean(p, last) s = Sqrt(m) y = Div(x, s)": 8,
    "p = Mul(x, x) m = ReduceMean(p, last) s = Pow(m, power) y = Mul(x, s)": 8,
    "h = MatMul(x, w) m = ReduceSumSquare(h, last) s = Sqrt(m) y = Div(h, s)": 1,
    "p = Mul(x, x) m = ReduceSum(p, last) s = Sqrt(m) q = Div(x, s) y = MatMul(q, w)": 1,
}


@pytest.mark.parametrize("route", ["", "-fuse.prologues=off -fuse.epilogues=off"])
@pytest.mark.parametrize(("body", "length"), QUOTIENTS.items())
def test_a_half_precision_divisor_does_not_overflow(body, length, route, device_name):
    case = quotient(body)
    x = case.feeds[0]["x"].astype(np.float64)
    y = hotroute.build(case.model, device_name, route=route, strict=True).run(case.feeds[0])["y"]
    np.testing.assert_allclose(y, length * x / np.linalg.norm(x, axis=1, keepdims=True), 1e-2, 1e-5)
