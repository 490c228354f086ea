"""What only a stand-in can show: the driver's calls, its tables, and plans whose kernels must not run."""

import ctypes
import gc
import io
import zipfile
from dataclasses import replace

import numpy as np
import pytest

import hotroute
from hotroute.plan.archive import write_archive
from hotroute.plan.file import write_plan
from hotroute.plan.program import Im2col, MapLayout, Pointer, TensorMap
from hotroute.runtime.cuda import launch
from tests.ep.stand_in import cublaslt, driver, modules
from tests.runtime import decoders
from tests.runtime.native.binding import DAMAGED, MEMORY, UNSUPPORTED, Context, Engine, Failure, call, gpu
from tests.runtime.native.models import BRANCHES, LOOKUP, RESIZING, ROUTES, SUMMING, built, saved

pytestmark = pytest.mark.gpu


@pytest.fixture
def idle_kernels(monkeypatch):
    monkeypatch.setattr(modules.Options, "runs_kernels", False)


@pytest.fixture(autouse=True)
def nothing_leaks():
    yield
    assert not modules.loaded and not cublaslt.objects


def counted(work):
    before = driver.calls.copy()
    work()
    return driver.calls - before


def with_member(plan, name, content):
    """With the checksum put right, so that the damage gets past it."""
    with zipfile.ZipFile(io.BytesIO(plan)) as old:
        members = {each: [content if each == name else old.read(each)] for each in old.namelist()}
    write_archive(new := io.BytesIO(), members)
    return new.getvalue()


def test_the_graph_has_pythons_edges_and_then_a_run_is_one_launch(tmp_path, idle_kernels):
    python, feed = built(BRANCHES, ROUTES["kernels"], precision="fp16"), BRANCHES.feeds[0]
    with Engine(saved(python, tmp_path)) as engine, Context(engine) as context:
        (reference := python.context()).run(feed)
        context.run(feed)
        ours, theirs = counted(context.enqueue), counted(lambda: reference.run(feed))
        kinds = ("cuGraphAddKernelNode", "edge", "programmatic edge")
        assert [ours[kind] for kind in kinds] == [theirs[kind] for kind in kinds] and ours["programmatic edge"]
        again = counted(context.enqueue)
        assert (again["cuGraphLaunch"], again["launch"], again["cuGraphAddKernelNode"]) == (1, 0, 0)


def test_a_growing_cache_replays_one_graph(tmp_path, idle_kernels):
    case = decoders.concatenating()
    python = hotroute.build(case.model, "cuda", state=decoders.STATE, profile=decoders.profile(case, past=(0, 4, 7)))
    with Engine(saved(python, tmp_path)) as engine, Context(engine) as context:
        calls = counted(lambda: [context.run(decoders.feed(case, held, 1)) for held in range(8)])
        assert calls["cuGraphLaunch"] == 7 and calls["cuGraphAddKernelNode"] == calls["launch"]
        with pytest.raises(Failure, match="range"):
            context.run(decoders.feed(case, 8, 1))


def test_old_graphs_are_dropped_and_all_memory_comes_back(tmp_path, idle_kernels, monkeypatch):
    path, room = saved(built(BRANCHES, ROUTES["library"], precision="fp16"), tmp_path), gpu().allocate(1 << 16)
    gc.collect()
    before = set(driver.allocations)
    with Engine(path) as engine, Context(engine) as context:
        context.set_shape("x", (2, 64))
        held = []
        for step in range(70):
            context.bind("x", room.address + 512 * step, 512)
            context.enqueue()
            held.append(len(cublaslt.objects))
        assert held[0] < held[63] == held[-1]
        with monkeypatch.context() as patch, pytest.raises(Failure, match=f"{MEMORY}: .*out of memory"):
            patch.setattr(driver, "CAPACITY", 0)
            Context(engine)
    del context
    gc.collect()
    assert set(driver.allocations) == before


