"""The cache as its user sees it: slots that grow by steps, share blocks and shrink."""

import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, cast

import numpy as np
import paddle
from numpy.typing import ArrayLike
from paddle import Tensor

from fastdeploy_ops import _ops as ops
from fastdeploy_ops._checks import checked_integer, refuse
from fastdeploy_ops.cache._blocks import Flags, Ints, blocks_for
from fastdeploy_ops.cache._pool import Pool, Uploaded

# A slot of a 4-bit cache quantises its newest tokens in the first step that finds this many of them.
FULL_RESIDUAL = 127
_MAX_LENGTH = 2**29
_PLAIN_NAMES = ("key_cache", "value_cache", "block_tables", "cache_lens")
_PACKED_NAMES = ("packed_codes", "packed_ranges", "packed_tables", "packed_lens")


class PagedCache:
    """Keys and values for `slots` requests, in blocks that each hold tokens of one layer's KV head.

    Args:
        key_cache: The pool, [blocks, block size, head size], or FastDeploy's [N, KV heads, block size, head
            size]. It is used in place, and may be uninitialised.
        value_cache: Its twin.
        layers: How many layers draw on the pool.
        kv_heads: KV heads in each layer.
        slots: How many requests can be cached at once.
        max_length: The most tokens of a head.
        packed_blocks: If above 0, the cache is quantized, and allocates this many 4-bit blocks. The given
            pool then holds only the newest tokens.
    """

    def __init__(
        self,
        key_cache: Tensor,
        value_cache: Tensor,
        *,
        layers: int,
        kv_heads: int,
        slots: int,
        max_length: int,
        packed_blocks: int = 0,
    ) -> None:
        self._layers = checked_integer("PagedCache", "layers", layers, 1)
        self._slots = checked_integer("PagedCache", "slots", slots, 1)
        self._max_length = checked_integer("PagedCache", "max_length", max_length, 1, _MAX_LENGTH)
        heads = self._layers, self._slots, checked_integer("PagedCache", "kv_heads", kv_heads, 1)
        tensors = _as_pools(key_cache, value_cache)
        self._plain = Pool("blocks", tensors, ops.copy_cache_blocks, heads, max_length)
        self._packed = None
        if checked_integer("PagedCache", "packed_blocks", packed_blocks, 0):
            tensors = _packed_pools(tensors[0], packed_blocks)
            self._packed = Pool("packed blocks", tensors, ops.copy_packed_blocks, heads, max_length)
            self._to_pack = Uploaded(np.zeros(heads), key_cache.place)
            self._to_pack_by_layer = [self._to_pack.tensor[layer] for layer in range(layers)]
        self._pools = [pool for pool in (self._packed, self._plain) if pool]
        self._starts = Uploaded(np.zeros(slots + 1), key_cache.place)
        self._step: tuple[int, int] | None = None  # The open step's tokens, and the most of one slot.
        self._step_layers = range(layers)

    @property
    def free_blocks(self) -> int:
        return len(self._plain.ledger.free)

    @property
    def free_packed_blocks(self) -> int:
        return len(self._packed.ledger.free) if self._packed else 0

    def lengths(self, slot: int) -> Ints:
        """The slot's tokens in each head, as an array [layers, KV heads]."""
        slot = self._checked_slot("lengths", "slot", slot)
        lengths: Ints = np.sum([pool.ledger.lengths[:, slot] for pool in self._pools], axis=0)
        return lengths

    def bytes_held(self, slot: int) -> int:
        """The size of the slot's blocks, shared ones included."""
        slot = self._checked_slot("bytes_held", "slot", slot)
        return sum(pool.ledger.blocks_of(slot) * pool.block_bytes for pool in self._pools)

    def bytes_for(self, lengths: ArrayLike) -> int:
        """The size of the blocks that prompts of these lengths take, one length for each head."""
        pool = self._pools[0]
        return int(blocks_for(np.asarray(lengths, np.int64), pool.ledger.block_size).sum()) * pool.block_bytes

    @contextlib.contextmanager
    def step(self, counts: ArrayLike, layer: int | None = None) -> Iterator[None]:
        """Add `counts[slot]` tokens to every head of each slot. Call `attend` for each layer inside.

        With `layer`, the step is that layer's alone, which can then be compacted before the next one grows.
        Raises OutOfBlocksError before anything changes. If the body raises, the step is undone.
        """
        self._require_no_step("step")
        first = 0 if layer is None else self._checked_layer("step", layer)
        self._step_layers = range(first, self._layers if layer is None else first + 1)
        counts = self._checked_counts(counts)
        before = [pool.ledger.lengths.copy() for pool in self._pools]
        added = np.zeros_like(before[0])
        packing = self._slots_to_pack(counts)
        added[self._step_layers] = counts[:, None]
        to_pack = (before[-1] + added) * (added > 0) * packing[:, None]
        growths = [self._packed.ledger.plan(to_pack)] if self._packed else []
        growths.append(self._plain.ledger.plan(added, transient=packing))
        try:
            for pool, growth in zip(self._pools, growths, strict=True):
                pool.grow(growth)
            if self._packed:
                self._to_pack.update(to_pack)
            self._starts.update(np.cumsum([0, *counts]))
            self._step = int(counts.sum()), int(counts.max())
            yield
        except BaseException:
            for pool, lengths in zip(self._pools, before, strict=True):
                pool.ledger.shrink(lengths)
            raise
        finally:
            self._step = None
        if packing.any():
            self._plain.ledger.shrink(self._plain.ledger.lengths - to_pack)

    def attend(
        self,
        layer: int,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        positions: Tensor,
        cos: Tensor,
        sin: Tensor,
        *,
        interleaved: bool = False,
    ) -> Tensor:
        """Rotate and cache the step's tokens in one layer, and return their attention.

        The arguments are those of `rope_and_cache`, with the slots' tokens one after another.
        """
        if self._step is None:
            raise RuntimeError("PagedCache.attend: expected a call inside `with cache.step(counts)`")
        layer = checked_integer(
            "PagedCache.attend", "layer", layer, self._step_layers[0], self._step_layers[-1]
        )
        tokens, longest = self._step
        if isinstance(q, Tensor) and q.shape[:1] < [tokens]:
            refuse("PagedCache.attend", "q", f"a row for each of the step's {tokens} tokens", q.shape)
        starts = self._starts.tensor
        plain = self._plain.layers[layer]
        packed = self._packed.layers[layer] if self._packed else ()
        q = ops.rope_and_cache(q, k, v, positions, cos, sin, starts, *plain, interleaved=interleaved)
        out = ops.paged_attention(q, starts, *plain, **_named(packed), max_query_len=longest)
        if packed:
            ops.quantize_cache(*plain[:3], self._to_pack_by_layer[layer], *packed)
        return out

    def read(self, slot: int, layer: int) -> list[Tensor]:
        """Copy out the keys and the values, each [KV heads, tokens, head size]. Short heads end in zeros."""
        layer, slots = self._checked_part("read", layer, self._checked_slot("read", "slot", slot))
        longest = int(self.lengths(slot)[layer].max())
        return ops.read_cache(**self._arguments(layer, slots), length=longest)

    def arguments(self, layer: int, slot: int | None = None) -> dict[str, Any]:
        """The layer of one slot, or of all, as keywords for the scoring ops. They hold until it changes."""
        return self._arguments(*self._checked_part("arguments", layer, slot))

    def compact(self, layer: int, keep: Tensor | ArrayLike, slot: int | None = None) -> None:
        """Evict the tokens that `keep` does not mark, and free their blocks. The others stay in order.

        `keep` is bool [slots, KV heads, N], with one slot if `slot` is given. Tokens past N are kept. A
        shared block that would change is replaced; if none is free, OutOfBlocksError leaves all as it was.
        """
        layer, slots = self._checked_part("compact", layer, slot)
        marks = keep.numpy() if isinstance(keep, Tensor) else np.asarray(keep)
        ends = np.cumsum([pool.ledger.lengths[layer, slots] for pool in self._pools], axis=0)
        if marks.dtype != bool or marks.shape[:-1] != ends.shape[1:]:
            expected = "dtype bool and shape [{}, {}, N]".format(*ends.shape[1:])
            refuse("PagedCache.compact", "keep", expected, f"{marks.dtype} {list(marks.shape)}")
        plans = []
        for pool, start, end in zip(self._pools, [0 * ends[0], *ends], ends, strict=False):
            first, kept = _survivors(marks, start, end)
            plans.append((pool, pool.plan_rewrite("compact", layer, slots, first, kept), kept))

        place = self._starts.tensor.place
        is_in_place = isinstance(keep, Tensor) and str(keep.place) == str(place)
        tensor = cast(Tensor, keep) if is_in_place else paddle.to_tensor(marks, place=place)
        packed_lens = self._packed.tensors_of(layer, slots)[3] if self._packed else None
        moves: list[Callable[..., Tensor]] = [
            partial(ops.compact_packed_cache, keep=tensor),
            partial(ops.compact_cache, keep=tensor, packed_lens=packed_lens),
        ]
        for (pool, growth, kept), move in zip(plans, moves[-len(plans) :], strict=True):
            pool.compact(layer, slots, growth, kept, move)

    def write_keys(self, slot: int, layer: int, keys: Tensor) -> None:
        """Replace the keys that `read` returns. Packed ones are quantized, and shared blocks copied."""
        layer, slots = self._checked_part("write_keys", layer, self._checked_slot("write_keys", "slot", slot))
        lengths = self.lengths(slot)[layer]
        pool = self._plain.tensors[0]
        expected = _describe(pool, [len(lengths), int(lengths.max()), pool.shape[2]])
        if (got := _describe(keys) if isinstance(keys, Tensor) else type(keys)) != expected:
            refuse("PagedCache.write_keys", "keys", expected, got)
        ends = [each.ledger.lengths[layer, slots] for each in self._pools]
        growths = [
            each.plan_rewrite("write_keys", layer, slots, 0 * end, end)
            for each, end in zip(self._pools, ends, strict=True)
        ]
        for each, growth in zip(self._pools, growths, strict=True):
            each.grow(growth)
        packed = self._packed.tensors_of(layer, slots) if self._packed else None
        if packed:
            ops.write_packed_keys(keys, *packed)
        plain = self._plain.tensors_of(layer, slots)
        ops.write_cache_keys(keys, pool, *plain[2:], packed_lens=packed[3] if packed else None)

    def fork(self, source: int, target: int) -> None:
        """Make `target` hold the tokens of `source`. They share each block until one of them writes to it."""
        self._require_no_step("fork")
        source = self._checked_slot("fork", "source", source)
        if self._checked_slot("fork", "target", target) != source:
            self.release(target)
            for pool in self._pools:
                pool.share(source, target)

    def truncate(self, slot: int, lengths: ArrayLike) -> None:
        """Keep each head's first `lengths` tokens, one number or [layers, KV heads], and free the rest."""
        self._require_no_step("truncate")
        slot = self._checked_slot("truncate", "slot", slot)
        limits = np.asarray(lengths)
        shape = self.lengths(slot).shape
        if limits.dtype.kind not in "iu" or limits.shape not in ((), shape) or (limits < 0).any():
            expected = f"an integer or {list(shape)} integers, 0 or more"
            refuse("PagedCache.truncate", "lengths", expected, lengths)
        limits = np.minimum(limits.astype(np.uint64), _MAX_LENGTH).astype(np.int64)
        for pool in self._pools:
            pool.truncate(slot, limits)
            limits = limits - pool.ledger.lengths[:, slot]

    def release(self, slot: int) -> None:
        """Empty the slot."""
        self._require_no_step("release")
        self.truncate(self._checked_slot("release", "slot", slot), 0)

    def _arguments(self, layer: int, slots: slice) -> dict[str, Any]:
        plain = dict(zip(_PLAIN_NAMES, self._plain.tensors_of(layer, slots), strict=True))
        return plain | _named(self._packed.tensors_of(layer, slots) if self._packed else ())

    def _slots_to_pack(self, counts: Ints) -> Flags:
        """The slots that this step quantises: those that prefill, and those with a full residual."""
        if not self._packed:
            return np.zeros(self._slots, bool)
        packed, residual = (pool.ledger.lengths[self._step_layers].max((0, 2)) for pool in self._pools)
        packing: Flags = (counts > 0) & ((packed + residual == 0) | (residual >= FULL_RESIDUAL))
        return packing

    def _checked_counts(self, given: ArrayLike) -> Ints:
        counts = np.asarray(given)
        if counts.dtype.kind not in "iu" or counts.shape != (self._slots,) or (counts < 0).any():
            refuse("PagedCache.step", "counts", f"{self._slots} integers, 0 or more", given)
        lengths = np.sum([pool.ledger.lengths[self._step_layers] for pool in self._pools], axis=0)
        room = self._max_length - lengths.max((0, 2))
        for slot in np.flatnonzero(counts > room):
            expected = f"at most {room[slot]} for slot {slot}, since max_length is {self._max_length}"
            refuse("PagedCache.step", "counts", expected, int(counts[slot]))
        return counts.astype(np.int64)

    def _checked_slot(self, method: str, argument: str, slot: int) -> int:
        return checked_integer(f"PagedCache.{method}", argument, slot, 0, self._slots - 1)

    def _checked_layer(self, method: str, layer: int) -> int:
        return checked_integer(f"PagedCache.{method}", "layer", layer, 0, self._layers - 1)

    def _checked_part(self, method: str, layer: int, slot: int | None) -> tuple[int, slice]:
        self._require_no_step(method)
        first = 0 if slot is None else self._checked_slot(method, "slot", slot)
        return self._checked_layer(method, layer), slice(first, self._slots if slot is None else first + 1)

    def _require_no_step(self, method: str) -> None:
        if self._step is not None:
            raise RuntimeError(f"PagedCache.{method}: expected a call between steps, got one inside a step")


