"""The ops behind BlockPress, and its fast path against its general one."""

import itertools

import numpy as np

from fastdeploy_ops import presses as p
from fastdeploy_ops._ops import internal
from unittests.support import paged
from unittests.support.op_case import OpCase
from unittests.support.places import BFLOAT16, FLOAT_DTYPES, PlaceCase, i32, to_numpy
from unittests.support.press_case import PressCase

# Scores of different keys that are closer than this may come in either order in float32.
NEAR_TIE = 1e-6


def compete(keys, kept, block_size, rounds):
    """Returns the survivors, whether some round had only NaN, and whether a near-tie decided one."""
    keys = keys.astype(np.float64)[: (kept + rounds * block_size) * (kept > 0)]
    survivors, is_unscored, is_close = np.arange(min(kept, len(keys))), False, False
    norms = np.linalg.norm(keys, axis=1)
    for start in range(kept, len(keys), block_size):
        rivals = np.r_[survivors, start : min(start + block_size, len(keys))]
        anchor = (keys[rivals] / norms[rivals, None].clip(1e-12)).mean(0)
        cosines = (keys[rivals] * anchor).sum(1) / norms[rivals].clip(1e-8)
        cosines /= np.maximum(np.linalg.norm(anchor), 1e-8)
        order = np.argsort(cosines, kind="stable")
        near = np.abs(cosines - cosines[order[kept - 1 : kept + 1]].mean()) < NEAR_TIE / 2
        is_close |= len(np.unique(keys[rivals[near]], axis=0)) > 1
        is_unscored |= np.isnan(cosines).all()
        survivors = rivals[np.sort(order[:kept])]
    return survivors, is_unscored, is_close


def contests(length, counts, most_kept, block_size, rounds, **cache):
    for head in np.ndindex(cache["block_tables"].shape[:2]):
        keys, kept = paged.head_tokens(cache, *head)[0][:length], int(np.clip(counts[head], 0, most_kept))
        with np.errstate(all="ignore"):
            outcome = compete(keys, kept, block_size, rounds)
        yield head, *outcome


