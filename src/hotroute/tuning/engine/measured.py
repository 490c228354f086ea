"""Tells whether an engine can be built again by someone who has its model but not its samples."""

from hotroute.compiler.numerics.layer_record import LayerRecord
from hotroute.core.engine import Engine
from hotroute.core.knobs import Route
from hotroute.cpu.engine import CpuEngine
from hotroute.cpu.knobs import GRAPH_OPT
from hotroute.cpu.measurements import Measured
from hotroute.model import Model
from hotroute.runtime.engine import ProgramEngine

WITHOUT_SAMPLES = "without_samples"
"""In a trial's details: the result of `route_without_samples`."""


def route_without_samples(engine: Engine, route: Route) -> str | None:
    """The route that gives this engine with no samples. None if it rests on what was measured on them."""
    if isinstance(engine, ProgramEngine):
        layers = LayerRecord.from_json(engine.plan.settings.get("layers"))
        return None if layers.wide or layers.clips else str(route)
    if not isinstance(engine, CpuEngine) or Measured.read_from(Model.from_source(engine.plan.source)) != Measured():
        return None
    level = engine.describe().get(GRAPH_OPT.name, route[GRAPH_OPT])  # Perhaps only a sample showed a higher one wrong.
    return str(route if level == route[GRAPH_OPT] else route.set(GRAPH_OPT, level))
