"""The optimizer's proof. Expected values come from ONNX's reference evaluator."""

from dataclasses import replace

import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator

import hotroute
from hotroute.compiler.frontend import control_flow
from hotroute.model import Model
from hotroute.model.ort import Session, Settings, optimizer, proof
from hotroute.model.ort.optimizer import open_optimized
from hotroute.model.ort.proof import NoEvidence, Proof, Unproved
from hotroute.model.ort.rewrites import unsound_rewrites
from hotroute.plan.file import read_plan, write_plan
from tests.model.text import model, normal

F = np.float32
ALL = Settings(threads=1, graph_level="all")
MATVEC = "(float[3, 4] x, float[3] v) => (float[4] y) { t = Transpose<perm=[1, 0]>(x)  y = MatMul(t, v) }"
BRANCH = """(float[3, 4] x, float[3] v, bool c) => (float[4] y) { y = If(c) <
    then_branch = a () => (float[4] q) { q = MatMul(v, x) },
    else_branch = b () => (float[4] p) { t = Transpose<perm=[1, 0]>(x)  p = MatMul(t, v) }> }"""
PAIR = {"x": normal(3, 4), "v": normal(3, seed=1)}


def norm(keep=1, difference="x, m", power=2, total="v, eps"):
    body = f"""m = ReduceMean<axes=[-1], keepdims={keep}>(x)  d = Sub({difference})  p = Pow(d, power)
        v = ReduceMean<axes=[-1], keepdims={keep}>(p)  e = Add({total})  s = Sqrt(e)
        n = Div(d, s)  a = Mul(n, gain)  y = Add(a, gain)"""
    graph = f"(float[4, 4] x) => (float[4, 4] y) {{ {body} }}"
    return model(graph, 17, power=F(power), eps=F(1e-12), gain=F([1, 2, 3, 4]))


def rounded(source, target, scale):
    return f"{target}q = QuantizeLinear({source}, {scale}, z)  {target} = DequantizeLinear({target}q, {scale}, z) "


STRUCTURAL = {
    "transposed matvec": (model(MATVEC), PAIR),
    "in a branch": (model(BRANCH), PAIR | {"c": np.array(False)}),
    "means that drop their axis": (norm(keep=0), {"x": normal(4, 4)}),
    "a negated norm": (norm(difference="m, x"), {"x": normal(4, 4)}),
    "a fourth power": (norm(power=4), {"x": normal(4, 4)}),
    "two roundings": (
        model(
            f"(float[64] x) => (float[64] y) {{ {rounded('x', 'b', 's')} {rounded('b', 'y', 't')} }}",
            19,
            s=F(0.5),
            t=F(0.02),
            z=np.int8(0),
        ),
        {"x": normal(64)},
    ),
    "a reciprocal times a cast": (
        model(
            "(float[4] x, float[4] z) => (float[4] y) { c = Cast<to=1>(x)  d = Div(one, z)  y = Mul(d, c) }", one=F(1)
        ),
        {"x": normal(4), "z": normal(4, seed=1)},
    ),
    "an integer reciprocal": (
        model("(int64[4] x, int64[4] z) => (int64[4] y) { d = Div(one, z)  y = Mul(d, x) }", one=1),
        {"x": np.array([9, 9, 9, 9]), "z": np.array([1, 2, 3, 4])},
    ),
}
BY_VALUE = {
    "epsilon first": (norm(total="eps, v"), {"x": normal(4, 4) / 1000}),
    "a norm of rows with an offset": (norm(), {"x": F(4096) + F([[1, -1, 3, -3]] * 4)}),
    "zeros around a max pool": (
        model(
            "(float[1, 1, 4, 4] x) => (float[1, 1, 5, 5] y) "
            "{ a = Pad(x, p)  y = MaxPool<kernel_shape=[2, 2], pads=[0, 0, 0, 0]>(a) }",
            p=[0, 0, 1, 1, 0, 0, 1, 1],
        ),
        {"x": -np.abs(normal(1, 1, 4, 4))},
    ),
    "a scale that keeps a product finite": (
        model("(float[2, 8] x, float[8, 2] z) => (float[2, 2] y) { a = Mul(x, s)  y = MatMul(a, z) }", s=F(1e-10)),
        {"x": normal(2, 8) * F(1e30), "z": normal(8, 2) * F(1e10)},
    ),
    "a computed divisor that keeps a product finite": (
        model(
            "(float[2, 8] x, float[8, 2] z) => (float[2, 2] y) "
            "{ t = Mul(s, s)  a = Div(z, t)  b = Identity(a)  y = MatMul(x, b) }",
            s=F(1e5),
        ),
        {"x": normal(2, 8) * F(1e30), "z": normal(8, 2) * F(1e10)},
    ),
    "indices that cross zero": (
        model("(float[6] x, int64 a, int64 b) => (float[n] y) { i = Range(a, b, one)  y = Gather(x, i) }", one=1),
        {"x": normal(6), "a": np.array(-2), "b": np.array(2)},
    ),
    "a float layer among quantized ones": (
        model(
            "(float[1, 16, 4, 4] x) => (float[1, 16, 4, 4] y) "
            f"{{ {rounded('x', 'd', 's')} a = Conv(d, w)  {rounded('a', 'y', 's')} }}",
            19,
            w=normal(16, 16, 1, 1) / 4,
            s=F(0.03),
            z=np.uint8(128),
        ),
        {"x": normal(1, 16, 4, 4)},
    ),
}