@pytest.mark.parametrize("windows", [None, Im2col((-1, -2), (0, -3), (2, 3))], ids=["tiled", "im2col"])
def test_tensor_maps_are_encoded_as_python_does(windows, tmp_path, idle_kernels, monkeypatch):
    plan = built(BRANCHES, ROUTES["kernels"], precision="fp16").plan
    program = plan.programs[0]
    recipe = TensorMap(Pointer(0), np.dtype("f2"), (2, 3, 5, 16), (240, 80, 16, 1), (4, 1, 1, 8), windows)
    step = replace(program.steps[0], call=replace(program.steps[0].call, arguments=(recipe,)))
    binary = replace(plan.binaries[step.call.kernel], maps=(layout := MapLayout(6, 3, (4, 1, 2, 8)),))
    changed = replace(plan, programs=(replace(program, steps=(step,)),), binaries={step.call.kernel: binary})
    write_plan(changed, path := tmp_path / "maps.plan")
    with Engine(path) as engine, Context(engine) as context:
        context.run(BRANCHES.feeds[0])
    ours = modules.descriptors.pop()

    def encoder(mode):
        return ctypes.cast(driver._functions[f"cuTensorMapEncode{mode}"], ctypes.CFUNCTYPE(ctypes.c_int))

    def loosely(mode):
        function = encoder(mode)
        function.argtypes = None
        return function

    monkeypatch.setattr(launch, "_encoder", loosely)
    launch._tensor_map(gpu()._context, recipe, layout, ours[1], {})
    assert ours == modules.descriptors.pop()


def use(plan, feed):
    with Engine(plan) as engine, Context(engine) as context:
        for _ in range(2):
            for name, array in feed.items():
                if name in context.addresses and engine.tensors[engine.numbers[name]].max_bytes >= array.nbytes:
                    context.give({name: array})
            context.enqueue()
        call("check", context, 1)


@pytest.mark.parametrize("name", ["kernels", "library", "values", "state", "checks"])
def test_a_damaged_flat_form_is_refused_or_harmless_to_the_host(name, tmp_path, idle_kernels, monkeypatch):
    case = {"values": RESIZING, "state": SUMMING, "checks": LOOKUP}.get(name, BRANCHES)
    python = built(case, ROUTES[name], precision="fp16") if name in ROUTES else built(case)
    plan, random = saved(python, tmp_path).read_bytes(), np.random.default_rng(0)
    words = np.frombuffer(zipfile.ZipFile(io.BytesIO(plan)).read("native.bin"), np.int64)
    monkeypatch.setattr(driver, "CAPACITY", sum(room for room, _ in driver.allocations.values()) + (64 << 20))
    statuses = []
    for _ in range(150):
        changed, place = words.copy(), random.integers(len(words))
        values = [-1, 0, 1, 9, words[place] + 1, words[place] - 1, 1 << 31, 2**63 - 1, -(2**63)]
        changed[place] = values[random.integers(len(values))]
        try:
            use(with_member(plan, "native.bin", changed), case.feeds[0])
        except Failure as failure:
            statuses.append(failure.status)
        except hotroute.Error as error:  # The test's own memory for an input of a damaged size.
            assert "out of memory" in str(error)
        gc.collect(0)
    assert 20 < statuses.count(DAMAGED) < 150


def test_a_damaged_file_is_refused_unless_the_damage_is_never_read(tmp_path):
    python, feed = built(LOOKUP), LOOKUP.feeds[0]
    plan, expected = saved(python, tmp_path).read_bytes(), python.run(feed)["y"]
    random, refusals = np.random.default_rng(0), 0
    for place in random.choice(np.flatnonzero(np.frombuffer(plan, np.uint8)), 120):
        changed = bytearray(plan)
        changed[place] ^= 1 << random.integers(8)
        try:
            with Engine(bytes(changed)) as engine, Context(engine) as context:
                np.testing.assert_array_equal(context.run(feed)["y"], expected)
        except Failure as failure:
            refusals += 1
            assert failure.status in (DAMAGED, UNSUPPORTED)
    assert refusals > 20
    for length in random.integers(plan.index(b"PK\x01\x02"), size=40):
        with pytest.raises(Failure, match=f"^{DAMAGED}: "):
            Engine(plan[:length])


def test_weights_of_many_blocks_are_checked_and_arrive_whole(tmp_path):
    plan, weights = built(LOOKUP).plan, np.random.default_rng(0).integers(0, 256, (3 << 20) + 77, np.uint8)
    write_plan(replace(plan, weights=[weights]), path := tmp_path / "large.plan")
    with Engine(path):
        (address,) = (start for start, (size, _) in driver.allocations.items() if size == weights.size)
        gpu().download(found := np.empty_like(weights), address, 0)
    np.testing.assert_array_equal(found, weights)
    data = bytearray(path.read_bytes())
    data[2 << 20] ^= 1
    with pytest.raises(Failure, match=r"weights\.bin fails its checksum"):
        Engine(bytes(data))


def test_a_plan_for_another_gpu_is_refused(tmp_path):
    write_plan(replace(built(LOOKUP).plan, target="sm_80"), path := tmp_path / "other.plan")
    with pytest.raises(Failure, match=f"{UNSUPPORTED}: .*built for sm_80.*--target sm_90"):
        Engine(path)
