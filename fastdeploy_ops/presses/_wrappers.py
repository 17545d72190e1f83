"""These presses apply other presses."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import paddle

from fastdeploy_ops._arrays import Array
from fastdeploy_ops._checks import refuse
from fastdeploy_ops.presses import _settings as settings
from fastdeploy_ops.presses._context import Context
from fastdeploy_ops.presses._heads import Heads, Marks
from fastdeploy_ops.presses._layer import Layer
from fastdeploy_ops.presses._press import Press
from fastdeploy_ops.presses._scorer import ScorerPress

AnyPress = TypeVar("AnyPress", bound=Press)


def check_scorer(caller: str, name: str, press: Any) -> Any:
    if not isinstance(press, ScorerPress):
        refuse(caller, name, "a scorer", press, TypeError)
    if getattr(press, "shared_budget", False):
        refuse(caller, name, "a scorer without shared_budget, since only its scores are used", press)
    return press


def a_scorer() -> Any:
    return settings.setting(settings.REQUIRED, check_scorer)


def retargeted(press: AnyPress, **target: Any) -> AnyPress:
    """Return a copy with another `compression_ratio` or `token_budget`. The original may be in use."""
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
    """A wrapper's `compression_ratio` and `token_budget` are those of `press`."""

    press: ScorerPress = a_scorer()
    compression_ratio = _of_inner("compression_ratio")
    token_budget = _of_inner("token_budget")

    def _inner(self) -> Sequence[Press]:
        return (self.press,)

    def after_prefill(self, layer: Layer) -> None:
        if self.press._compresses(layer):
            self._cut(layer)

    def _cut(self, layer: Any) -> None:
        raise NotImplementedError


@dataclass
class AdaKVPress(Wrapper):
    """A layer's heads share one budget. Each is sure of the share `alpha_safeguard` of its even part."""

    alpha_safeguard: float = settings.number(0.2, 0, 1)

    @property
    def compresses_batches(self) -> bool:
        return self._is_built_in and self.press.compresses_batches

    def _cut_together(self, layers: Sequence[Layer]) -> Sequence[Layer]:
        return self.press._cut_together(layers, self._cut) if self._is_built_in else layers

    def _cut(self, heads: Heads) -> None:
        heads.evict(adaptive_marks(heads, self.press, self.press._scores(heads), self.alpha_safeguard))


def adaptive_marks(heads: Heads, press: ScorerPress, scores: Array, safeguard: float) -> Array:
    even = press._kept_of(heads.lengths)
    safe = np.maximum((even * safeguard).astype(np.int64), safeguard > 0)
    budgets = even.sum(-1)
    if press.token_budget:
        budgets = np.full_like(budgets, press.token_budget * heads.kv_heads)
    return heads._best_across_heads(scores, budgets, forced=heads.best(scores, safe))


@dataclass
class ChunkPress(Wrapper):
    """This press compresses each run of `chunk_length` tokens as if it were the whole context.

    With `kvpress_positions`, a chunk's queries are rotated as kvpress does it, not to their own positions.
    """

    chunk_length: int = settings.integer(1024, 1)
    kvpress_positions: bool = settings.flag(False)

    def _check(self, context: Context, tokens: int) -> None:
        too_few, name = self.press._shortest
        if self.press._ratio_of(tokens) and self.chunk_length <= too_few:
            refuse(
                type(self.press).__name__, name, f"fewer than a chunk's {self.chunk_length} tokens", too_few
            )
        super()._check(context, tokens)

    def _inputs_read(self, context: Context) -> int | None:
        return 0 if self.press.newest_inputs(context) == 0 else None

    def _cut(self, layer: Layer) -> None:
        keep = Array.full((layer.kv_heads, layer.length), False, layer.context.place, paddle.bool)
        counts = np.zeros_like(layer.lengths)
        for heads, part in even_parts(layer):
            counts[heads] = self._mark(part, keep[heads])
        layer.evict(Marks(keep, counts))

    def _mark(self, layer: Layer, keep: Array) -> int:
        bounds = np.array([*range(0, layer.length, self.chunk_length), layer.length])
        counts = self.press._kept_of(np.diff(bounds))
        if budget := self.token_budget:
            counts = np.diff(bounds * min(budget, layer.length) // layer.length)
        for start, end, count in zip(bounds.tolist(), bounds[1:].tolist(), counts.tolist(), strict=False):
            chunk = layer.part(start, end)
            press = retargeted(self.press, token_budget=max(count, 1)) if budget else self.press
            scores = press._scores(chunk.as_newest() if self.kvpress_positions else chunk)
            keep[:, start:end] = chunk.best(scores, count)
        return int(counts.sum())


def even_parts(layer: Layer) -> list[tuple[slice, Layer]]:
    """Return the layer if its heads are equally long, or else each head that has tokens."""
    if layer._is_even:
        return [(slice(0, layer.kv_heads), layer)]
    heads = [(slice(head, head + 1), tokens) for head, tokens in enumerate(layer.lengths.tolist()) if tokens]
    return [(head, layer.part(0, tokens, head)) for head, tokens in heads]


@dataclass
class KeyRerotationPress(Wrapper):
    """This press turns the surviving keys to consecutive positions. Later tokens continue from there."""

    def _cut(self, layer: Layer) -> None:
        layer.evict(layer.best(self.press._scores(layer), self.press._kept_of(layer.lengths)))
        rerotate(self, layer)


def rerotate(press: Press, layer: Layer) -> None:
    context, keys = layer.context, layer._keys
    places = Array.full(keys.shape[:2], context._places(layer.length), context.place, paddle.int32)
    moves = (layer._positions - places).at_least(0).astype(paddle.int64).reshape(-1)
    tables = context._tables(0, layer.span, gain=1, sign=-1)
    turned = context._turned(keys.tensor(len(moves), keys.shape[2]), moves.tensor(), *tables)
    layer._replace_keys(Array(turned, keys.shape), places)
    longest = context.notes_of(press)
    longest[layer.index] = layer.length
    context.position_shift = max(longest.values()) - layer.next_position


def _check_ratios(caller: str, name: str, ratios: Any) -> list[float]:
    if not isinstance(ratios, Sequence | np.ndarray) or not len(ratios):
        refuse(caller, name, "a list with a ratio for each layer", ratios, TypeError)
    return [settings.check_ratio(caller, name, ratio) for ratio in ratios]


@dataclass
class PerLayerCompressionPress(Press):
    """This press applies `press` with a separate ratio for each layer."""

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

    def after_prefill(self, layer: Layer) -> None:
        retargeted(self.press, compression_ratio=self.compression_ratios[layer.index]).after_prefill(layer)
