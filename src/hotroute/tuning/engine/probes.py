"""Inputs beyond the samples, made from them: the ends of each profile, and values far outside the samples' range."""

import math
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from hotroute.core.errors import Error
from hotroute.core.feeds import symbol_of
from hotroute.core.sizes import Dim, Symbol
from hotroute.core.tensors import Array, Feed, TensorSpec, is_float
from hotroute.model.profiles import Signature

Sizes = Mapping[str, int]
"""The value of each symbol."""

AMPLIFICATION = 4

_UNBOUNDED = 2**31 - 1
_LONG, _LONGER = 512, 4096
"""Past the whole numbers that bfloat16 and float16 hold. An open axis goes to the first, and if cheap further."""
_LONGER_SECONDS = 2.0
_CORNER_SECONDS = 0.5
_MOST_ELEMENTS = 2**25


@dataclass(frozen=True)
class Probe:
    description: str
    """As in "the route fails on ..."."""
    feed: Feed
    reference: Feed
    amplified: Collection[str] = ()
    """The inputs whose values are scaled beyond the samples'. An engine may refuse those, but not get them wrong."""
    quiet: bool = False
    """Whether they are scaled down."""


@dataclass(frozen=True)
class Run:
    """A feed, its reference outputs, and how long those took."""

    feed: Feed
    outputs: Feed
    seconds: float

    @classmethod
    def of(cls, reference: Callable[[Feed], Feed], feed: Feed) -> "Run":
        start = time.perf_counter()
        return cls(feed, reference(feed), time.perf_counter() - start)


