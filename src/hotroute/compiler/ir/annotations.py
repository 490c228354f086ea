"""What is known or asked of single nodes, beside what they compute."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from hotroute.core.tensors import Array

WIDEST_FIRST = ("fp32", "tf32", "fp16", "bf16", "fp8", "int8")


@dataclass(frozen=True)
class Channels:
    """What sample inputs showed of each channel of a layer's input. Plans store it, so its fields are a format."""

    values: bytes = field(repr=False)
    """Little-endian float32: all the means, then the standard deviations, the least values and the greatest."""
    of_image: bool = False
    """The layer is a convolution, and this is of the whole image under its windows."""
    common: bytes = field(default=b"", repr=False)
    """For each channel in turn, its correlation with each of some common factors, as int8 in 127ths."""

    @staticmethod
    def of(mean: Array, deviation: Array, low: Array, high: Array, of_image: bool, loadings: Array | None) -> Channels:
        common = b"" if loadings is None else np.rint(127 * loadings).astype(np.int8).tobytes()
        return Channels(np.array([mean, deviation, low, high], "<f4").tobytes(), of_image, common)

    @property
    def table(self) -> Array:
        """`[4, channels]`, in the order of `values`."""
        return np.frombuffer(self.values, "<f4").reshape(4, -1)

    @property
    def loadings(self) -> Array:
        """`[channels, factors]`, of which there may be none."""
        return np.frombuffer(self.common, np.int8).reshape(self.count, -1) / 127

    @property
    def count(self) -> int:
        return len(self.values) // 16


@dataclass(frozen=True)
class Annotation:
    precision: str | None = None
    """Of the operation, in place of the route's."""
    clip: float = 0.0
    """For an 8-bit matmul: the magnitude of its input that the format's largest value stands for."""
    limit: float = 0.0
    """If set, that matmul's input is so far outside its calibration beyond this magnitude that the run must fail."""
    seen: Literal["fits", "exceeds"] | None = None
    """Whether the value lay in float16's range on sample inputs."""
    assumed: bool = False
    """The value may be rounded to float16, though neither its bounds nor samples show that it fits."""
    wide: str = ""
    """Why the value is not rounded. This is for people, and decides nothing."""
    channels: Channels | None = None
    """Of an 8-bit matmul's input. Without them, that gets one scale."""

    @property
    def of_operation(self) -> Annotation:
        return Annotation(self.precision, self.clip, self.limit, channels=self.channels)

    @property
    def of_value(self) -> Annotation:
        return Annotation(seen=self.seen, assumed=self.assumed, wide=self.wide)

    def __or__(self, other: Annotation) -> Annotation:
        """For a node that stands for two: the wider precision, the larger clip and the worse measurement."""
        precision = min(filter(None, (self.precision, other.precision)), key=WIDEST_FIRST.index, default=None)
        seen = "exceeds" if other.seen == "exceeds" else self.seen or other.seen
        clip, limit = max(self.clip, other.clip), max(self.limit, other.limit)
        assumed, wide = self.assumed or other.assumed, self.wide or other.wide
        return Annotation(precision, clip, limit, seen, assumed, wide, self.channels or other.channels)

    def __bool__(self) -> bool:
        return any(vars(self).values())

    def __str__(self) -> str:
        return ", ".join(name if value is True else f"{name}: {value}" for name, value in vars(self).items() if value)
