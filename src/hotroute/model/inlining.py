"""Replaces each call of a model's own function with its body.

ONNX's inliner drops the defaults of a function's attributes, and skips a function that states another opset.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import count

import onnx

from hotroute.core.layer_rules import node_name
from hotroute.model.editing import set_nodes
from hotroute.model.wiring import called_by, domain_of, functions_of, subgraphs


def inlined(proto: onnx.ModelProto) -> onnx.ModelProto:
    """A copy without functions. A node that was in one is called `CALLER/NODE`."""
    functions, calls, result = functions_of(proto), count(), onnx.ModelProto()
    result.CopyFrom(proto)

    def expanded(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
        for place, node in enumerate(nodes):
            if function := functions.get(called_by(node)):
                caller = node_name(node.name, node.op_type, place)
                yield from expanded(_body(function, node, caller, f"{caller}/call {next(calls)}/"))
                continue
            for graph in subgraphs(node):
                set_nodes(graph, expanded(graph.node))
            yield node

    if functions:
        set_nodes(result.graph, expanded(result.graph.node))
    for entry in (entry for function in proto.functions for entry in function.opset_import):
        if all(domain_of(entry.domain) != domain_of(known.domain) for known in result.opset_import):
            result.opset_import.append(entry)
    del result.functions[:]
    return result


def _body(function: onnx.FunctionProto, call: onnx.NodeProto, caller: str, prefix: str) -> list[onnx.NodeProto]:
    given = dict.fromkeys(("", *function.input), "") | dict(zip(function.input, call.input, strict=False))
    body, results = onnx.GraphProto(node=function.node), []
    for inner, outer in zip(function.output, call.output, strict=False):
        if outer and inner in given:
            results.append(onnx.helper.make_node("Identity", [given[inner]], [outer]))
        elif outer:
            given[inner] = outer
    attributes = {attribute.name: attribute for attribute in (*function.attribute_proto, *call.attribute)}
    _bind(body, lambda name: given.get(name, prefix + name), attributes)
    for place, node in enumerate(body.node):
        node.name = f"{caller}/{node_name(node.name, node.op_type, place)}"
    return [*body.node, *results]


def _bind(graph: onnx.GraphProto, rename: Callable[[str], str], attributes: Mapping[str, onnx.AttributeProto]) -> None:
    sparse = (tensor.values for tensor in graph.sparse_initializer)
    for value in (*graph.input, *graph.output, *graph.value_info, *graph.initializer, *sparse):
        value.name = rename(value.name)
    for node in graph.node:
        node.input[:], node.output[:] = list(map(rename, node.input)), list(map(rename, node.output))
        for place, attribute in reversed(list(enumerate(node.attribute))):
            if attribute.ref_attr_name in attributes:
                name = attribute.name
                attribute.CopyFrom(attributes[attribute.ref_attr_name])
                attribute.name = name
            elif attribute.ref_attr_name:
                del node.attribute[place]
            elif attribute.HasField("g"):
                _bind(attribute.g, rename, attributes)
