"""Compression while tokens are generated."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import paddle

from fastdeploy_ops._checks import refuse
from fastdeploy_ops.presses import _settings as settings
from fastdeploy_ops.presses._context import Context, Inputs
from fastdeploy_ops.presses._layer import Layer
from fastdeploy_ops.presses._press import Press, ScorerPress
from fastdeploy_ops.presses._wrappers import AdaKVPress, retargeted


def _check_base(caller: str, name: str, press: Any) -> Any:
    if not isinstance(press, ScorerPress | AdaKVPress):
        refuse(caller, name, "a scorer or an AdaKVPress", press, TypeError)
    if press._any("_reads_every_input"):
        refuse(caller, name, "a scorer that needs no inputs of tokens before the buffer", press)
    return press


@dataclass
class _Waiting:
    """One layer's calls since it was last cut."""

    calls: int = 0
    buffer: deque[Inputs] = field(default_factory=deque)


@dataclass
class DecodingPress(Press):
    """Leaves the prefill alone, and cuts each head to `target_size` every `compression_interval` calls.

    A scorer that reads queries sees those of the last `hidden_states_buffer_size` calls and the present one.
    """

    base_press: ScorerPress | AdaKVPress = settings.setting(settings.REQUIRED, _check_base)
    compression_interval: int = settings.integer(512, 1)
    target_size: int = settings.integer(2048, 1)
    hidden_states_buffer_size: int = settings.integer(256)
    _watches_steps = True
    _uses_paddle_kernels = True

    def _inner(self) -> Sequence[Press]:
        return (retargeted(self.base_press, token_budget=self.target_size),)

    def _check(self, context: Context, tokens: int) -> None:
        # The base press sees any length, and copes with short ones.
        super()._check(context, 2**30)

    def _after_step(self, layer: Layer) -> None:
        notes = layer.context.notes_of(self)
        waiting = notes.setdefault(layer.index, _Waiting())
        waiting.calls += 1
        # A view would keep the whole batch's rows alive.
        waiting.buffer.append(Inputs(*(None if rows is None else rows.clone() for rows in layer.inputs)))
        if waiting.calls < self.compression_interval and layer.inputs.rows < self.target_size:
            if len(waiting.buffer) > self.hidden_states_buffer_size:
                waiting.buffer.popleft()
            return
        del notes[layer.index]
        columns = zip(*waiting.buffer, strict=True)
        inputs = Inputs(*(None if any(x is None for x in rows) else paddle.concat(rows) for rows in columns))
        buffered = Layer(layer.context, layer.index, inputs, is_prefill=False)
        base: Any = self._inner()[0]
        if isinstance(base, AdaKVPress):
            base._after_prefill(buffered)
        elif buffered.length > self.target_size:
            buffered.evict(buffered.best(base._scores(buffered), self.target_size))
