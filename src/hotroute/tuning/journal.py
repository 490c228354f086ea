"""The journal: one JSON line that says what the sweep is of, then one for each finished trial."""

import codecs
import dataclasses
import fcntl
import hashlib
import json
import math
import os
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, Self

from hotroute.core.accuracy.gate import GATE_VERSION
from hotroute.core.errors import Error
from hotroute.core.files import protect
from hotroute.core.text import read_text
from hotroute.plan.file import Source
from hotroute.tuning.trial import Status, Trial

_FORMAT = 1
_MARK = "hotroute_journal"
_OPENING = f'{{"{_MARK}":'.encode()
_SOFTWARE = ("hotroute", "tuner_version", "device", "onnxruntime", "openvino", "triton", "nvidia-cublas")
"""Fingerprints that only say where timings were taken, and so do not matter to trials that are run again."""


@dataclasses.dataclass(frozen=True)
class Recorded:
    """What a journal holds since its sweep last started over."""

    fingerprints: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    gate: int = GATE_VERSION
    """The version of the gate that scored `trials`."""
    trials: tuple[Trial, ...] = ()
    outdated: tuple[Trial, ...] = ()
    """Those from before."""
    dropped: frozenset[str] = frozenset()
    """The routes of `trials` that passed, and then failed in a final."""


class Journal:
    """Creates the file, or resumes it if its fingerprints are these. A file that is refused is left as it was.

    With `rescores`, trials that an earlier gate scored stay in the file as `outdated`, and the sweep starts over.
    """

    def __init__(self, path: str | os.PathLike[str], fingerprints: Mapping[str, Any], rescores: bool = True) -> None:
        self._path, self._rescores = path, rescores
        try:
            self._file = open(path, "a+b", buffering=0)  # noqa: SIM115 (closed by __exit__)
        except OSError as error:
            raise Error(f"Cannot open the journal {path}: {error.strerror}") from error
        try:
            recorded = self._resume(json.loads(json.dumps(fingerprints)))
        except BaseException:
            self._file.close()
            raise
        self.trials, self.outdated, self.dropped = recorded.trials, recorded.outdated, recorded.dropped

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._file.close()

    def append(self, trial: Trial) -> None:
        """Returns once the trial is on disk."""
        self._write(_line({"kind": "trial", **trial.to_json()}))

    def drop(self, route: str) -> None:
        self._write(_line({"kind": "dropped", "route": route}))

    def _resume(self, fingerprints: dict[str, Any]) -> Recorded:
        if not Path(self._path).is_file():
            raise Error(f"The journal {self._path} is not a regular file; give the name of one")
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise Error(f"Another sweep is writing the journal {self._path}; wait for it, or name another") from None
        _read(self._path)  # Only text in UTF-8 may be cut and added to.
        self._file.seek(0)
        content = self._file.read()
        recorded = _parse(self._path, content)
        trials = (*recorded.outdated, *recorded.trials)
        restarts = not recorded.trials or (self._rescores and recorded.gate != GATE_VERSION)
        if trials and (differences := _differences(recorded.fingerprints, fingerprints, _SOFTWARE * restarts)):
            raise Error(
                f"The journal {self._path} is from a different sweep: {'; '.join(differences)}. "
                "Name a new journal; give this one as hints to have its best routes measured afresh"
            )
        kept = _whole_lines(content) if trials else b""
        self._file.truncate(len(kept))
        heading = {"gate": GATE_VERSION, "fingerprints": fingerprints}
        if not trials:
            self._write(_line({_MARK: _FORMAT, **heading}))
        elif not kept.endswith((b"\n", b"\r")):
            self._write(b"\n")
        if trials and restarts:
            self._write(_line({"kind": "restart", **heading}))
        return Recorded(fingerprints, outdated=trials) if restarts else recorded

    def _write(self, line: bytes) -> None:
        try:
            while line:
                line = line[self._file.write(line) :]
            os.fsync(self._file.fileno())
        except OSError as error:
            raise Error(f"Cannot write the journal {self._path}: {error.strerror}; make room, and resume") from error


def model_fingerprints(source: Source) -> dict[str, str]:
    """Those that say which model a sweep is of."""
    weights = hashlib.sha256()
    for chunk in source.weights:
        weights.update(chunk.data)
    return {"model": hashlib.sha256(source.graph).hexdigest()[:16], "weights": weights.hexdigest()[:16]}


