"""Which head holds which blocks of one pool. It lives on the host, so a shortage is known before a write."""

from typing import NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.int64]
Flags = NDArray[np.bool_]
Count = TypeVar("Count", int, Ints)


class OutOfBlocksError(MemoryError):
    """A pool has too few free blocks. Nothing was changed."""


def blocks_for(tokens: Count, block_size: int) -> Count:
    return -(-tokens // block_size)


class Growth(NamedTuple):
    """Flat table entries that need a block. Those with the same number in `ranks` get the same one."""

    entries: Ints
    ranks: Ints
    lengths: Ints

    @property
    def blocks(self) -> int:
        return int(self.ranks.max(initial=-1)) + 1


class BlockLedger:
    """Tables [layers, slots, heads, columns] with -1 for no block, and how many entries name each block."""

    def __init__(self, name: str, blocks: int, block_size: int, heads: tuple[int, ...], columns: int) -> None:
        self.name = name
        self.block_size = block_size
        self.columns = columns
        self.tables = np.full((*heads, columns), -1, np.int32)
        self.lengths: Ints = np.zeros(heads, np.int64)
        self.holders = np.zeros(blocks, np.int64)
        self.free = list(reversed(range(blocks)))

    def plan(self, added: Ints, transient: Flags | None = None) -> Growth:
        """Find the blocks for `added` more tokens in each head, or raise.

        A `transient` slot needs a layer's new blocks only while that layer runs, so its layers share them.
        """
        held = self._held(self.lengths)
        new = self._entries(held, self._held(self.lengths + added))
        owners = new
        if transient is not None and transient.any():
            in_layer = new % self.tables[0].size
            owners = np.where(transient[in_layer // self.tables[0, 0].size], in_layer, new)
        ranks = np.unique(owners, return_inverse=True)[1]

        # A partly filled block is copied before a write, unless this is its last holder.
        tails = self._entries(held - ((added > 0) & (self.lengths % self.block_size > 0)), held)
        blocks, first, writers = np.unique(self.tables.flat[tails], return_index=True, return_counts=True)
        copied = np.delete(tails, first[writers == self.holders[blocks]])

        ranks = np.concatenate([np.arange(len(copied)), len(copied) + ranks])
        return self._affordable("step", Growth(np.concatenate([copied, new]), ranks, self.lengths + added))

    def plan_rewrite(self, method: str, first: Ints, end: Ints) -> Growth:
        """Find a block for each shared one that holds any of a head's tokens from `first` up to `end`."""
        entries = self._entries(first // self.block_size, self._held(end) * (first < end))
        shared = entries[self.holders[self.tables.flat[entries]] > 1]
        return self._affordable(method, Growth(shared, np.arange(len(shared)), self.lengths))

    def grow(self, growth: Growth) -> tuple[NDArray[np.int32], NDArray[np.int32]]:
        """Return the blocks that the entries had, and those that they have now."""
        after = np.array([self.free.pop() for _ in range(growth.blocks)], np.int32)[growth.ranks]
        before = self.tables.flat[growth.entries]
        np.add.at(self.holders, after, 1)
        self._release(before[before >= 0])
        self.tables.flat[growth.entries] = after
        self.lengths = growth.lengths
        return before, after

    def shrink(self, lengths: Ints) -> None:
        entries = self._entries(self._held(lengths), self._held(self.lengths))
        self._release(self.tables.flat[entries])
        self.tables.flat[entries] = -1
        self.lengths = lengths

    def share(self, source: int, target: int) -> Ints:
        """Give the empty slot `target` the blocks of `source`. Returns the entries that changed."""
        before = self._held(self.lengths)
        self.tables[:, target] = self.tables[:, source]
        self.lengths[:, target] = self.lengths[:, source]
        entries = self._entries(before, self._held(self.lengths))
        np.add.at(self.holders, self.tables.flat[entries], 1)
        return entries

    def blocks_of(self, slot: int) -> int:
        return int(self._held(self.lengths[:, slot]).sum())

    def _affordable(self, method: str, growth: Growth) -> Growth:
        if growth.blocks > len(self.free):
            need = "the step needs" if method == "step" else "changing shared tokens needs"
            raise OutOfBlocksError(
                f"PagedCache.{method}: {need} {growth.blocks:,} more {self.name}, "
                f"and {len(self.free):,} of {len(self.holders):,} are free. "
                "No slot was changed. Release one, or make the pool larger."
            )
        return growth

    def _held(self, lengths: Ints) -> Ints:
        return blocks_for(lengths, self.block_size)

    def _entries(self, first: Ints, end: Ints) -> Ints:
        """The flat indices of each head's columns from `first` up to `end`."""
        heads = np.flatnonzero(end > first)
        counts = (end - first).flat[heads]
        starts = heads * self.columns + first.flat[heads] - (np.cumsum(counts) - counts)
        entries: Ints = np.repeat(starts, counts) + np.arange(counts.sum())
        return entries

    def _release(self, blocks: NDArray[np.int32]) -> None:
        np.subtract.at(self.holders, blocks, 1)
        self.free += np.unique(blocks[self.holders[blocks] == 0])[::-1].tolist()
