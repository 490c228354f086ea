"""Runs matmuls and convolutions on 8-bit tensor cores.

The input is scaled and rounded by whichever kernel makes it, and the weights when the plan is built, with a scale
for each output column. The product is scaled back in the epilogue.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import numpy as np

from hotroute.compiler.ir import nodes as ir
from hotroute.compiler.ir import ops
from hotroute.compiler.ir.annotations import Annotation
from hotroute.compiler.ir.deferred import Deferred
from hotroute.compiler.ir.evaluate import compact, run_node
from hotroute.compiler.ir.nodes import VIEWS, Graph, Node
from hotroute.compiler.ir.patterns import constant, is_map, is_opaque, with_scalar
from hotroute.compiler.numerics.coding import CODE_TYPES, fault_level, quantized_weights
from hotroute.compiler.numerics.layer_inputs import (
    SCALES,
    LayerInput,
    is_eligible,
    layer_inputs,
    rows_under,
    under_windows,
    views_between,
    weight_of,
)
from hotroute.compiler.numerics.mix import LOSS
from hotroute.compiler.numerics.precision import precision_of
from hotroute.compiler.numerics.rounding import Analysis, Reason
from hotroute.core.knobs import Route, switch
from hotroute.core.sizes import typical
from hotroute.core.tensors import FLOAT8, FLOAT32, INT8, Array, DType, is_float
from hotroute.model.quantization.statistics import LIMITS

ROUND_RESIDUALS = switch(
    "precision.round_residuals",
    False,
    "At int8, a residual sum reads the codes that a layer reads, so that no 16-bit copy of them is stored.",
)

_CODES = (FLOAT8, INT8, np.dtype(np.uint8))
_NEEDS_ITS_DIGITS = ~(Reason.OVERFLOW | Reason.UNDERFLOW)
_SMALLEST_PEAK = 2.0**-118
"""The largest code, divided by this, is finite."""


@dataclass(frozen=True)
class _Coded:
    """A tensor that equals `(codes - zero) * scale`, times `peaks` if each row has one."""

    codes: Node
    scale: float = 1.0
    zero: int = 0
    peaks: Node | None = None
    centred: Node | None = None
    """1 for each row that had its centre taken out and 0 for the others, if that is decided at run time."""


@dataclass(frozen=True)
class _Product:
    """A layer's result: the sums of codes, times the `factors`, plus the `offsets` and the `bias`."""

    sums: Node
    factors: tuple[Node, ...]
    bias: Array | None = None
    offsets: tuple[Node, Node] | None = None
    """As a factor for each row, and one for each column."""

    def result(self, dtype: DType, view: Callable[[Node], Node] = lambda x: x) -> Node:
        value = view(self.sums)
        for factor in self.factors:
            value = ops.apply("mul", value, view(ops.broadcast(factor, self.sums.shape)))
        if self.offsets:
            rows, columns = (view(ops.broadcast(each, self.sums.shape)) for each in self.offsets)
            value = ops.apply("add", value, ops.apply("mul", rows, columns))
        if self.bias is not None:
            value = ops.apply("add", value, view(ops.broadcast(_loaded(self.bias), self.sums.shape)))
        return ops.cast(value, dtype)


