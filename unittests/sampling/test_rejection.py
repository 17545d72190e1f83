import numpy as np
import paddle

import fastdeploy_ops as ops
from unittests.support.frequencies import assert_frequencies
from unittests.support.op_case import OpCase
from unittests.support.places import PlaceCase, assert_same_bits, f32, gpu_only, i64
from unittests.support.rows import awkward_rows, draw_probs, softmax, spoiled_rows


def eligible(row, top_p, top_k, slack=0.0):
    """The tokens that may be drawn. `slack` allows for the rounding of a float32 sum."""
    mass = np.where(row > 0, row, 0).astype(np.float64)
    if not top_p > 0 or not 0 < mass.sum() < np.finfo(np.float32).max:
        return np.arange(len(row)) == mass.argmax()
    descending = np.sort(mass)[::-1]
    larger = np.searchsorted(-descending, -mass)
    larger_mass = np.concatenate([[0], np.cumsum(descending)])[larger]
    return (mass > 0) & (larger_mass < top_p * (1 + slack)) & (larger < top_k if top_k > 0 else True)


class Sampling(OpCase):
    op = staticmethod(ops.rejection_top_p_sampling)

    @staticmethod
    def reference(probs, top_p, top_k, seed):
        top_k = np.zeros(len(probs), int) if top_k is None else top_k
        masks = [eligible(*row, slack=2e-6) for row in zip(probs, top_p, top_k, strict=False)]
        return np.array(masks, bool).reshape(probs.shape)

    def assert_output(self, name, got, expected):
        if name != "ids":
            return assert_same_bits(got, expected, name)
        self.assertEqual((got.dtype, got.shape), (np.int64, (len(expected), 1)))
        self.assertTrue(((got >= 0) & (got < expected.shape[1])).all(), got)
        self.assertEqual(np.flatnonzero(~np.take_along_axis(expected, got, 1)).tolist(), [])

    def case(self, probs, top_p, top_k=0, seed=1):
        return {
            "probs": f32(probs),
            "top_p": f32(np.resize(top_p, len(probs) + 1)),
            "top_k": i64(np.resize(top_k, len(probs) + 1)) if self.with_top_k else None,
            "seed": seed,
        }

    def example(self, batch):
        top_p, top_k = (
            self.rng.choice([0, 1e-5, 0.3, 0.9, 1], 50),
            self.rng.choice([-1, 0, 1, 3, 50, 300], 49),
        )
        return self.case(draw_probs(self.rng, batch), top_p, top_k, int(self.rng.choice([-1, 7])))

    def draws(self, row, top_p, top_k, batch, calls):
        tensors = self.tensors(self.case(np.tile(row, (batch, 1)), top_p, top_k))
        return np.concatenate([self.op(**{**tensors, "seed": seed}).numpy().ravel() for seed in range(calls)])

    def assert_distribution(self, row, top_p, top_k=0, batch=4000, calls=5):
        mass = np.where(eligible(f32(row), np.float32(top_p), top_k * self.with_top_k), row, 0).astype(
            np.float64
        )
        assert_frequencies(self.draws(row, top_p, top_k, batch, calls), mass / mass.sum())

    def test_worked_example(self):
        self.assert_distribution([0.5, 0.2, 0.2, 0.1], 0.6, 2)
        self.assertEqual(set(self.draws([0.5, 0.2, 0.2, 0.1], 0.5, 3, 500, 1)), {0})

    def test_missing_mass_goes_to_no_token(self):
        self.assert_distribution([0.1, 0, 0.2, 0.05, 0], 1, 4)

    def test_frequencies_in_short_rows(self):
        for top_p, top_k in ((1, 0), (0.9, 50), (0.25, 0), (1, 5), (0.99, 300)):
            with self.subTest(top_p=top_p, top_k=top_k):
                self.assert_distribution(
                    softmax(np.round(8 * self.rng.standard_normal(601)) / 4), top_p, top_k
                )

    def test_frequencies_in_long_rows(self):
        rows = awkward_rows(self.rng, 50_257)
        for row, top_p, top_k, batch in (
            (0, 0.9, 50, 8),
            (1, 0.5, 0, 24),
            (2, 0.3, 20, 150),
            (3, 0.8, 40, 60),
            (4, 0.99, 400, 8),
        ):
            with self.subTest(row=row):
                self.assert_distribution(rows[row], top_p, top_k, batch, 4000 // batch)
        self.assert_distribution(softmax(self.rng.standard_normal(262_147)), 0.7, 0, 16, 150)

    def test_awkward_rows_in_every_split(self):
        for vocab, batch in ((151_936, 9), (50_257, 18), (70_001, 27), (40_000, 63), (20_003, 144)):
            probs = np.tile(awkward_rows(self.rng, vocab), (batch // 9, 1))
            self.check(self.case(probs, [0.9, 1e-6, 1, 0.2], [50, 255, 1, 0, 256]))

    def test_top_p_of_zero_gives_the_first_largest(self):
        outcome = self.check(self.case([[0.1, 0.4, 0.4, 0.1]] * 3, [0, -1, np.nan], 3))
        self.assertEqual(outcome["ids"].tolist(), [[1]] * 3)

    def test_rows_without_sound_mass(self):
        for vocab in (5, 50_257):
            for top_p, top_k in ((0, 0), (0.9, 0), (0.9, 3), (np.inf, 1000)):
                outcome = self.check(self.case(spoiled_rows(self.rng, vocab), top_p, top_k))
                self.assertEqual(outcome["ids"][[1, 2, 4, 8], 0].tolist(), [0, 0, vocab // 2, 0])

    def test_seeds(self):
        tensors = self.tensors(self.case(np.full((64, 1000), 1e-3), 1, 900))

        def draw(seed):
            return self.op(**{**tensors, "seed": seed}).numpy().tolist()

        self.assertEqual(draw(5), draw(paddle.to_tensor(i64([[5]]), place=paddle.CPUPlace())))
        self.assertNotEqual(draw(5), draw(6))
        paddle.seed(3)
        first, second = draw(-1), draw(-1)
        self.assertNotEqual(first, second)
        paddle.seed(3)
        self.assertEqual([draw(-1), draw(-1)], [first, second])
        paddle.seed(4)
        self.assertNotEqual(draw(-1), first)

    @gpu_only
    def test_unseeded_graph_replays_differ(self):
        tensors = self.tensors(self.case(np.full((64, 1000), 1e-3), 1, 900))
        with self.capture() as graph:
            tokens = [self.op(**{**tensors, "seed": seed}) for seed in (-1, 5)]
        replays = []
        for _ in range(3):
            graph.replay()
            replays.append([ids.numpy().tobytes() for ids in tokens])
        self.assertEqual([len(set(draws)) for draws in zip(*replays, strict=True)], [3, 1])

    def test_rows_need_a_token(self):
        self.assert_refused(self.example(2), "probs", np.zeros((2, 0), np.float32), "at least one column")


class TestTopPSampling(Sampling, PlaceCase):
    with_top_k = False


class TestTopKTopPSampling(Sampling, PlaceCase):
    with_top_k = True


class TestAirTopPSampling(OpCase, PlaceCase):
    op = staticmethod(ops.air_top_p_sampling)
    refuses_some_contents = True

    @staticmethod
    def reference(x, ps, **others):
        """Any eligible token may be drawn, so it gives each one's probability."""
        is_eligible = Sampling.reference(x, ps, None, 0)
        return np.where(is_eligible, x, np.nan), is_eligible

    def assert_output(self, name, got, expected):
        if name == "out":
            self.drawn, self.probabilities = got, expected
        elif name == "ids":
            self.assertTrue(np.take_along_axis(expected, got, 1).all())
            assert_same_bits(self.drawn, np.take_along_axis(self.probabilities, got, 1))
        else:
            assert_same_bits(got, expected, name)

    def example(self, batch):
        return {
            "x": draw_probs(self.rng, batch),
            "ps": f32(self.rng.choice([0, 0.3, 0.9, 1], batch)),
            "threshold": None,
            "topp_seed": i64(self.rng.integers(2**62, size=batch)) if self.rng.random() < 0.5 else None,
            "seed": 5,
            "k": 0,
            "mode": "truncated",
        }

    def test_a_token_follows_from_its_rows_seed(self):
        def draws(seeds):
            call = {"x": f32([[0.5, 0.1, 0.3, 0.1]] * len(seeds)), "ps": f32([0.7] * len(seeds))}
            return self.check(self.example(1) | call | {"topp_seed": seeds})["ids"].ravel()

        tokens = draws(np.arange(4000))
        assert_frequencies(tokens, np.array([5 / 8, 0, 3 / 8, 0]))
        self.assertEqual(draws(np.arange(50)[::-1].copy()).tolist(), tokens[:50][::-1].tolist())