def assert_right(run, proto, feed):
    np.testing.assert_allclose(run(feed)["y"], ReferenceEvaluator(proto).run(None, feed)[0], 1e-4, 1e-5, strict=True)


@pytest.fixture
def every_rewrite(monkeypatch):
    """Stands for a fault of the optimizer that nobody knows of yet."""
    monkeypatch.setattr(optimizer, "unsound_rewrites", lambda model: frozenset())


@pytest.fixture
def proofs(monkeypatch):
    made, real = [], Proof.verified
    monkeypatch.setattr(Proof, "verified", lambda self, opener: made.append(self) or real(self, opener))
    return made


@pytest.mark.parametrize("case", STRUCTURAL | BY_VALUE)
def test_the_rewrites_known_to_be_unsound_are_off(case):
    proto, feed = (STRUCTURAL | BY_VALUE)[case]
    opened = Model.open(proto)
    assert_right(Session(opened, replace(ALL, disabled=unsound_rewrites(opened))).run, proto, feed)


@pytest.mark.parametrize("case", STRUCTURAL)
def test_the_proof_finds_them_unaided(every_rewrite, case):
    proto, feed = STRUCTURAL[case]
    if case == "an integer reciprocal":  # Some versions die of a zero divisor, so they are given a sample.
        assert_right(hotroute.build(proto, "cpu", inputs=feed).run, proto, feed)
    else:
        assert_right(hotroute.build(proto, "cpu").run, proto, feed)


def test_it_steps_down_no_further_than_it_must_and_says_why(every_rewrite, caplog):
    described = hotroute.build(model(MATVEC), "cpu").describe()
    assert described["graph_opt"] == "basic"
    assert "output 'y' differs" in described["overrides"]["graph_opt"] and "-graph_opt is not as asked" in caplog.text


def test_an_island_is_proved_too_and_its_plan_says_so(every_rewrite, tmp_path, monkeypatch):
    monkeypatch.delitem(control_flow.OPERATORS, "If")
    engine = hotroute.build(model(BRANCH), "sim")
    assert_right(engine.run, model(BRANCH), PAIR | {"c": np.array(False)})
    engine.save(tmp_path / "m.plan")
    assert [island.optimization.level for island in read_plan(tmp_path / "m.plan").islands] == ["basic"]


W = normal(16, 16)
SOUND = {
    "a true norm": norm(),
    "a logarithm": model("(float[n, 16] x) => (float[n, 16] y) { l = Log(x)  y = MatMul(l, w) }", w=W),
    "related axes": model("(float[a, 16] x, float[b, 16] z) => (float[a, 16] y) { y = Add(x, z) }"),
    "an index into one row": model("(float[1, 4] x, int64[3] i) => (float[3, 4] y) { y = Gather(x, i) }"),
    "random": model("(float[n, 16] x) => (float[n, 16] y) { r = RandomNormalLike(x)  y = Gemm(x, w, r) }", w=W),
    "nothing found": model(
        "(float[n, 16] x) => (int64[2, k] y) { h = MatMul(x, w)  g = Greater(h, far)  y = NonZero(g) }", w=W, far=F(99)
    ),
    "its own quantization": model(
        f"""(float[512, 16] x) => (float[512, 16] y) {{ {rounded("x", "a", "s")} w = DequantizeLinear(codes, t)
            p = MatMul(a, w)  {rounded("p", "b", "s")} q = MatMul(b, w)  {rounded("q", "y", "s")} }}""",
        codes=np.rint(W * 15).astype(np.int8),
        s=F(0.03),
        t=F(1 / 60),
        z=np.uint8(128),
    ),
}


