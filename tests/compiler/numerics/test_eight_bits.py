"""Scales found at run time, balanced and centred channels, and bias correction, against ONNX Runtime in float32."""

from dataclasses import replace

import numpy as np
import pytest
from onnx import numpy_helper

import hotroute
from hotroute.compiler.ir.evaluate import run_graph
from hotroute.compiler.numerics import calibration
from hotroute.compiler.numerics.coding import row_coding
from hotroute.compiler.numerics.layer_record import LayerRecord
from hotroute.model import Model
from hotroute.plan.file import read_plan, write_plan
from hotroute.runtime.describe import describe_plan
from tests.compiler.models import CASES, Case, ints
from tests.compiler.numerics.test_precision import build, cosine_loss, precisions
from tests.compiler.stages import run_tasks

EIGHT_BITS = ["fp8", "int8"]


@pytest.fixture
def normal():
    random = np.random.default_rng(18)
    return lambda *shape: random.standard_normal(shape).astype(np.float32)


def loss(case, route, samples=None, feed=None):
    """From the group interpreter, on the last feed, which calibration does not see."""
    graph, tasks = case.scheduled(route, samples or case.feeds[:1])
    assert any(getattr(task.group, "precision", "") in EIGHT_BITS for task in tasks)
    feed = feed or case.feeds[-1]
    return cosine_loss(run_tasks(graph, tasks, feed), case.expected(feed))


def one_layer(weight, inputs, body="y = MatMul(x, w)", **constants):
    text = f"(float{list(inputs[0].shape)} x) => (float[{len(inputs[0])}, n] y) {{ {body} }}"
    return Case(text, {"w": weight, **constants}, [{"x": x} for x in inputs])


def awkward(normal):
    """A few loud channels that the weights make little of, an offset that the bias removes, and rows of unlike size."""
    loudness = np.where(np.arange(128) % 40 == 3, 50, 1).astype(np.float32)
    sizes, offset = np.geomspace(0.1, 3, 90, dtype=np.float32)[:, None], 20 * normal(128) * loudness
    inputs, weight = (
        [normal(90, 128) * sizes * loudness + offset for _ in range(2)],
        normal(128, 48) / loudness[:, None],
    )
    return one_layer(weight, inputs, "p = MatMul(x, w)  y = Add(p, b)", b=-offset @ weight)


@pytest.mark.parametrize(
    ("scales", "precision", "limit"), [("row", "fp8", 2e-3), ("row", "int8", 5e-4), ("channel", "int8", 3e-3)]
)
def test_loud_channels_an_offset_and_unlike_rows_lose_little(scales, precision, limit, normal, device_name):
    case = awkward(normal)
    engine = build(case, device_name, precision, f"-precision.scales={scales}", inputs=case.feeds)
    assert precisions(engine) == [precision]
    assert cosine_loss(engine.run(case.feeds[1]), case.expected(case.feeds[1])) < limit
    assert loss(case, f"-precision={precision} -precision.scales=tensor") > 20 * limit


def test_fp8_holds_whatever_is_no_fault(normal, device_name):
    x = np.sign(normal(64, 32))
    case = one_layer(normal(32, 32), [x])
    engine = build(case, device_name, "fp8", "-precision.scales=channel", inputs=case.feeds)
    feed = {"x": x * np.where(np.arange(32) % 2, 1.9, 1).astype(np.float32)}
    assert cosine_loss(engine.run(feed), case.expected(feed)) < 2e-3


@pytest.mark.parametrize("spread", ["normal", "uniform"])
def test_a_louder_input_is_refused_before_int8_clips_much_of_it(spread, normal, device_name):
    x = normal(256, 32)
    x = x if spread == "normal" else np.random.default_rng(0).uniform(-1, 1, x.shape).astype(np.float32)
    case = one_layer(normal(32, 32), [x])
    engine = build(case, device_name, "int8", "-precision.scales=channel", inputs=case.feeds)
    for gain, limit in ((1, 2e-4), (1.5, 1e-3), (1.98, 5e-3)):
        expected = case.expected(feed := {"x": x * np.float32(gain)})["y"]
        assert np.mean(np.square(engine.run(feed)["y"] - expected)) / (2 * expected.var()) < limit
    with pytest.raises(hotroute.Error, match="outside the range"):
        engine.run({"x": x * np.float32(2.1)})


