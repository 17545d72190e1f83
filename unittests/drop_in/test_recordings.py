"""These tests replay each real release's calls, through the wrapper that serves it standalone."""

import copy
import ctypes
import dataclasses
import functools
import importlib
import os
import uuid
from unittest import mock

import numpy as np

import fastdeploy_ops as ops
from fastdeploy_ops._upstream.manifest import RELEASES
from fastdeploy_ops._upstream.records import RECORDS
from unittests.drop_in.fake.behaviours import ATTENTION_OPS
from unittests.drop_in.fake_case import FakeCase
from unittests.support import recordings
from unittests.support.op_case import as_list
from unittests.support.places import OnHost, cpu_only
from unittests.support.queues import Queue
from unittests.support.recordings import StoredTensor
from unittests.support.references import run_reference

MEMORY_OPS = {"cuda_host_alloc", "set_data_ipc", "share_external_data", "swap_cache_all_layers"}
# Over the largest number of a tensor. Sums in another order give less than a tenth of these.
TOLERANCES = {"float32": 1e-4, "float16": 2e-2}


def _norm(x, norm_weight, epsilon, residual=None, **unused):
    total = x if residual is None else x + residual
    out = total / np.sqrt((total * total).mean(-1, keepdims=True) + np.float32(epsilon)) * norm_weight
    return [out, *[total] * (residual is not None)]


def _copy_array(numpy_array, tensor):
    tensor.reshape(-1)[: numpy_array.size] = numpy_array.ravel()
    return [tensor]


def _set_flag(not_need_stop, flag):
    not_need_stop[...] = flag
    return []


# The ops that are written in Python have no test class with a reference.
REFERENCES = {
    "custom_numpy_to_tensor": _copy_array,
    "fused_rms_norm": _norm,
    "get_stop": lambda not_need_stop: [not_need_stop.reshape(1)],
    "set_stop": _set_flag,
}


@functools.cache
def calls_of(release):
    return [call for call in _all_calls() if call.release == release]


_all_calls = functools.cache(recordings.load)


def is_queue_call(call):
    return RECORDS[call.op].not_shadowed == "queue"


def rebuilt(arguments, make):
    """Return a call's arguments with what `make` makes of each stored tensor, and the same memory shared."""

    def build(value):
        if isinstance(value, list):
            return [build(item) for item in value]
        return make(value) if isinstance(value, StoredTensor) else copy.copy(value)

    values = build(arguments)
    for at, stored in enumerate(arguments):
        if isinstance(stored, StoredTensor) and stored.shares is not None:
            values[at] = values[stored.shares].reshape([-1])[: stored.array.size].reshape(stored.array.shape)
    return values


def in_float16(call, names):
    """Attention takes float32 only on the CPU."""

    def narrowed(stored):
        return dataclasses.replace(stored, array=stored.array.astype(np.float16))

    positions = {names.index(name) for name in ("qkv", "key_cache", "value_cache")}
    return dataclasses.replace(
        call,
        arguments=[narrowed(value) if at in positions else value for at, value in enumerate(call.arguments)],
        written={at: array.astype(np.float16) for at, array in call.written.items()},
        results=[*map(narrowed, call.results)],
    )


