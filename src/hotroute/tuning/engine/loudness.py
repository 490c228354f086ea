"""Tries a route of under 16 bits on inputs that its fixed ranges suit least, and that it still answers."""

from collections.abc import Callable, Iterator

import numpy as np

from hotroute.core.tensors import Feed, is_float
from hotroute.tuning.engine.accuracy import Refusal
from hotroute.tuning.engine.probes import AMPLIFICATION, Probe

Answer = Callable[[Feed], Feed | Refusal]

_QUIET = 16
_BISECTIONS = 4


def hardest(loud: Probe, refused: bool, route: Answer, exact: Answer) -> Iterator[tuple[Probe, Feed]]:
    """Probes that are made from the `loud` one, with the route's outputs. `exact` is an engine that passed in float32.

    A route that `refused` the loud one clips most just short of where it starts to refuse.
    """
    found = [(1 / _QUIET, route(_scaled(loud, 1 / _QUIET)))]
    low, high, accepted = 1.0, float(AMPLIFICATION), []
    for _ in range(_BISECTIONS if refused else 0):
        if isinstance(outputs := route(_scaled(loud, gain := (low * high) ** 0.5)), Refusal):
            high = gain
        else:
            low, accepted = gain, [(gain, outputs)]
    for gain, outputs in (*found, *accepted):
        if isinstance(outputs, Refusal) or isinstance(answers := exact(feed := _scaled(loud, gain)), Refusal):
            continue
        floats = {name: answers[name] for name in loud.reference if is_float(answers[name].dtype)}
        if floats and not any(np.isnan(array).any() for array in floats.values()):
            description = f"inputs {gain:.2g} times the samples' range"
            yield Probe(description, feed, floats, loud.amplified, quiet=gain < 1), outputs


def _scaled(loud: Probe, gain: float) -> Feed:
    """At `gain` times the samples' range."""
    return {
        name: np.asarray(array * (gain / AMPLIFICATION), array.dtype) if name in loud.amplified else array
        for name, array in loud.feed.items()
    }
