"""DMS has a threshold in place of a budget."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fastdeploy_ops._arrays import Array, concatenate
from fastdeploy_ops.presses import _settings as settings
from fastdeploy_ops.presses._context import Context
from fastdeploy_ops.presses._ends import ends_of
from fastdeploy_ops.presses._layer import Layer
from fastdeploy_ops.presses._press import Press
from fastdeploy_ops.presses._scorer import ScorerPress
from fastdeploy_ops.presses._wrappers import a_scorer


@dataclass
class DMSPress(Press):
    """DMS evicts the tokens that score below `threshold`, once they leave the last `sliding_window_size`.

    With `decoding`, the tokens of later calls are scored and tested too, so scores must mean the same in
    every call. The ratio of `press` is ignored.
    """

    press: ScorerPress = a_scorer()
    threshold: float = settings.number(settings.REQUIRED, -np.inf, np.inf)
    sliding_window_size: int = settings.integer(128)
    decoding: bool = settings.flag(False)
    _latest = 0.0

    @property
    def compression_ratio(self) -> float:
        """This is the share that the latest request has lost."""
        return self._latest

    @property
    def acts_while_decoding(self) -> bool:
        return self.decoding

    def after_prefill(self, layer: Layer) -> None:
        scores = self._scores(layer)
        layer.best(scores, 0)  # It reports NaN.
        if not layer._is_even:
            shortfalls = layer.context._array(layer.length - layer.lengths)[:, None]
            scores = scores.take(layer.context._places(layer.length) - shortfalls, 1)
        self._test(layer, scores)

    def after_step(self, layer: Layer) -> None:
        if not self.decoding:
            return
        context = layer.context
        new_scores = self._scores(layer.newest(layer._history.step_tokens))
        self._test(layer, concatenate([context.notes_of(self)[layer.index], new_scores], 1))
        if layer.index == context.layers - 1:
            self._finish(context)

    def _scores(self, layer: Layer) -> Array:
        if layer.span <= self.press._shortest[0]:
            return Array.full((layer.kv_heads, layer.length), np.inf, layer.context.place)
        return self.press._scores(layer)

    def _test(self, layer: Layer, scores: Array) -> None:
        """The scores are those of each head's newest tokens, which have yet to be tested."""
        context, waiting = layer.context, scores.shape[1]
        leaving = max(waiting - self.sliding_window_size, 0)
        if self.decoding:
            context.notes_of(self)[layer.index] = scores[:, leaving:].copy()
        if not leaving:
            return
        columns = context._places(layer.length) - context._array(layer.lengths - waiting)[:, None]
        keep = ~((columns >= 0) & (columns < leaving) & (scores.take(columns, 1) < self.threshold))
        if not self.sliding_window_size:
            keep = keep | (~(keep & layer._exists()).sum() & ends_of(layer, 0, 1))
        layer.evict(keep)

    def _finish(self, context: Context) -> None:
        fed = max(context._histories[0].fed, 1)
        self._latest = 1 - float(context.cache.lengths(context.slot).mean()) / fed

    def _inner(self) -> Sequence[Press]:
        return (self.press,)

    def _check(self, context: Context, tokens: int) -> None:
        self.press._check_scoring(context)
