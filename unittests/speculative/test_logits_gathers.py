import numpy as np

import fastdeploy_ops as ops
from unittests.support.op_case import OpCase
from unittests.support.places import PlaceCase, assert_same_bits, i32, i64, offsets

VOCABULARIES = (0, 1, 3, 4095, 4096, 4097, 50_257, 151_936)


def draw_slots(rng, batch):
    """Return this_time, encoder and the logits rows of each slot. Prefill, decode and empty slots mix."""
    prefill = rng.random(batch) < 0.3
    this_time = np.where(prefill, rng.integers(0, 50, batch), rng.integers(0, 5, batch))
    this_time[:2] = np.maximum(this_time[:2], 1)
    return i32(this_time), i32([*(prefill * (this_time + 1)), 3]), np.where(prefill, 1, this_time)


def draw_bits(rng, rows, vocab):
    """Any bit pattern, NaN payloads included, must survive a gather."""
    return rng.integers(0, 2**32, (rows, vocab), np.uint32).view(np.float32)


def numbered_rows(*numbers):
    return np.array(numbers, np.float32)[:, None].repeat(6, axis=1)


class TestSpeculateGetLogits(OpCase, PlaceCase):
    op = staticmethod(ops.speculate_get_logits)

    @staticmethod
    def reference(
        draft_logits,
        next_token_num,
        batch_token_num,
        cu_next_token_offset,
        cu_batch_token_offset,
        logits,
        first_token_logits,
        seq_lens_this_time,
        seq_lens_encoder,
    ):
        batch = len(seq_lens_this_time)
        prefill = seq_lens_encoder[:batch] > 0
        next_token_num[:batch] = np.where(prefill, 1, np.maximum(seq_lens_this_time, 0))
        batch_token_num[:batch] = next_token_num[:batch] + prefill
        cu_next_token_offset[1 : batch + 1] = np.cumsum(next_token_num[:batch])
        cu_batch_token_offset[1 : batch + 1] = np.cumsum(batch_token_num[:batch])
        for slot in range(batch):
            rows = [first_token_logits[slot]] if prefill[slot] else []
            rows += list(logits[cu_next_token_offset[slot] :][: next_token_num[slot]])
            for to, row in zip(draft_logits[cu_batch_token_offset[slot] :], rows, strict=False):
                to[:] = row

    def case(self, this_time, encoder, logits, first, capacity):
        batch = len(this_time)
        return {
            "draft_logits": np.full((capacity, logits.shape[1]), -1, np.float32),
            "next_token_num": i32([-7] * (batch + 2)),
            "batch_token_num": i32([-7] * (batch + 2)),
            "cu_next_token_offset": i32([0] + [-7] * (batch + 2)),
            "cu_batch_token_offset": i32([0] + [-7] * (batch + 2)),
            "logits": logits,
            "first_token_logits": first,
            "seq_lens_this_time": i32(this_time),
            "seq_lens_encoder": i32(encoder),
        }

    def example(self, batch, vocab=None):
        vocab = self.rng.choice([5, 8, 130]) if vocab is None else vocab
        this_time, encoder, rows = draw_slots(self.rng, batch)
        logits, first = draw_bits(self.rng, rows.sum(), vocab), draw_bits(self.rng, batch + 1, vocab)
        return self.case(this_time, encoder, logits, first, rows.sum() + batch + 1)

    def test_worked_example(self):
        logits, first = numbered_rows(0, 1, 2, 3), numbered_rows(10, 11, 12, 13)
        outcome = self.check(self.case([2, 9, 0, 1], [0, 9, 0, 0], logits, first, 6))
        self.assertEqual(outcome["draft_logits"][:, 0].tolist(), [0, 1, 11, 2, 3, -1])
        self.assertEqual(outcome["cu_next_token_offset"][:5].tolist(), [0, 2, 3, 3, 4])
        self.assertEqual(outcome["cu_batch_token_offset"][:5].tolist(), [0, 2, 4, 4, 5])

    def test_vocabulary_sizes(self):
        for vocab in VOCABULARIES:
            with self.subTest(vocab=vocab):
                self.check(self.example(7, vocab))

    def test_rows_outside_the_tensors_are_skipped(self):
        first = numbered_rows(10, 11, 12)
        self.check(self.case([2, -4, 3], [0, 0, 0], numbered_rows(0, 1, 2), first, 9))
        self.check(self.case([2, 1, 3], [0, 5, 0], numbered_rows(*range(6)), first, 3))

    def test_entry_zero_is_not_written(self):
        arguments = self.case([1, 1], [0, 0], numbered_rows(0, 1, 2), numbered_rows(10, 11), 4)
        arguments["cu_next_token_offset"][0], arguments["cu_batch_token_offset"][0] = 2, 3
        self.assertEqual(self.check(arguments)["draft_logits"][:, 0].tolist(), [-1, 1, -1, 2])

    def test_one_slot_with_many_rows(self):
        self.check(
            self.case([0, 300, 1], [0, 0, 0], draw_bits(self.rng, 301, 9), draw_bits(self.rng, 3, 9), 301)
        )

    def test_widths_must_agree(self):
        arguments = self.example(3, 8)
        for name in ("draft_logits", "logits", "first_token_logits"):
            self.assert_refused(arguments, name, arguments[name][:, :7], "V = ")


