import html
import io
import re
import shlex
from pathlib import Path

import numpy as np
import pytest
from rich.console import Console

from hotroute.cli import progress, reports
from hotroute.plan.file import read_plan
from hotroute.tuning import events
from hotroute.tuning.report.profile import LayerProfile, Limits, ProfiledLayer
from hotroute.tuning.trial import Status, Trial

TUNE = ("tune", "models/net.onnx", "--device", "cpu", "--inputs", "in.npz")


def test_the_reports_command_builds_the_winner_again_and_every_plan_is_saved(cli, sample):
    Path("space.txt").write_text("-graph_opt=[all|none]\n-threads=1\n")
    np.save("y.npy", sample["y"])
    files = ("--space-file", "space.txt", "--references", "y.npy", "--save-all", "each", "--report", "sweep.html")
    result = cli(*TUNE, *files, "--profile", "x=1x32:4x32:8x32", "--budget", "60", "--json").json
    assert sorted(path.name for path in Path().glob("each*")) == ["each.iter0", "each.iter1"]
    command = shlex.split(html.unescape(re.search("<pre>(.*)</pre>", Path(result["report"]).read_text())[1]))
    assert {"in.npz", "x=1x32:4x32:8x32", result["route"]} <= set(command)
    tuned = cli("inspect", "net.plan", "--json").json
    assert cli(*command[1:], "--json").json["fingerprint"] == tuned["fingerprint"]


def test_a_trial_of_a_journal_is_saved_without_tuning_again(cli, sample):
    sweep = (*TUNE, "--space", "-precision=[fp32|int8] -threads=1", "--threshold", "1e-9", "--journal", "j.jsonl")
    lossy = cli(*sweep, "--json").json["trials"][1]
    journal = Path("j.jsonl").read_bytes()
    assert cli(*sweep, "--pick", "1", "-o", "lossy.plan").out.startswith(
        f"This trial fails the accuracy gate: {lossy['message']}"
    )
    assert "gate" not in read_plan("lossy.plan").settings
    assert [cli(*sweep, "--pick", n, "-o", "p.plan", "--json").json["passed"] for n in (0, 1)] == [True, False]
    assert cli("inspect", "lossy.plan", "--json").json["fingerprint"] == lossy["fingerprint"]
    assert lossy["status"] == "inaccurate" and Path("j.jsonl").read_bytes() == journal
    Path("j.jsonl").write_bytes(journal + b'{"kind": "dropped", "route": "-precision=fp32 -threads=1"}\n')
    assert not cli(*sweep, "--pick", "0", "-o", "p.plan", "--json").json["passed"]
    assert "no trial 7" in cli(*sweep, "--pick", "7", "-o", "p.plan").refusal
    assert "--journal" in cli(*TUNE, "--pick", "1", "-o", "p.plan").refusal


def test_a_name_that_was_not_given_replaces_a_tuned_plan_only_with_another(cli, sample):
    build, sweep = ("build", "models/net.onnx", "--device", "cpu"), (*TUNE, "--trials", "1", "--journal")
    assert [cli(*words).status for words in (build, build, (*sweep, "j.jsonl"), (*sweep, "new.jsonl"))] == [0] * 4
    tuned = Path("net.plan").read_bytes()
    for words in (build, (*sweep, "j.jsonl", "--pick", "0")):
        assert "net.plan is a tuned plan" in cli(*words).refusal
    assert Path("net.plan").read_bytes() == tuned
    assert cli(*build, "-o", "net.plan").status == 0 and Path("net.plan").read_bytes() != tuned


@pytest.mark.parametrize("command", ["build", "tune"])
def test_an_ep_context_model_replaces_only_another(cli, sample, command):
    words = (command, *TUNE[1:], *(["--trials", "1"] if command == "tune" else []), "-o", "m.plan", "--ep-context")
    for name, content in {"other.onnx": Path("models/net.onnx").read_bytes(), "notes.txt": b"\xff mine"}.items():
        Path(name).write_bytes(content)
        assert "not an EPContext model" in cli(*words, name).refusal
        assert Path(name).read_bytes() == content
    assert [cli(*words, "ctx.onnx").status for _ in range(2)] == [0, 0]


