"""Values that OpenVINO gets wrong give the right answer, or the error that ONNX asks for."""

import re
import subprocess
import sys

import numpy as np
import pytest

from hotroute import Error
from hotroute.cpu.openvino import OpenVinoSession, refusal
from hotroute.cpu.openvino.session import Untrusted
from hotroute.model import Model
from tests.cpu.models import needs_openvino
from tests.model.text import model, normal

pytestmark = needs_openvino

ODD = 2**24 + 1
CONSTANTS = {"zero": 0, "one": 1, "first": [0], "k": 31337, "n": 1009, "table": np.float32([[1, 2], [3, 4], [5, 6]])}


def opened(graph, bf16=False, **constants):
    return OpenVinoSession(Model.open(model(graph, **CONSTANTS, **constants)), 1, bf16)


@pytest.mark.parametrize(
    ("body", "answer", "hard"),
    [
        ("p = Mul(a, k) y = Mod(p, n)", lambda a, b: a * 31337 % 1009, (100_000, 1)),
        ("y = Mul(a, b)", np.multiply, (2**16, 2**16)),
        ("y = Add(a, b)", np.add, (2**24 - 1, 2)),
        ("y = Sub(a, b)", np.subtract, (-(2**31), 1)),
        ("y = Div(a, b)", np.floor_divide, (2**30 + 1, 1)),
        ("y = Mod(a, b)", np.mod, (1 - 2**24, 55)),
        ("y = Max(a, b)", np.maximum, (ODD, 1)),
        ("y = Neg(a)", lambda a, b: -a, (-(2**31), 1)),
        ("y = Identity(a)", lambda a, b: a, (2**40, 1)),
        ("y = CumSum(a, zero)", lambda a, b: np.cumsum(a), (2**30, 1)),
        ("e = Equal(a, b) y = Cast<to=7>(e)", np.equal, (ODD, ODD - 1)),
        ("e = Less(one, b) y = Where(e, a, one)", lambda a, b: a, (ODD, 2)),
        ("f = Cast<to=1>(a) g = Mul(f, f) y = Cast<to=7>(g)", lambda a, b: a * a, (2**20, 1)),
    ],
)
def test_integers_are_exact(body, answer, hard, caplog):
    session = opened(f"(int64[n] a, int64[n] b) => (int64[n] y) {{ {body} }}")
    a, b = np.int64([7, 500, 3]), np.int64([2, 9, 3])
    np.testing.assert_array_equal(session.run_alone({"a": a, "b": b})["y"], answer(a, b))
    a, b = (np.full(3, value) for value in hard)
    for _ in range(2):
        np.testing.assert_array_equal(session.run({"a": a, "b": b})["y"], answer(a, b))
    assert caplog.text.count("in OpenVINO's place") == 1


def test_a_large_integer_is_compared_exactly_with_a_small_one():
    session = opened("(int64[n] a) => (bool[n] y) { y = Greater(a, n) }")
    a = np.int64([-(2**31), -ODD, 1009, 1010, ODD, 2**31 - 1])
    np.testing.assert_array_equal(session.run_alone({"a": a})["y"], a > 1009)


def test_a_slice_may_end_at_the_largest_int64():
    graph = "(float[n] x) => (float[m] y) { s = Unsqueeze(one, first) e = Unsqueeze(end, first) y = Slice(x, s, e) }"
    np.testing.assert_array_equal(opened(graph, end=2**63 - 1).run_alone({"x": normal(4)})["y"], normal(4)[1:])


@pytest.mark.parametrize("stray", [3, -4, 2**30, -(2**31)])
@pytest.mark.parametrize("lookup", ["Gather(t, j)", "Gather(table, j)", "GatherElements(t, j)", "GatherND(t, j)"])
def test_a_bad_index_raises(lookup, stray):
    graph = (
        f"(float[n, 2] t, int64[1, 2] i) => (float y) {{ j = Identity(i) g = {lookup} y = ReduceSum<keepdims=0>(g) }}"
    )
    session, table = opened(graph), CONSTANTS["table"]
    wanted = {"GatherElements": 5 + 4, "GatherND": 6}.get(lookup.split("(")[0], 11 + 7)
    assert session.run_alone({"t": table, "i": np.int64([[-1, 1]])})["y"] == wanted
    with pytest.raises(Error, match=r"failed on these inputs.*Gather"):
        session.run({"t": table, "i": np.int64([[stray, 1]])})


@pytest.mark.parametrize(
    "body", ["g = Gather(e, i)", "g = GatherElements(e, i)", "g = GatherND(e, i)", "g = ArgMax(e)"]
)
def test_a_table_that_turns_out_empty_is_not_read(body):
    graph = f"(int64[1] end) => (float y) {{ e = Slice(table, first, end) {body} f = Cast<to=1>(g) y = ReduceSum(f) }}"
    session = opened(graph, i=[[0, 0]])
    assert session.run_alone({"end": np.int64([1])})["y"].size == 1
    with pytest.raises(Untrusted):
        session.run_alone({"end": np.int64([0])})


