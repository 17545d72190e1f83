"""These are the bases of presses with a ratio, and of those that keep each head's best tokens."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import paddle
from numpy.typing import ArrayLike
from paddle import Tensor

from fastdeploy_ops._arrays import Array
from fastdeploy_ops._checks import refuse
from fastdeploy_ops._paddle_kernels import with_paddle_kernels
from fastdeploy_ops.cache._blocks import Ints
from fastdeploy_ops.presses import _settings as settings
from fastdeploy_ops.presses._batch import Batch
from fastdeploy_ops.presses._context import Context
from fastdeploy_ops.presses._ends import Ends, ends_first
from fastdeploy_ops.presses._heads import Heads
from fastdeploy_ops.presses._layer import Layer
from fastdeploy_ops.presses._press import Press

_ACTING_HOOKS = "compress", "compress_batch", "after_prefill", "after_step", "finish", "prefill_limit"


@dataclass
class RatioPress(Press):
    """Such a press removes the share `compression_ratio` of each head, or keeps `token_budget` tokens.

    Setting either one later clears the other.
    """

    compression_ratio: float = settings.ratio()
    token_budget: int | None = settings.integer(None, 1, keyword=True)

    def __setattr__(self, name: str, value: Any) -> None:
        is_new = name not in vars(self)
        if name == "token_budget" and is_new and value is not None and self.compression_ratio:
            refuse(type(self).__name__, name, "None, since 'compression_ratio' is set", value)
        super().__setattr__(name, value)
        if name == "compression_ratio" and not is_new:
            vars(self)["token_budget"] = None
        elif name == "token_budget" and value is not None:
            vars(self)["compression_ratio"] = 0.0

    def _ratio_of(self, tokens: int) -> float:
        return max(1 - self.token_budget / max(tokens, 1), 0) if self.token_budget else self.compression_ratio

    def _kept_of(self, tokens: Ints) -> Ints:
        return _kept_counts(self.compression_ratio, self.token_budget, tokens.shape, *tokens.ravel().tolist())


@functools.lru_cache(maxsize=64)
def _kept_counts(ratio: float, budget: int | None, shape: tuple[int, ...], *tokens: int) -> Ints:
    """A request's layers mostly ask for the same, and NumPy takes longer than a small kernel."""
    counts = np.array(
        [min(budget or max(int(length * (1 - ratio)), 1), length) for length in tokens]
    ).reshape(shape)
    counts.flags.writeable = False
    return counts


@dataclass
class ScorerPress(RatioPress):
    """Each head keeps its best tokens. A subclass implements `score`."""

    # These say whether `_score` takes heads of unequal length, and those of several requests.
    _scores_ragged_heads: ClassVar[bool] = False
    _scores_batches: ClassVar[bool] = False

    def score(self, layer: Layer) -> Tensor:
        """Return [KV heads, tokens], as a tensor or an array. Higher means keep."""
        return layer._exposed(self._score(layer))

    def after_prefill(self, layer: Layer) -> None:
        if self._compresses(layer):
            self._cut(layer)

    @property
    def compresses_batches(self) -> bool:
        return self._scores_batches and self._is_built_in

    @property
    def _has_even_budget(self) -> bool:
        """This says that it only scores, and that every head keeps `_kept_of` its tokens."""
        own_classes = (kind for kind in type(self).__mro__ if not kind.__module__.startswith(__package__))
        return not any(hook in vars(kind) for kind in own_classes for hook in _ACTING_HOOKS)

    def _score(self, layer: Any) -> Array:
        raise NotImplementedError(f"{type(self).__name__} must implement score(layer)")

    @property
    def _shortest(self) -> tuple[int, str]:
        """This pair is the longest length that is too short to score, and the setting that says so."""
        return 0, ""

    def _protected(self, lengths: Ints) -> Ends | None:
        """Return how many tokens at most get the top score by their place, if it protects newest ones."""
        return None

    def _check(self, context: Context, tokens: int) -> None:
        if self._ratio_of(tokens):
            self._check_scoring(context)

    def _check_scoring(self, context: Context) -> None:
        pass

    def _compresses(self, layer: Layer) -> bool:
        """A prompt that is too short to score is left whole."""
        return bool(self._ratio_of(layer.length)) and (layer.span > self._shortest[0] or not layer.is_prefill)

    def _cut_together(
        self, layers: Sequence[Layer], cut: Callable[[Heads], None] | None = None
    ) -> Sequence[Layer]:
        if not self.compresses_batches:
            return layers
        together = [
            layer
            for layer in layers
            if layer.is_prefill
            and self._compresses(layer)
            and layer._is_even
            and layer.length > self._shortest[0]
            and layer.inputs.rows >= (self.newest_inputs(layer.context) or 0)
            and layer.context.model is layers[0].context.model
        ]
        if together:
            (cut or self._cut)(Batch(together))
        return [layer for layer in layers if layer not in together]

    def _cut(self, heads: Heads) -> None:
        heads.evict(heads.best(self._scores(heads), self._counts(heads)))

    def _counts(self, heads: Heads) -> Ints:
        return self._kept_of(heads.lengths)

    def _scores(self, heads: Heads) -> Array:
        """Return the scores to select by, at the press's ratio or budget."""
        return self._ends_first(heads, self._formula_scores(heads))

    def _ends_first(self, heads: Heads, scores: Array, counts: ArrayLike | None = None) -> Array:
        """Order the protected tokens if some head's count, by default the press's, cannot hold them all."""
        lengths = heads.lengths
        if (ends := self._protected(lengths)) is None:
            return scores
        protected = np.minimum(lengths, ends.sinks + ends.newest)
        if np.all((self._kept_of(lengths) if counts is None else counts) >= protected):
            return scores
        return ends_first(heads.context, scores, ends.sinks, int(protected.max()), lengths)

    def _formula_scores(self, layer: Heads) -> Array:
        """Call `score` on any layer. One that is too short, such as a last chunk, keeps its newest tokens."""
        is_built_in = getattr(self.score, "__func__", None) is ScorerPress.score
        is_long = (layer.length if layer._is_even else layer.lengths.min()) > self._shortest[0]
        if not isinstance(layer, Layer) or (
            is_built_in and is_long and (self._scores_ragged_heads or layer._is_even)
        ):
            return self._score(layer)
        shape, context = (layer.kv_heads, layer.length), layer.context
        if not layer._is_even:
            scores = Array.full(shape, 0, context.place)
            for head, end in enumerate(layer.lengths.tolist()):
                if end:
                    scores[head, :end] = self._formula_scores(layer.part(0, end, slice(head, head + 1)))[0]
            return scores
        if not is_long:
            return Array.full(shape, 1 + context._places(layer.length) / layer.length, context.place)
        with with_paddle_kernels(context.place):
            given: Any = self.score(layer)
        if not isinstance(given, Tensor | np.ndarray) or tuple(given.shape) != shape:
            got = list(given.shape) if hasattr(given, "shape") else type(given)
            raise ValueError(f"{type(self).__name__}.score: expected a result of shape {[*shape]}, got {got}")
        if isinstance(given, Tensor) and given.dtype in (paddle.float32, paddle.float16, paddle.bfloat16):
            return Array.of(layer._beside_cache(given)).astype(paddle.float32)
        return Array.from_host(given, context.place)


@dataclass
class KernelScorer(ScorerPress):
    """Such a scorer is one op on the paged cache."""

    _scores_ragged_heads = True
    _scores_batches = True
