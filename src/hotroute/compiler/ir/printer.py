"""Graphs and groups as text, for people. Nothing parses it."""

import dataclasses
import json
from collections.abc import Iterable, Mapping

import numpy as np

from hotroute.compiler.ir import nodes as ir
from hotroute.compiler.ir import scalar
from hotroute.compiler.ir.annotations import Annotation
from hotroute.compiler.ir.deferred import Deferred
from hotroute.compiler.ir.evaluate import compact
from hotroute.compiler.ir.groups import Group
from hotroute.compiler.ir.nodes import Graph, Node
from hotroute.compiler.ir.packed import Packed
from hotroute.compiler.ir.routines.routine import Routine
from hotroute.compiler.ir.scalar import Conditions, Expr
from hotroute.core.sizes import Size
from hotroute.core.tensors import DType

_NOT_ATTRIBUTES = {"shape", "dtype", "args", "origins", "op", "recipe"}


def node_names(graph: Graph) -> dict[Node, str]:
    return {node: f"%{number}" for number, node in enumerate(graph.nodes)}


def format_graph(graph: Graph) -> str:
    """One line for each node, which ends with the ONNX nodes that it came from."""
    names = node_names(graph)
    lines = [format_node(node, names, graph.annotations.get(node)) for node in graph.nodes]
    lines += [f"output {quoted(name)} = {names[node]}" for name, node in graph.outputs]
    return "\n".join(lines) + "\n"


def format_node(node: Node, names: Mapping[Node, str], annotation: Annotation | None = None) -> str:
    operation = node.op if isinstance(node, ir.Map) else type(node).__name__.lower()
    operation += f".{node.op}" if isinstance(node, ir.Reduce) else ""
    words = [names[node], "=", operation, *(names[arg] for arg in node.args), *_attributes(node)]
    notes = f" {{{annotation}}}" if annotation else ""
    comment = f"  # {', '.join(map(quoted, node.origins))}" if node.origins else ""
    return f"{' '.join(words)} : {_short(node.dtype)}{_listed(node.shape)}{notes}{comment}"


def format_group(group: Group) -> str:
    """Its sizes, its operands `p0`, `p1`, ..., and its expressions in static single assignment form."""
    fields = {field.name: getattr(group, field.name) for field in dataclasses.fields(group)}
    settings = (
        f"{name}={_text(value)}"
        for name, value in fields.items()
        if name not in ("operands", "stores", "recipe", "margins") and not isinstance(value, Expr) and _is_set(value)
    )
    lines = [" ".join((group.kind, *settings))]
    for slot, operand in enumerate(group.operands):
        role = "out" if slot in group.written else "weight" if operand.constant else "in"
        lines.append(f"  p{slot} : {role} {_short(operand.dtype)}[{operand.size}]")
    names: dict[Expr, str] = {}

    def define(root: Expr) -> str:
        for expr in scalar.walk([root]):
            if isinstance(expr, scalar.Literal):
                names[expr] = str(expr.dtype.type(expr.value))
            elif expr not in names:
                names[expr] = f"v{sum(not isinstance(each, scalar.Literal) for each in names)}"
                lines.append(f"  {names[expr]} = {_expression(expr, names)} : {_short(expr.dtype)}")
        return names[root]

    for name, value in fields.items():
        if isinstance(value, Expr):
            lines.append(f"  {name} = {define(value)}")
    if margins := fields.get("margins"):
        lines.append(f"  margins = {', '.join(map(define, margins))}")
    for store in group.stores:
        for index in store.indices:
            define(index)
        place = scalar.Load(store.value.dtype, (), store.operand, store.offset, store.when)
        lines.append(f"  {_expression(place, names)} = {define(store.value)}")
    return "\n".join(lines) + "\n"


def quoted(name: str) -> str:
    """A name from the model, on one line whatever it holds."""
    return name if name.isprintable() and name and not set(name) & set(' ,"') else json.dumps(name)


def _attributes(node: Node) -> list[str]:
    if isinstance(node, Deferred):
        return [_definition(node)]
    if isinstance(node, Packed):
        return [f"bits={node.codes.bits}", f"block={node.codes.block}"]
    if isinstance(node, ir.Const):
        values = compact(node.value)
        return [str(values.flat[0])] if values.size == 1 else []
    if isinstance(node, ir.Custom) and isinstance(node.recipe, Routine):
        return [str(node.recipe), f"output={node.output}"]
    if isinstance(node, ir.Input):
        return [quoted(node.name)]
    fields = (field for field in dataclasses.fields(node) if field.name not in _NOT_ATTRIBUTES)
    return [f"{field.name}={_text(value)}" for field in fields if _is_set(value := getattr(node, field.name))]


def _definition(node: Node) -> str:
    if not isinstance(node, Deferred):
        return f"{_short(node.dtype)}{_listed(compact(node.value).shape if isinstance(node, ir.Const) else node.shape)}"
    step = node.definition
    return f"{getattr(step, 'op', type(step).__name__.lower())}({', '.join(map(_definition, step.args))})"


def _expression(expr: Expr, names: Mapping[Expr, str]) -> str:
    def position(size: Size) -> str:
        text = str(size)
        for child in expr.children:  # an index that is read from data is named by its expression's key
            text = text.replace(child.key, names[child])
        return text

    def where(when: Conditions) -> str:
        return " if " + " and ".join(f"{position(value)} >= 0" for value in when) if when else ""

    args = [names[arg] for arg in expr.args]
    match expr:
        case scalar.Position():
            return position(expr.value)
        case scalar.Load():
            return f"p{expr.operand}[{position(expr.offset)}]{where(expr.when)}"
        case scalar.Select():
            return f"{args[0]}{where(expr.when)} else {args[1]}"
        case scalar.Tile():
            return expr.name
        case scalar.Reduced():
            return f"reduce.{expr.op} {args[0]}"
    return " ".join([getattr(expr, "op", type(expr).__name__.lower()), *args])


def _is_set(value: object) -> bool:
    return value is not None and value is not False


def _text(value: object) -> str:
    return _listed(value) if isinstance(value, tuple) else _short(value) if isinstance(value, np.dtype) else str(value)


def _listed(items: Iterable[object]) -> str:
    return f"[{', '.join('?' if item is None else str(item) for item in items)}]"


def _short(dtype: DType) -> str:
    return dtype.name.replace("float", "f").replace("uint", "u").replace("int", "i").removesuffix("_e4m3fn")
