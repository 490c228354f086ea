"""Where ONNX Runtime departs from ONNX, every session follows ONNX. No expected value here comes from ONNX Runtime."""

import itertools
import math

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator

import hotroute
from hotroute.model import Model
from hotroute.model.ort import Session, Settings
from hotroute.model.ort.departures import conforming
from hotroute.model.ort.rewrites import unsound_rewrites
from tests.model.text import model, normal

BIG = 2**53 + 1
CROP = 'coordinate_transformation_mode="tf_crop_and_resize"'
NAN, INF = np.nan, np.inf


def graph(body, opset, feed, outputs="y", **constants):
    """The input `x` has any sizes."""
    proto = model(f"() => ({outputs}) {{ {body} }}", opset, **constants)
    for name, array in feed.items():
        code = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
        shape = [None] * array.ndim if name == "x" else array.shape
        proto.graph.input.append(onnx.helper.make_tensor_value_info(name, code, shape))
    proto.opset_import.add(domain="com.microsoft", version=1)
    return proto


def assert_gives(proto, feed, wanted, tolerance=0):
    """With the optimizer off, as in references, and on, as in engines. `wanted` is the last output."""
    opened = Model.open(proto)
    for level in ("none", "all"):
        *_, got = Session(opened, Settings(1, graph_level=level, disabled=unsound_rewrites(opened))).run(feed).values()
        if tolerance:
            np.testing.assert_allclose(got, wanted, 0, tolerance, strict=True)
        else:
            np.testing.assert_array_equal(got, wanted, strict=True)


def evaluated(proto, feed):
    return ReferenceEvaluator(proto).run(None, feed)[-1]


@pytest.mark.parametrize("opset", [15, 22])
@pytest.mark.parametrize(("attributes", "dtype"), [("", "float"), ("<dtype=7, seed=2.0>", "int64")])
def test_bernoulli_gives_one_with_the_given_probability(attributes, dtype, opset):
    proto = model(f"(float[4000] x) => ({dtype}[4000] y) {{ y = Bernoulli{attributes}(x) }}", opset)
    y = hotroute.build(proto, "cpu").run({"x": np.full(4000, 0.9, np.float32)})["y"]
    assert (set(y.tolist()), y.mean()) == ({0, 1}, pytest.approx(0.9, abs=0.04))


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
@pytest.mark.parametrize(
    ("operands", "wanted"), [("x, b", [INF, 1, NAN]), ("x, , b", [1, -INF, NAN]), ("x", [INF, -INF, NAN])]
)
def test_clip_keeps_an_infinity_on_an_open_side(operands, wanted, dtype):
    feed = {"x": dtype([INF, -INF, NAN])}
    assert_gives(graph(f"y = Clip({operands})", 13, feed, b=dtype(1)), feed, dtype(wanted))


@pytest.mark.parametrize(("opset", "dtype"), [(7, np.float32), (9, np.float32), (10, bool), (11, bool)])
def test_dropout_keeps_every_element(opset, dtype):
    feed = {"x": np.float32([0, -2, NAN, INF])}
    assert_gives(graph("z, y = Dropout(x)", opset, feed, "z, y"), feed, np.ones(4, dtype))
    assert_gives(graph("z, y = Dropout(x)", opset, feed, "y, z"), feed, feed["x"])


@pytest.mark.parametrize("dtype", [np.int64, np.float32])
@pytest.mark.parametrize(("opset", "last"), [(9, 0), (10, 0), (11, 1)])
def test_one_hot_counts_from_the_end_only_from_opset_11(opset, last, dtype):
    feed = {"x": dtype([-1, 1])}
    proto = graph("y = OneHot(x, depth, values)", opset, feed, depth=dtype(3), values=np.float32([0, 1]))
    assert_gives(proto, feed, np.float32([[0, 0, last], [0, 1, 0]]))


@pytest.mark.parametrize("opset", [10, 18])
@pytest.mark.parametrize("is_fed", [False, True])
@pytest.mark.parametrize(("dtype", "end"), [(np.int32, 2**31 - 1), (np.int64, 2**31 - 1), (np.int64, 2**63 - 1)])
def test_a_backward_slice_to_the_largest_end_is_empty(dtype, end, is_fed, opset):
    x = normal(3, 4, 5)
    bounds = {"s": dtype([1, 1, 3]), "e": dtype([end, end, -end]), "a": dtype([0, 1, 2]), "t": dtype([-1, 1, -1])}
    feed, constants = ({"x": x, **bounds}, {}) if is_fed else ({"x": x}, bounds)
    assert_gives(graph("y = Slice(x, s, e, a, t)", opset, feed, **constants), feed, x[1:end:-1, 1:, 3::-1])


