"""Differential testing of a session against the same model in ONNX Runtime with its optimizer off."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any, Protocol, TypeVar

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from hotroute.core.accuracy.gate import Gate
from hotroute.core.errors import Error
from hotroute.core.options import Profile
from hotroute.core.tensors import FLOAT16, FLOAT32, FLOAT64, Array, Feed
from hotroute.model import Model
from hotroute.model.ort.dataflow import all_nodes, data_dependent, element_types
from hotroute.model.ort.inputs import Inputs
from hotroute.model.ort.probes import probes
from hotroute.model.ort.session import Session, Settings
from hotroute.model.weights import to_array
from hotroute.model.wiring import RANDOM_PREFIXES, domain_of

FLOAT32_LOSS = 1e-8
"""In the gate's default metric: an error of 1.4e-4 standard deviations. Reordered float32 sums lose about 1e-12."""

_SAMPLES = 2
_LOOP_SECONDS = 5.0
"""A made-up input may keep a `Loop` going for ever."""
_NOISE_DRAWS, _NOISE_MARGIN = 2, 10
_CHAOTIC = 0.05
"""An output that rounding noise alone moves by this loss is no evidence either way."""
_NUDGE = {FLOAT16: 2.0**-10, FLOAT32: 2.0**-16, FLOAT64: 2.0**-16}
_DISCRETE = frozenset(
    {"ArgMax", "ArgMin", "TopK", "Hardmax", "NonMaxSuppression", "NonZero", "Unique", "Multinomial", "Bernoulli"}
    | {"Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual", "Sign", "Round", "Floor", "Ceil", "Cast"}
)
"""Operators that turn quantities into decisions. A `Cast` does if it is to an integer."""


class Runs(Protocol):
    def run(self, arrays: Feed) -> dict[str, Array]: ...


R = TypeVar("R", bound=Runs)


class Unproved(Error):
    """A session was not shown to compute what the model says."""


class NoEvidence(Unproved):
    """No input at hand can show it, for any session."""


class Proof:
    """Compares sessions with the unoptimized model, on up to two samples and two generated inputs for each profile.

    The references are computed at first need, and shared by all the sessions that are compared. With `outputs`, only
    those are compared.
    """

    def __init__(
        self,
        model: Model,
        samples: Sequence[Feed] = (),
        profiles: Sequence[Profile] = (),
        outputs: Sequence[str] = (),
    ) -> None:
        self.model, self._samples, self._profiles = model, samples, profiles
        self._outputs = outputs or [value.name for value in model.proto.graph.output]

    def verified(self, opener: Callable[[Model], R], threshold: float = FLOAT32_LOSS) -> R:
        """`opener(model)`, if its loss is below `threshold` or within the model's own rounding noise.

        Raises `Unproved` otherwise. `opener` may also be given a variant of the model: with its random operators
        seeded, or, if ties or empty results make the outputs poor evidence, with more tensors as outputs.
        """
        whole = self._whole
        if not whole.feeds:
            raise NoEvidence(self._found[1])
        session = opener(self.model)
        agreed = whole.compare(session if whole.model is self.model else opener(whole.model), threshold)
        if all(name in agreed and whole.varies(name) for name in whole.outputs):
            return session
        if inner := self._before_decisions:
            is_shown = bool(inner.compare(opener(inner.model), threshold))
        else:
            is_shown = agreed == set(whole.outputs)
        if not is_shown:
            raise Unproved("on the inputs at hand, the model's outputs are NaN or depend on ties")
        return session

    @cached_property
    def _repeatable(self) -> Model:
        return _seeded(self.model)

    @cached_property
    def _whole(self) -> _References:
        feeds, _, outputs = self._found
        # A seeded generator's draws depend on the runs before, and the search for inputs may have made others.
        return _References(self._repeatable, self._outputs, feeds, outputs if self._repeatable is self.model else None)

    @cached_property
    def _before_decisions(self) -> _References | None:
        """The model with the float inputs of its discrete operators as its outputs."""
        graph = self.model.proto.graph
        types, computed = element_types(self.model.proto), data_dependent(graph) - {v.name for v in graph.input}
        deciding = (node for node in graph.node if node.op_type in _DISCRETE and not _is_float_cast(node))
        names = [n for node in deciding for n in node.input if n in computed and types.get(n) == TensorProto.FLOAT]
        names = list(dict.fromkeys(names))
        return _References(self._repeatable.exposing(names), names, self._whole.feeds) if names else None

    @cached_property
    def _found(self) -> tuple[list[Feed], str, list[Feed]]:
        """The inputs that the model takes, the reason if there is none, and the outputs for each."""
        session = _reference(self._repeatable)
        runs: list[tuple[Feed, Feed]] = []
        samples, reason = [], "the model has no inputs to try"
        for sample in _extremes(self._samples):
            with suppress(Error):  # Whoever uses the samples reports what is wrong with them.
                feed = Inputs(self.model).check(sample)
                runs.append((feed, session.run(feed)))
                samples.append(feed)
        try:
            for alternatives in probes(self.model, self._profiles, samples):
                try:
                    runs.append(_first_valid(session, alternatives))
                except _Refused as refusal:
                    reason = f"the model takes none of the generated inputs. {refusal}"
        except Error as error:
            reason = f"no input can be generated. {error}"
        return [feed for feed, _ in runs], reason, [outputs for _, outputs in runs]


