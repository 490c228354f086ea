"""State in a context equals ONNX Runtime's outputs fed back to its inputs."""

from functools import cache

import numpy as np
import pytest

import hotroute
from hotroute import Error
from hotroute.plan.codec import decode, encode
from hotroute.plan.program import Program
from hotroute.plan.validate import validate
from hotroute.runtime.deferred import plan_of
from tests.compiler.models import Case, assert_close, dense, ints, normal
from tests.runtime import decoders
from tests.runtime.decoders import STATE, caches, feed, step

CASES = {
    "concatenating": cache(decoders.concatenating),
    "scattering": cache(lambda: decoders.scattering(80)),
    "grouped": cache(decoders.grouped),
}


@pytest.fixture(params=["sim", "cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def any_device(request):
    return request.param


@cache
def built(kind, device):
    case = CASES[kind]()
    return case, hotroute.build(case.model, device, state=STATE, profile=decoders.profile(case))


def empty(kind, case):
    return caches(case, 80 if kind == "scattering" else 0, scale=0)


def follows(context, case, inputs, state, tolerance=1e-5):
    expected, state = step(case, inputs, state)
    assert_close(context.run(inputs), expected, tolerance)
    assert_close(context.state(), state, tolerance)
    return state


@pytest.mark.parametrize("kind", CASES)
def test_a_prompt_and_the_tokens_after_it(kind, any_device):
    case, engine = built(kind, any_device)
    context = engine.context()
    for _ in range(2):
        state = empty(kind, case)
        for held, count in ((0, 3), (3, 1), (4, 1)):
            state = follows(context, case, feed(case, held, count), state)
        context.reset()
        assert not any(array.any() for array in context.state().values())


@pytest.mark.parametrize("kind", CASES)
def test_caches_are_written_in_place_and_one_graph_serves_every_length(kind, device_name):
    case, engine = built(kind, device_name)
    (program,) = plan_of(engine).programs
    assert all(state.layout for state in program.state) and [spec.name for spec in program.outputs] == ["logits"]
    validate([decode(Program, encode(program), "program")], {}, plan_of(engine).weights_bytes)
    context, state = engine.context(), caches(case, 80 if kind == "scattering" else 62)
    expected, following = step(case, feed(case, 62, 1), state)
    assert_close(context.run(feed(case, 62, 1) | state), expected, 1e-5)
    for held in (63, 64, 65):
        following = follows(context, case, feed(case, held, 1), following)
    assert len(context._schedules) == 1


def test_sequences_of_a_batch_differ_in_length(device_name):
    case, engine = built("grouped", device_name)
    context, state, lengths = engine.context(), empty("grouped", case), np.array([[5], [2]])
    for held, count in ((0, 5), (5, 1), (6, 1)):
        inputs = feed(case, held, count) | {"mask": (np.arange(held + count) < lengths).astype(np.int64)}
        expected, state = step(case, inputs, state)
        real = inputs["mask"][:, :count] > 0
        np.testing.assert_allclose(context.run(inputs)["logits"][real], expected["logits"][real], atol=1e-4)
        lengths += 1


def test_prefill_and_decoding_share_the_state_and_the_weights(device_name):
    case = decoders.concatenating(layers=2)
    decoding = decoders.profile(case, seq=(1, 1, 1), past=(1, 8, 20))
    profiles = [decoding, decoders.profile(case, seq=(1, 4, 6), past=(0, 0, 0))]
    engine, alone = (
        hotroute.build(case.model, device_name, "fp16", "fp16", state=STATE, profile=each)
        for each in (profiles, decoders.profile(case, seq=(1, 1, 1), past=(0, 8, 20)))
    )
    assert engine.describe()["weights_bytes"] < 1.05 * alone.describe()["weights_bytes"]
    assert all(state.layout for program in plan_of(engine).programs for state in program.state)
    context, state = engine.context(), caches(case, 0)
    for held, count in ((0, 6), (6, 1), (7, 1)):
        expected, state = step(case, inputs := feed(case, held, count), state)
        assert_close({"logits": context.run(inputs)["logits"].astype(np.float32)}, expected, 1e-2)


@pytest.mark.parametrize("kind", CASES)
def test_going_past_the_bound_raises_and_leaves_the_state_whole_or_refused(kind, any_device):
    case, engine = built(kind, any_device)
    context, held = engine.context(), 79 if kind == "scattering" else 90
    context.run(feed(case, held, 1) | caches(case, 80 if kind == "scattering" else held))
    before = context.state()
    with pytest.raises(Error, match=r"out of range|exceed|write_indices" if kind == "scattering" else "0 to 90"):
        context.run(feed(case, held + 1, 1))
    if kind == "scattering" and any_device != "cpu":  # Only a kernel sees it, and another sequence may have written.
        with pytest.raises(Error, match="the state is wrong"):
            context.state()
    else:
        assert_close(context.state(), before, 0)


def test_a_faulting_run_does_not_advance_the_state(device_name):
    case = decoders.concatenating()
    case.model.graph.node[0].input[1] = "shifted"  # so that only a kernel can see a bad id
    case.model.graph.node.insert(0, decoders.onnx.helper.make_node("Add", ["ids", "ids"], ["shifted"]))
    context = hotroute.build(case.model, device_name, state=STATE, profile=decoders.profile(case)).context()
    good = [feed(case, held, 1) | {"ids": np.array([[3], [4]])} for held in (0, 1)]
    state = follows(context, case, good[0], caches(case, 0))
    with pytest.raises(Error, match="out of range"):
        context.run(feed(case, 1, 3) | {"ids": np.full((2, 3), 30)})
    assert_close(context.state(), state, 1e-5)
    follows(context, case, good[1], state)


def recurrent():
    text = """(float[batch, 8] x, float[batch, 8] h, float[batch, 8, 3] tail, float[4] fixed)
        => (float[batch, 8] y, float[batch, 8] next_h, float[batch, 8, 3] next_tail, float[4] next_fixed) {
        mixed = MatMul(h, w)  sum = Add(mixed, x)  next_h = Tanh(sum)  column = Unsqueeze(next_h, last)
        joined = Concat<axis=2>(tail, column)  next_tail = Slice(joined, one, four, last)
        pooled = ReduceSum<keepdims=0>(joined, last)  offset = ReduceSum(fixed)  y = Add(pooled, offset)
        next_fixed = Identity(fixed)
    }"""
    ends = {name: np.array([value]) for name, value in {"last": -1, "one": 1, "four": 4}.items()}
    return Case(text, {"w": dense(8, 8), **ends}, [], {"x": ((1, 8), (2, 8), (4, 8))})


RECURRENT = {name: f"next_{name}" for name in ("h", "tail", "fixed")}


def test_a_recurrent_state_takes_its_batch_from_the_first_run(any_device):
    case = recurrent()
    context = hotroute.build(case.model, any_device, state=RECURRENT, profile=case.profile).context()
    for batch in (3, 1):
        state = {"h": normal(batch, 8, scale=0), "tail": normal(batch, 8, 3, scale=0), "fixed": normal(4)}
        given = {"fixed": state["fixed"]}
        for _ in range(3):
            expected = case.expected((inputs := {"x": normal(batch, 8)}) | state)
            state = {name: expected.pop(output) for name, output in RECURRENT.items()}
            assert_close(context.run(inputs | given), expected, 1e-5)
            assert context.time(2) > 0
            assert_close(context.state(), state, 1e-5)
            given = {}
        with pytest.raises(Error, match=r"must be equal.*The state is unchanged"):
            context.run({"x": normal(2, 8)})
        context.reset()


def test_enqueued_runs_advance_the_state_and_a_fault_among_them_is_not_hidden():
    case, engine = built("scattering", "sim")
    context, state, logits = engine.context(), empty("scattering", case), np.empty((2, 1, 40), np.float32)
    context.bind("logits", logits)
    for held in (0, 1, 80):
        for name, array in (inputs := feed(case, held, 1)).items():
            context.bind(name, array)
        context.enqueue()
        if held < 80:
            expected, state = step(case, inputs, state)
            assert_close({"logits": logits}, expected, 1e-5)
    with pytest.raises(Error, match="out of range"):
        context.check()
    for use in (context.state, context.enqueue, lambda: context.run(feed(case, 2, 1))):
        with pytest.raises(Error, match="the state is wrong"):
            use()
    assert_close(context.run(feed(case, 2, 1) | state), step(case, feed(case, 2, 1), state)[0], 1e-5)


def test_a_cache_that_is_read_after_its_update_is_not_overwritten(device_name):
    text = """(float[1, 6, 4] cache, float[1, 1, 4] x, int64[1] at) => (float[1, 6, 4] change, float[1, 6, 4] next) {
        next = TensorScatter(cache, x, at)  change = Sub(next, cache)
    }"""
    case, state = Case(text, {}, [], opset=24), np.zeros((1, 6, 4), np.float32)
    context = hotroute.build(case.model, device_name, state={"cache": "next"}).context()
    for at in (2, 4, 2):
        expected = case.expected((inputs := {"x": normal(1, 1, 4), "at": np.array([at])}) | {"cache": state})
        state = expected.pop("next")
        assert_close(context.run(inputs), expected, 0)


def test_a_cache_starts_empty_without_a_profile(any_device):
    case = Case("(float[1, n] past, float[1, 1] x) => (float[1, m] next) { next = Concat<axis=1>(past, x) }", {}, [])
    context = hotroute.build(case.model, any_device, state={"past": "next"}).context()
    for value in (1, 2):
        assert context.run({"x": np.full((1, 1), value, np.float32)}) == {}
    assert context.state()["past"].tolist() == [[1, 2]]


def test_misuse_is_refused(any_device):
    case = recurrent()
    engine = hotroute.build(case.model, any_device, state=RECURRENT, profile=case.profile)
    with pytest.raises(Error, match=r"engine\.context\(\)"):
        engine.run({"x": normal(1, 8)})
    with pytest.raises(Error, match="is state"):
        engine.context().bind("next_h", normal(1, 8))
    with pytest.raises(Error, match="repeats the last run"):
        engine.context().time()
    for state, message in [
        ({"g*": "next_*"}, "no input 'g\\*'"),
        ({"h": "nope"}, "no output 'nope'"),
        ({"t*": "next_tail"}, "same number of"),
        ({"h": "next_h", "x": "next_h"}, "both"),
        (["h"], "must be a dict"),
        ({"h": "next_tail"}, "cannot be the next value"),
    ]:
        with pytest.raises(Error, match=message):
            hotroute.build(case.model, any_device, state=state, profile=case.profile)


def test_a_plan_keeps_its_state_through_loading_refitting_and_checking(tmp_path):
    case, engine = built("concatenating", "sim")
    engine.save(path := tmp_path / "decoder.plan")
    assert hotroute.check(path, feed(case, 3, 2) | caches(case, 3), "sim").passed
    follows(hotroute.load(path, "cpu").context(), case, feed(case, 0, 2), caches(case, 0))
    other, loaded = decoders.concatenating(), hotroute.load(path, "sim")
    hotroute.refit(loaded, other.model)
    follows(loaded.context(), other, feed(case, 0, 2), caches(case, 0))


def test_without_state_an_output_may_be_bound_to_its_input_but_not_across_it():
    case = decoders.scattering(8)
    context = hotroute.build(case.model, "sim", profile=decoders.profile(case)).context()
    state = caches(case, 8)
    shared = {name: array.copy() for name, array in state.items()}
    for name, array in shared.items():
        context.bind(name, array)
        context.bind(name.replace("past", "present"), array)
    for held in (3, 4, 5):
        for name, array in (inputs := feed(case, held, 1)).items():
            context.bind(name, array)
        context.enqueue()
        state = step(case, inputs, state)[1]
        assert_close(shared, state, 1e-5)
    room = np.zeros(1000, np.float32)
    context.bind("past.0k", room[:512].reshape(2, 2, 8, 16))
    context.bind("present.0k", room[4:516])
    with pytest.raises(Error, match="overlap"):
        context.enqueue()


def test_a_fault_in_the_first_run_leaves_zeros(device_name):
    case, engine = built("scattering", device_name)
    context = engine.context()
    with pytest.raises(Error, match="out of range"):
        context.run(feed(case, 5, 1) | {"starts": np.array([5, 80])})
    follows(context, case, feed(case, 0, 1), empty("scattering", case))


def averaging(axis, joining="next = Concat<axis=AXIS>(past, x)"):
    """The mean of the rows so far, which a row of zeros would lower."""
    past, x, following = (f"float[{'1, ' * axis}{rows}, 2]" for rows in ("n", 1, "m"))
    text = f"({past} past, {x} x) => ({x} y, {following} next) {{ {joining}  y = ReduceMean(next, axes) }}"
    constants = {"axes": ints(axis)} | ({"start": ints(-3), "end": ints(99)} if "Slice" in joining else {})
    return Case(text.replace("AXIS", str(axis)), constants, [])


JOININGS = {
    "concat": "next = Concat<axis=AXIS>(past, x)",
    "newest first": "old = Neg(past)  next = Concat<axis=AXIS>(x, old)",
    "window": "all = Concat<axis=AXIS>(past, x)  next = Slice(all, start, end, axes)",
    "window of the past": "old = Slice(past, start, end, axes)  next = Concat<axis=AXIS>(old, x)",
}


@pytest.mark.parametrize("joining", JOININGS)
def test_a_cache_that_grows_on_its_first_axis_starts_empty(joining, any_device):
    case = averaging(0, JOININGS[joining])
    context = hotroute.build(case.model, any_device, state={"past": "next"}).context()
    state = np.zeros((0, 2), np.float32)
    assert context.state()["past"].shape == state.shape
    for value in (6, 2):
        expected = case.expected((inputs := {"x": np.full((1, 2), value, np.float32)}) | {"past": state})
        state = expected.pop("next")
        assert_close(context.run(inputs), expected, 1e-6)


@pytest.mark.parametrize("joining", JOININGS)
def test_a_profile_cannot_start_a_cache_with_rows_of_zeros(joining, any_device):
    case = averaging(1, JOININGS[joining])
    later, first = ({"pa*": [(1, length, 2) for length in lengths]} for lengths in ((1, 2, 8), (0, 0, 1)))
    with pytest.raises(hotroute.Error, match=r"'past' grows on axis 1.*give it a min of 0"):
        hotroute.build(case.model, any_device, state={"past": "next"}, profile=later)
    context = hotroute.build(case.model, any_device, state={"past": "next"}, profile=[later, first]).context()
    np.testing.assert_array_equal(context.run({"x": (x := normal(1, 1, 2))})["y"], x)


def test_rows_that_attention_never_reads_may_start_as_zeros(any_device):
    case = CASES["grouped"]()
    profile = decoders.profile(case, past=(4, 8, 8)) | {"mask": ((2, 1), (2, 9), (2, 13))}
    context = hotroute.build(case.model, any_device, state=STATE, profile=profile).context()
    assert_close(context.run(feed(case, 0, 2)), step(case, feed(case, 0, 2), caches(case, 0))[0], 1e-5)


def test_a_window_of_one_size_and_a_batch_of_another_name_start_as_zeros(any_device):
    text = """(float[n, 2] past, float[b, 2] h, float[c, 2] x) => (float[c, 2] y, float[m, 2] next, float[d, 2] g) {
        g = Add(h, x)  row = ReduceSum(x, axes)  all = Concat<axis=0>(past, row)  next = Slice(all, one, end, axes)
        mean = ReduceMean(all, axes)  y = Add(g, mean)
    }"""
    case = Case(text, {"axes": ints(0), "one": ints(1), "end": ints(99)}, [])
    profile = {"past": [(3, 2)] * 3, "x": ((1, 2), (2, 2), (4, 2))}
    context = hotroute.build(case.model, any_device, state={"past": "next", "h": "g"}, profile=profile).context()
    zeros = {"past": np.zeros((3, 2), np.float32), "h": np.zeros((2, 2), np.float32)}
    assert_close(context.run(inputs := {"x": normal(2, 2)}), {"y": case.expected(inputs | zeros)["y"]}, 1e-6)


def written_at_positions():
    """Only a kernel can see a bad `id`, and the cache is written whatever that is."""
    text = """(float[1, 1, 2] x, int64[1] id, int64[1] at, float[1, 4, 2] past)
        => (float[1, 1, 2] y, float[1, 4, 2] next) {
        next = TensorScatter<axis=1>(past, x, at)  sum = ReduceSum(next, axes)
        row = Abs(id)  found = Gather(table, row)  y = Add(sum, found)
    }"""
    return Case(text, {"table": normal(3, 2), "axes": ints(1)}, [], opset=24)


def writing(value, at, row=0):
    return {"x": np.full((1, 1, 2), value, np.float32), "id": ints(row), "at": ints(at)}


@pytest.mark.parametrize("cure", ["reset", "give", "give to the faulting run"])
def test_rows_that_a_faulting_run_overwrote_are_never_read(cure, device_name):
    case = written_at_positions()
    context = hotroute.build(case.model, device_name, state={"past": "next"}).context()
    context.run(writing(10, 1))
    state = context.state()
    with pytest.raises(Error, match="out of range"):
        context.run(writing(7000, 1, row=99) | (state if "faulting" in cure else {}))
    if "faulting" not in cure:
        for use in (context.state, context.enqueue, lambda: context.run(writing(100, 2))):
            with pytest.raises(Error, match=r"the state is wrong; call `reset\(\)`, or pass all of it"):
                use()
    if cure == "reset":
        context.reset()
        state["past"][:] = 0
    found = context.run(writing(100, 2) | (state if cure == "give" else {}))
    assert_close(found, {"y": case.expected(writing(100, 2) | state)["y"]}, 1e-6)


def test_a_fault_spoils_the_cache_of_grouped_attention(device_name):
    case = decoders.grouped()
    case.model.graph.node[0].input[1] = "shifted"
    case.model.graph.node.insert(0, decoders.onnx.helper.make_node("Abs", ["ids"], ["shifted"]))
    context = hotroute.build(case.model, device_name, state=STATE, profile=decoders.profile(case)).context()
    context.run(feed(case, 0, 3))
    with pytest.raises(Error, match="out of range"):
        context.run(feed(case, 1, 1) | {"ids": np.array([[3], [99]])})
    with pytest.raises(Error, match="the state is wrong"):
        context.run(feed(case, 3, 1))


def test_a_fault_leaves_state_that_is_replaced_or_only_read(device_name):
    text = """(int64[1] id, float[1, 2] h, float[1, 2] keys) => (float[1, 2] y, float[1, 2] g, float[1, 2] same) {
        row = Abs(id)  found = Gather(table, row)  g = Add(h, found)  y = Mul(g, keys)  same = Identity(keys)
    }"""
    case, state = Case(text, {"table": normal(3, 2)}, []), {"h": normal(1, 2), "keys": normal(1, 2)}
    context = hotroute.build(case.model, device_name, state={"h": "g", "keys": "same"}).context()
    context.run({"id": ints(1)} | state)
    with pytest.raises(Error, match="out of range"):
        context.run({"id": ints(99)})
    assert_close(context.state(), state | {"h": case.expected({"id": ints(1)} | state)["g"]}, 1e-6)


@pytest.mark.parametrize("measure", ["time", "profile"])
@pytest.mark.parametrize("following", ["Add(past, x)", "TensorScatter<axis=1>(past, x, at)"])
def test_timing_leaves_the_state_though_a_bound_input_has_changed(following, measure):
    text = f"""(float[1, 1, 2] x, int64[1] at, float[1, 4, 2] past) => (float[1, 4, 2] y, float[1, 4, 2] next) {{
        next = {following}  y = Neg(next)
    }}"""
    case, inputs = Case(text, {}, [], opset=24), {"x": normal(1, 1, 2), "at": ints(0)}
    context, y = hotroute.build(case.model, "sim", state={"past": "next"}).context(), np.zeros((1, 4, 2), np.float32)
    state = {"past": case.expected(inputs | {"past": np.zeros_like(y)})["next"]}
    for name, array in (inputs | {"y": y}).items():
        context.bind(name, array)
    context.enqueue()
    inputs["x"] += 5
    inputs["at"] += 1
    getattr(context, measure)()
    assert_close(context.state(), state, 0)
    context.enqueue()
    assert_close({"y": y}, {"y": case.expected(inputs | state)["y"]}, 0)


@pytest.mark.parametrize("has_room", [True, False])
def test_timing_leaves_a_random_state(has_room, device_name, monkeypatch):
    text = "(float[8] past) => (float[8] next) { noise = RandomUniformLike(past)  next = Add(past, noise) }"
    context = hotroute.build(Case(text, {}, []).model, device_name, state={"past": "next"}).context()
    context.run({})
    before = context.state()
    if not has_room:
        monkeypatch.setattr(context._device, "free_bytes", lambda: 0)
    context.time(2)
    assert before["past"].all()
    assert_close(context.state(), before, 0)
