"""The choice by timing: its logic on the simulator with a scripted clock, and the real thing on a GPU."""

import logging
import re
from collections import Counter
from concurrent.futures import Future
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

import hotroute
from hotroute.compiler.autotune import tactic_timer, timed, whole_model_timing
from hotroute.compiler.autotune.history import History
from hotroute.compiler.autotune.timing_cache import TimingCache
from hotroute.compiler.codegen.tactic import Call, Candidate, Tactic
from hotroute.compiler.codegen.tactics import RESIDENT, SPECIALISED, without_long_shots
from hotroute.compiler.ir.target import Target
from hotroute.compiler.knobs import KNOBS
from hotroute.compiler.space import promising
from hotroute.core.engine import REFINING, TIMING, FinishEarly, can_finish_early
from hotroute.runtime.sim.device import SimDevice
from tests.compiler.models import CASES, Case, assert_close, dense, normal
from tests.compiler.stages import imported

ROUTE = "-precision=fp16 -tactic.budget=100 -matmul.cublaslt=off"
TEXT = "(float[16, 32] x) => (float[16, 32] y) { a = MatMul(x, u)  b = Tanh(a)  c = MatMul(b, v)  y = Tanh(c) }"
TWO_LAYERS = Case(TEXT, {"u": dense(32, 32), "v": dense(32, 32)}, [{"x": normal(16, 32)}])


class ScriptedGpu(SimDevice):
    """Kernels run on the simulator, but a graph's time is whatever `cost` says of its steps' tactics."""

    info = SimpleNamespace(
        name="scripted", capability=90, multiprocessors=4, shared_per_block=227 << 10, l2_bytes=1 << 20
    )

    def __init__(self, cost):
        super().__init__()
        self.cost, self.timings = cost, 0

    def load(self, binary):
        return super().load(binary.source)

    def prepare(self, step, *rest):
        work = super().prepare(step, *rest)
        work.tactic = step.tactic
        return work

    def capture(self, works):
        def graph(stream):
            pass

        graph.tactics = [work.tactic for work in works]
        return graph

    def time(self, graph, runs, stream):
        self.timings += 1
        return self.cost(graph.tactics)


class NoCompiler:
    def submit(self, source):
        future = Future()
        future.set_result(SimpleNamespace(shared=0, source=source, cubin=source.key))
        return future


def choose(device, folder, route="", progress=lambda *_: None, history=None):
    graph, tasks = TWO_LAYERS.scheduled(ROUTE)
    timings, route = TimingCache(folder / "timings.jsonl"), KNOBS.parse(f"{ROUTE} {route}")
    choice = timed.TimedChoice(graph, tasks, route, device, NoCompiler(), timings, progress, history)
    return [candidate.name for candidate in choice.choose().values()]


def favouring(word):
    return lambda tactics: sum(0.001 if word in tactic else 0.0015 for tactic in tactics)


@pytest.mark.parametrize("word", ["resident", "s2"])
def test_the_fastest_tactic_wins_and_is_remembered(word, tmp_path):
    chosen = choose(ScriptedGpu(favouring(word)), tmp_path)
    assert all(word in name for name in chosen)
    again = ScriptedGpu(favouring("nothing"))
    assert choose(again, tmp_path) == chosen
    assert again.timings == 0


def test_another_gpus_timings_are_used_only_when_asked_for(tmp_path):
    def other():
        device = ScriptedGpu(favouring("s2"))
        device.info = SimpleNamespace(**vars(device.info) | {"name": "another"})
        return device

    chosen = choose(ScriptedGpu(favouring("resident")), tmp_path)
    assert choose(borrower := other(), tmp_path, "-tactic.borrow=on") == chosen and borrower.timings == 0
    assert all("s2" in name for name in choose(other(), tmp_path))


@pytest.mark.parametrize("damage", [rb'"chosen": [99', rb'"chosen": [0, \1', rb'"other": [\1'])
def test_a_stored_choice_that_does_not_fit_is_made_again(damage, tmp_path):
    chosen, path = choose(ScriptedGpu(favouring("s2")), tmp_path), tmp_path / "timings.jsonl"
    path.write_bytes(re.sub(rb'"chosen": \[(\d+)', damage, path.read_bytes()))
    again = ScriptedGpu(favouring("s2"))
    assert choose(again, tmp_path) == chosen and again.timings > 0