def test_one_huge_activation_among_a_million_is_not_clipped(normal):
    x = normal(4096, 256)
    x[0, 3] = 40
    case = one_layer(normal(256, 16), [x])
    expected = {"y": case.expected({"x": x})["y"][0]}

    def first_row(route):
        graph, _ = case.scheduled(f"-precision=int8 -precision.scales=channel {route}", case.feeds)
        return cosine_loss({"y": run_graph(graph, {"x": x}, {})["y"][0]}, expected)

    assert first_row("") < 1e-3 and first_row("-precision.calibration=mse") > 1e-2


@pytest.mark.parametrize(("precision", "limit"), [("fp8", 0.07), ("int8", 0.02)])
def test_each_row_is_right_at_any_size_and_whatever_its_neighbours(precision, limit, normal, device_name):
    case = one_layer(normal(64, 48), [normal(24, 64)])
    engine = build(case, device_name, precision, inputs=case.feeds)
    x = normal(24, 64) * np.geomspace(1e-12, 1e12, 24, dtype=np.float32)[:, None]
    x[0], x[1, 5], x[2, 7] = 0, np.nan, np.inf
    y, expected = engine.run({"x": x})["y"], x[3:].astype(np.float64) @ case.constants["w"]
    assert not y[0].any() and np.isnan(y[1]).all() and not np.isfinite(y[2]).any()
    assert (np.linalg.norm(y[3:] - expected, axis=1) < limit * np.linalg.norm(expected, axis=1)).all()


@pytest.mark.parametrize(("precision", "limit"), [("fp8", 0.07), ("int8", 0.02)])
@pytest.mark.parametrize("rest", ["y = Identity(p)", "y = Add(p, x)"])
def test_the_centre_of_the_samples_does_not_swamp_a_small_row(rest, precision, limit, normal, device_name):
    case = one_layer(normal(64, 64) / 8, [normal(24, 64) + 3], f"p = MatMul(x, w)  {rest}")
    engine = build(case, device_name, precision, "-precision.round_residuals=on", inputs=case.feeds)
    x = (normal(24, 64) + 3) * np.geomspace(1e-3, 10, 24, dtype=np.float32)[:, None]
    x[0] = 0
    y, expected = engine.run({"x": x})["y"], case.expected({"x": x})["y"]
    assert len(engine.describe()["steps"]) == 2 and not y[0].any()
    assert (np.linalg.norm(y - expected, axis=1) <= limit * np.linalg.norm(expected, axis=1)).all()


@pytest.mark.parametrize("precision", EIGHT_BITS)
@pytest.mark.parametrize(("name", "inputs"), [("encoder", 1), ("decoder", 0)])
def test_a_block_has_the_launches_of_fp16_and_stores_nothing_wider(name, inputs, precision):
    """But for one that rounds an input of the model."""
    case = CASES[name]
    half, eight = (case.scheduled(f"-precision={each}", case.feeds)[1] for each in ("fp16", precision))
    assert [task.group.kind for task in eight] == ["row"] * inputs + [task.group.kind for task in half]
    for before, after in zip(half, eight[inputs:], strict=True):
        old, new = ([task.group.operands[slot] for slot in task.group.written] for task in (before, after))
        was, now = ({x.size for x in each if x.dtype.itemsize == 4} for each in (old, new))
        assert now <= was | {getattr(after.group, "rows", None)}


def test_rows_are_coded_in_their_norm_through_a_reshape_and_a_transpose(normal):
    text = """(float[3, 10, 64] x) => (float[30, 32] y) {
        n = LayerNormalization(x, g)  t = Transpose<perm=[1, 0, 2]>(n)  r = Reshape(t, flat)  y = Gemm(r, w)
    }"""
    constants = {"g": normal(64), "w": normal(64, 32), "flat": ints(30, 64)}
    case = Case(text, constants, [{"x": normal(3, 10, 64) ** 3} for _ in range(2)])
    assert [task.group.kind for task in case.scheduled("-precision=int8", case.feeds)[1]] == ["row", "matmul"]
    assert loss(case, "-precision=int8") < 1.5e-4


