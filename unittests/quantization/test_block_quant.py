import os

import numpy as np

import fastdeploy_ops as ops
from unittests.support.float8 import assert_near, assert_near_codes, codes_of, every_value, magnitudes
from unittests.support.op_case import OpCase, as_list
from unittests.support.places import (
    BFLOAT16,
    FLOAT8,
    FLOAT_DTYPES,
    PlaceCase,
    assert_same_bits,
    f32,
    i32,
    real_device_only,
    to_numpy,
)

FINE_RANGE = "PER_TOKEN_QUANT_FP8_USE_FINEGRAINED_RANGE"


def quantized(x, block_size, use_ue8m0=False, margin=5e-7):
    x, starts = f32(x), np.arange(0, x.shape[-1], block_size)
    ranges = np.maximum.reduceat(magnitudes(x), starts, -1).clip(f32(1e-10)) * f32(
        7 if int(os.getenv(FINE_RANGE, "0")) else 1
    )
    run_of = np.arange(x.shape[-1]) // block_size
    if not use_ue8m0:
        return codes_of(x * f32(448) / ranges[..., run_of]), ranges / f32(448)
    scales = (ranges / f32(448)).clip(f32(1e-10)) + f32(margin)
    exponents = np.ceil(np.log2(scales.astype(np.float64))).clip(max=128)
    packed = np.pad((exponents + 127).astype(np.uint8), [(0, 0)] * (x.ndim - 1) + [(0, -len(starts) % 4)])
    return codes_of(x / f32(2**exponents)[..., run_of]), packed.view(np.int32)


def swiglu(x):
    gate, up = np.split(x.astype(np.float64), 2, -1)
    return (gate / (1 + np.exp(-gate)) * up).astype(x.dtype)


def padded(scales):
    return np.pad(scales, [(0, -len(scales) % 4), (0, 0)])


class BlockQuantCase(OpCase):
    def numbers(self, *rows, width=None):
        shape = *rows, width or self.rng.choice([5, 128, 144, 500, 640])
        sizes = 10.0 ** self.rng.integers(-3, 3, (*rows, 1))
        return (sizes * self.rng.standard_normal(shape)).astype(self.rng.choice(FLOAT_DTYPES))

    def settings(self):
        return {
            "block_size": int(self.rng.choice([128, 128, 128, 64, 256, 7])),
            "use_ue8m0": self.rng.random() < 0.7,
        }


class TestPerTokenQuant(BlockQuantCase, PlaceCase):
    op = staticmethod(ops.per_token_quant)

    @staticmethod
    def reference(input, block_size, use_ue8m0=False):
        return quantized(input, block_size, use_ue8m0)

    def example(self, batch):
        return {"input": self.numbers(batch), **self.settings()}

    def strides_for(self, rows, columns):
        return [columns, 1]

    def test_strides(self):
        scales = self.op(
            **self.tensors(
                self.taken(self.example(6) | {"input": self.numbers(6, width=1280), "block_size": 128})
            )
        )[1]
        self.assertEqual(scales.strides, self.strides_for(6, scales.shape[1]))

    def test_a_worked_example(self):
        call = {"input": np.float16([[3.5, 1, 0.1] + [0] * 125]), "block_size": 128, "use_ue8m0": False}
        outcome = self.check(call)
        self.assertEqual(f32(outcome["codes"].view(FLOAT8))[0, :4].tolist(), [448, 128, 13, 0])
        self.assertEqual(outcome["scales"][0, 0], 1 / 128)

    @real_device_only
    def test_every_16_bit_value(self):
        """Each value is in a run of its neighbours, in a random run, and beside several largest values."""
        for dtype in (np.float16, BFLOAT16):
            values = every_value(dtype)
            runs = [values, self.rng.permutation(values)]
            for largest in (448, 3.5, 1.171875, 0.0123, 60000):
                within = np.resize(values[abs(f32(values)) <= largest], (512, 127))
                runs.append(np.hstack([within, np.full((512, 1), largest, dtype)]).ravel())
            with self.subTest(dtype):
                self.check({"input": np.reshape(runs, (-1, 1024)), "block_size": 128, "use_ue8m0": True})

    def test_the_finer_range(self):
        call = {"input": np.float16([[3.5] * 128]), "block_size": 128, "use_ue8m0": False}
        self.set_environment(**{FINE_RANGE: "1"})
        self.assertEqual(f32(self.check(call)["codes"].view(FLOAT8))[0, 0], 64)

    def test_a_bad_block_size_is_named(self):
        self.assert_refused(self.draw(2), "block_size", 0, "at least 1")


