"""Weight-only quantization: keeps a model's blocked codes packed, and on request rounds float weights to such codes."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from hotroute.compiler.ir import nodes as ir
from hotroute.compiler.ir.deferred import Deferred, computed
from hotroute.compiler.ir.evaluate import compact, run_node
from hotroute.compiler.ir.nodes import Graph, Node
from hotroute.compiler.ir.packed import Codes, Packed, run_length
from hotroute.compiler.ir.patterns import is_map, slides
from hotroute.core.knobs import Knob, Route
from hotroute.core.sizes import typical
from hotroute.core.tensors import BFLOAT16, FLOAT8, FLOAT16, FLOAT32, Array, DType

WEIGHTS = Knob(
    "precision.weights",
    "same",
    ("same", "int8", "fp8", "int4"),
    "Store the weights of matmuls in fewer bits than they multiply in. It speeds up matmuls of few rows.",
)

_BLOCKS = (256, 128, 64, 32, 16)
_OWN_BLOCKS = {"int4": (32,), "int8": (128, 64, 32)}
_LEAST_COLUMNS = 8
_FP8_MAX = 448.0
_PIECE = 1 << 20
"""Elements that are quantized at a time."""
_UINT8 = np.dtype(np.uint8)


def pack_weights(graph: Graph, route: Route) -> Graph:
    """A table that is also a matmul's weight, as a tied embedding is, is gathered from the same codes."""
    made: dict[Node, Packed | None] = {}
    for node in filter(is_packable, graph.nodes):
        weight, annotation = node.args[1], graph.annotations.get(node)
        assert isinstance(weight, ir.Const)
        if weight not in made:
            codes = _codes(weight, "same" if annotation and annotation.precision else route[WEIGHTS])
            made[weight] = Packed(weight, codes, transposed=True) if codes else None
    if not any(made.values()):
        return graph

    def rule(node: Node, original: Node) -> Node | None:
        if isinstance(node, ir.Matmul) and (packed := made.get(original.args[1])) and is_packable(original):
            return ir.with_args(node, [node.args[0], packed])
        if isinstance(node, ir.Gather) and isinstance(table := node.args[0], ir.Const):
            for weight, packed in made.items():
                if packed and _is_transpose(table, weight):
                    return ir.with_args(node, [Packed(table, packed.codes, transposed=False), *node.args[1:]])
        return None

    return graph.rewrite(rule)


def is_packable(node: Node) -> bool:
    if not isinstance(node, ir.Matmul) or not isinstance(weight := node.args[1], ir.Const) or weight.rank != 2:
        return False
    depth, columns = map(typical, weight.shape)
    suits = weight.dtype in (FLOAT32, FLOAT16, BFLOAT16) and depth % run_length(4) == 0 and columns >= _LEAST_COLUMNS
    source = node.args[0]
    while isinstance(source, ir.VIEWS) and not slides(source):
        source = source.args[0]
    return suits and not slides(source)


def _is_transpose(table: ir.Const, weight: Node) -> bool:
    if table.shape != weight.shape[::-1] or isinstance(weight, Deferred) or not isinstance(weight, ir.Const):
        return False
    a, b = table.value, weight.value.T
    is_same = (a.ctypes.data, a.strides) == (b.ctypes.data, b.strides)
    return is_same or (np.array_equal(a[0], b[0]) and np.array_equal(a, b))


def _codes(weight: ir.Const, wanted: str) -> Codes | None:
    """The model's own codes, if they have blocks or as few bits as are `wanted`; otherwise new ones."""
    own = _own_codes(weight) if isinstance(weight, Deferred) else None
    if own and (wanted != "int4" or own.bits == 4):
        return own if wanted != "same" or own.bits == 4 or own.scales.shape[1] > 1 else None
    return None if wanted == "same" else _quantized(computed(weight).T, wanted)


class _Affine(NamedTuple):
    """`(codes - zeros) * scales`, each with the whole shape. Codes are uint8."""

    codes: Array
    zeros: Array
    scales: Array


def _own_codes(weight: Deferred) -> Codes | None:
    if (found := _affine(weight)) is None:
        return None
    codes, zeros, scales = (array.T for array in found)
    lowest = int(codes.min())
    for block in (block for block in (codes.shape[1], *_BLOCKS) if codes.shape[1] % block == 0):
        bits = 4 if codes.max() - lowest < 16 and block % run_length(4) == 0 else 8
        if _is_blocked(scales, block) and _is_blocked(zeros, block):
            shift = min(lowest, max(int(codes.max()) - 15, 0)) if bits == 4 else 0
            zeros = zeros[:, ::block].astype(FLOAT32) - shift
            shared = float(zeros.flat[0])
            zero = int(shared) if shared.is_integer() and (zeros == shared).all() else _narrowed(zeros, _UINT8)
            return Codes.of(codes - np.uint8(shift), _narrowed(scales[:, ::block], FLOAT16), zero, bits)
    return None


