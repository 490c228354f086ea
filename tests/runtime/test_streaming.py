"""Weight streaming changes no bit of any answer, and keeps to its budget."""

import gc
import json
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import combinations

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

import hotroute
from hotroute import Error, cli, trt, trtexec
from hotroute.plan.program import Buffer, Launch, Program, Step
from hotroute.runtime.residency import divide, weights_of
from hotroute.runtime.streaming import transfers_of
from tests.model.text import model, normal

LAYERS, WIDTH = 10, 32
IDS = {"ids": np.array([5, 390, 7])}
ROUTE = "-matmul.tma=off -fuse.layers=off"


def weights(seed=0):
    layers = {f"w{n}": normal(WIDTH, WIDTH, seed=seed + n) / 4 for n in range(LAYERS)}
    return layers | {"table": normal(400, WIDTH, seed=seed + 99), "b": normal(WIDTH, seed=seed + 98)}


def network():
    """Its last layer reads the first one's weights again."""
    body = "".join(f"m{n} = MatMul(h{n}, w{n})  s{n} = Add(m{n}, b)  h{n + 1} = Tanh(s{n})  " for n in range(LAYERS))
    text = f"e = Gather(table, ids)  h0 = Softmax(e)  {body} y = MatMul(h{LAYERS}, w0)"
    return model(f"(int64[3] ids) => (float[3, {WIDTH}] y) {{ {text} }}", **weights())


def expected(values):
    h = np.exp(values["table"][IDS["ids"]].astype(np.float64))
    h /= h.sum(axis=1, keepdims=True)
    for n in range(LAYERS):
        h = np.tanh(h @ values[f"w{n}"] + values["b"])
    return h @ values["w0"]


@pytest.fixture(scope="module")
def plan(device_name, tmp_path_factory):
    path = tmp_path_factory.mktemp("streaming") / "m.plan"
    hotroute.build(network(), device_name, route=ROUTE, refittable=True).save(path)
    return path


def held(engine, context):
    return engine._loaded.weights.memory.nbytes + context._storage.window.nbytes


@pytest.mark.parametrize("budget", [0, 9000, 20_000, 36_000])
def test_answers_are_the_same_under_any_budget(plan, device_name, budget, caplog):
    whole = hotroute.load(plan, device_name).run(IDS)["y"]
    assert_allclose(whole, expected(weights()), atol=1e-5)
    engine = hotroute.load(plan, device_name, weight_budget=budget)
    context = engine.context()
    for _ in range(3):  # step by step, and then as a graph
        assert_array_equal(context.run(IDS)["y"], whole)
    one_step = 4 * WIDTH * WIDTH + 256
    assert held(engine, context) <= max(budget, one_step)
    assert ("more than the budget" in caplog.text) == (budget == 0)


def test_contexts_run_side_by_side_and_take_new_weights(plan, device_name):
    engine = hotroute.load(plan, device_name, weight_budget=20_000)
    contexts = [engine.context() for _ in range(2)]
    for values in (weights(), weights(50)):
        hotroute.refit(engine, values)
        with ThreadPoolExecutor(2) as threads:
            for outputs in threads.map(lambda context: context.run(IDS), contexts * 2):
                assert_allclose(outputs["y"], expected(values), atol=1e-5)


def test_state_and_islands(device_name, tmp_path, few_kernels):
    values = {name: weights()[name] for name in ("w0", "w1", "w2", "w3")}
    body = "a = MatMul(x, w0)  b = Tanh(a)  c = MatMul(b, w1)  {} e = MatMul(d, w2)  f = Tanh(e)  y = MatMul(f, w3)"
    x = normal(2, WIDTH)
    cases = [
        (", float[2, 32] s", ", float[2, 32] d", "d = Add(c, s)", {"s": "d"}),
        ("", "", "d = Compress<axis=0>(c, keep)", None),
    ]
    for inputs, outputs, middle, state in cases:
        text = f"(float[2, 32] x{inputs}) => (float[2, 32] y{outputs}) {{ {body.format(middle)} }}"
        built = hotroute.build(model(text, **values, keep=np.ones(2, bool)), device_name, route=ROUTE, state=state)
        built.save(tmp_path / "m.plan")
        assert state or built.describe()["fallback"]
        whole, streamed = built.context(), hotroute.load(tmp_path / "m.plan", device_name, weight_budget=9000).context()
        for _ in range(3):
            assert_array_equal(streamed.run({"x": x})["y"], whole.run({"x": x})["y"])
        assert streamed._storage.window


