import itertools

import numpy as np

import fastdeploy_ops as ops
from unittests.support.gemm_weights import SIZES_OF_TILES
from unittests.support.op_case import OpCase
from unittests.support.places import (
    BFLOAT16,
    FLOAT_DTYPES,
    PlaceCase,
    assert_same_bits,
    cpu_only,
    real_gpu_only,
    to_numpy,
)

PARTS = "bias", "norm_weight", "gated", "residual"


class TestFusedLinear(OpCase, PlaceCase):
    op = staticmethod(ops.fused_linear)

    @staticmethod
    def reference(x, weight, bias, norm_weight, epsilon, gated, residual, **_):
        rows = x.astype(np.float64)
        if norm_weight is not None and rows.size:
            rows = rows / np.sqrt((rows**2).mean(1, keepdims=True) + epsilon) * norm_weight.astype(np.float64)
        out = rows @ weight.astype(np.float64).T + (0 if bias is None else bias.astype(np.float64))
        if gated:
            gate, up = np.hsplit(out, 2)
            out = gate / (1 + np.exp(-gate)) * up
        return out + (0 if residual is None else residual.astype(np.float64))

    def assert_outcome(self, arguments, *others, **keywords):
        # Normalised rows are rounded, and a gate multiplies two sums of them.
        self.slack = 1 if arguments["norm_weight"] is None else 8 if arguments["gated"] else 4
        return super().assert_outcome(arguments, *others, **keywords)

    def assert_output(self, name, got, expected):
        if name != "out":
            return assert_same_bits(got, expected, name)
        self.assertEqual(got.shape, expected.shape)
        step = {"float32": 1e-5, "float16": 5e-4, "bfloat16": 4e-3}[got.dtype.name]
        np.testing.assert_allclose(
            got.astype(np.float64), expected, step * self.slack, 1e-5 + step * (self.slack - 1)
        )

    def layer(self, tokens, columns, width, parts=PARTS, dtype=BFLOAT16, weight_dtype=None):
        def normal(*shape):
            return self.rng.standard_normal(shape, np.float32)

        rows = columns * (1 + ("gated" in parts))
        optional = {
            "bias": normal(rows),
            "norm_weight": 1 + normal(width) / 4,
            "residual": normal(tokens, columns),
        }
        return {name: array.astype(dtype) if name in parts else None for name, array in optional.items()} | {
            "x": (normal(tokens, width) * self.rng.uniform(0.5, 2, (tokens, 1))).astype(dtype),
            "weight": (normal(rows, width) / np.sqrt(max(width, 1))).astype(weight_dtype or dtype),
            "epsilon": 0.01,
            "gated": "gated" in parts,
            "weight_format": "",
            "weight_scale": None,
            "zero_points": None,
        }

    def example(self, batch):
        pick = self.rng.choice
        parts = [part for part in PARTS if pick(2)]
        weight_dtype = None if pick(4) else pick(FLOAT_DTYPES)
        return self.layer(
            batch, pick([3, 64, 71, 200]), pick([5, 8, 200, 1096]), parts, pick(FLOAT_DTYPES), weight_dtype
        )

    def test_every_combination_of_parts(self):
        sizes = (1, 75), (20, 75), (12, 136), (20, 136), (70, 136)
        for dtype, (tokens, columns), used in itertools.product(
            FLOAT_DTYPES[1:], sizes, itertools.product((0, 1), repeat=4)
        ):
            with self.subTest(dtype=dtype, tokens=tokens, columns=columns, used=used):
                self.check(self.layer(tokens, columns, 1032, list(itertools.compress(PARTS, used)), dtype))

    def test_long_rows_and_many_of_them(self):
        for tokens, (columns, width) in itertools.product(
            (2, 9, 32, 49, 131),
            ((70, 14_336), (128, 14_336), (1000, 2056), (9001, 576), (8000, 576), (13_000, 72), (2048, 4096)),
        ):
            with self.subTest(tokens=tokens, columns=columns):
                self.check(self.layer(tokens, columns, width, PARTS[: 2 + tokens % 3]))

    @real_gpu_only
    def test_each_tile(self):
        for rows, width, columns in SIZES_OF_TILES:
            with self.subTest(rows=rows, width=width, columns=columns):
                self.check(self.layer(rows, columns, width, ["bias", "residual"]))

    @real_gpu_only
    def test_each_tile_with_the_norm(self):
        for rows, width, outputs in SIZES_OF_TILES:
            if rows <= 64:
                with self.subTest(rows=rows, width=width, outputs=outputs):
                    self.check(self.layer(rows, outputs // 2, width))

    def test_tall_tiles_with_rows_that_are_not_whole_pieces(self):
        for rows, columns, parts in itertools.product((125, 700), (8451, 8454), (PARTS[2:], ["residual"])):
            with self.subTest(rows=rows, columns=columns, parts=parts):
                self.check(self.layer(rows, columns, 72, parts))

    def test_rows_without_columns(self):
        self.check(self.layer(3, 70, 0))
        self.check(self.layer(3, 0, 16))

    def test_a_norm_brings_huge_float16_rows_back(self):
        arguments = self.layer(2, 64, 256, dtype=np.dtype("float16"))
        arguments["x"][:, 0], arguments["norm_weight"][0] = 60_000, 1.5
        self.check(arguments)

    def test_a_bad_row_harms_no_other(self):
        for tokens in (5, 20):
            arguments = self.layer(tokens, 72, 264)
            expected = to_numpy(self.op(**self.tensors(arguments)))
            arguments["x"][2, 7] = np.inf
            out = to_numpy(self.op(**self.tensors(arguments)))
            assert_same_bits(np.delete(out, 2, 0), np.delete(expected, 2, 0))

    def test_a_weight_that_the_previous_op_has_just_written(self):
        arguments = self.layer(4, 2048, 1024, ())
        tensors = self.tensors(arguments)
        zeros = self.tensor(np.zeros(1024, BFLOAT16))
        for _ in range(5):
            self.check(arguments, tensors | {"weight": ops.add_rows(tensors["weight"], zeros)})

    @cpu_only
    def test_neither_16_bit_weights_nor_the_batch_change_a_bit(self):
        for dtype in FLOAT_DTYPES[1:]:
            narrow = self.layer(7, 50, 300, PARTS[:3], FLOAT_DTYPES[0], dtype)
            wide = narrow | {"weight": narrow["weight"].astype(np.float32), "x": narrow["x"][1:2]}
            assert_same_bits(self.check(narrow)["out"][1:2], self.check(wide)["out"])

    @cpu_only
    def test_bfloat16_rows_of_whole_cache_lines(self):
        """Some CPUs multiply these without widening them. The batch still changes no bit."""
        for (tokens, columns, width), parts in itertools.product(
            ((2, 1, 32), (7, 50, 96), (101, 97, 576)), ((), PARTS[:1], PARTS[2:], PARTS)
        ):
            whole = self.layer(tokens, columns, width, parts)
            alone = whole | {name: whole[name][-1:] for name in ("x", "residual") if whole[name] is not None}
            assert_same_bits(self.check(whole)["out"][-1:], self.check(alone)["out"])
            leading_columns = self.tensor(np.tile(whole["weight"], 2)[:, : width + 3])[:, :width]
            self.check(whole, self.tensors(whole) | {"weight": leading_columns})

    def test_sizes_that_do_not_fit_together_are_named(self):
        arguments = self.layer(2, 3, 8, PARTS[2:])
        self.assert_refused(arguments, "weight", arguments["weight"][:5], "an even number of outputs")
        self.assert_refused(arguments, "residual", np.tile(arguments["residual"], 2), "N = 3 columns")
        self.assert_refused(arguments, "epsilon", -1.0, "0 or more")
