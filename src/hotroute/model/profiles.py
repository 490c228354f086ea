"""Turns a model's declared inputs, and the user's profiles or samples, into the input shapes to build for."""

from __future__ import annotations

import keyword
import logging
import re
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np

from hotroute.core.errors import Error
from hotroute.core.feeds import check_feed, unknown_name
from hotroute.core.floats import from_ordinal, ordinal
from hotroute.core.options import BuildOptions, Profile, ValueRanges
from hotroute.core.sizes import bounds, symbol, symbols_in, typical
from hotroute.core.tensors import FLOAT32, INT32, INT64, TensorSpec, is_float
from hotroute.model.growth import grows
from hotroute.model.model import Declared, Model
from hotroute.model.tables import Tables

Signature: TypeAlias = tuple[TensorSpec, ...]
Range: TypeAlias = tuple[int, ...]
"""An axis's min, opt and max."""

_BATCH = (1, 1, 8)
_IMAGE_SIDE = (32, 224, 224)
_SIGNAL_LENGTH = (1024, 1024, 1024)
_SEQUENCE_OPT = 128
_SEQUENCE_MAX = 512
_IMAGE_CHANNELS = 3
_MOST_VALUES = 16
ANY_SIZE = (0, 1, 2**31 - 1)
_WINDOWED = frozenset({"Conv", "ConvTranspose", "MaxPool", "AveragePool"})

_log = logging.getLogger("hotroute")


def signatures(model: Model, options: BuildOptions, warn: bool = True) -> tuple[Signature, ...]:
    """The inputs of each profile. An axis that no profile covers gets a range from the samples, or a default."""
    shaped = [_signature(model, profile, options, warn) for profile in options.profiles or [{}]]
    return tuple(
        tuple(with_values(spec, ranges[spec.name], specs) if spec.name in ranges else spec for spec in specs)
        for specs, ranges in zip(shaped, options.values or [{}] * len(shaped), strict=True)
    )


def may_decide_shapes(spec: TensorSpec) -> bool:
    """Whether it is a scalar or a short vector, of a type that shapes, offsets and scales have."""
    short = len(spec.shape) <= 1 and all(isinstance(size, int) and 0 < size <= _MOST_VALUES for size in spec.shape)
    return short and spec.dtype in (INT32, INT64, FLOAT32)


def with_values(spec: TensorSpec, ends: Sequence[Sequence[float]], others: Sequence[TensorSpec]) -> TensorSpec:
    """`spec` with a symbol for each element, given their least, typical and greatest values."""
    ranges = ordinal(ends).tolist() if spec.dtype == FLOAT32 else ends
    taken = {each.name for each in symbols_in(size for other in others for size in other.shape)}
    stem = f"{_identifier(spec.name)}_{[other.name for other in others].index(spec.name)}_value"
    while any(name.startswith(stem) for name in taken):
        stem += "_"
    return replace(spec, values=tuple(symbol(f"{stem}{k}", *each) for k, each in enumerate(zip(*ranges, strict=True))))


def value_ranges(inputs: Sequence[TensorSpec]) -> ValueRanges:
    """The inverse of `with_values`."""

    def ends(spec: TensorSpec) -> Any:
        numbers = np.array([(bounds(size)[0], typical(size), bounds(size)[1]) for size in spec.values or ()]).T
        return (from_ordinal(numbers) if is_float(spec.dtype) else numbers).tolist()

    return {spec.name: ends(spec) for spec in inputs if spec.values}


def limits(model: Model, profile: Profile, ranks: Mapping[str, int]) -> Signature:
    """The inputs, with any size allowed where `profile` is silent. `ranks` has those that the model does not state."""
    axes = _Axes(model, profile, ranks)
    return axes.signature(dict.fromkeys(axes.places, ANY_SIZE) | _given_ranges(axes, profile))


