"""Tensors go through NumPy, so that the fake needs none of Paddle's own GPU kernels."""

from types import SimpleNamespace

import numpy as np
import paddle

from unittests.support.places import BFLOAT16, FLOAT8, OnHost, PlaceCase


def tensor(values, dtype=None, on_host=False):
    place = SimpleNamespace(on_gpu=paddle.get_device().startswith("gpu") and not on_host)
    return PlaceCase.tensor(place, np.array(values, dtype).view(OnHost if on_host else np.ndarray))


def assign(target, values):
    """Write in place, also through a view."""
    contents, stored = np.broadcast_to(values, target.shape), target.numpy().dtype
    is_bits = contents.dtype in (BFLOAT16, FLOAT8)
    contents = np.ascontiguousarray(contents)
    contents = contents.view(stored) if is_bits else contents.astype(stored)
    if contents.size == 0:
        return
    if target.dtype == getattr(paddle, "float8_e4m3fn", None):
        target, contents = target.view(paddle.uint8), contents.view(np.uint8)
    target.copy_(paddle.to_tensor(contents, place=target.place), True)


def flat(values):
    return values.numpy().ravel()
