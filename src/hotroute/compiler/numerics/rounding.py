"""Decides where values are rounded, and says so in the graph: with `Round` nodes, and with the precision of each dot.

Arithmetic is float32 whatever is chosen here. A tensor gets a `Round` unless the analyses give a reason against it.
"""

from dataclasses import replace
from enum import Flag, auto

from hotroute.compiler.ir import nodes as ir
from hotroute.compiler.ir.annotations import Annotation
from hotroute.compiler.ir.nodes import OPERAND_TYPES, Graph, Node, Precision
from hotroute.compiler.ir.patterns import only_moves, under_views
from hotroute.compiler.ir.routines.recurrence import Recurrence
from hotroute.compiler.numerics.demands import Demand, demands_of
from hotroute.compiler.numerics.forward import Kind, analyse, is_matrix, is_thin
from hotroute.compiler.numerics.precision import precision_of
from hotroute.compiler.numerics.ranges import HALF_MAX, HALF_TINY
from hotroute.compiler.numerics.rules import RULES
from hotroute.compiler.numerics.underflow import renormalized
from hotroute.core.knobs import Route
from hotroute.core.tensors import BFLOAT16, FLOAT8, FLOAT16, FLOAT32, FLOAT64, INT8, DType, is_float

_FLOATING: dict[str, Precision] = {"fp32": "fp32", "tf32": "tf32", "bf16": "bf16"}
_FLOATING |= dict.fromkeys(("fp16", "fp8", "int8"), "fp16")
"""The precision of whatever is not quantized."""
_OWN: dict[DType, Precision] = {FLOAT64: "fp64", FLOAT16: "fp16", BFLOAT16: "bf16", FLOAT8: "fp8", INT8: "int8"}
_NONE = Annotation()
_DOTS = (ir.Matmul, ir.Attention)


class Reason(Flag):
    """Why a tensor stays float32. The last four are demands."""

    NONE = 0
    OVERFLOW = auto()
    UNDERFLOW = auto()
    INTEGER = auto()
    OFFSET = auto()
    STATISTIC = auto()
    UNKNOWN = auto()  # its operation has no rule
    EXACT = auto()
    ACCURATE = auto()
    NONZERO = auto()
    EPSILON = auto()


_DEMANDED = [(Demand[name], Reason[name]) for name in ("EXACT", "ACCURATE", "NONZERO", "EPSILON")]


class Analysis:
    """Both analyses of a graph, and the decisions that follow from them under one route."""

    def __init__(self, graph: Graph, route: Route, scan: bool = True) -> None:
        self.precisions = {node: _FLOATING[precision_of(node, graph, route)] for node in graph.nodes}
        self.values = analyse(graph, scan and "fp16" in self.precisions.values())
        self.demands = demands_of(graph, self.values)
        self._renormalized = renormalized(graph, self.values) if "fp16" in self.precisions.values() else set()

    def reasons(self, node: Node) -> Reason:
        value, found = self.values[node], Reason.NONE
        if not isinstance(node, ir.Const) or self.precisions[node] == "fp16":
            at_zero, *others = value.range.magnitude
            if max(at_zero, *others) > HALF_MAX:
                found |= Reason.OVERFLOW
            if any(0 < size < HALF_TINY for size in others) or self._may_be_tiny(node):
                found |= Reason.UNDERFLOW
        if value.kind == Kind.INTEGER or value.has_integers:
            found |= Reason.INTEGER
        if value.kind == Kind.STATISTIC:
            found |= Reason.STATISTIC
        if value.has_offset:
            found |= Reason.OFFSET
        if not value.has_rule:
            found |= Reason.UNKNOWN
        if demand := self.demands[node]:
            for each, reason in _DEMANDED:
                found |= reason if each in demand else Reason.NONE
        return found

    def dot(self, node: Node) -> Precision:
        """A dot's operands are rounded unless that is expected to fail, since a wide dot is several times slower."""
        precision, operands = self.precisions[node], node.args[:3]
        if own := _OWN.get(operands[0].dtype):
            return own
        if precision == "fp32" or (is_thin(node) and self.reasons(node) & (Reason.EXACT | Reason.ACCURATE)):
            return "fp32"
        if any(self.reasons(x) & (Reason.INTEGER | Reason.UNKNOWN) for x in operands):
            return "fp32"
        carries_epsilon = all(any(Reason.EPSILON in self.reasons(x) for x in side) for side in ([node], operands))
        too_narrow = carries_epsilon or self._may_be_tiny(node) or any(map(self._misfits, operands))
        return "tf32" if precision == "fp16" and too_narrow else precision

    def recurrence(self, node: Node, routine: Recurrence) -> Precision:
        """Only constant weights are rounded, and only beside a hidden state that its activations keep small."""
        precision, weights = self.precisions[node], node.args[1]
        if own := _OWN.get(weights.dtype):
            return own
        if OPERAND_TYPES[precision] == FLOAT32:
            return precision
        operands = (x for x, name in zip(node.args, routine.names, strict=True) if name in ("weights", "first_hidden"))
        if any(map(self._misfits, operands)):
            return "fp32"
        return precision if isinstance(weights, ir.Const) and routine.is_bounded else "tf32"

    def is_strict(self, node: Node) -> bool:
        """Whether all readers must see one value of the node's own type."""
        is_exact = isinstance(node, ir.Map) and node.op in RULES and RULES[node.op].selects
        if is_exact or not isinstance(node, ir.Map | ir.Reduce | ir.Matmul | ir.Attention):
            return False
        return (Demand.EXACT if node.dtype.itemsize == 2 else Demand.TIE) in self.demands[node]

    def _may_be_tiny(self, node: Node) -> bool:
        return node in self._renormalized and self.precisions[node] == "fp16"

    def _misfits(self, node: Node) -> bool:
        magnitude = self.values[node].range.magnitude
        expected = any(size and not HALF_TINY <= size <= HALF_MAX for size in (magnitude.typical, magnitude.sampled))
        return expected and bool(self.reasons(node) & (Reason.OVERFLOW | Reason.UNDERFLOW))


