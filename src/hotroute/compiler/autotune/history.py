"""What the earlier builds of one model chose, so that a tuner's next route times only the groups that it changes."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from hotroute.compiler.autotune.whole_model_timing import with_note
from hotroute.compiler.codegen.tactic import Candidate, Tactic
from hotroute.compiler.codegen.writer import RELEASE
from hotroute.compiler.link.weights import Packer
from hotroute.core.knobs import Knob, Route, spell
from hotroute.plan.program import Gemm


@dataclass(frozen=True)
class Pick:
    """One of a group's candidates, in terms that still hold when a knob changes the code of its kernels."""

    place: int
    """Among all of the group's tactics."""
    name: str
    algorithm: bytes | None = None
    """Of its library call."""
    settings: tuple[tuple[Knob[Any], Any], ...] = ()
    """Knobs that this group has at other values than the route's."""
    spread: bool = False

    def setting(self, knob: Knob[Any], value: Any) -> "Pick":
        return replace(self, settings=tuple({**dict(self.settings), knob: value}.items()))

    def write(self, tactics: Callable[[Route], Sequence[Tactic]], route: Route) -> Candidate | None:
        """Before any spreading, or None if the route has another tactic in this place.

        A knob that the route moves holds for every group.
        """
        settings = {knob: value for knob, value in self.settings if route[knob] == knob.default}
        every = tactics(route | Route({knob.name: value for knob, value in settings.items()}))
        if self.place >= len(every) or (candidate := every[self.place].write()).name != self.name:
            return None
        if self.algorithm is not None:
            candidate = with_algorithm(candidate, self.algorithm)
        for knob, value in settings.items():
            candidate = with_note(candidate, value if knob is RELEASE else f"{knob.name}={spell(value)}")
        return candidate


@dataclass(frozen=True)
class Outcome:
    """The winner among the tactics at the places `allowed`."""

    allowed: frozenset[int]
    winner: Pick
    microseconds: float
    runners_up: tuple[Pick, ...]
    """Those that were too slow alone to be timed in the whole model, but not by much."""


@dataclass
class History:
    """It lasts as long as a compiler. Nothing here is stored, since it depends on the order of the builds."""

    outcomes: dict[Hashable, list[Outcome]] = field(default_factory=dict)
    refined: dict[Hashable, Pick] = field(default_factory=dict)
    """What the search for each kernel's own settings made of a winner."""
    controlled: dict[Hashable, Candidate] = field(default_factory=dict)
    """The winner among some builds of one kernel under ptxas's controls."""
    packer: Packer = field(default_factory=Packer)

    def outcome(self, key: Hashable, allowed: frozenset[int]) -> Outcome | None:
        """A tactic that beat some others has also beaten any few of them."""
        known = self.outcomes.get(key, ())
        return next((each for each in known if each.winner.place in allowed and allowed <= each.allowed), None)

    def has_searched(self, key: Hashable, allowed: frozenset[int]) -> bool:
        """Whether these tactics have competed already, as a part of more."""
        return any(allowed <= each.allowed for each in self.outcomes.get(key, ()))


def library_call(candidate: Candidate) -> Gemm | None:
    return next((call.call for call in candidate.calls if isinstance(call.call, Gemm)), None)


def with_algorithm(candidate: Candidate, algorithm: bytes) -> Candidate:
    gemm = library_call(candidate)
    assert gemm is not None
    chosen = replace(gemm, algorithm=algorithm)
    return replace(candidate, calls=tuple(replace(c, call=chosen) if c.call is gemm else c for c in candidate.calls))
