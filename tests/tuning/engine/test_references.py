"""References that name only some outputs leave none of the others unchecked."""

import numpy as np
import onnx
import pytest

import hotroute
from hotroute.core.options import BuildOptions
from hotroute.model import Model
from hotroute.tuning.engine import model as tuned

RANDOM = np.random.default_rng(0)
A, B, NUDGE = (RANDOM.standard_normal((32, 32), np.float32) / 6 for _ in range(3))
C = B + NUDGE / 100
SAMPLES = [{"x": RANDOM.standard_normal((8, 32), np.float32)} for _ in range(3)]
ONLY_Y = [{"y": feed["x"] @ A} for feed in SAMPLES]
INT8 = "-precision=int8 -threads=1"


def two_heads(z="p = MatMul(x, b) q = MatMul(x, c) z = Sub(p, q)", c=C):
    """8 bits suit y. They ruin z, a small difference of large products."""
    text = f"g (float[8, 32] x) => (float[8, 32] y, float[8, 32] z) {{ y = MatMul(x, a) {z} }}"
    proto = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": 17]> {text}')
    proto.graph.initializer.extend(onnx.numpy_helper.from_array(v, k) for k, v in {"a": A, "b": B, "c": c}.items())
    return proto


def tune(proto=None, space="-precision=[fp32|int8] -threads=1", **arguments):
    return hotroute.tune(proto or two_heads(), SAMPLES, "cpu", space=space, **arguments)


def worst_of_y(outputs, reference):
    return np.abs(outputs["y"] - reference["y"]).max()


@pytest.mark.parametrize("gate", [{}, {"metric": "lInf", "threshold": 0.5}, {"metric": worst_of_y, "threshold": 0.5}])
def test_an_output_with_no_reference_is_held_to_onnx_runtime(gate, tmp_path):
    result = tune(references=ONLY_Y, save_all=tmp_path / "all", **gate)
    assert [trial.status for trial in result.trials] == ["ok", "inaccurate"] and "'z'" in result.trials[1].message
    x = SAMPLES[0]["x"]
    np.testing.assert_allclose(result.engine.run({"x": x})["z"], x.astype(float) @ (B - C), atol=1e-5)
    verdicts = [hotroute.check(tmp_path / f"all.iter{n}", SAMPLES, metric=gate.get("metric")) for n in (0, 1)]
    assert [each.passed for each in verdicts] == [True, False] and "'z'" in verdicts[1].complaint


def test_a_function_is_shown_only_the_references_that_were_given():
    shown = set()

    def spy(outputs, reference):
        shown.update(reference)
        return worst_of_y(outputs, reference)

    tune(references=ONLY_Y, metric=spy, threshold=0.5, trials=1)
    assert shown == {"y"}


@pytest.mark.parametrize("references", [None, ONLY_Y])
def test_an_output_is_ignored_by_name_and_the_plan_remembers_it(references, tmp_path):
    result = tune(space=INT8, references=references, ignore_outputs=["z*"], threshold=2e-3)
    assert (result.route, list(result.trials[0].losses)) == (INT8, ["y"])
    result.engine.save(tmp_path / "m.plan")
    for metric in (None, "relative"):
        checked = hotroute.check(tmp_path / "m.plan", SAMPLES, metric=metric)
        assert (checked.passed, checked.threshold, list(checked.losses)) == (True, 2e-3, ["y"])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"ignore_outputs": "w"}, "no output 'w'"),
        ({"ignore_outputs": ["*"]}, "Every output is ignored"),
        ({"ignore_outputs": ["y"], "references": ONLY_Y}, "'y' has a reference"),
        ({"ignore_outputs": 3}, "must be a list of names"),
        ({"proto": two_heads("z = RandomNormalLike(x)"), "references": ONLY_Y}, "different answers.*ignore_outputs"),
    ],
)
def test_refusals(arguments, message):
    with pytest.raises(hotroute.Error, match=message):
        tune(**arguments)


def test_what_onnx_runtime_cannot_vouch_for_is_named(monkeypatch):
    def refuse(model):
        raise hotroute.Error("no such operator")

    monkeypatch.setattr(tuned, "reference", refuse)
    model = tuned.TunedModel(Model.open(two_heads()), BuildOptions("cpu", inputs=SAMPLES), tuple(ONLY_Y))
    references = model.references(10, amplified=False)
    assert not references.others and "'z'" in references.warnings[0] and "no such operator" in references.warnings[0]
