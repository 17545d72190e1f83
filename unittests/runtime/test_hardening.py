"""Properties of every form of every op. The arguments come from the declarations, so no op is listed here.

FASTDEPLOY_OPS_TEST_EFFORT multiplies the number of cases. At 100, each form's leak test makes 100,000 calls.
"""

import contextlib
import ctypes
import faulthandler
import gc
import os
import sys

import numpy as np
import paddle

import fastdeploy_ops as ops
from fastdeploy_ops._library import declarations, library
from fastdeploy_ops._upstream.records.attention.dummy_runs import unchecked_tables
from unittests.support.declared import (
    axes_of,
    draw,
    dtypes_of,
    empty_with_huge_axes,
    is_left_out,
    is_queue_op,
)
from unittests.support.places import (
    FLOAT8,
    OnHost,
    PlaceCase,
    arrays_in,
    assert_same_bits,
    real_device_only,
    to_numpy,
)

EFFORT = int(os.environ.get("FASTDEPLOY_OPS_TEST_EFFORT", "1"))


class HeapUse(ctypes.Structure):
    _fields_ = (("counts", ctypes.c_size_t * 10),)


def heap_bytes():
    mallinfo = ctypes.CDLL(None).mallinfo2
    mallinfo.restype = HeapUse
    counts = mallinfo().counts
    return counts[4] + counts[7]  # Mapped, and in use.


