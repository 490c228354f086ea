"""Checks the invariants of graphs and groups. Tests run it after every pass; builds do not."""

from collections.abc import Iterator

from hotroute.compiler.ir import groups, scalar
from hotroute.compiler.ir import nodes as ir
from hotroute.compiler.ir.groups import Group
from hotroute.compiler.ir.nodes import OPERAND_TYPES, Graph, Node
from hotroute.compiler.ir.pointwise import OPERATIONS, PREDICATES
from hotroute.compiler.ir.printer import format_group, format_node, node_names
from hotroute.compiler.ir.scalar import Expr
from hotroute.core.sizes import Index, Size, always_le, leaves, product, total
from hotroute.core.tensors import BOOL, FLOAT32, INT8, INT32, is_float


class Invalid(Exception):
    """The compiler broke one of its own invariants."""


def verify_graph(graph: Graph) -> None:
    inputs = {spec.name: (spec.shape, spec.dtype) for spec in graph.inputs}
    scored: set[Node] = set()
    for node in graph.nodes:
        problems = list(_node_problems(node))
        if isinstance(node, ir.Input) and inputs.get(node.name) != (node.shape, node.dtype):
            problems.append("it is not one of the graph's inputs")
        if isinstance(node, ir.Scores) or not scored.isdisjoint(
            node.args[: 3 if isinstance(node, ir.Attention) else None]
        ):
            scored.add(node)
            if None in graph.users[node] or isinstance(node, ir.Attention | ir.Matmul | ir.Reduce | ir.Stored):
                problems.append("it reads scores outside an attention's logits")
        if isinstance(node, ir.Round) and graph.users[node.args[0]] != [node]:
            problems.append("another reader sees its argument unrounded")
        if problems:
            raise Invalid(f"{format_node(node, node_names(graph))}: {'; '.join(problems)}")


def verify_group(group: Group) -> None:
    if problems := list(_group_problems(group)):
        raise Invalid(f"{'; '.join(problems)}, in\n{format_group(group)}")


def _node_problems(node: Node) -> Iterator[str]:
    args, shape = node.args, node.shape
    if any(isinstance(leaf, Index) for size in shape for leaf in leaves(size)):
        yield "its shape depends on an index"
    copies = isinstance(node, (*ir.VIEWS, ir.Concat, ir.Gather, ir.Reduce, ir.Softmax, ir.Round))
    if copies and any(arg.dtype != node.dtype for arg in (args if isinstance(node, ir.Concat) else args[:1])):
        yield "it changes the element type"
    match node:
        case ir.Const() if (node.value.shape, node.value.dtype) != (shape, node.dtype):
            yield "its value has another shape or type"
        case ir.Iota() if not _is_written_in_axes(node, node.value):
            yield "its value is not written in its own axes"
        case ir.Map():
            yield from _map_problems(node)
        case ir.Reshape() if _differ(node.size, args[0].size):
            yield "it changes the number of elements"
        case ir.Transpose():
            if sorted(node.perm) != list(range(args[0].rank)) or shape != tuple(args[0].shape[a] for a in node.perm):
                yield "its shape is not that permutation of its argument's"
        case ir.View() | ir.Gather():
            yield from _index_problems(node)
        case ir.Concat():
            rest = {(*x.shape[: node.axis], *x.shape[node.axis + 1 :]) for x in (node, *args)}
            if len(rest) > 1 or total(arg.shape[node.axis] for arg in args) != shape[node.axis]:
                yield "its parts do not add up to its shape"
        case ir.Reduce() if shape != tuple(1 if a in node.over else n for a, n in enumerate(args[0].shape)):
            yield "its shape is not its argument's with the reduced axes cut to 1"
        case ir.Softmax() | ir.Stored() | ir.Round() if shape != args[0].shape:
            yield "it changes the shape"
        case ir.Matmul():
            a, b = args
            if (
                a.shape[-1] != b.shape[-2]
                or shape != (*a.shape[:-1], b.shape[-1])
                or b.shape[:-2] not in ((), shape[:-2])
            ):
                yield "its shapes do not multiply"
            products = (FLOAT32, INT32) if a.dtype == INT8 else (FLOAT32 if a.dtype.itemsize == 1 else a.dtype,)
            if a.dtype != b.dtype or node.dtype not in products:
                yield "its types do not multiply"
        case ir.Custom():
            if (shape, node.dtype) != node.recipe.outputs[node.output]:
                yield "it is not the output that its recipe states"
            for arg, slot in zip(args, node.recipe.inputs, strict=False):
                is_packed = isinstance(arg.args[0] if isinstance(arg, ir.Round) else arg, ir.Const)  # in any type
                if _differ(arg.size, product(slot.shape)) or not (arg.dtype == slot.dtype or is_packed):
                    yield "an argument is not the input that its recipe states"
        case ir.Attention():
            (*batch, m, e), (d, n) = shape, args[1].shape[-2:]
            wanted = [(*batch, *sides) for sides in ((m, d), (d, n), (n, e), (m, n), (m, 1), (m, 1))]
            if [arg.shape for arg in args] not in (wanted[:4], wanted):
                yield "its shapes do not multiply"


