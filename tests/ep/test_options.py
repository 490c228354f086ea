import gc
import re
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import onnx
import pytest

import hotroute
from hotroute.core.options import BuildOptions
from hotroute.ep import contexts, engines
from hotroute.runtime.cuda.device import CudaDevice
from hotroute.tuning.engine.model import TunedModel
from hotroute.tuning.journal import Journal
from hotroute.tuning.trial import Status, Trial
from tests.compiler.models import Case
from tests.ep.sessions import FAILURE, GPU_MEMORY, assert_matches, dense, profile, session, split, what_ran
from tests.model.text import model, normal

CHAIN = model(
    "(float[64, 32] x) => (float[64, 32] y) { a = MatMul(x, w)  b = Sin(a)  y = MatMul(b, w) }", w=normal(32, 32)
)


def route_of(device="sim", source=None, **options):
    """The route of the plan that a session caches."""
    session(source or dense(), device, trt_engine_cache_enable=1, **options)
    (plan,) = Path().glob("*.plan")
    return hotroute.load(plan, device).describe()["route"]


@pytest.mark.parametrize(
    ("options", "route"),
    [
        ({"trt_fp16_enable": True}, "-precision=fp16"),
        ({"trt_bf16_enable": 1}, "-precision=bf16"),
        ({"trt_builder_optimization_level": 5}, "-tactic.budget=1200"),
        ({"trt_build_heuristics_enable": "true"}, "-tactic.budget=0"),
        ({"trt_tactic_sources": "-CUDNN,-CUBLAS_LT"}, "-matmul.cublaslt=off"),
        ({"trt_fp16_enable": 1, "hotroute_route": "-precision=tf32"}, "-precision=tf32"),
        ({"trt_sparsity_enable": 0, "trt_force_timing_cache": 1}, "-matmul.sparse=off -tactic.borrow=on"),
        ({"trt_sparsity_enable": 1, "trt_auxiliary_streams": 7}, "-matmul.sparse=auto -launch.streams=4"),
        ({"trt_fp16_enable": 1, "trt_layer_norm_fp32_fallback": 1}, "-precision=fp16"),
        ({"device": "cpu", "trt_int8_enable": 1}, "-precision=int8"),
        ({"trt_dla_enable": False, "trt_dla_core": 0, "trt_auxiliary_streams": -1, "device_id": 0}, ""),
    ],
)
def test_options_set_the_route(options, route):
    assert route_of(**options) == route


def test_fp16_changes_the_answers_a_little(device_name):
    ours = session(dense(), device_name, trt_fp16_enable=True)
    assert_matches(ours, dense(), 2e-2, x=normal(3, 32))
    with pytest.raises(AssertionError):
        assert_matches(ours, dense(), x=normal(3, 32))


@pytest.mark.parametrize("norm", ["LayerNormalization", "SimplifiedLayerNormalization"])
def test_the_norm_fallback_stores_a_norms_input_in_float32(norm):
    source = Case(
        f"(float[4, 32] x) => (float[4, 32] y) {{ a = MatMul(x, w)  b = {norm}(a, gain)  y = MatMul(b, w) }}",
        {"w": normal(32, 32), "gain": normal(32)},
        [],
    ).model
    stored = []
    for fallback in (0, 1):
        cache = {"trt_engine_cache_enable": 1, "trt_engine_cache_path": f"cache{fallback}"}
        session(source, "sim", trt_fp16_enable=1, trt_layer_norm_fp32_fallback=fallback, **cache)
        (plan,) = Path(f"cache{fallback}").glob("*.plan")
        stored.append(hotroute.load(plan, "sim").describe()["steps"][0]["bytes"])
    assert stored[1] - stored[0] == 4 * 32 * 2


