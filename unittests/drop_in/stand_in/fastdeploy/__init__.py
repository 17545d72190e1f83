"""A stand-in for FastDeploy's GPU worker: its modules, state, shapes, places and order of calls.

STAND_IN_RELEASE picks 2.3, 2.5 or 2.6. Its ops are the tests' NumPy references, and what
FastDeploy does with Paddle's kernels is done in NumPy, so that it runs on any GPU.
"""

import os

import numpy as np
import paddle

RELEASE = os.environ["STAND_IN_RELEASE"]


def tensor(values, dtype=None, on_host=False):
    return paddle.to_tensor(np.array(values, dtype), place="cpu" if on_host else paddle.get_device())


def assign(target, values):
    """Writes in place, also through a view."""
    contents = np.broadcast_to(values, target.shape).astype(target.numpy().dtype)
    if contents.size:
        target.copy_(paddle.to_tensor(np.ascontiguousarray(contents), place=target.place), True)


def put(target, index, values):
    contents = target.numpy()
    contents[index] = values
    assign(target, contents)


def flat(values):
    return values.numpy().ravel()
