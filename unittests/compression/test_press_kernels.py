"""The kernels under the tuned presses, against NumPy."""

import itertools
import math

import numpy as np

from fastdeploy_ops._arrays import Array
from fastdeploy_ops.presses import _math as kernels
from unittests.support.places import BFLOAT16, PlaceCase, f32, i32

KINDS = (BFLOAT16, 128), (np.float16, 64), (np.float16, 128), (BFLOAT16, 64)


def received(queries, keys, lengths, own_keys=None, row_weights=None, chunk=0, scale=None, aggregate="sum"):
    heads, group, rows, size = queries.shape
    results, row = np.zeros((heads, group, keys.shape[1])), np.arange(rows)[:, None]
    for head, length in enumerate(lengths):
        rivals = keys[head, :length] if own_keys is None else np.vstack([keys[head, :length], own_keys[head]])
        rivals = np.pad(rivals, [(0, -length % chunk if chunk else 0), (0, 0)])
        column = np.arange(len(rivals))
        sees = column // chunk == row // chunk if chunk else column <= len(rivals) - rows + row
        logits = np.where(sees, queries[head] @ rivals.T * (scale or size**-0.5), -np.inf)
        powers = np.exp(logits - logits.max(-1, keepdims=True, initial=-1e30))
        weights = (
            powers
            / powers.sum(-1, keepdims=True).clip(1e-30)
            * (1 if row_weights is None else row_weights[:, None])
        )
        results[head, :, :length] = getattr(weights, aggregate)(1)[:, :length]
    return results


