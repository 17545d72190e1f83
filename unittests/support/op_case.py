"""The tests that every op must pass, driven by its declaration.

A test class mixes in OpCase and gives `op`, a NumPy `reference` with the op's parameter names, and
`example(batch)`, which draws valid arguments from `self.rng`. A subclass with a `form` tests that form of
the op, on the arguments of the example that the form takes.
"""

import contextlib
import copy
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import paddle

import fastdeploy_ops
from fastdeploy_ops._dispatch import registered_arguments
from fastdeploy_ops._library import declarations
from fastdeploy_ops._ops import internal
from fastdeploy_ops._upstream.records import RECORDS
from unittests.support.declared import spoil
from unittests.support.places import (
    OnHost,
    arrays_in,
    assert_same_bits,
    gpu_only,
    needs_to_static,
    only_if,
    real_device_only,
    real_gpu_only,
    to_numpy,
)
from unittests.support.streams import delayed_stream


def as_list(returned):
    if returned is None:
        return []
    return list(returned) if isinstance(returned, list | tuple) else [returned]


def call_op(name, arguments):
    module = internal if hasattr(internal, name) else fastdeploy_ops
    return getattr(module, name)(**arguments)


def writes_in_place(case):
    return not case.card and any(param["written"] for param in declarations()[case.entry()]["params"])


def can_mix_places(case):
    """A lone tensor is right in either place."""
    tensors = [
        param for param in declarations()[case.entry()]["params"] if param["dtype"] and not param["optional"]
    ]
    return case.on_gpu and not case.card and len(tensors) > 1


