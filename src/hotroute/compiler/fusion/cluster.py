"""A cluster is the nodes that share one kernel."""

from dataclasses import dataclass, field
from typing import Literal, TypeAlias

from hotroute.compiler.ir.nodes import Node
from hotroute.compiler.ir.scalar import variable
from hotroute.core.sizes import Shape, product, unflatten

Kind: TypeAlias = Literal["pointwise", "row", "window", "contraction", "attention", "custom"]


@dataclass(eq=False)
class Cluster:
    kind: Kind
    anchor: Node
    ordinal: int
    """Its place among the anchored clusters; for a pointwise cluster, that of the first one that needs it."""
    members: dict[Node, Shape] = field(default_factory=dict)
    """The nodes that it computes once per element, each with its index in terms of the kernel's variables.

    A `Concat` among them has the index of its parts, each of which is stored in its place; nothing follows it.
    """
    stores: list[Node] = field(default_factory=list)
    lanes: tuple[Node, ...] = ()
    """The views of a matmul's even and odd columns, if they are its only users."""
    rounded: set[Node] = field(default_factory=set)
    """The stores whose rounding it does not elide: it uses them as later kernels will read them."""
    updates: dict[Node, Node] = field(default_factory=dict)
    """The updates among its stores, each with the member whose elements it writes."""
    reasons: dict[Node, str] = field(default_factory=dict)
    """For people: why each node that it refused could not join, and why each one that has no anchor is stored."""


def row_index(shape: Shape, over: tuple[int, ...]) -> Shape:
    """The element of a reduction's input at row `r` and column `c`."""
    parts = []
    for name, reduced in (("r", False), ("c", True)):
        sizes = tuple(size for axis, size in enumerate(shape) if (axis in over) == reduced)
        parts.append(iter(unflatten(variable(name, product(sizes)), sizes)))
    return tuple(next(parts[axis in over]) for axis in range(len(shape)))
