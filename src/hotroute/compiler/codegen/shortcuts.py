"""Cheaper forms of expressions that are common in epilogues, where each instruction for an element shows.

They use operations that only printers know: `fast_exp2`, `fast_rcp` and `fast_tanh` are single approximate
instructions, `fast_min` ignores NaN, and `to_int8` and `to_fp8` round and saturate.
"""

import math
from collections.abc import Iterable, Sequence
from functools import reduce

from hotroute.compiler.codegen.formulas import LOG2_E
from hotroute.compiler.ir.scalar import Apply, Expr, Literal, Load, Reduced, literal, walk
from hotroute.compiler.numerics.rules import RULES, Condition
from hotroute.core.tensors import FLOAT8, FLOAT32, INT8, INT32, INT64


def rewritten(expr: Expr, fast: bool, coarse: bool = False) -> Expr | None:
    """`fast` allows forms that round in other places, or are only as exact as float16; and with `coarse`, as int8."""
    if not isinstance(expr, Apply):
        return None
    if expr.op == "cast":
        return _saturating_cast(expr)
    if expr.dtype != FLOAT32:
        return None
    if expr.op == "sigmoid":
        return _op("fast_rcp", _op("add", 1, _op("fast_exp2", _op("mul", expr.args[0], -LOG2_E))))
    return _approximation(expr, coarse) if fast else None


def magnifies_approximations(roots: Iterable[Expr]) -> bool:
    """Whether a curve with a `fast` form leads to a pole, an edge or a step, as in log(1 - tanh(x)**2).

    Those forms have a small absolute error, which is a large relative one in the curve's tails.
    """
    rough: set[Expr] = set()
    for expr in walk(roots):
        if isinstance(expr, Apply) and not rough.isdisjoint(_ill_conditioned_arguments(expr)):
            return True
        is_curve = _is(expr, "tanh") or _is(expr, "erf") or _silu_argument(expr) is not None
        if is_curve or (not isinstance(expr, Reduced) and not rough.isdisjoint(expr.args)):
            rough.add(expr)
    return False


def _ill_conditioned_arguments(expr: Apply) -> Sequence[Expr]:
    if expr.op == "cast":
        return expr.args if expr.dtype in (INT32, INT64) else ()
    condition = RULES[expr.op].condition if expr.op in RULES else Condition.SMOOTH
    return expr.args[expr.op == "div" :] if condition in (Condition.POLE, Condition.EDGE, Condition.STEP) else ()


def _silu_argument(expr: Expr) -> Expr | None:
    for x, gate in (expr.args, expr.args[::-1]) if _is(expr, "mul") else ():
        if _is(gate, "sigmoid") and gate.args == (x,):
            return x
    return None


def _saturating_cast(expr: Apply) -> Expr | None:
    """A GPU's conversions to 8 bits clamp by themselves, and the one to int8 also rounds."""
    (source,) = expr.args
    if expr.dtype == FLOAT8 and (x := _clamped(source, -448, 448)):
        return Apply(FLOAT8, (x,), "to_fp8")
    if expr.dtype == INT8 and (x := _clamped(source, -128, 127)) and _is(x, "round"):
        return Apply(INT8, x.args, "to_int8")
    return None


def _approximation(expr: Apply, coarse: bool) -> Expr | None:
    match expr.op, expr.args:
        case "exp", (x,):
            return _op("fast_exp2", _op("mul", x, LOG2_E))
        case "tanh", (x,):
            return _op("fast_tanh", x)
        case "erf", (x,):
            scaled = _beside_number(x, "mul")
            return (_coarse_erf if coarse else _erf)(*(scaled if scaled and 1 / 16 <= scaled[1] <= 16 else (x, 1)))
    if (gated := _silu_argument(expr)) is not None:
        half = _op("mul", gated, 0.5)
        return _op("add", _op("mul", half, _op("fast_tanh", half)), half)
    return _gelu(expr)


def _erf(x: Expr, scale: float) -> Expr:
    """erf(scale * x), by a minimax fit that is within 3.7e-5 everywhere."""
    square = _op("fast_min", _op("mul", x, x), 25 / scale**2)
    a, b, c = 1.12814338 * scale, 0.10408119 * scale**3, 0.00178647 * scale**5
    return _op("fast_tanh", _op("mul", x, _op("add", a, _op("mul", square, _op("sub", b, _op("mul", square, c))))))


def _coarse_erf(x: Expr, scale: float) -> Expr:
    """The same within 2.9e-4. Its polynomial keeps rising, and so needs no clamp."""
    a, b = 1.12967583 * scale, 0.0997927 * scale**3
    return _op("fast_tanh", _op("mul", x, _op("add", a, _op("mul", _op("mul", x, x), b))))


def _gelu(expr: Apply) -> Expr | None:
    """x * (1 + curve(x)) * numbers, with the numbers gathered and one multiply-add at the end."""
    factors = _factors(expr)
    numbers = [x for x in factors if _is_number(x)]
    gates = {x: found[0] for x in factors if (found := _beside_number(x, "add")) and _is_gate(*found)}
    others = [x for x in factors if x not in numbers and x not in gates]
    if len(gates) != 1 or len(others) != 1 or len(factors) != len(numbers) + 2 or not _is_moderate(numbers):
        return None
    (x,), (curve,) = others, gates.values()
    if x not in walk([curve]):  # An unrelated factor could be infinite where the curve is negative, and give NaN.
        return None
    half = _op("mul", x, reduce(lambda a, b: _op("mul", a, b), numbers)) if numbers else x
    return _op("add", _op("mul", half, curve), half)


def _op(op: str, *args: Expr | float) -> Expr:
    return Apply(FLOAT32, tuple(x if isinstance(x, Expr) else literal(x, FLOAT32) for x in args), op)


def _is(expr: Expr, op: str) -> bool:
    return isinstance(expr, Apply) and expr.op == op


def _beside_number(expr: Expr, op: str) -> tuple[Expr, float] | None:
    for x, other in (expr.args, expr.args[::-1]) if _is(expr, op) and expr.dtype == FLOAT32 else ():
        if isinstance(other, Literal):
            return x, other.value
    return None


def _clamped(expr: Expr, low: float, high: float) -> Expr | None:
    above = _beside_number(expr, "min")
    below = above and above[1] == high and _beside_number(above[0], "max")
    return below[0] if below and below[1] == low else None


def _factors(expr: Expr, depth: int = 3) -> list[Expr]:
    return [x for arg in expr.args for x in _factors(arg, depth - 1)] if depth and _is(expr, "mul") else [expr]


def _is_number(expr: Expr) -> bool:
    return isinstance(expr, Literal | Load) and not expr.variables


def _is_gate(curve: Expr, offset: float) -> bool:
    return offset == 1 and (_is(curve, "erf") or _is(curve, "tanh"))


def _is_moderate(numbers: list[Expr]) -> bool:
    """Whether multiplying them together first leaves float32's range no sooner than it need."""
    written = math.prod(abs(x.value) for x in numbers if isinstance(x, Literal))
    return sum(isinstance(x, Load) for x in numbers) <= 1 and 1 / 16 <= written <= 1