@pytest.mark.parametrize("case", SOUND)
def test_a_sound_model_keeps_the_whole_optimizer(case):
    _, proved = open_optimized(Proof(Model.open(SOUND[case])), ALL)
    assert (proved.level, proved.reason) == ("all", "")


def test_the_proof_leaves_the_engines_own_random_draws_alone():
    def draw(attributes):
        proto = model(f"(float[8] x) => (float[8] y) {{ y = RandomNormalLike{attributes}(x) }}")
        feed = {"x": normal(8)}
        return hotroute.build(proto, "cpu").run(feed)["y"], Session(Model.open(proto), Settings()).run(feed)["y"]

    np.testing.assert_array_equal(*draw("<seed=3.0>"))
    assert not np.array_equal(draw("")[0], draw("<seed=1.0>")[0])


@pytest.mark.parametrize(
    "tail",
    ["r = RandomUniformLike(h)  y = Add(h, r)", "g = Greater(h, far)  y = Where(g, h, far)"],
    ids=["noise", "mask"],
)
def test_a_fault_cannot_hide_behind(every_rewrite, tail):
    graph = MATVEC.replace("y = MatMul(t, v)", f"h = MatMul(t, v)  {tail}")
    assert open_optimized(Proof(Model.open(model(graph, far=F(99)))), ALL)[1].level == "basic"


def test_ties_are_no_fault_but_what_precedes_them_is_checked():
    graph = "(float[64, 16] x) => (int64[64] y) { h = MatMul(x, w)  y = ArgMax<axis=1, keepdims=0>(h) }"
    tied = np.repeat(W[:, :1], 16, axis=1)

    def with_weights(w):
        return lambda variant: Session(Model.open(model(graph, w=w)).exposing(*outputs_of(variant)), Settings())

    def outputs_of(variant):
        return [output.name for output in variant.proto.graph.output], False

    checked = Proof(Model.open(model(graph, w=tied)))
    checked.verified(with_weights(tied * (1 + F(1e-6) * W)))
    with pytest.raises(Unproved, match="output 'h' differs"):
        checked.verified(with_weights(tied * (1 + F(1e-2) * W)))


def test_with_no_valid_input_the_optimizer_is_off_until_there_are_samples(tmp_path):
    proto = model("(float[n] x, int64[2] s) => (float[7, 11] y) { r = Reshape(x, s)  y = Add(r, w) }", w=normal(7, 11))
    proto.graph.input[0].type.tensor_type.shape.dim[0].dim_value = 77
    feed = {"x": normal(77), "s": np.array([7, 11])}
    engine = hotroute.build(proto, "cpu")
    assert_right(engine.run, proto, feed)
    assert "until it is checked on sample inputs" in engine.describe()["overrides"]["graph_opt"]
    engine.save(tmp_path / "m.plan")
    assert hotroute.rebuild(tmp_path / "m.plan", "cpu", inputs=feed).describe()["graph_opt"] == "all"


def test_a_loop_that_a_generated_input_never_ends_is_stopped(monkeypatch):
    monkeypatch.setattr(proof, "_LOOP_SECONDS", 0.1)
    graph = """(float x) => (float y) { y = Loop("", go, x) <body = b (int64 i, bool c, float a) => (bool d, float z) {
        z = Identity(a)  d = Less(a, far) }> }"""
    with pytest.raises(NoEvidence, match="had not ended"):
        Proof(Model.open(model(graph, go=True, far=F(99)))).verified(lambda variant: Session(variant, ALL))


