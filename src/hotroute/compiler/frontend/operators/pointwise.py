"""Arithmetic, comparison, logic and casts."""

import functools
import math
from collections.abc import Callable

import numpy as np

from hotroute.compiler.frontend.facts import Facts
from hotroute.compiler.frontend.operators.arithmetic import (
    add,
    at_most,
    axis_of,
    both,
    clamp,
    div,
    either,
    equal,
    larger,
    less,
    mul,
    real,
    smaller,
    sub,
    where,
    wide,
)
from hotroute.compiler.frontend.reading import check_dtype, kernel_dtype
from hotroute.compiler.frontend.registry import Ints, check_choice, lowers
from hotroute.compiler.ir import ops
from hotroute.compiler.ir.nodes import Node
from hotroute.compiler.ir.patterns import is_never_negative
from hotroute.core.errors import Unsupported
from hotroute.core.tensors import BOOL, FLOAT16, FLOAT64, INT64, is_float

_LARGEST = float(np.finfo(np.float32).max)


def _unary(op_type: str, op: str) -> None:
    @lowers(op_type)
    def lower(x: Node) -> Node:
        return ops.apply(op, x)


def _float_unary(op_type: str) -> None:
    @lowers(op_type)
    def lower(x: Node) -> Node:
        return ops.cast(ops.apply(op_type.lower(), x if is_float(x.dtype) else ops.cast(x, FLOAT64)), x.dtype)


def _binary(op_type: str, function: Callable[[Node, Node], Node]) -> None:
    @lowers(op_type)
    def lower(a: Node, b: Node, *, broadcast: int = 0, axis: int | None = None, facts: Facts) -> Node:
        if broadcast and axis is not None:  # before opset 7, `b` could be lined up with any axis of `a`
            b = ops.reshape(b, (*b.shape, *(1,) * (a.rank - axis_of(axis, a.rank) - b.rank)))
        return function(*facts.broadcast(a, b))


def _variadic(op_type: str, function: Callable[[Node, Node], Node]) -> None:
    @lowers(op_type)
    def lower(*data: Node, facts: Facts) -> Node:
        return functools.reduce(function, facts.broadcast(*data))


def power(x: Node, y: Node) -> Node:
    exponent = ops.uniform(y)
    if exponent in (1, 2, 3, 4):
        square = mul(x, x)
        return x if exponent == 1 else square if exponent == 2 else mul(square, x if exponent == 3 else square)
    if is_float(x.dtype) and exponent in (0.5, -0.5):
        if not is_never_negative(x):  # unlike their square roots, these powers of -inf and -0 are those of inf and 0
            x = ops.apply("add", where(equal(x, -math.inf), math.inf, x), 0)
        return ops.apply("sqrt" if exponent > 0 else "rsqrt", x)
    if not is_float(x.dtype) and not is_float(y.dtype):
        return _integer_power(x, y)
    base = real(x)
    if exponent in (-1, -2):
        return ops.cast(div(1, base if exponent == -1 else mul(base, base)), x.dtype)
    result = ops.apply("pow", base, exponents := ops.cast(y, base.dtype))
    if is_float(x.dtype):
        return ops.cast(result, x.dtype)
    whole = both(equal(exponents, ops.apply("floor", exponents)), less(ops.apply("abs", exponents), 2.0**62))
    return where(whole, _integer_power(x, ops.cast(where(whole, exponents, 0), INT64)), ops.cast(result, x.dtype))


def _integer_power(x: Node, y: Node) -> Node:
    """Exponentiation by squaring, since float64 cannot hold every int64. Six bits of `y` cover all that fits."""
    result, square = ops.full(x.shape, 1, x.dtype), x
    for bit in range(6):
        result = where(equal(ops.apply("and", y, 1 << bit), 0), result, mul(result, square))
        square = mul(square, square)
    # With any other exponent, a base of 1 or -1 has been raised correctly, and the rest truncate or wrap to 0.
    unit = equal(x if x.dtype.kind == "u" else ops.apply("abs", x), 1)
    return where(either(unit, both(at_most(0, y), less(y, 64))), result, 0)


for _name in ("Abs", "Neg", "Floor", "Ceil", "Round", "Not", "IsNaN"):
    _unary(_name, _name.lower())
_unary("BitwiseNot", "not")
for _name in ("Exp", "Expm1", "Log", "Log1p", "Sqrt", "Erf", "Sigmoid"):
    _float_unary(_name)
for _name in ("Sin", "Cos", "Tan", "Asin", "Acos", "Atan"):
    _float_unary(_name)
    _float_unary(f"{_name}h")
for _name in ("Add", "Sub", "Mul", "Div", "And", "Or", "Xor", "BitwiseAnd", "BitwiseOr", "BitwiseXor"):
    _binary(_name, functools.partial(ops.apply, _name.removeprefix("Bitwise").lower()))
