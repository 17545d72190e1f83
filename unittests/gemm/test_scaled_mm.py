import itertools

import numpy as np

import fastdeploy_ops as ops
from unittests.support import gemm_weights
from unittests.support.gemm_weights import BLOCK, FP8_KINDS
from unittests.support.places import (
    BFLOAT16,
    FLOAT8,
    PlaceCase,
    assert_same_bits,
    f32,
    to_numpy,
)
from unittests.support.scaled_mm import BLOCKS, KINDS, ScaledCase, scaled_product


class TestCutlassScaledMm(ScaledCase, PlaceCase):
    op = staticmethod(ops.cutlass_scaled_mm)
    reference = staticmethod(scaled_product)

    def layer(self, rows, depth, width, kind, dtype, has_bias=True):
        b, b_scales, _ = gemm_weights.random_weight(self.rng, kind, depth, width, dtype)
        bias = self.rng.standard_normal(width).astype(dtype) if has_bias else None
        return self.rows([rows], depth, width, kind, dtype) | {"b": b, "b_scales": b_scales, "bias": bias}

    def example(self, batch):
        return self.layer(batch, *self.any_sizes(), has_bias=self.rng.integers(2))

    def test_every_kind_of_scale_in_every_tile(self):
        for kind, rows, sizes in itertools.product(KINDS, (1, 8, 9, 17, 50, 129), ((16, 16), (1360, 144))):
            with self.subTest(kind=kind, rows=rows, sizes=sizes):
                self.check(self.layer(rows, *sizes, *kind))

    def test_long_rows_and_many_of_them(self):
        sizes = (
            (3, 14_336, 256),
            (30, 704, 15_056),
            (200, 4160, 400),
            (2200, 208, 2064),
            (700, 1024, 2560),
            (500, 4096, 1040),
        )
        for kind, size in itertools.product(KINDS[1:3], sizes):
            with self.subTest(kind=kind, size=size):
                self.check(self.layer(*size, *kind))

    def test_each_code_has_its_value_and_nan_stays(self):
        codes = np.arange(256, dtype=np.uint8).view(FLOAT8)
        for rows in (16, 64):
            call = self.layer(rows, 16, 256, FP8_KINDS[2], BFLOAT16, has_bias=False)
            call["a"][:], call["b"][:], call["a_scales"][:], call["b_scales"][:] = 0, 0, 1, 1
            call["a"][:, 5], call["b"][:, 5] = codes[1 :: 256 // rows], codes
            np.testing.assert_array_equal(
                f32(self.check(call)["c"]), np.outer(f32(call["a"][:, 5]), f32(codes))
            )

    def test_scales_in_each_shape_that_fastdeploy_gives(self):
        call = self.layer(5, 256, 32, FP8_KINDS[0], BFLOAT16)
        expected = self.check(call)["c"]
        for of_rows, of_weight in itertools.product(([5], [5, 1]), ([32, 1], [1, 32])):
            tensors = self.tensors(
                call
                | {
                    "a_scales": call["a_scales"].reshape(of_rows),
                    "b_scales": call["b_scales"].reshape(of_weight),
                }
            )
            self.op(**tensors)
            assert_same_bits(to_numpy(tensors["c"]), expected)
        self.check(call | {"a_scales": call["a_scales"][0]})

    def test_the_padded_columns_of_per_token_quant_padding(self):
        for rows in (5, 70):
            call, x = (
                self.layer(rows, 384, 144, BLOCKS, BFLOAT16),
                self.tensor(self.rng.standard_normal((rows, 384)).astype(BFLOAT16)),
            )
            codes, scales = ops.per_token_quant_padding(x, BLOCK)
            tensors = self.tensors(call) | {"a": codes, "a_scales": scales}
            self.op(**tensors)
            codes, scales = map(to_numpy, ops.per_token_quant(x, BLOCK))
            assert_same_bits(
                to_numpy(tensors["c"]), self.check(call | {"a": codes.view(FLOAT8), "a_scales": scales})["c"]
            )

    def test_a_bad_row_harms_no_other(self):
        for kind, rows in itertools.product(KINDS[1:3], (5, 20, 70)):
            call = self.layer(rows, 208, 48, *kind)
            expected = self.check(call)["c"]
            call["a"][2, 0], call["a_scales"][3] = np.nan, np.inf
            self.op(**(tensors := self.tensors(call)))
            assert_same_bits(*(np.delete(one, [2, 3], 0) for one in (to_numpy(tensors["c"]), expected)))

    def test_sizes_that_do_not_fit_together_are_named(self):
        call = self.layer(5, 256, 144, BLOCKS, BFLOAT16)
        self.assert_refused(
            call,
            "a_scales",
            call["a_scales"][:, :1],
            r"shape \[5, 2\], since the weight's scales are in blocks",
        )
        self.assert_refused(call, "a_scales", call["a_scales"][:4], r"shape \[5, 2\]")
        self.assert_refused(call, "b_scales", call["b_scales"][:1], r"shape \[1\], \[144\] or \[2, 2\]")
        self.assert_refused(call | {"b_scales": f32([1])}, "a_scales", call["a_scales"], "not in blocks")
        self.assert_refused(
            call | {"a": call["a"][:, :24]}, "b", call["b"][:, :24], "K to be a multiple of 16"
        )
