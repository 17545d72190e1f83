import itertools

import numpy as np
import paddle

import fastdeploy_ops as ops
from fastdeploy_ops._ops import internal
from unittests.support import packed_weights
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
