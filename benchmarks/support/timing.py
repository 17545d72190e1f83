"""This module runs the timer under Paddle, and takes other measures of its device."""

import argparse
import contextlib
from collections.abc import Iterator

import numpy as np
import paddle

from benchmarks.support.results import Run, cpu_name
from benchmarks.support.timer import Call as Call
from benchmarks.support.timer import Timer


def on_gpu() -> bool:
    return paddle.get_device().startswith("gpu")


def _wait() -> None:
    if on_gpu():
        paddle.device.synchronize()


@contextlib.contextmanager
def _captured(call: Call) -> Iterator[Call]:
    from paddle.device.cuda.graphs import CUDAGraph

    graph = CUDAGraph()
    graph.capture_begin()
    call()
    graph.capture_end()
    yield graph.replay
    graph.reset()


def _clone(tensor: paddle.Tensor) -> paddle.Tensor:
    """The copy uses no kernel of Paddle's, since 2.6.2 has few for Hopper."""
    copy = paddle.empty(tensor.shape, tensor.dtype)
    copy.copy_(tensor, True)  # type: ignore[call-arg]
    return copy


TIMER = Timer(_wait, _captured, _clone)
eager, replayed = TIMER.eager, TIMER.replayed


def start_run(options: argparse.Namespace) -> Run:
    TIMER.is_cold = not options.warm
    device = paddle.device.cuda.get_device_name() if on_gpu() else cpu_name()
    return Run.start(device, f"Paddle {paddle.__version__}", options)


def copier(size: int) -> Call:
    """Return a plain copy of `size` bytes: cudaMemcpyAsync on the GPU, and one memcpy on the CPU."""
    data = np.resize(np.random.default_rng(0).integers(0, 256, 1 << 20, np.uint8), size)
    if on_gpu():
        source = paddle.to_tensor(data)
        target = paddle.to_tensor(data)
        return lambda: target.copy_(source, False)  # type: ignore[call-arg]
    copy = data.copy()
    return lambda: np.copyto(copy, data)


def bandwidth() -> float:
    """Return the bytes a microsecond, read plus written, of a copy far larger than any cache."""
    size = 1 << 29
    return 2 * size / eager(copier(size))


def extra_bytes(call: Call) -> int:
    """Return a call's peak GPU memory. Paddle 2 cannot reset its peak, so ballast fills it."""
    memory = paddle.device.cuda
    ballast = paddle.empty([memory.max_memory_allocated() - memory.memory_allocated() + 1], "uint8")
    before = memory.memory_allocated()
    call()
    del ballast
    return int(memory.max_memory_allocated() - before)
