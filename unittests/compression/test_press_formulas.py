"""These tests compare each press with its formula in NumPy, on both devices."""

import itertools
from unittest import mock

import numpy as np

from fastdeploy_ops import presses as p
from unittests.compression.test_press_kernels import received
from unittests.support.places import f32, to_numpy
from unittests.support.press_case import ANGLES, GROUP, HEADS, SIZE, PressCase
from unittests.support.presses import softmax, top

TOKENS = 90


def norms(vectors):
    return np.linalg.norm(vectors, axis=-1)


def units(vectors):
    return vectors / norms(vectors)[..., None]


def keydiff(keys):
    return -(units(keys) * units(units(keys).mean(-2, keepdims=True))).sum(-1)


def z(scores):
    return (scores - scores.mean()) / scores.std(ddof=1)


class TestPressFormulas(PressCase):
    """The references are those of the last layer."""

    cards = ()

    def run_press(self, press, tokens=TOKENS, **options):
        """Return the marks, and set the layer's numbers."""
        kept = self.press(press, tokens, **options)[1]
        self.k, self.v = np.array(self.before[1], np.float64)
        self.q = self.rotated(1, 0)
        self.raw_q = np.moveaxis(
            self.inputs[1][0].astype(np.float64).reshape(tokens, HEADS, GROUP, SIZE), 0, 2
        )
        return kept

    def scores_of(self, press, **options):
        seen, best = [], p.Layer.best
        with mock.patch.object(
            p.Layer, "best", lambda layer, x, n: seen.append(x.numpy()) or best(layer, x, n)
        ):
            self.run_press(press, **options)
        return seen[-1]

    def assert_scores(self, scores, expected):
        tolerance = 0.02 if self.on_gpu else 2e-4
        np.testing.assert_allclose(scores, expected, rtol=tolerance, atol=tolerance * abs(expected).mean())

    def future_rotation(self, count):
        cos, sin = (np.diag(wave(ANGLES[TOKENS : TOKENS + count]).mean(0)) for wave in (np.cos, np.sin))
        if self.interleaved:
            return np.kron(cos, np.eye(2)) + np.kron(sin, [[0, -1], [1, 0]])
        return np.block([[cos, -sin], [sin, cos]])

    def output_norms(self):
        weights = to_numpy(self.context.model.output_weights[1]).reshape(HEADS, GROUP, SIZE, -1)
        return abs(self.v[:, None] @ weights).sum(-1).mean(1)

    def test_expected_attention(self):
        for covariance, interleaved in itertools.product((True, False), repeat=2):
            press = p.ExpectedAttentionPress(0.5, 20, use_covariance=covariance, epsilon=0.01)
            scores = self.scores_of(press, interleaved=interleaved)
            queries, keys = self.raw_q[:, :, 4:] @ self.future_rotation(20).T, self.k[:, None, 4:]
            products = queries @ keys.swapaxes(2, 3) / 8
            logits = products.mean(2) + covariance * products.var(2) / 2
            self.assert_scores(scores[:, 4:], (softmax(logits).mean(1) + 0.01) * norms(self.v[:, 4:]))
            self.assert_scores(scores[:, :4], np.full((HEADS, 4), scores[:, 4:].max() + 1))

    def test_expected_attention_scores_ragged_heads_in_one_call(self):
        duo = p.DuoAttentionPress(0.5, data={"scores": [[0, 1], [1, 0]], "sink": 4, "recent": 17})
        scores = self.scores_of(p.ComposedPress([duo, p.ExpectedAttentionPress(0.5, 20, use_vnorm=False)]))
        queries = self.raw_q[1, :, 4:] @ self.future_rotation(20).T
        products = queries @ self.k[1, -17:].T / 8
        self.assert_scores(scores[1, 4:21], softmax(products.mean(1) + products.var(1) / 2).mean(0))

    def test_a_sketch_is_normal_and_repeats_itself(self):
        self.run_press(p.Press())
        layer = p.Layer(self.context, 0, p.Inputs())
        numbers = layer.sketch(4000, 25).numpy() * 5
        np.testing.assert_array_equal(numbers, layer.sketch(4000, 25).numpy() * 5)
        np.testing.assert_allclose(
            [(numbers**power).mean() for power in (1, 2, 4)], [0, 1, 3], atol=0.02, rtol=0.02
        )
        self.assertLess(abs(np.corrcoef(numbers.T) - np.eye(25)).max(), 0.08)

    def test_cap(self):
        scores = self.scores_of(p.CapPress(0.5, n_future_positions=20))
        query, values = units(self.raw_q[:, :, 4:].mean(2) @ self.future_rotation(20).T), self.v[:, None, 4:]
        cosines = query @ units(self.k[:, 4:]).swapaxes(1, 2)
        weights = np.exp(5 * (cosines - cosines.max(-1, keepdims=True)))
        matrix = np.eye(SIZE) + (values * (weights[..., None] + 1e-6)).swapaxes(2, 3) @ values
        self.assert_scores(
            scores[:, 4:], (weights * (values @ np.linalg.inv(matrix) * values).sum(-1)).mean(1)
        )

    def test_compactor(self):
        sketch = f32(self.rng.standard_normal((HEADS, SIZE, 12)))
        with mock.patch.object(p.Layer, "sketch", lambda *_: self.tensor(sketch)):
            scores = self.scores_of(p.CompactorPress(0.4, chunk_size=32, sketch_dimension=12))
        sums = received(self.q[:, :, 8:-4], self.k[:, 8:-4], [78] * HEADS, chunk=32, scale=1).mean(1)
        spread = np.pad((sums + (np.arange(78) >= 64) * 18 / 32) * norms(self.v[:, 8:-4]), [(0, 0), (1, 1)])
        raw = self.inputs[1][1].astype(np.float64).reshape(TOKENS, HEADS, SIZE).swapaxes(0, 1)[:, 8:-4]
        x = (raw - raw.mean(1, keepdims=True)) @ sketch
        leverages = (x @ np.linalg.inv(x.swapaxes(1, 2) @ x + 0.01 * np.eye(12)) * x).sum(-1)
        self.assert_scores(
            scores[:, 8:-4], 0.4 * z(leverages) + z(spread[:, :-2] + spread[:, 1:-1] + spread[:, 2:])
        )

    def test_lagkv_and_cur(self):
        scores = self.scores_of(p.LagKVPress(0.5, 2, 20, cross_scoring=True))
        blocks = np.array([self.k, self.v])[:, :, 2:82].reshape(2, HEADS, 4, 20, SIZE)
        low, high = blocks[:, :, 1:].min(3, keepdims=True), blocks[:, :, 1:].max(3, keepdims=True)
        expected = softmax(((blocks[:, :, :-1] - low) / (high - low)).std(-1, ddof=1)).mean(0)
        self.assert_scores(scores[:, 2:62], expected.reshape(HEADS, 60))
        ranks = self.scores_of(p.LagKVPress(0.5, 2, 20))[:, 2:62] * 20
        np.testing.assert_allclose(ranks, expected.argsort().argsort().reshape(HEADS, 60), atol=1e-4)
        scores = self.scores_of(p.CURPress(0.5, local_window_size=10))
        a, b = (
            squares / squares.sum(2, keepdims=True)
            for squares in norms([self.k, self.v]).reshape(2, HEADS, 9, 10) ** 2
        )
        self.assert_scores(
            scores[:, 4:], (a * b / (a * b).sum((1, 2), keepdims=True)).reshape(HEADS, -1)[:, 4:]
        )

    def test_think_zeroes_the_weakest_channels(self):
        self.run_press(p.ThinKPress(0.25, 8))
        strong = top((self.q[:, :, -8:] ** 2).sum((1, 2)) * (self.k**2).sum(1), 48)
        np.testing.assert_array_equal(f32(self.read(1)[0]), self.k * strong[:, None])

    def test_observed_attention(self):
        scores = self.scores_of(p.ObservedAttentionPress(0.5))
        self.assert_scores(
            scores, received(self.q, self.k, [TOKENS] * HEADS).mean(1) / np.arange(TOKENS, 0, -1)
        )

    def test_finch(self):
        for chunk, normalized in (None, True), (40, False):
            kept = self.run_press(
                p.FinchPress(0.5, chunk, normalized, rerotate_keys=False), question_tokens=6
            )
            weights = np.arange(84, 90) if normalized else None
            scores = received(self.q[:, :, -6:], self.k, [TOKENS] * HEADS, row_weights=weights).mean(1)
            scores[:, -6:] = 1e9 * np.arange(1, 7)
            parts = np.split(scores, [40, 80] if chunk else [], 1)
            self.assert_same_marks(kept, np.hstack([top(part, part.shape[1] // 2) for part in parts]))

    def test_block(self):
        for quantized in (False, True):
            kept = self.run_press(p.BlockPress(p.KeyDiffPress(0.7), 17), quantized=quantized)
            for marks, keys in zip(kept, self.k, strict=True):
                survivors = np.arange(27)
                for start in range(27, TOKENS, 17):
                    rivals = np.r_[survivors, start : min(start + 17, TOKENS)]
                    survivors = rivals[top(keydiff(keys[rivals]), 27)]
                np.testing.assert_array_equal(np.flatnonzero(marks), survivors)

    def test_chunkkv(self):
        kept = self.run_press(p.ChunkKVPress(p.KeyDiffPress(0.4), 7))
        means = np.array([part.mean() for part in np.split(keydiff(self.k).sum(0), range(7, TOKENS, 7))])
        np.testing.assert_array_equal(kept, [np.repeat(top(means, 7), 7)[:TOKENS]] * HEADS)

    def test_critical_presses(self):
        for press in (
            p.CriticalKVPress(p.KeyDiffPress(0.5), 0.5),
            p.CriticalAdaKVPress(p.KeyDiffPress(0.5), 0.2, 0.5),
        ):
            kept, counts = self.run_press(press), np.array([45, 45])
            scores = keydiff(self.k)
            if isinstance(press, p.CriticalAdaKVPress):
                counts = top(np.where(top(scores, 9), 9, scores).ravel(), 90).reshape(HEADS, -1).sum(1)
            self.assert_same_marks(
                kept,
                top(np.where(top(scores, counts // 2), np.inf, (scores + 0.5) * self.output_norms()), counts),
            )

    def test_merging(self):
        for threshold, fraction in (0, 1), (0.25, 1), (0, 0.3):
            self.start()
            keys, values = np.array(
                self.feed(p.MergingPress(p.KnormPress(0.6), threshold, fraction), TOKENS)[1], float
            )
            for head, stays in enumerate(top(-norms(keys), 36)):
                pairs = units(keys[head, ~stays]) @ units(keys[head, stays]).T
                cosines, targets, lost, sums = (
                    pairs.max(1),
                    pairs.argmax(1),
                    values[head, ~stays],
                    values[head, stays],
                )
                passes = cosines >= max(threshold, np.quantile(cosines, 1 - fraction))
                weights = passes * cosines * norms(lost) / (norms(lost) + norms(sums)[targets] + 1e-6)
                np.add.at(sums, targets, weights[:, None] * lost)
                expected = sums / (1 + np.bincount(targets, weights, 36))[:, None]
                # A GPU's products round, so a near-tie between two survivors may fall the other way.
                wrong = ~np.isclose(
                    f32(self.read(1)[1][head]), expected, atol=0.02 if self.on_gpu else 1e-5
                ).all(1)
                self.assertLessEqual(wrong.sum(), 2 * self.on_gpu)

    def test_dms_tests_each_token_when_it_leaves_the_window(self):
        for window, decoding, quantized in (5, True, False), (0, True, True), (5, False, False):
            press, scores = p.DMSPress(p.KnormPress(), -8, window, decoding), np.zeros((HEADS, 0))
            self.start(quantized)
            for count in (40, 1, 7, 1, 1):
                lengths = self.cache.lengths(1)[1]
                keys = f32(self.feed(press, count)[1][0])
                scores = np.hstack(
                    [
                        scores,
                        [-norms(head[end : end + count]) for head, end in zip(keys, lengths, strict=True)],
                    ]
                )
                tested = scores[:, : (scores.shape[1] if decoding else 40) - window]
                np.testing.assert_array_equal(
                    self.cache.lengths(1)[1], scores.shape[1] - (tested < -8).sum(1)
                )
            self.assertAlmostEqual(
                press.compression_ratio, 1 - self.cache.lengths(1).mean() / 50, delta=0.15 * (not decoding)
            )

    def test_cam_spreads_values_over_the_next_survivors(self):
        class Halves(p.CAMPress):
            def draw(self, layer, count):
                return np.full((HEADS, count), 0.9)

        press, totals = Halves(p.KnormPress(), 6, 20, merge_budget=3), np.zeros((HEADS, 36))
        self.start()
        self.feed(press, 30)
        for length in range(31, 37):
            keys, values = np.array(self.feed(press, 1)[1], float)
            totals[:, :length] += received(self.rotated(1, 0), keys, [length] * HEADS).mean(1)
        scores, merges = -norms(keys).mean(0), 0
        survivors, expected = np.flatnonzero(top(scores, 20)), values.copy()
        for token, head in itertools.product(np.argsort(-scores)[20:26], range(HEADS)):
            targets = survivors[survivors > token][:3]
            if len(targets) and totals[head, token] / totals[head, targets].mean() > 0.9:
                expected[head, targets] += values[head, token] / len(targets)
                merges += 1
        self.assertIn(merges, range(2, 11))
        np.testing.assert_allclose(
            f32(self.read(1)[1]), expected[:, survivors], atol=0.03 if self.on_gpu else 1e-5
        )

    def test_a_ratio_follows_all_the_tokens_so_far(self):
        press = p.PrefillDecodingPress(
            p.KnormPress(0.2), p.CompressionRatioDecodingPress(p.KnormPress(), 2, 8, 0.75)
        )
        self.start()
        lengths = []
        for count in (50, 1, 1, 1, 1):
            self.feed(press, count)
            lengths.append(self.cache.lengths(1).max())
        self.assertEqual(lengths, [40, 41, 13, 14, 13])
