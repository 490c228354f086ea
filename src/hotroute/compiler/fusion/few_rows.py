"""Fusion across anchors: a matmul of very few rows computes the norm or the small matmul before it.

Its tactics include the unfused form, so timing has the last word.
"""

from collections.abc import Sequence

from hotroute.compiler.fusion.cluster import Cluster, row_index
from hotroute.compiler.ir import nodes as ir
from hotroute.compiler.ir.few_rows import FUSE_LAYERS, FUSE_NORMS, are_few
from hotroute.compiler.ir.nodes import Graph, Node
from hotroute.compiler.ir.packed import Packed
from hotroute.core.knobs import Route
from hotroute.core.sizes import always_le, flatten, product

_LONGEST_PROLOGUE = 8192
_MOST_INNER_WEIGHTS = 20_000


def without_small_prologues(clusters: Sequence[Cluster], graph: Graph, route: Route) -> list[Cluster]:
    """Leaves out each cluster that its one reader is to compute. A reader takes one, and is not itself taken."""
    matmuls = {cluster.anchor: cluster for cluster in clusters if cluster.kind == "contraction"}
    readers, kept = set[Node](), []
    for cluster in clusters:
        reader = None if cluster.anchor in readers else _only_reader(cluster, graph)
        if reader and (
            (route[FUSE_NORMS] and _normalises_for(cluster, reader))
            or (route[FUSE_LAYERS] and _is_small_layer(cluster, matmuls[reader]))
        ):
            readers.add(reader)
        else:
            kept.append(cluster)
    return kept


def _only_reader(cluster: Cluster, graph: Graph) -> ir.Matmul | None:
    """The matmul by a weight that takes the cluster's one result as its few rows."""
    if len(cluster.stores) != 1 or isinstance(result := cluster.stores[0], ir.Stored | ir.Update):
        return None
    reader, *others = graph.users[result]
    while isinstance(reader, ir.Reshape) and not others and reader.shape[-1:] == result.shape[-1:]:
        reader, *others = graph.users[reader]
    return reader if not others and isinstance(reader, ir.Matmul) and _is_matrix_vector(reader) else None


def _is_matrix_vector(node: ir.Matmul) -> bool:
    has_weight = isinstance(weight := node.args[1], ir.Const) and weight.rank == 2
    return has_weight and node.precision in ("fp32", "tf32", "fp16", "bf16") and are_few(product(node.shape[:-1]))


def _normalises_for(cluster: Cluster, reader: ir.Matmul) -> bool:
    anchor, (result,) = cluster.anchor, cluster.stores
    if cluster.kind != "row" or not isinstance(anchor, ir.Reduce):
        return False
    shape = anchor.args[0].shape
    along_depth = anchor.over == (len(shape) - 1,) and reader.args[1].shape[:1] == shape[-1:]
    in_order = flatten(cluster.members[result], result.shape) == flatten(row_index(shape, anchor.over), shape)
    return along_depth and in_order and always_le(shape[-1], _LONGEST_PROLOGUE)


def _is_small_layer(cluster: Cluster, reader: Cluster) -> bool:
    """Whether its weights fit in one thread block's registers, and its results are the reader's rows as they lie."""
    anchor, (result,), weight = cluster.anchor, cluster.stores, reader.anchor.args[1]
    if not isinstance(anchor, ir.Matmul) or not _is_matrix_vector(anchor) or cluster.lanes or reader.lanes:
        return False
    is_packed = isinstance(anchor.args[1], Packed) or isinstance(weight, Packed)
    if is_packed or reader.updates or anchor.precision != getattr(reader.anchor, "precision", None):
        return False
    depth, width = anchor.args[1].shape
    in_order = flatten(cluster.members[result], result.shape) == flatten(cluster.members[anchor], anchor.shape)
    return in_order and weight.shape[0] == width and depth != 1 and always_le(depth * width, _MOST_INNER_WEIGHTS)
