"""Each knob of the GPU engine changes the program as its help says, and keeps the answer."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pytest

import hotroute
from benchmarks.sparse import two_of_four
from hotroute.compiler import build as compiler
from hotroute.compiler.autotune import whole_model_timing
from hotroute.compiler.autotune.timing_cache import TimingCache
from hotroute.compiler.ir.nodes import Transpose
from hotroute.compiler.knobs import KNOBS
from hotroute.core.knobs import spell
from hotroute.runtime.sim.device import SimDevice
from tests.compiler.codegen import test_two_layers
from tests.compiler.link.test_streams import BRANCHES
from tests.compiler.models import CASES, Case, assert_close, dense, ints, normal
from tests.compiler.passes import test_masks, test_stacked_rows
from tests.compiler.test_models import TOLERANCES

MODELS = CASES | {
    "branches": BRANCHES,
    "one row": Case(
        "(float[1, 64] x) => (float[1, 24] y) { t = LayerNormalization(x, gain)  y = MatMul(t, w) }",
        {"gain": normal(64), "w": dense(64, 24)},
        [{"x": normal(1, 64)}],
    ),
    "upsampling": Case(
        "(float[1, 8, 23, 23] x) => (float[1, 8, 46, 46] y) "
        "{ c = Conv(x, w) r = Resize(c, , twice) y = Conv<pads = [1, 1, 1, 1]>(r, v) }",
        {"w": dense(8, 8)[:, :, None, None], "twice": np.float32([1, 1, 2, 2]), "v": normal(8, 8, 3, 3) / 8},
        [{"x": normal(1, 8, 23, 23)}],
    ),
    "shared heads": Case(
        "(float[1, 4, 1, 16] q, float[1, 2, 40, 16] k) => (float[1, 4, 1, 16] y) { y = Attention(q, k, k) }",
        {},
        [{"q": normal(1, 4, 1, 16), "k": normal(1, 2, 40, 16)}],
        opset=23,
    ),
    "padded attention": test_masks.masked(test_masks.PADDING),
    "stem": test_stacked_rows.stem(3, (7, 7), (2, 2), (3, 3, 3, 3)),
    "excitation": test_two_layers.excitation(1, 40, 6),
    "recurrent": Case(
        "(float[3, 2, 8] x) => (float[3, 1, 2, 40] y) { y = RNN<hidden_size=40>(x, w, r) }",
        {"w": dense(40, 8)[None], "r": dense(40, 40)[None]},
        [{"x": normal(3, 2, 8)}],
    ),
    "many tiles": Case(
        "(float[1530, 72] x) => (float[1530, 1536] y) { y = MatMul(x, w) }",
        {"w": dense(72, 1536)},
        [{"x": normal(1530, 72)}],
    ),
    "two tilings": Case(
        "(float[1024, 512] x) => (float[1024, 2048] y, float[1024, 16] z) { y = MatMul(x, w)  z = MatMul(y, u) }",
        {"w": dense(512, 2048), "u": dense(2048, 16)},
        [{"x": normal(1024, 512)}],
    ),
    "long rows": Case(
        "(float[2, 40000] x) => (float[2, 1] y) { y = ReduceMax(x, last) }",
        {"last": ints(-1)},
        [{"x": normal(2, 40000)}],
    ),
    "deep matmuls": Case(
        """(float[20, 512] a, float[20, 1024] b, float[20, 2048] c)
            => (float[20, 32] x, float[20, 32] y, float[20, 32] z) {
            p = MatMul(a, u)  x = LayerNormalization(p, gain)
            q = MatMul(b, v)  y = LayerNormalization(q, gain)
            r = MatMul(c, w)  z = LayerNormalization(r, gain)
        }""",
        {"u": dense(512, 32), "v": dense(1024, 32), "w": dense(2048, 32), "gain": normal(32)},
        [{"a": normal(20, 512), "b": normal(20, 1024), "c": normal(20, 2048)}],
    ),
    "sparse layer": Case(
        "(float[32, 64] x) => (float[32, 48] y) { a = MatMul(x, w)  b = Relu(a)  c = MatMul(b, u)  y = Tanh(c) }",
        {"w": two_of_four(dense(64, 48)), "u": dense(48, 48)},
        [{"x": normal(32, 64)}],
    ),
    "two layers": Case(
        "(float[128, 256] x) => (float[128, 256] y) { a = MatMul(x, w)  b = Relu(a)  y = MatMul(b, u) }",
        {"w": dense(256, 256), "u": dense(256, 256)},
        [{"x": normal(128, 256)}],
    ),
}


@dataclass
class Built:
    case: Case
    route: str
    described: dict
    kernels: list

    @property
    def steps(self):
        return self.described["steps"]


@dataclass
class Effect:
    """On `model`, `measure` rises strictly over the values in `rising`."""

    model: str
    measure: Callable[[Built], object]
    rising: str
    base: str = ""


def launches(built):
    return len(built.steps)


def tactics_with(word):
    return lambda built: sum(word in f"{step['tactic']} {step['kernel']}" for step in built.steps)


def kernels_with(text):
    return lambda built: sum(text in kernel.text for kernel in built.kernels)


def total(field, kind):
    return lambda built: sum(step[field] for step in built.steps if step["kind"] == kind)


def nodes_in_attention(built):
    return sum(len(step["nodes"]) for step in built.steps if step["kind"] == "attention")


def transposes(built):
    return sum(isinstance(node, Transpose) for node in built.case.scheduled(built.route)[0].nodes)


def loads_before_the_wait(built):
    return sum(kernel.text.partition("hr.wait()")[0].count("tl.load") for kernel in built.kernels)


def work_before_the_release(built):
    return sum(kernel.text.index("hr.release()") for kernel in built.kernels)


def rounding(built):
    (precision,) = {step["precision"] for step in built.steps}
    assert f"-precision={precision}" in built.route
    return ["fp32", "tf32", "fp16", "bf16"].index(precision)


EFFECTS = {
    "precision": Effect("two layers", rounding, "fp32 tf32 fp16 bf16"),
    "math.fast": Effect("encoder", kernels_with("hr.fast_tanh"), "off on"),
    "fuse.attention": Effect("encoder", launches, "on off"),
    "fuse.epilogues": Effect("residual", launches, "on off"),
    "fuse.prologues": Effect("mobile", launches, "on off"),
    "fuse.rows": Effect("encoder", launches, "on off"),
    "fuse.norms": Effect("one row", launches, "on off"),
    "fuse.layers": Effect("excitation", launches, "on off"),
    "fuse.pointwise": Effect("pointwise", launches, "on off"),
    "fuse.recompute": Effect("encoder", launches, "on off"),
    "fuse.gates": Effect("decoder", launches, "on off"),
    "fuse.rotary": Effect("decoder", nodes_in_attention, "on off"),
    "attention.causal": Effect("decoder", total("flops", "attention"), "on off"),
    "attention.skip": Effect("padded attention", launches, "off on"),
    "layout.channels_last": Effect("residual", transposes, "on off"),
    "layout.pad_channels": Effect("residual", total("flops", "conv"), "off on"),
    "layout.stack_rows": Effect("stem", total("bytes", "conv"), "off on"),
    "matmul.merge_siblings": Effect("encoder", launches, "on off"),
    "matmul.split_into_norm": Effect("deep matmuls", total("bytes", "row"), "0 2048 1024 512"),
    "reduce.split": Effect("long rows", launches, "off on"),
    "matmul.cublaslt": Effect("two layers", tactics_with("cublasLt"), "off on"),
    "matmul.sparse": Effect("sparse layer", tactics_with("cusparseLt"), "off on"),
    "matmul.tma": Effect("two layers", tactics_with("tma"), "off on"),
    "matmul.persistent": Effect("many tiles", tactics_with("persistent"), "off on", base="-matmul.tma=on"),
    "matmul.split_k": Effect("encoder", tactics_with("split"), "off on"),
    "matmul.resident": Effect("encoder", tactics_with("resident"), "off on"),
    "matmul.uneven": Effect("wide matmuls", kernels_with("acc_rest"), "off on"),
    "matmul.rowwise": Effect("mobile", tactics_with("rowwise"), "off on"),
    "matmul.unroll": Effect(
        "two tilings",
        lambda built: sum(kernel.rolled for kernel in built.kernels),
        "all small none",
        base="-matmul.cublaslt=off -matmul.resident=off",
    ),
    "tactic.stage_operands": Effect("mobile", launches, "off on"),
    "attention.tma": Effect("decoder", tactics_with("tma"), "off on"),
    "attention.split": Effect("long attention", tactics_with("split"), "off on"),
    "conv.fold_upsampling": Effect("upsampling", lambda built: sum(step["flops"] for step in built.steps), "on off"),
    "attention.share_heads": Effect("shared heads", tactics_with("shared heads"), "off on"),
    "window.unroll": Effect("mobile", tactics_with("1 pixels"), "on off"),
    "recurrence.stepwise": Effect("recurrent", launches, "off on"),
    "launch.dependent": Effect("encoder", kernels_with("hr.wait()"), "off on"),
    "launch.release": Effect("encoder", work_before_the_release, "early started late"),
    "launch.prefetch": Effect("encoder", kernels_with("hr.prefetch"), "off on"),
    "launch.preload": Effect("encoder", loads_before_the_wait, "off on"),
    "launch.spend_registers": Effect("encoder", lambda built: sum(k.blocks for k in built.kernels), "off on"),
    "launch.streams": Effect("branches", lambda built: len({step["stream"] for step in built.steps}), "1 2 3 4"),
    "memory.reuse": Effect("encoder", lambda built: built.described["arena_bytes"], "on off"),
}
TIMED = (
    "tactic.budget",
    "tactic.rehearse",
    "tactic.per_kernel",
    "tactic.borrow",
    "matmul.specialised",
    "matmul.cluster",
    "attention.specialised",
    "recurrence.cluster",
    *(knob.name for knob in KNOBS if knob.name.startswith("ptxas.")),
)
"""These act only with a GPU or a compiler, and have tests of their own, below and in autotune/ and codegen/."""
CALIBRATED = tuple(knob.name for knob in KNOBS if knob.name.startswith("precision."))
"""These, and the values fp8 and int8, need samples, names or other tolerances, and have tests of their own."""

_right_programs = set()


def checked(model, device, route):
    """An engine that gives ONNX Runtime's answer. Many knobs share a default program, which is run once."""
    case = MODELS[model]
    engine = hotroute.build(case.model, device, "fp16", route=route)
    described = engine.describe()
    if (program := (model, device, described["fingerprint"])) not in _right_programs:
        tolerance = TOLERANCES[KNOBS.parse(described["route"])[KNOBS["precision"]]]
        assert_close(engine.run(case.feeds[0]), case.expected(case.feeds[0]), tolerance)
        _right_programs.add(program)
    return described


