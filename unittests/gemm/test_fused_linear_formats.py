import itertools

import numpy as np

import fastdeploy_ops as ops
from fastdeploy_ops._ops import internal
from unittests.support import gemm_weights
from unittests.support.gemm_weights import QUANTIZED_KINDS, Kind
from unittests.support.op_case import OpCase
from unittests.support.places import (
    BFLOAT16,
    FLOAT_DTYPES,
    PlaceCase,
    assert_same_bits,
    cpu_only,
    f32,
    real_gpu_only,
    to_numpy,
)

COLUMNS = Kind("columns")
KINDS = [COLUMNS, *QUANTIZED_KINDS]
PARTS = "bias", "gated", "residual"
EACH_CHOICE_OF_PARTS = [list(itertools.compress(PARTS, used)) for used in itertools.product((0, 1), repeat=3)]


class TestFusedLinearFormats(OpCase, PlaceCase):
    op = staticmethod(ops.fused_linear)

    def reference(self, x, weight, bias, gated, residual, weight_format, weight_scale, zero_points, **_):
        step = {"float32": 1e-5, "float16": 5e-4, "bfloat16": 4e-3}[x.dtype.name]
        may_round = self.on_gpu and (zero_points is not None or np.ndim(weight_scale) == 2)
        self.references, self.slacks = [], []
        for is_rounded in (False, True) if may_round else (False,):
            out = gemm_weights.product(x, weight_format, weight, weight_scale, zero_points, is_rounded)
            out += 0 if bias is None else f32(bias)
            slack = gemm_weights.slack_of_fp8_sums(self.on_gpu) if weight_format == "fp8" else 1e-4
            if gated:
                gate, up = np.hsplit(out, 2)
                out = gate / (1 + np.exp(-gate)) * up
                slack = slack * (1 + abs(gate) + abs(up)) + 3 * step * abs(gate * up)
            out += 0 if residual is None else f32(residual)
            self.references.append(out)
            self.slacks.append(slack + step * abs(out))
        return self.references[0]

    def assert_output(self, name, got, expected):
        if name != "out":
            return assert_same_bits(got, expected, name)
        self.assertEqual(got.shape, expected.shape)
        taken = gemm_weights.nearest(got, self.references)
        np.testing.assert_array_less(abs(f32(got) - self.references[taken]), self.slacks[taken])

    def layer(self, rows, depth, width, kind, dtype=BFLOAT16, parts=PARTS):
        weight, scales, zero_points = gemm_weights.random_weight(self.rng, kind, depth, width, dtype)
        shapes = {"bias": width, "residual": (rows, width // (1 + ("gated" in parts)))}
        return {
            name: self.rng.standard_normal(shape).astype(dtype) if name in parts else None
            for name, shape in shapes.items()
        } | {
            "x": self.rng.standard_normal((rows, depth), np.float32).astype(dtype),
            "weight": weight,
            "norm_weight": None,
            "epsilon": 0.01,
            "gated": "gated" in parts,
            "weight_format": kind.format,
            "weight_scale": scales,
            "zero_points": zero_points,
        }

    def example(self, batch):
        pick = self.rng.choice
        sizes = pick([64, 192, 1088]), pick([16, 48, 128, 272])
        return self.layer(
            batch, *sizes, KINDS[pick(len(KINDS))], pick(FLOAT_DTYPES[1:]), EACH_CHOICE_OF_PARTS[pick(8)]
        )

    def test_every_format_with_each_choice_of_parts(self):
        rows, dtypes = (
            itertools.cycle((1, 7, 16, 17, 33, 70, 130)),
            itertools.cycle((*FLOAT_DTYPES[1:], BFLOAT16)),
        )
        for kind, parts in itertools.product(KINDS, EACH_CHOICE_OF_PARTS):
            with self.subTest(kind=kind, parts=parts):
                self.check(self.layer(next(rows), 1344, 272, kind, next(dtypes), parts))

    @cpu_only
    def test_float32_rows_with_quantized_weights(self):
        for kind, rows in itertools.product(QUANTIZED_KINDS, (1, 2, 7, 19)):
            with self.subTest(kind=kind, rows=rows):
                self.check(
                    self.layer(rows, 448, 272, kind, np.float32, EACH_CHOICE_OF_PARTS[self.rng.integers(8)])
                )

    @real_gpu_only
    def test_a_gpu_refuses_float32_rows_with_quantized_weights(self):
        for kind in (Kind("int4", 128), Kind("fp8")):
            arguments = self.layer(2, 256, 32, kind, np.float32)
            self.assert_refused(
                arguments, "x", arguments["x"], "float16 or bfloat16 for a quantised weight on a GPU"
            )

    def check_each_tile(self, kind):
        parts, dtypes = itertools.cycle((PARTS, ["bias", "residual"], [])), itertools.cycle(FLOAT_DTYPES[1:])
        for size in gemm_weights.SIZES_OF_TILES:
            with self.subTest(size=size):
                self.check(self.layer(*size, kind, next(dtypes), next(parts)))

    @real_gpu_only
    def test_each_tile_of_columns(self):
        self.check_each_tile(COLUMNS)

    @real_gpu_only
    def test_each_tile_of_int4(self):
        self.check_each_tile(Kind("int4"))

    @real_gpu_only
    def test_each_tile_of_int4_in_groups(self):
        self.check_each_tile(Kind("int4", 128))

    @real_gpu_only
    def test_each_tile_of_int4_with_zero_points(self):
        self.check_each_tile(Kind("int4", 128, True))

    @real_gpu_only
    def test_each_tile_of_int8(self):
        self.check_each_tile(Kind("int8"))

    @real_gpu_only
    def test_each_tile_of_int8_in_groups(self):
        self.check_each_tile(Kind("int8", 128))

    @real_gpu_only
    def test_each_tile_of_int8_with_zero_points(self):
        self.check_each_tile(Kind("int8", 64, True))

    @real_gpu_only
    def test_each_tile_of_fp8(self):
        self.check_each_tile(Kind("fp8"))

    @real_gpu_only
    def test_each_tile_of_fp8_in_blocks(self):
        self.check_each_tile(Kind("fp8", "blocks"))

    def test_columns_of_any_size_and_dtype(self):
        for dtype, (depth, width) in itertools.product(
            FLOAT_DTYPES, ((0, 16), (5, 3), (72, 40), (200, 142), (8, 8))
        ):
            with self.subTest(dtype=dtype, depth=depth, width=width):
                self.check(self.layer(9, depth, width, COLUMNS, dtype, ["bias", "residual"]))
                self.check(self.layer(40, depth, 2 * width, COLUMNS, dtype))

    def test_the_norm_before_columns(self):
        for rows, depth in itertools.product((1, 9, 30, 50, 64, 65, 129), (72, 4104)):
            arguments = self.layer(rows, depth, 272, COLUMNS, parts=[])
            x = f32(arguments["x"]) * self.rng.uniform(0.1, 10, (rows, 1))
            arguments |= {
                "x": x.astype(BFLOAT16),
                "norm_weight": self.rng.uniform(0.5, 2, depth).astype(BFLOAT16),
            }
            x = arguments["x"].astype(np.float64)
            normed = x / np.sqrt((x**2).mean(1, keepdims=True) + 0.01) * f32(arguments["norm_weight"])
            expected = normed @ f32(arguments["weight"])
            got = f32(to_numpy(self.op(**self.tensors(arguments))))
            np.testing.assert_allclose(got, expected, 4e-3, 0.015 * expected.std(), err_msg=f"{rows} rows")

    def test_the_norm_before_quantized_weights_is_that_of_rms_norm(self):
        wide = [(Kind("fp8"), depth) for depth in (1088, 4160, 16_448)]
        for kind, depth in [*((kind, 192) for kind in QUANTIZED_KINDS), *wide]:
            tensors = self.tensors(self.layer(5, depth, 48, kind))
            norm_weight = self.tensor(self.rng.uniform(0.5, 2, depth).astype(BFLOAT16))
            normed = ops.rms_norm(tensors["x"], norm_weight, epsilon=0.01).out
            assert_same_bits(
                to_numpy(self.op(**tensors | {"norm_weight": norm_weight})),
                to_numpy(self.op(**tensors | {"x": normed})),
            )

    def test_arguments_that_do_not_suit_the_format_are_named(self):
        int4, fp8, columns = (
            self.layer(2, 256, 32, kind) for kind in (Kind("int4", 128, True), Kind("fp8"), COLUMNS)
        )
        self.assert_refused(int4, "weight_scale", None, "a tensor for int4 weights")
        self.assert_refused(
            int4, "weight_scale", f32(int4["weight_scale"]), "dtype bfloat16 for int4 weights"
        )
        self.assert_refused(
            int4 | {"zero_points": None},
            "weight_scale",
            np.ones((3, 32), BFLOAT16),
            r"\[32\], \[4, 32\] or \[2, 32\]",
        )
        self.assert_refused(int4, "weight", fp8["weight"], "dtype int8 for int4 weights")
        self.assert_refused(int4, "x", int4["x"][:, :64], "K = 64 inputs")
        self.assert_refused(int4, "bias", int4["bias"][:16], r"shape \[32\]")
        self.assert_refused(int4, "weight_format", "int2", "'columns'")
        self.assert_refused(fp8, "zero_points", np.zeros(32, np.uint8), "None for fp8 weights")
        self.assert_refused(columns, "weight_scale", fp8["weight_scale"], "None for unquantised weights")
        self.assert_refused(
            columns | {"weight_format": ""}, "weight", int4["weight"], "no quantised format is named"
        )


class TestLayerLinear(OpCase, PlaceCase):
    op = staticmethod(internal.layer_linear)
    reference, assert_output = TestFusedLinearFormats.reference, TestFusedLinearFormats.assert_output
    layer = TestFusedLinearFormats.layer

    def with_hints(self, call, *next_shape):
        return call | {"next_weight": np.zeros(next_shape, np.int8), "settled_weight": True}

    def example(self, batch):
        return self.with_hints(TestFusedLinearFormats.example(self, batch), 33, 250)

    def test_settled_weights_of_few_and_many_stages_and_tiles(self):
        for rows, (depth, width) in itertools.product(
            (1, 20, 64), ((64, 256), (1024, 4096), (3072, 1024), (200, 40_000))
        ):
            with self.subTest(rows=rows, depth=depth):
                call = self.layer(rows, depth, width, gemm_weights.Kind("columns"))
                self.check(self.with_hints(call, 3000, 3001))

    def test_settled_quantized_weights_with_few_rows(self):
        rows, parts = itertools.cycle((1, 8, 3)), itertools.cycle(EACH_CHOICE_OF_PARTS)
        for kind, sizes in itertools.product(QUANTIZED_KINDS, ((128, 4480), (4480, 128))):
            with self.subTest(kind=kind, sizes=sizes):
                self.check(self.with_hints(self.layer(next(rows), *sizes, kind, parts=next(parts)), 8, 8))