def test_a_remainder_by_zero_in_a_shape_does_not_end_the_process():
    session = opened("(float[n] x, int64[1] d) => (float[m] y) { s = Shape(x) r = Mod(s, d) y = Slice(x, first, r) }")
    assert session.run_alone({"x": normal(5), "d": np.int64([3])})["y"].shape == (2,)
    with pytest.raises(Untrusted, match="below 1"):
        session.run_alone({"x": normal(5), "d": np.int64([0])})


def test_an_error_on_one_thread_does_not_give_the_last_answer():
    session = opened("(float[n] a, float[m] b) => (float[k] y) { y = Add(a, b) }")
    for _ in range(2):
        np.testing.assert_array_equal(session.run_alone({"a": normal(3), "b": normal(3)})["y"], 2 * normal(3))
        with pytest.raises(Error, match="failed on these inputs"):
            session.run({"a": normal(3), "b": normal(4)})


@pytest.mark.parametrize(
    ("first", "x"), [("Identity(x)", np.nan), ("Sub(x, x)", np.inf), ("Sqrt(x)", -1), ("Log(x)", -1), ("Div(x, x)", 0)]
)
def test_relu_does_not_turn_nan_into_zero(first, x):
    session = opened(f"(float[1] x) => (float[1] y) {{ v = {first} y = Relu(v) }}")
    assert session.run_alone({"x": np.float32([1])})["y"] >= 0
    assert np.isnan(session.run({"x": np.float32([x])})["y"])


@pytest.mark.parametrize(
    ("first", "x"),
    [
        ("e = Exp(x) v = Sub(e, e)", 100),
        ("e = Pow(x, x) v = Sub(e, e)", 100),
        ("r = Reciprocal(x) e = Mul(r, r) v = Sub(e, e)", 1e-30),
        ("i = Identity(x) e = Mul(i, i) v = Sub(e, e)", 1e30),
        ("c = Less(x, two) v = Where(c, x, nan)", 3),
        ("c = Less(x, two) e = Where(c, x, hidden) v = Sub(e, e)", 3),
        ("c = Less(x, two) e = Where(c, x, hidden) v = Softmax(e)", 3),
        ("c = Less(x, two) m = Where(c, two, hidden) e = Add(x, m) v = Softmax(e)", 3),
    ],
)
def test_a_nan_that_the_model_makes_stays_one(first, x):
    constants = {"two": np.float32(2), "nan": np.float32(np.nan), "hidden": np.float32(-np.inf)}
    session = opened(f"(float[2] x) => (float[2] y) {{ {first} y = Relu(v) }}", **constants)
    assert (session.run_alone({"x": np.float32([1, 1])})["y"] >= 0).all()
    assert np.isnan(session.run({"x": np.float32([x, x])})["y"]).all()


def test_clip_keeps_an_infinity_that_the_model_makes():
    body = "c = Less(x, low) v = Where(c, endless, x) y = Clip(v, low)"
    session = opened(f"(float[2] x) => (float[2] y) {{ {body} }}", low=np.float32(0), endless=np.float32(np.inf))
    assert session.run_alone({"x": np.float32([1, 2])})["y"].tolist() == [1, 2]
    assert session.run({"x": np.float32([-1, 2])})["y"].tolist() == [np.inf, 2]


@pytest.mark.parametrize(
    "layer",
    [
        "b = MatMul(a, w)",
        "b = Gemm<transB = 1, alpha = 2.0>(a, w)",
        "s = Mul(a, a) b = MatMul(s, signs)",
        "d = Div(a, small) b = MatMul(d, signs)",
        "i = Unsqueeze(a, last) c = Conv(i, kernel) b = Squeeze(c, last)",
        "s = Sigmoid(a) t = Add(s, small) d = Div(a, t) p = Pow(d, three) b = MatMul(p, signs)",
    ],
)
def test_an_overflow_that_builds_up_gives_onnxruntimes_nan(layer):
    layers = [re.sub(r"\b([a-z])\b(?<!w)", rf"\g<1>{n}", layer) + f" a{n + 1} = Identity(b{n})" for n in range(12)]
    text = f"(float[1, 2] a0) => (float[1, 2] y) {{ {' '.join(layers)} v = Sub(a12, a12) y = Relu(v) }}"
    signs = np.float32([[1, 1], [1, -0.5]])
    constants = {"w": 1e3 * signs, "kernel": 1e3 * signs[..., None], "signs": signs, "small": np.float32(1e-3)}
    session = opened(text, **constants, three=np.float32(3), last=[-1])
    assert not session.run_alone({"a0": np.float32([[1e-30, 0]])})["y"].any()
    assert np.isnan(session.run({"a0": np.float32([[1e6, 1e5]])})["y"]).all()


