"""What the allow-list admits is right. `pytest tests/compiler tests/cpu --exhaustive -k openvino` tries far more."""

from contextlib import suppress

import numpy as np
import onnx
import pytest

import hotroute
from hotroute import Error
from hotroute.cpu.openvino import OpenVinoSession, Refused, refusal
from hotroute.cpu.openvino.operators import ALLOWED
from hotroute.model import Model
from hotroute.model.ort import Session, Settings
from tests.compiler.random_graphs import random_case
from tests.compiler.test_node_cases import share
from tests.compiler.test_random_graphs import references
from tests.cpu.models import needs_openvino
from tests.cpu.openvino.cases import draw
from tests.model.text import model, normal


@needs_openvino
def test_each_node_case_is_right_or_refused(exhaustive):
    """Without the proof of a build, which would hide a fault of the list."""
    cases = [case for case in share(None) if exhaustive or case.op_type in ALLOWED][: None if exhaustive else 120]
    passed, failures = 0, {}
    for case in cases:
        try:
            case.check(OpenVinoSession(Model.open(case.model), 1, bf16=False).run_alone(case.feed))
            passed += 1
        except Refused:
            pass
        except Exception as error:
            failures[case.name] = error
    print(f"{passed} of {len(cases)} cases are right, and {len(cases) - passed - len(failures)} refused")
    assert failures == {}
    assert passed >= (400 if exhaustive else 50)


