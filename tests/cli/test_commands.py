import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import hotroute

MODEL = "models/net.onnx"
CPU = ("--device", "cpu")


@pytest.fixture
def plan(cli, sample):
    assert cli("build", MODEL, *CPU).status == 0
    return "net.plan"


def test_build_then_run_gives_the_models_answer(cli, sample):
    built = cli("build", MODEL, *CPU, "-o", "a é.plan", "--route", "-threads=1", "--json").json
    assert built["plan"] == "a é.plan" and "-threads=1" in built["route"]
    ran = cli("run", "a é.plan", "--inputs", "in.npz", "-o", "out.npz", "--json").json
    assert ran["outputs"] == [{"name": "y", "dtype": "float32", "shape": [4, 16]}]
    np.testing.assert_allclose(np.load("out.npz")["y"], sample["y"], atol=1e-5)


def test_the_profile_flag_limits_the_shapes(cli, sample):
    assert cli("build", MODEL, *CPU, "--profile", "x=1x32:2x32:3x32").status == 0
    assert "1 to 3" in cli("run", "net.plan", "--inputs", "in.npz").refusal


def test_tune_saves_a_plan_and_reports_on_stdout_alone(cli, sample):
    np.savez("other.npz", x=-sample["x"], shift=sample["shift"])
    flags = "--space", "-graph_opt=[all|none]", "--search", "full", "--journal", "sweep.jsonl"
    finished = cli("tune", MODEL, *CPU, "--inputs", "in.npz", "other.npz", *flags, "--budget", 60, "--json")
    result = finished.json
    assert result["interval"][0] <= result["speedup"] <= result["interval"][1]
    assert result["loss"] < result["threshold"]
    assert any("-graph_opt=none" in trial["route"] for trial in result["trials"])
    assert "-graph_opt=none" in finished.err and "\x1b" not in finished.err
    answer = hotroute.load("net.plan").run(dict(np.load("in.npz")))["y"]
    np.testing.assert_allclose(answer, sample["y"], atol=1e-5)


@pytest.mark.parametrize("inputs", [(), ("--inputs", "in.npz")])
def test_bench_times_given_or_generated_inputs(cli, plan, inputs):
    figures = cli("bench", plan, *inputs, "--duration", 0, "--json").json
    assert figures["shapes"]["x"] == [4 if inputs else 1, 32]
    assert 0 < figures["p10_ms"] <= figures["median_ms"] <= figures["p90_ms"]


def test_each_command_has_a_plain_form_for_people(cli, plan):
    for arguments, expected in [
        (("inspect", plan), "x  float32[n, 32]"),
        (("run", plan, "--inputs", "in.npz"), "y  float32[4, 16]"),
        (("bench", plan, "--duration", 0), "ms per run on cpu"),
        (("knobs", *CPU), "-graph_opt=[all|extended|basic|none]"),
        (("doctor",), "onnxruntime"),
        (("--version",), hotroute.__version__),
    ]:
        finished = cli(*arguments)
        assert finished.status == 0 and expected in finished.out
        assert "\x1b" not in finished.out + finished.err


def test_json_forms_match_the_python_api(cli, plan):
    assert cli("inspect", plan, "--json").json == hotroute.load(plan).describe()
    assert cli("knobs", *CPU, "--json").json == hotroute.knobs("cpu")
    assert cli("doctor", "--json").json["devices"]["cpu"]["usable"]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (("build", "absent.onnx", *CPU), "absent.onnx"),
        (("build", "in.npz", *CPU), "not an ONNX model"),
        (("build", MODEL, "--device", "cuda:999"), "cuda:999"),
        (("build", MODEL, *CPU, "--route", "-thread=1"), "did you mean -threads"),
        (("build", MODEL, *CPU, "--profile", "x=1,32"), "NAME=MIN:OPT:MAX"),
        (("tune", MODEL, *CPU, "--metric", "cosh"), "did you mean cos"),
        (("run", MODEL), "not a hotroute plan"),
        (("run", "net.plan"), "--inputs"),
        (("run", "net.plan", "--inputs", "in.npz", "-o", "in.npz"), "would replace"),
        (("run", "net.plan", "--inputs", "in.npz", "-o", "out.npy"), "name it .npz"),
        (("inspect", "absent.plan"), "absent.plan"),
    ],
)
def test_a_refusal_is_one_message_and_changes_no_file(cli, plan, arguments, cause):
    files = [Path(name) for name in (plan, MODEL, "in.npz")]
    before = [file.read_bytes() for file in files]
    assert cause in cli(*arguments).refusal
    assert [file.read_bytes() for file in files] == before


@pytest.mark.parametrize("command", ["build", "tune"])
@pytest.mark.parametrize("output", ["absent/a.plan", "models", MODEL, "in.npz"])
def test_the_output_is_checked_before_the_model_is_opened(cli, sample, command, output):
    assert output in cli(command, "unopened.onnx", "--inputs", "in.npz", "-o", output).refusal


def test_help_imports_nothing_heavy():
    environment = {**os.environ, "PYTHONPATH": str(Path(hotroute.__file__).parent.parent)}
    command = [sys.executable, "-X", "importtime", "-m", "hotroute", "--help"]
    finished = subprocess.run(command, env=environment, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in finished.stderr.splitlines()}
    assert "tune" in finished.stdout and "typer" in imported
    assert not imported & {"numpy", "onnx", "onnxruntime", "triton", "rich.console"}


@pytest.mark.parametrize(
    "arguments",
    [
        ("run", "net.plan", "--inputs", ".", "-o", "in.npz"),
        ("build", MODEL, *CPU, "--inputs", ".", "-o", "in.npz"),
        ("run", "net.plan", "--inputs", "in.npz", "-o", MODEL),
        ("bench", "net.plan", "--trace", MODEL),
        ("tune-kernel", "--run", "echo 1", "--report", MODEL),
        ("tune-kernel", "--run", "{binary}", "--build", "cp in.npz {binary}", "-o", "in.npz"),
    ],
)
def test_no_output_replaces_a_model_or_a_file_that_is_named_indirectly(cli, plan, arguments):
    before = Path(arguments[-1]).read_bytes()
    assert f"give {arguments[-2]} another name" in cli(*arguments).refusal
    assert Path(arguments[-1]).read_bytes() == before
