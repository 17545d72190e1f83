"""The entry point that FastDeploy calls in each process that loads its models."""

import functools
import sys
from collections.abc import Mapping
from types import ModuleType
from typing import Any

from fastdeploy_ops._build.stamp import check_architectures
from fastdeploy_ops._drop_in import report, settings
from fastdeploy_ops._drop_in.after_import import after_import
from fastdeploy_ops._drop_in.attention_swap import swapped_attention
from fastdeploy_ops._drop_in.installed import is_ours
from fastdeploy_ops._drop_in.plan import Plan, by_reason
from fastdeploy_ops._drop_in.samplers import take_over
from fastdeploy_ops._drop_in.shadow import shadowed
from fastdeploy_ops._drop_in.swap import swapped
from fastdeploy_ops._drop_in.upstream import ATTENTION_OPS, OPS_MODULE, SAMPLERS_MODULE
from fastdeploy_ops._library import library, library_path

GROUP = "fastdeploy.model_register_plugins"


def register() -> None:
    if settings.mode() == "off":
        return
    chosen = settings.Settings.read()
    # A library that cannot serve stops the start, not a request.
    check_architectures(library_path())
    library()
    plan = Plan(chosen)
    meanings = plan.chosen()
    fresh = {op: own for op, own in meanings.items() if not is_ours(getattr(plan.installed.module, op))}
    if chosen.mode == "shadow":
        ours = {op: shadowed(meaning, chosen) for op, meaning in fresh.items()}
    else:
        if not report.tallies:
            report.schedule_reports(chosen.report_seconds)
        report.tallies |= {op: report.Tally(left_alone=reason) for op, reason in plan.left().items()}
        report.tallies |= {op: report.Tally() for op in fresh}
        after_trial = functools.partial(swapped_attention, installed=plan.installed)
        ours = {
            op: (after_trial if op in ATTENTION_OPS else swapped)(
                meaning, report.tallies[op], chosen.is_strict
            )
            for op, meaning in fresh.items()
        }
    _rebind(plan.installed.ops, ours)
    # A warning, so that it shows under any logging setup.
    report.log.warning(
        "fastdeploy-ops: %s %d ops of FastDeploy %s%s. Left alone: %s.",
        "shadowing" if chosen.mode == "shadow" else "swapped",
        len(meanings),
        plan.installed.version or "(unknown version)",
        f": {', '.join(meanings)}" * bool(meanings),
        by_reason(plan.left()),
    )
    after_import(SAMPLERS_MODULE, functools.partial(take_over, plan=plan))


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
