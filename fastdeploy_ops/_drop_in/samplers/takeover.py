"""This module finds the samplers that we know, and puts our `forward_cuda` in their classes."""

import functools
import gc
from collections.abc import Callable
from types import MethodType, ModuleType
from typing import Any

from fastdeploy_ops._drop_in.after_import import after_import
from fastdeploy_ops._drop_in.hooks import after_method
from fastdeploy_ops._drop_in.installed import is_ours
from fastdeploy_ops._drop_in.plan import Plan
from fastdeploy_ops._drop_in.report import report
from fastdeploy_ops._drop_in.samplers import masks, requests
from fastdeploy_ops._drop_in.samplers.draft import DraftReplacement
from fastdeploy_ops._drop_in.samplers.replacements import (
    CONFIG,
    PlainReplacement,
    SamplerReplacement,
)
from fastdeploy_ops._drop_in.samplers.speculative import SpeculativeReplacement
from fastdeploy_ops._drop_in.settings import Mode
from fastdeploy_ops._drop_in.wrapper import wrap
from fastdeploy_ops._upstream.modules import RUNNER_MODULE


def _keep_config(sampler: Any, *arguments: Any, **keywords: Any) -> None:
    """The samplers do not keep their `fd_config`, which says whether the runner wants their logits."""
    given = (*arguments, *keywords.values())
    vars(sampler)[CONFIG] = next((value for value in given if hasattr(value, "model_config")), None)


def _redirect_instances(takeover: SamplerReplacement, ours: Callable[..., Any]) -> None:
    """An instance that exists already holds FastDeploy's bound method as its `forward`."""
    for instance in gc.get_referrers(takeover.owner):
        is_bound = type(instance) is takeover.owner and "forward" in vars(instance)
        if is_bound and getattr(instance.forward, "__func__", None) is takeover.method:
            instance.forward = MethodType(ours, instance)
            configs = (value for value in gc.get_objects() if type(value).__name__ == "FDConfig")
            vars(instance)[CONFIG] = next(configs, None)


def takeovers(
    module: ModuleType, plan: Plan
) -> list[PlainReplacement | SpeculativeReplacement | DraftReplacement]:
    return [
        PlainReplacement(module, plan),
        SpeculativeReplacement(module, plan),
        DraftReplacement(module, plan),
    ]


def take_over(module: ModuleType, plan: Plan) -> None:
    served = []
    for takeover in takeovers(module, plan):
        if takeover.owner is None or is_ours(takeover.method):
            continue
        takeover.tally = report.add(takeover.name)
        if reason := takeover.why_left():
            takeover.tally.leave_alone(reason)
            continue
        takeover.owner.forward_cuda = ours = wrap(takeover, "forward_cuda", plan.mode, plan.settings)
        takeover.tally.form = takeover.entry
        after_method(takeover.owner, "__init__", _keep_config)
        _redirect_instances(takeover, ours)
        served.append(takeover.owner)
    if served and plan.mode is not Mode.SHADOW:
        after_import(masks.MODULE, masks.hand_masks_over)
        after_import(RUNNER_MODULE, functools.partial(requests.keep_settings, samplers=served))
