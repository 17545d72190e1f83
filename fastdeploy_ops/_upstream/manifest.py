"""A manifest lists the ops that a FastDeploy release registers. scripts/extract_manifest.py writes it."""

import functools
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

RELEASES = ("2.3", "2.4", "2.5", "2.6")
MANIFESTS = Path(__file__).with_name("manifests")


@dataclass(frozen=True)
class Signature:
    """A signature says how an op is called.

    Attributes:
        parameters: Their names, in the order of an eager call.
        results: How many values an eager call returns, or None if the source does not list them.
        registered: The names in Paddle's registration, which lists tensors first. It is empty without one.
        bound: "by name" or "by position" if pybind11 exports the op too, by how it takes arguments.
        defaults: How many of the last parameters a call may leave out.
    """

    parameters: list[str]
    results: int | None
    registered: Sequence[str] = ()
    bound: str = ""
    defaults: int = 0

    @property
    def visible(self) -> list[str]:
        """These are the names that a build shows to Python."""
        if self.registered:
            return list(self.registered)
        if self.bound == "by name":
            return self.parameters
        return [f"arg{position}" for position in range(len(self.parameters))]


@functools.cache
def manifest(release: str) -> dict[str, Signature]:
    entries = json.loads((MANIFESTS / f"{release}.json").read_text())
    return {op: Signature(**entry) for op, entry in entries.items()}


def releases_with(op: str, names: list[str]) -> list[str]:
    """Return the releases in whose builds the op shows these parameter names."""
    return [
        release for release in RELEASES if op in manifest(release) and manifest(release)[op].visible == names
    ]


def closest_release(visible: Mapping[str, list[str]]) -> str:
    """Return the release that explains most of the ops, given the names that each shows."""
    matches = [release for op, names in visible.items() for release in releases_with(op, names)]
    return max(RELEASES, key=matches.count)
