"""Many presses protect a head's two ends: its first tokens, the sinks, and its newest ones."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from fastdeploy_ops._arrays import Array, multiply_add, where
from fastdeploy_ops.cache._blocks import Ints
from fastdeploy_ops.presses._context import Context
from fastdeploy_ops.presses._heads import Marks
from fastdeploy_ops.presses._layer import Layer

# Ordered scores are this share apart. That is at least two steps of float32, so no two round to one.
_STEP = 2.0**-22
# Larger scores count as this one, which leaves room above it.
_CEILING = 2.0**100


class Ends(NamedTuple):
    """These count the first and the newest tokens of a head that a press protects."""

    sinks: int
    newest: Ints | int


def ends_of(layer: Layer, first: int, newest: ArrayLike) -> Array:
    """Mark each head's `first` and `newest` tokens. If that would empty the layer, each keeps its last."""
    lengths, context = layer.lengths, layer.context
    newest = np.maximum(newest, 0 if first or np.any(np.minimum(newest, lengths) > 0) else 1)
    places = context._places(layer.length)
    keep = (places < first) | (places >= context._array(lengths - newest)[:, None])
    return Marks(keep, np.minimum(first + newest, lengths))


def top_score(scores: Array, axis: int | None = None) -> Array:
    """Return the largest score that is not NaN."""
    return where(scores >= -np.inf, scores, -np.inf).max(axis).at_most(_CEILING)


def ends_first(
    context: Context, scores: Array, sinks: int, protected: int, lengths: ArrayLike, tolerance: float = 0
) -> Array:
    """Order each head's tokens that share its top score, for a budget that cannot hold them all.

    Selection prefers the lower index and the lower head, so it would evict the newest tokens. This puts the
    newest first, and lets the `sinks` take turns with them. Up to `protected` scores of each head rise, by
    so little that their sums and products stay as good as unchanged. Scores tie within the share `tolerance`.
    """
    places = context._places(scores.shape[-1])
    ages = context._array(np.subtract(lengths, 1))[..., None] - places
    turns = where(places < sinks, (places + 0.5).at_most(ages), ages)
    top = top_score(scores, -1)[..., None]
    size = top.at_least(top * -1).at_least(1)
    raised = multiply_add((protected - turns).at_least(0), size * (2 * _STEP), top)
    return where(scores >= multiply_add(size, -tolerance, top), raised, scores)
