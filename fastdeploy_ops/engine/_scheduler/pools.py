"""The sizes of the cache's two pools. They start empty, and grow by need up to one limit for both."""

import sys
from dataclasses import dataclass

from fastdeploy_ops.cache._elastic import GPU_SHARE
from fastdeploy_ops.engine._scheduler.layout import Blocks, Layout

UNLIMITED = sys.maxsize
# On the CPU, the cache grows past this only for running requests, and not for idle pages.
_CPU_KEPT_BYTES = 512 << 20
# Fuller pools keep their sizes. They would otherwise pass the last free blocks back and forth.
_MOVABLE_SHARE = 0.75


@dataclass(frozen=True)
class Budget:
    """What the cache may take.

    Attributes:
        most_bytes: Of both pools together.
        most_blocks: Of those that running requests hold, in both pools together.
        kept_bytes: Up to here, the cache also grows for idle pages.
        movable_bytes: While running requests hold no more than this, one pool can shrink for the other.
        stepwise_bytes: A cache that needs more takes all of `most_bytes` at once.
        headroom: Until then, a pool that grows takes this many times its need.
    """

    most_bytes: int
    most_blocks: int
    kept_bytes: int
    movable_bytes: int
    stepwise_bytes: int
    headroom: float

    @classmethod
    def of(cls, layout: Layout, max_cache_tokens: int | None, free_gpu_bytes: int | None) -> "Budget":
        blocks = layout.blocks(max_cache_tokens) if max_cache_tokens else UNLIMITED
        most = min(blocks * layout.plain_block_bytes, UNLIMITED)
        if free_gpu_bytes is None:
            kept = most if max_cache_tokens else _CPU_KEPT_BYTES
            return cls(most, blocks, kept, int(most * _MOVABLE_SHARE), UNLIMITED, 1.125)
        # A move on a GPU costs its graphs, and needs room for a copy. So there are few, and they come early.
        most = min(most, int(free_gpu_bytes * GPU_SHARE))
        movable = min(int(most * _MOVABLE_SHARE), (free_gpu_bytes - most) // 2)
        return cls(most, blocks, most, movable, free_gpu_bytes // 64, 4)


class Pools:
    """Once they `are_full`, they have the whole budget, and one grows only if the other shrinks."""

    def __init__(self, layout: Layout, budget: Budget) -> None:
        self._layout, self._budget = layout, budget
        self.sizes = Blocks()
        self.are_full = False

    def can_hold(self, blocks: Blocks) -> bool:
        """Whether they fit, now or after `sizes_for`."""
        budget = self._budget
        if blocks.plain + blocks.packed > budget.most_blocks:
            return False
        most = budget.movable_bytes if self.are_full else budget.most_bytes
        return blocks.fits_in(self.sizes) or self._layout.bytes(blocks) <= most

    def blocks_to_keep(self, busy: Blocks, idle: int) -> int:
        """How many idle blocks are worth growing for."""
        spare = 0 if self.are_full else self._budget.kept_bytes - self._layout.bytes(busy)
        return min(max(spare // self._layout.plain_block_bytes, 0), idle)

    def grow_for(self, needed: Blocks) -> None:
        """If the blocks pass the budget, the full-precision pool is the one that falls short."""
        layout, budget = self._layout, self._budget
        grown = Blocks(
            *(
                size if need <= size else max(int(need * budget.headroom), 2 * size)
                for need, size in zip(needed, self.sizes, strict=True)
            )
        )
        needed_bytes = layout.bytes(needed)
        is_small = needed_bytes <= budget.stepwise_bytes and layout.bytes(grown) <= budget.most_bytes
        if is_small and not self.are_full:
            self.sizes = grown
            return
        # Each pool gets a share of the budget in proportion to its need.
        packed = needed.packed
        if packed:
            fitting = budget.most_bytes // layout.packed_block_bytes
            packed = min(max(packed * budget.most_bytes // needed_bytes, packed), fitting)
        plain = (budget.most_bytes - packed * layout.packed_block_bytes) // layout.plain_block_bytes
        self.sizes, self.are_full = Blocks(plain, packed), True