def quantize(graph: Graph, route: Route) -> Graph:
    eligible = eligible_layers(graph, route)
    given = {layer for layer, precision in eligible.items() if precision == "int8" and _as_given(*layer.args)}
    analysis = cache(lambda: Analysis(graph, route, scan=False))
    calibrated = calibrated_layers(graph, analysis, {k: v for k, v in eligible.items() if k not in given})
    balanced = layer_inputs(graph, calibrated, route[SCALES])
    # A layer whose channels cannot be told apart stays wide: one scale for them all may lose everything.
    calibrated = {
        layer: precision
        for layer, precision in calibrated.items()
        if layer in balanced or route[SCALES] == "tensor" or _has_only_a_clip(graph.annotations[layer], route)
    }
    inputs: dict[object, _Coded] = {}
    products: dict[Node, _Product] = {}
    residuals = _residuals(graph, analysis(), balanced.values()) if balanced and rounds_residuals(route) else {}

    def coded(source: Node, found: LayerInput) -> _Coded:
        if found not in inputs:
            inputs[found] = _by_row(source, found) if found.by_row else _by_channel(source, found)
        return inputs[found]

    def operands(layer: Node, original: Node) -> tuple[_Coded, list[Node], Array, Array, Array | None]:
        """The input's codes and the views that the layer reads them by; the weights' codes and scales; a bias."""
        (x, weight), (source, views) = layer.args, under_windows(layer.args[0])
        if original in given and (own := _as_given(x, weight)):
            return own[0], views, own[1], own[2], None
        if found := balanced.get(original):
            source, views = x, []
            for _ in views_between(original.args[0], found.source):
                source, views = source.args[0], [source, *views]
            return coded(source, found), views, *found.coding.weights(weight_of(layer))
        asked = graph.annotations[original]
        if (key := (source, calibrated[original], asked.clip, asked.limit)) not in inputs:
            inputs[key] = _by_tensor(*key, original)
        return inputs[key], views, *quantized_weights(weight_of(layer), calibrated[original]), None

    def rule(node: Node, original: Node) -> Node | None:
        if original in given or original in calibrated:
            products[original] = _multiplied(node, *operands(node, original))
            return products[original].result(node.dtype)
        if is_map(node, "add") and not residuals.keys().isdisjoint(original.args):
            terms = zip(node.args, map(residuals.get, original.args), strict=True)
            return ops.apply("add", *(_decoded(coded(x, found), found, x.dtype) if found else x for x, found in terms))
        layer = next((arg for arg in original.args if arg in products), None)
        if layer is None:
            return None
        product, users = products[layer], graph.users[layer]
        if isinstance(node, ir.View) and _scales_after_views(layer, product, users):
            return product.result(node.dtype, lambda x: ops.view(x, node.shape, node.index))
        if is_map(node, "add") and len(users) == 1 and product.bias is not None:
            own = constant(node.args[original.args[0] is layer])
            if own is not None and own.size == own.shape[-1]:
                return replace(product, bias=product.bias + own.ravel().astype(FLOAT32)).result(node.dtype)
        return None

    return graph.rewrite(rule) if given or calibrated else graph


def eligible_layers(graph: Graph, route: Route) -> dict[Node, str]:
    """The layers that are asked to run in 8 bits and have the form for it, with that precision."""
    asked = ((node, precision_of(node, graph, route)) for node in graph.nodes if isinstance(node, ir.Matmul))
    return {node: precision for node, precision in asked if precision in LIMITS and is_eligible(node)}


def calibrated_layers(graph: Graph, analysis: Callable[[], Analysis], layers: dict[Node, str]) -> dict[Node, str]:
    """Those of `layers` whose input has a range and may be rounded, and whose weights have codes."""
    return {
        layer: precision
        for layer, precision in layers.items()
        if graph.annotations.get(layer, Annotation()).clip and analysis().dot(layer) != "fp32"
        if np.isfinite(weight_of(layer)).all()
    }


def _has_only_a_clip(asked: Annotation, route: Route) -> bool:
    """As from a calibration table."""
    return asked.channels is None and route[SCALES] != "row_only"


def rounds_residuals(route: Route) -> bool:
    """The losses that `-precision.loss` adds up are of layers alone."""
    return route[ROUND_RESIDUALS] and not route[LOSS]


