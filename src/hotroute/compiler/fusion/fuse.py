"""Decides which nodes share a kernel, and which tensors are written to memory.

Each matmul, attention, reduction and plugin anchors a cluster. Going forwards, a pointwise node joins the latest one
that it depends on, if it reads that cluster's values only at the element being computed; depending on earlier
clusters alone keeps the order acyclic. Going backwards, every other node is either computed again inside each
kernel that needs it, or stored by a kernel of its own.
"""

from collections import defaultdict
from typing import NamedTuple

from hotroute.compiler.fusion.cluster import Cluster, Kind, row_index
from hotroute.compiler.fusion.few_rows import without_small_prologues
from hotroute.compiler.fusion.storage import Storage
from hotroute.compiler.fusion.updates import source_of
from hotroute.compiler.ir import nodes as ir
from hotroute.compiler.ir.nodes import VIEWS, Graph, Node
from hotroute.compiler.ir.ops import MOST_NESTING
from hotroute.compiler.ir.patterns import constant, is_map, repeats, slides
from hotroute.compiler.ir.pointwise import CHECKS
from hotroute.compiler.ir.scalar import variable
from hotroute.core.knobs import Route, switch
from hotroute.core.sizes import Shape, flatten, nesting, product, substitute, typical, unflatten
from hotroute.core.tensors import INT8
from hotroute.core.transcendentals import TRANSCENDENTALS

FUSE_EPILOGUES = switch(
    "fuse.epilogues", True, "Apply pointwise work inside the matmul, attention or filter before it."
)
FUSE_PROLOGUES = switch("fuse.prologues", True, "Apply pointwise work inside the matmul or attention after it.")
FUSE_ROWS = switch("fuse.rows", True, "Run the reductions of a norm or softmax, and the work between, as one kernel.")
FUSE_POINTWISE = switch("fuse.pointwise", True, "Run a chain of pointwise operations as one kernel.")
RECOMPUTE = switch("fuse.recompute", True, "Compute a cheap tensor, such as a mask, in each kernel that reads it.")

_MOST_NODES = 80
"""Bounds one kernel's expressions, and with them compile time and recursion depth."""
_CHEAP_OPERATIONS = 8
_LOOK_BACK = 4
"""How many of the latest clusters a reduction may join."""
_MOST_TAPS = 128
_OTHER_ELEMENTS = "it needs other elements than the one that a thread holds"


class _Use(NamedTuple):
    """How a cluster reads a node."""

    reader: Cluster
    operand: bool = False
    repeated: bool = False
    sliding: bool = False


class _Cost(NamedTuple):
    """Of computing a node from stored tensors."""

    nodes: int = 0
    operations: int = 0
    reads: frozenset[Node] = frozenset()
    nesting: int = 0
    """How deep its views may nest divisions and clamps in an offset."""


def fuse(graph: Graph, route: Route, storage: Storage) -> list[Cluster]:
    """Clusters in which every graph output is stored. Anchored ones come in an order that can be run."""
    return _Fusion(graph, route, storage).clusters


