"""The recorder saves, in a test server's process, the first call of each kind that our ops serve."""

import functools
import os
import pickle

import numpy as np
import paddle

from fastdeploy_ops._drop_in.op_replacement import OpReplacement
from fastdeploy_ops._upstream.calls import has_data, numpy_dtype
from fastdeploy_ops._upstream.records import RECORDS
from fastdeploy_ops._upstream.records.attention.calls import slot_lengths, used_tokens
from unittests.support.recordings import RecordedCall, StoredTensor

_SLOT_STATE = "seq_lens_encoder", "seq_lens_decoder", "seq_lens_this_time", "stop_flags", "accept_num"
_CREATORS = "to_tensor", "full", "zeros", "empty", "full_like", "zeros_like", "empty_like"
_MEMORY_OPS = "set_data_ipc", "share_external_data", "swap_cache_all_layers"
# A receiver leaves this in its first word if there is no message.
_NO_MESSAGE = -2
MESSAGES = 4


class HostTensors:
    """Without a GPU every tensor is on the CPU. This notes those that FastDeploy asked to have there."""

    def __init__(self):
        self._by_address = {}  # It keeps them, so that no other tensor gets such an address.
        for method in ("cpu", "pin_memory"):
            setattr(paddle.Tensor, method, self._noting(getattr(paddle.Tensor, method), always=True))
        for owner, name in ((paddle.Tensor, "to"), *((paddle, name) for name in _CREATORS)):
            setattr(owner, name, self._noting(getattr(owner, name), always=False))

    def _noting(self, function, always):
        @functools.wraps(function)
        def noting(*arguments, **keywords):
            result = function(*arguments, **keywords)
            if always or any(map(_names_the_host, (*arguments, *keywords.values()))):
                self.note(result)
            return result

        return noting

    def note(self, tensor):
        if has_data(tensor):
            self._by_address[tensor.data_ptr()] = tensor

    def __contains__(self, tensor):
        return has_data(tensor) and tensor.data_ptr() in self._by_address


def _names_the_host(value):
    return type(value) is paddle.CPUPlace or (isinstance(value, str) and value == "cpu")


def is_queue_op(op):
    return bool(RECORDS[op].not_shadowed == "queue")


def _stored(value, host_tensors):
    if isinstance(value, list | tuple):
        return [_stored(item, host_tensors) for item in value]
    if not paddle.is_tensor(value):
        return value.copy() if isinstance(value, np.ndarray) else value
    array = value.numpy().copy() if has_data(value) else np.zeros(value.shape, numpy_dtype(value))
    return StoredTensor(array, value in host_tensors, not value.is_contiguous())


def _note_shared_memory(values, stored):
    tensors = {at: value for at, value in enumerate(values) if has_data(value) and value.is_contiguous()}
    for at, tensor in tensors.items():
        same = [other for other in tensors if tensors[other].data_ptr() == tensor.data_ptr()]
        largest = max(same, key=lambda other: stored[other].array.size)
        stored[at].shares = None if largest == at else largest


def _blank_what_is_unread(call, names):
    """Stale cache blocks and unused positions would be most of the file."""
    tensors = dict(zip(names, call.arguments, strict=True))
    if call.op.startswith("append_attention"):
        arrays = {name: value.array for name, value in tensors.items() if isinstance(value, StoredTensor)}
        is_used = used_tokens(arrays)[:, None, :, None]
        for name in ("key_cache", "value_cache"):
            for cache in (arrays[name], call.written.get(names.index(name), arrays[name])):
                np.copyto(cache, 0, where=~is_used)
        arrays["rotary_embs"][..., slot_lengths(arrays).max() :, :, :] = 0
    if call.op.startswith("eagle_get") and len(call.results) == 2:
        rows, count = call.results
        rows.array[count.array.item() :] = 0  # Nothing has written these.
    if call.op in _MEMORY_OPS:
        call.written, call.results = {}, []
        for value in call.arguments[0] if isinstance(call.arguments[0], list) else call.arguments[:1]:
            value.array[...] = 0


def _kind_of(call, names):
    """Calls of one kind write the same arguments, and have the same options and states of slots."""
    given = dict(zip(names, call.arguments, strict=False))
    states = [given[name].array.ravel() for name in _SLOT_STATE if isinstance(given.get(name), StoredTensor)]
    slots = frozenset(zip(*(np.clip(state, 0, 2).tolist() for state in states), strict=False))
    options = tuple(value if isinstance(value, bool | str | None) else 0 for value in call.arguments)
    has_stops = "stop_seqs_len" in given and bool(given["stop_seqs_len"].array.any())
    return call.op, tuple(call.keywords), tuple(call.written), options, slots, has_stops, given.get("mode")


def record_calls(folder, scenario):
    serve, host_tensors, seen, messages = OpReplacement.serve, HostTensors(), set(), []

    def recording(self, arguments, keywords):
        values = [*arguments, *keywords.values()]
        stored = _stored(values, host_tensors)
        returned = serve(self, arguments, keywords)
        results = (
            list(returned) if isinstance(returned, list | tuple) else [returned] * (returned is not None)
        )
        if self.tally.name == "get_stop":
            host_tensors.note(returned)
        written = {
            at: after.array
            for at, (before, after) in enumerate(zip(stored, _stored(values, host_tensors), strict=True))
            if isinstance(before, StoredTensor) and before.array.tobytes() != after.array.tobytes()
        }
        call = RecordedCall(
            "", "", scenario(), self.tally.name, stored, list(keywords), written, _stored(results, ())
        )
        names = [*self._form.parameters[: len(arguments)], *keywords]
        kind = _kind_of(call, names)
        if is_queue_op(call.op):
            # The first messages are kept in their order, so that each sender's call has its receiver's.
            is_empty = "get_output" in call.op and values[0].numpy().flat[0] == _NO_MESSAGE
            is_other_rank = "rank_id" in names and values[names.index("rank_id")] != 0
            if is_empty or is_other_rank or call.scenario != "short" or len(messages) == MESSAGES:
                return returned
            messages.append(kind := (call.op, len(messages)))
        if (kind, call.scenario) not in seen:
            seen.add((kind, call.scenario))
            _note_shared_memory(values, stored)
            _blank_what_is_unread(call, names)
            with (folder / f"calls-{os.getpid()}").open("ab") as file:
                file.write(pickle.dumps((kind, call)))
        return returned

    OpReplacement.serve = recording


def recorded_in(folder):
    """Yield each call that the server's processes saved, with its kind."""
    for path in sorted(folder.glob("calls-*")):
        with path.open("rb") as file:
            while file.peek():
                yield pickle.load(file)
