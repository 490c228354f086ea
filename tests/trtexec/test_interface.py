"""Calibration caches, layouts, shape inputs, debug tensors, and commands as projects give them."""

import struct
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from hotroute.plan.file import read_plan
from tests.trtexec.conftest import WEIGHTS


def cache(**ranges):
    lines = (f"{name}: {struct.pack('>f', peak / 127).hex()}\n" for name, peak in ranges.items())
    Path("model.cache").write_text("TRT-8601-EntropyCalibration2\n" + "".join(lines))


def output(folder):
    (tensor,) = folder.json("y.json")
    return np.reshape(tensor["values"], [int(size) for size in tensor["dimensions"].split("x")])


@pytest.mark.parametrize("precision", ["--int8", "--best"])
def test_a_calibration_cache_gives_the_ranges(folder, precision):
    cache(x=1)
    line = f"{precision} --calib=model.cache --shapes=x:4x32 --loadInputs=x:x0.raw --exportOutput=y.json"
    assert folder.run(line, device="sim").verdict == "PASSED"
    assert_allclose(output(folder), np.maximum(folder.inputs[0].clip(-1, 1) @ WEIGHTS, 0), atol=0.03)
    cache(images=1)
    assert "has no range for the input of any matmul" in folder.run(line, device="sim").err


def test_each_tensor_has_its_own_type_and_layout(folder, device_name):
    folder.model("(float[n, 3, 2, 2] x, float[n, 3, 2, 2] z) => (float[n, 3, 2, 2] y) { y = Add(x, z) }")
    cache(z=12.7)
    x, z = np.arange(24.0).reshape(2, 3, 2, 2), np.arange(24).reshape(2, 3, 2, 2) - 9
    np.pad(x.transpose(0, 2, 3, 1), [(0, 0)] * 3 + [(0, 5)]).astype(np.float16).tofile("x.raw")
    z.astype(np.int8).tofile("z.raw")
    formats = "--inputIOFormats=fp16:hwc8,int8:chw --outputIOFormats=hwc --calib=model.cache --saveEngine=a.plan"
    run = "--shapes=x:2x3x2x2 --loadInputs=x:x.raw,z:z.raw --exportOutput=y.json"
    for line, source in ((f"{formats} {run}", "--onnx=model.onnx"), (run, "--loadEngine=a.plan")):
        assert folder.run(line, device=device_name, source=source).verdict == "PASSED"
        assert_allclose(output(folder), (x + z / 10).transpose(0, 2, 3, 1), atol=1e-5)


@pytest.mark.parametrize("device", ["cpu", "sim"])
def test_the_numbers_for_a_shape_input_are_its_values(folder, device):
    folder.model("(float[4, 32] x, int64[2] shape) => (float[a, b] y) { y = Reshape(x, shape) }")
    ranges = "--minShapes=shape:1x1 --optShapes=shape:8x16 --maxShapes=shape:128x128"
    outcome = folder.run(f"{ranges} --shapes=shape:2x64 --loadInputs=x:x0.raw --exportOutput=y.json", device=device)
    assert outcome.verdict == "PASSED" and "runs on the CPU" not in outcome.err
    assert_array_equal(np.float32(output(folder)), folder.inputs[0].reshape(2, 64), strict=True)


def test_debug_tensors_are_saved_and_are_not_outputs(folder):
    line = "--markDebug=p --saveDebugTensors=p:p.raw --shapes=x:4x32 --loadInputs=x:x0.raw --exportOutput=y.json"
    assert folder.run(line, device="sim").verdict == "PASSED"
    assert_allclose(np.fromfile("p.raw", np.float32).reshape(4, 16), folder.inputs[0] @ WEIGHTS, atol=5e-3)
    assert output(folder).shape == (4, 16)


def test_a_sweep_builds_the_edited_model(folder):
    line = "--inputIOFormats=fp16:chw --tuneBuildRoutes=-spin=[on] --saveEngine=a.plan"
    assert folder.run(line).verdict == "PASSED"
    folder.run("--exportLayerInfo=l.json --skipInference", source="--loadEngine=a.plan")
    assert [tensor["DataType"] for tensor in folder.json("l.json")["I/O Tensors"]] == ["fp16", "fp32"]


def test_layer_output_types_and_profiles(folder):
    layers = "--fp16 --layerPrecisions=*:fp16,Relu_1:int32 --layerOutputTypes=Relu_1:fp16,MatMul_0:fp32"
    outcome = folder.run(f"{layers} --shapes=x:3x32 --dumpOptimizationProfile --saveEngine=a.plan", device="sim")
    assert read_plan("a.plan").route == "-precision=fp16 -precision.layers=*:fp16,MatMul_0:fp32"
    assert "Profile 0, input x: min=3x32, opt=3x32, max=3x32" in outcome.lines


def test_a_fault_that_a_kernel_meets_fails_the_command(folder, device_name):
    folder.model("(float[4] x, int64[2] i) => (float[2] y) { j = Add(i, i) y = Gather(x, j) }")
    np.array([0, 9]).tofile("i.raw")
    outcome = folder.run("--loadInputs=i:i.raw", device=device_name)
    assert (outcome.status, outcome.verdict) == (1, "FAILED") and "index" in outcome.err


@pytest.mark.parametrize(
    "line",
    [
        "--explicitBatch --workspace=4096 --fp16 --buildOnly",
        "--fp16 --int8 --allowGPUFallback --useDLACore=-1 --noDataTransfers --useCudaGraph --useSpinWait",
        "--best --minShapes=x:1x32 --optShapes=x:4x32 --maxShapes=x:8x32 --memPoolSize=workspace:2048 --verbose",
        "--stronglyTyped --int4 --builderOptimizationLevel=5 --tilingOptimizationLevel=2 --maxTactics=9 --noCudaGraph",
        "--vc --hardwareCompatibilityLevel=ampere+ --excludeLeanRuntime --useRuntime=full",
        "--runtimePlatform=SameAsBuild",
        "--nvtxMode=verbose --dumpLayerInfo --separateProfileRun --dumpProfile --useManagedMemory --timeDeserialize",
        "--fp16 --inputIOFormats=fp32:chw --outputIOFormats=fp16:chw --tacticSources=-CUDNN,+CUBLAS --heuristic",
    ],
)
def test_commands_in_the_style_of_public_projects(folder, line):
    assert folder.run(f"{line} --saveEngine=a.plan", device="sim").verdict == "PASSED"


@pytest.mark.parametrize("device", ["cpu", "sim"])
def test_an_output_that_overflows_float16_fails(folder, device):
    (folder.inputs[0] * 1e6).tofile("big.raw")
    for file, verdict in (("x0.raw", "PASSED"), ("big.raw", "FAILED")):
        outcome = folder.run(f"--shapes=x:4x32 --outputIOFormats=fp16:chw --loadInputs=x:{file}", device=device)
        assert outcome.verdict == verdict
    assert "does not fit in float16" in outcome.err