def place_roundings(graph: Graph, route: Route) -> Graph:
    analysis, kept = Analysis(graph, route), set[Node]()
    for node in reversed(graph.nodes):  # a layer that is kept wide also needs its inputs wide
        is_wide = OPERAND_TYPES[analysis.precisions[node]] == FLOAT32
        if node in kept if only_moves(node) or isinstance(node, ir.Stored) else is_wide:
            kept.update(node.args)
    new: dict[Node, Node] = {}
    annotations: dict[Node, Annotation] = {}
    scored: set[Node] = set()  # attention's scores never leave registers
    measured: set[Node] = set()
    operands = {under_views(arg) for node in graph.nodes if isinstance(node, _DOTS) for arg in node.args[:3]}
    for node in graph.nodes:
        result, annotation = ir.with_args(node, [new[arg] for arg in node.args]), graph.annotations.get(node, _NONE)
        if isinstance(result, _DOTS):
            result = replace(result, precision=analysis.dot(node), origins=list(node.origins))
        elif isinstance(result, ir.Custom) and isinstance(routine := result.recipe, Recurrence):
            routine = routine.at_precision(analysis.recurrence(node, routine))
            result = replace(result, recipe=routine, origins=list(node.origins))
        elif isinstance(node, ir.Scores) or not scored.isdisjoint(node.args):
            scored.add(node)
        to = OPERAND_TYPES[analysis.precisions[node]]
        rounded = None
        if to != FLOAT32 and node.dtype == FLOAT32 and node not in scored:
            follows = (only_moves(node) or isinstance(node, ir.Stored)) and node.args[0] in measured
            if follows or annotation.seen:
                measured.add(node)
            reasons = analysis.reasons(node) if _has_storage(result) and node not in kept else None
            if reasons and all(_rounds(user, node, graph, analysis) for user in graph.users[node]):
                reasons = Reason.NONE
            if reasons is Reason.NONE:
                rounded = ir.Round(node.shape, node.dtype, (result,), to)
            known = node in measured or isinstance(node, ir.Const) or analysis.values[node].range.most <= HALF_MAX
            assumed = to == FLOAT16 and not known and (rounded is not None or node in operands)
            annotation |= Annotation(assumed=assumed, wide=" ".join(str(each.name).lower() for each in reasons or ()))
        if is_float(node.dtype) and analysis.is_strict(node):
            rounded = ir.Round(node.shape, node.dtype, (result,), node.dtype, strict=True)
        if annotation:
            annotations[result] = annotation
        new[node] = rounded or result
    return replace(graph, outputs=tuple((name, new[node]) for name, node in graph.outputs), annotations=annotations)


def _rounds(reader: Node | None, node: Node, graph: Graph, analysis: Analysis) -> bool:
    """Whether `reader` rounds `node` to the type that it would be stored in anyway, as a dot rounds its operands."""
    if reader is not None and only_moves(reader):
        return all(_rounds(user, reader, graph, analysis) for user in graph.users[reader])
    return (
        isinstance(reader, _DOTS) and node not in reader.args[3:] and analysis.dot(reader) == analysis.precisions[node]
    )


def _has_storage(node: Node) -> bool:
    """Whether the node's type in memory is ours to choose. A view has the type of the tensor under it."""
    if isinstance(node, ir.Const):
        return is_matrix(node)
    if isinstance(node, ir.Custom) and isinstance(node.recipe, Recurrence):
        return node.output == 0 and node.recipe.precision in ("fp16", "bf16")
    return not (isinstance(node, ir.Input | ir.Custom | ir.Update) or only_moves(node) or getattr(node, "exact", False))
