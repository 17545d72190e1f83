import numpy as np

import fastdeploy_ops as ops
from unittests.support.op_case import OpCase
from unittests.support.places import PlaceCase, i32, i64, offsets, on_host
from unittests.support.row_maps import row_map, rows_per_slot


def packed(starts, count, input_ids, draft_tokens, seq_len, seq_lens_encoder, no_token=0, no_slot=0):
    tokens, owners = np.full(count, no_token, np.int64), np.full(count, no_slot, np.int32)
    for slot, length in enumerate(seq_len):
        source = (input_ids if seq_lens_encoder[slot] > 0 else draft_tokens)[slot]
        for index, position in enumerate(range(starts[slot], starts[slot] + length)):
            if 0 <= position < count:
                tokens[position], owners[position] = source[index] if index < len(source) else 0, slot
    return tokens, owners, i32(starts), i32(starts)


def draw_step(rng, batch, width=None):
    width = width or int(rng.choice([6, 40, 700] if batch < 100 else [12]))
    encoder = i32(rng.integers(1, width + 1, batch + 1) * (rng.random(batch + 1) < 0.3))
    lengths = i32(np.where(encoder > 0, encoder, rng.integers(5, size=batch + 1))[:batch])
    return {
        "input_ids": rng.integers(-1, 2**40, (batch + 1, width)),
        "draft_tokens": rng.integers(-1, 99, (batch + 1, 4)),
        "seq_len": lengths,
        "seq_lens_encoder": encoder,
        "seq_lens_decoder": i32(rng.integers(9, size=batch + 1)),
        "cum_offsets": i32(np.cumsum(width - lengths)),
    }


class TestPlaceTokens(OpCase, PlaceCase):
    op = staticmethod(ops.speculate_get_padding_offset)

    @staticmethod
    def reference(cum_offsets, token_num, **step):
        ends = np.arange(1, len(step["seq_len"]) + 1) * step["input_ids"].shape[1] - cum_offsets
        return packed([0, *ends], int(np.sum(token_num)), **step)

    def example(self, batch):
        step = draw_step(self.rng, batch)
        count = int(step["seq_len"].sum())
        return {**step, "token_num": on_host([count], np.int64)}

    def test_worked_example(self):
        arguments = {
            "input_ids": i64([[7, 8, 9, 1, 1, 1, 1, 1]] * 3),
            "draft_tokens": i64([[3, 3], [3, 3], [4, 5]]),
            "cum_offsets": i32([5, 13, 19]),
            "token_num": i64([5]),
            "seq_len": i32([3, 0, 2]),
            "seq_lens_encoder": i32([3, 0, 0]),
        }
        outcome = self.check(arguments)
        self.assertEqual(outcome["x_remove_padding"].tolist(), [7, 8, 9, 4, 5])
        self.assertEqual(outcome["batch_id_per_token"].tolist(), [0, 0, 0, 2, 2])
        self.assertEqual(outcome["cu_seqlens_k"].tolist(), [0, 3, 3, 5])

    def test_offsets_decide_where_they_disagree_with_the_lengths(self):
        for batch in (3, 20, 400):
            arguments = self.example(batch)
            arguments["cum_offsets"] += i32(self.rng.integers(-9, 9, batch))
            arguments["seq_len"] += i32(self.rng.integers(8, size=batch))
            self.check({**arguments, "token_num": arguments["token_num"] + 11})

    def test_negative_count_is_named(self):
        self.assert_refused(self.example(2), "token_num", i64([-1]), "a count from 0")


class TestCountRows(OpCase, PlaceCase):
    op = staticmethod(ops.speculate_get_seq_lens_output)

    @staticmethod
    def reference(seq_lens_this_time, seq_lens_encoder, seq_lens_decoder):
        return i32(rows_per_slot(seq_lens_this_time, seq_lens_encoder))

    def example(self, batch):
        encoder = i32(self.rng.choice([0, 0, 5, -1], batch + 1))
        lengths = i32(self.rng.integers(5, size=batch))
        return {"seq_lens_this_time": lengths, "seq_lens_encoder": encoder, "seq_lens_decoder": encoder * 2}


