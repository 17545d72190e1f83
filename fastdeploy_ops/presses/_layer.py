"""One layer of one request: what a scorer reads, and how a press changes it."""

import copy
import math
from functools import cached_property
from typing import Any

import numpy as np
import paddle
from numpy.typing import ArrayLike
from paddle import Tensor

from fastdeploy_ops import _ops as ops
from fastdeploy_ops._arrays import Array
from fastdeploy_ops._checks import refuse
from fastdeploy_ops._ops import internal
from fastdeploy_ops._paddle_kernels import computing_place
from fastdeploy_ops._transfers import empty, uploaded
from fastdeploy_ops.cache._blocks import Flags, Ints, blocks_for
from fastdeploy_ops.presses._context import Context
from fastdeploy_ops.presses._heads import Heads, Marks
from fastdeploy_ops.presses._history import Inputs

_PART_BLOCK = 16
_DERIVED = {"lengths", "length", "_is_even", "_lens", "_stored", "_arguments", "arguments", "keys", "values"}


class Layer(Heads):
    """H KV heads of T tokens, each head read by G query heads of D channels.

    Its tensors are float32. On a GPU that Paddle has no kernels for, they are copies on the CPU.

    Attributes:
        index: Of the layer, from 0.
        heads: Which of the model's KV heads these are. A scorer gets heads of unequal length one at a time.
        inputs: The rows of q, k and hidden that the call was given, after those of earlier chunks.
        span: The tokens that the layer has been given, evicted ones included.
        next_position: That of the token which comes next, without `Context.position_shift`.
    """

    def __init__(self, context: Context, index: int, inputs: Inputs, is_prefill: bool = True) -> None:
        self.context = context
        self.index = index
        self.inputs = inputs
        self.heads = slice(0, context.kv_heads)
        self._history = context._histories[index]
        self.next_position = self.span = self._history.fed
        self.is_prefill = is_prefill
        # The position after the inputs' last row, and for a part, where each head's tokens start.
        self._inputs_end = self.next_position
        self._whole: Layer | None = None
        self._starts = [0] * context.kv_heads
        self._picked_from: tuple[Layer, Array] | None = None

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

    @cached_property
    def lengths(self) -> Ints:  # type: ignore[override]
        """Each head's tokens."""
        lengths: Ints = self.context.cache._lengths(self.index, (self.context.slot,))[0]
        return lengths

    @cached_property
    def keys(self) -> Tensor:
        """[H, T, D], rotated. From a 4-bit cache, they are the restored ones."""
        return self._exposed(self._keys)

    @cached_property
    def values(self) -> Tensor:
        """[H, T, D]."""
        return self._exposed(self._values)

    @cached_property
    def arguments(self) -> dict[str, Any]:
        """Keywords for the scoring ops, with B = 1 and the `length`."""
        return {
            name: Array.of(x).copy().tensor() if "lens" in name else x for name, x in self._arguments.items()
        }

    def queries(self, last: int | None = None, *, rotated: bool = True) -> Tensor:
        """[H, G, n, D], for the newest tokens that the layer was given, whether cached or evicted."""
        return self._exposed(self._queries(last, rotated))

    def new_keys(self, *, rotated: bool = True) -> Tensor:
        """[H, n, D], for the same tokens, and exact."""
        return self._exposed(self._new_keys(rotated))

    @property
    def hidden(self) -> Tensor:
        """[n, width], the attention block's input for the same tokens."""
        return self._exposed(self._hidden)

    @property
    def output_weights(self) -> Tensor:
        """[H, G, D, width]: what multiplies each query head's output."""
        return self._exposed(self._output_weights)

    def window(self, size: int) -> Tensor:
        """The last `size` rotated queries, or as many as there are, for `window_attention_scores`."""
        return self._window(size)

    def of_cached(self, per_token: Tensor) -> Tensor:
        """From [H, n, ...] for the prefill's tokens, pick [H, T, ...] for those that are still cached."""
        if not self._has_gaps:
            return per_token
        picked = self._of_cached(Array.of(self._beside_cache(per_token))).tensor()
        return picked._copy_to(per_token.place, True)  # type: ignore[no-any-return]

    @property
    def positions(self) -> Ints:
        """[H, T]: where each key of the prefill is rotated to."""
        return self._positions.numpy().astype(np.int64)

    def rng(self) -> "np.random.Generator":  # Quoted, since loading np.random can crash Paddle 2.6.2.
        """Numbers that depend on the request's seed and on this place in it, and on nothing else."""
        place = self.index, self.heads.start, self._starts[0], self.length, self.next_position
        return np.random.default_rng([self.context.seed % 2**64, *place])

    def sketch(self, *shape: int) -> Tensor:
        """Random normal matrices that keep a row's norm on average."""
        flat = empty([math.prod(shape)], paddle.float32, self.context.place)
        internal.fill_normal(flat, int(self.rng().integers(2**53)), shape[-1] ** -0.5)
        numbers = Array(flat, shape)
        # A user's code runs with the CPU as Paddle's device if it cannot use the GPU.
        return self._exposed(numbers) if paddle.get_device() == "cpu" else numbers.tensor()

    def for_heads(self, counts: ArrayLike) -> Tensor:
        """One count or one for each head, as the ops take them."""
        return self.context.tensor(np.broadcast_to(counts, (1, self.kv_heads)), "int32")

    def part(self, start: int, end: int, heads: slice | None = None) -> "Layer":
        """Some of the tokens, and of the heads, as a read-only sequence of their own."""
        heads = heads or slice(0, self.kv_heads)
        part = self._view(heads, [first + start for first in self._starts[heads]], end - start)
        if self.is_prefill and self.inputs.rows and not self._has_gaps:
            skipped = self.length - self.inputs.rows
            part.inputs = self.inputs.part(max(start - skipped, 0), max(end - skipped, 0))
            part.span = end - start
            part._inputs_end = self._inputs_end - (self.length - end)
        return part

    def newest(self, count: int) -> "Layer":
        """Each head's last tokens, as such a sequence. After a step, they can be those of its call."""
        count = min(count, int(self.lengths.min()))
        part = self._view(slice(0, self.kv_heads), (self.lengths - count + self._starts).tolist(), count)
        part.span = count
        return part

    def as_newest(self) -> "Layer":
        """The part, with its queries at the whole's last positions, and nothing after its own length."""
        moved = copy.copy(self)
        moved._inputs_end = self.next_position
        moved.next_position = self.length
        return moved

    def evict(self, keep: Tensor | Flags | Array) -> None:
        """Keep the tokens that bool [H, N] marks, and all past N. The others' blocks are freed."""
        self._require_whole()
        cache, slot = self.context.cache, self.context.slot
        if isinstance(keep, Array):
            counts = keep.counts[None] if isinstance(keep, Marks) else None
            cache._compact(self.index, (slot,), self._as_batch(keep), counts)
            return self._note_eviction(keep)
        self.lengths  # noqa: B018  The history needs those from before.
        cache.compact(self.index, keep.reshape([1, *keep.shape]), slot)
        # The caller may change its marks.
        marks = self._beside_cache(keep) if isinstance(keep, Tensor) else uploaded(keep, self.context.place)
        self._note_eviction(Array.of(marks).copy())

    def replace_keys(self, keys: Tensor, positions: Ints | None = None) -> None:
        """Store new keys, [H, T, D], which may be rotated to new positions."""
        on_device = None if positions is None else Array.from_host(positions, self.context.place, np.int32)
        self._replace_keys(Array.of(self._beside_cache(keys)), on_device)

    def replace_values(self, values: Tensor) -> None:
        """Store new values, [H, T, D]."""
        self._replace_values(Array.of(self._beside_cache(values)))

    # The built-in presses use what follows. It is on the cache's device, in the dtype that it came in.

    @property
    def _keys(self) -> Array:
        return self._stored[0]

    @property
    def _values(self) -> Array:
        return self._stored[1]

    @cached_property
    def _stored(self) -> list[Array]:
        if self._picked_from:
            source, places = self._picked_from
            return [dense.take(places, 1) for dense in source._stored]
        whole, first = self._whole or self, min(self._starts)
        count = max(self._starts) - first + self.length
        if whole is not self and (self.heads != whole.heads or "_stored" in vars(whole)):
            both = [dense[self.heads, first : first + count] for dense in whole._stored]
        else:
            arguments: dict[str, Any] = whole._arguments | {"length": count, "first": first}
            both = [*map(Array.of, ops.read_cache(**arguments))]
        if count == self.length:
            return both
        places = self.context._array(self._starts)[:, None] - first + self.context._places(self.length)
        return [dense.take(places, 1) for dense in both]

    @cached_property
    def _arguments(self) -> dict[str, Any]:
        context, whole = self.context, self._whole
        if whole is None:
            return context.cache._arguments(self.index, (context.slot,)) | {"length": self.length}
        if self.heads == whole.heads and not any(self._starts) and not self._picked_from:
            return whole._arguments | {"length": self.length}
        # A part starts anywhere in a block, so it gets a small pool of its own.
        blocks = blocks_for(self.length, _PART_BLOCK)
        shape = self.kv_heads * blocks, _PART_BLOCK, context.head_size
        pools = (dense.padded(1, blocks * _PART_BLOCK).tensor(*shape) for dense in self._stored)
        tables = context._places(shape[0]).copy(paddle.int32).tensor(1, self.kv_heads, blocks)
        names = "key_cache", "value_cache", "block_tables", "cache_lens", "length"
        return dict(zip(names, (*pools, tables, self._lens, self.length), strict=True))

    def _queries(self, last: int | None = None, rotated: bool = True) -> Array:
        return self._by_head(self._newest_rows("q", last, rotated))

    def _new_keys(self, rotated: bool = True) -> Array:
        return self._by_head(self._newest_rows("k", None, rotated))[:, 0]

    @property
    def _hidden(self) -> Array:
        return Array.of(self._given("hidden"))

    @property
    def _output_weights(self) -> Array:
        context = self.context
        if (weights := context.model.output_weights) is None:
            refuse("ModelInfo", "output_weights", "a matrix for each layer, since the press reads it", None)
        by_query_head = Array.of(self._beside_cache(weights[self.index])).split_axis(0, context.head_size)
        return by_query_head.split_axis(0, len(by_query_head) // context.kv_heads)[self.heads]

    def _window(self, size: int) -> Tensor:
        rows = self._newest_rows("q", size, rotated=True)
        if self.kv_heads == self.context.kv_heads:
            return rows.reshape([1, *rows.shape])
        by_head = Array.of(rows).split_axis(1, rows.shape[1] // self.context.kv_heads)[:, self.heads]
        return by_head.tensor(1, rows.shape[0], by_head.shape[1] * by_head.shape[2])

    @property
    def _has_gaps(self) -> bool:
        return bool(self._picked_from) or (self.is_prefill and self._history.has_evicted)

    def _of_cached(self, per_token: Array) -> Array:
        if self._picked_from:
            source, places = self._picked_from
            rows = source._cut_from(source._all_rows).take(places, 1) if source._has_gaps else places
            return per_token.take(rows, 1)
        return per_token.take(self._cut_from(self._all_rows), 1) if self._has_gaps else per_token

    @property
    def _all_rows(self) -> Array:
        return self._history.rows((self._whole or self).lengths, self.context.place)

    @property
    def _positions(self) -> Array:
        rows = self._all_rows  # It brings the positions up to date too.
        return self._cut_from(rows if self._history.positions is None else self._history.positions)

    def _cut_from(self, whole: Array) -> Array:
        return whole[self.heads, self._starts[0] : self._starts[0] + self.length]

    def _sketch(self, *shape: int) -> Array:
        return Array.of(self._beside_cache(self.sketch(*shape)))

    @property
    def _head_lengths(self) -> Array:
        return Array(self._lens, (self.kv_heads,))

    def _exists(self) -> Array:
        """[H, T]: whether the place is before its head's end."""
        return self.context._places(self.length) < self._head_lengths[:, None]

    def _unscored_flags(self) -> Tensor:
        flags = self.context._unscored
        if not flags or flags[-1][1]:
            flags.append((uploaded(np.zeros(1, np.int32), self.context.place), 0))
        return flags[-1][0]

    def _replace_keys(self, keys: Array, positions: Array | None = None) -> None:
        self._require_whole()
        context = self.context
        context.cache.write_keys(context.slot, self.index, keys.astype(context.dtype).tensor())
        if positions is not None:
            self._history.rows(self.lengths, context.place)  # Earlier evictions must not apply to them.
            self._history.positions = positions
        self._forget()

    def _replace_values(self, values: Array) -> None:
        self._require_whole()
        context = self.context
        context.cache.write_values(context.slot, self.index, values.astype(context.dtype).tensor())
        self._forget()

    def _note_eviction(self, keep: Array) -> None:
        if self.is_prefill:
            self._history.note_eviction(keep, self.lengths)
        self._forget()

    def _forget(self) -> None:
        known = vars(self)
        for name in _DERIVED & known.keys():
            del known[name]

    def _view(self, heads: slice, starts: list[int], count: int) -> "Layer":
        view = copy.copy(self)
        view._forget()
        view._whole, view._starts = self._whole or self, starts
        view.heads = slice(self.heads.start + heads.start, self.heads.start + heads.stop)
        if self._picked_from:
            source, places = self._picked_from
            first = starts[0] - self._starts[0]
            view._picked_from = source.part(0, source.length, heads), places[heads, first : first + count]
        view.lengths = np.full(len(starts), count)
        return view

    def _picked(self, places: Array, end: int) -> "Layer":
        """The tokens at places [H, n], which are below `end`, as a sequence of their own."""
        picked = self.part(0, end)._view(slice(0, self.kv_heads), self._starts, places.shape[1])
        picked._picked_from = self, places
        return picked

    def _require_whole(self) -> None:
        if self._whole is not None:
            raise RuntimeError("Layer: expected a whole layer to change, got a part of one")

    def _given(self, name: str) -> Tensor:
        rows: Tensor | None = getattr(self.inputs, name)
        if rows is None or not rows.shape[0]:
            refuse("Press.compress", name, "a row for each new token, since the press reads it", None)
        if not rows.place._equals(self.context.place):
            refuse(
                "Press.compress",
                name,
                f"a tensor on the cache's device, {self.context.place}",
                str(rows.place),
            )
        return rows

    def _newest_rows(self, name: str, count: int | None, rotated: bool) -> Tensor:
        rows = self._given(name)
        if count is not None and count < rows.shape[0]:
            rows = rows[rows.shape[0] - count : rows.shape[0]]
        if not rotated:
            return rows
        end = self._inputs_end + (0 if self.is_prefill else self.context.position_shift)
        return self.context._rotated_from(end - rows.shape[0], rows)

    def _by_head(self, rows: Tensor) -> Array:
        heads = Array.of(rows).split_axis(1, self.context.head_size)
        return heads.split_axis(1, heads.shape[1] // self.context.kv_heads)[:, self.heads].transpose(
            1, 2, 0, 3
        )

    def _exposed(self, array: Array) -> Tensor:
        tensor = array.astype(paddle.float32).tensor()
        return tensor if computing_place(self.context.place).is_gpu_place() else tensor.cpu()