@pytest.mark.parametrize(
    "layer",
    [
        "y = Conv<pads=[1, 1, 1, 1]>(a, w3)",
        "y = Conv(a, w3)",
        "y = Conv<strides=[2, 2]>(a, w1)",
        "b = Conv(a, w1)  c = Conv<pads=[1, 1, 1, 1]>(a, w3)  y = Add(b, c)",
        "j = Concat<axis=1>(x, a)  k = Tanh(j)  l = Add(j, k)  _, h = Split<axis=1, num_outputs=2>(l)  y = Conv(h, w3)",
        "y = ConvTranspose<strides=[2, 2]>(a, wt)",
    ],
)
def test_a_convolutions_channels_are_balanced(layer, normal):
    loudness = np.where(np.arange(32) % 11 == 3, 60, 1).astype(np.float32)[:, None, None]
    constants = {"w3": normal(32, 32, 3, 3) / loudness, "w1": normal(32, 32, 1, 1) / loudness, "loudness": loudness}
    constants["wt"] = normal(32, 16, 2, 2) / loudness[:, None]
    text = f"(float[2, 32, 9, 8] x) => (float[n, c, h, w] y) {{ a = Mul(x, loudness)  {layer} }}"
    case = Case(text, constants, [{"x": normal(2, 32, 9, 8) + 2} for _ in range(2)])
    assert loss(case, "-precision=int8") < loss(case, "-precision=int8 -precision.scales=tensor") / 10


@pytest.mark.parametrize(
    "activation", ["Relu(p)", "Gelu(p)", 'Gelu<approximate="tanh">(p)', "HardSwish(p)", "Mul(p, s)"]
)
def test_an_activation_with_a_floor_uses_all_the_codes(activation, normal):
    body = f"p = MatMul(x, eye)  s = Sigmoid(p)  h = {activation}  [last] y = MatMul(h, eye)"
    case = one_layer(normal(1), [8 * normal(300, 32)], body, eye=np.eye(32, dtype=np.float32))
    route = "-precision.layers=last:int8 -precision.calibration=max"
    assert loss(case, route) < loss(case, f"{route} -precision.scales=tensor") / 2.5


@pytest.mark.parametrize("activation", ["Relu", "Gelu"])
def test_fp8_does_not_spend_its_digits_on_an_offset_that_passed_a_rectifier(activation, normal, device_name):
    offset, weight = np.where(np.arange(64) % 2, 20, -0.5).astype(np.float32), normal(64, 48)
    body = f"p = MatMul(x, eye)  q = Add(p, offset)  h = {activation}(q)  [last] r = MatMul(h, w)  y = Add(r, b)"
    constants = {"eye": np.eye(64, dtype=np.float32), "offset": offset, "b": -offset.clip(0) @ weight}
    case = one_layer(weight, [normal(200, 64) for _ in range(2)], body, **constants)
    engine = build(case, device_name, "fp16", "-precision.layers=last:fp8", inputs=case.feeds[:1])
    assert "fp8" in precisions(engine)
    assert cosine_loss(engine.run(case.feeds[1]), case.expected(case.feeds[1])) < 2e-3


@pytest.mark.parametrize("activation", ["Identity", "Tanh", "Gelu"])
def test_a_tensor_that_only_happened_to_be_positive_keeps_room_for_its_sign(activation, normal):
    case = one_layer(normal(32, 32), [np.abs(normal(200, 32)) ** 2 / 16], f"h = {activation}(x)  y = MatMul(h, w)")
    flipped = {"x": -case.feeds[0]["x"]}
    assert loss(case, "-precision=int8 -precision.scales=channel -precision.calibration=max", feed=flipped) < 1e-3


def test_the_output_keeps_its_mean(normal):
    body = "n = LayerNormalization(x, g, b)  y = MatMul(n, w)"
    weight, g = normal(64, 32) ** 3, np.ones(64, np.float32)
    case = one_layer(weight, [normal(4000, 64)], body, g=g, b=0.8 * np.sign(normal(64)))
    (feed,), errors = case.feeds, {}
    for scales in ("row", "channel", "tensor"):
        y = run_tasks(*case.scheduled(f"-precision=int8 -precision.scales={scales}", case.feeds), feed)["y"]
        errors[scales] = np.abs((y - case.expected(feed)["y"]).mean(axis=0)).mean()
    assert max(errors["row"], errors["channel"]) < errors["tensor"] / 10


