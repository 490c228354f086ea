"""After `run` has taken the place of a bound input, `enqueue` never answers from the old feed."""

import numpy as np
import onnx
import pytest
from numpy.testing import assert_array_equal

import hotroute

GRAPHS = {
    "direct": "(float[n, 1, 1] x, float[1] u) => (float[n, 1, 1] y) { y = Add(x, u) }",
    "island": "(float[n, 1, 1] x, float[1] u) => (float[n, 1, 1] y, float[n] d) { y = Add(x, u) d = Det(y) }",
    "state": "(float[n, 1, 1] x, float[1] u, float[1] s) => (float[n, 1, 1] y, float[1] t) {y = Add(x, u) t = Neg(s)}",
}


def rows(count, value):
    return np.full((count, 1, 1), value, np.float32)


@pytest.mark.parametrize("device", ["cpu", "sim"])
@pytest.mark.parametrize("kind", GRAPHS)
def test_each_input_that_was_bound_must_be_bound_again(kind, device):
    if device == "sim":
        pytest.importorskip("triton")
    model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": 17]> g {GRAPHS[kind]}')
    profile, state = {"x": ((1, 1, 1), (2, 1, 1), (4, 1, 1))}, {"s": "t"} if kind == "state" else None
    context = hotroute.build(model, device, profile=profile, state=state).context()
    x, u, y = rows(2, 1), np.float32([10]), rows(2, 0)
    for name, array in {"x": x, "u": u, "y": y}.items():
        context.bind(name, array)
    context.enqueue()
    for count in (3, 2):
        assert_array_equal(context.run({"x": rows(count, 7), "u": np.float32([20])})["y"], rows(count, 27))
        assert context.time(1) > 0
    x[:] = 100
    for name, array in {"x": x, "u": u}.items():
        with pytest.raises(hotroute.Error, match=f"bound to input '{name}'"):
            context.enqueue()
        assert_array_equal(y, rows(2, 11))
        context.bind(name, array)
    context.enqueue()
    assert_array_equal(y, rows(2, 110))
