"""The entry point that FastDeploy calls in each process that loads its models."""

import functools
import sys
from collections.abc import Mapping
from types import ModuleType
from typing import Any

from fastdeploy_ops._build.stamp import check_architectures
from fastdeploy_ops._drop_in import report, settings
from fastdeploy_ops._drop_in.after_import import after_import
from fastdeploy_ops._drop_in.attention_configurations import AttentionTrials
from fastdeploy_ops._drop_in.block_swap import swapped_block_swap, why_block_swap_stays
from fastdeploy_ops._drop_in.first_use import Function, Trials, after_trial
from fastdeploy_ops._drop_in.installed import is_ours
from fastdeploy_ops._drop_in.meaning import Meaning
from fastdeploy_ops._drop_in.model_trial import ModelTrials
from fastdeploy_ops._drop_in.norm_swap import take_over_norm
from fastdeploy_ops._drop_in.plan import Plan, by_reason
from fastdeploy_ops._drop_in.samplers import take_over
from fastdeploy_ops._drop_in.shadow import shadowed
from fastdeploy_ops._drop_in.swap import swapped
from fastdeploy_ops._drop_in.upstream import (
    ATTENTION_OPS,
    BLOCK_SWAP,
    MODEL_OPS,
    NORM_MODULE,
    OPS_MODULE,
    SAMPLERS_MODULE,
)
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
        ours = {op: _swapped(meaning, plan) for op, meaning in fresh.items()} | _block_swap(plan)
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
    after_import(NORM_MODULE, functools.partial(take_over_norm, settings=chosen))


def _swapped(meaning: Meaning, plan: Plan) -> Function:
    tally, is_strict = report.tallies[meaning.op], plan.settings.is_strict
    serve = swapped(meaning, tally, is_strict)
    trials: Trials
    if meaning.op in ATTENTION_OPS and meaning.form:
        trials = AttentionTrials(meaning.form, plan.installed)
    elif meaning.op in MODEL_OPS:
        trials = ModelTrials(meaning, len(plan.installed.names(meaning.op)))
    else:
        return serve
    return after_trial(meaning.op, meaning.theirs, serve, trials, tally, is_strict)


def _block_swap(plan: Plan) -> dict[str, Function]:
    if BLOCK_SWAP not in plan.installed.ops or is_ours(getattr(plan.installed.module, BLOCK_SWAP)):
        return {}
    reason = why_block_swap_stays(plan.installed, plan.settings)
    tally = report.tallies[BLOCK_SWAP] = report.Tally(left_alone=reason)
    theirs = plan.installed.ops[BLOCK_SWAP]
    return {} if reason else {BLOCK_SWAP: swapped_block_swap(theirs, tally, plan.settings.is_strict)}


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