@pytest.mark.parametrize("precision", EIGHT_BITS)
def test_a_quiet_channel_far_outside_its_range_is_refused(precision, normal, device_name):
    loudness = np.where(np.arange(32) == 3, 1000, 1).astype(np.float32)
    case = one_layer(normal(32, 32) / loudness[:, None], [normal(64, 32) * loudness], "[layer] y = MatMul(x, w)")
    engine = build(case, device_name, precision, "-precision.scales=channel", inputs=case.feeds)
    with pytest.raises(hotroute.Error, match="'layer'"):
        engine.run({"x": normal(64, 32) * 100})


def test_a_classifier_does_not_clip_the_pooled_features_of_a_new_image(normal, device_name):
    text = """(float[2, 64, 3, 3] x) => (float[2, 40] y) {
        r = Relu(x)  p = GlobalAveragePool(r)  f = Flatten(p)  y = MatMul(f, w)
    }"""
    seen, new = normal(2, 64, 3, 3), normal(2, 64, 3, 3)
    new[0, 5] += 6
    case = Case(text, {"w": normal(64, 40)}, [{"x": seen}])
    engine = build(case, device_name, "int8", inputs=case.feeds)
    assert any(step["precision"] == "int8" for step in engine.describe()["steps"])
    assert cosine_loss(engine.run({"x": new}), case.expected({"x": new})) < 1e-3


def test_a_layer_that_reads_one_token_is_not_held_to_the_others(normal):
    text = """(float[8, 5, 32] x) => (float[8, 1, 16] y) { first = Slice(x, zero, one, one)  y = MatMul(first, w) }"""
    x = normal(8, 5, 32) * np.float32([1, 50, 50, 50, 50])[:, None]
    case = Case(text, {"w": normal(32, 16), "zero": ints(0), "one": ints(1)}, [{"x": x}])
    assert cosine_loss(build(case, "sim", "int8", inputs=case.feeds).run({"x": x}), case.expected({"x": x})) < 2e-4


def correlated(normal, mixing, rows):
    return normal(rows, len(mixing)) @ mixing + 0.2 * normal(rows, mixing.shape[1])


def weights_error(case, precision, x):
    """What the codes of a layer's weights lose on `x`, over what they would if each were the nearest."""
    weight = numpy_helper.to_array(case.model.graph.initializer[0])
    ((_, seen),) = calibration.layer_inputs(Model.open(case.model), case.feeds).values()
    errors = []
    for channels in (seen, replace(seen, common=b"")):
        coding = row_coding(channels, [weight], precision, normalized=True)
        codes, scales, bias = coding.weights(weight)
        y = (x * coding.gains + coding.shifts).astype(np.float64) @ (codes.astype(np.float64) * scales) + bias
        errors.append(np.square(y - x.astype(np.float64) @ weight).mean())
    return errors[0] / errors[1]


@pytest.mark.parametrize("precision", EIGHT_BITS)
@pytest.mark.parametrize(("rows", "samples"), [(2000, 1), (5, 100), (1, 300)])
def test_the_errors_of_weights_cancel_on_correlated_channels(rows, samples, precision, normal):
    mixing = normal(12, 256) / 3
    case = one_layer(normal(256, 48), [correlated(normal, mixing, rows) + 3 for _ in range(samples)])
    assert weights_error(case, precision, correlated(normal, mixing, 500) + 3) < 0.25
    assert weights_error(case, precision, normal(500, 256) + 3) < 1.5  # Inputs unlike the samples lose little more.


@pytest.mark.parametrize("rows", [1, 2, 20, 40, 100, 3000])
def test_correlations_by_chance_cost_little(rows, normal):
    case = one_layer(normal(128, 48), [normal(rows, 128) * (np.arange(128) != 7)])
    assert weights_error(case, "int8", normal(500, 128)) < 1.2


def test_a_channel_that_the_samples_left_quiet_keeps_its_weights(normal):
    mixing, quiet = normal(4, 128), np.where(np.arange(128) % 8 == 0, 1e-4, 1).astype(np.float32)
    case = one_layer(normal(128, 48), [correlated(normal, mixing, 2000) * quiet])
    assert weights_error(case, "int8", correlated(normal, mixing, 500) + 2 * normal(500, 128) * (quiet < 1)) < 1


