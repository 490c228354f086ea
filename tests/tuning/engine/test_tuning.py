import json
import threading
from collections import Counter
from contextlib import suppress

import pytest

from hotroute.core.engine import REFINING, FinishEarly
from hotroute.core.errors import Error
from hotroute.tuning.engine.summary import facts, frontier, headline
from hotroute.tuning.events import Progressed, Started, TrialFinished, TrialStarted, Warned
from hotroute.tuning.journal import read_journal, read_trials
from hotroute.tuning.trial import NothingPassed
from tests.tuning.engine.fakes import World, tune

SPEEDS = {"-precision=tf32": 0.8, "-precision=fp16": 0.5, "-a=off": 0.9, "-b=2": 0.8, "-b=0": 1.5}


def routes(result):
    return [trial.route for trial in result.trials]


def test_auto_settles_precision_and_then_searches_on_top_of_it():
    result = tune(World(SPEEDS))
    assert routes(result)[:3] == ["-precision=fp32", "-precision=fp16", "-precision=fp16 -a=off"]
    assert all(route.startswith("-precision=fp16") for route in routes(result)[1:])  # tf32 cannot win now
    assert len(set(routes(result))) == len(result.trials)
    assert result.route == "-precision=fp16 -a=off -b=2"
    assert result.speedup == pytest.approx(1 / 0.36)
    assert result.equal_precision.speedup == pytest.approx(1 / 0.72)
    assert (result.time_ms, result.default_time_ms) == pytest.approx((0.36, 1))
    assert json.loads(json.dumps(result.to_json(), allow_nan=False))["trials"][1]["route"] == "-precision=fp16"


def test_a_precision_that_fails_the_gate_is_passed_over():
    result = tune(World(SPEEDS, errors={"-precision=fp16": 1e5}))
    assert result.route == "-precision=tf32 -a=off -b=2"
    assert (result.trials[1].status, result.trials[1].value) == ("inaccurate", pytest.approx(0.5))


@pytest.mark.parametrize(
    ("errors", "hint"),
    [
        ({"-precision=fp16": 1e5}, "fp16 was about 1.4x as fast, at a loss of {fp16:.2g}"),
        (
            {"-precision=fp16": 1e6, "-precision=tf32": 1e5},
            "tf32 was about 1.4x as fast, at a loss of {tf32:.2g}; "
            "fp16 was about 2.0x as fast, at a loss of {fp16:.2g}",
        ),
        ({"-precision=tf32": 1e5}, None),  # It fails, but is slower than the winner.
    ],
)
def test_the_summary_says_what_speed_the_gate_cost(errors, hint):
    result = tune(World(SPEEDS | {"-precision=tf32": 0.7}, errors=errors), space="-precision=[fp32|tf32|fp16]")
    losses = {trial.config["precision"]: trial.loss for trial in result.trials}
    expected = hint and f"{hint.format(**losses)}. --metric and --threshold decide what passes"
    assert facts(result.to_json()).get("Too lossy") == expected


def test_the_summary_leads_with_the_gain_over_plain_fp16_and_splits_it():
    result = tune(World(SPEEDS | {"-precision=tf32": 0.4}), precision="fp32,fp16,tf32")
    baseline, summary = result.baseline, result.to_json()
    assert (result.route, baseline.route, baseline.passed) == ("-precision=tf32 -a=off -b=2", "-precision=fp16", True)
    gains = baseline.gain.speedup, baseline.from_precision.speedup, baseline.from_knobs.speedup, result.speedup
    assert gains == pytest.approx((1.25 / 0.72, 1.25, 1 / 0.72, 2.5 / 0.72))
    assert headline(summary).startswith("1.74x the speed of a plain fp16 build on fake: 0.5 ms -> 0.288 ms")
    assert [text[:5] for text in facts(summary).values()][1:4] == ["1.25x", "1.39x", "3.47x"]


@pytest.mark.parametrize(
    ("world", "arguments", "opening"),
    [
        (World({"-precision=fp16": 0.1}), {}, "Kept a plain fp16 build"),
        (World(SPEEDS, errors={"-precision=fp16": 1e5}), {}, "0.87x the speed of a plain fp16 build, which fails"),
        (World(SPEEDS), {"precision": "fp32"}, "1.39x the default route's speed"),
    ],
)
def test_the_headline_claims_nothing_that_plain_fp16_gives(world, arguments, opening):
    assert headline(tune(world, **arguments).to_json()).startswith(opening)


