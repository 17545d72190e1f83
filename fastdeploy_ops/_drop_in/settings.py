"""The environment variables that steer the swap and shadow mode."""

import difflib
import os
from dataclasses import dataclass
from pathlib import Path

from fastdeploy_ops._drop_in.upstream import BLOCK_SWAP, NORM, OPS, SAMPLERS

SWITCH = "FASTDEPLOY_OPS"
_MODES = {"": "off", "0": "off", "off": "off", "1": "swap", "on": "swap", "swap": "swap", "shadow": "shadow"}
_FLAGS = {"": False, "0": False, "off": False, "false": False, "1": True, "on": True, "true": True}


@dataclass(frozen=True)
class Settings:
    mode: str
    included: list[str]
    excluded: list[str]
    is_strict: bool
    verifies_exactly: bool
    report_seconds: int
    shadow_every: int
    dump_folder: Path | None

    @classmethod
    def read(cls) -> "Settings":
        folder = os.environ.get(f"{SWITCH}_SHADOW_DUMP")
        return cls(
            mode(),
            _names(f"{SWITCH}_INCLUDE"),
            _names(f"{SWITCH}_EXCLUDE"),
            _flag(f"{SWITCH}_STRICT"),
            _flag(f"{SWITCH}_EXACT_VERIFY"),
            _count(f"{SWITCH}_REPORT_SECONDS", 0),
            _count(f"{SWITCH}_SHADOW_EVERY", 1),
            Path(folder).expanduser() if folder else None,
        )

    def excludes(self, name: str) -> bool:
        return name in self.excluded or bool(self.included and name not in self.included)


def mode() -> str:
    given = os.environ.get(SWITCH, "")
    if (found := _MODES.get(given.strip().lower())) is None:
        raise ValueError(f"{SWITCH}: expected swap, shadow or off, got {given!r}")
    return found


def _flag(variable: str) -> bool:
    given = os.environ.get(variable, "")
    if (found := _FLAGS.get(given.strip().lower())) is None:
        raise ValueError(f"{variable}: expected 1 or 0, got {given!r}")
    return found


def _count(variable: str, least: int) -> int:
    given = os.environ.get(variable, "").strip() or str(least)
    if not given.isdecimal() or int(given) < least:
        raise ValueError(f"{variable}: expected a whole number, {least} or more, got {given!r}")
    return int(given)


def _names(variable: str) -> list[str]:
    names = [
        name.removesuffix(".forward_cuda") for name in os.environ.get(variable, "").replace(",", " ").split()
    ]
    known = [*OPS, *SAMPLERS, NORM, BLOCK_SWAP]
    for name in names:
        if name not in known:
            hint = "".join(f" Did you mean {close}?" for close in difflib.get_close_matches(name, known, 1))
            raise ValueError(
                f"{variable}: expected names of ops or samplers that we replace, got {name!r}.{hint}"
            )
    return names
