"""A paged cache for a scheduler: its pools change size, any slot can be a 4-bit one, and it keeps pages."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, cast

import numpy as np
import paddle
from paddle import Tensor

from fastdeploy_ops._library import library
from fastdeploy_ops._transfers import empty
from fastdeploy_ops.cache._blocks import BlockIds
from fastdeploy_ops.cache._paged import MAX_LENGTH, PagedCache
from fastdeploy_ops.cache._pool import Pool
from fastdeploy_ops.cache._steps import Steps

BLOCK_SIZE = 64
# The tables start with room for this many tokens.
FIRST_LENGTH = 2048
# The rest of a GPU's free memory is for activations, graphs and the pool that another one replaces.
GPU_SHARE = 0.85
_MOST_BLOCKS = 2**31 - 1


class SlotSize(NamedTuple):
    """What a slot holds.

    Attributes:
        plain_blocks: Shared ones count too, here and in `packed_blocks`.
        room: Every head can add this many tokens without another full-precision block.
        plain_tokens: The most that a head has at full precision.
        tokens: The most that a head has.
    """

    plain_blocks: int = 0
    packed_blocks: int = 0
    room: int = 0
    plain_tokens: int = 0
    tokens: int = 0


def free_gpu_bytes(beside: Tensor) -> int:
    paddle.device.cuda.empty_cache()
    return int(library().free_gpu_bytes(beside))


class ElasticPool(Pool):
    """Its tensors and tables are replaced when the ledger outgrows them."""

    def reallocate(self, blocks: int) -> None:
        """Every block that the ledger has touched must fit."""
        first, second = (empty([blocks, *old.shape[1:]], old.dtype, self.place) for old in self.tensors)
        if kept := min(self.ledger.blocks.touched, self.capacity):
            for new, old in zip((first, second), self.tensors, strict=True):
                new[:kept].copy_(old[:kept], True)  # type: ignore[call-arg]
        self.tensors, self.capacity = (first, second), blocks
        self._make_layers()

    def shrink_to_fit(self) -> BlockIds:
        """Returns each old block's new number."""
        self.settle()
        numbers = self.ledger.close_gaps()
        self.publish()
        self.reallocate(self.ledger.blocks.used)
        return numbers

    def _fit_ledger(self) -> None:
        ledger = self.ledger
        if (touched := ledger.blocks.touched) > self.capacity:
            self.reallocate(min(touched + touched // 8, ledger.blocks.total))
        if ledger.columns > self._columns:
            self._make_tables(2 * ledger.columns)
            ledger.mark_all_changed()


class ElasticCache(PagedCache):
    """Both pools start empty. `resize` sets their sizes, and a slot that needs more makes one grow.

    Args:
        like: A tensor with the cache's dtype and place.
        most_bytes: Of both pools together. A slot that would pass it gets an OutOfBlocksError.
    """

    def __init__(
        self, like: Tensor, *, layers: int, kv_heads: int, head_size: int, slots: int, most_bytes: int
    ) -> None:
        keys, values = (empty([1, BLOCK_SIZE, head_size], like.dtype, like.place) for _ in range(2))
        super().__init__(
            keys,
            values,
            layers=layers,
            kv_heads=kv_heads,
            slots=slots,
            max_length=MAX_LENGTH,
            packed_blocks=1 if head_size % 64 == 0 else 0,
        )
        self._like, self._most_bytes = like, most_bytes
        # The full-precision pool comes first here, as in all of this class's pairs.
        self._elastic = cast("list[ElasticPool]", self._pools[::-1])
        self._kept_pages: dict[int, BlockIds] = {}
        self.resize((0, 0))

    @property
    def steps(self) -> Steps:
        """It runs steps without the checks of `step` and `attend`."""
        return self._steps

    @property
    def generation(self) -> int:
        """It changes when a tensor moves."""
        return sum(pool.generation for pool in self._pools)

    @property
    def sizes(self) -> list[int]:
        """The blocks of the full-precision pool, and of the 4-bit one if the heads allow it."""
        return [pool.capacity for pool in self._elastic]

    @property
    def block_bytes(self) -> list[int]:
        return [pool.block_bytes for pool in self._elastic]

    def resize(self, sizes: Sequence[int]) -> None:
        """A pool keeps the blocks that are held. On a GPU it takes no more than its share of what is free."""
        pairs = list(zip(self._elastic, sizes, strict=False))
        for pool, size in pairs:
            if size < pool.capacity:
                self._shrink_to_fit(pool)
        for pool, size in pairs:
            if size > pool.capacity:
                self._grow(pool, size)
        allocated = sum(pool.capacity * pool.block_bytes for pool in self._elastic)
        for pool in self._elastic:
            spare = max(self._most_bytes - allocated, 0) // pool.block_bytes
            pool.ledger.blocks.total = min(pool.capacity + spare, _MOST_BLOCKS)

    def close(self) -> None:
        """Free the pools now, though a traceback may still refer to the cache."""
        for pool in self._elastic:
            pool.ledger.blocks.touched = 0
            pool.reallocate(0)

    def start(self, slot: int, is_quantized: bool) -> None:
        """Say how an empty slot stores its tokens."""
        self._steps.is_quantized[slot] = is_quantized

    def clear(self, slot: int) -> None:
        """This is `release` without its checks."""
        self._settle()
        for pool in self._pools_of((slot,)):
            pool.ledger.truncate(slot, 0)

    def rewind(self, slot: int, count: int) -> None:
        """Drop every head's newest tokens, which must not be packed ones."""
        ledger = self._plain.ledger
        lengths = ledger.head_lengths(slot) if slot in ledger.shortfalls else ledger.lengths.item(slot)
        ledger.truncate(slot, lengths - count)

    def keep_pages(self, slot: int, columns: dict[int, int], coming: int) -> None:
        """Hold a slot's full pages under the ids that `columns` maps to them, until `drop_pages`.

        The slot's next step must add `coming` tokens, which may be those that fill the pages.
        """
        ledger = self._plain.ledger
        if coming:
            ledger.reserve(slot, coming)
        pages = ledger.tables[slot][list(columns.values())]
        ledger.blocks.share(pages.ravel())
        self._kept_pages.update(zip(columns, pages, strict=True))

    def attach_pages(self, slot: int, ids: Iterable[int]) -> None:
        """Share kept pages with a slot that ends with a full page."""
        self._plain.ledger.append_pages(slot, np.stack([self._kept_pages[page] for page in ids]))

    def drop_pages(self, ids: Iterable[int]) -> None:
        self._plain.ledger.blocks.release(np.concatenate([self._kept_pages.pop(page) for page in ids]))

    def unshare(self, slot: int) -> None:
        """Give the slot a copy of each full-precision block that it shares."""
        self._settle()
        self._plain.ledger.unshare(slot)

    def size_of(self, slot: int) -> SlotSize:
        self._settle()
        plain = self._plain.ledger
        blocks, room, tokens = plain.blocks_of(slot), plain.room_of(slot), plain.lengths.item(slot)
        if not self._packed or not self._steps.is_quantized[slot]:
            return SlotSize(blocks, 0, room, tokens, tokens)
        packed = self._packed.ledger
        longest = int((plain.head_lengths(slot) + packed.head_lengths(slot)).max())
        return SlotSize(blocks, packed.blocks_of(slot), room, tokens, longest)

    def _new_pool(
        self,
        name: str,
        tensors: tuple[Tensor, Tensor],
        copy: Callable[..., None],
        heads: tuple[int, int, int],
    ) -> Pool:
        return ElasticPool(name, tensors, copy, heads, FIRST_LENGTH)

    def _shrink_to_fit(self, pool: ElasticPool) -> None:
        numbers = pool.shrink_to_fit()
        if pool is self._plain:
            self._kept_pages = {page: numbers[blocks] for page, blocks in self._kept_pages.items()}

    def _grow(self, pool: ElasticPool, size: int) -> None:
        if pool.place.is_gpu_place() and size > self._fitting_blocks(pool):
            # The old pool exists until the new one is filled, and others may have taken memory.
            self._shrink_to_fit(pool)
            size = max(min(size, self._fitting_blocks(pool)), pool.capacity)
        pool.reallocate(size)

    def _fitting_blocks(self, pool: Pool) -> int:
        return int(free_gpu_bytes(self._like) * GPU_SHARE) // pool.block_bytes
