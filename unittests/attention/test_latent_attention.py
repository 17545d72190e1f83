import numpy as np

import fastdeploy_ops as ops
from unittests.support import paged, served
from unittests.support.latent import latent_batch, unread_arguments
from unittests.support.op_case import OpCase
from unittests.support.places import BFLOAT16, FLOAT_DTYPES, PlaceCase, assert_same_bits


class TestMultiHeadLatentAttention(OpCase, PlaceCase):
    op = staticmethod(ops.multi_head_latent_attention)
    refuses_some_contents = True

    @staticmethod
    def reference(
        query,
        key_cache,
        seq_lens_decoder,
        seq_lens_this_time,
        cu_seqlens_q,
        block_tables,
        nope_size,
        softmax_scale,
        **unread,
    ):
        queries = query.reshape(len(query), query.shape[1] // key_cache.shape[3], key_cache.shape[3])
        out = np.zeros((*queries.shape[:2], nope_size))
        for slot in np.flatnonzero(seq_lens_this_time * seq_lens_decoder[: len(seq_lens_this_time)]):
            count, cached = seq_lens_this_time[slot], seq_lens_decoder[slot]
            rows, keys = (
                cu_seqlens_q[slot] + np.arange(count),
                paged.gather(key_cache[:, 0], block_tables[slot], cached + count),
            )
            visible = np.tri(count, cached + count, cached, bool)
            out[rows] = served.attend(queries[rows], keys, keys[:, :nope_size], visible, scale=softmax_scale)
        return out.reshape(len(out), queries.shape[1] * nope_size)

    def assert_output(self, name, got, expected):
        if name == "fmha_out":
            return paged.assert_attention_close(got, expected)
        assert_same_bits(got, expected, name)

    def case(self, counts, cached, heads, sizes=(576, 512), dtype=BFLOAT16, guesses=0, **options):
        call = latent_batch(self.rng, counts, cached, sizes[0], dtype, **options)
        for table, length in zip(call["block_tables"], np.add(counts, cached), strict=True):
            rows = paged.rows_of(call["kv_cache"][:, 0], table, 0, length)
            call["kv_cache"].reshape(-1, sizes[0])[rows] = self.rng.standard_normal(
                (length, sizes[0]), np.float32
            )
        queries = self.rng.standard_normal((len(call["batch_id_per_token"]), heads * sizes[0]), np.float32)
        return (
            unread_arguments(self.op)
            | call
            | {
                "query": (3 * queries).astype(dtype),
                "key_cache": call["kv_cache"],
                "cache_quant_type_str": "none",
                "nope_size": int(sizes[1]),
                "softmax_scale": float(sizes[0]) ** -0.5,
                "speculate_max_draft_token_num": guesses,
                "speculate_decoder": guesses > 0,
            }
        )

    def example(self, batch):
        pick, is_small = self.rng.choice, batch < 14
        return self.case(
            pick([0, 1, 1, 1, 3], batch),
            pick([0, 1, 63, 64, 300] if is_small else [0, 1, 17], batch),
            pick([1, 16, 20, 64]) if is_small else 2,
            pick([(576, 512), (576, 512), (48, 32)]) if is_small else (48, 32),
            pick(FLOAT_DTYPES[self.on_gpu :]),
            int(pick([0, 2])),
            block_size=pick([16, 64, 128]) if is_small else 16,
            padding=pick([0, 2]),
        )

    def test_long_and_uneven_requests(self):
        for heads, guesses in ((16, 0), (32, 0), (16, 1), (64, 0), (128, 0), (128, 1), (72, 0)):
            with self.subTest(heads=heads, guesses=guesses):
                self.check(self.case([1 + guesses, 1, 0, 1], [4000, 127, 9, 1090], heads, guesses=guesses))

    def test_more_requests_than_multiprocessors(self):
        for heads in (16, 128):
            self.check(self.case([1] * 140, self.rng.integers(1, 200, 140), heads))

    def test_a_later_chunk_of_a_prompt_beside_a_first(self):
        for heads in (16, 64):
            self.check(self.case([70, 1, 40], [130, 500, 0], heads))

    def test_scores_that_keep_rising(self):
        for heads in (16, 128):
            call = self.case([1], [900], heads)
            rows = paged.rows_of(call["key_cache"][:, 0], call["block_tables"][0], 0, 901)
            call["key_cache"].reshape(-1, 576)[rows, -1] = np.arange(901) / 8
            call["query"].reshape(heads, 576)[:, -1] = np.linspace(-20, 20, heads)
            self.check(call)

    def test_sizes_that_do_not_fit_are_named(self):
        call = self.case([1], [5], 2, (48, 32))
        self.assert_refused(call, "nope_size", 56, "at most")
        self.assert_refused(call, "query", np.zeros((1, 50), BFLOAT16), "a multiple of D = 48")
