import contextlib
import json
import os
import tempfile

import numpy as np

import fastdeploy_ops as ops
from unittests.support.places import flags, i32, i64, offsets, on_host
from unittests.support.queue_case import UNTOUCHED, FragmentCase, LongMessageCase, QueueCase, as_words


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
            "preempted_idx": i32(0 * slots),
        }
        attributes = {"rank_id": 0, "save_each_rank": False, "skip_prefill": False}
        return self.with_some_on_host(arrays) | attributes | given

    def save(self, **given):
        return self.sent("speculate_save_output", self.arguments(**given))

    def get(self, rank=0, waits=False, each_rank=False):
        x = self.buffer(1794)
        self.assertIs(ops.speculate_get_output(x, rank, waits, each_rank), x)
        return x.numpy().ravel().tolist()

    def test_another_process_reads_what_is_sent(self):
        shapes = (3, 3), (256, 6), (1, 1), (0, 2), (100, 2)
        batches = [self.rng.integers(-1, 2**31, shape) for shape in shapes]
        expected = [[1, *runs_message(1, np.arange(len(rows)) % 3 + 1, rows)] for rows in batches]
        for release in self.releases():
            peer = self.peer("receive", len(batches))
            for rows in batches:
                self.call("speculate_save_output", self.arguments(rows))
                self.assertTrue(self.queue.was_sent_to(), release)
            self.assertEqual(json.loads(peer.stdout.read()), expected, release)

    def test_receives_what_another_process_sends(self):
        words = list(range(-5, 1789))
        for release in self.releases():
            self.peer("send", words).wait()
            self.assertEqual(self.get(), words, release)
            self.assertEqual(self.get(), [-2, 0] + [77] * 1792)

    def test_status_from_a_flag_in_either_place(self):
        self.set_environment(INFERENCE_MSG_ID="7")
        for flag in (on_host([False], bool), flags([False]), flags([True])):
            self.assertEqual(self.save(not_need_stop=flag)[0], 7 if flag[0] else -7)

    def test_unfinished_prefills_can_be_skipped(self):
        for _ in self.releases():
            self.assertEqual(self.save(skip_prefill=True), runs_message(1, [1, 0, 3], self.ROWS))

    def test_preempted_slots(self):
        for _ in self.releases("2.5"):
            sent = self.save(skip_prefill=True, preempted_idx=i32([2, 1, 1]))
            self.assertEqual(sent, runs_message(1, [1, -9, -9], self.ROWS))

    def test_other_ranks_take_part_only_on_request_and_send_only_before_2_6(self):
        expected = runs_message(1, [1, 2, 3], self.ROWS)
        for release in self.releases():
            self.assertIsNone(self.save(rank_id=1))
            self.assertEqual(
                self.save(rank_id=1, save_each_rank=True), None if release == "2.6" else expected
            )
            self.queue.send(expected)
            self.assertEqual(self.get(rank=1), [77] * 1794)
            self.assertEqual(self.get(rank=1, each_rank=True), expected)

    def test_twins_with_a_queue_id(self):
        expected = runs_message(1, [1, 2, 3], self.ROWS)
        for release in self.releases():
            self.set_environment(INFERENCE_MSG_QUEUE_ID="")
            arguments = self.arguments(msg_queue_id=self.number, save_each_rank=True)
            self.assertEqual(self.sent("speculate_save_output_dynamic", arguments), expected)
            from_rank_1 = self.sent("speculate_save_output_dynamic", arguments | {"rank_id": 1})
            self.assertEqual(from_rank_1, None if release == "2.6" else expected)
            self.queue.send(expected)
            x = self.buffer(1794)
            self.call(
                "speculate_get_output_dynamic",
                arguments | {"x": x, "wait_flag": False, "get_each_rank": False},
            )
            self.assertEqual(x.numpy().ravel().tolist(), expected)

    def test_the_queue_stays_when_the_process_changes_directory(self):
        expected = self.save()
        with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as undo:
            undo.callback(os.chdir, os.getcwd())
            os.chdir(folder)
            self.assertEqual(self.save(), expected)

    def test_a_wide_value_past_the_accepted_tokens_is_harmless(self):
        self.assertEqual(self.save(rows=[[7, 2**32]]), self.save(rows=[[7, 0]]))

    def test_sizes_past_the_format_are_refused(self):
        for shape, limit in (((257, 2), "256 slots"), ((2, 7), "6 columns")):
            with self.assertRaisesRegex(ValueError, f"'accept_tokens': expected at most {limit}"):
                self.save(rows=np.zeros(shape))
        with self.assertRaisesRegex(
            ValueError, f"'accept_tokens': expected tokens that fit 32 bits.*got {2**31}"
        ):
            self.save(rows=[[1, 2], [3, 2**31]])
        self.assertIsNone(self.queue.receive())
        with self.assertRaisesRegex(ValueError, "speculate_get_output: argument 'x': expected shape"):
            ops.speculate_get_output(self.buffer(1793), 0, False, False)


