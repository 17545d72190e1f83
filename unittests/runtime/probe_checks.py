"""The checks of probe_ops.cu. test_declarations.py runs them in a process that has loaded that library."""

import unittest

import numpy as np
import paddle
from paddle.base.data_feeder import convert_dtype

from fastdeploy_ops._dispatch import entry_points, op, registered_arguments
from fastdeploy_ops._library import declarations, library
from unittests.support.places import BFLOAT16, PlaceCase, assert_same_bits, i32, to_numpy

FLOAT8 = getattr(paddle, "float8_e4m3fn", paddle.uint8)


def eager(name, arguments):
    return getattr(library(), name)(*arguments)


def registered(name, arguments):
    inputs, attributes, _ = registered_arguments(declarations()[name], arguments)
    outputs = paddle.base.core.eager._run_custom_op(f"fdops_{name}", *inputs.values(), *attributes.values())
    return outputs[0] if len(outputs) == 1 else outputs


@op
def call(name, arguments):
    return getattr(entry_points(), name)(*arguments)


def traced(name, arguments):
    return call(name, arguments)


def static(name, arguments):
    return paddle.jit.to_static(traced, full_graph=True)(name, list(arguments))


class TestProbes(PlaceCase):
    has_gpu_twins = False

    def mixed(self, **changes):
        codes = np.ones(3, np.int8)
        x = self.rng.standard_normal((2, 3, 1, 4, 5, 6)).astype(np.float16)
        given = {
            "x": x,
            "keys": codes,
            "values": codes,
            "codes": None,
            "scale": 2.25,
            "quant_type": "none",
            "note": "é",
        }
        return list(self.tensors(given | changes).values())

    def test_rank_6_variables_and_attributes(self):
        for run in (eager, registered, static):
            for dtype in (np.dtype("int8"), np.dtype("uint8"), BFLOAT16):
                arguments = self.mixed(keys=np.ones(2, dtype), values=np.ones(2, dtype))
                out, seen = run("mixed", arguments)
                assert_same_bits(out.numpy(), arguments[0].numpy())
                self.assertEqual(seen.tolist(), [2, 3, 1, 4, 5, 6, 9, 2, dtype.itemsize, -1])

    def test_a_strided_view_with_an_omitted_axis(self):
        whole = self.rng.standard_normal((3, 2, 4, 5, 6)).astype(BFLOAT16)
        out, _ = eager("mixed", self.mixed(x=self.tensor(whole)[1:, :, ::2, 1:3, ::3]))
        assert_same_bits(to_numpy(out), whole[None, 1:, :, ::2, 1:3, ::3])

    def test_attributes_choose_a_results_dtype(self):
        for scale, dtype in ((127, paddle.int8), (448, FLOAT8)):
            arguments = self.mixed(scale=scale, quant_type="quantized")
            for run in (eager, registered):
                self.assertEqual(run("mixed", arguments)[0].dtype, dtype)
            program = paddle.jit.to_static(traced, full_graph=True).get_concrete_program("mixed", arguments)[
                0
            ]
            self.assertEqual(convert_dtype(program.outputs[0].dtype), convert_dtype(dtype))
            self.assertEqual(list(program.outputs[0].shape), [2, 3, 1, 4, 5, 6])

    def test_float8(self):
        one = self.tensor(np.uint8([0x38])) if paddle.uint8 == FLOAT8 else paddle.ones([1]).astype(FLOAT8)
        self.assertEqual(eager("mixed", self.mixed(codes=one))[1].tolist()[-1], 0x38)

    def test_mistakes_are_named(self):
        for name, value, error, expected in (
            ("x", np.ones((2,) * 7, np.float32), ValueError, r"shape \[A\?, N"),
            ("keys", np.ones(3, np.float16), ValueError, "dtype int8, uint8 or bfloat16"),
            ("values", np.ones(3, np.uint8), ValueError, "dtype int8, that of 'keys'"),
            ("codes", np.ones(1, np.int8), ValueError, "dtype float8_e4m3fn"),
            ("scale", -1, ValueError, "a positive number"),
            ("scale", "1", TypeError, "a number"),
            ("quant_type", "int4", ValueError, "'none' or 'quantized'"),
            ("note", None, TypeError, "a string"),
        ):
            with self.assertRaisesRegex(error, f"^mixed: argument '{name}': expected {expected}.*, got "):
                eager("mixed", self.mixed(**{name: value}))

    def test_64_arguments(self):
        terms = self.rng.integers(-128, 128, (64, 1))
        for run in (eager, registered, static):
            total = run("sixty_four", [self.tensor(term.astype(np.int8)) for term in terms])
            self.assertEqual(total.tolist(), (np.arange(64) @ terms).tolist())

    def test_hundreds_of_ops(self):
        for size in range(1, 260):
            self.assertEqual(registered(f"zeros{size}", [self.tensor(i32([0]))]).tolist(), [0] * size)


if __name__ == "__main__":
    unittest.main()
