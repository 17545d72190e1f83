import numpy as np

import fastdeploy_ops as ops
from unittests.support.float8 import assert_near
from unittests.support.op_case import OpCase
from unittests.support.places import FLOAT_DTYPES, PlaceCase, assert_same_bits, f32


class TestGatedSilu(OpCase, PlaceCase):
    op = staticmethod(ops.gated_silu)

    @staticmethod
    def reference(gate_up):
        gate, up = np.hsplit(gate_up.astype(np.float64), 2)
        return (gate / (1 + np.exp(-gate)) * up).astype(gate_up.dtype)

    def assert_output(self, name, got, expected):
        if name != "out":
            return assert_same_bits(got, expected, name)
        self.assertEqual((got.dtype, got.shape), (expected.dtype, expected.shape))
        relative = {"float32": 2e-6, "float16": 1e-3, "bfloat16": 8e-3}[got.dtype.name]
        np.testing.assert_allclose(f32(got), f32(expected), relative, 1e-7)

    def example(self, batch):
        numbers = 4 * self.rng.standard_normal((batch, 2 * self.rng.choice([1, 8, 13, 300])))
        return {"gate_up": numbers.astype(self.rng.choice(FLOAT_DTYPES))}

    def test_extremes(self):
        gates = [0, 1e-30, 50, -50, 100, -100, 3e38, -3e38, np.inf, np.nan]
        self.check({"gate_up": f32([gates + [1] * len(gates)])})

    def test_odd_width_is_named(self):
        self.assert_refused(self.draw(1), "gate_up", f32([[1, 2, 3]]), "an even number")


class TestGeluTanh(OpCase, PlaceCase):
    op = staticmethod(ops.gelu_tanh)

    @staticmethod
    def reference(input):
        x = input.astype(np.float64)
        return (0.5 * x * (1 + np.tanh(0.7978845608 * (x + 0.044715 * x**3)))).astype(input.dtype)

    def assert_output(self, name, got, expected):
        assert_near(got, expected, name) if name == "out" else assert_same_bits(got, expected, name)

    def example(self, batch):
        shape = batch, *[3] * self.rng.integers(3), self.rng.choice([1, 8, 13, 64])
        return {"input": (3 * self.rng.standard_normal(shape)).astype(self.rng.choice(FLOAT_DTYPES))}

    def test_extremes_and_wide_rows(self):
        self.check({"input": f32([0, -1e-30, 12, -12, 1e20, -1e20, np.inf, np.nan])})
        self.check({"input": f32(self.rng.standard_normal((2, 20_000)))})
