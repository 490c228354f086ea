"""The search for when nothing is known, and the budget may end at any moment."""

import math
import random

from hotroute.tuning.space import Point, Space
from hotroute.tuning.strategies.bayes import guided
from hotroute.tuning.strategies.history import History, Proposals

_KEPT, _ADVANCE = 0.003, 0.01
"""The gain for which a change is kept, which is about what paired timing resolves; and one that prolongs the search."""
_PATIENCE = 20


def auto(space: Space, history: History, rng: random.Random) -> Proposals:
    """Takes the knobs in order and keeps each change that helps, then goes on as `bayes` until that stops paying."""
    yield from _each_knob(space, history)
    opening = sum(len(axis.choices) - 1 for axis in space.axes)
    for point in guided(space, history, rng):
        if len(history.values) - max(opening, _last_advance(history)) > max(_PATIENCE, 2 * len(space.axes)):
            return
        yield point


def _each_knob(space: Space, history: History) -> Proposals:
    """Where trials run side by side, it goes on to the next knob, and takes up a change when its results are in."""
    best = list(space.baseline)
    undecided: dict[int, Point] = {}

    def take_up_changes() -> Proposals:
        for axis, base in undecided.copy().items():
            variations = space.variations(base, axis)
            if not any(point in history.pending for point in (base, *variations)):
                rival = min(variations, key=history.__getitem__, default=base)
                if _beats(history[rival], history[undecided.pop(axis)], _KEPT):
                    best[axis] = rival[axis]
        if tuple(best) not in history:
            yield tuple(best)

    yield space.baseline
    for axis in range(len(space.axes)):
        undecided[axis] = tuple(best)
        yield from space.variations(undecided[axis], axis)
        yield from take_up_changes()
    yield from history.wait()
    yield from take_up_changes()


def _beats(value: float, record: float, margin: float) -> bool:
    return value < (record if record == math.inf else record - margin * abs(record))


def _last_advance(history: History) -> int:
    """How many results had come in before the last one that clearly beat those before it."""
    last, record = 0, math.inf
    for position, value in enumerate(history.values.values()):
        if _beats(value, record, _ADVANCE):
            last, record = position, value
    return last
