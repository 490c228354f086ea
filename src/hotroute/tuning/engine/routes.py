"""Which routes a sweep covers, and in what order: the user's expression, or the knobs that the compiler suggests."""

import math
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, TypeAlias

from hotroute.core.errors import Error
from hotroute.core.knobs import Knob, KnobSet, Route
from hotroute.tuning.expression import parse_expression
from hotroute.tuning.space import Axis, Space
from hotroute.tuning.trial import Config, Status, Trial, ranked, route_text

Stage: TypeAlias = tuple[Space, str]
"""A space, with the name of the strategy that searches it."""

PRECISION = "precision"

_HINTS = 10
_NARROW = ("fp8", "int8", "int4")
_OUTDONE_BY_FP16 = ("tf32", "bf16")
"""Neither is faster than fp16, so they can win only where fp16 fails."""
_CPU_INT8_KNOBS = ("ranges", "keep_sensitive", "per_channel", "reduce_range", "balance")
_KEPT_WIDE = ("precision.keep", "keep_sensitive")
"""Counts of layers. A higher one adds time and takes away loss, so they are searched by bisection."""
_LOSSIER = "precision.round_residuals"
"""It cannot save a route that loses too much, but may be what makes a saved one fast."""
_NO_FASTER = ("precision.calibration", "precision.scales")
"""They cannot speed up one that passes."""
_TACTICS = "tactic.budget"
"""With 0, a build times nothing. That is several times quicker, and shows as well what a route loses."""
_TIE = 1.02
"""Of precisions that are this close in speed, the more accurate is searched, and may alone win."""


def precision_of(config: Config) -> Config:
    """The knobs that say what is rounded, and to what."""
    return {name: value for name, value in config.items() if name.startswith(PRECISION) or name in _CPU_INT8_KNOBS}


def need_settled_timing(device: str, configs: Iterable[Config]) -> bool:
    """Precisions differ in the power that they draw, and so in the clock that a busy GPU holds.

    Short turns would share one clock among them.
    """
    return device.startswith("cuda") and len({frozenset(precision_of(config).items()) for config in configs}) > 1


def is_narrow(config: Config) -> bool:
    """Whether anything is held in under 16 bits."""
    return any(narrow in str(value) for value in precision_of(config).values() for narrow in _NARROW)


def worth_their_loss(passed: Sequence[Trial]) -> list[Trial]:
    """Of trials that are given fastest first, those left if none may double the loss for next to no gain."""
    exact = _most_accurate_of_the_fastest(passed)
    same, most = precision_of(exact.config), 2 * (exact.loss or 0)
    return [trial for trial in passed if precision_of(trial.config) == same or (trial.loss or 0) <= most]


def _most_accurate_of_the_fastest(passed: Sequence[Trial]) -> Trial:
    tied = [trial for trial in passed if (trial.value or 0) <= _TIE * (passed[0].value or 0)]
    return min(tied, key=lambda trial: trial.loss or 0)


