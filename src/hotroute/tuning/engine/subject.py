"""A model as the subject of a sweep: its gate, the stages of its search, and the routes of its final."""

import math
import os
import statistics
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, closing
from functools import cache, partial
from typing import TYPE_CHECKING, Any

from hotroute.core.engine import Engine, Progress
from hotroute.core.files import scratch_folder
from hotroute.core.timing import FEWEST_PAIRS
from hotroute.tuning.driver import Driver
from hotroute.tuning.engine.accuracy import RouteGate
from hotroute.tuning.engine.engines import Engines
from hotroute.tuning.engine.pool import LocalPool, WorkerPool
from hotroute.tuning.engine.request import EngineRequest
from hotroute.tuning.engine.result import Baseline, TuneResult
from hotroute.tuning.engine.routes import PRECISION, Routes, need_settled_timing, precision_of, worth_their_loss
from hotroute.tuning.engine.summary import why_nothing_passed
from hotroute.tuning.engine.trials import EngineTrials
from hotroute.tuning.engine.worker import EngineWorker, Tunable
from hotroute.tuning.events import Started
from hotroute.tuning.final import PROOF_ROUNDS, RACE_ROUNDS, Decision, Final, Finalists, finalists
from hotroute.tuning.journal import read_trials
from hotroute.tuning.strategies.registry import Search, check_size
from hotroute.tuning.sweep import Executor, Stop
from hotroute.tuning.trial import Config, NothingPassed, Trial, pareto_front, ranked, route_text
from hotroute.tuning.worker import Failure, Subprocess, Worker

if TYPE_CHECKING:
    from hotroute.tuning.engine.cluster.selector import WorkerSelector

_LOADING_SECONDS = 5.0
"""Kept back for saving the winner and loading it."""
_FINAL_SECONDS = 30.0
_SETTLED_FINAL_SECONDS = 12.0
"""Its timings are long, so that a few suffice."""
_FINAL_SHARE = 0.25
_FINAL_ENGINES = 4
_QUICK_REFERENCES_SECONDS = 1.0
_ORDERED = ("fast", "full", "mixed", "mixed-fast")