def _residuals(graph: Graph, analysis: Analysis, inputs: Iterable[LayerInput]) -> dict[Node, LayerInput]:
    """By tensor, the int8 inputs that nothing reads but their layers, and sums with what those lead to."""
    places = {node: place for place, node in enumerate(graph.nodes)}

    def only_feeds(node: Node | None, layers: Sequence[Node]) -> bool:
        return node in layers or (isinstance(node, VIEWS) and all(only_feeds(x, layers) for x in graph.users[node]))

    def is_residual(user: Node | None, found: LayerInput) -> bool:
        if not user or not is_map(user, "add") or analysis.precisions[user] != "fp16":
            return False
        between = ir.ancestors([user], lambda node: places[node] <= places[found.source])
        return not (analysis.reasons(found.source) & _NEEDS_ITS_DIGITS or set(found.layers).isdisjoint(between))

    return {
        found.source: found
        for found in set(inputs)
        if found.precision == "int8" and found.source.shape[-1] == len(found.coding.mean)
        if all(only_feeds(user, found.layers) or is_residual(user, found) for user in graph.users[found.source])
    }


def _decoded(coded: _Coded, found: LayerInput, dtype: DType) -> Node:
    value = ops.cast(coded.codes, FLOAT32)
    if coded.peaks:
        value = ops.apply("mul", value, coded.peaks)
    balance = found.coding.balance
    value = ops.apply("mul", value, _loaded(balance.factors * coded.scale))
    centre = ops.apply("mul", _loaded(balance.centre), coded.centred) if coded.centred else _loaded(balance.centre)
    return ops.cast(ops.apply("add", value, centre), dtype)


def _multiplied(
    layer: Node, coded: _Coded, views: Sequence[Node], codes: Array, scales: Array, bias: Array | None
) -> _Product:
    left = coded.codes
    for view in views:
        fill: dict[str, Any] = {"fill": coded.zero} if getattr(view, "fill", None) is not None else {}
        left = replace(view, dtype=left.dtype, args=(left,), origins=[], **fill)
    sums: Node = ir.Matmul(layer.shape, FLOAT32, (left, ops.derived(codes, layer.args[1])))
    if coded.zero:
        sums = ops.apply("sub", sums, _loaded(codes.sum(0, np.int64) * coded.zero))
    # A column of zeros has any scale, and a large one would make the analysis keep later tensors in float32.
    scales = np.where((codes != 0).any(0), scales, 0)
    factors = (_loaded(scales * coded.scale), *filter(None, [coded.peaks]))
    if coded.centred and bias is not None:
        return _Product(sums, factors, np.zeros_like(bias), (coded.centred, _loaded(bias)))
    return _Product(sums, factors, bias)


def _scales_after_views(layer: Node, product: _Product, users: Sequence[Node | None]) -> bool:
    """Scaling after the views keeps the even and odd columns of a gate beside their matmul."""
    views = [user for user in users if isinstance(user, ir.View) and user.fill is None]
    if len(views) < len(users) or not isinstance(product.sums, ir.Matmul) or layer.dtype != FLOAT32:
        return False
    alternate = (isinstance(view.index[-1] - 2 * ir.axes(view.shape)[-1], int) for view in views if view.rank)
    return product.bias is None or (len(views) == 2 and all(alternate))


def scalings(graph: Graph) -> set[Node]:
    """The operations that apply a scale or a zero point on the way to 8 bits, or back.

    Kernels load these numbers. Written into their text, they would give each layer kernels of its own to time.
    """

    def steps(node: Node, order: Sequence[Sequence[str]]) -> tuple[list[Node], Node]:
        """Those of the operations that lead to `node`, and their input."""
        found = []
        for names in order:
            if is_map(node, *names) and len(varying := [x for x in node.args if ops.uniform(x) is None]) == 1:
                found.append(node)
                (node,) = varying
        return found, node

    found: set[Node] = set()
    for node in graph.nodes:
        if is_map(node, "cast") and node.dtype in _CODES and is_float(node.args[0].dtype):
            found.update(steps(node.args[0], [["min"], ["max"], ["add"], ["round"], ["mul", "div"]])[0])
        elif is_map(node, "mul"):
            back, source = steps(node, [["mul"], ["sub"]])
            found.update(back if is_map(source, "cast") and source.args[0].dtype in _CODES else ())
    return {node for node in found if node.dtype == FLOAT32 and is_map(node, "add", "sub", "mul", "div")}