@pytest.mark.parametrize("way", ["mse", "percentile"])
def test_a_sample_that_calibration_clips_is_no_fault(way, normal, device_name):
    (x := normal(3000, 32))[7, 3] = 60
    case = one_layer(normal(32, 16), [x])
    engine = build(
        case, device_name, "int8", f"-precision.scales=channel -precision.calibration={way}", inputs=case.feeds
    )
    assert cosine_loss({"y": engine.run({"x": x})["y"][8:]}, {"y": case.expected({"x": x})["y"][8:]}) < 1e-3
    with pytest.raises(hotroute.Error, match="far outside"):
        engine.run({"x": 3 * x})
    with pytest.raises(hotroute.Error, match="far outside"):
        engine.run({"x": 20 * normal(3000, 32)})  # The one loud channel makes no room for the others.


@pytest.mark.parametrize("precision", EIGHT_BITS)
def test_one_huge_value_in_the_samples_does_not_spoil_other_rows(precision, normal):
    (x := normal(2000, 256))[0, 5] = 1000
    case = one_layer(normal(256, 64), [x, normal(2000, 256)])
    assert loss(case, f"-precision={precision}") < {"int8": 3e-4, "fp8": 1e-3}[precision]


@pytest.mark.parametrize(("channels", "kernel"), [(2, 7), (4, 7), (12, 3)])
def test_an_image_of_few_and_unlike_channels_is_not_given_one_scale(channels, kernel, normal):
    units = np.where(np.arange(channels) == 1, 4000, 1).astype(np.float32)[:, None, None]
    text = f"""(float[1, {channels}, 21, 21] x) => (float[1, 32, a, b] y) {{
        h = Conv<strides=[2, 2]>(x, w)  r = Relu(h)  y = Conv(r, k)
    }}"""
    constants = {"w": normal(32, channels, kernel, kernel) / units / 9, "k": normal(32, 32, 1, 1)}
    assert loss(Case(text, constants, [{"x": normal(1, channels, 21, 21) * units}]), "-precision=int8") < 3e-4


@pytest.mark.parametrize("precision", EIGHT_BITS)
@pytest.mark.parametrize("value", [np.inf, np.nan])
def test_a_weight_that_is_not_finite_spoils_only_its_own_column(value, precision, normal, device_name):
    (weight := normal(64, 32))[3, 5] = value
    case = one_layer(weight, [normal(20, 64)])
    y = build(case, device_name, precision, inputs=case.feeds).run(case.feeds[0])["y"]
    np.testing.assert_allclose(y, case.expected(case.feeds[0])["y"], atol=0.05)


def test_samples_may_differ_in_a_layers_depth(normal):
    text = """(float[4, k] x) => (float[4, 32] y) {
        depth = Shape<start=1>(x)  rows = Slice(w, zero, depth, zero)  y = MatMul(x, rows)
    }"""
    feeds = [{"x": normal(4, depth)} for depth in (64, 32, 8)]
    case = Case(text, {"w": normal(64, 32), "zero": ints(0)}, feeds)
    engine = build(case, "sim", "int8", inputs=feeds)
    assert max(cosine_loss(engine.run(feed), case.expected(feed)) for feed in feeds) < 1e-5


@pytest.mark.parametrize("precision", EIGHT_BITS)
def test_with_row_scales_alone_no_input_is_clipped_or_refused(precision, normal, device_name):
    case = one_layer(normal(32, 32) / 6, [normal(50, 32)], "p = MatMul(x, w)  h = Relu(p)  y = MatMul(h, w)")
    engine = build(case, device_name, precision, "-precision.scales=row_only", inputs=case.feeds)
    assert precisions(engine) == [precision, "fp16"]
    loud = {"x": 50 * normal(50, 32)}
    assert cosine_loss(engine.run(loud), case.expected(loud)) < 2e-3


def test_a_plan_rounds_its_weights_the_same_way_without_its_samples(normal, tmp_path):
    case = one_layer(normal(64, 32), [correlated(normal, normal(4, 64), 300)])
    (engine := build(case, "sim", "int8", inputs=case.feeds)).save(path := tmp_path / "model.plan")
    assert LayerRecord.from_json(read_plan(path).settings["layers"]).channels["MatMul_0"].loadings.any()
    again = hotroute.rebuild(path, device="sim")
    np.testing.assert_array_equal(again.run(case.feeds[0])["y"], engine.run(case.feeds[0])["y"])


