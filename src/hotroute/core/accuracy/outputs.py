"""Which of a model's outputs a gate judges."""

from collections.abc import Collection, Sequence
from fnmatch import fnmatchcase

from hotroute.core.errors import Error
from hotroute.core.feeds import unknown_name
from hotroute.core.tensors import Feed


def as_names(given: str | Sequence[str] | None) -> tuple[str, ...]:
    """`ignore_outputs` as users give it."""
    names = () if given is None else [given] if isinstance(given, str) else given
    if not isinstance(names, list | tuple) or not all(isinstance(name, str) for name in names):
        raise Error(f"ignore_outputs must be a list of names, not {given!r}")
    return tuple(names)


def ignored(patterns: Sequence[str], outputs: Sequence[str], references: Sequence[Feed] = ()) -> list[str]:
    """The outputs that these names and globs stand for."""
    found: set[str] = set()
    for pattern in patterns:
        if not (names := [pattern] if pattern in outputs else [name for name in outputs if fnmatchcase(name, pattern)]):
            raise unknown_name("output", pattern, outputs)
        found.update(names)
    if both := sorted(name for feed in references for name in found.intersection(feed)):
        raise Error(f"Output {both[0]!r} has a reference, and is also to be ignored; keep one of the two")
    if found and found == set(outputs):
        raise Error("Every output is ignored, so nothing would be checked; leave at least one")
    return sorted(found)


def unnamed(outputs: Sequence[str], references: Sequence[Feed], ignored: Collection[str]) -> list[str]:
    """Those that are not ignored, and that some sample has no reference for."""
    return [name for name in outputs if name not in ignored and any(name not in feed for feed in references)]


def only(names: Collection[str], outputs: Feed) -> Feed:
    return {name: array for name, array in outputs.items() if name in names}


def not_checked(names: Sequence[str], cause: Error) -> str:
    listed = ", ".join(map(repr, names))
    return f"Nothing checks {listed}: no reference is given, and ONNX Runtime cannot give one. {cause}"
