"""Mends what exporters and graph editors get wrong, where the meaning is plain. A sound model is left as it is."""

import heapq
import itertools
from collections import defaultdict
from collections.abc import Iterator
from typing import TypeAlias

import onnx

from hotroute.core.errors import Error
from hotroute.core.layer_rules import node_name
from hotroute.model.wiring import domain_of, nested_nodes, reads, subgraphs

_Body: TypeAlias = onnx.GraphProto | onnx.FunctionProto


def canonicalize(proto: onnx.ModelProto) -> None:
    """Sorts the nodes topologically, makes their names unique, and imports the domains that they use."""
    for owner, body in [(proto, proto.graph), *((function, function) for function in proto.functions)]:
        for each in _bodies(body):
            _sort(each)
            _rename_repeats(each)
        _import_domains(owner, body, proto)


def _bodies(body: _Body) -> Iterator[_Body]:
    """Innermost first, since sorting a body copies its nodes."""
    for node in body.node:
        for graph in subgraphs(node):
            yield from _bodies(graph)
    yield body


def _sort(body: _Body) -> None:
    """Kahn's algorithm, always taking the earliest node that is ready."""
    nodes = list(body.node)
    producer: dict[str, int] = {}
    for place, node in enumerate(nodes):
        for name in node.output:
            producer.setdefault(name, place)
    # A node that writes one of the body's own inputs is refused later, for that cause.
    for value in (*body.input, *getattr(body, "initializer", ())):
        producer.pop(getattr(value, "name", value), None)
    needs = [{producer[name] for name in reads(node) if name in producer} for node in nodes]
    if all(earlier < place for place, needed in enumerate(needs) for earlier in needed):
        return
    consumers = defaultdict(list)
    for place, needed in enumerate(needs):
        for earlier in needed:
            consumers[earlier].append(place)
    ready, order = [place for place, needed in enumerate(needs) if not needed], []
    while ready:
        order.append(place := heapq.heappop(ready))
        for later in consumers[place]:
            needs[later].remove(place)
            if not needs[later]:
                heapq.heappush(ready, later)
    if len(order) < len(nodes):
        place, seen = next(place for place, needed in enumerate(needs) if needed), set()
        while place not in seen:
            seen.add(place)
            place = min(needs[place])
        name = node_name(nodes[place].name, nodes[place].op_type, place)
        raise Error(f"Node {name!r} ({nodes[place].op_type}) depends on its own result; export the model with no cycle")
    ordered = onnx.GraphProto(node=[nodes[place] for place in order])
    del body.node[:]
    body.node.extend(ordered.node)


def _rename_repeats(body: _Body) -> None:
    """The first node keeps a name, and later ones become `name_1`, `name_2` and so on.

    An unnamed node is known by its operator and position, and is given a name only if another node has that one.
    """
    names = [node_name(node.name, node.op_type, place) for place, node in enumerate(body.node)]
    taken = set(names)
    if len(taken) == len(names):
        return
    seen: set[str] = set()
    suffixes: defaultdict[str, Iterator[int]] = defaultdict(lambda: itertools.count(1))
    for name, node in sorted(zip(names, body.node, strict=True), key=lambda pair: not pair[1].name):
        if name in seen:
            node.name = next(new for number in suffixes[name] if (new := f"{name}_{number}") not in taken)
            taken.add(node.name)
        seen.add(name)


def _import_domains(owner: onnx.ModelProto | onnx.FunctionProto, body: _Body, proto: onnx.ModelProto) -> None:
    """At the version that another part of the model states, or else at 1, the only one that vendors' domains have.

    ONNX's own operators change meaning between versions, so no version is assumed for those.
    """
    used = {domain_of(inner.domain) for node in body.node for inner in nested_nodes(node)}
    for domain in sorted(used - {domain_of(entry.domain) for entry in owner.opset_import}):
        entries = (entry for part in (proto, *proto.functions) for entry in part.opset_import)
        stated = next((entry.version for entry in entries if domain_of(entry.domain) == domain), None)
        if stated or domain not in ("", "ai.onnx.ml"):
            owner.opset_import.add(domain=domain, version=stated or 1)
