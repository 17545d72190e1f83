import json
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import paddle

import fastdeploy_ops as ops
from unittests import queues
from unittests.places import PlaceCase, flags, i32, i64, on_host


class Interrupted(Exception):
    pass


class QueueCase(PlaceCase):
    key_path = "/dev/shm"

    def setUp(self):
        super().setUp()
        self.queue, self.number = self.new_queue()
        self.set_environment(INFERENCE_MSG_QUEUE_ID=str(self.number), INFERENCE_MSG_ID="")

    def new_queue(self):
        queue, number = queues.Queue.create_unused(self.key_path)
        self.addCleanup(queue.remove)
        return queue, number

    def peer(self, command, *words):
        process = subprocess.Popen(
            [sys.executable, queues.__file__, command, str(self.queue.key), *map(str, words)],
            stdout=subprocess.PIPE,
        )
        self.addCleanup(process.communicate)
        self.addCleanup(process.kill)
        return process

    def flag(self, value):
        return self.tensor(on_host([value], bool))

    def buffer(self, size):
        return self.tensor(on_host(np.full((size, 1), 77), np.int64))


def message(*words):
    return [*words, *[0] * (514 - len(words))]


class TestOutput(QueueCase):
    def save(self, tokens, has_work=True, rank=0):
        ops.save_output(self.tensor(i64(tokens).reshape(-1, 1)), self.flag(has_work), rank, False)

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
        peer = self.peer("receive", len(batches))
        for index, tokens in enumerate(batches):
            self.save(tokens, has_work=index != 1)
        expected = [
            [1, *message(1 if index != 1 else -1, len(tokens), *tokens)]
            for index, tokens in enumerate(batches)
        ]
        self.assertEqual(json.loads(peer.stdout.read()), expected)

    def test_receives_what_another_process_sends(self):
        self.peer("send", message(1, 2, 17, -1, 55), message(-3, 512, *range(512)))
        self.assertEqual(self.get(waits=True), [1, 2, 17, -1] + [77] * 510)
        self.assertEqual(self.get(waits=True), [-3, 512, *range(512)])
        self.assertEqual(self.get(), [-2, 0] + [77] * 512)

    def test_other_ranks_do_nothing(self):
        self.save([5], rank=1)
        self.assertIsNone(self.queue.receive())
        self.save([5])
        self.assertEqual(self.get(rank=1), [77] * 514)
        self.assertEqual(self.get()[:3], [1, 1, 5])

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
        self.fill_queue()
        tokens, flag = self.tensor(i64([1])), self.flag(True)
        remover = threading.Timer(1, self.queue.remove)
        remover.start()
        self.addCleanup(remover.join)
        with self.assertRaisesRegex(RuntimeError, "save_output: cannot send"):
            ops.save_output(tokens, flag, 0, False)

    def test_to_static(self):
        paddle.jit.to_static(send_and_add, full_graph=True)(self.tensor(i64([4])), self.flag(True))
        self.assertEqual(self.get()[:3], [1, 1, 4])


def send_and_add(tokens, flag):
    ops.save_output(tokens, flag, 0, False)
    return tokens + 1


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

    def test_sizes_past_the_format_are_refused(self):
        for shape, limit in (((257, 2), "256 slots"), ((2, 7), "6 columns")):
            with self.assertRaisesRegex(ValueError, f"'accept_tokens': expected at most {limit}"):
                self.sent(rows=np.zeros(shape))
        self.assertIsNone(self.queue.receive())
        with self.assertRaisesRegex(ValueError, "speculate_get_output: argument 'x': expected shape"):
            ops.speculate_get_output(self.buffer(1793), 0, False, False)
