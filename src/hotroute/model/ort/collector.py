"""Measures a model's tensors on sample inputs, in ONNX Runtime with its optimizer off. All is keyed by tensor."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import onnx
from onnx import helper

from hotroute.core.engine import Progress
from hotroute.core.tensors import FLOAT32, Array, Feed
from hotroute.model import Model
from hotroute.model.ort.cores import usable_threads
from hotroute.model.ort.dataflow import element_types
from hotroute.model.ort.session import Session, Settings, reference
from hotroute.model.quantization.statistics import Statistic

_REDUCTIONS = ("ReduceMin", "ReduceMax", "ReduceSum")
"""These run in every opset, as `Abs` and `Cast` do not. Only the sum is sure to show a NaN."""
_SIDE_BY_SIDE = 4
"""Samples. ONNX Runtime gives one thread to a reduction over all axes."""


def collect(
    model: Model,
    feeds: Sequence[Feed],
    statistics: Iterable[tuple[str, Statistic]],
    progress: Progress | None = None,
) -> None:
    """Adds each tensor's value on each feed, as float32, to the statistics that are paired with its name."""
    pairs = list(statistics)
    if not pairs:
        return
    run = reference(model.exposing(dict.fromkeys(tensor for tensor, _ in pairs), as_float=False))
    report = progress or (lambda *_: None)
    with ThreadPoolExecutor(usable_threads()) as threads:
        for done, feed in enumerate(feeds):
            report("calibrate", done, len(feeds))
            values = {tensor: value.astype(FLOAT32, copy=False) for tensor, value in run(feed).items()}
            for added in [threads.submit(statistic.add, values[tensor]) for tensor, statistic in pairs]:
                added.result()
    report("calibrate", len(feeds), len(feeds))


def peaks(model: Model, feeds: Sequence[Feed], tensors: Iterable[str]) -> dict[str, float]:
    """The largest magnitude of each float32 tensor, with NaN as infinity.

    The graph reduces each as soon as it is made, so this may be asked of every tensor of a large model.
    """
    probes = {tensor: f"{tensor}/hotroute/peak" for tensor in tensors}
    found = dict.fromkeys(probes, 0.0)
    if not probes:
        return found
    reductions = {
        tensor: [helper.make_node(kind, [tensor], [f"{probe}/{kind}"], keepdims=0) for kind in _REDUCTIONS]
        for tensor, probe in probes.items()
    }
    with ThreadPoolExecutor(min(usable_threads(), _SIDE_BY_SIDE)) as threads:
        reduced = list(threads.map(_probed(model, reductions), feeds))
    for values in reduced:
        for tensor, probe in probes.items():
            low, high, total = (float(values[f"{probe}/{kind}"]) for kind in _REDUCTIONS)
            found[tensor] = math.inf if math.isnan(total) else max(found[tensor], -low, high)
    return found


def tensor_types(model: Model) -> dict[str, int]:
    """Element types. ONNX infers none from an operator of another domain onwards. ONNX Runtime does."""
    types = element_types(model.proto)
    if names := [name for node in model.proto.graph.node for name in node.output if name and name not in types]:
        found = Session(model.exposing(names, as_float=False), Settings(threads=1)).output_types()
        types |= {name: kind.tensor_type.elem_type for name, kind in found.items()}
    return types


def _probed(model: Model, added: Mapping[str, Sequence[onnx.NodeProto]]) -> Callable[[Feed], dict[str, Array]]:
    """The nodes `added` for a tensor run as soon as it is made, so that it need not be kept, and give the outputs."""
    proto, waiting = onnx.ModelProto(), dict(added)
    proto.CopyFrom(model.proto)
    del proto.graph.node[:]
    for node in model.proto.graph.node:
        proto.graph.node.extend([node, *(probe for name in node.output for probe in waiting.pop(name, ()))])
    proto.graph.node.extend(probe for probes in waiting.values() for probe in probes)
    probed = replace(model, proto=proto).exposing(node.output[0] for nodes in added.values() for node in nodes)
    return reference(probed, in_order=True)
