"""Presses that apply other presses."""

import copy
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import paddle
from paddle import Tensor

from fastdeploy_ops._checks import refuse
from fastdeploy_ops.presses import _settings as settings
from fastdeploy_ops.presses._context import Context
from fastdeploy_ops.presses._layer import Layer
from fastdeploy_ops.presses._math import output_norms
from fastdeploy_ops.presses._press import Press, ScorerPress, best_overall
from fastdeploy_ops.presses._replayed import KVzipPress

AnyPress = TypeVar("AnyPress", bound=Press)


def a_scorer() -> Any:
    return settings.instance(settings.REQUIRED, "a scorer", ScorerPress)


def retargeted(press: AnyPress, **target: Any) -> AnyPress:
    """A copy with another `compression_ratio` or `token_budget`. The original may be serving others."""
    twin: Any = copy.copy(press)
    if isinstance(twin, Wrapper):
        twin.press = retargeted(twin.press, **target)
    else:
        for name, value in target.items():
            setattr(twin, name, value)
    return twin  # type: ignore[no-any-return]


def _of_inner(name: str) -> Any:
    return property(
        lambda self: getattr(self.press, name), lambda self, value: setattr(self.press, name, value)
    )


@dataclass
class Wrapper(Press):
    """Its `compression_ratio` and `token_budget` are those of `press`."""

    press: ScorerPress = a_scorer()
    compression_ratio = _of_inner("compression_ratio")
    token_budget = _of_inner("token_budget")

    def _inner(self) -> Sequence[Press]:
        return (self.press,)

    def _after_prefill(self, layer: Layer) -> None:
        if self.press._ratio_of(layer.length):
            self._cut(layer)

    def _cut(self, layer: Layer) -> None:
        raise NotImplementedError


@dataclass
class AdaKVPress(Wrapper):
    """A layer's heads share one budget. Each is sure of the share `alpha_safeguard` of its even part."""

    alpha_safeguard: float = settings.number(0.2, 0, 1)

    def _cut(self, layer: Layer) -> None:
        scores = self.press._scores(layer)
        even = self.press._kept_of(layer.lengths)
        safe = np.maximum((even * self.alpha_safeguard).astype(np.int64), self.alpha_safeguard > 0)
        budget = self.token_budget * layer.kv_heads if self.token_budget else int(even.sum())
        layer.evict(best_overall([layer], scores, budget, forced=layer.best(scores, safe)))


