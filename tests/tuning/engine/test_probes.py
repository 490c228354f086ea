"""A default pick must hold beyond its samples. The sweeps here are of real models, with faults put into a route."""

import logging
import math
from functools import partialmethod

import ml_dtypes
import numpy as np
import onnx
import pytest

import hotroute
from hotroute.core.knobs import Route
from hotroute.core.options import BuildOptions
from hotroute.cpu.compiler import CpuCompiler
from hotroute.model import Model
from hotroute.tuning.engine import probes
from hotroute.tuning.engine.model import TunedModel
from hotroute.tuning.engine.subject import EngineSubject
from hotroute.tuning.engine.tune import dry_run
from hotroute.tuning.engine.worker import EngineWorker
from tests.tuning.engine.fakes import InProcess

RANDOM = np.random.default_rng(0)
WEIGHT = RANDOM.standard_normal((8, 16), np.float32)
RATES = (1e-2 ** (np.arange(16) / 16)).astype(np.float32)
SAMPLES = [{"x": RANDOM.standard_normal((rows, 8), np.float32)} for rows in (40, 96)]


def parsed(signature, body, **weights):
    proto = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": 18]> g {signature} {{ {body} }}')
    proto.graph.initializer.extend(onnx.numpy_helper.from_array(np.asarray(w), name) for name, w in weights.items())
    return proto


LINEAR = parsed("(float[n, 8] x) => (float[n, 16] y)", "y = MatMul(x, w)", w=WEIGHT)
POSITIONS = parsed(
    "(float[n, 8] x) => (float[n, 16] y)",
    """s = Shape(x) n = Gather(s, zero) p = Range(zero, n, one) f = Cast<to=1>(p) c = Unsqueeze(f, axis)
    angle = Mul(c, rates) wave = Sin(angle) h = MatMul(x, w) y = Add(h, wave)""",
    **{"w": WEIGHT, "rates": RATES, "zero": 0, "one": 1, "axis": [1]},
)
TEXT = parsed(
    "(int64[b, s] ids, int64[b, s] mask, int64[b, s] places) => (float[b, s, 16] y)",
    "e = Gather(words, ids) p = Gather(table, places) y = Add(e, p)",
    words=WEIGHT,
    table=RANDOM.standard_normal((300, 16), np.float32),
)


@pytest.fixture
def force(monkeypatch):
    """Offers a precision whose engine computes `answer(x)`, ten times as fast, whatever this processor has."""
    monkeypatch.setattr(EngineSubject, "__init__", partialmethod(EngineSubject.__init__, start_worker=InProcess))
    build = CpuCompiler.build

    def force(precision, answer):
        class Context:
            def run(self, feed):
                return {"y": answer(feed["x"])}

            def time(self, runs):
                return 1e-5

        def forced(self, route, progress=None):
            engine = build(self, Route(), progress)
            if route.settings.get("precision") == precision:
                described = {**engine.describe(), "fingerprint": precision}
                engine.context, engine.describe = Context, lambda: described
            return engine

        monkeypatch.setattr(CpuCompiler, "build", forced)
        monkeypatch.setattr(CpuCompiler, "space", lambda self, base: {"precision": ("fp32", precision)})

    return force


def with_positions_in(dtype):
    return lambda x: x @ WEIGHT + np.sin(np.arange(len(x)).astype(dtype).astype(np.float32)[:, None] * RATES)


@pytest.mark.parametrize("metric", [None, "cos", lambda outputs, reference: 0.0])
@pytest.mark.parametrize("profile", [None, {"x": ((1, 8), (64, 8), (1000, 8))}])
def test_positions_that_bf16_rounds_are_found_past_the_samples(force, metric, profile):
    force("bf16", with_positions_in(ml_dtypes.bfloat16))
    result = hotroute.tune(POSITIONS, SAMPLES, "cpu", profile=profile, metric=metric)
    assert result.route == "-precision=fp32" and result.trials[1].status == "inaccurate"
    assert ("[1000, 8]" if profile else "'x' of shape") in result.trials[1].message


