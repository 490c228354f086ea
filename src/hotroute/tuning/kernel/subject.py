"""A kernel as the subject of a sweep: its gate, the stages of its search, and the routes of its final."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from hotroute.core.accuracy.metrics import RELATIVE
from hotroute.core.errors import Error
from hotroute.tuning.driver import Driver
from hotroute.tuning.final import Decision, Final, Finalists, finalists
from hotroute.tuning.kernel.accuracy import KernelGate
from hotroute.tuning.kernel.builds import Builds, as_failure
from hotroute.tuning.kernel.harness import TIME, Harness, read_source
from hotroute.tuning.kernel.knobs import Knobs
from hotroute.tuning.kernel.request import KernelRequest
from hotroute.tuning.kernel.result import KernelResult
from hotroute.tuning.kernel.sandbox import Sandbox
from hotroute.tuning.kernel.trials import KernelTrials
from hotroute.tuning.space import Space
from hotroute.tuning.strategies.registry import Search
from hotroute.tuning.sweep import Executor
from hotroute.tuning.trial import Config, NothingPassed, Trial, pareto_front, ranked, route_text, status_counts
from hotroute.tuning.worker import Failure

_SMALL_SPACE = 100
"""Up to this size, `auto` tries every route."""
_BUILDING_SHARE, _TRYING_SHARE = 0.75, 0.9
"""Of the budget of a timed sweep. The rest is the final's."""


