"""Writes what each stage of a build did into a folder, as text."""

import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from hotroute.compiler.codegen.tactic import Candidate
from hotroute.compiler.fusion.cluster import Cluster
from hotroute.compiler.fusion.lower import Task
from hotroute.compiler.ir import nodes as ir
from hotroute.compiler.ir.groups import Group
from hotroute.compiler.ir.nodes import Graph, Node
from hotroute.compiler.ir.printer import format_graph, format_group, format_node, node_names, quoted
from hotroute.compiler.pipeline import PASSES, Observer, Pass
from hotroute.core.errors import Error
from hotroute.core.files import make_folder, replace_atomically, require_replaceable
from hotroute.core.knobs import Route

_STAGES = "|".join(["import", *(run.__name__ for run in PASSES)])
_OWN_FILES = re.compile(rf"(program\d+-)?(\d\d-({_STAGES})\.txt|(fusion|groups)\.txt|kernel-\d+-\d+\.py)")


def clear(folder: Path) -> None:
    """Makes the folder, and removes the files of an earlier dump from it."""
    make_folder(folder, f"Cannot dump to {folder}")
    try:
        for path in [path for path in folder.iterdir() if _OWN_FILES.fullmatch(path.name)]:
            require_replaceable(path, cure="dump to another folder")
            path.unlink()
    except OSError as error:
        raise Error(f"Cannot dump to {folder}: {error.strerror}") from error


class Dump(Observer):
    """For one program. If a plan has several, `program` tells their files apart."""

    def __init__(self, folder: Path, program: int | None) -> None:
        self._folder, self._prefix = folder, "" if program is None else f"program{program}-"
        self._passes = 0

    def run_pass(self, run: Pass, graph: Graph, route: Route) -> Graph:
        if not self._passes:
            self._write("00-import.txt", format_graph(graph))
        self._passes += 1
        result = run(graph, route)
        self._write(f"{self._passes:02}-{run.__name__}.txt", format_graph(result))
        return result

    def fused(self, graph: Graph, clusters: Sequence[Cluster]) -> None:
        names = node_names(graph)
        sections = ("\n".join(_explained(number, each, graph, names)) + "\n" for number, each in enumerate(clusters))
        self._write("fusion.txt", "\n".join(sections))

    def chosen(self, tasks: Sequence[Task], choices: Mapping[Group, Candidate]) -> None:
        """Tasks with equal groups share their kernels, which are written once."""
        files: dict[Group, list[str]] = {}
        sections = []
        for number, task in enumerate(tasks):
            if task.group not in files:
                files[task.group] = []
                for place, call in enumerate(choices[task.group].calls):
                    name = call.source and self._write(f"kernel-{number}-{place}.py", call.source.text)
                    files[task.group].append(f"{call.tactic}{f', in {name}' if name else ''}")
            heading = f"task {number}  # {', '.join(map(quoted, task.origins))}".removesuffix("  # ")
            sections.append(
                f"{heading}\n{format_group(task.group)}" + "".join(f"tactic {c}\n" for c in files[task.group])
            )
        self._write("groups.txt", "\n".join(sections))

    def _write(self, name: str, text: str) -> str:
        with replace_atomically(self._folder / (self._prefix + name)) as file:
            file.write(text.encode(errors="backslashreplace"))
        return self._prefix + name


def _explained(number: int, cluster: Cluster, graph: Graph, names: Mapping[Node, str]) -> Iterator[str]:
    """A kernel's nodes, and why it stores each of its results."""
    yield f"task {number}: {cluster.kind}"
    for node in cluster.members:
        yield f"  {format_node(node, names)}"
    for node in cluster.stores:
        yield f"  stores {names[node]}"
        if node in cluster.reasons:
            yield f"    {cluster.reasons[node]}"
        for reader in () if node in cluster.reasons else _outside_readers(node, cluster, graph):
            reason = cluster.reasons.get(reader, "it also needs the result of a later kernel")
            yield f"    not fused: {format_node(reader, names)}\n      {reason}"


def _outside_readers(node: Node, cluster: Cluster, graph: Graph) -> list[Node]:
    found = []
    for user in filter(None, graph.users[node]):
        if user not in cluster.members:
            found.append(user)
        elif isinstance(user, ir.VIEWS) and user not in cluster.stores:
            found += _outside_readers(user, cluster, graph)
    return found