def test_a_variant_wins_only_if_it_compiles(tmp_path, monkeypatch):
    assert all("late" in name for name in choose(ScriptedGpu(favouring("late")), tmp_path))
    (tmp_path / "timings.jsonl").unlink()
    monkeypatch.setattr(timed, "fault", lambda candidate, *_: "it did not compile" * ("late" in candidate.name))
    assert not any("late" in name for name in choose(ScriptedGpu(favouring("late")), tmp_path))


def test_fallbacks_for_the_plainest_tactics_are_compiling_before_the_check_waits_for_one(tmp_path, monkeypatch):
    case = Case(TEXT, {"u": dense(32, 256), "v": dense(256, 32)}, [])
    (graph, tasks), route, device = case.scheduled(ROUTE), KNOBS.parse(ROUTE), ScriptedGpu(favouring("resident"))
    target = timed.target_of(device)
    plain = [[x.write() for x in timed.tactics(task.group, target, route) if not x.traits] for task in tasks]
    unfit, submitted, waited_for = {each[0].calls[0].source.key for each in plain}, set(), []

    class Recording(NoCompiler):
        def submit(self, source):
            submitted.add(source.key)
            future = super().submit(source)
            future.result().shared = (source.key in unfit) << 20
            return future

    def first_usable(*arguments, real=timed.first_usable):
        before = set(submitted)
        found = real(*arguments)
        waited_for.append(submitted - before)
        return found

    monkeypatch.setattr(timed, "first_usable", first_usable)
    monkeypatch.setattr(timed, "shortlist", lambda ranked, _: [x for x in ranked if RESIDENT in x.traits][:1])
    timed.TimedChoice(graph, tasks, route, device, Recording(), TimingCache(tmp_path / "t"), lambda *_: None).choose()
    assert waited_for == [set(), set()]


def test_the_knobs_with_the_slowest_trials_are_searched_last():
    space = promising(imported(TWO_LAYERS.model), KNOBS.parse("-precision=fp16"), Target.typical(90), timed=True)
    assert len(space) > 5 and [*space][-2:] == ["tactic.budget", "ptxas.search"]


def test_the_whole_model_has_the_last_word(tmp_path):
    def cost(tactics):
        alone = len(tactics) == tactic_timer._REPEATS
        return favouring("resident" if alone else "s2")(tactics)

    assert all("resident" in name for name in choose(ScriptedGpu(cost), tmp_path, "-tactic.rehearse=off"))
    assert all("s2" in name for name in choose(ScriptedGpu(cost), tmp_path))


def test_a_build_that_finishes_early_keeps_what_timing_chose_and_does_not_pass_it_off_as_final(tmp_path):
    def cost(tactics):
        return favouring("resident" if len(tactics) == tactic_timer._REPEATS else "s2")(tactics)

    def finish_early(stage, done, total):
        if stage == REFINING:
            raise FinishEarly

    assert all("resident" in name for name in choose(ScriptedGpu(cost), tmp_path, progress=finish_early))
    assert all("s2" in name for name in choose(ScriptedGpu(cost), tmp_path))


def test_a_build_cut_short_while_it_compiles_waits_for_no_more_than_a_few_tactics(tmp_path):
    class Slow(NoCompiler):
        """It compiles only what is waited for."""

        def __init__(self):
            self.waited = set()

        def submit(self, source):
            ready = super().submit(source)

            def result():
                self.waited.add(source.key)
                return ready.result()

            return SimpleNamespace(done=lambda: source.key in self.waited, cancel=lambda: True, result=result)

    def finish_early(stage, done, total):
        assert stage == TIMING
        if can_finish_early(stage, done, total):
            raise FinishEarly

    graph, tasks = TWO_LAYERS.scheduled(ROUTE)
    waited = []
    for number, progress in enumerate([lambda *_: None, finish_early]):
        pool, timings = Slow(), TimingCache(tmp_path / f"{number}.jsonl")
        route, gpu = KNOBS.parse(f"{ROUTE} -tactic.rehearse=off"), ScriptedGpu(favouring("s2"))
        assert len(timed.TimedChoice(graph, tasks, route, gpu, pool, timings, progress).choose()) == 2
        waited.append(len(pool.waited))
    assert waited == [4 + 4, 4 + timed._FEWEST]  # Each layer has four tactics, and it is told after the first.


