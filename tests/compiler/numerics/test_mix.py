"""Which layers stay in fp16 under an 8-bit route."""

from itertools import combinations

import numpy as np
import pytest

import hotroute
from hotroute.compiler.numerics.layer_record import LayerRecord
from hotroute.compiler.numerics.mix import Effect, fastest_within
from hotroute.plan.file import read_plan, write_plan
from hotroute.runtime.deferred import plan_of
from tests.compiler.models import CASES, Case
from tests.compiler.numerics.test_precision import build, cosine_loss


def branches(weights=(1, 0.3, 0.01), widths=(32, 32, 32), tail="y = Identity(s)", opset=20):
    """Three layers whose own rounding errors are alike, and count for more or less in the output."""
    random, constants = np.random.default_rng(0), {"keep": np.arange(48) % 3 > 0}
    for name, weight, width in zip("abc", weights, widths, strict=True):
        constants |= {f"w{name}": random.normal(0, width**-0.5, (width, 32)), f"g{name}": np.array(weight, float)}
    inputs = ", ".join(f"float[48, {width}] x{name}" for name, width in zip("abc", widths, strict=True))
    layers = "  ".join(f"[{n}] p{n} = MatMul(x{n}, w{n})  q{n} = Mul(p{n}, g{n})" for n in "abc")
    feeds = [
        {f"x{n}": random.normal(size=(48, k)).astype("f") for n, k in zip("abc", widths, strict=True)} for _ in "12"
    ]
    constants = {name: x.astype("f") if x.dtype == float else x for name, x in constants.items()}
    text = f"({inputs}) => (float[n, 32] y) {{ {layers}  s = Sum(qa, qb, qc)  {tail} }}"
    return Case(text, constants, feeds, opset=opset)


def in_eight_bits(engine):
    steps = (step for step in engine.describe()["steps"] if step.get("precision") in ("fp8", "int8"))
    return "".join(sorted(name for step in steps for name in step["nodes"] if name in "abc"))


def effects_of(engine):
    (found,) = LayerRecord.from_json(plan_of(engine).settings["layers"]).effects.values()
    return found


@pytest.mark.parametrize(("weights", "left"), [((1, 0.3, 0.01), "bc"), ((0.01, 0.3, 1), "ab")])
def test_the_layer_that_matters_most_to_the_output_is_kept(weights, left, device_name):
    case = branches(weights)
    assert in_eight_bits(build(case, device_name, "int8", "-precision.keep=1", inputs=case.feeds)) == left


@pytest.mark.parametrize("most_scored", [1 << 22, 1 << 10])
def test_a_layer_that_alone_makes_a_quiet_part_of_the_output_is_kept(most_scored, monkeypatch):
    monkeypatch.setattr("hotroute.compiler.sensitivity._MOST_SCORED", most_scored)
    case = branches(tail="y = Concat<axis=0>(s, qc)")
    assert in_eight_bits(build(case, "sim", "int8", "-precision.keep=2", inputs=case.feeds)) == "b"


@pytest.mark.parametrize("precision", ["fp8", "int8"])
def test_a_layers_measured_loss_is_that_of_a_build_with_it_alone(precision, device_name):
    case = branches((1, 0.7, 0.5))
    for effect in effects_of(build(case, device_name, precision, "-precision.keep=1", inputs=case.feeds)):
        alone = build(case, device_name, "fp16", f"-precision.layers={effect.layers[0]}:{precision}", inputs=case.feeds)
        loss = max(cosine_loss(alone.run(feed), case.expected(feed)) for feed in case.feeds)
        assert effect.loss == pytest.approx(loss, rel=0.15)


def test_of_two_that_lose_alike_the_one_that_saves_less_is_kept():
    case = branches((1, 1, 0.01), widths=(256, 32, 32))
    assert in_eight_bits(build(case, "sim", "int8", "-precision.keep=1", inputs=case.feeds)) == "ac"


@pytest.mark.parametrize(("allowed", "left"), [(1e-3, "abc"), (1e-5, "bc"), (5e-7, "c")])
def test_a_mix_fits_the_loss_that_is_allowed(allowed, left, device_name):
    case = branches()
    engine = build(case, device_name, "int8", f"-precision.loss={allowed}", inputs=case.feeds)
    assert in_eight_bits(engine) == left
    assert cosine_loss(engine.run(case.feeds[1]), case.expected(case.feeds[1])) < allowed


def test_a_build_says_when_no_layer_can_be_spared(caplog):
    case = branches((1, 0.7, 0.5))
    engine = build(case, "sim", "int8", "-precision.loss=1e-7", inputs=case.feeds)
    assert in_eight_bits(engine) == "" and "no layer can be spared" in caplog.text
    assert "the least sensitive, 'c', alone loses" in engine.describe()["overrides"]["precision"]


@pytest.mark.parametrize("text", ["some", "-1", "nan"])
def test_a_loss_that_is_no_such_number_is_refused(text):
    with pytest.raises(hotroute.Error, match="give a loss"):
        build(branches(), "sim", "fp16", f"-precision.loss={text}")


@pytest.mark.parametrize("options", [{"tail": "y = Compress<axis=0>(s, keep)"}, {"opset": 7}])
def test_layers_are_measured_through_an_island_and_in_an_old_model(options):
    case = branches(**options)
    assert in_eight_bits(build(case, "sim", "int8", "-precision.keep=1", inputs=case.feeds)) == "bc"


def test_layers_that_run_as_one_are_kept_as_one():
    case = CASES["encoder"]
    engine = build(case, "sim", "int8", "-precision.keep=1", inputs=case.feeds)
    assert sorted(len(effect.layers) for effect in effects_of(engine)) == [1, 1, 3]


def test_a_rebuild_and_a_refit_need_no_new_measurement_of_the_layers(tmp_path):
    case = branches()
    build(case, "sim", "int8", "-precision.loss=1e-5", inputs=case.feeds).save(path := tmp_path / "model.plan")
    assert in_eight_bits(hotroute.rebuild(path, "sim", route="-precision.loss=5e-7")) == "c"
    assert (
        in_eight_bits(hotroute.rebuild(path, "sim", route="-precision=fp8 -precision.loss= -precision.keep=2")) == "c"
    )
    with pytest.raises(hotroute.Error, match=r"precision\.loss ranks the layers on sample inputs"):
        hotroute.rebuild(path, "sim", route="-precision=fp8")
    hotroute.refit(engine := hotroute.load(path, "sim"), {"wa": -case.constants["wa"]}, case.feeds)
    assert in_eight_bits(engine) == "bc"


def test_a_plan_with_only_a_ranking_follows_it(tmp_path):
    case = branches()
    build(case, "sim", "int8", inputs=case.feeds).save(path := tmp_path / "model.plan")
    plan = read_plan(path)
    plan.settings["layers"]["ranking"] = ["b", "a", "c"]
    write_plan(plan, ranked := tmp_path / "ranked.plan")
    assert in_eight_bits(hotroute.rebuild(ranked, "sim", route="-precision.keep=1")) == "ac"


@pytest.mark.parametrize("seed", range(20))
def test_no_other_mix_within_the_loss_is_faster(seed):
    random = np.random.default_rng(seed)
    effects = [Effect((str(n),), random.random(), random.integers(1, 9) / 64) for n in range(8)]
    allowed = 3 * random.random()
    mixes = (each for count in range(9) for each in combinations(effects, count))
    best = max(sum(x.gain for x in each) for each in mixes if sum(x.loss for x in each) <= allowed)
    chosen = fastest_within(effects, allowed)
    assert sum(x.loss for x in chosen) <= allowed and sum(x.gain for x in chosen) == best
