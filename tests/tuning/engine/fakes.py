"""A compiler whose routes do as they are told, a clock that only they move, and a worker in this process."""

import ctypes
import json
import logging
import math
import os
import random
import subprocess
import sys
import time
from dataclasses import dataclass, field
from pathlib import Path
from types import MappingProxyType
from unittest import mock

import numpy as np

from hotroute.core.errors import Error
from hotroute.core.knobs import Knob, KnobSet, switch
from hotroute.tuning.driver import Driver
from hotroute.tuning.engine.accuracy import References
from hotroute.tuning.engine.request import EngineRequest
from hotroute.tuning.engine.subject import EngineSubject
from hotroute.tuning.worker import Failure, Subprocess

FAULTS = ("none", "refuse", "raise", "segfault", "hang", "memory", "nan", "shape", "wrong", "fault", "late", "poison")
KNOBS = KnobSet(
    [
        Knob("precision", "fp32", ("fp32", "tf32", "fp16"), ""),
        switch("a", True, ""),
        Knob("b", 1, (0, 1, 2), ""),
        switch("careful", False, "Only fp16 has it."),
        switch("idle", False, "Changes nothing."),
        Knob("precision.keep", 0, (0, 1, 2, 4), ""),
        switch("precision.round_residuals", False, ""),
        Knob("tactic.budget", 400, (0, 400), ""),
        Knob("fault", "none", FAULTS, ""),
    ]
)


@dataclass
class World:
    """A subject to tune. `speeds` and `errors` say what each `-knob=value` multiplies the time and the error by."""

    speeds: dict = field(default_factory=dict)
    errors: dict = field(default_factory=dict)
    noise: float = 0.0
    drift: float = 0.0
    wander: float = 0.0
    """The machine's speed takes a random step of this size at each timing."""
    luck: float = 0.0
    """Each build is faster or slower by about this much for as long as it lives."""
    throttles: dict = field(default_factory=dict)
    """What a `-knob=value` multiplies every engine's time by, once it has run for a tenth of a second."""
    heat: float = 1.0
    build_seconds: float = 1.0
    seed: int = 0
    identity: str = "one"
    random_model: bool = False
    pid_file: Path | None = None
    now: float = 0.0
    pace: float = 1.0
    poisoned: bool = False
    workers: int = 0
    built: list = field(default_factory=list)
    timings: list = field(default_factory=list)

    samples = tuple({"x": np.random.default_rng(size).standard_normal(size)} for size in (40, 64))
    timed = samples[0]
    knobs = KNOBS
    state = MappingProxyType({})

    def __post_init__(self):
        self.rng = random.Random(self.seed)

    def compiler(self):
        self.workers, self.poisoned = self.workers + 1, False
        return self

    def allows_narrow(self):
        return True

    def references(self, budget, amplified):
        answers = [{"y": feed["x"] * 2} for feed in self.samples]
        return References(answers, [{"y": answer["y"][::-1]} for answer in answers] if self.random_model else answers)

    def rebuild(self, winner, trial):
        return self.build(KNOBS.parse(trial.route), lambda *_: None)

    def fingerprints(self):
        return {"weights": self.identity}

    def save(self, engine, gate, path):
        engine.save(path)

    def space(self, base):
        narrow = {"careful": (False, True)} if base[KNOBS["precision"]] == "fp16" else {}
        return {"precision": ("fp32", "tf32", "fp16"), "a": (True, False), "b": (0, 1, 2), **narrow}

    def build(self, route, progress):
        self.now += self.build_seconds
        self.built.append(str(route))
        progress("compiling", 1, 2)
        match route[KNOBS["fault"]]:
            case "refuse":
                raise Error("no such tactic")
            case "raise":
                raise KeyError("oops")
            case "memory":
                raise MemoryError
            case "poison":
                self.poisoned = True
                raise Error("illegal address while timing a tactic")
            case "segfault":
                ctypes.string_at(0)
            case "hang":
                child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"])
                if self.pid_file:
                    self.pid_file.with_suffix(".new").write_text(f"{os.getpid()} {child.pid}")
                    self.pid_file.with_suffix(".new").rename(self.pid_file)
                ctypes.PyDLL(None).sleep(600)  # Holds the interpreter's lock, as a hang in native code may.
        return FakeEngine(self, route)