_binary("Pow", power)
_binary("Equal", equal)
_binary("Less", less)
_binary("LessOrEqual", at_most)
_binary("Greater", lambda a, b: less(b, a))
_binary("GreaterOrEqual", lambda a, b: at_most(b, a))
_variadic("Sum", add)
_variadic("Max", larger)
_variadic("Min", smaller)


@lowers("Mean")
def mean(*data: Node, facts: Facts) -> Node:
    return ops.cast(div(functools.reduce(add, map(wide, facts.broadcast(*data))), len(data)), data[0].dtype)


@lowers("Reciprocal")
def reciprocal(x: Node) -> Node:
    return div(1, x)


@lowers("Sign", since=9)
def sign(x: Node) -> Node:
    negative = x if x.dtype.kind == "u" else where(less(x, 0), -1, x)
    return where(less(0, x), 1, negative)


@lowers("IsInf", since=10)
def is_inf(x: Node, *, detect_negative: int = 1, detect_positive: int = 1) -> Node:
    tests = [equal(x, end) for end, wanted in ((-math.inf, detect_negative), (math.inf, detect_positive)) if wanted]
    return functools.reduce(either, tests) if tests else ops.full(x.shape, False, BOOL)


@lowers("Mod", since=10)
def mod(a: Node, b: Node, *, fmod: int = 0, facts: Facts) -> Node:
    check_choice("fmod", fmod, 0, 1)
    a, b = facts.broadcast(a, b)
    rest = ops.apply("fmod", a, b)
    if fmod or a.dtype.kind == "u":
        return rest
    opposed = either(both(less(rest, 0), less(0, b)), both(less(0, rest), less(b, 0)))
    if is_float(a.dtype):  # a zero, too, takes the sign of the divisor
        rest = where(equal(rest, 0), where(less(b, 0), -0.0, ops.const(0, a.dtype)), rest)
    return where(opposed, add(rest, b), rest)


@lowers("BitShift", since=11)
def bit_shift(x: Node, y: Node, *, direction: str, facts: Facts) -> Node:
    check_choice("direction", direction, "LEFT", "RIGHT")
    x, y = facts.broadcast(x, y)
    last = 8 * x.dtype.itemsize - 1
    shifted = ops.apply("shl" if direction == "LEFT" else "shr", x, clamp(y, 0, last))
    signed = direction == "RIGHT" and x.dtype.kind == "i"
    emptied = sub(0, ops.cast(less(x, 0), x.dtype)) if signed else 0
    return where(both(at_most(0, y), at_most(y, last)), shifted, emptied)


@lowers("Where", since=9)
def select(condition: Node, x: Node, y: Node, *, facts: Facts) -> Node:
    return where(*facts.broadcast(condition, x, y))


@lowers("Clip", since=11)
def clip(x: Node, min: Node | float | None = None, max: Node | float | None = None) -> Node:
    low, high = (ops.reshape(bound, ()) if isinstance(bound, Node) else bound for bound in (min, max))
    x = x if low is None else larger(x, low)
    return x if high is None else smaller(x, high)


@lowers("Clip")
def bounded_clip(x: Node, *, min: float = -_LARGEST, max: float = _LARGEST) -> Node:
    """Every side has a bound. In float16, the default ones round to infinities."""
    low, high = (None if abs(bound) == _LARGEST and x.dtype == FLOAT16 else bound for bound in (min, max))
    return clip(x, low, high)


@lowers("Cast", since=6)
def cast(x: Node, *, to: int, saturate: int = 1, round_mode: str = "up") -> Node:
    """`saturate` and `round_mode` act only on casts to 8-bit floats, which are refused."""
    return ops.cast(x, kernel_dtype(to))


@lowers("CastLike", since=15)
def cast_like(x: Node, target_type: Node, *, saturate: int = 1, round_mode: str = "up") -> Node:
    check_dtype(target_type.dtype)
    return ops.cast(x, target_type.dtype)


@lowers("Binarizer", domain="ai.onnx.ml")
def binarizer(x: Node, *, threshold: float = 0.0) -> Node:
    return ops.cast(less(threshold, real(x)), x.dtype)


@lowers("OptionalGetElement", since=18)  # a value that is a tensor is always present
@lowers("Identity")
def identity(x: Node) -> Node:
    return x


@lowers("Dropout", since=10)
def dropout(data: Node, ratio: Node | float = 0.5, training_mode: Ints = (0,), *, seed: int = 0) -> tuple[Node, Node]:
    if training_mode[0] and (ops.uniform(ratio) if isinstance(ratio, Node) else ratio) != 0:
        raise Unsupported("training mode drops elements at random; export the model in evaluation mode")
    return data, ops.full(data.shape, True, BOOL)


@lowers("Dropout", since=7)
def dropout_7(data: Node, *, ratio: float = 0.5) -> tuple[Node, Node]:
    """The mask had the type of the data."""
    return data, ops.full(data.shape, 1, data.dtype)


@lowers("Dropout")
def dropout_1(data: Node, *, is_test: int = 0, ratio: float = 0.5) -> Node:
    return dropout(data, ratio, [not is_test])[0]
