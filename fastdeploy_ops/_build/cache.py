"""Builds the library once for each set of sources, Paddle, compilers and architectures."""

import hashlib
import os
import shutil
import sys
from pathlib import Path

import paddle
from filelock import FileLock, Timeout

from fastdeploy_ops._build import recipe
from fastdeploy_ops._build.compile import WORK_PREFIX, compile_library
from fastdeploy_ops._build.stamp import expected_stamp
from fastdeploy_ops._build.target import Target
from fastdeploy_ops._errors import BuildError


def cache_root() -> Path:
    if folder := os.environ.get("FASTDEPLOY_OPS_CACHE"):
        return Path(folder).expanduser().absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "fastdeploy-ops"


def cached_library(target: Target) -> Path:
    """Return the library for `target`, after building it if it is missing or damaged."""
    flags = Path(recipe.__file__).read_bytes()
    identity = repr((expected_stamp(), target.compiler_versions(), target.architectures, flags))
    folder = cache_root() / f"paddle-{paddle.__version__}-{_digest(identity.encode())[:16]}"
    library = folder / recipe.LIBRARY_NAME
    if _is_intact(library):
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
            if not _is_intact(library):
                _rebuild(target, library)
    except OSError as error:
        raise BuildError(
            f"Cannot build fastdeploy-ops in {folder}: {error}. Name a writable folder in FASTDEPLOY_OPS_CACHE."
        ) from error
    return library


def _rebuild(target: Target, library: Path) -> None:
    for abandoned in library.parent.glob(f"{WORK_PREFIX}*"):
        shutil.rmtree(abandoned, ignore_errors=True)
    compile_library(target, library)
    library.with_suffix(".sha256").write_text(_digest(library.read_bytes()))


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def _is_intact(library: Path) -> bool:
    try:
        return library.with_suffix(".sha256").read_bytes() == _digest(library.read_bytes()).encode()
    except OSError:
        return False
