"""The entry point that FastDeploy calls in each process that loads its models."""

import importlib
import logging
import sys
from collections.abc import Mapping
from types import ModuleType
from typing import Any

from fastdeploy_ops import _ops
from fastdeploy_ops._build.stamp import check_architectures
from fastdeploy_ops._drop_in import plan
from fastdeploy_ops._drop_in.shadow import is_shadow, shadowed
from fastdeploy_ops._drop_in.upstream import OPS, OPS_MODULE
from fastdeploy_ops._library import library, library_path

GROUP = "fastdeploy.model_register_plugins"
_log = logging.getLogger("fastdeploy_ops")


def register() -> None:
    if (mode := plan.mode()) == "off":
        return
    chosen = plan.plan_for(plan.fastdeploy_version(), shadow=mode == "shadow")
    module = importlib.import_module(OPS_MODULE)
    theirs = {name: function for name in OPS if (function := getattr(module, name, None)) is not None}
    names = [name for name in chosen.chosen if name in theirs]
    if names:  # A library that cannot serve then stops the start, not a request.
        check_architectures(library_path())
        library()
    fresh = [
        name for name in names if theirs[name] is not getattr(_ops, name) and not is_shadow(theirs[name])
    ]
    _rebind(
        theirs,
        {name: shadowed(name, theirs[name]) if mode == "shadow" else getattr(_ops, name) for name in fresh},
    )
    left = {name: why for name, why in chosen.left.items() if name in theirs or not names}
    # A warning, so that it shows under any logging setup.
    _log.warning(
        "fastdeploy-ops: %s %d ops of FastDeploy %s%s. Left alone: %s.",
        "shadowing" if mode == "shadow" else "swapped",
        len(names),
        chosen.version or "(unknown version)",
        f": {', '.join(names)}" * bool(names),
        plan.Plan(chosen.version, names, left).left_alone(),
    )


def _rebind(theirs: Mapping[str, Any], ours: Mapping[str, Any]) -> None:
    """By identity, which finds aliases too. The extension's own modules and its registered ops stay."""
    by_identity = {id(theirs[name]): function for name, function in ours.items()}
    for path, module in list(sys.modules.items()):
        if (
            path.split(".")[0] != "fastdeploy"
            or path.startswith(f"{OPS_MODULE}.")
            or not isinstance(module, ModuleType)
        ):
            continue
        for name, value in list(vars(module).items()):
            if id(value) in by_identity and not name.startswith("static_op_"):
                # Two ops can be one function, so an op's own name decides first.
                is_own_name = theirs.get(name) is value
                setattr(module, name, ours.get(name, value) if is_own_name else by_identity[id(value)])
