"""Which ops to replace, from the environment and FastDeploy's version."""

import contextlib
import difflib
import importlib
import os
import re
from dataclasses import dataclass
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

from fastdeploy_ops._drop_in.upstream import OPS
from fastdeploy_ops._forms import explicit_version

SWITCH = "FASTDEPLOY_OPS"
_MODES = {"": "off", "0": "off", "off": "off", "1": "swap", "on": "swap", "swap": "swap", "shadow": "shadow"}
_UNCONFIRMED = "meaning not confirmed"


@dataclass(frozen=True)
class Plan:
    version: str | None
    chosen: list[str]
    left: dict[str, str]  # With the reason for each.

    def left_alone(self) -> str:
        reasons = dict.fromkeys(self.left.values())
        if len(self.left) == len(OPS) and len(reasons) == 1:
            return f"all ({next(iter(reasons))})"
        groups = (
            f"{', '.join(name for name, own in self.left.items() if own == why)} ({why})" for why in reasons
        )
        return "; ".join(groups) or "none"


def mode() -> str:
    given = os.environ.get(SWITCH, "")
    if (found := _MODES.get(given.strip().lower())) is None:
        raise ValueError(f"{SWITCH}: expected swap, shadow or off, got {given!r}")
    return found


def has_fastdeploy() -> bool:
    """PyPI's `fastdeploy` is another project, without a model executor."""
    spec = find_spec("fastdeploy")
    return bool(spec) and any(
        Path(folder, "model_executor").is_dir()
        for folder in getattr(spec, "submodule_search_locations", None) or ()
    )


def fastdeploy_version() -> str | None:
    names = ["fastdeploy-gpu"]
    if has_fastdeploy():
        names.append("fastdeploy")
    for name in names:
        with contextlib.suppress(metadata.PackageNotFoundError):
            return metadata.version(name)
    version = (
        getattr(importlib.import_module("fastdeploy"), "__version__", None) if has_fastdeploy() else None
    )
    return version if isinstance(version, str) else None


def plan_for(version: str | None, shadow: bool = False) -> Plan:
    included = _names(f"{SWITCH}_INCLUDE")
    excluded = _names(f"{SWITCH}_EXCLUDE")
    left = {}
    for name, known in OPS.items():
        if name in excluded or (included and name not in included):
            left[name] = "excluded"
        elif not is_confirmed(name, version, explicit_version()):
            left[name] = _UNCONFIRMED
        elif shadow and known.uncompared:
            left[name] = known.uncompared
    return Plan(version, [name for name in OPS if name not in left], left)


def is_confirmed(name: str, version: str | None, vouched: str | None = None) -> bool:
    """`vouched` is the user's word for which meaning this FastDeploy has."""
    if vouched:
        return not (vouched == "later" and OPS[name].unsupported_later)
    if re.fullmatch(r"2\.3(\.\d+)*(\.post\d+)?(\+.*)?", version or ""):
        return True
    return bool(re.match(r"2\.[45](?!\d)", version or "")) and not OPS[name].changed_later


def _names(variable: str) -> list[str]:
    names = os.environ.get(variable, "").replace(",", " ").split()
    for name in names:
        if name not in OPS:
            hint = "".join(f" Did you mean {close}?" for close in difflib.get_close_matches(name, OPS, 1))
            raise ValueError(
                f"{variable}: expected names of FastDeploy's ops that we replace, got {name!r}.{hint}"
            )
    return names
