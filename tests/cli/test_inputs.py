"""Inputs as people have them, through the commands."""

from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

MODEL, PLAN = "mes modèles/le réseau.onnx", "mes modèles/le réseau.plan"
X, IDS = "pixel values:0", "text/ids"
VALUES = {X: np.arange(6, dtype=np.float32).reshape(2, 3), IDS: np.array([7, 8, 9])}


@pytest.fixture
def run(cli):
    """Runs y = X + IDS, where X has an open axis."""
    graph = helper.make_graph(
        [helper.make_node("Cast", [IDS], ["f"], to=TensorProto.FLOAT), helper.make_node("Add", [X, "f"], ["y: é/0"])],
        "net",
        [
            helper.make_tensor_value_info(X, TensorProto.FLOAT, ["n", 3]),
            helper.make_tensor_value_info(IDS, TensorProto.INT64, [3]),
        ],
        [helper.make_tensor_value_info("y: é/0", TensorProto.FLOAT, ["n", 3])],
    )
    for folder in ("mes modèles", "les données"):
        Path(folder).mkdir()
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=9), MODEL)
    assert cli("build", MODEL, "--device", "cpu", "-o", PLAN, "--profile", f"{X}=1X3:2X3:4 x 3").status == 0
    return lambda *inputs: cli("run", PLAN, "--inputs", *(inputs or ["les données"]), "-o", "out.npz")


def save(name, array):
    path = Path("les données", name)
    path.parent.mkdir(exist_ok=True)
    np.save(path, array) if path.suffix == ".npy" else array.tofile(path)
    return path


def answer(finished):
    assert finished.status == 0, finished.err
    return np.load("out.npz")["y: é/0"].tolist()


def test_an_npz_of_other_types_and_layouts(run):
    np.savez("les données/a.npz", **{X: np.asfortranarray(VALUES[X], ">f8"), IDS: VALUES[IDS].astype(np.int32)})
    assert answer(run()) == [[7, 9, 11], [10, 12, 14]]


@pytest.mark.parametrize(
    "names",
    [
        ("pixel values:0.npy", "text_ids.npy"),
        ("0/pixel_values_0.npy", "0/text-ids.npy"),
        ("pixel_values_0.2X3.bin", "text_ids.RAW"),
    ],
)
def test_a_file_for_each_input(run, names):
    paths = list(map(save, names, VALUES.values()))
    assert answer(run()) == answer(run(*paths)) == [[7, 9, 11], [10, 12, 14]]


def test_a_raw_file_with_no_shape_has_one_row_or_is_refused(run):
    save("text_ids.bin", VALUES[IDS])
    save("pixel_values_0.bin", VALUES[X][0])
    assert answer(run()) == [[7, 9, 11]]
    save("pixel_values_0.bin", VALUES[X][0].astype(np.float64))  # as long as two rows
    assert "pixel_values_0.nx3.bin" in run().refusal


def test_what_is_ambiguous_is_refused_with_its_cause(run):
    x = save("pixel_values_0.npy", VALUES[X])
    assert "has 12 bytes, but 'text/ids' is 3 of int64" in run(x, save("text_ids.bin", np.int32([7, 8, 9]))).refusal
    assert "has a header" in run(x, save("a.npy", VALUES[IDS]).rename("les données/text_ids.bin")).refusal
    assert f"second file for {X!r}" in run(x, save("pixel-values-0.npy", VALUES[X])).refusal


def test_one_input_needs_no_name_and_raw_files_follow_io(cli):
    text = '<ir_version: 9, opset_import: ["": 18]> g (float[2] x) => (float[2] y) { y = Relu(x) }'
    onnx.save(onnx.parser.parse_model(text), "one.onnx")
    np.savez("unnamed.npz", np.array([-1, 2.5]))
    np.float16([-1, 2.5]).tofile("photo.7.bin")
    assert cli("build", "one.onnx", "--device", "cpu", "--io", "fp16", "--inputs", "photo.7.bin").status == 0
    for name in ("unnamed.npz", "photo.7.bin"):
        assert cli("run", "one.plan", "--inputs", name, "-o", f"{name}.npz").status == 0
        assert np.load(f"{name}.npz")["y"].tolist() == [0, 2.5]
    assert cli("check", "one.plan", "--inputs", "photo.7.bin").status == 0


def test_bench_without_inputs_asks_for_no_profile_on_the_cpu(cli, sample):
    cli("build", "models/net.onnx", "--device", "cpu")
    finished = cli("bench", "net.plan", "--duration", "0", "--json")
    assert finished.json["shapes"] == {"x": [1, 32], "shift": [1, 16]} and "profile" not in finished.err


def test_an_output_that_is_a_sequence_is_listed_and_not_written_or_scored(cli):
    text = """<ir_version: 9, opset_import: ["": 18]>
        g (float[3] x) => (seq(float[?]) y) <int64[2] cuts = {1, 2}> { y = SplitToSequence(x, cuts) }"""
    onnx.save(onnx.parser.parse_model(text), "cut.onnx")
    np.save("x.npy", np.float32([1, 2, 3]))
    assert cli("build", "cut.onnx", "--device", "cpu").status == 0
    plan = "cut.plan", "--inputs", "x.npy"
    assert cli("run", *plan, "--json").json["outputs"] == [{"name": "y", "dtype": "object", "shape": None}]
    assert "'y' is not a tensor" in cli("run", *plan, "-o", "out.npz").refusal
    assert "'y' is a sequence of tensors that differ in shape" in cli("check", *plan).refusal
