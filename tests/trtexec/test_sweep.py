import os
import re
import shlex
from pathlib import Path

import numpy as np
import onnx
import pytest

import hotroute
from tests.tuning.engine.test_references import ONLY_Y, SAMPLES, two_heads

PAIRS = (
    "--shapes=x:4x32 --refPair=1 --loadRefOutputs=y:y1.raw --loadInputs=x:x1.raw "
    "--refPair=0 --loadInputs=x:x0.raw --loadRefOutputs=y:y0.raw --saveEngine=best.plan "
)
TIGHT = PAIRS + "--accuracyAlgorithm=lInf --accuracyThreshold=1e-4 "


def tasks(outcome):
    return re.findall(r"^&&&& TASK_(\w+) \[iter=(\d+)\] BuildRoute = '(.*)'$", outcome.out, re.MULTILINE)


def test_a_gpu_sweep_with_references_rejects_the_lossy_route(folder, device_name):
    expression = "--tuneBuildRoutes=-precision=[fp32|bf16] -fuse.epilogues=[on|off]"
    extras = "--builderOptimizationLevel=0 --includeDataTransfers --exportTimes=times.json --exportProfile=layers.json"
    outcome = folder.run(TIGHT + extras, expression, device=device_name)
    assert (outcome.status, outcome.verdict) == (0, "PASSED"), outcome.err
    assert [(row["build_route"], row["status"]) for row in folder.rows()[1:]] == [
        ("-precision=fp32 -fuse.epilogues=on", "ok"),
        ("-precision=fp32 -fuse.epilogues=off", "ok"),
        ("-precision=bf16 -fuse.epilogues=on", "inaccurate"),
    ]
    assert outcome.lines[-1] == "Tuning summary: 2 / 3 iterations succeeded."
    assert all(run["h2dMs"] > 0 and run["computeMs"] > 0 and run["d2hMs"] > 0 for run in folder.json("times.json"))
    assert sum(layer["percentage"] for layer in folder.json("layers.json")[1:]) == pytest.approx(100)
    check = "--loadInputs=x:x1.raw --loadRefOutputs=y:y1.raw --accuracyAlgorithm=lInf --accuracyThreshold=1e-4"
    again = folder.run(f"{check} --infStreams=2", source="--loadEngine=best.plan", device=device_name)
    assert again.verdict == "PASSED", again.err


def test_a_sweep_writes_its_lines_cache_and_engines(folder):
    Path("routes.txt").write_text("-precision=[fp32|int8]\n-threads=[-1|1]\n")
    outcome = folder.run(TIGHT + "--tuneBuildRouteFile=routes.txt --saveAllEngines")
    assert (outcome.status, outcome.verdict) == (0, "PASSED"), outcome.err
    routes = [f"-precision={p} -threads={t}" for p, t in (("fp32", 0), ("fp32", -1), ("fp32", 1), ("int8", 0))]
    ends = ["END", "ABORT", "END", "ABORT"]
    assert tasks(outcome) == [(kind, str(n), routes[n]) for n in range(4) for kind in ("BEGIN", ends[n])]
    assert re.search(r"tensor y \(LInf\): 0\.\d{6} \[FAIL: >= threshold 0.0001\]", outcome.out)
    assert any(line.startswith("Speed-up over the default route: ") for line in outcome.lines)
    assert re.fullmatch(r"Best iteration: -precision=fp32 -threads=[01] \(gpu_time_ms=[\d.e-]+\)", outcome.lines[-2])
    assert outcome.lines[-1] == "Tuning summary: 2 / 4 iterations succeeded."

    header, good, broken, _, lossy = folder.rows()
    assert list(header) == [
        *("tuner_version", "accuracy_algorithm", "accuracy_parameter", "searching_algorithm", "command_line"),
        *("default_build_route", "tuning_expr", "files", "argv"),
    ]
    assert header["accuracy_parameter"] == {"atol": 1e-5, "rtol": 1e-5, "epsilon": 1e-4}
    assert header["tuning_expr"] == "-precision=[fp32|int8] -threads=[-1|1]"
    assert header["default_build_route"].startswith("-precision=fp32 -threads=0 -spin=on ")
    assert "--saveAllEngines" in shlex.split(header["command_line"])
    here = os.path.abspath
    assert header["files"] == {
        "onnx": here("model.onnx"),
        "save_engine": here("best.plan"),
        "inputs": {"x": here("x0.raw")},
        "ref_outputs": {"y": here("y0.raw")},
    }
    assert list(good)[:6] == ["iter", "build_route", "crash", "error_message", "accuracy_loss", "gpu_time"]
    assert (good["crash"], good["error_message"], good["engine_path"]) == (False, "", here("best.plan.iter0"))
    assert (broken["crash"], broken["accuracy_loss"], broken["gpu_time"]) == (True, None, None)
    assert broken["status"] == "build_error" and "negative" in broken["error_message"]
    assert (lossy["crash"], lossy["error_message"]) == (False, "child exited with status 1")
    assert lossy["gpu_time"] > 0
    int8 = hotroute.load("best.plan.iter3")
    worst = max(np.abs(int8.run({"x": x})["y"] - y).max() for x, y in zip(folder.inputs, folder.answers, strict=True))
    assert lossy["accuracy_loss"] == {"y": pytest.approx(worst)}
    assert sorted(path.name for path in Path().glob("best.plan*")) == ["best.plan"] + [
        f"best.plan.iter{n}" for n in (0, 2, 3)
    ]
    np.testing.assert_allclose(
        hotroute.load("best.plan").run({"x": folder.inputs[0]})["y"], folder.answers[0], atol=1e-5
    )


