"""Presses that ask what the newest queries attend to."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from paddle import Tensor

from fastdeploy_ops import _ops as ops
from fastdeploy_ops._checks import checked_integer, refuse
from fastdeploy_ops.cache._blocks import Ints
from fastdeploy_ops.presses import _settings as settings
from fastdeploy_ops.presses._layer import Layer
from fastdeploy_ops.presses._press import Press, ScorerPress


def _check_kernel(caller: str, name: str, value: Any) -> int:
    size = checked_integer(caller, name, value, 1, 4095)
    return size if size % 2 else refuse(caller, name, "an odd number", value)


@dataclass
class SnapKVPress(ScorerPress):
    """Keeps the last `window_size` tokens, and the neighbourhoods that they attend to most."""

    window_size: int = settings.integer(64, 1)
    kernel_size: int = settings.setting(5, _check_kernel)

    @property
    def _shortest(self) -> tuple[int, str]:
        return self.window_size, "window_size"

    def score(self, layer: Layer) -> Tensor:
        window = layer.window(self.window_size)
        return ops.window_attention_scores(window, **layer.arguments, kernel_size=self.kernel_size)[0]


@dataclass
class PyramidKVPress(SnapKVPress):
    """SnapKV with more tokens for the early layers, and `beta` times fewer than the mean for the last."""

    beta: float = settings.number(20, 1)

    def _counts(self, layer: Layer) -> Ints:
        return np.array([max(self._count(int(tokens), layer), 1) for tokens in layer.lengths])

    def _count(self, tokens: int, layer: Layer) -> int:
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
class TOVAPress(ScorerPress):
    """Keeps what the last token attends to most, over all its heads."""

    def score(self, layer: Layer) -> Tensor:
        return ops.window_attention_scores(
            layer.window(1), **layer.arguments, kernel_size=1, across_heads=True
        )[0]


@dataclass
class ThinKPress(Press):
    """Zeroes the key channels that matter least to the last queries.

    It frees no memory: the zeros are stored. `compression_ratio` is what a narrower layout would save.
    """

    key_channel_compression_ratio: float = settings.ratio()
    window_size: int = settings.integer(32, 1)
    _uses_paddle_kernels = True

    @property
    def compression_ratio(self) -> float:
        return self.key_channel_compression_ratio / 2

    def _after_prefill(self, layer: Layer) -> None:
        size = layer.context.head_size
        dropped = int(size * self.key_channel_compression_ratio)
        if not dropped or not layer.length:
            return
        queries = layer.queries(self.window_size)
        keys = layer.keys
        # kvpress takes means. Sums rank the channels in the same order.
        scores = ((queries * queries).sum([1, 2]) * (keys * keys).sum(1)).unsqueeze(0)
        keep = ops.select_per_head(scores, layer.for_heads(size), layer.for_heads(size - dropped))
        layer.replace_keys(keys * keep.astype("float32").transpose([1, 0, 2]))


@dataclass
class SimLayerKVPress(Press):
    """Cuts a layer to its first and newest tokens if those already get most of its attention."""

    lazy_threshold: float = settings.number(1.0, 0, 1)
    n_last: int = settings.integer(1, 1)
    n_recent: int = settings.integer(1024, 1)
    n_initial: int = settings.integer(4)
    _latest = (0.0,)

    @property
    def compression_ratio(self) -> float:
        """The mean over the layers of the latest request."""
        return float(np.mean(self._latest))

    def _after_prefill(self, layer: Layer) -> None:
        tokens = layer.length
        ratios = layer.context.notes_of(self)
        is_lazy = self._is_lazy(layer)
        if is_lazy:
            places = np.arange(tokens)
            first_recent = layer.lengths[:, None] - (self.n_recent - self.n_last)
            layer.evict((places < self.n_initial) | (places >= first_recent))
        ratios[layer.index] = is_lazy * (tokens - self.n_initial - self.n_recent + 1) / max(tokens, 1)
        self._latest = tuple(ratios.values())

    def _is_lazy(self, layer: Layer) -> bool:
        if self.lazy_threshold == 1 or layer.lengths.min() <= self.n_initial + self.n_recent + self.n_last:
            return False
        scores = ops.window_attention_scores(layer.window(self.n_last), **layer.arguments, kernel_size=1)
        older = (
            head[: end - self.n_last] for head, end in zip(scores.numpy()[0], layer.lengths, strict=True)
        )
        shares = [head[: self.n_initial].sum() + head[-self.n_recent :].sum() for head in older]
        return bool(np.mean(shares) > self.lazy_threshold)
