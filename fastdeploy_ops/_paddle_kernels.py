"""Whether Paddle's own kernels run on a device.

A Paddle without machine code for a GPU, such as 2.6.2 on Hopper, returns garbage there and reports nothing.
Our ops, copies and `paddle.matmul` still work.
"""

import functools

import numpy as np
import paddle


@functools.cache
def has_paddle_kernels(device: str) -> bool:
    """`device` is "cpu" or "gpu:N"."""
    if device == "cpu":
        return True
    numbers = paddle.to_tensor(np.array([3, 5], np.float32), place=device)
    return bool((numbers * 7).tolist() == [21, 35])
