"""These presses weigh a scorer's choices by each value's effect on the layer's output."""

from dataclasses import dataclass

import numpy as np

from fastdeploy_ops._arrays import FLOAT32_MAX, Array, where
from fastdeploy_ops.cache._blocks import Ints
from fastdeploy_ops.presses import _settings as settings
from fastdeploy_ops.presses._context import Context
from fastdeploy_ops.presses._ends import Ends
from fastdeploy_ops.presses._layer import Layer
from fastdeploy_ops.presses._math import output_norms
from fastdeploy_ops.presses._press import Press
from fastdeploy_ops.presses._scorer import ScorerPress
from fastdeploy_ops.presses._wrappers import Wrapper, adaptive_marks


def _in_two_stages(
    layer: Layer, press: ScorerPress, scores: Array, first: Array | int, epsilon: float
) -> Array:
    """Give each head's `first` best tokens the top score, and weigh the others."""
    # The host does not know counts that are on the device, so it assumes the smallest.
    ordered = press._ends_first(layer, scores, first if isinstance(first, int) else 0)
    return where(layer.best(ordered, first), FLOAT32_MAX, (scores + epsilon) * output_norms(layer, 1).mean(1))


@dataclass(init=False, repr=False, eq=False)
class CriticalKVPress(Wrapper, ScorerPress):
    """CriticalKV keeps the best tokens of `press`, and weighs the others by their effect on the output."""

    epsilon: float = settings.number(1e-4)
    first_stage_ratio: float = settings.number(0.5, 0, 1)

    def __init__(self, press: ScorerPress, epsilon: float = 1e-4, first_stage_ratio: float = 0.5) -> None:
        self.press = press
        self.epsilon = epsilon
        self.first_stage_ratio = first_stage_ratio

    def __repr__(self) -> str:
        return f"CriticalKVPress({self.press}, {self.epsilon}, {self.first_stage_ratio})"

    __eq__ = object.__eq__
    __setattr__ = Press.__setattr__
    _cut = ScorerPress._cut  # type: ignore[assignment]

    @property
    def _shortest(self) -> tuple[int, str]:
        return self.press._shortest

    def _protected(self, lengths: Ints) -> Ends | None:
        return self.press._protected(lengths)

    def _check_scoring(self, context: Context) -> None:
        self.press._check_scoring(context)

    def _score(self, layer: Layer) -> Array:
        kept = self.token_budget or (1 - self.compression_ratio) * layer.length
        return _in_two_stages(
            layer,
            self.press,
            self.press._formula_scores(layer),
            int(kept * self.first_stage_ratio),
            self.epsilon,
        )


@dataclass
class CriticalAdaKVPress(Wrapper):
    """AdaKV decides how many tokens each head keeps, and CriticalKV which."""

    alpha_safeguard: float = settings.number(0.2, 0, 1)
    epsilon: float = settings.number(1e-4)
    first_stage_ratio: float = settings.number(0.5, 0, 1)

    def _cut(self, layer: Layer) -> None:
        scores = self.press._scores(layer)
        counts = adaptive_marks(layer, self.press, scores, self.alpha_safeguard).sum(1)
        safe = (self.press._kept_of(layer.lengths) * self.alpha_safeguard).astype(np.int64)
        first = (counts * self.first_stage_ratio).at_least(layer.context._array(safe))
        layer.evict(layer.best(_in_two_stages(layer, self.press, scores, first, self.epsilon), counts))