class TestPerTokenQuantUe8m0(TestPerTokenQuant):
    form = "ue8m0"

    def test_the_margin_lifts_zeros_and_exact_powers_of_two(self):
        call = {
            "input": np.float16([[0] * 128 + [3.5] * 128 + [3] * 128]),
            "block_size": 128,
            "use_ue8m0": True,
        }
        self.assertEqual(self.check(call)["scales"].view(np.uint8).tolist(), [[107, 121, 120, 0]])


class TestPerTokenQuantPadding(TestPerTokenQuant):
    op = staticmethod(ops.per_token_quant_padding)

    @staticmethod
    def reference(input, block_size, use_ue8m0=False):
        codes, scales = quantized(input, block_size, use_ue8m0)
        return codes, padded(scales)

    def strides_for(self, rows, columns):
        return [1, 8]


class TestPerTokenQuantPaddingUe8m0(TestPerTokenQuantPadding):
    form = "ue8m0"


class MaskedCase(BlockQuantCase):
    """Rows past an expert's count are unset, so they are not compared."""

    halves = 1

    def example(self, batch):
        experts = self.rng.integers(1, 5)
        numbers = self.numbers(experts, batch, width=self.halves * self.rng.choice([5, 128, 272]))
        counts = self.rng.integers(-1, batch + 2, experts).astype(self.rng.choice(["int32", "int64"]))
        rows, count = list(self.params)[:2]
        return {rows: numbers, count: counts, **self.settings()}

    def assert_outcome(self, arguments, *others):
        numbers, counts = list(arguments.values())[:2]
        self.used = np.arange(numbers.shape[1]) < counts[:, None]
        return super().assert_outcome(arguments, *others)

    def assert_output(self, name, got, expected):
        if name in self.params:
            return assert_same_bits(got, expected, name)
        self.assertEqual(got.shape, expected.shape)
        self.assert_rows(name, got[self.used], expected[self.used])

    def test_more_rows_than_teams(self):
        arguments = self.draw(1)
        rows, count = list(arguments)[:2]
        numbers = self.numbers(64, 150, width=self.halves * 1024)
        self.check(arguments | {rows: numbers, count: i32([150, 0, 129, 1] * 16)})


class TestMaskedPerTokenQuant(MaskedCase, PlaceCase):
    op = staticmethod(ops.masked_per_token_quant)

    @staticmethod
    def reference(input, recv_expert_count, block_size):
        return quantized(input, block_size)

    def assert_rows(self, name, got, expected):
        assert_same_bits(got, expected, name)

    def test_strides(self):
        numbers, counts = self.tensor(self.numbers(2, 6, width=640)), self.tensor(i32([6, 1]))
        self.assertEqual(self.op(numbers, counts, 128)[1].strides, [30, 1, 6])


class TestGroupSwigluWithMasked(MaskedCase, PlaceCase):
    op = staticmethod(ops.group_swiglu_with_masked)
    halves = 2

    @staticmethod
    def reference(x, counts):
        return swiglu(x)

    def assert_rows(self, name, got, expected):
        assert_near(got, expected, name)

    def test_an_odd_width_is_named(self):
        self.assert_refused(
            {"x": f32([[[1, 2]]]), "counts": i32([1])}, "x", f32([[[1, 2, 3]]]), "an even number"
        )


