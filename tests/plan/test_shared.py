"""A full plan stores no weight twice, and still gives back its model bit for bit."""

import json
import zipfile

import numpy as np
import pytest

import hotroute
from hotroute import Error
from hotroute.core import tensors
from hotroute.plan import archive, file
from hotroute.plan.file import read_plan, write_plan
from tests.model.text import model, normal
from tests.plan.test_plan_file import edited

TEXT = """(int64[5] ids, float[1, 16, 6, 6] image) => (float[5, 96] y, float[1, 24, 4, 4] z) {
    e = Gather(table, ids)  a = MatMul(e, q)  b = MatMul(e, k)  c = Mul(a, b)  y = Gemm<transB=1>(c, out)
    z = Conv(image, filters) }"""


def network(dtype=np.float32):
    table = normal(1001, 128, seed=1)
    table[0] = 0
    table[3, :8] = [np.nan, np.inf, -np.inf, -0.0, 1e-30, 3e-8, 1e-6, 6e4]
    shapes = {"q": (128, 200), "k": (128, 200), "out": (96, 200), "filters": (24, 16, 3, 3)}
    values = {
        "table": table,
        **{name: normal(*shape, seed=n) / 50 for n, (name, shape) in enumerate(shapes.items(), 2)},
    }
    text = TEXT if dtype == np.float32 else TEXT.replace("float[", "float16[")
    return model(text, **{name: array.astype(dtype) for name, array in values.items()})


def joined(chunks):
    return b"".join(chunk.tobytes() for chunk in chunks)


@pytest.mark.parametrize("lazy", [False, True])
@pytest.mark.parametrize(
    ("dtype", "precision"), [(np.float32, "fp32"), (np.float32, "fp16"), (np.float32, "bf16"), (np.float16, "fp16")]
)
def test_the_weights_take_no_more_room_than_in_the_model(tmp_path, monkeypatch, dtype, precision, lazy):
    if lazy:
        monkeypatch.setattr(file, "_EAGER_BYTES", 0)
        monkeypatch.setattr(archive, "_CHUNK_BYTES", 5000)
        monkeypatch.setattr(tensors, "_PIECE", 700)
    built = hotroute.build(network(dtype), "sim", precision)
    built.save(path := tmp_path / "m.plan")
    original = joined(built.plan.source.weights)
    with zipfile.ZipFile(path) as opened:
        stored = sum(opened.getinfo(name).file_size for name in ("weights.bin", "source/weights.bin"))
        assert len(json.loads(opened.read("manifest.json"))["shared"]) == 5
    assert stored < 1.01 * len(original)
    plan = read_plan(path, thorough=True)
    assert joined(plan.source.weights) == original
    assert plan.source.weights.read(1000, len(original) - 1000).tobytes() == original[1000:-1000]
    write_plan(plan, tmp_path / "again.plan")
    assert (tmp_path / "again.plan").read_bytes() == path.read_bytes()


def test_a_matrix_that_is_split_along_k_is_found_too(tmp_path):
    text = "(float[20, 1024] x) => (float[20, 32] y) { p = MatMul(x, w)  y = LayerNormalization(p, gain) }"
    built = hotroute.build(model(text, w=normal(1024, 32), gain=normal(32)), "sim", "fp32")
    built.save(tmp_path / "m.plan")
    assert (tmp_path / "m.plan").stat().st_size < 1.5 * built.plan.weights_bytes
    assert joined(read_plan(tmp_path / "m.plan").source.weights) == joined(built.plan.source.weights)


def test_tensors_that_only_look_alike_stay_apart(tmp_path):
    first = normal(64, 64)
    second = np.where(np.arange(64)[:, None] > 40, normal(64, 64, seed=1), first)
    text = "(float[2, 64] x) => (float[2, 64] y) { a = MatMul(x, u)  b = Tanh(a)  y = MatMul(b, v) }"
    built = hotroute.build(model(text, u=first, v=second), "sim", "fp16")
    built.save(tmp_path / "m.plan")
    assert joined(read_plan(tmp_path / "m.plan").source.weights) == joined(built.plan.source.weights)


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("place", 1 << 30),
        ("place", -2),
        ("start", -1),
        ("strides", [0, 1]),
        ("shape", [1 << 20, 9]),
        ("stored", "object"),
    ],
)
def test_a_view_outside_the_weights_is_refused(tmp_path, field, value):
    hotroute.build(network(), "sim", "fp16").save(path := tmp_path / "m.plan")
    with pytest.raises(Error, match="damaged plan"):
        read_plan(edited(path.read_bytes(), "manifest.json", f"shared.0.{field}", value))
