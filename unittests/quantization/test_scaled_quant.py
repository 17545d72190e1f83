import numpy as np

import fastdeploy_ops as ops
from unittests.support.float8 import codes_of, every_value, magnitudes
from unittests.support.op_case import OpCase
from unittests.support.places import BFLOAT16, FLOAT8, FLOAT_DTYPES, PlaceCase, f32, real_device_only


def store(out, rows, scales, divides=False):
    inverses = np.where(scales == 0, 0, 1 / scales)
    scaled = np.where((scales != 0) & (divides | np.isinf(inverses)), rows / scales, rows * inverses)
    out.reshape(-1, out.shape[-1])[: len(rows)] = codes_of(scaled)


def rows_of(input):
    return f32(input).reshape(-1, input.shape[-1])


class ScaledQuantCase(OpCase):
    def example(self, batch):
        shape = batch, *[2] * self.rng.integers(2), self.rng.choice([3, 8, 48, 500, 2064])
        numbers = self.rng.standard_normal(shape) * 10.0 ** self.rng.integers(-2, 3)
        return self.call_for(numbers.astype(self.rng.choice(FLOAT_DTYPES)), spare=self.rng.integers(2))

    def call_for(self, numbers, spare=0):
        rows = int(np.prod(numbers.shape[:-1]))
        return {
            "out": np.ones((rows + spare, numbers.shape[-1]), FLOAT8),
            "input": numbers,
            "scale": f32([self.rng.choice(self.scales)]),
            "scales": np.ones((rows + spare, *[1] * spare), np.float32),
            "scale_ub": float(self.rng.choice([0, -1, 1.5])),
        }

    def test_one_token_as_a_vector_and_a_wide_one(self):
        for width in (40, 20_000):
            self.check(
                self.call_for(np.float16(self.rng.standard_normal(width))) | {"out": np.ones(width, FLOAT8)}
            )

    def test_zeros_give_codes_of_zero(self):
        outcome = self.check(self.call_for(np.zeros((3, 32), np.float16)) | {"scale": f32([0])})
        self.assertFalse(
            outcome["out"].view(np.uint8).any() or outcome.get("scale", outcome.get("scales")).any()
        )

    def test_a_scale_whose_reciprocal_overflows(self):
        outcome = self.check(
            self.call_for(f32([[1e-37, 0] * 8])) | {"scale": f32([1e-37 / 448]), "scale_ub": 0.0}
        )
        self.assertEqual(f32(outcome["out"].view(FLOAT8))[0, :2].tolist(), [448, 0])

    @real_device_only
    def test_every_16_bit_value(self):
        for dtype in (np.float16, BFLOAT16):
            for scale, width in ((1, 256), (0.0371, 256), (3, 4)):
                call = self.call_for(every_value(dtype).reshape(-1, width))
                self.check(call | {"scale": f32([scale]), "scale_ub": 448.0 * scale})

    def test_too_few_rows_are_named(self):
        call = self.call_for(np.ones((3, 8), np.float16))
        for name in {"out", "scales"} & self.params.keys():
            self.assert_refused(call, name, call[name][:2], "a row for each of the 3")


class TestStaticScaledFp8Quant(ScaledQuantCase, PlaceCase):
    op = staticmethod(ops.static_scaled_fp8_quant)
    scales = 1, 0.003, 0.7

    @staticmethod
    def reference(out, input, scale):
        store(out, rows_of(input), scale)


class TestDynamicScaledFp8Quant(ScaledQuantCase, PlaceCase):
    op = staticmethod(ops.dynamic_scaled_fp8_quant)
    scales = 0, 0, 0.01

    @staticmethod
    def reference(out, input, scale):
        rows = rows_of(input)
        scale[:] = np.maximum(scale, abs(rows[np.isfinite(rows)]).max(initial=0) / f32(448))
        store(out, rows, scale)

    def test_one_tokens_infinity_leaves_the_others_whole(self):
        outcome = self.check(self.call_for(f32([[np.inf, np.nan], [2, 1]])) | {"scale": f32([0])})
        np.testing.assert_array_equal(f32(outcome["out"].view(FLOAT8)), [[448, np.nan], [448, 224]])


class TestDynamicPerTokenScaledFp8Quant(ScaledQuantCase, PlaceCase):
    op = staticmethod(ops.dynamic_per_token_scaled_fp8_quant)
    scales = (0,)

    @staticmethod
    def reference(out, input, scales, scale_ub):
        rows = rows_of(input)
        largest = magnitudes(rows).max(1, keepdims=True)
        row_scales = (np.minimum(largest, f32(scale_ub)) if scale_ub > 0 else largest) / f32(448)
        scales.reshape(-1, 1)[: len(rows)] = row_scales
        store(out, rows, row_scales, divides=rows.shape[1] % 8 != 0)