def test_the_frontier_holds_the_trials_that_none_beats_in_both_time_and_loss():
    world = World(SPEEDS, errors={"-precision=tf32": 10, "-precision=fp16": 1e5, "-b=0": 2})
    result = tune(world, space="-precision=[fp32|tf32|fp16] -b=[1|0] -fault=[none|nan]", search="full")
    assert [(trial.config["precision"], trial.config["b"], trial.status) for trial in result.frontier] == [
        ("fp16", 1, "inaccurate"),
        ("tf32", 1, "ok"),
        ("fp32", 1, "ok"),
    ]
    assert "fails the gate" in frontier(result.to_json())[f"Frontier, trial {result.frontier[0].index}"]
    assert str(result.engine_of(result.frontier[0]).route) == result.frontier[0].route
    assert result.engine_of(result.frontier[1].index) is result.engine
    for index, message in ((1, "no engine that runs"), (99, "no trial 99")):
        with pytest.raises(Error, match=message):
            result.engine_of(index)


def test_slow_preparation_is_charged_only_a_quarter_of_the_budget():
    class Large(World):
        def space(self, base):
            self.now += 200 * (str(base) == "")
            return super().space(base)

    result = tune(Large(SPEEDS, build_seconds=10), budget=100)
    assert result.route == "-precision=fp16 -a=off -b=2" and 200 < result.seconds <= 275
    assert "runs past it" in result.warnings[0]


def test_the_default_route_is_built_while_slow_references_are_worked_out():
    class Large(World):
        def references(self, budget, amplified):
            assert building.wait(60)
            return super().references(budget, amplified)

        def build(self, route, progress):
            building.set()
            return super().build(route, progress)

    building, world = threading.Event(), Large(SPEEDS)
    assert routes(tune(world, trials=1)) == ["-precision=fp32"] and world.built.count("-precision=fp32") == 1


def test_a_wrong_route_of_the_winners_precision_is_no_reason_to_loosen_the_gate():
    result = tune(World(SPEEDS), precision="fp16", space="-fault=[none|wrong]")
    assert result.trials[1].status == "inaccurate" and "Too lossy" not in facts(result.to_json())


@pytest.mark.parametrize(
    ("limits", "ending"),
    [
        ({"trials": 2, "budget": 1000}, "the limit on trials was reached"),
        ({"trials": 50, "budget": 5}, "the budget ran out"),
    ],
)
def test_the_summary_names_the_limit_that_ended_the_sweep(limits, ending):
    result = tune(World(SPEEDS), **limits)
    assert result.stopped == "budget" and facts(result.to_json())["Trials"].endswith(ending)


def test_of_two_precisions_equally_fast_the_more_accurate_is_searched():
    world = World(SPEEDS | {"-precision=tf32": 0.505}, errors={"-precision=fp16": 100})
    assert tune(world, precision="fp32,fp16,tf32").route == "-precision=tf32 -a=off -b=2"


@pytest.mark.parametrize(
    ("fp16_time", "fp16_error", "winner"), [(0.493, 100, "tf32"), (0.48, 100, "fp16"), (0.493, 1.1, "fp16")]
)
def test_much_more_loss_must_buy_more_than_two_percent(fp16_time, fp16_error, winner):
    world = World({"-precision=tf32": 0.5, "-precision=fp16": fp16_time}, errors={"-precision=fp16": fp16_error})
    assert tune(world, space="-precision=[fp32|tf32|fp16]").route == f"-precision={winner}"


def test_a_lossy_precision_is_rescued_by_a_knob_of_its_own():
    result = tune(World(SPEEDS | {"-careful=on": 1.1}, errors={"-precision=fp16": 1e5, "-careful=on": 1e-3}))
    assert result.route == "-precision=fp16 -careful=on -a=off -b=2"


