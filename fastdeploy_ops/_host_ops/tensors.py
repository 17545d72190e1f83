"""These checks and sizes serve ops that treat a tensor as a run of bytes."""

import math

import numpy as np
from paddle import Tensor

from fastdeploy_ops._checks import refuse


def element_count(tensor: Tensor) -> int:
    return math.prod(tensor.shape)


def check_dense(op: str, argument: str, tensor: Tensor) -> None:
    """Unlike `is_contiguous`, this check accepts a part of one row, such as `x[3:4, :5]`."""
    if not isinstance(tensor, Tensor):
        refuse(op, argument, "a paddle.Tensor", tensor, TypeError)
    if 0 in tensor.shape:
        return
    if not tensor._is_initialized():
        refuse(op, argument, "a tensor with memory", "one that has been cleared")
    step = 1
    for size, stride in zip(reversed(tensor.shape), reversed(tensor.strides), strict=True):
        if size > 1 and stride != step:
            refuse(
                op, argument, "a tensor without gaps", f"shape {tensor.shape} with strides {tensor.strides}"
            )
        step *= size


def checked_flag(op: str, argument: str, value: bool) -> bool:
    if not isinstance(value, int | np.bool_):
        refuse(op, argument, "a bool", value, TypeError)
    return bool(value)
