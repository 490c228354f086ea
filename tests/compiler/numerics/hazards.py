"""Seeded random models that 16-bit storage would get wrong, each in one of many equivalent spellings.

`random_graphs.py` varies the structure and keeps the values tame. Here the values are what varies: wide magnitudes,
tiny epsilons, ties, large integers and long rows. Each model can be computed well with 16-bit dots, so a large error is
the compiler's.
"""

import random
from dataclasses import dataclass

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

_TOLERANCES = {"fp16": 1e-2, "bf16": 6e-2, "int8": 6e-2}
_FUSIONS = ("epilogues", "prologues", "rows", "pointwise", "recompute")


@dataclass(frozen=True)
class Hazard:
    name: str
    model: onnx.ModelProto
    feed: dict
    profile: dict | None
    samples: tuple
    route: str
    tolerance: float
    """Relative to each output's peak. Booleans and integers must be equal."""
    expected: dict | None
    """Given where ONNX Runtime's own sums would drift too far."""


def hazard(seed):
    """Consecutive seeds go through the kinds of hazard in turn."""
    name = KINDS[seed % len(KINDS)]
    builder = _Hazards(seed)
    return builder.finish(name, getattr(builder, f"hazard_{name}")())


class _Builder:
    def __init__(self, seed):
        self.random, self.numbers = random.Random(seed), np.random.default_rng(seed)
        self.nodes, self.constants, self.feed, self.dynamic = [], {}, {}, self.random.random() < 0.4
        self.precision, self.sampled, self.tolerance = self.pick("fp16", "fp16", "bf16"), False, None
        self.expected = None
        self.unfused = [name for name in _FUSIONS if self.random.random() < 0.3]

    def finish(self, name, y):
        def shape(x):
            return ("n", *x.shape[1:]) if self.dynamic else x.shape

        inputs = [
            helper.make_tensor_value_info(n, helper.np_dtype_to_tensor_dtype(x.dtype), shape(x))
            for n, x in self.feed.items()
        ]
        constants = [numpy_helper.from_array(value, name) for name, value in self.constants.items()]
        graph = helper.make_graph(self.nodes, name, inputs, [onnx.ValueInfoProto(name=y)], constants)
        opsets = [helper.make_opsetid("", 20), helper.make_opsetid("TRT", 1)]
        model = onnx.shape_inference.infer_shapes(helper.make_model(graph, ir_version=10, opset_imports=opsets))
        ranges = {n: [(size, *x.shape[1:]) for size in (1, len(x), 2 * len(x))] for n, x in self.feed.items()}
        route = " ".join([f"-precision={self.precision} -tactic.budget=0", *(f"-fuse.{n}=off" for n in self.unfused)])
        tolerance = self.tolerance or _TOLERANCES[self.precision]
        profile, expected = ranges if self.dynamic else None, None if self.expected is None else {y: self.expected}
        return Hazard(name, model, self.feed, profile, (self.feed,) * self.sampled, route, tolerance, expected)

    def pick(self, *choices):
        return self.random.choice(choices)

    def either(self, *spellings):
        return self.random.choice(spellings)()

    def normal(self, *shape):
        return self.numbers.standard_normal(shape).astype(np.float32)

    def input(self, values, dtype=np.float32):
        self.feed[name := f"x{len(self.feed)}"] = np.asarray(values, dtype)
        return name

    def constant(self, value, dtype=np.float32):
        self.constants[name := f"c{len(self.constants)}"] = np.asarray(value, dtype)
        return name

    def op(self, op_type, *inputs, **attributes):
        """A list stands for int64 values, and any other number or array for float32."""
        names = [
            x if isinstance(x, str) else self.constant(x, np.int64 if isinstance(x, list) else "f") for x in inputs
        ]
        name = f"{op_type}{len(self.nodes)}"
        self.nodes.append(helper.make_node(op_type, names, [name], name, **attributes))
        return name


