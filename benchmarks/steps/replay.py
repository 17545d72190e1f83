"""A replay makes a recorded step's calls again, with as many layers as the real model has."""

import functools
import itertools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import paddle
from numpy.typing import NDArray
from paddle import Tensor

from benchmarks.step import restorable
from benchmarks.steps.kernels import Kernels
from benchmarks.steps.recording import Buffer, Call, Step
from benchmarks.steps.weights import Weights
from benchmarks.support.timing import on_gpu

# A step changes the larger ones too, but only in the tokens that they hold.
_MOST_RESTORED_NUMBERS = 4096
_ALIGNMENT = 16


def tensors_in(value: Any) -> Iterator[dict[str, Any]]:
    if isinstance(value, dict):
        yield value
    elif isinstance(value, list):
        for item in value:
            yield from tensors_in(item)


def _array_of(buffer: Buffer, size: int) -> NDArray[Any]:
    """The array is flat. `copy_` can make a tensor larger than it was before the step."""
    assert buffer.contents is not None
    width = math.prod(buffer.shape[1:])
    flat = np.zeros(-(-size // _ALIGNMENT) * _ALIGNMENT, buffer.dtype)
    for index, row in enumerate(buffer.contents):
        flat[index * width :][:width] = row[-1]
        flat[index * width :][: len(row)] = row
    return flat


class Replay:
    """Each call of a replay starts from the recorded state.

    Attributes:
        logits: The head's results in the latest call.
        last_layer: The last layer's calls in it, with their arguments.
    """

    def __init__(self, step: Step, kernels: Kernels, weights: Weights) -> None:
        self._step, self._kernels, self._weights = step, kernels, weights
        self._named = {buffer.name: buffer for buffer in step.buffers.values()}
        self._views: dict[tuple[Any, ...], Tensor] = {}
        self._results: dict[str, Tensor] = {}
        self._place_state()
        calls = [call for call in step.calls if not self._is_on_host(call)]
        self._parts = [list(part) for _, part in itertools.groupby(calls, lambda call: call.layer)]
        self.logits: Tensor | None = None
        self.last_layer: list[functools.partial[Any]] = []

    def _is_on_host(self, call: Call) -> bool:
        buffers = (self._step.buffers.get(tensor["memory"]) for tensor in tensors_in(call.arguments))
        return all(buffer and buffer.on_host for buffer in buffers)

    def _place_state(self) -> None:
        buffers = {number: one for number, one in self._step.buffers.items() if one.contents is not None}
        sizes = {number: math.prod(buffer.shape) for number, buffer in buffers.items()}
        for tensor in tensors_in([call.arguments for call in self._step.calls]):
            if (number := tensor["memory"]) in sizes:
                sizes[number] = max(sizes[number], math.prod(tensor["shape"]))
        self._state: dict[str, Tensor] = {}
        restored: dict[str, dict[str, NDArray[Any]]] = {}
        for number, buffer in buffers.items():
            array = _array_of(buffer, sizes[number])
            if buffer.on_host:
                place = paddle.CUDAPinnedPlace() if on_gpu() else paddle.CPUPlace()
                self._state[number] = paddle.to_tensor(array[: sizes[number]], place=place)
            elif array.size <= _MOST_RESTORED_NUMBERS and buffer.dtype != "float32":
                restored.setdefault(buffer.dtype, {})[number] = array
            else:
                self._state[number] = paddle.to_tensor(array)
        self._restores = []
        for dtype, arrays in restored.items():
            views, restore = restorable(arrays, dtype)
            self._state |= views
            self._restores.append(restore)

    def _view_of(self, tensor: dict[str, Any], repeat: int) -> Tensor:
        number, shape = tensor["memory"], tensor["shape"]
        buffer = self._step.buffers[number]
        if buffer.on_host:
            # Paddle 2.6 makes no view of pinned memory.
            numbers = self._state[number].numpy()[: math.prod(shape)].reshape(shape)
            return paddle.to_tensor(numbers, place=self._state[number].place)
        if number in self._state:
            return self._state[number][: math.prod(shape)].reshape(shape)
        whole = self._weights.get(
            buffer, repeat if buffer.name else 0, self._named, self._kernels["machete_prepack_B"]
        )
        return whole if tensor["dtype"] == buffer.dtype else whole.view(tensor["dtype"]).reshape(shape)

    def _argument(self, value: Any, repeat: int) -> Any:
        if isinstance(value, list):
            return [self._argument(item, repeat) for item in value]
        if not isinstance(value, dict):
            return value
        number = value["memory"]
        if number in self._step.buffers:
            key = number, repeat if self._step.buffers[number].name else 0, value["dtype"], *value["shape"]
            if key not in self._views:
                self._views[key] = self._view_of(value, repeat)
            return self._views[key]
        # `copy_` gives new memory to a tensor that is too small.
        if number not in self._results:
            self._results[number] = paddle.empty(value["shape"], value["dtype"])
        result = self._results[number]
        return result if result.shape == value["shape"] else result.reshape(value["shape"])

    def _run(self, calls: list[Call], repeat: int = 0) -> list[functools.partial[Any]]:
        made = []
        for call in calls:
            made.append(functools.partial(self._kernels[call.name], *self._argument(call.arguments, repeat)))
            returned = made[-1]()
            results = returned if isinstance(returned, list | tuple) else [returned]
            for recorded, result in zip(call.results, results, strict=False):
                if isinstance(recorded, dict) and paddle.is_tensor(result):
                    self._results[recorded["memory"]] = result
            buffers = (self._step.buffers.get(tensor["memory"]) for tensor in tensors_in(call.arguments))
            if call.layer is None and any(buffer and "lm_head" in buffer.name for buffer in buffers):
                self.logits = returned
        return made

    def forget(self) -> None:
        """Paddle cannot free one graph's memory while it captures another."""
        self.logits, self.last_layer = None, []

    def __call__(self) -> None:
        for restore in self._restores:
            restore()
        before, first_layer, later_layer, after = self._parts
        self._run(before + first_layer)
        for repeat in range(self._step.layers - 1):
            if repeat > 0:
                for taken, given in zip(*self._step.handed_on, strict=True):
                    if taken:
                        self._results[taken["memory"]] = self._results[given["memory"]]
            self.last_layer = self._run(later_layer, repeat)
        self._run(after)
        self._results.clear()