@pytest.mark.parametrize(
    ("passes_at", "slow_at", "tried"), [(1, 9, [2, 1]), (2, 9, [2, 1]), (4, 9, [2, 4]), (4, 2, [2])]
)
def test_the_fewest_layers_to_keep_wide_are_found_by_bisection(passes_at, slow_at, tried):
    class Layered(World):
        def space(self, base):
            offered = base.settings == {"precision": "fp16"}  # The CPU offers no knob that a route has set.
            return {"precision": ("fp32", "fp16"), **({"precision.keep": (0, 1, 2, 4)} if offered else {})}

    speeds = {f"-precision.keep={count}": 2.5 if count >= slow_at else 1 + count / 10 for count in (1, 2, 4)}
    errors = {f"-precision.keep={count}": 1e-4 for count in (1, 2, 4) if count >= passes_at}
    result = tune(Layered({"-precision=fp16": 0.5, **speeds}, errors={"-precision=fp16": 1e5, **errors}))
    assert [trial.config["precision.keep"] for trial in result.trials[2:]] == tried
    assert result.route == ("-precision=fp32" if slow_at == 2 else f"-precision=fp16 -precision.keep={passes_at}")


def test_layers_are_chosen_without_timing_tactics_and_the_chosen_mix_is_then_timed():
    class Layered(World):
        def space(self, base):
            kept = {"precision.keep": (0, 1, 2, 4)} if base.settings.get("precision") == "fp16" else {}
            return {"precision": ("fp32", "fp16"), "tactic.budget": (400,), **kept}

    speeds = {"-precision=fp16": 0.9, "-tactic.budget=0": 1.2}
    result = tune(Layered(speeds, errors={"-precision=fp16": 1e5, "-precision.keep=4": 1e-4}))
    tried = [(trial.config.get("precision.keep"), trial.config.get("tactic.budget")) for trial in result.trials[2:]]
    assert tried == [(None, 0), (2, 0), (4, 0), (4, None)]
    assert result.route == "-precision=fp16 -precision.keep=4"


def test_more_layers_are_kept_wide_if_the_mix_fails_once_its_tactics_are_timed():
    class Layered(World):
        def space(self, base):
            kept = {"precision.keep": (0, 1, 2, 4)} if base.settings.get("precision") == "fp16" else {}
            return {"precision": ("fp32", "fp16"), "tactic.budget": (400,), **kept}

    speeds = {"-precision=fp16": 0.5, "-tactic.budget=0": 1.3, "-precision.keep=2": 1.1, "-precision.keep=4": 1.2}
    errors = {"-precision=fp16": 1e6, "-precision.keep=1": 0.1, "-precision.keep=2": 1e-3, "-tactic.budget=0": 0.1}
    result = tune(Layered(speeds, errors=errors))
    assert result.route == "-precision=fp16 -precision.keep=2" and "-precision=fp16 -precision.keep=4" not in routes(
        result
    )


def test_a_change_that_helps_but_not_enough_gets_a_bisection_of_its_own():
    class Layered(World):
        def space(self, base):
            own = {"careful": (False, True), "precision.keep": (0, 1, 2, 4)}
            return {"precision": ("fp32", "fp16"), **(own if base.settings.get("precision") == "fp16" else {})}

    speeds = {"-precision=fp16": 0.5, "-careful=on": 1.1} | {f"-precision.keep={n}": 1 + n / 5 for n in (1, 2, 4)}
    errors = {"-precision=fp16": 1e6, "-careful=on": 0.1} | {f"-precision.keep={n}": 0.25**n for n in (1, 2, 4)}
    assert tune(Layered(speeds, errors=errors)).route == "-precision=fp16 -careful=on -precision.keep=1"


def test_a_mix_that_pays_only_with_rounded_residuals_is_found():
    class Layered(World):
        def space(self, base):
            own = {"precision.round_residuals": (False, True), "precision.keep": (0, 1, 2, 4)}
            return {"precision": ("fp32", "fp16"), **(own if base.settings.get("precision") == "fp16" else {})}

    speeds = {"-precision=fp16": 0.8, "-precision.round_residuals=on": 0.7}
    speeds |= {f"-precision.keep={n}": 1 + n / 5 for n in (1, 2, 4)}
    errors = {"-precision=fp16": 1e6} | {f"-precision.keep={n}": 0.1**n for n in (1, 2, 4)}
    found = tune(Layered(speeds, errors=errors)).route
    assert found == "-precision=fp16 -precision.round_residuals=on -precision.keep=2"