class _Refused(Error):
    pass


class _References:
    """One model's unoptimized outputs on some feeds."""

    def __init__(
        self, model: Model, outputs: Sequence[str], feeds: Sequence[Feed], wanted: Sequence[Feed] | None = None
    ) -> None:
        self.model, self.outputs, self.feeds = model, outputs, feeds
        self._wanted = list(map(_reference(model).run, feeds)) if wanted is None else wanted

    def compare(self, session: Runs, threshold: float) -> set[str]:
        """The outputs that were shown to agree. Raises `Unproved` if one differs."""
        agreed = set()
        for number, (feed, wanted) in enumerate(zip(self.feeds, self._wanted, strict=True)):
            try:
                got = session.run(feed)
            except Error as error:
                raise Unproved(f"it fails on inputs that the model takes. {error}") from error
            for name in self.outputs:
                if (loss := _loss(got.get(name), wanted[name])) >= threshold:
                    noises = self._noise[name]
                    if noises[number] >= _CHAOTIC:
                        continue
                    if loss > _NOISE_MARGIN * max(noise for noise in noises if noise < _CHAOTIC):
                        size = f"by a loss of {loss:.2g}" if loss < math.inf else "in its shape or its NaNs"
                        raise Unproved(f"output {name!r} differs from the unoptimized model's {size}")
                if not _is_all_nan(wanted[name]):
                    agreed.add(name)
        return agreed

    def varies(self, name: str) -> bool:
        """Whether an output took two values at all. A detector that finds nothing in noise agrees with anything."""
        seen = [part.ravel() for wanted in self._wanted for part in _tensors(wanted[name]) if part.size]
        return any((part != seen[0][0]).any() for part in seen)

    @cached_property
    def _noise(self) -> dict[str, list[float]]:
        """Each output's loss on each feed, when inputs and weights move by a little more than their rounding.

        Ties, and a model's own quantization, turn such noise into differences that no optimizer is to blame for.
        """
        draws = [self._perturbed_outputs(seed) for seed in range(_NOISE_DRAWS)]
        return {
            name: [max(_loss(draw[n][name], wanted[name]) for draw in draws) for n, wanted in enumerate(self._wanted)]
            for name in self.outputs
        }

    def _perturbed_outputs(self, seed: int) -> Sequence[Feed]:
        random, proto = np.random.default_rng(seed), onnx.ModelProto()
        proto.CopyFrom(self.model.proto)
        for tensor in proto.graph.initializer:
            if tensor.name not in self.model.weights and tensor.data_type == TensorProto.FLOAT:
                tensor.CopyFrom(numpy_helper.from_array(_perturbed(to_array(tensor), random), tensor.name))
        weights = {name: _perturbed(array, random) for name, array in self.model.weights.items()}
        try:
            session = _reference(Model(proto, weights))
            return [session.run({name: _perturbed(a, random) for name, a in feed.items()}) for feed in self.feeds]
        except Error:  # Nothing is excused.
            return self._wanted


