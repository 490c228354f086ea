"""Applies a build's `constants`, `state` and `profile` arguments to a model. All may name inputs by glob."""

from __future__ import annotations

import math
import numbers
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from typing import Any

import numpy as np
import onnx

from hotroute.core.errors import Error
from hotroute.core.feeds import convert, unknown_name
from hotroute.core.options import BuildOptions, Profile, ValueRanges, as_dicts
from hotroute.core.tensors import FLOAT32, Array, Feed, TensorSpec
from hotroute.model.growth import grows
from hotroute.model.model import Declared, Model
from hotroute.model.profiles import may_decide_shapes


def specialized(
    model: Model,
    options: BuildOptions,
    profile: Profile | Sequence[Profile] | None,
    constants: Feed | None,
    state: Mapping[str, str] | None = None,
) -> tuple[Model, BuildOptions]:
    """The model with `constants` in place of those inputs, and options whose profiles and samples suit it."""
    if constants is not None and not isinstance(constants, Mapping):
        raise Error(f"constants must be a dict from input name to value, not {type(constants).__name__}")
    fixed = {each.name: _constant(each, value) for each, value in _by_input(model, constants or {}).items()}
    shapes, values = list[Profile](), list[ValueRanges]()
    bounds, computed = list[Profile](), {name for node in model.proto.graph.node for name in node.output}
    for whole in as_dicts("profile", profile):
        bounds.append({name: entry for name, entry in whole.items() if name in computed})
        given = {name: entry for name, entry in whole.items() if name not in computed}
        entries = {each: entry for each, entry in _by_input(model, given).items() if each.name not in fixed}
        values.append({each.name: ends for each, entry in entries.items() if (ends := _value_range(each, entry))})
        shapes.append({each.name: entry for each, entry in entries.items() if each.name not in values[-1]})
    samples = tuple(_without(feed, fixed) for feed in options.inputs)
    options = replace(options, profile=shapes, values=tuple(values) if any(values) else (), inputs=samples)
    options = replace(options, bounds=bounds if any(bounds) else ())
    model = with_constants(model, fixed)
    options = replace(options, state=_paired(model, state))
    for name, _ in options.state:
        _require_empty_start(model, name, options.profiles)
    return model, options


def _require_empty_start(model: Model, name: str, profiles: Sequence[Profile]) -> None:
    """State starts as zeros of its least size, and a model that joins new rows to those would read them."""
    shapes = (shape for profile in profiles for shape in profile.get(name, ()))
    for axis, sizes in enumerate(zip(*shapes, strict=False)):
        if 0 < min(sizes) < max(sizes) and grows(model, name, axis):
            raise Error(
                f"The state {name!r} grows on axis {axis}, and would start with rows of zeros, since its min there is "
                f"{min(sizes)}; give it a min of 0. To start with rows of your own, pass them to the first run"
            )


def _paired(model: Model, state: Mapping[str, str] | None) -> tuple[tuple[str, str], ...]:
    """Each `*` in an output's name stands for what the one in the input's matched."""
    if state is None:
        return ()
    if not isinstance(state, Mapping) or not all(isinstance(name, str) for pair in state.items() for name in pair):
        raise Error("state must be a dict from an input's name to that of the output which is its next value")
    inputs, outputs = ([each.name for each in side] for side in (model.inputs, model.outputs))
    pairs = {}
    for key, value in sorted(state.items(), key=lambda item: item[0] in inputs):
        if key in inputs:
            pairs[key] = value
            continue
        pattern, pieces = re.compile("(.*)".join(map(re.escape, key.split("*")))), value.split("*")
        if not (matches := list(filter(None, map(pattern.fullmatch, inputs)))):
            raise unknown_name("input", key, inputs)
        if pattern.groups != len(pieces) - 1:
            raise Error(f"To pair inputs with outputs, {key!r} and {value!r} need the same number of *")
        for match in matches:
            pairs[match[0]] = "".join(a + b for a, b in zip(pieces, (*match.groups(), ""), strict=True))
    for name, output in pairs.items():
        if output not in outputs:
            raise unknown_name("output", output, outputs)
        if (other := next(each for each in pairs if pairs[each] == output)) != name:
            raise Error(f"Output {output!r} cannot be the next value of both {other!r} and {name!r}")
        before, after = model.inputs[inputs.index(name)], model.outputs[outputs.index(output)]
        ranks = {len(each.shape) for each in (before, after) if each.shape}
        if before.dtype != after.dtype or len(ranks) > 1:
            raise Error(f"Output {output!r} cannot be the next value of input {name!r}: their types or ranks differ")
    return tuple((name, pairs[name]) for name in inputs if name in pairs)


