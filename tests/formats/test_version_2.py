"""Plans of format 2, as version_2.py wrote them."""

import pytest

import hotroute
from hotroute.compiler.numerics.layer_record import LayerRecord
from hotroute.core.state import run_once
from hotroute.plan.file import read_plan
from tests.compiler.models import assert_close
from tests.ep.sessions import needs_real_kernels
from tests.formats.version_2 import FOLDER, SAMPLES
from tests.runtime.native.binding import CUDA, Context, Engine, Failure, assert_same_bits


def passed(case):
    return {name: array for name, array in case.feeds[0].items() if name != "past"}


@pytest.mark.parametrize("name", SAMPLES)
def test_a_plan_opens_whole(name):
    case, plan = SAMPLES[name][0], read_plan(path := FOLDER / f"{name}.plan", thorough=True)
    (program,) = plan.programs
    assert {"state": program.state, "values": program.inputs[-1].values}.get(name, program.checks)
    assert plan.lean == (name == "lean") and plan.binaries
    if not plan.lean:
        assert_close(run_once(hotroute.load(path, "cpu"), case.feeds[0]), case.expected(case.feeds[0]), 1e-5)
    with pytest.raises(Failure, match=f"no device 99|^{CUDA}: No GPU"):  # Only once its flat form has passed.
        Engine(path, device=99)


def test_an_int8_plan_is_rebuilt_from_what_it_measured():
    case, path = SAMPLES["int8"][0], FOLDER / "int8.plan"
    record = LayerRecord.from_json(read_plan(path).settings["layers"])
    assert [seen.loadings.shape for seen in record.channels.values()] == [(32, 8)] * 2 and record.effects
    engine = hotroute.rebuild(path, device="sim")
    assert {step["precision"] for step in engine.describe()["steps"] if step["kind"] == "matmul"} == {"fp16", "int8"}
    assert_close(engine.run(case.feeds[0]), case.expected(case.feeds[0]), 3e-2)


@pytest.mark.gpu
@pytest.mark.parametrize("name", SAMPLES)
def test_its_own_kernels_run_in_both_runtimes(name):
    from hotroute.runtime.cuda.probe import gpus

    needs_real_kernels("cuda")
    if gpus()[0].capability != 90:
        pytest.skip("these plans are for sm_90")
    case, path = SAMPLES[name][0], FOLDER / f"{name}.plan"
    outputs = hotroute.load(path).context().run(passed(case))
    assert_close(outputs, {"y": case.expected(case.feeds[0])["y"]}, 3e-2 if name == "int8" else 5e-3)
    with Engine(path) as engine, Context(engine) as context:
        assert_same_bits(context.run(passed(case)), outputs)
