"""Scalar expressions: what a kernel computes for one element, with every view folded into load offsets."""

from __future__ import annotations

import dataclasses
import hashlib
import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import TypeAlias

import numpy as np

from hotroute.compiler.ir.encoding import fields_of
from hotroute.compiler.ir.nodes import ReduceOp
from hotroute.compiler.ir.pointwise import CHECKS
from hotroute.core import sizes
from hotroute.core.sizes import Index, Size, always_le, leaves
from hotroute.core.tensors import BFLOAT16, BOOL, FLOAT8, FLOAT16, FLOAT32, INT8, DType

COMBINE: dict[ReduceOp, str] = {"sum": "add", "prod": "mul", "max": "max", "min": "min"}
"""The pointwise operation that each reduction repeats."""

_HALF_MAX = 65504.0
_SMALL_TYPES: dict[DType, float] = {BOOL: 1, INT8: 128, FLOAT8: 448, FLOAT16: _HALF_MAX}

Conditions: TypeAlias = tuple[Size, ...]
"""Holds where none of the values is negative."""


@dataclass(frozen=True, eq=False, repr=False)
class Expr:
    """Expressions compare by structure, so equal ones are computed once."""

    dtype: DType
    args: tuple[Expr, ...]
    key: str = dataclasses.field(init=False)

    def __post_init__(self) -> None:
        first, added = fields_of(self)
        fields = [*(value for name, value in first.items() if name != "dtype"), *added.items()]
        # What follows from a position depends on the ranges of its variables, which its repr leaves out.
        parts = [type(self).__name__, self.dtype.char, *fields, *map(sizes.canonical, self.positions)]
        object.__setattr__(self, "key", hashlib.blake2b(repr(parts).encode(), digest_size=10).hexdigest())

    def __repr__(self) -> str:
        return self.key

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Expr) and self.key == other.key

    def __hash__(self) -> int:
        return hash(self.key)

    @property
    def positions(self) -> tuple[Size, ...]:
        """The integer expressions that this one holds directly."""
        return ()

    @cached_property
    def children(self) -> tuple[Expr, ...]:
        found = {leaf.value for size in self.positions for leaf in leaves(size) if isinstance(leaf, Lookup)}
        return (*self.args, *sorted(found, key=repr))

    @cached_property
    def variables(self) -> frozenset[str]:
        """The names of the loop variables that it mentions."""
        return variables(*self.positions).union(*(arg.variables for arg in self.args))


@dataclass(frozen=True, eq=False, repr=False)
class Literal(Expr):
    value: float | int


@dataclass(frozen=True, eq=False, repr=False)
class Position(Expr):
    value: Size

    @property
    def positions(self) -> tuple[Size, ...]:
        return (self.value,)


@dataclass(frozen=True, eq=False, repr=False)
class Load(Expr):
    """One element of an operand, or zero where `when` fails."""

    operand: int
    offset: Size
    when: Conditions = ()

    @property
    def positions(self) -> tuple[Size, ...]:
        return (self.offset, *self.when)


@dataclass(frozen=True, eq=False, repr=False)
class Apply(Expr):
    op: str


@dataclass(frozen=True, eq=False, repr=False)
class Select(Expr):
    """The first argument where `when` holds, else the second."""

    when: Conditions

    @property
    def positions(self) -> tuple[Size, ...]:
        return self.when


@dataclass(frozen=True, eq=False, repr=False)
class Tile(Expr):
    """A value that the kernel's skeleton computes under this name, such as a matmul's accumulator."""

    name: str


@dataclass(frozen=True, eq=False, repr=False)
class Reduced(Expr):
    """The argument, reduced over the group's variable `c`."""

    op: ReduceOp


class Lookup(Index):
    """An index read from data. Negative values count from the end. One outside the axis is clamped into it."""

    def __init__(self, value: Expr, extent: Size) -> None:
        super().__init__(f"at({value.key}, {extent})", extent)
        self.value = value


def variables(*positions: Size) -> frozenset[str]:
    found = (leaf for size in positions for leaf in leaves(size) if isinstance(leaf, Index))
    return frozenset().union(*(leaf.value.variables if isinstance(leaf, Lookup) else {leaf.name} for leaf in found))


def variable(name: str, extent: Size) -> Size:
    return 0 if extent == 1 else Index(name, extent).dim


def in_registers(dtype: DType) -> DType:
    """Narrow floats are for memory and for the operands of a dot. Arithmetic on them is float32."""
    return FLOAT32 if dtype in (FLOAT8, FLOAT16, BFLOAT16) else dtype


def literal(value: float | int, dtype: DType) -> Literal:
    with np.errstate(all="ignore"):
        return Literal(dtype, (), np.asarray(value).astype(dtype).item())


