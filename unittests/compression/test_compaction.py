import numpy as np
import paddle

import fastdeploy_ops as ops
from fastdeploy_ops._ops import internal
from unittests.support import paged
from unittests.support.op_case import OpCase
from unittests.support.places import BFLOAT16, FLOAT_DTYPES, PlaceCase, gpu_only, i32


def compact(pools, tables, lens, keep, targets, tokens_before=None):
    kept_lens = np.zeros_like(lens)
    for head in np.ndindex(lens.shape):
        length = paged.length_of(pools[0], tables[head], lens[head])
        marks = keep[head][0 if tokens_before is None else tokens_before[head] :]
        marks = np.append(marks, np.ones(length, bool))[:length]
        for pool in pools:
            survivors = paged.gather(pool, tables[head], length)[marks]
            paged.scatter(pool, (tables if targets is None else targets)[head], 0, survivors)
        kept_lens[head] = marks.sum()
    return kept_lens


class CompactionCase:
    def batch(self, lengths, width, share=0.5, size=64, dtype=BFLOAT16, block_size=16):
        lengths = np.array(lengths)
        cache = self.cache(lengths, size, dtype, block_size)
        return cache | {"keep": self.rng.random((*lengths.shape, width)) < share, "target_tables": None}

    def example(self, batch):
        pick, small = self.rng.choice, batch > 40
        lengths = self.rng.integers(0, 20 if small else 150, (batch, 1 if small else pick([1, 2, 3])))
        size, dtype = pick(self.sizes[: 1 if small else None]), pick(FLOAT_DTYPES)
        arguments = self.batch(lengths, pick([10, 97, 160]), pick([0.1, 0.5, 0.95]), size, dtype)
        return self.redirected(arguments) if pick(2) else arguments

    def redirected(self, arguments):
        """Some of the blocks get a twin in a second half of the pool."""
        tables, blocks = arguments[self.names[2]], len(arguments[self.names[0]])
        doubled = {
            name: np.concatenate([arguments[name], np.ones_like(arguments[name])]) for name in self.names[:2]
        }
        is_shared = (tables >= 0) & (self.rng.random(tables.shape) < 0.5)
        return arguments | doubled | {"target_tables": tables + i32(blocks * is_shared)}

    def test_long_heads_at_every_ratio(self):
        for share in (0, 0.02, 0.5, 0.999, 1):
            with self.subTest(share=share):
                arguments = self.batch([[20_001, 7], [4096, 9000]], 20_001, share, 128, block_size=64)
                self.check(arguments)
                self.check(self.redirected(arguments))

    def test_one_eviction_shifts_every_later_token(self):
        arguments = self.batch([[30_000] * 2], 30_000, 1, 128)
        arguments["keep"][0, :, 3] = arguments["keep"][0, 1, 4:15_000] = False
        self.check(arguments)

    def test_tokens_past_the_marks_are_kept(self):
        for width in (0, 1, 32, 33):
            self.check(self.batch([[500, 20]], width))

    def test_missing_blocks_read_as_zeros_and_take_nothing(self):
        arguments = self.batch([[100], [100]], 100)
        arguments[self.names[2]][0, :, 1], arguments[self.names[2]][1, :, 5] = -1, 2**31 - 1
        self.check(arguments)

    def test_very_wide_tokens(self):
        self.check(self.batch([[70, 90]], 80, size=1024, dtype=FLOAT_DTYPES[0]))


class TestCompactCache(CompactionCase, OpCase, PlaceCase):
    op, sizes = staticmethod(ops.compact_cache), (5, 12, 64, 128)
    names = "key_cache", "value_cache", "block_tables"

    @staticmethod
    def reference(key_cache, value_cache, block_tables, cache_lens, keep, target_tables, packed_lens):
        return compact((key_cache, value_cache), block_tables, cache_lens, keep, target_tables, packed_lens)

    def cache(self, lengths, size, dtype, block_size):
        before = i32(self.rng.integers(0, 30, lengths.shape)) if self.rng.random() < 0.5 else None
        return paged.random_cache(self.rng, lengths, 0, size, dtype, block_size) | {"packed_lens": before}

    @gpu_only
    def test_a_whole_press_needs_under_five_percent_more_memory(self):
        tokens, memory = 32_768, paddle.device.cuda
        given = self.tensors(self.batch([[tokens] * 8], 0, size=128, block_size=64))
        cache, counts = (
            [given[name] for name in (*self.names, "cache_lens")],
            self.tensor(i32([[tokens // 2] * 8])),
        )
        q = self.tensor(self.rng.standard_normal((1, 64, 4096)).astype(BFLOAT16))
        for name, score in {
            "Knorm": lambda: ops.knorm_scores(*cache, tokens),
            "KeyDiff": lambda: ops.keydiff_scores(*cache, tokens),
            "SnapKV": lambda: ops.window_attention_scores(q, *cache, tokens, 5),
        }.items():
            # Paddle 2 cannot reset its peak, so usage is first raised to it.
            ballast = paddle.empty([memory.max_memory_allocated() - memory.memory_allocated() + 1], "uint8")
            before = memory.memory_allocated()
            self.op(*cache, ops.select_per_head(score(), cache[3], counts))
            share = (memory.max_memory_allocated() - before) / (8 * tokens * 512)
            print(f"{name}: {share:.2%} of the layer's cache")
            self.assertTrue(0 < share < 0.05, share)
            del ballast


class TestCompactPackedCache(CompactionCase, OpCase, PlaceCase):
    op, sizes = staticmethod(ops.compact_packed_cache), (64, 128)
    names = "packed_codes", "packed_ranges", "packed_tables"

    @staticmethod
    def reference(packed_codes, packed_ranges, packed_tables, packed_lens, keep, target_tables):
        return compact((packed_codes, packed_ranges), packed_tables, packed_lens, keep, target_tables)

    def cache(self, lengths, size, dtype, block_size):
        return paged.random_cache(self.rng, 0 * lengths, 0, size, dtype, block_size, lengths)


class TestPlanCompaction(OpCase, PlaceCase):
    op = staticmethod(internal.plan_compaction)
    cards = ()

    @staticmethod
    def reference(keep, bounds):
        counts = np.zeros_like(bounds)
        for slot, head in np.ndindex(keep.shape[:2]):
            start, end = bounds[:, slot, head].clip(0)
            marks = np.append(keep[slot, head], np.ones(end, bool))[start:end]
            counts[:, slot, head] = np.append(marks, False).argmin(), marks.sum()
        return counts

    def example(self, batch):
        width = self.rng.choice([9] if batch > 40 else [9, 3000])
        keep = self.rng.random((batch, 2, width)) < self.rng.choice([0.5, 0.999])
        return {"keep": keep, "bounds": i32(self.rng.integers(-2, 2 * width, (2, batch, 2)))}
