"""Marks that follow from the tokens' places alone."""

import numpy as np
from numpy.typing import ArrayLike

from fastdeploy_ops._arrays import Array
from fastdeploy_ops.presses._heads import Marks
from fastdeploy_ops.presses._layer import Layer


def ends_of(layer: Layer, first: int, newest: ArrayLike) -> Array:
    """Mark each head's `first` and `newest` tokens. If that would empty the layer, each keeps its last."""
    lengths, context = layer.lengths, layer.context
    newest = np.maximum(newest, 0 if first or np.any(np.minimum(newest, lengths) > 0) else 1)
    places = context._places(layer.length)
    keep = (places < first) | (places >= context._array(lengths - newest)[:, None])
    return Marks(keep, np.minimum(first + newest, lengths))
