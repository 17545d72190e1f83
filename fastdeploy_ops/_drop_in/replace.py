"""This module carries out a plan: it puts our functions wherever FastDeploy's modules look for theirs."""

import functools
import importlib
import sys
from collections.abc import Mapping
from types import ModuleType
from typing import TYPE_CHECKING, Any, NoReturn

from fastdeploy_ops._drop_in.after_import import after_import
from fastdeploy_ops._drop_in.installed import is_ours
from fastdeploy_ops._drop_in.meaning import Meaning
from fastdeploy_ops._drop_in.model import attention
from fastdeploy_ops._drop_in.model.flash_attention import take_over_flash_attention
from fastdeploy_ops._drop_in.model.takeover import take_over_models
from fastdeploy_ops._drop_in.op_replacement import OpReplacement
from fastdeploy_ops._drop_in.plan import Plan, by_reason
from fastdeploy_ops._drop_in.prebuild import load_formats_with_model, load_server_families
from fastdeploy_ops._drop_in.report import log, report
from fastdeploy_ops._drop_in.samplers.takeover import take_over
from fastdeploy_ops._drop_in.settings import Mode, Settings
from fastdeploy_ops._drop_in.wrapper import wrap
from fastdeploy_ops._upstream.form import Function
from fastdeploy_ops._upstream.modules import EXTENSION_MODULE, OPS_MODULE, RUNNER_MODULE, SAMPLERS_MODULE
from fastdeploy_ops._upstream.record import OpRecord
from fastdeploy_ops._upstream.records import RECORDS
from fastdeploy_ops._upstream.records.attention.dummy_runs import excuse_dummy_runs

if TYPE_CHECKING:
    from fastdeploy_ops._drop_in.pressing.takeover import Pressing

_PLAN = "_fastdeploy_ops_plan"
_VERBS = {Mode.SWAP: "swapped", Mode.SHADOW: "shadowing", Mode.STANDALONE: "serving, standalone,"}


def current_plan() -> Plan | None:
    return getattr(sys.modules.get(OPS_MODULE), _PLAN, None)


def plan_after_import() -> Plan | None:
    """Under `install()` this import makes the plan."""
    importlib.import_module(OPS_MODULE)
    return current_plan()


def is_standalone() -> bool:
    plan = plan_after_import()
    return plan is not None and plan.mode is Mode.STANDALONE


def replace_ops(reaches_every_process: bool) -> Plan:
    """A second call changes nothing."""
    settings = Settings.read()
    # A library that cannot serve stops the start, not a request.
    load_server_families()
    if plan := plan_after_import():
        return plan
    plan = Plan(settings, reaches_every_process)
    installed, left = plan.installed, plan.left()
    report.start(plan.mode, installed.describe(), settings)
    for op, reason in left.items():
        report.add(op, left_alone=reason)
    pressing = _pressing(plan) if settings.press else None
    ours = {op: _wrapped(meaning, plan, pressing) for op, meaning in plan.chosen().items()}
    if plan.mode is Mode.STANDALONE:
        missing = {op: _missing(op, left.get(op, "")) for op in installed.names if op not in ours}
        extension = sys.modules[EXTENSION_MODULE] = ModuleType(EXTENSION_MODULE)
        for module in (extension, installed.module):
            vars(module).update(ours | missing)
    else:
        _rebind(installed.ops, ours)
    setattr(installed.module, _PLAN, plan)
    # It is a warning, so that it shows under any logging setup.
    log.warning(
        "fastdeploy-ops: %s %d ops of FastDeploy %s. Left alone: %s.",
        _VERBS[plan.mode],
        len(ours),
        installed.describe(),
        by_reason(left),
    )
    after_import(SAMPLERS_MODULE, functools.partial(take_over, plan=plan))
    after_import(RUNNER_MODULE, excuse_dummy_runs)
    after_import(RUNNER_MODULE, load_formats_with_model)
    take_over_models(plan)
    take_over_flash_attention(plan)
    if pressing:
        pressing.take_over()
    for record in RECORDS.values():
        if record.module != OPS_MODULE:
            after_import(record.module, functools.partial(_replace_import, record=record, plan=plan))
    return plan


def _pressing(plan: Plan) -> "Pressing":
    """Only a server with a press pays for importing the presses."""
    from fastdeploy_ops._drop_in.pressing.takeover import Pressing

    return Pressing(plan)


def _wrapped(meaning: Meaning, plan: Plan, pressing: "Pressing | None" = None) -> Function:
    name = meaning.record.name
    kind = attention.AttentionReplacement if name == attention.OP else OpReplacement
    replacement = kind(meaning, plan, report.add(name))
    return wrap(pressing.adapted(replacement) if pressing else replacement, name, plan.mode, plan.settings)


def _missing(op: str, reason: str) -> Function:
    """FastDeploy imports many ops that it never calls, so each name must exist."""

    def missing(*arguments: Any, **keywords: Any) -> NoReturn:
        why = f"ours does not fit it: {reason}" if reason else "fastdeploy-ops has no such op"
        raise NotImplementedError(
            f"{op}: FastDeploy runs standalone, without its compiled extension, and {why}. Turn off the "
            "option that needs this op, or build the extension."
        )

    missing.__name__ = missing.__qualname__ = op
    return missing


def _replace_import(module: ModuleType, record: OpRecord, plan: Plan) -> None:
    """Replace a function that the module has imported. A layer keeps the one that it was built with."""
    theirs = getattr(module, record.name, None)
    if theirs is None or is_ours(theirs):
        return
    if plan.settings.excludes(record.name):
        report.add(record.name, left_alone="excluded")
        return
    form = record.form("")
    setattr(module, record.name, _wrapped(Meaning(record, theirs, form.parameters, form), plan))


def _rebind(theirs: Mapping[str, Any], ours: Mapping[str, Any]) -> None:
    """Rebinding goes by identity, which finds aliases too. The extension's modules and ops stay."""
    by_identity = {id(theirs[name]): function for name, function in ours.items()}
    for path, module in list(sys.modules.items()):
        is_fastdeploys = path.split(".")[0] == "fastdeploy" and isinstance(module, ModuleType)
        if not is_fastdeploys or path.startswith(f"{OPS_MODULE}."):
            continue
        for name, value in list(vars(module).items()):
            if id(value) not in by_identity or name.startswith("static_op_"):
                continue
            # Two ops can be one function, so an op's own name decides first.
            if theirs.get(name) is value:
                setattr(module, name, ours.get(name, value))
            else:
                setattr(module, name, by_identity[id(value)])
