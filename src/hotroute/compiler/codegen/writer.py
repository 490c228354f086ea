"""The Triton dialect: expressions over tiles, with masks and dependent launch. Every Triton skeleton is built on it."""

from collections import ChainMap
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cache

from hotroute.compiler.codegen import formulas
from hotroute.compiler.codegen.formulas import type_name
from hotroute.compiler.codegen.printer import Printer, Role, loads
from hotroute.compiler.codegen.tactic import Candidate
from hotroute.compiler.ir import scalar
from hotroute.compiler.ir.groups import Group, Store
from hotroute.compiler.ir.pointwise import CHECKS
from hotroute.compiler.ir.scalar import Expr, Load, Lookup, variables, walk
from hotroute.compiler.ir.target import Target
from hotroute.core.knobs import Knob, Route, switch
from hotroute.core.sizes import (
    Index,
    Operation,
    Size,
    always_le,
    from_terms,
    is_multiple,
    minimum,
    terms,
    typical,
)
from hotroute.core.tensors import BOOL, FLOAT8, INT32, INT64, DType
from hotroute.plan.kernel import KernelSource

DEPENDENT = switch("launch.dependent", True, "On sm_90 and later, start each kernel before the one ahead has ended.")
RELEASE = Knob(
    "launch.release",
    "started",
    ("early", "started", "late"),
    "When a kernel lets the next one start: before its own wait, after it, or after its main loop. "
    "With started, -tactic.rehearse may still make single kernels early or late.",
)
PREFETCH = switch("launch.prefetch", True, "Pull a kernel's weights into L2 while it waits for the kernel ahead.")
PRELOAD = switch("launch.preload", True, "Load biases, gains and filters into registers before that wait.")

SPEND_REGISTERS = switch(
    "launch.spend_registers", True, "Let a kernel with few programs use more registers, to have more loads in flight."
)

PREFETCH_LIMIT = 12 << 20
"""Larger weights would push each other out of L2 before they are used."""
_LINE = 128


