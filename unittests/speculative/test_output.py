import json

import numpy as np

import fastdeploy_ops as ops
from unittests.step.test_output import QueueCase
from unittests.support.places import flags, i32, i64, on_host


def runs_message(status, counts, rows):
    tokens = np.zeros((256, 6), np.int64)
    tokens[: len(rows), : np.shape(rows)[1]] = rows
    return [status, len(rows), *counts, *[0] * (256 - len(counts)), *tokens.ravel().tolist()]


class TestSpeculativeOutput(QueueCase):
    key_path = "."
    ROWS = ((11, 12, 13), (21, 22, 23), (31, 32, 33))

    def arguments(self, rows=ROWS, **given):
        """The second slot has more of its prompt to come."""
        slots = np.arange(len(rows))
        arrays = {
            "accept_tokens": i64(rows),
            "accept_num": i32(slots % 3 + 1),
            "not_need_stop": on_host([True], bool),
            "seq_lens_decoder": i32(np.where(slots == 1, 4, 5)),
            "prompt_lens": 0 * slots + 5,
        }
        return self.tensors({**arrays, "rank_id": 0, "save_each_rank": False, "skip_prefill": False, **given})

    def sent(self, **given):
        self.assertIsNone(ops.speculate_save_output(*self.arguments(**given).values()))
        received = self.queue.receive()
        return received and received[1:]

    def get(self, rank=0, waits=False, each_rank=False):
        x = self.buffer(1794)
        self.assertIsNone(ops.speculate_get_output(x, rank, waits, each_rank))
        return x.numpy().ravel().tolist()

    def test_another_process_reads_what_is_sent(self):
        shapes = (3, 3), (256, 6), (1, 1), (0, 2), (100, 2)
        batches = [self.rng.integers(-1, 2**31, shape) for shape in shapes]
        peer = self.peer("receive", len(batches))
        for rows in batches:
            ops.speculate_save_output(**self.arguments(rows))
        expected = [[1, *runs_message(1, np.arange(len(rows)) % 3 + 1, rows)] for rows in batches]
        self.assertEqual(json.loads(peer.stdout.read()), expected)

    def test_receives_what_another_process_sends(self):
        words = list(range(-5, 1789))
        self.peer("send", words)
        self.assertEqual(self.get(waits=True), words)
        self.assertEqual(self.get(), [-2, 0] + [77] * 1792)

    def test_status_from_a_flag_in_either_place(self):
        self.set_environment(INFERENCE_MSG_ID="7")
        for flag in (on_host([False], bool), flags([False]), flags([True])):
            self.assertEqual(self.sent(not_need_stop=flag)[0], 7 if flag[0] else -7)

    def test_unfinished_prefills_can_be_skipped(self):
        self.assertEqual(self.sent(skip_prefill=True), runs_message(1, [1, 0, 3], self.ROWS))

    def test_other_ranks_take_part_only_on_request(self):
        self.assertIsNone(self.sent(rank_id=1))
        ops.speculate_save_output(**self.arguments(rank_id=1, save_each_rank=True))
        self.assertEqual(self.get(rank=1), [77] * 1794)
        self.assertEqual(self.get(rank=1, each_rank=True), runs_message(1, [1, 2, 3], self.ROWS))

    def test_other_forms_on_either_queue(self):
        other, number = self.new_queue()
        tensors = list(self.arguments().values())[:5]
        forms = [(tensors[:3], [], [1, 2, 3]), (tensors, [True], [1, 0, 3])]
        for marks in (on_host([0, 2, 1], np.int32), i32([0, 2, 1])):
            forms.append(([*tensors, self.tensor(marks)], [False], [1, 2, -9]))
        for given, skips, counts in forms:
            expected, x = runs_message(1, counts, self.ROWS), self.buffer(1794)
            self.set_environment(INFERENCE_MSG_QUEUE_ID=str(self.number))
            ops.speculate_save_output(*given, 0, False, *skips)
            self.assertEqual(self.queue.receive()[1:], expected)
            self.set_environment(INFERENCE_MSG_QUEUE_ID="")
            ops.speculate_save_output_dynamic(*given, 0, number, False, *skips)
            self.assertEqual(other.receive()[1:], expected)
            other.send(expected)
            ops.speculate_get_output_dynamic(x, 0, False, number, False)
            self.assertEqual(x.numpy().ravel().tolist(), expected)

    def test_a_wide_value_past_the_accepted_tokens_is_harmless(self):
        self.assertEqual(self.sent(rows=[[7, 2**32]]), self.sent(rows=[[7, 0]]))

    def test_sizes_past_the_format_are_refused(self):
        for shape, limit in (((257, 2), "256 slots"), ((2, 7), "6 columns")):
            with self.assertRaisesRegex(ValueError, f"'accept_tokens': expected at most {limit}"):
                self.sent(rows=np.zeros(shape))
        with self.assertRaisesRegex(
            ValueError, f"'accept_tokens': expected tokens that fit 32 bits.*got {2**31}"
        ):
            self.sent(rows=[[1, 2], [3, 2**31]])
        self.assertIsNone(self.queue.receive())
        with self.assertRaisesRegex(ValueError, "speculate_get_output: argument 'x': expected shape"):
            ops.speculate_get_output(self.buffer(1793), 0, False, False)