class _Fusion:
    def __init__(self, graph: Graph, route: Route, storage: Storage) -> None:
        self.graph, self.route = graph, route
        self.clusters: list[Cluster] = []
        self.home: dict[Node, Cluster] = {}
        self.latest: dict[Node, int] = {}
        self.costs: dict[Node, _Cost] = {}
        self.scored: set[Node] = set()
        self.strict = storage.strict
        self.runs: dict[object, Cluster] = {}
        self.uses: dict[Node, set[_Use]] = defaultdict(set)
        for node in graph.nodes:
            self._place(node)
        self.anchored = len(self.clusters)
        for node in reversed(graph.nodes):
            self._demand(node)
        for cluster in self.clusters:
            self._drop_derived_stores(cluster)
            cluster.rounded = _exported_with_statistics(cluster)
        if route[FUSE_PROLOGUES]:
            self.clusters = without_small_prologues(self.clusters, graph, route)

    def _place(self, node: Node) -> None:
        self.latest[node] = latest = max((self.latest[arg] for arg in node.args), default=-1)
        if isinstance(node, ir.Matmul | ir.Attention | ir.Reduce):
            self._anchor(node)
            self._refuse(node, "each matmul, attention and reduction anchors a kernel of its own")
        elif isinstance(node, ir.Custom):
            self._place_custom(node)
            self._refuse(node, "a plugin runs its own kernels")
        elif isinstance(node, ir.Update):
            self._place_update(node)
        elif isinstance(node, ir.Scores) or self.scored.intersection(node.args):
            self.scored.add(node)
        elif latest >= 0:
            found = self._index_in(self.clusters[latest], node)
            if isinstance(found, str):
                self.clusters[latest].reasons[node] = found
            else:
                self._join(self.clusters[latest], node, found)
        self.costs[node] = self._cost(node)

    def _refuse(self, node: Node, reason: str) -> None:
        for arg in node.args:
            if (home := self.home.get(arg)) and home is not self.home[node]:
                home.reasons[node] = reason

    def _join(self, cluster: Cluster, node: Node, index: Shape) -> None:
        cluster.members[node] = index
        self.home[node] = cluster
        self.latest[node] = cluster.ordinal

    def _open(self, kind: Kind, node: Node, index: Shape) -> Cluster:
        self.clusters.append(Cluster(kind, node, len(self.clusters)))
        self._join(self.clusters[-1], node, index)
        return self.clusters[-1]

    def _anchor(self, node: ir.Matmul | ir.Attention | ir.Reduce) -> None:
        shape = node.shape
        if isinstance(node, ir.Attention):
            names = [*(f"b{axis}" for axis in range(node.rank - 2)), "m", "e"]
            self._open("attention", node, tuple(map(variable, names, shape)))
        elif isinstance(node, ir.Matmul):
            if node.args[1].rank == 2:
                rows = unflatten(variable("m", product(shape[:-1])), shape[:-1])
            else:
                rows = (*unflatten(variable("b", product(shape[:-2])), shape[:-2]), variable("m", shape[-2]))
            cluster = self._open("contraction", node, (*rows, variable("n", shape[-1])))
            cluster.lanes = _lanes(node, self.graph.users[node])
        elif _is_window(node):
            self._open("window", node, ir.axes(shape))
        else:
            whole = row_index(node.args[0].shape, node.over)
            index = tuple(0 if axis in node.over else i for axis, i in enumerate(whole))
            if shared := self._row_to_share(node, whole):
                self._join(shared, node, index)
            else:
                self._open("row", node, index)

    def _place_custom(self, node: ir.Custom) -> None:
        cluster = self.runs.get((node.recipe, node.args))
        if cluster and all(getattr(member, "output", None) != node.output for member in cluster.members):
            self._join(cluster, node, ())
        else:
            self.runs[node.recipe, node.args] = self._open("custom", node, ())

    def _place_update(self, node: ir.Update) -> None:
        source = source_of(node.args[1], self.home) if self.route[FUSE_EPILOGUES] else None
        if source is None or (cluster := self.home[source]).kind != "contraction" or source not in cluster.members:
            return
        if all(self.latest[starts] < cluster.ordinal for starts in node.args[2:]):
            cluster.updates[node], self.home[node] = source, cluster

    def _row_to_share(self, node: ir.Reduce, whole: Shape) -> Cluster | None:
        (source,) = node.args
        home = self.home.get(source)
        if home and home.kind == "row" and home.members[source] == whole:
            candidates = [home]
        else:  # Two statistics of one tensor, such as its sum and its sum of squares.
            latest, reads = self.clusters[self.latest[source] + 1 :][::-1][:_LOOK_BACK], self.costs[source].reads
            alike = (c for c in latest[1:] if c.kind == "row" and reads & self.costs[c.anchor.args[0]].reads)
            candidates = [*latest[:1], *alike]
        for cluster in candidates if self.route[FUSE_ROWS] else ():
            anchor, has_room = cluster.anchor, len(cluster.members) < _MOST_NODES
            same = isinstance(anchor, ir.Reduce) and (anchor.args[0].shape, anchor.over) == (source.shape, node.over)
            if cluster.kind == "row" and same and has_room:
                return cluster
        return None

    def _index_in(self, cluster: Cluster, node: Node) -> Shape | str:
        """The element of `node` that `cluster` can compute alongside its own, or why there is none."""
        if cluster.kind == "custom":  # nothing fuses, but a plugin can write straight into an output's buffer
            source = node.args[0]
            is_copy = isinstance(node, ir.Stored) and node.exact and node.dtype == source.dtype
            is_own = is_copy and isinstance(source, ir.Custom) and self.graph.users[source] == [node]
            return () if is_own else "a plugin has no epilogue"
        if node in cluster.lanes:
            return (*cluster.members[cluster.anchor][:-1], variable("j", node.shape[-1]))
        if not self.route[knob := FUSE_ROWS if cluster.kind == "row" else FUSE_EPILOGUES] and not isinstance(
            node, ir.Stored
        ):
            return f"-{knob.name} is off"
        if is_map(node, "cast") and isinstance(node.args[0], ir.Stored) and node.args[0].dtype == INT8:
            return "its codes are stored anyway, and take less room than what they stand for"
        feeding = [arg for arg in node.args if self.latest[arg] == cluster.ordinal]
        inside = {None if isinstance(arg, ir.Concat) else cluster.members.get(arg) for arg in feeding}
        if isinstance(node, ir.Concat) and (not cluster.lanes or any(arg not in cluster.members for arg in node.args)):
            return "the kernel does not compute every part of the concatenation"
        if len(inside) > 1 or (index := inside.pop()) is None:
            return _OTHER_ELEMENTS
        if len(cluster.members) >= _MOST_NODES:
            return f"the kernel already has {_MOST_NODES} nodes"
        match node:
            case ir.Map() | ir.Stored() | ir.Concat():
                return index
            case ir.Reshape():
                reshaped = unflatten(flatten(index, node.args[0].shape), node.shape)
                return reshaped if nesting(*reshaped) <= MOST_NESTING else "its index would nest too many divisions"
            case ir.Transpose():
                return tuple(index[axis] for axis in node.perm)
            case ir.View(fill=None) if isinstance(anchor := cluster.anchor, ir.Reduce) and cluster.kind == "row":
                if node.shape == anchor.args[0].shape:
                    whole = row_index(node.shape, anchor.over)
                    if tuple(substitute(i, ir.at(node.shape, whole)) for i in node.index) == index:
                        return whole
        return _OTHER_ELEMENTS

    def _cost(self, node: Node) -> _Cost:
        if isinstance(node, ir.Const | ir.Iota | ir.Scores):
            return _Cost()
        if node in self.home or isinstance(node, ir.Input | ir.Stored | ir.Update):
            return _Cost(reads=frozenset([node]))
        parts = [
            _Cost(reads=frozenset([arg])) if self._too_large(arg) else self.costs[arg]
            for arg in dict.fromkeys(node.args)
        ]
        op = getattr(node, "op", "")
        own = (
            0
            if isinstance(node, VIEWS) or op == "cast" or op in CHECKS
            else _CHEAP_OPERATIONS
            if op in TRANSCENDENTALS
            else 1
        )
        divisions = nesting(*node.index) if isinstance(node, ir.View) else isinstance(node, ir.Reshape)
        return _Cost(
            (1 if isinstance(node, ir.Map) else len(node.args)) + sum(part.nodes for part in parts),
            own + sum(part.operations for part in parts),
            frozenset().union(*(part.reads for part in parts)),
            divisions + max(part.nesting for part in parts),
        )

    def _too_large(self, node: Node) -> bool:
        cost = self.costs[node]
        return (cost.nodes > _MOST_NODES or cost.nesting > MOST_NESTING) and node not in self.scored

    def _demand(self, node: Node) -> None:
        """Settles whether `node` is stored, now that all of its uses are known, and passes them to its arguments."""
        uses = self.uses[node]
        home = self.home.get(node)
        if isinstance(node, ir.Input | ir.Const | ir.Iota):
            return
        if isinstance(node, ir.Update):
            return self._demand_update(node, home or self._in_own_kernel(node, uses))
        if home is None and (reason := self._why_stored(node, uses)):
            home = self._in_row_kernel(node, uses) or self._in_own_kernel(node, uses)
            home.reasons[node] = reason
        elif home and isinstance(node, VIEWS) and home.kind != "attention" and node not in home.lanes:
            # The tensor under the view is stored, in the order that the anchor makes it. Attention is the exception:
            # its heads are joined again by views, and the matmul after it wants to read them joined.
            home = None
        if home is None:
            passed = {u._replace(repeated=u.repeated or repeats(node), sliding=u.sliding or slides(node)) for u in uses}
            for arg in node.args:
                self.uses[arg] |= passed
            return
        if isinstance(node, ir.Stored) or any(use.reader is not home for use in uses):
            home.stores.insert(0, node)
        for place, arg in enumerate(node.args):
            self.uses[arg].add(_Use(home, operand=isinstance(node, ir.Matmul | ir.Attention) and place < 3))

    def _demand_update(self, node: ir.Update, home: Cluster) -> None:
        home.stores.insert(0, node)
        for arg in (home.updates.setdefault(node, node.args[1]), *node.args[2:]):
            self.uses[arg].add(_Use(home))

    def _why_stored(self, node: Node, uses: set[_Use]) -> str | None:
        """None if each kernel that reads `node` is to compute it for itself."""
        if isinstance(node, ir.Stored):
            return "it is an output, or a pass asked for it in memory"
        if self._too_large(node):
            return "its expression is too large to be a part of another"
        if isinstance(node, VIEWS) or node in self.scored:
            return None
        if any(use.sliding and use.reader.kind != "pointwise" for use in uses):
            return "sliding windows would compute each element several times"
        if not self.route[FUSE_PROLOGUES] and any(use.operand for use in uses):
            return f"-{FUSE_PROLOGUES.name} is off"
        if not self.route[FUSE_POINTWISE] and any(use.reader.kind == "pointwise" for use in uses):
            is_last = all(isinstance(user, ir.Stored) for user in self.graph.users[node])
            return None if is_last else f"-{FUSE_POINTWISE.name} is off"
        if self.graph.state and _masks_by_position(node) and any(use.reader.kind == "attention" for use in uses):
            return None  # From the comparison, attention finds where its keys end.
        cost, shared = self.costs[node], len({use.reader for use in uses}) > 1
        if shared or any(use.repeated for use in uses):
            if not self.route[RECOMPUTE]:
                return f"-{RECOMPUTE.name} is off"
            if cost.operations > _CHEAP_OPERATIONS:
                return "it is read more than once, and costs too much to recompute"
        dots = {use.reader.kind for use in uses if use.operand}
        if isinstance(node, ir.Concat) and cost.operations == 1 and dots == {"attention"}:
            return None  # Attention reads the parts where they lie, each in a loop of its own.
        if shared and sum(typical(read.size) for read in cost.reads) > typical(node.size):
            return "several kernels read it, and recomputing it would load more than it saves"
        if shared and node in self.strict:
            return "several kernels read it, and must see the same bits"
        return "several kernels read it, one of them in a dot" if shared and any(use.operand for use in uses) else None

    def _in_row_kernel(self, node: Node, uses: set[_Use]) -> Cluster | None:
        """Lets the row kernel that first needs `node`, and so computes it anyway, store it for the others."""
        first = min((use.reader.ordinal for use in uses), default=self.anchored)
        early = {use for use in uses if use.reader.ordinal == first}
        if first == self.anchored or isinstance(node, ir.Stored) or self._too_large(node):
            return None
        cluster = self.clusters[first]
        anchor = cluster.anchor
        if cluster.kind != "row" or early != {_Use(cluster)} or not self.route[FUSE_ROWS]:
            return None
        assert isinstance(anchor, ir.Reduce)
        shape = anchor.args[0].shape
        if node.size != product(shape):
            return None
        cluster.members[node] = unflatten(flatten(row_index(shape, anchor.over), shape), node.shape)
        return cluster

    def _in_own_kernel(self, node: Node, uses: set[_Use]) -> Cluster:
        first = min((use.reader.ordinal for use in uses), default=self.anchored)
        each = node.args[1] if isinstance(node, ir.Update) else node
        self.clusters.append(Cluster("pointwise", each, first, {each: unflatten(variable("x", each.size), each.shape)}))
        return self.clusters[-1]

    def _drop_derived_stores(self, cluster: Cluster) -> None:
        """Leaves to its reader a value, such as the square in a norm, that follows cheaply from another store."""
        for node in reversed(cluster.stores[1:]):
            read_once = not any(use.operand or use.repeated or use.sliding for use in self.uses[node])
            if read_once and node not in self.strict and node not in cluster.updates and _is_derived(node, cluster):
                cluster.stores.remove(node)


