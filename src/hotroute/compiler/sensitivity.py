"""Measures what each layer's 8 bits do to a model's outputs, and estimates the time that they save.

One build serves all layers. In a copy of the model, each layer has a wide twin, and inputs that choose between them.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Container, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np
import onnx
from onnx import helper

from hotroute.compiler.autotune.timed import BUDGET
from hotroute.compiler.fusion.lower import Task
from hotroute.compiler.ir.evaluate import run_graph
from hotroute.compiler.ir.groups import Contraction
from hotroute.compiler.ir.nodes import Graph
from hotroute.compiler.numerics.layer_record import LayerRecord
from hotroute.compiler.numerics.mix import Effect
from hotroute.core.accuracy.gate import Gate
from hotroute.core.errors import Error
from hotroute.core.knobs import Route
from hotroute.core.layer_rules import LAYERS
from hotroute.core.options import BuildOptions
from hotroute.core.sizes import Dim, evaluate, typical
from hotroute.core.tensors import Array, Feed
from hotroute.model import Model
from hotroute.model.ort.collector import tensor_types
from hotroute.model.quantization.statistics import LIMITS
from hotroute.model.wiring import named_nodes
from hotroute.runtime.loaded import check_guards

Runner: TypeAlias = Callable[[Model, BuildOptions, Route], Callable[[Feed], Feed]]
"""Builds a model, and gives the function that runs it."""

_PREFIX = "hotroute/twin"
_SAMPLES = 4
_MOST_SCORED = 1 << 22
_WORST_LOSS = 2.0
_FLOPS_PER_BYTE = 250
"""What a recent GPU multiplies in 16 bits while it moves a byte. It multiplies twice as much in 8."""
_EXPOSED = 0.5
"""The share of a layer's memory traffic that does not hide behind its multiplies."""


def effects(
    model: Model, options: BuildOptions, route: Route, record: LayerRecord, tasks: Sequence[Task], runner: Runner
) -> tuple[Effect, ...]:
    """`tasks` are the model's under `route` and `record`, with every layer in 8 bits that can be."""
    if not (gains := _gains(tasks, record.clips)):
        return ()
    samples, launches = options.inputs[:_SAMPLES], list(gains)
    switched = _switchable(model, launches)
    types = {declared.name: declared.dtype for declared in switched.inputs}

    def feeds(on: Container[int]) -> list[Feed]:
        values = (zip(_switches(n), (n in on, n not in on), strict=True) for n in range(len(launches)))
        chosen = {name: np.array([value], types[name]) for pair in values for name, value in pair if name in types}
        return [{**feed, **chosen} for feed in samples]

    wide = (*record.wide, *(f"{_PREFIX}/{name}/{part}" for name in record.wide for part in ("on", "off", "sum")))
    probe = BuildOptions(options.device, target=options.target, layers=replace(record, wide=wide).to_json())
    if options.values or options.bounds:
        probe = replace(probe, profile=options.profile, values=options.values, bounds=options.bounds)
    else:
        probe = replace(probe, profile={x.name: _spanned([feed[x.name] for feed in samples]) for x in model.inputs})
    quick = route.set(BUDGET, 0).set(LAYERS, f"{_PREFIX}/*/wide:tf32")
    run = runner(switched, replace(probe, inputs=tuple(feeds(()))), quick)

    def outputs(on: Container[int]) -> list[Feed]:
        return [{name: _thinned(array) for name, array in run(feed).items()} for feed in feeds(on)]

    gate = Gate(outputs(()), threshold=_WORST_LOSS)

    def loss(on: Container[int]) -> float:
        found = gate.judge(outputs(on)).loss
        return _WORST_LOSS if found is None else min(max(found, 0.0), _WORST_LOSS)

    alone = [loss([number]) for number in range(len(launches))]
    compounding = max(loss(range(len(launches))) / (sum(alone) or 1), 1)
    shares = (gain / sum(gains.values()) for gain in gains.values())
    return tuple(map(Effect, launches, (each * compounding for each in alone), shares))


def _thinned(array: Array) -> Array:
    """Evenly spaced slices of its first axes, so that rows and channels keep their own scales."""
    for axis in range(np.ndim(array)):
        if (step := math.ceil(np.size(array) / _MOST_SCORED)) > 1:
            array = array[(slice(None),) * axis + (slice(None, None, step),)]
    return array