def test_wrong_references_fail_every_route_and_the_report_says_so(cli, sample):
    np.savez("right.npz", y=sample["y"])
    np.savez("wrong.npz", y=-sample["y"])
    Path("again.npz").write_bytes(Path("in.npz").read_bytes())
    flags = ("--references", "right.npz", "wrong.npz", "--space", "-threads=1", "--report", "sweep.html")
    assert "No route passed" in cli(*TUNE, "again.npz", *flags).refusal
    assert "Failures by cause" in Path("sweep.html").read_text()
    assert not Path("net.plan").exists()


def test_a_dry_run_lists_routes_and_writes_nothing(cli, sample):
    listed = cli(*TUNE, "--space", "-threads=[1|2] -spin=[on|off]", "--search", "full", "--dry-run", "--trials", "3")
    assert listed.out.splitlines() == ["-threads=1 -spin=on", "-threads=1 -spin=off", "-threads=2 -spin=on"]
    assert not Path("net.plan").exists()


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (("--report", "sweep.txt"), "ends in .html"),
        (("--report", "models/net.onnx"), "would replace"),
        (("--report", "a.html", "--journal", "a.html"), "give --report another name"),
        (("--report", "absent/sweep.html"), "Cannot write absent/sweep.html"),
        (("--report", "a.html", "-o", "a.html"), "would replace"),
        (("--save-all", "absent/each"), "Cannot write absent/each"),
        (("--space", "-threads=1", "--space-file", "in.npz"), "keep one"),
        (("--dry-run",), "use fast or full"),
    ],
)
def test_bad_flags_are_refused(cli, sample, flags, cause):
    assert cause in cli(*TUNE, *flags).refusal


def test_a_cpu_plan_has_no_profile(cli, sample):
    assert cli("build", *TUNE[1:]).status == 0
    assert "runs on cpu" in cli("bench", "net.plan", "--duration", "0", "--trace", "trace.json").refusal
    assert "give --trace another name" in cli("bench", "net.plan", "--trace", "net.plan").refusal


def test_the_profile_gives_each_kernels_nodes_time_and_share_of_a_limit(capsys):
    layers = [
        ProfiledLayer("matmul", "tiled", "fp16", ["fc", "bias"], 0.03, 10**9, 1),
        ProfiledLayer("row", "", "fp16", [], 0.01, 0, 10**6),
    ]
    profile = LayerProfile(layers, Limits("Some GPU", 1e12, {"fp16": 1e14})).to_json()
    times = dict.fromkeys(["median_ms", "p10_ms", "p90_ms", "call_ms", "runs"], 1)
    reports.show({"device": "cuda", "route": "", "shapes": {}, "profile": profile, **times}, reports.benched, False)
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert "0 30.0 75.0% 33% of arithmetic matmul tiled fc, bias" in lines
    assert "1 10.0 25.0% 10% of bandwidth row" in lines
    assert lines[-1].endswith("Some GPU: 1000 GB/s, 100 TFLOP/s in fp16")


def test_the_live_view_shows_the_best_so_far_and_keeps_names_as_text(monkeypatch):
    screen = io.StringIO()
    terminal = Console(file=screen, force_terminal=True, force_interactive=True, width=100, _environ={})
    monkeypatch.setattr(progress, "Console", lambda stderr: terminal)
    best = Trial(0, {"a": 1}, Status.OK, 2.5, 0.0)
    with progress.shown() as view:
        view.observe(events.Started("cpu", "auto", 10, "cos", 1e-4, ()))
        view.observe(events.TrialFinished(best, best))
        view.observe(events.TrialFinished(Trial(1, {"a": 2}, Status.CRASH, message="node [red]\x1b]0;x"), best))
    assert "best 2.5 ms" in screen.getvalue()
    assert r"node [red]\x1b]0;x" in screen.getvalue()


def test_a_dry_run_refuses_a_negative_number_of_trials(cli, sample):
    assert "--trials" in cli("tune", "models/net.onnx", "--dry-run", "--search", "fast", "--trials", -1).refusal


def test_the_reports_command_builds_a_refittable_winner_as_such(cli, sample, tmp_path):
    flags = ["--inputs", "in.npz", "--device", "cpu", "--trials", 1, "--refittable", "--report", "r.html"]
    assert "the limit on trials" in cli("tune", "models/net.onnx", *flags).out
    assert "--device cpu --refittable" in (tmp_path / "r.html").read_text()