def test_masks_of_any_size_stay_on_openvino():
    body = "c = Less(x, two) m = Where(c, two, hidden) a = Add(x, m) p = Softmax(a) b = Add(p, mask) y = Softmax(b)"
    constants = {"two": np.float32(2), "hidden": np.float32(-np.inf)}
    session = opened(f"(float[3] x, float[3] mask) => (float[3] y) {{ {body} }}", **constants)
    got = session.run_alone({"x": np.float32([1, 1, 3]), "mask": np.float32([0, 0, -3e38])})["y"]
    np.testing.assert_allclose(got, [0.5, 0.5, 0], atol=1e-7)


ENCODER = """(int64[b, s] ids, int64[b, s] mask) => (float[b, 2] y) {
    shape = Shape(ids)  length = Gather(shape, one)  positions = Range(zero, length, one)
    tokens = Gather(table, ids)  places = Gather(table, positions)  x = Add(tokens, places)
    centred = Sub(x, half)  squares = Pow(centred, two)  variance = ReduceMean(squares, last)
    padded = Add(variance, half)  deviation = Sqrt(padded)  normed = Div(centred, deviation)
    column = Unsqueeze(mask, last)  weights = Cast<to=1>(column)  kept = Mul(normed, weights)
    size = Cast<to=1>(length)  root = Sqrt(size)  scaled = Div(kept, root)
    sums = ReduceSum<keepdims=0>(scaled, middle)  count = ReduceSum<keepdims=0>(weights, middle)
    safe = Clip(count, half)  y = Div(sums, safe)
}"""


def test_in_bf16_an_encoder_runs_while_its_mask_is_a_mask():
    session = opened(ENCODER, bf16=True, half=np.float32(0.5), two=np.float32(2), last=[-1], middle=[1])
    ids = np.int64([[2, 0, 1]])
    centred = (CONSTANTS["table"][ids] + CONSTANTS["table"] - 0.5).astype(float)
    normed = centred / np.sqrt((centred**2).mean(-1, keepdims=True) + 0.5)
    got = session.run_alone({"ids": ids, "mask": np.int64([[1, 1, 0]])})["y"]
    np.testing.assert_allclose(got, normed[:, :2].mean(1) / 3**0.5, rtol=2**-5)
    assert not {"variance", "padded", "deviation"} & set(session._watched)
    with pytest.raises(Untrusted, match="bf16 would round"):
        session.run_alone({"ids": ids, "mask": np.int64([[1, 257, 0]])})


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("p = Range(zero, length, one) f = Cast<to=1>(p) a = Mul(f, half) s = Sin(a) y = Add(s, x)", "Sin"),
        ("p = Range(zero, length, one) f = Cast<to=1>(p) a = Mul(f, x) y = Cos(a)", "Cos"),
        ("p = Range(zero, length, one) f = Cast<to=1>(p) y = Sub(f, x)", "Sub"),
        ("p = Range(zero, length, one) y = Cast<to=1>(p)", "output 'y'"),
        ("m = Less(x, half) f = Cast<to=1>(m) p = CumSum(f, zero) y = Add(p, x)", "Add"),
        ("p = Slice(ramp, first, shape) y = Sub(p, x)", "Sub"),
        ("i = Cast<to=7>(x) y = Gather(x, i)", "Cast"),
    ],
)
def test_bf16_is_refused_where_it_would_round_a_position(body, cause):
    graph = f"(float[n] x) => (float[n] y) {{ shape = Shape(x) length = Squeeze(shape, first) {body} }}"
    subject = Model.open(model(graph, **CONSTANTS, half=np.float32(0.5), ramp=np.arange(4096, dtype="f")))
    assert refusal(subject, bf16=False) is None
    assert cause in refusal(subject, bf16=True)


FORKING = """
import os, signal, sys, numpy as np, onnx, hotroute
graph = onnx.parser.parse_model('<ir_version: 9, opset_import: ["": 18]> g (float[n, n] x) => (float[n, n] y) { y = MatMul(x, x) }')
engines = [hotroute.build(graph, "cpu", route=f"-provider=openvino -threads={threads}") for threads in (1, 2)]
is_right = lambda: all((engine.run({"x": np.ones((256, 256), "f")})["y"] == 256).all() for engine in engines)
assert is_right()
if not os.fork():
    signal.alarm(30)
    sys.exit(0 if is_right() else 1)
sys.exit(os.waitstatus_to_exitcode(os.wait()[1]))
"""  # noqa: E501


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
def test_a_forked_child_runs_and_exits():
    subprocess.run([sys.executable, "-c", FORKING], check=True)


def test_a_tensor_that_is_always_empty_is_refused_before_it_is_compiled():
    body = "e = Slice(x, first, first) p = MatMul(e, table) y = ReduceSum(p, first)"
    with pytest.raises(Error, match="always gives an empty tensor"):
        opened(f"(float[1, 3] x) => (float[1, 2] y) {{ {body} }}")