def test_a_later_route_compiles_only_its_winners_and_times_only_what_it_changes(tmp_path):
    history, gpu = History(), ScriptedGpu(favouring("resident"))
    first = choose(gpu, tmp_path, history=history)

    graph, tasks = TWO_LAYERS.scheduled(ROUTE)
    gpu.timings, route = 0, KNOBS.parse(f"{ROUTE} -launch.dependent=off")
    later = timed.TimedChoice(graph, tasks, route, gpu, NoCompiler(), TimingCache(), lambda *_: None, history).choose()
    assert [candidate.name for candidate in later.values()] == first and gpu.timings == 0
    assert not any("hr.wait()" in call.source.text for candidate in later.values() for call in candidate.calls)

    other = choose(gpu, tmp_path, "-matmul.resident=off", history=history)
    assert gpu.timings > 0 and not any("resident" in name for name in other)
    gpu.timings = 0
    assert choose(gpu, tmp_path, "-matmul.resident=off -launch.prefetch=off", history=history) == other
    assert choose(gpu, tmp_path, history=history) == first and gpu.timings == 0


def test_the_winner_among_a_few_tactics_is_not_taken_for_the_winner_of_all(tmp_path):
    history, gpu = History(), ScriptedGpu(favouring("resident"))
    choose(gpu, tmp_path, "-matmul.resident=off", history=history)
    assert all("resident" in name for name in choose(gpu, tmp_path, history=history))


def test_the_tactics_of_one_language_do_not_crowd_out_anothers():
    def candidate(number, source):
        return Candidate((Call(number, source, (), (), "matmul", str(number)),), ())

    times = {candidate(n, "one language"): 100 + n for n in range(10)}
    times |= {candidate(n, b"another"): 100 + n for n in (20, 30, 45)} | {candidate(90, None): 190}
    shortlist = timed._Shortlist(None, 1, frozenset(), [], times=times)
    assert [int(each.name) for each in shortlist.finalists] == [0, 1, 2, 3, 4, 5, 20, 30]


def test_each_kernel_can_have_launch_knobs_of_its_own(tmp_path):
    def cost(tactics):
        """The first layer gains by using fewer registers, and the second loses."""
        if len(tactics) == tactic_timer._REPEATS:
            return favouring("resident")(tactics)
        gains = ["spend_registers=off" in name for name in tactics]
        return favouring("resident")(tactics) + 1e-4 * (gains[1] - gains[0])

    graph, tasks = TWO_LAYERS.scheduled(ROUTE)
    history, gpu, route = History(), ScriptedGpu(cost), KNOBS.parse(f"{ROUTE} -tactic.per_kernel=on")

    def names(route):
        choice = timed.TimedChoice(graph, tasks, route, gpu, NoCompiler(), TimingCache(), lambda *_: None, history)
        choices = choice.choose()
        return [choices[task.group].name for task in tasks]

    plain, refined = names(KNOBS.parse(ROUTE)), names(route)
    assert refined[0].startswith(f"{plain[0]} launch.spend_registers=off") and refined[1] == plain[1]
    gpu.timings = 0
    assert names(route | KNOBS.parse("-matmul.split_k=off")) == refined and gpu.timings == 0
    assert names(KNOBS.parse(ROUTE)) == plain


@pytest.mark.parametrize(("penalty", "rounds"), [(1.005, 2), (1.1, 1)])
def test_only_a_rival_that_came_close_in_the_whole_model_is_tried_again(tmp_path, monkeypatch, penalty, rounds):
    """A late release costs the first layer and helps the second, whose change starts another round."""

    def cost(tactics):
        if len(tactics) == tactic_timer._REPEATS:
            return favouring("resident")(tactics)
        first, second = ("late" in name for name in tactics)
        others = sum("resident" not in name or "early" in name or "spread" in name for name in tactics)
        return (penalty if first else 1) * (0.9 if second else 1) + others

    def screened(measure, graphs, real=whole_model_timing._screened):
        incumbent, *rivals = (graph.tactics[0] for graph in graphs.values())
        tried.update(set(rivals) - {incumbent})
        return real(measure, graphs)

    tried = Counter()
    monkeypatch.setattr(whole_model_timing, "_screened", screened)
    assert ["late" in name for name in choose(ScriptedGpu(cost), tmp_path)] == [False, True]
    assert {count for name, count in tried.items() if name.endswith("resident late")} == {rounds}


