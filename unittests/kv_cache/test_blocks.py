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
