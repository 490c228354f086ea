"""Finds a network's layers, and the model that was parsed into it, in the ONNX model that it became."""

import json
from collections.abc import Iterable
from contextlib import suppress

import onnx

from hotroute.core.errors import Error
from hotroute.model import Model
from hotroute.model.comparing import require_same_nodes
from hotroute.model.refitting import listed, weights_of
from hotroute.trt.enums import WeightsRole
from hotroute.trt.graph import ILayer
from hotroute.trt.layers.movement import IConstantLayer

_CONSTANT_LAYERS = "hotroute.trt.constants"
_ADDED = "trt:"
"""Starts the name of whatever the network API adds to a model."""


def with_layer_names(model: Model, layers: Iterable[ILayer]) -> Model:
    """A constant layer becomes no node, so its name goes into the model's metadata. A repeated one is numbered."""
    constants: dict[str, str] = {}
    for number, layer in enumerate(layers):
        if isinstance(layer, IConstantLayer):
            name = f"{layer.name}/Constant_{number}" if layer.name in constants else layer.name
            constants[name] = layer._outputs[0]._key
    if not constants:
        return model
    proto = onnx.ModelProto()
    proto.CopyFrom(model.proto)
    proto.metadata_props.add(key=_CONSTANT_LAYERS, value=json.dumps(constants))
    return Model(proto, model.weights)


def roles(proto: onnx.ModelProto) -> dict[tuple[str, WeightsRole], str]:
    """The name of each layer's weights."""
    found: dict[tuple[str, WeightsRole], str] = {}
    for entry in (entry for entry in proto.metadata_props if entry.key == _CONSTANT_LAYERS):
        with suppress(ValueError, AttributeError):
            found |= {(layer, WeightsRole.CONSTANT): str(name) for layer, name in json.loads(entry.value).items()}
    for node in (node for node in proto.graph.node if node.op_type == "Conv" and node.name):
        keys = ((node.name, WeightsRole.KERNEL), (node.name, WeightsRole.BIAS))
        found |= zip(keys, node.input[1:], strict=False)
    stored = {tensor.name for tensor in proto.graph.initializer}
    return {key: name for key, name in found.items() if name in stored}


def require_parsed_from(own: onnx.ModelProto, given: onnx.ModelProto) -> None:
    """The network may have renamed and cast its inputs and outputs, and have more layers after the parsed ones."""
    nodes = [node for node in own.graph.node if not node.name.startswith(f"{_ADDED}cast:")]
    require_same_nodes(own, nodes[: len(given.graph.node)], given)
    offered = weights_of(given)
    if lacking := [name for name in weights_of(own) if name not in offered and not name.startswith(_ADDED)]:
        raise Error(f"The model lacks the engine's {listed(lacking)}; build it, or give weights by name")
