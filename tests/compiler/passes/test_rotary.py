"""Rotary embedding moves into a projection that makes queries, keys and values at once."""

import numpy as np
import pytest

import hotroute
from hotroute.compiler.ir.scalar import Load
from tests.compiler.models import Case, assert_close, dense, ints, normal

PARTS = {
    "split": "q0, k0, v0 = Split<axis = 2, num_outputs = 3>(p)",
    "reshaped and unbound": "u = Reshape(p, thirds)  q0, k0, v0 = Split<axis = 2, num_outputs = 3>(u)",
}


@pytest.mark.parametrize("parts", PARTS)
def test_attention_reads_rotated_heads_plainly(parts):
    heads = " ".join(f"{n}1 = Reshape({n}0, heads)  {n}2 = Transpose<perm = [0, 2, 1, 3]>({n}1)" for n in "qkv")
    rotated = " ".join(
        f"""{n}l, {n}h = Split<axis = 3, num_outputs = 2>({n}2)  {n}n = Neg({n}h)  {n}t = Concat<axis = 3>({n}n, {n}l)
        {n}c = Mul({n}2, cos)  {n}s = Mul({n}t, sin)  {n} = Add({n}c, {n}s)"""
        for n in "qk"
    )
    text = f"""(float[2, 9, 24] x) => (float[2, 2, 9, 16] y) {{
        m = MatMul(x, w)  p = Add(m, b)  {PARTS[parts]}  {heads}  {rotated}  y = Attention(q, k, v2)
    }}"""
    angles = normal(9, 16)
    constants = {"w": dense(24, 96), "b": normal(96), "cos": np.cos(angles), "sin": np.sin(angles)}
    constants |= {"heads": ints(2, 9, 2, 16), "thirds": ints(2, 9, 3, 2, 16)}
    case = Case(text, constants, [{"x": normal(2, 9, 24)}], opset=23)
    projection, attention = (task.group for task in case.scheduled()[1])
    tables = [x.size for x in projection.operands[2:] if x.constant and x.size > 48]
    assert tables == [9 * 8] * 4, "each half of each table is stored once, whatever the batch and the heads"
    assert all(isinstance(x, Load) for x in (attention.q, attention.k, attention.v))
    assert_close(hotroute.build(case.model, "sim").run(case.feeds[0]), case.expected(case.feeds[0]), 1e-5)
