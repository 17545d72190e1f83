"""Runs each test body on the CPU and, where there is one, on the GPU."""

import contextlib
import os
import sys
import unittest
from unittest import mock

import ml_dtypes
import numpy as np
import paddle

HAS_GPU = paddle.is_compiled_with_cuda() and paddle.device.cuda.device_count() > 0
BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
GUARD = 64
FLOAT_DTYPES = (np.dtype("float32"), np.dtype("float16"), BFLOAT16)


class OnHost(np.ndarray):
    """Marks an array whose tensor stays on the CPU when the others go to the GPU."""


def on_host(values, dtype):
    return np.array(values, dtype).view(OnHost)


def i32(values):
    return np.array(values, np.int32)


def i64(values):
    return np.array(values, np.int64)


def f32(values):
    return np.array(values, np.float32)


def flags(values):
    return np.array(values, bool)


def offsets(counts):
    return i32([0, *np.cumsum(counts)])


def arrays_in(arguments):
    return {name: value for name, value in arguments.items() if isinstance(value, np.ndarray)}


def to_numpy(tensor):
    array = tensor.numpy()
    return array.view(BFLOAT16) if array.dtype == np.uint16 else array


def assert_same_bits(got, expected, label=""):
    expected = np.asarray(expected)
    assert (got.dtype, got.shape) == (expected.dtype, expected.shape), (
        f"{label}: {got.dtype} {got.shape}, not {expected.dtype} {expected.shape}"
    )
    if got.tobytes() != expected.tobytes():
        bits = f"u{got.itemsize}" if got.dtype in FLOAT_DTYPES else got.dtype
        np.testing.assert_array_equal(got.view(bits), expected.view(bits), err_msg=label)


class PlaceCase(unittest.TestCase):
    """A subclass named Test* runs on the CPU, and gets a twin, Test*OnGpu, if there is a GPU.

    Tensors come from NumPy and go back to it, so no test needs one of Paddle's own GPU kernels.
    """

    on_gpu = False

    def __init_subclass__(cls):
        super().__init_subclass__()
        if HAS_GPU and cls.__name__.startswith("Test") and not cls.on_gpu:
            twin = type(f"{cls.__name__}OnGpu", (cls,), {"on_gpu": True, "__module__": cls.__module__})
            setattr(sys.modules[cls.__module__], twin.__name__, twin)

    def setUp(self):
        self.rng = np.random.default_rng(2026)
        self.addCleanup(paddle.set_device, paddle.get_device())
        paddle.set_device("gpu:0" if self.on_gpu else "cpu")

    def require_gpu(self):
        if not self.on_gpu:
            self.skipTest("needs a GPU")

    def set_environment(self, **variables):
        patch = mock.patch.dict(os.environ, variables)
        patch.start()
        self.addCleanup(patch.stop)

    @contextlib.contextmanager
    def capture(self):
        from paddle.device.cuda.graphs import CUDAGraph

        graph = CUDAGraph()
        graph.capture_begin()
        try:
            yield graph
        finally:
            graph.capture_end()
            self.addCleanup(graph.reset)

    def tensor(self, array):
        place = paddle.CUDAPlace(0) if self.on_gpu and not isinstance(array, OnHost) else paddle.CPUPlace()
        array = np.array(array, order="C")
        return paddle.to_tensor(array.view(np.uint16) if array.dtype == BFLOAT16 else array, place=place)

    def tensors(self, arguments):
        return {
            name: self.tensor(value) if isinstance(value, np.ndarray) else value
            for name, value in arguments.items()
        }

    def guarded(self, arguments, shift=0):
        """Place each tensor inside a larger buffer. Returns them and a check that the rest is unchanged."""
        tensors, buffers = dict(arguments), {}
        for name, array in arrays_in(arguments).items():
            start = GUARD + shift
            padded = np.ones_like(array, shape=start + array.size + GUARD)
            padded[start:-GUARD] = array.ravel()
            buffers[name] = self.tensor(padded)
            tensors[name] = buffers[name][start : start + array.size].reshape(array.shape)

        def assert_guards_intact():
            for name, buffer in buffers.items():
                after = to_numpy(buffer)
                self.assertTrue((after[: GUARD + shift] == 1).all() and (after[-GUARD:] == 1).all(), name)
                assert_same_bits(after[GUARD + shift : -GUARD], to_numpy(tensors[name]).ravel(), name)

        return tensors, assert_guards_intact