def test_a_route_with_every_layer_wide_does_not_stand_in_for_a_mix_that_timed_tactics_make_fast():
    class Layered(World):
        def space(self, base):
            own = {"careful": (False, True), "precision.keep": (0, 2)}
            is_narrow = base.settings.get("precision") == "fp16"
            return {"precision": ("fp32", "fp16"), "tactic.budget": (400,), **(own if is_narrow else {})}

        def build(self, route, progress):
            engine = super().build(route, progress)
            if route.settings.get("careful"):
                engine.overrides = {"precision": "no layer is left"}
                engine.terms = [term for term in engine.terms if term.startswith(("-tactic", "-careful"))]
            elif route.settings.get("tactic.budget") == 0:
                engine.luck = 1.4
            return engine

    speeds = {"-precision=fp16": 0.5, "-precision.keep=2": 1.6, "-tactic.budget=0": 1.1}
    result = tune(Layered(speeds, errors={"-precision=fp16": 1e6, "-precision.keep=2": 1e-3}))
    assert result.route == "-precision=fp16 -precision.keep=2"


def test_on_a_gpu_each_precision_is_timed_at_the_clock_that_its_own_power_allows():
    world = World({"-precision=fp16": 0.5}, throttles={"-precision=fp32": 1.2})
    result = tune(world, device="cuda:0", space="-precision=[fp32|fp16]")
    assert (result.default_time_ms, result.time_ms, result.speedup) == pytest.approx((1.2, 0.5, 2.4))


def test_a_small_gain_is_built_upon():
    result = tune(World({"-a=off": 0.993, "-b=0": 0.993}), precision="fp32", trials=4)
    assert result.route == "-precision=fp32 -a=off -b=0"


def test_a_lossy_precision_is_not_rescued_if_another_is_as_fast_and_loses_far_less():
    class Layered(World):
        def space(self, base):
            kept = {"precision.keep": (0, 1)} if base.settings.get("precision", "fp32") != "fp32" else {}
            return {"precision": ("fp32", "tf32", "fp16"), **kept}

    speeds, errors = {"-precision=fp16": 0.5, "-precision=tf32": 0.5}, {"-precision=fp16": 1e5, "-precision=tf32": 1e6}
    tried = routes(tune(Layered(speeds, errors=errors | {"-precision.keep=1": 1e-5})))
    assert [route for route in tried if "keep" in route] == ["-precision=fp16 -precision.keep=1"]


def test_listed_precisions_are_searched_and_compared_with_the_first():
    result = tune(World(SPEEDS), precision="tf32, FP16")
    assert routes(result)[:2] == ["-precision=tf32", "-precision=fp16"] and "fp32" not in " ".join(routes(result))
    assert (result.default_route, result.route) == ("-precision=tf32", "-precision=fp16 -a=off -b=2")
    assert result.speedup == pytest.approx(0.8 / (0.5 * 0.72))


def test_a_given_precision_is_part_of_the_default_route():
    result = tune(World(SPEEDS), precision="fp16")
    assert result.default_route == "-precision=fp16"
    assert all(route.startswith("-precision=fp16") for route in routes(result))
    assert result.speedup == result.equal_precision.speedup == pytest.approx(1 / 0.72)


@pytest.mark.parametrize("search", ["fast", "full", "mixed", "mixed-fast", "bayes", "evolve"])
def test_every_search_works_with_no_expression(search):
    expected = "-precision=fp16" if search == "fast" else "-precision=fp16 -a=off -b=2"
    assert tune(World(SPEEDS), search=search).route == expected


def test_full_lists_only_its_own_routes_but_is_still_compared_with_the_default():
    result = tune(World(SPEEDS), space="-a=[off] -b=[0|2]", search="full")
    assert [(trial.index, trial.route) for trial in result.trials] == [(0, "-a=off -b=0"), (1, "-a=off -b=2")]
    assert (result.default_route, result.speedup) == ("-a=on -b=1", pytest.approx(1 / 0.72))


def test_routes_that_give_one_program_are_listed_but_share_a_timing():
    world = World(SPEEDS, noise=0.02)
    first, twin = tune(world, space="-idle=[on|off]", search="fast").trials
    assert (twin.same_as, twin.value) == (0, first.value)
    assert "-idle=on" not in world.timings
    assert twin.details["overrides"] == {"idle": "nothing is idle"}


