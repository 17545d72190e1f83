"""One call of an op scores or compacts the KV heads of one layer, in one request or several."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import paddle
from numpy.typing import ArrayLike
from paddle import Tensor

from fastdeploy_ops import _ops as ops
from fastdeploy_ops._arrays import Array
from fastdeploy_ops.cache._blocks import Ints
from fastdeploy_ops.presses._context import Context


class Marks(Array):
    """Marks say which tokens stay, and how many in each head. The host then need not ask the device."""

    __slots__ = ("counts",)

    def __init__(self, keep: Array, counts: Ints) -> None:
        super().__init__(keep.source, keep.shape, keep.strides, keep.offset)
        self.counts = counts


class Heads:
    """`lengths` is [H] for one request and [B, H] for several. Scores and marks have one more axis."""

    context: Context
    index: int
    heads: slice
    lengths: Ints

    @cached_property
    def length(self) -> int:
        """This is T, the length of the longest head."""
        return int(max(self.lengths.ravel().tolist()))

    @property
    def kv_heads(self) -> int:
        return int(self.lengths.shape[-1])

    @cached_property
    def _is_even(self) -> bool:
        return bool(min(self.lengths.ravel().tolist()) == self.length)

    @cached_property
    def _arguments(self) -> dict[str, Any]:
        raise NotImplementedError

    def _window(self, size: int) -> Tensor:
        raise NotImplementedError

    def _unscored_flags(self) -> Tensor:
        raise NotImplementedError

    def evict(self, keep: Any) -> None:
        raise NotImplementedError

    def best(self, scores: Any, counts: Any) -> Any:
        """Mark each head's `counts` best tokens, from scores [H, T]."""
        if isinstance(scores, Tensor):
            return self._best(Array.of(self._beside_cache(scores)), counts).tensor()
        return self._best(scores, counts)

    def _best(self, scores: Array, counts: Array | ArrayLike) -> Array:
        on_host = not isinstance(counts, Array)
        rows = self._per_head(counts)
        keep = ops.select_per_head(self._as_batch(scores), self._lens, rows, unscored=self._unscored_flags())
        marks = Array(keep, scores.shape)
        is_whole = on_host and scores.shape[-1] >= self.length
        return Marks(marks, np.minimum(counts, self.lengths)) if is_whole else marks

    def _best_across_heads(self, scores: Array, budgets: ArrayLike, forced: Array | None = None) -> Array:
        """Each request has a budget, which its heads share."""
        keep = ops.select_across_heads(
            self._as_batch(scores),
            self._lens,
            self.context._constant(np.asarray(budgets, np.int64).reshape(-1)),
            forced=None if forced is None else self._as_batch(forced),
        )
        return Array(keep, scores.shape)

    @cached_property
    def _lens(self) -> Tensor:
        return self._per_head(self.lengths)

    def _per_head(self, counts: Array | ArrayLike) -> Tensor:
        if isinstance(counts, Array):
            counts = Array.full(self.lengths.shape, counts, counts.place, paddle.int32)
            return counts.tensor(self.lengths.size // self.kv_heads, self.kv_heads)
        rows = np.empty(self.lengths.shape, np.int32)
        rows[...] = counts
        return self.context._constant(rows.reshape(-1, self.kv_heads))

    def _as_batch(self, per_token: Array) -> Tensor:
        return per_token.tensor(self.lengths.size // self.kv_heads, *per_token.shape[-2:])

    def _from_op(self, scores: Tensor) -> Array:
        return Array(scores, (*self.lengths.shape, self.length))

    def _beside_cache(self, tensor: Tensor) -> Tensor:
        place = self.context.place
        return tensor if tensor.place._equals(place) else tensor._copy_to(place, True)


def best_overall(layers: Sequence[Heads], scores: Array, budget: int, forced: Array | None = None) -> Array:
    """Mark the `budget` best of one request's scores [layers, H, T], and at least each layer's best."""
    context, shape = layers[0].context, scores.shape
    lengths = np.array([layer.lengths for layer in layers], np.int32)
    ones, budgets = (
        context._constant(np.array(counts, np.int64)) for counts in ([1] * len(layers), [budget])
    )
    sure = Array.of(ops.select_across_heads(scores.tensor(), context._constant(lengths), ones))
    flat = 1, lengths.size, shape[2]
    keep = ops.select_across_heads(
        scores.tensor(*flat),
        context._constant(lengths.reshape(1, -1)),
        budgets,
        unscored=layers[0]._unscored_flags(),
        forced=(sure if forced is None else sure | forced).tensor(*flat),
    )
    return Array(keep, shape)
