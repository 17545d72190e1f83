"""The library is built once for each set of sources, Paddle, compilers, flags and architectures."""

import hashlib
import shutil
import sys
from pathlib import Path

import paddle
from filelock import FileLock, Timeout

from fastdeploy_ops._build import flags
from fastdeploy_ops._build.environment import absolute_path, compiler_settings, link_settings, path_setting
from fastdeploy_ops._build.library import LIBRARY_NAME, build_library
from fastdeploy_ops._build.seal import is_intact
from fastdeploy_ops._build.sources import compiled_files
from fastdeploy_ops._build.stamp import expected_stamp
from fastdeploy_ops._build.target import Target
from fastdeploy_ops._build.work_area import WORK_PREFIX
from fastdeploy_ops._errors import BuildError


def cache_root() -> Path:
    if folder := path_setting("FASTDEPLOY_OPS_CACHE"):
        return folder
    return (path_setting("XDG_CACHE_HOME") or absolute_path("XDG_CACHE_HOME", "~/.cache")) / "fastdeploy-ops"


def objects_folder() -> Path:
    return cache_root() / "objects"


def cached_library(target: Target) -> Path:
    """Return the library for `target`, after building it if it is missing or damaged."""
    settings = compiler_settings(with_nvcc=bool(target.nvcc)) | link_settings()
    recipe = (Path(flags.__file__).read_bytes(), flags.user_flags(), settings)
    identity = repr((expected_stamp(), target, target.compiler_versions(), recipe))
    folder = (
        cache_root() / f"paddle-{paddle.__version__}-{hashlib.sha256(identity.encode()).hexdigest()[:16]}"
    )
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
            f"Cannot build fastdeploy-ops in {folder}: {error}. "
            "Name a writable folder in FASTDEPLOY_OPS_CACHE."
        ) from error
    return library


def _rebuild(target: Target, library: Path) -> None:
    for abandoned in library.parent.glob(f"{WORK_PREFIX}*"):
        shutil.rmtree(abandoned, ignore_errors=True)
    build_library(target, compiled_files(), objects_folder(), library)