@pytest.mark.parametrize(
    ("space", "warnings"), [("-idle=[on|off]", ()), ("-idle=on", ("-idle is not as asked: nothing is idle.",))]
)
def test_only_the_winners_overrides_are_warned_of(space, warnings):
    assert tune(World(SPEEDS), isolated=True, space=space, search="fast").warnings == warnings


@pytest.mark.parametrize(
    "machine", [{"noise": 0.05}, {"noise": 0.02, "drift": 0.05, "wander": 0.01}, {"noise": 0.002, "luck": 0.0015}]
)
def test_at_most_one_sweep_in_twenty_over_identical_routes_claims_a_gain(machine):
    space = "-precision=[fp32|fp16] -a=[on|off] -b=[1|2]"  # A precision, and a knob on top of it, each get a chance.
    results = [tune(World(**machine, seed=seed), space=space, search="full", seed=seed) for seed in range(100)]
    kept = [result for result in results if result.route == result.default_route]
    assert len(kept) >= 95
    assert all((result.speedup, result.interval) == (1, (1, 1)) for result in kept)
    assert not any(result.unproven.proven for result in kept if result.unproven)


def test_a_true_gain_of_a_tenth_under_noise_is_found_and_not_exaggerated():
    worlds = [World({"-b=2": 1 / 1.1}, noise=0.05, seed=seed) for seed in range(100)]
    results = [tune(world, space="-a=[on|off] -b=[0|1|2]", search="fast", seed=world.seed) for world in worlds]
    assert sum(result.route.endswith("-b=2") for result in results) >= 90
    assert sum(result.interval[0] <= 1.1 <= result.interval[1] for result in results) >= 88


def test_a_machine_that_slows_down_does_not_favour_early_trials():
    result = tune(World({"-a=off": 0.9}, drift=0.2), space="-a=[on|off] -b=[0|1|2]", search="fast")
    assert result.route == "-a=off -b=1"
    assert result.speedup == pytest.approx(1 / 0.9, rel=0.01)


def test_knobs_that_add_nothing_to_the_precision_are_left_at_their_defaults():
    results = [tune(World({"-precision=fp16": 0.5}, noise=0.05, seed=seed), seed=seed) for seed in range(10)]
    assert sum(result.route == "-precision=fp16" for result in results) >= 9


def test_clear_losers_are_dropped_early():
    world = World(SPEEDS)
    tune(world, space="-b=[0|1|2]", search="fast")
    counts = Counter(world.timings)
    assert counts["-b=0"] <= 5 < 50 <= counts["-b=2"]


def test_the_final_builds_no_other_spelling_of_the_default_route():
    result = tune(world := World(SPEEDS), space="-precision=fp16 -a=[on|off]")
    assert world.built == routes(result) and result.baseline.passed


def test_the_engine_saved_is_the_one_that_was_timed():
    world = World(SPEEDS)
    result = tune(world)
    assert len(world.built) == len(result.trials)
    assert world.built[result.engine["serial"] - 1] == result.engine["route"] == result.route
    assert result.engine["blocks"] == world.timings.count(result.route)


def test_failures_have_names_and_never_win():
    faults = "none|refuse|raise|memory|nan|shape|wrong|fault|poison"
    result = tune(World(SPEEDS), space=f"-b=[1|2] -fault=[{faults}]", search="fast")
    assert [trial.status for trial in result.trials] == [
        *("ok", "build_error", "build_error", "out_of_memory", "inaccurate", "inaccurate", "inaccurate"),
        *("run_error", "build_error", "ok"),
    ]
    assert result.route == "-b=2 -fault=none"


def test_a_refused_build_keeps_the_worker_and_a_device_fault_replaces_it():
    for fault, workers in [("refuse", 1), ("fault", 2), ("poison", 2)]:
        world = World()
        tune(world, space=f"-fault=[none|{fault}]")
        assert world.workers == workers


def test_an_engine_that_goes_wrong_after_many_runs_is_caught_in_the_final(tmp_path):
    result = tune(World(SPEEDS), space="-b=[1|2] -fault=[none|late]", search="fast", journal=tmp_path / "j")
    assert result.trials[1].ok and read_journal(tmp_path / "j").dropped == {result.trials[1].route}
    assert result.route == "-b=2 -fault=none"
    assert "-fault=late" in result.warnings[0]


