"""Chooses tactics by timing them on the GPU, and checks each winner against the group's plainest tactic."""

import hashlib
import logging
import math
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, partial
from itertools import chain
from typing import TYPE_CHECKING, Any

from hotroute.compiler.autotune import ptxas
from hotroute.compiler.autotune.estimated import distinct, fault, first_usable, submit, submit_fallbacks
from hotroute.compiler.autotune.history import History, Outcome, Pick, library_call, with_algorithm
from hotroute.compiler.autotune.tactic_timer import TacticTimer, agree
from hotroute.compiler.autotune.timing_cache import TimingCache
from hotroute.compiler.autotune.whole_model_timing import REHEARSE, choose_in_place, spread_out
from hotroute.compiler.codegen.tactic import Candidate, Tactic
from hotroute.compiler.codegen.tactics import STAGE_OPERANDS, allowed, shortlist, tactics, without_long_shots
from hotroute.compiler.codegen.writer import DEPENDENT, PREFETCH, PRELOAD, RELEASE, SPEND_REGISTERS
from hotroute.compiler.fusion.lower import Task, Weight
from hotroute.compiler.ir.groups import Custom, Group, Window
from hotroute.compiler.ir.nodes import Graph
from hotroute.compiler.ir.target import Target
from hotroute.compiler.numerics.precision import PRECISION
from hotroute.compiler.toolchain.kernel_cache import triton_version
from hotroute.compiler.toolchain.nvrtc import has_nvrtc
from hotroute.compiler.toolchain.pool import CompilePool
from hotroute.core.engine import TIMING, FinishEarly, Progress
from hotroute.core.knobs import Knob, Route, switch
from hotroute.core.sizes import Symbol, leaves
from hotroute.plan.kernel import KernelSource
from hotroute.plan.program import Gemm

if TYPE_CHECKING:
    from hotroute.runtime.cuda.device import CudaDevice

BUDGET = Knob(
    "tactic.budget",
    400,
    (0, 100, 400, 1200),
    "About how many tactics to compile and time, shared among the kernels by their weight; 0 goes by estimates.",
)
BORROW = switch("tactic.borrow", False, "Take a tactic's time from the timing cache even if another GPU measured it.")
PER_KERNEL = switch(
    "tactic.per_kernel", False, "Try more tactics and each launch knob on one kernel at a time, timing the whole model."
)

_ALGORITHMS, _SPARSE_ALGORITHMS = 5, 16
"""cuBLASLt ranks its algorithms, and cuSPARSELt does not. Each of the latter takes about half a second to plan."""
_FITTED = 90
"""The architecture on which the estimates were fitted to timings."""
_FEWEST = 3
_FINALISTS = 6
_RUNNERS_UP = 8
_VARIED = 2
_BRIEF = 10
"""Microseconds. A kernel that takes longer gives the next all the time that it needs to load its weights."""
_LONG = 1000
"""Lines, as of an unrolled 7x7 filter. Such a kernel takes seconds to write and compile, so it has no variants."""
_HOT = 0.01
"""A kernel with less of the time than this cannot repay compiling its variants."""
_PER_KERNEL_KNOBS: tuple[Knob[Any], ...] = (RELEASE, PREFETCH, PRELOAD, SPEND_REGISTERS)
_log = logging.getLogger("hotroute")


@dataclass(eq=False)
class _Shortlist:
    """One distinct group's candidates."""

    task: Task
    uses: int
    allowed: frozenset[int]
    """The places, among all of the group's tactics, of those that the route allows."""
    plain: list[Tactic]
    """The tactics with no special feature. The first that compiles is the reference for the others' results."""
    entrants: list[Candidate] = field(default_factory=list)
    picks: dict[Candidate, Pick] = field(default_factory=dict)
    """For each candidate that has been written."""
    written: dict[Pick, Candidate | None] = field(default_factory=dict)
    times: dict[Candidate, float] = field(default_factory=dict)
    variants: list[Candidate] = field(default_factory=list)
    """Of its finalists. Only the whole model's time can rank them."""
    earlier: Outcome | None = None
    """If an earlier build settled this group. Its winner is then the only entrant."""

    @property
    def group(self) -> Group:
        return self.task.group

    @cached_property
    def plainest(self) -> Candidate:
        return self.plain[0].write()

    @property
    def ranking(self) -> list[Candidate]:
        return sorted(self.times, key=self.times.__getitem__)

    @property
    def weight(self) -> float:
        return self.uses * min(self.times.values())

    @property
    def finalists(self) -> list[Candidate]:
        """The best few of each language. Those of one share their habits, and in place may all lose to another's."""
        near = self._within(1.5)
        chosen = {
            candidate
            for ranking in _by_language(near)
            for candidate in ranking[:_FINALISTS]
            if self.times[candidate] < 1.15 * self.times[ranking[0]] + 1.0
        }
        return [candidate for candidate in near if candidate in chosen]

    @property
    def runners_up(self) -> tuple[Pick, ...]:
        if self.earlier:
            return tuple(pick for pick in self.earlier.runners_up if pick.place in self.allowed)
        finalists = self.finalists
        return tuple(self.picks[c] for c in self._within(1.5) if c not in finalists and c in self.picks)[:_RUNNERS_UP]

    def _within(self, factor: float) -> list[Candidate]:
        limit = factor * min(self.times.values()) + 1.0
        return [candidate for candidate in self.ranking if self.times[candidate] < limit]


