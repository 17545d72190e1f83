import numpy as np

import fastdeploy_ops as ops
from unittests.support.op_case import OpCase
from unittests.support.places import PlaceCase, assert_same_bits, f32, i64
from unittests.support.rows import awkward_rows, draw_probs, spoiled_rows

SPLITS = ((151_936, 9), (50_257, 18), (70_001, 27), (40_000, 63), (20_003, 144), (262_144, 9))


class TestMinP(OpCase, PlaceCase):
    op = staticmethod(ops.min_p_sampling)

    @staticmethod
    def reference(probs, min_p):
        min_p = min_p[: len(probs), None]
        largest = np.fmax.reduce(probs, axis=1, keepdims=True, initial=-np.inf)
        return np.where((probs >= min_p * largest) | (min_p == 0), probs, np.float32(0))

    def example(self, batch):
        return {
            "probs": draw_probs(self.rng, batch),
            "min_p": f32(self.rng.choice([0, 0.01, 0.3, 1], batch + 1)),
        }

    def test_threshold_is_inclusive_and_nothing_is_rescaled(self):
        outcome = self.check({"probs": f32([[0.5, 0.25, 0.125, 0.125]]), "min_p": f32([0.5])})
        self.assertEqual(outcome["filtered_probs"].tolist(), [[0.5, 0.25, 0, 0]])

    def test_awkward_rows_in_every_split(self):
        for vocab, batch in SPLITS:
            probs = np.tile(awkward_rows(self.rng, vocab), (batch // 9, 1))
            self.check({"probs": probs, "min_p": f32(self.rng.choice([0.001, 0.9], batch))})

    def test_negative_row(self):
        outcome = self.check({"probs": f32([[-2, -1, -3]]), "min_p": f32([1])})
        self.assertEqual(outcome["filtered_probs"].tolist(), [[0, -1, 0]])

    def test_non_finite_rows_harm_no_other_row(self):
        for min_p in (0, 0.1):
            self.check({"probs": spoiled_rows(self.rng, 50_257), "min_p": f32([min_p] * 9)})


class TestTopKRenorm(OpCase, PlaceCase):
    op = staticmethod(ops.top_k_renorm_probs)

    @staticmethod
    def reference(probs, top_k):
        out = probs.copy()
        for row, k in zip(out, top_k, strict=False):
            if 0 < k < len(row):
                positive = np.where(row > 0, row, 0).astype(np.float64)
                kept = np.where(positive >= np.partition(positive, -k)[-k], positive, 0)
                row[:] = np.where(kept > 0, kept / max(kept.sum(), 1e-8), 0)
        return out

    def assert_output(self, name, got, expected):
        if name != "renorm_probs":
            return assert_same_bits(got, expected, name)
        self.assertEqual((got.dtype, got.shape), (expected.dtype, expected.shape))
        np.testing.assert_allclose(got, expected, rtol=3e-6)

    def example(self, batch):
        return {
            "probs": draw_probs(self.rng, batch),
            "top_k": self.rng.choice([-1, 0, 1, 2, 6, 50, 300, 2**40], batch + 1),
        }

    def test_worked_example_keeps_ties(self):
        outcome = self.check({"probs": f32([[0.4, 0.2, 0.2, 0.15, 0.05]]), "top_k": i64([2])})
        np.testing.assert_allclose(outcome["renorm_probs"], [[0.5, 0.25, 0.25, 0, 0]], rtol=1e-6)

    def test_divides_even_if_nothing_is_cut(self):
        outcome = self.check({"probs": f32([[0.25, 0, 0.25, 0, 0]] * 2), "top_k": i64([3, 5])})
        self.assertEqual(outcome["renorm_probs"][:, 0].tolist(), [0.5, 0.25])

    def test_awkward_rows_in_every_split(self):
        for vocab, batch in SPLITS:
            probs = np.tile(awkward_rows(self.rng, vocab), (batch // 9, 1))
            self.check(
                {"probs": probs, "top_k": self.rng.choice([1, 50, 255, 1000, 1000, 2048, 3000], batch)}
            )

    def test_each_size_of_k(self):
        probs = awkward_rows(self.rng, 50_257)
        for k in (1, 15, 16, 50, 128, 255, 256, 1000, 2048, 2049, 5000, 50_256):
            with self.subTest(k=k):
                self.check({"probs": probs, "top_k": i64([k] * 9)})

    def test_non_finite_rows_harm_no_other_row(self):
        for k in (0, 20, 1000):
            self.check({"probs": spoiled_rows(self.rng, 50_257)[:-1], "top_k": i64([k] * 9)})
