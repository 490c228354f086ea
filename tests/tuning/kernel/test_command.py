"""External benchmarks. These print made-up figures, so nothing here is timed."""

import json
import os

import numpy as np
import pytest

from hotroute import Error
from hotroute.kerneltune import Command, tune_kernel
from hotroute.tuning.kernel import nvbench

# Every broken mode claims to be the fastest.
BENCHMARK = """#!/bin/sh
mode=MODE
case $mode in
  crash) kill -KILL $$ ;;
  fails) echo 'error: bad luck' >&2; exit 3 ;;
  wrong) [ "$1" = odd ] && set -- other "$2" ;;
  tires) echo >> "$0.runs"; [ "$(wc -l < "$0.runs")" -gt 11 ] && exit 4 ;;
esac
[ $mode = lazy ] || echo "$1" > "$2"
case $mode in
  slow) echo 'took 8'; echo 'took 8' ;;
  fast) echo 'took 2'; echo 'took 6' ;;
  mute) ;;
  *) echo 'took 1' ;;
esac
echo 'version 99'
"""


def test_a_command_is_built_checked_and_compared(script, tmp_path):
    build = script(
        "build",
        f"""import os, sys
assert sys.argv[1] != "broken"
open(sys.argv[2], "w").write({BENCHMARK!r}.replace("MODE", sys.argv[1]))
os.chmod(sys.argv[2], 0o755)""",
    )
    run, inputs = "{binary} {input} {output}", ["even; true", "odd"]
    command = Command(run, [build, "{mode}", "{binary}"], inputs, figure=r"took (\d+)", percentile=75)
    result = tune_kernel(command, space="-mode=[slow|broken|crash|fails|wrong|lazy|mute|tires|fast]", jobs=1)
    expected = {
        "broken": ("build_error", "AssertionError"),
        "crash": ("crash", "killed by signal 9"),
        "fails": ("run_error", "exited with status 3; error: bad luck"),
        "lazy": ("run_error", "wrote 0 bytes to {output}"),
        "mute": ("run_error", "printed no figure"),
        "wrong": ("inaccurate", "(sample 1)"),
    }
    failed = {trial.config["mode"]: trial for trial in result.trials if not trial.ok}
    assert failed.keys() == expected.keys()
    for mode, (status, words) in expected.items():
        assert failed[mode].status == status and words in failed[mode].message
    assert "'-mode=tires' was left out of the final" in result.warnings[0]
    assert (result.route, result.value, result.speedup) == ("-mode=fast", 5, pytest.approx(1.6))
    result.save(program := tmp_path / "winner")
    assert "mode=fast" in program.read_text() and os.access(program, os.X_OK)


@pytest.mark.parametrize("fill", [-1, -1e9])
def test_a_dropped_tail_loses_and_verdicts_that_a_mask_swayed_are_not_resumed(script, tmp_path, fill):
    benchmark = script(
        "benchmark",
        f"""import array, sys
tile = int(sys.argv[1])
open(sys.argv[2], "wb").write(array.array("f", [{fill}] + [i * (i < 100 // tile * tile) for i in range(1, 100)]))
print(1 / tile)""",
    )
    command, journal = Command([benchmark, "{TILE}", "{output}"], output_type="float32"), tmp_path / "sweep.jsonl"
    options = {"space": "-TILE=[1|64]", "jobs": 1, "journal": journal}
    assert tune_kernel(command, **options).route == tune_kernel(command, **options).route == "-TILE=1"
    header, *rows = journal.read_text().splitlines()
    header = json.loads(header)
    header["fingerprints"].pop("scales", None)
    journal.write_text("\n".join([json.dumps(header), *rows, ""]))
    if fill == -1:
        assert tune_kernel(command, **options).route == "-TILE=1"
    else:
        with pytest.raises(Error, match="different sweep: scales"):
            tune_kernel(command, **options)


