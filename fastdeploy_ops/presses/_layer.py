"""One layer of one request: what a scorer reads, and how a press changes it."""

import copy
from functools import cached_property
from typing import Any

import numpy as np
import paddle
from numpy.typing import ArrayLike
from paddle import Tensor

from fastdeploy_ops import _ops as ops
from fastdeploy_ops._checks import refuse
from fastdeploy_ops.cache._blocks import Flags, Ints, blocks_for
from fastdeploy_ops.presses._context import Context, Inputs

_PART_BLOCK = 16


class Layer:
    """H KV heads of T tokens, each head read by G query heads of D channels. Tensors are float32.

    Attributes:
        index: Of the layer, from 0.
        heads: Which of the model's KV heads these are. Heads of unequal length are scored one at a time.
        lengths: Each head's tokens.
        span: The tokens that the layer has been given, evicted ones included.
        next_position: That of the token which comes next, without `Context.position_shift`.
    """

    def __init__(self, context: Context, index: int, inputs: Inputs, is_prefill: bool = True) -> None:
        self.context = context
        self.index = index
        self.inputs = inputs
        self.heads = slice(0, context.kv_heads)
        self._history = context._histories[index]
        self.next_position = self._history.fed
        self.is_prefill = is_prefill
        self.span = self._history.fed
        # The position after the inputs' last row, and for a part of the layer, its tokens.
        self._inputs_end = self.next_position
        self._whole: Layer | None = None
        self._tokens = slice(0, None)
        self._reload()

    @classmethod
    def _all_of(cls, context: Context) -> list["Layer"]:
        """Every layer as it is now, without inputs."""
        return [cls(context, index, Inputs()) for index in range(context.layers)]

    @classmethod
    def of_probe(cls, context: Context, index: int, inputs: Inputs) -> "Layer":
        """The layer, with the inputs of tokens that came after it and were not kept."""
        layer = cls(context, index, inputs, is_prefill=False)
        layer._inputs_end += inputs.rows
        return layer

    def _reload(self) -> None:
        self.lengths: Ints = self.context.cache.lengths(self.context.slot)[self.index]
        self._rows = self._history.rows if self.is_prefill else None
        self._forget()

    def _forget(self) -> None:
        for name in ("_stored", "arguments", "keys", "values"):
            self.__dict__.pop(name, None)

    @property
    def length(self) -> int:
        """T, the longest head's tokens."""
        return int(self.lengths.max())

    @property
    def kv_heads(self) -> int:
        return len(self.lengths)

    @cached_property
    def keys(self) -> Tensor:
        """[H, T, D], rotated. From a 4-bit cache, they are the restored ones."""
        return self._widened("keys", self._stored[0])

    @cached_property
    def values(self) -> Tensor:
        """[H, T, D]."""
        return self._widened("values", self._stored[1])

    @cached_property
    def _stored(self) -> list[Tensor]:
        if self._whole is None:
            return self.context.cache.read(self.context.slot, self.index)
        return [dense[self.heads, self._tokens] for dense in self._whole._stored]

    @cached_property
    def arguments(self) -> dict[str, Any]:
        """Keywords for the scoring ops, with B = 1 and the `length`."""
        if self._whole is None:
            return self.context.cache.arguments(self.index, self.context.slot) | {"length": self.length}
        # A part starts anywhere in a block, so it gets a small pool of its own.
        blocks = blocks_for(self.length, _PART_BLOCK)
        size = self.context.head_size
        pool = padded(self.keys, 1, blocks * _PART_BLOCK).astype(self.context.dtype)
        pool = pool.reshape([-1, _PART_BLOCK, size])
        values = padded(self.values, 1, blocks * _PART_BLOCK).astype(self.context.dtype).reshape(pool.shape)
        tables = self.context.tensor(np.arange(self.kv_heads * blocks).reshape(1, -1, blocks), "int32")
        names = "key_cache", "value_cache", "block_tables", "cache_lens", "length"
        return dict(
            zip(names, (pool, values, tables, self.for_heads(self.lengths), self.length), strict=True)
        )

    def queries(self, last: int | None = None, *, rotated: bool = True) -> Tensor:
        """[H, G, n, D], for the newest tokens that the layer was given, whether cached or evicted."""
        return self._by_head("queries", self._newest("q", last, rotated))

    def new_keys(self, *, rotated: bool = True) -> Tensor:
        """[H, n, D], for the same tokens, and exact."""
        return self._by_head("new_keys", self._newest("k", None, rotated)).squeeze(1)

    @property
    def hidden(self) -> Tensor:
        """[n, width], the attention block's input for the same tokens."""
        return self._widened("hidden", self._given("hidden"))

    def window(self, size: int) -> Tensor:
        """The last `size` rotated queries, or as many as there are, for `window_attention_scores`."""
        rows = self._newest("q", size, rotated=True)
        if self.kv_heads < self.context.kv_heads:
            width = rows.shape[1] // self.context.kv_heads
            rows = rows[:, self.heads.start * width : self.heads.stop * width].contiguous()
        return rows.reshape([1, *rows.shape])

    def of_cached(self, per_token: Tensor) -> Tensor:
        """From [H, n, ...] for the prefill's tokens, pick [H, T, ...] for those that are still cached."""
        if self._rows is None:
            return per_token
        self.context._require_paddle_kernels("Layer.of_cached")
        rows = self._rows + per_token.shape[1] * np.arange(self.kv_heads)[:, None]
        picked = paddle.gather(per_token.flatten(0, 1), self.context.tensor(rows.ravel(), "int64"))
        return picked.reshape([*rows.shape, *per_token.shape[2:]])

    @property
    def output_weights(self) -> Tensor:
        """[H, G, D, width]: what multiplies each query head's output."""
        if (weights := self.context.model.output_weights) is None:
            refuse("ModelInfo", "output_weights", "a matrix for each layer, since the press reads it", None)
        shape = [self.context.kv_heads, -1, self.context.head_size, weights[self.index].shape[1]]
        return self._widened("output_weights", weights[self.index].reshape(shape)[self.heads])

    def rng(self) -> "np.random.Generator":  # Quoted, since loading np.random can crash Paddle 2.6.2.
        """Numbers that depend on the request's seed and on this place in it, and on nothing else."""
        place = self.index, self.heads.start, self._tokens.start, self.length, self.next_position
        return np.random.default_rng([self.context.seed % 2**64, *place])

    def sketch(self, *shape: int) -> Tensor:
        """Random normal matrices that keep a row's norm on average."""
        return self.context.tensor(self.rng().standard_normal(shape) / shape[-1] ** 0.5)

    def for_heads(self, counts: ArrayLike) -> Tensor:
        """One count or one for each head, as the ops take them."""
        return self.context.tensor(np.broadcast_to(counts, (1, self.kv_heads)), "int32")

    def part(self, start: int, end: int, heads: slice | None = None) -> "Layer":
        """Some of the tokens, and of the heads, as a read-only sequence of their own."""
        heads = heads or slice(0, self.kv_heads)
        part = copy.copy(self)
        part._forget()
        part._whole = self._whole or self
        part._tokens = slice(self._tokens.start + start, self._tokens.start + end)
        part.heads = slice(self.heads.start + heads.start, self.heads.start + heads.stop)
        part.lengths = np.full(heads.stop - heads.start, end - start)
        if self._rows is not None:
            part._rows = self._rows[heads, start:end]
        elif self.is_prefill and self.inputs.rows:
            skipped = self.length - self.inputs.rows
            part.inputs = self.inputs.part(max(start - skipped, 0), max(end - skipped, 0))
            part.span = end - start
            part._inputs_end = self._inputs_end - (self.length - end)
        return part

    def as_newest(self) -> "Layer":
        """The part, with its queries at the whole's last positions, and nothing after its own length."""
        moved = copy.copy(self)
        moved._inputs_end = self.next_position
        moved.next_position = self.length
        return moved

    @property
    def positions(self) -> Ints:
        """[H, T]: where each key of the prefill is rotated to."""
        return self._or_untouched(self._history.positions)

    def evict(self, keep: Tensor | Flags) -> None:
        """Keep the tokens that bool [H, N] marks, and all past N. The others' blocks are freed."""
        self._require_whole()
        keep = keep.reshape([1, *keep.shape])
        self.context.cache.compact(self.index, keep, self.context.slot)
        if self.is_prefill:
            marks = np.asarray(keep)[0]
            history = self._history
            history.positions = _survivors(self.positions, marks, self.lengths)
            history.rows = _survivors(self._or_untouched(history.rows), marks, self.lengths)
        self._reload()

    def replace_keys(self, keys: Tensor, positions: Ints | None = None) -> None:
        """Store new keys, [H, T, D], which may be rotated to new positions."""
        self._require_whole()
        self.context.cache.write_keys(self.context.slot, self.index, keys.astype(self.context.dtype))
        if positions is not None:
            self._history.positions = positions
        self._reload()

    def best(self, scores: Tensor, counts: ArrayLike) -> Tensor:
        """Mark each head's `counts` best tokens, from scores [H, T]."""
        batch = scores.reshape([1, *scores.shape])
        keep = ops.select_per_head(batch, self.for_heads(self.lengths), self.for_heads(counts))
        return keep.reshape(scores.shape)

    def _require_whole(self) -> None:
        if self._whole is not None:
            raise RuntimeError("Layer: expected a whole layer to change, got a part of one")

    def _or_untouched(self, known: Ints | None) -> Ints:
        """Tokens that were added after the last eviction get the numbers that they would have had."""
        numbers = np.tile(np.arange(self.length), (self.kv_heads, 1))
        if known is not None:
            numbers[:, : known.shape[1]] = known[:, : self.length]
        return numbers

    def _given(self, name: str) -> Tensor:
        rows: Tensor | None = getattr(self.inputs, name)
        if rows is None or not rows.shape[0]:
            refuse("Press.compress", name, "a row for each new token, since the press reads it", None)
        return rows

    def _newest(self, name: str, count: int | None, rotated: bool) -> Tensor:
        rows = self._given(name)
        rows = rows if count is None else rows[max(rows.shape[0] - count, 0) :]
        if not rotated:
            return rows
        end = self._inputs_end + (0 if self.is_prefill else self.context.position_shift)
        return self.context.rotate(rows, np.arange(end - rows.shape[0], end))

    def _widened(self, name: str, tensor: Tensor) -> Tensor:
        self.context._require_paddle_kernels(f"Layer.{name}")
        return tensor.astype("float32")

    def _by_head(self, name: str, rows: Tensor) -> Tensor:
        heads = rows.reshape([rows.shape[0], self.context.kv_heads, -1, self.context.head_size])
        return self._widened(name, heads[:, self.heads]).transpose([1, 2, 0, 3])


def padded(tensor: Tensor, axis: int, size: int) -> Tensor:
    """Extend an axis to `size`, with zeros."""
    shape = list(tensor.shape)
    shape[axis] = size - shape[axis]
    return paddle.concat([tensor, paddle.zeros(shape, tensor.dtype)], axis) if shape[axis] else tensor


def _survivors(numbers: Ints, marks: Flags, lengths: Ints) -> Ints:
    """Each head's marked numbers, at its front."""
    keep = np.arange(numbers.shape[1]) < lengths[:, None]
    keep[:, : marks.shape[1]] &= marks[:, : keep.shape[1]]
    counts = keep.sum(1, keepdims=True)
    survivors = np.zeros((len(keep), counts.max()), np.int64)
    survivors[np.arange(counts.max()) < counts] = numbers[keep]
    return survivors
