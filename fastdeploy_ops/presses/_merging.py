"""Merging folds evicted values into the survivors with the nearest keys."""

from dataclasses import dataclass

import paddle

from fastdeploy_ops._arrays import Array, Function, Reduction, matmul, reduce, where
from fastdeploy_ops.presses import _settings as settings
from fastdeploy_ops.presses._layer import Layer
from fastdeploy_ops.presses._math import pieces, unit
from fastdeploy_ops.presses._wrappers import Wrapper, even_parts

_LEAST_NORM = 1e-6


@dataclass
class MergingPress(Wrapper):
    """Merging evicts as `press` does, and adds each evicted value to the survivor with the nearest key.

    A token merges if their cosine reaches `similarity_threshold` and is in its head's best `merge_fraction`.
    """

    similarity_threshold: float = settings.number(0.0, 0, 1)
    merge_fraction: float = settings.number(1.0, 1e-30, 1)

    def _cut(self, layer: Layer) -> None:
        counts = self.press._counts(layer).clip(max=layer.lengths)
        keep = layer.best(self.press._scores(layer), counts)
        order, context = keep.falling_order(), layer.context
        merged = Array.full(
            (layer.kv_heads, int(counts.max()), context.head_size), 0, context.place, context.dtype
        )
        for heads, part in even_parts(layer):
            kept = int(counts[heads.start])
            merged[heads, :kept] = self._merged(part, order[heads, :kept], order[heads, kept : part.length])
        layer.evict(keep)
        layer._replace_values(merged)

    def _merged(self, layer: Layer, survivors: Array, evicted: Array) -> Array:
        """Return the survivors' values, from the places of both kinds of token."""
        kept_values, values = layer._values.take(survivors, 1), layer._values.take(evicted, 1)
        if not evicted.shape[1]:
            return kept_values
        places = layer.context._places(survivors.shape[1])
        parts = [*pieces(evicted.shape[1], layer.kv_heads * len(places), values)]
        kept_keys, keys = (unit(layer._keys.take(tokens, 1), _LEAST_NORM) for tokens in (survivors, evicted))
        cosines, targets = (Array.empty(evicted.shape, values.place) for _ in range(2))
        for part in parts:
            pairs = matmul(keys[:, part], kept_keys, transpose_b=True)
            cosines[:, part] = best = pairs.max(2)
            targets[:, part] = reduce(
                Reduction.MINIMUM, 2, Function.WHERE, pairs >= best[..., None], places, len(places)
            )

        norms = values.norms()
        weights = cosines * norms / (norms + kept_values.norms().take(targets, 1) + _LEAST_NORM)
        weights = where(cosines >= self._least_cosine(cosines), weights, 0)
        sums, totals = kept_values.astype(paddle.float32), Array.full(survivors.shape, 1, values.place)
        for part in parts:
            target = targets[:, part, None]
            spread = where((target <= places) & (target >= places), weights[:, part, None], 0)
            sums, totals = sums + matmul(spread, values[:, part], transpose_a=True), totals + spread.sum(1)
        return sums / totals[..., None]

    def _least_cosine(self, cosines: Array) -> Array | float:
        if self.merge_fraction == 1:
            return self.similarity_threshold
        rising = cosines.take(cosines.falling_order(), 1)[:, ::-1]
        lower, share = divmod((1 - self.merge_fraction) * (cosines.shape[1] - 1), 1)
        below, above = (rising[:, min(int(lower) + step, cosines.shape[1] - 1), None] for step in (0, 1))
        return (below + (above - below) * share).at_least(self.similarity_threshold)
