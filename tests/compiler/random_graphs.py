"""Seeded random models with awkward sizes, and random routes to build them by.

A size is an integer or a string: the name of a run-time size, or a label for one that was derived from it.
"""

import math
import random
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np
import onnx
from onnx import helper, numpy_helper

from hotroute.compiler.knobs import KNOBS

_TOLERANCES = {"fp32": 3e-5, "tf32": 2e-2, "fp16": 2e-2, "bf16": 1e-1}


@dataclass(frozen=True)
class Scale:
    sizes: tuple
    ranges: tuple
    most_elements: int


SMALL = Scale(
    (1, 1, 2, 2, 3, 3, 4, 5, 7, 8, 13, 16, 17, 32, 67),
    ((0, 3, 9), (1, 2, 5), (1, 8, 19), (0, 1, 1), (2, 16, 35), (0, 0, 4)),
    12_000,
)
REAL = Scale(
    (1, 2, 3, 8, 12, 32, 49, 56, 64, 80, 128, 197, 256, 384, 768, 1000, 1500),
    ((1, 8, 32), (1, 128, 512), (0, 77, 300), (16, 56, 113)),
    4_000_000,
)


@dataclass(frozen=True)
class Value:
    """A float32 tensor."""

    name: str
    shape: tuple
    exact: bool = False
    """Every precision holds it without rounding, so it may be compared or truncated."""

    @property
    def rank(self):
        return len(self.shape)


@dataclass(frozen=True)
class RandomCase:
    model: onnx.ModelProto
    feeds: list
    """At the largest shapes, and then at the smallest and at some in between."""
    profile: dict
    route: str
    tolerance: float


def random_case(seed, scale=SMALL):
    graph = _Graph(seed, scale)
    chance = graph.random
    precision = chance.choice(["fp32"] * 4 + ["fp16"] * 3 + ["tf32", "bf16"])
    settings = {"precision": precision, "tactic.budget": 0}
    for knob in KNOBS:
        if knob.name not in settings and knob.values and chance.random() < (0.4 if "on" in knob.values else 0.12):
            settings[knob.name] = chance.choice(knob.values)
    settings.pop("precision.weights", None)  # No tolerance fits a matmul that is deep enough to be quantized.
    route = " ".join(f"-{name}={value}" for name, value in settings.items())
    coarsest = "fp16" if graph.has_half and precision == "fp32" else precision
    return RandomCase(*graph.finish(), route, _TOLERANCES[coarsest])


def _with(shape, axis, size):
    return (*shape[:axis], size, *shape[axis + 1 :])


class _TooLarge(Exception):
    pass