class OpCase:
    form = ""
    capturable = True
    refuses_some_contents = False

    @classmethod
    def entry(cls):
        return "__".join(filter(None, (cls.op.__name__, cls.form)))

    def setUp(self):
        super().setUp()
        self.declaration = declarations()[self.entry()]
        self.params = {param["name"]: param for param in self.declaration["params"]}
        record = RECORDS.get(self.op.__name__)
        previous = fastdeploy_ops.set_upstream_version(record.first_release(self.form) if record else "2.3")
        self.addCleanup(fastdeploy_ops.set_upstream_version, previous)

    def taken(self, arguments):
        return {name: arguments[name] for name in self.params}

    def draw(self, batch):
        return self.taken(self.example(batch))

    def assert_output(self, name, got, expected):
        assert_same_bits(got, expected, name)

    def assert_outcome(self, arguments, tensors, returned, aliased=None):
        """Compare the results and every argument with the reference's. Returns them all, by name."""
        expected = {name: copy.copy(value) for name, value in arguments.items()}
        with np.errstate(all="ignore"):
            expected_results = as_list(self.reference(**expected))
        outcome = {name: to_numpy(tensors[name]) for name in arrays_in(arguments)}
        names, returned = [result["name"] for result in self.declaration["results"]], as_list(returned)
        for name, result, expected_result in zip(
            names, returned[: len(names)], expected_results, strict=True
        ):
            if expected_result is None:
                self.assertIsNone(result, name)
                continue
            self.assertEqual(result.place.is_gpu_place(), self.on_gpu)
            outcome[name], expected[name] = to_numpy(result), expected_result
        for name, got in outcome.items():
            self.assert_output(name, got, np.asarray(expected[name]))
        aliased = self.params_that("returned") if aliased is None else aliased
        for name, alias in zip(aliased, returned[len(names) :], strict=True):
            if name in outcome:
                assert_same_bits(to_numpy(alias).ravel(), outcome[name].ravel(), name)
        return outcome

    def params_that(self, are):
        return [name for name, param in self.params.items() if param[are]]

    def check(self, arguments, tensors=None):
        arguments = self.taken(arguments)
        tensors = tensors or self.tensors(arguments)
        return self.assert_outcome(arguments, tensors, self.op(**tensors))

    def strided(self, array):
        return self.tensor(array.repeat(2, axis=-1))[..., ::2]

    def assert_refused(self, arguments, name, value, pattern, error=ValueError):
        tensors = self.tensors(self.taken({**arguments, name: value}))
        with self.assertRaisesRegex(error, rf"^{self.op.__name__}: (?=.*'{name}').*{pattern}.*, got "):
            self.op(**tensors)
        for other, array in arrays_in(self.taken(arguments)).items():
            if other != name:
                assert_same_bits(to_numpy(tensors[other]), array, other)

    def test_random_cases(self):
        for batch in (1, 1, 2, 3, 4, 5, 7, 8, 13, 31, 32, 33, 64, 100):
            with self.subTest(batch=batch):
                self.check(self.draw(batch))

    def test_batches_past_upstream_limits(self):
        for batch in (257, 513, 1024, 1025, 2049):
            with self.subTest(batch=batch):
                self.check(self.draw(batch))

    def test_empty_batch(self):
        self.check(self.draw(0))

    @real_device_only
    def test_positional_call(self):
        arguments = self.draw(5)
        tensors = self.tensors(arguments)
        keywords = {name: tensors[name] for name in self.params_that("keyword_only")}
        positional = [value for name, value in tensors.items() if name not in keywords]
        self.assert_outcome(arguments, tensors, self.op(*positional, **keywords))

    @real_device_only
    def test_vectors_as_columns(self):
        arguments = self.draw(6)
        columns = {
            name: array.reshape(-1, 1)
            for name, array in arrays_in(arguments).items()
            if self.params[name]["kind"] in ("vector", "cell") and "?" not in self.params[name]["shape"]
        }
        tensors = self.tensors({**arguments, **columns})
        returned = self.op(**tensors)
        flat = {name: tensors[name].reshape(arguments[name].shape) for name in columns}
        self.assert_outcome(arguments, {**tensors, **flat}, returned)

    def test_views_off_a_16_byte_boundary(self):
        for shift in (1, 2, 3, 7):
            arguments = self.draw(9)
            tensors, assert_guards_intact = self.guarded(arguments, shift)
            self.check(arguments, tensors)
            assert_guards_intact()

    def test_read_only_views_with_gaps(self):
        def leading_columns(array):
            return self.tensor(np.concatenate([array, array], axis=-1))[..., : array.shape[-1]]

        for view in (self.strided, leading_columns):
            arguments = self.draw(6)
            tensors = self.tensors(arguments)
            read_only = [name for name in arrays_in(arguments) if not self.params[name]["written"]]
            returned = self.op(**{**tensors, **{name: view(arguments[name]) for name in read_only}})
            self.assert_outcome(arguments, tensors, returned)

    def test_hostile_contents_stay_in_bounds(self):
        for _ in range(30):
            arguments = self.draw(int(self.rng.integers(1, 40)))
            for name, array in arrays_in(arguments).items():
                if self.params[name]["kind"] != "cell" and array.dtype != bool and self.rng.random() < 0.5:
                    spoil(self.rng, array)
            tensors, assert_guards_intact = self.guarded(arguments)
            with contextlib.suppress(*[ValueError] * self.refuses_some_contents):
                self.op(**tensors)
                self.op(**self.tensors(arguments))  # Without guards, so that a sanitizer sees stray reads.
            assert_guards_intact()

    @real_device_only
    def test_wrong_dtype_rank_or_type_is_named(self):
        arguments = self.draw(4)
        for name, value in arguments.items():
            with self.subTest(name):
                self.assert_refused(
                    arguments, name, 1 if isinstance(value, str) else "text", "expected a", TypeError
                )
                if isinstance(value, np.ndarray) and self.params[name]["kind"] != "ignored":
                    self.assert_refused(arguments, name, value.astype("float64"), "dtype")
                    self.assert_refused(
                        arguments, name, np.stack([value, value], -1)[..., None, None], "shape"
                    )

    @real_device_only
    def test_short_tensor_is_named(self):
        arguments = self.draw(4)
        for name, array in arrays_in(arguments).items():
            if self.params[name]["shape"].startswith(("[>=B", "[>=R", "[>=S")):
                with self.subTest(name):
                    self.assert_refused(arguments, name, array[:1], r"shape \[>=.* from '")

    @only_if(writes_in_place)
    def test_non_contiguous_in_place_tensor_is_named(self):
        arguments = self.draw(4)
        written = [name for name, array in arrays_in(arguments).items() if self.params[name]["written"]]
        for name in written:
            if arguments[name].size > 1:
                with self.subTest(name):
                    self.assert_refused(arguments, name, self.strided(arguments[name]), "contiguous")

    @only_if(can_mix_places)
    def test_wrong_place_is_named(self):
        arguments = self.draw(4)
        for name, array in arrays_in(arguments).items():
            if (
                array.size
                and self.params[name]["kind"] != "ignored"
                and not self.params[name]["may_stay_on_host"]
            ):
                with self.subTest(name):
                    self.assert_refused(arguments, name, array.view(OnHost), "place")

    @needs_to_static
    def test_to_static(self):
        """It returns what an eager call does or, in place of None, the tensors that it writes."""
        arguments = self.with_written_cells_beside_the_rest(self.draw(5))
        tensors = self.tensors(arguments)
        static = paddle.jit.to_static(call_op, full_graph=True)
        has_strides = any(result["has_strides"] for result in self.declaration["results"])
        if paddle.__version__.startswith("2") and has_strides and arguments.get("padded", True):
            self.assertRaisesRegex(ValueError, "drops the strides", static, self.op.__name__, tensors)
            return
        returned = static(self.op.__name__, tensors)
        returns_something = self.declaration["results"] or self.params_that("returned")
        self.assert_outcome(
            arguments, tensors, returned, None if returns_something else self.params_that("written")
        )

    @real_device_only
    def test_registered_op(self):
        """Its outputs are the results, then an alias of each tensor that is written in place."""
        arguments = self.draw(5)
        tensors = self.tensors(arguments)
        inputs, attributes, _ = registered_arguments(self.declaration, tensors.values())
        run = paddle.base.core.eager._run_custom_op
        outputs = run(self.declaration["registered_name"], *inputs.values(), *attributes.values())
        self.assert_outcome(arguments, tensors, outputs, self.params_that("written"))

    def with_written_cells_beside_the_rest(self, arguments):
        written = self.params_that("written")
        return {
            name: np.asarray(value) if name in written and value is not None else value
            for name, value in arguments.items()
        }

    @gpu_only
    def test_graph_replay_follows_changed_inputs(self):
        arguments = self.with_written_cells_beside_the_rest(self.draw(9))
        on_gpu = {
            name: array for name, array in arrays_in(arguments).items() if not isinstance(array, OnHost)
        }
        tensors = self.tensors(
            {**arguments, **{name: np.zeros_like(array) for name, array in on_gpu.items()}}
        )
        if not self.capturable:
            self.assert_capture_refused(tensors, "")
            return
        with self.capture() as graph:
            returned = self.op(**tensors)
        mirrored = {
            name: array[:, ::-1].copy()
            for name, array in on_gpu.items()
            if array.ndim == 2 and array.dtype != np.int32
        }
        for contents in (arguments, {**arguments, **mirrored}):
            for name in on_gpu:
                tensors[name].copy_(self.tensor(contents[name]), True)
            graph.replay()
            self.assert_outcome(contents, tensors, returned)

    def assert_capture_refused(self, tensors, name):
        with self.capture(), self.assertRaisesRegex(ValueError, f"{name}'.*CUDA graph"):
            self.op(**tensors)

    @real_gpu_only
    def test_on_another_stream(self):
        """The inputs are zeros until that stream, after a delay, copies them in."""
        arguments = self.draw(9)
        self.op(**self.tensors(arguments))  # Loading a kernel waits for all streams.
        on_gpu = {
            name: array for name, array in arrays_in(arguments).items() if not isinstance(array, OnHost)
        }
        tensors = self.tensors(arguments | {name: np.zeros_like(array) for name, array in on_gpu.items()})
        sources = self.tensors(on_gpu)
        with delayed_stream(seconds=0.05):
            for name, source in sources.items():
                tensors[name].copy_(source, False)
            returned = self.op(**tensors)
        self.assert_outcome(arguments, tensors, returned)

    @real_device_only
    def test_two_threads_on_two_streams(self):
        # Paddle's current stream is shared by all threads, so they take turns to queue their work.
        turn = threading.Lock() if self.on_gpu else contextlib.nullcontext()

        def run(calls):
            stream, outcomes = paddle.device.Stream() if self.on_gpu else None, []
            for _, tensors in calls:
                with turn, paddle.device.stream_guard(stream) if stream else contextlib.nullcontext():
                    outcomes.append(self.op(**tensors))
            if stream:
                stream.synchronize()
            return outcomes

        work = [[(case, self.tensors(case)) for case in map(self.draw, (3, 8, 5))] for _ in range(2)]
        with ThreadPoolExecutor(2) as threads:
            results = list(threads.map(run, work))
        for calls, outcomes in zip(work, results, strict=True):
            for (arguments, tensors), returned in zip(calls, outcomes, strict=True):
                self.assert_outcome(arguments, tensors, returned)
