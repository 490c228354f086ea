"""Real compiles for GPUs that are not here."""

import re

import pytest

import hotroute
from hotroute.compiler.autotune.estimated import fault
from hotroute.compiler.codegen.matmul_tactics import PERSISTENT, TMA, matmul_tactics
from hotroute.compiler.ir.target import Target
from hotroute.compiler.knobs import KNOBS
from hotroute.compiler.toolchain.kernel_cache import KernelCache, own_folder
from hotroute.compiler.toolchain.pool import CompilePool
from hotroute.plan.file import read_plan
from hotroute.plan.program import Launch, TensorMap
from tests.compiler.models import CASES, Case, assert_close, dense
from tests.model.text import model


def launches(plan):
    return [step.call for step in plan.programs[0].steps if isinstance(step.call, Launch)]


@pytest.mark.parametrize("target", ["sm_80", "sm_90"])
def test_a_plan_is_written_without_a_gpu_and_uses_hopper_features_only_there(target, tmp_path):
    case, path = CASES["encoder"], tmp_path / "model.plan"
    hotroute.build(case.model, precision="fp16", route="-matmul.tma=on", target=target).save(path)
    plan = read_plan(path)
    assert plan.target == target and len(launches(plan)) >= 7
    assert all(plan.binaries[launch.kernel].cubin.startswith(b"\x7fELF") for launch in launches(plan))
    has_tma = any(isinstance(argument, TensorMap) for launch in launches(plan) for argument in launch.arguments)
    assert {has_tma, *(launch.dependent for launch in launches(plan))} == {target == "sm_90"}
    for device, tolerance in (("cpu", 1e-5), ("sim", 5e-3)):
        outputs = hotroute.load(path, device=device).run(case.feeds[0])
        assert_close(outputs, case.expected(case.feeds[0]), tolerance)


def test_a_mistyped_target_is_answered_with_the_real_ones():
    with pytest.raises(hotroute.Error, match=r"for sm_99\. That is none of sm_80, .*sm_90, .*check the target"):
        hotroute.build(model("(float[8, 8] x) => (float[8, 8] y) { y = Softmax(x) }"), target="sm_99")


def test_a_profile_that_cannot_vary_gives_the_static_kernels():
    def kernels(case, **options):
        return [step["kernel"] for step in hotroute.build(case.model, "sim", "fp16", **options).describe()["steps"]]

    assert kernels(CASES["dynamic encoder"], profile={"mask": [(2, 19)] * 3}) == kernels(CASES["encoder"])


def test_a_build_says_which_knobs_it_overrode(caplog):
    route = "-launch.dependent=on -matmul.tma=on -matmul.split_k=off -tactic.budget=100"
    described = hotroute.build(CASES["encoder"].model, "sim", route=route, target="sm_80").describe()
    assert described["route"] == route
    assert described["route_in_effect"] == "-launch.dependent=off -matmul.tma=off -matmul.split_k=off -tactic.budget=0"
    assert described["overrides"].keys() == {"launch.dependent", "matmul.tma", "tactic.budget"}
    assert "needs sm_90" in caplog.text


OPERANDS = {
    "a concatenation": ("a, b, c", "x = Concat<axis=1>(a, b, c)  y = MatMul(x, w)", 1536),
    "a product": ("a, b", "x = Mul(a, b)  y = MatMul(x, w)", 512),
    "a residual": ("a, b", "x = MatMul(a, w)  y = Add(x, b)", 512),
}


@pytest.mark.parametrize("name", OPERANDS)
@pytest.mark.parametrize("capability", [89, 90])
def test_the_largest_tilings_that_are_offered_fit_in_shared_memory(name, capability):
    names, nodes, depth = OPERANDS[name]
    inputs = ", ".join(f"float16[16384, 512] {each}" for each in names.split(", "))
    weights = {"w": dense(depth, 512).astype("float16")}
    [task] = Case(f"({inputs}) => (float16[16384, 512] y) {{ {nodes} }}", weights, []).scheduled("-precision=fp16")[1]
    target, largest = Target.typical(capability), {}
    for tactic in matmul_tactics(task.group, target, KNOBS.parse("-precision=fp16")):
        if tactic.traits in (set(), {TMA, PERSISTENT}):
            candidate = tactic.write()
            m, n, k, _, stages = map(int, re.findall(r"\d+", candidate.name)[:5])
            largest.setdefault(tactic.traits, []).append(((m + n) * k * stages + m * n, candidate))
    chosen = [candidate for each in largest.values() for _, candidate in sorted(each, key=lambda x: -x[0])[:2]]
    with CompilePool(capability, KernelCache(own_folder())) as pool:
        assert chosen and [fault(candidate, pool, target) for candidate in chosen] == [None] * len(chosen)
