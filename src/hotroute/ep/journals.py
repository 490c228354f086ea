"""The route that a session takes from a journal. It has no samples, so it cannot score one itself."""

import logging
import re
from collections.abc import Callable, Mapping
from functools import cache, partial
from typing import Any

from hotroute.core.accuracy.gate import GATE_VERSION
from hotroute.core.errors import Error
from hotroute.core.options import BuildOptions
from hotroute.cpu.knobs import GRAPH_OPT
from hotroute.ep.context import is_context
from hotroute.model import Model
from hotroute.tuning.engine.measured import WITHOUT_SAMPLES
from hotroute.tuning.engine.model import TunedModel
from hotroute.tuning.journal import model_fingerprints, read_journal
from hotroute.tuning.trial import Trial, ranked

_OLD_GATE = (
    "An earlier version of the accuracy gate scored the journal %s, so the session takes its default route, '%s'. "
    "Resume that sweep to have its routes scored again"
)
_NO_FILE = (
    "The session has no ONNX file to compare with the journal %s, so it takes that journal's default route, '%s'. "
    "Give the model by its path, or the tuned route as hotroute_route"
)
_TABLE = "The journal %s scored '%s' with ranges from its samples. With the table's, nothing has checked its accuracy"
_ELSEWHERE = "was scored on another kind of device"
_NEEDS_SAMPLES = "may rest on what was measured on sample inputs, which a session does not have"
_REMEDY = "To run what the tuner chose, write an EPContext model with `hotroute tune --ep-context`"
_MEASURING = re.compile("fp16|fp8|int8")
"""A build measures samples only for these precisions, wherever its route names them."""

_log = logging.getLogger("hotroute")


def journal_route(path: str, model_path: str, device: str, has_table: bool) -> str:
    """That of the fastest trial whose engine a session can build. `model_path` is empty for a model from memory."""
    recorded, model = read_journal(path), _tunable(model_path)
    trials = recorded.trials or recorded.outdated
    is_current = recorded.gate == GATE_VERSION and bool(recorded.trials)
    if not (passed := ranked(trial for trial in trials if trial.route not in recorded.dropped)):
        raise Error(f"No trial in the journal {path} passed; tune again, or leave out hotroute_journal")
    if is_current and model:
        if any(recorded.fingerprints.get(name) != value for name, value in model_fingerprints(model.source).items()):
            raise Error(
                f"The journal {path} is of another model, or other weights, than {model_path}; tune this model, or "
                f"to take the route unchecked, give '{passed[0].route}' as hotroute_route"
            )
    elif trials[0] in passed:
        passed = [trials[0]]
        _log.warning(_NO_FILE if is_current else _OLD_GATE, path, trials[0].route)
    else:
        raise Error(f"The default route of the journal {path} failed, and no other can be vouched for; tune again")
    if has_table and device != "cpu" and passed[0].config.get("precision") == "int8":
        _log.warning(_TABLE, path, passed[0].route)
        return passed[0].route
    is_foreign = str(recorded.fingerprints.get("device")).startswith("cpu") != (device == "cpu")
    had_samples = cache(partial(_had_samples, model, recorded.fingerprints))
    doubt = f"The route '{passed[0].route}' of the journal {path} {_ELSEWHERE if is_foreign else _NEEDS_SAMPLES}"
    for trial in passed:
        if (route := _sound_route(trial, is_foreign, had_samples)) is not None:
            if trial is not passed[0]:
                _log.warning("%s, so the session takes the slower '%s'. %s", doubt, route, _REMEDY)
            return route
    raise Error(f"{doubt}, and no other can be vouched for. {_REMEDY}")


def _sound_route(trial: Trial, is_foreign: bool, had_samples: Callable[[], bool]) -> str | None:
    """None unless it is sure to give the engine that passed."""
    may_measure = bool(_MEASURING.search(trial.route))
    if is_foreign and (may_measure or "bf16" in trial.route):
        return None
    if WITHOUT_SAMPLES in trial.details:
        return route if isinstance(route := trial.details[WITHOUT_SAMPLES], str) else None
    is_doubtful = may_measure or GRAPH_OPT.name in trial.details.get("overrides", {})
    return None if is_doubtful and had_samples() else trial.route


def _had_samples(model: Model | None, fingerprints: Mapping[str, Any]) -> bool:
    """Unless the sweep's inputs are those that the tuner generates."""
    try:
        options = BuildOptions("cpu", fingerprints.get("io"), fingerprints.get("profile"))
        return model is None or TunedModel(model, options).fingerprints()["inputs"] != fingerprints.get("inputs")
    except Error:
        return True


def _tunable(model_path: str) -> Model | None:
    """None unless the file is one that could have been tuned."""
    try:
        model = Model.open(model_path) if model_path else None
    except Error:
        return None
    return model if model and not any(map(is_context, model.proto.graph.node)) else None
