"""Writes conditions on its inputs' sizes into an ONNX model, so that a run which breaks one fails."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import reduce
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from hotroute.core.errors import Unsupported
from hotroute.model.editing import rename
from hotroute.torch.assumptions import Expression, Place

_FOLDS = {"Add": "Add", "Mul": "Mul", "Max": "Max", "Min": "Min", "FloatTrueDiv": "Div", "IntTrueDiv": "Div"}
_COMPARISONS = {"==": "Equal", "<": "Less", "<=": "LessOrEqual", ">": "Greater", ">=": "GreaterOrEqual"}
_ROUNDINGS = {"FloorToInt": "Floor", "CeilToInt": "Ceil", "TruncToInt": "Identity"}


def write_guards(path: Path, conditions: Sequence[Expression], symbols: Mapping[Place, Expression]) -> None:
    """Each reads a zero from a table that is empty unless it holds. The first result is reshaped by those zeros.

    That is all arithmetic on sizes, which a GPU engine does on the host.
    """
    if not conditions:
        return
    model = onnx.load(path, load_external_data=False)
    writer, result = _Writer(model.graph, symbols), model.graph.output[0].name
    rename(model.graph, {result: (unguarded := f"{result}/unguarded")})
    model.graph.output[0].name = result
    shape = writer.emit("Shape", unguarded)
    for condition in conditions:
        try:
            length = writer.emit("Cast", writer.truth(condition), to=TensorProto.INT64)
        except NotImplementedError:
            raise Unsupported(f"its export suits only {condition}, which has no ONNX form") from None
        zero = writer.emit("Gather", writer.emit("Expand", writer.constant(0), length), writer.constant(0))
        model.graph.node[-1].name = f"the module was exported for {condition}"
        shape = writer.emit("Add", shape, zero)
    model.graph.node.append(helper.make_node("Reshape", [unguarded, shape], [result], allowzero=1))
    onnx.save(model, path)


class _Writer:
    """Each number is a vector of one int64 or float64."""

    def __init__(self, graph: onnx.GraphProto, symbols: Mapping[Place, Expression]) -> None:
        self._graph, self._places = graph, {symbol: place for place, symbol in symbols.items()}

    def emit(self, op: str, *inputs: str, **attributes: Any) -> str:
        name = f"guard/{len(self._graph.node)}"
        self._graph.node.append(helper.make_node(op, inputs, [name], name, **attributes))
        return name

    def constant(self, value: float, whole: bool = True) -> str:
        return self.emit("Constant", value=numpy_helper.from_array(np.array([value], np.int64 if whole else float)))

    def truth(self, x: Expression) -> str:
        kind = type(x).__name__
        if kind in ("And", "Or"):
            return self._fold(kind, list(map(self.truth, x.args)))
        if kind == "Not" or getattr(x, "rel_op", None) == "!=":
            return self.emit("Not", self.truth(~x))
        if not x.is_Relational:
            raise NotImplementedError
        whole = all(side.is_integer for side in x.args)
        return self.emit(_COMPARISONS[x.rel_op], *(self._number(side, whole) for side in x.args))

    def _number(self, x: Expression, whole: bool) -> str:
        kind = type(x).__name__
        if x.is_Number:
            return self.constant(int(x) if whole else float(x), whole)
        if x.is_integer and not whole:
            return self.emit("Cast", self._number(x, True), to=TensorProto.DOUBLE)
        if x.is_Symbol:
            number, axis = self._places[x]
            return self.emit("Shape", self._graph.input[number].name, start=axis, end=axis + 1)
        if kind in _FOLDS:
            return self._fold(_FOLDS[kind], [self._number(each, whole) for each in x.args])
        if kind in ("Pow", "PowByNatural") and x.args[1].is_Integer and x.args[1] > 0:
            return self._fold("Mul", [self._number(x.args[0], whole)] * int(x.args[1]))
        if kind == "ToFloat":
            return self._number(x.args[0], False)
        if kind in _ROUNDINGS:
            return self.emit("Cast", self.emit(_ROUNDINGS[kind], self._number(x.args[0], False)), to=TensorProto.INT64)
        if kind in ("Mod", "PythonMod", "FloorDiv", "CleanDiv") and whole and x.args[1].is_nonnegative:
            a, b = (self._number(each, True) for each in x.args)
            b = self.emit("Max", b, self.constant(1))  # Where it is zero, another condition fails.
            rest = self.emit("Mod", a, b)
            return rest if kind.endswith("Mod") else self.emit("Div", self.emit("Sub", a, rest), b)
        raise NotImplementedError

    def _fold(self, op: str, operands: Sequence[str]) -> str:
        return reduce(lambda a, b: self.emit(op, a, b), operands)