def test_flags_are_separate_words_and_unchecked_answers_are_admitted(script):
    nvcc = script("nvcc", "print('nvcc V13.0.88')")
    run = ["sh", "-c", "echo sm_90 took $((9 - $#)) ms", "sh", "{flags}"]
    result = tune_kernel(Command(run), space="-DN=4 -opt-level=[3|2]", compiler=nvcc, flags=["-Ia b"], jobs=1)
    assert result.flags == ("-Ia b", "-DN=4", "-Xptxas=--opt-level=2") and result.value == 6
    assert result.loss is None and "only its exit status" in result.warnings[0]


@pytest.mark.parametrize("figure", [None, r"([\d.]+) ms"])
@pytest.mark.parametrize("text", ["1,234 ms", "1,234.5 ms", "0,5 ms"])
def test_a_figure_that_a_comma_may_split_is_refused(text, figure):
    with pytest.raises(Error, match="after the comma"):
        tune_kernel(Command(["echo", text], figure=figure))


@pytest.mark.parametrize(("text", "figure", "value"), [("128,0.5", None, 0.5), ("1,234", r",(\d+)", 234)])
def test_a_column_after_a_comma_is_read(text, figure, value):
    assert tune_kernel(Command(["echo", text], figure=figure)).value == value


@pytest.fixture
def results(tmp_path):
    def write(*series, skipped=False, extra=0):
        states = []
        for index, seconds in enumerate(series):
            np.array(seconds, "<f4").tofile(tmp_path / f"{index}.bin")
            data = [{"name": "filename", "value": f"{index}.bin"}, {"name": "size", "value": str(len(seconds) + extra)}]
            summaries = [{"tag": "nv/cold/time/gpu/mean"}, {"tag": "nv/json/bin:nv/cold/sample_times", "data": data}]
            states.append({"name": f"N={index}", "is_skipped": skipped, "skip_reason": "fault", "summaries": summaries})
        (path := tmp_path / "results.json").write_text(json.dumps({"benchmarks": [{"states": states}]}))
        return path

    return write


def test_nvbench_gives_a_percentile_over_its_states(results):
    assert nvbench.milliseconds(results([5, 1, 2, 3, 4], [9]), 75) == pytest.approx(6000)
    with pytest.raises(Error, match="skipped N=0: fault"):
        nvbench.milliseconds(results([1], skipped=True), 50)
    with pytest.raises(Error, match="holds 1 of 2 samples"):
        nvbench.milliseconds(results([1], extra=1), 50)


def test_a_command_that_writes_nvbench_results(results):
    folder = results([0.001, 0.003]).parent
    run = ["sh", "-c", 'cp "$0/results.json" "$1"; cp "$0/0.bin" "$(dirname "$1")"', folder, "{nvbench}"]
    assert tune_kernel(Command(run, percentile=100)).value == pytest.approx(3)


@pytest.mark.parametrize(
    ("command", "message"),
    [
        (Command("a", build="make"), "must write its program to {binary}"),
        (Command("a {input}"), "give both or neither"),
        (Command("a", figure="(a)(b)"), "no regular expression of one group"),
        (Command("a", output_type="real"), "'real' is unknown"),
        (Command("a {output}", output_type="str"), "'str' is not a number"),
        (Command("a", output_type="float32"), "no answer is checked"),
        (Command("a {nvbench}", figure="(a)"), "comes from NVBench"),
        (Command("a", percentile=90), "has no percentile"),
        (Command("a 'b"), "Cannot split"),
    ],
)
def test_refusals(command, message):
    with pytest.raises(Error, match=message):
        tune_kernel(command)


@pytest.mark.parametrize("given", [{"flags": ["-O3"]}, {"compiler": "nvcc"}, {"spaces": "folder"}])
def test_what_cannot_reach_the_command_is_refused(given):
    with pytest.raises(Error, match=r"a command through .*\{flags\}"):
        tune_kernel(Command("echo 1"), jobs=1, **given)
