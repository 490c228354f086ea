"""Warp-specialised attention compiles, and on an sm_90 GPU each tiling matches the group interpreter."""

import numpy as np
import pytest

import hotroute
from hotroute.compiler.codegen.hopper.attention import specialised_attention
from hotroute.compiler.ir.groups import Attention
from hotroute.compiler.knobs import KNOBS
from tests.compiler.codegen.test_specialised import SMALL_GPU, compiled, require_hopper
from tests.compiler.models import Case, dense, ints, normal, scalar
from tests.compiler.numerics.test_precision import cosine_loss
from tests.compiler.stages import interpreted, matches_interpreter, sizes_of


def attention(
    rows, length, depth, masking="t = Identity(s)", declared=None, profile=None, scale=2, heads=3, after=None
):
    """Over projections, so that the operands lie in memory as they do in a model."""
    m, n = declared or (rows, length)
    made = "".join(
        f"{x}0 = MatMul({source}, w{x}) {x}1 = Reshape({x}0, split) {x} = Transpose<perm = {perm}>({x}1) "
        for x, source, perm in (("q", "a", [0, 2, 1, 3]), ("k", "b", [0, 2, 3, 1]), ("v", "b", [0, 2, 1, 3]))
    )
    body = f"{made} r = MatMul(q, k) s = Mul(r, scale) {masking} p = Softmax(t) o = MatMul(p, v)"
    inputs = f"float[2, {m}, 8] a, float[2, {n}, 8] b, int64[2, 1, 1, {n}] used"
    body += f" u = Transpose<perm = [0, 2, 1, 3]>(o) {after or 'y = Identity(u)'}"
    text = f"({inputs}) => (float[2, y1, {heads}, y3] y) {{ {body} }}"
    constants = {f"w{x}": dense(8, heads * depth) for x in "qkv"}
    constants |= {"split": ints(0, 0, heads, depth), "scale": scalar(scale * depth**-0.5)}
    constants |= {"bias": normal(heads, rows, length), "near": abs(np.arange(rows)[:, None] - np.arange(length)) < 70}
    constants |= {"zero": scalar(0), "lowest": scalar(-3e38), "never": scalar(-np.inf)}
    constants |= {"gains": normal(heads, depth), "terms": normal(rows, heads, depth), "out": dense(depth, 32)}
    constants["future"] = np.triu(np.full((rows, length), -np.inf, np.float32), 1 + length - rows)
    used = np.ones((2, 1, 1, length), np.int64)
    used[0, ..., : length * 2 // 3] = used[1, ..., 5::7] = used[1, ..., 400:] = 0
    return Case(text, constants, [{"a": normal(2, rows, 8), "b": normal(2, length, 8), "used": used}], profile)


PADDED = "c = Cast<to = 9>(used) h = Where(c, zero, lowest) t = Add(s, h)"
WINDOW = "c = Cast<to = 9>(used) both = And(c, near) h = Where(both, zero, lowest) t = Add(s, h)"
RANGES = {"a": ((2, 1, 8), (2, 200, 8), (2, 300, 8)), "b": ((2, 1, 8), (2, 400, 8), (2, 500, 8))}
CASES = {
    "plain": lambda: attention(333, 461, 64),
    "one block": lambda: attention(200, 77, 40),
    "padding": lambda: attention(210, 410, 64, PADDED),
    "selected": lambda: attention(130, 300, 32, "c = Cast<to = 9>(used) t = Where(c, s, never)"),
    "causal": lambda: attention(450, 470, 128, "t = Add(s, future)"),
    "bias": lambda: attention(150, 290, 80, "t = Add(s, bias)"),
    "long padding": lambda: attention(210, 650, 64, PADDED, heads=4),
    "window": lambda: attention(610, 590, 64, WINDOW, heads=4),
    "wide": lambda: attention(100, 200, 160),
    "epilogue": lambda: attention(141, 130, 40, after="g = Mul(u, gains) y = Add(g, terms)"),
    "dynamic": lambda: attention(67, 131, 64, PADDED, ("rows", "length"), RANGES),
}


def test_every_case_gets_such_a_kernel_and_they_compile():
    route, candidates = KNOBS.parse("-precision=fp16"), []
    for name, make in CASES.items():
        (group,) = (task.group for task in make().scheduled(str(route))[1] if isinstance(task.group, Attention))
        best = min(specialised_attention(group, SMALL_GPU, route), key=lambda tactic: tactic.estimate)
        candidates += [best.write()] * (name in ("causal", "window", "epilogue", "dynamic"))
    assert compiled(candidates) == []


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "precision"), [*((name, "fp16") for name in CASES), ("padding", "bf16")])
def test_each_tiling_matches_the_interpreter(name, precision):
    require_hopper()
    case, route = CASES[name](), KNOBS.parse(f"-precision={precision}")
    graph, tasks = case.scheduled(str(route))
    (feed,), wrong = case.feeds, None
    for task, operands in interpreted(graph, tasks, feed):
        if isinstance(group := task.group, Attention):
            candidates = [tactic.write() for tactic in specialised_attention(group, SMALL_GPU, route)]
            candidates, sizes = candidates[:: 1 if name == "plain" else 3], sizes_of(graph, feed)
            assert candidates and compiled(candidates) == [] and np.std(operands[group.written[0]].astype("f")) > 0.01
            wrong = [c.name for c in candidates if not matches_interpreter("cuda", group, c, operands, sizes)]
    assert wrong == []


def test_huge_logits_pick_one_key(device_name):
    case = attention(70, 130, 16, scale=1e10)
    (feed,), route = case.feeds, f"-attention.specialised={'off' if device_name == 'sim' else 'on'}"
    y, expected = hotroute.build(case.model, device_name, "fp16", route=route).run(feed)["y"], case.expected(feed)["y"]
    assert np.isfinite(y).all() and np.isclose(y, expected, atol=0.01).mean() > 0.98  # rounding decides near ties


@pytest.mark.gpu
@pytest.mark.parametrize("place", [0, 77, 140])
def test_codes_are_right_and_one_row_beyond_their_range_is_a_fault(place):
    require_hopper()
    case = attention(141, 141, 64, "t = Add(s, future)", after="[layer] y = MatMul(u, out)")
    (feed,), route = case.feeds, "-attention.specialised=on -tactic.budget=0"
    engine = hotroute.build(case.model, "cuda", "int8", route=route, inputs=feed)
    assert any("specialised" in step["tactic"] for step in engine.describe()["steps"])
    assert cosine_loss(engine.run(feed), case.expected(feed)) < 1e-3
    loud = {**feed, "a": 0 * feed["a"], "b": feed["b"].copy()}
    loud["b"][1, place] *= 3000
    with pytest.raises(hotroute.Error, match="'layer'"):
        engine.run(loud)
