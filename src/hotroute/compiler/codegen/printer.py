"""Prints scalar expressions as statements, computing each once. Each kernel language has its dialect of this."""

import re
from abc import ABC, abstractmethod
from collections import ChainMap, defaultdict
from collections.abc import Iterable
from enum import IntEnum

from hotroute.compiler.codegen import shortcuts
from hotroute.compiler.codegen.formulas import FAST_MATH, signature_name
from hotroute.compiler.codegen.tactic import FAULTS, Call, Candidate
from hotroute.compiler.ir import scalar
from hotroute.compiler.ir.groups import Group, Lengths, Operand
from hotroute.compiler.ir.scalar import Expr, Load, Lookup, variables, walk
from hotroute.compiler.numerics.precision import PRECISION
from hotroute.core.knobs import Route
from hotroute.core.sizes import (
    Atom,
    Index,
    Operation,
    Size,
    Symbol,
    Term,
    Truncated,
    always_le,
    from_terms,
    largest,
    leaves,
    magnitude,
    operations,
    substitute,
    terms,
)
from hotroute.core.tensors import INT8
from hotroute.plan.kernel import KernelSource
from hotroute.plan.program import FAULT_KINDS, Argument, FaultKind, Launch, Pointer, Scalar, TensorMap

_INT32_LIMIT = 2**31 - 2**16
"""Leaves room for the lanes of a last tile."""


class Role(IntEnum):
    """How a variable varies. Addresses are summed in this order, so that loops add only what changes."""

    SCALAR = 0
    ROW = 1
    COLUMN = 2
    STEP = 3


