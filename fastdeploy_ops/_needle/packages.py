"""This module tells installed libraries from the user's code."""

import functools
import hashlib
import sys
import sysconfig
from pathlib import Path

_INSTALL_FOLDERS = {"site-packages", "dist-packages"}


def release_of(package: str) -> str | None:
    """Return a text that changes with an imported library's code, or None if the package is no library."""
    # A row's setup already has our version.
    if package == "fastdeploy_ops" or package in sys.builtin_module_names:
        return ""
    module = sys.modules.get(package)
    places = [*getattr(module, "__path__", ())] or [getattr(module, "__file__", None)]
    if package == "__main__" or not places[0]:
        return None
    if all(_INSTALL_FOLDERS.intersection(Path(str(place)).parts) for place in places):
        return _files_digest(*places)
    if package in sys.stdlib_module_names and Path(places[0]).is_relative_to(sysconfig.get_path("stdlib")):
        return ""
    return None


@functools.cache
def _files_digest(*places: str) -> str:
    """A package can be reinstalled under the same version. Its binaries are too large to read."""
    digest = hashlib.sha256()
    for place in map(Path, places):
        for file in sorted(place.rglob("*")) if place.is_dir() else [place]:
            if file.suffix == ".py":
                digest.update(file.read_bytes())
            elif file.suffix == ".so":
                digest.update(b"%d" % file.stat().st_size)
    return digest.hexdigest()
