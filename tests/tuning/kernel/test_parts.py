"""The parts that start no worker: spaces, ACF packs, arguments, formulas and the gate."""

import json
import shutil
import struct
import zipfile
from pathlib import Path
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest

from hotroute import Error
from hotroute.tuning.kernel import catalog
from hotroute.tuning.kernel.accuracy import KernelGate
from hotroute.tuning.kernel.acf import read_acfs
from hotroute.tuning.kernel.compilers import Compiler
from hotroute.tuning.kernel.cubin import Compiled
from hotroute.tuning.kernel.formula import Formula
from hotroute.tuning.kernel.knobs import Knobs
from hotroute.tuning.kernel.workload import Workload

NVCC = Compiler("nvcc", "nvcc", (13, 3, 73))


def names(compiler=NVCC, choice="standard", folder=None):
    return {control.name for control in catalog.read_catalog(compiler, choice, folder).variant}


def knobs(checked=True, **given):
    request = dict.fromkeys(["space", "controls", "spaces", "acf", "metric", "threshold"]) | {"constraints": ()}
    subject = SimpleNamespace(compiler=NVCC, scalars={}, reads=lambda knob: knob.startswith("D"))
    return Knobs(subject, SimpleNamespace(**request | given), checked)


def searched(**given):
    return {axis.name for axis in knobs(**given).space.axes if len(axis.values) > 1}


@pytest.fixture
def spaces(tmp_path):
    return shutil.copytree(Path(catalog.__file__).with_name("spaces"), tmp_path / "spaces")


def test_controls_follow_the_compiler_its_version_and_the_variant():
    assert names() - names(Compiler("ptxas", "", NVCC.version)) >= {"use_fast_math", "extra-device-vectorization"}
    assert "maxnreg" in names(Compiler("triton", "", (12, 8))) - names()
    assert names(choice="wide") - names(Compiler("nvcc", "", (12, 8)), "wide") == {"Ofast-compile"}
    assert names(choice="none") == set() and names() < names(choice="wide")


def test_a_tag_pins_the_controls(spaces):
    manifest = json.loads((spaces / "manifest.json").read_text())
    manifest["tags"]["v2"] = manifest["tags"]["v1"][:1]
    (spaces / "manifest.json").write_text(json.dumps(manifest))
    assert names(folder=spaces) == {"maxrregcount"} and names(choice="standard@v1", folder=spaces) == names()
    with pytest.raises(Error, match="no tag 'v3'; use one of v1, v2"):
        names(choice="standard@v3", folder=spaces)


@pytest.mark.parametrize(
    ("file", "old", "new", "message"),
    [
        ("v1/ptxas.json", "10]", "11]", r"The sha256 of .*ptxas\.json is"),
        ("v1/ptxas.json", "10]", "9]", r"The size of .*ptxas\.json is"),
        ("manifest.json", "v1/ptxas.json", "../ptxas.json", "outside its folder"),
        ("manifest.json", '"since"', '"from"', "malformed"),
    ],
)
def test_a_damaged_folder_of_spaces_is_refused(spaces, file, old, new, message):
    (spaces / file).write_text((spaces / file).read_text().replace(old, new))
    with pytest.raises(Error, match=message):
        names(folder=spaces)


def test_curated_controls_are_searched_unless_the_space_searches_one():
    assert searched(space="-DN=[1|2] -maxrregcount=48") == searched() - {"maxrregcount"} | {"DN"}
    assert searched(space="--maxrregcount=[32|48]") == {"maxrregcount"}
    assert searched(space="-maxrregcount=[32|48]", controls="standard") == searched()


def test_what_can_change_results_is_searched_only_under_a_gate(tmp_path):
    assert searched(threshold=4) - searched() == {"use_fast_math", "fmad", "ftz", "prec-div", "prec-sqrt"}
    with pytest.raises(Error, match="-use_fast_math can change results"):
        knobs(checked=False, space="-use_fast_math=[on|off]")
    fixed = knobs(checked=False, space="-use_fast_math=on")
    assert fixed.settings(fixed.default).nvcc_flags() == ["--use_fast_math"]
    (acf := tmp_path / "a.bin").write_bytes(b"?")
    with pytest.raises(Error, match="An ACF can change results"):
        knobs(checked=False, acf=acf)