@pytest.fixture
def swept():
    """Writes a model, and a journal of it in which fp16 wins."""
    onnx.save(dense(), "model.onnx")
    trials = [("fp32", Status.OK, 3.0), ("fp16", Status.OK, 2.0), ("bf16", Status.INACCURATE, 1.0)]
    with Journal("sweep.jsonl", TunedModel("model.onnx", BuildOptions("sim")).fingerprints()) as journal:
        for index, (precision, status, time) in enumerate(trials):
            journal.append(Trial(index, {"precision": precision}, status, time))


def test_a_journal_gives_its_fastest_passing_route(swept):
    assert route_of(source="model.onnx", hotroute_journal="sweep.jsonl") == "-precision=fp16"


@pytest.mark.parametrize("other", [dense(seed=1), dense(batch=4)])
def test_the_journal_of_another_model_is_refused(swept, other):
    onnx.save(other, "other.onnx")
    with pytest.raises(FAILURE, match="is of another model"):
        session("other.onnx", hotroute_journal="sweep.jsonl")


def test_a_model_from_memory_gets_only_the_default_route_of_a_journal(swept, caplog):
    assert route_of(hotroute_journal="sweep.jsonl") == "-precision=fp32"
    assert "no ONNX file to compare" in caplog.text


def test_a_journal_that_an_earlier_gate_scored_gives_only_its_default_route(caplog):
    assert (
        route_of(hotroute_journal=Path(__file__).parents[1] / "formats/v1/journal.jsonl", device="cpu")
        == "-threads=0 -spin=on"
    )
    assert "earlier version of the accuracy gate" in caplog.text


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"trt_fp16_enabled": 1}, "no option 'trt_fp16_enabled'; did you mean trt_fp16_enable?"),
        ({"trt_fp16_enable": "yes"}, "trt_fp16_enable is 'yes'; use 1 or 0"),
        ({"trt_builder_optimization_level": 6}, "an integer from 0 to 5"),
        ({"trt_fp16_enable": 1, "trt_bf16_enable": 1}, "keep one"),
        ({"device": "cpu", "trt_fp16_enable": 1}, "trt_fp16_enable asks for -precision=fp16, which cpu does not offer"),
        ({"device": "cpu", "trt_cuda_graph_enable": 1}, "trt_cuda_graph_enable needs a GPU"),
        ({"device": "tpu"}, "Unknown device 'tpu'"),
        ({"device": "auto", "device_id": 99}, "Cannot use cuda:99"),
        ({"device_id": 1}, "leave out one of them"),
        ({"hotroute_route": "-nonsense=1"}, "Unknown knob"),
        ({"hotroute_journal": "missing.jsonl"}, "Cannot read the journal"),
        ({"device": "sim", "hotroute_route": "-precision=fp8"}, "A session has none for the route"),
        ({"trt_tactic_sources": "+CUDNN"}, "the only library in use"),
        ({"trt_engine_cache_prefix": "../x"}, "must not hold a '/'"),
        ({"user_compute_stream": 64}, "add the provider HotrouteCudaExecutionProvider"),
        ({"trt_int8_enable": 1}, "int8 needs ranges"),
        ({"trt_dla_enable": 1}, "not for the DLA"),
        ({"trt_dla_core": 2}, "trt_dla_core is not available"),
        ({"hotroute_route": "-precision=int8", "trt_int8_calibration_table_name": "absent"}, "Cannot read the calib"),
        ({"device": "cpu", "trt_sparsity_enable": 1}, "which cpu does not offer"),
        ({"trt_extra_plugin_lib_paths": "plugin.so"}, "is native code"),
        ({"trt_profile_min_shapes": "x:1x32"}, "must name the same inputs"),
        (profile("x=1x32", "x:1x32", "x:1x32"), "Cannot read 'x=1x32'"),
        (profile("z:1x32", "z:1x32", "z:1x32"), "no input 'z'"),
        (profile("x:1x32", "x:2x32", "x:3x32"), "the model fixes it at 3"),
        (profile("x:3x32", "x:2x32", "x:3x32"), "min <= opt <= max"),
    ],
)
def test_a_bad_option_fails_the_session(options, message):
    with pytest.raises(FAILURE, match=re.escape(message)):
        session(dense(), **options)


