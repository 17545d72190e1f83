import itertools

import numpy as np

import fastdeploy_ops as ops
from unittests.support import paged
from unittests.support.op_case import OpCase
from unittests.support.places import BFLOAT16, FLOAT_DTYPES, PlaceCase, assert_same_bits, f32, i32, to_numpy


def score_heads(score, length, cache):
    """`score(keys, slot, head)` gets each head's first `length` keys in float64."""
    scores = np.full((*cache["block_tables"].shape[:2], length), -np.inf, np.float32)
    for head in np.ndindex(scores.shape[:2]):
        keys = paged.head_tokens(cache, *head)[0][:length].astype(np.float64)
        if len(keys):
            scores[head][: len(keys)] = score(keys, *head)
    return scores


class ScoreCase:
    sizes, tolerance = (5, 24, 64, 128), 2e-5

    def assert_output(self, name, got, expected):
        if name != "scores":
            return assert_same_bits(got, expected, name)
        self.assertEqual((got.dtype, got.shape), (expected.dtype, expected.shape))
        np.testing.assert_allclose(got, expected, 1e-4, self.tolerance, equal_nan=False)

    def dtypes(self):
        return FLOAT_DTYPES

    def batch(self, lengths, size=64, dtype=BFLOAT16, packed=None, length=None, block_size=16):
        lengths, packed = np.array(lengths), None if packed is None else np.array(packed)
        cache = paged.random_cache(self.rng, lengths, 0, size, dtype, block_size, packed)
        longest = int((lengths + (0 if packed is None else packed)).max(initial=0))
        return cache | {"length": longest if length is None else length}

    def example(self, batch):
        pick, small = self.rng.choice, batch > 40
        shape, longest = (batch, 1 if small else pick([1, 2, 3])), 9 if small else 70
        size = pick(self.sizes[: 1 if small else None])
        packed = self.rng.integers(0, longest, shape) if size % 64 == 0 and pick(2) else None
        lengths = self.rng.integers(0, longest, shape)
        return self.batch(lengths, size, pick(self.dtypes()), packed, int(pick([longest // 2, 2 * longest])))

    def test_every_dtype_and_layout(self):
        for dtype, size, packed in itertools.product(self.dtypes(), (64, 128), (None, [[0, 130], [257, 9]])):
            with self.subTest(dtype=dtype, size=size, packed=packed):
                self.check(self.batch([[300, 0], [1, 128]], size, dtype, packed))

    def test_long_ragged_heads(self):
        self.check(self.batch([[33_000, 2049], [5, 700]], 128, packed=[[0, 5000], [0, 64]], block_size=64))

    def test_missing_blocks_read_as_zeros(self):
        arguments = self.batch([[100], [40]], packed=[[50], [50]])
        arguments["block_tables"][:, :, 1], arguments["packed_tables"][:, :, 2] = -1, 2**31 - 1
        self.check(arguments)

    def test_no_tokens(self):
        self.check(self.batch([[0, 0]]))
        self.check(self.batch([[0, 0]], length=3))

    def test_a_bad_slot_harms_no_other(self):
        arguments = self.taken(self.batch([[200, 90]] * 3))
        expected = self.reference(**arguments)
        arguments["key_cache"][arguments["block_tables"][1, :, :5]] = np.nan
        self.assert_output("scores", to_numpy(self.op(**self.tensors(arguments)))[::2], expected[::2])

    def test_too_many_scores_are_refused_before_they_are_allocated(self):
        self.assert_refused(self.batch([[1] * 4] * 64), "length", 2**29, "at most 2000000000 scores")


class TestKnormScores(ScoreCase, OpCase, PlaceCase):
    op = staticmethod(ops.knorm_scores)

    @staticmethod
    def reference(length, **cache):
        return score_heads(lambda keys, *_: -np.linalg.norm(keys, axis=1), length, cache)


class TestKeyDiffScores(ScoreCase, OpCase, PlaceCase):
    op = staticmethod(ops.keydiff_scores)

    @staticmethod
    def reference(length, **cache):
        def score(keys, *_):
            norms = np.linalg.norm(keys, axis=1)
            anchor = (keys / norms.clip(1e-12)[:, None]).mean(0)
            return -keys @ anchor / (norms.clip(1e-8) * max(np.linalg.norm(anchor), 1e-8))

        return score_heads(score, length, cache)


class TestQFilterScores(ScoreCase, OpCase, PlaceCase):
    op = staticmethod(ops.qfilter_scores)

    @staticmethod
    def reference(length, filters, **cache):
        filters = np.broadcast_to(filters, (len(cache["block_tables"]), *filters.shape[-2:]))
        return score_heads(lambda keys, *head: -keys @ filters[head], length, cache)

    def batch(self, *arguments, **options):
        cache = super().batch(*arguments, **options)
        slots, heads = cache["cache_lens"].shape
        shape = self.rng.choice([1, slots]), heads, cache["key_cache"].shape[2]
        return cache | {"filters": f32(self.rng.standard_normal(shape))}

    def test_filters_are_for_one_slot_or_for_each(self):
        arguments = self.batch([[5, 6]] * 3)
        self.check(arguments | {"filters": arguments["filters"][0]})
        self.assert_refused(arguments, "filters", f32(np.ones((2, 2, 64))), "one for each of the 3 slots")


class TestWindowAttentionScores(ScoreCase, OpCase, PlaceCase):
    op, tolerance = staticmethod(ops.window_attention_scores), 1e-8

    @property
    def sizes(self):
        return (64, 128) if self.on_gpu else (5, 24, 64)

    def dtypes(self):
        return FLOAT_DTYPES[self.on_gpu :]

    @staticmethod
    def reference(q, length, kernel_size, across_heads, **cache):
        window, heads, size = q.shape[1], cache["block_tables"].shape[1], cache["key_cache"].shape[2]

        def received(keys, slot, head):
            older = max(len(keys) - window, 0)
            queries = q[slot].reshape(window, heads, -1, size)[:, head].astype(np.float64)
            is_later = np.arange(len(keys)) > older + np.arange(window)[:, None, None]
            logits = np.where(is_later, -np.inf, queries @ keys.T / np.sqrt(size))
            weights = np.exp(logits - logits.max(-1, keepdims=True))
            means = (weights / weights.sum(-1, keepdims=True)).mean((0, 1))
            return np.where(np.arange(len(keys)) < older, means, np.inf)

        scores = score_heads(received, length, cache)
        for slot in scores:
            is_older, in_window = np.isfinite(slot), slot == np.inf
            means = np.where(is_older, slot, 0).astype(np.float64)
            for head in np.flatnonzero(is_older.any(1)):
                older_means = (means.mean(0) if across_heads else means[head])[is_older[head]]
                slot[head, is_older[head]] = (
                    np.convolve(np.pad(older_means, kernel_size // 2), np.ones(kernel_size), "valid")
                    / kernel_size
                )
            slot[in_window] = 1 + slot[is_older].max(initial=0)
        return scores

    def batch(self, *arguments, window=None, group=None, **options):
        cache, pick = super().batch(*arguments, **options), self.rng.choice
        (slots, heads), pool = cache["cache_lens"].shape, cache["key_cache"]
        shape = slots, window or pick([1, 2, 7]), heads * (group or pick([1, 3, 4])) * pool.shape[2]
        q = (2 * self.rng.standard_normal(shape, np.float32)).astype(pool.dtype)
        return cache | {"q": q, "kernel_size": int(pick([1, 3, 5])), "across_heads": bool(pick(2))}

    def test_every_number_of_rows(self):
        for window, group in ((1, 1), (8, 4), (11, 3), (16, 4), (13, 7), (64, 3), (64, 4), (65, 4), (150, 5)):
            with self.subTest(window=window, group=group):
                lengths, packed = [[900, window], [0, window + 1]], [[0, 0], [400, 300]]
                self.check(self.batch(lengths, 128, packed=packed, window=window, group=group))

    def test_a_kernel_wider_than_the_head(self):
        self.check(self.batch([[40, 1200]]) | {"kernel_size": 1001})

    def test_huge_logits_do_not_overflow(self):
        arguments = self.batch([[500, 100]])
        arguments["q"] *= 2.0**40
        self.check(arguments)

    def test_bad_settings_are_named(self):
        arguments = self.batch([[30]])
        self.assert_refused(arguments, "kernel_size", 4, "an odd number")
        self.assert_refused(arguments, "q", arguments["q"][:, :0], "1 to 2.29 rows")
        self.assert_refused(arguments, "q", arguments["q"][..., :40], r"multiple of H \* D")


class TestStreamingScores(OpCase, PlaceCase):
    op = staticmethod(ops.streaming_scores)

    @staticmethod
    def reference(lens, counts, length, n_sink):
        scores = np.full((*lens.shape, length), -np.inf, np.float32)
        for head, tokens in np.ndenumerate(lens.clip(0, length)):
            row = scores[head][:tokens]
            row[:], row[n_sink:][: max(int(tokens) - int(counts[head]), 0)] = 1, 0
        return scores

    def example(self, batch):
        lens, counts = i32(self.rng.integers(-2, 40, (2, batch, 3)))
        return {"lens": lens, "counts": counts, "length": 35, "n_sink": int(self.rng.integers(6))}