class Routes:
    """`suggest` takes a route's text, and returns the knobs worth searching on top of it.

    Without `allows_narrow`, nothing under 16 bits is searched unless the user names it.
    """

    def __init__(
        self,
        knobs: KnobSet,
        suggest: Callable[[str], Mapping[str, Sequence[Any]]],
        expression: str | None,
        precision: str | None,
        allows_narrow: bool,
    ) -> None:
        self._knobs, self._suggestions, self._allows_narrow = knobs, suggest, allows_narrow
        self._given, self._listed = expression is not None, precision is not None
        knob = knobs[PRECISION]
        listed = None if precision is None else _listed(knob, precision)
        if expression is not None:
            self.space = Space(_with_precisions(parse_expression(expression, knobs), listed))
        elif listed:
            self.space = Space([listed, *self.above({PRECISION: listed.default}).axes[1:]])
        else:
            suggested = self._suggest({})
            offered = {knob.default, *suggested.pop(PRECISION, ())}
            # The budget may not reach them all. fp16 gains the most for the least loss; then come the narrowest.
            precisions = tuple(value for value in dict.fromkeys(("fp16", *reversed(knob.values))) if value in offered)
            self.space = Space([Axis(PRECISION, precisions, knob.default), *self._axes(suggested)])
        self.default: Config = self.space.config(self.space.baseline)
        searched = {value for axis in self.space.axes if axis.name == PRECISION for value in axis.values}
        self.baseline: Config | None = self.bare({PRECISION: "fp16"} if "fp16" in knob.values else {})
        """What one would deploy without a tuner. None if the user rules out so few bits."""
        if "fp16" in knob.values and searched <= {"fp32", "tf32"}:
            self.baseline = None

    @property
    def precisions(self) -> Space | None:
        """The precisions alone, if the other knobs are to be chosen once precision is settled."""
        return None if self._given else Space(self.space.axes[:1])

    def bare(self, config: Config) -> Config:
        """Its precision, with every other knob at its default. If that is the default route, it is spelled as that."""
        bare = {PRECISION: self._knobs[PRECISION].default, **precision_of(config)}
        settings = [self._knobs.complete(Route(each)).settings for each in (bare, self.default)]
        return self.default if settings[0] == settings[1] else bare

    def above(self, base: Config, without: Iterable[str] = (), trials: Sequence[Trial] = ()) -> Space:
        """`base`, fixed, and the knobs worth searching on top of it, less what `trials` show cannot win."""
        skipped = {*base, *without}
        suggested = {name: values for name, values in self._suggest(base).items() if name not in skipped}
        if trials:
            suggested |= {name: _middles_first(sorted(suggested[name])) for name in suggested.keys() & _KEPT_WIDE}
        axes = [*(_fixed(name, value) for name, value in base.items()), *self._axes(suggested)]
        return Space(axes, partial(_can_win, trials) if trials else None)

    def stages(self, search: str, trials: Sequence[Trial]) -> Iterator[Stage]:
        """Precisions, then the knobs on top of the best. `trials` grows meanwhile."""
        if search != "auto" or self.precisions is None:
            yield self.space, search
            return
        spaces, (axis,) = [self.precisions], self.precisions.axes

        tried = partial(_within, spaces, trials)
        if not self._listed and "fp16" in axis.values:
            promising = tuple(value for value in axis.values if value not in _OUTDONE_BY_FP16)
            yield Space([Axis(PRECISION, promising, axis.default)]), "fast"
        if self._listed or not any(trial.ok and trial.config[PRECISION] == "fp16" for trial in tried()):
            yield spaces[0], "fast"
        for best in ranked(tried())[:1]:
            # A precision that is faster but too lossy may be saved by one of the knobs that only it has.
            common = [axis.name for axis in self.above(best.config).axes]
            lossy = [t for t in tried() if t.status is Status.INACCURATE and (t.value or math.inf) < (best.value or 0)]
            for trial in (trial for trial in lossy if not any(_outdoes(other, trial) for other in lossy)):
                for saved in (yield from self._rescue(trial, common, trials)):
                    spaces.append(self._confirmation(saved, trials))
                    yield spaces[-1], "fast"
        passed = ranked(tried())
        base = _most_accurate_of_the_fastest(passed).config if passed else self.default
        yield self.above(base, _NO_FASTER, trials), "auto"

    def _rescue(
        self, lossy: Trial, common: Sequence[str], trials: Sequence[Trial]
    ) -> Generator[Stage, None, list[Trial]]:
        """Tries the knobs that are not `common`, and returns the fastest trial that passed, if any did."""
        base = {**lossy.config, **({_TACTICS: 0} if _TACTICS in common else {})}
        spaces = [self.above(base, common, trials)]
        yield spaces[0], "fast"
        best = min((trial.value or 0 for trial in _rescued(_within(spaces, trials))), default=math.inf)
        unchanged = next((trial.value or 0 for trial in trials if trial.config == base), 0)
        others = [*common, *(axis.name for axis in spaces[0].axes if axis.name not in _KEPT_WIDE)]
        for trial in _within(spaces, trials):
            helps = not trial.ok and _helps(trial, lossy.loss or 0, unchanged)
            if helps and (trial.value or math.inf) < best and trial.config.keys().isdisjoint(_KEPT_WIDE):
                spaces.append(self.above(trial.config, others, trials))
                yield spaces[-1], "fast"
        return _rescued(_within(spaces, trials))[:1]

    def _confirmation(self, saved: Trial, trials: Sequence[Trial]) -> Space:
        """Its route with tactics timed. Those round a little differently, and may need a few more layers kept wide."""
        config, axes = {name: value for name, value in saved.config.items() if name != _TACTICS}, []
        for name, value in config.items():
            more = sorted(n for n in self._suggest(config).get(name, ()) if n > value)[:2] if name in _KEPT_WIDE else ()
            axes.append(Axis(name, (value, *more), value))
        return Space(axes, partial(_can_win, trials))

    def hints(self, trials: Iterable[Trial]) -> list[Config]:
        """The best routes of another sweep, less those that this one's knobs or fixed choices rule out."""
        hints: list[Config] = []
        for trial in ranked(trial for trial in trials if trial.same_as is None):
            try:
                config = {**self.default, **self._knobs.parse(trial.route).settings}
            except Error:
                continue
            config = {n: value for n, value in config.items() if n in self.default or value != self._knobs[n].default}
            binding = self.precisions or self.space
            checked = config if self._given else {PRECISION: config[PRECISION]}
            allowed = self._allows_narrow or self._given or self._listed or not is_narrow(config)
            if allowed and binding.locate(checked) is not None and config not in hints:
                hints.append(config)
        return hints[:_HINTS]

    def _suggest(self, base: Config) -> dict[str, Sequence[Any]]:
        suggested = self._suggestions(route_text(base))
        if self._allows_narrow or is_narrow(base):
            return dict(suggested)
        return {name: [value for value in suggested[name] if not is_narrow({name: value})] for name in suggested}

    def _axes(self, suggested: Mapping[str, Sequence[Any]]) -> list[Axis]:
        axes = (Axis(name, tuple(values), self._knobs[name].default) for name, values in suggested.items())
        return [Axis(axis.name, axis.choices, axis.default, implied=True) for axis in axes]


