"""The arrays that presses compute with, against NumPy."""

import math

import numpy as np
import paddle

from fastdeploy_ops import _arrays as arrays
from fastdeploy_ops._arrays import Array
from fastdeploy_ops._ops import internal
from unittests.support.places import BFLOAT16, FLOAT_DTYPES, PlaceCase, f32

DTYPES = np.float32, np.float16, BFLOAT16, np.int32, np.int64, bool
FUNCTIONS = {
    "add": (lambda a, b, c: a + b,) * 2,
    "subtract": (lambda a, b, c: 1 - (a - b),) * 2,
    "multiply_add": (arrays.multiply_add, lambda a, b, c: a * b + c),
    "divide": (lambda a, b, c: a / (b * b + 1),) * 2,
    "clip": (lambda a, b, c: a.at_least(b).at_most(c), lambda a, b, c: np.minimum(np.maximum(a, b), c)),
    "logic": (lambda a, b, c: ~(a < b) & (a <= c) | (b > c) & (a >= 1),) * 2,
    "where": (arrays.where, np.where),
    "exp": (lambda a, b, c: a.exp(b, c), lambda a, b, c: np.exp(a - b) * c),
    "roots": (lambda a, b, c: (a * a + 1).sqrt().log(), lambda a, b, c: np.log(a * a + 1) / 2),
    "erf": (lambda a, b, c: a.erf(), lambda a, b, c: np.vectorize(math.erf)(a)),
}
REDUCTIONS = {
    "sum": np.sum,
    "mean": np.mean,
    "max": np.max,
    "min": np.min,
    "squares": lambda x, i: np.sum(x * x, i),
}


