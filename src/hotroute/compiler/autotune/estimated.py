"""Chooses tactics from their estimates alone, which needs no GPU."""

from collections.abc import Mapping, Sequence

from hotroute.compiler.codegen.custom import simulated
from hotroute.compiler.codegen.tactic import Candidate, Tactic
from hotroute.compiler.codegen.tactics import allowed, tactics
from hotroute.compiler.fusion.lower import Task
from hotroute.compiler.ir.groups import Custom, Group
from hotroute.compiler.ir.target import Target
from hotroute.compiler.toolchain.pool import CompileError, CompilePool
from hotroute.core.engine import Progress
from hotroute.core.errors import Error
from hotroute.core.knobs import Route
from hotroute.plugins.recipe import Recipe

_ATTEMPTS = 12
_ARCHITECTURES = (80, 86, 87, 88, 89, 90, 100, 103, 110, 120, 121)
"""CUDA 13.0's, from Ampere on. Others are still tried, since a later Triton may know them."""


def choose_by_estimate(
    tasks: Sequence[Task], target: Target, route: Route, pool: CompilePool | None, progress: Progress
) -> dict[Group, Candidate]:
    """With a `pool`, each choice is compiled, and one that does not compile or fit gives way to the next.

    Without one, the choices are for the simulator.
    """
    examples = distinct(tasks)
    ranked = {group: allowed(tactics(group, target, route), route) for group in examples}
    choices = {group: each[0].write() for group, each in ranked.items()}
    if pool is None:
        for group in examples:
            if isinstance(group, Custom) and isinstance(group.recipe, Recipe):
                choices[group] = simulated(group, group.recipe)
    else:
        for candidate in choices.values():
            submit(candidate, pool)
        for done, group in enumerate(examples, 1):
            if fault(choices[group], pool, target):
                submit_fallbacks(group, ranked[group], pool)
            progress("Compiling", done, len(examples))
        for group, task in examples.items():
            if fault(choices[group], pool, target):
                choices[group] = first_usable(task, ranked[group], pool, target)
    return choices


def distinct(tasks: Sequence[Task]) -> Mapping[Group, Task]:
    """Each distinct group, with the first task that has it."""
    examples: dict[Group, Task] = {}
    for task in tasks:
        examples.setdefault(task.group, task)
    return examples


def submit(candidate: Candidate, pool: CompilePool) -> None:
    for call in candidate.calls:
        if call.source:
            pool.submit(call.source)


def fault(candidate: Candidate, pool: CompilePool, target: Target) -> str | None:
    """Waits for the candidate's kernels, and says why they cannot run, if so."""
    try:
        shared = max((pool.submit(call.source).result().shared for call in candidate.calls if call.source), default=0)
    except CompileError as error:
        return str(error)
    return (
        f"It needs {shared} bytes of shared memory, and there are {target.shared}" if shared > target.shared else None
    )


def submit_fallbacks(group: Group, ranked: Sequence[Tactic], pool: CompilePool) -> None:
    """Starts on the next two that `first_usable` would try, so that those of several groups compile side by side."""
    for tactic in _attempts(group, ranked)[1:3]:
        submit(tactic.write(), pool)


def _attempts(group: Group, ranked: Sequence[Tactic]) -> Sequence[Tactic]:
    return ranked if isinstance(group, Custom) else ranked[:: -(-len(ranked) // _ATTEMPTS)]


def first_usable(task: Task, ranked: Sequence[Tactic], pool: CompilePool, target: Target) -> Candidate:
    faults = []
    for tactic in _attempts(task.group, ranked):
        candidate = tactic.write()
        faults.append(fault(candidate, pool, target))
        if faults[-1] is None:
            return candidate
    if isinstance(task.group, Custom) and isinstance(task.group.recipe, Recipe):
        nodes = ", ".join(task.origins)
        raise Error(f"No tactic of the plugin {task.group.recipe.plugin} can be used for {nodes}. {faults[0]}")
    remedy = 'Please report this; device="cpu" runs the model meanwhile.'
    if target.capability not in _ARCHITECTURES:
        known = ", ".join(f"sm_{capability}" for capability in _ARCHITECTURES)
        remedy = f"That is none of {known}; check the target, or upgrade Triton if the GPU is newer."
    nodes = ", ".join(task.origins) or "an output"
    raise Error(f"No kernel for {nodes} compiled for sm_{target.capability}. {remedy} {faults[0]}")
