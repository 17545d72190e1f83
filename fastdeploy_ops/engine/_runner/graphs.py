"""CUDA graphs of whole steps, one for each shape of step."""

import gc
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any, TypeVar, cast

import paddle
from paddle import Tensor

from fastdeploy_ops._library import library

Result = TypeVar("Result")

# Each graph keeps its own activations.
_MOST_GRAPHS = 48
MOST_GRAPH_ROWS = 512


def padded_rows(rows: int) -> int:
    """Few rows cost no more than the weights' read, so sizes can be far apart."""
    return 1 << (rows - 1).bit_length() if rows <= 32 else -(-rows // 32) * 32


class Graphs:
    def __init__(self, beside: Tensor) -> None:
        self._beside, self._device = beside, paddle.CUDAPlace(beside.place.gpu_device_id())
        self._layout: Hashable = None
        self._seen: set[Hashable] = set()
        self._graphs: OrderedDict[Hashable, tuple[Any, object]] = OrderedDict()
        self._capturing: Any = None
        self._has_paused_gc = False

    def run(self, layout: Hashable, shape: Hashable, work: Callable[[], Result]) -> Result:
        """`layout` changes when a tensor that `work` uses has moved. The result lasts until the next run."""
        if layout != self._layout:
            self._layout = layout
            self._drop(len(self._graphs))
        if shape not in self._graphs:
            # The first run lets cuBLAS set itself up, and a shape that never comes again costs no capture.
            if shape not in self._seen:
                self._seen.add(shape)
                return work()
            self._drop(len(self._graphs) + 1 - _MOST_GRAPHS)
            self._graphs[shape] = self._capture(work)
        self._graphs.move_to_end(shape)
        graph, result = self._graphs[shape]
        graph.replay()
        return cast("Result", result)

    def close(self) -> None:
        """It also ends a capture that an interrupt has left open."""
        self._end_capture()
        self._drop(len(self._graphs))

    def _capture(self, work: Callable[[], Result]) -> tuple[Any, Result]:
        from paddle.device.cuda.graphs import CUDAGraph

        self._capturing = graph = CUDAGraph(self._device)
        try:
            # The collector may free another graph or pinned memory, which would spoil the capture for good.
            self._has_paused_gc = gc.isenabled()
            gc.disable()
            graph.capture_begin()
            return graph, work()
        finally:
            self._end_capture()

    def _end_capture(self) -> None:
        if self._capturing and library().is_capturing(self._beside):
            self._capturing.capture_end()
        self._capturing = None
        if self._has_paused_gc:
            gc.enable()
            self._has_paused_gc = False

    def _drop(self, count: int) -> None:
        if count > 0:
            paddle.device.synchronize(self._device)  # One of them may be running.
        for _ in range(count):
            self._graphs.popitem(last=False)
