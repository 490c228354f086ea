"""Finds softmax(f(q @ k)) @ v, whatever exporters put around it, and spells out the softmaxes that remain."""

import numpy as np

from hotroute.compiler.ir import nodes as ir
from hotroute.compiler.ir import ops
from hotroute.compiler.ir.nodes import VIEWS, Graph, Node
from hotroute.compiler.ir.patterns import constant, is_map, with_scalar
from hotroute.core.knobs import Route, switch
from hotroute.core.sizes import always_le
from hotroute.core.tensors import FLOAT16, FLOAT32, FLOAT64, DType, is_float

FUSE_ATTENTION = switch("fuse.attention", True, "Run each attention as one kernel that never stores its scores.")
CAUSAL = switch("attention.causal", True, "Recognise a constant causal mask, and skip the blocks that it hides.")

_WIDEST_HEAD = 256
_MOST_STEPS = 32
"""Of work on the scores, or on an operand's scale. None of it can be stored, so all of it is in the kernel's loop."""


def hiding_offset(dtype: DType) -> float:
    """Adding this much or less hides a logit. To outweigh it, logits must be too large for their type to order them."""
    return -6e4 if dtype == FLOAT16 else -(2.0**26)


def match_attention(graph: Graph, route: Route) -> Graph:
    if not route[FUSE_ATTENTION]:
        return graph
    latest: dict[Node, Node] = {}

    def rule(node: Node, original: Node) -> Node:
        latest[original] = node
        if isinstance(original, ir.Matmul) and (found := _attention(original, graph, latest, route)):
            latest[original] = found
        return latest[original]

    return graph.rewrite(rule)


def expand_softmax(graph: Graph, route: Route) -> Graph:
    def rule(node: Node, _: Node) -> Node | None:
        if not isinstance(node, ir.Softmax):
            return None
        x = node.args[0] if node.dtype == FLOAT64 else ops.cast(node.args[0], FLOAT32)
        weights = ops.apply("exp", ops.apply("sub", x, ops.reduce("max", x, [node.axis])))
        share = ops.apply("div", 1, ops.reduce("sum", weights, [node.axis]))
        return ops.cast(ops.apply("mul", weights, share), node.dtype)

    return graph.rewrite(rule)


def _attention(output: ir.Matmul, graph: Graph, latest: dict[Node, Node], route: Route) -> Node | None:
    softmax, zero_nan = _softmax_under(output.args[0])
    if softmax is None or (product := _product_under(softmax.args[0])) is None:
        return None
    # Both dots take the output's type, which must hold the queries and keys.
    if (
        not is_float(product.dtype)
        or FLOAT64 in (product.dtype, output.dtype)
        or output.dtype not in (product.dtype, FLOAT32)
    ):
        return None
    # The nodes that hold a whole score matrix. None of them may be needed elsewhere.
    inside = {product}
    for node in ir.ancestors([output.args[0]], lambda n: n is product or not _keeps_scores(n)):
        if inside.intersection(node.args):
            inside.add(node)
    if any(user not in inside and user is not output for node in inside for user in graph.users[node]):
        return None
    if len(inside) > _MOST_STEPS:
        return None
    depth, width = product.args[0].shape[-1], output.shape[-1]
    if output.args[1] in inside or not all(isinstance(n, int) and n <= _WIDEST_HEAD for n in (depth, width)):
        return None

    batch = output.shape[:-2]
    (q, q_scale), (k, k_scale) = (_unscaled(latest[arg]) for arg in product.args)
    k = ops.broadcast(k, (*product.shape[:-2], *k.shape[-2:]))
    q, k = (ops.reshape(x, (*batch, *x.shape[-2:])) for x in (q, k))
    v = ops.broadcast(latest[output.args[1]], (*batch, *output.args[1].shape[-2:]))
    scores = ir.Scores(product.shape, FLOAT32, ())
    scale, scaled = q_scale * k_scale, product
    while len(users := graph.users[scaled]) == 1 and (user := users[0]):
        # Half-precision products that are widened before they are scaled must not be rounded: they may not fit.
        if not (factor := 1.0 if is_map(user, "cast") and user.dtype == FLOAT32 else _factor(user, scaled)):
            break
        scale, scaled = scale * factor, user
    plain = ops.apply("mul", scores, scale)

    logits, causal = softmax.args[0], None
    if route[CAUSAL] and (causal := _causal_offset(logits, scaled)) is not None:
        logits = scaled
    rebuilt = {scaled: ops.cast(plain, scaled.dtype) if logits is not scaled else plain}
    for node in ir.ancestors([logits], lambda n: n is scaled or n not in inside):
        rebuilt[node] = ir.with_args(node, [rebuilt.get(arg) or latest[arg] for arg in node.args])
    args = (q, k, v, ops.reshape(rebuilt[logits], output.args[0].shape))
    attention = ir.Attention(output.shape, output.dtype, args, causal, zero_nan)
    if always_le(1, keys := k.shape[-1]):
        return attention
    return ops.apply("where", ops.apply("lt", 0, ops.iota((), keys)), attention, 0)  # the kernel would give 0 / 0


