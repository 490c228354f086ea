"""Files as the first release wrote them. They are never regenerated: a later format gets a folder of its own."""

from contextlib import suppress
from pathlib import Path

import numpy as np
import onnx
import pytest

import hotroute
from hotroute.compiler.autotune.timing_cache import TimingCache
from hotroute.model import Model
from hotroute.model.refitting import values_of
from hotroute.plan.file import read_plan
from hotroute.runtime.describe import describe_plan
from hotroute.tuning.journal import Journal, read_journal, read_trials

FOLDER = Path(__file__).with_name("v1")
X = np.random.default_rng(1).standard_normal((70, 512)).astype(np.float16)
TACTICS = {
    "kernels": ["64x16x64 w4 s3 tma split 4", "64x16x16 w4 s2 tma"],
    "library": ["cublaslt", "2 per thread", "cublaslt"],
    "int8": ["2 per thread", "16x16x256 w4 s3", "16x16x16 w4 s1 resident"],
    "islands": ["16x16x32 w4 s3 split 8"],
    "cpu": [],
}


def assert_right(name, device):
    model = Model.from_source(read_plan(FOLDER / f"{name}.plan").source)
    small = {
        t.name: onnx.numpy_helper.to_array(t) for t in model.proto.graph.initializer if t.name not in model.weights
    }
    product = X.astype(np.float64) @ model.weights["u"]
    expected = -product if name == "islands" else np.tanh(product) @ small["v"] + small["bias"]
    y = hotroute.load(FOLDER / f"{name}.plan", device).run({"x": X})["y"]
    np.testing.assert_allclose(y, expected, atol=0.08 if name == "int8" else 5e-3)


@pytest.mark.parametrize("name", TACTICS)
def test_a_plan_opens_whole_and_its_model_runs(name):
    plan = read_plan(FOLDER / f"{name}.plan", thorough=True)
    assert [step["tactic"] for step in describe_plan(plan)["steps"]] == TACTICS[name]
    assert_right(name, "cpu")
    if plan.device == "cuda":
        assert_right(name, "sim")


def test_an_int8_plan_takes_new_weights_and_keeps_one_scale_for_each_input():
    weights = values_of(Model.from_source(read_plan(FOLDER / "int8.plan").source))
    hotroute.refit(engine := hotroute.load(FOLDER / "int8.plan", "sim"), {"u": -weights["u"]}, {"x": X})
    assert [step["kind"] for step in engine.describe()["steps"]] == ["pointwise", "matmul", "matmul"]
    expected = np.tanh(X.astype(np.float64) @ -weights["u"]) @ weights["v"] + weights["bias"]
    np.testing.assert_allclose(engine.run({"x": X})["y"], expected, atol=0.08)


@pytest.mark.parametrize("path", [FOLDER / "kernels.plan", FOLDER.with_name("v2") / "int8.plan"], ids=["v1", "v2"])
def test_only_kernels_without_checks_are_warned_of(path, caplog):
    with suppress(hotroute.Error):  # There may be no GPU.
        hotroute.load(path, "cuda")
    assert ("run `hotroute rebuild`" in caplog.text) == (path.parent == FOLDER)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["kernels", "library", "int8", "islands"])
def test_a_plans_own_kernels_run(name):
    from hotroute.runtime.cuda.probe import gpus

    if gpus()[0].capability != 90:
        pytest.skip("these plans are for sm_90")
    assert_right(name, "cuda")


@pytest.mark.parametrize("device", ["cpu", "sim", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_stripped_plan_opens_whole_and_takes_its_weights(device):
    """It has the model of kernels.plan. A later compiler may need to build it again for a GPU."""
    path, weights = FOLDER / "stripped.plan", values_of(Model.from_source(read_plan(FOLDER / "kernels.plan").source))
    plan = read_plan(path, thorough=True)
    assert plan.stripped and plan.binaries and len(plan.recipes[0].weights) == 3
    if device == "cuda":
        engine = hotroute.rebuild(path, device, route="-tactic.budget=0", weights=weights)
    else:
        hotroute.refit(engine := hotroute.load(path, device), weights)
    expected = np.tanh(X.astype(np.float64) @ weights["u"]) @ weights["v"] + weights["bias"]
    np.testing.assert_allclose(engine.run({"x": X})["y"], expected, atol=5e-3)


def test_a_journal_opens_whole():
    routes = [trial.route for trial in read_trials(FOLDER / "journal.jsonl") if trial.ok]
    assert routes[-4:] == [f"-threads={threads} -spin={spin}" for threads in (1, 2) for spin in ("on", "off")]


def test_a_journal_is_resumed_with_its_trials_kept_but_not_trusted(tmp_path):
    (path := tmp_path / "journal.jsonl").write_bytes(content := (FOLDER / "journal.jsonl").read_bytes())
    old = read_journal(path)
    with Journal(path, {**old.fingerprints, "hotroute": "9.0"}) as journal:
        assert (journal.trials, journal.outdated) == ((), old.trials) and len(old.trials) == 5
    assert path.read_bytes().startswith(content)


def test_a_timing_cache_opens_whole():
    assert TimingCache(FOLDER / "timings.jsonl").get("0123456789abcdef" * 2)["us"] == 3.75
