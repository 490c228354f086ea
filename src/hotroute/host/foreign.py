"""The element types that ONNX Runtime cannot pass to or from Python. They travel as float32, which holds them all."""

import onnx
from onnx import TensorProto, helper


def is_foreign(kind: onnx.TypeProto) -> bool:
    """bfloat16 and every type after it."""
    return bool(kind.tensor_type.elem_type >= TensorProto.BFLOAT16)


def carry_as_float(graph: onnx.GraphProto) -> dict[str, str]:
    """Puts a cast at each foreign input and output. Returns their new names by their old ones, input or output."""
    renamed, first = {}, []
    for value in graph.input:
        if is_foreign(value.type):
            first.append(_exact_cast(_carrier(value), value.name, value.type.tensor_type.elem_type))
    fed = {cast.output[0] for cast in first}
    for value in graph.output:
        if is_foreign(value.type) and value.name not in fed:
            graph.node.append(_exact_cast(value.name, _carrier(value), TensorProto.FLOAT))
    for place, cast in enumerate(first):
        graph.node.insert(place, cast)
    for value in (*graph.input, *graph.output):
        if is_foreign(value.type):
            renamed[value.name] = _carrier(value)
            value.name, value.type.tensor_type.elem_type = _carrier(value), TensorProto.FLOAT
    return renamed


def _carrier(value: onnx.ValueInfoProto) -> str:
    return f"{value.name} as float32"


def _exact_cast(source: str, target: str, to: int) -> onnx.NodeProto:
    return helper.make_node("Cast", [source], [target], to=to, saturate=0 if to == TensorProto.FLOAT8E5M2 else None)
