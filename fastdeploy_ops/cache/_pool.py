"""One pool's tensors, kept in step with its ledger."""

from collections.abc import Callable
from typing import Any

import numpy as np
import paddle
from numpy.typing import NDArray
from paddle import Tensor

from fastdeploy_ops import _ops as ops
from fastdeploy_ops._transfers import MOST_UPLOAD_BYTES, Constants, Mirror, uploaded
from fastdeploy_ops.cache._blocks import Blocks, Ints, blocks_for
from fastdeploy_ops.cache._ledger import Ledger

Slots = tuple[int, ...]


class Pool:
    """A pool's tensors and tables on the device.

    Attributes:
        layers: The four arguments that the ops take for each layer.
        generation: It changes whenever one of them is replaced.
    """

    def __init__(
        self,
        name: str,
        tensors: tuple[Tensor, Tensor],
        copy_blocks: Callable[..., None],
        heads: tuple[int, int, int],
        max_length: int,
    ) -> None:
        self.capacity, block_size, _ = tensors[0].shape
        self.tensors, self._copy_blocks, self._heads = tensors, copy_blocks, heads
        self.place = tensors[0].place
        self.block_bytes = sum(block_size * part.shape[2] * part.element_size() for part in tensors)
        self.ledger = Ledger(Blocks(name, self.capacity), block_size, *heads)
        self.generation = 0
        self.constant = Constants(self.place)
        self._last_tables: tuple[object, Any] = None, None
        # The (layer, slot) pairs that are compacted on the device, but not yet in the ledger.
        self._compacted: set[tuple[int, int]] = set()
        self._new_lengths: list[tuple[int, Slots, Tensor | Ints]] = []

        layers, slots, kv_heads = heads
        self._lens = self._tensor(np.zeros(heads, np.int32))
        self.shortfalls = Mirror((slots, layers, kv_heads), np.int32, self.place)
        page_width = 2 + self.ledger.page_blocks
        self._pages = Mirror((max(MOST_UPLOAD_BYTES // 4 // page_width, 1), page_width), np.int32, self.place)
        self._make_tables(blocks_for(max_length, block_size))
        if self.layers[0][3].data_ptr() != self._lens.data_ptr():
            raise RuntimeError("PagedCache needs slices to be views. Leave FLAGS_use_stride_kernel on.")

    def publish(self) -> None:
        """Queue the ledger's changes on the device."""
        ledger = self.ledger
        self._fit_ledger()
        for sources, targets in ledger.copies:
            self._copy_blocks(*self.tensors, self._tensor(sources), self._tensor(targets))
        ledger.copies.clear()
        while ledger.changed_shortfalls:
            slot = ledger.changed_shortfalls.pop()
            self.shortfalls.array[slot] = ledger.shortfalls.get(slot, 0)
            self.shortfalls.upload(slot, slot + 1)
        while count := min(len(ledger.changed_pages), len(self._pages.array)):
            for row in self._pages.array[:count]:
                slot, column = ledger.changed_pages.pop()
                row[0], row[1], row[2:] = slot, column, ledger.tables[slot][column]
            self._pages.upload(0, count)
            ops.assign_cache_pages(self._tables, self._pages.tensor, count)

    def set_lens(
        self, lengths: Tensor, added: Tensor | None, missing_blocks: Tensor, surplus: Tensor | None = None
    ) -> None:
        """Give `layers` the lengths from before a step, as the ops expect."""
        ops.set_cache_lens(
            self._lens,
            lengths,
            self.shortfalls.tensor,
            added=added,
            block_tables=self._tables,
            pool_blocks=self.capacity,
            block_size=self.ledger.block_size,
            missing_blocks=missing_blocks,
            surplus=surplus,
        )

    def lengths_of(self, layer: int, slots: Slots) -> NDArray[np.int32]:
        if self._compacted and any((layer, slot) in self._compacted for slot in slots):
            self.settle()
        return np.array([self.ledger.layer_lengths(slot, layer) for slot in slots], np.int32)

    def tensors_of(self, layer: int, slots: Slots) -> tuple[Tensor, ...]:
        """The ops' four arguments for some slots, between steps. They must not be written."""
        lengths = self.constant(self.lengths_of(layer, slots))
        # All was published before the first unsettled compaction, and those change only their own heads.
        if not self._compacted:
            self.publish()
        key = layer, slots, self.generation
        if key != self._last_tables[0]:
            if slots != tuple(range(slots[0], slots[0] + len(slots))):
                return *self.tensors, self._tables_of(layer, slots), lengths
            self._last_tables = key, self.layers[layer][2][slots[0] : slots[-1] + 1]
        return *self.tensors, self._last_tables[1], lengths

    def shared_entries(self, layer: int, slots: Slots, first: Ints, end: Ints) -> dict[int, Ints]:
        """Each slot's entries that need a block of their own before these tokens change."""
        bounds = np.zeros((2, len(slots), *self.ledger.heads_shape), np.int64)
        bounds[:, :, layer] = first, end
        return {slot: self.ledger.shared_entries(slot, *bounds[:, i]) for i, slot in enumerate(slots)}

    def compact(
        self,
        layer: int,
        slots: Slots,
        rewritten: dict[int, Ints],
        kept: Ints | None,
        move: Callable[..., Tensor],
    ) -> None:
        """`move` is the compaction op. It reads the old tables, so shared blocks need no copy.

        The ledger hears of the new lengths in `settle`. Unless `kept` has them, they are the op's result.
        """
        *_, tables, lengths = self.tensors_of(layer, slots)
        targets = None
        if any(map(len, rewritten.values())):
            self.ledger.replace(rewritten, copy=False)
            self._fit_ledger()
            targets = self._tables_of(layer, slots)
        result = move(*self.tensors, tables, lengths, target_tables=targets)
        self._compacted.update([(layer, slot) for slot in slots])
        self._new_lengths.append((layer, slots, result if kept is None else kept))

    def settle(self) -> None:
        """Free the blocks of all the compactions since the last call. It may wait for the device."""
        if not self._compacted:
            return
        limits = {slot: self.ledger.head_lengths(slot) for slot in {slot for _, slot in self._compacted}}
        for layer, slots, kept in self._new_lengths:
            for slot, lengths in zip(slots, kept.numpy() if isinstance(kept, Tensor) else kept, strict=True):
                limits[slot][layer] = lengths
        self._compacted, self._new_lengths = set(), []
        for slot, lengths in limits.items():
            is_even = lengths.min() == lengths.max()
            self.ledger.truncate(slot, lengths.item(0) if is_even else lengths)

    def _tables_of(self, layer: int, slots: Slots) -> Tensor:
        tables = np.full((len(slots), self._heads[2], self._columns), -1, np.int32)
        for table, slot in zip(tables, slots, strict=True):
            pages = self.ledger.tables[slot][: self._columns].reshape(-1, *self.ledger.heads_shape)
            table[:, : len(pages)] = pages[:, layer].T
        return uploaded(tables, self.place)

    def _fit_ledger(self) -> None:
        """The ledger never outgrows a pool of a fixed size."""

    def _make_tables(self, columns: int) -> None:
        layers, slots, kv_heads = self._heads
        self._columns = columns
        self._tables = self._tensor(np.full((layers * slots, kv_heads, columns), -1, np.int32))
        self._make_layers()

    def _make_layers(self) -> None:
        layers, slots, _ = self._heads
        self.layers = [
            (*self.tensors, self._tables[layer * slots : (layer + 1) * slots], self._lens[layer])
            for layer in range(layers)
        ]
        self.generation += 1

    def _tensor(self, values: NDArray[Any]) -> Tensor:
        return paddle.to_tensor(values, place=self.place)
