"""The report says what has happened to FastDeploy's calls in this process."""

import atexit
import collections
import dataclasses
import json
import logging
import os
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from filelock import FileLock

from fastdeploy_ops._drop_in.settings import Mode, Settings

log = logging.getLogger("fastdeploy_ops")

_SERVING_KEYS = "form", "left_alone", "served", "passed_back", "first_refusal", "delegated", "refereed"
_SHADOW_KEYS = "calls", "mismatches", "skipped", "first_mismatch", "documented_difference", "kinds"
_SHADOW_LOG_SECONDS = 60
_FILE_SECONDS = 1


@dataclasses.dataclass(frozen=True)
class Mismatch:
    """A mismatch is one call on which shadow mode found a difference.

    Attributes:
        kind: What differs. The mismatches of one kind are detailed once.
        save: Given the number of its kind, it dumps the call and returns the path.
    """

    kind: str
    detail: str
    documented: str = ""
    save: Callable[[int], str] | None = None

    @classmethod
    def raised(cls, who: str, error: Exception, save: Callable[[int], str] | None = None) -> "Mismatch":
        return cls(f"{who} raised {type(error).__name__}", f"{who} raised {error!r}", save=save)


@dataclasses.dataclass
class Kind:
    count: int
    first: str
    documented_difference: str
    dump: str


@dataclasses.dataclass(frozen=True)
class Refereed:
    """This is a configuration that a referee has decided."""

    configuration: str
    serves: str
    case: str
    detail: str


@dataclasses.dataclass
class Tally:
    """A tally counts the calls of one op or sampler. It takes no lock, so concurrent calls can lose a few."""

    name: str
    form: str | None = None
    left_alone: str = ""
    served: int = 0
    passed_back: int = 0
    first_refusal: str = ""
    delegated: dict[str, int] = dataclasses.field(default_factory=dict)
    refereed: list[Refereed] = dataclasses.field(default_factory=list)
    calls: int = 0
    mismatches: int = 0
    skipped: int = 0
    first_mismatch: str = ""
    documented_difference: str = ""  # It is set only while every mismatch has been that one.
    kinds: dict[str, Kind] = dataclasses.field(default_factory=dict)
    counts: dict[str, int] = dataclasses.field(default_factory=dict)  # A press has these in place of calls.

    def count(self, name: str, amount: int = 1) -> None:
        self.counts[name] += amount

    def delegate(self, reason: str) -> None:
        self.delegated[reason] = self.delegated.get(reason, 0) + 1

    def pass_back(self, error: Exception) -> None:
        self.passed_back += 1
        if not self.first_refusal:
            self.first_refusal = str(error) or repr(error)
            message = "fastdeploy-ops: FastDeploy's %s serves the calls that ours refuses. The first: %r"
            log.warning(message, self.name, error)

    def leave_alone(self, reason: str) -> None:
        self.form, self.left_alone = None, reason
        log.warning("fastdeploy-ops: %s is left alone: %s.", self.name, reason)

    def count_comparison(self, mismatch: Mismatch | None) -> None:
        self.calls += 1
        if mismatch is None:
            return
        self.mismatches += 1
        if self.mismatches == 1:
            self.first_mismatch, self.documented_difference = mismatch.detail, mismatch.documented
        elif self.documented_difference != mismatch.documented:
            self.documented_difference = ""
        label = f"documented difference: {mismatch.documented}" if mismatch.documented else "not documented"
        key = f"{mismatch.kind} ({label})"
        if key not in self.kinds:
            saved = mismatch.save(len(self.kinds)) if mismatch.save else ""
            self.kinds[key] = Kind(0, mismatch.detail, mismatch.documented, saved)
            detail = f"{mismatch.detail}. The call: {saved}" if saved else mismatch.detail
            log.warning("fastdeploy-ops shadow: %s differs (%s): %s", self.name, label, detail)
        self.kinds[key].count += 1

    def summary(self) -> str:
        """Return the counts in words, or nothing if there was no call."""
        parts = []
        if self.served or self.passed_back or self.delegated:
            parts = [
                f"as {self.form or 'their own'}: {self.served} served",
                f"{self.passed_back} passed back",
            ]
            parts += [f"{count} delegated ({reason})" for reason, count in dict(self.delegated).items()]
            cases = collections.Counter(entry.case for entry in self.refereed)
            parts += [f"{count} refereed ({case})" for case, count in cases.items()]
        elif any(self.counts.values()):
            parts = [f"{count} {name.replace('_', ' ')}" for name, count in self.counts.items()]
        elif self.calls or self.skipped:
            parts = [f"{self.calls} calls", f"{self.mismatches} mismatches"]
            parts += [f"{kind.count} in {key}" for key, kind in dict(self.kinds).items()]
            if self.skipped:
                parts.append(f"{self.skipped} skipped")
        return f"{self.name} {', '.join(parts)}" if parts else ""


