"""A model with a cache, which knows where each slot's next token goes."""

import contextlib
from collections.abc import Callable, Mapping, Sequence

import numpy as np
import paddle
from paddle import Tensor

from fastdeploy_ops.cache import PagedCache, _blocks
from fastdeploy_ops.engine._models.layers import Rows
from fastdeploy_ops.engine._models.transformer import Model
from fastdeploy_ops.presses._context import Inputs, Observer

BLOCK_SIZE = 64


def blocks_for(tokens: _blocks.Count) -> _blocks.Count:
    return _blocks.blocks_for(tokens, BLOCK_SIZE)


def last_row(rows: Tensor) -> Tensor:
    return rows[-1:]


class Runner:
    def __init__(self, model: Model, slots: int, longest: int, blocks: int, packed_blocks: int = 0) -> None:
        config, self.model = model.config, model
        shape, dtype = [blocks, BLOCK_SIZE, config.head_size], model.embeddings.dtype
        keys, values = paddle.empty(shape, dtype), paddle.empty(shape, dtype)
        sizes = {"layers": config.layers, "kv_heads": config.kv_heads, "slots": slots, "max_length": longest}
        self.cache = PagedCache(keys, values, **sizes, packed_blocks=packed_blocks)
        self._angles = [paddle.to_tensor(table) for table in config.rope.tables(longest)]
        self.positions = np.zeros(slots, np.int64)

    def feed(
        self,
        tokens: Tensor,
        counts: Sequence[int],
        wanted: Rows,
        observers: Mapping[int, Observer] | None = None,
        model: Model | None = None,
    ) -> Tensor:
        """A slot's observer is called after each layer's attention, and may change that layer's cache."""
        runs = [start + np.arange(count) for start, count in zip(self.positions, counts, strict=True)]
        positions, starts = paddle.to_tensor(np.concatenate(runs)), np.cumsum([0, *counts]).tolist()

        def attend(layer: int, normed: Callable[[], Tensor], qkv: Tensor) -> Tensor:
            q, k, v = self.model.layers[layer].split(qkv)
            with self.cache.step(counts, layer) if observers else contextlib.nullcontext():
                attended = self.cache.attend(
                    layer, q, k, v, positions, *self._angles, interleaved=self.model.info.interleaved
                )
            if observers:
                inputs = Inputs(q, k, normed())
                for slot, observe in observers.items():
                    observe(layer, inputs.part(starts[slot], starts[slot + 1]))
            return attended

        with contextlib.nullcontext() if observers else self.cache.step(counts):
            logits = (model or self.model).logits(tokens, attend, wanted)
        self.positions += counts
        return logits

    def feed_slot(
        self, slot: int, tokens: Tensor, observe: Observer | None, model: Model | None = None
    ) -> None:
        counts = [tokens.shape[0] * (other == slot) for other in range(len(self.positions))]
        self.feed(tokens, counts, last_row, {slot: observe} if observe else None, model)

    def fork(self, source: int, target: int) -> None:
        self.cache.fork(source, target)
        self.positions[target] = self.positions[source]

    def rewind(self, slot: int, tokens: int) -> None:
        self.cache.truncate(slot, self.cache.lengths(slot) - tokens)
        self.positions[slot] -= tokens
