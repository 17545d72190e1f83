"""A prompt's blocks in one layer of FastDeploy's cache, in the form that our scoring and moving ops take."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from paddle import Tensor

from fastdeploy_ops import _ops as ops
from fastdeploy_ops._drop_in.pressing.cuts import Cut
from fastdeploy_ops._ops import internal
from fastdeploy_ops._transfers import uploaded
from fastdeploy_ops.cache._blocks import blocks_for

_WITH_TOKEN_SCALES = "block_wise_fp8"


class LayerCache(NamedTuple):
    """Each pair is for the keys and the values."""

    format: str
    pools: Sequence[Tensor]
    scales: Sequence[Tensor]
    zero_points: Sequence[Tensor | None]

    @classmethod
    def of(cls, call: Mapping[str, Any]) -> "LayerCache":
        """`call` has the arguments of `append_attention`."""
        name = call["cache_quant_type"]
        kind = "quant" if name == _WITH_TOKEN_SCALES else "dequant"
        scales = call[f"cache_k_{kind}_scales"], call[f"cache_v_{kind}_scales"]
        pools = call["key_cache"], call["value_cache"]
        return cls(name, pools, scales, (call["cache_k_zp"], call["cache_v_zp"]))


class PromptBlocks:
    """These tensors serve all layers. FastDeploy's block b has the tiles b * H to b * H + H - 1."""

    def __init__(self, table: Sequence[int], cut: Cut, cache: LayerCache) -> None:
        _, self._heads, self._block_size, _ = cache.pools[0].shape
        self._place, self._cut = cache.pools[0].place, cut
        self._blocks = np.array(table[: blocks_for(cut.tokens, self._block_size)], np.int32)
        self.lengths = uploaded(np.full((1, self._heads), cut.tokens, np.int32), self._place)
        self.tables = self._tiles_of(self._blocks)

    @cached_property
    def blocks(self) -> Tensor:
        return uploaded(self._blocks, self._place)

    @cached_property
    def unpacked_tables(self) -> Tensor:
        return self._tiles_of(np.arange(len(self._blocks), dtype=np.int32))

    @cached_property
    def changed_blocks(self) -> Tensor:
        """The opening's whole blocks are left out, since other requests may be reading them."""
        first, end = self._cut.opening // self._block_size, blocks_for(self._cut.kept, self._block_size)
        blocks = np.full_like(self._blocks, -1)
        blocks[first:end] = self._blocks[first:end]
        return uploaded(blocks, self._place)

    def _tiles_of(self, blocks: Any) -> Tensor:
        heads = np.arange(self._heads, dtype=np.int32)
        return uploaded(blocks * self._heads + heads[None, :, None], self._place)


class CachedPrompt:
    """A quantised cache is scored from restored copies, and its codes move unchanged."""

    def __init__(self, cache: LayerCache, blocks: PromptBlocks) -> None:
        self._cache, self._blocks = cache, blocks
        self._codes: Sequence[Tensor] = ()
        if cache.format == "none":
            self._tables = blocks.tables
            self._numbers: Sequence[Tensor] = [pool.reshape([-1, *pool.shape[2:]]) for pool in cache.pools]
        else:
            self._tables = blocks.unpacked_tables
            self._numbers, self._codes = zip(self._unpacked(False), self._unpacked(True), strict=True)

    def arguments(self) -> dict[str, Any]:
        """Return the keywords of the scoring ops."""
        keys, values = self._numbers
        lengths = self._blocks.lengths
        return {"key_cache": keys, "value_cache": values, "block_tables": self._tables, "cache_lens": lengths}

    def compact(self, keep: Tensor) -> None:
        cache, blocks = self._cache, self._blocks
        keys, values = self._codes or self._numbers
        ops.compact_cache(keys, values, self._tables, blocks.lengths, keep)
        for is_value, codes in enumerate(self._codes):
            internal.pack_blocks(
                cache.pools[is_value], blocks.changed_blocks, cache.format, bool(is_value), codes
            )
        if cache.format == _WITH_TOKEN_SCALES:
            keys, values = (scales.reshape([-1, scales.shape[-1], 1]) for scales in cache.scales)
            ops.compact_cache(keys, values, blocks.tables, blocks.lengths, keep)

    def _unpacked(self, is_value: bool) -> Sequence[Tensor]:
        cache = self._cache
        side = cache.scales[is_value], cache.zero_points[is_value]
        return internal.unpack_blocks(
            cache.pools[is_value], self._blocks.blocks, cache.format, is_value, *side
        )
