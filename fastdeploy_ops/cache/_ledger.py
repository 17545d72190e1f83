"""Which head holds which blocks of one pool. It lives on the host, so a shortage is known before a write.

A page has one block for each head of each layer. A slot whose heads are equally long has a single length,
and takes and returns whole pages. It is split, with a length for each head, only while they differ.
"""

from collections.abc import Container, Mapping

import numpy as np

from fastdeploy_ops.cache._blocks import BlockIds, Blocks, Count, Ints, blocks_for

# A slot of a 4-bit cache quantises its newest tokens in the first step that finds this many of them.
FULL_RESIDUAL = 127
# A number of tokens for all of a slot's heads, or [layers, heads] of them.
Tokens = int | Ints


class Ledger:
    """An entry is a flat index into a slot's table, [pages, layers * heads], which has -1 for no block.

    Attributes:
        lengths: The tokens of each slot's longest head.
        slack: Each slot can add this many tokens to all heads without `reserve`.
        shortfalls: How many fewer tokens each head of a split slot has.
        changed_pages: The (slot, column) pairs that the device has yet to hear of.
        changed_shortfalls: Such slots.
        copies: The (sources, targets) that it has yet to copy, in order.
    """

    def __init__(self, blocks: Blocks, block_size: int, layers: int, slots: int, heads: int) -> None:
        self.blocks, self.block_size = blocks, block_size
        self.heads_shape, self.page_blocks = (layers, heads), layers * heads
        self.tables: list[BlockIds] = [np.zeros((0, self.page_blocks), np.int32)] * slots
        self.columns = 0  # The most that any slot has had.
        self.lengths, self.slack = np.zeros((2, slots), np.int64)
        self.shortfalls: dict[int, Ints] = {}
        self.changed_pages: set[tuple[int, int]] = set()
        self.changed_shortfalls: set[int] = set()
        self.copies: list[tuple[BlockIds, BlockIds]] = []

    def head_lengths(self, slot: int) -> Ints:
        lengths: Ints = np.full(self.heads_shape, self.lengths[slot]) - self.shortfalls.get(slot, 0)
        return lengths

    def layer_lengths(self, slot: int, layer: int) -> list[int]:
        length = self.lengths.item(slot)
        if slot not in self.shortfalls:
            return [length] * self.heads_shape[1]
        return [length - shortfall for shortfall in self.shortfalls[slot][layer].tolist()]

    def blocks_of(self, slot: int) -> int:
        if slot in self.shortfalls:
            return int(self._held(self.head_lengths(slot)).sum())
        return self._held(self.lengths.item(slot)) * self.page_blocks

    def room_of(self, slot: int) -> int:
        """How many more tokens fit in the last block of every head."""
        if slot in self.shortfalls:
            return int((-self.head_lengths(slot) % self.block_size).min())
        return -self.lengths.item(slot) % self.block_size

    def require(self, added: Mapping[int, Tokens], transient: Container[int] = ()) -> None:
        """Raise unless every one of these slots can `reserve`."""
        pages = (self._held(n if isinstance(n, int) else int(n.max())) + 1 for n in added.values())
        if sum(pages) * self.page_blocks <= self.blocks.free:
            return
        needed, tails = 0, []
        for slot, tokens in added.items():
            lengths = self.head_lengths(slot)
            new = self._entries(self._held(lengths), self._held(lengths + tokens))
            needed += len(np.unique(self._without_layers(new))) if slot in transient else len(new)
            tails.append(self.tables[slot].flat[self._shared_tails(slot, lengths, tokens)])
        # A block's last holder need not copy it.
        shared, writers = np.unique(np.concatenate(tails), return_counts=True)
        self.blocks.require("step", needed + int((writers - (writers == self.blocks.holders[shared])).sum()))

    def reserve(self, slot: int, added: Tokens, transient: bool = False) -> None:
        """Take the blocks for more tokens. The slot must grow by just these before it changes otherwise.

        A `transient` slot needs a layer's new blocks only while that layer runs, so its layers share them.
        """
        if isinstance(added, int) and not transient and self._grows_by_pages(slot):
            length = self.lengths.item(slot)
            first, end = self._held(length), self._held(length + added)
            if end > first:
                self._put_pages(slot, first, self.blocks.take((end - first) * self.page_blocks))
            self.slack[slot] = end * self.block_size - length
            return
        lengths = self.head_lengths(slot)
        self.replace({slot: self._shared_tails(slot, lengths, added)}, copy=True)
        held = self._held(lengths + added)
        new = self._entries(self._held(lengths), held)
        self._widen(slot, int(held.max()))
        if transient:
            _, ranks, users = np.unique(self._without_layers(new), return_inverse=True, return_counts=True)
            blocks = self.blocks.take(len(users))
            self.blocks.share(blocks, users - 1)
            self._put(slot, new, blocks[ranks])
        else:
            self._put(slot, new, self.blocks.take(len(new)))
        self.slack[slot] = (held * self.block_size - lengths).min() if isinstance(added, int) else 0

    def advance(self, counts: Ints) -> None:
        """Grow all heads of each slot, into its slack."""
        self.lengths += counts
        self.slack -= counts

    def grow(self, slot: int, added: Ints) -> None:
        """Grow each head of a slot, into reserved blocks."""
        self._set_lengths(slot, self.head_lengths(slot) + added)

    def truncate(self, slot: int, limits: Tokens, transient: bool = False) -> None:
        """A slot that may have `transient` blocks needs a limit for each head."""
        table = self.tables[slot]
        if isinstance(limits, int) and slot not in self.shortfalls:
            length = self.lengths.item(slot)
            self.lengths[slot], self.slack[slot] = min(limits, length), 0
            if (first := self._held(limits)) < (end := self._held(length)):
                self.blocks.release(table[first:end].ravel())
                self._put_pages(slot, first, np.full_like(table[first:end], -1))
            return
        lengths = self.head_lengths(slot)
        kept = np.minimum(lengths, limits)
        entries = self._entries(self._held(kept), self._held(lengths))
        blocks = table.take(entries)
        # The layers of a transient slot hold the same blocks.
        self.blocks.release(*np.unique(blocks, return_counts=True) if transient else (blocks,))
        self._put(slot, entries, -1)
        self._set_lengths(slot, kept)

    def fork(self, source: int, target: int) -> None:
        """Give the empty slot `target` the blocks of `source`."""
        pages = self.tables[source][: self._held(self.lengths.item(source))]
        self.blocks.share(pages[pages >= 0])
        self._put_pages(target, 0, pages)
        self._set_lengths(target, self.head_lengths(source))
        self.slack[source] = 0

    def append_pages(self, slot: int, pages: BlockIds) -> None:
        """Share full pages with a slot that has nothing else after its own full pages."""
        self.blocks.share(pages.ravel())
        self._put_pages(slot, self.lengths.item(slot) // self.block_size, pages)
        self.lengths[slot] += len(pages) * self.block_size

    def shared_entries(self, slot: int, first: Ints, end: Ints) -> Ints:
        """Those of the shared blocks that hold any of a head's tokens from `first` up to `end`."""
        entries = self._entries(first // self.block_size, self._held(end) * (first < end))
        shared: Ints = entries[self.blocks.holders[self.tables[slot].flat[entries]] > 1]
        return shared

    def replace(self, entries: Mapping[int, Ints], copy: bool) -> None:
        """Give these entries of each slot new blocks. None of them is a block that this call gives up."""
        taken = [self.blocks.take(len(replaced)) for replaced in entries.values()]
        for (slot, replaced), blocks in zip(entries.items(), taken, strict=True):
            before = self.tables[slot].flat[replaced]
            if copy and len(replaced):
                self.copies.append((before, blocks))
            self.blocks.release(before)
            self._put(slot, replaced, blocks)

    def unshare(self, slot: int) -> None:
        """Give the slot a copy of each block that it shares."""
        lengths = self.head_lengths(slot)
        self.replace({slot: self.shared_entries(slot, 0 * lengths, lengths)}, copy=True)

    def close_gaps(self) -> BlockIds:
        """Move the held blocks to the pool's front. Returns each old block's new number."""
        numbers = self.blocks.close_gaps()
        moved = np.flatnonzero(numbers != np.arange(len(numbers))).astype(np.int32)
        if len(moved):
            self.copies.append((moved, numbers[moved]))
            for table in self.tables:
                table[table >= 0] = numbers[table[table >= 0]]
            self.mark_all_changed()
        return numbers

    def mark_all_changed(self) -> None:
        for slot, table in enumerate(self.tables):
            columns = np.flatnonzero(table.max(1) >= 0).tolist()
            self.changed_pages.update((slot, column) for column in columns)

    def _grows_by_pages(self, slot: int) -> bool:
        column, filled = divmod(self.lengths.item(slot), self.block_size)
        if slot in self.shortfalls:
            return False
        return not filled or bool(self.blocks.holders[self.tables[slot][column]].max() == 1)

    def _shared_tails(self, slot: int, lengths: Ints, added: Tokens) -> Ints:
        """A partly filled block that others hold is copied before a write."""
        return self.shared_entries(slot, lengths - lengths % self.block_size, lengths * np.sign(added))

    def _set_lengths(self, slot: int, lengths: Ints) -> None:
        self.lengths[slot], self.slack[slot] = lengths.max(), 0
        was_split = self.shortfalls.pop(slot, None) is not None
        if (shortfalls := self.lengths[slot] - lengths).any():
            self.shortfalls[slot] = shortfalls
        if was_split or slot in self.shortfalls:
            self.changed_shortfalls.add(slot)

    def _put_pages(self, slot: int, first: int, blocks: BlockIds) -> None:
        end = first + blocks.size // self.page_blocks
        self._widen(slot, end)
        self.tables[slot][first:end] = blocks.reshape(-1, self.page_blocks)
        self.changed_pages.update([(slot, column) for column in range(first, end)])

    def _put(self, slot: int, entries: Ints, blocks: BlockIds | int) -> None:
        self.tables[slot].put(entries, blocks)
        columns = np.flatnonzero(np.bincount(entries // self.page_blocks))
        self.changed_pages.update([(slot, column) for column in columns.tolist()])

    def _widen(self, slot: int, columns: int) -> None:
        self.columns = max(self.columns, columns)
        if columns > len(table := self.tables[slot]):
            self.tables[slot] = np.full((2 * columns, self.page_blocks), -1, np.int32)
            self.tables[slot][: len(table)] = table

    def _held(self, lengths: Count) -> Count:
        return blocks_for(lengths, self.block_size)

    def _entries(self, first: Ints, end: Ints) -> Ints:
        """Those of each head's columns from `first` up to `end`."""
        counts = np.maximum(end - first, 0).ravel()
        columns = np.repeat(first.ravel() + counts - counts.cumsum(), counts) + np.arange(counts.sum())
        entries: Ints = columns * self.page_blocks + np.repeat(np.arange(self.page_blocks), counts)
        return entries

    def _without_layers(self, entries: Ints) -> Ints:
        heads = self.heads_shape[1]
        return entries // self.page_blocks * heads + entries % heads
