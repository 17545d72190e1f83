"""The tests that every op must pass, driven by its declaration.

A test class mixes in OpCase and gives `op`, a NumPy `reference` with the op's parameter names, and
`example(batch)`, which draws valid arguments from `self.rng`.
"""

import copy
import functools

import numpy as np
import paddle

import fastdeploy_ops
from fastdeploy_ops._library import library
from unittests.places import FLOAT_DTYPES, OnHost, assert_same_bits, to_numpy

GUARD = 64


@functools.cache
def declarations():
    return {entry["name"]: entry for entry in library().describe()}


def as_list(returned):
    if returned is None:
        return []
    return list(returned) if isinstance(returned, list | tuple) else [returned]


def arrays_in(arguments):
    return {name: value for name, value in arguments.items() if isinstance(value, np.ndarray)}


def call_op(name, arguments):
    return getattr(fastdeploy_ops, name)(**arguments)


class OpCase:
    @property
    def declaration(self):
        return declarations()[self.op.__name__]

    @property
    def params(self):
        return {param["name"]: param for param in self.declaration["params"]}

    def assert_output(self, name, got, expected):
        assert_same_bits(got, expected, name)

    def assert_outcome(self, arguments, tensors, returned):
        """Compare the results and every argument with the reference's. Returns them all, by name."""
        expected = copy.deepcopy(arguments)
        names = [result["name"] for result in self.declaration["results"]]
        expected_results = as_list(self.reference(**expected))
        outcome = {name: to_numpy(tensors[name]) for name in arrays_in(arguments)}
        for name, result, expected_result in zip(names, as_list(returned), expected_results, strict=True):
            self.assertEqual(result.place.is_gpu_place(), self.on_gpu)
            outcome[name], expected[name] = to_numpy(result), expected_result
        for name, got in outcome.items():
            self.assert_output(name, got, np.asarray(expected[name]))
        return outcome

    def check(self, arguments, tensors=None):
        tensors = tensors or self.tensors(arguments)
        return self.assert_outcome(arguments, tensors, self.op(**tensors))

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

    def strided(self, array):
        return self.tensor(array.repeat(2, axis=-1))[..., ::2]

    def assert_refused(self, arguments, name, value, pattern, error=ValueError):
        tensors = self.tensors({**arguments, name: value})
        with self.assertRaisesRegex(error, rf"^{self.op.__name__}: (?=.*'{name}').*{pattern}.*, got "):
            self.op(**tensors)
        for other, array in arrays_in(arguments).items():
            if other != name:
                assert_same_bits(to_numpy(tensors[other]), array, other)

    def test_random_cases(self):
        for batch in (1, 1, 2, 3, 4, 5, 7, 8, 13, 31, 32, 33, 64, 100):
            with self.subTest(batch=batch):
                self.check(self.example(batch))

    def test_batches_past_upstream_limits(self):
        for batch in (257, 513, 1024, 1025, 2049):
            with self.subTest(batch=batch):
                self.check(self.example(batch))

    def test_empty_batch(self):
        self.check(self.example(0))

    def test_positional_call(self):
        arguments = self.example(5)
        self.assertEqual(list(arguments), list(self.params))
        tensors = self.tensors(arguments)
        self.assert_outcome(arguments, tensors, self.op(*tensors.values()))

    def test_vectors_as_columns(self):
        arguments = self.example(6)
        columns = {name: array[:, None] for name, array in arrays_in(arguments).items() if array.ndim == 1}
        tensors = self.tensors({**arguments, **columns})
        returned = self.op(**tensors)
        flat = {name: tensors[name].reshape(arguments[name].shape) for name in columns}
        self.assert_outcome(arguments, {**tensors, **flat}, returned)

    def test_views_off_a_16_byte_boundary(self):
        for shift in (1, 2, 3, 7):
            arguments = self.example(9)
            tensors, assert_guards_intact = self.guarded(arguments, shift)
            self.check(arguments, tensors)
            assert_guards_intact()

    def test_read_only_views_with_gaps(self):
        def leading_columns(array):
            return self.tensor(np.concatenate([array, array], axis=-1))[..., : array.shape[-1]]

        for view in (self.strided, leading_columns):
            arguments = self.example(6)
            tensors = self.tensors(arguments)
            read_only = [name for name in arrays_in(arguments) if not self.params[name]["written"]]
            returned = self.op(**{**tensors, **{name: view(arguments[name]) for name in read_only}})
            self.assert_outcome(arguments, tensors, returned)

    def test_hostile_contents_stay_in_bounds(self):
        for _ in range(30):
            arguments = self.example(int(self.rng.integers(1, 40)))
            for name, array in arrays_in(arguments).items():
                if self.params[name]["kind"] != "cell" and array.dtype != bool and self.rng.random() < 0.5:
                    self.spoil(array)
            tensors, assert_guards_intact = self.guarded(arguments)
            self.op(**tensors)
            assert_guards_intact()
            self.op(**self.tensors(arguments))  # Without guards, so that a sanitizer sees stray reads.

    def spoil(self, array):
        if array.dtype in FLOAT_DTYPES:
            values = [np.nan, np.inf, -np.inf, -1, 0, 60000]
        else:
            limits = np.iinfo(array.dtype)
            values = [
                limits.min,
                limits.min + 1,
                -1000,
                -2,
                -1,
                0,
                1000,
                2**31 - 1,
                limits.max - 1,
                limits.max,
            ]
        chosen = self.rng.random(array.shape) < self.rng.choice([0.1, 1])
        array[chosen] = self.rng.choice(np.array(values, array.dtype), chosen.sum())

    def test_wrong_dtype_rank_or_type_is_named(self):
        arguments = self.example(4)
        for name, value in arguments.items():
            with self.subTest(name):
                self.assert_refused(arguments, name, "text", "expected a", TypeError)
                if isinstance(value, np.ndarray):
                    self.assert_refused(arguments, name, value.astype("float64"), "dtype")
                    self.assert_refused(arguments, name, np.stack([value, value], -1), "shape")

    def test_short_tensor_is_named(self):
        arguments = self.example(4)
        for name, array in arrays_in(arguments).items():
            if self.params[name]["shape"].startswith("[>="):
                with self.subTest(name):
                    self.assert_refused(arguments, name, array[:1], r"shape \[>=.* from '")

    def test_non_contiguous_in_place_tensor_is_named(self):
        arguments = self.example(4)
        written = [name for name, array in arrays_in(arguments).items() if self.params[name]["written"]]
        if not written:
            self.skipTest("writes nothing in place")
        for name in written:
            if arguments[name].size > 1:
                with self.subTest(name):
                    self.assert_refused(arguments, name, self.strided(arguments[name]), "contiguous")

    def test_wrong_place_is_named(self):
        self.require_gpu()
        arguments = self.example(4)
        for name, array in arrays_in(arguments).items():
            if self.params[name]["kind"] != "cell":
                with self.subTest(name):
                    self.assert_refused(arguments, name, array.view(OnHost), "place")

    def test_to_static(self):
        self.check_registered(
            lambda tensors: paddle.jit.to_static(call_op, full_graph=True)(self.op.__name__, tensors)
        )

    def test_registered_op(self):
        name = self.declaration["registered_name"]
        self.check_registered(lambda tensors: paddle.base.core.eager._run_custom_op(name, *tensors.values()))

    def check_registered(self, call):
        """The outputs are the results, then an alias of each tensor that is written in place."""
        arguments = self.example(5)
        tensors = self.tensors(arguments)
        outputs = as_list(call(tensors))
        written = [name for name in arrays_in(arguments) if self.params[name]["written"]]
        results = len(self.declaration["results"])
        self.assert_outcome(arguments, tensors, outputs[:results])
        for name, alias in zip(written, outputs[results:], strict=True):
            assert_same_bits(to_numpy(alias), to_numpy(tensors[name]), name)

    def test_graph_replay_follows_changed_inputs(self):
        self.require_gpu()
        from paddle.device.cuda.graphs import CUDAGraph

        arguments = self.example(9)
        on_gpu = {
            name: array for name, array in arrays_in(arguments).items() if not isinstance(array, OnHost)
        }
        tensors = self.tensors(
            {**arguments, **{name: np.zeros_like(array) for name, array in on_gpu.items()}}
        )
        graph = CUDAGraph()
        graph.capture_begin()
        try:
            returned = self.op(**tensors)
        finally:
            graph.capture_end()
        mirrored = {name: array[:, ::-1].copy() for name, array in on_gpu.items() if array.ndim == 2}
        for contents in (arguments, {**arguments, **mirrored}):
            for name in on_gpu:
                tensors[name].copy_(self.tensor(contents[name]), True)
            graph.replay()
            self.assert_outcome(contents, tensors, returned)
        graph.reset()

    def test_on_another_stream(self):
        self.require_gpu()
        with paddle.device.stream_guard(paddle.device.Stream()):
            self.check(self.example(9))
