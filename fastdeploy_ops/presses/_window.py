"""These presses ask what the newest queries attend to."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from fastdeploy_ops import _ops as ops
from fastdeploy_ops._arrays import Array, Function, compute, dot
from fastdeploy_ops._checks import checked_integer, refuse
from fastdeploy_ops.cache._blocks import Ints
from fastdeploy_ops.presses import _settings as settings
from fastdeploy_ops.presses._context import Context
from fastdeploy_ops.presses._ends import Ends, ends_of
from fastdeploy_ops.presses._heads import Heads
from fastdeploy_ops.presses._layer import Layer
from fastdeploy_ops.presses._press import Press
from fastdeploy_ops.presses._scorer import KernelScorer


def _check_kernel(caller: str, name: str, value: Any) -> int:
    size = checked_integer(caller, name, value, 1, 4095)
    return size if size % 2 else refuse(caller, name, "an odd number", value)


@dataclass
class SnapKVPress(KernelScorer):
    """SnapKV keeps the last `window_size` tokens, and the neighbourhoods that they attend to most."""

    window_size: int = settings.integer(64, 1)
    kernel_size: int = settings.setting(5, _check_kernel)

    @property
    def _shortest(self) -> tuple[int, str]:
        return self.window_size, "window_size"

    def _inputs_read(self, context: Context) -> int:
        return self.window_size

    def _protected(self, lengths: Ints) -> Ends:
        return Ends(0, self.window_size)

    def _score(self, heads: Heads) -> Array:
        window = heads._window(self.window_size)
        return heads._from_op(
            ops.window_attention_scores(window, **heads._arguments, kernel_size=self.kernel_size)
        )


@dataclass
class PyramidKVPress(SnapKVPress):
    """PyramidKV is SnapKV with more tokens in early layers. The last keeps the mean divided by `beta`."""

    beta: float = settings.number(20, 1)
    _has_even_budget = False

    def _counts(self, heads: Heads) -> Ints:
        counts = [max(self._count(int(tokens), heads), 1) for tokens in heads.lengths.flat]
        return np.reshape(counts, heads.lengths.shape)

    def _count(self, tokens: int, layer: Heads) -> int:
        window = self.window_size
        layers = layer.context.layers
        count = min(self.token_budget, tokens) if self.token_budget else tokens * (1 - self.compression_ratio)
        mean = (window + count) - window  # kvpress rounds this way, and some counts depend on it.
        least = mean / self.beta
        most = 2 * mean - least
        if most >= tokens - window:
            most = tokens - window
            least = 2 * mean - most
        if layers > 1 and tokens >= most >= least >= window:
            count = most - layer.index * ((most - least) / (layers - 1))
        return round(count)


@dataclass
class TOVAPress(KernelScorer):
    """TOVA keeps what the last token attends to most, over all its heads."""

    def _inputs_read(self, context: Context) -> int:
        return 1

    def _protected(self, lengths: Ints) -> Ends:
        return Ends(0, 1)

    def _score(self, heads: Heads) -> Array:
        # Heads of unequal length hold different tokens at the same place.
        is_aligned = not isinstance(heads, Layer) or heads._is_even
        window = heads._window(1)
        return heads._from_op(
            ops.window_attention_scores(window, **heads._arguments, kernel_size=1, across_heads=is_aligned)
        )


@dataclass
class ThinKPress(Press):
    """ThinK zeroes the key channels that matter least to the last queries.

    It frees no memory: the zeros are stored. `compression_ratio` is what a narrower layout would save.
    """

    key_channel_compression_ratio: float = settings.ratio()
    window_size: int = settings.integer(32, 1)

    @property
    def compression_ratio(self) -> float:
        return self.key_channel_compression_ratio / 2

    def _inputs_read(self, context: Context) -> int:
        return self.window_size

    def after_prefill(self, layer: Layer) -> None:
        size = layer.context.head_size
        dropped = int(size * self.key_channel_compression_ratio)
        if not dropped or not layer.length:
            return
        # kvpress takes means. Sums rank the channels in the same order.
        scores = layer._queries(self.window_size).squares((1, 2)) * layer._keys.squares(1)
        counts = layer._per_head(size), layer._per_head(size - dropped)
        keep = Array(ops.select_per_head(layer._as_batch(scores), *counts), (layer.kv_heads, 1, size))
        layer._replace_keys(compute(Function.MULTIPLY, layer._keys, keep, dtype=layer.context.dtype))


@dataclass
class SimLayerKVPress(Press):
    """SimLayerKV cuts a layer to its first and newest tokens if those already get most of its attention."""

    lazy_threshold: float = settings.number(1.0, 0, 1)
    n_last: int = settings.integer(1, 1)
    n_recent: int = settings.integer(1024, 1)
    n_initial: int = settings.integer(4)
    _latest = (0.0,)

    @property
    def compression_ratio(self) -> float:
        """This is the mean over the layers of the latest request."""
        return float(np.mean(self._latest))

    def _inputs_read(self, context: Context) -> int:
        return self.n_last

    def after_prefill(self, layer: Layer) -> None:
        tokens = layer.length
        ratios = layer.context.notes_of(self)
        is_lazy = self._is_lazy(layer)
        if is_lazy:
            layer.evict(ends_of(layer, self.n_initial, self.n_recent - self.n_last))
        ratios[layer.index] = is_lazy * (tokens - self.n_initial - self.n_recent + 1) / max(tokens, 1)
        self._latest = tuple(ratios.values())

    def _is_lazy(self, layer: Layer) -> bool:
        if self.lazy_threshold == 1 or layer.lengths.min() <= self.n_initial + self.n_recent + self.n_last:
            return False
        window = layer._window(self.n_last)
        scores = layer._from_op(ops.window_attention_scores(window, **layer._arguments, kernel_size=1))
        places, ends = (
            layer.context._places(layer.length),
            layer.context._array(layer.lengths - self.n_last)[:, None],
        )
        counted = (places < self.n_initial) | ((places >= ends - self.n_recent) & (places < ends))
        return bool(dot(scores.at_least(0), counted).mean().numpy() > self.lazy_threshold)
