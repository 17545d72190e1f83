import numpy as np

import fastdeploy_ops as ops
from unittests.support.op_case import OpCase
from unittests.support.places import FLOAT_DTYPES, PlaceCase, i32


class TestCopyCacheBlocks(OpCase, PlaceCase):
    op = staticmethod(ops.copy_cache_blocks)

    @staticmethod
    def reference(sources, targets, **pools):
        for pool in pools.values():
            for source, target in zip(sources, targets, strict=False):
                if 0 <= source < len(pool) and 0 <= target < len(pool):
                    pool[target] = pool[source]

    def example(self, batch):
        blocks, dtype = 2 * batch + 2, self.rng.choice(FLOAT_DTYPES)
        shape = (blocks, *self.rng.choice([(3, 1), (16, 4)] + [(64, 128)] * (batch < 20)))
        order = i32(self.rng.permutation(blocks + 2) - 1)
        keys, values = self.rng.standard_normal((2, *shape)).astype(dtype)
        return {
            "key_cache": keys,
            "value_cache": values,
            "packed_codes": self.rng.integers(-(2**31), 2**31, (*shape[:2], 4 * shape[2]), np.int32),
            "packed_ranges": values,
            "sources": self.rng.choice(order[batch:], batch),
            "targets": order[:batch],
        }


class TestCopyPackedBlocks(TestCopyCacheBlocks):
    op = staticmethod(ops.copy_packed_blocks)


class TestAssignCacheBlocks(OpCase, PlaceCase):
    op = staticmethod(ops.assign_cache_blocks)

    @staticmethod
    def reference(block_tables, entries, blocks):
        inside = (entries >= 0) & (entries < block_tables.size)
        block_tables.flat[entries[inside]] = blocks[: len(entries)][inside]

    def example(self, batch):
        tables = self.rng.integers(-1, 99, (batch // 4 + 1, 2, 3), np.int32)
        entries = self.rng.permutation(tables.size + 4)[:batch] - 2
        return {"block_tables": tables, "entries": entries, "blocks": i32(100 + np.arange(batch))}


class TestAssignCachePages(OpCase, PlaceCase):
    op = staticmethod(ops.assign_cache_pages)

    @staticmethod
    def reference(block_tables, pages, count):
        _, heads, columns = block_tables.shape
        layers = (pages.shape[1] - 2) // heads
        tables = block_tables.reshape(layers, -1, heads, columns)
        for slot, column, *blocks in pages[:count]:
            if 0 <= slot < tables.shape[1] and 0 <= column < columns:
                tables[:, slot, :, column] = np.reshape(blocks, (layers, heads))

    def example(self, batch):
        (layers, heads), slots, columns = self.rng.integers(1, 4, 2), batch // 4 + 1, 5
        places = np.divmod(self.rng.permutation((slots + 2) * (columns + 2))[: batch + 2], columns + 2)
        blocks = self.rng.integers(100, 999, (batch + 2, layers * heads))
        return {
            "block_tables": self.rng.integers(-1, 99, (layers * slots, heads, columns), np.int32),
            "pages": i32(np.column_stack([*np.subtract(places, 1), blocks])),
            "count": batch,
        }

    def test_sizes_that_disagree(self):
        arguments = {"block_tables": i32(np.zeros((4, 2, 3))), "pages": i32(np.zeros((1, 6))), "count": 1}
        self.assert_refused(arguments, "count", 2, "at most the 1 rows")
        for width in (0, 2, 5, 8):
            self.assert_refused(arguments, "pages", i32(np.zeros((1, width))), "columns")


class TestSetCacheLens(OpCase, PlaceCase):
    op = staticmethod(ops.set_cache_lens)

    @staticmethod
    def reference(
        cache_lens, lengths, shortfalls, added, block_tables, pool_blocks, block_size, missing_blocks, surplus
    ):
        if surplus is not None:
            lengths = lengths - surplus
        for layer, slot, head in np.ndindex(cache_lens.shape):
            length = max(lengths[slot] - shortfalls[slot, layer, head], 0)
            newest = 0 if added is None else min(added[slot], length)
            cache_lens[layer, slot, head] = length - newest
            if block_tables is not None and (added is None or newest):
                needed = -(-length // block_size)
                blocks = block_tables[layer * cache_lens.shape[1] + slot, head, :needed]
                missing_blocks[0] += needed - np.count_nonzero((blocks >= 0) & (blocks < pool_blocks))

    def example(self, batch):
        (layers, heads), columns = self.rng.integers(1, 4, 2), self.rng.choice([3, 70])
        has_added, has_tables = self.rng.random(2) < 0.7
        tables = self.rng.integers(-1, 22, (layers * batch, heads, columns), np.int32)
        return {
            "cache_lens": self.rng.integers(99, size=(layers, batch, heads), dtype=np.int32),
            "lengths": self.rng.integers(16 * columns + 30, size=batch, dtype=np.int32),
            "shortfalls": self.rng.integers(20, size=(batch, layers, heads), dtype=np.int32),
            "added": i32(self.rng.choice([0, 1, 40], batch)) if has_added else None,
            "block_tables": tables if has_tables else None,
            "pool_blocks": 20,
            "block_size": 16,
            "missing_blocks": i32([5, 5]) if has_tables else None,
            "surplus": self.rng.integers(5, size=batch) if self.rng.integers(2) else None,
        }

    def test_tables_come_with_a_count_and_a_row_for_each_layers_slot(self):
        arguments = next(
            example for example in map(self.example, [3] * 20) if example["block_tables"] is not None
        )
        self.assert_refused(arguments, "missing_blocks", None, "both")
        self.assert_refused(arguments, "block_tables", arguments["block_tables"][1:], "rows")