def test_there_are_enough_knobs_and_no_stale_tests():
    assert {*EFFECTS, *TIMED, *CALIBRATED} <= {knob.name for knob in KNOBS} and len(EFFECTS) >= 25


@pytest.mark.parametrize("name", [knob.name for knob in KNOBS if knob.name not in TIMED + CALIBRATED])
def test_a_knob_changes_the_program_and_keeps_the_answer(name, monkeypatch):
    assert name in EFFECTS, f"-{name} needs an entry in EFFECTS"
    effect, load, kernels = EFFECTS[name], SimDevice.load, []
    values = effect.rising.split()
    assert set(map(spell, KNOBS[name].values)) - {"auto", "fp8", "int8"} <= set(values), "every value needs a test"
    monkeypatch.setattr(SimDevice, "load", lambda device, kernel: kernels.append(kernel) or load(device, kernel))
    measures, programs = [], set()
    for value in values:
        kernels.clear()
        described = checked(effect.model, "sim", f"{effect.base} -{name}={value}")
        measures.append(effect.measure(Built(MODELS[effect.model], described["route"], described, kernels)))
        programs.add(described["fingerprint"])
    assert measures == sorted(set(measures)) and len(programs) == len(values)


@pytest.fixture
def timings(tmp_path, monkeypatch):
    """Says how many tactics this test has timed."""
    (path := tmp_path / "timings.jsonl").touch()
    monkeypatch.setattr(compiler, "TimingCache", lambda _: TimingCache(path))
    return lambda: path.read_text().count('"us":')


