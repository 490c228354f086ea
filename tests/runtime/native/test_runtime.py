"""libhotroute against the Python runtime. With no GPU, test_stand_in.py runs these."""

import ctypes
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import hotroute
from hotroute.plan.program import Gemm, Launch, TensorMap
from tests.compiler.models import assert_close, normal
from tests.formats.test_version_1 import FOLDER as VERSION_1
from tests.formats.test_version_1 import X
from tests.runtime import decoders
from tests.runtime.native.binding import FAULT, INVALID, Context, Engine, Failure, Shape, assert_same_bits, call, gpu
from tests.runtime.native.models import BRANCHES, LOOKUP, RESIZING, ROUTES, SUMMING, built, saved

pytestmark = pytest.mark.gpu


def refused(status, message):
    return pytest.raises(Failure, match=f"(?s)^{status}: .*{message}")


@pytest.mark.parametrize("route", ROUTES)
def test_steps_and_graphs_give_pythons_bits_at_every_shape(route, tmp_path):
    python = built(BRANCHES, ROUTES[route], precision="fp16")
    steps = python.plan.programs[0].steps
    arguments = [argument for step in steps if isinstance(step.call, Launch) for argument in step.call.arguments]
    assert any(
        isinstance(each, Gemm if route == "library" else TensorMap) for each in [*arguments, *(s.call for s in steps)]
    )
    with Engine(saved(python, tmp_path)) as engine, Context(engine) as context:
        for feed in BRANCHES.feeds:
            expected = python.run(feed)
            for _ in range(3):
                assert_same_bits(context.run(feed), expected)
        assert_close(context.run(BRANCHES.feeds[0]), BRANCHES.expected(BRANCHES.feeds[0]), 1e-2)


@pytest.mark.parametrize("name", ["kernels", "library", "int8"])
def test_a_plan_of_version_1_runs_once_it_is_rebuilt(name, tmp_path):
    old = VERSION_1 / f"{name}.plan"
    python = hotroute.rebuild(old, "cuda", route="-tactic.budget=0")
    with Engine(saved(python, tmp_path)) as engine, Context(engine) as context:
        feed = {"x": X.astype(engine.tensors[engine.numbers["x"]].dtype)}
        assert_same_bits(found := context.run(feed), python.run(feed))
    before = hotroute.load(old, "cpu").run(feed)
    np.testing.assert_allclose(found["y"], before["y"], atol=0.08 if name == "int8" else 5e-3)


def test_values_decide_shapes_from_the_gpu_or_the_host(tmp_path):
    python = built(RESIZING)
    with Engine(saved(python, tmp_path).read_bytes()) as engine, Context(engine) as context:
        for feed in RESIZING.feeds:
            assert_same_bits(context.run(feed), python.run(feed))
        end = np.array([4])
        context.bind("end", end.ctypes.data, 8)
        assert_same_bits(context.run({"x": feed["x"]}), python.run(feed | {"end": end}))
        end[0] = 6
        with refused(INVALID, "element 0 of 'end' is 6, but must be in the range -3 to 5"):
            context.enqueue()


def test_memory_may_be_misaligned_and_an_output_may_replace_an_input(tmp_path):
    python, feed = built(LOOKUP), LOOKUP.feeds[0]
    with Engine(saved(python, tmp_path)) as engine, Context(engine, offset=8) as odd, Context(engine) as shared:
        shared.bind("y", shared.addresses["x"], 96)
        for _ in range(3):
            assert_same_bits(odd.run(feed), expected := python.run(feed))
            shared.give(feed)
            shared.enqueue()
            assert_same_bits(shared.fetch({"y": shared.empty("y")}), expected)
        shared.bind("y", shared.addresses["x"] + 16, 96)
        with refused(INVALID, "output 'y' overlaps that of 'x'"):
            shared.enqueue()


def test_a_fault_has_pythons_message_and_is_reported_once(tmp_path):
    python, feed = built(LOOKUP), LOOKUP.feeds[0]
    with Engine(saved(python, tmp_path)) as engine, Context(engine) as context:
        with refused(FAULT, "An index is out of range in node"):
            context.run(feed | {"ids": np.array([1, 10, 2])})
        assert_same_bits(context.run(feed), python.run(feed))


