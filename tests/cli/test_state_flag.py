import numpy as np
import onnx
import pytest

import hotroute
from hotroute.ep import save_context_model
from tests.runtime import decoders


def test_a_model_with_state_is_tuned_run_timed_and_not_served(cli):
    onnx.save((case := decoders.grouped()).model, "decoder.onnx")
    np.savez("in.npz", **(feed := decoders.feed(case, 3, 1) | decoders.caches(case, 3)))
    flags = "--state", "past.*=present.*", "--device", "cpu", "--inputs", "in.npz"
    assert cli("tune", "decoder.onnx", *flags, "--trials", 1, "-o", "decoder.plan").status == 0
    assert hotroute.load("decoder.plan").describe()["state"] == {"past.0k": "present.0k", "past.0v": "present.0v"}
    assert cli("run", "decoder.plan", "--inputs", "in.npz", "-o", "out.npz").status == 0
    for name, expected in case.expected(feed).items():
        np.testing.assert_allclose(np.load("out.npz")[name], expected, atol=1e-4)
    assert cli("bench", "decoder.plan", "--inputs", "in.npz", "--duration", 0, "--json").json["median_ms"] > 0
    assert "keeps state" in cli("repository", "decoder.plan", "-o", "models").refusal
    with pytest.raises(hotroute.Error, match="keeps state"):
        save_context_model(hotroute.load("decoder.plan"), "context.onnx")
    assert "INPUT=OUTPUT" in cli("build", "decoder.onnx", "--state", "past", "-o", "other.plan").refusal
