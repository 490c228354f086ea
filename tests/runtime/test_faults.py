"""Faults that only a kernel can see become errors, and nothing else does."""

import numpy as np
import pytest

import hotroute
from tests.compiler.models import Case, assert_close, dense, filters, ints, normal, scalar

TABLE = np.arange(40, dtype=np.float32).reshape(10, 4)
INDEXED = {
    "offset": ("j = Add(i, two) [look] y = Gather(table, j)", 7, 8),
    "negative": ("j = Neg(i) [look] y = Gather(table, j)", 10, 11),
    "beyond int32": ("j = Mul(i, two) [look] y = Gather(table, j)", 4, 2**31),
    "under a matmul": ("j = Add(i, two) [look] r = Gather(table, j) y = MatMul(r, square)", 7, 8),
    "under a norm": ("j = Add(i, two) [look] r = Gather(table, j) y = Softmax(r)", 7, 8),
    "scatter": ("j = Unsqueeze(i, last) [look] t = ScatterND(table, j, rows) y = Gather(t, first)", 9, 10),
}


def indexed(body):
    constants = {"table": TABLE, "two": np.int64(2), "square": dense(4, 4), "last": ints(1), "rows": normal(3, 4)}
    return Case(f"(int64[3] i) => (float[3, 4] y) {{ {body} }}", constants | {"first": ints(0, 9, 1)}, [])


@pytest.mark.parametrize("name", INDEXED)
def test_a_computed_index_out_of_range_raises_and_names_the_node(name, device_name):
    body, good, bad = INDEXED[name]
    case = indexed(body)
    engine = hotroute.build(case.model, device_name, strict=True)
    with pytest.raises(hotroute.Error, match="index is out of range in node 'look'"):
        engine.run({"i": ints(0, bad, 1)})
    feed = {"i": ints(0, good, 1)}
    assert_close(engine.run(feed), case.expected(feed), 1e-5)


@pytest.mark.parametrize("table", [TABLE[:1], np.ones((5, 4), np.float32)], ids=["one row", "uniform"])
@pytest.mark.parametrize("rest", ["y = Identity(r)", "y = MatMul(r, square)"])
def test_so_does_one_into_a_table_whose_rows_are_alike(table, rest, device_name):
    body = f"j = Abs(i) [look] r = Gather(table, j) {rest}"
    case = Case(f"(int64[3] i) => (float[3, 4] y) {{ {body} }}", {"table": table, "square": dense(4, 4)}, [])
    engine = hotroute.build(case.model, device_name, strict=True)
    with pytest.raises(hotroute.Error, match="index is out of range in node 'look'"):
        engine.run({"i": ints(0, 5, 0)})
    assert_close(engine.run(feed := {"i": ints(0, 0, 0)}), case.expected(feed), 1e-5)


def test_padding_is_not_taken_for_an_index(device_name):
    """The lanes past a tile's edge, and those that a Pad fills, would compute the index -100."""
    body = "j = Sub(i, hundred) r = Gather(table, j) y = Pad(r, pads)"
    constants = {"table": TABLE, "hundred": np.int64(100), "pads": ints(2, 0, 1, 0)}
    case, feed = Case(f"(int64[3] i) => (float[6, 4] y) {{ {body} }}", constants, []), {"i": ints(100, 109, 90)}
    assert_close(hotroute.build(case.model, device_name, strict=True).run(feed), case.expected(feed), 0)


def test_check_raises_an_enqueued_fault_once_and_run_leaves_it_for_check():
    context = hotroute.build(indexed(INDEXED["offset"][0]).model, "sim").context()
    context.bind("i", ints(0, 8, 1))
    context.enqueue()
    context.run({"i": ints(0, 1, 2)})
    with pytest.raises(hotroute.Error, match="'look'"):
        context.check(wait=False)
    context.bind("i", ints(0, 1, 2))
    context.enqueue()
    context.check()


def chain():
    body = "[first] h = MatMul(x, a) r = Relu(h) [second] m = MatMul(r, b) s = Relu(m) y = MatMul(s, c)"
    weights = {"a": normal(64, 96), "b": normal(96, 64), "c": dense(64, 32)}
    return Case(f"(float[70, 64] x) => (float[70, 32] y) {{ {body} }}", weights, [])


@pytest.mark.parametrize("tactic", ["cublaslt=off", "cublaslt=on", "tma=on", "split_k=on", "resident=on"])
def test_overflowing_float16_raises_on_every_tactic(tactic, device_name):
    case, x = chain(), normal(70, 64)
    engine = hotroute.build(case.model, device_name, "fp16", io="fp16", route=f"-matmul.{tactic}")
    loud = x.copy()
    loud[69] *= 1000
    with pytest.raises(hotroute.Error, match=r"'second'.* too large for float16"):
        engine.run({"x": loud})
    assert_close({"y": engine.run({"x": x})["y"].astype(np.float32)}, case.expected({"x": x}), 5e-3)

    x[3, 5] = np.inf  # float32 gives no numbers in this row either
    finite = np.isfinite(engine.run({"x": x})["y"]).any(axis=1)
    assert np.flatnonzero(~finite).tolist() == [3]


@pytest.mark.parametrize("length", [1, 100, 5000])
def test_the_threshold_is_where_rounding_gives_infinity(length, device_name):
    case = Case(f"(float[{length}] x, float[{length}] z) => (float[{length}] y) {{ y = Add(x, z) }}", {}, [])
    engine = hotroute.build(case.model, device_name, "fp16", io="fp16")
    x, z = np.full(length, -65504, np.float16), np.zeros(length, np.float16)
    for addend, result in ((-15, -65504), (-np.inf, -np.inf), (np.nan, np.nan)):
        z[-1] = addend
        np.testing.assert_array_equal(engine.run({"x": x, "z": z})["y"][-1], result)
    z[-1] = -16
    with pytest.raises(hotroute.Error, match="too large for float16"):
        engine.run({"x": x, "z": z})


def test_lanes_past_the_edge_do_not_overflow(device_name):
    body = "d = Add(x, tiny) y = Reciprocal(d)"
    case = Case(f"(float[3, 37] x) => (float[3, 37] y) {{ {body} }}", {"tiny": scalar(1e-12)}, [])
    y = hotroute.build(case.model, device_name, "fp16", io="fp16").run({"x": np.full((3, 37), 4, np.float16)})["y"]
    np.testing.assert_array_equal(y, 0.25)


def test_a_models_own_float16_overflows_as_onnx_says(device_name):
    case = Case("(float[4] x) => (float16[4] y) { y = Cast<to = 10>(x) }", {}, [])
    y = hotroute.build(case.model, device_name, "fp16").run({"x": np.float32([1, 1e6, -1e6, 0])})["y"]
    assert y.tolist() == [1, np.inf, -np.inf, 0]


@pytest.mark.parametrize(("kernel", "stride", "channels"), [(3, 2, 3), (7, 2, 3), (5, 4, 1), (4, 4, 3), (3, 1, 3)])
def test_a_nan_stays_in_the_windows_that_hold_it(kernel, stride, channels, device_name):
    body = f"y = Conv<strides = [{stride}, {stride}], pads = [1, 1, 1, 1]>(x, w)"
    weights = {"w": filters(8, channels, kernel, kernel)}
    case = Case(f"(float[1, {channels}, 12, 17] x) => (float[1, 8, h, w] y) {{ {body} }}", weights, [])
    x = normal(1, channels, 12, 17)
    x[0, 0, 2, 4] = x[0, 0, 9, 14] = np.nan
    assert_close(hotroute.build(case.model, device_name, strict=True).run({"x": x}), case.expected({"x": x}), 1e-5)
