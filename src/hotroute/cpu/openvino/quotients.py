"""OpenVINO multiplies by a divisor's reciprocal, so that 41 / 41 is just below 1. Rounding or comparing shows that."""

import numpy as np
from onnx import TensorProto

from hotroute.cpu.openvino.graph import NamedNode, Refused, TypedGraph
from hotroute.model.ort.dataflow import data_dependent

_DOTS = ("MatMul", "Gemm", "Conv", "ConvTranspose")
"""After these, no last digit is certain on any provider."""
_DECISIONS = ("Ceil", "Floor", "Round", "Mod", "Cast", "Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual")


def deciding_quotients(graph: TypedGraph) -> set[str]:
    """The quotients of sizes and constants that must be exact, which a run can check. Raises `Refused` for others."""
    decisions: dict[str, NamedNode] = {}
    of_data, found = data_dependent(graph.model.proto.graph), set()
    for node in reversed(graph.nodes):
        result = node.proto.output[0]
        decision = next((decisions[name] for name in node.proto.output if name in decisions), None)
        if node.op in _DECISIONS and (node.op != "Cast" or graph.type_of(result) != TensorProto.FLOAT):
            decision = node
        if decision is None or node.op in _DOTS:
            continue
        decisions |= {name: decision for name in node.proto.input if graph.type_of(name) == TensorProto.FLOAT}
        if node.op == "Div" and not _has_exact_reciprocal(node.input(1), graph):
            if result in of_data:
                raise Refused(f"{decision} needs the last digit of {node}, which OpenVINO computes by a reciprocal")
            found.add(result)
    return found


def _has_exact_reciprocal(name: str, graph: TypedGraph) -> bool:
    return name in graph.constants and bool((np.abs(np.frexp(graph.constants[name])[0]) == 0.5).all())