@pytest.mark.parametrize(
    ("source", "options", "ran"),
    [
        (CHAIN, {"trt_op_types_to_exclude": "Cos, Sin"}, (2, ["Sin"])),
        (CHAIN, {"trt_min_subgraph_size": 3}, (1, [])),
        (CHAIN, {"trt_min_subgraph_size": 4}, (0, ["MatMul", "MatMul", "Sin"])),
        (split(), {"trt_max_partition_iterations": 2}, (1, ["Det", "Tanh"])),
    ],
)
def test_options_limit_what_is_claimed(source, options, ran):
    ours = session(source, "cpu", **options)
    assert_matches(ours, source, x=normal(*ours.get_inputs()[0].shape))
    assert what_ran(ours) == ran


def test_the_workspace_limit():
    needed = hotroute.build(CHAIN, "sim").describe()["arena_bytes"]
    session(CHAIN, trt_max_workspace_size=needed)
    with pytest.raises(FAILURE, match=f"needs {needed} bytes"):
        session(CHAIN, trt_max_workspace_size=needed - 1)


@pytest.mark.parametrize("shared", [False, True])
def test_partitions_share_their_working_memory(gpu_like, shared, monkeypatch):
    source = model(
        """(float[16, 32] x) => (float[16, 32] y) {
            a = MatMul(x, u)  b = MatMul(a, u)  c = Sin(b)  d = MatMul(c, v)  y = MatMul(d, w)
        }""",
        u=normal(32, 32) / 4,
        v=normal(32, 256) / 4,
        w=normal(256, 32) / 4,
    )
    arenas, schedule = [], contexts.DirectContext._schedule

    def noting(self, *arguments):
        arenas.append(weakref.ref(self._storage.arena))
        return schedule(self, *arguments)

    monkeypatch.setattr(contexts.DirectContext, "_schedule", noting)
    ours = session(source, gpu_like, trt_op_types_to_exclude="Sin", trt_context_memory_sharing_enable=shared)
    assert_matches(ours, source, x=normal(16, 32))
    gc.collect()
    assert len({arena() for arena in arenas} - {None}) == (1 if shared else 2)
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda seed: assert_matches(ours, source, x=normal(16, 32, seed=seed)), range(6)))
    assert what_ran(ours) == (2, ["Sin"])


def test_dumped_subgraphs_are_models():
    ours = session(dense(), trt_dump_subgraphs=1)
    (dumped,) = Path().glob("hotroute_subgraph_*/model.onnx")
    assert_matches(ours, dumped, x=normal(3, 32))


def test_the_detailed_log_lists_steps(capfd):
    for detailed in (False, True):
        session(dense(), trt_detailed_build_log=detailed)
        assert ("Step 0: matmul" in capfd.readouterr().err) == detailed


@pytest.mark.parametrize("sequential", [False, True])
def test_sequential_builds_hold_one_lock(sequential, monkeypatch):
    held, open_compiler = [], engines.open_compiler
    monkeypatch.setattr(
        engines, "open_compiler", lambda *a: held.append(engines._ONE_BUILD.locked()) or open_compiler(*a)
    )
    session(dense(), "cpu", trt_force_sequential_engine_build=sequential)
    assert held == [sequential]


@pytest.mark.gpu
@pytest.mark.parametrize("device", ["cuda", GPU_MEMORY])
@pytest.mark.parametrize("graphs", [False, True])
def test_cuda_graphs_replay_with_changed_inputs(device, graphs, monkeypatch):
    ours = session(dense(), device, trt_cuda_graph_enable=graphs)
    captures, capture = [], CudaDevice.capture
    monkeypatch.setattr(CudaDevice, "capture", lambda *arguments: captures.append(1) or capture(*arguments))
    for seed in range(4):
        assert_matches(ours, dense(), x=normal(3, 32, seed=seed))
    assert len(captures) == graphs
    assert what_ran(ours) == (1, [])
