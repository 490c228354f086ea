"""Turns a Triton function, and what it takes from its module, into text that compiles by itself."""

from __future__ import annotations

import ast
import builtins
import inspect
import math
import textwrap
from collections.abc import Mapping, Sequence
from types import FunctionType, ModuleType
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from hotroute.core.errors import Error

_JIT = "_hotroute_jit"
_AS_DEFINED: WeakKeyDictionary[FunctionType, str] = WeakKeyDictionary()
"""The text that `@triton.jit` saw. The file may have been edited since."""


def python_function(kernel: Any) -> FunctionType:
    """The function under `@triton.jit`."""
    function = kernel if isinstance(kernel, FunctionType) else getattr(kernel, "fn", None)
    if hasattr(function, "fn"):
        raise Error("a kernel cannot use @triton.autotune or @triton.heuristics; offer each configuration as a tactic")
    if not isinstance(function, FunctionType):
        raise Error(f"a Triton kernel is a function, not {type(kernel).__name__}")
    if lines := getattr(kernel, "raw_src", None):
        _AS_DEFINED[function] = "".join(lines)
    return function


def kernel_text(function: FunctionType, fixed: Mapping[str, Any], provided: Sequence[str] = ("tl",)) -> str:
    """`function` without the parameters in `fixed`, which take those values, after the functions that it calls.

    The text may use the `provided` names, so a module need not import Triton.
    """
    module = _Module(function, provided)
    entry = module.definition(function)
    parameters = [*entry.args.posonlyargs, *entry.args.args, *entry.args.kwonlyargs]
    assignments = [_assignment(p, fixed[p.arg]) for p in parameters if p.arg in fixed]
    for parameter in parameters:
        if parameter.annotation and parameter.arg not in fixed:
            raise Error(f"{parameter.arg} is a tl.constexpr, so it cannot be a tensor or a size that varies")
    entry.args = ast.arguments([], [p for p in parameters if p.arg not in fixed], None, [], [], None, [])
    entry.body[:0] = [ast.parse(line).body[0] for line in assignments]
    return "\n".join([*module.lines, ast.unparse(entry), ""])


class _Module:
    """Collects the imports and helper functions that a kernel needs, and writes global numbers in their places."""

    def __init__(self, entry: FunctionType, provided: Sequence[str]) -> None:
        self._provided = provided
        self.lines: list[str] = []
        self._bound: dict[str, Any] = {entry.__name__: entry}

    def definition(self, function: FunctionType) -> ast.FunctionDef:
        try:
            tree = ast.parse(textwrap.dedent(_AS_DEFINED.get(function) or inspect.getsource(function))).body[0]
        except (OSError, SyntaxError) as error:
            raise Error(f"cannot read the source of {function.__name__} ({error}); define it in a file") from None
        if not isinstance(tree, ast.FunctionDef) or tree.args.vararg or tree.args.kwarg:
            raise Error(f"{function.__name__} must be made by `def`, with a name for each parameter")
        tree.decorator_list, tree.returns = [], None
        if ast.get_docstring(tree) is not None:
            tree.body = tree.body[1:] or [ast.Pass()]
        own = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
        for parameter in (node for node in ast.walk(tree) if isinstance(node, ast.arg)):
            own.add(parameter.arg)
            is_constant = parameter.annotation is not None and "constexpr" in ast.unparse(parameter.annotation)
            parameter.annotation = ast.parse("tl.constexpr", mode="eval").body if is_constant else None
        cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
        scope = {**function.__globals__, **{name: cell.cell_contents for name, cell in cells}}
        numbers = {}
        for name in sorted({node.id for node in ast.walk(tree) if isinstance(node, ast.Name)} - own):
            if name not in scope:
                if name not in self._provided and not hasattr(builtins, name):
                    raise Error(f"{function.__name__} uses {name}, which is not defined")
            elif (literal := _literal(scope[name])) is not None:
                numbers[name] = ast.parse(literal, mode="eval").body
            else:
                self._bind(name, scope[name])
        inlined: ast.FunctionDef = _Inliner(numbers).visit(tree)
        return inlined

    def _bind(self, name: str, value: Any) -> None:
        if name in self._bound:
            if self._bound[name] is not value:
                raise Error(f"{name} means two things among the kernel's functions; rename one")
            return
        self._bound[name] = value
        home = value.__name__ if isinstance(value, ModuleType) else str(getattr(value, "__module__", ""))
        if isinstance(value, ModuleType) and home.partition(".")[0] in ("triton", "math"):
            self.lines.append(f"import {home} as {name}")
        elif home.startswith("triton.language") and hasattr(value, "__name__"):
            self.lines.append(f"from {home} import {value.__name__} as {name}")
        elif isinstance(getattr(value, "fn", value), FunctionType):
            helper = self.definition(python_function(value))
            helper.name = name
            if (line := f"from triton import jit as {_JIT}") not in self.lines:
                self.lines.append(line)
            self.lines.append(f"@{_JIT}\n{ast.unparse(helper)}")
        else:
            raise Error(f"the kernel uses {name}, a {type(value).__name__}; only numbers, functions and Triton can be")


class _Inliner(ast.NodeTransformer):
    def __init__(self, values: Mapping[str, ast.expr]) -> None:
        self._values = values

    def visit_Name(self, node: ast.Name) -> ast.AST:
        return self._values.get(node.id, node)


def _literal(value: Any) -> str | None:
    if type(value).__name__ == "constexpr":
        value = value.value
    if type(value) is tuple:
        items = list(map(_literal, value))
        return None if None in items else f"({''.join(f'{item}, ' for item in items)})"
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, float) and not math.isfinite(value):
        return f"float('{value}')"
    return repr(value) if value is None or type(value) in (bool, int, float, str) else None


def _assignment(parameter: ast.arg, value: Any) -> str:
    """A number that is not a constexpr gets the type that Triton gives to such an argument."""
    if (literal := _literal(value)) is None or (isinstance(value, str) and not parameter.annotation):
        raise Error(f"{parameter.arg} cannot be a {type(value).__name__}; pass a Tensor, an array, a size or a number")
    if parameter.annotation or value is None:
        return f"{parameter.arg}: tl.constexpr = {literal}"
    if isinstance(value, int):
        kind = "int1" if isinstance(value, bool) else "int32" if -(2**31) <= value < 2**31 else "int64"
    else:
        kind = "float32"
    return f"{parameter.arg} = tl.full([], {literal}, tl.{kind})"
