import contextlib
import os
import subprocess
import sys
import uuid
from pathlib import Path

import numpy as np

import fastdeploy_ops as ops
from fastdeploy_ops._host_ops.named_files import SERVER_VARIABLE
from unittests.support.places import BFLOAT16, PlaceCase, assert_same_bits, f32, i32, to_numpy
from unittests.support.processes import ProcessCase

# It attaches two caches, adds 1 to each, shares a third, and reports what the test then writes there.
PEER = """
import sys
import numpy as np
import paddle
import fastdeploy_ops as ops

paddle.set_device(sys.argv[1])
for name in ("first", "second"):
    cache = ops.share_external_data(paddle.empty([], "int32"), name, [3, 5])
    ops.custom_numpy_to_tensor(cache.numpy() + 1, cache)
    ops.unset_data_ipc(cache, name, True, False)
created = ops.set_data_ipc(paddle.to_tensor(np.array([7, 8], np.int32)), "third")
print("ready", flush=True)
input()
print(created.numpy().tolist(), flush=True)
input()
"""


class TestSharedTensors(ProcessCase, PlaceCase):
    cards = ()

    def setUp(self):
        super().setUp()
        self.server = uuid.uuid4().hex
        self.set_environment(**{SERVER_VARIABLE: self.server})

    def attach(self, name, shape, dtype="int32"):
        return ops.share_external_data(self.tensor(np.zeros((), dtype)), name, shape)

    def assert_unknown(self, name):
        with self.assertRaisesRegex(ValueError, f"share_external_data: argument 'shm_name'.*got '{name}'"):
            self.attach(name, [1])

    def open_files(self):
        found = []
        for path in Path("/proc/self/fd").iterdir():
            with contextlib.suppress(FileNotFoundError):
                found += [path] * (self.server in os.readlink(path))
        return found

    def test_two_processes_see_each_others_writes_and_a_kill_leaves_nothing(self):
        contents = self.rng.integers(0, 99, (3, 3, 5), np.int32)
        whole = self.tensor(contents)
        # On a GPU, neither starts where its allocation does.
        caches = ops.set_data_ipc(whole[1], "first"), ops.set_data_ipc(whole[2], "second")
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        command = sys.executable, self.write("peer.py", PEER), self.device()
        with subprocess.Popen(command, env=self.environment(), **pipes) as peer:
            try:
                self.assertIn("ready\n", iter(peer.stdout.readline, ""))
                assert_same_bits(np.stack([*map(to_numpy, caches)]), contents[1:] + 1)
                assert_same_bits(to_numpy(whole)[0], contents[0])
                third = self.attach("third", [2])
                self.assertEqual(third.numpy().tolist(), [7, 8])
                self.assertEqual(ops.custom_numpy_to_tensor(i32([9]), third).numpy().tolist(), [9, 8])
                print(file=peer.stdin, flush=True)
                self.assertEqual(peer.stdout.readline(), "[9, 8]\n")
                ops.unset_data_ipc(third, "third", True, False)
            finally:
                peer.kill()
        self.assert_unknown("third")
        self.assertFalse([name for name in os.listdir("/dev/shm") if self.server in name])

    def test_any_dtype_and_any_shape_that_fits(self):
        for dtype in ("uint8", "int8", "float16", BFLOAT16, "float32"):
            contents = self.rng.integers(0, 99, self.rng.integers(1, 20, 4)).astype(dtype)
            cache = self.tensor(contents)
            self.assertIs(ops.set_data_ipc(cache, "cache"), cache)
            assert_same_bits(to_numpy(self.attach("cache", contents.shape, dtype)), contents)
            start = self.attach("cache", [contents[0].size], dtype)
            contents[0] = 100
            ops.custom_numpy_to_tensor(contents[0], start)
            assert_same_bits(to_numpy(cache), contents)

    def test_blocks_of_the_same_bytes_may_have_another_dtype(self):
        contents = f32(self.rng.standard_normal((3, 2, 4)))
        cache = ops.set_data_ipc(self.tensor(contents), "cache")
        assert_same_bits(to_numpy(self.attach("cache", [3, 2, 8], BFLOAT16)), to_numpy(cache).view(BFLOAT16))
        for shape, argument in (([3, 2, 4], "input"), ([4, 2, 8], "shape")):
            with self.assertRaisesRegex(ValueError, f"argument '{argument}'"):
                self.attach("cache", shape, BFLOAT16)

    def test_a_name_means_its_latest_tensor_in_this_server(self):
        caches = [ops.set_data_ipc(self.tensor(i32([value])), "cache") for value in (1, 2)]
        self.set_environment(**{SERVER_VARIABLE: uuid.uuid4().hex})
        self.assert_unknown("cache")
        caches.append(ops.set_data_ipc(self.tensor(i32([3])), "cache:1"))
        self.set_environment(**{SERVER_VARIABLE: self.server})
        self.assertEqual(self.attach("cache", [1]).numpy().tolist(), [2])

    def test_the_file_is_private_and_goes_with_its_tensor(self):
        cache = ops.set_data_ipc(self.tensor(i32([1, 2])), "cache")
        attached = self.attach("cache", [2])
        self.assertEqual([path.stat().st_mode & 0o777 for path in self.open_files()], [0o600])
        del cache
        self.assertEqual(self.open_files(), [])
        self.assert_unknown("cache")
        view = attached[1:]
        ops.unset_data_ipc(attached, "cache", True, False)
        self.assertEqual(view.numpy().tolist(), [2])
        del view
        self.assertNotIn(self.server, Path("/proc/self/maps").read_text())

    def test_unlinking_forgets_the_name_and_keeps_the_tensors(self):
        cache = ops.set_data_ipc(self.tensor(i32([1, 2])), "cache")
        attached = self.attach("cache", [2])
        for _ in range(2):
            self.assertIsNone(ops.unset_data_ipc(cache, "cache", True, True))
        self.assert_unknown("cache")
        self.assertEqual([cache.numpy().tolist(), attached.numpy().tolist()], [[1, 2]] * 2)

    def test_mistakes_are_named(self):
        cache = ops.set_data_ipc(self.tensor(i32([[1, 2], [3, 4]])), "cache")
        for op, arguments, message in (
            (ops.set_data_ipc, (cache[:, :1], "other"), "'tmp_input': expected a tensor without gaps"),
            (ops.set_data_ipc, (self.tensor(f32([])), "other"), "'tmp_input'"),
            (ops.set_data_ipc, (cache, ""), "'shm_name': expected 1 to 160"),
            (ops.share_external_data, (cache, "cache", [5]), "'shape': expected at most 4 entries"),
            (ops.share_external_data, (cache, "cache", [-1, -2]), "'shape': expected an integer from 1"),
            (ops.share_external_data, (self.tensor([True]), "cache", [1]), "'input': expected a dtype of 4"),
            (ops.share_external_data, (None, "cache", [1]), "'input': expected a paddle.Tensor"),
            (ops.unset_data_ipc, (cache, "cache", "yes", True), "'close_ipc': expected a bool"),
        ):
            with self.assertRaisesRegex((TypeError, ValueError), f"{op.__name__}: argument {message}"):
                op(*arguments)
        if self.on_gpu:
            with self.assertRaisesRegex(ValueError, "'input': expected a tensor on a GPU"):
                ops.share_external_data(cache.cpu(), "cache", [1])
        else:
            with self.assertRaisesRegex(ValueError, "'tmp_input': expected a tensor that is not shared yet"):
                ops.set_data_ipc(cache, "other")
        self.assertEqual(self.attach("cache", [4]).numpy().tolist(), [1, 2, 3, 4])
