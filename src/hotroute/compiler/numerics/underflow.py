"""What would lose its digits in float16 if an input, or one row of it, were tiny.

Rounding a tiny value adds at most 2**-25, which a bias or another input dwarfs. So only tensors that shrink with the
input are at risk. An output of that kind is tiny itself, but a divisor brings the error back to full size.
"""

from collections.abc import Container, Mapping

import numpy as np

from hotroute.compiler.ir import nodes as ir
from hotroute.compiler.ir.nodes import Graph, Node
from hotroute.compiler.ir.patterns import constant, is_map, only_moves, under_views
from hotroute.compiler.numerics.forward import Value
from hotroute.core.tensors import FLOAT32

_NEGLIGIBLE = 2.0**-24
"""A constant below this, such as an epsilon, hides no rounding error."""
_SHRINKING = ("cast", "neg", "abs", "sqrt", "tanh", "sin", "erf", "atan", "expm1", "log1p", "check_range")
_POLES = {"div": 1, "rsqrt": 0, "log": 0}

_EXPONENTIAL = ""
"""It counts as an input, under a name that none can have."""

_Inputs = dict[str, bool]
"""The inputs that a tensor shrinks with, and whether each was rounded on its way there."""


def may_underflow(graph: Graph, rounded: Container[object]) -> list[str]:
    """`rounded` holds the tensors that are rounded to float16."""
    found: dict[Node, _Inputs] = {}
    for node in graph.nodes:
        found[node] = {name: was or node in rounded for name, was in _shrinks_with(node, found).items()}
    ends = [*(node for _, node in graph.outputs), *_poles(graph)]
    return sorted({name for node in ends for name, was in found[node].items() if was})


def renormalized(graph: Graph, values: Mapping[Node, Value]) -> set[Node]:
    """The tensors that shrink with an input or an exponential, on its way to a divisor or a logarithm that does too."""
    found: dict[Node, _Inputs] = {}
    for node in graph.nodes:
        if isinstance(node, ir.Matmul):  # Weights are taken to keep the size.
            found[node] = {name: False for arg in node.args for name in found[arg]}
        elif _decays(node, values):
            found[node] = {_EXPONENTIAL: False}
        else:
            found[node] = _shrinks_with(node, found)
    ends, inverses = _poles(graph), set[Node]()
    for node in graph.nodes:  # What is divided must keep its digits too, and it may part from the divisor before a dot.
        is_pole = is_map(node, "div", "rsqrt") and found[node.args[-1]]
        if is_pole or not inverses.isdisjoint(node.args):
            if factors := [arg for arg in (node.args[:-1] if is_pole else node.args) if found[arg]]:
                ends += factors
            elif is_pole or only_moves(node) or is_map(node, "mul", *_SHRINKING):
                inverses.add(node)
    return set(ir.ancestors(ends, lambda node: not found[node]))


def _decays(node: Node, values: Mapping[Node, Value]) -> bool:
    """Whether an argument of ordinary size makes a whole row tiny. A softmax takes out the row's maximum first."""
    if is_map(node, "add") and any(is_map(x, "log1p") and is_map(x.args[0], "exp") for x in node.args):  # a softplus
        return any(is_map(x, "max") for x in node.args)
    return is_map(node, "exp", "sigmoid") and not values[node.args[0]].extremes


def _poles(graph: Graph) -> list[Node]:
    return [node.args[_POLES[node.op]] for node in graph.nodes if isinstance(node, ir.Map) and node.op in _POLES]


def _shrinks_with(node: Node, found: dict[Node, _Inputs]) -> _Inputs:
    if isinstance(node, ir.Input):
        return {node.name: False} if node.dtype == FLOAT32 else {}
    if not any(found[arg] for arg in node.args):
        return {}
    if only_moves(node) or isinstance(node, ir.Stored | ir.Gather | ir.Reduce) or is_map(node, *_SHRINKING):
        return found[node.args[0]]
    if isinstance(node, ir.Concat) or is_map(node, "add", "sub", "max", "min", "where"):
        terms = [found[arg] for arg in node.args[is_map(node, "where") :] if not _peak(arg) < _NEGLIGIBLE]
        shared = (name for term in terms[:1] for name in term if all(name in other for other in terms))
        return {name: any(term[name] for term in terms) for name in shared}
    if isinstance(node, ir.Attention):
        return found[node.args[2]]
    if not (isinstance(node, ir.Matmul) or is_map(node, "mul", "div")):
        return {}
    factors = [found[arg] for arg in (node.args[:1] if is_map(node, "div") else node.args)]
    either = {name: any(each.get(name) for each in factors) for factor in factors for name in factor}
    return {name: was for name, was in either.items() if was or not _may_magnify(node)}


def _may_magnify(node: Node) -> bool:
    """Whether the product may bring a tiny input back to an ordinary size, which float16 then holds."""
    if is_map(node, "div"):
        return (divisor := constant(node.args[1])) is None or bool((np.abs(divisor) < 0.5).any())
    if isinstance(node, ir.Matmul) or any(is_map(under_views(arg), "rsqrt", "div") for arg in node.args):
        return True
    return any(2 < _peak(arg) < np.inf for arg in node.args)


def _peak(node: Node) -> float:
    """Infinite unless the node is a constant."""
    values = constant(node)
    return np.inf if values is None else float(np.abs(values).max(initial=0))
