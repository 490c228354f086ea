"""`tune` on real models and real engines."""

import numpy as np
import onnx
import pytest

import hotroute
from hotroute.core.options import BuildOptions
from hotroute.model import Model
from hotroute.plan.file import read_plan
from hotroute.tuning.engine.model import TunedModel
from hotroute.tuning.engine.tune import build_trial, dry_run

RANDOM = np.random.default_rng(0)
WEIGHT = RANDOM.standard_normal((32, 48), np.float32)
SAMPLES = [{"x": RANDOM.standard_normal((rows, 32), np.float32)} for rows in (9, 1, 4)]


def model(body="y = MatMul(x, w)", weight=WEIGHT):
    text = f'<ir_version: 9, opset_import: ["": 17]> g (float[n, 32] x) => (float[n, 48] y) {{ {body} }}'
    proto = onnx.parser.parse_model(text)
    proto.graph.initializer.append(onnx.numpy_helper.from_array(weight, "w"))
    return proto


def test_a_lambda_gates_samples_of_differing_shapes_and_the_engine_outlives_the_sweep(tmp_path):
    onnx.save(model(), tmp_path / "m.onnx")
    result = hotroute.tune(
        tmp_path / "m.onnx",
        SAMPLES,
        device="cpu",
        metric=lambda outputs, reference: np.abs(outputs["y"] - reference["y"]).max(),
        threshold=1e-3,
        space="-precision=[fp32|int8] -threads=1",
        journal=tmp_path / "j.jsonl",
    )
    assert [trial.status for trial in result.trials] == ["ok", "inaccurate"]
    assert (result.route, result.speedup, result.warnings) == ("-precision=fp32 -threads=1", 1, ())
    result.engine.save(tmp_path / "m.plan")
    for engine in (result.engine, hotroute.load(tmp_path / "m.plan")):
        np.testing.assert_allclose(engine.run(SAMPLES[0])["y"], SAMPLES[0]["x"] @ WEIGHT, atol=1e-4)


def test_a_point_of_the_frontier_is_built_as_it_was_tried(tmp_path):
    space, journal = "-precision=[fp32|int8] -ranges=static -threads=1", tmp_path / "j.jsonl"
    result = hotroute.tune(model(), SAMPLES, device="cpu", threshold=1e-9, space=space, journal=journal)
    assert result.baseline.name == "ONNX Runtime's default" and result.trials[1].status == "inaccurate"
    result.engine_of(1).save(tmp_path / "lossy.plan")
    for engine in (hotroute.load(tmp_path / "lossy.plan"), build_trial(journal, 1, model(), SAMPLES, "cpu")[1]):
        assert engine.describe()["fingerprint"] == result.trials[1].fingerprint
    with pytest.raises(hotroute.Error, match="differs in its weights"):
        build_trial(journal, 1, model(weight=-WEIGHT), SAMPLES, "cpu")


@pytest.mark.parametrize("device", ["cpu", "sim"])
def test_a_trial_that_passed_keeps_the_gate_and_a_refit_is_held_to_it(tmp_path, device):
    proto, journal = model("y = MatMul(x, w) z = Relu(x)"), tmp_path / "j.jsonl"
    proto.graph.output.append(onnx.helper.make_tensor_value_info("z", onnx.TensorProto.FLOAT, ["n", 32]))
    built = {"device": device, "io": "fp16", "profile": {"x": [(1, 32), (4, 32), (9, 32)]}, "refittable": True}
    space = "-threads=[1|2]" if device == "cpu" else "-precision=[fp32|tf32]"
    gate = {"metric": "lInf", "threshold": 0.1, "ignore_outputs": "z"}
    result = hotroute.tune(proto, SAMPLES, space=space, journal=journal, **built, **gate)
    other = next(trial for trial in result.trials if trial.route != result.route)
    for engine in (result.engine_of(other), build_trial(journal, other.index, proto, SAMPLES, **built)[1]):
        engine.save(tmp_path / "other.plan")
        recorded = read_plan(tmp_path / "other.plan").settings["gate"]
        assert recorded == {"metric": "lInf", "threshold": 0.1, "ignored": ["z"]}
        hotroute.refit(engine, {"w": -WEIGHT}, SAMPLES)
        with pytest.raises(hotroute.Error, match="fails the gate that the plan was tuned under"):
            hotroute.refit(engine, {"w": 1000 * WEIGHT}, SAMPLES)


