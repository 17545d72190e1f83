import json
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import paddle

import fastdeploy_ops as ops
from unittests.support import queues
from unittests.support.places import f32, i32, i64, needs_to_static, on_host
from unittests.support.queue_case import UNTOUCHED, FragmentCase, LongMessageCase, QueueCase, as_words


class Interrupted(Exception):
    pass


def message(*words):
    return [*words, *[0] * (514 - len(words))]


class TestOutput(QueueCase):
    def arguments(self, tokens, has_work=True, rank=0):
        return {
            "x": i64(tokens).reshape(-1, 1),
            "not_need_stop": on_host([has_work], bool),
            "preempted_idx": on_host(np.zeros((600, 1)), np.int32),
            "rank_id": rank,
            "save_each_rank": True,
        }

    def save(self, tokens, has_work=True, rank=0):
        self.call("save_output", self.arguments(tokens, has_work, rank))

    def get(self, waits=False, rank=0):
        x = self.buffer(514)
        self.assertIs(ops.get_output(x, rank, waits), x)
        return x.numpy().ravel().tolist()

    def interrupt_soon(self, handler):
        self.addCleanup(signal.signal, signal.SIGUSR1, signal.signal(signal.SIGUSR1, handler))
        done, main = threading.Event(), threading.get_ident()

        def keep_signalling():
            while not done.wait(0.2):
                signal.pthread_kill(main, signal.SIGUSR1)

        thread = threading.Thread(target=keep_signalling)
        thread.start()
        self.addCleanup(thread.join)
        self.addCleanup(done.set)

    def raise_once(self, *_):
        signal.signal(signal.SIGUSR1, signal.SIG_IGN)
        raise Interrupted

    def fill_queue(self):
        while self.queue.send(message(1, 0), queues.IPC_NOWAIT):
            pass

    def test_another_process_reads_what_is_sent(self):
        # More messages than the queue holds, so some sends wait.
        batches = [[17, -1], [], list(range(512)), *([step] for step in range(20))]
        expected = [
            [1, *message(1 if index != 1 else -1, len(tokens), *tokens)]
            for index, tokens in enumerate(batches)
        ]
        for release in self.releases():
            peer = self.peer("receive", len(batches))
            for index, tokens in enumerate(batches):
                self.save(tokens, has_work=index != 1)
                # A send to another queue would otherwise fill it, and wait.
                self.assertTrue(self.queue.was_sent_to(), release)
            self.assertEqual(json.loads(peer.stdout.read()), expected, release)

    def test_receives_what_another_process_sends(self):
        for release in self.releases():
            self.peer("send", message(1, 2, 17, -1, 55), message(-3, 512, *range(512))).wait()
            self.assertEqual(self.get(), [1, 2, 17, -1] + [77] * 510, release)
            self.assertEqual(self.get(waits=True), [-3, 512, *range(512)])
            self.assertEqual(self.get(), [-2, 0] + [77] * 512)

    def test_other_ranks_do_nothing(self):
        for _ in self.releases():
            self.save([5], rank=1)
            self.assertIsNone(self.queue.receive())
            self.save([5])
            self.assertEqual(self.get(rank=1), [77] * 514)
            self.assertEqual(self.get()[:3], [1, 1, 5])

    def test_preempted_slots(self):
        for _ in self.releases("2.5"):
            for marks in (on_host([0, 1, 2, 1], np.int32), i32([0, 1, 2, 1])):
                sent = self.sent("save_output", self.arguments([5, 6, 7]) | {"preempted_idx": marks})
                self.assertEqual(sent, message(1, 3, 5, -9, 7))

    def test_twins_with_a_queue_id_or_for_any_rank(self):
        for release in self.releases():
            receivers = ("get_output_ep", 1), ("get_output_dynamic", 0), ("get_output_ep_dynamic", 1)
            for op, rank in receivers:
                x, given = self.buffer(514), {"msg_queue_id": self.number}
                self.queue.send(message(1, 1, 5))
                self.call(op, given | {"x": x, "rank_id": rank, "wait_flag": False})
                self.assertEqual(x.numpy()[:4, 0].tolist(), [1, 1, 5, 77], (release, op))
                self.set_environment(INFERENCE_MSG_QUEUE_ID="")
            self.assertEqual(self.sent("save_output_dynamic", self.arguments([4]) | given), message(1, 1, 4))

    def test_only_its_user_can_read_a_queue(self):
        for _ in self.releases():
            for open_queue in (lambda: self.save([1]), self.get):
                self.queue.remove()
                open_queue()
                self.queue = queues.Queue(self.queue.key)
                self.addCleanup(self.queue.remove)
                self.assertEqual(self.queue.mode(), 0o600)

    def test_a_queue_that_everyone_could_read_is_closed_to_others(self):
        for before, after in ((0o666, 0o600), (0o660, 0o660)):
            queue, number = self.new_queue(before)
            self.set_environment(INFERENCE_MSG_QUEUE_ID=str(number))
            self.save([1])
            self.assertEqual((queue.mode(), queue.receive()[1:]), (after, message(1, 1, 1)))

    def test_ids_are_read_on_every_call(self):
        other, number = self.new_queue()
        self.set_environment(INFERENCE_MSG_ID="7")
        ops.save_output_dynamic(self.tensor(i64([1])), self.flag(False), 0, number, False)
        self.assertEqual(self.queue.receive()[1:4], [-7, 1, 1])
        self.set_environment(INFERENCE_MSG_QUEUE_ID="", INFERENCE_MSG_ID="3")
        for queue_id in (number, number + 256):
            ops.save_output_dynamic(self.tensor(i64([2])), self.flag(True), 0, queue_id, False)
        self.assertEqual(other.receive()[1:4], [3, 1, 2])
        self.assertEqual(ops.get_output_dynamic(self.buffer(514), 0, False, number).numpy()[2, 0], 2)

    def test_bad_ids_and_sizes_send_nothing(self):
        with self.assertRaisesRegex(
            ValueError, "save_output: argument 'x': expected at most 512 slots.*got 513"
        ):
            self.save([0] * 513)
        for token in (2**31, -(2**31) - 1, 2**32 + 5):
            with self.assertRaisesRegex(ValueError, f"'x': expected tokens that fit 32 bits.*got {token}"):
                self.save([1, token])
        for value in ("2", "0", "-1", "one"):
            self.set_environment(INFERENCE_MSG_ID=value)
            with self.assertRaisesRegex(ValueError, f"INFERENCE_MSG_ID: expected .*got '{value}'"):
                self.save([1])
        self.assertIsNone(self.queue.receive())

    def test_bad_buffer_keeps_the_message(self):
        self.save([5])
        with self.assertRaisesRegex(ValueError, "get_output: argument 'x': expected shape"):
            ops.get_output(self.buffer(2), 0, False)
        if self.on_gpu:
            with self.assertRaisesRegex(ValueError, "'x': expected place cpu"):
                ops.get_output(self.tensor(i64([0] * 514)), 0, False)
        self.assertEqual(self.get()[:3], [1, 1, 5])

    def test_malformed_messages_raise_and_do_not_block_the_queue(self):
        for words in (message(1, 513), message(1, -1), [1, 1, 5], [0] * 1794):
            self.queue.send(words)
            with self.assertRaisesRegex(RuntimeError, "get_output: expected a message"):
                self.get()
        self.assertEqual(self.get()[:2], [-2, 0])

    def test_other_threads_run_during_a_wait(self):
        with ThreadPoolExecutor(2) as pool:
            waits = [pool.submit(self.get, waits=True) for _ in range(2)]
            time.sleep(0.1)
            self.save([8])
            self.save([9])
            self.assertEqual({wait.result()[2] for wait in waits}, {8, 9})

    def test_a_signal_interrupts_a_receive(self):
        self.interrupt_soon(self.raise_once)
        with self.assertRaises(Interrupted):
            self.get(waits=True)

    def test_a_handled_signal_gives_no_message(self):
        self.interrupt_soon(lambda *_: None)
        self.assertEqual(self.get(waits=True)[:2], [-2, 0])

    def test_a_signal_interrupts_a_send(self):
        self.fill_queue()
        self.interrupt_soon(self.raise_once)
        with self.assertRaises(Interrupted):
            self.save([1])

    def test_a_failed_send_raises(self):
        self.save([1])  # The first call may build the library, which would outlast the timer.
        self.fill_queue()
        tokens, flag = self.tensor(i64([1])), self.flag(True)
        remover = threading.Timer(1, self.queue.remove)
        remover.start()
        self.addCleanup(remover.join)
        with self.assertRaisesRegex(RuntimeError, "save_output: cannot send"):
            ops.save_output(tokens, flag, 0, False)

    @needs_to_static
    def test_to_static(self):
        paddle.jit.to_static(send_and_add, full_graph=True)(self.tensor(i64([4])), self.flag(True))
        self.assertEqual(self.get()[:3], [1, 1, 4])