@pytest.mark.parametrize("repeats", [1, 20])
def test_a_plan_does_not_hold_the_only_row_that_it_was_calibrated_on(repeats, normal, tmp_path):
    case = one_layer(normal(64, 16), [np.tile(normal(1, 64), (repeats, 1)), normal(repeats, 64)])
    (engine := build(case, "sim", "int8", inputs=case.feeds)).save(path := tmp_path / "model.plan")
    (seen,) = LayerRecord.from_json(read_plan(path).settings["layers"]).channels.values()
    mean, deviation, *ends = seen.table
    assert not mean.any() and not (np.log2(deviation) % 2).any() and not seen.common
    assert len(np.intersect1d(ends, case.feeds[0]["x"])) <= 2  # The extremes of the whole row.
    assert precisions(engine) == ["int8"] and cosine_loss(engine.run(feed := case.feeds[1]), case.expected(feed)) < 2e-4


@pytest.mark.parametrize("device", ["cpu", "sim"])
def test_a_few_rows_still_balance_features_of_unlike_size(device, normal):
    sizes = np.geomspace(0.01, 100, 64, dtype=np.float32)
    case = one_layer(normal(64, 32) / sizes[:, None], [(normal(1, 64) / 2 + 1) * sizes for _ in range(5)])
    engine = hotroute.build(case.model, device, "int8", inputs=case.feeds[:4])
    assert 1e-6 < cosine_loss(engine.run(feed := case.feeds[4]), case.expected(feed)) < 1e-3


def test_a_refit_may_find_a_centre_where_the_build_found_none(normal):
    case = one_layer(normal(32, 16), [normal(2, 32)])
    engine = hotroute.build(case.model, "sim", "int8", inputs=case.feeds, refittable=True)
    feeds = [{"x": normal(2, 32) + 5} for _ in range(16)]
    hotroute.refit(engine, {"w": (weight := normal(32, 16))}, feeds)
    assert cosine_loss(engine.run(feeds[1]), {"y": feeds[1]["x"] @ weight}) < 1e-4


def test_a_lean_plan_leaves_out_what_only_a_build_needs(normal, tmp_path):
    case = one_layer(normal(32, 32), [normal(50, 32)])
    engine = hotroute.build(case.model, target="sm_90", precision="int8", inputs=case.feeds)
    engine.save(path := tmp_path / "lean.plan", source=False)
    assert "channels" not in read_plan(path).settings["layers"]
    assert describe_plan(read_plan(path))["fingerprint"] == engine.describe()["fingerprint"]


def residual_blocks(kind, normal):
    block = {
        "norm": "a{0} = LayerNormalization(s{0}, g, b)  p{0} = MatMul(a{0}, w)  s{1} = Add(p{0}, a{0})",
        "conv": "a{0} = Relu(s{0})  p{0} = Conv<pads=[1, 1, 1, 1]>(a{0}, k)  s{1} = Add(p{0}, a{0})",
    }[kind]
    shape = [2, 64, 5, 64]
    body = "  ".join(block.format(n, n + 1) for n in range(3))
    constants = {"g": 1 + normal(64) / 4, "b": 2 * normal(64), "w": normal(64, 64) / 8, "k": normal(64, 64, 3, 3) / 24}
    return Case(f"(float{shape} s0) => (float{shape} s3) {{ {body} }}", constants, [{"s0": normal(*shape)}])


@pytest.mark.parametrize("kind", ["norm", "conv"])
def test_a_residual_can_read_the_codes_that_a_layer_reads(kind, normal, device_name):
    case, route = residual_blocks(kind, normal), "-precision.round_residuals=on"
    wide, coded = (case.scheduled(f"-precision=int8 {each}", case.feeds)[1] for each in ("", route))

    def stored(tasks):
        return [task.group.operands[slot].dtype for task in tasks for slot in task.group.written]

    assert len(coded) <= len(wide) and stored(coded).count(np.float16) <= stored(wide).count(np.float16) - 2
    engine, (feed,) = build(case, device_name, "int8", route, inputs=case.feeds), case.feeds
    assert cosine_loss(engine.run(feed), case.expected(feed)) < 5e-4


