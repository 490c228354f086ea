"""The warp-specialised matmul: each kind of tiling compiles, and on an sm_90 GPU matches the group interpreter."""

import itertools
import re
from dataclasses import replace

import numpy as np
import pytest

import hotroute
from hotroute.compiler.autotune import estimated
from hotroute.compiler.codegen.hopper.tactics import specialised_tactics
from hotroute.compiler.codegen.regroup import segments
from hotroute.compiler.codegen.tactics import SPECIALISED, STAGE_OPERANDS, tactics
from hotroute.compiler.ir.groups import Contraction
from hotroute.compiler.ir.target import Target
from hotroute.compiler.knobs import KNOBS
from hotroute.compiler.toolchain.kernel_cache import KernelCache, own_folder
from hotroute.compiler.toolchain.pool import CompilePool
from tests.compiler.models import Case, dense, filters, normal
from tests.compiler.stages import interpreted, matches_interpreter, sizes_of

SMALL_GPU = Target(90, 6, 227 * 1024, has_nvrtc=True)
"""So few multiprocessors that small matrices have several waves of tiles, and a ragged last one."""


def layer(rows, depth, columns, tail="y = Identity(p)", out=None, profile=None):
    width = out or columns
    constants = {"w": dense(depth, columns), "b": normal(columns), "v": dense(depth, columns), "one": normal(depth)}
    constants["table"] = normal(columns, columns)
    signature = f"(float[{rows}, {depth}] x, float[{rows}, {width}] r) => (float[h, w] y)"
    count = rows if isinstance(rows, int) else 333
    feed = {"x": normal(count, depth), "r": normal(count, width)}
    return Case(
        f"{signature} {{ t = RMSNormalization(x, one) p = MatMul(t, w) {tail} }}", constants, [feed], profile, 23
    )


def convolution(shape, weight, attributes, profile=None, declared=None):
    axes = ", ".join(f"d{axis}" for axis in range(len(shape)))
    body = f"e = Tanh(x) c = Conv<{attributes}>(e, w, b) s = Sigmoid(c) y = Mul(c, s)"
    text = f"(float[{declared or ', '.join(map(str, shape))}] x) => (float[{axes}] y) {{ {body} }}"
    return Case(text, {"w": filters(*weight), "b": normal(weight[0])}, [{"x": normal(*shape)}], profile)


def joined():
    """A pointwise convolution of a slice, a whole tensor and an upsampled one, as in a detector's neck."""
    body = (
        "a = Conv(x, u) h, _ = Split<axis = 1, num_outputs = 2>(a) "
        "s = MaxPool<kernel_shape = [1, 3], pads = [0, 1, 0, 1]>(a) "
        "p = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(a) r = Resize(p, , two) "
        "j = Concat<axis = 1>(h, r, s) y = Conv(j, w)"
    )
    constants = {"u": filters(80, 1, 1, 1), "w": filters(96, 200, 1, 1), "two": np.float32([1, 1, 2, 2])}
    return Case(
        f"(float[2, 1, 14, 18] x) => (float[2, 96, 14, 18] y) {{ {body} }}", constants, [{"x": normal(2, 1, 14, 18)}]
    )


def batched(batch, rows, depth, columns):
    text = f"""(float[{rows}, {batch}, {depth}] x, float[{batch}, 1, {columns}] r) => (float[b, h, w] y) {{
        e = Tanh(x)  n = RMSNormalization<axis = 1>(e, one)  t = Transpose<perm = [1, 0, 2]>(n)
        p = MatMul(t, w)  y = Add(p, r)
    }}"""
    constants = {"w": normal(batch, depth, columns, scale=depth**-0.5), "one": normal(batch, depth)}
    return Case(text, constants, [{"x": normal(rows, batch, depth), "r": normal(batch, 1, columns)}], opset=23)


