"""`SessionOptions.add_initializer`, against float64 NumPy."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import onnxruntime
import pytest

from tests.ep.sessions import FAILURE, GPU_MEMORY, dense, session, what_ran
from tests.model.text import normal

X, W = normal(3, 32), normal(32, 48, seed=7)
OWN_W, B = map(onnx.numpy_helper.to_array, dense().graph.initializer)
VALUES = []
"""A value must outlive its sessions."""


def giving(**arrays):
    def adjust(options):
        for name, array in arrays.items():
            VALUES.append(onnxruntime.OrtValue.ortvalue_from_numpy(array))
            options.add_initializer(name, VALUES[-1])

    return adjust


def expected(w, x=X):
    return np.maximum(x.astype(np.float64) @ w + B, 0)


@pytest.mark.parametrize("device", ["cpu", "sim", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_given_weight_runs_and_the_others_stay(device):
    ours = session(dense(), device, adjust=giving(w=W))
    feeds = [X * scale for scale in (1, 2, 3, 4)]
    with ThreadPoolExecutor(4) as threads:
        results = list(threads.map(lambda x: ours.run(None, {"x": x})[0], feeds))
    for x, y in zip(feeds, results, strict=True):
        np.testing.assert_allclose(y, expected(W, x), atol=1e-4)
    assert what_ran(ours) == (1, [])


@pytest.mark.parametrize("device", ["cpu", "sim"])
def test_a_weight_that_is_also_an_input_follows_its_value(device):
    model = dense()
    model.graph.input.append(onnx.helper.make_tensor_value_info("w", onnx.TensorProto.FLOAT, W.shape))
    ours = session(model, device, adjust=giving(w=W.copy()))
    for w in W, -W:
        VALUES[-1].update_inplace(w)
        np.testing.assert_allclose(ours.run(None, {"x": X})[0], expected(w), atol=1e-4)
    assert what_ran(ours) == (1, [])


def test_sessions_with_other_weights_share_no_cached_engine():
    for w, adjust in (OWN_W, None), (W, giving(w=W)), (OWN_W, giving(unused=W)):
        ours = session(dense(), "cpu", adjust=adjust, trt_engine_cache_enable=1)
        np.testing.assert_allclose(ours.run(None, {"x": X})[0], expected(w), atol=1e-4)


@pytest.mark.parametrize("wrong", [W.astype(np.float16), W[:16]], ids=["type", "shape"])
def test_a_value_of_another_form_is_refused(wrong):
    with pytest.raises(FAILURE, match=r"add_initializer gives 'w' as .* the model's float\[32, 48\]"):
        session(dense(), "cpu", adjust=giving(w=wrong)).run(None, {"x": X})


def test_no_context_model_is_written_with_the_files_weights():
    with pytest.raises(FAILURE, match=r"add_initializer replaces 'w'.*EPContext"):
        session(dense(), "cpu", {"ep.context_enable": 1, "ep.context_file_path": "m.onnx"}, giving(w=W))


@pytest.mark.gpu
def test_the_provider_with_tensors_on_the_gpu_refuses():
    with pytest.raises(FAILURE, match=r"add_initializer replaces 'w'.*use HotrouteExecutionProvider"):
        session(dense(), GPU_MEMORY, adjust=giving(w=W))
