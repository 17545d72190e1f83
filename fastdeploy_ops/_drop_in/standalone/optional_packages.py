"""Placeholders stand for packages that FastDeploy always imports, but needs only for some options.

Any name imports from one, and using it raises an error that names the package.
"""

import functools
import importlib
import sys
from collections.abc import Mapping, Sequence
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, NoReturn

from fastdeploy_ops._upstream.modules import OPS_MODULE

_IF_MISSING = {
    "decord": "video input needs the package decord",
    "fastsafetensors": "this loader needs the package fastsafetensors",
    "moviepy": "video input needs the package moviepy",
    "triton": "this option needs the package triton",
    f"{OPS_MODULE}.deep_gemm": "this use of block-wise fp8 needs FastDeploy's compiled extension",
}
# Triton looks for a GPU's driver as FastDeploy imports it, so it is no use here even if it is installed.
_ON_THE_CPU = {"pynvml": "it needs a GPU", "triton": "this option runs a Triton kernel, which needs a GPU"}


def _unavailable(name: str, why: str) -> type:
    """The placeholder is a class, since FastDeploy derives from some such names and annotates with others."""

    def refuse(*arguments: Any, **keywords: Any) -> NoReturn:
        raise NotImplementedError(f"FastDeploy called {name}, which is not available: {why}.")

    return type(name.rpartition(".")[2], (), {"__init__": refuse, "__class_getitem__": refuse})


def _jit(kernel: Any = None, *, why: str, **options: Any) -> Any:
    return functools.partial(_jit, why=why) if kernel is None else _unavailable(kernel.__name__, why)


class _Placeholder(ModuleType):
    why: str

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return _unavailable(f"{self.__name__}.{name}", self.why)


class _Finder(MetaPathFinder, Loader):
    def __init__(self, reasons: Mapping[str, str]) -> None:
        self._reasons = reasons

    def find_spec(
        self, fullname: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        parent = sys.modules.get(fullname.rpartition(".")[0])
        why = parent.why if isinstance(parent, _Placeholder) else self._reasons.get(fullname)
        return ModuleSpec(fullname, self, loader_state=why, is_package=True) if why else None

    def create_module(self, spec: ModuleSpec) -> ModuleType:
        module = _Placeholder(spec.name)
        module.why = spec.loader_state
        return module

    def exec_module(self, module: ModuleType) -> None:
        # FastDeploy uses these at every start, whatever its options.
        if module.__name__ == "triton":
            vars(module).update(__path__=["/nonexistent"], jit=functools.partial(_jit, why=module.why))
        elif module.__name__ == "triton.runtime.driver":
            vars(module).update(_create_driver=lambda: None)
        elif module.__name__.endswith(".deep_gemm"):
            vars(module).update(ceil_div=lambda count, size: -(-count // size))
        elif module.__name__ == "pynvml":
            calls = "nvmlInit", "nvmlShutdown", "nvmlDeviceGetHandleByIndex"
            vars(module).update(dict.fromkeys(calls, lambda *arguments: None))


class _MovedModule(MetaPathFinder, Loader):
    """FastDeploy 2.3 and 2.4 import a module that PaddleFormers has since moved."""

    _OLD, _NEW = "paddleformers.trl.llm_utils", "paddleformers.cli.utils.llm_utils"

    def find_spec(
        self, fullname: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if fullname in (self._OLD, self._OLD.rpartition(".")[0]):
            return ModuleSpec(fullname, self, is_package=True)
        return None

    def exec_module(self, module: ModuleType) -> None:
        if module.__name__ == self._OLD:
            sys.modules[self._OLD] = importlib.import_module(self._NEW)


def stand_in(on_cpu: bool) -> None:
    if on_cpu:
        sys.meta_path.insert(0, _Finder(_ON_THE_CPU))
    sys.meta_path += [_Finder(_IF_MISSING), _MovedModule()]


def is_placeholder(package: str) -> bool:
    return isinstance(importlib.import_module(package), _Placeholder)
