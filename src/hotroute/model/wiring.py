"""The dataflow of an ONNX graph: what each node reads, which are live, and which are nested in others."""

from collections.abc import Iterator

import onnx

from hotroute.core.layer_rules import node_name

FunctionKey = tuple[str, str, str]

RANDOM_PREFIXES = ("Random", "Bernoulli", "Multinomial", "Dropout")
"""The operators that may draw random numbers start with these."""


def domain_of(name: str) -> str:
    return "" if name == "ai.onnx" else name


def functions_of(proto: onnx.ModelProto) -> dict[FunctionKey, onnx.FunctionProto]:
    return {(domain_of(each.domain), each.name, each.overload): each for each in proto.functions}


def called_by(node: onnx.NodeProto) -> FunctionKey:
    """Where `functions_of` has the node's function, if it calls one."""
    return domain_of(node.domain), node.op_type, node.overload


def named_nodes(graph: onnx.GraphProto) -> list[tuple[str, onnx.NodeProto]]:
    """The nodes in order, each with the name that rules call it by."""
    return [(node_name(node.name, node.op_type, place), node) for place, node in enumerate(graph.node)]


def inner_nodes(proto: onnx.ModelProto) -> dict[str, list[tuple[str, str]]]:
    """For each `If` and each call of a function, the name and operator of every node inside it, at any depth."""
    functions = functions_of(proto)
    found: dict[str, list[tuple[str, str]]] = {}

    def visit(name: str, node: onnx.NodeProto) -> list[tuple[str, str]]:
        function = functions.get(called_by(node))
        bodies = [function.node] if function else [a.g.node for a in node.attribute if node.op_type == "If"]
        inside = []
        for place, inner in (each for body in bodies for each in enumerate(body)):
            inside += visit(f"{name}/{node_name(inner.name, inner.op_type, place)}", inner)
        if inside:
            found[name] = inside
        return [(name, node.op_type), *inside]

    for name, node in named_nodes(proto.graph):
        visit(name, node)
    return found


def live_nodes(graph: onnx.GraphProto) -> list[tuple[int, onnx.NodeProto]]:
    """The nodes that the outputs depend on, in order, each with its position in the graph."""
    needed, live = {output.name for output in graph.output}, []
    for number, node in reversed(list(enumerate(graph.node))):
        if not needed.isdisjoint(node.output):
            needed.update(reads(node))
            live.append((number, node))
    return live[::-1]


def reads(node: onnx.NodeProto) -> list[str]:
    """The distinct values that `node` reads, with those that its subgraphs take from outside themselves."""
    names = list(node.input)
    for graph in subgraphs(node):
        own = {value.name for values in (graph.input, graph.initializer) for value in values}
        own.update((sparse.values.name for sparse in graph.sparse_initializer), *(inner.output for inner in graph.node))
        used = [*(name for inner in graph.node for name in reads(inner)), *(output.name for output in graph.output)]
        names += [name for name in used if name not in own]
    return list(dict.fromkeys(filter(None, names)))


def subgraphs(node: onnx.NodeProto) -> list[onnx.GraphProto]:
    return [attribute.g for attribute in node.attribute if attribute.HasField("g")]


def nested_nodes(node: onnx.NodeProto) -> Iterator[onnx.NodeProto]:
    """`node`, and every node in its subgraphs."""
    pending = [node]
    while pending:
        yield (node := pending.pop())
        pending.extend(inner for attribute in node.attribute for inner in attribute.g.node)
