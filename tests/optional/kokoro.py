"""Kokoro, with its trained weights, against ONNX Runtime. The simulator is too slow, so without a GPU NumPy evaluates
the graphs that the passes leave.

    pytest -s tests/optional/kokoro.py

Its waveform cannot be compared sample by sample: the vocoder reads the phases of a spectrum whose empty bins hold only
rounding errors. So the two sides of that spectrum are compared apart, and the whole by its spectrogram.

It needs huggingface_hub.
"""

import json
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import pytest

import hotroute
from hotroute.compiler.build import GpuCompiler
from hotroute.compiler.frontend.interface import with_interface
from hotroute.compiler.ir.evaluate import run_graph
from hotroute.compiler.knobs import KNOBS
from hotroute.compiler.pipeline import PASSES
from hotroute.core.options import BuildOptions
from hotroute.model import Model
from hotroute.plan.pipeline import Count
from tests.compiler.frontend.models import reference

PHONEMES = "h\u0259l\u02c8o\u028a."
"""For "hello"."""
PROFILE = {"input_ids": ((1, 3), (1, 64), (1, 512))}
BOUNDS = {"waveform": ((1, 600), (1, 96000), (1, 720000))}
PITCH = "/decoder/decoder/generator/Transpose_output_0"
SPECTRUM = "/decoder/decoder/generator/Concat_3_output_0"


@pytest.fixture
def download(request):
    def path(file):
        folder = request.config.getoption("--kokoro", default=None)
        if folder and (folder / file).exists():
            return folder / file
        return pytest.importorskip("huggingface_hub").hf_hub_download("onnx-community/Kokoro-82M-v1.0-ONNX", file)

    return path


@pytest.fixture
def feed(download):
    vocabulary = json.loads(Path(download("tokenizer.json")).read_text())["model"]["vocab"]
    style = np.fromfile(download("voices/af_heart.bin"), np.float32).reshape(-1, 1, 256)[len(PHONEMES)]
    return {"input_ids": np.array([[0, *map(vocabulary.get, PHONEMES), 0]]), "style": style, "speed": np.float32([1])}


def evaluated(proto, feed, precision, profile=PROFILE):
    options = BuildOptions("sim", profile=profile, bounds=(BOUNDS,), strict=True)
    partition, route = GpuCompiler(Model.open(proto), options)._profiles[0], KNOBS.parse(f"-precision={precision}")
    values, sizes = dict(feed), {}
    for spec in partition.outline.inputs:
        sizes |= zip(map(str, spec.shape), feed[spec.name].shape, strict=True)
    for stage in partition.stages:
        if isinstance(stage, Count):
            sizes |= zip(map(str, stage.sizes), values[stage.tensor].ravel().tolist(), strict=True)
        else:
            graph = with_interface(stage, half=False)
            for run in PASSES:
                graph = run(graph, route)
            values |= run_graph(graph, values, sizes)
    return [values[name] for name in partition.outline.results]


def on_the_gpu(proto, feed, precision, profile=PROFILE):
    engine = hotroute.build(proto, "cuda", precision, None, "-tactic.budget=0", profile | BOUNDS, strict=True)
    return list(engine.run(feed).values())


@pytest.fixture(params=[evaluated, pytest.param(on_the_gpu, marks=pytest.mark.gpu)])
def run(request):
    return request.param


def exposed(proto, *names):
    proto.graph.output.extend(onnx.helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, None) for name in names)
    return proto


def with_wide_stft(proto):
    place, stft = next(pair for pair in enumerate(proto.graph.node) if pair[1].op_type == "STFT")
    cast = partial(onnx.helper.make_node, "Cast")
    proto.graph.node.insert(place + 1, cast(["wide spectrum"], stft.output, to=onnx.TensorProto.FLOAT))
    stft.output[0] = "wide spectrum"
    for position, name in ((0, "wide signal"), (2, "wide window")):
        proto.graph.node.insert(place, cast([stft.input[position]], [name], to=onnx.TensorProto.DOUBLE))
        stft.input[position] = name
    return proto


def assert_close(actual, wanted):
    print(f"worst error: {np.abs(actual - wanted).max() / np.abs(wanted).max():.2g} of the peak")
    np.testing.assert_allclose(actual, wanted, rtol=1e-3, atol=1e-3 * np.abs(wanted).max(), strict=True)


def spectral_distance(actual, wanted):
    """The spectral convergence: the relative error of the spectrogram's magnitudes."""
    frames = (np.lib.stride_tricks.sliding_window_view(x[0], 1024)[::256] for x in (actual, wanted))
    a, b = (np.abs(np.fft.rfft(each * np.hanning(1024))) for each in frames)
    return np.linalg.norm(a - b) / np.linalg.norm(b)


def test_each_side_of_the_phases(download, feed, run):
    proto = exposed(onnx.load(download("onnx/model.onnx")), PITCH, SPECTRUM)
    waveform, pitch, spectrum = reference(proto, feed)
    del proto.graph.output[2]
    next(node for node in proto.graph.node if SPECTRUM in node.output).output[0] = "unused"
    proto.graph.input.append(onnx.helper.make_tensor_value_info(SPECTRUM, onnx.TensorProto.FLOAT, [1, 22, "frames"]))
    profile = PROFILE | {SPECTRUM: ((1, 22, 121), (1, 22, 19201), (1, 22, 144001))}
    ours = run(proto, feed | {SPECTRUM: spectrum}, "fp32", profile)
    assert_close(ours[1], pitch)
    assert_close(ours[0], waveform)


@pytest.mark.parametrize(("file", "precision"), [("model", "fp32"), ("model", "fp16"), ("model_quantized", "fp32")])
def test_the_whole(file, precision, download, feed, run):
    """The yardstick is how far ONNX Runtime's own answer moves when it computes the STFT in float64."""
    proto = onnx.load(download(f"onnx/{file}.onnx"))
    (wanted,), (actual,) = reference(proto, feed), run(proto, feed, precision)
    (moved,) = reference(with_wide_stft(proto), feed)
    assert actual.shape == wanted.shape
    ours, theirs = (spectral_distance(each, wanted) for each in (actual, moved))
    print(f"spectral distance: {ours:.3f}, and {theirs:.3f} within ONNX Runtime")
    assert ours < theirs
