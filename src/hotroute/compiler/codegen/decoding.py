"""What attention can exploit when few queries meet a long cache: shared heads, parts of the cache, and its end."""

from dataclasses import dataclass, replace
from itertools import pairwise

from hotroute.compiler.ir import scalar
from hotroute.compiler.ir.groups import Attention
from hotroute.compiler.ir.scalar import Apply, Expr, Literal, Load, Rewriter, Select, variable, variables, walk
from hotroute.core.sizes import Size, always_le, typical
from hotroute.core.tensors import INT64, is_float

_MOST_CUTS = 2


def with_shared_heads(group: Attention) -> Attention | None:
    """The same work, with the query heads that share keys and values as further rows of one head."""
    for axis, heads in reversed(list(enumerate(group.batch))) if group.causal is None else ():
        name = f"b{axis}"
        for sharing in range(heads, 1, -1) if isinstance(heads, int) else ():
            if heads % sharing:
                continue
            row = variable("m", group.m * sharing)
            fold = Rewriter({name: variable(name, heads // sharing) * sharing + row % sharing, "m": row // sharing})
            if "m" not in fold(group.k).variables | fold(group.v).variables:
                return replace(
                    group,
                    stores=tuple(store.rewritten(fold) for store in group.stores),
                    batch=(*group.batch[:axis], heads // sharing, *group.batch[axis + 1 :]),
                    m=group.m * sharing,
                    q=fold(group.q),
                    k=fold(group.k),
                    v=fold(group.v),
                    logits=fold(group.logits),
                    margins=(),
                )
    return None


@dataclass(frozen=True)
class Segment:
    """`count` keys from `start`. In its expressions, `n` counts from there."""

    start: Size
    count: Size
    k: Expr
    v: Expr
    logits: Expr


def segments(group: Attention) -> list[Segment]:
    """The keys, cut where the parts of a concatenation meet, so that each part is read where it lies."""
    n, cuts = variable("n", group.n), set[Size]()
    for expr in walk([group.k, group.v]):
        for condition in expr.when if isinstance(expr, Load | Select) else ():
            cuts |= {cut for cut in (n - condition, n + condition + 1) if not variables(cut)}
    edges = [0, *sorted(cuts - {0, group.n}, key=lambda cut: (typical(cut), repr(cut))), group.n]
    if n == 0 or not 2 < len(edges) <= _MOST_CUTS + 2 or not all(always_le(*pair) for pair in pairwise(edges)):
        return [Segment(0, group.n, group.k, group.v, group.logits)]
    found = []
    for start, end in pairwise(edges):
        moved = Rewriter({"n": start + variable("n", end - start)})
        found.append(Segment(start, end - start, moved(group.k), moved(group.v), moved(group.logits)))
    return found


def last_key(group: Attention) -> Expr | None:
    """The last key that a row can see, if the logits of all after it are -inf. It may depend on data."""
    logits = group.logits
    while isinstance(logits, Apply) and logits.op == "cast" and is_float(logits.args[0].dtype):
        logits = logits.args[0]
    match logits:
        case Apply(op="where", args=(seen, _, Literal(value=hidden))) if hidden == float("-inf"):
            return _bound(seen, variable("n", group.n))
    return None


def _bound(seen: Expr, n: Size) -> Expr | None:
    match seen:
        case Apply(op="and", args=(one, other)):
            return _bound(one, n) or _bound(other, n)
        case Apply(op="le" | "lt", args=(low, high)) if low.dtype == INT64:
            gap = Apply(INT64, (high, low), "sub")
            if n != 0 and _slope(gap, n) == -1:
                gap = Apply(INT64, (gap, scalar.literal(1, INT64)), "sub") if seen.op == "lt" else gap
                return Rewriter({"n": 0})(gap)
    return None


def _slope(value: Expr, n: Size) -> int | None:
    """How much an integer grows from one key to the next, if that is fixed."""
    if "n" not in value.variables:
        return 0
    match value:
        case scalar.Position():
            return next((slope for slope in (1, -1) if "n" not in variables(value.value - slope * n)), None)
        case Apply(op="add" | "sub", args=(left, right)):
            a, b = _slope(left, n), _slope(right, n)
            return None if a is None or b is None else a + b if value.op == "add" else a - b
    return None
