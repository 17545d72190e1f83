"""What the tests of the output queues share."""

import contextlib
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

import fastdeploy_ops as ops
from fastdeploy_ops._upstream.manifest import RELEASES, manifest
from unittests.support import queues
from unittests.support.op_case import as_list
from unittests.support.places import OnHost, PlaceCase, on_host

UNTOUCHED = 77


def as_words(record):
    return np.frombuffer(record.tobytes(), np.int32).tolist()


class QueueCase(PlaceCase):
    """Each test starts under 2.3, with a new queue that the ops' ids lead to."""

    cards = ()
    key_path = "/dev/shm"

    def setUp(self):
        super().setUp()
        self.addCleanup(ops.set_upstream_version, ops.set_upstream_version("2.3"))
        self.use("2.3")

    def use(self, release):
        ops.set_upstream_version(release)
        self.release = release
        self.queue, self.number = self.new_queue()
        self.set_environment(INFERENCE_MSG_QUEUE_ID=str(self.number), INFERENCE_MSG_ID="")

    def releases(self, first="2.3"):
        for release in RELEASES[RELEASES.index(first) :]:
            self.use(release)
            yield release

    def new_queue(self, mode=0o600):
        queue, number = queues.Queue.create_unused(self.key_path, self.release, mode)
        self.addCleanup(queue.remove)
        return queue, number

    def call(self, op, arguments):
        """Passes what the release's op takes, in its order, and expects as many results as it gives."""
        signature = manifest(self.release)[op]
        returned = getattr(ops, op)(*map(self.tensors(arguments).get, signature.parameters))
        self.assertEqual(len(as_list(returned)), signature.results)

    def sent(self, op, arguments):
        """Returns the words of the call's message, if there is one."""
        self.call(op, arguments)
        received = self.queue.receive()
        if received:
            self.assertEqual(received[0], 1)
        return received and received[1:]

    def with_some_on_host(self, arguments):
        return {
            name: value.view(OnHost) if isinstance(value, np.ndarray) and self.rng.random() < 0.5 else value
            for name, value in arguments.items()
        }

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

    def buffer(self, size, dtype=np.int64):
        return self.tensor(on_host(np.full((size, 1), UNTOUCHED), dtype))


class LogprobCase(QueueCase):
    """It runs under the kernel's limits `msgmax` and `msgmnb`, or others that do as well."""

    def setUp(self):
        namespace = contextlib.ExitStack()
        self.addCleanup(namespace.close)
        try:
            namespace.enter_context(queues.private_queues(msgmax=self.msgmax, msgmnb=self.msgmnb))
            self.can_set_limits = True
        except OSError:
            self.can_set_limits = False
            if not self.suits(
                *(int(Path("/proc/sys/kernel", name).read_text()) for name in ("msgmax", "msgmnb"))
            ):
                self.skipTest(
                    f"needs the right to unshare IPC, or a kernel.msgmax and msgmnb like {self.msgmax}"
                )
        super().setUp()

    def logprobs(self, rows, columns):
        ids, scores = (
            self.rng.integers(0, 2**31, (rows, columns)),
            -self.rng.random((rows, columns), "float32"),
        )
        return ids, scores, self.rng.integers(1, 1000, rows)

    def received(self, op, sizes, k=20, rank=0, waits=False):
        """Returns the ids, scores and ranks that a call leaves in its buffers."""
        buffers = list(map(self.buffer, sizes, (np.int64, np.float32, np.int64)))
        self.assertEqual(list(map(id, getattr(ops, op)(*buffers, k, rank, waits))), list(map(id, buffers)))
        return [buffer.numpy().ravel() for buffer in buffers]

    def assert_all_equal(self, got, expected):
        for got_array, expected_array in zip(got, expected, strict=True):
            np.testing.assert_array_equal(got_array, expected_array, self.release)


class LongMessageCase(LogprobCase):
    msgmax = msgmnb = queues.LONGEST_MESSAGE

    def suits(self, msgmax, msgmnb):
        return min(msgmax, msgmnb) >= queues.LONGEST_MESSAGE


class FragmentCase(LogprobCase):
    """Its limits are Linux's defaults."""

    msgmax, msgmnb = 8192, 16384

    def suits(self, msgmax, msgmnb):
        return self.msgmax <= msgmax <= 65536 and msgmnb >= self.msgmnb

    @contextlib.contextmanager
    def sending(self, calls):
        """Makes the calls on another thread. If either end fails, the queue's removal wakes the other."""

        def send():
            try:
                for call in calls:
                    self.call(*call)
            except BaseException:
                self.queue.remove()
                raise

        with ThreadPoolExecutor(1) as pool:
            sender = pool.submit(send)
            try:
                yield
            finally:
                self.queue.remove()
            sender.result()
