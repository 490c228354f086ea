from pathlib import Path

import numpy as np
import onnx
import pytest

from hotroute import Error
from hotroute.cli import arrays
from hotroute.core.tensors import BFLOAT16

MODEL = Path("models/net.onnx")


@pytest.fixture(autouse=True)
def in_a_folder_with_a_model(sample, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("data").mkdir()


def test_a_folder_of_npz_files_is_a_sample_each_in_name_order():
    for name, value in [("b", 2), ("a", 1)]:
        np.savez(f"data/{name}.npz", x=value)
    Path("data/notes.txt").write_text("not an array")
    assert arrays.read_for_model([Path("data")], MODEL) == [{"x": 1}, {"x": 2}]


def test_npy_files_named_after_the_inputs_make_one_sample():
    np.save("data/x.npy", 1)
    np.save("data/shift.npy", 2)
    assert arrays.read_for_model([Path("data")], MODEL) == [{"x": 1, "shift": 2}]
    np.save("data/other.npy", 3)
    with pytest.raises(Error, match=r"other\.npy.*x, shift"):
        arrays.read_for_model([Path("data")], MODEL)


def test_each_npy_file_is_a_sample_for_a_model_with_one_input():
    model = onnx.parser.parse_model('<opset_import: ["": 18]> g (float x) => (float y) { y = Relu(x) }')
    onnx.save(model, "one.onnx")
    np.save("data/cat.npy", 1)
    np.save("data/dog.npy", 2)
    assert arrays.read_for_model([Path("data")], Path("one.onnx")) == [{"x": 1}, {"x": 2}]


class Trap:
    def __reduce__(self):
        return Path.touch, (Path("unpickled"),)


@pytest.mark.parametrize(("save", "name"), [(np.save, "x.npy"), (np.savez, "x.npz")])
def test_pickles_are_never_loaded(save, name):
    save(name, np.array([Trap()]))
    with pytest.raises(Error, match="pickled"):
        arrays.read_for_model([Path(name)], MODEL)
    assert not Path("unpickled").exists()


@pytest.mark.parametrize(("save", "name"), [(np.save, "x.npy"), (np.savez_compressed, "x.npz")])
def test_a_file_cut_short_anywhere_is_refused_by_name(save, name):
    save(name, np.arange(8))
    whole = Path(name).read_bytes()
    for length in range(0, len(whole), 7):
        Path(name).write_bytes(whole[:length])
        with pytest.raises(Error, match=name):
            arrays.read_for_model([Path(name)], MODEL)


@pytest.mark.parametrize("path", ["data", "absent.npz", str(MODEL)])
def test_a_path_without_arrays_is_refused_by_name(path):
    with pytest.raises(Error, match=path):
        arrays.read_for_model([Path(path)], MODEL)


def test_any_output_name_and_type_can_be_read_back_without_pickle():
    outputs = {"file": np.arange(2), "a/b:0": np.array([1.5], BFLOAT16), "text": np.array(["é"], object)}
    arrays.write(Path("out.npz"), outputs)
    read = {name: array.tolist() for name, array in np.load("out.npz", allow_pickle=False).items()}
    assert read == {"file": [0, 1], "a/b:0": [1.5], "text": ["é"]}


@pytest.mark.parametrize("dtype", ["float8_e4m3fn", "float8_e5m2"])
def test_float8_outputs_are_written_as_numbers(dtype):
    arrays.write(Path("out.npz"), {"y": np.float32([1.5, -4]).astype(dtype)})
    assert np.load("out.npz")["y"].tolist() == [1.5, -4]
