"""The CUDA C++ dialect: expressions over one thread's scalars, whose loads and stores it joins into vectors."""

import struct
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TypeVar

from hotroute.compiler.codegen import shortcuts
from hotroute.compiler.codegen.printer import Printer, Role
from hotroute.compiler.codegen.tactic import Candidate
from hotroute.compiler.ir import scalar
from hotroute.compiler.ir.groups import Group, Store
from hotroute.compiler.ir.pointwise import CHECKS
from hotroute.compiler.ir.scalar import Conditions, Expr, Load, Lookup, in_registers, walk
from hotroute.core.knobs import Route
from hotroute.core.sizes import Operation, Size, always_le, is_multiple, terms
from hotroute.core.tensors import BFLOAT16, BOOL, FLOAT8, FLOAT16, FLOAT32, INT8, INT32, INT64, DType
from hotroute.plan.kernel import GeneratedCudaSource
from hotroute.plan.program import MapLayout, Pointer, TensorMap

Access = TypeVar("Access", Load, Store)

TYPES: dict[DType, str] = {
    FLOAT32: "float",
    FLOAT16: "half",
    BFLOAT16: "bfloat16",
    FLOAT8: "fp8",
    INT8: "signed char",
    INT32: "int",
    INT64: "long long",
    BOOL: "bool",
}
_POINTEES = {dtype.name: name for dtype, name in TYPES.items()} | {"uint8": "unsigned char", "uint32": "unsigned"}
"""Only a template reads the unsigned types, in which weights are packed."""
_ANY_TYPE = {"eq": "{0} == {1}", "lt": "{0} < {1}", "le": "{0} <= {1}", "where": "{0} ? {1} : {2}"}
_BOOLEAN = {"and": "{0} && {1}", "or": "{0} || {1}", "xor": "{0} != {1}", "not": "!{0}"}
_INTEGER = {
    op: f"decltype({{0}})((unsigned long long){{0}} {sign} {{1}})"
    for op, sign in (("add", "+"), ("sub", "-"), ("mul", "*"))
}
"""They wrap around, which signed arithmetic in C++ need not."""
_FLOAT = {
    **{"add": "{0} + {1}", "sub": "{0} - {1}", "mul": "{0} * {1}", "div": "{0} / {1}", "neg": "-{0}"},
    **{"max": "larger({0}, {1})", "min": "smaller({0}, {1})", "fast_min": "fminf({0}, {1})", "isnan": "{0} != {0}"},
    **{"abs": "fabsf({0})", "round": "rintf({0})", "pow": "powf({0}, {1})", "check_half": "watch({0})"},
    **{"to_int8": "narrow<signed char>({0})", "to_fp8": "narrow<fp8>({0})"},
    **{op: f"{op}({{0}})" for op in ("fast_tanh", "fast_exp2", "fast_rcp")},
    **{op: f"{op}f({{0}})" for op in ("floor", "ceil", "exp", "log", "log1p", "expm1", "sqrt", "rsqrt", "erf", "tanh")},
}
_FAILED = {"check_half": "watch.overflowed()", "check_range": "!in_range", "check_index": "!in_bounds"}
_VECTOR_BYTES = 16


def can_print(roots: Iterable[Expr]) -> bool:
    """Whether the dialect has every type and operation of the expressions."""
    return all(
        x.dtype in TYPES and (not isinstance(x, scalar.Apply) or x.op in _formulas(x) or x.op in _SPECIAL)
        for x in walk(roots)
    )


_SPECIAL = ("cast", "sigmoid", "check_range", "check_index")


def _formulas(expr: scalar.Apply) -> dict[str, str]:
    dtype = expr.args[-1].dtype
    typed = _FLOAT if dtype == FLOAT32 else _BOOLEAN if dtype == BOOL else _INTEGER
    return _ANY_TYPE | typed if in_registers(dtype) == dtype else {}


