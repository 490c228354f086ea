"""Whole builds with a timing cache that the user carries, on a scripted GPU."""

import logging
from concurrent.futures import Future
from dataclasses import replace

import pytest

import hotroute
from hotroute import Error
from hotroute.compiler import build as compiler
from hotroute.compiler.autotune.timing_cache import TimingCache
from hotroute.core.cache_dir import cache_dir
from hotroute.plan.file import read_plan, write_plan
from hotroute.plan.program import Binary
from hotroute.runtime.sim.device import SimDevice
from tests.compiler.autotune.test_timed import ScriptedGpu, favouring
from tests.compiler.models import dense
from tests.model.text import model

ROUTE = "-precision=fp16 -tactic.budget=100 -matmul.cublaslt=off -matmul.tma=off"
WEIGHTS = {"u": dense(32, 32), "v": dense(32, 32)}


def layers(last):
    text = f"a = MatMul(x, u)  b = Tanh(a)  c = MatMul(b, v)  y = {last}(c)"
    return model(f"(float[16, 32] x) => (float[16, 32] y) {{ {text} }}", **WEIGHTS)


class Machine(ScriptedGpu):
    """It is its own compiler, whose cubins only name their source."""

    def __init__(self, word):
        super().__init__(favouring(word))
        self.sources = {}

    def start(self):
        pass

    def submit(self, source):
        self.sources[source.key.encode()] = source
        future = Future()
        future.set_result(Binary(source.entry, source.key.encode(), 128, 0, 0))
        return future

    def __enter__(self):
        return self

    def __exit__(self, *_):
        pass

    settle = close = __exit__

    def load(self, binary):
        return SimDevice.load(self, self.sources[binary.cubin])


@pytest.fixture
def build(monkeypatch, tmp_path):
    """Builds on a machine where tactics with `word` in their names are fastest. Gives the plan and its timings."""

    def build(onnx_model, word, timing_cache):
        machine = Machine(word)
        monkeypatch.setattr("hotroute.backends._find_gpu", lambda ordinal: "scripted")
        monkeypatch.setattr("hotroute.runtime.cuda.device.CudaDevice", lambda ordinal: machine)
        monkeypatch.setattr(compiler, "CompilePool", lambda *_: machine)
        hotroute.build(onnx_model, "cuda", route=ROUTE, timing_cache=timing_cache).save(tmp_path / "built.plan")
        return (tmp_path / "built.plan").read_bytes(), machine.timings

    return build


def timed(path):
    return path.read_text().count('"us":')


def test_a_carried_cache_decides_the_plan_and_survives_merging_and_an_upgrade(build, tmp_path, monkeypatch):
    one, other, both = (tmp_path / name for name in ("one", "other", "both"))
    own = bytes(TimingCache(cache_dir() / "timings.jsonl"))
    plan, timings = build(layers("Relu"), "resident", one)
    assert timings and build(layers("Relu"), "s2", other)[0] != plan
    assert bytes(TimingCache(cache_dir() / "timings.jsonl")) == own

    TimingCache(other).put("only there", {"us": 1})
    monkeypatch.setattr(hotroute, "__version__", "99.0")
    assert build(layers("Relu"), "s2", [both, one, other]) == (plan, 0)
    assert TimingCache(both).get("only there") == {"us": 1}

    before = timed(one)
    build(layers("Abs"), "resident", one)  # Of the two kernels, the second has changed.
    assert timed(one) - before == before / 2


def test_a_file_of_another_kind_is_refused_and_left_alone(tmp_path):
    (foreign := tmp_path / "foreign").write_bytes(b"\x00\x01binary")
    for files, message in (
        (foreign, "foreign is not a timing cache"),
        ([tmp_path / "new", foreign], "foreign is not a timing cache"),
        ([tmp_path / "new", tmp_path / "absent"], "Cannot open the timing cache .*absent"),
        (3, "a path or a list of paths"),
    ):
        with pytest.raises(Error, match=message):
            hotroute.build(layers("Relu"), "sim", timing_cache=files)
    assert [(path.name, path.read_bytes()) for path in tmp_path.iterdir()] == [("foreign", b"\x00\x01binary")]


def test_a_rebuild_takes_the_old_route_as_a_hint(tmp_path, caplog):
    hotroute.build(layers("Relu"), "sim", route="-precision=bf16 -memory.reuse=off").save(path := tmp_path / "plan")
    plan = read_plan(path)
    write_plan(replace(plan, route=f"{plan.route} -retired=on"), path)
    with caplog.at_level(logging.WARNING, "hotroute"):
        assert hotroute.rebuild(path, "sim").describe()["route"] == "-precision=bf16 -memory.reuse=off"
    assert "-retired=on is left out" in caplog.text
    steps = hotroute.rebuild(path, "sim", route="-precision=fp16").describe()["steps"]
    assert {step["precision"] for step in steps} == {"fp16"}