def test_continue_resumes_a_torn_sweep_from_another_folder_unless_the_data_changed(folder, monkeypatch):
    first = folder.run(TIGHT + "--tuningSearch=full --tuneBuildRoutes=-graph_opt=[none|basic|all]")
    assert [route for kind, _, route in tasks(first) if kind == "END"] == [
        f"-graph_opt={level}" for level in ("none", "basic", "all")
    ]
    before, cache, plan = folder.rows(), Path("best_config.json").absolute(), Path("best.plan").absolute()
    journal = Path(f"{cache}.journal")
    lines = journal.read_bytes().splitlines(keepends=True)
    torn = next(number for number, line in enumerate(lines) if b'"index": 1,' in line)
    journal.write_bytes(b"".join(lines[:torn]) + lines[torn][:20])
    cache.write_bytes(b"".join(cache.read_bytes().splitlines(keepends=True)[:2])[:-30])
    plan.unlink()
    os.mkdir("elsewhere")
    monkeypatch.chdir("elsewhere")

    resumed = folder.exec("--continue", f"--tuningCacheFile={cache}")
    assert resumed.verdict == "PASSED", resumed.err
    assert [number for kind, number, _ in tasks(resumed) if kind == "BEGIN"] == ["1", "2"]
    assert folder.rows(cache)[:2] == before[:2] and [row["iter"] for row in folder.rows(cache)[1:]] == [0, 1, 2]
    assert resumed.lines[-1] == "Tuning summary: 3 / 3 iterations succeeded."
    assert plan.exists() and not os.listdir()

    monkeypatch.chdir("..")
    kept = cache.read_bytes()
    folder.inputs[1].tofile("x0.raw")
    refused = folder.exec("--continue")
    assert (refused.status, refused.verdict) == (1, "FAILED") and "inputs was" in refused.err
    assert cache.read_bytes() == kept
    journal.unlink()
    assert "Cannot resume" in folder.exec("--continue").err


def test_a_sweep_in_which_nothing_passes_fails_and_loses_no_file(folder):
    (folder.answers[0] + 1).tofile("y0.raw")
    Path("best.plan").write_text("an older plan")
    Path("best_config.json").write_text("an older sweep")
    outcome = folder.run(TIGHT + "--tuneBuildRoutes=-graph_opt=[all|none]")
    assert (outcome.status, outcome.verdict) == (1, "FAILED")
    assert outcome.lines[-1] == "Tuning summary: 0 / 2 iterations succeeded."
    assert "The closest was" in outcome.err
    assert Path("best.plan").read_text() == "an older plan"
    assert Path("best_config.json.1").read_text() == "an older sweep"


