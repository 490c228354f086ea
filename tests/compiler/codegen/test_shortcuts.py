"""The cheaper forms of GELU and of rounding to 8 bits, against float64 NumPy and ONNX Runtime."""

import math

import numpy as np
import pytest

import hotroute
from hotroute.compiler.build import GpuCompiler
from hotroute.compiler.knobs import KNOBS
from hotroute.core.options import BuildOptions
from hotroute.model import Model
from tests.compiler.models import Case, scalar

QUICK = "-tactic.budget=0"
GELUS = {
    "the operator": "y = Gelu(x)",
    "halved first": "h = Mul(x, half)  d = Div(x, root)  e = Erf(d)  g = Add(e, one)  y = Mul(h, g)",
    "halved last": "d = Div(x, root)  e = Erf(d)  g = Add(one, e)  p = Mul(x, g)  y = Mul(half, p)",
    "halved gate": "d = Div(x, root)  e = Erf(d)  g = Add(e, one)  p = Mul(g, half)  y = Mul(x, p)",
}


def kernel_text(engine):
    return "".join(source.text for source in engine._kernels.values())


@pytest.mark.parametrize("form", GELUS)
def test_gelu_is_right_however_it_is_spelled(form, device_name):
    x = np.concatenate([np.linspace(-9, 9, 4091), [0, 300, -300, 6e4, -6e4]]).astype(np.float32)
    constants = {"half": scalar(0.5), "one": scalar(1), "root": scalar(math.sqrt(2))}
    case = Case(f"(float[4096] x) => (float[4096] y) {{ {GELUS[form]} }}", constants, [])
    engine = hotroute.build(case.model, device_name, "fp16", route=QUICK)
    exact = np.array([value / 2 * math.erfc(-value / math.sqrt(2)) for value in x.tolist()])
    # The GPU's tanh is within 2**-11 of the truth, and the fit within 3.7e-5.
    np.testing.assert_array_less(abs(engine.run({"x": x})["y"] - exact), abs(x) * (2.0**-12 + 2e-5) + 1e-7)
    if device_name == "sim":
        assert "1.0 +" not in kernel_text(engine) and "+ 1.0" not in kernel_text(engine)


@pytest.mark.parametrize("step", [1 / 16, 1 / 128])
def test_gelu_is_within_a_small_part_of_an_int8_step(step, device_name):
    x = np.concatenate([np.linspace(-9, 9, 4091), [0, 300, -300, 1e30, -1e30]]).astype(np.float32)
    text = "(float[4096] x) => (int8[4096] y) { g = Gelu(x)  y = QuantizeLinear(g, step, zero) }"
    case = Case(text, {"step": scalar(step), "zero": np.array(0, np.int8)}, [])
    found = hotroute.build(case.model, device_name, "fp16", route=QUICK).run({"x": x})["y"]
    exact = np.array([value / 2 * math.erfc(-value / math.sqrt(2)) for value in x.tolist()])
    np.testing.assert_array_less(abs(found - np.clip(exact / step, -128, 127)), 0.5 + 1.5e-3 / step)


@pytest.mark.parametrize(
    "body",
    [
        "e = Erf(x)  p = Add(e, one)  y = Log(p)",
        "t = Tanh(x)  s = Mul(t, t)  p = Sub(one, s)  y = Div(one, p)",
        "t = Tanh(x)  y = Atanh(t)",
    ],
)
def test_the_tails_of_a_curve_are_exact_before_a_pole(body, device_name):
    case = Case(f"(float[64] x) => (float[64] y) {{ {body} }}", {"one": scalar(1)}, [])
    feed, engine = (
        {"x": np.linspace(-3, 1, 64, dtype="f")},
        hotroute.build(case.model, device_name, "fp16", route=QUICK),
    )
    np.testing.assert_allclose(engine.run(feed)["y"], case.expected(feed)["y"], 2e-3, 1e-5)
    if device_name == "sim":
        assert "fast_tanh" not in kernel_text(engine)


@pytest.mark.parametrize("shape", [(1,), (2,), (3, 1), (7, 150)])
def test_rounding_to_int8_is_exact(shape, device_name):
    ties = np.arange(-131, 131) + 0.5
    values = np.concatenate([[126.5, -1e30, np.inf, -np.inf, 3e9], ties, np.random.default_rng(0).normal(0, 90, 800)])
    size = list(shape)
    text = f"(float{size} x) => (int8{size} y) {{ y = QuantizeLinear(x, step, zero) }}"
    x = np.resize(values / 4, shape).astype(np.float32)
    case = Case(text, {"step": scalar(0.25), "zero": np.array(0, np.int8)}, [])
    engine = hotroute.build(case.model, device_name, route=QUICK)
    np.testing.assert_array_equal(engine.run({"x": x})["y"], np.clip(np.rint(x * 4), -128, 127))
    assert device_name != "sim" or "to_int8" in kernel_text(engine)


@pytest.mark.parametrize("precision", ["fp8", "int8"])
def test_an_input_beyond_a_tables_range_saturates(precision, device_name):
    case = Case("(float[32, 32] x) => (float[32, 32] y) { y = MatMul(x, w) }", {"w": np.eye(32, dtype="f")}, [])
    sample = np.linspace(-1, 1, 1024, dtype=np.float32).reshape(32, 32)
    device = "sim" if device_name == "sim" else "cuda:0"
    table = BuildOptions(device, inputs=({"x": sample},), layers={"clips": {"MatMul_0": 1.0}})
    engine = GpuCompiler(Model.open(case.model), table).build(KNOBS.parse(f"{QUICK} -precision={precision}"))
    x = sample * 5
    x[0, 0], x[-1, -1] = -np.inf, np.inf
    step = 2.0**-4 if precision == "fp8" else 2.0**-8
    np.testing.assert_allclose(engine.run({"x": x})["y"], np.clip(x, -1, 1), atol=step + 0.025)


def test_a_gate_on_an_unrelated_infinity_keeps_it(device_name):
    text = "(float[4] x, float[4] v) => (float[4] y) { t = Tanh(x)  g = Add(t, one)  y = Mul(g, v) }"
    case = Case(text, {"one": scalar(1)}, [{"x": np.float32([-1, 0, -1, 1]), "v": np.float32([-np.inf, np.inf, 2, 3])}])
    engine = hotroute.build(case.model, device_name, "fp16", route=QUICK)
    np.testing.assert_allclose(engine.run(case.feeds[0])["y"], case.expected(case.feeds[0])["y"], rtol=5e-3)