CASES = {
    "concatenation": joined,
    "stem": lambda: convolution((2, 3, 41, 38), (64, 3, 7, 7), "pads = [3, 3, 3, 3], strides = [2, 2]"),
    "patches": lambda: convolution((2, 3, 48, 64), (96, 3, 4, 4), "strides = [4, 4]"),
    "unpadded": lambda: convolution((2, 24, 19, 23), (64, 24, 3, 3), "strides = [1, 2]"),
    "bias and GELU": lambda: layer(700, 200, 416, "q = Add(p, b) y = Gelu(q)"),
    "residual": lambda: layer(1030, 1096, 320, "q = Add(p, b) y = Add(q, r)"),
    "gate": lambda: layer(515, 64, 288, "g = MatMul(t, v) h = Sigmoid(g) k = Mul(g, h) y = Mul(k, p)"),
    "one row": lambda: layer(1, 1104, 800, "y = Add(p, r)"),
    "few rows": lambda: layer(13, 520, 416, "g = MatMul(t, v) h = Sigmoid(g) y = Mul(h, p)"),
    "looked up": lambda: layer(200, 64, 96, "i = ArgMax<axis = 1, keepdims = 0>(r) g = Gather(table, i) y = Add(p, g)"),
    "transposed": lambda: layer(130, 24, 96, "y = Transpose(p)"),
    "dynamic rows": lambda: layer("rows", 136, 256, "y = Add(p, r)", profile={"x": ((1, 136), (900, 136), (999, 136))}),
    "batched": lambda: batched(3, 300, 552, 224),
    "3x3": lambda: convolution((3, 64, 17, 19), (160, 64, 3, 3), "pads = [1, 1, 1, 1]"),
    "strided": lambda: convolution((2, 40, 30, 27), (64, 40, 5, 2), "pads = [2, 0, 1, 3], strides = [2, 3]"),
    "dilated 1-D": lambda: convolution((2, 96, 411), (96, 96, 3), "pads = [4, 4], dilations = [4]"),
    "3-D": lambda: convolution((1, 32, 7, 9, 11), (32, 32, 3, 3, 3), "pads = [1, 1, 1, 1, 1, 1]"),
    "dynamic image": lambda: convolution(
        (2, 32, 21, 14), (64, 32, 3, 3), "pads = [1, 1, 1, 1]",
        {"x": ((1, 32, 4, 4), (2, 32, 24, 24), (3, 32, 30, 30))},
        "n, 32, h, w",
    ),
}  # fmt: skip


def feed_forward(tail):
    """Its first product has a scale for each row, and is stored as the codes that the second reads."""
    text = f"""(float[700, 208] x) => (float[700, 160] y) {{
        t = RMSNormalization(x, one)  p = MatMul(t, w)  q = Add(p, b)  {tail}  y = MatMul(h, u)
    }}"""
    constants = {"w": dense(208, 416), "v": dense(208, 416), "u": dense(416, 160), "b": normal(416), "one": normal(208)}
    return Case(text, constants, [{"x": normal(700, 208)}], opset=23)


def bottleneck():
    text = """(float[3, 64, 17, 19] x) => (float[3, 64, 9, 10] y) {
        a = Conv(x, u)  b = Relu(a)  c = Conv<pads = [1, 1, 1, 1]>(b, v)  d = Relu(c)  y = Conv<strides = [2, 2]>(d, w)
    }"""
    constants = {"u": filters(96, 64, 1, 1), "v": filters(160, 96, 3, 3), "w": filters(64, 160, 1, 1)}
    return Case(text, constants, [{"x": normal(3, 64, 17, 19)}])


def dynamically_quantized():
    """Zero points are applied to the exact sums, in int32."""
    text = """(float[700, 208] x) => (float[700, 160] y) {
        q, scale, zero = DynamicQuantizeLinear(x)  p = MatMulInteger(q, w, zero)  f = Cast<to = 1>(p)  y = Mul(f, scale)
    }"""
    return Case(text, {"w": (normal(208, 160) * 20).astype(np.int8)}, [{"x": normal(700, 208)}])


EIGHT_BIT_CASES = {
    "GELU": lambda: feed_forward("h = Gelu(q)"),
    "gate": lambda: feed_forward("g = MatMul(t, v)  s = Sigmoid(g)  k = Mul(g, s)  h = Mul(k, q)"),
    "residual": lambda: layer(1030, 1104, 320, "q = Add(p, b) y = Add(q, r)"),
    "dynamic rows": lambda: layer("rows", 144, 256, "y = Add(p, r)", profile={"x": ((1, 144), (900, 144), (999, 144))}),
    "bottleneck": bottleneck,
}


def kinds(group, route):
    """The best and the worst tactic of each way to use the consumers, the cluster and the splits."""
    found = {}
    for tactic in tactics(group, SMALL_GPU, route):
        if SPECIALISED in tactic.traits and (
            STAGE_OPERANDS not in tactic.traits or group.statistics or len(segments(group)) > 1
        ):
            candidate = tactic.write()
            kind = re.findall(r"single|cooperative|pingpong|cluster \S+|split|blocks", candidate.name)
            found.setdefault((*kind, len(candidate.operands)), []).append(candidate)
    return [candidate for each in found.values() for candidate in dict.fromkeys((each[0], each[-1]))]


def require_hopper():
    from hotroute.runtime.cuda.probe import gpus

    if gpus()[0].capability != 90:
        pytest.skip("needs an sm_90 GPU")


def compiled(candidates):
    with CompilePool(90, KernelCache(own_folder())) as pool:
        for candidate in candidates:
            estimated.submit(candidate, pool)
        return [fault for candidate in candidates if (fault := estimated.fault(candidate, pool, SMALL_GPU))]