class _Spellings(_Builder):
    """Each method writes one function, in a form that it picks at random."""

    def same(self, x):
        return self.either(
            lambda: x,
            lambda: self.op("Neg", self.op("Neg", x)),
            lambda: self.op("Mul", self.op("Mul", x, 2), 0.5),
            lambda: self.op("Max", x, x),
        )

    def plus(self, a, b):
        return self.either(
            lambda: self.op("Add", a, b),
            lambda: self.op("Sum", b, a),
            lambda: self.op("Sub", a, self.op("Neg", b)),
        )

    def minus(self, a, b):
        return self.either(
            lambda: self.op("Sub", a, b),
            lambda: self.op("Add", a, self.op("Neg", b)),
            lambda: self.op("Neg", self.op("Sub", b, a)),
        )

    def times(self, x, factor):
        return self.either(
            lambda: self.op("Mul", x, factor),
            lambda: self.op("Div", x, 1 / factor),
            lambda: self.op("Mul", self.op("Mul", x, factor**0.5), factor**0.5),
            lambda: self.op("Div", self.op("Neg", self.op("Mul", -(factor**0.25), x)), factor**-0.75),
        )

    def over(self, a, b):
        return self.either(
            lambda: self.op("Div", a, b),
            lambda: self.op("Mul", a, self.op("Reciprocal", b)),
            lambda: self.op("Mul", a, self.op("Pow", b, -1)),
            lambda: self.op("Mul", a, self.op("Exp", self.op("Neg", self.op("Log", b)))),
        )

    def squared(self, x):
        return self.either(
            lambda: self.op("Mul", x, x),
            lambda: self.op("Pow", x, 2),
            lambda: self.op("Mul", self.op("Abs", x), self.op("Abs", self.op("Neg", x))),
            lambda: self.op("Mul", self.op("Mul", x, 4), self.op("Mul", x, 0.25)),
        )

    def kept_off_zero(self, x, epsilon):
        return self.either(
            lambda: self.plus(x, epsilon),
            lambda: self.op("Max", x, epsilon),
            lambda: self.op("Clip", x, epsilon),
            lambda: self.op("Where", self.op("Less", x, epsilon), epsilon, x),
            lambda: self.op("Neg", self.op("Min", self.op("Neg", x), -epsilon)),
            lambda: self.times(self.op("Add", self.op("Mul", x, 1e3), epsilon * 1e3), 1e-3),
        )

    def reaches(self, x, peak):
        """Where `x` is as large as `peak`, which it never exceeds."""
        return self.either(
            lambda: self.op("Equal", self.same(x), self.same(peak)),
            lambda: self.op("Equal", self.op("Mul", x, 2), self.op("Mul", peak, 2)),
            lambda: self.op("Not", self.op("Less", x, peak)),
            lambda: self.op("GreaterOrEqual", self.minus(x, peak), 0),
            lambda: self.op("Equal", self.op("Mul", self.minus(peak, x), 3), 0),
            lambda: self.op("Not", self.op("Cast", self.minus(x, peak), to=TensorProto.BOOL)),
            lambda: self.op("Exp", self.op("Mul", self.minus(x, peak), 1e12)),
            lambda: self.op("Relu", self.op("Add", self.op("Mul", self.minus(x, peak), 1e12), 1)),
            lambda: self.op("Greater", self.op("Sign", self.minus(x, peak)), -0.5),
        )

    def mean(self, x, axis):
        return self.either(
            lambda: self.op("ReduceMean", x, [axis]),
            lambda: self.op("Div", self.op("ReduceSum", x, [axis]), self.length(x, axis)),
        )

    def length(self, x, axis):
        return self.op("Cast", self.op("Gather", self.op("Shape", x), [axis]), to=TensorProto.FLOAT)

    def linear(self, x, depth=16, width=16, gain=1.0, positive=False):
        weight = self.normal(depth, width) / depth**0.5
        weight = abs(weight) if positive else weight
        return self.either(
            lambda: self.op("MatMul", x, weight * gain),
            lambda: self.op("Gemm", x, weight.T, alpha=gain, transB=1),
            lambda: self.times(self.op("Einsum", x, weight, equation="ij,jk->ik"), gain),
        )

    def activation(self, *shape):
        """A dot's result that no precision rounds."""
        x = self.input(self.numbers.integers(-128, 128, shape) / 64)
        return self.op("MatMul", x, np.eye(shape[-1])[self.numbers.permutation(shape[-1])])


