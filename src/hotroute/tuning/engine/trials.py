"""Runs a model's trials on one worker, and decides which engines that worker keeps."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any

from hotroute.core.accuracy.gate import Verdict
from hotroute.core.tensors import Feed
from hotroute.tuning.driver import Driver
from hotroute.tuning.engine.accuracy import Refusal, RouteGate
from hotroute.tuning.engine.engines import Engines, OutOfTime
from hotroute.tuning.engine.loudness import hardest
from hotroute.tuning.engine.probes import Probe
from hotroute.tuning.engine.routes import PRECISION, Routes, is_narrow, need_settled_timing, precision_of
from hotroute.tuning.evaluator import BuiltRoute, Evaluator
from hotroute.tuning.final import finalists
from hotroute.tuning.trial import Config, Status, Trial, ranked, route_text
from hotroute.tuning.worker import Failure

_SLOW_PROBES_SECONDS = 0.5
_REFUSED = "refused"
"""In the details of the default route's trial: the probes that it raises an error for, as any route then may."""
GATE = "gate"
"""There too: the record of the gate, for the plans that are built from a journal."""


class EngineTrials(Evaluator):
    timing_seconds, fewest_rounds, times_inaccurate = 2.0, 2, True

    def __init__(
        self, driver: Driver, engines: Engines, routes: Routes, gate: RouteGate, save_all: str | None, device: str
    ) -> None:
        super().__init__(driver.rng, driver.clock)
        self._driver, self._engines, self._routes, self._gate, self._save_all = driver, engines, routes, gate, save_all
        self._device, self._settled = device, False
        self._lost_anchors: set[str] = set()
        self._refused: dict[str, str] = {}
        self._earlier: Sequence[Trial] = ()
        """The trials before the one that is running. In the final there are none."""

    def build(self, config: Config) -> BuiltRoute:
        return self._engines.build(route_text(config))

    def check(self, config: Config) -> Verdict:
        route, default = route_text(config), next(iter(self._driver.trials), None)
        if not (verdict := self._gate.on_samples(on_samples := self._engines.run(route))).passed:
            return verdict
        if self._engines.probe_seconds > _SLOW_PROBES_SECONDS and self._rounds_as_one_that_passed(config, verdict):
            return verdict
        probes = self._gate.probes(is_narrow(config), without=default.details.get(_REFUSED, ()) if default else ())
        for probe, output in zip(probes, self._engines.probe(route, [probe.feed for probe in probes]), strict=True):
            if default is None and isinstance(output, Refusal):
                self._refused[probe.description] = output.message
                continue
            for each, answer in chain([(probe, output)], self._hardest(route, probe, isinstance(output, Refusal))):
                if failed := self._gate.on_probe(each, answer, on_samples):
                    return failed
        return verdict

    def time(self, config: Config) -> float:
        return self._engines.time(route_text(config), self._settled)

    def compare(self, configs: Iterable[Config]) -> None:
        """Says which routes are timed next, which decides whether each timing waits for the clock to settle."""
        self._settled = need_settled_timing(self._device, configs)

    def evaluate(self, index: int, config: Config) -> Trial | None:
        """None if the budget ran out first."""
        earlier = self._earlier = self._driver.trials.copy()
        try:
            anchor = self._prepare(config, earlier)
            self.compare([config, anchor.config] if anchor else [config])
            start = self.clock()
            trial = self.attempt(self._saved(Trial(index, config, Status.OK)), earlier, anchor)
        except OutOfTime:
            return None
        except Failure as failure:
            trial = Trial(index, config, failure.status, message=str(failure))
        finally:
            self._earlier = ()
        if not earlier:
            trial = replace(trial, details={**trial.details, GATE: self._gate.gate.to_json()})
        if not earlier and self._refused:
            trial = replace(trial, details={**trial.details, _REFUSED: list(self._refused)})
            for description, message in self._refused.items():
                self._driver.warn(f"The default route refuses {description}: {message}")
        return replace(trial, seconds=self.clock() - start)

    def _hardest(self, route: str, probe: Probe, refused: bool) -> Iterator[tuple[Probe, Feed]]:
        def answer(route: str, feed: Feed) -> Any:
            return self._engines.probe(route, [feed])[0]

        if probe.amplified and any(trial.ok for trial in self._driver.trials[:1]):
            self.build(default := self._routes.default)
            yield from hardest(probe, refused, partial(answer, route), partial(answer, route_text(default)))

    def _rounds_as_one_that_passed(self, config: Config, verdict: Verdict) -> bool:
        """As a route that differs only in its threads does. Should it win, the final still runs its probes."""
        alike = (trial for trial in self._earlier if precision_of(trial.config) == precision_of(config))
        return any(trial.ok and trial.losses == verdict.losses for trial in alike)

    def _saved(self, trial: Trial) -> Trial:
        """Saving comes before any run, which may cost the worker."""
        if self._save_all is None or trial.index < 0:
            return trial
        self.build(trial.config)
        self._engines.save(trial.route, self._gate.gate, path := f"{self._save_all}.iter{trial.index}")
        return replace(trial, details={"plan": path})

    def _prepare(self, config: Config, earlier: Sequence[Trial]) -> Trial | None:
        """Frees the engines that the final will not need, and returns the trial to time this one against.

        That is the first trial of the same precision: one far slower would run at other clock speeds, and for long.
        """
        timed = [trial for trial in earlier if trial.value is not None and trial.route not in self._lost_anchors]

        def anchor_of(config: Config) -> list[Trial]:
            same = [trial for trial in timed if trial.config.get(PRECISION) == config.get(PRECISION)]
            alike = [trial for trial in same if precision_of(trial.config) == precision_of(config)]
            return (alike or same or timed)[:1]

        best, anchors = finalists(ranked(earlier)), anchor_of(config)
        baseline = [trial for trial in timed if trial.config == self._routes.baseline]
        needed = [*anchors, *baseline, *best, *(anchor_of(best[0].config) if best else ())]
        self._engines.keep([route_text(self._routes.default), *(trial.route for trial in needed)])
        for anchor in anchors:
            try:
                self.build(anchor.config)
            except Failure:
                self._lost_anchors.add(anchor.route)
                return self._prepare(config, earlier)
            return anchor
        return None