def _survivors(marks: Flags, start: Ints, end: Ints) -> tuple[Ints, Ints]:
    """Of each head's tokens from `start` up to `end`: how many stay where they are, and how many stay."""
    unmoved = end - start
    kept = end - start
    for head in np.ndindex(kept.shape):
        own = marks[head][start[head] : end[head]]
        if evicted := len(own) - np.count_nonzero(own):
            unmoved[head] = own.argmin()
            kept[head] = kept[head] - evicted
    return unmoved, kept


def _describe(tensor: Tensor, shape: list[int] | None = None) -> str:
    return f"{tensor.dtype} {shape or list(tensor.shape)} on {tensor.place}"


def _named(packed: tuple[Tensor, ...]) -> dict[str, Any]:
    return dict(zip(_PACKED_NAMES, packed, strict=False))


def _as_pools(key_cache: Tensor, value_cache: Tensor) -> tuple[Tensor, Tensor]:
    for name, pool in (("key_cache", key_cache), ("value_cache", value_cache)):
        if not isinstance(pool, Tensor):
            refuse("PagedCache", name, "a paddle.Tensor", pool, TypeError)
        if pool.ndim not in (3, 4) or 0 in pool.shape or not pool.is_contiguous():
            refuse("PagedCache", name, "a contiguous, non-empty tensor with 3 or 4 axes", pool.shape)
    if _describe(key_cache) != _describe(value_cache):
        refuse("PagedCache", "value_cache", _describe(key_cache), _describe(value_cache))
    if key_cache.dtype not in (paddle.float32, paddle.float16, paddle.bfloat16):
        refuse("PagedCache", "key_cache", "dtype float32, float16 or bfloat16", str(key_cache.dtype))
    if (size := key_cache.shape[-2]) < 16 or size & (size - 1):
        refuse("PagedCache", "key_cache", "a block size that is a power of two, 16 or more", size)
    if key_cache.data_ptr() == value_cache.data_ptr():
        refuse("PagedCache", "value_cache", "a tensor of its own", "key_cache")
    shape = [-1, *key_cache.shape[-2:]]
    return key_cache.reshape(shape), value_cache.reshape(shape)


def _packed_pools(like: Tensor, blocks: int) -> tuple[Tensor, Tensor]:
    _, block_size, head_size = like.shape
    if head_size % 64:
        refuse(
            "PagedCache", "key_cache", "a head size that is a multiple of 64, for a 4-bit cache", head_size
        )
    # Only this form of `empty` takes a place in every Paddle.
    empty = paddle._C_ops.empty
    return (
        empty([blocks, block_size, head_size // 4], paddle.int32, like.place),
        empty([blocks, block_size, head_size // 16], like.dtype, like.place),
    )
