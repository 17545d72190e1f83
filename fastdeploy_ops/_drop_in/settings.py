"""These environment variables steer the swap, shadow mode and standalone serving."""

import enum
import os
from dataclasses import dataclass
from pathlib import Path

from fastdeploy_ops._checks import suggestion
from fastdeploy_ops._upstream.modules import MODEL_PARTS, SAMPLERS
from fastdeploy_ops._upstream.records import RECORDS


class Mode(enum.Enum):
    OFF = "off"
    SWAP = "swap"
    SHADOW = "shadow"
    STANDALONE = "standalone"  # The switch cannot choose it: it follows from a missing extension.


SWITCH = "FASTDEPLOY_OPS"
PRESS = f"{SWITCH}_PRESS"
_MODES = {"": "off", "0": "off", "off": "off", "1": "swap", "on": "swap", "swap": "swap", "shadow": "shadow"}
_FLAGS = {"": False, "0": False, "off": False, "false": False, "1": True, "on": True, "true": True}


@dataclass(frozen=True)
class Settings:
    mode: Mode
    included: list[str]
    excluded: list[str]
    is_strict: bool
    verifies_exactly: bool | None  # None leaves the choice to the sampler.
    report_seconds: int
    report_file: Path | None
    shadow_every: int
    dump_folder: Path | None
    press: str
    press_min_tokens: int

    @classmethod
    def read(cls) -> "Settings":
        return cls(
            switch(),
            _names(f"{SWITCH}_INCLUDE"),
            _names(f"{SWITCH}_EXCLUDE"),
            _flag(f"{SWITCH}_STRICT"),
            _flag(f"{SWITCH}_EXACT_VERIFY") if os.environ.get(f"{SWITCH}_EXACT_VERIFY") else None,
            _count(f"{SWITCH}_REPORT_SECONDS", 0),
            _path(f"{SWITCH}_REPORT_FILE"),
            _count(f"{SWITCH}_SHADOW_EVERY", 1),
            _path(f"{SWITCH}_SHADOW_DUMP"),
            press_text(),
            _count(f"{PRESS}_MIN_TOKENS", 0, default=256),
        )

    def excludes(self, name: str) -> bool:
        return name in self.excluded or bool(self.included and name not in self.included)


def switch() -> Mode:
    given = os.environ.get(SWITCH, "")
    if (found := _MODES.get(given.strip().lower())) is None:
        raise ValueError(f"{SWITCH}: expected swap, shadow or off, got {given!r}")
    return Mode(found)


def press_text() -> str:
    return os.environ.get(PRESS, "").strip()


def _path(variable: str) -> Path | None:
    given = os.environ.get(variable)
    return Path(given).expanduser().absolute() if given else None


def _flag(variable: str) -> bool:
    given = os.environ.get(variable, "")
    if (found := _FLAGS.get(given.strip().lower())) is None:
        raise ValueError(f"{variable}: expected 1 or 0, got {given!r}")
    return found


def _count(variable: str, least: int, default: int = 0) -> int:
    given = os.environ.get(variable, "").strip() or str(max(least, default))
    if not given.isdecimal() or int(given) < least:
        raise ValueError(f"{variable}: expected a whole number, {least} or more, got {given!r}")
    return int(given)


def _names(variable: str) -> list[str]:
    names = [
        name.removesuffix(".forward_cuda") for name in os.environ.get(variable, "").replace(",", " ").split()
    ]
    known = [*RECORDS, *SAMPLERS, *MODEL_PARTS]
    for name in names:
        if name not in known:
            hint = suggestion(name, known)
            raise ValueError(
                f"{variable}: expected names of ops or samplers that we replace, got {name!r}{hint}"
            )
    return names
