"""Notices a run that leaves static int8's calibrated ranges, and computes it in float32 instead."""

from __future__ import annotations

import logging
import math
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import onnx
from onnx import TensorProto, helper

from hotroute.core.tensors import Array, Feed
from hotroute.cpu.calibrate import LARGER, Seen
from hotroute.cpu.clipping import LAST_CODE, PREFIX, Result
from hotroute.model import Model
from hotroute.model.ort.proof import Runs
from hotroute.model.quantization.statistics import SmallestItem

_FAR = 3
"""A value that is this many times its range's peak is clipped too far. ResNet-50 reaches 2.3 on ordinary photos."""
_SMALLER = 3
"""How far below the samples' smallest item a run may go."""
_CLIPPED, _MORE_CLIPPED, _STRAYS = 0.01, 4, 2
"""An item may have this share of its values clipped, this multiple of the samples' share, and so many more."""
_REDUCTIONS = ("ReduceMin", "ReduceMax", "ReduceSum")
"""Only the sum is sure to show a NaN."""

_log = logging.getLogger("hotroute")


@dataclass(frozen=True)
class Watch(ABC):
    """A tensor of the quantized model, with its range and what the samples showed."""

    tensor: str
    low: float
    high: float
    seen: Seen

    @abstractmethod
    def probes(self) -> Iterator[tuple[onnx.NodeProto, int]]:
        """The nodes whose outputs it reads, each with that output's type."""

    @abstractmethod
    def complaint(self, run: Feed) -> str | None: ...

    def _limits(self, near_samples: bool) -> tuple[float, float]:
        margin, step = (_FAR - 1) * max(-self.low, self.high), (self.high - self.low) / LAST_CODE
        low, high = self.low - margin, self.high + margin
        if near_samples:
            low, high = max(low, LARGER * self.seen.low), min(high, LARGER * self.seen.high)
        return low - step, high + step

    def _excess(self, extremes: Sequence[float], limits: tuple[float, float]) -> str | None:
        if not (far := [value for value in extremes if not limits[0] <= value <= limits[1]]):
            return None
        return f"{self.tensor!r} reaches {far[0]:.3g}, and the samples gave {self.seen.low:.3g} to {self.seen.high:.3g}"


class FloatWatch(Watch):
    """Of a float tensor that a layer reads."""

    def probes(self) -> Iterator[tuple[onnx.NodeProto, int]]:
        for kind in _REDUCTIONS:
            yield helper.make_node(kind, [self.tensor], [self._output(kind)], keepdims=0), TensorProto.FLOAT

    def complaint(self, run: Feed) -> str | None:
        low, high, total = (float(run[self._output(kind)]) for kind in _REDUCTIONS)
        if math.isnan(total):
            return f"{self.tensor!r} holds NaN"
        return self._excess((min(low, 0), max(high, 0)), self._limits(near_samples=True))

    def _output(self, kind: str) -> str:
        return f"{PREFIX}{kind}/{self.tensor}"


@dataclass(frozen=True)
class ResultWatch(Watch):
    """Of a tensor that exists only as int8."""

    result: Result
    is_final: bool

    def probes(self) -> Iterator[tuple[onnx.NodeProto, int]]:
        return ((each.node, TensorProto.UINT8) for each in (self.result.coded, *self.result.operands))

    def complaint(self, run: Feed) -> str | None:
        codes, limits = run[self.result.coded.output], self._limits(self.is_final)
        if self.low == self.high:
            return f"much of {self.tensor!r} is clipped" if codes.any() else None
        counts = np.zeros(len(codes), np.int64)
        allowed = (_CLIPPED + _MORE_CLIPPED * self.seen.clipped) * math.prod(codes.shape[1:]) + _STRAYS
        for code, end, bound in self._open_ends:
            if (places := self.result.coded.places_of(code, run)) is None:
                continue
            if end and (counts := counts + np.bincount(places[0], minlength=len(codes))).max() > allowed:
                return f"much of {self.tensor!r} is clipped"
            may_be_far = not limits[0] <= bound <= limits[1]
            if may_be_far and (excess := self._excess(self.result.extremes(places, run), limits)):
                return excess
        return None

    @cached_property
    def _open_ends(self) -> list[tuple[int, float, float]]:
        """Those of the range's ends that a value can pass: the code, the end, and the farthest that it can go."""
        ends = (
            (0, self.low, min(self.result.floor, self.low)),
            (LAST_CODE, self.high, max(self.result.ceiling, self.high)),
        )
        return [(code, end, bound) for code, end, bound in ends if abs(bound - end) > self.result.coded.scale]


def watched(model: Model, watches: Sequence[Watch]) -> Model:
    """`model` with more outputs after its own, from which `RangeGuard` judges a run."""
    proto = onnx.ModelProto()
    proto.CopyFrom(model.proto)
    probes = {node.output[0]: (node, kind) for watch in watches for node, kind in watch.probes()}
    for name, (node, kind) in probes.items():
        proto.graph.node.append(node)
        proto.graph.output.append(helper.make_tensor_value_info(name, kind, None))
    return Model(proto, model.weights)


class RangeGuard:
    """Runs a `watched` model. `open_wide` gives the float32 one, and is called with the first feed that needs it."""

    def __init__(
        self,
        narrow: Runs,
        watches: Sequence[Watch],
        smallest: Mapping[str, float],
        open_wide: Callable[[Feed], Runs],
    ) -> None:
        self._narrow, self._watches, self._smallest, self._open_wide = narrow, watches, smallest, open_wide
        self._wide: Runs | None = None
        self._lock = threading.Lock()

    def run(self, arrays: Feed) -> dict[str, Array]:
        if (complaint := next(self._input_complaints(arrays), None)) is None:
            results = self._narrow.run(arrays)
            if (complaint := next(filter(None, (watch.complaint(results) for watch in self._watches)), None)) is None:
                return {name: array for name, array in results.items() if not name.startswith(PREFIX)}
        with self._lock:
            if self._wide is None:
                _log.warning(
                    "Inputs outside int8's calibration are computed in float32, which is slower: %s. "
                    "Build with samples like them to keep int8's speed.",
                    complaint,
                )
                self._wide = self._open_wide(arrays)
        return self._wide.run(arrays)

    def _input_complaints(self, arrays: Feed) -> Iterator[str]:
        """A fixed step is too coarse for an input that is much smaller than the samples."""
        for name, calibrated in self._smallest.items():
            found = SmallestItem()
            found.add(arrays[name])
            if found.magnitude * _SMALLER < calibrated:
                yield f"an item of {name!r} is {calibrated / found.magnitude:.3g} times smaller than any sample's"
