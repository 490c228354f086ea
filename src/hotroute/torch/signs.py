"""Finds the integer tensors of a traced program that cannot be negative, such as the positions of a sequence.

A check of those would hide from the compiler that they follow a formula.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from hotroute.torch.export_checks import read_call

_OF_SELF = {"slice", "select", "unsqueeze", "squeeze", "expand", "view", "reshape", "repeat", "clone", "contiguous"}
_OF_SELF |= {"to", "type_as", "cumsum"}
_OF_ALL = {"arange", "add", "mul"}


def never_negative(traced: torch.export.ExportedProgram, calls: Sequence[Node]) -> set[Node]:
    """`calls` are its operators, in order. If one writes to integers, any view of those may have changed."""
    found = {x for node in calls for x in node.all_input_nodes if _dtype(x) in (torch.bool, torch.uint8)}
    if any(node.target._schema.is_mutable and any(map(_is_index, [node, *node.all_input_nodes[:1]])) for node in calls):
        return found
    signature, held = traced.graph_signature, traced.state_dict | traced.constants
    names = signature.inputs_to_buffers | signature.inputs_to_lifted_tensor_constants
    for node in traced.graph.find_nodes(op="placeholder"):
        if node.name in names and _is_index(node) and (held[names[node.name]] >= 0).all():
            found.add(node)

    def is_natural(x: Any) -> bool:
        value = x.meta.get("val") if isinstance(x, Node) else x
        return x in found if torch.is_tensor(value) else statically_known_true(value >= 0)

    for node in filter(_is_index, calls):
        name, given = read_call(node)
        if name in _OF_SELF | _OF_ALL:
            operands = [given["self"]] if name in _OF_SELF else [*node.args, given.get("alpha", 1)]
            if all(map(is_natural, operands)):
                found.add(node)
    return found


def _is_index(node: Node) -> bool:
    return _dtype(node) in (torch.int32, torch.int64)


def _dtype(node: Node) -> Any:
    return getattr(node.meta.get("val"), "dtype", None)
