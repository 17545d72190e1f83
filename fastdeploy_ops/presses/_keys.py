"""Scorers that read only the cache."""

from dataclasses import dataclass

import numpy as np
import paddle
from paddle import Tensor

from fastdeploy_ops import _ops as ops
from fastdeploy_ops.presses import _settings as settings
from fastdeploy_ops.presses._layer import Layer, padded
from fastdeploy_ops.presses._math import framed, norms, squares, with_ends
from fastdeploy_ops.presses._press import ScorerPress

_CUR_SKETCH = 20


@dataclass
class KnormPress(ScorerPress):
    """Keeps the keys with the smallest norms."""

    def score(self, layer: Layer) -> Tensor:
        return ops.knorm_scores(**layer.arguments)[0]


@dataclass
class KeyDiffPress(ScorerPress):
    """Keeps the keys that are least like their head's mean direction."""

    def score(self, layer: Layer) -> Tensor:
        return ops.keydiff_scores(**layer.arguments)[0]


@dataclass
class StreamingLLMPress(ScorerPress):
    """Keeps the first `n_sink` tokens and the newest ones."""

    n_sink: int = settings.integer(4)

    @property
    def _shortest(self) -> tuple[int, str]:
        return self.n_sink, "n_sink"

    def score(self, layer: Layer) -> Tensor:
        counts = layer.for_heads(layer.lengths), layer.for_heads(self._kept_of(layer.lengths))
        return ops.streaming_scores(*counts, layer.length, self.n_sink)[0]


@dataclass
class RandomPress(ScorerPress):
    """Keeps random tokens. With `seed`, every layer and request gets the same scores."""

    seed: int | None = settings.integer(None, 0, 2**64 - 1)

    def score(self, layer: Layer) -> Tensor:
        rng = layer.rng() if self.seed is None else np.random.default_rng([self.seed, layer.heads.start])
        return layer.context.tensor(rng.random((layer.kv_heads, layer.length), np.float32))


@dataclass
class LagKVPress(ScorerPress):
    """Keeps the tokens that stand out against the range of the next `lag_size` tokens."""

    n_sink: int = settings.integer(4)
    lag_size: int = settings.integer(128, 1)
    cross_scoring: bool = settings.flag(False)
    _uses_paddle_kernels = True

    def score(self, layer: Layer) -> Tensor:
        later = layer.length - self.n_sink
        size = self.lag_size
        if later < 2 * size:
            ages = np.arange(-self.n_sink, later) / max(later, 1)
            return layer.context.tensor(np.tile(np.where(ages < 0, 1, ages), (layer.kv_heads, 1)))
        blocks = later // size

        def standing_out(vectors: Tensor) -> Tensor:
            cut = vectors[:, self.n_sink : self.n_sink + blocks * size].reshape(
                [layer.kv_heads, blocks, size, -1]
            )
            low = cut[:, 1:].min(2, keepdim=True)
            high = cut[:, 1:].max(2, keepdim=True)
            # A channel that is constant over the next block has no range, and is left out.
            factor = paddle.where(high > low, 1 / (high - low), paddle.zeros_like(low))
            scaled = (cut[:, :-1] - low) * factor
            spread = norms(scaled - scaled.mean(-1, keepdim=True)) / max(cut.shape[3] - 1, 1) ** 0.5
            return paddle.nn.functional.softmax(spread)

        scores = (standing_out(layer.keys) + standing_out(layer.values)) / 2
        if not self.cross_scoring:
            scores = scores.argsort(-1).argsort(-1).astype("float32") / size
        return framed(scores.reshape([layer.kv_heads, -1]), self.n_sink, later - (blocks - 1) * size, 1.0)


@dataclass
class CURPress(ScorerPress):
    """Keeps the tokens with the largest approximate leverage in the keys and values."""

    num_sinks: int = settings.integer(4)
    leverage_type: str = settings.choice("kv_product", "key", "value", "kv_avg")
    use_random_leverage: bool = settings.flag(False)
    use_local_approximation: bool = settings.flag(True)
    local_window_size: int = settings.integer(16, 1)
    _uses_paddle_kernels = True

    def score(self, layer: Layer) -> Tensor:
        both = [layer.keys, layer.values]
        if self.use_random_leverage:
            sketch = layer.sketch(layer.context.head_size, _CUR_SKETCH)
            both = [paddle.matmul(vectors, sketch) for vectors in both]
        a, b = (self._leverage(squares(vectors)) for vectors in both)
        scores = {"key": a, "value": b, "kv_avg": (a + b) / 2, "kv_product": a * b}[self.leverage_type]
        return with_ends(_shares(scores), self.num_sinks, 0, 1.0)

    def _leverage(self, squared: Tensor) -> Tensor:
        if not self.use_local_approximation:
            return squared
        heads, tokens = squared.shape
        size = min(self.local_window_size, tokens)
        windows = padded(squared, 1, tokens + -tokens % size).reshape([heads, -1, size])
        return _shares(windows).reshape([heads, -1])[:, :tokens]


def _shares(weights: Tensor) -> Tensor:
    return weights / weights.sum(-1, keepdim=True).clip(min=1e-37)