def test_mistakes_are_refused_and_leave_the_context_usable(tmp_path):
    python, feed = built(BRANCHES, ROUTES["kernels"], precision="fp16"), BRANCHES.feeds[0]
    with Engine(path := saved(python, tmp_path)) as engine, Context(engine) as context:
        call("profile_shape", engine, 0, 0, 1, ctypes.byref(opt := Shape()))
        assert (opt.value, engine.tensors[1].shape.value, engine.tensors[1].max_bytes) == ((64, 64), (-1, 32), 8960)
        with refused(INVALID, "set its shape first"):
            context.enqueue()
        for shape, message in (((5,), "has 2 axes"), ((5, 63), "must be 64"), ((71, 64), "range 0 to 70")):
            with refused(INVALID, message):
                context.set_shape("x", shape)
                context.enqueue()
        context.give(feed)
        address, host = context.addresses["y"], np.empty((5, 32), np.float32)
        for place, message in (
            ((0, 640), "no memory"),
            ((address, 639), "640 bytes"),
            ((host.ctypes.data, 640), "GPU"),
        ):
            context.bind("y", *place)
            with refused(INVALID, message):
                context.enqueue()
        context.bind("y", address, 640)
        assert_same_bits(context.run(feed), python.run(feed))
        with refused(INVALID, "no tensor 3"):
            call("bind", context, 3, None, 0)
        with refused(INVALID, "context is null"):
            call("enqueue", None, None)
    with refused(INVALID, "no device 99"):
        Engine(path, 99)


@pytest.mark.parametrize("make", [decoders.concatenating, lambda: decoders.scattering(12)], ids=["growing", "fixed"])
def test_a_decoder_keeps_its_state_as_python_does(make, tmp_path):
    case = make()
    profile, route = decoders.profile(case, seq=(1, 5, 5), past=(0, 4, 7)), ""
    python = hotroute.build(case.model, "cuda", route=route, state=decoders.STATE, profile=profile)
    with Engine(saved(python, tmp_path)) as engine, Context(engine) as context:
        reference = python.context()
        for held, count in ((0, 3), (3, 1), (4, 1), (5, 1)):
            assert_same_bits(context.run(feed := decoders.feed(case, held, count)), expected := reference.run(feed))
            if held == 4:
                earlier = context.state()
        assert_same_bits(context.state(), reference.state())
        with refused(FAULT, "index"):
            context.run(decoders.feed(case, 6, 1) | {"ids": np.full((2, 1), 99)})
        with refused(INVALID, "the state is wrong"):
            context.enqueue()
        context.write_state(earlier)
        assert_same_bits(context.run(feed), expected)
        call("reset_state", context)
        reference.reset()
        assert_same_bits(context.run(feed := decoders.feed(case, 0, 1)), reference.run(feed))


def test_state_that_trades_buffers_follows_runs_on_any_stream(tmp_path):
    python, streams = built(SUMMING), [gpu().stream() for _ in range(5)]
    with Engine(saved(python, tmp_path)) as engine, Context(engine) as context:
        reference = python.context()
        context.give(SUMMING.feeds[0])
        for stream in streams:
            context.enqueue(stream.handle)
            expected = reference.run(SUMMING.feeds[0])
        assert_same_bits(context.fetch({"y": context.empty("y")}), expected)
        assert_same_bits(context.state(), reference.state())


def test_threads_share_an_engine_that_its_contexts_keep_alive(tmp_path):
    python = built(LOOKUP)
    feeds = [{"ids": np.array([n, 0, -n]), "x": normal(3, 8)} for n in range(4)]
    with Engine(saved(python, tmp_path)) as engine, ThreadPoolExecutor(4) as pool:
        contexts = list(pool.map(Context, [engine] * 4))

    def work(context, feed):
        with context:
            return [context.run(feed) for _ in range(4)]

    with ThreadPoolExecutor(4) as pool:
        for feed, results in zip(feeds, list(pool.map(work, contexts, feeds)), strict=True):
            for result in results:
                assert_same_bits(result, python.run(feed))


def test_a_run_joins_the_callers_graph(tmp_path):
    from hotroute.runtime.cuda.driver import check, cu

    python, feed = built(LOOKUP), LOOKUP.feeds[0]
    with Engine(saved(python, tmp_path)) as engine, Context(engine) as context, gpu()._context.current():
        stream = context.stream.handle
        check(cu.cuStreamBeginCapture(stream, cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_GLOBAL), "capture")
        context.enqueue()
        graph = check(cu.cuGraphInstantiate(check(cu.cuStreamEndCapture(stream), "capture"), 0), "capture")
        context.give(feed)
        check(cu.cuGraphLaunch(graph, stream), "launch")
        assert_same_bits(context.fetch({"y": context.empty("y")}), python.run(feed))
