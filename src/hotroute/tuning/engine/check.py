"""Compares a plan with its own model in float32, and looks for the layer where the two part."""

import logging
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import onnx

from hotroute.api import device_for, load
from hotroute.backends import knob_set, open_compiler, parse_device
from hotroute.compiler.refit.gate import gate_on
from hotroute.core.accuracy.gate import Gate, MetricLike, recalled
from hotroute.core.engine import Engine, Progress
from hotroute.core.errors import Error, RunFault
from hotroute.core.knobs import Route
from hotroute.core.layer_rules import LAYERS, Rule, format_rules, parse_rules
from hotroute.core.options import BuildOptions, as_feeds
from hotroute.core.state import run_once
from hotroute.core.tensors import Feed
from hotroute.model import Model
from hotroute.model.ort import reference
from hotroute.model.wiring import named_nodes
from hotroute.plan.file import read_plan

_WEIGHTED = ("MatMul", "Gemm", "Conv")

_log = logging.getLogger("hotroute")


@dataclass(frozen=True)
class Departure:
    """The first layer whose output fails the default gate, and what keeping it in float32 does."""

    nodes: tuple[str, ...]
    tensor: str
    loss: float | None
    route: str
    """The plan's route, with a rule for those nodes; plain float32 if that cannot be built."""
    loss_with_rule: float | None
    passes_with_rule: bool


@dataclass(frozen=True)
class Checked:
    """A loss is None if the outputs could not be scored, as when one is NaN. `complaint` then says why."""

    passed: bool
    metric: str
    threshold: float
    losses: dict[str, float]
    complaint: str
    departure: Departure | None


def check(
    plan: str | os.PathLike[str],
    inputs: Feed | Sequence[Feed],
    device: str = "auto",
    metric: MetricLike = None,
    threshold: float | None = None,
    progress: Progress | None = None,
) -> Checked:
    """Scores a plan's outputs against ONNX Runtime's. If they fail, it builds again to find the first layer off.

    For a plan from `tune`, `metric` and `threshold` default to those that it was tuned under. A function is recorded
    only by its name, and must be given again.
    """
    opened = read_plan(plan)
    device = device_for(opened, parse_device(device))
    if not opened.suits(device):
        own = "cpu" if opened.device == "cpu" else "cuda or sim"
        raise Error(f"On {device}, the plan's model would run without its route, which shows nothing; check on {own}")
    options = BuildOptions.from_json(opened.settings)
    metric, threshold = recalled(options.gate, metric, threshold)
    engine, model = load(plan, device), Model.from_source(opened.source)
    if not (samples := as_feeds(inputs)):
        raise Error("There is nothing to check on; give sample inputs")
    gate, feeds = gate_on(samples, model, options, metric, threshold)
    try:
        verdict = gate.judge([run_once(engine, feed) for feed in feeds])
    except RunFault as fault:  # The reference took these inputs, so the plan is at fault. The message says where.
        return Checked(False, gate.name, gate.threshold, {}, str(fault), None)
    try:
        departure = None if verdict.passed else _Search(model, engine, device, options, feeds, progress).departure(gate)
    except Error as failure:
        departure = None
        _log.warning("The layer at fault cannot be sought. %s", failure)
    return Checked(verdict.passed, gate.name, gate.threshold, dict(verdict.losses), verdict.complaint, departure)


class _Search:
    def __init__(
        self,
        model: Model,
        engine: Engine,
        device: str,
        options: BuildOptions,
        feeds: Sequence[Feed],
        progress: Progress | None,
    ) -> None:
        self._model, self._described, self._feeds, self._progress = model, engine.describe(), feeds, progress
        # The samples give the shapes. They must not be measured, which could mend the fault that is being sought.
        self._options = BuildOptions(device, inputs=tuple(feeds), layers=options.layers or {})
        self._io, self._knobs = options.io, knob_set(device)
        self._route = self._knobs.parse(self._described["route"])

    def departure(self, gate: Gate) -> Departure | None:
        if not (layers := self._layers()):
            return None
        opened = self._model.exposing(layers)
        expected, actual = list(map(reference(opened), self._feeds)), self._outputs(opened, self._route)
        for tensor, nodes in layers.items():
            verdict = Gate([{tensor: np.ravel(each[tensor])} for each in expected]).judge(
                [{tensor: np.ravel(each[tensor])} for each in actual]
            )
            if not verdict.passed:
                route, outputs = self._in_float32(nodes)
                mended = gate.judge(outputs)
                return Departure(nodes, tensor, verdict.loss, str(route), mended.loss, mended.passed)
        return None

    def _in_float32(self, nodes: Sequence[str]) -> tuple[Route, list[Feed]]:
        """A route that keeps these nodes in float32, and its outputs."""
        rules = (*parse_rules(self._route[LAYERS]), *(Rule(node, "fp32") for node in nodes))
        route = self._route.set(LAYERS, format_rules(rules))
        try:
            return route, self._outputs(self._model, route, self._io)
        except Error:  # As when the rule leaves int8 no layer.
            route = self._knobs.parse("-precision=fp32")
            return route, self._outputs(self._model, route, self._io)

    def _layers(self) -> dict[str, tuple[str, ...]]:
        """The float32 tensors that the engine stores, in the model's order, each with the nodes that make it."""
        graph = onnx.shape_inference.infer_shapes(self._model.proto).graph
        floats = {
            v.name for v in (*graph.value_info, *graph.output) if v.type.tensor_type.elem_type == onnx.TensorProto.FLOAT
        }
        nodes = dict(named_nodes(graph))
        order = {name: place for place, name in enumerate(nodes)}
        steps = [[name for name in step["nodes"] if name in nodes] for step in self._described["steps"]]
        steps = steps or [[name] for name, node in nodes.items() if node.op_type in _WEIGHTED]
        steps = sorted((sorted(step, key=order.__getitem__) for step in steps if step), key=lambda s: order[s[-1]])
        return {nodes[step[-1]].output[0]: tuple(step) for step in steps if nodes[step[-1]].output[0] in floats}

    def _outputs(self, model: Model, route: Route, io: str | None = None) -> list[Feed]:
        if self._options.device != "cpu":  # tactics do not change what is rounded, so they need no timing
            route |= self._knobs.parse("-tactic.budget=0")
        engine = open_compiler(model, replace(self._options, io=io)).build(route, self._progress)
        return [engine.run(feed) for feed in self._feeds]