def _by_row(x: Node, found: LayerInput) -> _Coded:
    """The rows are coded in the order in which their kernel makes them."""
    most, whole = LIMITS[found.precision], rows_under(x)

    def in_order(node: Node) -> Node:
        for view in views_between(x, whole):
            if isinstance(view, ir.Transpose):
                node = ops.transpose(node, view.perm)
            else:
                node = ops.reshape(node, (*view.shape[:-1], node.shape[-1]))
        return node

    def kept(column: Node) -> Node:
        return in_order(ir.Stored(column.shape, FLOAT32, (column,), exact=True))

    peaks, centred = _peaks(balanced := _balanced(_unstored(whole), found)), None
    if not found.is_normalized:  # The centre would swamp a row that is far smaller.
        plain = ops.apply("mul", _unstored(whole), _loaded(found.coding.gains))
        helps = ops.apply("lt", peaks, plain_peaks := _peaks(plain))
        balanced, peaks = ops.apply("where", helps, balanced, plain), ops.apply("min", peaks, plain_peaks)
        centred = kept(ops.cast(helps, FLOAT32))
    peaks = ops.apply("max", peaks, _SMALLEST_PEAK)
    steps = _in_range(ops.apply("mul", balanced, ops.apply("div", most, peaks)), found.precision, ops.const)
    return _Coded(_stored(in_order(steps), CODE_TYPES[found.precision]), 1 / most, 0, kept(peaks), centred)


def _peaks(x: Node) -> Node:
    return ir.Peak((*x.shape[:-1], 1), FLOAT32, (ops.apply("abs", x),), "max", (x.rank - 1,))


def _by_channel(x: Node, found: LayerInput) -> _Coded:
    x, limit, named = _unstored(x), found.asked.limit, found.layers[0]
    is_whole = x.shape[-1] == len(found.coding.mean)  # Other channels than the layers' own were not measured.
    steps = _balanced(_checked(x, limit * is_whole, named), found)
    steps = _checked(steps, fault_level(found.precision) * bool(limit), named)
    return _Coded(_stored(_in_range(steps, found.precision, ops.const), CODE_TYPES[found.precision]))


def _by_tensor(x: Node, precision: str, clip: float, limit: float, layer: Node) -> _Coded:
    """A refit measures the clip again."""

    def number(value: float, dtype: DType) -> Node:
        return ops.param(value, dtype, opaque=is_opaque(layer.args[1]))

    most = LIMITS[precision]
    steps = ops.apply("mul", _checked(_unstored(x), limit, layer), number(most / clip, FLOAT32))
    return _Coded(_stored(_in_range(steps, precision, number), CODE_TYPES[precision]), clip / most)


def _balanced(x: Node, found: LayerInput) -> Node:
    def vector(values: Array) -> Node:
        return _loaded(np.pad(values, (found.first, typical(x.shape[-1]) - found.first - len(values))))

    scaled = ops.apply("mul", x, vector(found.coding.gains))
    if found.centred:
        return ops.apply("add", scaled, vector(found.coding.shifts))
    return scaled if found.floor is None else ops.apply("add", scaled, _loaded(np.rint(found.coding.shifts[0])))


def _checked(x: Node, limit: float, layer: Node) -> Node:
    if not limit:
        return x
    bound = ops.broadcast(_loaded(limit), x.shape)
    return ir.Map(x.shape, FLOAT32, (x, bound), "check_range", origins=list(layer.origins))


def _in_range(steps: Node, precision: str, number: Callable[[float, DType], Node]) -> Node:
    most = LIMITS[precision]
    steps, least = (ops.apply("round", steps), -most - 1) if precision == "int8" else (steps, -most)
    return ops.apply("min", ops.apply("max", steps, number(least, FLOAT32)), number(most, FLOAT32))