def test_a_residual_that_is_stored_anyway_is_not_rounded(normal):
    text = "(float[9, 64] x) => (float[9, 64] y, float[9, 64] a) { a = Tanh(x)  p = MatMul(a, w)  y = Add(p, a) }"
    case = Case(text, {"w": normal(64, 64)}, [{"x": normal(9, 64)}])
    routes = ("", "-precision.round_residuals=on")
    assert len({build(case, "sim", "int8", each, inputs=case.feeds).describe()["fingerprint"] for each in routes}) == 1


@pytest.mark.parametrize(
    ("body", "route"),
    [
        ("s = Add(a, eps)  r = Sqrt(s)  y = Div(p, r)", ""),
        ("s = Add(a, x)  y = Mul(s, p)", ""),
        ("s = Add(a, p)  y = Floor(s)", ""),
        ("[sum] y = Add(a, p)", "-precision.layers=sum:fp32"),
        ("y = Add(a, p)", "-precision.loss=1"),
    ],
)
def test_a_sum_that_is_no_residual_or_needs_its_digits_does_not_read_codes(body, route, normal):
    case = one_layer(normal(64, 64), [normal(9, 64)], f"a = Sigmoid(x)  p = MatMul(a, w)  {body}", eps=np.float32(1e-6))
    off, on = (
        build(case, "sim", "int8", f"{route} -precision.round_residuals={value}", inputs=case.feeds).run(case.feeds[0])
        for value in ("off", "on")
    )
    np.testing.assert_array_equal(on["y"], off["y"])


def test_routes_that_differ_only_in_their_ranges_are_different_programs(normal):
    case = one_layer(normal(32, 16), [normal(3000, 32) ** 3], "h = Relu(x)  y = MatMul(h, w)")
    routes = [f"-precision.scales=channel -precision.calibration={way}" for way in ("auto", "max", "percentile")]
    auto, most, clipped = (build(case, "sim", "int8", r, inputs=case.feeds).describe()["fingerprint"] for r in routes)
    assert auto == most != clipped


def test_a_refit_keeps_one_scale_in_a_plan_that_has_no_channels(normal, tmp_path):
    case, path = one_layer(normal(32, 16), [normal(8, 32)]), tmp_path / "model.plan"
    build(case, "sim", "int8", "-precision.scales=tensor", inputs=case.feeds).save(path)
    plan = read_plan(path)
    del plan.settings["layers"]["channels"]
    write_plan(type(plan)(**vars(plan) | {"route": "-precision=int8 -tactic.budget=0"}), other := tmp_path / "old.plan")
    hotroute.refit(engine := hotroute.load(other, "sim"), {"w": (weight := normal(32, 16))}, case.feeds)
    assert [step["kind"] for step in engine.describe()["steps"]] == ["pointwise", "matmul"]
    assert cosine_loss(engine.run(case.feeds[0]), {"y": case.feeds[0]["x"] @ weight}) < 2e-4


@pytest.mark.parametrize("values", ["", "00" * 20, "0000c07f" * 4])
def test_damaged_channels_are_refused(values):
    with pytest.raises(hotroute.Error, match=r"damaged.*channels\.up"):
        LayerRecord.from_json({"channels": {"up": {"values": values}}})


def test_damaged_factors_are_refused():
    with pytest.raises(hotroute.Error, match=r"damaged.*channels\.up"):
        LayerRecord.from_json({"channels": {"up": {"values": "00" * 32, "common": "00" * 3}}})


@pytest.mark.parametrize(("precision", "limit"), [("fp8", 2e-3), ("int8", 5e-4)])
def test_pruned_columns_do_not_widen_the_layers_after_them(precision, limit, normal, device_name):
    pruned = normal(64, 64) / 8 * (np.arange(64) % 8 > 0)
    body = "[a] p = MatMul(x, w)  r = Relu(p)  q = MatMul(r, v)  s = Relu(q)  t = MatMul(s, v)  y = MatMul(t, v)"
    case = one_layer(pruned, [normal(40, 64) for _ in range(2)], body, v=normal(64, 64) / 2)
    route = f"-precision.layers=a:{precision} -precision.scales=channel"
    engine = build(case, device_name, "fp16", route, inputs=case.feeds)
    assert sorted(set(precisions(engine))) == sorted({precision, "fp16"})
    assert cosine_loss(engine.run(case.feeds[1]), case.expected(case.feeds[1])) < limit
