import itertools

import numpy as np

from fastdeploy_ops._ops import internal
from unittests.model.test_norm import normalised
from unittests.support import gemm_weights
from unittests.support.gemm_weights import QUANTIZED_KINDS, Kind
from unittests.support.op_case import OpCase
from unittests.support.places import BFLOAT16, PlaceCase, assert_same_bits, f32, real_gpu_only, to_numpy

ROWS = Kind("")
KINDS = [ROWS, Kind("columns"), *QUANTIZED_KINDS]
# Hopper runs these as one kernel.
CHAINED = [ROWS, Kind("int4"), Kind("int4", 128, True), Kind("int8"), Kind("int8", 64), Kind("fp8")]
HOPPER_BYTES = 227 << 10, 228 << 10


class TestDenseBlock(OpCase, PlaceCase):
    op = staticmethod(internal.dense_block)

    def reference(
        self, attended, hidden_states, mlp_norm_weight, qkv_norm_weight, epsilon, weight_format, **matrices
    ):
        def project(x, name):
            weight, scales, zero_points, bias = (
                matrices[f"{name}_{part}"] for part in ("weight", "scale", "zero_points", "bias")
            )
            weight = weight if weight_format else weight.T
            product = gemm_weights.product(x, weight_format, weight, scales, zero_points, False)
            return product + (0 if bias is None else f32(bias))

        dtype = attended.dtype
        # Another rounding can move a number to the next fp8 code.
        self.error = 0.04 if weight_format == "fp8" else {"float16": 0.002, "bfloat16": 0.012}[dtype.name]
        middle = (f32(hidden_states) + project(attended, "output")).astype(dtype)
        gate, up = np.hsplit(project(normalised(middle, mlp_norm_weight, epsilon), "up_gate"), 2)
        out = (f32(middle) + project((gate / (1 + np.exp(-gate)) * up).astype(dtype), "down")).astype(dtype)
        self.qkv_of = lambda out: project(normalised(out, qkv_norm_weight, epsilon), "qkv").astype(dtype)
        return out, None if qkv_norm_weight is None else self.qkv_of(out)

    def assert_output(self, name, got, expected):
        if name not in ("out", "qkv"):
            return assert_same_bits(got, expected, name)
        # The last product is judged on the rows that it was given, so that the errors do not add up.
        if name == "out":
            self.out = got
        else:
            expected = self.qkv_of(self.out)
        self.assertEqual((got.dtype, got.shape), (expected.dtype, expected.shape))
        errors, size = f32(got) - f32(expected), np.sqrt((f32(expected) ** 2).mean(1))
        np.testing.assert_array_less(np.sqrt((errors**2).mean(1)), 1.5 * self.error * size, name)
        np.testing.assert_array_less(abs(errors).max(1), 6 * self.error * size, name)

    def block(self, rows, sizes, kind, dtype=BFLOAT16, has_qkv=True, has_bias=True):
        """The rows differ in size, as do the gains, so that a wrong factor shows."""
        heads, width, inner, qkv = sizes
        row_sizes = self.rng.uniform(0.3, 3, (rows, 1))
        call = {
            "attended": (self.rng.standard_normal((rows, heads)) * row_sizes).astype(dtype),
            "hidden_states": (self.rng.standard_normal((rows, width)) * row_sizes).astype(dtype),
            "epsilon": 0.01,
            "weight_format": kind.format,
        }
        for name in ("mlp_norm_weight", "qkv_norm_weight"):
            call[name] = self.rng.uniform(0.3, 2, width).astype(dtype)
        shapes = {"output": (heads, width), "up_gate": (width, 2 * inner), "down": (inner, width)}
        for name, shape in (shapes | {"qkv": (width, qkv)}).items():
            weight, *scaling = gemm_weights.random_weight(
                self.rng, kind if kind.format else Kind("columns"), *shape, dtype
            )
            call[f"{name}_weight"] = weight if kind.format else weight.T.copy()
            call[f"{name}_scale"], call[f"{name}_zero_points"] = scaling
            call[f"{name}_bias"] = self.rng.standard_normal(shape[1]).astype(dtype) if has_bias else None
        return call if has_qkv else call | {name: None for name in call if name.startswith("qkv")}

    def example(self, batch):
        pick = self.rng.choice
        sizes = *pick([128, 192, 256], 3), pick([16, 48, 272])
        dtype, kind = pick([BFLOAT16, np.dtype("float16")]), KINDS[pick(len(KINDS))]
        return self.block(batch, sizes, kind, dtype, *(self.rng.random(2) < 0.7))

    def test_each_format_with_few_rows(self):
        """The sizes give a thread block no tile, one and several, and rows that its registers hold or not."""
        rows, dtypes = itertools.cycle((1, 8, 3, 5, 2)), itertools.cycle((BFLOAT16, BFLOAT16, np.float16))
        for kind, sizes in itertools.product(KINDS, ((256, 128, 4480, 48), (128, 4224, 128, 16))):
            with self.subTest(kind=kind, sizes=sizes):
                self.check(self.block(next(rows), sizes, kind, next(dtypes)))

    @real_gpu_only
    def test_several_batches_of_long_rows(self):
        for kind, dtype in zip(CHAINED, itertools.cycle((BFLOAT16, np.float16)), strict=False):
            with self.subTest(kind=kind):
                self.check(self.block(7, (128, 4224, 2304, 4400), kind, dtype))

    def test_float16_rows_and_gains_whose_products_are_out_of_range(self):
        call = self.block(4, (128, 256, 128, 32), Kind("int4", 128), np.float16)
        call["hidden_states"][:2] *= 2000
        call["qkv_norm_weight"] *= 30
        self.check(call)

    def test_a_row_that_is_not_finite_changes_no_other(self):
        for kind in CHAINED:
            call = self.block(6, (128, 256, 128, 32), kind)
            clean = self.op(**self.tensors(call))
            call["attended"][1, 5], call["hidden_states"][4, 0] = np.nan, np.inf
            for got, expected in zip(self.op(**self.tensors(call)), clean, strict=True):
                assert_same_bits(to_numpy(got)[[0, 2, 3, 5]], to_numpy(expected)[[0, 2, 3, 5]])

    @real_gpu_only
    def test_thread_blocks_that_cannot_start_change_no_bit(self):
        """A grid for more multiprocessors than there are is like one beside another stream's long kernel."""
        for kind in CHAINED:
            tensors = self.tensors(self.block(3, (256, 1024, 4480, 3072), kind))
            results = []
            for multiprocessors in (100, 1, 150, 500):
                self.impose(multiprocessors, *HOPPER_BYTES, True)
                results += [np.hstack([*map(to_numpy, self.op(**tensors))]) for _ in range(3)]
            for result in results:
                assert_same_bits(result, results[0])

    def test_what_does_not_fit_is_named(self):
        call = self.block(3, (128, 64, 192, 32), ROWS)
        self.assert_refused(call, "qkv_norm_weight", None, "both it and 'qkv_weight'")
        self.assert_refused(call, "output_weight", call["output_weight"][:32], "64 outputs")
        self.assert_refused(call, "up_gate_weight", call["up_gate_weight"][:64], "384 outputs")
        self.assert_refused(call, "qkv_weight", call["qkv_weight"][:, :8], "K = 64")
        self.assert_refused(call, "qkv_bias", call["qkv_bias"][:8], "32 numbers")
