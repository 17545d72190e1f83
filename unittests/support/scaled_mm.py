"""What the tests of the dense and the grouped fp8 GEMM share."""

import itertools

import numpy as np

from unittests.support import gemm_weights
from unittests.support.gemm_weights import BLOCK, FP8_KINDS, Kind
from unittests.support.op_case import OpCase
from unittests.support.places import (
    FLOAT_DTYPES,
    assert_same_bits,
    f32,
)

KINDS = list(itertools.product(FP8_KINDS, FLOAT_DTYPES[1:]))
BLOCKS = Kind("fp8", "blocks")


def scaled_product(c, a, b, a_scales, b_scales, bias):
    if len(a):
        sums = gemm_weights.scaled_fp8(a, a_scales) @ gemm_weights.fp8_matrix(b, b_scales)
        c[:] = sums + (0 if bias is None else f32(bias))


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
