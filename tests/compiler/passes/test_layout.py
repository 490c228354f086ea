import math
import random

import numpy as np

import hotroute
from hotroute.compiler.codegen.strided import strided
from hotroute.compiler.ir import nodes as ir
from hotroute.compiler.ir import ops
from hotroute.compiler.ir.evaluate import run_graph
from hotroute.compiler.passes.layout import sink_transposes
from hotroute.core.knobs import Route
from hotroute.core.tensors import FLOAT32, TensorSpec
from tests.compiler.models import Case, assert_close, dense, filters, ints, normal


def test_reshapes_move_ahead_of_transposes_without_changing_values():
    rng, moved = random.Random(0), 0
    for _ in range(400):
        shape = tuple(rng.choice([1, 2, 3, 4, 6]) for _ in range(rng.randint(2, 4)))
        perm, new = rng.sample(range(len(shape)), len(shape)), []
        while (left := math.prod(shape) // math.prod(new)) > 1 or not new:
            new.append(rng.choice([n for n in range(1, left + 1) if left % n == 0]))
        x = np.arange(math.prod(shape), dtype=np.float32).reshape(shape)
        y = ops.reshape(ops.transpose(ir.Input(shape, FLOAT32, (), "x"), perm), tuple(new))
        graph = sink_transposes(ir.Graph((TensorSpec("x", FLOAT32, shape),), (("y", y),)), Route())
        np.testing.assert_array_equal(run_graph(graph, {"x": x}, {})["y"], x.transpose(perm).reshape(new))
        moved += isinstance(y, ir.Reshape) and isinstance(graph.outputs[0][1], ir.Transpose)
    assert moved > 20


def test_tokens_made_by_a_convolution_stay_contiguous():
    text = """(float[2, 8, 8, 12] x) => (float[2, 7, 16] y) {
        a = Conv<strides=[4, 4]>(x, patch)  b = Reshape(a, flat)  c = Transpose<perm=[0, 2, 1]>(b)
        d = Concat<axis=1>(first, c)  e = LayerNormalization(d, gain)  y = MatMul(e, w)
    }"""
    constants = {"patch": filters(32, 8, 4, 4), "flat": ints(2, 32, 6), "first": normal(2, 1, 32)}
    case = Case(text, constants | {"gain": normal(32), "w": dense(32, 16)}, [{"x": normal(2, 8, 8, 12)}])
    assert strided(case.scheduled()[1][-1].group.left, "m", "k").aligned
    assert_close(hotroute.build(case.model, "sim").run(case.feeds[0]), case.expected(case.feeds[0]), 1e-5)


def test_a_pool_larger_than_its_image_reads_only_the_image():
    pool = "AveragePool<kernel_shape=[300, 300], strides=[300, 300], ceil_mode=1>"
    case = Case(f"(float[1, 8, 5, 7] x) => (float[1, 8, 1, 1] y) {{ y = {pool}(x) }}", {}, [{"x": normal(1, 8, 5, 7)}])
    assert case.scheduled()[1][-1].group.columns == 35
    expected = {"y": case.feeds[0]["x"].mean((2, 3), keepdims=True)}
    assert_close(hotroute.build(case.model, "sim").run(case.feeds[0]), expected, 1e-5)


def test_a_layer_norm_over_unfolded_patches_is_one_launch():
    """As in MobileViT, whose transposes and reshapes stand between a convolution and the norm."""
    text = """(float[2, 8, 4, 6] x) => (float[8, 6, 16] y) {
        a = Conv(x, u)  b = Reshape(a, patches)  c = Transpose<perm=[0, 2, 1, 3]>(b)  d = Reshape(c, flat)
        e = Transpose<perm=[0, 3, 2, 1]>(d)  f = Reshape(e, tokens)  g = LayerNormalization(f, gain)  y = MatMul(g, w)
    }"""
    constants = {"patches": ints(96, 2, 3, 2), "flat": ints(2, 24, 6, 4), "tokens": ints(8, 6, 24)}
    constants |= {"u": filters(24, 8, 1, 1), "gain": normal(24), "w": dense(24, 16)}
    case = Case(text, constants, [{"x": normal(2, 8, 4, 6)}])
    *_, norm, last = (task.group for task in case.scheduled()[1])
    assert (norm.kind, len(norm.stores)) == ("row", 1) and strided(last.left, "m", "k").aligned
    assert_close(hotroute.build(case.model, "sim").run(case.feeds[0]), case.expected(case.feeds[0]), 1e-5)
