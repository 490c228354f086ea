"""The precision that a route and its rules ask of each node, and what samples showed of its values."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from hotroute.compiler.ir import nodes as ir
from hotroute.compiler.ir.annotations import WIDEST_FIRST, Annotation, Channels
from hotroute.compiler.ir.deferred import Deferred
from hotroute.compiler.ir.nodes import VIEWS, Graph, Node
from hotroute.compiler.ir.patterns import scoring_steps
from hotroute.core.knobs import Knob, Route
from hotroute.core.tensors import is_float

PRECISION = Knob(
    "precision",
    "fp32",
    WIDEST_FIRST,
    "The type of matmul operands and, from fp16 down, of tensors in memory. Sums and norms stay float32. "
    "fp8 and int8 apply to matmuls and convolutions with weights, and leave the rest in fp16.",
)


@dataclass(frozen=True)
class PrecisionPolicy:
    """What is settled for single ONNX nodes, by name."""

    precisions: Mapping[str, str] = field(default_factory=dict)
    """In place of the route's own."""
    wide: frozenset[str] = frozenset()
    """Their outputs were seen to lie outside float16's range. Those tensors' own names are here too."""
    clips: Mapping[str, float] = field(default_factory=dict)
    """For an 8-bit matmul: the magnitude of its input that the format's largest value stands for."""
    measured: frozenset[str] = frozenset()
    """The nodes and inputs whose ranges were measured."""
    limits: Mapping[str, float] = field(default_factory=dict)
    """For an 8-bit matmul: the magnitude of its input beyond which a run fails."""
    channels: Mapping[str, Channels] = field(default_factory=dict)
    """For an 8-bit matmul: what was seen of its input."""


def annotated(imported: Graph, policy: PrecisionPolicy, refittable: bool = False) -> Graph:
    """Attaches `policy` to the nodes of a graph that no pass has touched. Nothing after this goes by a name."""
    names = {node: node.origins[0] for node in imported.nodes if node.origins}
    annotations = {}
    for node in imported.nodes if policy != PrecisionPolicy() else ():
        name = names.get(node, "")
        annotation = Annotation(policy.precisions.get(name))
        if isinstance(node, ir.Matmul):
            clip, limit = policy.clips.get(name, 0.0), policy.limits.get(name, 0.0)
            annotation |= Annotation(clip=clip, limit=limit, channels=policy.channels.get(name))
        own = {name, node.name} if isinstance(node, ir.Input) else {name}
        if own & policy.wide and not isinstance(node, (*VIEWS, ir.Const)):  # the steps of the node may be as large
            annotation |= Annotation(seen="exceeds")
        elif own & policy.measured - policy.wide and _is_result(node, imported, names):
            annotation |= Annotation(seen="fits")
        if annotation:
            annotations[node] = annotation
    graph = replace(imported, annotations=annotations) if annotations else imported
    return graph.rewrite(_made_opaque) if refittable else graph


def precision_of(node: Node, graph: Graph, route: Route) -> str:
    """Attention takes the widest precision that a rule gives any of its steps."""
    if not graph.annotations:
        return route[PRECISION]
    parts = (node, *scoring_steps(node.args[3])) if isinstance(node, ir.Attention) else (node,)
    ruled = (annotation.precision for part in parts if (annotation := graph.annotations.get(part)))
    return min(filter(None, ruled), key=WIDEST_FIRST.index, default=route[PRECISION])


def _is_result(node: Node, graph: Graph, names: Mapping[Node, str]) -> bool:
    """Whether `node` is an output of its ONNX node, and not one of the steps that it was lowered to."""
    leaves = any(user is None or names.get(user) != names.get(node) for user in graph.users[node])
    return leaves and not isinstance(node, ir.Const)


def _made_opaque(node: Node, _: Node) -> Node | None:
    if not isinstance(node, ir.Param) or not is_float(node.dtype):
        return None
    return Deferred(node.definition, opaque=True) if isinstance(node, Deferred) else replace(node, opaque=True)