@pytest.mark.parametrize("entry", ["../out.acf", "/tmp/out.acf", "a/../../notes.txt", "..\\out.acf", "C:out.acf"])
def test_a_pack_whose_entry_leaves_its_folder_is_refused(tmp_path, entry):
    with zipfile.ZipFile(pack := tmp_path / "pack.zip", "w") as archive:
        archive.writestr("fine.acf", "?")
        archive.writestr(entry, "?")
    with pytest.raises(Error, match="leaves the pack's folder") as refusal:
        read_acfs(pack, NVCC)
    assert repr(entry) in str(refusal.value)


def test_acfs_come_from_a_folder_and_need_a_recent_compiler(tmp_path):
    with pytest.raises(Error, match="holds no file named"):
        read_acfs(tmp_path, NVCC)
    for name in ("b.acf", "a.acf", "broken.zip"):
        (tmp_path / name).write_text(name)
    assert [(name, acf.content) for name, acf in read_acfs(tmp_path, NVCC).items()] == [
        ("a.acf", b"a.acf"),
        ("b.acf", b"b.acf"),
    ]
    with pytest.raises(Error, match=r"broken\.zip is damaged"):
        read_acfs(tmp_path / "broken.zip", NVCC)
    with pytest.raises(Error, match=r"needs CUDA 13\.3 or later, and nvcc is nvcc 13\.0\.88"):
        read_acfs(tmp_path, Compiler("nvcc", "nvcc", (13, 0, 88)))


def launch(**sample):
    ptx = ".entry k(\n.param .u64 .ptr .global .align 1 k_0, // (x)\n.param .f64 k_1, .param .u32 k_2)"
    return Workload([sample], "cdiv(n, T), 2", ("T", 4), "8 * T").launch(0, Compiled(b"", ptx, ""), "k", {"T": 8})


def test_arguments_are_packed_as_the_ptx_declares_them():
    made = launch(x=np.zeros(1), a=np.array(-2), n=17)
    assert made.arguments == ("x", struct.pack("<d", -2), struct.pack("<i", 17))
    assert (made.grid, made.block, made.shared) == ((3, 2, 1), (8, 4, 1), 64)


@pytest.mark.parametrize(
    ("sample", "message"),
    [
        ({"x": np.zeros(1), "n": 1}, "k has 3 parameters, but each sample has 2"),
        ({"a": 1, "x": np.zeros(1), "n": 1}, "x is an array, which does not fit"),
        ({"x": np.zeros(1), "a": 1, "n": 1.5}, "n is 1.5, which does not fit"),
        ({"x": np.zeros(1), "a": 1, "n": 1 << 32}, "n is 4294967296, which does not fit"),
        ({"x": [1], "a": 1, "n": 1}, "x must be a number or a NumPy array"),
        ({"x": np.zeros(1), "a": 1, "m": 1}, "uses n, which is no knob"),
    ],
)
def test_arguments_that_a_kernel_would_misread_are_refused(sample, message):
    with pytest.raises(Error, match=message):
        launch(**sample)


@pytest.mark.parametrize("text", ["n.real", "n[0]", "lambda: 1", "1 +"])
def test_a_formula_is_only_arithmetic(text):
    with pytest.raises(Error, match="is not a formula"):
        Formula("grid", text)


@pytest.mark.parametrize("dtype", [np.float64, np.float32, np.float16, ml_dtypes.bfloat16, np.complex64])
def test_the_gate_allows_rounding_but_not_one_wrong_element(dtype):
    reference = np.random.default_rng(0).uniform(1, 2, 100_000).astype(dtype)
    gate = KernelGate([{"y": reference}], None, None)
    assert gate.judge([{"y": reference + reference.dtype.type(2 * ml_dtypes.finfo(dtype).eps)}]).passed
    wrong = reference.copy()
    wrong[-1] *= 1.25
    assert not gate.judge([{"y": wrong}]).passed


