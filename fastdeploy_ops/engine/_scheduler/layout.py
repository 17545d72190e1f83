"""The units in which the scheduler counts the cache."""

from dataclasses import dataclass
from typing import NamedTuple

from fastdeploy_ops.cache._blocks import blocks_for


class Blocks(NamedTuple):
    """A number of blocks in the full-precision pool, and one in the 4-bit pool."""

    plain: int = 0
    packed: int = 0

    def plus(self, other: "Blocks") -> "Blocks":
        return Blocks(self.plain + other.plain, self.packed + other.packed)

    def minus(self, other: "Blocks") -> "Blocks":
        return Blocks(self.plain - other.plain, self.packed - other.packed)

    def fits_in(self, other: "Blocks") -> bool:
        return self.plain <= other.plain and self.packed <= other.packed


@dataclass(frozen=True)
class Layout:
    """A page is one block for each KV head of each layer, all for the same `page_tokens` tokens.

    Attributes:
        packed_block_bytes: It is 0 if the heads allow no 4-bit cache.
    """

    page_tokens: int
    layers: int
    kv_heads: int
    plain_block_bytes: int
    packed_block_bytes: int = 0

    @property
    def page_blocks(self) -> int:
        return self.layers * self.kv_heads

    def blocks(self, tokens: int) -> int:
        """The blocks of the pages that hold this many tokens."""
        return self.layer_blocks(tokens) * self.layers

    def layer_blocks(self, tokens: int) -> int:
        return blocks_for(max(tokens, 0), self.page_tokens) * self.kv_heads

    def bytes(self, blocks: Blocks) -> int:
        return blocks.plain * self.plain_block_bytes + blocks.packed * self.packed_block_bytes
