"""The model being tuned, with its samples and the answers that they should get."""

import hashlib
import inspect
import os
import platform
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from hotroute import __version__
from hotroute.backends import open_compiler
from hotroute.core.accuracy.gate import Gate, completed
from hotroute.core.accuracy.outputs import ignored, not_checked, only, unnamed
from hotroute.core.engine import Compiler, Engine
from hotroute.core.errors import Error
from hotroute.core.feeds import unknown_name
from hotroute.core.knobs import TUNER_VERSION
from hotroute.core.options import BuildOptions
from hotroute.core.packages import installed_version
from hotroute.core.tensors import FLOAT16, Feed
from hotroute.model import Model
from hotroute.model.ort import Inputs, reference
from hotroute.model.ort.cores import usable_threads
from hotroute.model.profiles import Signature, limits, signatures
from hotroute.model.samples import generate
from hotroute.model.tables import Tables
from hotroute.plan.file import write_plan
from hotroute.plugins import registry
from hotroute.plugins.nodes import all_wanted
from hotroute.plugins.registry import Key
from hotroute.runtime.deferred import plan_of
from hotroute.tuning.engine.accuracy import References
from hotroute.tuning.engine.probes import Prober, Run
from hotroute.tuning.journal import model_fingerprints
from hotroute.tuning.trial import Trial

_REPEATING_SHARE, _PROBING_SHARE = 0.02, 0.1
"""Of the budget: for seeing whether the model is random, and for the references at the ends of its profiles."""
_LEAST_SECONDS, _MOST_SECONDS = 4.0, 30.0
_NOT_PROBED = (
    "ONNX Runtime does not give the references that were supplied, so accuracy is checked on the samples alone; "
    "include the least and the greatest shapes among them"
)