@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(st.lists(st.sampled_from([1, 256, 5000, 70_000, 300_000]), min_size=1, max_size=12), st.data())
def test_no_copy_lands_on_weights_that_are_still_to_be_read(sizes, data):
    buffers = tuple(Buffer("weights", n << 20, nbytes) for n, nbytes in enumerate(sizes))
    reads = data.draw(st.lists(st.sets(st.integers(0, len(sizes) - 1), max_size=3), min_size=1, max_size=25))
    steps = tuple(Step(Launch("k", (1, 1, 1), (), True), tuple(r), (), "matmul", "", "", (), 0, 0) for r in reads)
    program, budget = Program((), (), (), buffers, steps), data.draw(st.integers(0, sum(sizes) + 999))
    residency = divide([program], budget)
    assert residency.gpu_bytes <= max(budget, max(sum(weights_of(program, step).values()) for step in steps))
    transfers = transfers_of(program, residency.streamed, residency.window)
    for number, step in enumerate(steps):
        present = {place for each in transfers if each.first <= number <= each.last for place in each.offsets}
        assert weights_of(program, step).keys() <= present | residency.resident.keys()
    assert all(each.after < each.first and each.span.stop <= residency.window for each in transfers)
    for early, late in combinations(transfers, 2):
        assert early.last <= late.after or early.span.stop <= late.span.start or late.span.stop <= early.span.start


def test_half_of_even_layers_alternate_and_copies_run_two_steps_ahead():
    buffers = tuple(Buffer("weights", n << 20, 1 << 20) for n in range(40))
    steps = tuple(Step(Launch("k", (1, 1, 1), (), True), (n,), (), "matmul", "", "", (), 0, 0) for n in range(40))
    program = Program((), (), (), buffers, steps)
    residency = divide([program], 23 << 20)
    transfers = transfers_of(program, residency.streamed, residency.window)
    assert [each.first for each in transfers] == list(range(1, 40, 2))
    assert [each.after for each in transfers] == [-1, -1, -1, *range(1, 34, 2)]


@pytest.mark.parametrize("budget", [-1, 1.5, "2G"])
def test_a_budget_is_a_count_of_bytes(budget):
    with pytest.raises(Error, match="whole number of bytes"):
        hotroute.load(b"", weight_budget=budget)


def status(main, *arguments):
    with pytest.raises(SystemExit) as ended:
        sys.exit(main(list(arguments)))
    return ended.value.code or 0


def test_the_commands_take_a_budget(plan, device_name, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    np.savez("in.npz", **IDS)
    IDS["ids"].tofile("ids.raw")
    run = ["run", str(plan), "--device", device_name, "--inputs", "in.npz", "-o", "out.npz", "--weight-budget"]
    assert status(cli.main, *run, "half") == 2
    assert status(cli.main, *run, "1K") == 0 and "more than the budget" in capsys.readouterr().err
    assert_allclose(np.load("out.npz")["y"], expected(weights()), atol=1e-5)
    flags = [f"--loadEngine={plan}", f"--hotrouteDevice={device_name}", "--loadInputs=ids:ids.raw"]
    flags += ["--warmUp=0", "--duration=0", "--iterations=1", "--exportOutput=out.json"]
    assert status(trtexec.main, *flags, "--weightStreamingBudget=101%") != 0
    assert status(trtexec.main, *flags, "--weightStreamingBudget=0%") == 0
    assert "more than the budget" in "".join(capsys.readouterr())
    (output,) = json.loads((tmp_path / "out.json").read_text())
    assert_allclose(output["values"], expected(weights()).ravel(), atol=1e-5)


def test_tensorrts_names(device_name):
    builder = trt.Builder(logger := trt.Logger(), device=device_name)
    parsed = builder.create_network()
    assert trt.OnnxParser(parsed, logger).parse(network().SerializeToString())
    config, runtime = builder.create_builder_config(), trt.Runtime(logger, device=device_name)
    config.clear_flag(trt.BuilderFlag.TF32)
    config.build_route = ROUTE
    plain = builder.build_engine_with_config(parsed, config)
    assert plain.streamable_weights_size == 0
    with pytest.raises(Error, match="WEIGHT_STREAMING"):
        plain.weight_streaming_budget_v2 = 5
    config.set_flag(trt.BuilderFlag.WEIGHT_STREAMING)
    engine = runtime.deserialize_cuda_engine(builder.build_serialized_network(parsed, config))
    total = engine.streamable_weights_size
    assert total == engine.weight_streaming_budget_v2 == engine.get_weight_streaming_automatic_budget() > 90_000
    assert (engine.weight_streaming_budget, engine.weight_streaming_scratch_memory_size) == (0, 0)
    engine.weight_streaming_budget_v2 = total // 4
    context = engine.create_execution_context()
    assert engine.minimum_weight_streaming_budget <= held(engine._engine, context._context) <= total // 4
    assert engine.weight_streaming_scratch_memory_size == context._context._storage.window.nbytes
    assert_allclose(context._context.run(IDS)["y"], expected(weights()), atol=1e-5)
    with pytest.raises(Error, match="while the engine has contexts"):
        engine.weight_streaming_budget = 0
    del context
    gc.collect()
    engine.weight_streaming_budget = 0
    assert engine.weight_streaming_budget_v2 == total
