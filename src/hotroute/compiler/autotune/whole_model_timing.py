"""Chooses again among each group's fastest candidates, by the time of the whole program.

Alone, a kernel is timed against copies of itself. In its place it overlaps other kernels, shares the
multiprocessors with them, and finds other things in the caches, which often changes the order.
"""

import math
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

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

_SECONDS = 5.0
_ROUNDS = 2
_CLOSE = 1.01
_SAMPLE_MS = 1.0


def choose_in_place(
    timer: TacticTimer,
    graph: Graph,
    tasks: Sequence[Task],
    finalists: Mapping[Group, Sequence[Candidate]],
    route: Route,
    packer: Packer,
    progress: Progress,
    compiling: Mapping[Candidate, Callable[[], str | None]],
) -> tuple[dict[Group, Candidate], bool]:
    """The choices, and whether it finished early. `finalists` has the hottest groups first, each best first.

    Those in `compiling` wait until their groups' others have been timed. Each has a function that gives its fault.
    """
    choices = {group: candidates[0] for group, candidates in finalists.items()}
    program = _Program(timer, graph, tasks, choices, route, packer)
    works = program.works(choices, [[] for _ in tasks])
    incumbent = program.capture(works)
    runs = math.ceil(_SAMPLE_MS / max(timer.device.time(incumbent, 3, timer.stream), 0.01))
    rivals = [(group, rival) for group, each in finalists.items() for rival in each]
    waiting = {group for group, rival in rivals if rival in compiling}
    rivals.sort(key=lambda pair: pair[0] not in waiting or pair[1] in compiling)
    deadline, stale, hopeless = time.monotonic() + _SECONDS, 0, set()
    # A change alters what suits its neighbours, so the rivals that came close get a second round.
    for turn, (group, rival) in enumerate(rivals * _ROUNDS):
        try:
            progress(REFINING, turn, len(rivals) * _ROUNDS)
        except FinishEarly:
            return choices, True
        stale += 1
        if stale > len(rivals) or time.monotonic() > deadline:
            break
        if rival in compiling and compiling[rival]():
            continue
        if rival is not choices[group] and (group, rival) not in hopeless:
            trial = program.works({group: rival}, works)
            challenger = program.capture(trial)
            wins, ratio = _duel(timer, challenger, incumbent, runs)
            if wins:
                choices[group], works, incumbent, stale = rival, trial, challenger, 0
            elif ratio > _CLOSE:
                hopeless.add((group, rival))
    progress(REFINING, len(rivals) * _ROUNDS, len(rivals) * _ROUNDS)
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


def _duel(timer: TacticTimer, challenger: Work, incumbent: Work, runs: int) -> tuple[bool, float]:
    """Whether the challenger wins, and its best time over the incumbent's."""
    best = dict.fromkeys((challenger, incumbent), math.inf)

    def measure(work: Work) -> float:
        work(timer.stream)  # It refills the caches that the other emptied.
        best[work] = min(best[work], milliseconds := timer.device.time(work, runs, timer.stream))
        return milliseconds

    challenger(timer.stream)
    return beats(measure, challenger, incumbent), best[challenger] / best[incumbent]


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
        self._timer, self._tasks = timer, tasks
        weights = WeightTable(packer)
        self._assembly = assemble(graph, tasks, choices, weights, route)
        device, buffers = timer.device, self._assembly.program.buffers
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

    def works(self, changes: Mapping[Group, Candidate], before: Sequence[list[Work]]) -> list[list[Work]]:
        return [
            self._timer.works(task.group, changes[task.group], [self._memory[number] for number in numbers])
            if task.group in changes
            else works
            for task, numbers, works in zip(self._tasks, self._assembly.buffers, before, strict=True)
        ]

    def capture(self, works: Sequence[list[Work]]) -> Work:
        return self._timer.device.capture([work for each in works for work in each])
