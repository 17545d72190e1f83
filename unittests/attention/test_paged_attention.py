import itertools

import numpy as np

import fastdeploy_ops as ops
from unittests.support import paged
from unittests.support.op_case import OpCase
from unittests.support.places import FLOAT_DTYPES, PlaceCase, assert_same_bits, i32, offsets, to_numpy


class TestPagedAttention(OpCase, PlaceCase):
    op = staticmethod(ops.paged_attention)

    @staticmethod
    def reference(q, cu_seqlens_q, max_query_len, starts_early, **cache):
        heads, size = cache["block_tables"].shape[1], cache["key_cache"].shape[2]
        queries = q.reshape(len(q), heads, q.shape[1] // heads // size, size)
        out = np.zeros(queries.shape)
        for slot, run in enumerate(paged.runs_of(cu_seqlens_q, len(q))):
            for head in range(heads if run else 0):
                out[run, head] = paged.attend(
                    queries[run, head], *paged.head_tokens(cache, slot, head, len(run))
                )
        return out.reshape(q.shape)

    def assert_output(self, name, got, expected):
        if name == "out":
            paged.assert_attention_close(got, expected)
        else:
            assert_same_bits(got, expected, name)

    def dtypes(self):
        return FLOAT_DTYPES[self.on_gpu :]

    def batch(self, counts, lengths, group=4, size=64, dtype=FLOAT_DTYPES[1], padding=0, **layout):
        counts = np.array(counts, int)
        cache = paged.random_cache(self.rng, np.array(lengths), counts[:, None], size, dtype, **layout)
        width = cache["cache_lens"].shape[1] * group * size
        # Large queries make the weights uneven, so that a wrong token shows.
        q = 3 * self.rng.standard_normal((counts.sum() + padding, width), np.float32)
        hints = {"max_query_len": 0, "starts_early": bool(len(counts) % 2)}
        return {"q": q.astype(dtype), "cu_seqlens_q": offsets(counts), **cache, **hints}

    def example(self, batch):
        pick, small = self.rng.choice, batch > 40
        shape = (batch, 1 if batch > 200 else pick([1, 2, 3]))
        counts = pick([0, 1, 1, 1, 2, 4] + [9, 40] * (not small), batch)
        counts[:1] |= 1
        return self.batch(
            counts,
            self.rng.integers(0, 12 if small else 90, shape),
            group=pick([1, 3, 4, 7]),
            size=64 if small else pick([64, 128]),
            dtype=pick(self.dtypes()),
            padding=pick(3),
            block_size=16 if small else pick([16, 64]),
            packed_lengths=self.rng.integers(0, 12 if small else 70, shape) if pick(2) else None,
        )

    def test_every_dtype_and_head_size(self):
        for dtype, size, packed in itertools.product(self.dtypes(), (64, 128), (False, True)):
            with self.subTest(dtype=dtype, size=size, packed=packed):
                lengths = [[0, 0], [700, 1], [63, 64], [15, 300], [5, 5]]
                packed_lengths = np.array([[0, 17], [333, 0], [64, 1], [200, 15], [9, 9]]) if packed else None
                self.check(
                    self.batch([150, 1, 4, 35, 0], lengths, 4, size, dtype, packed_lengths=packed_lengths)
                )

    def test_every_group_size_and_run_length(self):
        for group in (1, 2, 3, 5, 6, 8, 12, 14, 16, 40):
            with self.subTest(group=group):
                counts = [1, 2, 3, 4, 5, 8, 9, 11, 16, 17, 32, 33, 65]
                self.check(self.batch(counts, self.rng.integers(0, 40, (len(counts), 1)), group))

    def test_long_contexts_are_split_and_merged(self):
        for counts in ([1, 1], [4, 8], [30, 1]):
            lengths, packed = [[33_000, 7], [2000, 4097]], np.array([[0, 9000], [1500, 0]])
            self.check(self.batch(counts, lengths, size=128, block_size=64, packed_lengths=packed))

    def test_many_packed_heads(self):
        """Each warp then has a share of its own. With 5,000 heads, each thread counts more than a warp's."""
        for slots, heads, size in ((60, 8, 128), (1250, 4, 64)):
            counts = self.rng.choice([0, 1, 1, 5], slots)
            lengths, packed = self.rng.integers(0, 20_000 // slots, (2, slots, heads))
            packed[1, 0], counts[1], counts[slots // 2 : slots // 2 + 20] = 3000 * 60 // slots, 1, 0
            arguments = self.batch(counts, lengths, 4, size, FLOAT_DTYPES[2], packed_lengths=packed)
            self.check(arguments | {"max_query_len": 5})

    def test_packed_tokens_of_any_ordinary_size(self):
        for factor in (2.0**-30, 2.0**30):
            arguments = self.batch(
                [1, 40], [[0], [0]], dtype=FLOAT_DTYPES[2], packed_lengths=np.full((2, 1), 90)
            )
            for name in ("packed_ranges", "key_cache", "value_cache"):
                arguments[name] *= factor
            arguments["q"] /= factor
            out = to_numpy(self.op(**self.tensors(arguments)))
            paged.assert_attention_close(out / out.dtype.type(factor), self.reference(**arguments) / factor)

    def test_long_prefill_among_other_slots(self):
        self.check(self.batch([3, 1100, 1, 70], [[50] * 8, [0] * 8, [900] * 8, [129] * 8], padding=2))

    def test_block_sizes(self):
        for block_size in (16, 32, 128, 1024):
            self.check(self.batch([1, 50], [[1500], [100]], block_size=block_size))

    def test_a_wrong_hint_changes_nothing(self):
        for hint in (1, 8, 9, 10**12):
            self.check({**self.batch([1, 70, 9], [[300, 2], [40, 0], [16, 500]]), "max_query_len": hint})

    def test_shared_blocks(self):
        arguments = self.batch([1, 1], [[100], [100]])
        arguments["block_tables"][1, :, :6] = arguments["block_tables"][0, :, :6]
        self.check(arguments)

    def test_missing_blocks_read_as_zeros(self):
        arguments = self.batch([1, 40], [[100], [100]], packed_lengths=np.array([[50], [50]]))
        arguments["block_tables"][:, :, 1], arguments["packed_tables"][:, :, 2] = -1, 2**31 - 1
        self.check(arguments)

    def test_lengths_are_clamped_to_the_tables(self):
        for columns in (0, 2):
            arguments = self.batch([2, 40, 3], [[100], [30], [0]])
            arguments["block_tables"] = arguments["block_tables"][:, :, :columns]
            self.check({**arguments, "cache_lens": i32([[2**31 - 1], [30], [-5]])})

    def test_huge_scores_do_not_overflow(self):
        arguments = self.batch([1, 40], [[500], [100]], dtype=FLOAT_DTYPES[2])
        arguments["q"] *= 2.0**40
        self.check(arguments)

    def test_a_bad_slot_harms_no_other(self):
        for counts, value in itertools.product(([1, 1, 1], [40, 40, 40]), (np.nan, np.inf)):
            arguments = self.batch(counts, [[200], [200], [200]])
            expected, poisoned = self.reference(**arguments), slice(counts[0], 2 * counts[0])
            blocks = arguments["block_tables"][1, 0, :12]
            arguments["q"][poisoned] = arguments["key_cache"][blocks] = arguments["value_cache"][blocks] = (
                value
            )
            out = to_numpy(self.op(**self.tensors(arguments)))
            paged.assert_attention_close(np.delete(out, poisoned, 0), np.delete(expected, poisoned, 0))
            self.assertTrue(np.isnan(out[poisoned]).all())

    def test_other_head_sizes_and_float32_need_the_cpu(self):
        for size, dtype in (
            (2, "float16"),
            (20, "float16"),
            (80, "float16"),
            (64, "float32"),
            (20, "float32"),
        ):
            arguments = self.batch([1, 30], [[70, 3], [9, 0]], size=size, dtype=np.dtype(dtype))
            if not self.on_gpu:
                self.check(arguments)
                continue
            with self.assertRaisesRegex(ValueError, "on a GPU, got"):
                self.op(**self.tensors(arguments))

    def test_sizes_that_do_not_fit_together_are_named(self):
        arguments = self.batch([1, 2], [[3, 3], [4, 4]], packed_lengths=np.ones((2, 2), int))
        self.assert_refused(arguments, "q", arguments["q"][:, :192], r"multiple of H \* D = 128")
        self.assert_refused(arguments, "packed_lens", None, "a tensor, since")
        self.assert_refused(arguments, "packed_codes", arguments["packed_codes"][..., :8], "D / 4 = 16")
        self.assert_refused(arguments, "packed_ranges", arguments["packed_ranges"][..., :2], "D / 16 = 4")
        self.assert_refused(arguments, "value_cache", arguments["value_cache"][:1], "shape")
        for block_size in (8, 48):
            arguments = self.batch([1], [[3]], block_size=block_size)
            self.assert_refused(arguments, "key_cache", arguments["key_cache"], "power of two")
