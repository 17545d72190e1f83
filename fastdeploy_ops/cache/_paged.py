"""The cache as its user sees it: slots that grow by steps, share blocks and shrink."""

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import paddle
from numpy.typing import ArrayLike
from paddle import Tensor

from fastdeploy_ops import _ops as ops
from fastdeploy_ops._arrays import Array
from fastdeploy_ops._checks import checked_integer, refuse
from fastdeploy_ops._transfers import empty, uploaded
from fastdeploy_ops.cache._blocks import Ints, blocks_for
from fastdeploy_ops.cache._compaction import compact
from fastdeploy_ops.cache._pool import Pool, Slots
from fastdeploy_ops.cache._steps import Steps, named_packed

MAX_LENGTH = 2**29
_PLAIN_NAMES = ("key_cache", "value_cache", "block_tables", "cache_lens")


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
        self._max_length = checked_integer("PagedCache", "max_length", max_length, 1, MAX_LENGTH)
        heads = self._layers, self._slots, checked_integer("PagedCache", "kv_heads", kv_heads, 1)
        tensors = _as_pools(key_cache, value_cache)
        self._plain = self._new_pool("blocks", tensors, ops.copy_cache_blocks, heads)
        self._packed = None
        if checked_integer("PagedCache", "packed_blocks", packed_blocks, 0):
            tensors = _packed_pools(tensors[0], packed_blocks)
            self._packed = self._new_pool("packed blocks", tensors, ops.copy_packed_blocks, heads)
        self._pools = [pool for pool in (self._packed, self._plain) if pool]
        self._steps = Steps(self._plain, self._packed)

    @property
    def free_blocks(self) -> int:
        self._settle()
        return self._plain.ledger.blocks.free

    @property
    def free_packed_blocks(self) -> int:
        self._settle()
        return self._packed.ledger.blocks.free if self._packed else 0

    def lengths(self, slot: int) -> Ints:
        """The slot's tokens in each head, as an array [layers, KV heads]."""
        slot = self._checked_slot("lengths", "slot", slot)
        self._settle()
        lengths: Ints = np.sum([pool.ledger.head_lengths(slot) for pool in self._pools], axis=0)
        return lengths

    def bytes_held(self, slot: int) -> int:
        """The size of the slot's blocks, shared ones included."""
        slot = self._checked_slot("bytes_held", "slot", slot)
        self._settle()
        return sum(pool.ledger.blocks_of(slot) * pool.block_bytes for pool in self._pools)

    def bytes_for(self, lengths: ArrayLike) -> int:
        """The size of the blocks that prompts of these lengths take, one length for each head."""
        pool = self._pools[0]
        return int(blocks_for(np.asarray(lengths, np.int64), pool.ledger.block_size).sum()) * pool.block_bytes

    @contextlib.contextmanager
    def step(self, counts: ArrayLike, layer: int | None = None) -> Iterator[None]:
        """Add `counts[slot]` tokens to every head of each slot. Call `attend` for each layer inside.

        With `layer`, the step is that layer's alone, which can then be compacted before the next one grows.
        Raises OutOfBlocksError before anything changes. If the body raises, the step is undone. So is one
        for which the device's tables lacked a block, and it raises RuntimeError at its end.
        """
        self._require_no_step("step")
        self._settle()
        layer = None if layer is None else self._checked_layer("step", layer)
        with self._steps.step(self._checked_counts(counts, layer), layer):
            yield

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
        if (step := self._steps.current) is None:
            raise RuntimeError("PagedCache.attend: expected a call inside `with cache.step(counts)`")
        layer = checked_integer("PagedCache.attend", "layer", layer, step.layers[0], step.layers[-1])
        if isinstance(q, Tensor) and q.shape[:1] < [step.tokens]:
            refuse("PagedCache.attend", "q", f"a row for each of the step's {step.tokens} tokens", q.shape)
        return self._steps.attend(layer, q, k, v, positions, cos, sin, interleaved)

    def read(self, slot: int, layer: int) -> list[Tensor]:
        """Copy out the keys and the values, each [KV heads, tokens, head size]. Short heads end in zeros."""
        layer, slots = self._checked_part("read", layer, self._checked_slot("read", "slot", slot))
        return ops.read_cache(**self._arguments(layer, slots), length=int(self._lengths(layer, slots).max()))

    def arguments(self, layer: int, slot: int | None = None) -> dict[str, Any]:
        """The layer of one slot, or of all, as keywords for the scoring ops. They hold until it changes."""
        arguments = self._arguments(*self._checked_part("arguments", layer, slot))
        return {name: Array.of(x).copy().tensor() if "lens" in name else x for name, x in arguments.items()}

    def compact(self, layer: int, keep: Tensor | ArrayLike, slot: int | None = None) -> None:
        """Evict the tokens that `keep` does not mark, and free their blocks. The others stay in order.

        `keep` is bool [slots, KV heads, N], with one slot if `slot` is given. Tokens past N are kept. A
        shared block that would change is replaced; if none is free, OutOfBlocksError leaves all as it was.
        Unless blocks are shared, it does not wait for a GPU: the next call that needs the new lengths does.
        """
        layer, slots = self._checked_part("compact", layer, slot)
        place, shape = self._plain.place, [len(slots), self._plain.ledger.heads_shape[1]]
        marks: Any = keep if isinstance(keep, Tensor) else np.asarray(keep)
        dtype = str(marks.dtype).removeprefix("paddle.")
        if dtype != "bool" or [*marks.shape[:-1]] != shape:
            expected = "dtype bool and shape [{}, {}, N]".format(*shape)
            refuse("PagedCache.compact", "keep", expected, f"{dtype} {list(marks.shape)}")
        if not isinstance(marks, Tensor) or str(marks.place) != str(place):
            marks = uploaded(np.asarray(marks), place)
        self._compact(layer, slots, marks)

    def write_keys(self, slot: int, layer: int, keys: Tensor) -> None:
        """Replace the keys that `read` returns. Packed ones are quantized, and shared blocks copied."""
        self._write("keys", slot, layer, keys)

    def write_values(self, slot: int, layer: int, values: Tensor) -> None:
        """Replace the values, as `write_keys` does the keys."""
        self._write("values", slot, layer, values)

    def fork(self, source: int, target: int) -> None:
        """Make `target` hold the tokens of `source`. They share each block until one of them writes to it."""
        self._require_no_step("fork")
        source = self._checked_slot("fork", "source", source)
        if self._checked_slot("fork", "target", target) != source:
            self.release(target)
            for pool in self._pools:
                pool.ledger.fork(source, target)

    def truncate(self, slot: int, lengths: ArrayLike) -> None:
        """Keep each head's first `lengths` tokens, one number or [layers, KV heads], and free the rest."""
        self._require_no_step("truncate")
        slot = self._checked_slot("truncate", "slot", slot)
        limits = np.asarray(lengths)
        shape = self.lengths(slot).shape
        if limits.dtype.kind not in "iu" or limits.shape not in ((), shape) or (limits < 0).any():
            expected = f"an integer or {list(shape)} integers, 0 or more"
            refuse("PagedCache.truncate", "lengths", expected, lengths)
        limits = np.minimum(limits.astype(np.uint64), MAX_LENGTH).astype(np.int64)
        for pool in self._pools:
            pool.ledger.truncate(slot, limits if limits.ndim else int(limits))
            if pool is self._packed:
                limits = limits - pool.ledger.head_lengths(slot)

    def release(self, slot: int) -> None:
        """Empty the slot."""
        self._require_no_step("release")
        self.truncate(self._checked_slot("release", "slot", slot), 0)

    def _new_pool(
        self,
        name: str,
        tensors: tuple[Tensor, Tensor],
        copy: Callable[..., None],
        heads: tuple[int, int, int],
    ) -> Pool:
        return Pool(name, tensors, copy, heads, self._max_length)

    def _write(self, part: str, slot: int, layer: int, vectors: Tensor) -> None:
        method, is_values = f"write_{part}", part == "values"
        layer, slots = self._checked_part(method, layer, self._checked_slot(method, "slot", slot))
        lengths = self.lengths(slot)[layer]
        like = self._plain.tensors[0]
        expected = _describe(like, [len(lengths), int(lengths.max()), like.shape[2]])
        if (got := _describe(vectors) if isinstance(vectors, Tensor) else type(vectors)) != expected:
            refuse(f"PagedCache.{method}", part, expected, got)
        plans = []
        for pool in self._pools_of(slots):
            ends = pool.lengths_of(layer, slots).astype(np.int64)
            plans.append((pool, entries := pool.shared_entries(layer, slots, 0 * ends, ends)))
            pool.ledger.blocks.require(method, len(entries[slot]))
        for pool, entries in plans:
            pool.ledger.replace(entries, copy=True)
        if packed := self._packed_arguments(layer, slots):
            ops.write_packed_keys(vectors, **packed, as_values=is_values)
        *pools, tables, lens = self._plain.tensors_of(layer, slots)
        ops.write_cache_keys(vectors, pools[is_values], tables, lens, packed_lens=packed.get("packed_lens"))

    def _compact(self, layer: int, slots: Slots, keep: Tensor, kept: Ints | None = None) -> None:
        compact(self._pools_of(slots), layer, slots, keep, kept)

    def _settle(self) -> None:
        for pool in self._pools:
            pool.settle()

    def _lengths(self, layer: int, slots: Slots) -> Ints:
        """[slots, KV heads]. It waits only for a compaction of these heads."""
        lengths = self._plain.lengths_of(layer, slots).astype(np.int64)
        return lengths + self._packed.lengths_of(layer, slots) if self._packed else lengths

    def _pools_of(self, slots: Slots) -> list[Pool]:
        return self._pools if any(map(self._steps.is_quantized.item, slots)) else [self._plain]

    def _arguments(self, layer: int, slots: Slots) -> dict[str, Any]:
        plain = dict(zip(_PLAIN_NAMES, self._plain.tensors_of(layer, slots), strict=True))
        return plain | self._packed_arguments(layer, slots)

    def _packed_arguments(self, layer: int, slots: Slots) -> dict[str, Any]:
        pool = self._pools_of(slots)[0]
        return named_packed(pool.tensors_of(layer, slots)) if pool is self._packed else {}

    def _checked_counts(self, given: ArrayLike, layer: int | None) -> Ints:
        counts = np.asarray(given)
        if counts.dtype.kind not in "iu" or counts.shape != (self._slots,) or counts.min() < 0:
            refuse("PagedCache.step", "counts", f"{self._slots} integers, 0 or more", given)
        least_room = self._max_length - sum(pool.ledger.lengths for pool in self._pools)
        for slot in np.flatnonzero(counts > least_room).tolist():
            room = self._max_length - self.lengths(slot)[slice(None) if layer is None else layer].max()
            if counts[slot] > room:
                expected = f"at most {room} for slot {slot}, since max_length is {self._max_length}"
                refuse("PagedCache.step", "counts", expected, int(counts[slot]))
        return counts.astype(np.int64)

    def _checked_slot(self, method: str, argument: str, slot: int) -> int:
        return checked_integer(f"PagedCache.{method}", argument, slot, 0, self._slots - 1)

    def _checked_layer(self, method: str, layer: int) -> int:
        return checked_integer(f"PagedCache.{method}", "layer", layer, 0, self._layers - 1)

    def _checked_part(self, method: str, layer: int, slot: int | None) -> tuple[int, Slots]:
        self._require_no_step(method)
        slots = tuple(range(self._slots)) if slot is None else (self._checked_slot(method, "slot", slot),)
        return self._checked_layer(method, layer), slots

    def _require_no_step(self, method: str) -> None:
        if self._steps.current is not None:
            raise RuntimeError(f"PagedCache.{method}: expected a call between steps, got one inside a step")


def _describe(tensor: Tensor, shape: list[int] | None = None) -> str:
    return f"{tensor.dtype} {shape or list(tensor.shape)} on {tensor.place}"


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
    pool_bytes = math.prod(key_cache.shape) * key_cache.element_size()
    if abs(key_cache.data_ptr() - value_cache.data_ptr()) < pool_bytes:
        refuse("PagedCache", "value_cache", "a tensor of its own", "one that overlaps key_cache")
    shape = [-1, *key_cache.shape[-2:]]
    return key_cache.reshape(shape), value_cache.reshape(shape)


def _packed_pools(like: Tensor, blocks: int) -> tuple[Tensor, Tensor]:
    _, block_size, head_size = like.shape
    if head_size % 64:
        refuse(
            "PagedCache", "key_cache", "a head size that is a multiple of 64, for a 4-bit cache", head_size
        )
    return (
        empty([blocks, block_size, head_size // 4], paddle.int32, like.place),
        empty([blocks, block_size, head_size // 16], like.dtype, like.place),
    )