def test_a_route_that_holds_to_the_end_of_its_profile_wins(force):
    force("bf16", with_positions_in(ml_dtypes.bfloat16))
    result = hotroute.tune(POSITIONS, SAMPLES, "cpu", profile={"x": ((1, 8), (64, 8), (256, 8))})
    assert (result.route, result.warnings) == ("-precision=bf16", ())


def test_a_route_that_is_wrong_at_the_least_shape_fails(force):
    force("bf16", lambda x: x @ WEIGHT * (len(x) > 1))
    result = hotroute.tune(LINEAR, SAMPLES, "cpu", profile={"x": ((1, 8), (64, 8), (96, 8))})
    assert result.route == "-precision=fp32" and "[1, 8]" in result.trials[1].message


def test_a_route_that_raises_at_the_end_of_its_profile_fails(force):
    def overflowing(x):
        if len(x) > 100:
            raise hotroute.Error("a value overflowed")
        return x @ WEIGHT

    force("bf16", overflowing)
    trial = hotroute.tune(LINEAR, SAMPLES, "cpu", profile={"x": ((1, 8), (64, 8), (128, 8))}).trials[1]
    assert (trial.status, trial.message) == ("inaccurate", "it refused 'x' of shape [128, 8]: a value overflowed")


def clipping(x):
    return np.clip(x, -5, 5) @ WEIGHT


def noticing(limit):
    def answer(x):
        if np.abs(x).max() > limit:
            raise hotroute.Error("x is outside its calibrated range")
        return clipping(x)

    return answer


@pytest.mark.parametrize(
    ("answer", "complaint"),
    [
        (clipping, "4 times the samples' range"),
        (noticing(5), ""),
        (noticing(10), "on inputs 2.8 times the samples' range"),
        (lambda x: np.rint(x * 30) / 30 @ WEIGHT, ""),
        (lambda x: x @ WEIGHT, ""),
        (noticing(1), "refused sample 0: x is outside"),
    ],
)
def test_fixed_ranges_are_picked_only_if_they_notice_louder_inputs(force, answer, complaint):
    force("int8", answer)
    result = hotroute.tune(LINEAR, SAMPLES, "cpu")
    assert result.route == ("-precision=fp32" if complaint else "-precision=int8")
    assert result.trials[1].status == ("inaccurate" if complaint else "ok") and complaint in result.trials[1].message


def test_fixed_steps_are_not_picked_if_a_norm_magnifies_them_on_quiet_inputs(force):
    def answer(x):
        h = np.rint(x * 30) / np.float32(30) @ WEIGHT
        return h / np.linalg.norm(h, axis=1, keepdims=True)

    force("int8", answer)
    model = parsed("(float[n, 8] x) => (float[n, 16] y)", "h = MatMul(x, w) y = LpNormalization<axis=1>(h)", w=WEIGHT)
    result = hotroute.tune(model, SAMPLES, "cpu")
    assert result.route == "-precision=fp32" and "on inputs 0.062 times the samples' range" in result.trials[1].message


@pytest.mark.parametrize(("limit", "told"), [(5, []), (1, ["x is computed in float32"])])
def test_a_user_hears_of_an_engines_warnings_on_the_samples_alone(force, limit, told, monkeypatch):
    def answer(x):
        if np.abs(x).max() > limit:
            logging.getLogger("hotroute").warning("x is computed in float32")
        return x @ WEIGHT

    force("int8", answer)
    monkeypatch.setattr(logging.getLogger("hotroute"), "handlers", [])
    worker = EngineWorker(TunedModel(Model.open(LINEAR), BuildOptions("cpu", inputs=tuple(SAMPLES)), ()), print)
    worker.build("-precision=int8", math.inf)
    worker.run("-precision=int8")
    worker.probe("-precision=int8", [{"x": 4 * SAMPLES[0]["x"]}])
    assert worker.warnings() == told