class Printer(ABC):
    def __init__(self, group: Group, route: Route) -> None:
        self.group, self.route = group, route
        self.operands = list(group.operands)
        approximates = route[FAST_MATH] and route[PRECISION] not in ("fp32", "tf32")
        self.fast = approximates and not shortcuts.magnifies_approximations(group.expressions)
        self.coarse = all(store.value.dtype == INT8 for store in group.stores)
        self.wide = _needs_int64(group)
        self._lines: list[str] = []
        self._indent = 1
        self._names: ChainMap[object, str] = ChainMap()
        self._roles: dict[str, Role] = {}
        self._parameters: dict[str, tuple[str, Argument]] = {}
        self._reads: set[int] = set()
        self._writes: set[int] = set()
        self._host_sizes: dict[Truncated, str] = {}
        self._count = 0

    # The dialect

    @abstractmethod
    def _assignment(self, name: str, text: str) -> str: ...

    @abstractmethod
    def _widened(self, text: str) -> str:
        """An int32 in the type that offsets have."""

    @abstractmethod
    def _lookup(self, index: Lookup) -> str: ...

    @abstractmethod
    def _operation(self, operation: Operation) -> str:
        """A minimum, a maximum or a quotient that is rounded down."""

    @abstractmethod
    def _text(self, expr: Expr) -> str: ...

    # Statements

    def line(self, text: str) -> None:
        self._lines.append("    " * self._indent + text)

    def named(self, text: str) -> str:
        """A variable that holds `text`, assigned once."""
        if re.fullmatch(r"\w+", text):
            return text
        if text not in self._names:
            self._count += 1
            self._names[text] = f"t{self._count}"
            self.line(self._assignment(f"t{self._count}", text))
        return self._names[text]

    # Integers

    def size(self, size: Size) -> str:
        """A name or a number for an integer expression."""
        if isinstance(size, int):
            return str(size)
        if size not in self._names:
            self._names[size] = self._sum(self._summands(size))
        return self._names[size]

    def _order(self, size: Size) -> tuple[int, list[Role]]:
        roles = sorted({self._roles[name] for name in variables(size)} - {Role.SCALAR}, reverse=True)
        return (roles[0] if roles else Role.SCALAR), roles

    def _summands(self, size: Size) -> list[str]:
        """One name for each set of terms that vary alike, and then the constant.

        Terms that cancel may each overflow, which is harmless only until one is widened to be added to a pointer.
        So the sets that might overflow become one.
        """
        alike: dict[tuple[Role, ...], list[Term]] = defaultdict(list)
        constant = 0
        for monomial, coefficient in terms(size):
            if monomial:
                alike[tuple(self._order(from_terms([(monomial, 1)]))[1])].append((monomial, coefficient))
            else:
                constant = coefficient
        large = [roles for roles in sorted(alike) if magnitude(from_terms(alike[roles])) >= _INT32_LIMIT]
        for roles in () if self.wide else large[:-1]:
            alike[large[-1]] += alike.pop(roles)
        parts = [self._sum(map(self._term, alike[roles])) for roles in sorted(alike)]
        return parts + [str(constant)] * (constant != 0)

    def _sum(self, parts: Iterable[str]) -> str:
        return self.named(" + ".join(parts).replace("+ -", "- "))

    def _term(self, term: Term) -> str:
        factors = " * ".join(map(self._atom, term[0]))
        return {1: factors, -1: f"-{factors}"}.get(term[1], f"{term[1]} * {factors}")

    def _atom(self, atom: Atom) -> str:
        match atom:
            case Symbol():
                self._parameters[f"s_{atom.name}"] = "i32", Scalar(atom.dim)
                return self.named(self._widened(f"s_{atom.name}"))
            case Truncated():
                name = self._host_sizes.setdefault(atom, f"size{len(self._host_sizes)}")
                self._parameters[name] = "i32", Scalar(atom.dim)
                return self.named(self._widened(name))
            case Lookup():
                return self._lookup(atom)
            case Index():  # lanes are made wide, but a loop counts in the type of its bounds
                return atom.name if self._is_lane(atom.name) else self.named(self._widened(atom.name))
        assert isinstance(atom, Operation)
        return self._operation(atom)

    def _is_lane(self, name: str) -> bool:
        return self._roles[name] in (Role.ROW, Role.COLUMN)

    # Parameters

    def add(self, operand: Operand) -> int:
        self.operands.append(operand)
        return len(self.operands) - 1

    def pointer(self, slot: int, writes: bool = False) -> str:
        (self._writes if writes else self._reads).add(slot)
        self._parameters[f"p{slot}"] = f"*{signature_name(self.operands[slot].dtype)}", Pointer(slot)
        return f"p{slot}"

    def descriptor(self, recipe: TensorMap, writes: bool = False) -> str:
        (self._writes if writes else self._reads).add(recipe.base.buffer)
        name = f"map{len(self._parameters)}"
        self._parameters[name] = f"tensordesc<{signature_name(recipe.dtype)}{list(recipe.block)}>", recipe
        return name

    def flag(self, kind: FaultKind) -> str:
        """The address of the flag for a kind of fault."""
        slot = self.operands.index(FAULTS) if FAULTS in self.operands else self.add(FAULTS)
        return self.named(f"{self.pointer(slot, writes=True)} + {FAULT_KINDS.index(kind)}")

    def covering(self, size: Size) -> Size:
        """A size that is at least `size`, and depends on no length that is in memory."""
        longest = substitute(size, {each: each.high for each in self.group.lengths})
        return longest if always_le(size, longest) else largest(size)

    def take_lengths(self) -> dict[str, str]:
        """Removes the parameters whose values are in memory, and returns the address of each."""
        found = {}
        for slot, operand in enumerate(self.operands):
            for place, symbol in enumerate(operand.symbols if isinstance(operand, Lengths) else ()):
                if self._parameters.pop(name := f"s_{symbol}", None):
                    found[name] = f"{self.pointer(slot)} + {place}"
        return found

    def _candidate(self, source: KernelSource, programs: Size, dependent: bool, tactic: str) -> Candidate:
        """`source` takes the parameters in the order of their names."""
        arguments = tuple(self._parameters[name][1] for name in sorted(self._parameters))
        launch = Launch(source.key, (programs, 1, 1), arguments, dependent)
        call = Call(launch, source, tuple(sorted(self._reads)), tuple(sorted(self._writes)), self.group.kind, tactic)
        return Candidate((call,), tuple(self.operands))

    # Values

    def provide(self, expr: Expr, text: str) -> None:
        """Says that the skeleton has computed `expr` itself."""
        self._names[expr] = self.named(text)

    def has(self, expr: Expr) -> bool:
        return expr in self._names

    def value(self, expr: Expr) -> str:
        if expr not in self._names:
            cheaper = shortcuts.rewritten(expr, self.fast, self.coarse)
            self._names[expr] = self.value(cheaper) if cheaper else self.named(self._text(expr))
        return self._names[expr]


def loads(roots: Iterable[Expr]) -> list[Load]:
    return [expr for expr in walk(roots) if isinstance(expr, Load)]


def _needs_int64(group: Group) -> bool:
    """Whether an offset, or a position that is divided or compared on the way to one, can pass 2**31."""
    expressions = walk(group.expressions)
    positions = [size for expr in expressions for size in expr.positions]
    values = [operand.size for operand in group.operands]
    values += [leaf.extent for size in positions for leaf in leaves(size) if isinstance(leaf, Index)]
    values += [side for atom in operations(*positions, *values) for side in (atom.left, atom.right)]
    values += [expr.value for expr in expressions if isinstance(expr, scalar.Position)]
    values += [value for expr in expressions if isinstance(expr, Load | scalar.Select) for value in expr.when]
    values += [coefficient for size in positions for _, coefficient in terms(size)]
    return any(magnitude(value) >= _INT32_LIMIT for value in values)