def cast(value: Expr, dtype: DType) -> Expr:
    if isinstance(value, Apply) and value.op == "cast" and value.dtype == in_registers(value.args[0].dtype):
        value = value.args[0]
    if isinstance(value, Literal):
        return literal(value.value, dtype)
    return value if value.dtype == dtype else Apply(dtype, (value,), "cast")


def narrow(value: Expr, dtype: DType, when: Conditions = ()) -> Expr:
    """A cast that the compiler chose, and not the model. So overflowing float16 is a fault, and is checked for."""
    if dtype == FLOAT16 and value.dtype == FLOAT32 and _bound(value) > _HALF_MAX:
        value = Apply(FLOAT32, (select(when, value, literal(0, FLOAT32)),), "check_half")
    return cast(value, dtype)


def _bound(value: Expr, depth: int = 8) -> float:
    """The most that a finite `value` can be in magnitude, as far as its last few operations show."""
    if isinstance(value, Literal):
        return abs(value.value) if math.isfinite(value.value) else 0
    if value.dtype in _SMALL_TYPES:
        return _SMALL_TYPES[value.dtype]
    op = "where" if isinstance(value, Select) else getattr(value, "op", "")
    if op in ("sigmoid", "tanh", "erf", "sin", "cos"):
        return 1
    if depth and op in ("cast", "where", "max", "min", "neg", "abs", "mul"):
        bounds = [_bound(arg, depth - 1) for arg in value.args]
        return max(bounds) if op != "mul" or math.inf in bounds else math.prod(bounds)
    return math.inf


def without_checks(expr: Expr) -> Expr:
    """`expr` with no check around it."""
    return without_checks(expr.args[0]) if isinstance(expr, Apply) and expr.op in CHECKS else expr


def with_checks_of(indices: Iterable[Expr], value: Expr) -> Expr:
    """`value`, made to depend on each index that is checked. A table whose rows are all alike is read without it."""
    used = set(walk([value]))
    for index in indices:
        if isinstance(index, Apply) and index.op == "check_index" and index not in used:
            value = Apply(value.dtype, (Apply(BOOL, (index, index), "eq"), value, value), "where")
    return value


def conditions(values: Iterable[Size]) -> Conditions:
    """`values` in a canonical order, without those that always hold."""
    return tuple(sorted({value for value in values if not always_le(0, value)}, key=repr))


def select(when: Conditions, inside: Expr, outside: Expr) -> Expr:
    loaded = inside.args[0] if isinstance(inside, Apply) and inside.op == "cast" else inside
    is_zero = isinstance(outside, Literal) and outside.value == 0
    if not when or (is_zero and isinstance(loaded, Load) and set(when) <= set(loaded.when)):
        return inside
    if any(always_le(value, -1) for value in when):
        return outside
    return Select(inside.dtype, (inside, outside), when)


def walk(roots: Iterable[Expr]) -> list[Expr]:
    """Each distinct expression under `roots`, children first."""
    seen: dict[Expr, None] = {}

    def visit(expr: Expr) -> None:
        if expr not in seen:
            for child in expr.children:
                visit(child)
            seen[expr] = None

    for root in roots:
        visit(root)
    return list(seen)


class Rewriter:
    """Puts `values` in place of the variables that they name, and `replace(expr)`, unless None, in place of `expr`."""

    def __init__(self, values: Mapping[str, Size], replace: Callable[[Expr], Expr | None] = lambda _: None) -> None:
        self._values, self._replace = values, replace
        self._done: dict[Expr, Expr] = {}

    def __call__(self, expr: Expr) -> Expr:
        if expr not in self._done:
            self._done[expr] = self._replace(expr) or self._rebuild(expr)
        return self._done[expr]

    def size(self, size: Size) -> Size:
        found: dict[Index, Size] = {}
        for leaf in leaves(size):
            if isinstance(leaf, Lookup):
                found[leaf] = Lookup(self(leaf.value), leaf.extent).dim
            elif isinstance(leaf, Index) and leaf.name in self._values:
                found[leaf] = self._values[leaf.name]
        return sizes.substitute(size, found)

    def _rebuild(self, expr: Expr) -> Expr:
        args = tuple(map(self, expr.args))
        match expr:
            case Position():
                return Position(expr.dtype, (), self.size(expr.value))
            case Load():
                when = conditions(map(self.size, expr.when))
                if any(always_le(value, -1) for value in when):
                    return literal(0, expr.dtype)
                return Load(expr.dtype, (), expr.operand, self.size(expr.offset), when)
            case Select():
                return select(conditions(map(self.size, expr.when)), *args)
            case Apply(op="cast"):
                return cast(args[0], expr.dtype)
            case Apply(op="check_half") if _bound(args[0]) <= _HALF_MAX:
                return args[0]
        return dataclasses.replace(expr, args=args)