class KernelSubject:
    def __init__(
        self, driver: Driver, harness: Harness[Any], request: KernelRequest, sandboxes: Sequence[Sandbox], folder: Path
    ) -> None:
        self._driver, self._harness, self._request = driver, harness, request
        self._checked = request.timed and harness.samples > 0
        if not self._checked and (request.metric is not None or request.threshold is not None):
            raise Error("A metric or threshold needs outputs: use the time objective, and {output} in a command")
        self._knobs = Knobs(harness, request, self._checked)
        self._builds = Builds(harness, self._knobs, sandboxes, folder)
        self._gate: KernelGate | None = None

    def open(self, resources: ExitStack) -> None:
        """The default route's outputs are the references."""
        warn = self._driver.warn
        if not self._request.timed:
            return warn("The winner was compiled but not run: its answers are unchecked, and it may be no faster")
        try:
            built = self._builds[self._knobs.default]
            if not self._checked:
                return warn("The command has no {output}, so only its exit status vouches for its answers")
            with as_failure():
                references = self._harness.outputs(built)
        except Failure as failure:
            raise self._no_baseline(str(failure)) from failure
        if len(references) == 1:
            warn("Outputs are compared on one input only; give several, one of them of an awkward size")
        self._gate = KernelGate(references, self._request.metric, self._request.threshold)

    def fingerprints(self) -> Mapping[str, Any]:
        default, gate = None, self._gate
        with suppress(Failure):
            default = self._builds[self._knobs.default]
        return {
            **self._harness.environment,
            **self._harness.fingerprints(default),
            **self._knobs.fingerprints,
            "objectives": self._request.objectives,
            "metric": gate and gate.name,
            "threshold": gate and gate.threshold,
            **(gate.fingerprints() if gate else {}),
            "search": self._request.search,
            "seed": self._request.seed,
        }

    def rescores(self) -> bool:
        return self._gate is not None and self._gate.metric is RELATIVE

    def start(self) -> Executor:
        objective = self._request.objectives[0]
        self._trials = KernelTrials(self._driver, self._harness, self._knobs, self._builds, self._gate, objective)
        return self._trials

    def search(self) -> None:
        """Each stage may use an equal share of the time that is left."""
        driver, request, knobs, trials = self._driver, self._request, self._knobs, self._trials
        driver.explore([knobs.default], None)
        if request.timed and not (default := driver.trials[0]).ok:
            raise self._no_baseline(default.message + (f"; then delete {request.journal}" if request.journal else ""))
        deadline = driver.deadline - request.budget * (1 - _BUILDING_SHARE) * request.timed
        trials.cutoff = driver.deadline - request.budget * (1 - _TRYING_SHARE) if request.timed else math.inf
        stages = [(objective, *stage) for objective in request.objectives for stage in self._stages()]
        for done, (objective, space_around, strategy) in enumerate(stages):
            now = driver.clock()
            trials.deadline = now + (deadline - now) / (len(stages) - done)
            plain = [trial for trial in driver.trials if trial.ok and trial.config == knobs.plain(trial.config)]
            space = space_around((_front(plain, [objective]) or driver.trials)[0].config)
            if request.search == "auto" and space.size <= _SMALL_SPACE:
                strategy = "full"
            search = _ObjectiveSearch(objective, driver.trials, space, strategy, request.seed)
            driver.explore(search, lambda: driver.clock() < trials.deadline)
        if request.timed:  # What the controls gain shows only beside the same knobs without them.
            trials.deadline = trials.cutoff = math.inf
            driver.explore([knobs.plain(ranked(driver.trials)[0].config)], None)

    def decide(self, deadline: float) -> Decision | None:
        if not self._request.timed:
            return None
        trials, default, warn = self._driver.trials, self._knobs.default, self._driver.warn
        final = Final(self._trials, trials, default, deadline, lambda *_: None, warn, needs_default=True)
        return final.decide(self._line_up)

    def result(self, decision: Decision | None) -> KernelResult:
        driver, request, knobs, gate = self._driver, self._request, self._knobs, self._gate
        default, dropped = driver.trials[0], decision.dropped if decision else frozenset()
        # With no cap on registers nothing spills, so untimed, the default may win only if the space lists it.
        eligible = [t for t in driver.trials if request.timed or knobs.space.locate(t.config) is not None]
        passed = [trial for trial in eligible if trial.ok and trial.fingerprint not in dropped]
        if not (front := _front(passed, request.objectives)):
            raise NothingPassed(_why_nothing_passed(eligible), driver.trials)
        winner = next(trial for trial in passed if trial.config == decision.winner) if decision else front[0]
        try:
            file = self._builds[winner.config].file
        except Failure as failure:
            raise Error(f"The journal's best route, '{winner.route}', no longer builds: {failure}") from failure

        def figures(trial: Trial) -> dict[str, Any]:
            return {**trial.details.get("figures", {}), **({TIME: decision.time(trial.config)} if decision else {})}

        gain = from_knobs = from_controls = None
        if decision:
            own, *controlled = decision.lineup.rivals
            gain = decision.gain(default.config, winner.config)
            if len({trial.fingerprint for trial in passed if trial.config == knobs.plain(trial.config)}) > 1:
                from_knobs = decision.gain(default.config, own)
            from_controls = decision.gain(own, controlled[0]) if controlled else None
        return KernelResult(
            kernel=self._harness.name,
            route=winner.route,
            value=figures(winner)[request.objectives[0]],
            flags=tuple(winner.details["flags"]),
            objectives=request.objectives,
            figures=figures(winner),
            default_route=default.route,
            default_figures=figures(default),
            speedup=gain.speedup if gain else None,
            interval=gain.interval if gain else None,
            from_knobs=from_knobs,
            from_controls=from_controls,
            loss=decision.loss if decision else None,
            metric=gate.name if gate else None,
            threshold=gate.threshold if gate else None,
            front=tuple(front),
            trials=tuple(driver.trials),
            environment=self._harness.environment,
            stopped=driver.stopped,
            out_of_trials=driver.out_of_trials,
            seconds=driver.seconds,
            warnings=tuple(driver.warnings),
            binary=read_source(file) if file else None,
            _acf=knobs.acf(winner.config),
        )

    def _stages(self) -> Iterator[tuple[Callable[[Config], Space], str]]:
        """A space, given the best setting of the user's own knobs so far, and the strategy for it."""
        knobs = self._knobs
        if self._request.search != "auto":
            yield lambda best: knobs.space, self._request.search
            return
        if knobs.own_space.size > 1:
            yield lambda best: knobs.own_space, "auto"
        if len(knobs.space.axes) > len(knobs.own_space.axes):
            yield knobs.controls_over, "mixed-fast"  # It proposes two large batches, which compile side by side.

    def _line_up(self, final: Final, passed: Sequence[Trial]) -> Finalists:
        """The best of the user's own knobs, and then the best with compiler controls."""
        passed = sorted(passed, key=lambda trial: (trial.value, len(trial.config)))  # A program's shortest route.
        plain = [trial for trial in passed if trial.config == self._knobs.plain(trial.config)]
        without_controls = {trial.fingerprint for trial in plain}
        groups = finalists(plain), finalists(trial for trial in passed if trial.fingerprint not in without_controls)
        self._builds.prepare(trial.config for group in groups for trial in group)
        return Finalists([final.race(group) for group in groups if group])

    def _no_baseline(self, reason: str) -> Error:
        route = route_text(self._knobs.default)
        return Error(f"The default route{route and f' {route!r}'} must work, to be compared with, but: {reason}")


class _ObjectiveSearch(Search):
    """A search that hears one objective of each trial, which need not be the first."""

    def __init__(self, objective: str, trials: Sequence[Trial], space: Space, strategy: str, seed: int) -> None:
        super().__init__(space, strategy, seed)
        self._objective, self._trials = objective, trials

    def tell(self, config: Config, value: float | None) -> None:
        if value is not None:
            value = next(t for t in reversed(self._trials) if t.config is config).details["figures"][self._objective]
        super().tell(config, value)


def _front(trials: Iterable[Trial], objectives: Sequence[str]) -> list[Trial]:
    return pareto_front(trials, lambda trial: tuple(trial.details["figures"][name] for name in objectives))


def _why_nothing_passed(trials: Sequence[Trial]) -> str:
    if not trials:
        return "No route of the space was tried; raise the budget, or the number of trials"
    return f"No route passed ({status_counts(trials)}). The first, '{trials[0].route}': {trials[0].message}"
