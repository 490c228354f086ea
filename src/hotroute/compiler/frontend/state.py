"""Bufferization of state: finds the inputs that can be updated in place, and the symbols that count their lengths.

A context's profiles share its state, so a tensor is in place in all of them or in none.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace

from hotroute.compiler.frontend.facts import Facts
from hotroute.compiler.ir import nodes as ir
from hotroute.compiler.ir import ops
from hotroute.compiler.ir.nodes import Graph, Node
from hotroute.compiler.ir.patterns import is_map
from hotroute.core.errors import Error
from hotroute.core.sizes import Shape, Size, Symbol, always_le, bounds, largest, round_up, symbols_in
from hotroute.core.tensors import FLOAT16, FLOAT32, TensorSpec
from hotroute.plan.program import State

_PITCH = 8
"""A capacity is a multiple of this, so that rows start on 16 bytes even if the last axis is the one that grows."""


def with_state(graphs: Sequence[Graph], pairs: Sequence[tuple[str, str]]) -> list[Graph]:
    """`graphs` have their interfaces. Each pair names an input, and the output that is its next value."""
    if not pairs:
        return list(graphs)
    profiles = [_Profile(graph, {name for name, _ in pairs}) for graph in graphs]
    for name, output in pairs:
        tensors = [_Tensor(profile, name, output) for profile in profiles]
        growing = sorted({axis for tensor in tensors for axis in tensor.changing})
        least = {axis: min(bounds(tensor.spec.shape[axis])[0] for tensor in tensors) for axis in growing}
        writes = [tensor.write(growing) for tensor in tensors]
        room = {a: max(largest(s[a]) for t in tensors for s in (t.spec.shape, t.value.shape)) for a in growing}
        for tensor, write in zip(tensors, writes, strict=True):
            shape = tensor.spec.shape
            layout = tuple(round_up(room[a], _PITCH) if a in room else size for a, size in enumerate(shape))
            initial = tuple(least[a] if a in least else tensor.profile.given(size) for a, size in enumerate(shape))
            state = State(name, output, initial, tensor.value.shape, layout if all(writes) else None)
            tensor.profile.add(state, tensor, write if all(writes) else None, growing)
    return [profile.finished(shares_weights=len(graphs) > 1) for profile in profiles]


class _Profile:
    def __init__(self, graph: Graph, kept: set[str]) -> None:
        self.graph, self.facts = graph, Facts()
        for guard in graph.guards:
            if not guard.at_least:
                self.facts.equal(guard.value, 0, guard.reason)
        self.specs, self.outputs = {spec.name: spec for spec in graph.inputs}, dict(graph.outputs)
        self._passed = symbols_in(size for spec in graph.inputs if spec.name not in kept for size in spec.sizes)
        self._state: list[State] = []
        self._in_place_outputs: set[str] = set()
        self._replaced: dict[Node, list[tuple[ir.Update, State]]] = defaultdict(list)
        """For each next value, the updates that stand for it."""
        self._seen: set[Node] = set()
        self._lengths: list[Size] = []
        self._counts: list[Size] = []
        """Sizes that decide how much work a step is, such as the batch and the number of new tokens."""

    def given(self, size: Size) -> Size:
        """`size` as the inputs that are passed decide it. If they do not, its least value."""
        wanted = self.facts.resolve(size)
        equal = (each.dim for each in self._passed if self.facts.resolve(each.dim) == wanted)
        return next(equal, wanted if set(symbols_in([wanted])) <= set(self._passed) else bounds(size)[0])

    def add(self, state: State, tensor: "_Tensor", write: Node | None, growing: Sequence[int]) -> None:
        self._state.append(state)
        for axis, sizes in enumerate(zip(tensor.spec.shape, state.next, strict=True)):
            (self._lengths if axis in growing else self._counts).extend((*sizes, *map(self.facts.resolve, sizes)))
            if axis in growing and not write:
                self._counts.append(self.facts.resolve(sizes[1] - sizes[0]))
        if isinstance(write, ir.Update):
            self._counts += write.args[1].shape
            self._replaced[tensor.value].append((write, state))
            if len(write.args) > 2:  # A fixed cache's positions may be counted from a mask that grows.
                sources = ir.ancestors(write.args[2:], self._seen.__contains__)
                self._seen.update(sources)
                self._lengths += (size for node in sources if isinstance(node, ir.Input) for size in node.shape)
        if write:
            self._in_place_outputs.add(state.output)

    def finished(self, shares_weights: bool) -> Graph:
        layouts = {state.input: state.layout for state in self._state}
        latest: dict[Node, Node] = {}
        updates: dict[str, Node] = {}

        def rule(node: Node, original: Node) -> Node:
            if isinstance(node, ir.Input):
                node = replace(node, layout=layouts.get(node.name), origins=list(node.origins))
            latest[original] = node
            for write, state in self._replaced.get(original, ()):
                updates[state.output] = self._in_place(write, state, node, original, latest)
                if write.args[1] is not original:  # its readers now read the cache
                    latest[original] = ops.cast(updates[state.output], node.dtype)
            return latest[original]

        graph = self.graph.rewrite(rule)
        kept = (name for name, _ in graph.outputs if name in updates or name not in self._in_place_outputs)
        outputs = dict(graph.outputs) | updates
        return replace(
            graph,
            outputs=tuple((name, outputs[name]) for name in kept),
            state=tuple(self._state),
            lengths=self._counted_lengths(),
            shares_weights=shares_weights,
        )

    def _in_place(self, write: ir.Update, state: State, node: Node, original: Node, latest: dict[Node, Node]) -> Node:
        spec = self.specs[state.input]
        old = ir.Input(spec.shape, spec.dtype, (), spec.name, layout=state.layout)
        _, new, *starts = write.args
        new = node if new is original else latest.get(new) or ops.concat(node.args[1:], write.axis)
        args = (old, new, *(latest[start] for start in starts))
        return replace(write, args=args, state=spec.name, layout=state.layout, origins=list(original.origins))

    def _counted_lengths(self) -> tuple[Size, ...]:
        """Those of the growing axes, and any that a guard ties to them, such as the length of a mask."""
        counts = set(symbols_in(self._counts))
        found = set(symbols_in(self._lengths)) - counts
        tied: Iterable[set[Symbol]] = [set(symbols_in([guard.value])) for guard in self.graph.guards]
        found = found.union(*(symbols for symbols in tied if symbols & found)) - counts
        return tuple(each.dim for each in sorted(found, key=repr))


class _Tensor:
    """One tensor of state in one profile."""

    def __init__(self, profile: _Profile, name: str, output: str) -> None:
        self.profile, stored = profile, profile.outputs[output]
        self.spec: TensorSpec = profile.specs[name]
        (self.value,) = stored.args
        if (stored.dtype, stored.rank) != (self.spec.dtype, len(self.spec.shape)):
            raise Error(
                f"Output {output!r} cannot be the next value of input {name!r}: it is {stored.dtype}"
                f"{list(stored.shape)}, and the input is {self.spec.dtype}{list(self.spec.shape)}"
            )
        if self.spec.values:
            raise Error(f"The values of input {name!r} decide shapes, so it cannot be state; pass it to each run")
        sizes = zip(self._resolved(self.spec.shape), self._resolved(stored.shape), strict=True)
        self.changing = [axis for axis, (before, after) in enumerate(sizes) if before != after]

    def write(self, growing: Sequence[int]) -> Node | None:
        """An update that makes the next value and destroys nothing that is still read, or the unchanged input."""
        value, shape = self.value, self.spec.shape
        if self._is_input(value):
            return value
        if isinstance(value, ir.Update) and self._is_input(value.args[0], read_only_by=value):
            extends = always_le(*self._resolved((shape[value.axis], value.shape[value.axis])))
            return replace(value, dtype=self.spec.dtype) if extends and set(growing) <= {value.axis} else None
        if len(growing) != 1:
            return None
        (axis,) = growing
        if isinstance(value, ir.Concat) and value.axis == axis and self._is_input(value.args[0]):
            new = ops.concat(value.args[1:], axis)
        elif shape[axis] == 0:
            new = value
        else:
            return None
        return ir.Update(value.shape, self.spec.dtype, (value, new), axis)

    def _is_input(self, node: Node, read_only_by: Node | None = None) -> bool:
        """Sees through the widening of `io`, and through views that only rename sizes."""
        users = self.profile.graph.users
        while not read_only_by or users[node] == [read_only_by]:
            if isinstance(node, ir.Input):
                return node.name == self.spec.name
            source = node.args[0] if node.args else node
            widens = is_map(node, "cast") and (source.dtype, node.dtype) == (FLOAT16, FLOAT32)
            renames = isinstance(node, ir.View) and node.index == ir.axes(node.shape)
            if not (widens or renames) or self._resolved(node.shape) != self._resolved(source.shape):
                break
            node, read_only_by = source, read_only_by and node
        return False

    def _resolved(self, shape: Shape) -> Shape:
        return tuple(map(self.profile.facts.resolve, shape))