def test_every_case_gets_such_a_kernel_and_they_compile():
    route, candidates = KNOBS.parse("-precision=fp16"), []
    for name, make in CASES.items():
        *_, group = (task.group for task in make().scheduled(str(route))[1] if isinstance(task.group, Contraction))
        best = next(t for t in tactics(group, SMALL_GPU, route) if SPECIALISED in t.traits)
        assert (STAGE_OPERANDS in best.traits) == (name == "concatenation" or bool(group.statistics)), name
        assert not list(specialised_tactics(group, replace(SMALL_GPU, has_nvrtc=False), route))
        candidates += [best.write()] * (name in ("concatenation", "stem", "one row", "looked up", "batched"))
    assert compiled(candidates) == []


@pytest.mark.parametrize("precision", ["fp8", "int8"])
def test_every_eight_bit_layer_gets_such_a_kernel(precision):
    route, candidates = KNOBS.parse(f"-precision={precision}"), []
    for name, make in EIGHT_BIT_CASES.items():
        case = make()
        for group in (task.group for task in case.scheduled(str(route), case.feeds)[1]):
            if isinstance(group, Contraction):
                best = next(t for t in tactics(group, SMALL_GPU, route) if SPECIALISED in t.traits)
                assert group.precision == precision and STAGE_OPERANDS not in best.traits, name
                candidates += [best.write()] * (name == "GELU")
    assert compiled(candidates) == []


@pytest.mark.parametrize("name", ["concatenation", "strided"])
def test_no_such_kernel_multiplies_an_infinite_weight_by_its_padding(name):
    case, route = CASES[name](), KNOBS.parse("-precision=fp16")
    weight = next(tensor for tensor in case.model.graph.initializer if tensor.name == "w")
    weight.raw_data = np.float32(np.inf).tobytes() + weight.raw_data[4:]
    *_, group = (task.group for task in case.scheduled(str(route))[1] if isinstance(task.group, Contraction))
    assert not any(SPECIALISED in tactic.traits for tactic in tactics(group, SMALL_GPU, route))


def test_such_a_kernel_gives_its_epilogue_exact_sums():
    (group,) = (task.group for task in dynamically_quantized().scheduled("")[1] if isinstance(task.group, Contraction))
    best = next(t for t in tactics(group, SMALL_GPU, KNOBS.parse("")) if SPECIALISED in t.traits)
    assert group.product == np.int32 and compiled([best.write()]) == []


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "precision"), [*itertools.product(EIGHT_BIT_CASES, ["fp8", "int8"]), ("dynamically quantized", "fp32")]
)
def test_each_kind_of_tiling_matches_the_interpreter_in_eight_bits(name, precision):
    require_hopper()
    case, route = EIGHT_BIT_CASES.get(name, dynamically_quantized)(), KNOBS.parse(f"-precision={precision}")
    graph, tasks = case.scheduled(str(route), case.feeds)
    (feed,), wrong = case.feeds, {}
    for number, (task, operands) in enumerate(interpreted(graph, tasks, feed)):
        if isinstance(group := task.group, Contraction):
            candidates, sizes = kinds(group, route), sizes_of(graph, feed)
            assert candidates and compiled(candidates) == [] and np.std(operands[group.written[0]].astype("f")) > 0.01
            wrong[number] = [c.name for c in candidates if not matches_interpreter("cuda", group, c, operands, sizes)]
    assert wrong and not any(wrong.values()), wrong


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "precision"), [*((name, "fp16") for name in CASES), ("residual", "bf16"), ("residual", "tf32")]
)
def test_each_kind_of_tiling_matches_the_interpreter(name, precision):
    require_hopper()
    case, route = CASES[name](), KNOBS.parse(f"-precision={precision}")
    graph, tasks = case.scheduled(str(route))
    (feed,), wrong = case.feeds, None
    for task, operands in interpreted(graph, tasks, feed):
        if isinstance(group := task.group, Contraction) and group.n % 32 == 0:
            candidates, sizes = kinds(group, route), sizes_of(graph, feed)
            assert candidates and compiled(candidates) == [] and np.std(operands[group.written[0]].astype("f")) > 0.01
            wrong = [c.name for c in candidates if not matches_interpreter("cuda", group, c, operands, sizes)]
    assert wrong == []


@pytest.mark.gpu
@pytest.mark.parametrize("value", [1e3, -1e3, np.nan])
def test_any_one_element_beyond_the_range_of_its_codes_is_a_fault(value):
    require_hopper()
    text = """(float[200, 64] x, float[200, 96] r) => (float[200, 32] y) {
        p = MatMul(x, w)  h = Add(p, r)  [layer] y = MatMul(h, v)
    }"""
    case = Case(text, {"w": dense(64, 96), "v": dense(96, 32)}, [feed := {"x": normal(200, 64), "r": normal(200, 96)}])
    engine = hotroute.build(case.model, "cuda", "int8", route="-matmul.specialised=on -tactic.budget=0", inputs=feed)
    assert np.isfinite(engine.run(feed)["y"]).all()
    for column in range(0, 96, 11):
        (r := feed["r"].copy())[199 - column, column] = value
        with pytest.raises(hotroute.Error, match="'layer'"):
            engine.run({**feed, "r": r})