@dataclass
class Shared(World):
    """For a cluster. Builds of `-b=0` and `-b=2` meet in `folder`, and the first of `-a=off` ends its Dask worker."""

    folder: Path | None = None

    def build(self, route, progress):
        if (b := route[KNOBS["b"]]) != 1:
            (self.folder / f"b{b}").write_text(str(os.getppid()))
            while not (self.folder / f"b{2 - b}").exists():
                time.sleep(0.02)
        if not route[KNOBS["a"]] and not (self.folder / "killed").exists():
            (self.folder / "killed").touch()
            os.kill(os.getppid(), 9)
            time.sleep(600)
        return super().build(route, progress)


class FakeEngine:
    def __init__(self, world, route):
        self.world, self.route, self.serial, self.blocks = world, route, len(world.built), 0
        self.terms = [term for term in str(KNOBS.complete(route)).split() if not term.startswith("-idle")]
        self.luck = world.rng.lognormvariate(0, world.luck) if world.luck else 1
        self.fault = route[KNOBS["fault"]]
        self.overrides = {"idle": "nothing is idle"} if route[KNOBS["idle"]] else {}
        for name, reason in self.overrides.items():
            logging.getLogger("hotroute").warning("-%s is not as asked: %s.", name, reason)

    def describe(self):
        return {"route": " ".join(self.terms), "overrides": self.overrides, "fingerprint": " ".join(self.terms)}

    def context(self):
        return self

    def run(self, feed):
        self._check_device()
        error = 1e-6 * np.prod([self.world.errors.get(term, 1) for term in self.terms])
        y = feed["x"] * 2 * (1 + error)
        late = y + (self.blocks > 30)
        return {"y": {"nan": y * np.nan, "shape": y[:-1], "wrong": -y, "late": late}.get(self.fault, y)}

    def time(self, runs):
        self._check_device()
        world = self.world
        speed = math.prod([world.speeds.get(term, 1) for term in self.terms]) * (1 if self.fault == "none" else 0.1)
        world.pace *= world.rng.lognormvariate(0, world.wander) if world.wander else 1
        speed *= self.luck * world.pace * world.heat
        if runs * speed > 100:
            world.heat = math.prod(world.throttles.get(term, 1) for term in self.terms)
        milliseconds = speed * world.rng.lognormvariate(0, world.noise) * (1 + world.drift * world.now)
        world.now += runs * milliseconds / 1000
        world.timings.append(str(self.route))
        self.blocks += 1
        return milliseconds

    def save(self, path):
        Path(path).write_text(json.dumps({"route": str(self.route), "serial": self.serial, "blocks": self.blocks}))

    def _check_device(self):
        self.world.poisoned |= self.fault == "fault"
        if self.world.poisoned:
            raise Error("illegal address")


class InProcess:
    def __init__(self, factory, progress):
        self._factory, self._progress, self._held = factory, progress, None

    def call(self, method, *arguments, limit, patience):
        if self._held is None:
            with mock.patch.object(logging.getLogger("hotroute"), "addHandler"):  # This process is not a worker's own.
                self._held = self._factory(self._progress)
        try:
            return getattr(self._held, method)(*arguments)
        except Exception as error:
            raise Failure.of(error) from error

    def stop(self):
        self._held = None


def tune(world, observer=None, isolated=False, selector=None, device="fake", **arguments):
    """The result's engine is what the fake engine saved, as a dict."""
    worker, clock = (Subprocess, time.monotonic) if isolated or selector else (InProcess, lambda: world.now)
    driver = Driver(request := EngineRequest(device=device, **arguments), observer, clock)
    return driver.run(
        EngineSubject(driver, world, request, lambda path: json.loads(Path(path).read_text()), worker, selector)
    )