@pytest.mark.parametrize(("milliseconds", "offered"), [(0.05, True), (0.5, False)])
def test_only_a_brief_kernel_may_release_the_next_early(tmp_path, milliseconds, offered):
    def cost(tactics):
        return milliseconds if len(tactics) == tactic_timer._REPEATS else favouring("early")(tactics)

    assert ["early" in name for name in choose(ScriptedGpu(cost), tmp_path)] == [offered] * 2


def test_ptxas_controls_go_to_the_hottest_kernels(tmp_path):
    gpu = ScriptedGpu(favouring("resident"))
    route = "-ptxas.kernels=1 -ptxas.opt_level=2 -ptxas.load_cache=cg"
    assert [name.endswith("ptxas.opt_level=2 ptxas.load_cache=cg") for name in choose(gpu, tmp_path, route)] == [
        True,
        False,
    ]
    assert all("opt_level=1" in name for name in choose(gpu, tmp_path, "-ptxas.opt_level=1"))


def test_a_ptxas_search_keeps_only_the_controls_that_win(tmp_path):
    gpu = ScriptedGpu(favouring("store_cache=wt"))
    assert not any("ptxas" in name for name in choose(gpu, tmp_path))
    assert all(name.endswith(" ptxas.store_cache=wt") for name in choose(gpu, tmp_path, "-ptxas.search=on"))
    assert not any("ptxas" in name for name in choose(gpu, tmp_path, "-ptxas.search=on -ptxas.store_cache=default"))


def test_a_fast_tactic_with_wrong_results_is_rejected(tmp_path, monkeypatch, caplog):
    def broken(candidate):
        (call,) = candidate.calls
        source = replace(call.source, text=call.source.text.replace("hr.fast_tanh", "tl.abs"))
        return replace(candidate, calls=(replace(call, source=source, call=replace(call.call, kernel=source.key)),))

    def sabotaged(*arguments, real=timed.tactics):
        return [
            replace(tactic, write=lambda t=tactic: broken(t.write())) if RESIDENT in tactic.traits else tactic
            for tactic in real(*arguments)
        ]

    monkeypatch.setattr(timed, "tactics", sabotaged)
    with caplog.at_level(logging.WARNING, "hotroute"):
        chosen = choose(ScriptedGpu(favouring("resident")), tmp_path)
    assert not any("resident" in name for name in chosen)
    assert "gives other results" in caplog.text


@pytest.mark.parametrize(
    ("body", "changed", "by", "agrees"),
    [
        ("y = QuantizeLinear(x, scale, zero)", 5, 1, True),
        ("y = QuantizeLinear(x, scale, zero)", 5, 2, False),
        ("y = QuantizeLinear(x, scale, zero)", 100, 1, False),
        ("y = Cast<to=3>(x)", 1, 1, False),
    ],
)
def test_only_a_few_quantized_codes_may_differ_and_only_by_one(body, changed, by, agrees):
    constants = {"scale": np.array(0.1, np.float32), "zero": np.array(0, np.int8)}
    (task,) = Case(f"(float[1000] x) => (int8[1000] y) {{ {body} }}", constants, []).scheduled(ROUTE)[1]
    codes = np.where(np.arange(1000) < changed, by, 0).astype(np.int8)
    assert tactic_timer.agree(task.group, [codes], [np.zeros_like(codes)]) == agrees


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["dynamic encoder", "wide matmuls"])
def test_a_timed_build_is_right_and_repeatable(name, tmp_path):
    case = CASES[name]
    for path in (tmp_path / "first.plan", tmp_path / "second.plan"):
        hotroute.build(case.model, "cuda", "fp16", route="-tactic.budget=100", profile=case.profile).save(path)
    assert (tmp_path / "first.plan").read_bytes() == (tmp_path / "second.plan").read_bytes()
    engine = hotroute.load(tmp_path / "first.plan")
    for feed in case.feeds:
        assert_close(engine.run(feed), case.expected(feed), 5e-3)


def test_long_shots_are_dropped_but_for_a_few_and_those_that_compile_quickly():
    def kept(*listed):
        tactics = [Tactic(estimate, lambda: None, frozenset(traits)) for estimate, *traits in listed]
        return [tactic.estimate for tactic in without_long_shots(tactics)]

    behind = [(2e5 + place,) for place in range(10)]
    assert kept((1e5,), *behind, (1.1e5,)) == [1e5, *(2e5 + place for place in range(7)), 1.1e5]
    assert kept((1e5, SPECIALISED), *behind, (3e5, SPECIALISED)) == [1e5, 2e5, 2e5 + 1, 2e5 + 2, 2e5 + 3, 3e5]