def _affine(node: Node) -> _Affine | None:
    """Follows a deferred weight's definition, and moves its scales and zero points as it moves the codes."""
    if not isinstance(node, Deferred):
        return None
    step, shape = node.definition, tuple(map(typical, node.shape))
    source = step.args[0]
    if is_map(step, "cast") and "int" in source.dtype.name:
        offset = 128 * source.dtype.name.startswith("int")
        codes = computed(source).astype(np.int8 if offset else _UINT8, copy=False).view(_UINT8) ^ np.uint8(offset)
        return _Affine(codes, np.broadcast_to(np.float32(offset), shape), np.broadcast_to(np.float32(1), shape))
    if isinstance(step, ir.Concat) or (isinstance(step, ir.VIEWS) and getattr(step, "fill", None) is None):
        parts = [part for part in map(_affine, step.args) if part]
        moved = (run_node(replace(step, dtype=each[0].dtype), each, {}) for each in zip(*parts, strict=True))
        return _Affine(*moved) if len(parts) == len(step.args) else None
    if not is_map(step, "cast", "sub", "mul") or (inner := _affine(source)) is None:
        return None
    if is_map(step, "cast"):
        return inner
    other = compact(computed(step.args[1])).astype(FLOAT32, copy=False)
    if is_map(step, "mul"):
        return inner._replace(scales=np.broadcast_to(compact(inner.scales) * other, shape))
    is_unscaled = (compact(inner.scales) == 1).all()
    return inner._replace(zeros=np.broadcast_to(compact(inner.zeros) + other, shape)) if is_unscaled else None


def _is_blocked(values: Array, block: int) -> bool:
    def holds(rows: Array) -> bool:
        return bool((rows.reshape(len(rows), -1, block) == rows[:, ::block, None]).all())

    return compact(values).shape[1] == 1 or (holds(values[:2]) and holds(values))


def _narrowed(values: Array, dtype: DType) -> Array:
    """In `dtype` if that holds them exactly."""
    with np.errstate(all="ignore"):
        narrow = values.astype(dtype, order="C")
    return narrow if (narrow == values).all() else np.ascontiguousarray(values)


def _quantized(matrix: Array, kind: str) -> Codes | None:
    """Rounds to the nearest code. None if a weight is not finite."""
    rows, depth = matrix.shape
    block = next(size for size in _OWN_BLOCKS.get(kind, (depth,)) if depth % size == 0)
    codes = np.empty((rows, depth), FLOAT8 if kind == "fp8" else _UINT8)
    scales, zeros = np.empty((rows, depth // block), FLOAT32), np.empty((rows, depth // block), _UINT8)
    step = max(_PIECE // depth, 1)

    def fill(start: int) -> bool:
        part = slice(start, start + step)
        x = matrix[part].astype(FLOAT32, order="C").reshape(-1, depth // block, block)
        if not np.isfinite(x).all():
            return False
        if kind == "int4":  # the range includes zero, which therefore has a code
            low, high = x.min(2, keepdims=True, initial=0), x.max(2, keepdims=True, initial=0)
            scale = _scale(high / 15 - low / 15)
            zero = np.rint(-low / scale).clip(0, 15)
            x, zeros[part] = (np.rint(x / scale) + zero).clip(0, 15), zero[..., 0]
        else:
            scale = _scale(np.abs(x).max(2, keepdims=True) / (_FP8_MAX if kind == "fp8" else 127))
            x = (x / scale).clip(-_FP8_MAX, _FP8_MAX) if kind == "fp8" else np.rint(x / scale).clip(-128, 127) + 128
        codes[part], scales[part] = x.reshape(-1, depth), scale[..., 0]
        return True

    with ThreadPoolExecutor() as threads:
        if not all(threads.map(fill, range(0, rows, step))):
            return None
    zero_of: dict[str, Array | int] = {"int4": zeros, "int8": 128, "fp8": 0}
    return Codes.of(codes, _narrowed(scales, FLOAT16), zero_of[kind], 4 if kind == "int4" else 8)


def _scale(step: Array) -> Array:
    """Rounded to float16 wherever that loses under a percent, so that scales usually take two bytes."""
    with np.errstate(over="ignore"):
        half = step.astype(FLOAT16).astype(FLOAT32)
    return np.where(step > 0, np.where(np.abs(half - step) <= step / 100, half, step), np.float32(1))
