"""ONNX Runtime's sums, products and powers of int64 go through float64, which is exact only up to 2^53."""

import functools

import numpy as np
from onnx import TensorProto, numpy_helper

from hotroute.model.ort.departures.scope import Scope
from hotroute.model.ort.departures.writer import Writer

_LIMB = 2**21
"""An int64 is three digits in this base. Up to 2^32 of them have an exact sum in float64."""
_EXPONENT_BITS = 6
_SELECTIONS = ("Flatten", "Gather", "Identity", "Reshape", "Slice", "Squeeze", "Transpose", "Unsqueeze")
_NARROW = (TensorProto.BOOL, TensorProto.INT8, TensorProto.UINT8, TensorProto.INT16, TensorProto.UINT16)


def total(w: Writer) -> str | None:
    x, operator = w.input(0), w.node.op_type
    if w.dtype() != np.int64 or (operator != "ReduceSumSquare" and _is_small(x, w.scope, _NARROW)):
        return None
    is_large = _is_large(w, x, "ReduceSumSquare" if operator == "ReduceSumSquare" else "ReduceL1")
    return w.choose(is_large, lambda: _by_digits(w), w.again)


def _by_digits(w: Writer) -> str:
    """A mean is the long division of the digits' sums, so that it holds where the whole sum would overflow."""
    x, operator, base, zero = w.input(0), w.node.op_type, w.constant(_LIMB), w.constant(0)
    low = w("Abs", x) if operator == "ReduceL1" else w("Mul", x, x) if operator == "ReduceSumSquare" else x
    middle = w("Div", low, base)
    high = w("Div", middle, base)
    digits = high, w("Sub", middle, w("Mul", high, base)), w("Sub", low, w("Mul", middle, base))
    sums = [_summed(w, digit) for digit in digits]
    if operator != "ReduceMean":
        return functools.reduce(lambda above, digit: w("Add", w("Mul", above, base), digit), sums)

    def at_least_one(size: str) -> str:
        return w("Add", size, w.cast(w("Equal", size, zero), np.int64))

    count = at_least_one(w("Div", w("Size", x), at_least_one(w("Size", sums[0]))))
    quotient = rest = zero
    for digit in sums:
        rest = w("Add", w("Mul", rest, base), digit)
        part = w("Div", rest, count)
        quotient, rest = w("Add", w("Mul", quotient, base), part), w("Sub", rest, w("Mul", part, count))

    def opposed(negative: str, positive: str) -> str:
        a, b, nought = w.cast(negative, np.float32), w.cast(positive, np.float32), w.constant(0, np.float32)
        return w.cast(w("And", w("Less", a, nought), w("Less", nought, b)), np.int64)

    return w("Sub", w("Add", quotient, opposed(quotient, rest)), opposed(rest, quotient))  # Rounds towards zero.


def product(w: Writer) -> str | None:
    """Multiplies one element at a time, but only in a run whose result is large."""
    x = w.input(0)
    if w.dtype() != np.int64 or _is_small(x, w.scope, (TensorProto.BOOL,)):
        return None
    rounded = w.again()

    def exact() -> str:
        shape = w("Shape", x)
        factors = w("Div", shape, w("Shape", w.again(keepdims=1)))

        def multiply(axis: str, rows: str) -> str:
            count = w("Gather", factors, axis)
            rows, one = w.reshape(rows, -1, count), w.constant(1)

            def step(place: str, so_far: str) -> str:
                return w("Mul", so_far, w("Gather", rows, w("Add", place, one), axis=1))

            return w.repeat(w("Sub", count, one), w("Gather", rows, w.constant([0]), axis=1), step)

        return w("Reshape", w.by_axis(x, shape, multiply), w("Shape", rounded))

    return w.choose(_is_large(w, rounded, "ReduceL1"), exact, lambda: w("Identity", rounded))


def power(w: Writer) -> str | None:
    """Squares and multiplies. An exponent that is negative or not whole is left to ONNX Runtime."""
    if w.dtype() != np.int64:
        return None
    x, given = w.input(0), w.input(1)
    if (known := w.scope.elements(given)) is not None and known.tolist() in ([2], [3]):
        square = w("Mul", w("Expand", x, w("Shape", given)), x)
        return square if known[0] == 2 else w("Mul", square, x)
    exponent, one, two = w.cast(given, np.int64), w.constant(1), w.constant(2)
    is_whole = w("Equal", w.cast(exponent, np.float64), w.cast(given, np.float64))
    # Only 0, 1 and -1 have higher powers that fit, and those need only the lowest bit.
    bits = w("Add", w.constant(2**_EXPONENT_BITS - 2), w("Mod", exponent, two))
    bits = w("Where", w("Less", exponent, w.constant(2**_EXPONENT_BITS)), exponent, bits)
    result, square = one, x
    for place in range(_EXPONENT_BITS):
        if place:
            square, bits = w("Mul", square, square), w("Div", bits, two)
        result = w("Mul", result, w("Where", w.cast(w("Mod", bits, two), bool), square, one))
    return w("Where", w("And", is_whole, w("Less", w.constant(-1), exponent)), result, w.again())


def einsum(w: Writer) -> str | None:
    """A label that only one operand has is summed by `ReduceSum`. One that it shares with ones is a matmul's."""
    left, arrow, right = w.attribute("equation", "").replace(" ", "").partition("->")
    terms = left.split(",")
    if not arrow:
        right = "..." * ("..." in left) + "".join(sorted(c for c in left if c.isalpha() and left.count(c) == 1))
    lone = [
        (term, operand)
        for term, operand in zip(terms, w.node.input, strict=False)
        if any(left.count(label) == term.count(label) and label not in right for label in term if label != ".")
    ]
    if not lone or w.dtype() != np.int64:
        return None
    one = numpy_helper.from_array(np.ones(1, np.int64))
    ones = [w("ConstantOfShape", w("Shape", operand), value=one) for _, operand in lone]
    return w.again(*w.node.input, *ones, equation=",".join([left, *(term for term, _ in lone)]) + f"->{right}")


def _is_large(w: Writer, x: str, norm: str) -> str:
    """With a margin for a float32 sum, which stops growing after 2^24 terms."""
    return w("Less", w.constant(2**44, np.float32), w(norm, w.reshape(w.cast(x, np.float32), -1)))


def _summed(w: Writer, x: str) -> str:
    """In opsets 13 to 17, only `ReduceSum` takes its axes as an input."""
    axes = w.attribute("axes")
    if axes is None or w.opset < 13:
        return w.again(x, operator="ReduceSum")
    return w.again(x, w.constant(axes), operator="ReduceSum", axes=None)


def _is_small(name: str, scope: Scope, narrow: tuple[int, ...]) -> bool:
    """Whether a tensor holds only the sizes of one shape, or values that were cast from one of these types."""
    while (node := scope.producer(name)) and node.op_type in _SELECTIONS:
        name = node.input[0]
    if node and node.op_type == "Cast":
        return scope.type_of(node.input[0]) in narrow
    return node is not None and node.op_type == "Shape"