class CudaPrinter(Printer):
    """A skeleton is a template, and this prints the sections that fill it."""

    def __init__(self, group: Group, route: Route) -> None:
        super().__init__(group, route)
        self._peaks: dict[str, str] = {}
        """For each limit, the greatest magnitude so far in this scope that must lie within it."""

    def section(self, indent: int, write: Callable[[], object]) -> str:
        """The statements that `write` makes. They see nothing that another section computed."""
        self._lines = []
        with self._scope(indent):
            write()
        return "\n".join(self._lines)

    @contextmanager
    def block(self, header: str = "") -> Iterator[None]:
        self.line(f"{header}{{")
        with self._scope(self._indent + 1):
            yield
        self.line("}")

    @contextmanager
    def _scope(self, indent: int) -> Iterator[None]:
        """What it computed is forgotten after it."""
        outer = self._indent, self._names, self._peaks
        self._indent, self._names, self._peaks = indent, self._names.new_child(), {}
        yield
        self._compare_peaks()
        self._indent, self._names, self._peaks = outer

    def _compare_peaks(self) -> None:
        """Once for each limit, since comparisons into one flag wait for each other far longer than maxima do."""
        for limit, peak in self._peaks.items():
            self.line(f"in_range &= {peak} <= {limit};")
        self._peaks = {}

    def declare(self, *names: str) -> None:
        """Variables that the template defines, in the type of offsets."""
        self._roles |= dict.fromkeys(names, Role.ROW)

    def define(self, sizes: Mapping[str, Size]) -> None:
        for name, size in sizes.items():
            self.line(f"const int {name} = {self.size(size)};")

    def lengths(self) -> str:
        """The statements that read the sizes which are in memory. Call it once the sections have been printed."""
        return "".join(f"    const int {name} = *({address});\n" for name, address in self.take_lengths().items())

    def prefetch_maps(self) -> None:
        for name, (_, argument) in self._parameters.items():
            if isinstance(argument, TensorMap):
                self.line(f"prefetch({name});")

    def report_faults(self, expressions: Iterable[Expr]) -> None:
        """Sets the flags for what the template's `watch`, `in_range` and `in_bounds` have seen."""
        self._compare_peaks()
        ops = {x.op for x in expressions if isinstance(x, scalar.Apply)}
        for op, failed in _FAILED.items():
            if op in ops:
                self.line(f"if ({failed}) *{self.flag(CHECKS[op])} = 1;")

    def provide(self, expr: Expr, text: str) -> None:
        self._names[expr] = text

    def load(self, run: Sequence[Load]) -> str:
        """The text of a vector that holds one of `adjacent`'s runs."""
        wanted = f", {self._holds(run[0].when)}" if run[0].when else ""
        return f"load<{len(run)}>({self.pointer(run[0].operand)} + {self.size(run[0].offset)}{wanted})"

    def store(self, run: Sequence[Store]) -> None:
        address = f"{self.pointer(run[0].operand, writes=True)} + {self.size(run[0].offset)}"
        unrounded = [wide for store in run if (wide := self._unrounded(store.value))]
        guard = f"if ({self._holds(run[0].when)}) " if run[0].when else ""
        if len(unrounded) == len(run) > 1:
            self.line(f"{guard}store_narrowed({address}, {', '.join(map(self.value, unrounded))});")
        else:
            self.line(f"{guard}store({address}, {', '.join(self.value(store.value) for store in run)});")

    def parameters(self) -> str:
        """In the order and the form in which a launch passes them."""
        declared = []
        for name, (_, argument) in sorted(self._parameters.items()):
            if isinstance(argument, TensorMap):
                rank = len(argument.shape)
                declared += [f"const __grid_constant__ TensorMap {name}", *["int"] * rank, *["long long"] * rank]
            elif isinstance(argument, Pointer):
                declared.append(f"{_POINTEES[self.operands[argument.buffer].dtype.name]}* {name}")
            else:
                declared.append(f"int {name}")
        return ", ".join(declared)

    def finish(
        self,
        text: str,
        threads: int,
        shared: int,
        maps: Sequence[MapLayout],
        blocks: Size,
        dependent: bool,
        tactic: str,
    ) -> Candidate:
        signature = tuple(kind for _, (kind, _) in sorted(self._parameters.items()))
        source = GeneratedCudaSource(
            self.group.kind, text, signature, threads // 32, 1, threads=threads, shared=shared, maps=tuple(maps)
        )
        return self._candidate(source, blocks, dependent, tactic)

    def _unrounded(self, value: Expr) -> Expr | None:
        """The float32 that `value` is the rounding of."""
        value = shortcuts.rewritten(value, self.fast) or value
        match value:
            case scalar.Apply(op="to_int8" | "to_fp8", args=(wide,)):
                return wide
            case scalar.Apply(op="cast", args=(wide,)) if wide.dtype == FLOAT32 == in_registers(value.dtype):
                return wide
        return None

    def _holds(self, when: Conditions) -> str:
        return self.named(" && ".join(f"{self.size(value)} >= 0" for value in when))

    def _assignment(self, name: str, text: str) -> str:
        return f"const auto {name} = {text};"

    def _widened(self, text: str) -> str:
        return f"Offset({text})" if self.wide else text

    def _lookup(self, index: Lookup) -> str:
        value, extent = self.named(f"(long long){self.value(index.value)}"), self.size(index.extent)
        return self.named(f"Offset(min(max({value} < 0 ? {value} + {extent} : {value}, 0ll), {extent} - 1ll))")

    def _operation(self, operation: Operation) -> str:
        left, right = self.size(operation.left), self.size(operation.right)
        if operation.op != "//":
            return self.named(f"{operation.op}(Offset({left}), Offset({right}))")
        if always_le(0, operation.left):  # unsigned division takes fewer instructions
            return self.named(f"Offset(Count({left}) / Count({right}))")
        return self.named(f"({left} < 0 ? {left} - {right} + 1 : {left}) / {right}")

    def _text(self, expr: Expr) -> str:
        match expr:
            case scalar.Literal():
                return _number(expr.value, expr.dtype)
            case scalar.Position():
                return f"({TYPES[expr.dtype]}){self.size(expr.value)}"
            case Load():
                return f"{self.load([expr])}.at[0]"
            case scalar.Select():
                return _ANY_TYPE["where"].format(self._holds(expr.when), *map(self.value, expr.args))
            case scalar.Apply(op="cast", args=(source,)):
                is_narrow = in_registers(source.dtype) != source.dtype
                return _converted(f"widen({self.value(source)})" if is_narrow else self.value(source), expr.dtype)
            case scalar.Apply(op="check_range"):
                value, limit = map(self.value, expr.args)
                peak, size = self._peaks.get(limit), f"fabsf({value})"
                self._peaks[limit] = self.named(f"larger({peak}, {size})") if peak else size
                return value
            case scalar.Apply(op="check_index"):
                value, limit = map(self.value, expr.args)
                self.line(f"in_bounds &= -{limit} <= {value} && {value} < {limit};")
                return value
            case scalar.Apply():
                return _formulas(expr)[expr.op].format(*map(self.value, expr.args))
        raise AssertionError(f"the skeleton has not provided {type(expr).__name__}")


def adjacent(accesses: Iterable[Access]) -> Iterator[list[Access]]:
    """The accesses in runs that lie side by side and are aligned, each of which one instruction can make."""
    lines: dict[object, dict[int, Access]] = defaultdict(dict)
    for access in accesses:
        constant = sum(coefficient for monomial, coefficient in terms(access.offset) if not monomial)
        lines[access.operand, access.offset - constant, access.when][constant] = access
    for line in lines.values():
        while line:
            first = line[start := min(line)]
            count = _VECTOR_BYTES // (first.value if isinstance(first, Store) else first).dtype.itemsize
            while not (is_multiple(first.offset, count) and all(start + i in line for i in range(count))):
                count //= 2
            yield [line.pop(start + i) for i in range(count)]


def _converted(text: str, dtype: DType) -> str:
    return f"({TYPES[dtype]}){text}" if in_registers(dtype) == dtype else f"narrow<{TYPES[dtype]}>({text})"


def _number(value: float | int, dtype: DType) -> str:
    if in_registers(dtype) == FLOAT32:
        return _converted(f"__int_as_float({struct.unpack('i', struct.pack('f', value))[0]}) /* {value} */", dtype)
    return _converted(f"{int(value) % 2**64}ull", dtype)
