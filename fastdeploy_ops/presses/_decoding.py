"""These presses cut the cache every so many steps."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import paddle
from numpy.typing import NDArray

from fastdeploy_ops._arrays import Array, dot, matmul, where
from fastdeploy_ops._checks import refuse
from fastdeploy_ops.presses import _settings as settings
from fastdeploy_ops.presses._context import Context
from fastdeploy_ops.presses._history import Inputs, newest_of
from fastdeploy_ops.presses._layer import Layer
from fastdeploy_ops.presses._math import received_attention
from fastdeploy_ops.presses._press import Press
from fastdeploy_ops.presses._scorer import ScorerPress
from fastdeploy_ops.presses._wrappers import AdaKVPress, retargeted


def _check_base(caller: str, name: str, press: Any) -> Any:
    if not isinstance(press, ScorerPress | AdaKVPress):
        refuse(caller, name, "a scorer or an AdaKVPress", press, TypeError)
    if press._any("_reads_every_input"):
        refuse(caller, name, "a scorer that needs no inputs of tokens before the buffer", press)
    return press


@dataclass
class _Waiting:
    """These are one layer's calls since it was last cut."""

    calls: int = 0
    buffer: deque[Inputs] = field(default_factory=deque)


@dataclass
class DecodingPress(Press):
    """Decoding cuts each head to `target_size` every `compression_interval` calls after the prefill.

    A scorer that reads queries sees those of the last `hidden_states_buffer_size` calls and the present one.
    """

    base_press: ScorerPress | AdaKVPress = settings.setting(settings.REQUIRED, _check_base)
    compression_interval: int = settings.integer(512, 1)
    target_size: int = settings.integer(2048, 1)
    hidden_states_buffer_size: int = settings.integer(256)

    def after_step(self, layer: Layer) -> None:
        notes, target = layer.context.notes_of(self), self._target(layer)
        waiting = notes.setdefault(layer.index, _Waiting())
        waiting.calls += 1
        waiting.buffer.append(newest_of([layer.inputs], self.base_press.newest_inputs(layer.context)))
        if not self._is_due(layer, waiting.calls) and layer.inputs.rows < target:
            if len(waiting.buffer) > self.hidden_states_buffer_size:
                waiting.buffer.popleft()
            return
        del notes[layer.index]
        # The layer is shared with other presses, so it must see the eviction.
        given, layer.inputs = (
            layer.inputs,
            newest_of(waiting.buffer, self.base_press.newest_inputs(layer.context)),
        )
        if layer.length > target:
            self._cut(layer, retargeted(self.base_press, token_budget=target), waiting.calls)
        layer.inputs = given

    def newest_inputs(self, context: Context) -> int | None:
        return 0 if self._is_built_in else None

    def _target(self, layer: Layer) -> int:
        return self.target_size

    def _is_due(self, layer: Layer, calls: int) -> bool:
        return calls >= self.compression_interval

    def _cut(self, layer: Layer, base: Any, calls: int) -> None:
        if isinstance(base, AdaKVPress):
            base.after_prefill(layer)
        else:
            layer.evict(layer.best(base._scores(layer), base.token_budget))

    def _inner(self) -> Sequence[Press]:
        return (retargeted(self.base_press, token_budget=self.target_size),)

    def _check(self, context: Context, tokens: int) -> None:
        # The base press sees any length.
        super()._check(context, 2**30)


@dataclass
class CompressionRatioDecodingPress(DecodingPress):
    """This is Decoding, whose target is the share 1 - `target_compression_ratio` of all the tokens so far."""

    target_size: int = field(default=1, init=False, repr=False)
    target_compression_ratio: float = settings.setting(0.5, settings.check_ratio)

    def _target(self, layer: Layer) -> int:
        tokens = layer.next_position + layer.context.position_shift
        return max(int(tokens * (1 - self.target_compression_ratio)), 1)


@dataclass
class CAMPress(DecodingPress):
    """CAM is Decoding in which all heads keep the same tokens, and later survivors may get an evicted value.

    Those are the next `merge_budget`. Its chance is the attention that it has had, over the mean of theirs.
    """

    merge_budget: int = settings.integer(32, 1)
    seed: int | None = settings.integer(None, 0, 2**64 - 1)

    def after_step(self, layer: Layer) -> None:
        if not layer._is_even:
            raise ValueError(
                f"{type(self).__name__}: expected heads of equal length, got {layer.lengths.tolist()}"
            )
        totals = layer.context.notes_of(self).setdefault("totals", {})
        weights = received_attention(layer._queries(1), layer._keys, layer._head_lengths).mean(1)
        if (earlier := totals.get(layer.index)) is not None:
            weights[:, : earlier.shape[1]] += earlier[:, : layer.length]
        totals[layer.index] = weights
        super().after_step(layer)

    def draw(self, layer: Layer, count: int) -> NDArray[np.float32]:
        """Return [KV heads, count] numbers from [0, 1). A candidate merges if it draws below its chance."""
        place = layer.index, layer.next_position
        rng = layer.rng() if self.seed is None else np.random.default_rng([self.seed, *place])
        return rng.random((layer.kv_heads, count), np.float32)

    def _is_due(self, layer: Layer, calls: int) -> bool:
        return calls >= self.compression_interval and layer.length > self.target_size

    def _cut(self, layer: Layer, base: Any, calls: int) -> None:
        context, target = layer.context, self.target_size
        scorer = base.press if isinstance(base, AdaKVPress) else base
        scores = scorer._scores(layer).mean(0)
        keep = layer.best(Array.full((layer.kv_heads, layer.length), scores, context.place), target)
        order = keep[0].falling_order()
        # Of equal scores, the later token is a candidate first.
        survivors, evicted = order[:target], order[target:][::-1]
        candidates = evicted.take(scores.take(evicted, 0).falling_order()[:calls], 0)

        totals = context.notes_of(self)["totals"]
        candidate_totals, kept_totals = (
            totals[layer.index].take(places[None], 1) for places in (candidates, survivors)
        )
        ahead = context._places(target) - (survivors < candidates[:, None]).sum(1)[:, None]
        is_target = (ahead >= 0) & (ahead < self.merge_budget)
        counts = is_target.sum(1).at_least(1)
        chances = candidate_totals / (dot(is_target, kept_totals[:, None]) / counts)
        merges = Array.from_host(self.draw(layer, len(candidates)), context.place) < chances
        spread = where(is_target, (merges / counts)[..., None], 0)
        added = matmul(
            spread, layer._values.take(candidates[None], 1).astype(paddle.float32), transpose_a=True
        )
        values = layer._values.take(survivors[None], 1) + added
        layer.evict(keep)
        layer._replace_values(values)
        totals[layer.index] = kept_totals