class _Graph:
    """Each `grow_` method adds nodes after `x` and returns their result, or None if `x` does not suit it."""

    def __init__(self, seed, scale):
        self.random, self.numbers, self.limits = random.Random(seed), np.random.default_rng(seed), scale
        self.ranges = {
            name: self.random.choice(self.limits.ranges) for name in "ns"[: self.random.choice([0, 0, 0, 1, 2])]
        }
        self.largest = {name: sizes[2] for name, sizes in self.ranges.items()}
        self.nodes, self.constants, self.inputs, self.others = [], {}, {}, []
        self.has_half = False
        self.values = [self.input(self.shape(self.random.randint(1, 4)))]
        growers = [getattr(self, name) for name in dir(self) if name.startswith("grow_")]
        growers += [self.grow_binary] * 3 + [self.grow_unary, self.grow_transpose, self.grow_reshape, self.grow_matmul]
        wanted = self.random.randint(2, 12)
        while len(self.values) <= wanted:
            x = self.values[-1] if self.random.random() < 0.7 else self.random.choice(self.values)
            with suppress(_TooLarge):
                y = self.random.choice(growers)(x)
                if y and y.rank <= 6 and self.count(y.shape) <= self.limits.most_elements:
                    self.values.append(y)

    def finish(self):
        read = {name for node in self.nodes for name in node.input}
        shown = [v.name for v in self.values[1:] if v.name not in read or self.random.random() < 0.15]
        shown.append(self.node("Identity", self.values[-1] if self.flip() else self.random.choice(self.values)))
        needed, nodes = {*shown, *self.others}, []
        for node in reversed(self.nodes):
            if needed.intersection(node.output):
                needed.update(node.input)
                nodes.insert(0, node)
        inputs = {name: spec for name, spec in self.inputs.items() if name in needed}
        graph = helper.make_graph(
            nodes,
            "random",
            [helper.make_tensor_value_info(name, kind, shape) for name, (shape, kind, _) in inputs.items()],
            [onnx.ValueInfoProto(name=name) for name in dict.fromkeys(shown + self.others)],
            [numpy_helper.from_array(value, name) for name, value in self.constants.items() if name in needed],
        )
        model = helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 20)])

        def shape_at(shape, sizes):
            return tuple(sizes.get(size, size) for size in shape)

        corners = [{name: sizes[corner] for name, sizes in self.ranges.items()} for corner in range(3)]
        profile = {name: [shape_at(shape, sizes) for sizes in corners] for name, (shape, _, _) in inputs.items()}
        between = {name: self.random.randint(low, high) for name, (low, _, high) in self.ranges.items()}
        points = [corners[2], corners[0], between] if self.ranges else [{}]
        feeds = [{name: draw(shape_at(shape, at)) for name, (shape, _, draw) in inputs.items()} for at in points]
        return onnx.shape_inference.infer_shapes(model), feeds, profile

    # Parts

    def flip(self, chance=0.5):
        return self.random.random() < chance

    def size(self):
        if self.ranges and self.flip(0.3):
            return self.random.choice(list(self.ranges))
        return 0 if self.flip(0.008) else self.random.choice(self.limits.sizes)

    def shape(self, rank):
        while self.count(shape := tuple(self.size() for _ in range(rank))) > self.limits.most_elements // 4:
            pass
        return shape

    def count(self, shape):
        return math.prod(max(self.largest.get(size, size), 1) for size in shape)

    def derived(self, size, function):
        if isinstance(size, int):
            return function(size)
        name = f"d{len(self.largest)}"
        self.largest[name] = function(self.largest[size])
        return name

    def product(self, sizes):
        if all(isinstance(size, int) for size in sizes):
            return math.prod(sizes)
        return self.derived(next(size for size in sizes if isinstance(size, str)), lambda _: self.count(sizes))

    def axis(self, x):
        return self.random.randrange(x.rank)

    def affordable(self, shape):
        if math.prod(shape) > 4 * REAL.most_elements:
            raise _TooLarge
        return shape

    def quarters(self, shape):
        return np.asarray(self.numbers.integers(-8, 9, self.affordable(shape)) / 4, np.float32)

    def constant(self, value, dtype=np.int64):
        name = f"c{len(self.constants)}"
        self.constants[name] = np.asarray(value, dtype)
        return name

    def number(self, value):
        return self.constant(value, np.float32)

    def weight(self, shape, depth=1):
        return self.number(self.numbers.standard_normal(self.affordable(shape)) / max(depth, 1) ** 0.5)

    def fed(self, shape, kind, draw):
        name = f"x{len(self.inputs)}"
        self.inputs[name] = shape, kind, draw
        return name

    def input(self, shape):
        self.affordable([self.count(shape)])
        return Value(self.fed(shape, onnx.TensorProto.FLOAT, self.quarters), shape, exact=True)

    def leaf(self, shape):
        """A new input or constant. It has size 1 where `shape` has a derived size."""
        shape = tuple(size if isinstance(size, int) or size in self.ranges else 1 for size in shape)
        if all(isinstance(size, int) for size in shape) and self.flip():
            return Value(self.number(self.quarters(shape)), shape, exact=True)
        return self.input(shape)

    def partner(self, x):
        """A tensor that broadcasts to `x`."""
        fitting = [
            v for v in self.values
            if v.rank <= x.rank and all(a in (1, b) for a, b in zip(v.shape[::-1], x.shape[::-1], strict=False))
        ]  # fmt: skip
        if fitting and self.flip(0.6):
            return self.random.choice(fitting)
        return self.leaf([1 if self.flip(0.3) else size for size in x.shape[self.random.randint(0, x.rank) :]])

    def node(self, op, *inputs, **attributes):
        name = f"{op}{len(self.nodes)}"
        self.nodes.append(helper.make_node(op, [getattr(x, "name", x) for x in inputs], [name], name, **attributes))
        return name

    def moved(self, op, x, shape, *inputs, **attributes):
        return Value(self.node(op, x, *inputs, **attributes), tuple(shape), x.exact)

    def reshaped(self, x, shape):
        """`shape` may hold one run-time size, or those that `x` has in the same places."""
        if all(isinstance(size, int) for size in shape):
            return self.moved("Reshape", x, shape, self.constant(shape), allowzero=1)
        target = [s if isinstance(s, int) else 0 if x.shape[a : a + 1] == (s,) else -1 for a, s in enumerate(shape)]
        return None if 0 in shape or target.count(-1) > 1 else self.moved("Reshape", x, shape, self.constant(target))

    def transposed(self, x, *perm):
        return self.moved("Transpose", x, [x.shape[axis] for axis in perm], perm=perm)

    def sliced(self, x, axis, start, end, step=1):
        size = self.derived(x.shape[axis], lambda n: len(range(n)[start:end:step]))
        bounds = (self.constant([value]) for value in (start, end, axis, step))
        return self.moved("Slice", x, _with(x.shape, axis, size), *bounds)

    def linear(self, x, width):
        y = self.node("MatMul", x, self.weight((x.shape[-1], width), x.shape[-1]))
        return Value(self.node("Add", y, self.weight([width])) if self.flip() else y, (*x.shape[:-1], width))

    # Pointwise

    def grow_unary(self, x):
        op = self.random.choice(["Relu", "Neg", "Abs", "Sigmoid", "Tanh", "Erf", "Gelu", "Softplus", "HardSwish"])
        return Value(self.node(op, x), x.shape, x.exact and op in ("Relu", "Neg", "Abs"))

    def grow_binary(self, x):
        op, y = self.random.choice(["Add", "Add", "Sub", "Mul", "Div", "Max", "Min"]), self.partner(x)
        if op == "Div":
            return Value(self.node(op, x, self.node("Add", self.node("Abs", y), self.number(1))), x.shape)
        exact = x.exact and y.exact and op in ("Max", "Min")
        return Value(self.node(op, *self.random.sample([x, y], 2)), x.shape, exact)

    def grow_where(self, x):
        test, y = self.partner(x), self.partner(x)
        if not test.exact:
            return None
        mask = self.node(self.random.choice(["Less", "Equal", "GreaterOrEqual"]), test, self.number(0.25))
        mask = self.node("Not", mask) if self.flip(0.3) else mask
        self.others += [mask] * self.flip(0.3)
        return Value(self.node("Where", mask, *self.random.sample([x, y], 2)), x.shape, x.exact and y.exact)

    def grow_integers(self, x):
        if not x.exact:
            return None
        kind = self.random.choice([np.int64, np.int32, np.int8, np.uint8, np.int16])
        to = helper.np_dtype_to_tensor_dtype(np.dtype(kind))
        y = self.node("Cast", self.node("Abs", x) if kind == np.uint8 else x, to=to)
        if np.dtype(kind).itemsize >= 4:
            y = self.node(self.random.choice(["Add", "Div", "Mod", "Max"]), y, self.constant(-2, kind))
            self.others += [self.node("ReduceSum", y, self.constant([0]))] * (x.rank > 0 and self.flip(0.3))
        self.others += [y] * self.flip(0.3)
        return Value(self.node("Cast", y, to=onnx.TensorProto.FLOAT), x.shape, exact=True)

    def grow_other_float(self, x):
        half = self.flip()
        self.has_half |= half
        y = self.node("Cast", x, to=onnx.TensorProto.FLOAT16 if half else onnx.TensorProto.DOUBLE)
        if x.rank and isinstance(depth := x.shape[-1], int) and depth and self.flip():
            weight = self.numbers.standard_normal(self.affordable((depth, depth))) / depth**0.5
            y = self.node("MatMul", y, self.constant(weight, np.float16 if half else np.float64))
        y = self.node("Softmax" if x.rank and self.flip() else "Tanh", y)
        return Value(self.node("Cast", y, to=onnx.TensorProto.FLOAT), x.shape)

    # Views

    def grow_transpose(self, x):
        return self.transposed(x, *self.random.sample(range(x.rank), x.rank)) if x.rank > 1 else None

    def grow_reshape(self, x):
        start = self.random.randint(0, x.rank)
        end = self.random.randint(start, x.rank)
        parts = [self.product(x.shape[start:end])]
        while isinstance(parts[-1], int) and parts[-1] and self.flip(0.6):
            factor = self.random.choice([n for n in range(1, parts[-1] + 1) if parts[-1] % n == 0])
            parts[-1:] = factor, parts[-1] // factor
        return self.reshaped(x, (*x.shape[:start], *parts, *x.shape[end:]))

    def grow_slice(self, x):
        ranges = [(1, 99, 1), (0, -1, 1), (0, 99, 2), (1, 99, 2), (-1, -99, -1), (-2, 99, 1), (0, 3, 1), (-1, -99, -3)]
        return self.sliced(x, self.axis(x), *self.random.choice(ranges)) if x.rank else None

    def grow_pad(self, x):
        if not x.rank:
            return None
        roomy = all(isinstance(size, int) and size > 2 for size in x.shape)
        mode = self.random.choice(["constant", "reflect", "edge", "wrap"]) if roomy else "constant"
        amounts = [0, 0, 1, 2] + [-1] * (roomy and mode == "constant")
        pads = [self.random.choice(amounts) for _ in range(2 * x.rank)]
        added = [before + after for before, after in zip(pads[: x.rank], pads[x.rank :], strict=True)]
        shape = [self.derived(size, more.__add__) if more else size for size, more in zip(x.shape, added, strict=True)]
        return self.moved("Pad", x, shape, self.constant(pads), self.number(self.random.choice([0, 1.5])), mode=mode)

    def grow_concat(self, x):
        if not x.rank:
            return None
        axis = self.axis(x)
        fitting = [v for v in self.values if _with(v.shape, axis, 0) == _with(x.shape, axis, 0) and v.rank == x.rank]
        fresh = self.leaf(wanted := _with(x.shape, axis, self.size()))
        parts = [x, *self.random.choices(fitting + [fresh] * (fresh.shape == wanted), k=self.random.randint(1, 3))]
        self.random.shuffle(parts)
        sizes = [part.shape[axis] for part in parts]
        size = self.derived(max(sizes, key=str), lambda _: sum(self.largest.get(size, size) for size in sizes))
        return Value(self.node("Concat", *parts, axis=axis), _with(x.shape, axis, size), all(p.exact for p in parts))

    def grow_repeat(self, x):
        if x.rank and self.flip():
            times = [self.random.choice([1, 1, 2, 3]) for _ in x.shape]
            shape = [self.derived(size, n.__mul__) if n > 1 else size for size, n in zip(x.shape, times, strict=True)]
            return self.moved("Tile", x, shape, self.constant(times))
        times = [self.random.choice([2, 5]) if size == 1 else 1 for size in (1, *x.shape)]
        return self.moved("Expand", x, map(self.product, zip((1, *x.shape), times, strict=True)), self.constant(times))

    def grow_gather(self, x):
        if not x.rank or not isinstance(size := x.shape[axis := self.axis(x)], int) or not size:
            return None

        def draw(shape):
            return np.asarray(self.numbers.integers(-size, size, shape))

        by_element = self.flip(0.3) and all(isinstance(n, int) or n in self.ranges for n in x.shape)
        shape = _with(x.shape, axis, self.size()) if by_element else self.shape(self.random.randint(0, 2))
        fixed = all(isinstance(n, int) for n in shape) and self.flip()
        indices = self.constant(draw(shape)) if fixed else self.fed(shape, onnx.TensorProto.INT64, draw)
        if by_element:
            return self.moved("GatherElements", x, shape, indices, axis=axis)
        return self.moved("Gather", x, (*x.shape[:axis], *shape, *x.shape[axis + 1 :]), indices, axis=axis)

    def grow_triangle(self, x):
        diagonal = self.constant(self.random.randint(-2, 2))
        return self.moved("Trilu", x, x.shape, diagonal, upper=int(self.flip())) if x.rank > 1 else None

    # Reductions

    def grow_reduce(self, x):
        if not x.rank:
            return None
        axes, keep = self.random.sample(range(x.rank), self.random.randint(1, x.rank)), self.flip(0.7)
        filled = all(isinstance(x.shape[axis], int) and x.shape[axis] for axis in axes)
        op = self.random.choice(["Sum", "L2", "Mean", "Max", "Min"] if filled else ["Sum", "L2"])
        y = self.node(f"Reduce{op}", x, self.constant(axes), keepdims=int(keep))
        if op in ("Sum", "L2"):
            y = self.node("Mul", y, self.number(self.count([x.shape[axis] for axis in axes]) ** -0.5))
        shape = tuple(1 if axis in axes else size for axis, size in enumerate(x.shape) if keep or axis not in axes)
        self.values += [Value(y, shape)] * (spread := keep and self.flip())
        return Value(self.node("Sub", x, y), x.shape) if spread else Value(y, shape)

    def grow_argmax(self, x):
        if not x.rank or not x.exact or not isinstance(size := x.shape[axis := self.axis(x)], int) or not size:
            return None
        self.others.append(best := self.node("ArgMax", x, axis=axis, select_last_index=int(self.flip())))
        return self.moved("GatherElements", x, _with(x.shape, axis, 1), best, axis=axis)

    def grow_norm(self, x):
        if x.rank and isinstance(width := x.shape[-1], int) and width and self.flip():
            y = self.node("LayerNormalization", x, self.weight([width]), self.weight([width]), epsilon=0.25)
            return Value(y, x.shape)
        op = self.random.choice(["Softmax", "LogSoftmax"])
        return Value(self.node(op, x, axis=self.axis(x)), x.shape) if x.rank else None

    # Matmuls and windows

    def grow_matmul(self, x):
        if not x.rank:
            return None
        if isinstance(x.shape[-1], int) and self.flip(0.6):
            return self.linear(x, self.random.choice(self.limits.sizes))
        if x.rank > 1 and self.flip(0.4):
            other = self.transposed(x, *range(x.rank - 2), x.rank - 1, x.rank - 2)
        else:
            other = self.leaf((*x.shape[self.random.randint(0, x.rank) : -2], x.shape[-1], self.size()))
        if other.shape[-2] != x.shape[-1]:
            return None
        y = self.node("Mul", self.node("MatMul", x, other), self.number(1 / self.count(x.shape[-1:])))
        return Value(y, (*x.shape[:-1], other.shape[-1]))

    def grow_siblings(self, x):
        """Two projections of `x`, as a gate or as heads."""
        if not x.rank or not isinstance(x.shape[-1], int):
            return None
        width = self.random.choice([1, 3, 8, 16, 24])
        a, b = self.linear(x, width), self.linear(x, width)
        if self.flip():
            a, b = (self.reshaped(y, (*y.shape[:-1], 1, width)) for y in (a, b))
            return a and Value(self.node("Sub", a, b), a.shape)
        self.values += [a] * self.flip(0.3)
        gated = Value(self.node("Mul", self.node("Sigmoid", a), b), a.shape)
        if self.flip():
            return gated
        axis = self.axis(a)
        size = self.derived(a.shape[axis], lambda n: 2 * n)
        return Value(self.node("Concat", gated, self.random.choice([a, b]), axis=axis), _with(a.shape, axis, size))

    def window(self, x):
        """Attributes and the output's spatial shape. Any input of at least one pixel gives at least one."""
        kernel, strides, dilations, before, after, out = ([] for _ in range(6))
        for size in x.shape[2:]:
            kernel.append(taps := self.random.choice([1, 2, 3, 3, 5]))
            strides.append(stride := self.random.choice([1, 1, 2, 3]))
            dilations.append(dilation := self.random.choice([1, 1, 1, 2]))
            reach = (taps - 1) * dilation
            padding = 0 if isinstance(size, int) and size > reach and self.flip() else reach
            before.append(padding // 2)
            after.append(padding - padding // 2)
            out.append(self.derived(size, lambda n, lost=reach - padding, by=stride: (n - lost - 1) // by + 1))
        return {"kernel_shape": kernel, "strides": strides, "dilations": dilations, "pads": before + after}, out

    def grow_conv(self, x):
        if not 3 <= x.rank <= 5 or not isinstance(channels := x.shape[1], int) or 0 in x.shape:
            return None
        attributes, out = self.window(x)
        groups = self.random.choice([1, channels, *(n for n in range(1, channels) if channels % n == 0)])
        filters, shape = groups * self.random.choice([1, 1, 2, 3, 8]), (channels // groups, *attributes["kernel_shape"])
        weight = self.weight((filters, *shape), math.prod(shape))
        y = self.node("Conv", x, weight, *[self.weight([filters])] * self.flip(), group=groups, **attributes)
        return Value(y, (x.shape[0], filters, *out))

    def grow_pool(self, x):
        if not 3 <= x.rank <= 5 or 0 in x.shape:
            return None
        attributes, out = self.window(x)
        if max(attributes["dilations"]) > 1 and any(attributes["pads"]):  # a window might hold only padding
            return None
        op, more = ("MaxPool", {}) if self.flip() else ("AveragePool", {"count_include_pad": int(self.flip())})
        return Value(self.node(op, x, **attributes, **more), (*x.shape[:2], *out))

    def heads(self, x, count, width, rotated):
        y = self.reshaped(self.linear(x, count * width), (*x.shape[:2], count, width))
        y = self.transposed(y, 0, 2, 1, 3)
        if not rotated:
            return y
        low, high = self.sliced(y, 3, 0, width // 2), self.sliced(y, 3, width // 2, width)
        turned = self.node("Concat", self.node("Neg", high), low, axis=3)
        cos, sin = (self.node("Tanh", self.leaf(y.shape[2:])) for _ in range(2))
        return replace(y, name=self.node("Add", self.node("Mul", y, cos), self.node("Mul", turned, sin)))

    def grow_attention(self, x):
        if x.rank < 2 or not isinstance(x.shape[-1], int) or 0 in x.shape:
            return None
        if x.rank == 3 and self.flip(0.7):
            count, width = self.random.choice([1, 2, 3]), self.random.choice([4, 16, 32])
            rotary, shared = self.flip(), self.random.choice([1, count])
            q, k, v = (
                self.heads(x, n, width, turn) for n, turn in ((count, rotary), (shared, rotary), (shared, False))
            )
        else:
            q, lead = x, (*x.shape[self.random.randint(0, x.rank - 2) : -2], self.size())
            k, v = (x, x) if self.flip() else (self.leaf((*lead, x.shape[-1])), self.leaf((*lead, self.size())))
        shape = (*q.shape[:-1], k.shape[-2])
        if self.count(shape) > 4 * self.limits.most_elements:
            return None
        s = self.node("MatMul", q, self.transposed(k, *range(k.rank - 2), k.rank - 1, k.rank - 2))
        s = self.node("Div", s, self.number(self.random.choice([1, 1, -1]) * q.shape[-1]))
        mask = self.random.choice(["none", "bias", "cap", "causal", "causal", "hide"])
        if mask == "bias":
            s = self.node("Add", s, self.partner(Value(s, shape)))
        elif mask == "cap":
            s = self.node("Tanh", s)
        elif mask == "causal" and all(isinstance(size, int) for size in shape[-2:]):
            seen = np.tri(*shape[-2:], self.random.choice([0, 0, 2, -1]), bool)
            s = self.node("Where", self.constant(seen, bool), s, self.number(-1e30))
        elif mask == "hide":
            keep = self.node("Less", self.leaf(shape[self.random.choice([-1, -2]) :]), self.number(0.5))
            s = self.node("Where", keep, s, self.number(-np.inf))
        p = self.node("Softmax", s)
        if mask == "hide":
            p = self.node("Where", self.node("IsNaN", p), self.number(0), p)
        self.others += [p] * self.flip(0.1)
        return Value(self.node("MatMul", p, v), (*q.shape[:-1], v.shape[-1]))
