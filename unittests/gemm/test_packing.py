import itertools

import numpy as np
import paddle

import fastdeploy_ops as ops
from fastdeploy_ops._ops import internal
from unittests.support import gemm_weights, packed_weights
from unittests.support.op_case import OpCase
from unittests.support.packed_weights import bits_of
from unittests.support.places import FLOAT_DTYPES, PlaceCase, assert_same_bits, only_if, to_numpy

ALGOS, GROUP_SIZES, DTYPES = ("weight_only_int8", "weight_only_int4"), (-1, 64, 128), FLOAT_DTYPES[1:]
FORMATS = list(itertools.product(ALGOS, GROUP_SIZES, DTYPES))


def has_paddles_packing(case):
    """Paddle 2.6 has no groups, and Paddle's GPU kernel divides by the unrounded scale."""
    return not case.on_gpu and not paddle.__version__.startswith("2.")


class TestWeightQuantize(OpCase, PlaceCase):
    op = staticmethod(internal.weight_quantize)

    @staticmethod
    def reference(x, algo, group_size):
        return packed_weights.quantize(x, bits_of(algo), group_size)

    def weight(self, depth, width, dtype):
        return (self.rng.standard_normal((depth, width)) * 10 ** self.rng.uniform(-3, 2, width)).astype(dtype)

    def example(self, batch):
        algo, group_size, dtype = FORMATS[self.rng.integers(len(FORMATS))]
        x = self.weight(64 * self.rng.integers(1, 6), 16 * (1 + batch % 37), dtype)
        return {"x": x, "algo": algo, "group_size": group_size}

    @only_if(has_paddles_packing)
    def test_it_gives_paddles_bytes(self):
        for (algo, group_size, dtype), shape in itertools.product(FORMATS, ((128, 32), (384, 96))):
            with self.subTest(algo=algo, group_size=group_size, dtype=dtype, shape=shape):
                arguments = self.tensor(self.weight(*shape, dtype)), algo, 80, group_size
                expected = paddle.nn.quant.weight_quantize(*arguments)
                for ours, paddles in zip(ops.weight_quantize(*arguments), expected, strict=True):
                    assert_same_bits(to_numpy(ours), to_numpy(paddles))

    def test_a_round_trip_is_within_a_step(self):
        for algo, group_size, dtype in FORMATS:
            x = self.weight(192, 48, dtype)
            codes, scales = ops.weight_quantize(self.tensor(x), algo, group_size=group_size)
            back = to_numpy(ops.weight_dequantize(codes, scales, algo, group_size=group_size))
            steps = packed_weights.scale_of_each(to_numpy(scales), len(x), group_size)
            self.assertLessEqual((abs(back.astype(np.float32) - x.astype(np.float32)) / steps).max(), 1)

    def test_zeros_stay_zeros_and_a_nan_is_not_hidden(self):
        for algo, dtype in itertools.product(ALGOS, DTYPES):
            x = self.weight(128, 16, dtype)
            x[:, 0], x[70, 1], x[3, 2] = 0, np.nan, -np.inf
            codes, scales = map(to_numpy, ops.weight_quantize(self.tensor(x), algo))
            np.testing.assert_array_equal(scales[:3].astype(np.float32), [0, np.nan, np.inf])
            self.assertFalse(packed_weights.unpack(codes, bits_of(algo))[:, :3].any())
            self.assertTrue(np.isfinite(scales[3:].astype(np.float32)).all())

    def test_sizes_that_the_layout_lacks_are_named(self):
        arguments = self.draw(1)
        self.assert_refused(arguments, "x", arguments["x"][:40], "K to be a multiple of 64")
        self.assert_refused(arguments, "x", arguments["x"][:0], "K to be a multiple of 64")
        self.assert_refused(arguments, "x", arguments["x"][:, :24], "N to be a multiple of 16")
        self.assert_refused(arguments, "group_size", 32, "-1, 64 or 128")
        self.assert_refused(arguments, "algo", "llm.int8", "weight_only_int8")
        with self.assertRaisesRegex(ValueError, "^weight_quantize: argument 'arch': .* 75 .*, got 70"):
            ops.weight_quantize(self.tensor(arguments["x"]), arch=70)


class TestWeightPack(OpCase, PlaceCase):
    op = staticmethod(ops.weight_pack)

    @staticmethod
    def reference(x, algo):
        bits = bits_of(algo)
        return packed_weights.pack(x.astype(int).clip(max=2**bits - 1) - 2 ** (bits - 1), bits)

    def example(self, batch):
        algo, shape = ALGOS[batch % 2], (64 * self.rng.integers(1, 6), 16 * (1 + batch % 37))
        return {"x": self.rng.integers(0, 256 if algo == ALGOS[0] else 18, shape, np.uint8), "algo": algo}