@pytest.mark.parametrize("faults", ["none|late", "late|none"])
def test_a_trial_that_failed_in_the_final_is_not_handed_out_as_one_that_passed(tmp_path, caplog, faults):
    options = {"space": f"-fault=[{faults}]", "journal": tmp_path / "j"}
    result = tune(World(SPEEDS), **options)
    (late,) = (trial for trial in result.trials if trial.config["fault"] == "late")
    assert late.ok and result.route == "-fault=none" and late not in result.frontier
    assert read_journal(tmp_path / "j").dropped == {late.route}
    for each in (result, tune(World(SPEEDS), **options)):
        caplog.clear()
        assert each.engine_of(1 - late.index) is each.engine and not caplog.text
        each.engine_of(late)
        assert f"Trial {late.index} fails the accuracy gate" in caplog.text


def test_a_slower_route_wins_if_the_default_is_inaccurate():
    result = tune(World(SPEEDS, errors={"-b=1": 1e5}), space="-b=[0|1]")
    assert (result.route, result.speedup) == ("-b=0", pytest.approx(1 / 1.5))
    assert "default route" in result.warnings[0]


def test_there_is_no_speedup_over_a_default_that_does_not_run():
    class Broken(World):
        def build(self, route, progress):
            if str(route) == "-b=1":
                raise Error("no")
            return super().build(route, progress)

    result = tune(Broken(SPEEDS), space="-b=[0|1|2]")
    assert (result.route, result.speedup, result.interval) == ("-b=2", None, None)


def test_if_nothing_passes_the_closest_route_is_named():
    world = World(errors={"-precision=fp16": 1e5, "-b=2": 0.5})
    with pytest.raises(NothingPassed, match=r"closest was '-precision=fp16 -b=2', at 2\.\d+ times") as refusal:
        tune(world, precision="fp16", space="-b=[0|1|2]")
    assert len(refusal.value.trials) == 3
    with pytest.raises(NothingPassed, match=r"1 build_error.*no such tactic"):
        tune(World(), space="-fault=refuse")


def test_a_random_model_is_refused_before_anything_is_built():
    world = World(random_model=True)
    with pytest.raises(Error, match="different answers to the same inputs"):
        tune(world)
    assert not world.built


def test_the_budget_covers_the_final():
    world = World(SPEEDS, build_seconds=10)
    result = tune(world, budget=58)
    assert (result.stopped, len(result.trials)) == ("budget", 5)
    assert result.seconds <= 58
    assert world.timings.count(result.route) > 60


def test_a_build_that_outlasts_the_budget_is_abandoned_and_no_engine_is_lost():
    class Slow(World):
        def build(self, route, progress):
            for kernel in range(100 if "-b=0" in str(route) else 0):
                self.now += 1
                progress("compiling", kernel, 100)
            return super().build(route, progress)

    world = Slow(SPEEDS)
    result = tune(world, space="-b=[1|2|0]", search="fast", budget=40)
    assert (result.route, result.stopped) == ("-b=2", "budget")
    assert routes(result) == world.built == ["-b=1", "-b=2"]
    assert world.workers == 1
    assert result.seconds <= 40
    assert world.timings.count("-b=2") > 60


def test_a_late_build_that_is_only_refining_is_cut_short_and_tried():
    class Slow(World):
        def build(self, route, progress):
            with suppress(FinishEarly):
                for turn in range(100 if "-b=2" in str(route) else 0):
                    self.now += 1
                    progress(REFINING, turn, 100)
            return super().build(route, progress)

    result = tune(Slow(SPEEDS), space="-b=[1|2]", search="fast", budget=40)
    assert result.route == "-b=2" and 20 < result.seconds <= 40


def test_the_default_is_built_however_small_the_budget():
    result = tune(World(SPEEDS), budget=0.001)
    assert (routes(result), result.speedup, result.stopped) == (["-precision=fp32"], 1, "budget")


def test_ctrl_c_keeps_the_best_so_far():
    def interrupt(event):
        if event == TrialStarted(2, "-precision=fp16 -a=off"):
            raise KeyboardInterrupt

    result = tune(World(SPEEDS), interrupt)
    assert (result.route, result.stopped, result.speedup) == ("-precision=fp16", "interrupted", pytest.approx(2))


