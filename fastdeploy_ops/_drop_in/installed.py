"""The installed FastDeploy: its version, its own ops and their parameter names."""

import contextlib
import importlib
import inspect
import re
from collections.abc import Callable
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from fastdeploy_ops._drop_in.upstream import BLOCK_SWAP, MODEL_OPS, OPS, OPS_MODULE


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


def is_2_3(version: str | None) -> bool:
    return bool(re.fullmatch(r"2\.3(\.\d+)*(\.post\d+)?(\+.*)?", version or ""))


def is_ours(function: Any) -> bool:
    return str(getattr(function, "__module__", "")).startswith("fastdeploy_ops._")


def standing_in_for(theirs: Callable[..., Any], ours: Callable[..., Any], name: str) -> Callable[..., Any]:
    """`inspect.signature` then still gives FastDeploy's names."""
    ours.__name__ = ours.__qualname__ = name
    ours.__wrapped__ = theirs  # type: ignore[attr-defined]
    return ours


def parameter_names(function: Any) -> list[str] | None:
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):  # Missing, or compiled without names.
        return None
    if any(parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD) for parameter in parameters):
        return None
    return [parameter.name for parameter in parameters]


def _documented_names(function: Any) -> list[str]:
    """pybind11 starts a docstring with the signature."""
    signature = re.match(r"\w+\((.*)\) -> ", getattr(function, "__doc__", None) or "")
    return re.findall(r"(?:^|, )(\w+): ", signature[1]) if signature else []


class Installed:
    def __init__(self) -> None:
        self.version = fastdeploy_version()
        self.module = importlib.import_module(OPS_MODULE)
        found = {
            op: function
            for op in (*OPS, BLOCK_SWAP)
            if (function := getattr(self.module, op, None)) is not None
        }
        self.ops = {
            op: getattr(own, "__wrapped__", own) if is_ours(own) else own for op, own in found.items()
        }

    def names(self, op: str) -> list[str]:
        """Empty if they cannot be read."""
        registered = getattr(self.module, f"static_op_{op}", None)
        own = None if is_ours(self.ops.get(op)) else self.ops.get(op)  # `install` may have replaced it.
        names = parameter_names(own) or parameter_names(registered)
        # Some of the model's ops are only in the binding. Their trial makes up for the weaker check.
        return names or (_documented_names(own) if op in MODEL_OPS else [])