class TestEveryOp(PlaceCase):
    def setUp(self):
        super().setUp()
        # Random block tables lack blocks, which attention would report in a later call.
        stack = contextlib.ExitStack()
        self.addCleanup(stack.close)
        stack.enter_context(unchecked_tables())

    def each_form(self):
        """test_output.py covers the queue's ops, which would wait for a peer."""
        for entry, declaration in declarations().items():
            if not is_queue_op(declaration):
                self.rng = np.random.default_rng(list(entry.encode()))
                yield (
                    entry,
                    declaration,
                    lambda tensors, entry=entry: getattr(library(), entry)(*tensors.values()),
                )

    def accepted(self, declaration, call):
        for _ in range(500):
            arguments = draw(self.rng, declaration, hostile=False)
            if all(value is not None or is_left_out(declaration, name) for name, value in arguments.items()):
                with contextlib.suppress(ValueError):
                    call(self.tensors(arguments))
                    return arguments
        self.fail("no drawn arguments were accepted")

    def mistakes(self, params, arguments):
        """Yield an argument's name and a value that its declaration forbids."""
        exact = [symbol for param in params for at_least, symbol, *_ in axes_of(param) if not at_least]
        is_alone = (
            sum(not p["may_stay_on_host"] and p["kind"] != "ignored" for p in params if p["dtype"]) == 1
        )
        for param in params:
            name, value = param["name"], arguments[param["name"]]
            yield name, 1 if param["kind"] == "str" else "text"
            if value is None or not param["dtype"] or param["kind"] == "ignored":
                continue
            for dtype in map(np.dtype, ("float64", "float32", "int64", "int32", "uint8", "bool")):
                # Paddle 2 takes fp8 codes as uint8, and no format rules them out for `next_weight`.
                takes_codes = FLOAT8 in dtypes_of(param) or name == "next_weight"
                if dtype not in dtypes_of(param) and not (dtype == np.uint8 and takes_codes):
                    yield name, value.astype(dtype)
            yield name, np.stack([value, value], -1)[..., None, None]
            # The axes count from the end, since the first may be left out.
            for axis, (at_least, symbol, _, omissible) in enumerate(axes_of(param), -len(axes_of(param))):
                if at_least and symbol in exact:
                    yield name, value.take([], axis)
                elif not at_least and not omissible and (not symbol or exact.count(symbol) > 1):
                    yield name, np.concatenate([value, value], axis)
            if (
                self.on_gpu
                and value.size
                and not (param["may_stay_on_host"] or is_alone or isinstance(value, OnHost))
            ):
                yield name, value.view(OnHost)

    @real_device_only
    def test_each_wrong_argument_is_named_and_nothing_is_written(self):
        for entry, declaration, call in self.each_form():
            with self.subTest(entry):
                arguments = self.accepted(declaration, call)
                tensors = self.tensors(arguments)
                for name, value in self.mistakes(declaration["params"], arguments):
                    wrong = self.tensors({name: value})
                    with self.assertRaisesRegex(
                        (TypeError, ValueError), rf"^{declaration['name']}: (?=.*'{name}').*, got "
                    ):
                        call(tensors | wrong)
                    if isinstance(value, np.ndarray):
                        assert_same_bits(to_numpy(wrong[name]), value, name)
                for name, array in arrays_in(arguments).items():
                    assert_same_bits(to_numpy(tensors[name]), array, name)

    def test_hostile_sizes_and_contents_stay_in_bounds(self):
        for entry, declaration, call in self.each_form():
            with self.subTest(entry):
                ran = 0
                for _ in range(400 * EFFORT):
                    if ran == 12 * EFFORT:
                        break
                    arguments = draw(self.rng, declaration, hostile=True)
                    tensors, assert_guards_intact = self.guarded(arguments, int(self.rng.choice([0, 0, 1])))
                    try:
                        call(tensors)
                        call(self.tensors(arguments))  # Without guards, so that a sanitizer sees stray reads.
                        ran += 1
                        unwritten = [param["name"] for param in declaration["params"] if not param["written"]]
                    except ValueError as error:
                        self.assertRegex(
                            str(error), rf"^{declaration['name']}: argument '\w+': expected .*, got "
                        )
                        unwritten = arguments
                    assert_guards_intact()
                    for name in arrays_in(arguments).keys() & unwritten:
                        assert_same_bits(to_numpy(tensors[name]), arguments[name], name)
                self.assertGreater(ran, 0)

    def test_an_empty_tensor_with_a_huge_axis_returns_at_once(self):
        """The op may refuse the sizes. One that spins ends the process, with a traceback."""
        self.addCleanup(faulthandler.cancel_dump_traceback_later)
        ran = 0
        for entry, declaration, call in self.each_form():
            faulthandler.dump_traceback_later(120, exit=True, file=sys.__stderr__)
            for huge in (2**31, 2**40) * 2 * EFFORT:
                for sizes in empty_with_huge_axes(self.rng, declaration, huge):
                    arguments = draw(self.rng, declaration, hostile=False, fixed=sizes)
                    try:
                        call(self.tensors(arguments))
                        ran += 1
                    except ValueError as error:
                        self.assertRegex(
                            str(error), r"^\w+: argument '\w+': expected .*, got ", (entry, sizes)
                        )
        self.assertGreater(ran, 100)
        self.assertEqual(ops.gated_silu(self.tensor(np.zeros((2**40, 0), "float32"))).shape, [2**40, 0])

    @real_device_only
    def test_calls_leak_nothing(self):
        def usage(tensors):
            gc.collect(0)
            paddle.device.synchronize() if self.on_gpu else None
            on_device = paddle.device.cuda.memory_allocated() if self.on_gpu else 0
            references = sum(sys.getrefcount(x) for x in tensors.values() if isinstance(x, paddle.Tensor))
            return np.array([heap_bytes() / 16, sys.getallocatedblocks(), on_device / 256, references])

        def growth(call, tensors, calls):
            before, wrong = usage(tensors), tensors | {next(iter(tensors)): "text"}
            for i in range(calls):
                with contextlib.suppress(TypeError, ValueError):
                    call(tensors if i % 20 else wrong)
            return usage(tensors) - before

        # Python 3.11 keeps up to 2,000 freed tuples of 20 items, and never reuses them.
        for entry, declaration, call in self.each_form():
            for _ in range(2000):
                (*range(20),)
            with self.subTest(entry):
                drawn = (self.accepted(declaration, call) for _ in range(4))
                tensors = self.tensors(
                    min(drawn, key=lambda arguments: sum(x.size for x in arrays_in(arguments).values()))
                )
                # The least leak is one unit a call. A cache that fills once shows in one half only.
                halves = [growth(call, tensors, 500 * EFFORT) for _ in range(2)]
                self.assertLess(np.min(halves, axis=0).max(), 250, halves)
