"""This record covers Paddle's `fused_rms_norm`, which FastDeploy's norm layers import."""

import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import numpy as np
from paddle import Tensor

from fastdeploy_ops._checks import refuse
from fastdeploy_ops._dispatch import entry_points
from fastdeploy_ops._upstream.calls import Call, tensor_like
from fastdeploy_ops._upstream.form import Function
from fastdeploy_ops._upstream.modules import NORM_MODULE
from fastdeploy_ops._upstream.record import TRIAL_TOKENS, OpRecord, Trial

_NAME = "fused_rms_norm"


def fused_rms_norm(
    x: Tensor,
    norm_weight: Tensor,
    norm_bias: Tensor | None,
    epsilon: float,
    begin_norm_axis: int,
    bias: Tensor | None,
    residual: Tensor | None,
    quant_scale: float,
    quant_round_type: int,
    quant_max_bound: float,
    quant_min_bound: float,
) -> Sequence[Tensor | None]:
    shape = x.shape
    if norm_bias is not None or bias is not None:
        refuse(_NAME, "norm_bias" if bias is None else "bias", "None", "a tensor")
    if quant_scale > 0:
        refuse(_NAME, "quant_scale", "0 or less", quant_scale)
    if residual is not None and residual.shape != shape:
        refuse(_NAME, "residual", f"shape {shape}, that of 'x'", residual.shape)
    if len(shape) == 2 and begin_norm_axis == 1:
        return tuple(entry_points().rms_norm(x, norm_weight, epsilon, residual))
    rows = [-1, math.prod(shape[begin_norm_axis:])]
    residual = None if residual is None else residual.reshape(rows)
    out, total = entry_points().rms_norm(x.reshape(rows), norm_weight, epsilon, residual)
    return out.reshape(shape), None if total is None else total.reshape(shape)


def _configuration_of(values: Sequence[Any]) -> Hashable:
    x, weight, norm_bias, _, axis, bias, residual, quant_scale, *_ = values
    given = norm_bias is None, bias is None, residual is None
    return x.dtype, weight.dtype, *x.shape[1:], axis, given, quant_scale > 0


def _samples(call: Call, find_op: Callable[[str], Function]) -> Iterator[tuple[str, Call]]:
    rng, real = np.random.default_rng(0), call["x"]
    shape = [TRIAL_TOKENS if call["begin_norm_axis"] else real.shape[0], *real.shape[1:]]
    x, residual = (tensor_like(real, rng.standard_normal(shape), call["norm_weight"].place) for _ in range(2))
    yield "random tokens", call | {"x": x, "residual": None if call["residual"] is None else residual}


RECORDS = [
    OpRecord(
        _NAME,
        function=fused_rms_norm,
        results=("out", "residual_out"),
        defaults={
            "bias": None,
            "residual": None,
            "quant_scale": -1,
            "quant_round_type": 0,
            "quant_max_bound": 0,
            "quant_min_bound": 0,
        },
        module=NORM_MODULE,
        trial=Trial(lambda names: _configuration_of, _samples),
    )
]
