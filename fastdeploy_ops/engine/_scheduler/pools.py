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
        reserve_bytes: A pool then gets this much though it is not in use, and four times as much if it is.
    """

    most_bytes: int
    most_blocks: int
    kept_bytes: int
    movable_bytes: int
    stepwise_bytes: int
    headroom: float
    reserve_bytes: int = 0

    @classmethod
    def of(cls, layout: Layout, max_cache_tokens: int | None, free_gpu_bytes: int | None) -> "Budget":
        blocks = layout.blocks(max_cache_tokens) if max_cache_tokens else UNLIMITED
        most = min(blocks * layout.plain_block_bytes, UNLIMITED)
        # A pool and the larger one that replaces it exist together, so the last step comes early.
        stepwise = most // 32 if max_cache_tokens else UNLIMITED
        if free_gpu_bytes is None:
            kept = most if max_cache_tokens else _CPU_KEPT_BYTES
            return cls(most, blocks, kept, int(most * _MOVABLE_SHARE), stepwise, 1.125)
        most = min(most, int(free_gpu_bytes * GPU_SHARE))
        movable, room_to_move = int(most * _MOVABLE_SHARE), (free_gpu_bytes - most) // 2
        # Pools that fill a GPU can hardly move, so a few requests of the other kind must fit without that.
        reserve = most // 32 if room_to_move < movable and layout.packed_block_bytes else 0
        # Each move also costs the graphs, so the steps are large.
        return cls(
            most, blocks, most, min(movable, room_to_move), min(stepwise, free_gpu_bytes // 64), 4, reserve
        )


class Pools:
    """Once they `are_full`, they have the whole budget, and one grows only if the other shrinks."""

    def __init__(self, layout: Layout, budget: Budget) -> None:
        self._layout, self._budget = layout, budget
        self.sizes = Blocks()
        self.are_full = False

    def are_within_budget(self, blocks: Blocks) -> bool:
        budget = self._budget
        return sum(blocks) <= budget.most_blocks and self._layout.bytes(blocks) <= budget.most_bytes

    def can_hold(self, blocks: Blocks) -> bool:
        """Whether they fit, now or after `grow_for`."""
        if not self.are_within_budget(blocks):
            return False
        if not self.are_full or blocks.fits_in(self.sizes):
            return True
        return self._layout.bytes(blocks) <= self._budget.movable_bytes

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
        packed = self._packed_bytes(needed) // layout.packed_block_bytes if layout.packed_block_bytes else 0
        plain = (budget.most_bytes - packed * layout.packed_block_bytes) // layout.plain_block_bytes
        self.sizes, self.are_full = Blocks(plain, packed), True

    def _packed_bytes(self, needed: Blocks) -> int:
        """Each pool gets its need first, then its reserve, and otherwise a share that follows its need."""
        most, reserve = self._budget.most_bytes, self._budget.reserve_bytes
        packed = needed.packed * self._layout.packed_block_bytes
        plain = needed.plain * self._layout.plain_block_bytes
        share = packed * most // max(plain + packed, 1)
        share = min(max(share, 4 * reserve if packed else reserve), most - 4 * reserve)
        return min(max(min(share, most - plain), packed), most)