def test_a_user_who_names_a_precision_may_have_it_clip(force):
    force("int8", clipping)
    assert hotroute.tune(LINEAR, SAMPLES, "cpu", precision="fp32,int8").route == "-precision=int8"


def test_nothing_under_16_bits_is_picked_on_generated_samples(force):
    force("int8", lambda x: x @ WEIGHT)
    assert [trial.route for trial in hotroute.tune(LINEAR, device="cpu").trials] == ["-precision=fp32"]
    assert list(dry_run(LINEAR, device="cpu")) == ["-precision=fp32"]


def references_of(proto, samples, given=(), **options):
    return TunedModel(Model.open(proto), BuildOptions(**options, inputs=tuple(samples)), given).references(100, False)


def sentences(padded_on_the_left=False):
    mask = np.array([[1] * 6, [1] * 3 + [0] * 3])[:, :: -1 if padded_on_the_left else 1]
    return [{"ids": RANDOM.integers(8, size=(2, 6)), "mask": mask, "places": np.tile(np.arange(6), (2, 1))}]


@pytest.mark.parametrize("device", ["cpu", "sim"])
def test_every_end_of_every_profile_is_made_from_valid_values(device):
    ranges = [((1, 1), (2, 6), (4, 300)), ((8, 2), (8, 2), (8, 2))]
    profile = [dict.fromkeys(("ids", "mask", "places"), each) for each in ranges]
    found = references_of(TEXT, samples := sentences(), device=device, profile=profile)
    feeds = {probe.feed["ids"].shape: probe.feed for probe in found.probes}
    assert list(feeds) == [(1, 1), (1, 300), (4, 1), (4, 300), (8, 2)] and not found.warnings
    np.testing.assert_array_equal(feeds[4, 300]["places"], np.tile(np.arange(300), (4, 1)))
    np.testing.assert_array_equal(feeds[4, 300]["ids"], np.tile(samples[0]["ids"], (2, 50)))


def test_a_sentence_is_cut_at_the_end_that_is_not_padding():
    profile = dict.fromkeys(("ids", "mask", "places"), ((2, 2), (2, 6), (2, 6)))
    (probe,) = references_of(TEXT, sentences(padded_on_the_left=True), device="cpu", profile=profile).probes
    assert probe.feed["mask"].all()


def test_an_axis_with_no_end_is_stretched_unless_it_is_a_batch():
    assert not references_of(LINEAR, SAMPLES, device="cpu").probes
    (probe,) = references_of(POSITIONS, SAMPLES, device="cpu").probes
    assert len(probe.feed["x"]) > 2048


def test_a_slow_reference_gets_as_near_to_the_end_as_time_allows_and_says_so(monkeypatch):
    now = [0.0]

    def reference(feed):
        now[0] += 1e-6 * len(feed["x"]) ** 2
        return {"y": feed["x"]}

    monkeypatch.setattr(probes.time, "perf_counter", lambda: now[0])
    model = TunedModel(
        Model.open(LINEAR), BuildOptions("cpu", profile={"x": ((1, 8), (8, 8), (2**16, 8))}, inputs=SAMPLES)
    )
    prober = probes.Prober(reference, probes.Run.of(reference, SAMPLES[1]), SAMPLES)
    found = prober.ends(model._accepted()[0], None, seconds=10)
    assert [len(probe.feed["x"]) for probe in found] == [1, 2048] and now[0] < 10
    assert "not checked on 'x' of shape [65536, 8]" in prober.warnings[0]


def test_given_references_are_extended_only_if_onnx_runtime_agrees_with_them():
    right = tuple({"y": with_positions_in(np.float32)(sample["x"])} for sample in SAMPLES)
    assert references_of(POSITIONS, SAMPLES, right, device="cpu").probes
    other = references_of(POSITIONS, SAMPLES, tuple({"y": -each["y"]} for each in right), device="cpu")
    assert not other.probes and "samples alone" in other.warnings[0]