def with_constants(model: Model, constants: Feed) -> Model:
    """Turns inputs into initializers."""
    if not constants:
        return model
    proto = onnx.ModelProto()
    proto.CopyFrom(model.proto)
    del proto.graph.input[:]
    proto.graph.input.extend(value for value in model.proto.graph.input if value.name not in constants)
    proto.graph.initializer.extend(onnx.numpy_helper.from_array(array, name) for name, array in constants.items())
    return Model(proto, model.weights)


def _by_input(model: Model, given: Mapping[str, Any]) -> dict[Declared, Any]:
    """An input's own name beats a glob, and a later glob an earlier one."""
    inputs, found = {each.name: each for each in model.inputs}, dict[Declared, Any]()
    for key, value in sorted(given.items(), key=lambda item: item[0] in inputs):
        if not (names := [key] if key in inputs else [name for name in inputs if fnmatchcase(name, str(key))]):
            raise unknown_name("input", key, inputs)
        found |= {inputs[name]: value for name in names}
    return found


def _constant(declared: Declared, value: Any) -> Array:
    """One number fills an input of fixed shape."""
    given = np.asarray(value)
    exact = given.dtype.kind in "biu" and declared.dtype.kind == "f" and not isinstance(value, np.ndarray)
    array = convert(TensorSpec(declared.name, declared.dtype, ()), given.astype(float) if exact else value)
    if (shape := declared.shape) is None:
        return array
    if not array.ndim and len(sizes := [size for size in shape if isinstance(size, int)]) == len(shape):
        return np.full(sizes, array)
    if array.ndim != len(shape) or any(isinstance(n, int) and n != m for n, m in zip(shape, array.shape, strict=True)):
        raise Error(f"The constant for {declared.name!r} has shape {list(array.shape)}, but the input is {list(shape)}")
    return array


def _without(sample: Feed, constants: Feed) -> Feed:
    for name, value in constants.items():
        if name in sample and not np.array_equal(np.ravel(sample[name]), value.ravel()):
            raise Error(f"A sample gives {name!r} another value than its constant; leave it out of the samples")
    return {name: array for name, array in sample.items() if name not in constants}


def _value_range(declared: Declared, entry: Any) -> tuple[tuple[float, ...], ...] | None:
    """For a small input of fixed shape, a profile entry that has a number for each element gives its values."""
    shape = tuple(size for size in declared.shape or () if isinstance(size, int))
    if shape != declared.shape or not may_decide_shapes(TensorSpec(declared.name, declared.dtype, shape)):
        return None
    try:
        low, opt, high = ends = tuple(map(tuple, entry))
    except (TypeError, ValueError):
        return None
    kind = numbers.Real if declared.dtype == FLOAT32 else numbers.Integral
    if set(ends) == {shape} or not all(len(end) == math.prod(shape) for end in ends):
        return None
    if not all(isinstance(number, kind) for end in ends for number in end):
        return None
    if not all(a <= b <= c for a, b, c in zip(low, opt, high, strict=True)):
        raise Error(f"The profile of {declared.name!r} needs min <= opt <= max for each value, not {ends}")
    return tuple(tuple(map(float if declared.dtype == FLOAT32 else int, end)) for end in ends)
