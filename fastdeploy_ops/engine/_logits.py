"""The logits of given tokens."""

import numpy as np
import paddle
from numpy.typing import NDArray
from paddle import Tensor

from fastdeploy_ops._transfers import empty
from fastdeploy_ops.cache import PagedCache
from fastdeploy_ops.cache._blocks import blocks_for
from fastdeploy_ops.cache._elastic import BLOCK_SIZE
from fastdeploy_ops.engine._models.layers import all_rows, to_float32
from fastdeploy_ops.engine._models.transformer import Model


def all_logits(model: Model, tokens: list[int]) -> NDArray[np.float32]:
    """They come from one pass, through a separate cache."""
    config, like, count = model.config, model.embeddings, len(tokens)
    shape = [config.kv_heads * blocks_for(count, BLOCK_SIZE), BLOCK_SIZE, config.head_size]
    keys, values = (empty(shape, like.dtype, like.place) for _ in range(2))
    # No later step reads it, so all layers take turns in the room of one.
    cache = PagedCache(keys, values, layers=1, kv_heads=config.kv_heads, slots=1, max_length=count)
    arrays = np.array(tokens), np.arange(count), *config.rope.tables(count)
    ids, positions, cos, sin = (paddle.to_tensor(array, place=like.place) for array in arrays)

    def attend(layer: int, _: object, qkv: Tensor) -> Tensor:
        q, k, v = model.layers[layer].split(qkv)
        return cache.attend(0, q, k, v, positions, cos, sin, interleaved=model.info.interleaved)

    with cache.step([count]):
        return to_float32(model.logits(ids, attend, all_rows))


def kl_divergence(logits: NDArray[np.float32], other_logits: NDArray[np.float32]) -> float:
    """Return that of the other distribution from the first, as a mean over the rows."""
    first, other = (rows.astype(np.float64) - rows.max(1, keepdims=True) for rows in (logits, other_logits))
    first, other = (rows - np.log(np.exp(rows).sum(1, keepdims=True)) for rows in (first, other))
    return max(float((np.exp(first) * (first - other)).sum(1).mean()), 0.0)