class TestKeyDiffRounds(OpCase, PlaceCase):
    op = staticmethod(internal.keydiff_rounds)

    @staticmethod
    def reference(unscored, **arguments):
        keep = np.zeros((*arguments["block_tables"].shape[:2], arguments["length"]), bool)
        for head, survivors, is_unscored, _ in contests(**arguments):
            keep[head][survivors] = True
            if is_unscored and unscored is not None:
                unscored[head[0]] = 1
        return keep

    def case(self, lengths, counts, block_size, size=64, dtype=BFLOAT16, packed=None, **changes):
        lengths, packed = np.array(lengths), None if packed is None else np.array(packed)
        longest = int((lengths + (0 if packed is None else packed)).max(initial=0))
        return {
            **paged.random_cache(self.rng, lengths, 0, size, dtype, 16, packed),
            "length": longest,
            "counts": i32(counts),
            "most_kept": int(np.max(counts, initial=0)),
            "block_size": block_size,
            "rounds": longest,
            "unscored": i32([0] * len(lengths)),
            **changes,
        }

    def without_near_ties(self, case):
        """A head whose outcome depends on rounding keeps nothing."""
        for head, _, _, is_close in contests(**case):
            if is_close:
                case["counts"][head] = 0
        return case

    def example(self, batch):
        pick, is_small = self.rng.choice, batch > 40
        shape, longest = (batch, 1 if is_small else pick([1, 2, 3])), 8 if is_small else 50
        size = 5 if is_small else pick([5, 24, 64, 128])
        case = self.case(
            self.rng.integers(0, longest, shape),
            self.rng.integers(-1, longest * 2 // 3, shape),
            int(pick([3, 7, 16, 200])),
            size,
            pick(FLOAT_DTYPES),
            self.rng.integers(0, longest, shape) if size % 64 == 0 and pick(2) else None,
            length=int(pick([longest // 2, 2 * longest, 2 * longest])),
            most_kept=int(pick([longest // 3, longest])),
            rounds=int(pick([2, 99, 99])),
        )
        return self.without_near_ties(case)

    def check_most_heads(self, case):
        self.assertGreaterEqual((self.without_near_ties(case)["counts"] > 0).mean(), 0.5)
        return self.check(case)

    def test_every_dtype_and_layout(self):
        for dtype, size, packed in itertools.product(FLOAT_DTYPES, (64, 128), (None, [[0, 130], [257, 9]])):
            with self.subTest(dtype=dtype, size=size, packed=packed):
                case = self.case([[300, 0], [1, 128]], [[150, 40], [99, 127]], 32, size, dtype, packed)
                self.check_most_heads(case)

    def test_block_sizes(self):
        for block_size in (1, 2, 128, 299, 300, 2**29):
            with self.subTest(block_size):
                self.check_most_heads(self.case([[400, 333, 101, 7]], [[100, 33, 100, 3]], block_size))

    def test_long_ragged_heads(self):
        """Their rivals span a whole cluster, a part of it, and less than one thread block."""
        self.check_most_heads(self.case([[40_000, 9001, 2500, 3]], [[36_000, 4100, 5, 9]], 1500, size=8))

    def test_of_equal_keys_the_older_ones_stay(self):
        for tokens, kept, block_size in (200, 60, 7), (12_000, 9000, 1000):
            case = self.case([[tokens]], [[kept]], block_size, size=8)
            pool, table = case["key_cache"], case["block_tables"][0, 0]
            kinds = self.rng.integers(5, size=tokens)
            paged.scatter(pool, table, 0, paged.gather(pool, table, 5)[kinds])
            keep = self.check(case)["keep"][0, 0]
            self.assertTrue(any(0 < keep[kinds == kind].mean() < 1 for kind in range(5)))

    def test_missing_blocks_read_as_zeros(self):
        case = self.case([[100], [40]], [[50], [30]], 9, packed=[[50], [50]])
        case["block_tables"][:, :, 1], case["packed_tables"][:, :, 2] = -1, 2**31 - 1
        self.check_most_heads(case)

    def test_a_key_that_is_not_finite_costs_its_block_and_harms_no_other_slot(self):
        for spoiled in (np.nan, np.inf):
            case = self.case([[96]] * 3, [[32]] * 3, 16)
            case["key_cache"][case["block_tables"][0, 0, 3], 5, 9] = spoiled
            case["key_cache"][case["block_tables"][2, 0, 0], 5, 9] = spoiled
            outcome = self.check(case)
            self.assertEqual(outcome["unscored"].tolist(), [1, 0, 1])
            self.assertFalse(outcome["keep"][0, 0, 48:64].any())
            self.assertTrue(outcome["keep"][0, 0, 64:].any() and outcome["keep"][2, 0, :32].all())

    def test_a_slot_has_the_same_survivors_in_any_batch(self):
        """Among this many similar keys, near-ties abound."""
        case = self.case([[6000] * 2] * 3, [[5000] * 2] * 3, 100, size=8)
        case["key_cache"] += 50
        alone = case | {"block_tables": case["block_tables"][:1]}
        together, first = (to_numpy(self.op(**self.tensors(arguments))) for arguments in (case, alone))
        np.testing.assert_array_equal(together[:1], first)
        self.assertEqual(together.sum(2).tolist(), case["counts"].tolist())

    def test_too_many_marks_are_refused_before_they_are_allocated(self):
        case = self.case([[1] * 4] * 64, [[1] * 4] * 64, 1)
        self.assert_refused(case, "length", 2**29, "at most 2000000000 scores")


class TestAdvanceRivals(OpCase, PlaceCase):
    op = staticmethod(internal.advance_rivals)

    @staticmethod
    def reference(rivals, survives, keep, next_token, width):
        next_rivals = np.zeros((len(rivals), width), np.int32)
        for head, (tokens, stays) in enumerate(zip(rivals, survives, strict=True)):
            keep[head] &= ~np.isin(np.arange(keep.shape[1]), tokens[~stays])
            next_rivals[head] = np.r_[tokens[stays], next_token : next_token + width][:width]
        return next_rivals

    def example(self, batch):
        count = int(self.rng.choice([1, 7, 130] + [5001] * (batch < 10)))
        return {
            "rivals": i32(self.rng.integers(-1, 2 * count + 2, (batch, count))),
            "survives": self.rng.random((batch, count)) < 0.7,
            "keep": self.rng.random((batch, 2 * count)) < 0.9,
            "next_token": 2 * count,
            "width": int(self.rng.choice([count // 2 + 1, count + 3])),
        }


class KeyDiffInPython(p.KeyDiffPress):
    """BlockPress takes its general path for a subclass."""


class UnevenPress(p.KnormPress):
    def _counts(self, heads):
        return np.array([80, 23])


class TestBlockPress(PressCase):
    def assert_same_survivors(self, survivors_under):
        fast, general = map(survivors_under, (p.KeyDiffPress, KeyDiffInPython))
        self.assertTrue(0 < general.mean() < 1)
        np.testing.assert_array_equal(fast, general)

    def test_after_the_prefill(self):
        for block_size, quantized in itertools.product((3, 17, 2**29), (False, True)):
            self.assert_same_survivors(
                lambda scorer: self.press(p.BlockPress(scorer(0.6), block_size), quantized=quantized)  # noqa: B023
            )

    def test_on_ragged_heads(self):
        def survivors_under(scorer):
            blocks = p.BlockPress(scorer(0.5), 7)
            return self.press(p.ComposedPress([UnevenPress(0.1), blocks]))

        self.assert_same_survivors(survivors_under)

    def test_between_chunks_of_any_size(self):
        def survivors_under(scorer):
            press = p.BlockPress(scorer(token_budget=20), 12, blockwise_prefill=True)
            self.start()
            for count in (25, 7, 12, 41, 5, 30):
                self.feed(press, count, last_chunk=count == 30, ends=count == 30)
                self.assertLess(self.cache.lengths(1).max(), 20 + 12)
            return self.context.kept_tokens()

        self.assert_same_survivors(survivors_under)

    def test_scores_that_a_user_replaced_are_used(self):
        scorer = p.KeyDiffPress(token_budget=10)
        scorer.score = lambda layer: np.tile(np.arange(layer.length), (layer.kv_heads, 1))
        self.assertTrue(self.press(p.BlockPress(scorer, 16))[..., -10:].all())
