"""Precisions that are set on layers, calibrators, their caches, and dynamic ranges."""

import json
import struct

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import hotroute.trt as trt
from examples.trt.buffers import DeviceBuffer, HostBuffer
from hotroute import Error
from tests.trt.scripts import BATCHES, Script, W, dense, dense_answer, infer, normal, onnx_text

V = normal(32, 32) / 6
X = normal(4, 64, seed=9)


def two_products(device):
    body = "{ [first] p = MatMul(x, w) [clamp] r = Relu(p) [second] y = MatMul(r, v) }"
    return Script(device).parse(onnx_text(f"(float[n, 64] x) => (float[n, 32] y) {body}", w=W, v=V)).profile(x=BATCHES)


def precisions(engine):
    layers = json.loads(engine.create_engine_inspector().get_engine_information(trt.LayerInformationFormat.JSON))
    return [layer["Precision"] for layer in layers["Layers"] if layer["LayerType"] == "matmul"]


def error_of(engine, x=X):
    answer = dense_answer(x) @ V
    return np.abs(infer(engine.create_execution_context(), x=x)["y"] - answer).max() / np.abs(answer).max()


def test_a_layers_precision_reaches_its_kernel(device_name):
    s = two_products(device_name)
    s.config.set_flag(trt.BuilderFlag.FP16)
    first, clamp, second = s.network
    assert (second.precision, second.precision_is_set, second.output_type_is_set(0)) == (trt.float32, False, False)
    first.name = second.name = "a, b: [twins]"
    second.precision = trt.float32
    assert precisions(s.build()) == ["fp16", "fp32"]
    first.precision = trt.float16
    for layer in (first, clamp):
        layer.set_output_type(0, trt.float32)
    assert precisions(engine := s.build()) == ["fp32"] and error_of(engine) < 1e-6  # one launch, at one precision
    for layer in s.network:
        layer.reset_precision()
        layer.reset_output_type(0)
    assert precisions(engine := s.build()) == ["fp16"] and 1e-5 < error_of(engine) < 2e-3


def test_a_constraint_that_cannot_be_met():
    s = two_products("sim")
    s.network[0].precision = trt.float16
    assert precisions(s.build()) == ["fp32"]
    assert any("FP16 is not set" in text for severity, text in s.logger.messages if severity == trt.Logger.WARNING)
    s.config.set_flag(trt.BuilderFlag.OBEY_PRECISION_CONSTRAINTS)
    with pytest.raises(Error, match=r"'first' should run in DataType\.HALF"):
        s.build()
    s.network[0].set_output_type(0, trt.int32)
    with pytest.raises(Error, match=r"'first' cannot give DataType\.INT32"):
        s.build()
    typed = Script(flags=1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED)).parse(dense()).profile(x=BATCHES)
    typed.network[0].precision = trt.float32
    with pytest.raises(Error, match="strongly typed"):
        typed.build()


def calibrator(base, device, batches, cache=None):
    class Batches(base):
        def __init__(self):
            base.__init__(self)
            self.left, self.cache = list(batches), cache
            self.buffer = (DeviceBuffer if device == "cuda" else HostBuffer)(
                np.zeros(np.shape(batches)[1:], np.float32)
            )

        def get_batch(self, names):
            assert names == ["x"]
            if not self.left:
                return None
            self.buffer.write(self.left.pop(0))
            return [self.buffer.address]

        def read_calibration_cache(self):
            return self.cache

        def write_calibration_cache(self, cache):
            self.cache = bytes(cache)

    return Batches()


def int8(device, base=trt.IInt8MinMaxCalibrator, batches=(), cache=None):
    s = two_products(device)
    s.config.set_flag(trt.BuilderFlag.INT8)
    s.config.int8_calibrator = base and calibrator(base, device, batches, cache)
    return s


def ranges_in(cache):
    lines = (line.rpartition(": ") for line in cache.decode().splitlines()[1:])
    return {name: 127 * struct.unpack(">f", bytes.fromhex(bits))[0] for name, _, bits in lines}


def test_min_max_sees_every_batch_and_its_cache_rebuilds_the_same_engine(device_name):
    batches = [normal(4, 64) / 9, X, normal(4, 64, seed=1) / 9]
    s = int8(device_name, batches=batches)
    engine, cache = s.build(), s.config.int8_calibrator.cache
    assert cache.startswith(b"TRT-100000-MinMaxCalibration\n") and precisions(engine) == ["int8", "int8"]
    assert ranges_in(cache) == pytest.approx({"x": abs(X).max(), "r": dense_answer(X).max()}, rel=0.02)
    assert error_of(engine) < 0.03
    again = int8(device_name, cache=b"\xef\xbb\xbf" + cache.replace(b"\n", b"\r\n\r\n")).build()
    assert_array_equal(*(infer(each.create_execution_context(), x=X)["y"] for each in (engine, again)))


def test_an_entropy_calibrator_clips_below_the_peak_on_batches_of_the_calibration_profile():
    batches = np.random.default_rng(0).laplace(size=(2, 4000, 64)).astype(np.float32)
    s = int8("sim", trt.IInt8EntropyCalibrator2, batches)
    profile = s.builder.create_optimization_profile()
    profile.set_shape("x", *[(4000, 64)] * 3)
    s.config.set_calibration_profile(profile)
    s.build()
    assert 6 < ranges_in(s.config.int8_calibrator.cache)["x"] < 0.95 * abs(batches).max()


def test_a_dynamic_range_wins_over_the_calibrator_and_needs_none(device_name):
    clipped = dense_answer(X.clip(-1, 1)) @ V
    for base, expected in ((trt.IInt8MinMaxCalibrator, ["int8", "int8"]), (None, ["int8", "fp16"])):
        s = int8(device_name, base, [X])
        assert s.network.get_input(0).set_dynamic_range(-1, 0.5)
        engine = s.build()
        assert precisions(engine) == expected
        assert_allclose(infer(engine.create_execution_context(), x=X)["y"], clipped, atol=0.03)


def test_the_cpu_calibrates_on_batches_and_stays_wide_with_only_ranges():
    assert 1e-4 < error_of(int8("cpu", batches=[X]).build()) < 0.05
    s = int8("cpu", cache=b"TRT-8601-EntropyCalibration2\nx: 3c010a14\n")
    assert error_of(s.build()) < 1e-6 and any("is float32" in text for _, text in s.logger.messages)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"base": None}, "set config.int8_calibrator"),
        ({}, "no cache and no batch"),
        ({"cache": b"x: 3c010a14"}, "does not start with"),
        ({"cache": b"TRT-1-MinMaxCalibration\nx = 1"}, "Line 2"),
        ({"cache": b"TRT-1-MinMaxCalibration\nimages: 3c010a14"}, "names no tensor of this network"),
        ({"cache": "TRT-1-MinMaxCalibration".encode("utf-16")}, "UTF-8"),
    ],
)
def test_int8_without_usable_ranges_is_refused(settings, message):
    with pytest.raises(Error, match=message):
        int8("sim", **settings).build()
