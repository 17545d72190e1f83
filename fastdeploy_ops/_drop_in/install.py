"""Serves our ops under FastDeploy's import path."""

import sys
from collections.abc import Sequence
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from fastdeploy_ops import _ops
from fastdeploy_ops._upstream.modules import OPS_MODULE
from fastdeploy_ops._upstream.records import RECORDS


def install() -> None:
    """Make `from fastdeploy.model_executor.ops.gpu import ...` give this package's ops.

    A real FastDeploy keeps its attention, its model's ops and all that we lack, and is not imported by this
    call. Without one, empty packages stand in for it. Names imported before the call keep their old values.
    """
    if OPS_MODULE in sys.modules:
        _add_ops(sys.modules[OPS_MODULE])
    if not any(isinstance(finder, _Finder) for finder in sys.meta_path):
        sys.meta_path.insert(0, _Finder())


def _add_ops(module: ModuleType) -> None:
    vars(module).update({name: getattr(_ops, name) for name in _ops.__all__})
    in_python = (record for record in RECORDS.values() if record.function and record.module == OPS_MODULE)
    vars(module).update({record.name: record.function for record in in_python})


class _Finder(MetaPathFinder):
    def find_spec(
        self, fullname: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if not f"{OPS_MODULE}.".startswith(f"{fullname}."):
            return None
        others = (finder.find_spec(fullname, path, target) for finder in sys.meta_path if finder is not self)
        spec = next(filter(None, others), None) or ModuleSpec(fullname, None, is_package=True)
        if fullname == OPS_MODULE:
            spec.loader = _LoaderThatAddsOps(spec.loader)
        return spec


class _LoaderThatAddsOps(Loader):
    """Adds the ops as soon as the module has run, before FastDeploy's own modules import from it."""

    def __init__(self, real: Loader | None) -> None:
        self._real = real

    def exec_module(self, module: ModuleType) -> None:
        if self._real:
            self._real.exec_module(module)
        _add_ops(module)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)