@needs_openvino
@pytest.mark.parametrize("op", sorted(ALLOWED))
def test_random_uses_match_onnx_runtime(op, exhaustive):
    wanted_count, compared = 30 if exhaustive else 2, 0
    for seed in range(10 * wanted_count + 10):
        opset = (25, 11, 18, 13, 7, 21)[(seed + seed // 6) % 6]
        case = draw(op, opset, seed)
        subject = case.model(opset, static=seed % 2)
        try:
            wanted = Session(subject, Settings(1, graph_level="none")).run(case.feed)
        except Error:  # That opset lacks the operator, or the type.
            continue
        try:
            got = OpenVinoSession(subject, 1, bf16=False).run_alone(case.feed)
        except Refused:
            continue
        for name, array in wanted.items():
            if array.dtype.kind == "f":
                np.testing.assert_allclose(got[name], array, 1e-4, 1e-4, err_msg=f"seed {seed}", strict=True)
            else:
                np.testing.assert_array_equal(got[name], array, f"seed {seed}", strict=True)
        if (compared := compared + 1) == wanted_count:
            break
    assert compared == wanted_count


@needs_openvino
def test_random_graphs_match_onnx_runtime(exhaustive):
    """Its rewrites of several nodes can be wrong where each node alone is right."""
    compared = 0
    for seed in range(1000 if exhaustive else 30):
        case = random_case(seed)
        with suppress(Refused):
            session = OpenVinoSession(Model.open(case.model), 1, bf16=False)
            for feed, expected in references(case):
                outputs = session.run_alone(feed)
                for name, wanted in expected.items():
                    scale = np.abs(wanted[np.isfinite(wanted)]).max(initial=1) if wanted.dtype.kind == "f" else 0
                    np.testing.assert_allclose(outputs[name], wanted, 0, 1e-4 * scale, err_msg=f"{seed}", strict=True)
                compared += 1
    assert compared >= 10


@needs_openvino
def test_abs_leaves_the_other_readers_of_a_concat_alone():
    graph = "(float[2] x, float[2] u) => (float[4] c, float[4] y) { c = Concat<axis=0>(x, u) y = Abs(c) }"
    feed = {"x": np.float32([-1, 2]), "u": np.float32([3, -4])}
    outputs = OpenVinoSession(Model.open(model(graph)), 1, bf16=False).run_alone(feed)
    assert (outputs["c"].tolist(), outputs["y"].tolist()) == ([-1, 2, 3, -4], [1, 2, 3, 4])


IMAGE = "(float[1, 1, 8, 8] x) => (float[1, 1, a, b] y)"
BRANCH = "g () => (float[1, 1, 8, 8] r) { r = Relu(x) }"
CONSTANTS = {
    "sizes": [1, 1, 2, 2],
    "crop": [0, 0, -9, 0, 0, 0, 2, 0],
    "big": 2**31,
    "halves": np.float32([1, 1, 1.5, 2]),
}


@pytest.mark.parametrize(
    ("signature", "body", "cause"),
    [
        (IMAGE, "y = Tile(x, sizes)", r"'Tile_0' \(Tile\) is an operator"),
        (IMAGE, "y = Attention<is_causal=1>(x, x, x)", "Attention"),
        (IMAGE, 'y = Resize<antialias=1, mode="linear">(x, , , sizes)', "antialias=1"),
        (IMAGE, 'y = Resize<mode="linear">(x, , halves)', "whole scales"),
        (IMAGE, "r = Relu(x) y = MaxPool<kernel_shape=[2, 2], ceil_mode=1>(r)", "'MaxPool_1'.*ceil_mode=1"),
        (IMAGE, "p, i = MaxPool<kernel_shape=[2, 2]>(x) y = Cast<to=1>(i)", "optional output 'i'"),
        (IMAGE, "y = Pad(x, crop)", "crops"),
        (IMAGE, "s = Shape(x) p = Concat<axis=0>(s, s) y = Pad(x, p)", "'p' at run time"),
        (IMAGE, "h = Cast<to=10>(x) y = Cast<to=1>(h)", "to='float16'"),
        (IMAGE, f"c = IsNaN(x) y = If<then_branch={BRANCH}, else_branch={BRANCH}>(c)", r"\(If\)"),
        ("(double[2] x) => (double[2] y)", "y = Add(x, x)", "takes double"),
        ("(uint8[2] x) => (uint8[2] y)", "y = Add(x, x)", "takes uint8"),
        ("(int64[2] x) => (int8[2] y)", "y = Cast<to=3>(x)", "to='int8'"),
        ("(int64[2] x) => (bool[2] y)", "b = Identity(big) y = Less(x, b)", "constant 2147483648"),
    ],
    ids=lambda value: value[:30],
)
def test_a_refusal_names_the_node_and_the_cause(signature, body, cause):
    with pytest.raises(Error, match=f"OpenVINO cannot be used.*{cause}.*-provider=onnxruntime"):
        hotroute.build(model(f"{signature} {{ {body} }}", 23, **CONSTANTS), "cpu", route="-provider=openvino")


def with_function(body):
    return onnx.parser.parse_model(f"""
        <ir_version: 9, opset_import: ["": 18, "own": 1]> g {IMAGE} {{ y = own.Pool<rounding=1>(x) }}
        <domain: "own", opset_import: ["": 18]> Pool<rounding>(x) => (y) {{ {body} }}""")


def test_a_function_is_judged_by_its_body_with_the_attributes_of_the_call():
    pool = with_function("y = MaxPool<kernel_shape=[2, 2], ceil_mode: int = @rounding>(x)")
    assert "ceil_mode=1" in refusal(Model.open(pool), bf16=False)


@needs_openvino
def test_a_function_of_allowed_operators_runs():
    engine, x = hotroute.build(with_function("y = Neg(x)"), "cpu", route="-provider=openvino"), normal(1, 1, 8, 8)
    np.testing.assert_array_equal(engine.run({"x": x})["y"], -x)


@needs_openvino
def test_an_attribute_of_a_function_has_its_default():
    proto = onnx.parser.parse_model("""
        <ir_version: 9, opset_import: ["": 18, "own": 1]> g (float[2] x) => (float[2] y) { y = own.Leak(x) }
        <domain: "own", opset_import: ["": 18]>
        Leak<k: float = 0.5>(x) => (y) { y = LeakyRelu<alpha: float = @k>(x) }""")
    session = OpenVinoSession(Model.open(proto), 1, bf16=False)
    assert session.run_alone({"x": np.float32([-1, 2])})["y"].tolist() == [-0.5, 2]


QUOTIENTS = {
    "Floor": ("y = Floor(q)", np.floor),
    "Ceil": ("n = Neg(q) y = Ceil(n)", lambda q: np.ceil(-q)),
    "Cast": ("i = Cast<to=7>(q) y = Cast<to=1>(i)", np.trunc),
    "Less": ("t = Transpose(q) b = Less(t, one) y = Cast<to=1>(b)", lambda q: np.float32(q < 1)),
}


def quotient(tail, head="a = Identity(x)", divisor=41):
    graph = f"(float[n] x) => (float[m] y) {{ {head} q = Div(a, d) {tail} }}"
    return model(graph, d=np.float32(divisor), one=np.float32(1), w=normal(3, 3))


@pytest.mark.parametrize("op", QUOTIENTS)
def test_a_quotient_that_is_rounded_or_compared_is_refused(op):
    with pytest.raises(Error, match=rf"OpenVINO cannot be used.*\({op}\).*\(Div\)"):
        hotroute.build(quotient(QUOTIENTS[op][0]), "cpu", route="-provider=openvino")


@needs_openvino
@pytest.mark.parametrize("op", QUOTIENTS)
def test_a_quotient_of_sizes_or_by_a_power_of_two_is_exact(op):
    tail, answer = QUOTIENTS[op]
    of_sizes = OpenVinoSession(Model.open(quotient(tail, "s = Shape(x) a = Cast<to=1>(s)")), 1, False)
    for size in (41, 82, 164):
        assert of_sizes.run({"x": normal(size)})["y"] == answer(np.float32(size / 41))
    x = np.arange(100, dtype=np.float32)
    halved = OpenVinoSession(Model.open(quotient(tail, divisor=8)), 1, False)
    np.testing.assert_array_equal(halved.run_alone({"x": x})["y"], answer(x / 8))


@pytest.mark.parametrize("tail", ["h = MatMul(q, w) y = Floor(h)", "s = Shape(q) f = Cast<to=1>(s) y = Floor(f)"])
def test_a_quotient_is_not_followed_through_a_dot_or_a_shape(tail):
    assert refusal(Model.open(quotient(tail)), bf16=False) is None