LOGPROBS = np.dtype(
    [("header", "i4", 2), ("ids", "i4", 512 * 21), ("scores", "f4", 512 * 21), ("ranks", "i4", 512)]
)
BUFFER_SIZES = 10754, 10752, 512


def logprobs_message(release, x, topk_ids, logprob_scores, ranks, preempted_idx, **_):
    slots, columns = topk_ids.shape
    stride = columns if release == "2.6" else 21
    ids, scores = np.full((slots, stride), -1), np.zeros((slots, stride))
    ids[:, :columns], scores[:, :columns] = topk_ids, logprob_scores
    ids[:, 0] = x
    if release >= "2.5":
        ids[preempted_idx == 1] = -9
    record = np.zeros((), LOGPROBS)
    record["header"] = 1, slots + 65536 * columns * (release == "2.6")
    record["ids"][: ids.size], record["scores"][: ids.size] = ids.ravel(), scores.ravel()
    record["ranks"][:slots] = ranks
    return record


def left_by(release, record, slots, columns, k=20):
    """Return what a receiver's buffers hold after the message."""
    places = np.arange(512 * 21)
    is_written = places < slots * columns if release == "2.6" else (places < slots * 21) & (places % 21 <= k)
    ids, scores = (np.where(is_written, record[name], UNTOUCHED) for name in ("ids", "scores"))
    return [*record["header"], *ids], scores, np.where(np.arange(512) < slots, record["ranks"], UNTOUCHED)


