import numpy as np

import fastdeploy_ops as ops
from unittests.op_case import OpCase
from unittests.places import PlaceCase, i32, i64


class TestDraftModelPostprocess(OpCase, PlaceCase):
    op = staticmethod(ops.draft_model_postprocess)

    @staticmethod
    def reference(
        base_model_draft_tokens,
        base_model_seq_lens_this_time,
        base_model_seq_lens_encoder,
        base_model_stop_flags,
    ):
        for slot in range(len(base_model_seq_lens_this_time)):
            if base_model_stop_flags[slot]:
                base_model_seq_lens_this_time[slot] = 0
            elif base_model_seq_lens_encoder[slot] == 0:
                base_model_seq_lens_this_time[slot] = np.count_nonzero(base_model_draft_tokens[slot] + 1)

    def example(self, batch, width=None):
        width = self.rng.choice([2, 4, 33, 200]) if width is None else width
        return {
            "base_model_draft_tokens": self.rng.integers(-2, 2, (batch + 1, width)),
            "base_model_seq_lens_this_time": i32(self.rng.integers(0, 9, batch)),
            "base_model_seq_lens_encoder": i32(self.rng.choice([0, 0, 0, 7, -1], batch + 1)),
            "base_model_stop_flags": self.rng.random(batch + 1) < 0.3,
        }

    def test_worked_example(self):
        outcome = self.check(
            {
                "base_model_draft_tokens": i64([[5, -1, 0, -1]] * 4),
                "base_model_seq_lens_this_time": i32([9, 9, 9, 9]),
                "base_model_seq_lens_encoder": i32([0, 9, 0, 9]),
                "base_model_stop_flags": np.array([False, False, True, True]),
            }
        )
        self.assertEqual(outcome["base_model_seq_lens_this_time"].tolist(), [2, 9, 0, 0])

    def test_row_widths(self):
        for width in (0, 1, 128, 129, 513, 9191, 100_000):
            with self.subTest(width=width):
                self.check(self.example(10, width))