class TestOffsetRows(OpCase, PlaceCase):
    refuses_some_contents = True
    op = staticmethod(ops.speculate_get_output_padding_offset)

    @staticmethod
    def reference(output_cum_offsets_tmp, out_token_num, seq_lens_output, max_seq_len):
        by_slot, by_row = i32([0, *output_cum_offsets_tmp][:-1]), np.zeros(out_token_num[0], np.int32)
        for slot, rows in enumerate(seq_lens_output):
            by_row[(slot * max_seq_len - int(by_slot[slot])) % 2**32 :][:rows] = by_slot[slot]
        return by_row, by_slot

    def example(self, batch, max_seq_len=32):
        rows = i32(self.rng.choice([0, 1, 2, 4, 20], batch))
        return {
            "output_cum_offsets_tmp": np.cumsum(max_seq_len - i64(rows)).astype(np.int32),
            "out_token_num": on_host([rows.sum() + batch % 3], np.int32 if batch % 2 else np.int64),
            "seq_lens_output": rows,
            "max_seq_len": max_seq_len,
        }

    def test_count_in_the_tensors_place(self):
        arguments = self.example(7)
        self.check({**arguments, "out_token_num": np.asarray(arguments["out_token_num"])})

    def test_worked_example(self):
        results = self.op(
            self.tensor(i32([7, 15, 21])), self.tensor(i64([3])), self.tensor(i32([1, 0, 2])), 8
        )
        self.assertEqual([result.numpy().tolist() for result in results], [[0, 15, 15], [0, 7, 15]])

    def test_a_count_that_the_slots_cannot_hold_is_named(self):
        for count in (-1, 65):
            self.assert_refused(self.example(2), "out_token_num", i64([count]), "a count from 0 to 64")

    def test_sums_that_wrap_past_two_to_the_31(self):
        arguments = self.example(3000, max_seq_len=2**20)
        expected = row_map(arguments["seq_lens_output"], 2**20)["output_padding_offset"]
        self.assertLess(expected.min(), 0)
        np.testing.assert_array_equal(self.check(arguments)["output_padding_offset"], expected)


class TestPreProcess(OpCase, PlaceCase):
    op = staticmethod(ops.speculate_pre_process)

    @staticmethod
    def reference(cpu_token_num, seq_lens_decoder, **step):
        rows = rows_per_slot(step["seq_len"], step["seq_lens_encoder"])
        owners = np.full(len(rows) * step["draft_tokens"].shape[1], -1, np.int32)
        owners[: rows.sum()] = np.arange(len(rows)).repeat(rows)
        return (
            *packed(offsets(step["seq_len"]), cpu_token_num, **step, no_token=2, no_slot=-1),
            offsets(rows),
            owners,
            i32([rows.sum()]),
        )

    def example(self, batch):
        step = draw_step(self.rng, batch)
        return {**step, "cpu_token_num": int(step["seq_len"].sum() + batch % 3)}

    def test_a_step_without_tokens(self):
        outcome = self.check({**self.example(5), "seq_len": i32([0] * 5), "cpu_token_num": 0})
        self.assertEqual(outcome["cu_seq_lens_q_output"].tolist(), [0] * 6)
        self.assertEqual(outcome["batch_id_per_token_output"].tolist(), [-1] * 20)

    def test_the_padding_is_fastdeploys(self):
        step = {"draft_tokens": i64([[7, 8, 9]]), "seq_len": i32([2]), "seq_lens_encoder": i32([0])}
        outcome = self.check(self.example(1) | step | {"cpu_token_num": 3})
        names = "ids_remove_padding", "batch_id_per_token", "batch_id_per_token_output"
        self.assertEqual([outcome[name].tolist() for name in names], [[7, 8, 2], [0, 0, -1], [0, 0, -1]])
