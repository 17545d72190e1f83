"""Runs each test body on the CPU and, where there is one, on the GPU."""

import contextlib
import functools
import os
import subprocess
import sys
import unittest
from unittest import mock

import ml_dtypes
import numpy as np
import paddle

from fastdeploy_ops._library import library
from fastdeploy_ops._upstream.calls import as_float8
from unittests.support.processes import ROOT

HAS_GPU = paddle.is_compiled_with_cuda() and paddle.device.cuda.device_count() > 0
BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
GUARD = 64
FLOAT8 = np.dtype(ml_dtypes.float8_e4m3fn)
FLOAT_DTYPES = (np.dtype("float32"), np.dtype("float16"), BFLOAT16)

# Multiprocessors, shared memory for a block and for a multiprocessor, and whether there are clusters.
# The cards are an A100, an RTX 3090 and an RTX 5090.
CARDS = {
    "Sm80": (108, 163 << 10, 164 << 10, False),
    "Sm86": (82, 99 << 10, 100 << 10, False),
    "Sm120": (170, 99 << 10, 100 << 10, True),
}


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
    """Paddle 2 has no fp8 dtype, so there such codes come as uint8."""
    array = tensor.numpy()
    if tensor.dtype == getattr(paddle, "float8_e4m3fn", None):
        return array.view(FLOAT8)
    return array.view(BFLOAT16) if array.dtype == np.uint16 else array


def assert_same_bits(got, expected, label=""):
    expected = np.asarray(expected)
    got = got.view(FLOAT8) if (got.dtype, expected.dtype) == (np.uint8, FLOAT8) else got
    assert (got.dtype, got.shape) == (expected.dtype, expected.shape), (
        f"{label}: {got.dtype} {got.shape}, not {expected.dtype} {expected.shape}"
    )
    if got.tobytes() != expected.tobytes():
        bits = f"u{got.itemsize}" if got.dtype in (*FLOAT_DTYPES, FLOAT8) else got.dtype
        np.testing.assert_array_equal(got.view(bits), expected.view(bits), err_msg=label)


def only_if(applies):
    """Leave a test out of the classes for which `applies(cls)` is false. Unlike a skip, that is silent."""

    def mark(test):
        test.applies = applies
        return test

    return mark


cpu_only = only_if(lambda cls: not cls.on_gpu)
gpu_only = only_if(lambda cls: cls.on_gpu)
# For tests of what no launch plan affects, such as argument checks.
real_device_only = only_if(lambda cls: not cls.card)
real_gpu_only = only_if(lambda cls: cls.on_gpu and not cls.card)
needs_to_static = only_if(lambda cls: not cls.card and runs_to_static(cls.device()))
_LEFT_OUT = "left out"


@functools.cache
def runs_to_static(device):
    """A Paddle that lacks code for the GPU can crash in `to_static`, so another process tries it first."""
    if not HAS_GPU:
        return True
    program = ROOT / "unittests/support/try_to_static.py"
    return subprocess.run([sys.executable, program, device], capture_output=True).returncode == 0


class PlaceCase(unittest.TestCase):
    """A subclass named Test* runs on the CPU. If there is a GPU, it gets the twin Test*OnGpu, and one such as
    Test*OnGpuAsSm80 for each of `cards`, whose launches are planned and checked by that card's traits.

    Tensors come from NumPy and go back to it, so no test needs one of Paddle's own GPU kernels.
    """

    on_gpu = False
    card = None
    has_gpu_twins = True
    cards = tuple(CARDS)

    def __init_subclass__(cls):
        super().__init_subclass__()
        if not cls.__name__.startswith("Test"):
            return
        cls.leave_out_tests()
        if HAS_GPU and cls.has_gpu_twins and not cls.on_gpu:
            for card in (None, *cls.cards):
                name = f"{cls.__name__}OnGpu" + (f"As{card}" if card else "")
                twin = type(name, (cls,), {"on_gpu": True, "card": card, "__module__": cls.__module__})
                setattr(sys.modules[cls.__module__], name, twin)

    @classmethod
    def leave_out_tests(cls):
        # What a class defines is kept aside, since its twins may need a test that it leaves out.
        cls.own_tests = {name: test for name, test in vars(cls).items() if name.startswith("test_")}
        tests = {}
        for base in reversed(cls.__mro__):
            tests |= vars(base).get("own_tests", vars(base))
        for name, test in tests.items():
            if hasattr(test, "applies"):
                setattr(cls, name, test if test.applies(cls) else _LEFT_OUT)

    @classmethod
    def device(cls):
        return "gpu:0" if cls.on_gpu else "cpu"

    def setUp(self):
        super().setUp()
        self.rng = np.random.default_rng(2026)
        self.addCleanup(paddle.set_device, paddle.get_device())
        paddle.set_device(self.device())
        if self.card:
            self.impose(*CARDS[self.card])

    def impose(self, *traits):
        library().impose_gpu_traits(*traits)
        self.addCleanup(library().restore_gpu_traits)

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
        if array.dtype == FLOAT8:
            return as_float8(paddle.to_tensor(array.view(np.uint8), place=place))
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
                after = to_numpy(buffer).view(arguments[name].dtype)
                self.assertTrue((after[: GUARD + shift] == 1).all() and (after[-GUARD:] == 1).all(), name)
                assert_same_bits(
                    after[GUARD + shift : -GUARD], to_numpy(tensors[name]).view(after.dtype).ravel(), name
                )

        return tensors, assert_guards_intact
