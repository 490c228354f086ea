"""Computes in float32 those divisors of a float16 model that float16 may not hold.

Any other overflow shows as an infinity or a NaN. One in a divisor gives a quotient of zero, which looks like an answer.
"""

from dataclasses import replace

from hotroute.compiler.ir import nodes as ir
from hotroute.compiler.ir import ops
from hotroute.compiler.ir.nodes import Graph, Node
from hotroute.compiler.ir.patterns import is_map, only_moves
from hotroute.compiler.numerics.demands import Demand, demands_of
from hotroute.compiler.numerics.forward import analyse
from hotroute.compiler.numerics.ranges import HALF_MAX
from hotroute.core.knobs import Route
from hotroute.core.tensors import FLOAT16, FLOAT32

_DIVISOR = {"div": 1, "rsqrt": 0, "pow": 0}


def widen_divisors(graph: Graph, route: Route) -> Graph:
    if not (wide := _at_risk(graph)):
        return graph
    unrounded: dict[Node, Node] = {}

    def rule(node: Node, original: Node) -> Node | None:
        if original not in wide:
            return None
        args = [
            unrounded.get(before) or (ops.cast(x, FLOAT32) if x.dtype == FLOAT16 else x)
            for x, before in zip(node.args, original.args, strict=True)
        ]
        if is_map(node, "cast"):
            unrounded[original] = ops.cast(args[0], FLOAT32)
        else:
            unrounded[original] = replace(node, dtype=FLOAT32, args=tuple(args), origins=list(node.origins))
        return ops.cast(unrounded[original], node.dtype)

    return graph.rewrite(rule)


def _at_risk(graph: Graph) -> set[Node]:
    """The operations from one that may overflow to the division that it leads to, with no dot between them."""
    divisions = {
        node: node.args[_DIVISOR[node.op]] for node in graph.nodes if isinstance(node, ir.Map) and node.op in _DIVISOR
    }
    leading = ir.ancestors(list(divisions.values()), lambda node: not _is_arithmetic(node))
    if all(node.dtype != FLOAT16 for node in leading):
        return set()
    values, found = analyse(graph, scan=False), set[Node]()
    demands = demands_of(graph, values)
    for node in (node for node in leading if Demand.EXACT not in demands[node]):
        overflows = node.dtype == FLOAT16 and max(values[node].range.magnitude) > HALF_MAX
        if overflows or any(x in found and x not in divisions for x in node.args):
            found.add(node)
    return found | {node for node, divisor in divisions.items() if divisor in found}


def _is_arithmetic(node: Node) -> bool:
    return node.dtype in (FLOAT16, FLOAT32) and (isinstance(node, ir.Map | ir.Reduce) or only_moves(node))