class TimedChoice:
    def __init__(
        self,
        graph: Graph,
        tasks: Sequence[Task],
        route: Route,
        device: "CudaDevice",
        pool: CompilePool,
        timings: TimingCache,
        progress: Progress,
        history: History | None = None,
    ) -> None:
        self._history, self._cut_short = history or History(), False
        self._graph, self._tasks, self._route = graph, tasks, route
        self._device, self._pool, self._timings, self._progress = device, pool, timings, progress
        self._target, self._triton = target_of(device), triton_version()
        self._tactics = cache(partial(_tactics_on, self._target))
        symbols = {leaf for spec in graph.inputs for size in spec.sizes for leaf in leaves(size)}
        self._sizes = {leaf.name: leaf.opt for leaf in sorted(symbols, key=repr) if isinstance(leaf, Symbol)}
        weights = {tensor for task in tasks for tensor in task.tensors if isinstance(tensor, Weight)}
        self._cold = sum(w.values.size * w.dtype.itemsize for w in weights) > device.info.l2_bytes // 2

    def choose(self) -> dict[Group, Candidate]:
        """The heaviest groups go first, so that their variants compile while the others are timed."""
        shortlists, total = list(self._shortlists()), 0.0
        # A long kernel that started last would compile alone, with the other cores idle.
        for candidate in sorted(chain(*(each.entrants for each in shortlists)), key=_is_long, reverse=True):
            submit(candidate, self._pool)
        for done, each in enumerate(shortlists):
            try:
                if not self._cut_short:
                    self._progress(TIMING, done, len(shortlists))
            except FinishEarly:
                self._cut_short = True
                self._drop_uncompiled(shortlists[done:])
            if fault(each.plainest, self._pool, self._target):
                submit_fallbacks(each.group, each.plain, self._pool)
            self._time(each)
            total += each.weight
            if self._times_whole_model and not each.earlier and each.weight > _HOT * total:
                each.variants = self._compiling(each, self._variants(each))
        self._progress(TIMING, len(shortlists), len(shortlists))
        shortlists.sort(key=lambda each: -each.weight)
        hot = [each for each in shortlists if each.weight > _HOT * total]
        winners = self._winners(shortlists, hot)
        favourites = self._controlled(self._refined(winners, hot))
        choices = {each.group: self._checked(each, favourites[each.group]) for each in shortlists}
        for each in shortlists:
            pick, sound = each.picks.get(winners[each.group]), choices[each.group] == favourites[each.group]
            if pick and sound and not each.earlier and not self._cut_short:
                outcome = Outcome(each.allowed, pick, min(each.times.values()), each.runners_up)
                self._history.outcomes.setdefault(self._history_key(each.group), []).append(outcome)
        return choices

    def _shortlists(self) -> Iterator[_Shortlist]:
        """Each starts compiling its first few entrants, which even a build that finishes early needs."""
        uses = Counter(task.group for task in self._tasks)
        every = {group: self._tactics(group, self._route) for group in uses}
        weight = {group: math.sqrt(uses[group] * (every[group][0].estimate + 1000)) for group in uses}
        for group, task in sorted(distinct(self._tasks).items(), key=lambda pair: -weight[pair[0]]):
            places = {id(tactic): place for place, tactic in enumerate(every[group])}
            ranked = allowed(every[group], self._route)
            plain = [tactic for tactic in every[group] if not tactic.traits]
            plain = plain or [tactic for tactic in every[group] if tactic.traits == {STAGE_OPERANDS}] or every[group]
            each = _Shortlist(task, uses[group], frozenset(places[id(tactic)] for tactic in ranked), plain)
            earlier = self._history.outcome(key := self._history_key(group), each.allowed)
            if earlier and (winner := self._written(each, earlier.winner)):
                each.earlier, each.entrants = earlier, [winner]
            else:
                share = self._route[BUDGET] * weight[group] / sum(weight.values())
                count = max(min(round(share), self._route[BUDGET] // _share_limit(group)), 2)
                if self._history.has_searched(key, each.allowed):  # Its best few have lost to a tactic ruled out now.
                    count = min(count, _FINALISTS)
                listed = shortlist(ranked, count)
                if self._target.capability == _FITTED and self._route[BUDGET] <= BUDGET.default:
                    listed = without_long_shots(listed)
                for tactic in listed:
                    candidate = tactic.write()
                    each.picks[candidate] = pick = Pick(places[id(tactic)], candidate.name)
                    each.written[pick] = candidate
                each.entrants = list(each.picks)
            for candidate in (each.plainest, *each.entrants[:_FEWEST]):
                submit(candidate, self._pool)
            yield each

    def _drop_uncompiled(self, shortlists: Sequence[_Shortlist]) -> None:
        for each in shortlists:
            for candidate in each.entrants[_FEWEST:]:
                futures = [self._pool.submit(call.source) for call in candidate.calls if call.source]
                if pending := [future for future in futures if not future.done()]:
                    each.entrants.remove(candidate)
                    for future in pending:
                        future.cancel()

    def _time(self, each: _Shortlist) -> None:
        """Each of its candidates alone."""
        usable = self._usable(each.entrants)
        if each.earlier and usable:
            each.times = {usable[0]: each.earlier.microseconds}
            return
        candidates = [variant for candidate in usable for variant in self._with_algorithms(each, candidate)]
        candidates = candidates or [first_usable(each.task, each.plain, self._pool, self._target)]
        records = {candidate: self._recalled("time", [candidate]) for candidate in candidates}
        if missing := [candidate for candidate, record in records.items() if record is None]:
            chains = [self._timer.chain(each.group, candidate, self._cold) for candidate in missing]
            for candidate, microseconds in zip(missing, self._timer.microseconds(chains), strict=True):
                records[candidate] = record = {"us": round(microseconds, 3), "tactic": candidate.name}
                self._remember("time", [candidate], record)
        each.times = {candidate: float((record or {}).get("us", math.inf)) for candidate, record in records.items()}
        listing = "; ".join(f"{candidate.name}: {each.times[candidate]:.2f}" for candidate in each.ranking)
        _log.debug("%d x %s of %s, in microseconds: %s", each.uses, each.group.kind, each.task.origins[:1], listing)

    def _with_algorithms(self, each: _Shortlist, candidate: Candidate) -> Iterator[Candidate]:
        """A candidate that calls a library, once for each of the library's own suggestions."""
        if (gemm := library_call(candidate)) is None:
            yield candidate
            return
        limit = _SPARSE_ALGORITHMS if gemm.sparse else _ALGORITHMS
        for algorithm in self._device.gemm_algorithms(gemm, self._sizes, limit):
            variant = with_algorithm(candidate, algorithm)
            each.picks[variant] = replace(each.picks[candidate], algorithm=algorithm)
            yield variant

    def _winners(self, shortlists: Sequence[_Shortlist], hot: Sequence[_Shortlist]) -> dict[Group, Candidate]:
        if not self._times_whole_model:
            return {each.group: each.ranking[0] for each in shortlists}
        finalists = {each.group: each.finalists + (each.variants if each in hot else []) for each in shortlists}
        return self._in_place({group: list(dict.fromkeys(each)) for group, each in finalists.items()})

    def _variants(self, each: _Shortlist) -> Iterator[Pick]:
        """The best kernels, with other ways to share the GPU with their neighbours. Timing alone cannot rank these."""
        if self._route[DEPENDENT] and self._route[RELEASE] == RELEASE.default and self._target.hopper:
            rankings = _by_language(c for c in each.finalists if c in each.picks and not library_call(c))
            for candidate in (c for ranking in rankings for c in ranking[: _VARIED if each.uses > 1 else 1]):
                releases = ["late", "early"] if each.times[candidate] < _BRIEF else ["late"]
                releases = [] if _is_long(candidate) or isinstance(each.group, Custom) else releases
                yield replace(pick := each.picks[candidate], spread=True)
                for released in (pick.setting(RELEASE, value) for value in releases):
                    yield from (released, replace(released, spread=True))

    def _refined(self, winners: Mapping[Group, Candidate], hot: Sequence[_Shortlist]) -> dict[Group, Candidate]:
        """With `-tactic.per_kernel`: the runners-up, then each launch knob in turn, keeping each change that wins."""
        choices, refined = dict(winners), self._history.refined
        if not self._route[PER_KERNEL] or not self._times_whole_model:
            return choices
        picks = {each: each.picks[winners[each.group]] for each in hot if winners[each.group] in each.picks}
        keys = {each: (self._history_key(each.group), each.runners_up, pick) for each, pick in picks.items()}
        known = {each: self._compiling(each, [refined[key]]) for each, key in keys.items() if key in refined}
        choices |= {each.group: candidate for each in known for candidate in self._usable(known[each])}
        fresh = [each for each in keys if each not in known]
        for knob in (None, *(knob for knob in _PER_KERNEL_KNOBS if knob not in self._route)):
            changes = {each: _changes(each, each.picks[choices[each.group]], knob) for each in fresh}
            rivals = {each.group: self._compiling(each, changes[each]) for each in fresh}
            finalists = {group: [own, *self._usable(rivals.get(group, ()))] for group, own in choices.items()}
            choices = self._in_place({group: _distinct(each) for group, each in finalists.items()})
            if self._cut_short:
                return choices
        refined |= {keys[each]: each.picks[choices[each.group]] for each in fresh}
        return choices

    def _controlled(self, favourites: dict[Group, Candidate]) -> dict[Group, Candidate]:
        """Gives the hottest kernels the route's ptxas controls, and with a search tries others on them."""
        hottest = [group for group, candidate in favourites.items() if ptxas.is_compiled(candidate)]
        searches, options = self._route[ptxas.SEARCH] and not self._cut_short, {}
        for group in hottest[: self._route[ptxas.KERNELS]]:
            rivals = ptxas.rivals(favourites[group], self._route) if searches else ()
            options[group] = [ptxas.controlled(favourites[group], self._route), *rivals]
        for candidate in chain(*options.values()):
            submit(candidate, self._pool)
        finalists = {group: [candidate] for group, candidate in favourites.items()}
        for group, each in options.items():
            if reason := fault(each[0], self._pool, self._target):
                _log.warning("Tactic %s keeps ptxas's defaults. %s", favourites[group].name, reason)
                each[0] = favourites[group]
            binaries: dict[tuple[bytes, ...], Candidate] = {}
            for candidate in self._usable(each):
                cubins = (self._pool.submit(call.source).result().cubin for call in candidate.calls if call.source)
                binaries.setdefault(tuple(cubins), candidate)
            finalists[group] = list(binaries.values())
        keys = {group: (self._history_key(group), *finalists[group]) for group in options}
        known = self._history.controlled
        choices = self._in_place(finalists | {group: [known[key]] for group, key in keys.items() if key in known})
        if not self._cut_short:
            known |= {key: choices[group] for group, key in keys.items()}
        return choices

    def _in_place(self, finalists: Mapping[Group, Sequence[Candidate]]) -> dict[Group, Candidate]:
        """The best of each group's finalists, by the time of the whole model. The first of each must be usable."""
        counts = list(map(len, finalists.values()))
        if max(counts, default=1) == 1:
            return {group: each[0] for group, each in finalists.items()}
        place = {group: number for number, group in enumerate(finalists)}
        what = f"rehearsal {[place[task.group] for task in self._tasks]}"  # Stored caches have this word in their keys.
        candidates = list(chain(*finalists.values()))
        record = self._recalled(what, candidates) or {}
        stored = record.get("chosen", ())
        if len(stored) != len(counts) or any(number >= count for number, count in zip(stored, counts, strict=True)):
            program = self._graph, self._tasks, finalists, self._route, self._history.packer
            chosen, cut_short = choose_in_place(self._timer, *program, self._progress, self._usable)
            record = {"chosen": [each.index(chosen[group]) for group, each in finalists.items()]}
            self._cut_short |= cut_short
            if not cut_short:
                self._remember(what, candidates, record)
        return {group: each[number] for (group, each), number in zip(finalists.items(), record["chosen"], strict=True)}

    def _checked(self, each: _Shortlist, favourite: Candidate) -> Candidate:
        reference = first_usable(each.task, each.plain, self._pool, self._target)
        expected = cache(lambda: self._timer.results(each.task, reference))
        for candidate in dict.fromkeys((favourite, *each.ranking)):
            if candidate == reference:
                break
            key = self._key("check", [candidate, reference])
            if (record := self._timings.get(key)) is None:
                record = {"agrees": agree(each.group, self._timer.results(each.task, candidate), expected())}
                self._timings.put(key, record)
            if record.get("agrees"):
                return candidate
            names = ", ".join(each.task.origins)
            _log.warning(
                "Tactic %s gives other results than %s for %s, and is not used.", candidate.name, reference.name, names
            )
        return reference

    @property
    def _times_whole_model(self) -> bool:
        return self._route[REHEARSE] and len(self._tasks) > 1 and not self._cut_short

    def _written(self, each: _Shortlist, pick: Pick) -> Candidate | None:
        if pick not in each.written:
            if pick.spread:
                plain = self._written(each, replace(pick, spread=False))
                each.written[pick] = (plain and self._route[DEPENDENT] and spread_out(plain, self._target)) or plain
            else:
                each.written[pick] = pick.write(partial(self._tactics, each.group), self._route)
        if candidate := each.written[pick]:
            each.picks.setdefault(candidate, pick)
        return candidate

    def _compiling(self, each: _Shortlist, picks: Iterable[Pick]) -> list[Candidate]:
        """Writes them, and starts their compilation."""
        candidates = list(filter(None, (self._written(each, pick) for pick in picks)))
        for candidate in candidates:
            submit(candidate, self._pool)
        return candidates

    def _usable(self, candidates: Iterable[Candidate]) -> list[Candidate]:
        return [candidate for candidate in candidates if not fault(candidate, self._pool, self._target)]

    def _history_key(self, group: Group) -> Hashable:
        """Whatever decides how hard a group's tactics are searched, and under what conditions they are timed.

        Each precision starts afresh, so that its first route, which others are compared with, is a plain build.
        """
        effort = self._route[PRECISION], self._route[BUDGET], self._route[REHEARSE], self._route[BORROW]
        return group, *self._sizes.items(), self._cold, *effort

    def _recalled(self, what: str, candidates: Sequence[Candidate]) -> dict[str, Any] | None:
        record = self._timings.get(self._key(what, candidates))
        if record is None and self._route[BORROW]:
            return self._timings.get(self._key(what, candidates, any_gpu=True))
        return record

    def _remember(self, what: str, candidates: Sequence[Candidate], record: dict[str, Any]) -> None:
        """Checks of results do not come through here, so they are never borrowed."""
        self._timings.put(self._key(what, candidates), record)
        if self._timings.get(shared := self._key(what, candidates, any_gpu=True)) is None:
            self._timings.put(shared, record)

    def _key(self, what: str, candidates: Sequence[Candidate], any_gpu: bool = False) -> str:
        calls = [call.call for candidate in candidates for call in candidate.calls]
        library = self._device.library_version() if any(isinstance(call, Gemm) for call in calls) else None
        gpu = () if any_gpu else (self._cold, self._device.info.name, self._target)
        facts = what, calls, self._sizes, *gpu, self._triton, library
        return hashlib.sha256(repr(facts).encode()).hexdigest()[:32]

    @cached_property
    def _timer(self) -> TacticTimer:
        device, pool = self._device, self._pool

        @cache
        def load(source: KernelSource) -> Any:
            return device.load(pool.submit(source).result())

        return TacticTimer(device, load, self._sizes, flush=max(3 * device.info.l2_bytes, 64 << 20))


def _tactics_on(target: Target, group: Group, route: Route) -> list[Tactic]:
    return tactics(group, target, route)


def _is_long(candidate: Candidate) -> bool:
    return any(call.source and call.source.text.count("\n") > _LONG for call in candidate.calls)


def _by_language(candidates: Iterable[Candidate]) -> Iterable[list[Candidate]]:
    """Triton, CUDA or a library, going by the last call."""
    found: dict[type, list[Candidate]] = {}
    for candidate in candidates:
        found.setdefault(type(candidate.calls[-1].source), []).append(candidate)
    return found.values()


def _changes(each: _Shortlist, pick: Pick, knob: Knob[Any] | None) -> Iterable[Pick]:
    """With no knob, other tactics."""
    if knob is None:
        return each.runners_up
    return [pick.setting(knob, value) for value in knob.values if value != knob.default]


def _distinct(candidates: Iterable[Candidate]) -> list[Candidate]:
    """Without those that differ from an earlier one only in name, as when a knob does nothing to a kernel."""
    found: dict[Hashable, Candidate] = {}
    for candidate in candidates:
        found.setdefault(tuple(call.call for call in candidate.calls), candidate)
    return list(found.values())


def _share_limit(group: Group) -> int:
    """Unrolled filters are slow to write and to compile, and their estimates rank them well."""
    return 80 if isinstance(group, Window) else 12


def target_of(device: "CudaDevice") -> Target:
    info = device.info
    return Target(info.capability, info.multiprocessors, info.shared_per_block, has_nvrtc())