def _map_problems(node: ir.Map) -> Iterator[str]:
    values = node.args[node.op == "where" :]
    if node.op not in OPERATIONS:
        yield "there is no such operation"
    if any(arg.shape != node.shape for arg in node.args):
        yield "its arguments do not have its shape"
    if node.op == "where" and node.args[0].dtype != BOOL:
        yield "its condition is not boolean"
    if len({arg.dtype for arg in values}) > 1:
        yield "its arguments differ in type"
    if node.op != "cast" and node.dtype != (BOOL if node.op in PREDICATES else values[0].dtype):
        yield "its type does not follow from its arguments'"


def _index_problems(node: ir.View | ir.Gather) -> Iterator[str]:
    source, *given = node.args
    unmasked = getattr(node, "fill", None) is None and always_le(1, node.size)
    if len(node.index) != source.rank or len(given) != sum(i is None for i in node.index):
        yield "its index does not fit its arguments"
    if any(is_float(arg.dtype) or arg.shape != node.shape for arg in given):
        yield "its indices are not integers of its own shape"
    for i, size in zip(node.index, source.shape, strict=False):
        if i is not None and not _is_written_in_axes(node, i):
            yield "its index is not written in its own axes"
        elif i is not None and unmasked and (always_le(i, -1) or always_le(size, i)):
            yield "it reads outside its argument"


def _is_written_in_axes(node: Node, size: Size) -> bool:
    own = {leaf for axis in ir.axes(node.shape) for leaf in leaves(axis)}
    return all(leaf in own for leaf in leaves(size) if isinstance(leaf, Index))


def _differ(a: Size, b: Size) -> bool:
    """Whether they are never equal. A guard may make two different forms equal."""
    return always_le(a + 1, b) or always_le(b + 1, a)


def _group_problems(group: Group) -> Iterator[str]:
    for what, (expr, variables, tiles) in _scopes(group).items():
        if unbound := expr.variables - variables:
            yield f"{what} uses the unbound variables {sorted(unbound)}"
        for part in scalar.walk([expr]):
            if isinstance(part, scalar.Tile) and part.name not in tiles:
                yield f"{what} uses the unbound tile {part.name}"
            if isinstance(part, scalar.Reduced) and "c" not in variables:
                yield f"{what} reduces, in a group with no columns"
            if isinstance(part, scalar.Load) and part.dtype != group.operands[part.operand].dtype:
                yield f"{what} loads p{part.operand} as another type"
            if isinstance(part, scalar.Load) and part.operand in group.written:
                yield f"{what} loads p{part.operand}, which the group writes"
        if what in ("left", "right", "q", "k", "v") and expr.dtype != OPERAND_TYPES[getattr(group, "precision", "")]:
            yield f"{what} does not have the type of the dot's operands"
    for store in group.stores:
        if store.value.dtype != group.operands[store.operand].dtype or group.operands[store.operand].constant:
            yield f"p{store.operand} cannot hold what is stored in it"


def _scopes(group: Group) -> dict[str, tuple[Expr, set[str], set[str]]]:
    """Each of the group's expressions, with the variables and the tiles that it may use."""
    found: dict[str, tuple[Expr, set[str], set[str]]] = {}
    variables, tiles = set[str](), set[str]()
    match group:
        case groups.Pointwise():
            variables = {"x"}
        case groups.Row():
            variables = {"r", "c"}
        case groups.Window():
            variables = {"c", *(f"a{axis}" for axis in range(len(group.shape)))}
        case groups.Contraction():
            variables, tiles = ({"b", "m", "j"}, {"even", "odd"}) if group.paired else ({"b", "m", "n"}, {"acc"})
            found = {"left": (group.left, {"b", "m", "k", "c"}, set()), "right": (group.right, {"b", "k", "n"}, set())}
        case groups.Attention():
            batch = {f"b{axis}" for axis in range(len(group.batch))}
            variables, tiles = batch | {"m", "e"}, {"acc"}
            operands = {"q": (group.q, "md"), "k": (group.k, "dn"), "v": (group.v, "ne")}
            found = {name: (expr, batch | set(sides), set()) for name, (expr, sides) in operands.items()}
            found["logits"] = group.logits, batch | {"m", "n"}, {"scores"}
            found |= {f"margin {n}": (margin, batch | {"m"}, set()) for n, margin in enumerate(group.margins)}
    return found | {f"store {n}": (store.value, variables, tiles) for n, store in enumerate(group.stores)}
