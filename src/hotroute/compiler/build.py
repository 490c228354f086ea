"""From an ONNX model and a route to an engine."""

import logging
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

from hotroute.compiler import sensitivity
from hotroute.compiler.autotune.estimated import choose_by_estimate
from hotroute.compiler.autotune.history import History
from hotroute.compiler.autotune.timed import BUDGET, TimedChoice, target_of
from hotroute.compiler.autotune.timing_cache import TimingCache, own_file
from hotroute.compiler.codegen.tactic import Candidate
from hotroute.compiler.dump import Dump, clear
from hotroute.compiler.frontend.partition import Partition
from hotroute.compiler.frontend.profiles import graphs_of, import_profiles, island_models, pipelines_of
from hotroute.compiler.fusion.lower import Task
from hotroute.compiler.ir.groups import Group
from hotroute.compiler.ir.nodes import Graph
from hotroute.compiler.ir.target import Target
from hotroute.compiler.island_times import island_times
from hotroute.compiler.knobs import KNOBS
from hotroute.compiler.link.assemble import assemble
from hotroute.compiler.link.weights import WeightTable
from hotroute.compiler.numerics.layer_record import LayerRecord
from hotroute.compiler.numerics.mix import Effect
from hotroute.compiler.numerics.planner import PrecisionPlanner
from hotroute.compiler.numerics.precision import PRECISION, PrecisionPolicy, annotated
from hotroute.compiler.overrides import overrides
from hotroute.compiler.pipeline import record_assumptions, schedule
from hotroute.compiler.refit.recipes import compiler_key, recipe
from hotroute.compiler.schedule_cache import ScheduleCache
from hotroute.compiler.space import promising
from hotroute.compiler.toolchain.kernel_cache import KernelCache, own_folder
from hotroute.compiler.toolchain.nvrtc import has_nvrtc
from hotroute.compiler.toolchain.pool import CompilePool
from hotroute.core.engine import Progress
from hotroute.core.errors import Error
from hotroute.core.knobs import KnobSet, Route
from hotroute.core.options import BuildOptions
from hotroute.core.sizes import leaves, typical
from hotroute.core.tensors import Feed
from hotroute.model import Model
from hotroute.model.ort.islands import IslandSession, open_islands, with_optimizations
from hotroute.model.profiles import Signature, signatures
from hotroute.plan.file import Plan
from hotroute.plan.kernel import KernelSource
from hotroute.plan.pipeline import Fallback, Island, Pipeline
from hotroute.plan.program import Gemm
from hotroute.runtime.engine import ProgramEngine
from hotroute.runtime.loaded import check_guards

if TYPE_CHECKING:
    from hotroute.runtime.cuda.device import CudaDevice

_SIMULATED = 90
_log = logging.getLogger("hotroute")