def _reference(model: Model) -> Session:
    loops = any(node.op_type == "Loop" for node in all_nodes(model.proto))
    return Session(model, Settings(time_limit=_LOOP_SECONDS if loops else None))


def _extremes(samples: Sequence[Feed]) -> list[Feed]:
    """The smallest and the largest."""
    ordered = sorted(samples, key=lambda feed: sum(getattr(array, "size", 1) for array in feed.values()))
    return ordered if len(ordered) <= _SAMPLES else [ordered[0], ordered[-1]]


def _first_valid(session: Session, alternatives: Iterator[Feed]) -> tuple[Feed, Feed]:
    """The first feed that runs and gives no NaN, or else the first that runs, with its outputs."""
    fallback, reasons = None, []
    for feed in alternatives:
        start = time.monotonic()
        try:
            outputs = session.run(feed)
        except Error as error:
            if time.monotonic() - start >= _LOOP_SECONDS:
                raise Error(f"The model had not ended after {_LOOP_SECONDS:g} s on a made-up one") from error
            reasons.append(str(error))
            continue
        if not any((part != part).any() for value in outputs.values() for part in _tensors(value)):
            return feed, outputs
        fallback = fallback or (feed, outputs)
    if fallback is None:
        raise _Refused(reasons[-1])
    return fallback


def _seeded(model: Model) -> Model:
    """`model` itself if it has no random operator. Otherwise a copy of which all fresh sessions draw alike."""

    def random_nodes(proto: onnx.ModelProto) -> list[onnx.NodeProto]:
        found = (n for n in all_nodes(proto) if n.op_type.startswith(RANDOM_PREFIXES) and not domain_of(n.domain))
        return [node for node in found if node.op_type != "Dropout" or len(node.input) > 2]

    if not random_nodes(model.proto):
        return model
    proto = onnx.ModelProto()
    proto.CopyFrom(model.proto)
    for seed, node in enumerate(random_nodes(proto), 1):
        if all(attribute.name != "seed" for attribute in node.attribute):
            node.attribute.append(helper.make_attribute("seed", seed if node.op_type == "Dropout" else float(seed)))
    return Model(proto, model.weights)


def _is_float_cast(node: onnx.NodeProto) -> bool:
    target = next((attribute.i for attribute in node.attribute if attribute.name == "to"), 0)
    return bool(target) and ("FLOAT" in TensorProto.DataType.Name(target) or target == TensorProto.DOUBLE)


def _tensors(value: Any) -> list[Array]:
    """An output may also be a sequence, a map or an empty optional."""
    if isinstance(value, Mapping):
        return [np.asarray(list(value)), np.asarray(list(value.values()))]
    if isinstance(value, list):
        return [part for item in value for part in _tensors(item)]
    return [] if value is None else [np.asarray(value)]


def _is_all_nan(value: Any) -> bool:
    parts = [part for part in _tensors(value) if part.size]
    return bool(parts) and all((part != part).all() for part in parts)


def _loss(got: Any, wanted: Any) -> float:
    """The accuracy gate's default metric; infinite for what the gate cannot score."""
    ours, theirs = _tensors(got), _tensors(wanted)
    if len(ours) != len(theirs):
        return math.inf
    pairs = [(a, b) for a, b in zip(ours, theirs, strict=True) if not np.array_equal(a, b)]
    losses = (Gate([{"output": b}]).judge([{"output": a}]).loss for a, b in pairs)
    return max((math.inf if loss is None else loss for loss in losses), default=0.0)


def _perturbed(array: Array, random: np.random.Generator) -> Array:
    """Values such as 2 and 0.5 stay: they were never rounded, and may be an exponent or a size."""
    if array.dtype not in _NUDGE:
        return array
    with np.errstate(all="ignore"):
        mantissas = np.frexp(array)[0] * 256
        signs = random.integers(0, 2, array.shape, np.int8) * np.int8(2) - np.int8(1)
        moved = array * (1 + signs * array.dtype.type(_NUDGE[array.dtype]))
        return np.where(mantissas == np.rint(mantissas), array, moved).astype(array.dtype, copy=False)
