"""A plan is not called stripped while weights remain in it."""

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import hotroute

WEIGHT = np.random.default_rng(0).standard_normal(1024, np.float32)
BRANCHES = """y = If(c) <then_branch = t () => (float[1024] p) { p = Mul(x, k) },
                        else_branch = e () => (float[1024] q) { q = Neg(x) }>"""


def parsed(body, rest=""):
    head = '<ir_version: 10, opset_import: ["": 17, "my": 1]> g (float[1024] x, bool c) => (float[1024] y)'
    return onnx.parser.parse_model(f"{head} {{ {body} }} {rest}")


def constant(**value):
    return helper.make_node("Constant", [], ["k"], **value)


def in_a_branch(values=WEIGHT):
    model = parsed(BRANCHES)
    model.graph.node[0].attribute[0].g.initializer.append(numpy_helper.from_array(values, "k"))
    return model


def in_a_branchs_node():
    model = parsed(BRANCHES)
    model.graph.node[0].attribute[0].g.node.insert(0, constant(value=numpy_helper.from_array(WEIGHT)))
    return model


def in_a_function():
    model = parsed("y = my.F(x)", '<domain: "my", opset_import: ["": 17]> F (a) => (b) { b = Mul(a, k) }')
    model.functions[0].node.insert(0, constant(value=numpy_helper.from_array(WEIGHT)))
    return model


def in_a_list():
    model = parsed("y = Mul(x, k)")
    model.graph.node.insert(0, constant(value_floats=WEIGHT.tolist()))
    return model


def in_a_sparse_tensor():
    model = parsed("y = Mul(x, k)")
    values, indices = numpy_helper.from_array(WEIGHT[:8], "k"), numpy_helper.from_array(np.arange(8))
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(values, indices, [1024]))
    return model


@pytest.mark.parametrize("model", [in_a_branch, in_a_branchs_node, in_a_function, in_a_list, in_a_sparse_tensor])
def test_weights_that_a_refit_could_not_give_back_are_refused_by_name(model, tmp_path):
    engine = hotroute.build(model(), "cpu")
    with pytest.raises(hotroute.Error, match="Cannot strip 'k'"):
        hotroute.save_stripped(engine, tmp_path / "small.plan")
    assert not (tmp_path / "small.plan").exists()


def test_a_branch_may_hold_a_single_number_or_read_the_main_graphs_weights(tmp_path):
    outer = parsed(BRANCHES)
    outer.graph.initializer.append(numpy_helper.from_array(WEIGHT, "k"))
    for model, factor in ((outer, WEIGHT), (in_a_branch(np.float32(3)), 3)):
        hotroute.save_stripped(hotroute.build(model, "cpu"), path := tmp_path / f"{np.size(factor)}.plan")
        assert WEIGHT.tobytes() not in path.read_bytes()
        hotroute.refit(engine := hotroute.load(path), model)
        np.testing.assert_array_equal(engine.run({"x": WEIGHT, "c": np.array(True)})["y"], WEIGHT * factor)
