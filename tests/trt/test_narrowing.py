"""Inputs and outputs whose type is set to one that cannot hold every value."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import hotroute.trt as trt
from hotroute import Error
from tests.trt.scripts import BATCHES, DEVICES, Script, dense, dense_answer, infer, normal, onnx_text

INF, NAN = np.inf, np.nan


def negated(device, kind, length):
    return Script(device).parse(onnx_text(f"({kind}[{length}] x) => ({kind}[{length}] y) {{ y = Neg(x) }}"))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "kind, source, target, fit, unfit",
    [
        ("float", "f4", "f2", [0.7, -0.0, 65519.996, -65504, INF, -INF, NAN, 1e-9], [65520, -120000, 3e38]),
        ("int32", "i4", "f2", [1, -65519], [65520]),
        ("float", "f4", "u1", [-0.9, 255.9], [-1, 256, NAN]),
        ("float", "f4", "i4", [-(2**31), 2**31 - 128], [2**31, -INF]),
        ("float16", "f2", "i4", [-65504, 2.5], [INF]),
        ("int64", "i8", "i4", [-(2**31), 2**31 - 1], [2**31, -(2**31) - 1]),
        ("int32", "i4", "i1", [-128, 127], [128, -129]),
    ],
)
def test_an_output_that_does_not_fit_raises(device, kind, source, target, fit, unfit):
    script, y = negated(device, kind, len(fit)), np.array(fit, source)
    script.network.get_output(0).dtype = trt.Weights(np.zeros(1, target)).dtype
    context = script.load().create_execution_context()
    for value in unfit:
        with pytest.raises(Error, match=f"does not fit in {np.dtype(target)}"):
            infer(context, x=-np.array([value, *fit[1:]], source))
    found = infer(context, x=-y)["y"]
    assert_array_equal(found, y.astype(target), strict=True)
    assert np.signbit(found[1]) == np.signbit(y.astype(target)[1])


@pytest.mark.parametrize("device", DEVICES)
def test_an_input_that_does_not_fit_raises(device):
    script = negated(device, "float16", 2)
    script.network.get_input(0).dtype = trt.float32
    context = script.load().create_execution_context()
    assert infer(context, x=np.float32([2, -INF]))["y"].tolist() == [-2, INF]
    with pytest.raises(Error, match="does not fit in float16"):
        infer(context, x=np.float32([2, 1e5]))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("flag", [trt.BuilderFlag.FP16, trt.BuilderFlag.STRIP_PLAN])
def test_the_check_follows_a_product_and_needs_no_weights(device, flag):
    script, x = Script(device).parse(dense()).profile(x=BATCHES), normal(4, 64)
    script.config.set_flag(flag)
    script.network.get_output(0).dtype = trt.float16
    engine = script.load()
    if flag == trt.BuilderFlag.STRIP_PLAN:
        refitter = trt.Refitter(engine, script.logger)
        assert trt.OnnxParserRefitter(refitter, script.logger).refit_from_bytes(dense().SerializeToString())
        assert refitter.refit_cuda_engine()
    context = engine.create_execution_context()
    assert_allclose(infer(context, x=x)["y"], dense_answer(x), rtol=1e-2, atol=1e-2)
    with pytest.raises(Error, match="float16"):
        infer(context, x=np.sign(x) * np.float32(6e4))


@pytest.mark.parametrize("opset", [7, 9, 12])
def test_an_old_model_is_checked_too(opset):
    model = onnx_text("(float[n] x) => (int64[n] y) { y = Cast<to = 7>(x) }")
    model.opset_import[0].version = opset
    script = Script().parse(model).profile(x=((0,), (1,), (1,)))
    script.network.get_output(0).dtype = trt.int32
    assert [script.run(x=np.float32(x))["y"].tolist() for x in ([], [-3])] == [[], [-3]]
    with pytest.raises(Error, match="does not fit in int32"):
        script.run(x=np.float32([3e9]))


def test_a_float_output_needs_a_range_to_be_int8():
    script = negated("cpu", "float", 4)
    script.network.get_output(0).dtype = trt.int8
    with pytest.raises(Error, match="'y' needs a range to be int8"):
        script.build()
    script.network.get_output(0).set_dynamic_range(-508, 508)
    assert script.run(x=-np.float32([0.7, 200, 300, -499]))["y"].tolist() == [0, 50, 75, -125]
