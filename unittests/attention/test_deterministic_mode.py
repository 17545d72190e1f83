"""With FD_DETERMINISTIC_MODE=1, a token's result depends only on its request's tokens."""

import numpy as np

import fastdeploy_ops as ops
from unittests.attention.served_inputs import norm_weights, served_batch
from unittests.support import paged, served
from unittests.support.places import BFLOAT16, PlaceCase, assert_same_bits, i32, offsets, to_numpy


class TestDeterministicAttention(PlaceCase):
    def setUp(self):
        super().setUp()
        self.set_environment(FD_DETERMINISTIC_MODE="1")

    def serve(self, requests, steps):
        """`requests` is one step that prefills them all. Each of `steps` has the slots' token counts."""
        tensors, starts = self.tensors(requests), requests["cu_seqlens_q"]
        done, results = np.zeros(len(starts) - 1, int), np.zeros_like(requests["fmha_out"])
        del tensors["fmha_out"]
        for counts in map(i32, steps):
            rows = np.concatenate(
                [first + np.arange(count) for first, count in zip(starts[:-1] + done, counts, strict=True)]
            )
            step = {
                "qkv": requests["qkv"][rows],
                "seq_lens_encoder": counts * ((done == 0) | (counts > 4)),
                "seq_lens_decoder": i32(done),
                "seq_lens_this_time": counts,
                "batch_id_per_token": i32(np.repeat(np.arange(len(counts)), counts)),
                "cu_seqlens_q": offsets(counts),
            }
            results[rows] = to_numpy(ops.append_attention(**tensors | self.tensors(step)))
            done += counts
        return results

    def random_steps(self, lengths, sizes):
        left = np.array(lengths)
        while left.any():
            counts = np.minimum(self.rng.choice(sizes, len(left)), left)
            left -= counts
            if counts.any():
                yield counts

    def assert_same_in_any_steps(self, lengths, sizes, **options):
        requests = served_batch(self.rng, lengths, [0] * len(lengths), **options)
        if self.rng.random() < 0.5:
            sinks = self.rng.standard_normal(requests["fmha_out"].shape[1] // options.get("size", 128))
            requests |= {"sinks": sinks.astype(requests["qkv"].dtype)} | norm_weights(
                self.rng, options.get("size", 128)
            )
        alone = self.serve(requests, np.diag(lengths))
        assert_same_bits(self.serve(requests, [lengths]), alone)
        assert_same_bits(self.serve(requests, self.random_steps(lengths, sizes)), alone)
        return requests, alone

    def test_prefills_chunks_drafts_and_decoding_agree(self):
        for kind in ("none", "none", *served.QUANTIZED):
            options = {
                "kind": kind,
                "group": int(self.rng.choice([1, 4, 7])),
                "dtype": self.rng.choice([np.dtype("float16"), BFLOAT16]),
                "sliding_window": int(self.rng.choice([0, 0, 37])),
            }
            with self.subTest(**options):
                self.assert_same_in_any_steps([200, 9, 130], [0, 1, 1, 1, 2, 4, 16, 45], **options)

    def test_long_contexts_that_would_be_split(self):
        self.assert_same_in_any_steps([2600, 1100], [0, 1, 1, 3, 40, 700], heads=1, size=64, block_size=16)

    def test_the_result_is_right(self):
        requests, results = self.assert_same_in_any_steps([150, 3], [1, 4, 64], sliding_window=70)
        expected = served.append_attention(np.zeros(results.shape), **requests)
        paged.assert_attention_close(results, expected, 1)