class TestFusedMaskSwigluFp8Quant(MaskedCase, PlaceCase):
    op = staticmethod(ops.fused_mask_swiglu_fp8_quant)
    halves = 2

    @staticmethod
    def reference(input, token_nums_per_expert, block_size, use_ue8m0=False):
        return quantized(swiglu(input), block_size, use_ue8m0, margin=0)

    def assert_rows(self, name, got, expected):
        if name == "codes":
            return assert_near_codes(got, expected, name)
        if got.dtype == np.int32:
            return assert_near_codes(got.view(np.uint8), expected.view(np.uint8), name)
        np.testing.assert_allclose(got, expected, 8e-3)

    def test_it_has_the_bits_of_the_two_ops(self):
        for batch in (3, 40):
            arguments = self.taken(self.example(batch) | {"use_ue8m0": False})
            numbers, counts, *settings = self.tensors(arguments).values()
            apart = ops.masked_per_token_quant(
                ops.group_swiglu_with_masked(numbers, counts), counts, settings[0]
            )
            used = np.arange(batch) < arguments["token_nums_per_expert"][:, None]
            for fused, expected in zip(self.op(numbers, counts, *settings), apart, strict=True):
                assert_same_bits(to_numpy(fused)[used], to_numpy(expected)[used])


class TestFusedMaskSwigluFp8QuantUe8m0(TestFusedMaskSwigluFp8Quant):
    form = "ue8m0"

    def test_zeros_get_the_least_scale_and_rows_are_padded(self):
        call = {"input": np.zeros((2, 6, 1280), BFLOAT16), "token_nums_per_expert": i32([6, 1])}
        _, scales = self.op(**self.tensors(call), block_size=128, use_ue8m0=True)
        self.assertEqual(scales.strides, [16, 1, 8])
        self.assertEqual(to_numpy(scales)[1, 0].tolist(), [0x5E5E5E5E, 0x5E])


class TestRmsNormQuant(BlockQuantCase, PlaceCase):
    op = staticmethod(ops.rms_norm_quant)

    @staticmethod
    def reference(x, norm_weight, epsilon, residual, padded, use_ue8m0):
        total = x if residual is None else (f32(x) + f32(residual)).astype(x.dtype)
        rows = total.astype(np.float64)
        normed = rows / np.sqrt((rows**2).mean(1, keepdims=True) + epsilon) * f32(norm_weight)
        codes, scales = quantized(normed.astype(x.dtype), 128, use_ue8m0)
        return codes, np.pad(scales, [(0, -len(x) % 4 * padded), (0, 0)]), None if residual is None else total

    def assert_output(self, name, got, expected):
        if name not in ("codes", "scales"):
            return assert_same_bits(got, expected, name)
        self.assertEqual(got.shape, expected.shape)
        TestFusedMaskSwigluFp8Quant.assert_rows(self, name, np.ascontiguousarray(got), expected)

    def example(self, batch, width=None):
        x = self.numbers(batch, width=width)
        return {
            "x": x,
            "norm_weight": self.rng.normal(1, 0.3, x.shape[1]).astype(x.dtype),
            "epsilon": 1e-6,
            "residual": self.rng.standard_normal(x.shape).astype(x.dtype),
            "padded": self.rng.random() < 0.5,
            "use_ue8m0": self.rng.random() < 0.3,
        }

    def test_real_widths_with_and_without_a_residual(self):
        for width in (2048, 2560, 7168, 16384, 16512):
            arguments = self.example(3, width)
            arguments |= {
                name: value.astype(BFLOAT16)
                for name, value in arguments.items()
                if isinstance(value, np.ndarray)
            }
            self.check(arguments)
            self.assertIsNone(as_list(self.op(**self.tensors(arguments | {"residual": None})))[2])
            self.check(arguments | {"residual": None})
