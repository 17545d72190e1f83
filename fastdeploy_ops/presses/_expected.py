"""Scorers that predict what future queries will attend to."""

from dataclasses import dataclass

import numpy as np

from fastdeploy_ops._arrays import Array, Function, compute, concatenate, dot, where
from fastdeploy_ops.presses import _settings as settings
from fastdeploy_ops.presses._context import Context
from fastdeploy_ops.presses._layer import Layer
from fastdeploy_ops.presses._math import (
    framed,
    gram,
    product_dtype,
    projected_squares,
    quadratic_forms,
    query_moments,
    unit,
    whitening,
)
from fastdeploy_ops.presses._scorer import ScorerPress


def _mean_rotation(layer: Layer, count: int) -> Array:
    """[2, 2, pairs]: the mean of RoPE's matrix for each pair of channels, over the next `count` positions."""
    context = layer.context
    start = layer.next_position + (0 if layer.is_prefill else context.position_shift)
    notes = context.notes_of(_mean_rotation)
    if (start, count) not in notes:
        angles = context.angles(start + np.arange(count))
        cos, sin = (context.model.rope_gain * wave(angles).mean(0, np.float64) for wave in (np.cos, np.sin))
        notes.clear()
        notes[start, count] = Array.from_host([[cos, -sin], [sin, cos]], context.place)
    return notes[start, count]  # type: ignore[no-any-return]


def _turned(context: Context, vectors: Array, rotation: Array) -> Array:
    """The last axis of [count, rows, D], times the rotation. Channels past its pairs stay as they are."""
    pairs = rotation.shape[2]
    rotated = vectors[..., : 2 * pairs]
    if context.model.interleaved:
        turned = dot(rotated.split_axis(2, 2)[..., None, :], rotation.transpose(2, 0, 1))
    else:
        turned = dot(rotated.split_axis(2, pairs)[:, :, None], rotation, 3)
    turned = turned.reshape(*rotated.shape)
    return turned if rotated.shape == vectors.shape else concatenate([turned, vectors[..., 2 * pairs :]], 2)


def _later_queries(layer: Layer, sinks: int) -> Array:
    """Unrotated, and without the sinks' own."""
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

    def _own_inputs(self, context: Context) -> int | None:
        return None

    def _statistics(self, layer: Layer) -> tuple[Array, Array | None]:
        """The unrotated queries' mean, [H, G, D], and covariance."""
        queries = _later_queries(layer, self.n_sink)
        return query_moments(queries) if self.use_covariance else (queries.mean(2), None)

    def _logits(self, layer: Layer) -> Array:
        mean, covariance = self._statistics(layer)
        context, keys = layer.context, layer._keys[:, self.n_sink :]
        rotation, size = _mean_rotation(layer, self.n_future_positions), context.head_size
        mean = _turned(context, mean, rotation) * size**-0.5
        if covariance is None:
            return dot(keys[:, None], mean[:, :, None])
        half = _turned(context, (covariance / (2 * size)).reshape(-1, size, size), rotation)
        matrices = _turned(context, half.transpose(0, 2, 1), rotation)
        return quadratic_forms(keys, matrices.reshape(*covariance.shape), mean)

    def _score(self, layer: Layer) -> Array:
        logits = self._logits(layer)
        if not layer._is_even:
            logits = where(layer._exists()[:, None, self.n_sink :], logits, -np.inf)
        scores = logits.softmax().mean(1)
        if self.use_vnorm:
            scores = (scores + self.epsilon if self.epsilon else scores) * layer._values[
                :, self.n_sink :
            ].norms()
        return framed(scores, self.n_sink, 0, scores.max() + 1)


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

    def _own_inputs(self, context: Context) -> None:
        return None

    def _score(self, layer: Layer) -> Array:
        keys, values = (dense[:, self.n_sink :] for dense in layer._stored)
        mean = _later_queries(layer, self.n_sink).mean(2)
        query = unit(_turned(layer.context, mean, _mean_rotation(layer, self.n_future_positions)))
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