@dataclass
class ChunkPress(Wrapper):
    """Compresses each run of `chunk_length` tokens as if it were the whole context.

    With `kvpress_positions`, a chunk's queries are rotated as kvpress does it, not to their own positions.
    """

    chunk_length: int = settings.integer(1024, 1)
    kvpress_positions: bool = settings.flag(False)
    _uses_paddle_kernels = True

    def _check(self, context: Context, tokens: int) -> None:
        if self.press._ratio_of(tokens):
            self.press._check_scoring(context, min(tokens, self.chunk_length))

    def _cut(self, layer: Layer) -> None:
        if (layer.lengths == layer.length).all():
            return layer.evict(self._marks(layer))
        keep = np.zeros((layer.kv_heads, layer.length), bool)
        for head, tokens in enumerate(layer.lengths.tolist()):
            if tokens:
                keep[head, :tokens] = self._marks(layer.part(0, tokens, slice(head, head + 1)))
        layer.evict(keep)

    def _marks(self, layer: Layer) -> Any:
        bounds = np.array([*range(0, layer.length, self.chunk_length), layer.length])
        counts = self.press._kept_of(np.diff(bounds))
        if budget := self.token_budget:
            counts = np.diff(bounds * min(budget, layer.length) // layer.length)
        marks = []
        for start, end, count in zip(bounds.tolist(), bounds[1:].tolist(), counts.tolist(), strict=False):
            chunk = layer.part(start, end)
            press = retargeted(self.press, token_budget=max(count, 1)) if budget else self.press
            scores = press._scores(chunk.as_newest() if self.kvpress_positions else chunk)
            marks.append(chunk.best(scores, count).numpy())
        return np.hstack(marks)


@dataclass
class KeyRerotationPress(Wrapper):
    """Turns the surviving keys to consecutive positions. Later tokens continue from there."""

    _uses_paddle_kernels = True

    def _cut(self, layer: Layer) -> None:
        context = layer.context
        layer.evict(layer.best(self.press._scores(layer), self.press._kept_of(layer.lengths)))
        places = np.tile(np.arange(layer.length), (layer.kv_heads, 1))
        keys = context.rotate(layer.keys.flatten(0, 1), (places - layer.positions).ravel(), gain=1)
        layer.replace_keys(keys.reshape(layer.keys.shape), places)
        longest = context.notes_of(self)
        longest[layer.index] = layer.length
        context.position_shift = max(longest.values()) - layer.next_position


@dataclass(init=False, repr=False, eq=False)
class CriticalKVPress(Wrapper, ScorerPress):
    """After the best tokens of `press`, weighs its scores by each value's effect on the layer's output."""

    epsilon: float = settings.number(1e-4)
    first_stage_ratio: float = settings.number(0.5, 0, 1)
    _uses_paddle_kernels = True

    def __init__(self, press: ScorerPress, epsilon: float = 1e-4, first_stage_ratio: float = 0.5) -> None:
        self.press = press
        self.epsilon = epsilon
        self.first_stage_ratio = first_stage_ratio

    def __repr__(self) -> str:
        return f"CriticalKVPress({self.press}, {self.epsilon}, {self.first_stage_ratio})"

    __eq__ = object.__eq__
    __setattr__ = Press.__setattr__
    _after_prefill = ScorerPress._after_prefill

    @property
    def _shortest(self) -> tuple[int, str]:
        return self.press._shortest

    def _check_scoring(self, context: Context, tokens: int) -> None:
        self.press._check_scoring(context, tokens)

    def score(self, layer: Layer) -> Tensor:
        scores = self.press._scores(layer)
        kept = self.token_budget or (1 - self.compression_ratio) * layer.length
        first = layer.best(scores, int(kept * self.first_stage_ratio))
        others = (scores + self.epsilon) * output_norms(layer, 1).mean(1)
        return paddle.where(first, paddle.full_like(others, float(np.finfo(np.float32).max)), others)


def _check_ratios(caller: str, name: str, ratios: Any) -> list[float]:
    if not isinstance(ratios, Sequence | np.ndarray) or not len(ratios):
        refuse(caller, name, "a list with a ratio for each layer", ratios, TypeError)
    return [settings.check_ratio(caller, name, ratio) for ratio in ratios]


@dataclass
class PerLayerCompressionPress(Press):
    """Applies `press` with a ratio of its own for each layer."""

    press: ScorerPress = a_scorer()
    compression_ratios: Sequence[float] = settings.setting(settings.REQUIRED, _check_ratios)

    @property
    def compression_ratio(self) -> float:
        return float(np.mean(self.compression_ratios))

    def _inner(self) -> Sequence[Press]:
        return (retargeted(self.press, compression_ratio=max(self.compression_ratios)),)

    def _check(self, context: Context, tokens: int) -> None:
        if (count := len(self.compression_ratios)) != context.layers:
            refuse(
                type(self).__name__, "compression_ratios", f"one for each of {context.layers} layers", count
            )
        super()._check(context, tokens)

    def _after_prefill(self, layer: Layer) -> None:
        retargeted(self.press, compression_ratio=self.compression_ratios[layer.index])._after_prefill(layer)


def _check_presses(caller: str, name: str, presses: Any) -> list[Press]:
    if not isinstance(presses, Sequence) or not all(isinstance(press, Press) for press in presses):
        refuse(caller, name, "a list of presses", presses, TypeError)
    for press in presses:
        if isinstance(press, AdaKVPress | KVzipPress):
            refuse(caller, name, "presses other than AdaKV, KVzip and RestoreKV", type(press).__name__)
    return list(presses)


@dataclass
class ComposedPress(Press):
    """Applies each press to what the one before it left. Those that evict in `finish` come last."""

    presses: Sequence[Press] = settings.setting(settings.REQUIRED, _check_presses)

    @property
    def compression_ratio(self) -> float:
        return 1 - math.prod(1.0 - getattr(press, "compression_ratio", 0) for press in self.presses)

    def _inner(self) -> Sequence[Press]:
        return self.presses

    def _after_prefill(self, layer: Layer) -> None:
        for press in self.presses:
            press._after_prefill(layer)

    def _after_step(self, layer: Layer) -> None:
        for press in self.presses:
            press._after_step(layer)

    def finish(self, context: Context) -> None:
        for press in self.presses:
            press.finish(context)
