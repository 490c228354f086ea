"""Layers that reduce over axes, which a bit mask selects."""

from dataclasses import dataclass
from numbers import Integral

from hotroute.core.errors import Error
from hotroute.core.tensors import FLOAT32
from hotroute.trt.enums import ReduceOperation
from hotroute.trt.graph import ILayer, ITensor
from hotroute.trt.values import as_float, as_integer
from hotroute.trt.writer import Writer


@dataclass(eq=False)
class IReduceLayer(ILayer):
    op: ReduceOperation
    axes: int
    keep_dims: bool

    def _write(self, w: Writer, x: ITensor) -> str:
        name = "Mean" if ReduceOperation.of(self.op) == ReduceOperation.AVG else self.op.name.title()
        return w.reduce(f"Reduce{name}", x._key, _selected(self.axes, x), self.keep_dims)


@dataclass(eq=False)
class ISoftMaxLayer(ILayer):
    axes: int

    def _write(self, w: Writer, x: ITensor) -> str:
        axis, *more = _selected(self.axes, x)
        if more:
            raise Error(f"its mask {self.axes:#b} selects several axes; use 1 << axis")
        return w.op("Softmax", x._key, axis=axis)


@dataclass(eq=False)
class INormalizationLayer(ILayer):
    """Computes in float32. With groups, the scale and bias may hold a value for each group or for each channel."""

    axes: int
    epsilon: float = 1e-5
    num_groups: int = 1

    def _write(self, w: Writer, *inputs: ITensor) -> str:
        x, axes = inputs[0], _selected(self.axes, inputs[0])
        value, scale, bias = (w.cast(tensor._key, tensor._dtype, FLOAT32) for tensor in inputs)
        if (groups := as_integer(self.num_groups, "num_groups")) == 1:
            result = _affine(w, self._normalized(w, value, axes), scale, bias)
        else:
            if [axis for axis in axes if axis != 1] != list(range(2, x._rank)) or groups < 1 or x.shape[1] % groups:
                raise Error(f"{groups} groups must divide the channels of {x.shape}, and its axes be all after those")
            result = self._normalized(w, w.op("Reshape", value, w.integers([0, groups, -1])), [2])
            if inputs[1].shape[1:2] == (groups,):
                scale, bias = (w.op("Reshape", term, w.integers([groups, 1])) for term in (scale, bias))
                result = w.op("Reshape", _affine(w, result, scale, bias), w.op("Shape", value))
            else:
                result = _affine(w, w.op("Reshape", result, w.op("Shape", value)), scale, bias)
        return w.cast(result, FLOAT32, x._dtype)

    def _normalized(self, w: Writer, x: str, axes: list[int]) -> str:
        centred = w.op("Sub", x, w.reduce("ReduceMean", x, axes, keep=True))
        variance = w.reduce("ReduceMean", w.op("Mul", centred, centred), axes, keep=True)
        epsilon = w.constant(as_float(self.epsilon, "epsilon"), FLOAT32)
        return w.op("Div", centred, w.op("Sqrt", w.op("Add", variance, epsilon)))


def _affine(w: Writer, x: str, scale: str, bias: str) -> str:
    return w.op("Add", w.op("Mul", x, scale), bias)


def _selected(mask: int, x: ITensor) -> list[int]:
    if not isinstance(mask, Integral) or not 0 < mask < 1 << x._rank:
        raise Error(f"its axes must be a bit mask over the {x._rank} axes of {x.shape}, such as 1 << 0, not {mask!r}")
    return [axis for axis in range(x._rank) if mask >> axis & 1]
