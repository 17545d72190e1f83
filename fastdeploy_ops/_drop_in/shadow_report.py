"""What shadow mode has found in this process."""

import atexit
import dataclasses
import threading
import time
from collections.abc import Callable
from typing import Any

from fastdeploy_ops._drop_in.comparison import Mismatch
from fastdeploy_ops._drop_in.report import log

_REPORT_SECONDS = 60


@dataclasses.dataclass
class Kind:
    count: int
    first: str
    documented_difference: str
    dump: str


@dataclasses.dataclass
class Tally:
    calls: int = 0
    mismatches: int = 0
    skipped: int = 0
    first_mismatch: str = ""
    documented_difference: str = ""  # Set only while every mismatch has been that one.
    kinds: dict[str, Kind] = dataclasses.field(default_factory=dict)


def _label(documented: str) -> str:
    return f"documented difference: {documented}" if documented else "not documented"


class Findings:
    def __init__(self) -> None:
        self.tallies: dict[str, Tally] = {}
        self.lock = threading.Lock()
        self._logged = time.monotonic()

    def tally(self, name: str) -> Tally:
        if not self.tallies:
            atexit.register(self.log)
        return self.tallies.setdefault(name, Tally())

    def is_due(self, name: str, every: int) -> bool:
        with self.lock:
            tally = self.tally(name)
            return (tally.calls + tally.skipped) % every == 0

    def skip(self, name: str) -> None:
        with self.lock:
            self.tally(name).skipped += 1

    def count(self, name: str, mismatch: Mismatch | None, dump: Callable[[int], str] | None = None) -> None:
        """`dump` saves the call, given the number of its kind."""
        with self.lock:
            tally = self.tally(name)
            tally.calls += 1
            if mismatch:
                self._add(name, tally, mismatch, dump)
        # Workers are often killed, and then log nothing at exit.
        if time.monotonic() - self._logged > _REPORT_SECONDS:
            self.log()

    @staticmethod
    def _add(name: str, tally: Tally, mismatch: Mismatch, dump: Callable[[int], str] | None) -> None:
        tally.mismatches += 1
        tally.first_mismatch = tally.first_mismatch or mismatch.detail
        if tally.mismatches == 1 or tally.documented_difference != mismatch.documented:
            tally.documented_difference = mismatch.documented if tally.mismatches == 1 else ""
        key = f"{mismatch.kind} ({_label(mismatch.documented)})"
        if key not in tally.kinds:
            saved = dump(len(tally.kinds)) if dump else ""
            tally.kinds[key] = Kind(0, mismatch.detail, mismatch.documented, saved)
            detail = mismatch.detail + f". The call: {saved}" * bool(saved)
            log.warning(
                "fastdeploy-ops shadow: %s differs (%s): %s", name, _label(mismatch.documented), detail
            )
        tally.kinds[key].count += 1

    def log(self) -> None:
        with self.lock:
            self._logged = time.monotonic()
            parts = [
                f"{name} {own.calls} calls, {own.mismatches} mismatches"
                + "".join(f", {kind.count} in {key}" for key, kind in own.kinds.items())
                + f", {own.skipped} skipped" * bool(own.skipped)
                for name, own in sorted(self.tallies.items())
            ]
        log.warning("fastdeploy-ops shadow: %s", "; ".join(parts))


findings = Findings()


def shadow_report() -> dict[str, dict[str, Any]]:
    """For each op and sampler that this process has shadowed: its calls, mismatches and skipped calls."""
    with findings.lock:
        return {name: dataclasses.asdict(tally) for name, tally in findings.tallies.items()}