def _keeps_scores(node: Node) -> bool:
    if isinstance(node, ir.Reshape):
        return node.rank >= 2 and node.shape[-2:] == node.args[0].shape[-2:]
    return isinstance(node, ir.Map | ir.Softmax)


def _softmax_under(node: Node) -> tuple[ir.Softmax | None, bool]:
    zero_nan = False
    while not isinstance(node, ir.Softmax):
        if is_map(node, "where") and is_map(node.args[0], "isnan") and ops.uniform(node.args[1]) == 0:
            if node.args[0].args[0] is not node.args[2]:
                return None, False
            node, zero_nan = node.args[2], True
        elif (is_map(node, "cast") and is_float(node.args[0].dtype)) or (
            isinstance(node, ir.Reshape) and _keeps_scores(node)
        ):
            node = node.args[0]
        else:
            return None, False
    return (node if node.axis == node.rank - 1 else None), zero_nan


def _product_under(logits: Node) -> Node | None:
    chain = ir.ancestors([logits], lambda n: isinstance(n, ir.Softmax) or not _keeps_scores(n))
    if any(isinstance(arg, ir.Softmax) for node in chain for arg in node.args):
        return None
    return next((n for n in (logits, *(arg for node in chain for arg in node.args)) if isinstance(n, ir.Matmul)), None)


def _factor(node: Node, of: Node) -> float | None:
    """`c` if `node` is `of` times the number c."""
    if (found := with_scalar(node, "mul")) and found[0] is of:
        return found[1]
    if is_map(node, "div") and node.args[0] is of and (divisor := ops.uniform(node.args[1])):
        return float(1 / divisor)
    return None


def _unscaled(node: Node, steps: int = _MOST_STEPS) -> tuple[Node, float]:
    """Takes a constant factor out of `node`, from under any views."""
    if not steps:
        return node, 1.0
    if isinstance(node, VIEWS) and getattr(node, "fill", None) is None:
        source, scale = _unscaled(node.args[0], steps - 1)
        return ir.with_args(node, [source]), scale
    for arg in node.args:
        if factor := _factor(node, arg):
            source, scale = _unscaled(arg, steps - 1)
            return source, scale * factor
    return node, 1.0


def _causal_offset(logits: Node, scaled: Node) -> int | None:
    """`o` if `logits` is `scaled` with every key after i + o hidden from row i."""
    hidden = hiding_offset(logits.dtype)
    if is_map(logits, "add") and scaled in logits.args:
        bias = constant(logits.args[logits.args[0] is scaled])
        if bias is None or not ((bias == 0) | (bias <= hidden)).all():
            return None
        seen = bias == 0
    elif is_map(logits, "where") and scaled in logits.args[1:]:
        kept_if = logits.args[1] is scaled
        choice, fill = constant(logits.args[0]), ops.uniform(logits.args[2 if kept_if else 1])
        if choice is None or fill is None or not fill <= hidden:
            return None
        seen = choice == kept_if
    else:
        return None
    if seen.shape[-2:] != logits.shape[-2:]:
        return None
    offset = int(seen.reshape(-1, seen.shape[-1])[0].sum()) - 1
    return offset if offset >= 0 and (seen == np.tri(seen.shape[-2], seen.shape[-1], offset, bool)).all() else None
