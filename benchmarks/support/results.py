"""This module stores a run's raw results, with what they were measured on."""

import argparse
import json
import os
import re
import subprocess
from dataclasses import asdict, dataclass, field
from datetime import datetime, timezone
from pathlib import Path

RESULTS = Path(__file__).resolve().parents[1] / "results"
FORMAT_VERSION = 1
# Case, then series, then column. A column is a batch size unless it has a name.
Figures = dict[str, dict[str, dict[str, float]]]


@dataclass
class Run:
    """Times are in microseconds. `note` says how the run departs from the documented method."""

    device: str
    software: str
    commit: str
    time: str
    l2: str
    note: str = ""
    figures: Figures = field(default_factory=dict)

    @classmethod
    def start(cls, device: str, software: str, options: argparse.Namespace) -> "Run":
        describe = "git", "-C", str(RESULTS), "describe", "--always", "--dirty"
        commit = options.commit or subprocess.check_output(describe, text=True).strip()
        now = datetime.now(timezone.utc).isoformat(timespec="seconds")
        return cls(device, software, commit, now, "warm" if options.warm else "cold")

    @classmethod
    def load(cls, path: Path) -> "Run":
        stored = json.loads(path.read_bytes())
        if (version := stored.pop("format", None)) != FORMAT_VERSION:
            raise ValueError(f"{path}: expected results of format {FORMAT_VERSION}, got {version}")
        return cls(**stored)

    def add(self, case: str, series: str, column: object, value: float) -> None:
        self.figures.setdefault(case, {}).setdefault(series, {})[str(column)] = round(value, 2)

    def save(self, path: Path) -> None:
        """Each case has one line."""
        fields = {"format": FORMAT_VERSION} | asdict(self)
        del fields["figures"]
        cases = (f"  {json.dumps(case)}: {json.dumps(figures)}" for case, figures in self.figures.items())
        lines = [f" {json.dumps(name)}: {json.dumps(value)}," for name, value in fields.items()]
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("\n".join(["{", *lines, ' "figures": {', ",\n".join(cases), " }", "}", ""]))


def cpu_name() -> str:
    models = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return ", ".join([f"CPU, {len(os.sched_getaffinity(0))} cores", *models[:1]])


def run_parser(name: str, description: str | None) -> argparse.ArgumentParser:
    """Return a parser with the options of every benchmark. `name` is the benchmark's module."""
    parser = argparse.ArgumentParser(prog=f"python -m {name}", description=description)
    output = Path("benchmark-results", f"{name.removeprefix('benchmarks').strip('.') or 'ops'}.json")
    parser.add_argument("--output", type=Path, default=output, help="for the results (default: %(default)s)")
    parser.add_argument("--warm", action="store_true", help="reuse even the inputs that a server has cold")
    parser.add_argument("--commit", help="of the code, for a copy without its git history")
    return parser
