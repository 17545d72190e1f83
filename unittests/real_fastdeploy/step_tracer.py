"""The tracer records, in a test server's worker, every call of one step of each scenario.

The other steps skip the model, which at its real width would keep a CPU busy for hours.
"""

import functools
import itertools
import json
import time
from dataclasses import asdict

import numpy as np
import paddle

from benchmarks.steps.recording import PREFILL, Buffer, Call, Step
from benchmarks.support.shapes import CONTEXT
from benchmarks.support.timer import microseconds
from fastdeploy_ops._drop_in.after_import import after_import
from fastdeploy_ops._drop_in.model.replacements import with_attributes
from fastdeploy_ops._library import declarations, library
from fastdeploy_ops._upstream.calls import has_data, numpy_dtype
from fastdeploy_ops._upstream.modules import RUNNER_MODULE
from unittests.real_fastdeploy import as_on_hopper
from unittests.real_fastdeploy.recorder import HostTensors

# Paddle implements these in C++, so they pass through no function of `_C_ops`.
_METHODS = "__add__ __sub__ __mul__ __truediv__ __mod__ __gt__ __eq__ __setitem__ astype clone copy_ zero_"
_IN_PLACE = "paddle.__setitem__", "paddle.add_", "paddle.assign_out_", "paddle.copy_", "paddle.zero_"
_MOST_KEPT_FLOATS, _TIMED_CALLS, _STEP_SECONDS = 4096, 300, 0.5


def _tensors_in(value):
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in _tensors_in(item)]
    return [value] if has_data(value) else []


def _contents_of(tensor):
    """A row's last number stands for all that equal it at its end."""
    rows = tensor.numpy().reshape((tensor.shape or [1])[0], -1)
    return [row[: np.flatnonzero(row != row[-1]).max(initial=-1) + 2].tolist() for row in rows]


class Tracer:
    def __init__(self):
        self._host_tensors, self._is_tracing, self._answers = HostTensors(), False, None

    def traced(self, name, function):
        @functools.wraps(function)
        def call(*arguments, **keywords):
            if self._answers and name in self._answers:
                return next(self._answers[name])
            if not self._is_tracing:
                return function(*arguments, **keywords)
            self._is_tracing = False
            try:
                return self._record(name, function, arguments, keywords)
            finally:
                self._is_tracing = True

        return call

    def _note_buffer(self, tensor):
        if tensor.data_ptr() in self._memories:
            return
        name, whole = self._named.get(tensor.data_ptr(), ("", tensor))
        has_contents = not name and (
            tensor.is_floating_point() is False or np.prod(tensor.shape) <= _MOST_KEPT_FLOATS
        )
        contents = _contents_of(tensor) if has_contents else None
        buffer = Buffer(name, numpy_dtype(whole), whole.shape, tensor in self._host_tensors, contents, False)
        self._buffers[self._described(tensor)["memory"]] = buffer, tensor.detach()

    def _described(self, value):
        if isinstance(value, list | tuple):
            return [self._described(item) for item in value]
        if has_data(value):
            # No other tensor may get its address.
            self._kept.append(value.detach())
            number = self._memories.setdefault(value.data_ptr(), str(len(self._memories)))
            return {"memory": number, "shape": list(value.shape), "dtype": numpy_dtype(value)}
        return value if isinstance(value, int | float | str | None) else repr(type(value))

    def _record(self, name, function, arguments, keywords):
        given = [*arguments, *keywords.values()]
        for tensor in _tensors_in(given):
            self._note_buffer(tensor)
        returned = function(*arguments, **keywords)
        results = [*returned] if isinstance(returned, list | tuple) else [returned]
        addresses = {tensor.data_ptr() for tensor in _tensors_in(given)}
        is_new = any(tensor.data_ptr() not in addresses for tensor in _tensors_in(results))
        # The rest of Paddle's calls make views.
        if not name.startswith("paddle.") or name in _IN_PLACE or is_new:
            self._calls.append(Call(name, self._described(given), self._described(results), self._layer))
            self._returned.append(returned)
        return returned

    def _call_layer(self, layer, *arguments, **keywords):
        self._layer = len(self._handed_on)
        self._last_layer = functools.partial(paddle.nn.Layer.__call__, layer, *arguments, **keywords)
        results = self._last_layer()
        self._layer = None
        self._handed_on.append(self._described(results))
        return results

    def _python_time(self):
        """Each call of the last layer returns at once what it has returned before."""
        answers = {}
        for call, returned in zip(self._calls, self._returned, strict=True):
            if call.layer == len(self._handed_on) - 1:
                answers.setdefault(call.name, []).append(returned)
        self._answers = {name: itertools.cycle(results) for name, results in answers.items()}
        times = [microseconds(self._last_layer) for _ in range(_TIMED_CALLS)]
        self._answers = None
        return min(times)

    def step(self, runner, execute):
        named = [*runner.model.named_parameters()]
        named += [(f"caches.{index}", cache) for index, cache in enumerate(runner.share_inputs["caches"])]
        self._named = {tensor.data_ptr(): (name, tensor) for name, tensor in named if has_data(tensor)}
        self._memories, self._buffers, self._kept, self._calls, self._returned = {}, {}, [], [], []
        self._layer, self._handed_on = None, []
        layer_class = type(next(layer for layer in runner.model.sublayers() if hasattr(layer, "self_attn")))
        layer_class.__call__ = functools.partialmethod(
            lambda *given, **named: self._call_layer(*given, **named)
        )
        self._is_tracing = True
        execute()
        self._is_tracing = False
        del layer_class.__call__
        for buffer, tensor in self._buffers.values():
            buffer.is_written = buffer.contents is not None and buffer.contents != _contents_of(tensor)
        buffers = {number: buffer for number, (buffer, _) in self._buffers.items()}
        return Step(2, buffers, self._calls, self._handed_on, self._python_time())


