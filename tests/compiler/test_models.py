import pytest

import hotroute
from tests.compiler.models import CASES, assert_close

TOLERANCES = {"fp32": 1e-5, "tf32": 1e-2, "fp16": 5e-3, "bf16": 4e-2}

LAUNCHES = {
    "encoder": "matmul attention matmul row matmul matmul row",
    "dynamic encoder": "matmul attention matmul row matmul matmul row",
    "decoder": "row matmul attention matmul row matmul matmul row matmul",
    "residual": "pointwise conv window matmul conv matmul row matmul",
    "mobile": "matmul window row matmul matmul conv",
    "long attention": "attention attention",
    "wide matmuls": "matmul matmul",
}


@pytest.mark.parametrize("precision", TOLERANCES)
@pytest.mark.parametrize("name", CASES)
def test_matches_onnxruntime(name, precision, device_name):
    case = CASES[name]
    engine = hotroute.build(case.model, device_name, precision, route="-tactic.budget=0", profile=case.profile)
    for feed in case.feeds * (1 if device_name == "sim" else 3):  # a GPU launches directly, captures, then replays
        assert_close(engine.run(feed), case.expected(feed), TOLERANCES[precision])


@pytest.mark.parametrize("name", LAUNCHES)
def test_fuses_into_these_launches(name):
    case = CASES[name]
    route = "-tactic.stage_operands=off -matmul.cublaslt=off"
    engine = hotroute.build(case.model, "sim", "fp16", route=route, profile=case.profile)
    assert " ".join(step["kind"] for step in engine.describe()["steps"]) == LAUNCHES[name]


def test_a_transformer_block_takes_seven_launches_by_default():
    case = CASES["encoder"]
    engine = hotroute.build(case.model, "sim", "fp16")
    assert len(engine.describe()["steps"]) == 7
    assert_close(engine.run(case.feeds[0]), case.expected(case.feeds[0]), TOLERANCES["fp16"])
