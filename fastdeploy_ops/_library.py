"""Loads the compiled op library, on first use."""

import functools
import importlib.util
import os
import threading
from importlib.machinery import ExtensionFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any

import paddle
from paddle.utils.cpp_extension import load_op_meta_info_and_register_op

from fastdeploy_ops._build.cache import cached_library
from fastdeploy_ops._build.library import LIBRARY_NAME, MODULE_NAME
from fastdeploy_ops._build.stamp import check_stamp
from fastdeploy_ops._build.target import find_target
from fastdeploy_ops._errors import BuildError

_loading = threading.Lock()


@functools.cache
def library() -> ModuleType:
    """Only the first calls take the lock, so a later interrupt cannot leave it held."""
    with _loading:  # Paddle refuses to register an op twice.
        return _load()


def share_threads_with_paddle() -> None:
    """Gives Paddle's CPU kernels and ours one pool of threads, since an idle pool spins."""
    # Importing Paddle limits it to one thread.
    paddle.base.core.set_num_threads(library().thread_limit())
    library().share_threads_with_paddle()


@functools.cache
def declarations() -> dict[str, dict[str, Any]]:
    """Every form of every op, by the name of its entry point."""
    return {declaration["entry"]: declaration for declaration in library().describe()}


@functools.cache
def library_path() -> Path:
    if prebuilt := os.environ.get("FASTDEPLOY_OPS_LIBRARY"):
        path = Path(prebuilt).expanduser().absolute()
        path = path / LIBRARY_NAME if path.is_dir() else path
        check_stamp(path)
        return path
    return cached_library(find_target())


@functools.cache
def _load() -> ModuleType:
    path = str(library_path())
    loader = ExtensionFileLoader(MODULE_NAME, path)
    spec = importlib.util.spec_from_loader(MODULE_NAME, loader)
    assert spec is not None
    try:
        module = importlib.util.module_from_spec(spec)
        loader.exec_module(module)
    except ImportError as error:
        raise BuildError(f"Cannot load the op library {path}: {error}") from None
    load_op_meta_info_and_register_op(path)
    return module