def read_journal(path: str | os.PathLike[str]) -> Recorded:
    """Any journal, whatever it was of."""
    return _parse(path, _read(path).encode())


def read_trials(path: str | os.PathLike[str]) -> tuple[Trial, ...]:
    """The latest trials of any journal, whichever gate scored them."""
    recorded = read_journal(path)
    return recorded.trials or recorded.outdated


def _read(path: str | os.PathLike[str]) -> str:
    protect(path, "a journal")
    try:
        return read_text(path, f"The journal {path}")
    except OSError as error:
        raise Error(f"Cannot read the journal {path}: {error.strerror}") from error


def _line(record: Mapping[str, Any]) -> bytes:
    return json.dumps(record, allow_nan=False).encode() + b"\n"


def _whole_lines(content: bytes) -> bytes:
    """All but a last line that a kill has torn. One that lacks only its end, as an editor may leave it, is whole."""
    start = max(content.rfind(b"\n"), content.rfind(b"\r")) + 1
    return content if _record(content[start:]) else content[:start]


def _record(line: bytes) -> dict[str, Any]:
    """Empty if the line is no JSON object."""
    try:
        return record if isinstance(record := json.loads(line), dict) else {}
    except (ValueError, RecursionError):
        return {}


def _parse(path: str | os.PathLike[str], content: bytes) -> Recorded:
    content = content.removeprefix(codecs.BOM_UTF8)
    lines = [(number, line) for number, line in enumerate(_whole_lines(content).splitlines(), start=1) if line.strip()]
    if not _OPENING.startswith(content[: len(_OPENING)]) and not (lines and _MARK in _record(lines[0][1])):
        raise Error(f"{path} is not a hotroute journal; name another file")
    fingerprints, gate, trials, outdated = {}, GATE_VERSION, list[Trial](), list[Trial]()
    dropped: set[str] = set()
    for number, line in lines:
        record = _record(line)
        try:
            if (first := number == lines[0][0]) and record[_MARK] != _FORMAT:
                raise Error(f"The journal {path} has format {record[_MARK]!r}, not {_FORMAT}; upgrade hotroute")
            if first or record["kind"] == "restart":
                fingerprints, gate = dict(record["fingerprints"]), int(record.get("gate", 1))
                trials, outdated, dropped = [], outdated + trials, set()
            elif record["kind"] == "trial":
                trials.append(_trial(record))
            elif record["kind"] == "dropped":
                dropped.add(record["route"])
        except (ValueError, KeyError, TypeError, OverflowError, RecursionError) as error:
            raise Error(f"Line {number} of the journal {path} is damaged; delete that line, or name another") from error
    return Recorded(fingerprints, gate, tuple(trials), tuple(outdated), frozenset(dropped))


def _trial(record: Mapping[str, Any]) -> Trial:
    fields = {field.name: record[field.name] for field in dataclasses.fields(Trial)}
    trial = Trial(**{**fields, "status": Status(record["status"])})
    number = int | float
    kinds: dict[str, Any] = {"index": int, "config": dict, "details": dict, "seconds": number, "loss": number | None}
    kinds |= {"losses": dict, "message": str, "fingerprint": str | None, "same_as": int | None}
    kinds["value"] = number if trial.ok else number | None
    if not all(isinstance(fields[name], kind) for name, kind in kinds.items()):
        raise TypeError("a field has the wrong type")
    if not isinstance(trial.details.get("overrides", {}), dict) or not isinstance(trial.details.get("route", ""), str):
        raise TypeError("a detail has the wrong type")
    figures = [figure for figure in (trial.value, trial.loss, trial.seconds) if figure is not None]
    if not all(map(math.isfinite, [*figures, *trial.losses.values(), trial.index])):
        raise ValueError("a figure is not finite")
    json.dumps(fields, allow_nan=False)  # A later trial may write these again.
    return trial


def _differences(stored: Mapping[str, Any], wanted: Mapping[str, Any], ignored: Collection[str]) -> list[str]:
    return [
        f"{name} was {stored.get(name)!r} and is now {wanted.get(name)!r}"
        for name in {**stored, **wanted}
        if name not in ignored and stored.get(name) != wanted.get(name)
    ]
