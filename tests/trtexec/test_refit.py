from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

from hotroute import load
from tests.compiler.refit.cases import holds
from tests.trtexec.conftest import WEIGHTS

CHECK = "--loadInputs=x:x0.raw --loadRefOutputs=y:y0.raw --accuracyThreshold=1e-6 --accuracyAlgorithm=l2"
TEXT = "(float[n, 32] x) => (float[n, 16] y) { p = MatMul(x, w)  q = Mul(p, gain)  y = Relu(q) }"


@pytest.mark.parametrize("device", ["cpu", "sim", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_stripped_engine_runs_with_the_weights_of_another_model(folder, device):
    folder.model(TEXT, w=-WEIGHTS, gain=np.ones(16, np.float32))
    line = "--shapes=x:4x32 --noTF32 --builderOptimizationLevel=0 --stripAllWeights --saveEngine=a.plan --skipInference"
    built = folder.run(f"{line} --dumpRefit", device=device)
    assert built.verdict == "PASSED" and built.lines[-4:-1] == ["Refittable weights:", "w", "gain"]
    assert not holds(Path("a.plan").read_bytes(), -WEIGHTS)
    bare = folder.run(CHECK, device=device, source="--loadEngine=a.plan")
    assert bare.verdict == "FAILED" and "give --refitFromOnnx=FILE" in bare.err
    for weights, verdict in ((WEIGHTS, "FAILED"), (WEIGHTS / 2, "PASSED")):
        folder.model(TEXT, w=weights, gain=np.full(16, 2, np.float32))
        outcome = folder.run(f"{CHECK} --refit --refitFromOnnx=model.onnx", device=device, source="--loadEngine=a.plan")
        assert outcome.verdict == verdict and "Engine refitted from" in outcome.out


def test_a_sweep_cannot_refit(folder):
    outcome = folder.run("--tuneBuildRoutes=-spin=[on|off] --refitFromOnnx=model.onnx")
    assert outcome.status == 1 and "A sweep cannot take --refitFromOnnx" in outcome.err


@pytest.mark.parametrize("device", ["cpu", "sim"])
def test_the_saved_engine_is_the_one_that_passed(folder, device):
    folder.model(TEXT, w=WEIGHTS, gain=np.ones(16, np.float32))
    Path("model.onnx").rename("new.onnx")
    folder.model(TEXT, w=-WEIGHTS, gain=np.ones(16, np.float32))
    line = f"{CHECK} --shapes=x:4x32 --noTF32 --refit --refitFromOnnx=new.onnx --saveEngine=a.plan"
    assert folder.run(line, device=device).verdict == "PASSED"
    assert_allclose(load("a.plan", device).run({"x": folder.inputs[0]})["y"], folder.answers[0], atol=1e-5)


@pytest.mark.parametrize(
    "line", [CHECK, "--refitFromOnnx=other.onnx", "--loadInputs=x:big.raw --outputIOFormats=fp16:chw"]
)
def test_a_failure_leaves_the_old_plan_and_keeps_the_build(folder, line):
    assert folder.run(f"{CHECK} --shapes=x:4x32 --saveEngine=a.plan").verdict == "PASSED"
    good, x = Path("a.plan").read_bytes(), folder.inputs[0]
    (x * 1e6).tofile("big.raw")
    Path("model.onnx").rename("other.onnx")
    folder.model(TEXT, w=-WEIGHTS, gain=np.ones(16, np.float32))
    outcome = folder.run(f"{line} --shapes=x:4x32 --saveEngine=a.plan")
    assert outcome.verdict == "FAILED" and Path("a.plan").read_bytes() == good
    assert "a.plan.failed" in outcome.out + outcome.err
    assert_allclose(load("a.plan.failed", "cpu").run({"x": x})["y"], np.maximum(x @ -WEIGHTS, 0), atol=1e-2)
