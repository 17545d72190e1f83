import numpy as np

import fastdeploy_ops as ops
from unittests.support.op_case import OpCase
from unittests.support.places import FLOAT_DTYPES, PlaceCase, i32, i64


class HiddenStates(OpCase):
    """A subclass gives `selected(...)`, the input row of each row of the result, or -1."""

    @property
    def capturable(self):
        return self.form == "padded"

    def reference(self, input, **lengths):
        rows = i64(self.selected(**lengths))
        out = np.concatenate([input, np.full((1, input.shape[1]), -1, input.dtype)])
        out = out[np.where(rows < len(input), rows, -1)]
        if self.form != "padded":
            return out
        self.padded_shape = input.shape
        return out[: len(input)], i32([min(len(out), len(input))])

    def assert_output(self, name, got, expected):
        if name == "out" and self.form == "padded":
            self.assertEqual(got.shape, self.padded_shape)
            got = got[: len(expected)]
        super().assert_output(name, got, expected)

    def states(self, rows, width):
        width = width or self.rng.choice([1, 7, 8, 130])
        return self.rng.standard_normal((rows, width), np.float32).astype(FLOAT_DTYPES[self.rng.integers(3)])

    def numbered(self, rows):
        return np.arange(rows, dtype=np.float16)[:, None]

    def test_real_widths(self):
        for width in (4096, 7168, 8195, 20_000):
            self.check(self.example(9, width))

    def test_rows_past_the_input_are_minus_one(self):
        arguments = self.example(30)
        for dtype in FLOAT_DTYPES:
            self.check({**arguments, "input": arguments["input"][:20].astype(dtype)})


class AcceptedRows(HiddenStates):
    op = staticmethod(ops.eagle_get_hidden_states)

    @staticmethod
    def selected(seq_lens_this_time, seq_lens_encoder, accept_nums, base_model_seq_lens_this_time, **_):
        rows, start = [], 0
        for slot, fed in enumerate(seq_lens_this_time):
            owned = seq_lens_encoder[slot] or base_model_seq_lens_this_time[slot:][:1].sum()
            kept = seq_lens_encoder[slot] or (accept_nums[slot] if fed else 0)
            rows += [start + i if i < owned else -1 for i in range(kept)]
            start += owned
        return rows

    def example(self, batch, width=None):
        rng, slots = self.rng, batch + 1
        encoder, verified = i32(rng.choice([0, 0, 0, 0, 1, 13], slots)), i32(rng.integers(5, size=slots))
        return {
            "input": self.states(np.where(encoder, encoder, verified)[:batch].sum() + 5, width),
            "seq_lens_this_time": i32(rng.integers(4, size=batch)),
            "seq_lens_encoder": encoder,
            "accept_nums": i32(rng.integers(verified + 1) + (rng.random(slots) < 0.1)),
            "base_model_seq_lens_this_time": verified,
            **dict.fromkeys(("seq_lens_decoder", "stop_flags", "base_model_seq_lens_encoder"), encoder + 1),
            "actual_draft_token_num": np.int64(3),
        }

    def test_the_target_may_have_fewer_slots(self):
        lengths = {"seq_lens_this_time": i32([3, 0]), "base_model_seq_lens_this_time": i32([3])}
        state = {"input": self.numbered(3), "seq_lens_encoder": i32([0, 0]), "accept_nums": i32([3, 0])}
        self.assertEqual(self.check(self.example(2) | lengths | state)["out"].ravel().tolist(), [0, 1, 2])


class TestAcceptedRows(AcceptedRows, PlaceCase):
    def test_worked_example(self):
        state = {
            "input": self.numbered(12),
            "seq_lens_this_time": i32([3, 2, 0, 0, 1]),
            "seq_lens_encoder": i32([3, 0, 0, 0, 0]),
            "accept_nums": i32([1, 2, 3, 0, 1]),
            "base_model_seq_lens_this_time": i32([3, 3, 3, 0, 3]),
        }
        self.assertEqual(self.check({**self.example(5), **state})["out"].ravel().tolist(), [0, 1, 2, 3, 4, 9])


class TestAcceptedRowsPadded(AcceptedRows, PlaceCase):
    form = "padded"


class LastRows(HiddenStates):
    op = staticmethod(ops.eagle_get_self_hidden_states)

    @staticmethod
    def selected(last_seq_lens_this_time, seq_lens_this_time, step_idx=None, seq_lens_encoder=None):
        batch, running = len(seq_lens_this_time), seq_lens_this_time > 0
        last = last_seq_lens_this_time[:batch]
        prefilled = step_idx == 1 if seq_lens_encoder is None else seq_lens_encoder > 0
        owned = np.where(prefilled[:batch], running | (last > 0), last)
        return np.where(owned > 0, np.cumsum(owned) - 1, -1)[running]

    def example(self, batch, width=None):
        last = i32(self.rng.integers(5, size=batch + 1))
        return {
            "input": self.states(last.sum() + 5, width),
            "last_seq_lens_this_time": last,
            "seq_lens_this_time": i32(self.rng.random(batch) < 0.7),
            "step_idx": self.rng.integers(5, size=batch + 1),
            "seq_lens_encoder": i32(self.rng.choice([0, 0, 7], batch + 1)),
        }


class TestLastRows(LastRows, PlaceCase):
    def test_worked_example_and_a_running_slot_without_a_row(self):
        arguments = {
            "input": self.numbered(9),
            "last_seq_lens_this_time": i32([5, 2, 1, 0, 3, 0]),
            "seq_lens_this_time": i32([1, 1, 0, 0, 1, 1]),
            "step_idx": i64([1, 9, 4, 0, 7, 5]),
        }
        self.assertEqual(self.check(arguments)["out"].ravel().tolist(), [0, 2, 6, -1])


class TestLastRowsPadded(LastRows, PlaceCase):
    form = "padded"

    def test_a_slot_that_prefilled_has_one_row(self):
        arguments = {
            "input": self.numbered(4),
            "last_seq_lens_this_time": i32([5, 3]),
            "seq_lens_this_time": i32([1, 1]),
            "seq_lens_encoder": i32([5, 0]),
        }
        self.assertEqual(self.check(arguments)["out"][:2, 0].tolist(), [0, 3])


class TestGatherLastRows(OpCase, PlaceCase):
    op = staticmethod(ops.eagle_gather_hidden_states)

    @staticmethod
    def reference(input, seq_lens_this_time, **_):
        rows = (np.cumsum(seq_lens_this_time) - 1)[seq_lens_this_time > 0]
        out, present = (
            np.zeros((len(seq_lens_this_time), input.shape[1]), input.dtype),
            rows[rows < len(input)],
        )
        out[: len(present)] = input[present]
        return out, i32([len(rows)])

    def example(self, batch):
        lengths = i32(self.rng.choice([0, 0, 1, 2, 9], batch))
        shape = max(lengths.sum() - batch % 2, 0), self.rng.choice([1, 7, 130] + [7168] * (batch < 40))
        states = self.rng.standard_normal(shape, np.float32).astype(FLOAT_DTYPES[self.rng.integers(3)])
        return dict.fromkeys(self.params, lengths) | {"input": states}

    def test_worked_example(self):
        state = {"input": np.arange(1, 6, dtype=np.float16)[:, None], "seq_lens_this_time": i32([3, 0, 2])}
        outcome = self.check(self.example(3) | state)
        self.assertEqual(
            [outcome[name].ravel().tolist() for name in ("out", "output_token_num")], [[3, 5, 0], [2]]
        )