class TestRecordings(FakeCase):
    def releases(self):
        for release in RELEASES:
            self.start(release, extension=False)
            yield release

    def names(self, call):
        """Return our names for the call's arguments. FastDeploy's keywords are ours too."""
        return [*self.form(call.op).parameters[: len(call.arguments) - len(call.keywords)], *call.keywords]

    def placed(self, stored, on_host=False):
        array = np.concatenate([stored.array] * 2, -1) if stored.has_gaps else stored.array
        tensor = self.tensor(array.view(OnHost) if on_host or stored.on_host else array)
        return tensor[..., : stored.array.shape[-1]] if stored.has_gaps else tensor

    def serve(self, call, **changes):
        """Make the call as FastDeploy made it. Return its arguments and its results."""
        declaration = self.form(call.op).declaration or {}
        values = rebuilt(call.arguments, functools.partial(self.placed, on_host=declaration.get("host_only")))
        values = [changes.get(name, value) for name, value in zip(self.names(call), values, strict=True)]
        count, module = len(values) - len(call.keywords), importlib.import_module(RECORDS[call.op].module)
        returned = getattr(module, call.op)(
            *values[:count], **dict(zip(call.keywords, values[count:], strict=True))
        )
        return values, as_list(returned)

    def assert_close(self, got, expected, label):
        self.assertEqual((got.dtype, got.shape), (expected.dtype, expected.shape), label)
        if tolerance := TOLERANCES.get(got.dtype.name):
            scale = abs(expected[np.isfinite(expected) & (abs(expected) < 1e4)]).max(initial=0)
            np.testing.assert_allclose(got, expected, tolerance, tolerance * scale, err_msg=label)
        else:
            np.testing.assert_array_equal(got, expected, label)

    def assert_as_recorded(self, call, values, results):
        for at, (name, stored) in enumerate(zip(self.names(call), call.arguments, strict=True)):
            if isinstance(stored, StoredTensor):
                self.assert_close(values[at].numpy(), call.written.get(at, stored.array), f"recorded {name}")
        for at, (result, stored) in enumerate(zip(results, call.results, strict=True)):
            if stored is None:
                self.assertIsNone(result)
            else:
                rows = results[1].numpy().item() if (self.form(call.op).label, at) == ("padded", 0) else None
                self.assert_close(result.numpy()[:rows], stored.array[:rows], f"recorded result {at}")

    def assert_as_the_reference(self, call, values, results):
        form, arrays = self.form(call.op), rebuilt(call.arguments, lambda stored: stored.array.copy())
        named = dict(zip(self.names(call), arrays, strict=True))
        expected = REFERENCES[call.op](**named) if call.op in REFERENCES else run_reference(form.entry, named)
        for (name, array), value in zip(named.items(), values, strict=True):
            if hasattr(value, "numpy"):
                self.assert_close(value.numpy(), array, f"the reference's {name}")
        for at, array in enumerate(expected):
            # A padded result's reference has only the rows that count.
            got = results[at].numpy()[: len(array) if form.label == "padded" else None]
            self.assert_close(
                got, array.astype(got.dtype) if got.dtype.kind == "f" else array, f"result {at}"
            )

    def test_each_call_gives_its_recorded_outcome_and_the_references(self):
        for release in self.releases():
            calls = [
                call for call in calls_of(release) if not is_queue_call(call) and call.op not in MEMORY_OPS
            ]
            narrowed = [in_float16(call, self.names(call)) for call in calls if call.op in ATTENTION_OPS]
            calls = [call for call in calls if not (self.on_gpu and call.op in ATTENTION_OPS)] + narrowed
            for call in calls:
                with self.subTest(str(call)):
                    outcome = self.serve(call)
                    self.assert_as_recorded(call, *outcome)
                    self.assert_as_the_reference(call, *outcome)
            served = {op: entry["served"] for op, entry in ops.swap_report().items() if entry["served"]}
            self.assertEqual(served, {op: sum(call.op == op for call in calls) for op in served})
            self.assertGreater(len(served), 20)

    def test_each_message_arrives_as_recorded(self):
        for release in self.releases():
            for server in sorted({call.server for call in calls_of(release)}):
                calls = [call for call in calls_of(release) if call.server == server and is_queue_call(call)]
                senders, receivers = ([call for call in calls if verb in call.op] for verb in ("save", "get"))
                self.assertGreater(min(len(senders), len(receivers)), 1)
                queue, number = Queue.create_unused(
                    "." if "speculate" in calls[0].op else "/dev/shm", release
                )
                self.addCleanup(queue.remove)
                self.process.enter_context(mock.patch.dict(os.environ, INFERENCE_MSG_QUEUE_ID=str(number)))
                for sender, receiver in zip(senders, receivers, strict=False):
                    with self.subTest(str(sender)):
                        self.assert_as_recorded(sender, *self.serve(sender))
                        self.assert_as_recorded(receiver, *self.serve(receiver, wait_flag=False))

    def smallest(self, release, op, **wanted):
        calls = (call for call in calls_of(release) if call.op == op)
        named = ((call, dict(zip(self.names(call), call.arguments, strict=True))) for call in calls)
        return next(pair for pair in named if all(pair[1][name] == wanted[name] for name in wanted))

    def random_like(self, stored):
        return self.rng.integers(1, 100, stored.array.shape).astype(stored.array.dtype)

    def test_a_shared_cache_has_the_workers_bytes(self):
        for release in self.releases():
            name = f"recorded-{uuid.uuid4().hex}"
            sharing, given = self.smallest(release, "set_data_ipc")
            contents = self.random_like(given["tmp_input"])
            (cache, _), _ = self.serve(sharing, tmp_input=self.tensor(contents), shm_name=name)
            self.addCleanup(self.gpu.unset_data_ipc, cache, name, False, True)
            attaching, given = self.smallest(release, "share_external_data")
            _, (attached,) = self.serve(attaching, shm_name=name)
            self.assertEqual(list(attached.shape), list(given["shape"]))
            self.assertEqual(attached.numpy().tobytes(), contents[: attached.shape[0]].tobytes())

    def test_blocks_move_to_and_from_the_host(self):
        for release in self.releases():
            for mode in (0, 1):
                swap, given = self.smallest(release, "swap_cache_all_layers", mode=mode)
                on_device = [self.random_like(stored) for stored in given["cache_gpu_tensors"]]
                allocation, asked = self.smallest(release, "cuda_host_alloc")
                addresses = [self.serve(allocation)[1][0] for _ in on_device]
                on_host = []
                for address, blocks in zip(addresses, on_device, strict=True):
                    self.addCleanup(self.gpu.cuda_host_free, address)
                    memory = (ctypes.c_char * asked["size"]).from_address(address)
                    on_host.append(np.frombuffer(memory, blocks.dtype).reshape(-1, *blocks.shape[1:]))
                    on_host[-1][...] = self.rng.integers(100, 200, on_host[-1].shape)
                before = (
                    np.array(on_device)[:, given["swap_block_ids_gpu"]],
                    np.array(on_host)[:, given["swap_block_ids_cpu"]],
                )
                caches = [*map(self.tensor, on_device)]
                self.serve(swap, cache_gpu_tensors=caches, cache_cpu_ptrs=addresses)
                for cache, host, expected in zip(caches, on_host, before[mode], strict=True):
                    np.testing.assert_array_equal(cache.numpy()[given["swap_block_ids_gpu"]], expected)
                    np.testing.assert_array_equal(host[given["swap_block_ids_cpu"]], expected)

    @cpu_only
    def test_each_op_takes_its_tensors_where_fastdeploy_has_them(self):
        """On the CPU a call cannot show this, so the declarations are asked."""
        for release in self.releases():
            for call in calls_of(release):
                if (declaration := self.form(call.op).declaration) and not declaration["host_only"]:
                    places = {
                        param["name"]: stored.on_host
                        for param, stored in zip(declaration["params"], call.arguments, strict=False)
                        if isinstance(stored, StoredTensor) and stored.array.size
                        if param["kind"] != "ignored" and not param["may_stay_on_host"]
                    }
                    self.assertLessEqual(len(set(places.values())), 1, f"{call}: {places}")
