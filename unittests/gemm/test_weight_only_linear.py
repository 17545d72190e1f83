import itertools

import numpy as np
import paddle

import fastdeploy_ops as ops
from fastdeploy_ops._ops import internal
from unittests.support import gemm_weights, packed_weights
from unittests.support.op_case import OpCase
from unittests.support.packed_weights import bits_of
from unittests.support.places import (
    FLOAT_DTYPES,
    PlaceCase,
    assert_same_bits,
    cpu_only,
    needs_to_static,
    to_numpy,
)

FORMATS = list(itertools.product(("int8", "int4"), (-1, 64, 128), FLOAT_DTYPES[1:]))


def quantize_and_multiply(x, weight):
    codes, scales = ops.weight_quantize(weight)
    return ops.weight_only_linear(x, codes, weight_scale=scales)


class TestWeightOnlyLinear(OpCase, PlaceCase):
    op = staticmethod(internal.weight_only_linear)

    def reference(self, x, weight, weight_scale, bias, weight_dtype, group_size, zero_points=None):
        matrix = packed_weights.dequantize(
            weight, weight_scale, bits_of(weight_dtype), group_size, zero_points
        )
        matrices = [matrix]
        if self.on_gpu and (group_size != -1 or zero_points is not None):
            matrices.append(matrix.astype(x.dtype))
        addend = 0 if bias is None else bias.astype(np.float64)
        self.references = [x.astype(np.float64) @ matrix.astype(np.float64) + addend for matrix in matrices]
        return self.references[0]

    def assert_output(self, name, got, expected):
        if name != "out":
            return assert_same_bits(got, expected, name)
        self.assertEqual(got.shape, expected.shape)
        expected = self.references[gemm_weights.nearest(got, self.references)]
        half_step = {"float16": 5e-4, "bfloat16": 4e-3}[got.dtype.name]
        np.testing.assert_allclose(got.astype(np.float64), expected, half_step, 1e-4)

    def layer(self, rows, depth, width, weight_dtype, group_size, dtype, has_bias=True):
        weight, scales = packed_weights.random_packed(
            self.rng, depth, width, bits_of(weight_dtype), group_size, dtype
        )
        return {
            "x": self.rng.standard_normal((rows, depth), np.float32).astype(dtype),
            "weight": weight,
            "weight_scale": scales,
            "bias": self.rng.standard_normal(width).astype(dtype) if has_bias else None,
            "weight_dtype": weight_dtype,
            "group_size": group_size,
            "zero_points": None,
        }

    def example(self, batch):
        pick = self.rng.choice
        sizes = pick([64, 192, 512, 1088]), pick([16, 48, 128, 272])
        arguments = self.layer(batch, *sizes, *FORMATS[pick(len(FORMATS))], has_bias=pick(2))
        return arguments | {"zero_points": self.any_zero_points(arguments) if pick(2) else None}

    def any_zero_points(self, arguments):
        end = 256 if arguments["weight_dtype"] == "int8" else 20
        return self.rng.integers(0, end, arguments["weight_scale"].shape, np.uint8)

    def test_every_format_in_every_tile(self):
        for kind, rows, sizes in itertools.product(FORMATS, (1, 8, 9, 17, 50, 129), ((64, 16), (1344, 144))):
            with self.subTest(kind=kind, rows=rows, sizes=sizes):
                self.check(self.layer(rows, *sizes, *kind))

    def test_long_rows_and_many_of_them(self):
        sizes = (
            (3, 14_336, 256),
            (30, 704, 15_056),
            (200, 4160, 400),
            (2200, 192, 1040),
            (700, 1024, 2560),
            (7, 2560, 5008),
        )
        for kind, size in zip(FORMATS, itertools.cycle(sizes)):
            with self.subTest(kind=kind, size=size):
                self.check(self.layer(*size, *kind))

    def test_each_code_is_widened_exactly(self):
        for kind in FORMATS:
            arguments = self.layer(128, 128, 64, *kind, has_bias=False)
            arguments["x"][:], arguments["weight_scale"][:] = np.eye(128), 1
            values = packed_weights.unpack(arguments["weight"], bits_of(kind[0]))
            np.testing.assert_array_equal(self.check(arguments)["out"].astype(np.float32), values)
            arguments["zero_points"] = self.any_zero_points(arguments)
            np.testing.assert_array_equal(
                self.check(arguments)["out"].astype(np.float32), self.reference(**arguments)
            )

    def test_leading_axes_and_paddles_order_of_arguments(self):
        arguments = self.layer(12, 128, 32, "int4", 64, FLOAT_DTYPES[2])
        expected, tensors = self.check(arguments)["out"], self.tensors(arguments)
        rest = tensors["weight"], tensors["bias"], tensors["weight_scale"], "int4", 80, 64
        for axes in ([3, 4], [2, 3, 2]):
            out = ops.weight_only_linear(tensors["x"].reshape([*axes, 128]), *rest)
            assert_same_bits(to_numpy(out), expected.reshape(*axes, 32))
        self.check(arguments | {"x": arguments["x"][0]})

    @needs_to_static
    def test_the_public_functions_in_a_static_graph(self):
        x, weight = (
            self.tensor(self.rng.standard_normal(shape).astype("float16")) for shape in ((3, 64), (64, 16))
        )
        static = paddle.jit.to_static(quantize_and_multiply, full_graph=True)
        assert_same_bits(to_numpy(static(x, weight)), to_numpy(quantize_and_multiply(x, weight)))

    def test_a_bad_row_or_scale_harms_no_other(self):
        for kind, rows in zip(FORMATS, itertools.cycle((5, 20, 70))):
            arguments = self.layer(rows, 320, 48, *kind)
            expected = self.check(arguments)["out"]
            arguments["x"][2, 7], arguments["weight_scale"][..., 5] = np.inf, np.nan
            out = to_numpy(self.op(**self.tensors(arguments)))
            assert_same_bits(*(np.delete(np.delete(one, 2, 0), 5, 1) for one in (out, expected)))
            self.assertTrue(np.isnan(out[:, 5].astype(np.float32)).all())

    def test_a_chain_reads_what_the_previous_ops_have_just_written(self):
        x = self.tensor(self.rng.standard_normal((4, 1024)).astype("float16"))
        weights = [
            self.tensor((self.rng.standard_normal((1024, 1024)) / 32).astype("float16")) for _ in range(4)
        ]
        calls = []
        for weight in weights:
            codes, scales = ops.weight_quantize(weight)
            for _ in range(2):
                tensors = {"x": x, "weight": codes, "weight_scale": scales}
                x = ops.weight_only_linear(**tensors)
                calls.append((tensors, x))
        for tensors, out in calls:
            arrays = {name: to_numpy(tensor) for name, tensor in tensors.items()}
            expected = self.reference(**arrays, bias=None, weight_dtype="int8", group_size=-1)
            self.assert_output("out", to_numpy(out), expected)

    @cpu_only
    def test_the_batch_changes_no_bit(self):
        for kind in FORMATS:
            whole = self.layer(23, 320, 48, *kind)
            assert_same_bits(self.check(whole)["out"][1:2], self.check(whole | {"x": whole["x"][1:2]})["out"])

    def test_sizes_that_do_not_fit_together_are_named(self):
        arguments = self.layer(2, 256, 32, "int4", 128, FLOAT_DTYPES[1], has_bias=False)
        self.assert_refused(
            arguments, "weight_scale", arguments["weight_scale"][0], r"shape \[2, 32\] for these int4"
        )
        self.assert_refused(arguments, "weight_scale", arguments["weight_scale"][:, :16], r"shape \[2, 32\]")
        self.assert_refused(arguments, "weight_scale", None, "a", TypeError)
        self.assert_refused(arguments, "weight", arguments["weight"][:, :128], "K")
        self.assert_refused(arguments, "weight", arguments["weight"][:3], "N to be a multiple of 16")
        self.assert_refused(arguments, "group_size", 0, "-1, 64 or 128")
