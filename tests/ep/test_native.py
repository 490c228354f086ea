"""EPContext models that run with no interpreter. `hotroute_python=none` makes a Python host take that path too."""

from pathlib import Path

import numpy as np
import onnxruntime
import pytest

from hotroute import ep
from hotroute.ep import provider
from tests.ep.sessions import FAILURE, dense, session_options
from tests.runtime.native.binding import assert_same_bits
from tests.runtime.native.models import BRANCHES, LOOKUP, RESIZING, built

pytestmark = pytest.mark.gpu
EACH_PROVIDER = pytest.mark.parametrize("gpu", [None, 0], ids=["host", "gpu_memory"])


@pytest.fixture(autouse=True)
def no_python_provider(monkeypatch):
    monkeypatch.delattr(provider, "Provider")


def opened(model="m.onnx", gpu=None, **options):
    settings = session_options(gpu=gpu, hotroute_python="none", **options)
    session = onnxruntime.InferenceSession(model, settings, enable_fallback=False)
    return lambda feed: {x.name: y for x, y in zip(session.get_outputs(), session.run(None, feed), strict=True)}


@EACH_PROVIDER
@pytest.mark.parametrize(("case", "embed"), [(BRANCHES, False), (RESIZING, True)], ids=["shapes", "values"])
def test_it_gives_pythons_bits(case, embed, gpu):
    ep.save_context_model(python := built(case), "m.onnx", embed, source=False)
    run = opened(gpu=gpu)
    for feed in [*case.feeds[:2], case.feeds[0], case.feeds[-1]]:
        assert_same_bits(run(feed), python.run(feed))


@EACH_PROVIDER
def test_a_fault_fails_its_own_run(gpu):
    ep.save_context_model(python := built(LOOKUP), "m.onnx")
    run, feed = opened(gpu=gpu), LOOKUP.feeds[0]
    with pytest.raises(FAILURE, match="index is out of range"):
        run(feed | {"ids": np.array([0, 0, 10])})
    assert_same_bits(run(feed), python.run(feed))


def test_what_needs_python_says_why():
    with pytest.raises(FAILURE, match="not one EPContext node"):
        opened(dense().SerializeToString())
    ep.save_context_model(built(LOOKUP), "m.onnx")
    with pytest.raises(FAILURE, match="option trt_fp16_enable"):
        opened(trt_fp16_enable=1)
    built(BRANCHES).save(next(Path().glob("m_*.plan")))
    with pytest.raises(FAILURE, match="not the plan that the model was written with"):
        opened()