def test_a_sweep_with_no_references_is_checked_against_onnxruntime(folder):
    line = "--tuneBuildRoutes=-precision=[fp32|int8] --tuningCacheFile= --accuracyThreshold=0.01 --tuningTimeOut=600"
    files = set(os.listdir())
    outcome = folder.run(line)
    assert outcome.verdict == "PASSED", outcome.err
    assert [kind for kind, _, _ in tasks(outcome)] == ["BEGIN", "END", "BEGIN", "ABORT"]
    assert "will not be kept" in outcome.err and set(os.listdir()) == files


@pytest.mark.parametrize(
    ("search", "order"),
    [
        ("fast", "on all, on none, on basic, off all"),
        ("full", "on none, on all, on basic, off none, off all, off basic"),
    ],
)
def test_a_dry_run_lists_the_routes_and_writes_nothing(folder, search, order):
    files = set(os.listdir())
    expression = "--tuneBuildRoutes=-spin=[on|off] -threads=1 -graph_opt=[none|all|basic]"
    outcome = folder.run(f"--dryRun --int8 --tuningSearch={search}", expression)
    routes = ["-spin={} -threads=1 -graph_opt={}".format(*pair.split()) for pair in order.split(", ")]
    listing = [f"[{number}]:{route}" for number, route in enumerate(routes)]
    assert outcome.lines == [f"--dryRun: {len(routes)} build routes would be tried:", *listing]
    assert (outcome.status, outcome.verdict, set(os.listdir())) == (0, "PASSED", files)


@pytest.mark.parametrize(
    ("expression", "message"),
    [("", "is empty"), ("-spn=[on|off]", "Unknown knob: -spn"), ("-spin=on -spin=off", "twice")],
)
def test_a_bad_expression_fails(folder, expression, message):
    outcome = folder.run("", f"--tuneBuildRoutes={expression}")
    assert (outcome.status, outcome.verdict) == (1, "FAILED")
    assert re.search(f"Failed to parse --tuneBuildRoutes expression: .*{message}", outcome.err)
    assert not Path("best_config.json").exists()


@pytest.mark.parametrize(
    ("content", "words", "message"),
    [
        (None, [], "Cannot read the tuning cache"),
        ("", [], "not a tuning cache"),
        ('{"argv": ["x", 1], "tuning_expr": "-spin=on"}', [], "not a tuning cache"),
        ('{"argv": ["x"], "tuning_expr": "-spin=on"}', ["--verbose"], "leave out --verbose"),
    ],
)
def test_a_bad_resume_fails(folder, content, words, message):
    if content is not None:
        Path("best_config.json").write_text(content)
    outcome = folder.exec("--continue", *words)
    assert (outcome.status, outcome.verdict) == (1, "FAILED") and message in outcome.err


def test_every_route_of_a_sweep_keeps_the_workspace_limit(folder):
    pytest.importorskip("triton")
    line = "--shapes=x:4x32 --memPoolSize=workspace:128B --tuneBuildRoutes=-matmul.cublaslt=[auto|on]"
    assert folder.run(line, device="sim").verdict == "PASSED"
    free, forced = folder.rows()[1:]
    assert free["status"] == "ok" and "raise the limit from 128" in forced["reason"]


def test_an_output_with_no_file_is_held_to_onnx_runtime_unless_it_is_ignored(folder):
    onnx.save(two_heads(), "model.onnx")
    SAMPLES[0]["x"].tofile("x.raw")
    ONLY_Y[0]["y"].tofile("y.raw")
    line = "--loadInputs=x:x.raw --loadRefOutputs=y:y.raw --accuracyAlgorithm=lInf --accuracyThreshold=0.5 "
    lossy = folder.run(line + "--int8")
    assert lossy.verdict == "FAILED" and "output 'z'" in lossy.err
    assert folder.run(line).verdict == folder.run(line + "--int8 --hotrouteIgnoreOutputs=z").verdict == "PASSED"
    sweep = "--saveEngine=best.plan --tuneBuildRoutes=-precision=[fp32|int8] "
    for flag, status in (("", "inaccurate"), ("--hotrouteIgnoreOutputs=z", "ok")):
        assert folder.run(line + sweep + flag).verdict == "PASSED"
        assert [row["status"] for row in folder.rows()[1:]] == ["ok", status]