def test_the_observer_hears_of_each_step():
    events = []
    result = tune(World(SPEEDS), events.append, space="-a=[on|off]")
    kinds = [type(event) for event in events if not isinstance(event, Progressed | Warned)]
    assert kinds == [Started, TrialStarted, TrialFinished, TrialStarted, TrialFinished]
    assert Progressed("compiling", 1, 2) in events
    assert [event.best for event in events if isinstance(event, TrialFinished)] == list(result.trials)


def test_every_engine_can_be_saved(tmp_path):
    tune(World(), space="-fault=[none|refuse|wrong]", search="fast", save_all=tmp_path / "best.plan")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["best.plan.iter0", "best.plan.iter2"]


@pytest.mark.parametrize("search", ["auto", "fast", "full", "mixed", "mixed-fast", "bayes", "evolve"])
def test_a_resumed_sweep_loses_and_repeats_nothing(search, tmp_path):
    whole = tune(World(SPEEDS), search=search)
    for stop in range(1, len(whole.trials) + 1, 2):
        journal, events = tmp_path / f"{stop}.jsonl", []
        before = tune(World(SPEEDS), search=search, journal=journal, trials=stop)
        after = tune(World(SPEEDS), events.append, search=search, journal=journal)
        assert after.trials[:stop] == before.trials
        started = [event.index for event in events if isinstance(event, TrialStarted)]
        assert started == list(range(stop, len(whole.trials)))
        assert (sorted(routes(after)), after.route) == (sorted(routes(whole)), whole.route)


def test_trials_that_an_earlier_gate_passed_are_run_again_before_one_can_win(tmp_path):
    journal = tmp_path / "old.jsonl"
    old = tune(World(SPEEDS), journal=journal)
    journal.write_text(before := journal.read_text().replace('"gate": 2, ', ""))

    stricter = {"speeds": SPEEDS, "errors": {"-precision=fp16": 1e5}}
    first = tune(World(**stricter), journal=journal, trials=2)
    assert routes(first) == ["-precision=fp32", old.route] and first.trials[1].status == "inaccurate"
    assert first.route == "-precision=fp32" and "earlier version of the accuracy gate" in first.warnings[0]
    second = tune(World(**stricter), journal=journal)
    assert second.trials[:2] == first.trials and not second.warnings
    assert second.route == "-precision=tf32 -a=off -b=2"
    assert journal.read_text().startswith(before) and read_trials(journal) == second.trials


def test_a_journal_of_another_sweep_is_refused_by_name_but_serves_as_hints(tmp_path):
    journal = tmp_path / "old.jsonl"
    old = tune(World(SPEEDS), journal=journal)
    content = journal.read_bytes()
    with pytest.raises(Error, match="weights was 'one' and is now 'two'"):
        tune(World(identity="two"), journal=journal)
    with pytest.raises(Error, match="metric was 'relative' and is now 'cos'"):
        tune(World(), journal=journal, metric="cos")
    assert journal.read_bytes() == content

    new = tune(World(SPEEDS | {"-b=2": 0.4}, identity="two"), hints=journal, trials=2)
    assert routes(new) == ["-precision=fp32", old.route]
    assert new.trials[1].value == pytest.approx(0.18)
    assert not any("fp16" in route for route in routes(tune(World(), hints=journal, precision="tf32")))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"search": "baze"}, "did you mean bayes"),
        ({"metric": "cosine"}, "did you mean cos"),
        ({"threshold": 0}, "above 0"),
        ({"budget": -1}, "budget"),
        ({"budget": float("nan")}, "budget"),
        ({"journal": 3}, "journal must be a path"),
        ({"precision": "fp4"}, "use fp32 or tf32 or fp16"),
        ({"precision": "fp16", "space": "-precision=[fp32|fp16]"}, "fixed at fp16"),
        ({"space": "-carefull=on"}, "did you mean -careful"),
        ({"metric": lambda outputs, reference: 1.0, "threshold": 0.5}, "Lower must be better"),
    ],
)
def test_bad_arguments_are_refused(arguments, message):
    with pytest.raises(Error, match=message):
        tune(World(), **arguments)


def test_the_summary_says_so_when_no_trial_is_listed():
    assert facts(tune(World(SPEEDS), trials=1).to_json() | {"trials": []})["Trials"].startswith("none in ")
