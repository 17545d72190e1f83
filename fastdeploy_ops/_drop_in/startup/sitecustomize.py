"""`install()` puts this folder on PYTHONPATH, so that Python runs this file in each process that it starts.

Many such processes never import FastDeploy, so nothing is loaded until one does.
"""

import importlib.util
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType

_FOLDER = Path(__file__).parent


def _load(spec: ModuleSpec | None) -> None:
    if spec and spec.loader:
        sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


def _install() -> None:
    if "fastdeploy_ops" not in sys.modules:
        # The parent may have found the package by its working directory alone.
        _load(PathFinder.find_spec("fastdeploy_ops", [str(_FOLDER.parents[2])]))
    sys.modules["fastdeploy_ops"].install()


class _Trigger:
    def find_spec(
        self, fullname: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if fullname != "fastdeploy":
            return None
        sys.meta_path.remove(self)
        _install()
        return importlib.util.find_spec(fullname)


# This file hides any other of its name, which must still run.
_load(PathFinder.find_spec(__name__, [folder for folder in sys.path if Path(folder) != _FOLDER]))
# Paddle's launcher, which starts FastDeploy's workers, needs its hook but never imports FastDeploy.
if "paddle.distributed.launch" in sys.orig_argv:
    _install()
else:
    sys.meta_path.insert(0, _Trigger())
