"""Turns the sweep of a model into its report."""

import json
import os
import shlex
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from hotroute.core.errors import Error
from hotroute.model import ModelLike
from hotroute.model.sample_files import StoredSamples
from hotroute.tuning.engine.layers import profile_on_gpu
from hotroute.tuning.engine.model import TunedModel
from hotroute.tuning.engine.result import TuneResult
from hotroute.tuning.engine.summary import facts, headline
from hotroute.tuning.report import Report, write_report
from hotroute.tuning.trial import NothingPassed


@dataclass(frozen=True)
class Reporter:
    """A report that cannot be made is a warning, since the result is worth more."""

    path: str | os.PathLike[str]
    model: TunedModel
    inputs: object
    """As they were given."""
    warn: Callable[[str], None]
    constants: Mapping[str, Any]
    source: ModelLike
    """The model as it was given, before any constants."""

    def cover(self, sweep: Callable[[], TuneResult]) -> TuneResult:
        """Runs the sweep, and reports on it."""
        try:
            result = sweep()
        except NothingPassed as refusal:
            self._write(Report(Path(self._path).name, str(refusal), refusal.trials, None, gate=refusal.gate))
            raise
        self._write(self._report(result))
        return result

    def _report(self, result: TuneResult) -> Report:
        profile, warnings, summary = None, list(result.warnings), result.to_json()
        if result.device.startswith("cuda"):
            try:
                profile = profile_on_gpu(result.engine, self.model.timed, result.device)
            except (Exception, KeyboardInterrupt) as cause:  # The engine has not been saved yet.
                warnings.append(f"There is no profile of the layers. {str(cause) or 'It was interrupted.'}")
        return Report(
            title=Path(self._path).name,
            headline=headline(summary),
            trials=result.trials,
            winner=result.route,
            default=result.default_route,
            gate=(result.metric, result.threshold),
            facts=facts(summary),
            warnings=warnings,
            profile=profile,
            command=self._command(result.route),
            frontier=[(trial, self._command(trial.route)) for trial in result.frontier],
        )

    def _write(self, report: Report) -> None:
        try:
            write_report(report, self.path)
        except Error as refusal:
            self.warn(str(refusal))

    @property
    def _path(self) -> str:
        return os.fspath(self.source) if isinstance(self.source, str | os.PathLike) else "model.onnx"

    def _command(self, route: str) -> str:
        options = self.model.options
        words = ["hotroute", "build", self._path, "--device", options.device]
        words += ["--io", options.io] if options.io else []
        words += ["--strict"] if options.strict else []
        words += ["--refittable"] if options.refittable else []
        for name, value in self.constants.items():
            words += ["--constant", f"{name}={json.dumps(np.asarray(value).tolist())}"]
        for name, output in dict(options.state).items():
            words += ["--state", f"{name}={output}"]
        for profile in options.profiles:
            ranges = {name: ("x".join(map(str, shape)) for shape in shapes) for name, shapes in profile.items()}
            words += ["--profile", ",".join(f"{name}={':'.join(shapes)}" for name, shapes in ranges.items())]
        if options.inputs:
            for path in self.inputs.paths if isinstance(self.inputs, StoredSamples) else ["samples/"]:
                words += ["--inputs", str(path)]
        return shlex.join([*words, "-o", "route.plan", "--route", route])
