"""Each file is built once for each set of sources, Paddle, compilers, flags and architectures."""

import contextlib
import hashlib
import shutil
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

import paddle
from filelock import FileLock, Timeout

from fastdeploy_ops._build import flags
from fastdeploy_ops._build.environment import absolute_path, compiler_settings, link_settings, path_setting
from fastdeploy_ops._build.library import LIBRARY_NAME, build_library, build_parts, file_name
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


class CachedBuild:
    """A build has a folder in the cache. A file that is missing or damaged there is built again."""

    def __init__(self, target: Target) -> None:
        settings = compiler_settings(with_nvcc=bool(target.nvcc)) | link_settings()
        recipe = (Path(flags.__file__).read_bytes(), flags.user_flags(), settings)
        identity = repr((expected_stamp(), target, target.compiler_versions(), recipe))
        key = hashlib.sha256(identity.encode()).hexdigest()[:16]
        self.target = target
        self.folder = cache_root() / f"paddle-{paddle.__version__}-{key}"

    def parts(self, names: Sequence[str]) -> list[Path]:
        """Return the parts' files. A part comes after those that it needs."""
        paths = {name: self.folder / file_name(name) for name in names}
        if not all(map(is_intact, paths.values())):
            with self._locked():
                if missing := [name for name, path in paths.items() if not is_intact(path)]:
                    build_parts(self.target, missing, objects_folder(), self.folder)
        return list(paths.values())

    def whole(self) -> Path:
        """Return one library with all the parts, for hosts that do not compile."""
        library = self.folder / "whole" / LIBRARY_NAME
        with self._locked():
            if not is_intact(library):
                build_library(self.target, compiled_files(), objects_folder(), library)
        return library

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            lock = FileLock(self.folder / "lock")
            try:
                held = lock.acquire(blocking=False)
            except Timeout:
                print(
                    f"fastdeploy-ops: waiting for another process's build in {self.folder}", file=sys.stderr
                )
                held = lock.acquire()
            with held:
                for abandoned in list(self.folder.rglob(f"{WORK_PREFIX}*")):
                    shutil.rmtree(abandoned, ignore_errors=True)
                yield
        except OSError as error:
            raise BuildError(
                f"Cannot build fastdeploy-ops in {self.folder}: {error}. "
                "Name a writable folder in FASTDEPLOY_OPS_CACHE."
            ) from error
