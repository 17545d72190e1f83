import ctypes

import numpy as np
import paddle

import fastdeploy_ops as ops
from unittests.support.places import BFLOAT16, PlaceCase, assert_same_bits, gpu_only, i32, to_numpy


class TestCustomNumpyToTensor(PlaceCase):
    cards = ()

    def test_only_the_start_of_a_view_changes(self):
        for dtype in ("bool", "int32", "int64", "float32", "float16", BFLOAT16) * 5:
            expected = self.rng.integers(0, 2, (4, 40)).astype(dtype)
            row, width = self.rng.integers(4).item(), self.rng.integers(1, 41).item()
            values = self.rng.integers(0, 99, self.rng.integers(width + 1)).astype(dtype)
            whole = self.tensor(expected)
            view = whole[row : row + 1, :width]
            self.assertIs(ops.custom_numpy_to_tensor(values, view), view)
            expected[row, : len(values)] = values
            values[:] = 0
            assert_same_bits(to_numpy(whole), expected)

    def test_an_array_with_gaps_is_read_in_its_order(self):
        tensor = self.tensor(np.zeros(6, np.int32))
        ops.custom_numpy_to_tensor(i32([[1, 2, 3], [4, 5, 6]]).T, tensor)
        self.assertEqual(tensor.numpy().tolist(), [1, 4, 2, 5, 3, 6])

    def test_mistakes_are_named_and_nothing_is_written(self):
        whole = self.tensor(np.zeros((3, 4), np.int32))
        for array, tensor, message in (
            (i32([1, 2, 3]), whole[1:2, :2], "'numpy_array': expected at most 2 entries.*got 3"),
            (np.ones(2, np.int64), whole, "'numpy_array': expected int32.*got 'int64'"),
            (np.ones(2, ">i4"), whole, "'numpy_array': expected int32"),
            ([1], whole, "'numpy_array': expected a NumPy array"),
            (i32([1]), whole[:, :2], "'tensor': expected a tensor without gaps"),
            (i32([1]), None, "'tensor': expected a paddle.Tensor"),
        ):
            with self.assertRaisesRegex(
                (TypeError, ValueError), f"custom_numpy_to_tensor: argument {message}"
            ):
                ops.custom_numpy_to_tensor(array, tensor)
        self.assertFalse(whole.numpy().any())

    @gpu_only
    def test_a_capture_is_refused(self):
        tensor = self.tensor(i32([0]))
        with self.capture(), self.assertRaisesRegex(ValueError, "CUDA graph"):
            ops.custom_numpy_to_tensor(i32([1]), tensor)


class TestStopFlag(PlaceCase):
    cards = ()

    def test_a_read_is_a_copy_on_the_cpu(self):
        for place in (self.device(), paddle.CUDAPinnedPlace() if self.on_gpu else "cpu"):
            flag = paddle.to_tensor(np.array([False]), place=place)
            self.assertIsNone(ops.set_stop(flag, True))
            copy = ops.get_stop(flag)
            ops.set_stop(flag, False)
            self.assertTrue(copy.place.is_cpu_place())
            self.assertEqual([each.numpy().tolist() for each in (copy, flag)], [[True], [False]])
            self.assertIs(ops.get_stop(flag).item(), False)

    def test_mistakes_are_named(self):
        for wrong in (self.tensor(i32([1])), self.tensor(np.zeros(0, bool)), True):
            with self.assertRaisesRegex((TypeError, ValueError), "get_stop: argument 'not_need_stop'"):
                ops.get_stop(wrong)
            with self.assertRaisesRegex((TypeError, ValueError), "set_stop: argument 'not_need_stop'"):
                ops.set_stop(wrong, True)
        with self.assertRaisesRegex(TypeError, "set_stop: argument 'flag': expected a bool"):
            ops.set_stop(self.tensor([True]), "no")


class TestHostAllocation(PlaceCase):
    cards = ()

    def test_blocks_survive_a_stay_on_the_host(self):
        blocks = self.rng.integers(1, 99, (4, 2, 64), np.uint8)
        cache, address = self.tensor(blocks), ops.cuda_host_alloc(3 * blocks[0].nbytes)
        ops.swap_cache_all_layers([cache], [address], 3, [1, 3], [2, 0], 0, 0)
        self.assertEqual(ctypes.string_at(address, blocks[0].nbytes), blocks[3].tobytes())
        ops.swap_cache_all_layers([cache], [address], 3, [0], [2], 0, 1)
        ops.cuda_host_free(address)
        assert_same_bits(to_numpy(cache), blocks[[1, 1, 2, 3]])

    @gpu_only
    def test_the_memory_is_pinned(self):
        cache, flags = self.tensor(np.zeros(1, np.uint8)), ctypes.c_uint()
        write_combined = 4  # The driver may not report the flag for portable memory, which all memory is.
        address = ops.cuda_host_alloc(4096, flags=write_combined)
        status = ctypes.CDLL("libcuda.so.1").cuMemHostGetFlags(ctypes.byref(flags), ctypes.c_void_p(address))
        ops.cuda_host_free(address)
        self.assertEqual((status, flags.value & write_combined, cache.place.is_gpu_place()), (0, 4, True))

    def test_no_bytes_have_the_address_zero(self):
        self.assertEqual(ops.cuda_host_alloc(0), 0)
        self.assertIsNone(ops.cuda_host_free(0))

    def test_mistakes_are_named(self):
        address = ops.cuda_host_alloc(64)
        with self.assertRaisesRegex(ValueError, "cuda_host_free: argument 'ptr'"):
            ops.cuda_host_free(address + 1)
        ops.cuda_host_free(address)
        with self.assertRaisesRegex(ValueError, "has not been freed"):
            ops.cuda_host_free(address)
        for name, arguments in (("size", [-1]), ("size", [1.5]), ("size", [2**62]), ("flags", [1, 8])):
            with self.assertRaisesRegex((TypeError, ValueError, MemoryError), f"alloc: argument '{name}'"):
                ops.cuda_host_alloc(*arguments)
