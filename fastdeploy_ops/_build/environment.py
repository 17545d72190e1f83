"""This module reads a build's environment variables: paths, and whatever changes the tools' output."""

import os
from collections.abc import Iterable
from pathlib import Path

from fastdeploy_ops._errors import BuildError

# GCC or Clang reads these for every source, also when nvcc runs it.
_CXX_VARIABLES = (
    "CPATH",
    "CPLUS_INCLUDE_PATH",
    "C_INCLUDE_PATH",
    "COMPILER_PATH",
    "GCC_EXEC_PREFIX",
    "SOURCE_DATE_EPOCH",
    "CCC_OVERRIDE_OPTIONS",
)
# All but the first three are nvcc.profile's, whose values nvcc also takes from the environment.
_NVCC_VARIABLES = (
    "NVCC_PREPEND_FLAGS",
    "NVCC_APPEND_FLAGS",
    "NVCC_CCBIN",
    "INCLUDES",
    "SYSTEM_INCLUDES",
    "CUDAFE_FLAGS",
    "NVVM_FLAGS",
    "NV_NVVM_VERSION",
    "PTXAS_FLAGS",
    "OCG_FLAGS",
)
# The linker reads these, or setuptools puts them in its command.
_LINK_VARIABLES = (
    "LIBRARY_PATH",
    "LD_RUN_PATH",
    "LDEMULATION",
    "GNUTARGET",
    "LDFLAGS",
    "CFLAGS",
    "CPPFLAGS",
    "LDSHARED",
    "LDCXXSHARED",
)
_ALL_VARIABLES = (*_CXX_VARIABLES, *_NVCC_VARIABLES, *_LINK_VARIABLES)
_SEARCH_PATHS = {"CPATH", "CPLUS_INCLUDE_PATH", "C_INCLUDE_PATH", "COMPILER_PATH", "LIBRARY_PATH"}


def setting(name: str) -> str:
    """Return a variable's value. A blank one counts as unset, and gives the empty string."""
    value = os.environ.get(name, "")
    return value if value.strip() else ""


def path_setting(name: str) -> Path | None:
    value = setting(name)
    return absolute_path(name, value) if value else None


def absolute_path(name: str, path: str) -> Path:
    """Resolve the setting `name` from the current folder, since the compilers run in other ones."""
    try:
        return Path(path).expanduser().absolute()
    except RuntimeError:
        raise BuildError(f"{name}: expected a path whose ~ names a home folder, got {path!r}.") from None


def compiler_settings(with_nvcc: bool) -> dict[str, str]:
    """Return the variables that belong in an object's key. A CUDA build shares the CPU's C++ objects."""
    return _tool_settings(_CXX_VARIABLES + _NVCC_VARIABLES if with_nvcc else _CXX_VARIABLES)


def link_settings() -> dict[str, str]:
    return _tool_settings(_LINK_VARIABLES)


def _tool_settings(names: Iterable[str]) -> dict[str, str]:
    """Return those of the variables that are set, as the tools get them."""
    settings = {}
    for name in names:
        value = setting(name)
        if name in _SEARCH_PATHS:
            # `CPATH=folder:$CPATH` leaves an empty entry, which must not tie the key to the current folder.
            folders = filter(None, value.split(os.pathsep))
            value = os.pathsep.join(str(absolute_path(name, folder)) for folder in folders)
        if value:
            settings[name] = value
    return settings


def tool_environment() -> dict[str, str]:
    """Return the whole environment of a compiler or linker."""
    others = {name: value for name, value in os.environ.items() if name not in _ALL_VARIABLES}
    return others | _tool_settings(_ALL_VARIABLES)
