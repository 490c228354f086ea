"""Generated inputs on which to compare two ways of running a model."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import count

import numpy as np
import onnx
from numpy.typing import ArrayLike
from onnx import TensorProto

from hotroute.core.errors import Error
from hotroute.core.options import BuildOptions, Profile
from hotroute.core.sizes import Size, bounds, typical
from hotroute.core.tensors import Array, Feed, TensorSpec, is_float
from hotroute.model import Model
from hotroute.model.ort.dataflow import all_nodes, data_dependent, element_types
from hotroute.model.ort.session import onnxruntime
from hotroute.model.profiles import Signature, limits, signatures
from hotroute.model.samples import generate

_FLOATS = (TensorProto.FLOAT, TensorProto.DOUBLE, TensorProto.FLOAT16, TensorProto.BFLOAT16)
_FIRST_TO_CHECK_DIVISORS = (1, 32)
"""The oldest ONNX Runtime that is known to raise an error on an integer division by zero. 1.24 dies of SIGFPE."""


def probes(model: Model, profiles: Sequence[Profile], samples: Sequence[Feed]) -> list[Iterator[Feed]]:
    """For two probes of each profile, alternatives in order of preference, since a model may refuse any of them.

    The first has floats of both signs, full masks and true flags; the second has positive floats, masks with holes
    and false flags, and other sizes if the model takes any. Raises `Error` if no input can be made up.
    """
    if _may_die_of_a_divisor(model.proto):
        raise Error("The model divides integers by its input, so a made-up one could crash this ONNX Runtime")
    options = BuildOptions("cpu", profile=tuple(profiles), inputs=tuple(samples))

    def alternatives(shapes: Sequence[Signature], second: bool) -> Iterator[Feed]:
        random = np.random.default_rng(int(second))
        for diverse in (True, False):
            for specs in shapes:
                plain = generate(model, specs, seed=int(second))
                yield {spec.name: _varied(spec, plain[spec.name], second, diverse, random) for spec in specs}
        for specs in shapes if any(spec.dtype.kind in "iu" for spec in shapes[0]) else ():  # Zero indexes any axis.
            plain = generate(model, specs, seed=int(second))
            yield {name: np.zeros_like(a) if a.dtype.kind in "iu" else a for name, a in plain.items()}

    found = []
    for specs, profile in zip(signatures(model, options, warn=False), profiles or [{}], strict=True):
        shapes, allowed = _shapes(specs), limits(model, profile, {spec.name: len(spec.shape) for spec in specs})
        others = [_resized(each, allowed, axes) for each in shapes for axes in (None, 1)]
        found += [alternatives(shapes, second=False), alternatives(list(dict.fromkeys(others + shapes)), second=True)]
    return found


def _shapes(specs: Sequence[TensorSpec]) -> list[Signature]:
    """Small sizes that all differ, which are quick and show a mix-up of axes; small equal sizes; the opt shapes."""
    dynamic = dict.fromkeys(size for spec in specs for size in spec.shape if not isinstance(size, int))

    def within(size: Size, wanted: int) -> int:
        low, high = bounds(size)
        return min(max(wanted, low), high)

    choices: list[dict[Size, Size]] = [
        {size: within(size, wanted) for size, wanted in zip(dynamic, count(2, 3), strict=False)},
        {size: within(size, 4) for size in dynamic},
        {size: typical(size) for size in dynamic},
    ]
    sized = (tuple(replace(s, shape=tuple(sizes.get(n, n) for n in s.shape)) for s in specs) for sizes in choices)
    return list(dict.fromkeys(sized))


def _resized(specs: Signature, allowed: Signature, axes: int | None) -> Signature:
    """With that many of the first axes that can change, or all of them, larger or else smaller by one."""
    pairs = (pair for a, b in zip(allowed, specs, strict=True) for pair in zip(a.shape, b.shape, strict=True))
    free = {size: typical(n) for size, n in pairs if bounds(size)[0] < bounds(size)[1]}
    moved = {size: n + 1 if n < bounds(size)[1] else n - 1 for size, n in list(free.items())[:axes]}
    return tuple(
        replace(spec, shape=tuple(map(moved.get, limit.shape, spec.shape)))
        for limit, spec in zip(allowed, specs, strict=True)
    )


def _varied(spec: TensorSpec, plain: Array, second: bool, diverse: bool, random: np.random.Generator) -> Array:
    """Unless `diverse`, it keeps to values that almost any model takes."""
    values: ArrayLike = plain
    if plain.dtype.kind == "b" and plain.size == 1:
        values = np.full_like(plain, not second)
    elif "mask" in spec.name.lower() and (plain == 1).all():
        if second and diverse and plain.ndim:
            values = (random.random(plain.shape) < 0.7) | (np.arange(plain.shape[-1]) == 0)
    elif is_float(plain.dtype) and (plain != np.rint(plain)).any():  # Whole numbers are indices.
        if second or not diverse:
            values = random.uniform(0.05, 0.95, plain.shape)
    elif second and diverse and plain.dtype.kind in "iu" and (plain == 1).all():
        values = random.integers(2, 6, plain.shape)
    return np.asarray(values, plain.dtype)


def _may_die_of_a_divisor(proto: onnx.ModelProto) -> bool:
    if tuple(map(int, onnxruntime().__version__.split(".")[:2])) >= _FIRST_TO_CHECK_DIVISORS:
        return False
    graph = proto.graph
    fixed = {name for node in graph.node for name in node.output} - data_dependent(graph)
    fixed |= {tensor.name for tensor in graph.initializer}
    fixed |= {node.output[0] for node in all_nodes(proto) if node.op_type == "Constant"}
    divisors = {name for node in all_nodes(proto) if node.op_type in ("Div", "Mod") for name in node.input[1:]} - fixed
    types = element_types(proto) if divisors else {}
    return any(types.get(name) not in _FLOATS for name in divisors)
