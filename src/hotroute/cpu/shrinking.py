"""Finds the tensors that can be far smaller in a run than they were on the samples."""

from collections.abc import Collection, Mapping

import onnx

from hotroute.cpu.layers import operator
from hotroute.model.wiring import reads

_OF_FIXED_SIZE = frozenset(
    {"LayerNormalization", "RMSNormalization", "GroupNormalization", "InstanceNormalization", "LpNormalization"}
    | {"Softmax", "Shape", "Size"}
)
_NORMS = frozenset(
    (*division, "Sqrt", *epsilon, "ReduceMean", square)
    for division in (("Div",), ("Mul", "Div"), ("Mul", "Reciprocal"))
    for epsilon in ((), ("Add",))
    for square in ("Pow", "Mul")
)
"""As exporters spell them out: the operators from a norm's result back to its input, by way of the divisor."""
_LONGEST_NORM = max(map(len, _NORMS))


def shrinking(graph: onnx.GraphProto) -> set[str]:
    """Those that an input's values reach by no norm, softmax or table lookup. A bias may be too small to count."""
    found = {value.name for value in graph.input}
    producers = {name: node for node in graph.node for name in node.output}
    for node in graph.node:
        operands = node.input[:1] if operator(node) == "Gather" else reads(node)
        if not (found.isdisjoint(operands) or operator(node) in _OF_FIXED_SIZE or _is_norm(node, producers, found)):
            found.update(filter(None, node.output))
    return found


def _is_norm(node: onnx.NodeProto, producers: Mapping[str, onnx.NodeProto], variable: Collection[str]) -> bool:
    if operator(node) not in ("Div", "Mul"):
        return False
    (x, tensor), steps = node.input, [operator(node)]
    while tensor != x and tensor in producers and len(steps) < _LONGEST_NORM:
        steps.append(operator(producers[tensor]))
        operands = {name for name in producers[tensor].input if name in variable}
        tensor = operands.pop() if len(operands) == 1 else ""
    return tensor == x and tuple(steps) in _NORMS
