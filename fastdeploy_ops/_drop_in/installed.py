"""This module finds the FastDeploy on the path: its release, and its extension's ops and parameters."""

import contextlib
import importlib
import inspect
import re
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from fastdeploy_ops._forms import explicit_release
from fastdeploy_ops._upstream.extraction import extract_manifest
from fastdeploy_ops._upstream.form import Function
from fastdeploy_ops._upstream.manifest import RELEASES, Signature, closest_release, manifest
from fastdeploy_ops._upstream.modules import OPS_MODULE
from fastdeploy_ops._upstream.records import RECORDS


def fastdeploy_folder() -> Path | None:
    """PyPI's `fastdeploy` is another project, without a model executor."""
    folders = getattr(find_spec("fastdeploy"), "submodule_search_locations", None) or ()
    return next(
        (Path(folder).absolute() for folder in folders if Path(folder, "model_executor").is_dir()), None
    )


def is_checkout(folder: Path) -> bool:
    return (folder.parent / "custom_ops/gpu_ops").is_dir()


def fastdeploy_version() -> str | None:
    """A wheel has one, and a checkout that was never built has none."""
    for name in ("fastdeploy-gpu", "fastdeploy"):
        with contextlib.suppress(metadata.PackageNotFoundError):
            return metadata.version(name)
    return None


def is_ours(function: Any) -> bool:
    return str(getattr(function, "__module__", "")).startswith("fastdeploy_ops._")


def parameter_names(function: Any) -> list[str] | None:
    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):  # It is missing, or compiled without names.
        return None
    if any(parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD) for parameter in parameters):
        return None
    return [parameter.name for parameter in parameters]


def _documented_names(function: Any) -> list[str]:
    """pybind11 starts a docstring with the signature."""
    signature = re.match(r"\w+\((.*)\) -> ", getattr(function, "__doc__", None) or "")
    return re.findall(r"(?:^|, )(\w+): ", signature[1]) if signature else []


def _signatures_without_extension() -> dict[str, Signature]:
    """A checkout has the extension's sources, which say more than a version does."""
    folder = fastdeploy_folder()
    if folder and is_checkout(folder):
        return {op: Signature(**entry) for op, entry in extract_manifest(folder.parent).items()}
    version = fastdeploy_version()
    release = explicit_release() or ".".join((version or "").split(".")[:2])
    if release not in RELEASES:
        raise ValueError(
            f"FastDeploy in {folder}: expected a checkout with its custom_ops folder, or one of the releases "
            f"{', '.join(RELEASES)}, got version {version}. FASTDEPLOY_OPS_UPSTREAM_VERSION can name one."
        )
    return manifest(release)


class Installed:
    """This class reads FastDeploy's module of ops, before any is replaced.

    Attributes:
        ops: The extension's function for each op that has a record. It is empty without an extension.
        names: The parameter names of each op that the extension has or, if there is none, would have.
        release: The release whose manifest is closest, unless the user names one.
        is_release_known: Each op with a record fits that release, or the user vouches for it.
    """

    def __init__(self) -> None:
        self.module = importlib.import_module(OPS_MODULE)
        found = {op: getattr(self.module, op, None) for op in RECORDS if RECORDS[op].module == OPS_MODULE}
        self.ops: dict[str, Function] = {op: function for op, function in found.items() if function}
        if self.ops:
            self.names = {op: self._names_in_extension(op) for op in self.ops}
        else:
            self.names = {op: signature.visible for op, signature in _signatures_without_extension().items()}
        recorded = {op: names for op, names in self.names.items() if op in RECORDS}
        self.release = closest_release(recorded)
        expected = manifest(self.release)
        self.is_release_known = all(
            op in expected and expected[op].visible == recorded[op] for op in recorded
        )
        if not self.is_release_known and (vouched := explicit_release()):
            self.release, self.is_release_known = vouched, True

    def _names_in_extension(self, op: str) -> list[str]:
        registered = getattr(self.module, f"static_op_{op}", None)
        return parameter_names(self.ops[op]) or parameter_names(registered) or _documented_names(self.ops[op])

    def describe(self) -> str:
        return self.release if self.is_release_known else f"of no known release, closest to {self.release}"
