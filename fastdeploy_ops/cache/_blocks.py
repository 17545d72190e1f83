"""Which blocks of a pool are free, and how many holders the others have."""

from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int64]
Flags = NDArray[np.bool_]
BlockIds = NDArray[np.int32]
Count = TypeVar("Count", int, Ints)


class OutOfBlocksError(MemoryError):
    """A pool has too few free blocks. Nothing was changed."""


def blocks_for(tokens: Count, block_size: int) -> Count:
    return -(-tokens // block_size)


class Blocks:
    """Returned blocks are reused first, so only the first `touched` ever need memory."""

    def __init__(self, name: str, total: int) -> None:
        self.name, self.total = name, total
        self.touched = self.used = 0
        self.shares = 0  # The holders of all blocks, past the first of each.
        self.holders = np.zeros(0, np.int32)
        self._returned: BlockIds = np.zeros(0, np.int32)  # A stack of `touched - used`.

    @property
    def free(self) -> int:
        return self.total - self.used

    def require(self, method: str, count: int) -> None:
        if count > self.free:
            need = "the step needs" if method == "step" else "changing shared tokens needs"
            raise OutOfBlocksError(
                f"PagedCache.{method}: {need} {count:,} more {self.name}, "
                f"and {self.free:,} of {self.total:,} are free. "
                "No slot was changed. Release one, or make the pool larger."
            )

    def take(self, count: int) -> BlockIds:
        """Each block gets one holder."""
        self.require("step", count)
        if self.used + count > self.touched:
            self._touch(self.used + count)
        top = self.touched - self.used
        blocks = self._returned[top - count : top][::-1].copy()
        self.holders.put(blocks, 1)
        self.used += count
        return blocks

    def share(self, blocks: BlockIds, holders: Ints | int = 1) -> None:
        """Add holders to each of some distinct blocks."""
        self.holders.put(blocks, self.holders.take(blocks) + holders)
        self.shares += _total(holders, len(blocks))

    def release(self, blocks: BlockIds, holders: Ints | int = 1) -> None:
        """Take holders from each of some distinct blocks."""
        freed = blocks
        if self.shares:
            left = self.holders.take(blocks) - holders
            self.holders.put(blocks, left)
            freed = blocks[left == 0]
            self.shares -= _total(holders, len(blocks)) - len(freed)
        else:
            self.holders[blocks] = 0
        top = self.touched - self.used
        self._returned[top : top + len(freed)] = freed[::-1]
        self.used -= len(freed)

    def close_gaps(self) -> BlockIds:
        """Renumber the held blocks so that they come first. Returns each old block's new number."""
        numbers = np.arange(self.touched, dtype=np.int32)
        moved = self.used + np.flatnonzero(self.holders[self.used :])
        gaps = np.flatnonzero(self.holders[: self.used] == 0)
        numbers[moved] = gaps
        self.holders[gaps] = self.holders[moved]
        self.holders[moved] = 0
        self.touched = self.used
        return numbers

    def _touch(self, end: int) -> None:
        if end > len(self.holders):
            more = min(2 * end, self.total) - len(self.holders)
            self.holders, self._returned = np.pad(self.holders, (0, more)), np.pad(self._returned, (0, more))
        self._returned[self.touched - self.used : end - self.used] = np.arange(end - 1, self.touched - 1, -1)
        self.touched = end


def _total(holders: Ints | int, blocks: int) -> int:
    return holders * blocks if isinstance(holders, int) else int(holders.sum())
