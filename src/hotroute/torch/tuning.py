"""Tunes a module as one ONNX model."""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import onnx
import torch
from torch.utils._pytree import tree_leaves

from hotroute.compiler.numerics.layer_record import LayerRecord
from hotroute.core.engine import Engine
from hotroute.core.errors import Error, Unsupported
from hotroute.core.files import scratch_folder
from hotroute.core.options import BuildOptions
from hotroute.cpu.measurements import Measured
from hotroute.model import Model
from hotroute.runtime.deferred import plan_of
from hotroute.torch.compiled import backend
from hotroute.torch.domain import Domain
from hotroute.torch.export import export, input_names, require_exporter
from hotroute.torch.options import BackendOptions
from hotroute.torch.size_guards import write_guards
from hotroute.torch.tensors import as_array
from hotroute.tuning.engine.result import TuneResult
from hotroute.tuning.engine.tune import tune as tune_model

_log = logging.getLogger("hotroute")


class TunedModule(NamedTuple):
    module: Callable[..., Any]
    """The module under `torch.compile`, with the route that won, unless that rests on the samples."""
    result: TuneResult
    """Its engine has the weights as they were, and the inputs `input0`, `input1` and so on."""


def tune(
    module: torch.nn.Module, inputs: Sequence[torch.Tensor | Sequence[torch.Tensor]], **settings: Any
) -> TunedModule:
    """Finds the fastest route on which `module` still gives PyTorch's own answers.

    Args:
        module: In eval mode. It must export as one graph.
        inputs: A list of samples, each a tensor or a tuple of them. An axis that differs among them is dynamic.
        settings: Passed to `hotroute.tune`, such as `budget`, `threshold` or `journal`. The device is the inputs'.
    """
    require_exporter()
    if refused := sorted(settings.keys() & {"io", "references"}):
        raise Error(f"{refused[0]} cannot be given for a module, whose own types and answers are used")
    samples = _samples(inputs)
    device = BackendOptions(settings.pop("device", "auto")).device_for(samples[0][0].device)
    flat, names = _Flat(module), input_names(len(samples[0]))
    dynamic = [
        [axis for axis, sizes in enumerate(zip(*(x.shape for x in tensors), strict=True)) if len(set(sizes)) > 1]
        for tensors in zip(*samples, strict=True)
    ]
    # The exporter fixes an axis whose size is 1.
    example = max(samples, key=lambda s: sum(x.shape[a] > 1 for x, axes in zip(s, dynamic, strict=True) for a in axes))
    with scratch_folder() as folder:
        try:
            path, assumptions = export(flat, example, dynamic, device, folder)
            domain = Domain(flat, path, example, dynamic, settings.get("metric"), settings.get("threshold"))
            write_guards(path, domain.conditions(assumptions, samples), domain.symbols)
        except Unsupported as reason:
            raise Error(f"Cannot tune {type(module).__name__}: {reason}") from reason
        outputs = [output.name for output in onnx.load(path, load_external_data=False).graph.output]
        feeds = [dict(zip(names, map(as_array, sample), strict=True)) for sample in samples]
        with torch.no_grad():
            references = [dict(zip(outputs, map(as_array, flat(*sample)), strict=True)) for sample in samples]
        result = tune_model(path, feeds, device, references=references, **settings)
    route = result.route
    if _uses_measurements(result.engine):
        route = ""
        _log.warning(
            "The route '%s' rests on what was measured on the samples, which only result.engine has. "
            "The compiled module takes the default route.",
            result.route,
        )
    options = {"device": device, "route": route, "strict": settings.get("strict", False)}
    return TunedModule(torch.compile(module, backend=backend, options=options), result)


def _uses_measurements(engine: Engine) -> bool:
    """The backend exports the module anew, under other names, and builds it with no samples."""
    plan = plan_of(engine)
    if plan.device == "cpu":
        return Measured.read_from(Model.from_source(plan.source)) != Measured()
    layers = LayerRecord.from_json(BuildOptions.from_json(plan.settings).layers)
    return bool(layers.wide or layers.clips)


class _Flat(torch.nn.Module):  # type: ignore[misc]
    def __init__(self, module: torch.nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, *inputs: torch.Tensor) -> list[torch.Tensor]:
        return [leaf for leaf in tree_leaves(self.module(*inputs)) if torch.is_tensor(leaf)]


def _samples(inputs: Any) -> list[tuple[torch.Tensor, ...]]:
    given = inputs if isinstance(inputs, list) else []
    samples = [tuple(sample) if isinstance(sample, tuple | list) else (sample,) for sample in given]
    if not samples or not all(sample and all(map(torch.is_tensor, sample)) for sample in samples):
        raise Error("inputs must be a list of samples, each a tensor or a tuple of tensors, such as [(ids, mask)]")
    if len({tuple(x.ndim for x in sample) for sample in samples}) > 1:
        raise Error("The samples differ in their number of tensors or of axes; only sizes may differ")
    return samples
