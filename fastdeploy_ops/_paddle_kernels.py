"""Whether Paddle's own kernels run on a device.

A Paddle without machine code for a GPU, such as 2.6.2 on Hopper, returns garbage there and reports nothing.
Our ops, copies and `paddle.matmul` still work.
"""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import numpy as np
import paddle


@functools.cache
def has_paddle_kernels(device: str) -> bool:
    """`device` is "cpu" or "gpu:N"."""
    if device == "cpu":
        return True
    numbers = paddle.to_tensor(np.array([3, 5], np.float32), place=device)
    return bool((numbers * 7).tolist() == [21, 35])


def computing_place(place: Any) -> Any:
    """Where Paddle's own ops can work on tensors from `place`: there, or else on the CPU."""
    if not place.is_gpu_place() or has_paddle_kernels(f"gpu:{place.gpu_device_id()}"):
        return place
    return paddle.to_tensor(np.zeros(1), place="cpu").place


@contextlib.contextmanager
def with_paddle_kernels(place: Any) -> Iterator[None]:
    """Inside, Paddle makes new tensors on the CPU if it has no kernels for `place`."""
    before, is_moved = paddle.get_device(), place.is_gpu_place() and not computing_place(place).is_gpu_place()
    if is_moved:
        paddle.set_device("cpu")
    try:
        yield
    finally:
        if is_moved:
            paddle.set_device(before)
