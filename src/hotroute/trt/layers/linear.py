"""Matrix products, convolution and pooling."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from hotroute.core.errors import Error
from hotroute.core.tensors import Array
from hotroute.trt.enums import MatrixOperation, PaddingMode, PoolingType
from hotroute.trt.graph import ILayer, ITensor
from hotroute.trt.layers.pointwise import unified
from hotroute.trt.surface import NotOffered
from hotroute.trt.values import Dims, Weights, as_integer
from hotroute.trt.writer import Writer


@dataclass(eq=False)
class IMatrixMultiplyLayer(ILayer):
    op0: MatrixOperation
    op1: MatrixOperation

    def _write(self, w: Writer, *inputs: ITensor) -> str:
        operands, dropped = unified(w, *inputs)[0], []
        for side, (tensor, op, axis) in enumerate(zip(inputs, (self.op0, self.op1), (-2, -1), strict=True)):
            rank = tensor._rank
            if rank < (1 if MatrixOperation.of(op) == MatrixOperation.VECTOR else 2):
                raise Error(f"{tensor.name!r} has the shape {tensor.shape}, too few axes for {op}")
            if op == MatrixOperation.TRANSPOSE:
                operands[side] = w.op("Transpose", operands[side], perm=[*range(rank - 2), rank - 1, rank - 2])
            elif op == MatrixOperation.VECTOR:
                operands[side] = w.op("Unsqueeze", operands[side], w.integers([axis]))
                dropped.append(axis)
        product = w.op("MatMul", *operands)
        return w.op("Squeeze", product, w.integers(dropped)) if dropped else product


class _WindowLayer(ILayer):
    stride_nd: Sequence[int]
    pre_padding: Sequence[int]
    post_padding: Sequence[int]
    padding_mode: PaddingMode

    def __init__(self, axes: int) -> None:
        self.stride_nd, self.padding_nd = Dims([1] * axes), Dims([0] * axes)
        self.padding_mode = PaddingMode.EXPLICIT_ROUND_DOWN

    @property
    def padding_nd(self) -> Dims:
        """Setting it sets the padding on both sides."""
        return Dims(self.pre_padding)

    @padding_nd.setter
    def padding_nd(self, padding: Iterable[int]) -> None:
        self.pre_padding = self.post_padding = Dims(padding)

    def _window(self, x: ITensor, size: Dims, dilation: Dims) -> dict[str, Any]:
        """The attributes that ONNX's Conv and pools share."""
        if x._rank != len(size) + 2:
            raise Error(f"a window of {size} needs a batch, channels and {len(size)} more axes, not {x.shape}")
        if min((*size, *Dims(self.stride_nd)), default=0) < 1:
            raise Error(f"its window {size} and stride {self.stride_nd} must be positive")
        for setting, values in (("stride_nd", Dims(self.stride_nd)), ("dilation_nd", dilation)):
            if len(values) != len(size):
                raise Error(f"its {setting} {values} needs one value for each axis of the window {size}")
        attributes = {"kernel_shape": size, "strides": Dims(self.stride_nd)}
        if PaddingMode.of(self.padding_mode) in (PaddingMode.SAME_UPPER, PaddingMode.SAME_LOWER):
            spans = [1 + step * (taps - 1) for taps, step in zip(size, dilation, strict=True)]
            return attributes | self._same(x.shape[2:], spans)
        return attributes | {"pads": Dims(self.pre_padding) + Dims(self.post_padding)}

    def _same(self, lengths: Sequence[int], spans: Sequence[int]) -> dict[str, Any]:
        """As numbers where it can be: ONNX Runtime's own SAME takes no dilation, and crops under a long stride."""
        totals = []
        for length, span, stride in zip(lengths, spans, self.stride_nd, strict=True):
            if length < 0 and span > 1 and stride > 1:
                return {"auto_pad": self.padding_mode.name}
            totals.append(max(span - 1 - (length - 1) % stride, 0))
        less, more = [total // 2 for total in totals], [total - total // 2 for total in totals]
        return {"pads": less + more if self.padding_mode == PaddingMode.SAME_UPPER else more + less}


class IConvolutionLayer(_WindowLayer):
    num_output_maps: int
    kernel_size_nd: Sequence[int]
    kernel: Weights | Array
    bias: Weights | Array
    dilation_nd: Sequence[int]
    num_groups: int

    def __init__(self, num_output_maps: int, kernel_size: Dims, kernel: Weights, bias: Weights) -> None:
        super().__init__(len(kernel_size))
        self.num_output_maps, self.kernel_size_nd, self.kernel, self.bias = num_output_maps, kernel_size, kernel, bias
        self.dilation_nd, self.num_groups = Dims([1] * len(kernel_size)), 1

    def _write(self, w: Writer, x: ITensor) -> str:
        if self.padding_mode == PaddingMode.EXPLICIT_ROUND_UP:
            raise NotOffered(f"{self.padding_mode} for a convolution")
        size, dilation = Dims(self.kernel_size_nd), Dims(self.dilation_nd)
        maps, groups = as_integer(self.num_output_maps, "num_output_maps"), as_integer(self.num_groups, "num_groups")
        attributes = self._window(x, size, dilation) | {"dilations": dilation, "group": groups}
        kernel, bias, channels = Weights(self.kernel), Weights(self.bias), x.shape[1]
        if min(channels, maps, groups) < 1 or channels % groups or maps % groups:
            raise Error(f"{channels} input and {maps} output channels do not divide into {groups} groups")
        shape = (maps, channels // groups, *size)
        if kernel.size != math.prod(shape) or bias.size not in (0, maps):
            raise Error(
                f"it needs {math.prod(shape)} kernel weights, for the shape {shape}, and {maps} biases or none; "
                f"it has {kernel.size} and {bias.size}"
            )
        arrays = [kernel.numpy().reshape(shape), *([bias.numpy()] if bias.size else [])]
        return w.op("Conv", x._key, *(w.constant(array, x._dtype) for array in arrays), **attributes)


class IPoolingLayer(_WindowLayer):
    type: PoolingType
    window_size_nd: Sequence[int]
    average_count_excludes_padding: bool

    def __init__(self, type: PoolingType, window_size: Dims) -> None:
        super().__init__(len(window_size))
        self.type, self.window_size_nd, self.average_count_excludes_padding = type, window_size, True

    def _write(self, w: Writer, x: ITensor) -> str:
        size = Dims(self.window_size_nd)
        attributes = self._window(x, size, Dims([1] * len(size)))
        if self.padding_mode == PaddingMode.EXPLICIT_ROUND_UP:
            self._check_last_windows(x, size)
        attributes["ceil_mode"] = int(self.padding_mode == PaddingMode.EXPLICIT_ROUND_UP)
        if PoolingType.of(self.type) == PoolingType.MAX:
            return w.op("MaxPool", x._key, **attributes)
        return w.op("AveragePool", x._key, count_include_pad=int(not self.average_count_excludes_padding), **attributes)

    def _check_last_windows(self, x: ITensor, size: Dims) -> None:
        """TensorRT's formula counts a window that starts past the input, and ONNX leaves it out."""
        settings = zip(x.shape[2:], size, self.stride_nd, self.pre_padding, self.post_padding, strict=False)
        for axis, (length, window, stride, before, after) in enumerate(settings, 2):
            start = -(-(length + before + after - window) // stride) * stride
            if length >= 0 and start >= before + length:
                raise Error(
                    f"rounding up adds a window that lies wholly past axis {axis} of {x.shape}; "
                    "use EXPLICIT_ROUND_DOWN, or less padding"
                )
