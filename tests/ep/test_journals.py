"""A session takes from a journal only an engine that passed the gate."""

import math
import struct
from pathlib import Path

import numpy as np
import onnx
import pytest

import hotroute
from hotroute.core.options import BuildOptions
from hotroute.model.ort.proof import Proof, Unproved
from hotroute.tuning.engine.model import TunedModel
from hotroute.tuning.engine.worker import EngineWorker
from hotroute.tuning.journal import Journal, read_journal
from hotroute.tuning.trial import Status, Trial
from tests.ep.sessions import FAILURE, session
from tests.model.text import model, normal

UNITS = np.where(np.arange(32) < 2, 300, 1).astype(np.float32)
W = normal(32, 48) / UNITS[:, None]
FEEDS = [{"x": (normal(16, 32, seed=seed) + 3) * UNITS} for seed in range(2)]
HUGE = [{"x": 1000 * feed["x"]} for feed in FEEDS]
INT8, FP16, FP32 = "-precision=int8", "-precision=fp16", "-precision=fp32"


def write_journal(device, routes, feeds, says=True):
    """The routes pass, the first fastest. Unless it `says`, a trial does not tell whether it rests on samples."""
    onnx.save(model("(float[16, 32] x) => (float[16, 48] y) { y = MatMul(x, w) }", w=W), "model.onnx")
    tuned = TunedModel("model.onnx", BuildOptions(device, inputs=feeds))
    worker = EngineWorker(tuned, lambda *report: None)
    with Journal("sweep.jsonl", tuned.fingerprints()) as journal:
        for index, route in enumerate(routes):
            details = worker.build(route, math.inf).details
            kept = {name: value for name, value in details.items() if says or name in ("route", "overrides")}
            config = dict(term[1:].split("=") for term in route.split())
            journal.append(Trial(index, config, Status.OK, 1.0 + index, details=kept))


def test_a_route_that_failed_in_the_final_is_passed_over():
    write_journal("cpu", ["-threads=2", "-threads=1"], FEEDS)
    with Journal("sweep.jsonl", read_journal("sweep.jsonl").fingerprints) as journal:
        journal.drop("-threads=2")
    assert "-threads=1" in taken("cpu")[1]


def taken(device, source="model.onnx", **options):
    """The session, and its engine's route."""
    ours = session(source, device, hotroute_journal="sweep.jsonl", trt_engine_cache_enable=1, **options)
    (plan,) = Path().glob("*.plan")
    return ours, hotroute.load(plan, device).describe()["route"]


@pytest.mark.parametrize("says", [True, False])
@pytest.mark.parametrize(("device", "route", "feeds"), [("cpu", INT8, FEEDS), ("sim", FP16, HUGE)])
def test_a_route_that_rests_on_samples_is_passed_over(device, route, feeds, says, caplog):
    write_journal(device, [route, FP32], feeds, says)
    ours, chosen = taken(device)
    wanted = feeds[1]["x"].astype(np.float64) @ W
    np.testing.assert_allclose(ours.run(None, feeds[1])[0], wanted, atol=1e-5 * wanted.std())
    assert chosen == FP32 and f"takes the slower '{FP32}'" in caplog.text


@pytest.mark.parametrize("from_memory", [True, False])
def test_a_journal_with_no_other_route_is_refused(from_memory):
    write_journal("cpu", [INT8], FEEDS)
    with pytest.raises(FAILURE, match="sample inputs, which a session does not have"):
        taken("cpu", onnx.load("model.onnx") if from_memory else "model.onnx")


@pytest.mark.parametrize(
    ("device", "route", "feeds", "says"),
    [("cpu", f"{INT8} -balance=off", FEEDS, True), ("sim", FP16, FEEDS, True), ("sim", FP16, (), False)],
)
def test_a_narrow_route_that_owes_nothing_to_samples_is_taken(device, route, feeds, says):
    write_journal(device, [route, FP32], feeds, says)
    assert taken(device)[1] == route


def test_a_narrow_route_of_another_kind_of_device_is_passed_over():
    write_journal("sim", ["-precision=bf16", FP32], FEEDS)
    assert taken("cpu")[1] == FP32


def test_a_table_stands_in_for_the_samples(caplog):
    write_journal("sim", [INT8, FP32], FEEDS)
    Path("table").write_text(f"TRT-8601-EntropyCalibration2\nx: {struct.pack('>f', 16).hex()}\n")
    assert taken("sim", trt_int8_calibration_table_name="table", trt_int8_use_native_calibration_table=1)[1] == INT8
    assert "nothing has checked its accuracy" in caplog.text


def test_the_optimizer_stays_at_the_level_that_the_samples_allowed(monkeypatch):
    def unless_optimized(proof, opener, *rest):
        if (opened := verified(proof, opener, *rest)) and next(levels) != "basic":
            raise Unproved("a sample differs")
        return opened

    verified, levels = Proof.verified, iter(["all", "extended", "basic"])
    with monkeypatch.context() as patch:
        patch.setattr(Proof, "verified", unless_optimized)
        write_journal("cpu", [FP32], FEEDS)
    assert taken("cpu")[1] == f"{FP32} -graph_opt=basic"