def pooled(x, kernel, strides, dilations, mode, reduce):
    """ONNX's formulas. Padding is NaN."""
    spans = [(size - 1) * step + 1 for size, step in zip(kernel, dilations, strict=True)]
    totals = [(-(-n // s) - 1) * s + span - n for n, s, span in zip(x.shape[2:], strides, spans, strict=True)]
    pads = [(total // 2, total - total // 2)[:: 1 if mode == "UPPER" else -1] for total in totals]
    padded = np.pad(x.astype(np.float64), [(0, 0), (0, 0), *pads], constant_values=NAN)
    windows = np.lib.stride_tricks.sliding_window_view(padded, spans, (2, 3))
    return reduce(windows[:, :, :: strides[0], :: strides[1], :: dilations[0], :: dilations[1]], (4, 5)).astype(x.dtype)


@pytest.mark.parametrize(
    ("call", "opset", "dtype", "reduce"),
    [
        ("MaxPool<", 10, np.float32, np.nanmax),
        ("MaxPool<ceil_mode=1,", 22, np.float32, np.nanmax),
        ("MaxPool<", 12, np.int8, np.nanmax),
        ("AveragePool<", 19, np.float32, np.nanmean),
        ("AveragePool<count_include_pad=1,", 19, np.float32, lambda x, axes: np.nan_to_num(x).mean(axes)),
        ("LpPool<", 18, np.float32, lambda x, axes: np.sqrt(np.nansum(x * x, axes))),
    ],
)
@pytest.mark.parametrize("mode", ["UPPER", "LOWER"])
def test_same_padding_counts_dilations(mode, call, opset, dtype, reduce):
    windows = [([3, 2], [1, 1], [2, 2]), ([3, 2], [1, 1], [4, 3]), ([3, 2], [2, 3], [2, 3]), ([2, 3], [3, 2], [3, 1])]
    for (kernel, strides, dilations), size in itertools.product(windows, (6, 7, 8)):
        feed = {"x": (normal(1, 8, size, size + 1) * 9 - 20).astype(dtype)}
        body = f'y = {call} auto_pad="SAME_{mode}", kernel_shape={kernel}, strides={strides}, dilations={dilations}>(x)'
        assert_gives(graph(body, opset, feed), feed, pooled(feed["x"], kernel, strides, dilations, mode, reduce), 1e-4)


MASKS = {
    "an input": "m = Add(x, mask)",
    "a choice": "r = Relu(x)  m = Where(hidden, never, r)",
    "a sum": "r = Relu(x)  s = Add(r, constant)  m = Identity(s)",
    "a logarithm": "r = Relu(x)  l = Log(shown)  m = Add(r, l)",
}


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
@pytest.mark.parametrize("masking", MASKS)
@pytest.mark.parametrize(
    ("pool", "window"),
    [
        ("y = GlobalMaxPool(m)", None),
        ("y = MaxPool<kernel_shape=[2, 2], strides=[2, 2]>(m)", ([2, 2], [2, 2], [1, 1])),
        ("y, i = MaxPool<kernel_shape=[2, 2], strides=[2, 2]>(m)", ([2, 2], [2, 2], [1, 1])),
        ('y, i = MaxPool<kernel_shape=[3, 3], dilations=[2, 2], auto_pad="SAME_UPPER">(m)', ([3, 3], [1, 1], [2, 2])),
    ],
)
def test_the_maximum_of_a_masked_window_is_minus_infinity(pool, window, masking, dtype):
    x, hidden = np.abs(normal(1, 8, 4, 4)).astype(dtype), normal(1, 8, 4, 4) < 0.5
    hidden[:, 0] = True
    mask = np.where(hidden, -INF, 0).astype(dtype)
    feed = {"x": x, "mask": mask, "hidden": hidden, "shown": (~hidden).astype(dtype)}
    masked = x + mask
    wanted = pooled(masked, *window, "UPPER", np.nanmax) if window else masked.max((2, 3), keepdims=True)
    outputs = "i, y" if ", i" in pool else "y"
    assert_gives(graph(f"{MASKS[masking]}  {pool}", 13, feed, outputs, never=dtype(-INF), constant=mask), feed, wanted)


def test_the_lowest_number_is_not_taken_for_a_mask():
    feed = {"x": np.float32([[[np.finfo(np.float32).min, -INF, -INF, -INF]]])}
    assert_gives(graph("y = MaxPool<kernel_shape=[2], strides=[2]>(x)", 7, feed), feed, feed["x"][..., ::2])


@pytest.mark.parametrize("device", ["cpu", "sim"])
@pytest.mark.parametrize("dtype", [np.float16, np.float32])
@pytest.mark.parametrize("bound", ["min", "max"])
def test_every_side_of_a_clip_has_a_bound_before_opset_11(bound, dtype, device):
    name, largest = "float16" if dtype == np.float16 else "float", INF if dtype == np.float16 else np.finfo(dtype).max
    proto = model(f"({name}[3] x) => ({name}[3] y) {{ y = Clip<{bound}=1.0>(x) }}", 9)
    y = hotroute.build(proto, device).run({"x": dtype([INF, -INF, NAN])})["y"]
    np.testing.assert_array_equal(y, dtype([largest, 1, NAN] if bound == "min" else [1, -largest, NAN]))


def test_the_indices_of_a_dilated_pool_are_right_or_refused():
    feed = {"x": np.arange(8, dtype=np.float32).reshape(1, 1, 8)}
    body = '[peaks] z, y = MaxPool<auto_pad="SAME_UPPER", kernel_shape=[3], dilations=[2], strides=[{}]>(x)'
    assert_gives(graph(body.format(1), 18, feed), feed, np.int64([[[2, 3, 4, 5, 6, 7, 6, 7]]]))
    with pytest.raises(hotroute.Error, match=r"Node 'peaks' \(MaxPool\) cannot run on the CPU.*give it pads"):
        Session(Model.open(graph(body.format(2), 18, feed)), Settings(1))


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
@pytest.mark.parametrize("is_fed", [False, True])
@pytest.mark.parametrize(
    ("opset", "attributes", "roi", "size"),
    [
        (11, "", [0, 0, 0, 0, 1, 1, 1, 0.45], np.int64([1, 2, 4, 5])),
        (13, "", [0, 0, 0.1, 0.2, 1, 1, 0.8, 0.9], np.int64([1, 2, 7, 5])),
        (13, "", [0, 0, 0.1, 0.2, 1, 1, 0.8, 0.9], np.int64([1, 2, 7, 3])),
        (13, ", extrapolation_value=9.0", [0, 0, -0.2, 0.3, 1, 1, 0.7, 1.4], np.float32([1, 1, 1, 2])),
        (18, ", axes=[3, 2]", [0.2, 0.1, 0.9, 0.8], np.int64([3, 4])),
        (18, ", antialias=1, axes=[2, 3]", [0.1, 0.2, 0.8, 0.9], np.int64([2, 5])),
        (19, ', axes=[2, 3], keep_aspect_ratio_policy="not_larger"', [0.1, 0.2, 0.8, 0.9], np.int64([4, 9])),
    ],
)
def test_resize_crops_an_axis_that_keeps_its_size(opset, attributes, roi, size, is_fed, mode):
    x, operands = normal(1, 2, 4, 5), {"roi": np.float32(roi), "size": size}
    feed, constants = ({"x": x, **operands}, {}) if is_fed else ({"x": x}, operands)
    attributes = attributes.replace("antialias=1", f"antialias={int(mode != 'nearest')}")
    last = "size" if size.dtype.kind == "f" else "none, size" if opset == 11 else ", size"
    body = f'y = Resize<mode="{mode}", {CROP}{attributes}>(x, roi, {last})'
    proto = graph(body, opset, feed, none=np.float32([]), **constants)
    assert_gives(proto, feed, evaluated(proto, feed), 1e-5)


@pytest.mark.parametrize(
    "attributes",
    [
        'mode="nearest"',
        'mode="linear"',
        'mode="linear", antialias=1',
        'mode="cubic", exclude_outside=1',
        'mode="linear", coordinate_transformation_mode="asymmetric"',
        'mode="linear", coordinate_transformation_mode="half_pixel_symmetric"',
    ],
)
@pytest.mark.parametrize("scales", [[1.15, 1.2], [1, 1.2], [1.1, 2], [1.1, 0.5], [1, 1]])
def test_resize_applies_a_scale_that_keeps_the_shape(scales, attributes):
    body, x, scales = f"y = Resize<axes=[3, 2], {attributes}>(x, , s)", normal(2, 2, 4, 6), np.float32(scales)
    proto = graph(body, 19, {"x": x}, s=scales)
    assert_gives(proto, {"x": x}, wanted := evaluated(proto, {"x": x}), 1e-5)
    assert_gives(graph(body, 19, feed := {"x": x, "s": scales}), feed, wanted, 1e-5)


def test_antialiasing_an_axis_that_shrinks_by_less_than_an_element_is_refused():
    body = '[fit] y = Resize<mode="linear", antialias=1, axes=[2, 3], keep_aspect_ratio_policy="not_larger">(x, , , s)'
    proto = graph(body, 18, feed := {"x": normal(1, 1, 12, 18)}, s=[9, 9])
    assert_gives(proto, feed, evaluated(proto, feed), 1e-5)
    with pytest.raises(hotroute.Error, match=r"fit \(Resize\): ONNX Runtime does not antialias"):
        Session(Model.open(proto), Settings(1)).run({"x": normal(1, 1, 3, 10)})


@pytest.mark.parametrize(
    ("opset", "call"),
    [
        (7, 'Upsample<mode="linear", scales=[1.0, 1.0, 1.0, 1.25]>(x)'),
        (9, 'Upsample<mode="linear">(x, s)'),
        (10, 'Resize<mode="linear">(x, s)'),
    ],
)
def test_old_resizes_apply_a_scale_that_keeps_the_shape(opset, call):
    feed = {"x": np.float32([[[[0, 1, 2], [10, 11, 12]]]])}
    proto = graph(f"y = {call}", opset, feed, s=np.float32([1, 1, 1, 1.25]))
    assert_gives(proto, feed, np.float32([[[[0, 0.8, 1.6], [10, 10.8, 11.6]]]]), 1e-5)


def reduction(operator, opset, axes, keep):
    is_input = opset >= (13 if operator == "ReduceSum" else 18)
    attribute = f", axes={axes}" if axes and not is_input else ""
    return f"y = {operator}<keepdims={keep}{attribute}>(x{', axes' if axes and is_input else ''})"


@pytest.mark.parametrize("opset", [8, 11, 18])
@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
@pytest.mark.parametrize(("operator", "reduce"), [("ReduceMax", np.max), ("ReduceMin", np.min)])
def test_an_extreme_of_nan_is_nan(operator, reduce, dtype, opset):
    rows = dtype([[1, NAN, 3, 2], [INF, -INF, 0, 1], [-4, -3, -2, -1], [5, 6, 7, NAN], [-INF] * 4])
    for x, (axes, keep) in itertools.product((rows, rows[1:3], rows[2:3]), (([], 0), ([0], 1), ([1], 0))):
        proto = graph(reduction(operator, opset, axes, keep), opset, {"x": x}, axes=np.int64(axes))
        assert_gives(proto, {"x": x}, reduce(x, tuple(axes) or None, keepdims=bool(keep)))


@pytest.mark.parametrize("opset", [11, 13])
@pytest.mark.parametrize("operator", ["ReduceMax", "ReduceMin"])
def test_a_float16_extreme_equals_an_element(operator, opset):
    feed = {"x": normal(50, 16).astype(np.float16)}
    body = f"p = Mul(x, k)  m = {operator}<axes=[0]>(p)  e = Equal(p, m)  i = Cast<to=6>(e)  y = ReduceMax<axes=[0]>(i)"
    assert_gives(graph(body, opset, feed, k=np.float16(1.37)), feed, np.ones((1, 16), np.int32))


def mean(values):
    return abs(sum(values)) // len(values) * (-1 if sum(values) < 0 else 1)


@pytest.mark.parametrize("opset", [7, 13, 18])
@pytest.mark.parametrize(
    ("operator", "reduce", "limit"),
    [
        ("ReduceSum", sum, 2**58),
        ("ReduceL1", lambda values: sum(map(abs, values)), 2**58),
        ("ReduceSumSquare", lambda values: sum(value * value for value in values), 2**29),
        ("ReduceMean", mean, 2**63),
        ("ReduceMean", mean, 2**22),
        ("ReduceProd", math.prod, None),
    ],
)
def test_int64_reductions_are_exact(operator, reduce, limit, opset):
    """Against Python's integers."""
    random = np.random.default_rng(0)
    for axes, keep in (([], 0), ([1], 1), ([2, 0], 0)):
        over = axes or [0, 1, 2]
        count = math.prod((2, 3, 4)[axis] for axis in over)
        most = limit or int(2 ** (63 / count))
        x = random.integers(0 if limit else most - most // 4, most, (2, 3, 4)) * random.choice([-1, 1], (2, 3, 4))
        rows = np.moveaxis(x, over, range(-len(over), 0)).reshape(-1, count).tolist()
        wanted = np.int64(list(map(reduce, rows))).reshape(x.sum(tuple(over), keepdims=bool(keep)).shape)
        proto = graph(reduction(operator, opset, axes, keep), opset, {"x": x}, axes=np.int64(axes))
        assert_gives(proto, {"x": x}, wanted)


@pytest.mark.parametrize(("operator", "reduce"), [("ReduceSum", np.sum), ("ReduceProd", np.prod)])
@pytest.mark.parametrize("x", [np.int64([[BIG, 3], [2, 5]]), np.zeros((2, 0), np.int64), np.zeros((0, 2), np.int64)])
@pytest.mark.parametrize("axes", [[-1], []])
def test_int64_reductions_take_their_axes_at_run_time(axes, x, operator, reduce):
    feed = {"x": x, "axes": np.int64(axes)}
    proto = graph(f"y = {operator}<noop_with_empty_axes=1>(x, axes)", 18, feed)
    assert_gives(proto, feed, reduce(x, tuple(axes), keepdims=True))


def test_an_int64_mean_rounds_towards_zero():
    feed = {"x": np.int64([[2**62, -1], [-(2**62), 1], [BIG, -BIG - 1], [-3, -4]])}
    proto = graph("y = ReduceMean<axes=[1], keepdims=0>(x)", 13, feed)
    assert_gives(proto, feed, np.int64([2**61 - 1, 1 - 2**61, 0, -3]))


@pytest.mark.parametrize("equation", ["ij->i", "ij->", "ii", "ij,jk->k", "ij,jk->ij", "...j->..."])
def test_int64_einsum_is_exact(equation):
    feed = dict(zip("xz"[: equation.count(",") + 1], np.int64([[[BIG, 2], [4, 6]], [[BIG, 2], [1, 1]]]), strict=False))
    if "z" in feed:
        feed["x" if equation.endswith("j") else "z"] = np.int64([[1, 3], [1, 1]])
    proto = graph(f'y = Einsum<equation="{equation}">({", ".join(feed)})', 18, feed)
    assert_gives(proto, feed, np.einsum(equation, *feed.values()))


@pytest.mark.parametrize(
    ("bases", "exponents", "wanted"),
    [
        ([3, -7, BIG, 0, -2, -1], np.int64([39, 21, 1, 0, 63, BIG]), [3**39, -(7**21), BIG, 1, -(2**63), -1]),
        ([2, 1, -1], np.int32([-1, -3, -3]), [0, 1, -1]),
        ([3, 9], np.float32([39, 0.5]), [3**39, 3]),
        ([2**20 + 1, -5], np.float32([[3]]), [[(2**20 + 1) ** 3, -125]]),
        ([2**30 + 1, 5], np.array(2), [(2**30 + 1) ** 2, 25]),
    ],
)
def test_int64_powers_are_exact(bases, exponents, wanted):
    feed = {"x": np.int64(bases)}
    assert_gives(graph("y = Pow(x, e)", 15, feed, e=exponents), feed, np.int64(wanted))


def test_subgraphs_that_give_one_name_two_types():
    branch = "{}() => (int64 r) {{ t = Cast<to={}>(x)  s = ReduceSum<keepdims=0>(t)  r = Cast<to=7>(s) }}"
    body = f"y = If(c) <then_branch = {branch.format('a', 7)}, else_branch = {branch.format('b', 11)}>"
    for flag, wanted in ((True, BIG), (False, BIG - 1)):
        feed = {"x": np.int64([BIG, 0]), "c": np.array(flag)}
        assert_gives(graph(body, 18, feed), feed, np.int64(wanted))


def test_a_function_is_rewritten_for_each_call():
    functions = """
        <domain: "local", opset_import: ["": 16]>
        Total<keep: int = 0>(v) => (r) { r = ReduceL1<keepdims: int = @keep>(v) }
        <domain: "local", opset_import: ["": 17, "local": 1]> Twice(v) => (r) { t = local.Total(v)  r = Add(t, t) }"""
    body = "f = Cast<to=1>(x)  z = local.Total<keep=1>(f)  y = local.Twice(x)"
    proto = model(f"(int64[2] x) => (float[1] z, int64 y) {{ {body} }} {functions}", 17)
    proto.opset_import.add(domain="local", version=1)
    assert_gives(proto, {"x": np.int64([BIG, 0])}, np.int64(2 * BIG))


@pytest.mark.parametrize("is_nested", [False, True])
def test_types_after_an_operator_that_onnx_does_not_know(is_nested):
    feed = {"x": np.int64([BIG, 0]), "c": np.array(True)}
    body = "e = com.microsoft.ExpandDims(x, axis)  {} = ReduceSum<keepdims=0>(e)"
    branch = f"g() => (r) {{ {body.format('r')} }}"
    body = f"y = If(c) <then_branch = {branch}, else_branch = {branch}>" if is_nested else body.format("y")
    assert_gives(graph(body, 18, feed, axis=np.int32(0)), feed, np.int64(BIG))


SOFTMAX = "m = ReduceMax<axes=[1]>(x)  d = Sub(x, m)  e = Exp(d)  s = ReduceSum<axes=[{}]>(e)  y = Div(e, s)"


@pytest.mark.parametrize("axis", [0, 1])
def test_what_resembles_a_softmax_spreads_a_nan(axis):
    feed = {"x": np.float32([[1, NAN, 2], [1, 2, 3]])}
    proto = graph(SOFTMAX.format(axis), 11, feed)
    assert_gives(proto, feed, evaluated(proto, feed), 1e-6)


@pytest.mark.parametrize(
    "body",
    [
        "r = Relu(x)  y = MaxPool<kernel_shape=[3, 3], strides=[2, 2], pads=[1, 1, 1, 1], dilations=[1, 1]>(r)",
        'r = Relu(x)  y = MaxPool<kernel_shape=[3, 3], auto_pad="SAME_UPPER", dilations=[1, 1]>(r)',
        "c = Conv(x, x)  s = Sigmoid(c)  m = Mul(c, s)  p = MaxPool<kernel_shape=[1, 1]>(m)  y = GlobalMaxPool(p)",
        "y = Clip(x, zero, zero)",
        "y, unused = Dropout(x)",
        "y = Resize(x, none, twice)",
        "s = Shape(x)  y = Resize(x, none, none, s)",
        "s = Shape(x)  t = Slice(s, one, largest)  y = ReduceProd(t)",
        "k = Constant<value=int64 {1}>()  t = Unsqueeze<axes=[0]>(k)  y = Slice(x, one, largest, one, t)",
        "b = Less(x, zero)  i = Cast<to=7>(b)  y = ReduceSum(i)",
        "p = Pow(x, zero)  y = ReduceMean(p)",
        SOFTMAX.format(1),
        "m = ReduceMax<axes=[-1]>(x)  d = Sub(x, m)  y = Softmax<axis=-1>(d)",
    ],
)
def test_ordinary_nodes_stay_as_they_are(body):
    floats = {"zero": np.float32(0), "none": np.float32([]), "twice": np.float32([1, 1, 2, 2])}
    opened = Model.open(graph(body, 11, {"x": normal(1, 2, 4, 4)}, one=[1], largest=[2**63 - 1], **floats))
    assert conforming(opened, lambda _: {}) is opened


RESIZE = f'Resize<mode="linear", {CROP}>'
ROW = {"x": np.arange(5, dtype=np.float32).reshape(1, 1, 1, 5)}
HALF = {"roi": np.float32([0, 0, 0, 0, 1, 1, 1, 0.5]), "size": [1, 1, 1, 5]}


@pytest.mark.parametrize("device", ["cpu", "sim"])
def test_a_right_plan_passes_its_check(device, tmp_path):
    proto = model(f"(float[1, 1, 1, 5] x) => (float[1, 1, 1, 5] y) {{ y = {RESIZE}(x, roi, , size) }}", **HALF)
    engine = hotroute.build(proto, device)
    engine.save(tmp_path / "crop.plan")
    np.testing.assert_allclose(engine.run(ROW)["y"], ROW["x"] / 2, atol=1e-6)
    assert hotroute.check(tmp_path / "crop.plan", [ROW], device=device).passed


def test_an_island_follows_onnx():
    step = (
        f"g(int64 i, bool c, float[1, 1, 1, 5] v) => (bool c, float[1, 1, 1, 5] r) {{ r = {RESIZE}(v, roi, , size) }}"
    )
    signature = "(float[1, 1, 1, 5] x, int64 n) => (float[1, 1, 1, 5] y)"
    engine = hotroute.build(model(f"{signature} {{ [turns] y = Loop(n, , x) <body = {step}> }}", **HALF), "sim")
    assert engine.describe()["fallback"] == ["turns"]
    np.testing.assert_allclose(engine.run({**ROW, "n": np.array(2)})["y"], ROW["x"] / 4, atol=1e-6)


ROWS = {"x": np.float32([[1, NAN, 2], [1, 2, 3]])}
PEAKS = np.float32([NAN, 3])
PEAK = "ReduceMax<axes=[-1], keepdims=0>"


def test_types_after_an_unknown_operator_that_checks_the_shapes_of_large_weights():
    feed = {"x": np.int32([[0, 1]])}
    table = np.tile(np.float32([1, -1]), (4096, 32))
    table[1, 5] = NAN
    body = f"e, m = com.microsoft.EmbedLayerNormalization(x, , table, places, , gain, bias)  y = {PEAK}(e)"
    ones = np.ones(64, np.float32)
    proto = graph(body, 17, feed, table=table, places=np.zeros_like(table), gain=ones, bias=0 * ones)
    assert "table" in Model.open(proto).weights
    assert_gives(proto, feed, np.float32([[1, NAN]]), 1e-5)


@pytest.mark.parametrize(
    "body",
    [
        f"""z, p = Loop(one, , h) <body = g(int64 i, bool c, s) => (bool d, t, r) {{
            d = Identity(c)  t = Identity(s)  r = {PEAK}(s) }}>  y = Gather(p, zero)""",
        f"y = Scan(h) <num_scan_inputs = 1, body = g(s) => (r) {{ r = {PEAK}(s) }}>",
        f"""q = SequenceConstruct(h)  y = If(yes) <
            then_branch = a() => (r) {{ s = SequenceAt(q, zero)  r = {PEAK}(s) }},
            else_branch = b() => (u) {{ u = Identity(h) }}>""",
    ],
    ids=["Loop", "Scan", "If"],
)
def test_a_body_takes_its_types_from_outside(body):
    body = f"e = com.microsoft.Inverse(eye)  h = Mul(e, x)  {body}"
    proto = graph(body, 17, ROWS, one=1, zero=0, yes=True, eye=np.float32([[1]]))
    assert_gives(proto, ROWS, PEAKS)


def test_types_in_a_model_whose_opset_must_be_lowered():
    body = "e = com.microsoft.ExpandDims(x, axis)  r = RandomUniformLike(x)  y = ReduceMax<keepdims=0>(e)"
    assert_gives(graph(body, 22, ROWS, "r, y", axis=np.int32(0)), ROWS, np.float32(NAN))


@pytest.mark.parametrize("opset", [1, 6])
def test_reductions_before_opset_7(opset):
    assert_gives(graph("y = ReduceMax<axes=[1], keepdims=0>(x)", opset, ROWS), ROWS, PEAKS)
    feed = {"x": np.int64([BIG, 1])}
    for operator, wanted in {"ReduceSum": BIG + 1, "ReduceProd": BIG, "ReduceMean": (BIG + 1) // 2}.items():
        assert_gives(graph(f"y = {operator}<keepdims=0>(x)", opset, feed), feed, np.int64(wanted))