class Logprobs:
    def arguments(self, slots, columns):
        return dict(
            zip(("topk_ids", "logprob_scores", "ranks"), self.logprobs(slots, columns), strict=True)
        ) | {
            "x": self.rng.integers(-1, 2**31, slots),
            "not_need_stop": np.array([True]),
            "preempted_idx": i32(self.rng.integers(0, 3, slots)),
            "rank_id": 0,
        }

    def get(self, **given):
        return self.received("get_output_topk", BUFFER_SIZES, **given)


class TestLogprobOutput(Logprobs, LongMessageCase):
    def test_sent_messages(self):
        for release in self.releases():
            for slots, columns in ((0, 3), (1, 1), (7, 4), (512, 21)):
                arguments = self.arguments(slots, columns)
                sent = self.sent("save_output_topk", self.with_some_on_host(arguments))
                np.testing.assert_array_equal(sent, as_words(logprobs_message(release, **arguments)), release)
            self.assertIsNone(self.sent("save_output_topk", arguments | {"rank_id": 1}))

    def test_received_messages(self):
        for release in self.releases():
            for slots, columns, k in ((0, 3, 20), (7, 4, 20), (7, 4, 1), (512, 21, 20)):
                record = logprobs_message(release, **self.arguments(slots, columns))
                self.queue.send(as_words(record))
                self.assert_all_equal(self.get(k=k, rank=1), left_by(release, record, slots, columns, k))
            self.assertEqual(self.get()[0][:3].tolist(), [-2, 0, UNTOUCHED])

    def test_rows_of_2_6_are_as_long_as_the_callers(self):
        self.use("2.6")
        logprobs = {"topk_ids": i64([[0, 6], [0, 8]]), "logprob_scores": f32([[-1, -2], [-3, -4]])}
        given = {"x": i64([5, 7]), "ranks": i64([2, 1]), "preempted_idx": i32([0, 1])}
        self.call("save_output_topk", self.arguments(2, 2) | logprobs | given)
        expected = [1, 131074, 5, 6, -9, -9, 77], [-1, -2, -3, -4, 77, 77, 77], [2, 1, 77, 77, 77, 77, 77]
        self.assert_all_equal([array[:7] for array in self.get()], expected)

    def test_a_step_that_only_reports_a_preemption_has_fewer_rows_than_slots(self):
        self.use("2.6")
        given = {"x": i64([-9, -1, -1]), "preempted_idx": i32([1, 0, 0])}
        sent = self.sent("save_output_topk", self.arguments(1, 1) | given)
        self.assertEqual(sent[:6], [1, 65539, -9, -1, -1, 0])

    def test_a_step_without_logprobs_gives_each_slot_its_token(self):
        for release in self.releases():
            self.queue.send(message(1, 2, 5, 6))
            rows = [2 + 65536, 5, 6] if release == "2.6" else [2, 5, *[-1] * 20, 6, *[-1] * 20]
            ids, scores, ranks = self.get()
            self.assertEqual(ids[: len(rows) + 2].tolist(), [1, *rows, UNTOUCHED])
            self.assertFalse(scores[: len(rows) - 1].any() or ranks[:2].any())

    def test_sizes_past_the_format_are_refused(self):
        for shape, limit in (
            ((513, 1), "at most 512 slots"),
            ((1, 22), "at most 21"),
            ((1, 0), "at least 1"),
        ):
            with self.assertRaisesRegex(ValueError, f"save_output_topk: argument '.*': expected {limit}"):
                self.call("save_output_topk", self.arguments(*shape))
        self.assertIsNone(self.queue.receive())

    def test_malformed_messages_raise_and_do_not_block_the_queue(self):
        for release, header in (("2.3", 513), ("2.3", -1), ("2.6", 513), ("2.6", -1), ("2.6", 22 << 16)):
            self.use(release)
            self.queue.send([1, header, *[0] * (LOGPROBS.itemsize // 4 - 2)])
            with self.assertRaisesRegex(RuntimeError, "get_output_topk: expected a message with 0 to"):
                self.get()
            self.assertEqual(self.get()[0][0], -2)

    def test_a_message_goes_whole_exactly_if_it_fits_the_kernels_limits(self):
        if not self.can_set_limits:
            self.skipTest("needs the right to unshare IPC")
        arguments, enough = self.arguments(2, 2), LOGPROBS.itemsize
        queues.set_limits(msgmnb=16384)
        self.use("2.3")
        for longest, capacity in ((8192, 16384), (enough, enough - 1), (enough - 1, enough)):
            queues.set_limits(msgmax=longest, msgmnb=capacity)
            self.assertEqual(self.sent("save_output_topk", arguments)[:3], [-2, 0, 0])
        queues.set_limits(msgmnb=16384)
        self.use("2.3")
        # The queue still has the capacity that it was created with.
        queues.set_limits(msgmax=enough, msgmnb=enough)
        self.assertEqual(
            self.sent("save_output_topk", arguments), as_words(logprobs_message("2.3", **arguments))
        )
        queues.set_limits(msgmax=16)
        with self.assertRaisesRegex(RuntimeError, "no message fits kernel.msgmax = 16 and kernel.msgmnb"):
            self.call("save_output_topk", arguments)


class TestLogprobFragments(Logprobs, FragmentCase):
    def expected(self, arguments):
        return left_by(
            self.release, logprobs_message(self.release, **arguments), *arguments["topk_ids"].shape
        )

    def fragments(self, arguments):
        self.call("save_output_topk", arguments)
        return [message[1:] for message in iter(self.queue.receive, None)]

    def test_messages_arrive_whole_and_in_order(self):
        for _ in self.releases():
            steps = [self.arguments(*shape) for shape in ((512, 21), (0, 3), (7, 4), (200, 2))]
            with self.sending([("save_output_topk", arguments) for arguments in steps]):
                received = [self.get(waits=True) for _ in steps]
            for got, arguments in zip(received, steps, strict=True):
                self.assert_all_equal(got, self.expected(arguments))

    def test_a_step_without_logprobs_keeps_its_place(self):
        steps = self.arguments(2, 2), self.arguments(3, 2)
        self.call("save_output_topk", steps[0])
        self.queue.send(message(1, 1, 5))
        self.call("save_output_topk", steps[1])
        self.assertEqual([self.get()[0][1] for _ in range(4)], [2, 1, 3, 0])

    def test_fastdeploys_receivers_would_pass_over_them(self):
        fragments = self.fragments(self.arguments(40, 21))
        self.assertGreater(len(fragments), 1)
        for fragment in fragments:
            self.assertEqual(fragment[:3], [-2, 0, 0])
            self.assertLessEqual(len(fragment), 514)

    def test_receives_that_do_not_wait_keep_what_has_come(self):
        arguments = self.arguments(40, 21)
        for fragment in self.fragments(arguments):
            self.assertEqual(self.get()[0][:3].tolist(), [-2, 0, UNTOUCHED])
            self.queue.send(fragment)
        self.assert_all_equal(self.get(), self.expected(arguments))

    def test_two_senders_at_once_and_one_that_died_midway(self):
        steps = [self.arguments(20, 21) for _ in range(3)]
        dead, first, second = map(self.fragments, steps)
        for fragment in (dead[0], first[0], second[0], *first[1:], *second[1:]):
            self.queue.send(fragment)
        for arguments in steps[1:]:
            self.assert_all_equal(self.get(), self.expected(arguments))
        self.assertEqual(self.get()[0][0], -2)

    def test_malformed_fragments_raise_and_do_not_block_the_queue(self):
        runs = [0], [0, 2, 1], [0, -1], [-1, 1, 1], [513, 2, 1, 1]
        for rest in ([-1], [2**30], [515], *([514, *run] for run in runs)):
            self.queue.send([-2, 0, 0, 1, 1, 1, *rest])
            with self.assertRaisesRegex(RuntimeError, "get_output_topk: expected a message"):
                self.get()
        self.queue.send([-2, 0, 0, 1, 1, 1, 514, 0, 2, 1, 1, 2, 1, 5])
        self.assertEqual(self.get()[0][:3].tolist(), [1, 1, 5])


def send_and_add(tokens, flag):
    ops.save_output(tokens, flag, 0, False)
    return tokens + 1