class Prober:
    """Makes probes from one sample. An input that the model refuses, or answers with a new NaN, makes none."""

    def __init__(self, reference: Callable[[Feed], Feed], base: Run, samples: Sequence[Feed]) -> None:
        self._reference, self._base, self._samples = reference, base, samples
        self.warnings: list[str] = []

    def amplified(self) -> list[Probe]:
        """The sample with its signals at some times the greatest magnitude that any sample has."""
        louder = {}
        for name, array in self._base.feed.items():
            if is_float(array.dtype) and 0 < (peak := _peak(array)) < math.inf and not _is_mask(name, array):
                gain = AMPLIFICATION * max(_peak(sample[name]) for sample in self._samples) / peak
                with np.errstate(over="ignore", invalid="ignore"):
                    louder[name] = np.asarray(array.astype(np.float64) * gain).astype(array.dtype)
        louder = {name: array for name, array in louder.items() if np.isfinite(array).all()}
        run = self._run({**self._base.feed, **louder}) if louder else None
        description = f"inputs {AMPLIFICATION} times the samples' range"
        return [Probe(description, run.feed, run.outputs, tuple(louder))] if run else []

    def ends(self, signature: Signature, longest: int | None, seconds: float) -> list[Probe]:
        """The least shapes; the longest at the least batch size; the largest batch; and if cheap, all at the most.

        `longest` is the length of the model's position table. The references get about `seconds` in all.
        """
        axes = [
            (symbol_of(size), axis, self._base.feed[spec.name].shape[axis])
            for spec in signature
            for axis, size in enumerate(spec.shape)
            if isinstance(size, Dim)
        ]
        own = {symbol: size for symbol, _, size in axes}
        inner = {symbol for symbol, axis, _ in axes if axis}
        batch = own.keys() - inner
        low = {s.name: own[s] if s in inner and _is_open(s) else min(max(s.low, 1), s.high) for s in own}
        start = {symbol.name: min(max(size, low[symbol.name]), symbol.high) for symbol, size in own.items()}

        bounded = not own or not all(map(_is_open, own))
        runs = [self._run(self._resized(signature, low))] if bounded else []
        reached = []
        for symbols in filter(None, (inner, batch)):
            first = low | {symbol.name: start[symbol.name] for symbol in symbols}
            table = longest if symbols is inner else None
            last, unbounded = first | _upper_sizes(symbols, start, _LONG, table), all(map(_is_open, symbols))
            if unbounded and symbols is batch and self._is_batched(signature, start, symbols, seconds / 2):
                continue
            run = self._stretch(signature, self._base, first, last, seconds / 2)
            if run is None or _shapes(run.feed) != _shapes_at(signature, last):
                self._warn_of(_shapes_at(signature, last), run)
            elif unbounded:
                further = first | _upper_sizes(symbols, start, _LONGER, table)
                run = self._stretch(signature, run, last, further, _LONGER_SECONDS) or run
            else:
                reached.append(run)
            runs.append(run)
        if len(reached) == 2:
            corner = {symbol.name: start[symbol.name] if _is_open(symbol) else symbol.high for symbol in own}
            growth = _elements(_shapes_at(signature, corner)) / max(_elements(_shapes(reached[0].feed)), 1)
            if reached[0].seconds * growth < _CORNER_SECONDS and _size(reached[0]) * growth < _MOST_ELEMENTS:
                runs.append(self._run(self._resized(signature, corner)))
        distinct = {_text(_shapes(run.feed)): run for run in runs if run is not None}
        for sample in self._samples:
            distinct.pop(_text(_shapes(sample)), None)
        return [Probe(text, run.feed, run.outputs) for text, run in distinct.items()]

    def _stretch(self, signature: Signature, done: Run, first: Sizes, last: Sizes, seconds: float) -> Run | None:
        """Goes from `done` towards `last` in steps that fit the time even if the cost is quadratic, as attention's is.

        The steps are `last` halved, which keeps it a multiple of a stride, or the sum of two other sizes.
        """
        steps = [{name: max(first[name], last[name] >> halvings) for name in last} for halvings in range(32)]
        deadline, latest = time.perf_counter() + seconds, None
        while steps:
            left, elements = deadline - time.perf_counter(), max(_elements(_shapes(done.feed)), 1)
            growth = min(
                math.sqrt(max(left, 0) / max(done.seconds, 1e-6)), max(_MOST_ELEMENTS / max(_size(done), 1), 1)
            )
            fits = [_elements(_shapes_at(signature, step)) <= growth * elements for step in steps]
            if not any(fits):
                break
            step = steps[fits.index(True)]
            if (run := self._run(self._resized(signature, step))) is None:
                break
            latest = done = run
            steps = steps[: steps.index(step)]
        return latest

    def _is_batched(self, signature: Signature, sizes: Sizes, symbols: Collection[Symbol], seconds: float) -> bool:
        """Whether twice the rows give the same answers twice, so that more of them would show nothing new."""
        if 2 * self._base.seconds > seconds:
            return False
        twice = {**sizes, **{symbol.name: 2 * sizes[symbol.name] for symbol in symbols}}
        doubled = self._run(self._resized(signature, twice, varied=False))
        return doubled is None or all(
            _is_repeated(np.asarray(doubled.outputs[name]), np.asarray(once))
            for name, once in self._base.outputs.items()
        )

    def _resized(self, signature: Signature, sizes: Sizes, varied: bool = True) -> Feed:
        feed, shapes = self._base.feed, _shapes_at(signature, sizes)
        masks = [array for name, array in feed.items() if "mask" in name.lower() and array.ndim and array.size]
        padded_on_the_left = any(not mask[..., 0].all() and mask[..., -1].all() for mask in masks)
        fitted = {
            spec.name: _fitted(spec, feed[spec.name], shapes[spec.name], padded_on_the_left) for spec in signature
        }
        return {name: _varied(a) if varied and a.size > feed[name].size else a for name, a in fitted.items()}

    def _run(self, feed: Feed) -> Run | None:
        if _shapes(feed) == _shapes(self._base.feed) and all(feed[name] is self._base.feed[name] for name in feed):
            return self._base
        try:
            run = Run.of(self._reference, feed)
        except (Error, MemoryError):
            return None
        spoilt = any(_has_nan(run.outputs[name]) and not _has_nan(array) for name, array in self._base.outputs.items())
        return None if spoilt else run

    def _warn_of(self, wanted: Mapping[str, tuple[int, ...]], reached: Run | None) -> None:
        if all(_shapes(sample) != wanted for sample in self._samples):
            nearest = f"; the nearest that is checked is {_text(_shapes(reached.feed))}" if reached else ""
            self.warnings.append(
                f"Accuracy is not checked on {_text(wanted)}, where the reference is too slow, or refuses inputs "
                f"made from the samples{nearest}. Add a sample of that size"
            )


