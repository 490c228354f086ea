"""A small matmul of few rows is computed in the prologue of the next."""

import pytest

import hotroute
from hotroute.compiler.codegen.tactics import STAGE_OPERANDS, tactics
from hotroute.compiler.ir.target import Target
from hotroute.compiler.knobs import KNOBS
from tests.compiler.models import Case, assert_close, dense, filters, normal
from tests.compiler.stages import interpreted, matches_interpreter


def excitation(batch, channels, hidden):
    text = f"""(float[{batch}, {channels}, 3, 5] x) => (float[{batch}, {channels}, 3, 5] y) {{
        p = GlobalAveragePool(x)  a = Conv(p, u, bu)  s = Sigmoid(a)  h = Mul(a, s)
        b = Conv(h, v, bv)  g = Sigmoid(b)  y = Mul(x, g)
    }}"""
    constants = {"u": filters(hidden, channels, 1, 1) * 4, "v": filters(channels, hidden, 1, 1)}
    constants |= {"bu": normal(hidden), "bv": normal(channels)}
    return Case(text, constants, [{"x": normal(batch, channels, 3, 5)}])


@pytest.mark.parametrize("sizes", [(1, 40, 6), (3, 150, 17), (1, 672, 28), (2, 9, 1)])
def test_fused_and_unfused_forms_match_the_interpreter(sizes, device_name):
    case, route = excitation(*sizes), KNOBS.parse("-precision=fp16")
    (feed,), forms = case.feeds, set()
    assert_close(hotroute.build(case.model, device_name, "fp16").run(feed), case.expected(feed), 5e-3)
    for task, operands in interpreted(*case.scheduled(str(route)), feed):
        every = tactics(task.group, Target.typical(90), route) if getattr(task.group, "inner_depth", None) else []
        staged = [tactic for tactic in every if STAGE_OPERANDS in tactic.traits]
        for tactic in [tactic for tactic in every if tactic not in staged] + staged[:1]:
            forms.add(len((candidate := tactic.write()).calls))
            assert matches_interpreter(device_name, task.group, candidate, operands, {})
    assert forms == {1, 2}


def test_a_longer_chain_is_fused_in_pairs_after_its_norm(device_name):
    layers = " ".join(f"m{n} = MatMul(x{n}, w)  x{n + 1} = Tanh(m{n})" for n in range(4))
    text = f"(float[2, 24] x) => (float[2, 24] x4) {{ x0 = LayerNormalization(x, gain)  {layers} }}"
    case = Case(text, {"w": dense(24, 24), "gain": normal(24)}, [{"x": normal(2, 24)}])
    assert [task.group.inner_depth for task in case.scheduled()[1]] == [None, 24, None]
    assert_close(hotroute.build(case.model, device_name).run(case.feeds[0]), case.expected(case.feeds[0]), 1e-5)