class TestSpeculateInsertFirstToken(OpCase, PlaceCase):
    op = staticmethod(ops.speculate_insert_first_token)

    @staticmethod
    def reference(
        token_ids,
        accept_tokens,
        next_tokens,
        cu_next_token_offset,
        cu_batch_token_offset,
        seq_lens_this_time,
        seq_lens_encoder,
    ):
        for slot, length in enumerate(seq_lens_this_time):
            slot_tokens = next_tokens[cu_next_token_offset[slot] :]
            run = [accept_tokens[slot, 0], slot_tokens[0]] if seq_lens_encoder[slot] else slot_tokens[:length]
            room = token_ids[cu_batch_token_offset[slot] : cu_batch_token_offset[slot + 1]]
            room[: len(run)] = run[: len(room)]

    def case(self, this_time, encoder, rows):
        written = np.add(rows, np.array(encoder[: len(rows)]) != 0)
        return {
            "token_ids": np.full(written.sum() + 1, -9),
            "accept_tokens": self.rng.integers(0, 2**40, (len(rows) + 1, 3)),
            "next_tokens": self.rng.integers(0, 2**40, sum(rows)),
            "cu_next_token_offset": offsets(rows),
            "cu_batch_token_offset": offsets(written),
            "seq_lens_this_time": i32(this_time),
            "seq_lens_encoder": i32(encoder),
        }

    def example(self, batch):
        return self.case(*draw_slots(self.rng, batch))

    def test_worked_example(self):
        arguments = self.case([2, 9, 0, 1], [0, 9, 0, 0], [2, 1, 0, 1])
        arguments["next_tokens"], arguments["accept_tokens"][1, 0] = i64([20, 21, 22, 23]), 7
        self.assertEqual(self.check(arguments)["token_ids"].tolist(), [20, 21, 7, 22, 23, -9])

    def test_long_runs(self):
        self.check(self.case([5000, 7, 1, 3001], [0, 7, 0, 0], [5000, 1, 1, 3001]))

    def test_bad_length_leaves_other_slots_whole(self):
        arguments = self.case([2, 2, 2], [0, 0, 0], [2, 2, 2])
        arguments["seq_lens_this_time"][0] = 2**31 - 1
        arguments["cu_next_token_offset"][0] = 1
        assert_same_bits(self.check(arguments)["token_ids"][2:6], arguments["next_tokens"][2:])