class _Hazards(_Spellings):
    """Each `hazard_` method builds a model, and returns its output."""

    def with_a_row_of_zeros(self):
        return self.input(abs(self.normal(3, 16)) * [[0], [1], [1]])

    def hazard_epsilon(self):
        x = self.with_a_row_of_zeros()
        total = self.kept_off_zero(self.linear(x, width=1, positive=True), 10.0 ** -self.random.randint(8, 30))
        return self.either(lambda: self.over(self.linear(x), total), lambda: self.op("Log", self.same(total)))

    def hazard_epsilon_before_a_dot(self):
        """The zeros lie behind a bias: what shrinks with an input would stay wide for that reason alone."""
        x = self.op("Relu", self.minus(self.input(abs(self.normal(3, 16)) * [[0], [1], [1]] + 1), 1))
        features = self.kept_off_zero(self.linear(x, positive=True), 10.0 ** -self.random.randint(8, 20))
        return self.over(self.linear(x), self.linear(features, width=1, positive=True))

    def hazard_epsilon_on_both_sides(self):
        x, epsilon = self.with_a_row_of_zeros(), 10.0 ** -self.random.randint(8, 20)
        return self.over(*(self.kept_off_zero(self.linear(x, positive=True), epsilon) for _ in range(2)))

    def hazard_slow_decay(self):
        x = self.input(self.normal(4, 16))
        for _ in range(7):
            x = self.linear(x, gain=0.07)
        return self.times(x, 0.07**-7)

    def hazard_tails(self):
        x = self.times(self.activation(4, 16), 3.0)
        probability = self.op("Sigmoid", self.either(lambda: x, lambda: self.minus(x, self.op("ReduceMax", x, [1]))))
        return self.op("Log", self.same(self.squared(self.squared(probability))))

    def hazard_domain_edge(self):
        cosine = self.minus(1, self.op("Mul", self.op("Abs", self.activation(4, 16)), 0.002))
        return self.op("Acos", self.same(cosine))

    def hazard_small_factor(self):
        return self.scaled_and_back(10.0 ** -self.random.randint(7, 12))

    def hazard_large_factor(self):
        return self.scaled_and_back(10.0 ** self.random.randint(6, 12))

    def scaled_and_back(self, factor):
        x = self.linear(self.input(self.normal(4, 16)))
        scaled = self.either(
            lambda: self.times(x, factor),
            lambda: self.linear(x, gain=factor),
            lambda: self.linear(self.op("Relu", self.linear(x, gain=factor**0.5)), gain=factor**0.5),
        )
        return self.times(self.linear(self.same(scaled)), 1 / factor)

    def hazard_squares(self):
        x = self.linear(self.input(self.normal(4, 16) * 400))
        return self.over(x, self.op("Sqrt", self.kept_off_zero(self.mean(self.squared(x), 1), 1e-12)))

    def hazard_measured_range(self):
        self.sampled, self.precision = True, "fp16"
        x = self.linear(self.input(self.normal(4, 16) * 10.0 ** self.pick(-9, -7, 6, 9)))
        return self.linear(self.plus(self.op("Relu", self.linear(self.same(x))), x))

    def hazard_peaks(self):
        x = self.op("Tanh", self.op("Add", self.activation(2, 3, 8, 8), self.normal(8) / 1000))
        peak = self.either(
            lambda: self.op("MaxPool", x, kernel_shape=[3, 3], pads=[1] * 4),
            lambda: self.op("Neg", self.op("ReduceMin", self.op("ReduceMin", self.op("Neg", x), [2]), [3])),
        )
        return self.reaches(x, peak)

    def hazard_long_ties(self):
        dtype = self.pick(np.float32, np.float16)
        self.dynamic &= dtype == np.float32
        x = self.input(self.numbers.permutation(8400).reshape(-1, 2) / 8400, dtype)
        scaled = self.op("Mul", x, self.constant(1.37, dtype))
        return self.op(
            "ReduceMax", self.op("Cast", self.op("Equal", scaled, self.op("ReduceMax", scaled, [0])), to=6), [0]
        )

    def hazard_flat_rows(self):
        self.tolerance, self.unfused, self.expected = 1e-4, [], np.ones((5120, 2), np.float32)
        x = self.input(np.full((5120, 2), self.random.uniform(0.5, 1)))
        x = self.op("Mul", x, self.op("Sigmoid", x))
        return self.op("Add", self.op("Mul", self.minus(x, self.mean(x, 0)), 100), 1)

    def hazard_mean_of_an_offset(self):
        x = self.input(self.normal(self.pick(50, 4200), 2) + self.random.uniform(600, 1000))
        return self.minus(x, self.mean(x, 0))

    def hazard_norm_of_a_large_image(self):
        self.dynamic, image = False, self.input(self.normal(1, 129, 128, 16) + self.pick(0, 3))
        centred = self.op("Sub", image, self.op("ReduceMean", image, [1, 2]))
        return self.over(centred, self.op("Sqrt", self.op("ReduceMean", self.squared(centred), [1, 2])))

    def hazard_constant_offset(self):
        offset = self.random.uniform(2000, 9000)
        return self.minus(self.same(self.plus(self.activation(4, 16), offset)), offset)

    def hazard_integers(self):
        self.tolerance = 1e-6
        ids = self.op("Cast", self.input(self.numbers.integers(3000, 60000, (4, 16)), np.int64), to=TensorProto.FLOAT)
        other = self.activation(4, 16)
        return self.either(
            lambda: self.op("Slice", self.op("Concat", self.same(ids), other, axis=1), [0], [16], [1]),
            lambda: self.op("Where", self.op("Less", other, 0), ids, other),
            lambda: self.op("Max", other, ids),
            lambda: self.minus(self.plus(other, ids), other),
            lambda: self.op("Mul", ids, self.input(self.numbers.integers(0, 2, (4, 16)))),
            lambda: self.op("MatMul", self.op("Concat", ids, other, axis=1), np.eye(32, 16)),
        )

    def hazard_positions(self):
        self.precision = "bf16"
        x = self.input(np.zeros((700, 1)))
        count = self.op("Squeeze", self.op("Gather", self.op("Shape", x), [0]))
        positions = self.op("Range", self.constant(0, np.int64), count, self.constant(1, np.int64))
        column = self.op("Unsqueeze", self.op("Cast", positions, to=TensorProto.FLOAT), [1])
        counted = self.op("CumSum", self.op("Cast", self.op("Equal", x, 0), to=1), self.constant(0, np.int64))
        self.tolerance, column = 1e-6, self.pick(column, column, counted)
        return self.either(lambda: self.plus(x, column), lambda: self.op("Concat", x, column, axis=1))

    def hazard_folded_coordinates(self):
        self.tolerance, self.dynamic = 1e-6, False
        return self.plus(self.activation(4, 16), self.numbers.integers(0, 4000, (4, 16)) + self.pick(0, 0.5))

    def hazard_angles(self):
        x, frequencies = self.input(self.numbers.uniform(0, 3000, (4, 1))), np.geomspace(1, 0.01, 16)[None]
        angles = self.op(self.pick("Mul", "MatMul"), x, frequencies)
        return self.linear(self.op(self.pick("Sin", "Cos"), self.same(angles)))

    def hazard_cold_softmax(self):
        x = self.input(self.normal(self.pick(30, 4200), 2) / 100 + 3)
        return self.op("Softmax", self.same(self.times(x, 256.0)), axis=0)

    def hazard_steps(self):
        x = self.op("Mul", self.input(self.numbers.uniform(0, 100, (8, 32))), 3.7)
        step = self.either(
            lambda: self.op(self.pick("Floor", "Ceil"), self.same(x)),
            lambda: self.op("Cast", self.same(x), to=TensorProto.INT32),
            lambda: self.op("Less", self.op("Mod", x, 2, fmod=1), 1),
        )
        return self.op("Cast", step, to=TensorProto.INT64)

    def hazard_quantizers(self):
        x = self.same(self.op("Mul", self.input(self.numbers.uniform(0, 30, (8, 32))), 3.7))
        self.tolerance = 1e-6
        return self.either(lambda: self.op("Round", x), lambda: self.op("QuantizeLinear", x, 0.5))

    def hazard_quantized_model(self):
        self.precision, self.tolerance = self.pick("int8", "fp16"), 1e-2
        step, zero = self.constant(0.03), self.constant(*self.pick((0, np.int8), (-7, np.int8), (131, np.uint8)))
        x = self.op(
            "DequantizeLinear", self.op("QuantizeLinear", self.input(self.normal(8, 32)), step, zero), step, zero
        )
        codes, scales = self.numbers.integers(-127, 128, (32, 16)), 10.0 ** self.numbers.uniform(-3, -2, 16)
        weight = self.either(
            lambda: self.op("DequantizeLinear", self.constant(codes, np.int8), scales),
            lambda: self.op("Transpose", self.op("DequantizeLinear", self.constant(codes.T, np.int8), scales, axis=0)),
            lambda: self.op("Mul", self.op("Cast", self.constant(codes, np.int8), to=TensorProto.FLOAT), scales),
        )
        return self.op("MatMul", x, weight)

    def hazard_calibrated_model(self):
        self.precision, self.sampled = "int8", True
        x = self.linear(self.input(self.normal(16, 32) * 10.0 ** self.random.randint(-6, 6)), 32, 32)
        return self.linear(self.op("Relu", x), 32, 16)

    def hazard_deep_sum_in_a_norm(self):
        self.dynamic = False
        x = self.op("MatMul", self.input(self.normal(3, 1024) * 300), self.normal(1024, 16) / 32)
        return self.op("LayerNormalization", x, self.normal(16), epsilon=1e-12)

    def hazard_small_filter_after_upsampling(self):
        self.dynamic, image = False, self.op("Conv", self.input(self.normal(1, 8, 24, 24)), self.normal(8, 8, 1, 1))
        large = self.op("Resize", image, "", np.array([1, 1, 2, 2]))
        return self.op("Conv", large, self.normal(8, 8, 3, 3) * 1e-9, pads=[1] * 4)

    def hazard_plugin_input(self):
        self.dynamic = False
        image = self.times(self.op("Tanh", self.input(self.normal(1, 2, 6, 6))), 1e6)
        boxes, owners = self.input([[0.5, 1, 4, 5]]), self.input([0], np.int32)
        return self.op("ROIAlign_TRT", image, boxes, owners, domain="TRT", output_height=2, output_width=2)


KINDS = [name.removeprefix("hazard_") for name in vars(_Hazards) if name.startswith("hazard_")]
