"""This part of `doctor` says what would happen in FastDeploy."""

import importlib
import os
from collections.abc import Iterator
from importlib import metadata

import paddle

from fastdeploy_ops._drop_in import plugin, standalone
from fastdeploy_ops._drop_in.after_import import after_import
from fastdeploy_ops._drop_in.installed import fastdeploy_folder, fastdeploy_version
from fastdeploy_ops._drop_in.plan import Plan, by_reason
from fastdeploy_ops._drop_in.replace import replace_ops
from fastdeploy_ops._drop_in.samplers.takeover import takeovers
from fastdeploy_ops._drop_in.settings import SWITCH, Mode, Settings
from fastdeploy_ops._upstream.modules import (
    EXTENSION_MODULE,
    MODELS_MODULE,
    OPS_MODULE,
    SAMPLERS,
    SAMPLERS_MODULE,
)

Lines = Iterator[tuple[str, str]]
# Without these, little of a step would be ours.
_ESSENTIAL = "append_attention", "moe_expert_dispatch", "moe_expert_ffn", "moe_expert_reduce", *SAMPLERS
_TITLES = {Mode.SWAP: "Would swap", Mode.SHADOW: "Would shadow", Mode.STANDALONE: "Would serve"}
_RUN = "python -m fastdeploy_ops run"


def fastdeploy_lines() -> Lines:
    settings = Settings.read()
    folder = fastdeploy_folder()
    yield "FastDeploy", f"{fastdeploy_version() or 'a checkout'} in {folder}" if folder else "not installed"
    yield "Switch", f"{settings.mode.value}. {SWITCH} can be swap, shadow or off."
    if folder is None:
        if settings.mode is not Mode.OFF:
            raise ValueError(f"{SWITCH} is set, but FastDeploy is not installed. Install it, or unset that.")
        return
    plan = _plan()
    yield "Release", plan.installed.describe()
    problems = []
    if plan.mode is Mode.STANDALONE:
        yield "Extension", f"missing, so FastDeploy works only standalone, under `{_RUN}`"
        if settings.mode is not Mode.OFF:
            problems.append(
                f"{SWITCH} is set, but FastDeploy's compiled extension, {EXTENSION_MODULE}, is "
                f"missing or does not load. Build it, or unset {SWITCH} and start the server with `{_RUN}`."
            )
    else:
        yield "Extension", "loaded"
        problem = _plugin_problem(plan.installed.release)
        yield "Plugin", problem or "will load"
        if problem and settings.mode is not Mode.OFF:
            problems.append(problem)
    left = plan.left() | _samplers_left(plan)
    forms = [meaning.form.entry for meaning in plan.chosen().values() if meaning.form]
    samplers = [name for name in SAMPLERS if name not in left]
    yield _TITLES[plan.mode], f"{len(forms)} ops: {', '.join(forms) or 'none'}"
    yield "Samplers", ", ".join(samplers) or "none"
    yield "Left alone", by_reason(left)
    absent = {name: "not in this build" for name in _ESSENTIAL if name not in (*plan.meanings, *SAMPLERS)}
    lost = {name: reason for name, reason in (left | absent).items() if name in _ESSENTIAL}
    if unwanted := {name: reason for name, reason in lost.items() if not settings.excludes(name)}:
        problems.append(
            f"These would be left alone: {by_reason(unwanted)}. Use one of the releases in docs/coverage.md, "
            f"or accept that by naming them in {SWITCH}_EXCLUDE."
        )
    elif not forms and not samplers:
        problems.append("Nothing would be replaced. Exclude less.")
    if problems:
        raise ValueError("\nProblem: ".join(problems))


def _plan() -> Plan:
    """Do in this process what the plugin and the first calls would."""
    standalone.prepare()
    after_import(OPS_MODULE, lambda module: replace_ops(reaches_every_process=False))
    try:
        plan = replace_ops(reaches_every_process=False)
        importlib.import_module(MODELS_MODULE)
    except ImportError as error:
        raise ValueError(
            f"FastDeploy cannot be imported: {error}. The extra `fastdeploy` has what it needs."
        ) from None
    for meaning in plan.meanings.values():
        meaning.settle_on(paddle.CUDAPlace(0) if standalone.has_gpu() else paddle.CPUPlace())
    return plan


def _samplers_left(plan: Plan) -> dict[str, str]:
    try:
        module = importlib.import_module(SAMPLERS_MODULE)
    except ImportError as error:
        return dict.fromkeys(SAMPLERS, f"cannot be imported: {error}")
    return {takeover.name: reason for takeover in takeovers(module, plan) if (reason := takeover.why_left())}


def _plugin_problem(release: str) -> str:
    names = [
        point.name for point in metadata.entry_points(group=plugin.GROUP) if point.module == plugin.__name__
    ]
    listed = os.environ.get("FD_PLUGINS")
    if not names:
        return "FastDeploy cannot find our entry point. Install this package with pip, beside FastDeploy."
    if listed is None and release != "2.3":
        return f"This FastDeploy loads only the plugins in FD_PLUGINS. Add: export FD_PLUGINS={names[0]}"
    if listed is not None and names[0] not in listed.split(","):
        wanted = ",".join(dict.fromkeys([*listed.replace(",", " ").split(), names[0]]))
        return f"FD_PLUGINS leaves this package out. Add {names[0]} to it: export FD_PLUGINS={wanted}"
    return ""
