"""Changes an ONNX graph in place."""

from collections.abc import Iterable, Mapping

import onnx

from hotroute.model.wiring import subgraphs


def set_nodes(graph: onnx.GraphProto, nodes: Iterable[onnx.NodeProto]) -> None:
    """`nodes` may be the graph's own."""
    copies = onnx.GraphProto(node=list(nodes))
    del graph.node[:]
    graph.node.extend(copies.node)


def rename(graph: onnx.GraphProto, renames: Mapping[str, str]) -> None:
    """Renames tensors, in subgraphs too."""
    values: list[onnx.ValueInfoProto | onnx.TensorProto] = [*graph.input, *graph.output, *graph.initializer]
    for value in (*values, *graph.value_info):
        value.name = renames.get(value.name, value.name)
    for node in graph.node:
        for names in (node.input, node.output):
            names[:] = [renames.get(name, name) for name in names]
        for inner in subgraphs(node):
            rename(inner, renames)