def _is_open(symbol: Symbol) -> bool:
    return symbol.high >= _UNBOUNDED


def _upper_sizes(symbols: Collection[Symbol], start: Sizes, length: int, longest: int | None) -> dict[str, int]:
    """Axes with no end all grow by one factor, which keeps any relation between them."""
    greatest = max((start[symbol.name] for symbol in symbols if _is_open(symbol)), default=1) or 1
    factor = 2 ** max(math.ceil(math.log2(length / greatest)), 0)
    return {
        symbol.name: max(min(start[symbol.name] * factor, longest or _UNBOUNDED), start[symbol.name])
        if _is_open(symbol)
        else symbol.high
        for symbol in symbols
    }


def _fitted(spec: TensorSpec, array: Array, shape: tuple[int, ...], from_the_end: bool) -> Array:
    """Cut or repeated to this shape, so that every value is one that the sample had. Positions go on counting."""
    if array.size == 0 and array.shape != shape:
        return np.zeros(shape, array.dtype)
    for axis, (old, new) in enumerate(zip(array.shape, shape, strict=True)):
        if new == old:
            continue
        places = np.arange(new) + (old - new if from_the_end and new < old and axis else 0)
        counts = array.dtype.kind in "iuf" and array.size and new > old > 2 and (np.diff(array, axis=axis) == 1).all()
        array = np.take(array, places % old, axis)
        if counts:
            laps = np.expand_dims(places - places % old, [other for other in range(array.ndim) if other != axis])
            array = np.asarray(np.minimum(array + laps, spec.valid[1]) if spec.valid else array + laps, array.dtype)
    return array


def _varied(array: Array) -> Array:
    """Repeated values would tie wherever the model takes a maximum, and any choice among them is right."""
    if not _is_signal(array):
        return array
    return np.asarray(array * (1 - np.random.default_rng(0).random(array.shape, np.float32) / 10), array.dtype)


def _is_mask(name: str, array: Array) -> bool:
    return "mask" in name.lower() or bool(np.isin(array, (0, 1)).all())


def _is_signal(array: Array) -> bool:
    """Whether the values are measurements, and not a mask, counts or codes."""
    return is_float(array.dtype) and bool((array != np.rint(array)).any())


def _is_repeated(twice: Array, once: Array) -> bool:
    if not once.ndim or twice.shape != (2 * len(once), *once.shape[1:]):
        return False
    if not is_float(once.dtype) or not once.size:
        return bool(np.array_equal(twice[len(once) :], once))
    first, second = np.split(twice.astype(np.float64), 2)
    return bool(np.allclose(first, second, rtol=1e-3, atol=1e-4 * np.median(np.abs(first)), equal_nan=True))


def _shapes_at(signature: Signature, sizes: Sizes) -> dict[str, tuple[int, ...]]:
    return {
        spec.name: tuple(sizes[symbol_of(size).name] if isinstance(size, Dim) else size for size in spec.shape)
        for spec in signature
    }


def _shapes(feed: Feed) -> dict[str, tuple[int, ...]]:
    return {name: array.shape for name, array in feed.items()}


def _text(shapes: Mapping[str, tuple[int, ...]]) -> str:
    named = [f"{name!r} of shape {list(shape)}" for name, shape in shapes.items()]
    return ", ".join(named)


def _elements(shapes: Mapping[str, tuple[int, ...]]) -> int:
    return sum(map(math.prod, shapes.values()))


def _size(run: Run) -> int:
    return sum(np.size(array) for array in (*run.feed.values(), *run.outputs.values()))


def _peak(array: Array) -> float:
    return float(np.abs(array.astype(np.float64)).max(initial=0))


def _has_nan(value: object) -> bool:
    return isinstance(value, np.ndarray) and is_float(value.dtype) and bool(np.isnan(value).any())
