"""One pool's tensors, kept in step with its ledger."""

from collections.abc import Callable
from typing import Any

import numpy as np
import paddle
from numpy.typing import NDArray

from fastdeploy_ops import _ops as ops
from fastdeploy_ops.cache._blocks import BlockLedger, Growth, Ints, blocks_for


class Uploaded:
    """An int32 tensor that keeps its address, so that a captured graph sees each update."""

    def __init__(self, values: NDArray[Any], place: Any) -> None:
        self.tensor = paddle.to_tensor(values.astype(np.int32), place=place)

    def update(self, values: NDArray[Any]) -> None:
        fresh = paddle.to_tensor(values.astype(np.int32), place=self.tensor.place)
        self.tensor.copy_(fresh, False)  # type: ignore[call-arg]


class Pool:
    def __init__(
        self,
        name: str,
        tensors: tuple[paddle.Tensor, paddle.Tensor],
        copy_blocks: Callable[..., None],
        heads: tuple[int, int, int],
        max_length: int,
    ) -> None:
        blocks, block_size, _ = tensors[0].shape
        self.tensors = tensors
        self._copy_blocks = copy_blocks
        self._place = tensors[0].place
        self.block_bytes = sum(block_size * part.shape[2] * part.element_size() for part in tensors)
        self.ledger = BlockLedger(name, blocks, block_size, heads, blocks_for(max_length, block_size))
        self._lengths = Uploaded(self.ledger.lengths, self._place)
        self._tables = self._upload(self.ledger.tables.reshape(-1, *self.ledger.tables.shape[2:]))
        slots = heads[1]
        # The four arguments that the ops take for each layer.
        self.layers = [
            (*tensors, self._tables[layer * slots : (layer + 1) * slots], self._lengths.tensor[layer])
            for layer in range(heads[0])
        ]
        if self.layers[0][3].data_ptr() != self._lengths.tensor.data_ptr():
            raise RuntimeError("PagedCache needs slices to be views. Leave FLAGS_use_stride_kernel on.")

    def grow(self, growth: Growth) -> None:
        """The device keeps the lengths from before the growth, as the ops expect."""
        self._lengths.update(self.ledger.lengths)
        before, after = self.ledger.grow(growth)
        if (copied := before >= 0).any():
            self._copy_blocks(*self.tensors, self._upload(before[copied]), self._upload(after[copied]))
        self._publish(growth.entries)

    def share(self, source: int, target: int) -> None:
        self._publish(self.ledger.share(source, target))

    def truncate(self, slot: int, limits: Ints) -> None:
        lengths = self.ledger.lengths.copy()
        lengths[:, slot] = limits.clip(0, lengths[:, slot])
        self.ledger.shrink(lengths)

    def tensors_of(self, layer: int, slots: slice) -> tuple[paddle.Tensor, ...]:
        """The ops' four arguments for some slots, between steps."""
        lengths = self._upload(self.ledger.lengths[layer, slots].astype(np.int32))
        return *self.tensors, self.layers[layer][2][slots], lengths

    def plan_rewrite(self, method: str, layer: int, slots: slice, first: Ints, end: Ints) -> Growth:
        bounds = np.zeros((2, *self.ledger.lengths.shape), np.int64)
        bounds[:, layer, slots] = first, end
        return self.ledger.plan_rewrite(method, *bounds)

    def compact(self, layer: int, slots: slice, growth: Growth, kept: Ints, move: Callable[..., Any]) -> None:
        """`move` is the compaction op. It reads the old tables, so shared blocks need no copy."""
        arguments = self.tensors_of(layer, slots)
        self.ledger.grow(growth)
        targets = self._upload(self.ledger.tables[layer, slots]) if growth.blocks else None
        move(*arguments, target_tables=targets)
        self._publish(growth.entries)
        lengths = self.ledger.lengths.copy()
        lengths[layer, slots] = kept
        self.ledger.shrink(lengths)

    def _publish(self, entries: Ints) -> None:
        # Entries past a head's length are never read, so freed ones need no update.
        if len(entries):
            blocks = self.ledger.tables.flat[entries]
            ops.assign_cache_blocks(self._tables, self._upload(entries), self._upload(blocks))

    def _upload(self, values: NDArray[Any]) -> paddle.Tensor:
        return paddle.to_tensor(values, place=self._place)