@pytest.mark.gpu
def test_a_larger_budget_times_more_tactics(timings):
    counts = []
    for budget in (0, 100, 400):
        checked("two layers", "cuda", f"-tactic.budget={budget} -tactic.rehearse=off")
        counts.append(timings())
    assert 0 == counts[0] < counts[1] < counts[2]


@pytest.mark.gpu
def test_a_rehearsal_can_overrule_the_timings_of_single_kernels(timings, monkeypatch):
    """Each rival is really timed, and then declared the winner, so that the outcome does not rest on noise."""
    contests, screened, beats = [], whole_model_timing._screened, whole_model_timing.beats

    def last_first(measure, graphs):
        assert all(milliseconds > 0 for milliseconds in screened(measure, graphs).values())
        return {candidate: 1 + place / 1000 for place, candidate in enumerate(reversed(graphs))}

    monkeypatch.setattr(whole_model_timing, "_screened", last_first)
    monkeypatch.setattr(
        whole_model_timing, "beats", lambda *given: contests.append(beats(*given)) or len(contests) == 1
    )
    alone = checked("two layers", "cuda", "-tactic.budget=100 -tactic.rehearse=off")
    assert timings() and not contests
    rehearsed = checked("two layers", "cuda", "-tactic.budget=100 -tactic.rehearse=on")
    assert contests and rehearsed["fingerprint"] != alone["fingerprint"]