class TestArrays(PlaceCase):
    cards = ()

    def pick(self, choices):
        return choices[self.rng.integers(len(choices))]

    def shape(self):
        return tuple(self.pick([1, 2, 3, 8, 17]) for _ in range(self.rng.integers(1, 5)))

    def view(self, shape, dtype=None):
        """Any strided view of this shape, and its numbers."""
        order = self.rng.permutation(len(shape)) if self.rng.random() < 0.3 else np.arange(len(shape))
        steps = [self.pick([1, 1, 1, 2, -1]) for _ in shape]
        skipped = [self.pick([0, 0, 1]) for _ in shape]
        sizes = [shape[axis] * abs(steps[axis]) + skipped[axis] for axis in order]
        whole = self.rng.uniform(-3, 3, sizes).astype(dtype or self.pick(DTYPES))
        index = (
            tuple(slice(first, None) for first in skipped),
            tuple(slice(None, None, step) for step in steps),
        )
        both = Array.of(self.tensor(whole)), whole.astype(np.float64)
        return [side.transpose(*order.argsort().tolist())[index[0]][index[1]] for side in both]

    def assert_close(self, array, expected, tolerance=2e-5):
        self.assertEqual(array.shape, np.shape(expected))
        np.testing.assert_allclose(array.numpy(), expected, rtol=tolerance, atol=tolerance)

    def test_functions_broadcast_over_any_views(self):
        for name, (ours, theirs) in [*FUNCTIONS.items()] * 12:
            shape = self.shape()
            shapes = [
                tuple(self.pick([size, size, 1]) for size in shape[self.pick([0, 1]) :]) or (1,)
                for _ in range(2)
            ]
            views, numbers = zip(*map(self.view, (shape, *shapes)), strict=True)
            with self.subTest(name, shape=shape):
                self.assert_close(ours(*views), theirs(*numbers))

    def test_reductions_over_any_axes(self):
        long = [(5, 70_001), (9001, 19), (2, 4100, 64), (300_000,)]
        for shape in [self.shape() for _ in range(25)] + long:
            for name, reference in REDUCTIONS.items():
                ours, numbers = self.view(shape)
                axes = tuple(self.rng.permutation(len(shape))[: self.pick([1, 1, 2])].tolist())
                with self.subTest(name, shape=shape, axes=axes):
                    self.assert_close(
                        getattr(ours, name)(axes), reference(numbers, axes), 1e-5 * max(shape) ** 0.5
                    )

    def test_reductions_along_aligned_rows(self):
        for shape in ((33, 8), (70, 128), (5, 264), (3, 20_008)):
            for dtype in FLOAT_DTYPES:
                numbers = self.rng.standard_normal(shape).astype(dtype)
                for name, reference in REDUCTIONS.items():
                    ours = getattr(Array.of(self.tensor(numbers)), name)((1,))
                    self.assert_close(
                        ours, reference(numbers.astype(np.float64), (1,)), 1e-5 * shape[1] ** 0.5
                    )

    def test_extremes_pass_nan_on(self):
        numbers = f32(self.rng.standard_normal((3, 5000)))
        numbers[1, 4321] = np.nan
        ours = Array.of(self.tensor(numbers))
        for axis in (0, 1):
            self.assert_close(ours.max(axis), numbers.max(axis))
            self.assert_close(ours.min(axis), numbers.min(axis))

    def test_take_clamps_its_indices(self):
        for shape in (self.shape() for _ in range(40)):
            (ours, numbers), axis = self.view(shape), int(self.rng.integers(len(shape)))
            indices = self.rng.integers(-2, shape[axis] + 2, (*shape[:axis], self.pick([1, 5, 24])))
            spread = indices.clip(0, shape[axis] - 1)[(..., *[None] * (len(shape) - 1 - axis))]
            self.assert_close(
                ours.take(Array.of(self.tensor(indices)), axis), np.take_along_axis(numbers, spread, axis)
            )
        wild = Array.of(self.tensor(f32([np.nan, np.inf, -np.inf])))
        self.assertEqual(Array.arange(4, wild.place).take(wild, 0).numpy().tolist(), [0, 3, 0])

    def test_the_order_is_stable(self):
        for shape in (1, 1), (3, 7), (2, 3, 129), (3, 20_001):
            ours, numbers = self.view(shape, np.int32)
            np.testing.assert_array_equal(ours.falling_order().numpy(), np.argsort(-numbers, -1, "stable"))

    def test_writes_reach_only_their_view_in_every_dtype(self):
        for dtype in DTYPES:
            expected = np.zeros((4, 41), dtype)
            ours = Array.of(self.tensor(expected))
            ours[1:3, 3:40], expected[1:3, 3:40] = Array.arange(37, ours.place), np.arange(37)
            ours[0], expected[0] = 1, 1
            self.assert_close(
                arrays.concatenate([ours, ours[::-2]]).padded(1, 43),
                np.pad(f32([*expected, *expected[::-2]]), [(0, 0), (0, 2)]),
            )

    def test_products_and_softmax(self):
        (a, x), (b, y) = self.view((3, 17, 9)), self.view((3, 5, 9), np.float32)
        self.assert_close(arrays.dot(a[:, :, None], b[:, None]), x @ y.swapaxes(1, 2))
        self.assert_close(
            arrays.matmul(a, b, transpose_b=True), x @ y.swapaxes(1, 2), 0.02 if self.on_gpu else 2e-5
        )
        self.assert_close(a.softmax(), np.exp(x) / np.exp(x).sum(-1, keepdims=True))

    def test_paddles_own_views(self):
        numbers = f32(self.rng.standard_normal((6, 20)))
        tensor = self.tensor(numbers)
        self.assert_close(Array.of(tensor[1:, 4:9]) * 1, numbers[1:, 4:9])
        self.assert_close(Array.of(tensor.transpose([1, 0])).astype(paddle.float32), numbers.T)

    def test_an_op_reads_any_view(self):
        for shape in [(0, 5), (3, 0), *[(self.pick([1, 3, 8]), self.pick([1, 17])) for _ in range(30)]]:
            ours, numbers = self.view(shape, np.float32)
            order = internal.argsort_descending(ours.view()).numpy()
            np.testing.assert_array_equal(order, np.argsort(-numbers, -1, "stable"))

    def test_a_view_for_an_op_shares_its_memory_and_keeps_it_alive(self):
        numbers = f32(self.rng.standard_normal((50, 6, 8)))
        tensor = self.tensor(numbers)
        view = Array.of(tensor[2:]).transpose(1, 0, 2)[1:4, 5:].view()
        self.assertEqual(view.data_ptr(), tensor.data_ptr() + (7 * 48 + 8) * 4)
        del tensor
        _reuses_freed_memory = self.tensor(0 * numbers)
        self.assert_close(Array.of(view) * 1, numbers[7:, 1:4].swapaxes(0, 1))

    def test_a_view_past_its_tensor_is_refused(self):
        tensor = self.tensor(np.zeros(10, np.float32))
        for view in Array(tensor, (11,)), Array(tensor, (2,), (-1,)), Array(tensor, (4,), None, 7):
            self.assertRaisesRegex(RuntimeError, "expected", view.copy)
            self.assertRaisesRegex(RuntimeError, "expected", view.view)
