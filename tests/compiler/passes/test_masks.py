"""Attention skips the keys that a mask hides, and only those."""

import numpy as np
import pytest

import hotroute
from hotroute.compiler.codegen.attention_tactics import attention_tactics
from hotroute.compiler.ir import nodes as ir
from hotroute.compiler.ir.evaluate import run_graph
from hotroute.compiler.ir.groups import Attention
from hotroute.compiler.ir.target import Target
from hotroute.compiler.knobs import KNOBS
from tests.compiler.models import Case, assert_close, normal, scalar
from tests.compiler.stages import imported, interpreted, matches_interpreter, sizes_of, verified

ROWS, KEYS = 150, 530
GAP = np.arange(KEYS) - 3 * np.arange(ROWS)[:, None]
LOWEST = np.finfo(np.float32).min
CONSTANTS = {
    **{"zero": scalar(0), "lowest": scalar(LOWEST), "never": scalar(-np.inf), "cap": scalar(30)},
    "slanted": np.where(abs(GAP) < 40, 0, -np.inf).astype(np.float32),
    "near": abs(np.arange(KEYS) - np.arange(ROWS)[:, None] - 200) < 50,
    "weak": np.where(abs(GAP) < 40, 0, -20).astype(np.float32),
    "by_head": np.where(abs(GAP - 9 * np.arange(4)[:, None, None]) < 40, 0, LOWEST).astype(np.float32),
}
PADDING = "h = Where(used, zero, lowest)  t = Add(s, h)"
SKIPPING = {
    "padding": PADDING,
    "constant": "t = Add(s, slanted)",
    "window and padding": "both = And(near, used)  h = Where(both, zero, lowest)  t = Add(s, h)",
    "selected": "t = Where(near, s, never)",
    "in two steps": "u = Where(near, s, lowest)  h = Where(used, zero, lowest)  t = Add(u, h)",
    "soft cap": "a = Div(s, cap)  b = Tanh(a)  c = Mul(b, cap)  t = Add(c, slanted)",
}
NOT_SKIPPING = {
    "weak": "t = Add(s, weak)",
    "by head": "t = Add(s, by_head)",
    "squashed": "u = Add(s, slanted)  t = Tanh(u)",
    "chosen by the scores": "c = Less(s, zero)  u = Add(s, slanted)  t = Where(c, s, u)",
}


def masked(masking, rows=ROWS, keys=KEYS, profile=None, joining="k = Identity(given)"):
    """One sequence is padded on the left, one on the right, and one throughout."""
    text = f"""(float[3, 4, {rows}, 16] q, float[3, 4, {keys}, 16] given, bool[3, 1, 1, {keys}] used)
        => (float[3, 4, {rows}, 16] y) {{
        {joining}  turned = Transpose<perm = [0, 1, 3, 2]>(k)  s = MatMul(q, turned)
        {masking}  p = Softmax(t)  y = MatMul(p, k)
    }}"""
    used = np.zeros((3, 1, 1, KEYS), bool)
    used[0, ..., 257:] = used[1, ..., :241] = True
    feed = {"q": normal(3, 4, ROWS, 16) / 2, "given": normal(3, 4, KEYS, 16), "used": used}
    return Case(text, {name: x for name, x in CONSTANTS.items() if name in masking}, [feed], profile)


def margins(case):
    """Of the first head: [sequence, row, end]."""
    graph, _ = case.scheduled()
    (node,) = (node for node in graph.nodes if isinstance(node, ir.Attention))
    outputs = tuple((str(place), arg) for place, arg in enumerate(node.args[4:]))
    found = run_graph(ir.Graph(graph.inputs, outputs), case.feeds[0], sizes_of(graph, case.feeds[0]))
    return np.concatenate(list(found.values()), -1)[:, 0] if found else None


def test_margins_count_the_hidden_keys_unless_all_are_hidden():
    assert margins(masked(PADDING))[:, 0].tolist() == [[257, 0], [0, KEYS - 241], [0, 0]]
    window = margins(masked(SKIPPING["selected"]))[0]
    assert window[[0, 63, 64, 149]].tolist() == [[151, 217], [151, 217], [215, 153], [279, 131]]


@pytest.mark.parametrize("name", [*SKIPPING, *NOT_SKIPPING])
def test_each_mask_keeps_its_answer(name, device_name):
    case = masked((SKIPPING | NOT_SKIPPING)[name])
    (feed,), found = case.feeds, margins(case)
    assert (found is not None and found.any()) == (name in SKIPPING)
    verified(imported(case.model), KNOBS.parse(""), feed, 1e-5)
    if name in SKIPPING:
        assert_close(hotroute.build(case.model, device_name, "fp16").run(feed), case.expected(feed), 5e-3)


def test_a_band_is_not_stored():
    _, tasks = masked(SKIPPING["window and padding"]).scheduled()
    assert not any(x.constant and x.size >= ROWS * KEYS for task in tasks for x in task.group.operands)


def test_dynamic_lengths_and_a_joined_past(device_name):
    profile = {"q": [(3, 4, n, 16) for n in (1, 200, 300)], "given": [(3, 4, n, 16) for n in (200, 600, 700)]}
    joining = "past, new = Split<axis = 2, num_outputs = 2>(given)  k = Concat<axis = 2>(new, past)"
    case = masked(PADDING, "rows", "keys", profile, joining)
    engine, (feed,) = hotroute.build(case.model, device_name, "fp16", profile=profile), case.feeds
    assert margins(case).any()
    for each in (feed, {"q": feed["q"][:, :, :3], "given": feed["given"][:, :, :290], "used": feed["used"][..., :290]}):
        assert_close(engine.run(each), case.expected(each), 5e-3)


def test_skipped_keys_are_not_read(device_name):
    """A NaN among the values would spread even from a weight of zero."""
    case, route = masked(PADDING), KNOBS.parse("-precision=fp16")
    graph, tasks = case.scheduled(str(route))
    *_, (task, operands) = interpreted(graph, tasks, feed := {name: x.copy() for name, x in case.feeds[0].items()})
    assert isinstance(task.group, Attention)
    feed["given"][0, :, :256] = feed["given"][1, :, 256:] = np.nan
    every = sorted(attention_tactics(task.group, Target.typical(90), route), key=lambda tactic: tactic.estimate)
    for tactic in every[: 2 if device_name == "sim" else None]:
        assert matches_interpreter(device_name, task.group, tactic.write(), operands, {})


def test_a_refit_moves_the_margins(device_name):
    case = masked(SKIPPING["constant"])
    engine = hotroute.build(case.model, device_name, "fp16", refittable=True)
    moved = Case(case.text, {"slanted": CONSTANTS["slanted"][:, ::-1].copy()}, case.feeds)
    hotroute.refit(engine, moved.model)
    assert_close(engine.run(case.feeds[0]), moved.expected(case.feeds[0]), 5e-3)
