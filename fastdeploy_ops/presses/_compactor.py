"""Compactor and its two parts do not depend on the question."""

from dataclasses import dataclass

from fastdeploy_ops._arrays import Array, Function, compute, multiply_add
from fastdeploy_ops.cache._blocks import Ints
from fastdeploy_ops.presses import _settings as settings
from fastdeploy_ops.presses._ends import Ends
from fastdeploy_ops.presses._layer import Layer
from fastdeploy_ops.presses._math import (
    framed,
    gram,
    product_dtype,
    projected_squares,
    received_attention,
    standardized,
    whitening,
)
from fastdeploy_ops.presses._scorer import ScorerPress

_RIDGE = 0.01


def _attention_within_chunks(layer: Layer, size: int) -> Array:
    queries, tokens = layer._queries(), layer.length
    if layer._has_gaps:
        queries = layer._of_cached(queries.transpose(0, 2, 1, 3)).transpose(0, 2, 1, 3)
    received = received_attention(queries, layer._keys, layer._head_lengths, chunk=size, scale=1).mean(1)
    # The zero queries that pad the last chunk spread their weight evenly.
    if padding := -tokens % size:
        received[:, tokens // size * size :] += padding / size
    spread = framed(received * layer._values.norms(), 1, 1, 0)
    neighbours = Array(spread.source, (layer.kv_heads, 3, tokens), (tokens + 2, 1, 1))
    return standardized(neighbours.mean(1))


def _leverages(layer: Layer, columns: int) -> Array:
    keys = layer._of_cached(layer._new_keys(rotated=False))
    centred = compute(Function.SUBTRACT, keys, keys.mean(1)[:, None], dtype=product_dtype(keys))
    scatters = gram(centred)
    matrices = whitening(scatters, _RIDGE, layer._sketch(layer.kv_heads, keys.shape[2], columns))
    return standardized(projected_squares(centred, matrices[:, None])[:, 0])


@dataclass
class NonCausalAttnPress(ScorerPress):
    """NonCausalAttn keeps what gets most attention within its chunk, without a causal mask."""

    chunk_size: int = settings.integer(256, 1, 2**14)
    _reads_every_input = True

    def _score(self, layer: Layer) -> Array:
        return _attention_within_chunks(layer, self.chunk_size)


@dataclass
class LeverageScorePress(ScorerPress):
    """LeverageScore keeps the unrotated keys that are outliers, by their leverage in a random sketch."""

    sketch_dimension: int = settings.integer(48, 1, 2**12)
    _reads_every_input = True

    def _score(self, layer: Layer) -> Array:
        return _leverages(layer, self.sketch_dimension)


@dataclass
class CompactorPress(ScorerPress):
    """Compactor adds `blending` times LeverageScore to NonCausalAttn. By default, `blending` is the ratio."""

    sink_size_start: int = settings.integer(8)
    sink_size_end: int = settings.integer(4)
    chunk_size: int = settings.integer(256, 1, 2**14)
    sketch_dimension: int = settings.integer(48, 1, 2**12)
    blending: float | None = settings.number(None)
    _reads_every_input = True

    def _protected(self, lengths: Ints) -> Ends:
        # The best token between the ends ties with them.
        return Ends(self.sink_size_start, self.sink_size_end + 1)

    def _score(self, layer: Layer) -> Array:
        if layer.length <= self.sink_size_start + self.sink_size_end:
            return Array.full((layer.kv_heads, layer.length), 0, layer.context.place)
        middle = layer.part(self.sink_size_start, layer.length - self.sink_size_end)
        blending = self._ratio_of(layer.length) if self.blending is None else self.blending
        attention = _attention_within_chunks(middle, self.chunk_size)
        scores = multiply_add(_leverages(middle, self.sketch_dimension), blending, attention)
        return framed(scores, self.sink_size_start, self.sink_size_end, scores.max())
