"""Group and instance norms between convolutions, and gates whose halves come from one matmul."""

import numpy as np
import pytest

import hotroute
from hotroute.compiler.codegen.tactics import tactics
from hotroute.compiler.ir.target import Target
from hotroute.compiler.knobs import KNOBS
from hotroute.compiler.passes import moments
from tests.compiler.models import Case, assert_close, dense, filters, ints, normal
from tests.compiler.stages import interpreted, matches_interpreter, run_tasks

NORMS = {
    "as PyTorch exports it": (
        "s = Shape(c) f = Reshape(c, flat) i = InstanceNormalization(f, ones, zeros) r = Reshape(i, s) "
        "g = Mul(r, gain3) n = Add(g, shift3)"
    ),
    "the operator": "n = GroupNormalization<num_groups = 8>(c, gain, shift)",
    "instance": "n = InstanceNormalization(c, gain, shift)",
}


def block(norm, height, width, offset=0.0):
    gain, shift = normal(48), normal(48)
    constants = {"w": filters(48, 8, 1, 1), "b": normal(48) + np.float32(offset), "v": filters(8, 48, 3, 3)}
    constants |= {"gain": gain, "shift": shift, "gain3": gain[:, None, None], "shift3": shift[:, None, None]}
    constants |= {"flat": ints(0, 8, -1), "ones": np.ones(8, "f"), "zeros": np.zeros(8, "f")}
    body = f"c = Conv(x, w, b) {NORMS[norm]} e = Sigmoid(n) a = Mul(n, e) y = Conv<strides = [3, 3]>(a, v)"
    profile = None if isinstance(height, int) else {"x": ((2, 8, 3, 3), (2, 8, 12, 14), (2, 8, 20, 20))}
    text = f"(float[2, 8, {height}, {width}] x) => (float[2, 8, p, q] y) {{ {body} }}"
    return Case(text, constants, [], profile, opset=21)


def in_float64(case, x, groups):
    c = np.einsum("nchw,fc->nfhw", x.astype("d"), case.constants["w"][:, :, 0, 0]) + case.constants["b"][:, None, None]
    rows = c.reshape(2, groups, -1)
    n = ((rows - rows.mean(2, keepdims=True)) / np.sqrt(rows.var(2, keepdims=True) + 1e-5)).reshape(c.shape)
    n = n * case.constants["gain3"] + case.constants["shift3"]
    windows = np.lib.stride_tricks.sliding_window_view(n / (1 + np.exp(-n)), (3, 3), (2, 3))[:, :, ::3, ::3]
    return {"y": np.einsum("nchwij,fcij->nfhw", windows, case.constants["v"]).astype("f")}


@pytest.fixture
def short_rows(monkeypatch):
    monkeypatch.setattr(moments, "_LONGEST_ROW", 100)


@pytest.mark.parametrize("norm", NORMS)
def test_a_large_norm_takes_three_launches_and_a_small_one_takes_one(norm):
    for side, norming in ((160, ["row", "row", "pointwise"]), (16, ["row"])):
        kinds = [task.group.kind for task in block(norm, side, side).scheduled("-precision=fp16")[1]]
        assert kinds[kinds.index("row") : -1] == norming


@pytest.mark.parametrize(
    ("norm", "declared", "size"),
    [
        ("as PyTorch exports it", (11, 13), (11, 13)),
        ("the operator", ("h", "w"), (3, 3)),
        ("the operator", ("h", "w"), (19, 17)),
        ("instance", (16, 16), (16, 16)),
    ],
)
def test_a_split_norm_is_right_far_from_zero(norm, declared, size, device_name, short_rows):
    """With a mean of 300 and a deviation of 1, a sum of plain squares would keep two digits."""
    case, x = block(norm, *declared, offset=300), normal(2, 8, *size)
    engine = hotroute.build(case.model, device_name, profile=case.profile, strict=True)
    assert [step["kind"] for step in engine.describe()["steps"]].count("row") == 2
    assert_close(engine.run({"x": x}), in_float64(case, x, 48 if norm == "instance" else 8), 3e-4)


def test_the_kernels_of_a_split_norm_match_the_interpreter(device_name, short_rows):
    (graph, tasks), route = block("the operator", 19, 17).scheduled("-precision=fp16"), KNOBS.parse("-precision=fp16")
    for task, operands in interpreted(graph, tasks, {"x": normal(2, 8, 19, 17)}):
        for tactic in tactics(task.group, Target.typical(90), route)[:3] if not task.group.flops else ():
            assert matches_interpreter(device_name, task.group, tactic.write(), operands, {})


def test_halves_of_one_matmul_gate_each_other_in_its_epilogue(device_name):
    body = "p = MatMul(x, w) q = Add(p, b) h, g = Split<axis = -1, num_outputs = 2>(q) a = Gelu(g) y = Mul(h, a)"
    case = Case(f"(float[2, 9, 24] x) => (float[2, 9, 40] y) {{ {body} }}", {"w": dense(24, 80), "b": normal(80)}, [])
    engine, feed = hotroute.build(case.model, device_name, route="-matmul.cublaslt=off"), {"x": normal(2, 9, 24)}
    assert len(engine.describe()["steps"]) == 1
    assert_close(engine.run(feed), case.expected(feed), 1e-5)


@pytest.mark.usefixtures("short_rows")
@pytest.mark.parametrize("stray", [np.inf, -np.inf, np.nan, 1e25])
@pytest.mark.parametrize("pixel", [0, 70])
def test_squares_that_overflow_sum_to_infinity(stray, pixel):
    body = "d = Sub(x, c) s = Mul(d, d) y = ReduceSum(s, over)"
    case = Case(f"(float[1, 150, 16] x, float[1, 1, 16] c) => (float[1, 1, 16] y) {{ {body} }}", {"over": ints(1)}, [])
    feed = {"x": normal(1, 150, 16), "c": normal(1, 1, 16)}
    feed["x"][0, pixel, 3] = stray
    graph, tasks = case.scheduled()
    assert len(tasks) == 2
    np.testing.assert_allclose(run_tasks(graph, tasks, feed)["y"], case.expected(feed)["y"], 1e-5)


def test_a_ragged_norm_reads_along_its_channels():
    _, tasks = block("instance", 157, 163).scheduled("-precision=fp16")
    first = next(task.group for task in tasks if task.group.kind == "row")
    names = (tactic.write().name for tactic in tactics(first, Target.typical(90), KNOBS.parse("")))
    assert min(int(name.partition("x")[0]) for name in names) >= 8