class Report:
    def __init__(self) -> None:
        self.mode = Mode.OFF
        self.release = ""
        self.tallies: dict[str, Tally] = {}
        self._written: dict[str, Any] = {}

    def start(self, mode: Mode, release: str, settings: Settings) -> None:
        self.mode, self.release, self.tallies = mode, release, {}
        seconds = settings.report_seconds
        if mode is Mode.SHADOW and not seconds:
            seconds = _SHADOW_LOG_SECONDS
        _repeat(self.log, seconds)
        if path := settings.report_file:
            self.write(path)  # A path that cannot be written stops the start.
            _repeat(lambda: self.write(path), _FILE_SECONDS)

    def add(self, name: str, left_alone: str = "") -> Tally:
        self.tallies[name] = Tally(name, left_alone=left_alone)
        return self.tallies[name]

    def tally_of(self, name: str) -> Tally:
        return self.tallies.get(name) or self.add(name)

    def as_dict(self, keys: tuple[str, ...]) -> dict[str, dict[str, Any]]:
        # Another thread may add a reason or a kind meanwhile, and only `dict` copies in one step.
        copies = (
            dataclasses.replace(tally, delegated=dict(tally.delegated), kinds=dict(tally.kinds))
            for tally in list(self.tallies.values())
        )
        entries = {tally.name: dataclasses.asdict(tally) for tally in copies}
        return {name: {key: entry[key] for key in keys} | entry["counts"] for name, entry in entries.items()}

    def log(self) -> None:
        summaries = (tally.summary() for _, tally in sorted(dict(self.tallies).items()))
        if text := "; ".join(filter(None, summaries)):
            log.warning("fastdeploy-ops %s: %s", "shadow" if self.mode is Mode.SHADOW else "report", text)

    def write(self, path: Path) -> None:
        """All of a server's processes share the file, in which each has an entry under its id."""
        ops = shadow_report() if self.mode is Mode.SHADOW else swap_report()
        entry = {"program": sys.argv[0], "mode": self.mode.value, "release": self.release, "ops": ops}
        if entry == self._written:
            return
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(f"{path}.lock"):
            processes = _read_processes(path) | {str(os.getpid()): entry}
            fresh = Path(f"{path}.new")
            fresh.write_text(json.dumps({"processes": processes}, indent=1) + "\n")
            fresh.replace(path)
        self._written = entry


def _read_processes(path: Path) -> dict[str, Any]:
    if not path.exists() or not (text := path.read_bytes().strip()):
        return {}
    try:
        return dict(json.loads(text)["processes"])
    except (KeyError, TypeError, ValueError):
        problem = f"expected a new file or an earlier report, got {path}, which holds something else"
        raise ValueError(f"FASTDEPLOY_OPS_REPORT_FILE: {problem}") from None


def _repeat(action: Callable[[], None], seconds: int) -> None:
    """The action runs at exit too. That alone is not enough, since workers are often killed."""

    def loop() -> None:
        while True:
            time.sleep(seconds)
            action()

    atexit.register(action)
    if seconds:
        threading.Thread(target=loop, name="fastdeploy-ops report", daemon=True).start()


report = Report()


def swap_report() -> dict[str, dict[str, Any]]:
    """Return the form and the calls so far of each FastDeploy op and sampler that this process has met."""
    return {} if report.mode is Mode.SHADOW else report.as_dict(_SERVING_KEYS)


def shadow_report() -> dict[str, dict[str, Any]]:
    """Return the calls, mismatches and skipped calls of each op and sampler shadowed in this process."""
    return {
        name: entry
        for name, entry in report.as_dict(_SHADOW_KEYS).items()
        if entry["calls"] or entry["skipped"]
    }