def _masks_by_position(node: Node) -> bool:
    if is_map(node, "and"):
        return any(map(_masks_by_position, node.args))
    return is_map(node, "le", "lt") and any(isinstance(arg, ir.Iota) for arg in node.args)


def _exported_with_statistics(cluster: Cluster) -> set[Node]:
    """The tensors that a row kernel stores along with their reductions, which must be of the values as stored.

    Otherwise a flat row would differ from its own mean in the next kernel, and a norm would magnify that.
    """
    if cluster.kind != "row":
        return set()
    per_row = [node for node in cluster.stores if node.size == cluster.anchor.size]
    return set(cluster.stores).difference(per_row) if per_row else set()


def _is_derived(node: Node, cluster: Cluster) -> bool:
    """Whether a few cheap operations make `node` from constants and the cluster's other stores."""
    others = set(cluster.stores) - {node}
    chain = ir.ancestors([node], lambda n: n in others or n not in cluster.members)
    simple = all(isinstance(n, (*VIEWS, ir.Map)) and not is_map(n, *TRANSCENDENTALS) for n in chain)
    closed = all(a in others or a in chain or constant(a) is not None for n in chain for a in n.args)
    return simple and closed and len(chain) <= 3 and not set(chain) & set(cluster.lanes)


def _lanes(matmul: Node, users: list[Node | None]) -> tuple[Node, ...]:
    shape = (*matmul.shape[:-1], matmul.shape[-1] // 2)
    *rows, column = ir.axes(shape)
    views = {u.index: u for u in users if isinstance(u, ir.View) and u.shape == shape and u.fill is None}
    lanes = tuple(views[index] for lane in (0, 1) if (index := (*rows, 2 * column + lane)) in views)
    return lanes if len(lanes) == len(users) == 2 and shape[-1] * 2 == matmul.shape[-1] else ()


def _is_window(node: ir.Reduce) -> bool:
    """Whether to unroll the reduction, one output to a thread, instead of giving each output a row of threads."""
    (source,) = node.args
    taps = product(source.shape[axis] for axis in node.over)
    return isinstance(taps, int) and taps <= _MOST_TAPS and _reads_windows(source)


def _reads_windows(node: Node, steps: int = 3) -> bool:
    if steps and isinstance(node, ir.Map):
        return any(_reads_windows(arg, steps - 1) for arg in node.args)
    return slides(node)
