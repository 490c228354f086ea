"""ONNX's generated node tests, with data as run-time inputs and with shapes, axes and the like as constants."""

import functools
import re
import warnings
from dataclasses import dataclass

import numpy as np
import onnx
from onnx import numpy_helper
from onnx.backend.test.case.node import collect_testcases

from hotroute.core.tensors import BFLOAT16, FLOAT16, TensorSpec, is_float

_BY_NAME = {
    "axes", "axis", "depth", "ends", "pads", "repeats", "roi", "scales", "shape", "size", "sizes", "split", "starts",
    "steps", "training_mode", "K",
}  # fmt: skip
_BY_OPERATOR = {
    "Col2Im": {"image_shape", "block_shape"},
    "ConstantOfShape": {"input"},
    "Range": {"start", "limit", "delta"},
    "Dropout": {"ratio"},
    "MaxUnpool": {"output_shape"},
    "STFT": {"frame_step", "frame_length"},
}

_DISPUTED = re.compile(
    # ONNX Runtime does not count what the last window reaches beyond the padding, and the expected values do.
    r"averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True"
    # These graphs spell out log(sum(exp)), which rounds away the digits that they expect. ONNX's reference fails them.
    r"|logsoftmax_small_log_probability_.*_expanded(_ver18)?"
    # These expect the rounding errors of one float32 FFT, where the right value is 0.
    r"|dft_inverse(_opset19)?"
    # These expect NumPy's random numbers.
    r"|bernoulli(_\w+)?"
)


@dataclass(frozen=True)
class NodeCase:
    name: str
    model: onnx.ModelProto
    """Self-contained: its constants are initializers."""
    feed: dict[str, np.ndarray]
    expected: dict[str, np.ndarray]
    rtol: float
    atol: float

    @property
    def op_type(self):
        return self.model.graph.node[-1].op_type

    @property
    def inputs(self):
        return [TensorSpec(name, array.dtype, array.shape) for name, array in self.feed.items()]

    def check(self, outputs):
        """Compares within the case's own tolerance, or for half precision within that type's rounding.

        ONNX made the expected values of half precision by rounding after every step, and we round once.
        """
        assert list(outputs) == list(self.expected)
        for name, expected in self.expected.items():
            actual = outputs[name]
            assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), name
            if expected.dtype.name.endswith("fnuz"):  # NumPy does not know that two of their NaNs are alike.
                np.testing.assert_array_equal(actual.astype(float), expected.astype(float), name)
                continue
            if not is_float(expected.dtype):
                np.testing.assert_array_equal(actual, expected, name)
                continue
            rtol = max(self.rtol, {FLOAT16: 2**-9, BFLOAT16: 2**-6}.get(expected.dtype, 0))
            np.testing.assert_allclose(actual.astype(float), expected.astype(float), rtol, self.atol, err_msg=name)


def node_cases():
    """Every undisputed case whose inputs and outputs are all tensors. Generating them takes several seconds."""
    return [case for case in _all_cases() if not _DISPUTED.fullmatch(case.name)]


def disputed_cases():
    """Cases whose expected values ONNX Runtime, ONNX's own reference implementation or float64 does not give."""
    return [case for case in _all_cases() if _DISPUTED.fullmatch(case.name)]


@functools.cache
def _all_cases():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        generated = collect_testcases()
    return [_prepared(case) for case in generated if _only_tensors(case.model.graph)]


def _only_tensors(graph):
    return all(value.type.HasField("tensor_type") for value in (*graph.input, *graph.output))


def _array(value):
    return numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else np.asarray(value)


def _constant_inputs(model):
    opsets = {entry.domain: entry.version for entry in model.opset_import}
    for node in model.graph.node:
        if node.domain == "" and node.op_type != "Attention":
            formals = onnx.defs.get_schema(node.op_type, opsets[""]).inputs
            fixed = _BY_NAME | _BY_OPERATOR.get(node.op_type, set())
            yield from (name for name, formal in zip(node.input, formals, strict=False) if formal.name in fixed)


def _prepared(case):
    model = onnx.ModelProto()
    model.CopyFrom(case.model)
    graph, (inputs, outputs) = model.graph, case.data_sets[0]
    feed = {value.name: _array(array) for value, array in zip(graph.input, inputs, strict=True)}
    for name in set(_constant_inputs(model)) & set(feed):
        graph.initializer.append(numpy_helper.from_array(feed.pop(name), name))
        graph.input.remove(next(value for value in graph.input if value.name == name))
    expected = {value.name: _array(array) for value, array in zip(graph.output, outputs, strict=True)}
    return NodeCase(case.name.removeprefix("test_"), model, feed, expected, case.rtol, case.atol)