class TestSpeculateGetTargetLogits(OpCase, PlaceCase):
    op = staticmethod(ops.speculate_get_target_logits)

    @staticmethod
    def reference(
        target_logits,
        logits,
        cu_batch_token_offset,
        ori_cu_batch_token_offset,
        seq_lens_this_time,
        seq_lens_encoder,
        accept_num,
    ):
        for slot in range(len(seq_lens_this_time)):
            count = min(accept_num[slot], 1) if seq_lens_encoder[slot] > 0 else accept_num[slot]
            room = target_logits[cu_batch_token_offset[slot] : cu_batch_token_offset[slot + 1]]
            rows = logits[ori_cu_batch_token_offset[slot] :][: min(count, len(room))]
            room[: len(rows)] = rows

    def case(self, this_time, encoder, rows, accepted, logits):
        return {
            "target_logits": np.full((sum(accepted) + 1, logits.shape[1]), -1, np.float32),
            "logits": logits,
            "cu_batch_token_offset": offsets(accepted),
            "ori_cu_batch_token_offset": offsets(rows),
            "seq_lens_this_time": i32(this_time),
            "seq_lens_encoder": i32(encoder),
            "accept_num": i32([*accepted, 4]),
        }

    def example(self, batch, vocab=None):
        vocab = self.rng.choice([5, 8, 130]) if vocab is None else vocab
        this_time, encoder, rows = draw_slots(self.rng, batch)
        accepted = self.rng.integers(0, rows + 1)
        return self.case(this_time, encoder, rows, accepted, draw_bits(self.rng, rows.sum(), vocab))

    def test_worked_example(self):
        outcome = self.check(self.case([6, 3, 2], [6, 0, 0], [1, 3, 2], [1, 2, 1], numbered_rows(*range(6))))
        self.assertEqual(outcome["target_logits"][:, 0].tolist(), [0, 1, 2, 4, -1])

    def test_prefill_without_an_accepted_token_writes_nothing(self):
        outcome = self.check(self.case([6, 2, 6], [6, 0, 6], [1, 2, 1], [0, 1, 0], numbered_rows(*range(4))))
        self.assertEqual(outcome["target_logits"][:, 0].tolist(), [1, -1])

    def test_bad_count_leaves_other_slots_whole(self):
        arguments = self.case([3, 3], [0, 0], [3, 3], [1, 2], numbered_rows(*range(6)))
        arguments["accept_num"][0] = 2**31 - 1
        self.assertEqual(self.check(arguments)["target_logits"][:, 0].tolist(), [0, 3, 4, -1])

    def test_vocabulary_sizes(self):
        for vocab in VOCABULARIES:
            with self.subTest(vocab=vocab):
                self.check(self.example(7, vocab))


class TestGetAcceptTokensAndLogits(OpCase, PlaceCase):
    op = staticmethod(ops.speculate_get_accept_tokens_and_logits)

    @staticmethod
    def reference(
        token_ids,
        target_logits,
        logits,
        cu_batch_token_offset,
        cu_seqlens_q_output,
        seq_lens_this_time,
        accept_num,
        accept_tokens,
        **_,
    ):
        counts = accept_num[: len(seq_lens_this_time)]
        cu_batch_token_offset[: len(counts) + 1] = offsets(counts)
        places = [(slot, j) for slot, count in enumerate(counts) for j in range(count)]
        for row, (slot, j) in enumerate(places):
            token_ids[row], target_logits[row] = accept_tokens[slot, j], logits[cu_seqlens_q_output[slot] + j]

    def case(self, rows, counts, vocab):
        return {
            "token_ids": np.full(sum(rows) + 1, -5),
            "target_logits": np.zeros((sum(counts) + 1, vocab), np.float32),
            "logits": self.rng.standard_normal((sum(rows), vocab), np.float32),
            "cu_batch_token_offset": i32(np.full(len(rows) + 2, 77)),
            "cu_seqlens_q_output": offsets(rows),
            "seq_lens_this_time": i32(rows),
            "seq_lens_encoder": i32([0] * len(rows)),
            "accept_num": i32([*counts, 3]),
            "accept_tokens": self.rng.integers(99, size=(len(rows) + 1, 4)),
        }

    def example(self, batch):
        rows = self.rng.integers(5, size=batch)
        return self.case(rows, self.rng.integers(rows + 1), int(self.rng.choice([3, 8, 101])))

    def test_worked_example(self):
        outcome = self.check(self.case([2, 2, 2], [1, 2, 1], 151_936))
        np.testing.assert_array_equal(outcome["target_logits"][:4], outcome["logits"][[0, 2, 3, 4]])
