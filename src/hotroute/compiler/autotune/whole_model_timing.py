"""Chooses again among each group's fastest candidates, by the time of the whole program.

Alone, a kernel is timed against copies of itself. In its place it overlaps other kernels, shares the
multiprocessors with them, and finds other things in the caches, which often changes the order.
"""

import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import product

from hotroute.compiler.autotune.tactic_timer import Span, TacticTimer
from hotroute.compiler.codegen.tactic import Candidate
from hotroute.compiler.fusion.lower import Task
from hotroute.compiler.ir.groups import Group
from hotroute.compiler.ir.nodes import Graph
from hotroute.compiler.ir.target import Target
from hotroute.compiler.link.assemble import assemble
from hotroute.compiler.link.weights import Packer, WeightTable
from hotroute.core.engine import REFINING, FinishEarly, Progress
from hotroute.core.knobs import Route, switch
from hotroute.core.sizes import typical
from hotroute.core.timing import beats
from hotroute.plan.program import Launch
from hotroute.runtime.device import Work

REHEARSE = switch("tactic.rehearse", True, "Choose again among each kernel's best tactics, timing the whole model.")

_SECONDS = (5.0, 3.0, 2.0)
"""For each round, the time since the start of the first at which it ends."""
_CLOSE = 1.03
_KEPT, _DUELS = 5, 3
_GLANCE_MS, _SAMPLE_MS = 0.5, 1.0


def choose_in_place(
    timer: TacticTimer,
    graph: Graph,
    tasks: Sequence[Task],
    finalists: Mapping[Group, Sequence[Candidate]],
    route: Route,
    packer: Packer,
    progress: Progress,
    usable: Callable[[Iterable[Candidate]], list[Candidate]],
) -> tuple[dict[Group, Candidate], bool]:
    """The choices, and whether it finished early. `finalists` has the hottest groups first, each best first.

    Rivals may still be compiling. `usable` waits for some, and leaves out those that cannot run.
    """
    choices = {group: candidates[0] for group, candidates in finalists.items()}
    program = _Program(timer, graph, tasks, choices, route, packer)
    incumbent = program.captured(choices)
    one_run = max(timer.device.time(incumbent, 3, timer.stream), 0.01)
    glance, sample = (partial(_measure, timer, math.ceil(ms / one_run)) for ms in (_GLANCE_MS, _SAMPLE_MS))
    entrants = {group: list(each) for group, each in finalists.items() if len(each) > 1}
    # A change alters what suits its neighbours, so the rivals that came close get more rounds.
    turns, began, stale = list(product(_SECONDS, entrants)), time.monotonic(), 0
    for turn, (seconds, group) in enumerate(turns):
        try:
            progress(REFINING, turn, len(turns))
        except FinishEarly:
            return choices, True
        if (stale := stale + 1) > len(entrants) or time.monotonic() > began + seconds:
            break
        rivals = usable(each for each in entrants[group] if each is not choices[group])
        graphs = {each: program.captured(choices | {group: each}) for each in rivals}
        times = _screened(glance, {choices[group]: incumbent} | graphs)
        entrants[group] = [each for each in times if times[each] < _CLOSE * times[choices[group]]][:_KEPT]
        for rival in [each for each in times if times[each] < times[choices[group]]][:_DUELS]:
            if beats(sample, graphs[rival], incumbent):
                choices[group], incumbent, stale = rival, graphs[rival], 1
                break
    progress(REFINING, len(turns), len(turns))
    return choices, False


