"""The CUDA matrix-vector product with packed weights matches the group interpreter: on host threads, and on a GPU."""

import ctypes
import re
import subprocess
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

from hotroute.compiler.autotune.tactic_timer import agree
from hotroute.compiler.codegen.hopper.gemv import packed_gemv_tactics
from hotroute.compiler.ir.groups import Contraction
from hotroute.compiler.knobs import KNOBS
from hotroute.core.sizes import evaluate
from hotroute.plan.program import Pointer
from tests.compiler.codegen.test_packed_weights import dequantized, n_bits
from tests.compiler.codegen.test_specialised import SMALL_GPU, compiled, require_hopper
from tests.compiler.models import Case, dense, normal
from tests.compiler.stages import interpreted, matches_interpreter, sizes_of
from tests.runtime import decoders

ROUTE = KNOBS.parse("-precision=fp16 -precision.weights=int4")
FUNCTION_WITH_PTX = re.compile(r"^(?:template <[^\n]*> )?DEVICE [^\n]*\{(?:[^\n]*\}(?=\n)|\n.*?^\})", re.M | re.S)


def layer_norm_and_residual():
    text = """(float[rows, 1120] x, float[rows, 70] r) => (float[rows, 70] y) {
        t = LayerNormalization(x, gain, shift)  p = MatMul(t, w)  q = Add(p, b)  y = Add(q, r)
    }"""
    constants = {"gain": normal(1120), "shift": normal(1120), "w": dense(1120, 70), "b": normal(70)}
    feed = {"x": normal(3, 1120) + 1, "r": normal(3, 70)}
    return Case(text, constants, [feed], {"x": ((1, 1120), (1, 1120), (4, 1120))})


def decoder():
    case = decoders.concatenating()
    case.profile = decoders.profile(case, seq=(1, 1, 1))
    case.feeds.append(decoders.feed(case, 9, 1) | decoders.caches(case, 9))
    return case


CASES = {
    "norm and residual": layer_norm_and_residual,
    "8 bits": lambda: dequantized(1, 192, 12, np.int8, 16),
    "decoder": decoder,
    "one zero point": lambda: n_bits(1, 96, 20, 4, 32, None),
    "float zero points": lambda: n_bits(2, 64, 8, 4, 32, "floats"),
    "long blocks": lambda: dequantized(1, 4224, 75, ml_dtypes.int4, 128),
    "many tiles": lambda: n_bits(1, 2048, 1100, 4, 32, "codes"),
}


def products(name):
    """Each group with packed weights, its candidates, its operands once it has run, and the sizes."""
    case = CASES[name]()
    graph, tasks = case.scheduled(str(ROUTE))
    for task, operands in interpreted(graph, tasks, case.feeds[0]):
        if isinstance(group := task.group, Contraction) and group.packing:
            candidates = [tactic.write() for tactic in packed_gemv_tactics(group, SMALL_GPU, ROUTE)]
            assert candidates and np.std(operands[group.written[0]].astype("f")) > 0.01
            yield group, candidates, operands, sizes_of(graph, case.feeds[0])


def on_threads(group, candidate, operands, sizes, folder):
    (call,) = candidate.calls
    memory = [np.zeros_like(x) if slot in group.written else x.copy() for slot, x in enumerate(operands)]
    memory += [np.zeros(operand.size, operand.dtype) for operand in candidate.operands[len(memory) :]]
    arguments = ", ".join(
        f"Address{{{memory[x.buffer].ctypes.data}}}" if isinstance(x, Pointer) else str(evaluate(x.value, sizes))
        for x in call.call.arguments
    )
    blocks, source = evaluate(call.call.grid[0], sizes), call.source
    text = f"""#include "{Path(__file__).with_name("on_threads.hpp")}"
        {FUNCTION_WITH_PTX.sub(lambda found: "" if "asm" in found[0] else found[0], source.text)}
        struct Address {{ long at; template <class T> operator T*() const {{ return (T*)at; }} }};
        extern "C" void run() {{ launch({blocks}, {source.threads}, [] {{ {source.entry}({arguments}); }}); }}"""
    command = ["c++", "-std=c++20", "-shared", "-fPIC", "-pthread", "-xc++", "-", "-o", folder / f"{source.key}.so"]
    subprocess.run(command, input=text, text=True, check=True)
    ctypes.CDLL(command[-1]).run()
    return [memory[slot] for slot in group.written]


@pytest.mark.parametrize("name", list(CASES)[:3])
def test_the_widest_block_matches_the_interpreter_on_host_threads(name, tmp_path):
    group, (*_, widest), operands, sizes = next(products(name))
    results = on_threads(group, widest, operands, sizes, tmp_path)
    assert agree(group, results, [operands[slot] for slot in group.written]) and compiled([widest]) == []


@pytest.mark.gpu
@pytest.mark.parametrize("name", CASES)
def test_each_block_matches_the_interpreter(name):
    require_hopper()
    wrong = [
        [c.name for c in candidates if compiled([c]) or not matches_interpreter("cuda", group, c, operands, sizes)]
        for group, candidates, operands, sizes in products(name)
    ]
    assert wrong and not any(wrong), wrong