def _within(spaces: Sequence[Space], trials: Sequence[Trial]) -> list[Trial]:
    return [trial for trial in trials if any(each.locate(trial.config) is not None for each in spaces)]


def _rescued(trials: Iterable[Trial]) -> list[Trial]:
    """Those that passed, fastest first. One that keeps every layer wide is of its precision in name alone."""
    return [trial for trial in ranked(trials) if PRECISION not in trial.details.get("overrides", ())]


def _helps(change: Trial, loss_before: float, time_before: float) -> bool:
    """Whether it may leave fewer layers to keep wide, or pay for more of them."""
    loss, time = change.loss or math.inf, change.value or math.inf
    is_faster = _LOSSIER in change.config and _TIE * time < time_before
    return 2 * loss < loss_before or (is_faster and loss < 2 * loss_before)


def _outdoes(one: Trial, other: Trial) -> bool:
    """Whether it is about as fast, at under half the loss."""
    return (one.value or 0) <= _TIE * (other.value or 0) and 2 * (one.loss or math.inf) < (other.loss or 0)


def _can_win(trials: Sequence[Trial], config: Config) -> bool:
    """Not if the same route with fewer layers kept wide has passed or is too slow, or with more has lost too much."""
    for name in config.keys() & _KEPT_WIDE:
        best = min((trial.value for trial in trials if trial.ok and trial.value), default=math.inf)
        best = math.inf if config.get(_TACTICS) == 0 else best
        for trial in (trial for trial in trials if {**trial.config, name: config[name]} == config):
            count = trial.config.get(name, 0)
            if count < config[name] and (trial.ok or (trial.value or 0) > best):
                return False
            if count > config[name] and trial.status is Status.INACCURATE:
                return False
    return True


def _middles_first(values: Sequence[Any]) -> list[Any]:
    """The middle one, then the middle of each half, and so on."""
    spans, found = [values], []
    for span in spans:
        if span:
            found.append(span[middle := len(span) // 2])
            spans += [span[:middle], span[middle + 1 :]]
    return found


def _fixed(name: str, value: Any) -> Axis:
    return Axis(name, (value,), value)


def _listed(knob: Knob[str], text: str) -> Axis:
    """One precision, or several between commas. The first is the default."""
    values = tuple(dict.fromkeys(word.strip().lower() for word in str(text).split(",")))
    for value in values:
        if value not in knob.values:
            raise Error(f"Precision {value!r} is not offered on this device; use {' or '.join(knob.values)}")
    return Axis(PRECISION, values, values[0])


def _with_precisions(axes: list[Axis], listed: Axis | None) -> list[Axis]:
    if listed is None:
        return axes
    if any(axis.name == PRECISION and axis.values != listed.values for axis in axes):
        raise Error(f"precision is fixed at {','.join(listed.values)}, but the route expression sets it too; keep one")
    return [listed, *(axis for axis in axes if axis.name != PRECISION)]
