"""ptxas controls on generated kernels, with the real compiler."""

import json
from dataclasses import replace
from importlib.resources import files

import pytest

import hotroute
from hotroute.compiler.autotune import ptxas
from hotroute.compiler.codegen.hopper.tactics import specialised_tactics
from hotroute.compiler.codegen.matmul import Tiling, write_matmul
from hotroute.compiler.codegen.tactics import allowed, tactics
from hotroute.compiler.ir.target import Target
from hotroute.compiler.knobs import KNOBS
from hotroute.compiler.toolchain.kernel_cache import KernelCache
from hotroute.compiler.toolchain.pool import CompileError, CompilePool
from tests.compiler.codegen import test_specialised
from tests.compiler.models import CASES, Case, assert_close, dense, normal

LAYER = Case(
    "(float[256, 250] x) => (float[256, 256] y) { a = MatMul(x, w)  y = Erf(a) }",
    {"w": dense(250, 256)},
    [{"x": normal(256, 250)}],
)
ROUTE = "-precision=fp16 -matmul.cublaslt=off -matmul.tma=off -tactic.stage_operands=off"


@pytest.fixture(scope="module")
def candidate():
    route, (task,) = KNOBS.parse(ROUTE), LAYER.scheduled(ROUTE)[1]
    return allowed(tactics(task.group, Target.typical(90), route), route)[0].write()


def test_each_control_changes_the_cubin_and_nothing_else(candidate, tmp_path):
    with CompilePool(90, KernelCache(tmp_path), workers=1) as pool:
        plain = pool.submit(candidate.calls[0].source).result()
        for knob in ptxas.CONTROLS:
            routes = (KNOBS.parse(f"-{knob.name}={value}") for value in knob.values[1:])
            built = (pool.submit(ptxas.controlled(candidate, route).calls[0].source).result() for route in routes)
            changed = next((binary for binary in built if binary.cubin != plain.cubin), None)
            assert changed and replace(changed, cubin=plain.cubin) == plain, knob.name


def test_no_control_takes_registers_from_warps_that_trade_them():
    """A consumer would wait for ever for those that the producer was to give up."""
    route, (*_, task) = KNOBS.parse("-precision=fp16"), test_specialised.CASES["residual"]().scheduled(ROUTE)[1]
    written = (tactic.write() for tactic in specialised_tactics(task.group, test_specialised.SMALL_GPU, route))
    trading = next(each for each in written if each.calls[0].source.threads == 384)
    flags = {rival.calls[0].source.ptxas for rival in ptxas.rivals(trading, route)}
    assert "--opt-level=1" in flags and not any("maxrregcount" in each for each in flags)


def test_a_large_tile_keeps_its_loop_unless_the_route_says_otherwise(tmp_path):
    layer = Case("(float[256, 256] x) => (float[256, 256] y) { y = MatMul(x, w) }", {"w": dense(256, 256)}, [])
    (task,) = layer.scheduled(ROUTE)[1]

    def source(side, unroll):
        route = KNOBS.parse(f"{ROUTE} -matmul.unroll={unroll}")
        return write_matmul(task.group, Target.typical(90), route, Tiling(side, side, 64, 4, 3)).calls[0].source

    assert source(64, "none") != source(64, "small") == source(64, "all")
    assert source(128, "none") == source(128, "small") != source(128, "all")
    with CompilePool(90, KernelCache(tmp_path), workers=1) as pool:
        rolled, unrolled = (pool.submit(source(64, unroll)).result().cubin for unroll in ("none", "all"))
    assert len(rolled) < len(unrolled)


def test_a_control_runs_only_ptxas_on_the_cached_ptx(candidate, tmp_path):
    source, cache = candidate.calls[0].source, KernelCache(tmp_path)
    with CompilePool(90, cache, workers=1) as pool:
        expected = pool.submit(replace(source, ptxas="--opt-level=1")).result()
        unparsable = replace(source, text="not Triton")
        cache.put(unparsable, 90, *cache.get_with_ptx(source, 90))
        assert pool.submit(replace(unparsable, ptxas="--opt-level=1")).result() == expected
        with pytest.raises(CompileError, match="no-such-flag"):
            pool.submit(replace(source, ptxas="--no-such-flag")).result()


def test_the_controls_are_among_those_curated_as_keeping_results():
    folder = files("hotroute.tuning.kernel") / "spaces" / "v1"
    curated = [c for name in ("ptxas.json", "registers.json") for c in json.loads((folder / name).read_text()).values()]
    safe = {
        " ".join(c["arguments"]).format(value) for c in curated for value in c["values"] if not c["changes_results"]
    }
    assert {flags.format(value) for knob, flags in ptxas.CONTROLS.items() for value in knob.values[1:]} <= safe


def test_a_build_without_timing_says_that_it_left_the_controls_out():
    described = hotroute.build(LAYER.model, "sim", "fp16", route="-ptxas.opt_level=1 -ptxas.search=on").describe()
    assert described["overrides"].keys() == {"ptxas.opt_level", "ptxas.search"}


@pytest.mark.gpu
@pytest.mark.parametrize("route", ["-ptxas.search=on", "-ptxas.opt_level=1 -ptxas.load_cache=cs -ptxas.store_cache=wt"])
def test_controlled_kernels_keep_the_answer(route):
    case = CASES["encoder"]
    engine = hotroute.build(case.model, "cuda", "fp16", route=f"-tactic.budget=100 {route}")
    assert "search" in route or sum("ptxas.opt_level=1" in step["tactic"] for step in engine.describe()["steps"]) >= 4
    assert_close(engine.run(case.feeds[0]), case.expected(case.feeds[0]), 5e-3)


@pytest.mark.gpu
def test_a_search_ends_on_warp_specialised_kernels():
    test_specialised.require_hopper()
    case = test_specialised.layer(4096, 768, 3072, "y = Gelu(p)")
    engine = hotroute.build(case.model, "cuda", "fp16", route="-matmul.specialised=on -ptxas.search=on")
    assert_close(engine.run(case.feeds[0]), case.expected(case.feeds[0]), 5e-3)
