"""What a plan's programs do, as JSON-ready data. Needs no device."""

import hashlib
import json
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from hotroute.core.sizes import Dim, Size, symbols_in, typical
from hotroute.core.tensors import TensorSpec
from hotroute.plan.codec import encode
from hotroute.plan.file import Plan
from hotroute.plan.pipeline import Pipeline, Value
from hotroute.plan.program import Launch, Program, Step
from hotroute.runtime.loaded import space_bytes


def describe_plan(plan: Plan) -> dict[str, Any]:
    """Inputs, outputs and steps are the first profile's, with grids, flops and bytes at its opt shapes."""
    first = plan.profiles[0] if plan.profiles else Program((), (), (), (), ())
    programs = first.programs if isinstance(first, Pipeline) else [first]
    return {
        "device": plan.device,
        "target": plan.target,
        "route": plan.route,
        "route_in_effect": plan.report.get("route_in_effect", plan.route),
        "overrides": plan.report.get("overrides", {}),
        "assumed": plan.report.get("assumed", []),
        "inputs": [_tensor(spec) for spec in first.inputs],
        "outputs": [_tensor(spec) for spec in _outputs(first)],
        **({"state": dict(plan.settings["state"])} if "state" in plan.settings else {}),
        "profiles": [_ranges(inputs) for inputs in plan.signatures],
        "steps": [_step(step) for program in programs for step in program.steps],
        "fallback": list(dict.fromkeys(node.name for island in plan.islands for node in island.nodes)),
        "islands": [
            {"profile": number, "nodes": [asdict(node) for node in island.nodes]}
            for number, pipeline in enumerate(plan.pipelines)
            for island in pipeline.islands
        ],
        "arena_bytes": space_bytes(plan.specialized_programs, "arena"),
        "weights_bytes": plan.weights_bytes,
        "stripped": plan.stripped,
        "fingerprint": _fingerprint(plan),
    }


def _outputs(profile: Program | Pipeline) -> list[TensorSpec | Value]:
    """All of the model's, with those that are written in place."""
    types = {spec.name: spec.dtype for spec in profile.inputs}
    in_place = [state for state in profile.state if state.layout is not None] if isinstance(profile, Program) else []
    return [*profile.outputs, *(TensorSpec(state.output, types[state.input], state.next) for state in in_place)]


def _tensor(spec: TensorSpec | Value) -> dict[str, Any]:
    shape = None if spec.shape is None else [_axis(size) for size in spec.shape]
    return {"name": spec.name, "dtype": spec.dtype.name, "shape": shape}


def _axis(size: Size | None) -> int | str | None:
    return str(size) if isinstance(size, Dim) else None if size is None else int(size)


def _ranges(inputs: Sequence[TensorSpec]) -> dict[str, list[int]]:
    return {
        each.name: [each.low, each.opt, each.high]
        for spec in inputs
        for size in spec.shape
        for each in symbols_in([size])
    }


def _step(step: Step) -> dict[str, Any]:
    launch = step.call if isinstance(step.call, Launch) else None
    return {
        "kind": step.kind,
        "tactic": step.tactic,
        "precision": step.precision,
        "nodes": list(step.nodes),
        "grid": [typical(size) for size in launch.grid] if launch else None,
        "kernel": launch.kernel if launch else "cusparseLt" if getattr(step.call, "sparse", False) else "cublasLt",
        "stream": step.stream,
        "flops": int(step.flops),
        "bytes": int(step.traffic),
    }


def _fingerprint(plan: Plan) -> str:
    digest = hashlib.sha256(json.dumps([encode(profile) for profile in plan.profiles]).encode())
    if isinstance(layers := plan.settings.get("layers"), dict) and (clips := layers.get("clips")):
        # Kernels load their 8-bit ranges, so routes that differ only in those have the same programs.
        digest.update(json.dumps(clips, sort_keys=True).encode())
    for key in sorted(plan.binaries):
        digest.update(plan.binaries[key].cubin)
    return digest.hexdigest()[:24]