SLOT = np.dtype([("ids", "i4", (6, 21)), ("scores", "f4", (6, 21)), ("ranks", "i4", 6)])
LOGPROBS = np.dtype([("header", "i4", 3), ("counts", "i4", 512), ("slots", SLOT, 512), ("padding", "i4")])
SAVE, GET = "speculate_save_output_topk", "speculate_get_output_topk"


def logprobs_message(release, given):
    counts, starts = given["token_num_per_batch"].copy(), given["cu_batch_token_offset"]
    columns = given["logprob_token_ids"].shape[1]
    if release >= "2.4":
        counts[given["seq_lens_decoder"] < given["prompt_lens"]] = 0
    record = np.zeros((), LOGPROBS)
    record["header"] = 1, given["message_flag"] + 256 * columns * (release == "2.6"), len(counts)
    for slot, count in enumerate(counts):
        entry, rows = record["slots"][slot], slice(starts[slot], starts[slot] + count)
        tokens = given["sampled_token_ids"]
        entry["ids"][:count] = 0 if release == "2.6" else -1
        entry["ids"][:count, :columns] = given["logprob_token_ids"][rows]
        entry["ids"][:count, 0] = tokens[rows] if tokens.ndim == 1 else tokens[slot, :count]
        entry["scores"][:count, :columns] = given["logprob_scores"][rows]
        entry["ranks"][:count] = given["logprob_ranks"][rows]
    if release >= "2.5":
        counts[given["preempted_idx"] == 1] = -9
    record["counts"][: len(counts)] = counts
    return record


def left_by(release, record, columns, k=20):
    """Return what a receiver's buffers hold after the message."""
    has_row = np.arange(6) < record["counts"][:, None]
    is_written = has_row[..., None] & (np.arange(21) < (columns if release == "2.6" else k + 1))
    ids, scores, ranks = (
        np.where(mask, record["slots"][name], UNTOUCHED).ravel()
        for name, mask in (("ids", is_written), ("scores", is_written), ("ranks", has_row))
    )
    counts = np.where(np.arange(512) < record["header"][2], record["counts"], UNTOUCHED)
    return np.concatenate([record["header"], counts, ids]), scores, ranks


class LogprobRuns:
    def arguments(self, slots, columns, is_packed=False):
        counts = i32(self.rng.integers(0, 7, slots))
        names = "logprob_token_ids", "logprob_scores", "logprob_ranks"
        token_shape = counts.sum() if is_packed or self.release == "2.3" else (slots, 6)
        return dict(zip(names, self.logprobs(counts.sum(), columns), strict=True)) | {
            "sampled_token_ids": self.rng.integers(0, 2**31, token_shape),
            "token_num_per_batch": counts,
            "cu_batch_token_offset": offsets(counts),
            "not_need_stop": flags([True]),
            "seq_lens_decoder": i32(self.rng.integers(4, 8, slots)),
            "prompt_lens": np.full(slots, 5),
            "preempted_idx": i32(self.rng.integers(0, 4, slots)),
            "message_flag": 4 if is_packed else 3,
            "rank_id": 0,
            "save_each_rank": False,
        }

    def get(self, **given):
        return self.received(GET, (65027, 64512, 3072), **given)