def evaluated(graphs: Sequence[Graph], feed: Feed) -> Feed:
    """The outputs, in NumPy, of the first graph that suits the feed."""
    for graph in graphs:
        axes = [pair for spec in graph.inputs for pair in zip(spec.shape, feed[spec.name].shape, strict=True)]
        sizes = {str(size): value for size, value in axes if isinstance(size, Dim)}
        with suppress(Error):
            check_guards(graph.guards, sizes)
            if all(evaluate(size, sizes) == value for size, value in axes):
                break
    return run_graph(graph, feed, sizes)


def _gains(tasks: Sequence[Task], calibrated: Collection[str]) -> dict[tuple[str, ...], float]:
    """By the layers of each 8-bit launch: the time that it saves, as the bytes moved in that time."""
    gains: dict[tuple[str, ...], float] = defaultdict(float)
    launches: dict[str, tuple[str, ...]] = {}
    coding = {tensor: saved for task in tasks for tensor, saved in _saved_by_coding(task)}
    for task in tasks:
        group, names = task.group, [name for name in task.origins if name in calibrated]
        if isinstance(group, Contraction) and group.precision in LIMITS and names:
            read = [operand for slot, operand in enumerate(group.operands) if slot not in group.written]
            saved = sum(typical(operand.size) for operand in read if operand.dtype.itemsize == 1)
            saved += sum(coding.pop(x, 0) for slot, x in enumerate(task.tensors) if slot not in group.written)
            launches |= dict.fromkeys(new := tuple(name for name in names if name not in launches), new)
            gains[new or launches[names[0]]] += max(group.flops / 2 / _FLOPS_PER_BYTE + _EXPOSED * saved, 1)
    return gains


def _saved_by_coding(task: Task) -> Iterator[tuple[object, int]]:
    """For each tensor of codes that it makes, the bytes that it writes less. Beside a wide copy, they are more."""
    written = {task.tensors[slot]: task.group.operands[slot] for slot in task.group.written}
    wide = {operand.size for operand in written.values() if operand.dtype.itemsize > 1}
    for tensor, operand in written.items():
        if operand.dtype.itemsize == 1:
            yield tensor, typical(operand.size) * (-1 if operand.size in wide else 1)


def _switchable(model: Model, launches: Sequence[Sequence[str]]) -> Model:
    """Each of these layers gives `on * own + off * twin`, for two new inputs of its launch. Old opsets lack `Where`."""
    proto, types = onnx.ModelProto(), tensor_types(model)
    proto.CopyFrom(model.proto)
    del proto.graph.node[:]
    numbers = {name: number for number, names in enumerate(launches) for name in names}
    is_old = any(each.version < 7 for each in proto.opset_import if each.domain in ("", "ai.onnx"))
    switches: dict[str, int] = {}

    def add(op: str, a: str, b: str, name: str, result: str = "") -> str:
        spread: dict[str, Any] = {"broadcast": 1} if is_old and op == "Mul" else {}
        proto.graph.node.append(helper.make_node(op, [a, b], [result or name], name, **spread))
        return result or name

    for name, node in named_nodes(model.proto.graph):
        (own := proto.graph.node.add()).CopyFrom(node)
        own.name = name  # An unnamed node is known by its position, which changes.
        if name in numbers:
            stem, (on, off) = f"{_PREFIX}/{name}", _switches(numbers[name])
            switches |= dict.fromkeys((on, off), types[node.output[0]])
            x = add("Mul", node.input[0], off, f"{stem}/x/wide")  # or the two would be merged as one expression
            (twin := proto.graph.node.add()).CopyFrom(node)
            twin.name, twin.input[0], twin.output[0], own.output[0] = f"{stem}/wide", x, f"{stem}/y", stem
            parts = add("Mul", stem, on, f"{stem}/on"), add("Mul", twin.output[0], off, f"{stem}/off")
            add("Add", *parts, f"{stem}/sum", node.output[0])
    proto.graph.input.extend(helper.make_tensor_value_info(name, kind, [1]) for name, kind in switches.items())
    return Model(proto, model.weights)


def _switches(launch: int) -> tuple[str, str]:
    return f"{_PREFIX}/on{launch}", f"{_PREFIX}/off{launch}"


def _spanned(arrays: Sequence[Array]) -> tuple[tuple[int, ...], ...]:
    """The least, typical and greatest shape of a profile that holds them."""
    shapes = [np.shape(array) for array in arrays]
    return tuple(map(min, *shapes, shapes[0])), shapes[0], tuple(map(max, *shapes, shapes[0]))
