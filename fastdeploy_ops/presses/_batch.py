"""A batch is the same layer of several requests, for scorers whose kernels take a ragged batch."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
from paddle import Tensor

from fastdeploy_ops._arrays import Array, concatenate
from fastdeploy_ops._transfers import uploaded
from fastdeploy_ops.presses._heads import Heads, Marks
from fastdeploy_ops.presses._layer import Layer


class Batch(Heads):
    """The requests share a cache and a model."""

    def __init__(self, layers: Sequence[Layer]) -> None:
        self._layers, self._slots = layers, tuple(layer.context.slot for layer in layers)
        self.context, self.index, self.heads = layers[0].context, layers[0].index, layers[0].heads
        self.lengths = np.array([layer.lengths for layer in layers])

    def evict(self, keep: Array) -> None:
        self.context.cache._compact(
            self.index, self._slots, keep.tensor(), keep.counts if isinstance(keep, Marks) else None
        )
        for row, layer in enumerate(self._layers):
            layer._note_eviction(keep[row])

    @cached_property
    def _arguments(self) -> dict[str, Any]:
        return self.context.cache._arguments(self.index, self._slots) | {"length": self.length}

    def _window(self, size: int) -> Tensor:
        return concatenate([Array.of(layer._window(size)) for layer in self._layers]).tensor()

    def _unscored_flags(self) -> Tensor:
        # Layers of the same requests share their flags, so that each request reads few.
        by_request = [layer.context._unscored for layer in self._layers]
        if not all(
            flags and flags[-1][0] is by_request[0][-1][0] and flags[-1][1] == i
            for i, flags in enumerate(by_request)
        ):
            fresh = uploaded(np.zeros(len(by_request), np.int32), self.context.place)
            for i, flags in enumerate(by_request):
                flags.append((fresh, i))
        return by_request[0][-1][0]
