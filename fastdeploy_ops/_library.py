"""Loads the compiled op library, each part on first use."""

import ctypes
import functools
import importlib.util
import threading
from importlib.machinery import ExtensionFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any

import paddle
from paddle.utils.cpp_extension import load_op_meta_info_and_register_op

from fastdeploy_ops._build.cache import CachedBuild
from fastdeploy_ops._build.environment import path_setting
from fastdeploy_ops._build.library import LIBRARY_NAME, MODULE_NAME
from fastdeploy_ops._build.parts import CORE, families, families_of_ops, with_needs
from fastdeploy_ops._build.stamp import check_stamp
from fastdeploy_ops._build.target import find_target
from fastdeploy_ops._errors import BuildError

Declaration = dict[str, Any]

# Only the first calls take the lock, so a later interrupt cannot leave it held.
_loading = threading.RLock()
_loaded_parts: set[str] = set()
_declarations: dict[str, Declaration] = {}


@functools.cache
def library() -> ModuleType:
    """Return the core, which has the entry points of the families that are loaded."""
    with _loading:
        return _load_core()


@functools.cache
def library_with(entry: str) -> ModuleType:
    """Return the core, once it has the op of this entry point."""
    if family := families_of_ops().get(entry.partition("__")[0]):
        load_parts(family)
    return library()


def load_parts(*parts: str) -> None:
    """Compile those that the cache lacks, side by side, and load them."""
    if _loaded_parts.issuperset(parts):
        return
    if _prebuilt_path():
        library()
        return
    names = with_needs(CORE, *parts)
    # Other threads can use what is loaded, for as long as the build takes.
    paths = _build().parts(names)
    core = library()
    with _loading:
        for path in paths:
            try:
                ctypes.CDLL(str(path))
            except OSError as error:
                raise BuildError(f"Cannot load {path}: {error}") from None
        _add_ops(core)
        _loaded_parts.update(names)


def share_threads_with_paddle() -> None:
    """Gives Paddle's CPU kernels and ours one pool of threads, since an idle pool spins."""
    # Importing Paddle limits it to one thread.
    paddle.base.core.set_num_threads(library().thread_limit())
    library().share_threads_with_paddle()


def declaration_of(entry: str) -> Declaration:
    if entry not in _declarations:
        library_with(entry)
    return _declarations[entry]


def entries_of(op: str) -> list[str]:
    """Return the entry point of each of an op's forms."""
    library_with(op)
    return [entry for entry, declaration in _declarations.copy().items() if declaration["name"] == op]


@functools.cache
def declarations() -> dict[str, Declaration]:
    """Return every form of every op, by the name of its entry point. Static graphs can then use them."""
    load_parts(*families())
    # Paddle takes all the process's ops each time, and warns of each that it has. So it gets ours at once.
    with _loading:
        load_op_meta_info_and_register_op(str(library_path()))
    return _declarations


@functools.cache
def library_path() -> Path:
    return _prebuilt_path() or _build().parts([CORE])[0]


@functools.cache
def _prebuilt_path() -> Path | None:
    path = path_setting("FASTDEPLOY_OPS_LIBRARY")
    if path is None:
        return None
    path = path / LIBRARY_NAME if path.is_dir() else path
    check_stamp(path)
    return path


@functools.cache
def _build() -> CachedBuild:
    return CachedBuild(find_target())


@functools.cache
def _load_core() -> ModuleType:
    path = str(library_path())
    loader = ExtensionFileLoader(MODULE_NAME, path)
    spec = importlib.util.spec_from_loader(MODULE_NAME, loader)
    assert spec is not None
    try:
        core = importlib.util.module_from_spec(spec)
        loader.exec_module(core)
    except ImportError as error:
        raise BuildError(f"Cannot load the op library {path}: {error}") from None
    _add_ops(core)
    return core


def _add_ops(core: ModuleType) -> None:
    core.add_new_ops()
    _declarations.update((form["entry"], form) for form in core.describe(len(_declarations)))