def _trace_everything(tracer):
    for entry in declarations():
        setattr(library(), entry, tracer.traced(entry, getattr(library(), entry)))
    for name, function in vars(paddle._C_ops).copy().items():
        if callable(function) and not name.startswith("_"):
            setattr(paddle._C_ops, name, tracer.traced(f"paddle.{name}", function))
    for name in _METHODS.split():
        setattr(paddle.Tensor, name, tracer.traced(f"paddle.{name}", getattr(paddle.Tensor, name)))


def _context_of(runner, kind):
    """Return the mean context of the scenario's requests, or 0 unless all are at their step."""
    added, prefilled, cached = (
        runner.share_inputs[f"seq_lens_{name}"].numpy().ravel()
        for name in ("this_time", "encoder", "decoder")
    )
    if kind == PREFILL:
        return CONTEXT * prefilled.any()
    if prefilled.any() or str((added > 0).sum()) != kind:
        return 0
    return cached[: len(added)][added > 0].mean()


def _without_model(runner, execute):
    config = runner.model_config

    def hidden_states(inputs):
        return inputs and paddle.empty([inputs["ids_remove_padding"].shape[0], 8], "float16")

    def logits(rows, forward_meta):
        numbers = np.full((rows.shape[0], config.vocab_size), -np.inf, np.float32)
        # Both sides then feed the same tokens to their recorded step.
        numbers[np.arange(len(numbers)), 1000 + 701 * np.arange(len(numbers))] = 0
        return paddle.to_tensor(numbers)

    with (
        with_attributes([runner], _execute=hidden_states),
        with_attributes([runner.model], compute_logits=logits),
    ):
        execute()


def trace_steps(folder, scenario, side):
    tracer = Tracer()
    _trace_everything(tracer)
    as_on_hopper.adapt(side, tracer.traced)

    def adapt(module):
        execute_model = module.GPUModelRunner.execute_model

        def execute_or_record(runner, *arguments, **keywords):
            execute, kind = functools.partial(execute_model, runner, *arguments, **keywords), scenario()
            path, context = folder / f"step-{kind}.json", _context_of(runner, kind)
            # Only a worker on the CPU keeps these copies, which speed up its Python.
            for layer in runner.model.sublayers(include_self=True):
                for name in layer._parameters | layer._sub_layers:
                    vars(layer).pop(name, None)
            if context >= CONTEXT and not path.exists():
                path.write_text(json.dumps(asdict(tracer.step(runner, execute))))
            # The trials must come before the first recording.
            elif kind == "1" and context == CONTEXT - 2:
                execute()
            else:
                # A step must last long enough for the engine to schedule the next request.
                time.sleep(0 if context or path.exists() else _STEP_SECONDS)
                _without_model(runner, execute)

        module.GPUModelRunner.execute_model = execute_or_record

    after_import(RUNNER_MODULE, adapt)
