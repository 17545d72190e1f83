"""Builds the library once for each set of sources, Paddle, compilers and architectures."""

import hashlib
import os
import shutil
import sys
from pathlib import Path

import paddle
from filelock import FileLock, Timeout

from fastdeploy_ops._build import flags
from fastdeploy_ops._build.library import LIBRARY_NAME, build_library
from fastdeploy_ops._build.seal import is_intact
from fastdeploy_ops._build.sources import compiled_files
from fastdeploy_ops._build.work_area import WORK_PREFIX
from fastdeploy_ops._build.stamp import expected_stamp
from fastdeploy_ops._build.target import Target
from fastdeploy_ops._errors import BuildError


def cache_root() -> Path:
    if folder := os.environ.get("FASTDEPLOY_OPS_CACHE"):
        return Path(folder).expanduser().absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "fastdeploy-ops"


def objects_folder() -> Path:
    return cache_root() / "objects"


def cached_library(target: Target) -> Path:
    """Return the library for `target`, after building it if it is missing or damaged."""
    recipe = (Path(flags.__file__).read_bytes(), flags.user_flags())
    identity = repr((expected_stamp(), target.compiler_versions(), target.architectures, recipe))
    folder = cache_root() / f"paddle-{paddle.__version__}-{hashlib.sha256(identity.encode()).hexdigest()[:16]}"
    library = folder / LIBRARY_NAME
    if is_intact(library):
        return library
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock = FileLock(folder / "lock")
        try:
            held = lock.acquire(blocking=False)
        except Timeout:
            print(f"fastdeploy-ops: waiting for another process's build in {folder}", file=sys.stderr)
            held = lock.acquire()
        with held:
            if not is_intact(library):
                _rebuild(target, library)
    except OSError as error:
        raise BuildError(
            f"Cannot build fastdeploy-ops in {folder}: {error}. Name a writable folder in FASTDEPLOY_OPS_CACHE."
        ) from error
    return library


def _rebuild(target: Target, library: Path) -> None:
    for abandoned in library.parent.glob(f"{WORK_PREFIX}*"):
        shutil.rmtree(abandoned, ignore_errors=True)
    build_library(target, compiled_files(), objects_folder(), library)