def _unstored(x: Node) -> Node:
    """Its codes are stored in its place."""
    return ops.cast(x.args[0] if isinstance(x, ir.Stored) else x, FLOAT32)


def _loaded(values: Array | float) -> Node:
    return ops.param(values, FLOAT32, opaque=True)


def _stored(steps: Node, dtype: DType) -> Node:
    return ir.Stored(steps.shape, dtype, (ops.cast(steps, dtype),))


def _as_given(x: Node, weight: Node) -> tuple[_Coded, Array, Array] | None:
    """The model's own integers, if both operands come from DequantizeLinear with one scale for the input."""
    node, _ = under_windows(x)
    above: list[Node] = []
    while isinstance(node, (*VIEWS, ir.Stored)) and getattr(node, "fill", None) is None:
        above.append(node)
        node = node.args[0]
    steps, scale = with_scalar(node, "mul") or (node, 1.0)
    zero = ops.uniform(steps.args[1]) if is_map(steps, "sub") else 0
    integers = steps.args[0] if is_map(steps, "sub") else steps
    if zero is None or not is_map(integers, "cast") or integers.args[0].dtype not in (INT8, np.dtype(np.uint8)):
        return None
    shift = 128 * (integers.args[0].dtype != INT8)
    if zero != int(zero) or not -128 <= zero - shift <= 127 or (grid := _column_codes(weight)) is None:
        return None
    codes = ops.apply("sub", integers, shift) if shift else integers
    for view in reversed(above):
        codes = codes if isinstance(view, ir.Stored) else replace(view, dtype=codes.dtype, args=(codes,), origins=[])
    return _Coded(_stored(codes, INT8), scale, int(zero) - shift), *grid


def _column_codes(weight: Node) -> tuple[Array, Array] | None:
    """The int8 codes of a dequantized matrix and a scale for each column, if it has that form."""
    if (found := _factored(weight)) is None:
        return None
    steps, scales = found
    if steps.min() < -128 or steps.max() > 127 or (compact(scales) != compact(scales)[:1]).any():
        return None
    return steps.astype(INT8), scales[0]


def _factored(node: Node) -> tuple[Array, Array] | None:
    """Whole numbers and scales, both of its shape, whose product is the deferred parameter `node`."""
    if not isinstance(node, Deferred) or node.dtype != FLOAT32:
        return None
    step = node.definition
    parts = [_factored(arg) for arg in step.args]
    if isinstance(step, (*VIEWS, ir.Concat)):
        if None in parts or getattr(step, "fill", None) is not None:
            return None
        sides = zip(*filter(None, parts), strict=True)
        steps, scales = (run_node(replace(step, dtype=side[0].dtype), side, {}) for side in sides)
        return steps, scales
    values = [arg.value for arg, part in zip(step.args, parts, strict=True) if isinstance(arg, ir.Const) and not part]
    if is_map(step, "cast") and values and values[0].dtype.kind in "iu":
        return values[0].astype(np.int16), np.broadcast_to(np.float32(1), values[0].shape)
    if is_map(step, "sub") and parts[0] and (zero := parts[1] or (values[0], np.ones(1))):
        points = compact(zero[0])
        unscaled = all((compact(scales) == 1).all() for scales in (parts[0][1], zero[1]))
        if unscaled and (points == np.rint(points)).all() and np.abs(points).max() < 256:
            return parts[0][0] - points.astype(np.int16), parts[0][1]
    elif is_map(step, "mul", "div") and values and (coded := parts[0] or (is_map(step, "mul") and parts[1])):
        combine = np.multiply if is_map(step, "mul") else np.divide
        return coded[0], np.broadcast_to(combine(compact(coded[1]), compact(values[0])), coded[0].shape)
    return None