def test_without_samples_some_are_generated_with_a_warning(caplog):
    result = hotroute.tune(model().SerializeToString(), device="cpu", io="fp16", precision="fp32", trials=1)
    assert "No sample inputs" in caplog.text and "No profile covers" in caplog.text
    assert 0 < result.loss < 1e-6
    assert result.engine.run({"x": np.ones((2, 32), np.float16)})["y"].dtype == np.float16


def test_the_gpu_compiler_is_tried_at_fp16_first(device_name):
    pytest.importorskip("triton")
    result = hotroute.tune(model(), SAMPLES[2], device=device_name, trials=2, budget=None)
    assert [(trial.route, trial.status) for trial in result.trials] == [
        ("-precision=fp32", "ok"),
        ("-precision=fp16", "ok"),
    ]
    assert result.trials[0].loss < result.trials[1].loss < 1e-6
    np.testing.assert_allclose(result.engine.run(SAMPLES[2])["y"], SAMPLES[2]["x"] @ WEIGHT, atol=0.03)


def test_given_references_take_the_place_of_onnx_runtime():
    references = [{"y": 1.1 * feed["x"] @ WEIGHT} for feed in SAMPLES]
    with pytest.raises(hotroute.Error, match=r"No route passed.*output 'y'"):
        hotroute.tune(model(), SAMPLES, device="cpu", references=references, trials=1)
    with pytest.raises(hotroute.Error, match="1 references for 3"):
        hotroute.tune(model(), SAMPLES, device="cpu", references=references[:1])


def test_a_random_model_is_refused():
    with pytest.raises(hotroute.Error, match="different answers"):
        hotroute.tune(model("p = MatMul(x, w) y = RandomNormalLike(p)"), SAMPLES, device="cpu")


def test_a_refusal_in_the_worker_reaches_the_caller_as_it_is():
    with pytest.raises(hotroute.Error, match=r"^The model has no input 'z'.*\(sample 1\)"):
        hotroute.tune(model(), [SAMPLES[0], {"z": SAMPLES[0]["x"]}], device="cpu")


def subject(proto=None, samples=SAMPLES, **options):
    return TunedModel(Model.open(proto or model()), BuildOptions("cpu", inputs=tuple(samples), **options))


def test_each_fingerprint_follows_its_own_cause():
    def changed(other):
        return {name for name, value in other.fingerprints().items() if value != subject().fingerprints()[name]}

    assert changed(subject()) == set()
    assert changed(subject(model(weight=WEIGHT + 1))) == {"weights"}
    assert changed(subject(model("p = MatMul(x, w) y = Relu(p)"))) == {"model"}
    assert changed(subject(samples=SAMPLES[:2])) == {"inputs"}


def test_the_sample_timed_is_the_typical_one():
    assert len(subject().timed["x"]) == 4
    assert len(subject(profile={"x": ((1, 32), (8, 32), (16, 32))}).timed["x"]) == 9


def test_a_dry_run_reads_a_route_file(tmp_path):
    (path := tmp_path / "routes.txt").write_text("-spin=[on|off]\n-threads=1\n")
    assert list(dry_run(model(), device="cpu", space=path)) == ["-spin=on -threads=1", "-spin=off -threads=1"]
    assert "-precision=int8" in dry_run(model(), SAMPLES, device="cpu")


def test_a_full_sweep_past_the_limit_is_refused_before_any_trial(tmp_path):
    rules = "|".join(f"n{number}:fp32" for number in range(4000))
    space = f"-threads=[{'|'.join(map(str, range(4000)))}] -precision.layers=[{rules}]"
    with pytest.raises(hotroute.Error, match="10,000,000 combinations"):
        hotroute.tune(model(), SAMPLES, "cpu", space=space, search="full", journal=tmp_path / "journal")
    assert not (tmp_path / "journal").exists()


def test_a_report_never_replaces_the_journal(tmp_path):
    with pytest.raises(hotroute.Error, match="would replace the journal"):
        hotroute.tune(model(), SAMPLES, device="cpu", journal=tmp_path / "q.html", report=f"{tmp_path}/./q.html")