class GpuCompiler:
    """Builds for a GPU that is present, for one named by `target`, or for the simulator."""

    def __init__(self, model: Model, options: BuildOptions) -> None:
        self._model, self._options = model, options
        self._simulated = options.device == "sim"
        self._gpu: CudaDevice | None = None
        if self._simulated:
            self._target = Target.typical(int(options.target.removeprefix("sm_")) if options.target else _SIMULATED)
        elif options.target:
            typical_gpu = Target.typical(int(options.target.removeprefix("sm_")))
            self._target = replace(typical_gpu, has_nvrtc=has_nvrtc())
        else:
            from hotroute.runtime.cuda import device

            self._gpu = device.CudaDevice(int(options.device.removeprefix("cuda:")))
            self._target = target_of(self._gpu)
        self._planner = PrecisionPlanner(model, options, self._target, self._effects)
        self._history, self._has_built = History(), False
        self._pool: CompilePool | None = None
        self._warned: set[tuple[Fallback, ...]] = set()

    @property
    def knobs(self) -> KnobSet:
        return KNOBS

    def space(self, base: Route) -> Mapping[str, Sequence[bool | int | str]]:
        """It takes the measurements that `base` needs, which a tuner overlaps with working out its references."""
        space, policy = self._planner.space(base), PrecisionPolicy()
        with suppress(Error):  # The route's own trial will say so.
            policy = self._planner.policy(base)
        for graph in (annotated(graph, policy) for graph in graphs_of(self._profiles[0])):
            for name, values in promising(graph, base, self._target, timed=self._gpu is not None).items():
                space[name] = list(dict.fromkeys([*space.get(name, ()), *values]))
        return space

    def build(self, route: Route, progress: Progress | None = None) -> ProgramEngine:
        report = progress or (lambda *_: None)
        weights, programs, recipes = WeightTable(self._history.packer), [], []
        sources: dict[str, KernelSource] = {}
        groups: list[Group] = []
        assumptions: dict[str, list[str]] = {}
        with self._compiling() as pool:
            if pool and self._gpu and route[BUDGET]:
                pool.start()
            islands = self._islands
            policy = self._planner.policy(route)
            first_general = sum(len(graphs_of(each)) for each in self._profiles[: len(self._signatures)])
            if folder := self._options.dump:
                clear(folder)
            for number, imported in enumerate(self._graphs):
                general = number >= first_general  # It runs only unusual shapes, so it is not worth timing.
                if general or not self._partitions:
                    weights.reuse()
                dump = Dump(folder, number if len(self._graphs) > 1 else None) if folder else None
                if dump:
                    graph, tasks = schedule(annotated(imported, policy, self._options.refittable), route, dump)
                else:
                    graph, tasks = self._schedules[number].schedule(policy, route)
                choices = self._choose(graph, tasks, route.set(BUDGET, 0) if general else route, pool, report)
                if dump:
                    dump.chosen(tasks, choices)
                groups += choices
                record_assumptions(assumptions, graph, tasks)
                assembly = assemble(graph, tasks, choices, weights, route)
                programs.append(assembly.program)
                recipes.append(recipe(graph, tasks, choices, assembly, self._options.refittable))
                sources |= {call.source.key: call.source for c in choices.values() for call in c.calls if call.source}
            binaries = {key: pool.submit(source).result() for key, source in sources.items()} if pool else {}

        settings: dict[str, Any] = self._options.to_json()
        if extra := len(self._profiles) - len(self._signatures):
            settings["general"] = extra
        if record := self._planner.record(route, policy):
            settings["layers"] = record.to_json()
        if self._gpu and any(isinstance(step.call, Gemm) for program in programs for step in program.steps):
            settings["cublaslt"] = self._gpu.library_version()
        target = f"sm_{self._target.capability}"
        plan = Plan(
            "cuda", target, str(route), settings, self._model.source, tuple(programs), binaries, [weights.pack()]
        )
        facts = {"compiler": compiler_key(), **assumptions}
        plan = replace(plan, report=self._report(route, groups) | facts, recipes=tuple(recipes))
        if partitions := self._partitions:
            pipelines = tuple(with_optimizations(each, islands) for each in pipelines_of(partitions, programs))
            plan = replace(plan, programs=(), pipelines=pipelines, extras=island_models(partitions))
            self._warn_of_islands(plan)
        if self._simulated:
            from hotroute.runtime.sim.device import SimDevice

            return ProgramEngine(plan, SimDevice(), sources, "sim", islands)
        return ProgramEngine(plan, self._gpu, islands=islands)

    @contextmanager
    def _compiling(self) -> Iterator[CompilePool | None]:
        """A second build is taken for a tuner's, and from then on the workers stay, since each starts slowly."""
        if self._simulated:
            yield None
            return
        pool, self._pool = self._pool, None
        if pool is None:
            pool = CompilePool(self._target.capability, KernelCache(own_folder()))
            if not self._has_built:
                self._has_built = True
                with pool:
                    yield pool
                return
            weakref.finalize(self, pool.close)
        try:
            yield pool
            pool.settle()
        except BaseException:
            pool.close()
            raise
        self._pool = pool

    def _effects(self, route: Route, policy: PrecisionPolicy, record: LayerRecord) -> tuple[Effect, ...]:
        first = self._schedules[: len(graphs_of(self._profiles[0]))]
        tasks = [task for each in first for task in each.schedule(policy, route)[1]]
        return sensitivity.effects(self._model, self._options, route, record, tasks, _runner)

    def _report(self, route: Route, groups: Sequence[Group]) -> dict[str, Any]:
        found = overrides(route, groups, self._target, timed=self._gpu is not None)
        if cause := self._planner.why_all_are_kept(route):
            found = [each._replace(reason=cause) if each.knob is PRECISION else each for each in found]
        for knob, _, reason in found:
            _log.warning("-%s is not as asked: %s.", knob.name, reason)
        in_effect = route | Route({knob.name: value for knob, value, _ in found})
        reasons = {knob.name: reason for knob, _, reason in found}
        return {"route_in_effect": str(in_effect), "overrides": reasons} if found else {}

    @cached_property
    def _signatures(self) -> tuple[Signature, ...]:
        return signatures(self._model, self._options)

    @cached_property
    def _profiles(self) -> list[Graph] | list[Partition]:
        profiles = import_profiles(self._model, self._signatures, self._options)
        for profile in profiles:
            _check_opt_shapes(profile.outline if isinstance(profile, Partition) else profile)
        return profiles

    @cached_property
    def _graphs(self) -> list[Graph]:
        """One for each profile, or with islands one for each GPU stage of each."""
        return [graph for profile in self._profiles for graph in graphs_of(profile)]

    @cached_property
    def _schedules(self) -> list[ScheduleCache]:
        return [ScheduleCache(graph, self._options.refittable) for graph in self._graphs]

    @property
    def _partitions(self) -> list[Partition]:
        return [profile for profile in self._profiles if isinstance(profile, Partition)]

    @cached_property
    def _islands(self) -> Mapping[str, IslandSession]:
        """Opened even for a `target`, so that a node that nothing can run is refused at once."""
        islands = [stage for each in self._partitions for stage in each.stages if isinstance(stage, Island)]
        return open_islands(islands, island_models(self._partitions), self._model.source)

    def _warn_of_islands(self, plan: Plan) -> None:
        for pipeline in plan.pipelines:
            if any(island.nodes not in self._warned for island in pipeline.islands):
                for island, cost in zip(pipeline.islands, island_times(plan, pipeline), strict=True):
                    if island.nodes not in self._warned:
                        self._warned.add(island.nodes)
                        _log.warning("An island runs on the CPU. %s It takes %s.", _explained(island.nodes), cost)

    @cached_property
    def _timings(self) -> TimingCache:
        return TimingCache(self._options.timing_cache or own_file())

    def _choose(
        self, graph: Graph, tasks: Sequence[Task], route: Route, pool: CompilePool | None, progress: Progress
    ) -> dict[Group, Candidate]:
        if self._gpu and pool and route[BUDGET]:
            return TimedChoice(graph, tasks, route, self._gpu, pool, self._timings, progress, self._history).choose()
        return choose_by_estimate(tasks, self._target, route, pool, progress)


