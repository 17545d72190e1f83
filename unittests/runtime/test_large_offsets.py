"""Tensors of more than 2^31 elements. Most pages are never written, so the CPU needs little real memory."""

import os

import numpy as np
import paddle

import fastdeploy_ops as ops
from unittests.attention.served_inputs import served_batch
from unittests.support import paged
from unittests.support.places import PlaceCase, assert_same_bits, f32, i32, i64, on_host, to_numpy

VOCAB = 151_936
ROWS = 2**31 // VOCAB + 4


class TestPastTwoToThe31(PlaceCase):
    cards = ()

    def setUp(self):
        super().setUp()
        if os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") < 20 << 30:
            self.skipTest("needs 20 GiB of memory")
        if self.on_gpu:
            self.addCleanup(paddle.device.cuda.empty_cache)

    def copy_rows(self, to, to_row, source, source_row, count):
        runs = [to_row, to_row + count], [source_row, source_row + count], [count], [0], [count]
        ops.speculate_get_target_logits(to, source, *(self.tensor(i32(values)) for values in runs))

    def test_logits(self):
        rows = self.rng.random((2, VOCAB), np.float32)
        huge = paddle.empty([ROWS, VOCAB], "float32")
        self.copy_rows(huge, ROWS - 2, self.tensor(rows), 0, 2)
        assert_same_bits(huge[ROWS - 2 :].numpy(), rows)

        back = self.tensor(np.zeros_like(rows))
        self.copy_rows(back, 0, huge, ROWS - 2, 2)
        assert_same_bits(back.numpy(), rows)

        padding = self.tensor(np.zeros(ROWS, np.int32))
        tokens = ops.top_p_candidates(huge, self.tensor(f32([99])), padding, 5, 1)[1]
        assert_same_bits(tokens.numpy()[-2:], np.argsort(-rows, kind="stable")[:, :5])

        seeds = self.tensor(np.arange(ROWS))
        drawn = ops.sample_tokens(huge, seeds, seeds, temperature=0).tokens
        assert_same_bits(drawn.numpy()[-2:], rows.argmax(1))

        # The last slot's first-token row lies past 2^31, and so does the place that it goes to.
        encoder = np.arange(ROWS) == ROWS - 1
        plan = [self.tensor(np.zeros(ROWS + 1, np.int32)) for _ in range(4)]
        ops.speculate_get_logits(back, *plan, self.tensor(rows), huge, padding, self.tensor(i32(encoder)))
        assert_same_bits(back.numpy(), rows[::-1])
        plan[3] = self.tensor(i32([ROWS - 2, 0]))
        ops.speculate_get_logits(huge, *plan, back, back, self.tensor(i32([2])), padding)
        assert_same_bits(huge[ROWS - 2 :].numpy(), rows[::-1])

    def test_input_ids(self):
        width = 2**20
        slots = 2**31 // width + 1
        huge = paddle.empty([slots, width], "int64")
        tokens, zero = self.tensor(i64([7, 8, 9])), self.tensor(i32([0]))
        run = self.tensor(i32([0, 3]))
        last_row = huge[slots - 1 :].reshape([width])
        ops.speculate_insert_first_token(last_row, huge, tokens, run, run, self.tensor(i32([3])), zero)
        lengths = self.tensor(i32([0] * (slots - 1) + [3]))
        packed = ops.get_padding_offset(huge, lengths, self.tensor(on_host([3], np.int64)), lengths)[0]
        self.assertEqual(packed.numpy().tolist(), [7, 8, 9])

    def far_cache(self, cache):
        """The same cache, at the far end of pools whose first 2^31 elements it does not use."""
        far = self.tensors(cache)
        for tables, *pools in (
            ("block_tables", "key_cache", "value_cache"),
            ("packed_tables", "packed_codes", "packed_ranges"),
        ):
            if cache[tables] is None:
                continue
            unused = 2**31 // cache[pools[0]][0].size
            far[tables] = self.tensor(
                np.where(cache[tables] < 0, -1, cache[tables] + unused).astype(np.int32)
            )
            for name in pools:
                near = far[name]
                far[name] = paddle.empty([unused + near.shape[0], *near.shape[1:]], near.dtype)
                far[name][unused:].copy_(near, True)
        return far

    def use_cache(self, cache, counts):
        """Run every op that reads or writes a cache, and return all results."""
        rng = np.random.default_rng(0)
        tokens, starts = sum(counts), self.tensor(i32([0, *np.cumsum(counts)]))
        q, k, v = (self.tensor(rng.standard_normal((tokens, n * 128)).astype(np.float16)) for n in (8, 2, 2))
        angles = [self.tensor(f32(rng.random((tokens, 64)))) for _ in range(2)]
        plain, packed = ([cache[name] for name in list(cache)[part]] for part in (slice(4), slice(4, None)))
        q = ops.rope_and_cache(q, k, v, self.tensor(np.arange(tokens)), *angles, starts, *plain)
        results = [ops.paged_attention(q, starts, **cache), ops.keydiff_scores(**cache, length=400)]
        results.append(
            ops.window_attention_scores(q[:16].reshape([2, 8, -1]), **cache, length=400, kernel_size=1)
        )
        keep = self.tensor(rng.random((2, 2, 400)) < 0.5)
        if cache["packed_codes"] is not None:
            ops.quantize_cache(*plain, *packed)
            results.append(ops.compact_packed_cache(*packed, keep))
        results.append(ops.compact_cache(*plain, keep))
        first, second = (cache["block_tables"][0, head, :1] for head in range(2))
        ops.copy_cache_blocks(*plain[:2], first, second)
        return [result.numpy() for result in (*results, *ops.read_cache(**cache, length=400))]

    def test_every_op_on_the_cache(self):
        """The ops' own tests check the results on small pools."""
        counts, lengths = [70, 1], np.array([[100, 130], [200, 64]])
        for packed in (None, lengths // 2):
            cache = paged.random_cache(self.rng, lengths, np.c_[counts], 128, np.float16, 64, packed, lengths)
            near = self.use_cache(self.tensors(cache), counts)
            self.assertTrue(np.isfinite(near[0]).all())
            for got, expected in zip(self.use_cache(self.far_cache(cache), counts), near, strict=True):
                assert_same_bits(got, expected)

    def test_attention_matches_numpy(self):
        blocks, tokens = 2**31 // (64 * 64) + 9, 70
        q, k, v = self.rng.standard_normal((3, tokens, 64)).astype(np.float16)
        # Only the touched pages take memory on the CPU.
        pools = [paddle.empty([blocks, 64, 64], "float16") for _ in range(2)]
        cache = *pools, self.tensor(i32([[[blocks - 1, blocks - 3]]])), self.tensor(i32([[0]]))
        starts = self.tensor(i32([0, tokens]))
        inputs = q, k, v, i64([0] * tokens), f32([[1]]), f32([[0]])
        rotated = ops.rope_and_cache(*map(self.tensor, inputs), starts, *cache)
        for hint in (0, 1):
            out = to_numpy(ops.paged_attention(rotated, starts, *cache, max_query_len=hint))
            paged.assert_attention_close(out, paged.attend(q[:, None], k, v, 0)[:, 0])
        ops.copy_cache_blocks(*pools, self.tensor(i32([blocks - 1])), self.tensor(i32([blocks - 2])))
        keys, _ = ops.read_cache(*pools, self.tensor(i32([[[blocks - 2]]])), self.tensor(i32([[64]])), 64)
        assert_same_bits(to_numpy(keys)[0], k[:64])

    def test_append_attention(self):
        for kind in ("none", "block_wise_fp8", "cache_int4_zp"):
            arguments = served_batch(self.rng, [70, 1], [100, 200], kind=kind)
            del arguments["fmha_out"]
            near, far = self.tensors(arguments), self.tensors(arguments)
            unused, tables = 2**31 // arguments["key_cache"][0].size, arguments["block_tables"]
            far["block_tables"] = self.tensor(i32(np.where(tables < 0, -1, tables + unused)))
            pools = [name for name, value in arguments.items() if np.shape(value)[1:3] == (2, 64)]
            for name in pools:
                far[name] = paddle.empty(
                    [unused + near[name].shape[0], *near[name].shape[1:]], near[name].dtype
                )
                far[name][unused:].copy_(near[name], True)
            assert_same_bits(ops.append_attention(**far).numpy(), ops.append_attention(**near).numpy())
            for name in pools:
                assert_same_bits(to_numpy(far[name][unused:]), to_numpy(near[name]), name)