class Writer(Printer):
    def __init__(self, group: Group, target: Target, route: Route, warps: int, programs: Size) -> None:
        super().__init__(group, route)
        self.target, self.warps, self.programs = target, warps, programs
        self.dependent = route[DEPENDENT] and target.hopper
        self.contiguous: set[str] = set()
        """The variables along which loads should be vectors."""
        self.tile_variables: set[str] = set()
        """Those that the skeleton's own tiles, such as an accumulator, now run over."""
        self.checks_late = True
        """Whether to look for overflow while a store is on its way, which hides the time but keeps registers longer."""
        self._limits: ChainMap[str, str] = ChainMap()
        self.line(f"pid = {self._widened('tl.program_id(0)')}")

    # Statements

    def _assignment(self, name: str, text: str) -> str:
        return f"{name} = {text}"

    @contextmanager
    def block(self, header: str) -> Iterator[None]:
        """A loop or branch. What is computed or limited inside it is forgotten after it."""
        self.line(f"{header}:")
        self._indent += 1
        self._names, self._limits = self._names.new_child(), self._limits.new_child()
        yield
        self._names, self._limits = self._names.parents, self._limits.parents
        self._indent -= 1

    def lanes(self, count: int, role: Role | None = None) -> str:
        """0 to `count`, down the rows or along the columns of a tile, or else in one dimension."""
        axis = {None: "", Role.ROW: "[:, None]", Role.COLUMN: "[None, :]"}[role]
        return self._widened(f"tl.arange(0, {count}){axis}")

    def define(self, name: str, role: Role, text: str | None = None, below: Size | None = None) -> None:
        """Declares a variable. Lanes where it is not `below` the given size load and store nothing."""
        self._roles[name] = role
        if text is not None:
            self.line(f"{name} = {text}")
        if below is not None:
            self.limit([name], f"{name} < {self.size(below)}")

    def tile(self, name: str, role: Role, start: str, count: int, extent: Size) -> None:
        """Declares a variable that takes `count` values from `start`, which is a multiple of `count`."""
        lanes = self.lanes(count, role)
        self.define(
            name, role, lanes if start == "0" else f"{start} + {lanes}", None if is_multiple(extent, count) else extent
        )

    def limit(self, names: Iterable[str], condition: str) -> None:
        self._limits.update(dict.fromkeys(names, self.named(condition)))

    def mask(self, names: Iterable[str], when: scalar.Conditions = ()) -> str | None:
        parts = sorted({self._limits[name] for name in names if name in self._limits})
        parts += [self.condition(value) for value in sorted(when, key=self._order)]
        return self.named(" & ".join(parts)) if parts else None

    # Dependent launch

    def wait(self, early: Iterable[Expr] = ()) -> None:
        """Ends the part that may overlap the kernel ahead, after loading scales and the constants in `early`."""
        if self.dependent and self.route[RELEASE] == "early":
            self.line("hr.release()")
        if self.dependent and self.route[PRELOAD]:
            early = (*early, *(load for load in loads(self.group.expressions) if not load.variables))
            self.preload(early, lambda load: self._is_constant(load))
        if self.dependent and self.route[PREFETCH]:
            self._prefetch()
        if self.dependent:
            self.line("hr.wait()")
        if self.dependent and self.route[RELEASE] == "started":
            self.line("hr.release()")

    def _is_constant(self, load: Load) -> bool:
        """A check may write its flag, which nothing may do before the wait."""
        unchecked = not any(isinstance(x, scalar.Apply) and x.op in CHECKS for x in walk([load]))
        return unchecked and all(self.operands[x.operand].constant for x in loads([load]))

    def main_loop_done(self) -> None:
        if self.dependent and self.route[RELEASE] == "late":
            self.line("hr.release()")

    def preload(self, roots: Iterable[Expr], wanted: Callable[[Load], bool] = lambda _: True) -> None:
        for load in loads(roots):
            if wanted(load):
                self.value(load)

    def _prefetch(self) -> None:
        """The first wave of programs shares out the cache lines of each constant that is read whole."""
        used = loads(self.group.expressions)
        gathered = {load.operand for load in used if load.children}
        threads, sharers = 32 * self.warps, self.size(minimum(self.programs, self.target.multiprocessors))
        for slot in sorted({load.operand for load in used} - gathered - self._reads):
            operand = self.operands[slot]
            if operand.constant and operand.nbytes <= PREFETCH_LIMIT:
                lines, step = -(-operand.nbytes // _LINE), _LINE // operand.dtype.itemsize
                end = (
                    lines
                    if always_le(self.programs, self.target.multiprocessors)
                    else f"tl.where(pid < {sharers}, {lines}, 0)"
                )
                with self.block(f"for line{slot} in range(pid * {threads}, {end}, {sharers} * {threads})"):
                    which = f"tl.minimum(line{slot} + tl.arange(0, {threads}), {lines - 1})"
                    self.line(f"hr.prefetch({self.pointer(slot)} + {which} * {step})")

    # Integers

    def condition(self, value: Size) -> str:
        """A name for `value >= 0`."""
        bound = -from_terms(term for term in terms(value) if not variables(from_terms([term])))
        varying, below = value + bound, False
        steps = [
            c for m, c in terms(varying) if len(m) == 1 and isinstance(m[0], Index) and m[0].name in self.contiguous
        ]
        if steps == [-1] or (not steps and terms(varying) and terms(varying)[0][1] < 0):
            varying, bound, below = -varying, 1 - bound, True
        if steps in ([1], [-1]) and len(terms(varying)) > 1 and is_multiple(bound, 8):
            # Triton sees that a quotient is the same across a vector, but not that a remainder's comparison is.
            varying, bound = varying // 8, bound // 8
        left = f"tl.full([], {varying}, tl.int32)" if isinstance(varying, int) else self.size(varying)
        return self.named(f"{left} {'<' if below else '>='} {self.size(bound)}")

    def _lookup(self, index: Lookup) -> str:
        value, extent = self.value(index.value), self.size(index.extent)
        width = INT64 if self.wide else INT32
        if index.value.dtype.itemsize < width.itemsize:
            value = self.named(f"{value}.to({type_name(width)})")
        position = self.named(f"tl.where({value} < 0, {value} + {extent}, {value})")
        return self.named(f"tl.minimum(tl.maximum({position}, 0), {extent} - 1).to({type_name(width)})")

    def _operation(self, operation: Operation) -> str:
        left, right = self.size(operation.left), self.size(operation.right)
        if operation.op != "//":
            return self.named(f"tl.{operation.op}imum({left}, {right})")
        if not always_le(0, operation.left):  # Triton rounds towards zero
            left = self.named(f"tl.where({left} < 0, {left} - {right} + 1, {left})")
        return self.named(f"{left} // {right}")

    def _widened(self, text: str) -> str:
        return f"{text}.to(tl.int64)" if self.wide else text

    # Memory

    def _address(self, slot: int, offset: Size, spanning: Iterable[str], writes: bool = False) -> str:
        """Pointers for `offset`, in a tile as large as the variables in `spanning` make."""
        address = self.pointer(slot, writes)
        unused = [f"{name} * 0" for name in sorted(set(spanning) - variables(offset)) if self._is_lane(name)]
        for part in (*self._summands(offset), *unused):
            address = self.named(f"{address} + {part}")
        return address

    def store(self, store: Store, over: Sequence[str]) -> None:
        """`over` names the variables of the tile that is stored."""
        self.tile_variables = set(over)
        match store.value:
            case scalar.Apply(op="cast", args=(scalar.Apply(op="check_half", args=(wide,)),)) if self.checks_late:
                self.store(replace(store, value=scalar.cast(wide, store.value.dtype)), over)
                return self.line(self._to_half(wide, result_unused=True))
        value = self.value(store.value)
        if store.value.dtype == BOOL:
            value = f"{value}.to(tl.int8)"
        address, mask = self._address(store.operand, store.offset, over, writes=True), self.mask(over, store.when)
        self.line(f"tl.store({address}, {value}{f', {mask}' if mask else ''})")

    # Values

    def padded(self, expr: Expr, over: Sequence[str], shape: tuple[int, int], fill: float | int = 0) -> str:
        """`expr` as a whole tile, with `fill` in the lanes where the variables `over` are past their limits."""
        value, mask = self.value(expr), self.mask(over)
        is_masked = isinstance(expr, Load) and fill == 0 and all(n in expr.variables for n in over if n in self._limits)
        if mask and not is_masked:
            value = self.named(f"tl.where({mask}, {value}, {formulas.typed_number(fill, expr.dtype)})")
        spans = {self._roles[name] for name in expr.variables} >= {Role.ROW, Role.COLUMN}
        return value if spans and isinstance(expr, Load) else self.named(f"tl.broadcast_to({value}, {list(shape)})")

    def _text(self, expr: Expr) -> str:
        match expr:
            case scalar.Literal():
                return formulas.typed_number(expr.value, expr.dtype)
            case scalar.Position(value=int() as fixed):
                return formulas.typed_number(fixed, expr.dtype)
            case scalar.Position():
                return f"{self.size(expr.value)}.to({type_name(expr.dtype)})"
            case scalar.Tile():
                return expr.name
            case Load():
                mask = self.mask(expr.variables, expr.when)
                scalar_address = not any(map(self._is_lane, variables(expr.offset)))
                address = self._address(expr.operand, expr.offset, expr.variables if scalar_address else ())
                text = (
                    f"tl.load({address}, {mask}, {0.0 if expr.dtype == FLOAT8 else 0})"
                    if mask
                    else f"tl.load({address})"
                )
                return f"{text} != 0" if expr.dtype == BOOL else text
            case scalar.Select():
                inside, outside = map(self.value, expr.args)
                return f"tl.where({self.mask((), expr.when)}, {inside}, {outside})"
            case scalar.Apply(op="cast", args=(scalar.Apply(op="check_half", args=(wide,)),)):
                return self._to_half(wide, result_unused=False)
            case scalar.Apply() if expr.op in CHECKS:
                return self._checked(expr)
            case scalar.Apply(op="cast"):
                return self._cast(expr.args[0], expr.dtype)
            case scalar.Apply():
                return formulas.formula(expr.op, expr.args[-1].dtype, self._arguments(expr))
        raise AssertionError(f"the skeleton has not provided {type(expr).__name__}")

    def _where_needed(self, expr: Expr) -> tuple[str, str | None]:
        """The value of `expr`, and the mask of its lanes that are not past a limit."""

        @cache
        def free(x: Expr) -> frozenset[str]:
            own = frozenset(self.tile_variables) if isinstance(x, scalar.Tile) else variables(*x.positions)
            return own.union(*map(free, x.args)) - ({"c"} if isinstance(x, scalar.Reduced) else set())

        return self.value(expr), self.mask(free(expr))

    def _to_half(self, wide: Expr, result_unused: bool) -> str:
        value, needed = self._where_needed(wide)
        valid = f"{needed}.to(tl.int32)" if needed else 1
        return f"hr.to_half({value}, {valid}, {self.flag('overflow')}, {result_unused})"

    def _checked(self, check: scalar.Apply) -> str:
        (value, needed), limit = self._where_needed(check.args[0]), self.value(check.args[1])
        tested = value
        if check.op == "check_index":
            tested, limit = f"(({value} < -{limit}) | ({value} >= {limit})).to(tl.float32)", "0.0"
        tested = f"tl.where({needed}, {tested}, 0.0)" if needed else tested
        self.line(f"hr.flag_above({tested}, {limit}, {self.flag(CHECKS[check.op])})")
        return value

    def _cast(self, source: Expr, dtype: DType) -> str:
        value = self.value(source)
        if dtype == BOOL:
            return f"{value} != 0"
        if source.dtype == BOOL:
            value += ".to(tl.int8)"
        return f"{value}.to({type_name(dtype)})"

    def _arguments(self, expr: scalar.Apply) -> list[str]:
        all_numbers = all(isinstance(arg, scalar.Literal) for arg in expr.args[expr.op == "where" :])
        return [
            formulas.number(arg.value)
            if isinstance(arg, scalar.Literal)
            and not all_numbers
            and formulas.takes_bare_number(expr.op, arg.value, arg.dtype)
            else self.value(arg)
            for arg in expr.args
        ]

    def finish(self, tactic: str, stages: int = 1, rolled: bool = False, fitting: int | None = None) -> Candidate:
        """At most `fitting` programs fit on a multiprocessor, so registers are not kept back for more."""
        grid = self._any_length()
        names = sorted(self._parameters)
        text = "\n".join([f"def {self.group.kind}({', '.join(names)}):", *self._lines, ""])
        signature = tuple(self._parameters[name][0] for name in names)
        blocks = -(-typical(self.programs) // self.target.multiprocessors)
        blocks = min(blocks, fitting or blocks)
        roomy = self.route[SPEND_REGISTERS] and blocks * self.warps <= 16
        source = KernelSource(self.group.kind, text, signature, self.warps, stages, blocks * roomy, rolled=rolled)
        return self._candidate(source, grid, self.dependent, tactic)

    def _any_length(self) -> Size:
        """Reads lengths from memory, and returns a grid that serves for all of them. Its spare programs end at once."""
        grid = self.covering(self.programs)
        first, *body = self._lines
        self._lines, self._names = [first], ChainMap()
        if grid != self.programs:
            with self.block(f"if pid >= {self.size(self.programs)}"):
                if self.dependent:
                    self.line("hr.wait()")
                self.line("return")
        loaded = [f"    {name} = tl.load({address})" for name, address in self.take_lengths().items()]
        self._lines = [*loaded, *self._lines, *body]
        return grid