@pytest.mark.parametrize("size", [1e-6, 1, 30])
@pytest.mark.parametrize("masked", [1, 2016, 4000])
@pytest.mark.parametrize("dtype, fill", [("f4", -1e9), ("f4", -3.4e38), ("f4", -1e4), ("f2", -1e4), ("f8", -1e308)])
def test_a_mask_does_not_hide_a_wrong_element(dtype, fill, masked, size):
    scores = np.random.default_rng(0).standard_normal(4096) * size
    scores[-1] = size
    scores[:masked] += fill
    gate, wrong = KernelGate([{"y": scores.astype(dtype)}], None, None), scores.astype(dtype)
    assert gate.judge([{"y": (scores * (1 - 2 * float(np.finfo(dtype).eps))).astype(dtype)}]).passed
    wrong[-1] -= max(size / 10, np.finfo(dtype).smallest_normal / 50)
    assert not gate.judge([{"y": wrong}]).passed


@pytest.mark.parametrize("reference", [[0, -1e9], [1, -1e4], [0, 1, -1e9], [0.5, -1e4, -1e9, -3e38], [1, -100, -100]])
def test_fills_do_not_hide_an_error_in_an_output_of_few_values(reference):
    reference = np.tile(np.float32(reference), 50)
    wrong = reference.copy()
    wrong[0] += 1e-3
    assert not KernelGate([{"y": reference}], None, None).judge([{"y": wrong}]).passed


@pytest.mark.parametrize("kind", ["plain", "causal", "relu", "loud rows", "equal rows", "inverse"])
@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_sums_in_another_order_pass(kind, dtype):
    for seed in range(50):
        a, b = np.random.default_rng(seed).standard_normal((2, 32, 32))
        a = np.linalg.qr(a)[0] if kind == "inverse" else a[[0] * 32] if kind == "equal rows" else a
        a[:8] *= 300 if kind == "loud rows" else 1
        terms = (a[:, None] * (a if kind == "inverse" else b)).astype(np.float32)
        sums = np.stack([terms.cumsum(-1)[..., -1], terms[..., ::-1].cumsum(-1)[..., -1]])
        sums = np.where(np.tri(32), sums, -6e4) if kind == "causal" else sums.clip(0) if kind == "relu" else sums
        reference, other = sums.astype(dtype)
        assert KernelGate([{"y": reference}], None, None).judge([{"y": other}]).passed, seed


def test_the_gate_wants_integers_exact():
    gate = KernelGate([{"y": np.array([1 << 60, 5])}], None, None)
    assert gate.judge([{"y": np.array([1 << 60, 5])}]).passed
    assert not gate.judge([{"y": np.array([(1 << 60) + 1, 5])}]).passed


def test_an_entry_is_a_whole_name():
    symbols = {  # From nvcc 13.0.
        "scale": "_Z5scalePf",
        "scale_and_shift": "_Z15scale_and_shiftPf",
        "deep": "_ZN1a1b4deepILi3EEEvPf",
        "hidden": "_ZN36_GLOBAL__N__3ad4d9e9_4_k_cu_57f012b46hiddenEPf",
        "by_value": "_Z8by_value5scale",
        "plain": "plain",
    }
    compiled = Compiled(b"", "", "".join(f"Compiling entry function '{symbol}'" for symbol in symbols.values()))
    for name, symbol in symbols.items():
        assert compiled.entries(name) == compiled.entries(symbol) == [symbol]


@pytest.mark.parametrize("constraint", ["N > 1, A < 1", "N > 1 and A != 1.5"])
def test_a_constraint_may_have_commas_and_fractions(constraint):
    space = knobs(space="-DN=[2|1] -DA=[0.50|1.5]", controls="none", constraints=[constraint]).space
    assert list(map(space.config, space.points())) == [{"DN": 2, "DA": "0.50"}]
