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
from unittests.support import queues
from unittests.support.places import PlaceCase, i64, needs_to_static, on_host


class Interrupted(Exception):
    pass


class QueueCase(PlaceCase):
    cards = ()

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


def send_and_add(tokens, flag):
    ops.save_output(tokens, flag, 0, False)
    return tokens + 1
