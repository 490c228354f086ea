"""Lean plans, which hold only what running needs."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from hotroute.core.errors import Error
from hotroute.core.tensors import Array
from hotroute.plan.archive import length_of, read_span
from hotroute.plan.file import Plan, Source, needs_refit
from hotroute.plan.program import Launch

_ALIGNMENT = 64


def for_saving(plan: Plan, source: bool) -> Plan:
    """`plan`, or unless `source` is wanted, its lean form."""
    if source or plan.lean:
        return plan
    if plan.stripped:
        raise needs_refit()
    if plan.device == "cpu":
        raise Error("The CPU runs the model itself, so its plan cannot leave the source out")
    if not plan.binaries and any(isinstance(step.call, Launch) for each in plan.all_programs for step in each.steps):
        raise Error("The simulator runs the model itself, so its plan cannot leave the source out")
    islands, weights = _island_weights(plan) if plan.islands else ({}, [])
    settings, extras = dict(plan.settings), {**plan.extras, **islands}
    if isinstance(layers := settings.get("layers"), dict):
        settings["layers"] = {key: value for key, value in layers.items() if key != "channels"}
    return replace(plan, settings=settings, source=Source(b"", weights), extras=extras, recipes=(), lean=True)


def _island_weights(plan: Plan) -> tuple[dict[str, bytes], list[Array]]:
    """Those of the source's weights that islands read, and the islands' models with their new offsets."""
    import onnx

    models: dict[str, bytes] = {}
    chunks: list[Array] = []
    moved: dict[tuple[int, int], int] = {}
    end = 0
    for name in dict.fromkeys(island.model for island in plan.islands):
        model = onnx.ModelProto.FromString(bytes(plan.extras[name]))
        for tensor in _external_tensors(model):
            entries = {entry.key: entry for entry in tensor.external_data}
            span = int(entries["offset"].value), int(entries["length"].value)
            if span not in moved:
                moved[span] = end
                chunks += [_read(plan.source, *span), np.zeros(-span[1] % _ALIGNMENT, np.uint8)]
                end += span[1] + chunks[-1].size
            entries["offset"].value = str(moved[span])
        models[name] = model.SerializeToString(deterministic=True)
    return models, [chunk for chunk in chunks if chunk.size]


def _external_tensors(message: Any) -> Iterator[Any]:
    if message.DESCRIPTOR.name == "TensorProto":
        yield from [message] * bool(message.external_data)
        return
    for field, value in message.ListFields():
        if field.message_type:
            for child in [value] if hasattr(value, "ListFields") else value:
                yield from _external_tensors(child)


def _read(source: Source, start: int, nbytes: int) -> Array:
    if start + nbytes > length_of(source.weights):
        raise Error("The plan is damaged: an island reads a tensor that is not among its weights; build it again")
    return read_span(source.weights, start, start + nbytes)
