import itertools

import numpy as np

import fastdeploy_ops as ops
from unittests.support import gemm_weights
from unittests.support.gemm_weights import BLOCK, FP8_KINDS, Kind
from unittests.support.op_case import OpCase
from unittests.support.places import (
    BFLOAT16,
    FLOAT8,
    FLOAT_DTYPES,
    PlaceCase,
    assert_same_bits,
    f32,
    i64,
    to_numpy,
)

KINDS = list(itertools.product(FP8_KINDS, FLOAT_DTYPES[1:]))
BLOCKS = Kind("fp8", "blocks")


class ScaledCase(OpCase):
    def assert_output(self, name, got, expected):
        if name != "c":
            return assert_same_bits(got, expected, name)
        step = {"float16": 1e-3, "bfloat16": 8e-3}[got.dtype.name]
        np.testing.assert_allclose(f32(got), f32(expected), step, gemm_weights.slack_of_fp8_sums(self.on_gpu))

    def rows(self, axes, depth, width, kind, dtype):
        groups = -(-depth // BLOCK) if kind.scaled == "blocks" else 1
        return {
            "c": np.full((*axes, width), 7, dtype),
            "a": gemm_weights.random_fp8(self.rng, *axes, depth),
            "a_scales": f32(self.rng.uniform(0.3, 2, (*axes, groups)) / 64),
        }

    def any_sizes(self):
        return (
            self.rng.choice([16, 128, 208, 1152]),
            self.rng.choice([16, 48, 128, 272]),
            *KINDS[self.rng.integers(len(KINDS))],
        )


class TestCutlassScaledMm(ScaledCase, PlaceCase):
    op = staticmethod(ops.cutlass_scaled_mm)

    @staticmethod
    def reference(c, a, b, a_scales, b_scales, bias):
        if len(a):
            sums = gemm_weights.scaled_fp8(a, a_scales) @ gemm_weights.fp8_matrix(b, b_scales)
            c[:] = sums + (0 if bias is None else f32(bias))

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


class TestGroupedScaledMm(ScaledCase, PlaceCase):
    op = staticmethod(ops.grouped_scaled_mm)

    @staticmethod
    def reference(c, a, b, a_scales, b_scales, rows_of_experts, expected_rows):
        start = 0
        for expert, end in enumerate(rows_of_experts):
            rows = (expert, slice(end)) if a.ndim == 3 else slice(start, end)
            TestCutlassScaledMm.reference(c[rows], a[rows], b[expert], a_scales[rows], b_scales[expert], None)
            start = end
        if a.ndim == 2:
            c[start:] = 0

    def call_for(self, counts, is_masked, depth, width, kind, dtype):
        weights = [gemm_weights.random_weight(self.rng, kind, depth, width, dtype) for _ in counts]
        axes = (len(counts), max(counts)) if is_masked else (sum(counts) * 9 // 8,)
        return self.rows(axes, depth, width, kind, dtype) | {
            "b": np.stack([weight[0] for weight in weights]),
            "b_scales": np.stack([weight[1] for weight in weights]),
            "rows_of_experts": i64(counts if is_masked else np.cumsum(counts)),
            "expected_rows": int(sum(counts)),
        }

    def example(self, batch):
        counts = self.rng.multinomial(batch, self.rng.dirichlet([0.3] * self.rng.choice([1, 4, 9])))
        return self.call_for(counts, self.rng.random() < 0.3, *self.any_sizes())

    def test_tiles_of_each_height_with_any_rows(self):
        for i, (kind, expected_rows) in enumerate(itertools.product(KINDS[1:3], (1, 25, 80, 250, 450, 2000))):
            with self.subTest(kind=kind, expected_rows=expected_rows):
                call = self.call_for([0, 1, 9, 17, 33, 65, 129, 450], i % 3 == 0, 336, 144, *kind)
                self.check(call | {"expected_rows": expected_rows})

    def test_sizes_that_do_not_fit_together_are_named(self):
        call = self.call_for([2, 3], True, 256, 32, BLOCKS, BFLOAT16)
        self.assert_refused(call, "a_scales", call["a_scales"][:, :2], "a row for each row")
        self.assert_refused(call, "b_scales", call["b_scales"][:1], r"\[2, 1, 2\]")
        self.assert_refused(call | {"c": call["c"][:1]}, "a", call["a"][:1], "E = 2")
