"""This module serves our ops under FastDeploy's import path, in this process and in all that it starts."""

import os
import sys
import uuid
from collections.abc import Sequence
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType

from fastdeploy_ops import _ops
from fastdeploy_ops._drop_in import standalone
from fastdeploy_ops._drop_in.after_import import after_import
from fastdeploy_ops._drop_in.installed import fastdeploy_folder, is_checkout
from fastdeploy_ops._drop_in.replace import replace_ops
from fastdeploy_ops._host_ops.named_files import SERVER_VARIABLE
from fastdeploy_ops._upstream.modules import OPS_MODULE
from fastdeploy_ops._upstream.records import RECORDS

_STARTUP = Path(__file__).with_name("startup")
_is_installed = False


def install() -> None:
    """Make `from fastdeploy.model_executor.ops.gpu import ...` give this package's ops.

    A FastDeploy on the path runs standalone if it has no compiled extension, and else under the swap. It is
    not imported by this call, which should come before its import. Without any FastDeploy, empty packages
    stand in for it. Python processes that start from this one do the same.
    """
    global _is_installed
    if _is_installed:
        return
    _is_installed = True  # The search for FastDeploy can call this function again.
    os.environ.setdefault(SERVER_VARIABLE, uuid.uuid4().hex)
    folder = fastdeploy_folder()
    if folder is None:
        sys.meta_path.insert(0, _OpsAlone())
    else:
        standalone.prepare()
        after_import(OPS_MODULE, _serve_in)
    paths = [str(_STARTUP), *os.environ.get("PYTHONPATH", "").split(os.pathsep)]
    if folder and is_checkout(folder):
        # FastDeploy starts its workers as scripts, which would not find a checkout in the working directory.
        paths.append(str(folder.parent))
    os.environ["PYTHONPATH"] = os.pathsep.join(dict.fromkeys(filter(None, paths)))


def _serve_in(module: ModuleType) -> None:
    replace_ops(reaches_every_process=True)
    _add_other_ops(module)


def _add_other_ops(module: ModuleType) -> None:
    ours = {name: getattr(_ops, name) for name in _ops.__all__}
    ours |= {
        name: record.function
        for name, record in RECORDS.items()
        if record.function and record.module == OPS_MODULE
    }
    for name, function in ours.items():
        vars(module).setdefault(name, function)


class _OpsAlone(MetaPathFinder, Loader):
    """This finder makes the module of ops, and the packages above it that do not exist."""

    def find_spec(
        self, fullname: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if fullname == OPS_MODULE:
            return ModuleSpec(fullname, self, is_package=True)
        if not OPS_MODULE.startswith(f"{fullname}."):
            return None
        others = (finder.find_spec(fullname, path, target) for finder in sys.meta_path if finder is not self)
        return next(filter(None, others), None) or ModuleSpec(fullname, None, is_package=True)

    def exec_module(self, module: ModuleType) -> None:
        _add_other_ops(module)
