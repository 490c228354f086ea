"""Products, attention, reductions and indexing whose stock translation lets in values that PyTorch leaves out."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from onnxscript.function_libs.torch_lib.ops import core, nn, special

from hotroute.torch import refusals
from hotroute.torch.translations.table import BOOL, INT64, Table, Value, any_of, cast, constant, op

TABLE = Table()


def _ignoring_addend(stock: Callable[..., Value]) -> Callable[..., Value]:
    """With `beta=0` the addend is not read, so it may hold NaN."""

    def translation(addend: Value, a: Value, b: Value, beta: float = 1, alpha: float = 1) -> Value:
        if beta == 0:
            addend = op.Expand(constant(0, addend.dtype), op.Shape(addend))
        return stock(addend, a, b, beta=beta, alpha=alpha)

    return translation


for _name in ("addmm", "addmv", "addbmm", "baddbmm"):
    TABLE.translates(_name)(_ignoring_addend(getattr(core, f"aten_{_name}")))


@TABLE.translates("scaled_dot_product_attention")
def attention(
    query: Value,
    key: Value,
    value: Value,
    attn_mask: Value | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Value:
    """A query whose mask hides every key gives zeros, and any other keeps its NaN."""
    dtype, seen = query.dtype, None
    if isinstance(scale, float | int) and scale < 0:  # The stock translation takes its square root.
        query, scale = _described(-query, query), -scale
    if attn_mask is not None:
        is_boolean = attn_mask.dtype == BOOL
        visible = attn_mask if is_boolean else op.Not(op.Equal(attn_mask, constant(-math.inf, attn_mask.dtype)))
        seen = any_of(visible, [-1], keepdims=True)
        if is_boolean:
            attn_mask = op.Where(visible, constant(0, dtype), constant(dtype.min, dtype))
            attn_mask.dtype = dtype
    result = nn.aten_scaled_dot_product_attention(query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa)
    return result if seen is None else op.Where(seen, result, constant(0, dtype))


def _widened(x: Value, dtype: Any) -> Value:
    """The stock translations cast the result to `dtype`, where PyTorch casts the input."""
    if dtype in (-1, None, x.dtype):
        return x
    wide = op.Cast(x, to=dtype)
    wide.shape = x.shape
    return wide


@TABLE.translates("softmax.int", "special_softmax")
def softmax(x: Value, dim: int, dtype: Any = -1) -> Value:
    return core.aten_softmax(_widened(x, dtype), dim)


@TABLE.translates("log_softmax.int", "special_log_softmax")
def log_softmax(x: Value, dim: int, dtype: Any = -1) -> Value:
    return special.aten_special_log_softmax(_widened(x, dtype), dim)


@TABLE.translates("mean.dim")
def mean(x: Value, dim: Sequence[int] | None, keepdim: bool = False, dtype: Any = -1) -> Value:
    return op.ReduceMean(_widened(x, dtype), list(dim) if dim and len(x.shape) else None, keepdims=keepdim)


@TABLE.translates("diagonal", "diagonal_copy")
def diagonal(x: Value, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Value:
    """The stock translation multiplies by a mask, so an infinity off the diagonal becomes a NaN on it."""
    rank = len(x.shape)
    pair = [dim1 % rank, dim2 % rank]
    matrices = op.Transpose(x, perm=[axis for axis in range(rank) if axis not in pair] + pair)
    rows, columns = (op.Squeeze(op.Shape(x, start=axis, end=axis + 1)) for axis in pair)
    row, column, one = constant(max(-offset, 0), INT64), constant(max(offset, 0), INT64), constant(1, INT64)
    steps = op.Range(constant(0, INT64), op.Min(rows - row, columns - column), one)
    flat = op.Reshape(matrices, [0] * (rank - 2) + [-1])
    return op.Gather(flat, (steps + row) * columns + steps + column, axis=-1)


@TABLE.translates("copy")
def copy(target: Value, source: Value, non_blocking: bool = False) -> Value:
    """The stock translation does not broadcast."""
    return op.Expand(cast(source, target.dtype), op.Shape(target))


@TABLE.translates("scatter_reduce.two")
def scatter_reduce(x: Value, dim: int, index: Value, source: Value, reduce: str, include_self: bool = True) -> Value:
    """The stock translation starts an extreme from the largest finite number."""
    if not include_self and reduce in ("amax", "amin") and x.dtype.is_floating_point() and len(x.shape):
        start = op.Expand(constant(-math.inf if reduce == "amax" else math.inf, x.dtype), op.Shape(index))
        x, include_self = _described(op.ScatterElements(x, index, start, axis=dim), x), True
    return core.aten_scatter_reduce(x, dim, index, source, reduce, include_self)


def provided(x: Value, condition: Value, claim: str) -> Value:
    """Multiplies by a one that is read from a table, or from past its end. An engine's error names that node."""
    one = op.Gather(op.Constant(value_ints=[1, 0]), op.Where(condition, constant(0, INT64), constant(2, INT64)))
    one.producer().name = f"assert: {claim}"
    return (op.And if x.dtype == BOOL else op.Mul)(x, op.Cast(one, to=x.dtype))


TABLE[refusals.PROVIDED] = provided


def _described(value: Value, like: Value) -> Value:
    """A stock translation reads its inputs' types and shapes."""
    value.dtype, value.shape = like.dtype, like.shape
    return value
