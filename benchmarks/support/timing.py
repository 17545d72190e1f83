"""Microseconds per call, by the wall clock. Inputs are reused, so those that fit in a cache are warm."""

import statistics
import time
from collections.abc import Callable

import numpy as np
import paddle

Call = Callable[[], object]
RUNS = 5


def on_gpu() -> bool:
    return paddle.get_device().startswith("gpu")


def _median(call: Call, repeats: int) -> float:
    times = []
    for _ in range(1 + RUNS):
        start = time.perf_counter()
        for _ in range(repeats):
            call()
        if on_gpu():
            paddle.device.synchronize()
        times.append((time.perf_counter() - start) * 1e6 / repeats)
    return statistics.median(times[1:])


def eager(call: Call) -> float:
    """Back-to-back calls, enough to fill about 10 ms, and one wait at the end."""
    rough = _median(call, 1)
    return _median(call, int(np.clip(10_000 / rough, 1, 2000)))


def replayed(call: Call, calls: int = 20, replays: int = 10) -> float:
    from paddle.device.cuda.graphs import CUDAGraph

    # One long call is enough to hide the launch, and many would take seconds.
    if _median(call, 1) > 2000:
        calls = replays = 2
    graph = CUDAGraph()
    graph.capture_begin()
    for _ in range(calls):
        call()
    graph.capture_end()
    elapsed = _median(graph.replay, replays) / calls
    graph.reset()
    return elapsed


def copier(size: int) -> Call:
    """A plain copy of `size` bytes: cudaMemcpyAsync on the GPU, and one memcpy on the CPU."""
    data = np.resize(np.random.default_rng(0).integers(0, 256, 1 << 20, np.uint8), size)
    if on_gpu():
        source = paddle.to_tensor(data)
        target = paddle.to_tensor(data)
        return lambda: target.copy_(source, False)  # type: ignore[call-arg]
    copy = data.copy()
    return lambda: np.copyto(copy, data)


def bandwidth() -> float:
    """Bytes a microsecond, read plus written, of a copy far larger than any cache."""
    size = 1 << 29
    return 2 * size / eager(copier(size))


def extra_bytes(call: Call) -> int:
    """The most GPU memory that a call allocates. Paddle 2 cannot reset its peak, so ballast fills it."""
    memory = paddle.device.cuda
    ballast = paddle.empty([memory.max_memory_allocated() - memory.memory_allocated() + 1], "uint8")
    before = memory.memory_allocated()
    call()
    del ballast
    return int(memory.max_memory_allocated() - before)
