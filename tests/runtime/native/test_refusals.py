"""What libhotroute refuses before it looks for a GPU."""

import re
import subprocess
from dataclasses import dataclass, replace
from importlib.metadata import files
from pathlib import Path

import pytest

from hotroute.plan import flat
from hotroute.plan.file import read_plan, write_plan
from hotroute.plan.flat_sizes import NotNative
from hotroute.plan.program import Gemm, Step
from hotroute.runtime.native.library import FOLDER
from tests.runtime.native.binding import DAMAGED, IO, UNSUPPORTED, Engine, Failure

OLD = Path(__file__).parents[2] / "formats/v1"


@pytest.mark.parametrize(
    ("name", "message"),
    [("islands", r"node '\w+' \(\w+\) runs on the CPU.*--strict"), ("stripped", "hotroute refit"), ("cpu", "no GPU k")],
)
def test_a_plan_that_needs_python_is_refused_with_the_cure(name, message, tmp_path):
    with pytest.raises(Failure, match=f"^{UNSUPPORTED}: .*format 1.*hotroute rebuild"):
        Engine(OLD / f"{name}.plan")
    write_plan(read_plan(OLD / f"{name}.plan"), path := tmp_path / "new.plan")
    with pytest.raises(Failure, match=f"^{UNSUPPORTED}: .*{message}"):
        Engine(path)


def test_a_sparse_matmul_is_refused_with_the_route_that_avoids_it(tmp_path):
    plan = read_plan(OLD / "library.plan")
    (program,) = plan.programs
    steps = (replace(s, call=replace(s.call, sparse=True)) if isinstance(s.call, Gemm) else s for s in program.steps)
    write_plan(replace(plan, programs=(replace(program, steps=tuple(steps)),)), path := tmp_path / "sparse.plan")
    with pytest.raises(Failure, match=r"cuSPARSELt.*-matmul\.sparse=off"):
        Engine(path)


def test_a_field_that_the_schema_gains_is_refused_once_it_is_set():
    grown = dataclass(frozen=True)(type("Step", (Step,), {"__annotations__": {"repeats": int}, "repeats": 1}))
    plan = read_plan(OLD / "kernels.plan")

    def flattened(**fields):
        steps = tuple(grown(**vars(step), **fields) for step in plan.programs[0].steps)
        members = {key: key for key in plan.binaries}
        return flat.flatten([replace(plan.programs[0], steps=steps)], plan.binaries, members, "sm_90", {}, 0)

    assert flattened()
    with pytest.raises(NotNative, match=r"Step\.repeats"):
        flattened(repeats=2)


def test_what_is_not_a_plan_is_refused(tmp_path):
    for given, status in ((tmp_path / "absent", IO), (tmp_path, IO), (Path(__file__), DAMAGED), (b"", DAMAGED)):
        with pytest.raises(Failure, match=f"^{status}: "):
            Engine(given)


def test_the_binding_agrees_with_cudas_header(tmp_path):
    header = next((file.locate() for file in files("nvidia-cuda-runtime") if file.name == "cuda.h"), None)
    text = (FOLDER / "driver.h").read_text()
    facts = [name for name, _ in re.findall(r"X\((CU\w+), (\d+)\)", text)]
    facts += [f"sizeof({name})" for name in re.findall(r"^} (CU\w+);", text, re.MULTILINE)]
    facts += ["offsetof(CUlaunchConfig, attrs)", "offsetof(CUDA_KERNEL_NODE_PARAMS, kernelParams)"]
    facts += ["offsetof(CUlaunchAttribute, value)", "offsetof(CUgraphEdgeData, type)"]
    body = "".join(f'printf("{fact} %ld\\n", (long){fact});' for fact in facts)

    def seen_through(include):
        source = f'#include <stddef.h>\n#include <stdio.h>\n#include "{include}"\nint main(void) {{ {body} }}'
        subprocess.run(["cc", "-xc", "-", "-o", tmp_path / "facts"], input=source, text=True, check=True)
        return subprocess.check_output(tmp_path / "facts", text=True)

    assert len(facts) > 25 and seen_through(FOLDER / "driver.h") == seen_through(header)
