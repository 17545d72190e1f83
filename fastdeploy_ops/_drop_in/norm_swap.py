"""Our `rms_norm` in the place of Paddle's `fused_rms_norm`, which FastDeploy's norm layers import."""

import math
from collections.abc import Hashable, Sequence
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
from paddle import Tensor

from fastdeploy_ops._checks import refuse
from fastdeploy_ops._dispatch import op
from fastdeploy_ops._drop_in.comparison import Mismatch, Outcome, differences, tensor_like
from fastdeploy_ops._drop_in.first_use import Function, after_trial, as_text, tried
from fastdeploy_ops._drop_in.installed import is_ours, standing_in_for
from fastdeploy_ops._drop_in.report import Tally, log, tallies
from fastdeploy_ops._drop_in.settings import Settings
from fastdeploy_ops._drop_in.shadow import compare
from fastdeploy_ops._drop_in.shadow_report import findings
from fastdeploy_ops._drop_in.swap import passing_back
from fastdeploy_ops._drop_in.upstream import NORM
from fastdeploy_ops._ops import rms_norm

_TOKENS = 37


class _Call(NamedTuple):
    x: Tensor
    norm_weight: Tensor
    norm_bias: Tensor | None
    epsilon: float
    begin_norm_axis: int
    bias: Tensor | None = None
    residual: Tensor | None = None
    quant_scale: float = -1
    quant_round_type: int = 0
    quant_max_bound: float = 0
    quant_min_bound: float = 0


def _ours(*arguments: Any, **keywords: Any) -> tuple[Tensor, Tensor | None]:
    call = _Call(*arguments, **keywords)
    x, residual, shape = call.x, call.residual, call.x.shape
    if call.norm_bias is not None or call.bias is not None:
        refuse(NORM, "norm_bias" if call.bias is None else "bias", "None", "a tensor")
    if call.quant_scale > 0:
        refuse(NORM, "quant_scale", "0 or less", call.quant_scale)
    if residual is not None and residual.shape != shape:
        refuse(NORM, "residual", f"shape {shape}, that of 'x'", residual.shape)
    if len(shape) == 2 and call.begin_norm_axis == 1:
        return rms_norm(x, call.norm_weight, call.epsilon, residual=residual)
    rows = [-1, math.prod(shape[call.begin_norm_axis :])]
    residual = None if residual is None else residual.reshape(rows)
    out, total = rms_norm(x.reshape(rows), call.norm_weight, call.epsilon, residual=residual)
    return out.reshape(shape), None if total is None else total.reshape(shape)


def _differences(theirs: Sequence[Tensor], ours: Sequence[Tensor | None]) -> dict[str, str]:
    def arrays(results: Sequence[Tensor | None]) -> Outcome:
        named = zip(("out", "residual_out"), results, ours, strict=False)
        return {name: own.numpy() for name, own, wanted in named if own is not None and wanted is not None}

    return differences(arrays(theirs), arrays(ours))


class _Trials:
    def __init__(self, theirs: Function) -> None:
        self._theirs = theirs

    def values_of(self, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> _Call:
        return _Call(*arguments, **keywords)

    def key_of(self, values: Sequence[Any]) -> Hashable:
        x, weight, norm_bias, _, axis, bias, residual, quant_scale, *_ = values
        return (
            x.dtype,
            weight.dtype,
            *x.shape[1:],
            axis,
            norm_bias is None,
            bias is None,
            residual is None,
            quant_scale > 0,
        )

    def describe(self, values: Sequence[Any]) -> str:
        call = _Call(*values)
        return f"{call.x.dtype} {call.x.shape}, from axis {call.begin_norm_axis}"

    def mismatch(self, values: Sequence[Any]) -> str:
        call, rng = _Call(*values), np.random.default_rng(0)
        shape = [_TOKENS if call.begin_norm_axis else call.x.shape[0], *call.x.shape[1:]]
        x, residual = (
            tensor_like(call.x, rng.standard_normal(shape), call.norm_weight.place) for _ in range(2)
        )
        call = call._replace(x=x, residual=None if call.residual is None else residual)
        ours = tried(lambda: _ours(*call))
        return as_text(_differences(self._theirs(**call._asdict()), ours))


def _shadowed(theirs: Function, settings: Settings) -> Function:
    def shadow(*arguments: Any, **keywords: Any) -> Any:
        served = theirs(*arguments, **keywords)

        def check() -> str:
            found = _differences(served, _ours(*arguments, **keywords))
            findings.count(NORM, Mismatch(", ".join(found), as_text(found)) if found else None)
            return ""

        compare(NORM, settings, [*arguments, *keywords.values()], check)
        return served

    return op(standing_in_for(theirs, shadow, NORM))


def take_over_norm(module: ModuleType, settings: Settings) -> None:
    """Each layer keeps the function that the module has when the layer is built."""
    theirs = getattr(module, NORM, None)
    if theirs is None or is_ours(theirs) or settings.excludes(NORM):
        return
    if settings.mode == "shadow":
        ours = _shadowed(theirs, settings)
    else:
        tally = tallies[NORM] = Tally(form="rms_norm")
        serve = passing_back(NORM, theirs, _ours, tally, settings.is_strict)
        ours = after_trial(NORM, theirs, serve, _Trials(theirs), tally, settings.is_strict)
    setattr(module, NORM, ours)
    log.warning("fastdeploy-ops: %s %s.", "shadowing" if settings.mode == "shadow" else "swapped", NORM)
