"""Chooses the layers that stay in fp16 under an 8-bit route, from what each one loses and gains in 8 bits."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from hotroute.core.errors import Error
from hotroute.core.knobs import Knob, Route

KEEP = Knob(
    "precision.keep",
    0,
    (*range(6), *range(6, 48, 2), 48, 52, 56, 64, 80, 96),
    "At fp8 and int8, leave this many layers in fp16: those that change the outputs most for the time that they save.",
)
LOSS = Knob(
    "precision.loss",
    "",
    (),
    "At fp8 and int8, a loss such as 1e-3. Layers stay in fp16 so that the rest save the most time within it.",
)

_STEPS = 1 << 14
"""Gains are counted in these parts of their total."""


@dataclass(frozen=True)
class Effect:
    """What follows if one launch's layers, and no others, run in 8 bits. Plans store it, so its fields are a format."""

    layers: tuple[str, ...]
    loss: float
    """That of the model's outputs on sample inputs, by the default metric."""
    gain: float
    """Its estimated share of the time that all layers together save."""


def allowed_loss(route: Route) -> float:
    try:
        loss = float(route[LOSS] or math.inf)
    except ValueError:
        loss = math.nan
    if not loss >= 0:
        raise Error(f"{route[LOSS]!r} is not a value of -{LOSS.name}; give a loss, such as 1e-3")
    return loss


def mixes(route: Route) -> bool:
    return route[KEEP] > 0 or allowed_loss(route) < math.inf


def kept(effects: Sequence[Effect], route: Route) -> list[str]:
    """The layers that stay in fp16."""
    ranked = sorted(effects, key=lambda effect: (-effect.loss / effect.gain, effect.gain))
    spared = fastest_within(ranked[route[KEEP] :], allowed_loss(route))
    return [name for effect in ranked if effect not in spared for name in effect.layers]


def fastest_within(effects: Sequence[Effect], allowed: float) -> list[Effect]:
    """Small losses add up, so this is a knapsack problem. It finds the least loss for each total gain."""
    if sum(effect.loss for effect in effects) <= allowed:
        return list(effects)
    total = sum(effect.gain for effect in effects)
    steps = [max(round(effect.gain / total * _STEPS), 1) for effect in effects]
    least = np.full(sum(steps) + 1, np.inf)
    least[0], taken = 0, np.zeros((len(effects), len(least)), bool)
    for row, effect, step in zip(taken, effects, steps, strict=True):
        with_it = least[:-step] + effect.loss
        row[step:] = with_it < least[step:]
        least[step:] = np.minimum(least[step:], with_it)
    gain, chosen = np.flatnonzero(least <= allowed)[-1], []
    for row, effect, step in reversed(list(zip(taken, effects, steps, strict=True))):
        if row[gain]:
            chosen.append(effect)
            gain -= step
    return chosen
