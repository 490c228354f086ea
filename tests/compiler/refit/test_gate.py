"""New weights must pass the gate that a plan was tuned under, on the samples that come with them."""

from functools import cache

import numpy as np
import onnx
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import hotroute
from hotroute.cli import main
from tests.tuning.engine.test_references import NUDGE, ONLY_Y, SAMPLES, B, C, two_heads, worst_of_y

APART, FARTHER = B + NUDGE, B - 2 * NUDGE
"""Weights that leave z large enough for 8 bits. With `C` it is lost in their rounding."""
X = SAMPLES[0]["x"]


@cache
def tuned(device, **arguments):
    if device == "sim":
        pytest.importorskip("triton")
    references = ONLY_Y if "metric" in arguments else None
    arguments = {"precision": "int8", "trials": 1, "budget": None, "references": references, **arguments}
    return hotroute.tune(two_heads(c=APART), SAMPLES, device, refittable=True, **arguments).engine


@pytest.fixture(params=["cpu", "sim"])
def device(request, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tuned(request.param).save("tuned.plan")
    return request.param


def test_a_refit_that_fails_the_gate_changes_nothing(device):
    engine = hotroute.load("tuned.plan", device)
    context = engine.context()
    before = context.run({"x": X})["z"]
    with pytest.raises(hotroute.Error, match=r"fails the gate.*output 'z'"):
        hotroute.refit(engine, {"c": C}, SAMPLES)
    engine.save("after.plan")
    for runner in (context, hotroute.load("after.plan", device)):
        assert_array_equal(runner.run({"x": X})["z"], before)
    hotroute.refit(engine, {"c": FARTHER}, SAMPLES)
    assert_allclose(context.run({"x": X})["z"], X @ (B - FARTHER), atol=0.15)


def test_a_stripped_plan_and_a_rebuild_are_held_to_it_too(device):
    hotroute.save_stripped(tuned(device), "small.plan")
    stripped = hotroute.load("small.plan", device)
    with pytest.raises(hotroute.Error, match="fails the gate"):
        hotroute.refit(stripped, two_heads(), SAMPLES)
    assert stripped.describe()["stripped"]
    with pytest.raises(hotroute.Error, match="fails the gate"):
        hotroute.rebuild("tuned.plan", device, weights={"c": C}, inputs=SAMPLES)
    exact = hotroute.rebuild("tuned.plan", device, route="-precision=fp32", weights={"c": C}, inputs=SAMPLES)
    assert_allclose(exact.run({"x": X})["z"], X @ (B - C), atol=5e-3)


@pytest.mark.parametrize("command", ["refit", "rebuild"])
def test_a_command_saves_nothing_unless_it_is_told_not_to_check(command, device, tmp_path, capfd):
    onnx.save(two_heads(), "new.onnx")
    (tmp_path / "in").mkdir()
    for number, sample in enumerate(SAMPLES):
        np.savez(f"in/{number}.npz", **sample)
    words = [command, "tuned.plan", "--weights", "new.onnx", "--inputs", "in", "-o", "new.plan"]
    for flags, status in (([], 1), (["--no-check"], 0)):
        with pytest.raises(SystemExit) as exit:
            main([*words, *flags, *(["--device", device] if command == "rebuild" else [])])
        assert (exit.value.code, (tmp_path / "new.plan").exists()) == (status, not status)
    assert "fails the gate" in capfd.readouterr().err
    assert not hotroute.check("new.plan", SAMPLES, device).passed


def test_the_default_gate_stands_in_for_a_function_that_is_not_given_again(tmp_path):
    tuned("cpu", metric=worst_of_y, threshold=0.5).save(tmp_path / "m.plan")
    engine, noisy = hotroute.load(tmp_path / "m.plan"), {"a": 1000 * B}
    with pytest.raises(hotroute.Error, match=r"output 'z'.*your function 'worst_of_y'"):
        hotroute.refit(engine, {"c": C}, SAMPLES)
    with pytest.raises(hotroute.Error, match=r"worst_of_y loss.*below 0.5"):
        hotroute.refit(engine, noisy, SAMPLES, metric=worst_of_y)
    with pytest.raises(hotroute.Error, match="needs samples"):
        hotroute.refit(engine, noisy, metric=worst_of_y)
    hotroute.refit(engine, {"c": FARTHER}, SAMPLES)
    assert_allclose(engine.run({"x": X})["z"], X @ (B - FARTHER), atol=0.15)