def _runner(model: Model, options: BuildOptions, route: Route) -> Callable[[Feed], Feed]:
    """Without a GPU, NumPy evaluates a single graph far sooner than the simulator runs its kernels."""
    compiler = GpuCompiler(model, replace(options, device="sim") if options.target else options)
    graphs = compiler._graphs
    if compiler._gpu or compiler._partitions or any(x.sizes != x.shape for graph in graphs for x in graph.inputs):
        return compiler.build(route).run
    policy = compiler._planner.policy(route)
    return partial(sensitivity.evaluated, [each.schedule(policy, route)[0] for each in compiler._schedules])


def _check_opt_shapes(profile: Graph | Pipeline) -> None:
    """Kernels are timed at the opt shapes, so the model must work there."""
    symbols = (leaf for spec in profile.inputs for size in spec.sizes for leaf in leaves(size))
    try:
        check_guards(profile.guards, {leaf.name: typical(leaf.dim) for leaf in symbols})
    except Error as error:
        raise Error(f"{error}. These are the opt shapes; give a profile whose opt shapes suit the model") from None


def _explained(nodes: Sequence[Fallback]) -> str:
    by_reason: dict[str, list[Fallback]] = {}
    for node in nodes:
        by_reason.setdefault(node.reason, []).append(node)
    return " ".join(
        f"Node {first.name!r} ({first.op_type}){f' and {len(rest)} more' if rest else ''}: {reason}."
        for reason, (first, *rest) in by_reason.items()
    )