class _Axes:
    """A model's input axes, each a fixed size or the name of a symbol."""

    def __init__(self, model: Model, profile: Profile, ranks: Mapping[str, int]) -> None:
        known = [declared.name for declared in model.inputs]
        for name in profile:
            if name not in known:
                raise unknown_name("input", name, known)
        ranks = {**ranks, **{name: len(shapes[0]) for name, shapes in profile.items()}}
        self.tables = Tables(model)
        self.shapes: dict[Declared, list[int | str]] = {}
        self.places: dict[str, list[tuple[Declared, int]]] = {}
        names: dict[object, str] = {}
        for declared in model.inputs:
            if declared.shape is None and declared.name not in ranks:
                raise Error(f"The model states no shape for input {declared.name!r}; give a profile or sample inputs")
            stated = (None,) * ranks[declared.name] if declared.shape is None else declared.shape
            shape = self.shapes[declared] = []
            for axis, size in enumerate(stated):
                if not isinstance(size, int):
                    key = size or (declared.name, axis)
                    size = names[key] = names.get(key) or self._fresh(size or f"{declared.name}_{axis}")
                    self.places.setdefault(size, []).append((declared, axis))
                shape.append(size)

    def signature(self, ranges: Mapping[str, Range]) -> Signature:
        return tuple(
            TensorSpec(
                declared.name,
                declared.dtype,
                tuple(size if isinstance(size, int) else symbol(size, *ranges[size]) for size in shape),
                self.tables.valid_indices(declared.name) if declared.dtype.kind in "iu" else None,
            )
            for declared, shape in self.shapes.items()
        )

    def _fresh(self, text: str) -> str:
        name = _identifier(text)
        while name in self.places or keyword.iskeyword(name):
            name += "_"
        return name


def _identifier(text: str) -> str:
    name = re.sub(r"[^A-Za-z0-9]+", "_", text).strip("_")
    return name if name.isidentifier() else f"n{name}"


def _signature(model: Model, profile: Profile, options: BuildOptions, warn: bool) -> Signature:
    samples, state = options.inputs, dict(options.state)
    axes = _Axes(model, profile, {name: np.ndim(array) for feed in samples for name, array in feed.items()})
    ranges = _given_ranges(axes, profile)
    if open_symbols := [name for name in axes.places if name not in ranges]:
        anything = axes.signature(dict.fromkeys(axes.places, ANY_SIZE))
        seen = [check_feed(anything, feed)[1] for feed in samples]
        windowed = any(node.op_type in _WINDOWED for node in model.proto.graph.node)
        for name in open_symbols:
            ranges[name] = _chosen_range(axes, name, [sizes[name] for sizes in seen], windowed)
            places = [(declared.name, axis) for declared, axis in axes.places[name]]
            if all(each in state and (axis or grows(model, each, axis)) for each, axis in places):
                ranges[name] = (0, *ranges[name][1:])  # A cache starts empty, not with a row of zeros.
        _log.log(
            logging.WARNING if warn else logging.DEBUG,
            "No profile covers these axes, so their min/opt/max are %s: %s. Give a profile to change them.",
            "taken from the sample inputs" if samples else "defaults",
            ", ".join(f"{name} {'/'.join(map(str, ranges[name]))}" for name in open_symbols),
        )
    return axes.signature(ranges)


def _given_ranges(axes: _Axes, profile: Profile) -> dict[str, Range]:
    ranges: dict[str, Range] = {}
    for declared, shape in axes.shapes.items():
        if declared.name not in profile:
            continue
        given = list(zip(*profile[declared.name], strict=True))
        if len(given) != len(shape):
            raise Error(f"The profile gives {declared.name!r} rank {len(given)}, but the model's shape is {shape}")
        for axis, (size, wanted) in enumerate(zip(shape, given, strict=True)):
            where = f"The profile gives axis {axis} of {declared.name!r} the sizes {wanted}"
            if isinstance(size, int) and set(wanted) != {size}:
                raise Error(f"{where}, but the model fixes it at {size}; export the model with that axis dynamic")
            if isinstance(size, str) and ranges.setdefault(size, wanted) != wanted:
                raise Error(f"{where}, and another axis {ranges[size]}, but the model calls both {size}; use one range")
    return ranges


def _chosen_range(axes: _Axes, name: str, seen: Sequence[int], windowed: bool) -> Range:
    """A range for the symbol `name`, given the sizes that it has in the samples."""
    declared, axis = axes.places[name][0]
    rank = len(axes.shapes[declared])
    is_batch = axis == 0
    # A window needs a least size that only running the model reveals, so these never go below a size known to work.
    under_window = windowed and is_float(declared.dtype) and not is_batch
    longest = None if is_batch or under_window else axes.tables.longest_sequence()
    if seen:
        low = min(seen) if under_window else min(1, *seen)
        return low, statistics.median_high(seen), max(*seen, min(longest or 0, _SEQUENCE_MAX))
    if is_batch:
        return _BATCH
    if not under_window:
        high = min(longest or _SEQUENCE_OPT, _SEQUENCE_MAX)
        return 1, min(high, _SEQUENCE_OPT), high
    if axis == 1 and (channels := axes.tables.channels(declared.name) or (_IMAGE_CHANNELS if rank == 4 else None)):
        return channels, channels, channels
    return _IMAGE_SIDE if rank == 4 else _SIGNAL_LENGTH
