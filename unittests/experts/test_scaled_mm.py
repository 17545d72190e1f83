import itertools

import numpy as np

import fastdeploy_ops as ops
from unittests.support import gemm_weights
from unittests.support.places import (
    BFLOAT16,
    PlaceCase,
    i64,
)
from unittests.support.scaled_mm import BLOCKS, KINDS, ScaledCase, scaled_product


class TestGroupedScaledMm(ScaledCase, PlaceCase):
    op = staticmethod(ops.grouped_scaled_mm)

    @staticmethod
    def reference(c, a, b, a_scales, b_scales, rows_of_experts, expected_rows):
        start = 0
        for expert, end in enumerate(rows_of_experts):
            rows = (expert, slice(end)) if a.ndim == 3 else slice(start, end)
            scaled_product(c[rows], a[rows], b[expert], a_scales[rows], b_scales[expert], None)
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
        for i, (kind, expected_rows) in enumerate(itertools.product(KINDS[1:3], (1, 25, 80, 250, 450, 3000))):
            with self.subTest(kind=kind, expected_rows=expected_rows):
                call = self.call_for([0, 1, 9, 17, 33, 65, 129, 450], i % 3 == 0, 336, 144, *kind)
                self.check(call | {"expected_rows": expected_rows})

    def test_sizes_that_do_not_fit_together_are_named(self):
        call = self.call_for([2, 3], True, 256, 32, BLOCKS, BFLOAT16)
        self.assert_refused(call, "a_scales", call["a_scales"][:, :2], "a row for each row")
        self.assert_refused(call, "b_scales", call["b_scales"][:1], r"\[2, 1, 2\]")
        self.assert_refused(call | {"c": call["c"][:1]}, "a", call["a"][:1], "E = 2")
