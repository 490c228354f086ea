"""A model that was exported at a batch of two, and made dynamic by renaming that axis of its inputs and outputs."""

import numpy as np
import onnx
import pytest

import hotroute
from hotroute.model import Model
from hotroute.model.ort import Session, Settings
from hotroute.model.ort.collector import peaks
from tests.cpu.models import needs_openvino
from tests.model.text import model, normal

X = normal(5, 4)
WANTED = np.maximum(X, 0) / 5


def share(x, y):
    return f"h = Relu({x})  s = Shape(h)  n = Gather(s, zero)  rows = Cast<to=1>(n)  {y} = Div(h, rows)"


BODIES = {
    "plain": share("x", "y"),
    "If": f"""y = If(yes) <then_branch = a() => (float[2, 4] r) {{ {share("x", "r")} }},
        else_branch = b() => (float[2, 4] u) {{ u = Neg(x) }}>""",
    "Loop": f"""y = Loop(one, yes, x) <body = g(int64 i, bool c, float[2, 4] v) => (bool d, float[2, 4] r) {{
        d = Identity(c)  {share("v", "r")} }}>""",
    "Scan": f"""e = Unsqueeze(x, first)
        p = Scan(e) <num_scan_inputs = 1, body = g(float[2, 4] v) => (float[2, 4] r) {{ {share("v", "r")} }}>
        y = Squeeze(p, first)""",
}


def renamed(body):
    proto = model(f"(float[2, 4] x) => (float[2, 4] y) {{ {body} }}", zero=0, one=1, first=[0], yes=True)
    proto = onnx.shape_inference.infer_shapes(proto)
    for value in (*proto.graph.input, *proto.graph.output):
        value.type.tensor_type.shape.dim[0].dim_param = "batch"
    return proto


@pytest.mark.parametrize("device", ["cpu", "sim"])
@pytest.mark.parametrize("case", BODIES)
def test_an_engine_goes_by_the_shapes_of_its_inputs(case, device):
    engine = hotroute.build(renamed(BODIES[case]), device)
    np.testing.assert_allclose(engine.run({"x": X})["y"], WANTED, 1e-6, strict=True)
    assert device != "cpu" or engine.describe()["graph_opt"] == "all"


@needs_openvino
def test_openvino_does_too():
    engine = hotroute.build(renamed(BODIES["plain"]), "cpu", route="-provider=openvino")
    np.testing.assert_allclose(engine.run({"x": X})["y"], WANTED, 1e-6, strict=True)


def test_the_shape_of_an_output_is_not_believed():
    proto = model(f"(float[b, 4] x) => (float[2, 4] h, float[b, 4] y) {{ {BODIES['plain']} }}", zero=0)
    session = Session(Model.open(proto), Settings(1, graph_level="all"))
    np.testing.assert_allclose(session.run({"x": X})["y"], WANTED, 1e-6, strict=True)


def test_calibration_does_not_share_buffers_by_stated_shapes():
    body = "a = Neg(x)  b = Neg(a)  m = ReduceSum(b)  c = Add(w, m)  d = Neg(c)  y = Neg(d)"
    signature = "(float[n, 4] x) => (float[2, 4] y) <float[2, 4] a, float[2, 4] b>"
    opened = Model.open(model(f"{signature} {{ {body} }}", w=np.zeros((2, 4), np.float32)))
    assert peaks(opened, [{"x": X[:1]}], ["y"]) == {"y": pytest.approx(abs(X[0].sum()), 1e-5)}


def test_a_loop_of_no_turns_keeps_the_shape_of_what_it_stacks():
    graph = """(float[4] x, int64 n) => (float[k, 4] y) { z, y = Loop(n, , x) <body =
        g(int64 i, bool c, float[4] v) => (bool d, float[4] w, float[4] r) {
        d = Identity(c)  w = Neg(v)  r = Abs(v) }> }"""
    assert hotroute.build(model(graph), "cpu").run({"x": X[0], "n": np.array(0)})["y"].shape == (0, 4)
