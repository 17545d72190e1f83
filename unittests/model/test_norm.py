import itertools

import numpy as np

import fastdeploy_ops as ops
from unittests.support.op_case import OpCase
from unittests.support.places import BFLOAT16, FLOAT_DTYPES, PlaceCase, assert_same_bits, f32, to_numpy


def normalised(rows, weight, epsilon):
    exact = rows.astype(np.float64)
    mean_squares = (exact**2).sum(-1, keepdims=True) / max(len(weight), 1)
    return (exact / np.sqrt(mean_squares + epsilon) * weight.astype(np.float64)).astype(rows.dtype)


class NormCase(OpCase):
    def assert_output(self, name, got, expected):
        if name != "out":
            return assert_same_bits(got, expected, name)
        self.assertEqual((got.dtype, got.shape), (expected.dtype, expected.shape))
        relative = {"float32": 3e-6, "float16": 1e-3, "bfloat16": 8e-3}[got.dtype.name]
        np.testing.assert_allclose(f32(got), f32(expected), relative, 1e-7)
        # A second rounding would change about a quarter of the 16-bit results.
        if got.itemsize == 2 and got.size > 500 and np.isfinite(f32(expected)).all():
            self.assertLess((got != expected).mean(), 0.01)

    def normal(self, dtype, *shape):
        return self.rng.standard_normal(shape, np.float32).astype(dtype)

    def test_a_bad_epsilon_is_named(self):
        for epsilon in (-1e-6, np.nan, np.inf):
            self.assert_refused(self.draw(2), "epsilon", epsilon, "a finite number, 0 or more")


class TestRmsNorm(NormCase, PlaceCase):
    op = staticmethod(ops.rms_norm)

    @staticmethod
    def reference(x, norm_weight, epsilon, residual):
        total = x if residual is None else (f32(x) + f32(residual)).astype(x.dtype)
        return normalised(total, norm_weight, epsilon), None if residual is None else total

    def rows(self, batch, width, dtype, has_residual=True):
        return {
            "x": self.normal(dtype, batch, width),
            "norm_weight": self.normal(dtype, width),
            "epsilon": 1e-5,
            "residual": self.normal(dtype, batch, width) if has_residual else None,
        }

    def example(self, batch):
        return self.rows(
            batch,
            self.rng.choice([3, 8, 48, 130, 576]),
            self.rng.choice(FLOAT_DTYPES),
            self.rng.random() < 0.7,
        )

    def test_widths_around_each_team_size(self):
        widths = (0, 1, 16, 17, 128, 136, 256, 257, 1025, 2048, 2056, 7168, 8192, 8200, 20_001, 40_000)
        for width, dtype, has_residual in itertools.product(widths, FLOAT_DTYPES, (False, True)):
            with self.subTest(width=width, dtype=dtype, has_residual=has_residual):
                self.check(self.rows(3, width, dtype, has_residual))

    def test_the_sum_is_rounded_before_the_norm(self):
        # 256 + 1 rounds to 256, so both columns are equal.
        x, residual = np.array([[[256, 256]], [[1, 0]]], BFLOAT16)
        result = self.op(
            *map(self.tensor, (x, np.array([3, 3], BFLOAT16))), 0.0, residual=self.tensor(residual)
        )
        self.assertEqual(f32(to_numpy(result.residual_out)).tolist(), [[256, 256]])
        self.assertEqual(f32(to_numpy(result.out)).tolist(), [[3, 3]])

    def test_float16_squares_do_not_overflow(self):
        arguments = self.rows(2, 576, np.float16, has_residual=False)
        arguments["x"] *= 10_000
        self.check(arguments)

    def test_a_bad_row_harms_no_other(self):
        arguments = self.rows(9, 64, np.float32, has_residual=False)
        arguments["x"][1, 5], arguments["x"][4, 0], arguments["x"][6] = np.nan, np.inf, 0
        self.check(arguments)


class TestRmsNormPerHead(NormCase, PlaceCase):
    op = staticmethod(ops.rms_norm_per_head)

    @staticmethod
    def reference(x, norm_weight, epsilon):
        return normalised(x.reshape(-1, len(norm_weight)), norm_weight, epsilon).reshape(x.shape)

    def example(self, batch):
        size, heads, dtype = (
            self.rng.choice(choices) for choices in ([4, 12, 64, 128, 256], [1, 2, 5], FLOAT_DTYPES)
        )
        return {
            "x": self.normal(dtype, batch, heads * size),
            "norm_weight": self.normal(dtype, size),
            "epsilon": 1e-6,
        }

    def test_a_head_size_that_does_not_divide_is_named(self):
        arguments = {"x": f32([[1, 2, 3]]), "norm_weight": None, "epsilon": 0.0}
        for weight in ([1, 1], []):
            self.assert_refused(arguments, "norm_weight", f32(weight), "divides the 3 columns")
