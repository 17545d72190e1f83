"""These scorers read only the cache."""

from dataclasses import dataclass

import numpy as np

from fastdeploy_ops import _ops as ops
from fastdeploy_ops._arrays import Array, Function, Reduction, matmul, reduce, where
from fastdeploy_ops.cache._blocks import Ints
from fastdeploy_ops.presses import _settings as settings
from fastdeploy_ops.presses._ends import Ends
from fastdeploy_ops.presses._heads import Heads
from fastdeploy_ops.presses._layer import Layer
from fastdeploy_ops.presses._math import framed, with_ends
from fastdeploy_ops.presses._scorer import KernelScorer, ScorerPress

_CUR_SKETCH = 20


@dataclass
class KnormPress(KernelScorer):
    """Knorm keeps the keys with the smallest norms."""

    def _score(self, heads: Heads) -> Array:
        return heads._from_op(ops.knorm_scores(**heads._arguments))


@dataclass
class KeyDiffPress(KernelScorer):
    """KeyDiff keeps the keys that are least like their head's mean direction."""

    def _score(self, heads: Heads) -> Array:
        return heads._from_op(ops.keydiff_scores(**heads._arguments))


@dataclass
class StreamingLLMPress(KernelScorer):
    """StreamingLLM keeps the first `n_sink` tokens and the newest ones."""

    n_sink: int = settings.integer(4)

    @property
    def _shortest(self) -> tuple[int, str]:
        return self.n_sink, "n_sink"

    def _protected(self, lengths: Ints) -> Ends:
        return Ends(self.n_sink, np.maximum(self._kept_of(lengths) - self.n_sink, 0))

    def _score(self, heads: Heads) -> Array:
        counts = heads._per_head(self._kept_of(heads.lengths))
        return heads._from_op(ops.streaming_scores(heads._lens, counts, heads.length, self.n_sink))


@dataclass
class RandomPress(ScorerPress):
    """This press keeps random tokens. With `seed`, every layer and request gets the same scores."""

    seed: int | None = settings.integer(None, 0, 2**64 - 1)

    def _score(self, layer: Layer) -> Array:
        rng = layer.rng() if self.seed is None else np.random.default_rng([self.seed, layer.heads.start])
        return Array.from_host(rng.random((layer.kv_heads, layer.length), np.float32), layer.context.place)


@dataclass
class LagKVPress(ScorerPress):
    """LagKV keeps the tokens that stand out against the range of the next `lag_size` tokens."""

    n_sink: int = settings.integer(4)
    lag_size: int = settings.integer(128, 1)
    cross_scoring: bool = settings.flag(False)

    def _protected(self, lengths: Ints) -> Ends:
        later, size = lengths - self.n_sink, self.lag_size
        return Ends(self.n_sink, np.where(later < 2 * size, 0, size + later % size))

    def _score(self, layer: Layer) -> Array:
        later, size, context = layer.length - self.n_sink, self.lag_size, layer.context
        if later < 2 * size:
            ages = (context._places(layer.length) - self.n_sink) / max(later, 1)
            return Array.full((layer.kv_heads, layer.length), where(ages < 0, 1, ages), context.place)
        blocks = later // size
        keys, values = (dense[:, self.n_sink : self.n_sink + blocks * size] for dense in layer._stored)
        scores = (_standing_out(keys.split_axis(1, size)) + _standing_out(values.split_axis(1, size))) / 2
        if not self.cross_scoring:
            rising = (scores * -1).falling_order()
            scores = (rising * -1).falling_order() / size
        return framed(scores.reshape(layer.kv_heads, -1), self.n_sink, later - (blocks - 1) * size, 1)


def _standing_out(blocks: Array) -> Array:
    """Score the tokens of all blocks but the last, from [H, blocks, tokens, D]."""
    low, size = blocks[:, 1:].min(2)[:, :, None], blocks.shape[3]
    ranges = blocks[:, 1:].max(2)[:, :, None] - low
    # A channel that is constant over the next block has no range, and is left out.
    factor = where(ranges > 0, 1 / ranges, 0)
    scaled = Function.MULTIPLY_ADD, blocks[:, :-1], factor, low * factor * -1
    total = reduce(Reduction.SUM, -1, *scaled)
    variances = (reduce(Reduction.SUM_OF_SQUARES, -1, *scaled) - total * total / size) / max(size - 1, 1)
    return variances.at_least(0).sqrt().softmax()


@dataclass
class CURPress(ScorerPress):
    """CUR keeps the tokens with the largest approximate leverage in the keys and values."""

    num_sinks: int = settings.integer(4)
    leverage_type: str = settings.choice("kv_product", "key", "value", "kv_avg")
    use_random_leverage: bool = settings.flag(False)
    use_local_approximation: bool = settings.flag(True)
    local_window_size: int = settings.integer(16, 1)

    def _score(self, layer: Layer) -> Array:
        both, size = layer._stored, layer.context.head_size
        if self.use_random_leverage:
            sketch = layer._sketch(size, _CUR_SKETCH)
            both = [matmul(dense.reshape(-1, size), sketch).split_axis(0, layer.length) for dense in both]
        a, b = (self._leverage(vectors.squares()) for vectors in both)
        if self.leverage_type in ("key", "value"):
            scores = a if self.leverage_type == "key" else b
        else:
            scores = a * b if self.leverage_type == "kv_product" else a + b
        return with_ends(_shares(scores), self.num_sinks, 0, 1)

    def _leverage(self, squared: Array) -> Array:
        if not self.use_local_approximation:
            return squared
        heads, tokens = squared.shape
        size = min(self.local_window_size, tokens)
        windows = squared.padded(1, tokens + -tokens % size).split_axis(1, size)
        return _shares(windows).reshape(heads, -1)[:, :tokens]


def _shares(weights: Array) -> Array:
    return weights / weights.sum(-1).at_least(1e-37)[..., None]
