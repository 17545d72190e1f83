"""A draft's own cache. As far as it has the pages, its slots share those that the model's do."""

from collections.abc import Iterable

from paddle import Tensor

from fastdeploy_ops.cache._blocks import blocks_for
from fastdeploy_ops.cache._elastic import BLOCK_SIZE, ElasticCache


class DraftCache(ElasticCache):
    """Only the device knows how many tokens a slot has. The ledger's length is the room for them."""

    def grow_to(self, pages: int) -> None:
        pool = self._plain
        blocks = min(pages * pool.ledger.page_blocks, self._most_bytes // pool.block_bytes)
        if blocks > pool.capacity:
            self.resize((blocks, 0))

    def make_room(self, slot: int, tokens: int) -> bool:
        """Return whether the slot can hold this many tokens. Kept pages give way, the newest first."""
        ledger = self._plain.ledger
        length = ledger.lengths.item(slot)
        if tokens <= length:
            return True
        # A fork must copy its last page.
        pages = blocks_for(tokens, BLOCK_SIZE) - length // BLOCK_SIZE
        while ledger.blocks.free < pages * ledger.page_blocks:
            if not self._kept_pages:
                return False
            self.drop_pages([next(reversed(self._kept_pages))])
        added = blocks_for(tokens, BLOCK_SIZE) * BLOCK_SIZE - length
        ledger.reserve(slot, added)
        ledger.lengths[slot] += added
        return True

    def fork_at(self, source: int, target: int, tokens: int) -> None:
        """The source has this many tokens, and will get no more."""
        self._plain.ledger.truncate(source, tokens)
        self._plain.ledger.fork(source, target)

    def keep(self, slot: int, ids: dict[int, int], tokens: int) -> None:
        """Keep the pages that the slot's first tokens fill. `ids` has some pages' ids, by their columns."""
        full = {id: column for column, id in ids.items() if column < tokens // BLOCK_SIZE}
        if new := {id: column for id, column in full.items() if id not in self._kept_pages}:
            self.keep_pages(slot, new, 0)

    def drop(self, ids: Iterable[int]) -> None:
        if kept := [id for id in ids if id in self._kept_pages]:
            self.drop_pages(kept)

    def skip_kept(self, slot: int, ids: dict[int, int], tokens: int) -> int:
        """Attach the kept pages that continue the slot's first tokens, and return how many it then has."""
        first = end = tokens // BLOCK_SIZE
        while ids.get(end) in self._kept_pages:
            end += 1
        if end == first:
            return tokens
        self._plain.ledger.truncate(slot, first * BLOCK_SIZE)
        self.attach_pages(slot, [ids[column] for column in range(first, end)])
        return end * BLOCK_SIZE

    def publish(self) -> None:
        self._plain.publish()

    def layer(self, index: int) -> tuple[Tensor, Tensor, Tensor]:
        """Return a layer's keys, values and tables."""
        return self._plain.layers[index][:3]