@dataclass(frozen=True)
class TunedModel:
    """It is sent to the worker before anything in it is opened, so that a path travels in place of the weights."""

    source: str | os.PathLike[str] | Model
    options: BuildOptions
    given_references: tuple[Feed, ...] = ()
    libraries: Mapping[Key, str | None] = field(default_factory=registry.libraries)
    """Where the plugins of the process that made it come from."""
    ignore_outputs: Sequence[str] = ()

    @cached_property
    def samples(self) -> Sequence[Feed]:
        """In the engine's own types, so that the reference sees inputs rounded the same way."""
        model, options = self.model, self.options
        feeds = options.inputs or [generate(model, specs) for specs in signatures(model, options)]
        inputs = Inputs(model, options.profiles, FLOAT16 if options.io == "fp16" else None)
        checked = []
        for number, feed in enumerate(feeds):
            try:
                checked.append(inputs.check(feed))
            except Error as refusal:
                raise Error(f"{refusal} (sample {number})" if len(feeds) > 1 else str(refusal)) from None
        return checked

    @cached_property
    def timed(self) -> Feed:
        """The sample nearest to the first profile's opt shapes; with no profile, the one of median size."""
        by_size = sorted(self.samples, key=lambda feed: sum(array.size for array in feed.values()))
        if not self.options.profiles:
            return by_size[len(by_size) // 2]
        wanted = {name: np.log1p(shapes[1]) for name, shapes in self.options.profiles[0].items()}
        return min(by_size, key=lambda feed: sum(abs(np.log1p(feed[n].shape) - wanted[n]).sum() for n in wanted))

    @property
    def state(self) -> Mapping[str, str]:
        return dict(self.options.state)

    def compiler(self) -> Compiler:
        return open_compiler(self.model, self.options)

    def allows_narrow(self) -> bool:
        """Made-up inputs cannot vouch for 8 bits, unless those are the model's own Q/DQ nodes on a GPU."""
        quantized = any(node.op_type == "DequantizeLinear" for node in self.model.proto.graph.node)
        return bool(self.options.inputs) or (quantized and self.options.device != "cpu")

    def references(self, budget: float, amplified: bool) -> References:
        samples, given = self.samples, self.given_references
        largest = max(range(len(samples)), key=lambda number: sum(array.size for array in samples[number].values()))
        outputs = [declared.name for declared in self.model.outputs]
        for name in (name for feed in given for name in feed if name not in outputs):
            raise unknown_name("output", name, outputs)
        if not (names := unnamed(outputs, given or [{}], self._ignored)):
            return self._with_probes(References(given, given), None, largest, budget, amplified)
        try:
            run = reference(self.model)
            runs = [Run.of(run, feed) for feed in samples]
        except Error as cause:
            if not given:
                raise
            return References(given, given, warnings=[not_checked(names, cause), _NOT_PROBED])
        again, left = [each.outputs for each in runs], _allowance(_REPEATING_SHARE * budget)
        for number in range(0, len(runs), 2):
            if (left := left - runs[number].seconds) >= 0:
                again[number] = run(samples[number])
        answers, again = [only(names, each.outputs) for each in runs], [only(names, each) for each in again]
        references = References(given, completed(given, again), others=answers) if given else References(answers, again)
        return self._with_probes(references, (run, runs[largest]), largest, budget, amplified)

    def rebuild(self, winner: Engine, trial: Trial) -> Engine:
        plan = plan_of(winner)
        options = replace(self.options, gate=plan.settings["gate"] if trial.ok else None)
        compiler = open_compiler(Model.from_source(plan.source), options)
        return compiler.build(compiler.knobs.parse(trial.route))

    def fingerprints(self) -> dict[str, Any]:
        options = self.options.to_json()
        return {
            **model_fingerprints(self.model.source),
            "inputs": _digest(self.samples),
            "references": _digest(self.given_references) if self.given_references else None,
            **{name: options[name] for name in ("io", "profile", "strict")},
            **({"bounds": str(options["bounds"])} if self.options.bounds else {}),
            **({"values": str(options["values"])} if self.options.values else {}),
            **({"state": str(options["state"])} if self.options.state else {}),
            **({"ignored": self._ignored} if self._ignored else {}),
            **({"refittable": True} if self.options.refittable else {}),
            **({"plugins": digests} if (digests := _plugin_digests(self.model)) else {}),
            "hotroute": __version__,
            "tuner_version": TUNER_VERSION,
            **environment(self.options.device),
        }

    def save(self, engine: Engine, gate: Mapping[str, Any], path: str) -> None:
        plan, gate = plan_of(engine), {**gate, **({"ignored": self._ignored} if self._ignored else {})}
        write_plan(replace(plan, settings={**plan.settings, "gate": gate}), path)

    @cached_property
    def _ignored(self) -> list[str]:
        return ignored(self.ignore_outputs, [declared.name for declared in self.model.outputs], self.given_references)

    def _with_probes(
        self,
        references: References,
        known: tuple[Callable[[Feed], Feed], Run] | None,
        sample: int,
        budget: float,
        amplified: bool,
    ) -> References:
        """Probes are made from one sample. `known` is ONNX Runtime and its run of that one, if there has been any."""
        profiles, amplified = self._accepted(), amplified and bool(self.options.inputs)
        feed, expected = self.samples[sample], references.outputs[sample]
        if not amplified and all(spec.shape == feed[spec.name].shape for specs in profiles for spec in specs):
            return references
        try:
            run, base = known or (fresh := reference(self.model), Run.of(fresh, feed))
            # The user's references may be of another model, or be labels.
            agrees = not self.given_references or Gate([expected]).judge([base.outputs]).passed
        except Error:
            agrees = False
        if not agrees:
            return replace(references, warnings=[_NOT_PROBED])
        judged = completed(references.outputs, references.others)[sample]
        names = [name for name in judged if isinstance(base.outputs[name], np.ndarray)]
        if not names:
            return references

        base = replace(base, outputs=only(names, base.outputs))
        prober = Prober(lambda feed: only(names, run(feed)), base, self.samples)
        seconds, longest = _allowance(_PROBING_SHARE * budget) / len(profiles), Tables(self.model).longest_sequence()
        ends = {probe.description: probe for specs in profiles for probe in prober.ends(specs, longest, seconds)}
        probes = [*ends.values(), *(prober.amplified() if amplified else ())]
        return replace(references, probes=probes, warnings=prober.warnings)

    def _accepted(self) -> Sequence[Signature]:
        """The shapes that an engine takes. On the CPU, that is any size for an axis that no profile covers."""
        if self.options.device != "cpu":
            return signatures(self.model, self.options, warn=False)
        ranks = {name: array.ndim for name, array in self.samples[0].items()}
        return [limits(self.model, profile, ranks) for profile in self.options.profiles or [{}]]

    @cached_property
    def model(self) -> Model:
        model = self._opened()
        absent = [key for key in all_wanted(model.proto) if key in self.libraries and key not in registry.libraries()]
        for key in (key for key in absent if not registry.find(key)):
            if (library := self.libraries[key]) is None:
                raise Error(
                    f"The tuner's worker process cannot import the plugin {key}; define it at the top level of a "
                    "module or a file of its own, not in the running script"
                )
            registry.load_library(library)
        return self._opened() if absent else model

    def _opened(self) -> Model:
        return self.source if isinstance(self.source, Model) else Model.open(self.source)


def environment(device: str) -> dict[str, str | None]:
    """The hardware and the libraries that a timing on this machine depends on."""
    libraries = ("onnxruntime", "openvino") if device == "cpu" else ("onnxruntime", "triton", "nvidia-cublas")
    return {"device": _hardware(device), **{name: installed_version(name) for name in libraries}}


def _allowance(seconds: float) -> float:
    return min(max(seconds, _LEAST_SECONDS), _MOST_SECONDS)


def _plugin_digests(model: Model) -> dict[str, str]:
    """Of the file that defines each plugin, so that a journal's trials do not outlive an edit."""
    digests = {}
    for definition in filter(None, map(registry.find, all_wanted(model.proto))):
        with suppress(OSError, TypeError):
            text = Path(inspect.getfile(definition.cls)).read_bytes()
            digests[str(definition.key)] = hashlib.sha256(text).hexdigest()[:16]
    return digests


def _digest(feeds: Sequence[Feed]) -> str:
    digest = hashlib.sha256()
    for feed in feeds:
        for name in sorted(feed):
            array = np.asarray(feed[name])
            digest.update(repr((name, array.dtype.name, array.shape)).encode())
            digest.update(repr(array.tolist()).encode() if array.dtype.hasobject else array.tobytes())
    return digest.hexdigest()[:16]


def _hardware(device: str) -> str:
    """Two GPUs of one kind are the same device."""
    if device.startswith("cuda"):
        from hotroute.runtime.cuda.probe import gpus

        gpu = gpus()[int(device.removeprefix("cuda:"))]
        return f"{gpu.name}, {gpu.multiprocessors} multiprocessors, driver {gpu.driver_version}"
    processor = platform.machine()
    with suppress(OSError):
        if match := re.search(r"^model name\s*: (.*)", Path("/proc/cpuinfo").read_text(), re.MULTILINE):
            processor = match[1]
    return f"{device} on {processor}, {usable_threads()} threads"
