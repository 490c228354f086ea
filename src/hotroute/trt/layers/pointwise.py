"""Layers that work on each element."""

import math
from dataclasses import dataclass

import numpy as np

from hotroute.core.errors import Error
from hotroute.core.tensors import FLOAT32, Array, DType, is_float
from hotroute.trt.enums import ActivationType, ElementWiseOperation, UnaryOperation
from hotroute.trt.graph import ILayer, ITensor
from hotroute.trt.values import DataType, as_float, numpy_type
from hotroute.trt.writer import Writer

_BINARY = {"SUM": "Add", "PROD": "Mul"}
_UNARY = {"RECIP": "Reciprocal", "ISINF": "IsInf", "ISNAN": "IsNaN"}
"""The operations whose ONNX name is not their own."""


def unified(w: Writer, *tensors: ITensor) -> tuple[list[str], DType]:
    """The tensors in one type, and that type. Only floats of different widths are converted."""
    dtypes = {tensor._dtype for tensor in tensors}
    if len(dtypes) > 1 and not all(map(is_float, dtypes)):
        raise Error(f"its inputs have the types {' and '.join(sorted(map(str, dtypes)))}; use network.add_cast")
    dtype = dtypes.pop() if len(dtypes) == 1 else FLOAT32
    return [w.cast(tensor._key, tensor._dtype, dtype) for tensor in tensors], dtype


@dataclass(eq=False)
class IElementWiseLayer(ILayer):
    op: ElementWiseOperation

    def _write(self, w: Writer, *inputs: ITensor) -> str:
        (a, b), dtype = unified(w, *inputs)
        if (op := ElementWiseOperation.of(self.op)) != ElementWiseOperation.FLOOR_DIV:
            return w.op(_BINARY.get(op.name, op.name.title()), a, b)
        if is_float(dtype):
            return w.op("Floor", w.op("Div", a, b))
        return w.op("Div", w.op("Sub", a, w.op("Mod", a, b)), b)  # Div truncates, and Mod has the divisor's sign.


@dataclass(eq=False)
class IUnaryLayer(ILayer):
    op: UnaryOperation

    def _write(self, w: Writer, x: ITensor) -> str:
        name = UnaryOperation.of(self.op).name
        return w.op(_UNARY.get(name, name.title()), x._key)


@dataclass(eq=False)
class IActivationLayer(ILayer):
    """An activation that reads `alpha` or `beta` needs it to be set."""

    type: ActivationType
    alpha: float | None = None
    beta: float | None = None

    def _write(self, w: Writer, tensor: ITensor) -> str:
        x = tensor._key

        def number(value: float) -> str:
            return w.constant(value, tensor._dtype)

        def times(value: str, factor: float) -> str:
            return w.op("Mul", value, number(factor))

        def gated(gate: str) -> str:
            return times(w.op("Mul", x, w.op("Add", gate, number(1))), 0.5)

        match kind := ActivationType.of(self.type):
            case ActivationType.LEAKY_RELU | ActivationType.ELU | ActivationType.THRESHOLDED_RELU:
                return w.op(kind.name.title().replace("_", ""), x, alpha=self._given("alpha"))
            case ActivationType.SELU:
                return w.op("Selu", x, alpha=self._given("alpha"), gamma=self._given("beta"))
            case ActivationType.HARD_SIGMOID:
                return w.op("HardSigmoid", x, alpha=self._given("alpha"), beta=self._given("beta"))
            case ActivationType.CLIP:
                bounds = (_bound(self._given(parameter), tensor._dtype) for parameter in ("alpha", "beta"))
                return w.op("Clip", x, *(w.constant(bound, tensor._dtype) for bound in bounds))
            case ActivationType.SOFTPLUS | ActivationType.SCALED_TANH:
                curve = "Softplus" if kind == ActivationType.SOFTPLUS else "Tanh"
                return times(w.op(curve, times(x, self._given("beta"))), self._given("alpha"))
            case ActivationType.GELU_ERF:
                return gated(w.op("Erf", w.op("Div", x, number(math.sqrt(2)))))
            case ActivationType.GELU_TANH:
                inner = w.op("Add", x, times(w.op("Pow", x, number(3)), 0.044715))
                return gated(w.op("Tanh", times(inner, math.sqrt(2 / math.pi))))
            case _:
                return w.op(kind.name.title(), x)

    def _given(self, parameter: str) -> float:
        if (value := getattr(self, parameter)) is None:
            raise Error(f"{self.type} reads {parameter}; set layer.{parameter}")
        return as_float(value, parameter)


@dataclass(eq=False)
class ICastLayer(ILayer):
    to_type: DataType

    def _write(self, w: Writer, x: ITensor) -> str:
        return w.cast(x._key, x._dtype, numpy_type(self.to_type))


class IIdentityLayer(ILayer):
    def _write(self, w: Writer, x: ITensor) -> str:
        return x._key


def _bound(value: float, dtype: DType) -> Array:
    """A script leaves one side of a clip open with a number that the type cannot hold."""
    if dtype.kind in "iu" and not math.isnan(value):
        value = min(max(value, np.iinfo(dtype).min), np.iinfo(dtype).max)
    with np.errstate(over="ignore"):
        return np.array(value).astype(dtype)
