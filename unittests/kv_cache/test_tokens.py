from pathlib import Path

import numpy as np

import fastdeploy_ops as ops
from unittests.support import paged
from unittests.support.op_case import OpCase
from unittests.support.places import (
    FLOAT_DTYPES,
    PlaceCase,
    assert_same_bits,
    f32,
    i32,
    i64,
    offsets,
    to_numpy,
)

PACKED = ("packed_codes", "packed_ranges", "packed_tables", "packed_lens")


NO_NORMS = {"q_norm_weight": None, "k_norm_weight": None, "epsilon": 0.0}


def normalized(heads, weight, epsilon):
    wide = heads.astype(np.float64)
    return (wide / np.sqrt((wide**2).mean(-1, keepdims=True) + epsilon) * weight.astype(np.float64)).astype(
        heads.dtype
    )


class TestRopeAndCache(OpCase, PlaceCase):
    op = staticmethod(ops.rope_and_cache)

    @staticmethod
    def reference(
        q,
        k,
        v,
        positions,
        cos,
        sin,
        cu_seqlens_q,
        key_cache,
        value_cache,
        block_tables,
        cache_lens,
        interleaved,
        starts_early,
        q_norm_weight,
        k_norm_weight,
        epsilon,
    ):
        size, rows = key_cache.shape[2], np.clip(positions[: len(q)], 0, len(cos) - 1)
        queries, keys, values = (x.reshape(len(x), x.shape[1] // size, size) for x in (q, k, v))
        if q_norm_weight is not None:
            queries, keys = (
                normalized(queries, q_norm_weight, epsilon),
                normalized(keys, k_norm_weight, epsilon),
            )
        queries, keys = (paged.rotate(x, cos[rows], sin[rows], interleaved) for x in (queries, keys))
        for slot, run in enumerate(paged.runs_of(cu_seqlens_q, len(q))):
            for head, table in enumerate(block_tables[slot]):
                first = paged.length_of(key_cache, table, cache_lens[slot, head])
                paged.scatter(key_cache, table, first, keys[run, head])
                paged.scatter(value_cache, table, first, values[run, head])
        return queries.reshape(q.shape)

    def example(self, batch):
        pick = self.rng.choice
        heads, group, dtype = pick([1, 2, 3]), pick([1, 4]), pick(FLOAT_DTYPES)
        size = pick([6, 64, 128] if batch < 200 else [6])
        counts = pick([0, 1, 1, 4, 21], batch)
        counts[:1] |= 1
        tokens, pairs = counts.sum() + pick(3), size // pick([2, 2, 4])
        angles = np.arange(50)[:, None] * 0.5 ** np.arange(pairs)
        lengths = self.rng.integers(0, 40, (batch, heads))
        return {
            **paged.random_cache(self.rng, lengths, counts[:, None], size, dtype),
            **{
                name: self.rng.standard_normal((tokens, heads * size * times)).astype(dtype)
                for name, times in (("q", group), ("k", 1), ("v", 1))
            },
            "positions": self.rng.integers(-2, 53, tokens),
            "cos": f32(np.cos(angles)),
            "sin": f32(np.sin(angles)),
            "cu_seqlens_q": offsets(counts),
            "interleaved": bool(pick(2)),
            "starts_early": bool(pick(2)),
            **NO_NORMS,
        }

    def test_norms_come_before_the_rotation(self):
        for batch in (1, 2, 3, 5, 8, 13, 21, 34) * 3:
            arguments = self.taken(self.example(batch))
            dtype, size = arguments["q"].dtype, arguments["key_cache"].shape[2]
            weights = self.rng.uniform(0.5, 1.5, (2, size)).astype(dtype)
            arguments |= {"q_norm_weight": weights[0], "k_norm_weight": weights[1], "epsilon": 0.1}
            tensors = self.tensors(arguments)
            got = self.op(**tensors), tensors["key_cache"], tensors["value_cache"]
            expected = self.reference(**arguments), arguments["key_cache"], arguments["value_cache"]
            tolerance = {"float32": 2e-6, "float16": 4e-3, "bfloat16": 3e-2}[dtype.name]
            for result, right in zip(got, expected, strict=True):
                np.testing.assert_allclose(f32(to_numpy(result)), f32(right), tolerance, tolerance)
        self.assert_refused(arguments, "k_norm_weight", None, "the other norm")
        self.assert_refused(arguments, "q_norm_weight", weights[0, 1:], "")

    def one_token(self, **changes):
        pool, row = np.zeros((2, 16, 4), np.float32), f32([[1, 2, 3, 4]])
        arguments = {
            "q": row,
            "k": 10 * row,
            "v": row,
            "positions": i64([1]),
            "interleaved": False,
            "starts_early": False,
            **NO_NORMS,
        }
        arguments |= {"cos": f32([[1, 1], [0, 1]]), "sin": f32([[0, 0], [1, 0]]), "cu_seqlens_q": i32([0, 1])}
        arguments |= {"key_cache": pool, "value_cache": pool.copy(), "block_tables": i32([[[0, 1]]])}
        return arguments | {"cache_lens": i32([[19]])} | changes

    def test_a_quarter_turn_in_each_style(self):
        for interleaved, turned in ((False, [-3, 2, 1, 4]), (True, [-2, 1, 3, 4])):
            outcome = self.check(self.one_token(interleaved=interleaved))
            self.assertEqual(outcome["rotated_q"].tolist(), [turned])
            self.assertEqual((outcome["key_cache"][1, 3] / 10).tolist(), turned)
            self.assertEqual(outcome["value_cache"][1, 3].tolist(), [1, 2, 3, 4])

    def test_a_token_without_a_block_is_not_stored(self):
        for changes in (
            {"block_tables": i32([[[0, -1]]])},
            {"block_tables": i32([[[0, 2]]])},
            {"cache_lens": i32([[32]])},
        ):
            self.assertFalse(self.check(self.one_token(**changes))["key_cache"].any())

    def test_sizes_that_do_not_fit_together_are_named(self):
        wide = f32(np.ones((1, 8)))
        self.assert_refused(self.one_token(), "q", wide[:, :6], "multiple of H")
        self.assert_refused(self.one_token(v=wide), "k", wide, r"H \* D = 4")
        self.assert_refused(self.one_token(sin=wide), "cos", wide, "at most D / 2 = 2")
        self.assert_refused(self.one_token(sin=wide[:0, :2]), "cos", wide[:0, :2], "at least one row")


class TestQuantizeCache(OpCase, PlaceCase):
    op = staticmethod(ops.quantize_cache)

    @staticmethod
    def reference(**cache):
        for slot, head in np.ndindex(cache["block_tables"].shape[:2]):
            keys, values, _ = paged.head_tokens({**cache, "packed_codes": None}, slot, head)
            table = cache["packed_tables"][slot, head]
            first = paged.length_of(cache["packed_codes"], table, cache["packed_lens"][slot, head])
            for pool, rows in zip(PACKED, paged.pack(keys, values), strict=False):
                paged.scatter(cache[pool], table, first, rows)

    def cache(self, lengths, packed_lengths, size, dtype):
        lengths = np.array(lengths)
        return paged.random_cache(self.rng, lengths, 0, size, dtype, 16, np.array(packed_lengths), lengths)

    def example(self, batch):
        pick, large = self.rng.choice, batch > 100
        lengths = self.rng.integers(0, 8 if large else 40, (2, batch, 1 if large else pick([1, 3])))
        return self.cache(*lengths, 64 if large else pick([64, 128]), pick(FLOAT_DTYPES))

    def packed(self, tokens):
        """Return the codes, the ranges and the restored numbers of keys."""
        arguments = self.cache([[len(tokens)]], [[0]], tokens.shape[1], tokens.dtype)
        paged.scatter(arguments["key_cache"], arguments["block_tables"][0, 0], 0, tokens)
        tensors = self.tensors(arguments)
        outcome = self.check(arguments, tensors)
        words, ranges = (
            paged.gather(outcome[pool], arguments["packed_tables"][0, 0], len(tokens)) for pool in PACKED[:2]
        )
        tensors |= {"packed_lens": tensors["cache_lens"], "cache_lens": tensors["packed_lens"]}
        restored = to_numpy(ops.read_cache(**tensors, length=len(tokens))[0])[0]
        return paged.codes_in(np.hsplit(words, 2)[0].copy()), np.hsplit(ranges, 2)[0].reshape(-1, 2), restored

    def test_a_few_long_heads_among_many_idle_ones(self):
        lengths = np.zeros((150, 2), int)
        lengths[[0, 3, 4, 140, 149]] = [[0, 1], [700, 129], [1, 0], [300, 2], [0, 131]]
        self.check(self.cache(lengths, lengths % 7, 64, "float16"))

    def test_matches_kvpress(self):
        golden = np.load(Path(__file__).parents[1] / "fixtures/kvpress_presses.npz")
        # Groups are runs of 64 numbers, so four of k's tokens of 16 channels make one token here.
        for name, size in (("k", 64), ("quant_wide", 128)):
            codes, ranges, restored = self.packed(golden[f"in/{name}"].reshape(-1, size))
            np.testing.assert_array_equal(codes, golden[f"quant/{name}/codes"])
            for got, key in ((ranges[:, 0], "scale"), (ranges[:, 1], "min"), (restored, "dequantized")):
                np.testing.assert_allclose(got.ravel(), golden[f"quant/{name}/{key}"].ravel(), 1e-6, 1e-6)

    def test_constant_groups_are_restored_exactly(self):
        for dtype in FLOAT_DTYPES:
            tokens = np.repeat([[0, -3.7], [1e-6, 6e4]], 64, axis=1).astype(dtype)
            assert_same_bits(self.packed(tokens)[2], tokens)

    def test_halves_round_to_even(self):
        codes = self.packed(f32([[0, 15, 0.5, 1.5, 2.5, 14.5] + [0] * 58]))[0]
        self.assertEqual(codes[0, :6].tolist(), [0, 15, 0, 2, 2, 14])

    def test_long_heads(self):
        self.check(self.cache([[5000, 0], [1, 777]], [[3, 20], [15, 16]], 128, FLOAT_DTYPES[2]))

    def test_head_size_must_hold_whole_groups(self):
        arguments = self.cache([[1]], [[1]], 64, FLOAT_DTYPES[0])
        narrow = arguments["key_cache"][..., :32]
        self.assert_refused({**arguments, "value_cache": narrow}, "key_cache", narrow, "multiple of 64")


class TestReadCache(OpCase, PlaceCase):
    op = staticmethod(ops.read_cache)

    @staticmethod
    def reference(length, first, **cache):
        heads = list(np.ndindex(cache["block_tables"].shape[:2]))
        dense = np.zeros((2, len(heads), length, cache["key_cache"].shape[2]), cache["key_cache"].dtype)
        for row, head in enumerate(heads):
            tokens = np.stack(paged.head_tokens(cache, *head)[:2])[:, first : first + length]
            dense[:, row, : tokens.shape[1]] = tokens
        return list(dense)

    def example(self, batch):
        pick, large = self.rng.choice, batch > 100
        lengths, packed = self.rng.integers(0, 5 if large else 40, (2, batch, 1 if large else pick([1, 3])))
        size, packed = (64, packed) if pick(2) else (pick([5, 32]), None)
        cache = paged.random_cache(self.rng, lengths, 0, size, pick(FLOAT_DTYPES), 16, packed)
        return {
            **cache,
            "length": int(pick([6] if large else [1, 30, 90])),
            "first": int(pick([0, 0, 3, 45])),
        }

    def test_no_tokens(self):
        self.check({**self.example(3), "length": 0})


class TestApplyRope(OpCase, PlaceCase):
    op = staticmethod(ops.apply_rope)

    @staticmethod
    def reference(x, positions, cos, sin, head_size, interleaved):
        rows, heads = positions.clip(0, len(cos) - 1), x.reshape(len(x), x.shape[1] // head_size, head_size)
        return paged.rotate(heads, cos[rows], sin[rows], interleaved).reshape(x.shape)

    def example(self, batch):
        pick = self.rng.choice
        size = int(pick([7, 12, 24, 64, 128]))
        angles = np.arange(50)[:, None] * 0.5 ** np.arange(size // pick([2, 3]))
        return {
            "x": self.rng.standard_normal((batch, pick([1, 3]) * size)).astype(pick(FLOAT_DTYPES)),
            "positions": self.rng.integers(-2, 53, batch),
            "cos": np.cos(angles).astype(np.float32),
            "sin": np.sin(angles).astype(np.float32),
            "head_size": size,
            "interleaved": bool(pick(2)),
        }

    def test_heads_must_fill_the_rows(self):
        arguments = self.draw(3)
        self.assert_refused(arguments, "x", arguments["x"][:, 1:], "a multiple of head_size")


class KeyWriteCase:
    def example(self, batch):
        pick = self.rng.choice
        lengths, packed = self.rng.integers(0, 9 if batch > 40 else 40, (2, batch, 2))
        size, dtype = pick([64, 128]), pick(FLOAT_DTYPES)
        keys = self.rng.standard_normal((2 * batch, pick([7, 50]) if batch <= 40 else 7, size)).astype(dtype)
        return paged.random_cache(self.rng, lengths, 0, size, dtype, 16, packed) | {
            "keys": keys,
            "as_values": bool(pick(2)),
        }

    def test_keys_for_other_heads_are_named(self):
        arguments = self.draw(3)
        self.assert_refused(arguments, "keys", arguments["keys"][1:], r"B \* H = 6 heads")


class TestWriteCacheKeys(KeyWriteCase, OpCase, PlaceCase):
    op = staticmethod(ops.write_cache_keys)

    @staticmethod
    def reference(keys, key_cache, block_tables, cache_lens, packed_lens):
        for head_keys, head in zip(keys, np.ndindex(cache_lens.shape), strict=True):
            paged.scatter(
                key_cache, block_tables[head], 0, head_keys[packed_lens[head] :][: cache_lens[head]]
            )


class TestWritePackedKeys(KeyWriteCase, OpCase, PlaceCase):
    op = staticmethod(ops.write_packed_keys)

    @staticmethod
    def reference(keys, packed_codes, packed_ranges, packed_tables, packed_lens, as_values):
        for head_keys, head in zip(keys, np.ndindex(packed_lens.shape), strict=True):
            head_keys = head_keys[: packed_lens[head]]
            for pool, new in zip(
                (packed_codes, packed_ranges), paged.pack(head_keys, head_keys), strict=True
            ):
                rows, half = paged.gather(pool, packed_tables[head], len(head_keys)), pool.shape[2] // 2
                part = slice(half, None) if as_values else slice(half)
                rows[:, part] = new[:, part]
                paged.scatter(pool, packed_tables[head], 0, rows)
