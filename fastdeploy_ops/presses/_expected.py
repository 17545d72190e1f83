"""Scorers that predict what future queries will attend to."""

from dataclasses import dataclass

import numpy as np

from fastdeploy_ops._arrays import Array, Function, compute, concatenate, dot
from fastdeploy_ops._ops import internal
from fastdeploy_ops.presses import _settings as settings
from fastdeploy_ops.presses._context import Context
from fastdeploy_ops.presses._layer import Layer
from fastdeploy_ops.presses._math import (
    Sums,
    framed,
    gram,
    moment_sums,
    product_dtype,
    projected_squares,
    quadratic_forms,
    unit,
    whitening,
)
from fastdeploy_ops.presses._scorer import ScorerPress


def _mean_rotation(layer: Layer, count: int) -> Array:
    """Return [2, pairs]: the means of RoPE's cos and sin over the next `count` positions."""
    context = layer.context
    start = layer.next_position + (0 if layer.is_prefill else context.position_shift)
    notes = context.notes_of(_mean_rotation)
    if (start, count) not in notes:
        angles = context.angles(start + np.arange(count))
        cos, sin = (context.model.rope_gain * wave(angles).mean(0, np.float64) for wave in (np.cos, np.sin))
        notes.clear()
        notes[start, count] = Array.from_host([cos, sin], context.place)
    return notes[start, count]  # type: ignore[no-any-return]


def _future_forms(layer: Layer, sums: Sums, count: int) -> tuple[Array, Array]:
    """Return M [H, G, D, D] and b [H, G, D], for which k (M k + b) is a key's expected logit later on."""
    tensors = sums.squares.view(), sums.totals.view(), _mean_rotation(layer, count).view()
    matrices, offsets = internal.expected_forms(
        *tensors, sums.factor, sums.is_centred, layer.context.model.interleaved
    )
    _, heads, size = sums.totals.shape
    shape = layer.kv_heads, heads // layer.kv_heads, size
    return Array(matrices, (*shape, size)), Array(offsets, shape)


def only_means(means: Array) -> Sums:
    """Return the statistics of queries that have these means, [query heads, D], and no covariance."""
    return Sums(Array.full((1, *means.shape, means.shape[1]), 0, means.place), means[None])


def _later_queries(layer: Layer, sinks: int) -> Array:
    """Return the unrotated queries of the tokens after the sinks."""
    queries = layer._queries(rotated=False)
    return queries[:, :, max(queries.shape[2] - (layer.span - sinks), 0) :]


@dataclass
class ExpectedAttentionPress(ScorerPress):
    """Keeps the tokens that queries like the context's own would attend to at the next positions."""

    n_future_positions: int = settings.integer(512, 1, 2**20)
    n_sink: int = settings.integer(4)
    use_covariance: bool = settings.flag(True)
    use_vnorm: bool = settings.flag(True)
    epsilon: float = settings.number(0.0)
    _scores_ragged_heads = True

    @property
    def _shortest(self) -> tuple[int, str]:
        return self.n_sink, "n_sink"

    def _inputs_read(self, context: Context) -> int | None:
        return None

    def _statistics(self, layer: Layer) -> Sums:
        """Return the moments of the unrotated queries."""
        queries = _later_queries(layer, self.n_sink)
        return (
            moment_sums(queries)
            if self.use_covariance
            else only_means(queries.mean(2).reshape(-1, queries.shape[3]))
        )

    def _score(self, layer: Layer) -> Array:
        matrices, offsets = _future_forms(layer, self._statistics(layer), self.n_future_positions)
        keys, values = (dense[:, self.n_sink :] for dense in layer._stored)
        logits = (
            quadratic_forms(keys, matrices, offsets)
            if self.use_covariance
            else dot(keys[:, None], offsets[:, :, None])
        )
        weighed = values.view() if self.use_vnorm else None
        lengths = layer._head_lengths.view()
        return Array.of(internal.expected_scores(logits.view(), weighed, lengths, self.n_sink, self.epsilon))


@dataclass
class CapPress(ScorerPress):
    """Keeps the values that add most to those which the expected query would already read."""

    tau: float = settings.number(5.0)
    n_future_positions: int = settings.integer(512, 1, 2**20)
    n_sink: int = settings.integer(4)
    epsilon: float = settings.number(1e-6)

    @property
    def _shortest(self) -> tuple[int, str]:
        return self.n_sink, "n_sink"

    def _inputs_read(self, context: Context) -> None:
        return None

    def _score(self, layer: Layer) -> Array:
        keys, values = (dense[:, self.n_sink :] for dense in layer._stored)
        means = only_means(_later_queries(layer, self.n_sink).mean(2).reshape(-1, keys.shape[2]))
        query = unit(_future_forms(layer, means, self.n_future_positions)[1])
        cosines = dot(keys[:, None], query[:, :, None]) / keys.norms().at_least(1e-12)[:, None]
        logits = cosines.at_least(-1).at_most(1) * self.tau
        weights = logits.exp(minus=logits.max(2)[..., None])
        roots, dtype = (weights + self.epsilon).sqrt()[..., None], product_dtype(values)
        grams = [
            gram(compute(Function.MULTIPLY, values, roots[:, i], dtype=dtype))[:, None]
            for i in range(query.shape[1])
        ]
        inverses = whitening(concatenate(grams, 1).reshape(-1, *grams[0].shape[2:]), 1).split_axis(
            0, len(grams)
        )
        scores = (weights * projected_squares(values, inverses)).mean(1)
        return framed(scores, self.n_sink, 0, scores.max() + 1)
