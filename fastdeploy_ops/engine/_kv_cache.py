"""The engine's cache. Its pools start small, and grow by need up to a budget."""

import functools
import sys
from collections.abc import Callable
from typing import Any

import paddle

from fastdeploy_ops._library import library
from fastdeploy_ops._transfers import empty
from fastdeploy_ops.cache import PagedCache
from fastdeploy_ops.cache._blocks import blocks_for
from fastdeploy_ops.cache._paged import MAX_LENGTH
from fastdeploy_ops.engine._block_manager import Budget
from fastdeploy_ops.engine._models.transformer import Model

BLOCK_SIZE = 64
FIRST_LENGTH = 2048
# The rest of a GPU's free memory is for activations, graphs and the pool that a larger one replaces.
_GPU_SHARE = 0.85
# A GPU's pool has this much more than its budget, since a press's needs are estimates.
_GPU_MARGIN = 1.03
# On the CPU, the pool grows past this only for running requests, and not for idle pages.
_CPU_KEPT_BYTES = 512 << 20
_MOST_BLOCKS = 2**31 - 1


class KVCache(PagedCache):
    """Any slot can be a 4-bit one, if the heads allow it."""

    def __init__(self, model: Model, slots: int, max_cache_tokens: int | None) -> None:
        config, like = model.config, model.embeddings
        keys, values = (empty([1, BLOCK_SIZE, config.head_size], like.dtype, like.place) for _ in range(2))
        sizes = {"layers": config.layers, "kv_heads": config.kv_heads, "slots": slots}
        can_pack = config.head_size % 64 == 0
        super().__init__(keys, values, **sizes, max_length=FIRST_LENGTH, packed_blocks=int(can_pack))
        self._max_length, self.steps = MAX_LENGTH, self._steps
        self.steps.is_quantized[:] = False
        self.ledger, self.packed_ledger = self._plain.ledger, self._packed.ledger if self._packed else None

        on_gpu, page_blocks = like.place.is_gpu_place(), self.ledger.page_blocks
        room = _gpu_room(like) if on_gpu else sys.maxsize
        allowed = blocks_for(max_cache_tokens, BLOCK_SIZE) * page_blocks if max_cache_tokens else _MOST_BLOCKS
        plain, packed = (min(room // self._pools[i].block_bytes, allowed) for i in (-1, 0))
        kept = plain if on_gpu or max_cache_tokens else _CPU_KEPT_BYTES // self._plain.block_bytes
        self.budget, self._has_limit = Budget(plain, packed, kept), bool(on_gpu or max_cache_tokens)
        self._room = room
        for pool in self._pools:
            pool.ledger.blocks.total = _MOST_BLOCKS
            name = "plain" if pool is self._plain else "packed"
            gpu_room = functools.partial(_gpu_room, like) if on_gpu else None
            pool.enlarged_size = functools.partial(
                _enlarged_size, self.budget, name, pool.block_bytes, gpu_room
            )

    @property
    def generation(self) -> int:
        """It changes when a tensor moves."""
        return self._plain.generation + (self._packed.generation if self._packed else 0)

    def most_tokens(self, is_quantized: bool) -> int:
        """What a GPU's memory lets one request hold."""
        return self._room // self.prompt_bytes(BLOCK_SIZE, is_quantized) * BLOCK_SIZE

    def prompt_bytes(self, tokens: int, is_quantized: bool) -> int:
        pool = self._pools[0] if is_quantized else self._plain
        return blocks_for(tokens, BLOCK_SIZE) * self.ledger.page_blocks * pool.block_bytes

    def usage(self, idle_blocks: int) -> dict[str, Any]:
        """The cache's fields of Stats."""
        idle = idle_blocks * self._plain.block_bytes
        used = sum(pool.ledger.blocks.used * pool.block_bytes for pool in self._pools) - idle
        allocated = sum(pool.capacity * pool.block_bytes for pool in self._pools)
        limit = self.budget.plain * self._plain.block_bytes if self._has_limit else allocated
        return {
            "cache_bytes_used": used,
            "cache_bytes_idle": idle,
            "cache_bytes_allocated": allocated,
            "cache_usage": used / max(limit, 1),
        }


def _gpu_room(beside: paddle.Tensor) -> int:
    paddle.device.cuda.empty_cache()
    return int(library().free_gpu_bytes(beside) * _GPU_SHARE)


def _enlarged_size(
    budget: Budget, pool: str, block_bytes: int, gpu_room: Callable[[], int] | None, needed: int
) -> int:
    """A move on a GPU costs its graphs, and needs room for both pools. So there are few, and early."""
    most: int = getattr(budget, pool)
    if gpu_room is None:
        return max(needed, min(2 * needed, most if needed <= most else needed * 9 // 8))
    fitting = gpu_room() // block_bytes
    if 64 * needed < fitting and 4 * needed < most:
        return 4 * needed
    # Others may have taken memory since the budget was set.
    setattr(budget, pool, most := min(most, max(fitting, needed)))
    return int(max(most, needed) * _GPU_MARGIN)