def spread_out(candidate: Candidate, target: Target) -> Candidate | None:
    """`candidate` with so much shared memory reserved that no two of its programs share a multiprocessor.

    A dependent launch starts on the multiprocessors that the kernel ahead left idle, and would put two programs
    on each of those while others get none.
    """
    *ahead, last = candidate.calls
    if not isinstance(last.call, Launch) or last.source is None:
        return None
    if not target.multiprocessors // 4 < typical(last.call.grid[0]) <= target.multiprocessors:
        return None
    source = replace(last.source, reserve=target.shared // 2 + 1024)
    return with_note(replace(candidate, calls=(*ahead, last.launching(source))), "spread")


def with_note(candidate: Candidate, note: str) -> Candidate:
    return replace(candidate, calls=tuple(replace(call, tactic=f"{call.tactic} {note}") for call in candidate.calls))


def _measure(timer: TacticTimer, runs: int, work: Work) -> float:
    work(timer.stream)  # It refills the caches that another emptied.
    return timer.device.time(work, runs, timer.stream)


def _screened(measure: Callable[[Work], float], graphs: dict[Candidate, Work]) -> dict[Candidate, float]:
    """Rough times, the least first. The way back evens out a drifting clock, and leaves out the clear losers."""
    times = {candidate: measure(work) for candidate, work in graphs.items()}
    limit = _CLOSE * next(iter(times.values()))
    for candidate in (each for each in reversed(graphs) if times[each] <= limit):
        times[candidate] = min(times[candidate], measure(graphs[candidate]))
    return dict(sorted(times.items(), key=lambda pair: pair[1]))


class _Program:
    """The program's memory, with its real weights and made-up inputs."""

    def __init__(
        self,
        timer: TacticTimer,
        graph: Graph,
        tasks: Sequence[Task],
        choices: Mapping[Group, Candidate],
        route: Route,
        packer: Packer,
    ) -> None:
        self._timer = timer
        self._works: dict[tuple[int, int], dict[int, list[Work]]] = {}
        weights = WeightTable(packer)
        assembly = assemble(graph, tasks, choices, weights, route)
        self._uses: dict[Group, list[tuple[int, Sequence[int]]]] = defaultdict(list)
        """The place and the buffers of each task."""
        for place, (task, numbers) in enumerate(zip(tasks, assembly.buffers, strict=True)):
            self._uses[task.group].append((place, numbers))
        device, buffers = timer.device, assembly.program.buffers
        arena = max((buffer.place + buffer.nbytes for buffer in buffers if buffer.space == "arena"), default=0)
        self._held = [device.allocate(max(nbytes, 1)) for nbytes in (weights.nbytes, arena)]
        bases = {"weights": self._held[0].address, "arena": self._held[1].address}
        device.upload(bases["weights"], weights.pack(), timer.stream)
        self._memory: list[Span] = []
        for buffer in buffers:
            if buffer.space == "input":
                address = timer.noise(graph.inputs[buffer.place].dtype, buffer.nbytes)
            elif buffer.space == "lengths":
                address = timer.lengths(graph.lengths)
            elif buffer.space == "state":
                self._held.append(device.allocate(max(buffer.nbytes, 1)))
                address, noise = self._held[-1].address, timer.noise(graph.inputs[buffer.place].dtype, buffer.nbytes)
                device.copy(address, noise, buffer.nbytes, timer.stream)
            elif buffer.space == "output":
                self._held.append(device.allocate(max(buffer.nbytes, 1)))
                address = self._held[-1].address
            else:
                address = bases.get(buffer.space, 0) + buffer.place  # the timer has its own counters and flags
            self._memory.append((address, buffer.nbytes))

    def captured(self, choices: Mapping[Group, Candidate]) -> Work:
        by_place: dict[int, list[Work]] = {}
        for group, candidate in choices.items():
            by_place |= self._prepared(group, candidate)
        return self._timer.device.capture([work for place in sorted(by_place) for work in by_place[place]])

    def _prepared(self, group: Group, candidate: Candidate) -> dict[int, list[Work]]:
        """For each of the group's tasks, by its place."""
        if (key := (id(group), id(candidate))) not in self._works:  # Hashing them would take as long as a timing.
            self._works[key] = {
                place: self._timer.works(group, candidate, [self._memory[number] for number in numbers])
                for place, numbers in self._uses[group]
            }
        return self._works[key]