class EngineSubject:
    """`load` opens the winner's plan in this process.

    The engines live on the `selector`'s workers if there is one, and otherwise in what `start_worker` returns.
    `caveat` becomes a warning once the model has opened, so that a refusal of the model stands alone.
    """

    def __init__(
        self,
        driver: Driver,
        model: Tunable,
        request: EngineRequest,
        load: Callable[[str], Engine],
        start_worker: Callable[[Callable[[Progress], object], Progress], Worker] = Subprocess,
        selector: "WorkerSelector | None" = None,
        caveat: str | None = None,
    ) -> None:
        self._driver, self._model, self._request, self._load, self._caveat = driver, model, request, load, caveat
        self._pool: WorkerPool
        worker = partial(EngineWorker, model, clock=driver.clock)
        if selector is None:
            self._pool = LocalPool(Engines(start_worker(worker, driver.progress), request.timeout, driver.clock))
        else:
            from hotroute.tuning.engine.cluster.pool import DaskPool

            self._pool = DaskPool(selector, worker, request.timeout, driver.warn)

    def open(self, resources: ExitStack) -> None:
        request = self._request
        # The engine keeps its file open, and does not need the name.
        self._plan = os.path.join(resources.enter_context(scratch_folder()), "winner.plan")
        self._workers = resources.enter_context(ExitStack())
        self._workers.enter_context(closing(self._pool))
        self._driver.progress("opening the model", 0, 1)
        knobs = self._pool.attempt(Engines.open)
        self._ask("start_references", self._driver.budget, request.chooses_precision)
        if self._caveat:
            self._driver.warn(self._caveat)
        self._routes = Routes(knobs, cache(self._suggest), request.space, request.precision, self._ask("allows_narrow"))
        if request.space is not None:  # Otherwise each stage has a space of its own.
            check_size(self._routes.space, request.search)
        self._hints = [] if request.hints is None else self._routes.hints(read_trials(request.hints))

    def fingerprints(self) -> Mapping[str, Any]:
        return {**self._ask("fingerprints"), **self._request.fingerprints()}

    def rescores(self) -> bool:
        return True

    def start(self) -> Executor:
        driver, request = self._driver, self._request
        if not self._ask("has_references", _QUICK_REFERENCES_SECONDS):
            self._pool.attempt(self._build_default)  # It needs none of them.
        with driver.preparing():
            references = self._ask("references", driver.budget, request.chooses_precision)
            self._gate = RouteGate(references, request.metric, request.threshold)
        self._pool.attempt(self._relay_warnings)
        for warning in filter(None, [*references.warnings, self._gate.gate.looseness()]):
            driver.warn(warning)
        driver.progress("opening the model", 1, 1)

        save_all = None if request.save_all is None else os.fspath(request.save_all)
        judge = partial(EngineTrials, routes=self._routes, gate=self._gate, save_all=save_all, device=request.device)
        self._trials_on = cache(lambda engines: judge(driver, engines))

        def evaluate(engines: Engines, index: int, config: Config) -> Trial | None:
            # The first trial runs to its end whatever the budget, since there is no answer without it.
            with engines.until(self._cutoff if driver.trials else math.inf):
                return self._trials_on(engines).evaluate(index, config)

        gate = self._gate.gate
        driver.emit(Started(request.device, request.search, request.budget, gate.name, gate.threshold, driver.numbered))
        return self._pool.executor(evaluate)

    def search(self) -> None:
        driver, routes, search = self._driver, self._routes, self._request.search

        def build_default(engines: Engines) -> None:
            with engines.until(self._deadline):
                self._build_default(engines)

        self._pool.warm_up(build_default)
        if search == "full" and next(routes.space.points()) != routes.space.baseline:
            driver.compare_with(routes.default)
        hints = [*self._hints, *(() if search in _ORDERED else routes.hints(driver.outdated))]
        # The default goes by itself, since the others are timed against it.
        if driver.explore([routes.default], self._has_time) and driver.explore(hints, self._has_time):
            for space, strategy in routes.stages(search, driver.trials):  # Working out a stage takes time too.
                if not driver.explore(Search(space, strategy, self._request.seed), self._has_time):
                    break

    def decide(self, deadline: float) -> Decision | None:
        """Saves the very engine that the final measured and checked."""
        driver = self._driver

        def final(engines: Engines) -> Decision | None:
            until = deadline - self._loading_seconds - engines.check_seconds
            trials, default = self._trials_on(engines), self._routes.default
            final = Final(trials, driver.trials, default, until, driver.progress, driver.warn, _FINAL_SECONDS)
            decision = final.decide(partial(self._line_up, engines))
            driver.drop(final.dropped)
            if decision:
                engines.save(route := route_text(decision.winner), self._gate.gate, self._plan)
                self._relay_warnings(engines)
                for name, reason in engines.held[route].details["overrides"].items():
                    driver.warn(f"-{name} is not as asked: {reason}.")
            return decision

        self._pool.halt()
        return self._pool.attempt(final, next((trial.route for trial in ranked(driver.trials)), None))

    def result(self, decision: Decision | None) -> TuneResult:
        driver, gate, default = self._driver, self._gate.gate, self._routes.default
        self._workers.close()
        if decision is None:
            out_of_time = driver.stopped is Stop.BUDGET and not driver.out_of_trials
            message = why_nothing_passed(driver.trials, gate.threshold, out_of_time)
            raise NothingPassed(message, driver.numbered, (gate.name, gate.threshold))
        if not (first := driver.trials[0]).ok:
            driver.warn(f"The default route '{first.route}' failed ({first.status}): {first.message}")
        winner, rival = decision.winner, decision.lineup.rivals[-1]
        gain = decision.gain(default, winner)
        unproven = decision.gain(default, rival) if winner == default != rival else None
        scored = [t for t in driver.numbered if None not in (t.value, t.loss) and t.fingerprint not in decision.dropped]
        return TuneResult(
            engine=(engine := self._load(self._plan)),
            route=route_text(winner),
            loss=decision.loss or 0.0,
            baseline=self._baseline(decision),
            speedup=gain.speedup if gain else None,
            interval=gain.interval if gain else None,
            equal_precision=decision.gain({**default, **precision_of(winner)}, winner),
            unproven=unproven,
            time_ms=decision.time(winner) or 0.0,
            default_route=route_text(default),
            default_time_ms=decision.time(default),
            device=self._request.device,
            metric=gate.name,
            threshold=gate.threshold,
            frontier=tuple(pareto_front(scored, lambda trial: (trial.value or 0, trial.loss or 0))),
            trials=driver.numbered,
            stopped=driver.stopped,
            out_of_trials=driver.out_of_trials,
            seconds=driver.seconds,
            warnings=tuple(driver.warnings),
            _rebuild=partial(self._model.rebuild, engine),
            _dropped=driver.dropped - {route_text(winner)},
        )

    def _line_up(self, engines: Engines, final: Final, passed: Sequence[Trial]) -> Finalists:
        """The fastest route must beat the default at its own precision, which must beat the default."""
        routes, best = self._routes, finalists(worth_their_loss(passed))

        def affordable(configs: Sequence[Config]) -> list[Config]:
            unbuilt = [config for config in configs if route_text(config) not in engines.held]
            in_time = self._driver.clock() + len(unbuilt) * engines.build_seconds < final.deadline
            return [config for config in configs if in_time or config not in unbuilt]

        entered = [best[0].config, *affordable([trial.config for trial in best[1:]])]
        best = [trial for trial in best if trial.config in entered]
        racing = [trial for trial in best if final.enter(trial.config) != routes.default] or best
        if need_settled_timing(self._request.device, [routes.default, *entered]):
            final.most_seconds = _SETTLED_FINAL_SECONDS
        self._trials_on(engines).compare(trial.config for trial in racing)
        fastest = final.race(racing)
        others = []
        if routes.baseline is not None:
            # A resumed sweep holds no engines, and must still give the figure that it leads with.
            tried = any(trial.config == routes.baseline for trial in self._driver.trials)
            others = [routes.baseline] if tried else affordable([routes.baseline])
            others += affordable([routes.bare(fastest), routes.bare(routes.default)]) if others else []
        self._trials_on(engines).compare([routes.default, fastest, *others])
        return Finalists([{**routes.default, **precision_of(fastest)}, fastest], others)

    def _baseline(self, decision: Decision) -> Baseline | None:
        config, winner = self._routes.baseline, decision.winner
        if config is None or (gain := decision.gain(config, winner)) is None:
            return None
        return Baseline(
            name="a plain fp16 build" if config.get(PRECISION) == "fp16" else "ONNX Runtime's default",
            route=route_text(config),
            time_ms=decision.time(config) or 0.0,
            passed=next((trial.ok for trial in self._driver.trials if trial.config == config), None),
            gain=gain,
            from_precision=decision.gain(config, self._routes.bare(winner)),
            from_knobs=decision.gain(self._routes.bare(winner), winner),
        )

    def _has_time(self) -> bool:
        """Whether one more trial of the usual length leaves time for the final."""
        if not (trials := self._driver.trials):
            return True
        # The first trial fills the compiler's caches and a repeated program is not timed, so neither is typical.
        usual = statistics.median([trial.seconds for trial in trials[1:] if trial.same_as is None][-9:] or [0])
        return self._driver.clock() + usual < self._cutoff

    @property
    def _loading_seconds(self) -> float:
        return min(_LOADING_SECONDS, self._driver.budget / 20)

    @property
    def _deadline(self) -> float:
        return self._driver.deadline - self._loading_seconds

    @property
    def _cutoff(self) -> float:
        """When the search must end, to leave time for the final."""
        return self._deadline - max(map(self._final_seconds, self._pool.members), default=0)

    def _final_seconds(self, engines: Engines) -> float:
        one_round = _FINAL_ENGINES * engines.block_seconds
        settled = need_settled_timing(self._request.device, (trial.config for trial in self._driver.trials))
        wanted = _SETTLED_FINAL_SECONDS if settled else min((RACE_ROUNDS + PROOF_ROUNDS) * one_round, _FINAL_SECONDS)
        wanted = min(wanted, _FINAL_SHARE * self._driver.budget)
        return max(wanted, (FEWEST_PAIRS + 2) * one_round) + 2 * engines.check_seconds

    def _build_default(self, engines: Engines) -> None:
        try:
            engines.build(route_text(self._routes.default))
        except Failure:  # Its trial will say why.
            return

    def _suggest(self, base: str) -> Any:
        with self._driver.preparing():  # The compiler takes the measurements that `base` needs.
            return self._ask("space", base)

    def _ask(self, method: str, *arguments: Any) -> Any:
        return self._pool.attempt(lambda engines: engines.ask(method, *arguments))

    def _relay_warnings(self, engines: Engines) -> None:
        for message in engines.ask("warnings"):
            self._driver.warn(message)
