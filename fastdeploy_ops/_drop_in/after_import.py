"""This module runs a function once a module has been imported, even one that is half imported now."""

import sys
from collections.abc import Callable, Sequence
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

Callback = Callable[[ModuleType], object]


def after_import(name: str, callback: Callback) -> None:
    """An import that fails calls nothing. If the call fails, so does that import, and every later one."""
    if (module := sys.modules.get(name)) is None:
        sys.meta_path.insert(0, _Watcher(name, callback))
    elif module.__spec__ and getattr(module.__spec__, "_initializing", False):
        _watch(module.__spec__, callback)
    else:
        callback(module)


def _watch(spec: ModuleSpec, callback: Callback) -> None:
    # The import system has no hook for the end of an import under way, but it then clears this attribute.
    # The base is the spec's present class, so that several callbacks can wait for one module.
    class Watched(type(spec)):  # type: ignore[misc]
        def __setattr__(self, attribute: str, value: Any) -> None:
            super().__setattr__(attribute, value)
            if attribute == "_initializing" and not value and self.name in sys.modules:
                _call_or_fail_import(self.name, callback)

    spec.__class__ = Watched


def _call_or_fail_import(name: str, callback: Callback) -> None:
    try:
        callback(sys.modules[name])
    except Exception as error:
        # FastDeploy ignores the errors of some imports. It would then use the module without our changes.
        sys.modules.pop(name, None)
        sys.meta_path.insert(0, _FailedImport(name, error))
        raise


class _FailedImport(MetaPathFinder):
    def __init__(self, name: str, error: Exception) -> None:
        self._name = name
        self._error = error

    def find_spec(self, fullname: str, path: Sequence[str] | None, target: ModuleType | None = None) -> None:
        if fullname == self._name:
            raise self._error


class _Watcher(MetaPathFinder):
    def __init__(self, name: str, callback: Callback) -> None:
        self._name = name
        self._callback = callback

    def find_spec(
        self, fullname: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if fullname != self._name:
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        spec = next(filter(None, (finder.find_spec(fullname, path, target) for finder in later)), None)
        if spec:
            _watch(spec, self._finish)
        return spec

    def _finish(self, module: ModuleType) -> None:
        if self in sys.meta_path:
            sys.meta_path.remove(self)
            self._callback(module)