class TestPressKernels(PlaceCase):
    cards = ("Sm86",)

    def both(self, *shape, dtype=np.float32, mean=0, by_token=False):
        """On the device, and in float64. `by_token` lays [heads, tokens, D] out as a projection does."""
        numbers = (self.rng.standard_normal(shape) + mean).astype(dtype)
        if by_token:
            return Array.of(self.tensor(numbers.swapaxes(0, 1))).transpose(1, 0, 2), numbers.astype(
                np.float64
            )
        return Array.of(self.tensor(numbers)), numbers.astype(np.float64)

    def assert_close(self, array, expected, tolerance):
        self.assertEqual(array.shape, expected.shape)
        np.testing.assert_allclose(
            array.numpy(), expected, rtol=tolerance, atol=tolerance * abs(expected).mean()
        )

    def test_moments(self):
        for (dtype, size), (heads, tokens) in itertools.product(KINDS, ((1, 2), (3, 65), (4, 3001))):
            with self.subTest(dtype=dtype, size=size, tokens=tokens):
                ours, x = self.both(heads, tokens, size, dtype=dtype, mean=1, by_token=tokens > 100)
                mean, covariance = kernels.moments(ours)
                centred = x - x.mean(1, keepdims=True)
                self.assert_close(mean, x.mean(1), 1e-4)
                self.assert_close(covariance, centred.swapaxes(1, 2) @ centred / tokens, 1e-3)
                self.assert_close(kernels.gram(ours), x.swapaxes(1, 2) @ x, 1e-4)

    def test_forms_and_projections_of_any_scale(self):
        for (dtype, size), (tokens, scale) in itertools.product(KINDS, ((1, 1), (97, 1e-7), (2500, 1e6))):
            with self.subTest(dtype=dtype, size=size, tokens=tokens):
                ours, x = self.both(2, tokens + 3, size, dtype=dtype, by_token=tokens == 97)
                ours, x = ours[:, 3:], x[:, None, 3:]
                (matrices, m), (offsets, b) = self.both(2, 3, size, size), self.both(2, 3, size)
                forms = kernels.quadratic_forms(ours, matrices * scale, offsets * scale)
                self.assert_close(forms, ((x @ m + b[:, :, None]) * x).sum(-1) * scale, 1e-4)
                for rows in (5, 48, size + 9):
                    matrices, m = self.both(2, 3, rows, size)
                    squares = ((x @ m.swapaxes(2, 3) * scale) ** 2).sum(-1)
                    self.assert_close(kernels.projected_squares(ours, matrices * scale), squares, 1e-4)

    def test_whitening_gives_leverages(self):
        for tokens, size, columns in (300, 64, 48), (500, 128, None), (40, 16, 48), (7, 64, 48):
            x = self.rng.standard_normal((3, tokens, size))
            sketches, sketch = self.both(3, size, columns) if columns else (None, np.eye(size))
            sketches, sketch = (
                (sketches * columns**-0.5, sketch * columns**-0.5) if columns else (None, sketch)
            )
            scatters = Array.of(self.tensor(f32(x.swapaxes(1, 2) @ x)))
            matrices, s = kernels.whitening(scatters, 0.01, sketches).numpy(), x @ sketch
            expected = (s @ np.linalg.inv(s.swapaxes(1, 2) @ s + 0.01 * np.eye(s.shape[2])) * s).sum(-1)
            np.testing.assert_allclose(((x @ matrices.swapaxes(1, 2)) ** 2).sum(-1), expected, rtol=1e-3)

    def test_leverages_of_few_distinct_large_keys_stay_below_one(self):
        x = np.repeat(self.rng.standard_normal((1, 5, 64)) * 30, [1, 10, 100, 1000, 10_000], 1)
        matrices = kernels.whitening(
            Array.of(self.tensor(f32(x.swapaxes(1, 2) @ x))), 0.01, self.both(1, 64, 48)[0]
        )
        leverages = ((x[0, [0, 1, 11, 111, 1111]] @ matrices.numpy()[0].T) ** 2).sum(-1)
        np.testing.assert_allclose(leverages, [1, 0.1, 0.01, 0.001, 0.0001], rtol=0.05)

    def test_received_attention(self):
        cases = [
            (1, 1, {}),
            (1, 2100, {}),
            (37, 700, {"row_weights": True}),
            (1100, 1100, {}),
            (150, 130, {"own_keys": True, "aggregate": "max", "row_weights": True}),
            (1060, 1030, {"own_keys": True, "aggregate": "max"}),
            (70, 1200, {"own_keys": True}),
            (601, 601, {"chunk": 256, "scale": 1}),
            (150, 150, {"chunk": 7, "scale": 0.3}),
            (1100, 1100, {"chunk": 1090, "scale": 0.1}),
        ]
        for (rows, tokens, options), (dtype, size) in zip(cases * 2, itertools.cycle(KINDS)):
            with self.subTest(rows=rows, tokens=tokens, options=options, dtype=dtype):
                (queries, q), (keys, k) = (
                    self.both(4, rows, size, dtype=dtype, by_token=True),
                    self.both(2, tokens, size, dtype=dtype),
                )
                lengths, ours, theirs = i32([tokens, tokens if "chunk" in options else tokens // 3]), {}, {}
                if "own_keys" in options:
                    ours["own_keys"], theirs["own_keys"] = self.both(
                        2, rows, size, dtype=dtype, by_token=True
                    )
                if "row_weights" in options:
                    theirs["row_weights"] = f32(np.arange(rows))
                    ours["row_weights"] = Array.of(self.tensor(theirs["row_weights"]))
                arrays = queries.split_axis(0, 2), keys, Array.of(self.tensor(lengths))
                expected = received(q.reshape(2, 2, rows, size), k, lengths, **options | theirs)
                self.assert_close(kernels.received_attention(*arrays, **options | ours), expected, 2e-4)

    def test_lengths_out_of_range_stay_in_bounds(self):
        queries, keys = self.both(2, 1, 9, 64, dtype=BFLOAT16), self.both(2, 20, 64, dtype=BFLOAT16)
        weights = kernels.received_attention(queries[0], keys[0], Array.of(self.tensor(i32([-5, 2**31 - 1]))))
        self.assert_close(weights, received(queries[1], keys[1], [0, 20]), 2e-4)

    def test_standard_scores(self):
        for shape, mean in ((1, 1), 0), ((3, 50), 1000), ((8, 5001), 0):
            ours, x = self.both(*shape, mean=mean)
            spread = x.std(ddof=1) if x.size > 1 else 1
            self.assert_close(kernels.standardized(ours), (x - x.mean()) / spread, 1e-4)

    def test_projection(self):
        sizes = (1, 5, 1), (66, 520, 8), (7, 2056, 11)
        for dtype, (tokens, width, heads) in itertools.product((np.float32, np.float16, BFLOAT16), sizes):
            (rows, x), (weights, w) = self.both(tokens, width, dtype=dtype), self.both(heads, width)
            (biases, b), (inner, c) = self.both(heads), self.both(width)
            self.assert_close(kernels.projection(rows, weights, biases), w @ x.T + b[:, None], 1e-4)
            active = (x + c) * (1 + np.vectorize(math.erf)((x + c) / 2**0.5)) / 2
            self.assert_close(
                kernels.projection(rows, weights, biases, inner), w @ active.T + b[:, None], 1e-4
            )
