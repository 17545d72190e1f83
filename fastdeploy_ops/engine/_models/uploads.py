"""Brings a checkpoint's numbers onto the device."""

from collections.abc import Sequence
from typing import Any

import ml_dtypes
import numpy as np
import paddle
from numpy.typing import NDArray
from paddle import Tensor

from fastdeploy_ops.engine._loading.checkpoint import StoredTensor
from fastdeploy_ops.engine._loading.quantized.matrix import QuantizedMatrix

Stored = StoredTensor | QuantizedMatrix


def to_tensor(array: NDArray[np.floating], dtype: str, place: Any) -> Tensor:
    if dtype == "bfloat16":
        return paddle.to_tensor(array.astype(ml_dtypes.bfloat16, copy=False).view(np.uint16), place=place)
    return paddle.to_tensor(array.astype(dtype, copy=False), place=place)


def load(parts: Sequence[Stored], dtype: str) -> Tensor:
    """The parts, one below the other. The host holds only a few of their rows at a time."""
    whole = paddle.empty([sum(part.shape[0] for part in parts), *parts[0].shape[1:]], dtype)  # type: ignore[arg-type]
    done = 0
    for part in parts:
        for rows in part.in_pieces():
            whole[done : done + len(rows)].copy_(to_tensor(rows, dtype, whole.place), True)  # type: ignore[call-arg]
            done += len(rows)
    return whole


def matrix_dtype(parts: Sequence[Stored], dtype: str) -> str:
    """The CPU computes in float32, and reads 16-bit weights as they are stored."""
    stored = {part.dtype for part in parts}
    return stored.pop() if dtype == "float32" and len(stored) == 1 else dtype