class TestWeightDequantize(OpCase, PlaceCase):
    op = staticmethod(internal.weight_dequantize)

    @staticmethod
    def reference(x, scale, algo, group_size, zero_points):
        return packed_weights.dequantize(x, scale, bits_of(algo), group_size, zero_points).astype(scale.dtype)

    def example(self, batch):
        algo, group_size, dtype = FORMATS[self.rng.integers(len(FORMATS))]
        sizes = 64 * self.rng.integers(1, 6), 16 * (1 + batch % 37)
        x, scale = packed_weights.random_packed(self.rng, *sizes, bits_of(algo), group_size, dtype)
        zero_points = (
            self.rng.integers(0, 256, scale.shape, np.uint8) >> int(self.rng.integers(5))
            if batch % 2
            else None
        )
        return {"x": x, "scale": scale, "algo": algo, "group_size": group_size, "zero_points": zero_points}

    def test_scales_of_another_weight_are_named(self):
        arguments = self.draw(2)
        self.assert_refused(arguments, "scale", arguments["scale"][..., :16], r"shape \[.*48\] for these")


class TestFitWeight(OpCase, PlaceCase):
    op = staticmethod(internal.fit_weight)

    def reference(self, x, weight_format, group_size):
        """Rounding decides between scales that are nearly as good, so results are judged by their error."""
        self.x, self.bits, self.group_size = x.T.astype(np.float64), bits_of(weight_format), group_size
        depth = len(self.x)
        self.starts = np.arange(0, depth, depth if group_size == -1 else group_size)
        extremes = [
            np.take_along_axis(g, abs(g).argmax(0)[None], 0)[0] for g in np.split(self.x, self.starts[1:])
        ]
        tries = 7 + np.arange(8) / 3 if self.bits == 4 else [128]
        self.least = np.min([self.errors(np.divide(extremes, -t).astype(x.dtype)) for t in tries], 0)
        return np.empty((x.shape[0] * self.bits // 8, depth), np.int8), np.empty_like(self.least, x.dtype)

    def errors(self, scales, values=None):
        each, half = packed_weights.scale_of_each(scales, len(self.x), self.group_size), 2 ** (self.bits - 1)
        values = (self.x / each).round().clip(-half, half - 1) if values is None else values
        importance = np.vstack([np.sqrt((g**2).mean(0) + g**2) for g in np.split(self.x, self.starts[1:])])
        return np.add.reduceat(importance * (values * each - self.x) ** 2, self.starts)

    def assert_output(self, name, got, expected):
        self.assertEqual((got.shape, got.dtype), (expected.shape, expected.dtype))
        if name == "out":
            self.values = packed_weights.unpack(got, self.bits)
        elif name == "scale":
            np.testing.assert_array_less(self.errors(got, self.values), 1.001 * self.least)
        else:
            assert_same_bits(got, expected, name)

    def example(self, batch):
        algo, group_size, _ = FORMATS[self.rng.integers(len(FORMATS))]
        width, dtype = 16 * (1 + batch % 7), FLOAT_DTYPES[self.rng.integers(3)]
        x = self.rng.standard_normal((width, 64 * self.rng.integers(1, 6))) * 10 ** self.rng.uniform(
            -2, 2, (width, 1)
        )
        return {"x": x.astype(dtype), "weight_format": algo[-4:], "group_size": group_size}

    def test_int4_loses_less_than_by_paddles_scales(self):
        x = self.rng.standard_normal((32, 512)).astype(np.float16)
        ours = map(to_numpy, self.op(self.tensor(x), "int4", 128))
        errors = [
            np.square(packed_weights.dequantize(*packed, 4, 128) - x.T).sum()
            for packed in (ours, packed_weights.quantize(x.T, 4, 128))
        ]
        self.assertLess(errors[0], 0.8 * errors[1])

    def test_zeros_stay_zeros_and_a_nan_is_not_hidden(self):
        for name, dtype in itertools.product(("int8", "int4"), FLOAT_DTYPES):
            x = self.rng.standard_normal((16, 128)).astype(dtype)
            x[0], x[1, 70], x[2, 3] = 0, np.nan, -np.inf
            scales = to_numpy(self.op(self.tensor(x), name, 128)[1]).astype(np.float32)[0]
            np.testing.assert_array_equal(scales[:3], [0, np.nan, np.inf])
            self.assertTrue(np.isfinite(scales[3:]).all())


class TestUnpackWeight(OpCase, PlaceCase):
    op = staticmethod(internal.unpack_weight)

    @staticmethod
    def reference(out, weight, weight_format, weight_scale, zero_points):
        matrix = gemm_weights.product(
            np.eye(len(out), dtype=np.float32), weight_format, weight, weight_scale, zero_points, False
        )
        out[...] = matrix.astype(np.float32)

    def example(self, batch):
        kind, dtype = gemm_weights.QUANTIZED_KINDS[self.rng.integers(15)], FLOAT_DTYPES[self.rng.integers(3)]
        sizes = 64 * self.rng.integers(1, 6), 16 * (1 + batch % 17)
        weight, scales, zero_points = gemm_weights.random_weight(self.rng, kind, *sizes, dtype)
        return {
            "out": np.ones(sizes, dtype),
            "weight": weight,
            "weight_format": kind.format,
            "weight_scale": scales,
            "zero_points": zero_points,
        }

    def assert_output(self, name, got, expected):
        if name == "out":
            return np.testing.assert_array_equal(got.astype(np.float32), expected.astype(np.float32))
        assert_same_bits(got, expected, name)

    def test_a_result_of_another_width_is_named(self):
        arguments = self.draw(2)
        self.assert_refused(arguments, "out", arguments["out"][:, :16], "N = 48 columns")