def test_a_plan_is_proved_again_only_if_something_changed(every_rewrite, proofs, monkeypatch, tmp_path):
    graph = "(float[3, 4] x) => (float[4] y) { t = Transpose<perm=[1, 0]>(x)  y = MatMul(t, v) }"
    hotroute.build(proto := model(graph, v=PAIR["v"]), "cpu").save(path := tmp_path / "m.plan")

    def proves(load):
        proofs.clear()
        assert_right(load().run, proto, {"x": PAIR["x"]})
        return bool(proofs)

    assert not proves(lambda: hotroute.load(path))
    assert proves(lambda: hotroute.rebuild(path, "cpu", route="-graph_opt=extended"))
    assert proves(lambda: hotroute.rebuild(path, "cpu", weights={"v": PAIR["v"]}))
    plan = read_plan(path)
    for record in (None, {"level": "most"}, plan.settings["optimization"] | {"level": "all", "runtime": "another"}):
        write_plan(replace(plan, settings=plan.settings | {"optimization": record}), tmp_path / "other.plan")
        assert proves(lambda: hotroute.load(tmp_path / "other.plan"))
    monkeypatch.setattr(optimizer, "processor", lambda: "another")
    assert proves(lambda: hotroute.load(path))


@pytest.mark.parametrize(
    ("options", "right"),
    [
        ({}, {2}),
        ({"samples": [{"x": normal(1, 4)}]}, {1}),
        ({"profiles": [{"x": ((8, 4), (20, 4), (32, 4))}]}, {8}),
        ({"profiles": [{"x": ((1, 4), (2, 4), (2, 4))}]}, {2}),
        ({"profiles": [{"x": ((1, 4), (2, 4), (4, 4))}, {"x": ((8, 4), (8, 4), (9, 4))}]}, {1, 2, 3, 4}),
    ],
)
def test_a_session_that_is_right_only_at_some_sizes_fails(options, right):
    class Partly:
        def run(self, arrays):
            return {"y": -arrays["x"] if len(arrays["x"]) in right else arrays["x"]}

    checked = Proof(Model.open(model("(float[n, 4] x) => (float[n, 4] y) { y = Neg(x) }")), **options)
    with pytest.raises(Unproved, match="output 'y' differs"):
        checked.verified(lambda _: Partly())


SIZE_OF = "s = Shape({})  g = Gather(s, zero)  n = Unsqueeze(g, first)"
SIZES = {"zero": 0, "first": [0], "four": [4], "rest": [-1], "root": F(8)}


@pytest.mark.parametrize("size", ["n = Identity(k)", SIZE_OF.format("z")], ids=["an input", "another's"])
def test_a_reshape_to_an_impossible_shape_fails(size):
    body = f"{size}  t = Concat<axis=0>(n, four)  y = Reshape(x, t)"
    engine = hotroute.build(
        model(f"(float[a, 4] x, float[b] z, int64[1] k) => (float[c, 4] y) {{ {body} }}", **SIZES), "cpu"
    )
    assert engine.run({"x": normal(6, 4), "z": normal(6), "k": np.array([6])})["y"].shape == (6, 4)
    with pytest.raises(hotroute.Error, match="cannot be reshaped"):
        engine.run({"x": normal(6, 4), "z": normal(5), "k": np.array([5])})


@pytest.mark.parametrize(
    "body",
    [
        f"{SIZE_OF.format('x')}  t = Concat<axis=0>(n, four)  y = Reshape(x, t)",
        f"{SIZE_OF.format('z')}  t = Concat<axis=0>(n, rest)  y = Reshape(x, t)",
        "p = MatMul(x, z)  q = Div(p, root)  m = Mul(x, lowest)  y = Add(q, m)",
        "r = Sqrt(root)  q = Div(x, r)  y = MatMul(q, z)",
    ],
)
def test_ordinary_reshapes_and_scales_stay_fused(body):
    proto = model(f"(float[a, 4] x, float[4, 4] z) => (float[c, d] y) {{ {body} }}", lowest=F(-3e38), **SIZES)
    assert unsound_rewrites(Model.open(proto)).isdisjoint({"ReshapeFusion", "MatMulScaleFusion"})


def test_patterns_are_sought_in_a_function_whose_constant_is_an_attribute():
    proto = model("""(float[2, 2] x) => (float[2, 2] y) { y = own.Scaled<k = 2.0>(x) }
        <domain: "own", opset_import: ["": 18]>
        Scaled<k>(v) => (r) { s = Constant<value_float: float = @k>()  a = Mul(v, s)  r = MatMul(a, v) }""")
    x = normal(2, 2)
    np.testing.assert_allclose(hotroute.build(proto, "cpu").run({"x": x})["y"], 2 * x @ x, 1e-5)