class TestSpeculativeLogprobFragments(LogprobRuns, FragmentCase):
    def test_messages_arrive_whole_and_in_order(self):
        for release in self.releases():
            steps = [self.arguments(slots, 5) for slots in (512, 0, 9)]
            with self.sending([(SAVE, arguments) for arguments in steps]):
                received = [self.get(waits=True) for _ in steps]
            for got, arguments in zip(received, steps, strict=True):
                self.assert_all_equal(got, left_by(release, logprobs_message(release, arguments), 5))


class TestSpeculativeLogprobOutput(LogprobRuns, LongMessageCase):
    def test_sent_messages(self):
        for release in self.releases():
            for shape in ((0, 3), (1, 1), (9, 4), (9, 4, True), (512, 21)):
                arguments = self.arguments(*shape)
                sent = self.sent(SAVE, self.with_some_on_host(arguments))
                np.testing.assert_array_equal(sent, as_words(logprobs_message(release, arguments)), release)

    def test_the_message_is_as_long_as_fastdeploys_padded_struct(self):
        self.assertEqual(4 * len(self.sent(SAVE, self.arguments(1, 1))), 530_448)

    def test_other_ranks_send_only_on_request_in_2_4_and_2_5(self):
        for release in self.releases():
            arguments = self.arguments(2, 2) | {"rank_id": 1}
            self.assertIsNone(self.sent(SAVE, arguments))
            self.assertEqual(
                bool(self.sent(SAVE, arguments | {"save_each_rank": True})), release in ("2.4", "2.5")
            )

    def test_received_messages(self):
        for release in self.releases():
            for slots, columns, k in ((0, 3, 20), (9, 4, 20), (9, 4, 1), (512, 21, 20)):
                record = logprobs_message(release, self.arguments(slots, columns))
                self.queue.send(as_words(record))
                expected = left_by(release, record, columns, k)
                self.assert_all_equal(self.get(k=k, rank=1), expected)
            self.assertEqual(self.get()[0][:4].tolist(), [-2, 0, 0, UNTOUCHED])

    def test_counts_may_cover_more_slots_than_the_offsets(self):
        self.use("2.6")
        given = {
            "sampled_token_ids": i64([[5, 6]]),
            "logprob_token_ids": i64([[0, 8], [0, 9]]),
            "token_num_per_batch": i32([2, 0, 0, 1]),
            "cu_batch_token_offset": i32([0, 2]),
            "seq_lens_decoder": i32([5] * 4),
            "preempted_idx": i32([0, 1, 0, 0]),
        }
        _, scores, ranks = self.logprobs(2, 2)
        self.call(SAVE, self.arguments(4, 2) | given | {"logprob_scores": scores, "logprob_ranks": ranks})
        tokens = self.get()[0]
        self.assertEqual(tokens[:7].tolist(), [1, 515, 4, 2, -9, 0, 1])
        rows = tokens[515:].reshape(512, 6, 21)
        self.assertEqual((rows[0, :2, :2].tolist(), rows[3, 0, :2].tolist()), ([[5, 8], [6, 9]], [-1, -1]))

    def test_sizes_past_the_format_are_refused(self):
        too_many = self.arguments(1, 2) | {"token_num_per_batch": i32([7])}
        cases = (
            (self.arguments(513, 1), "512 slots"),
            (self.arguments(3, 22), "21 columns"),
            (too_many, "6 tokens"),
        )
        for arguments, limit in cases:
            with self.assertRaisesRegex(ValueError, f"{SAVE}: argument '.*': expected at most {limit}"):
                self.call(SAVE, arguments)
        self.assertIsNone(self.queue.receive())

    def test_malformed_messages_raise_and_do_not_block_the_queue(self):
        self.use("2.6")
        for start in ([1, 3, 513], [1, 3, -1], [1, 22 << 8, 1], [1, 3, 1, 7]):
            self.queue.send(start + [0] * (LOGPROBS.itemsize // 4 - len(start)))
            with self.assertRaisesRegex(RuntimeError, f"{GET}: expected a message with 0 to"):
                self.get()
        self.assertEqual(self.get()[0][0], -2)
