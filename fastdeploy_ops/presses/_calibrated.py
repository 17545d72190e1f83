"""These presses need data, which `python -m fastdeploy_ops calibrate` can make."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import ClassVar

import numpy as np
from numpy.typing import NDArray

from fastdeploy_ops import _ops as ops
from fastdeploy_ops._arrays import Array, concatenate, dot, matmul, where
from fastdeploy_ops._checks import refuse
from fastdeploy_ops.cache._blocks import Ints
from fastdeploy_ops.presses import _settings as settings
from fastdeploy_ops.presses._context import Context
from fastdeploy_ops.presses._data import Source, data_for, data_setting
from fastdeploy_ops.presses._ends import ends_first, ends_of, top_score
from fastdeploy_ops.presses._expected import ExpectedAttentionPress, only_means
from fastdeploy_ops.presses._heads import Heads
from fastdeploy_ops.presses._layer import Layer
from fastdeploy_ops.presses._math import Sums, product_dtype, projection
from fastdeploy_ops.presses._press import Press
from fastdeploy_ops.presses._replayed import evict_lowest
from fastdeploy_ops.presses._scorer import KernelScorer, RatioPress, ScorerPress
from fastdeploy_ops.presses._wrappers import a_scorer, retargeted

Floats = NDArray[np.float32]
DUO_SINK = 128
DUO_RECENT = 256
_DUO_POSITIONS = 500
LUKV_ROWS = 99


@dataclass
class QFilterPress(KernelScorer):
    """QFilter keeps the keys that point against their head's filter. `data` has "filters", [layers, H, D]."""

    data: Source | None = data_setting("QFilter", "filters")
    _head_axes: ClassVar = {"filters": 1}

    def _filters(self, context: Context) -> Floats:
        shape = context.layers, context.kv_heads, context.head_size
        return data_for(self, context.model, can_calibrate=True).take(type(self).__name__, "filters", *shape)

    def _check_scoring(self, context: Context) -> None:
        self._filters(context)

    def _score(self, heads: Heads) -> Array:
        context = heads.context
        self._filters(context)
        filters = data_for(self, context.model).on_device("filters", heads.index, context.place)[heads.heads]
        return heads._from_op(ops.qfilter_scores(**heads._arguments, filters=filters.tensor()))


@dataclass
class ExpectedAttentionStatsPress(ExpectedAttentionPress):
    """This is ExpectedAttention with stored statistics of the queries, so it reads none.

    `data` has "mean", [layers, query heads, D], and "covariance". `stats_folder` holds that file, as
    ExpectedAttentionStats.safetensors. The dataset's parameters name a download in kvpress, and are unused.
    """

    stats_folder: str | os.PathLike[str] | None = settings.instance(None, "a path", str, os.PathLike)
    dataset_name: str = "kmfoda/booksum"
    num_samples: int = 100
    sample_seq_len: int = 1000
    data: Source | None = data_setting("ExpectedAttentionStats")
    _head_axes: ClassVar = {"mean": 1, "covariance": 1}

    def __post_init__(self) -> None:
        if self.data is None and self.stats_folder is not None:
            self.data = Path(self.stats_folder, "ExpectedAttentionStats.safetensors")

    def _check_scoring(self, context: Context) -> None:
        caller, size = type(self).__name__, context.head_size
        take = partial(data_for(self, context.model, can_calibrate=True).take, caller)
        heads = take("mean", context.layers, None, size).shape[1]
        if heads % context.kv_heads:
            refuse(caller, "data", f"means for a multiple of {context.kv_heads} heads", heads)
        if self.use_covariance:
            take("covariance", context.layers, heads, size, size)

    def _inputs_read(self, context: Context) -> int:
        return 0

    def _statistics(self, layer: Layer) -> Sums:
        context = layer.context
        self._check_scoring(context)

        def stored(name: str) -> Array:
            heads = data_for(self, context.model).on_device(name, layer.index, context.place)
            group = len(heads) // context.kv_heads
            return heads[layer.heads.start * group : layer.heads.stop * group]

        return (
            Sums(stored("covariance")[None], stored("mean")[None])
            if self.use_covariance
            else only_means(stored("mean"))
        )


def retrieval_scores(layer: Layer) -> Array:
    """Return, for each KV head, how far back its mean query looks among copies of its mean key."""
    context, count = layer.context, _DUO_POSITIONS
    key, query = layer._new_keys(rotated=False).mean(1), layer._queries(rotated=False).mean(2)
    copies = Array.full((count, *key.shape), key, context.place).reshape(count, -1)
    keys = Array(context._rotated_from(0, copies.tensor()), (count, *key.shape)).transpose(1, 0, 2)
    query = Array(context._rotated_from(count - 1, query.reshape(1, -1).tensor()), query.shape)
    weights = (dot(query[:, :, None], keys[:, None]) / context.head_size**0.5).softmax()
    # This is the mean of the weights' running sum.
    return dot(weights, 1 - context._places(count) / count).mean(1)


@dataclass
class DuoAttentionPress(Press):
    """The share `head_compression_ratio` of all heads keep only their first and newest tokens.

    `data` has "scores", [layers, H], of which the lowest mark those heads. Its "sink" and "recent" say how
    many tokens they keep, 128 and 256 by default. `on_the_fly_scoring` scores the context itself instead.
    """

    head_compression_ratio: float = settings.number(0.0, 0, 1)
    on_the_fly_scoring: bool = settings.flag(False)
    data: Source | None = data_setting("DuoAttention", "scores")
    _latest = 0.0

    @property
    def compression_ratio(self) -> float:
        """This is the ratio that the latest request reached."""
        return self._latest

    def _inputs_read(self, context: Context) -> int | None:
        return None if self.on_the_fly_scoring else 0

    def _sizes(self) -> list[int]:
        arrays = getattr(self.data, "arrays", {})
        sizes = {
            name: np.ravel(arrays.get(name, n)) for name, n in (("sink", DUO_SINK), ("recent", DUO_RECENT))
        }
        for name, size in sizes.items():
            if size.shape != (1,) or size[0] % 1 or not 0 <= size[0] < 2**29:
                refuse(
                    type(self).__name__, "data", f"one whole number, 0 or more, in '{name}'", size.tolist()
                )
        return [int(size[0]) for size in sizes.values()]

    def _stored_scores(self, context: Context) -> Floats:
        data = data_for(self, context.model, can_calibrate=True)
        return data.take(type(self).__name__, "scores", context.layers, context.kv_heads)

    def _check(self, context: Context, tokens: int) -> None:
        self._sizes()
        if self.head_compression_ratio and not self.on_the_fly_scoring:
            self._stored_scores(context)

    def after_prefill(self, layer: Layer) -> None:
        if not self.head_compression_ratio:
            self._latest = 0.0
        elif self.on_the_fly_scoring:
            layer.context.notes_of(self)[layer.index] = retrieval_scores(layer)
        else:
            self._cut(layer, self._stored_scores(layer.context))

    def _finish(self, context: Context) -> None:
        if measured := context.notes_of(self):
            scores = concatenate([measured.pop(index)[None] for index in range(context.layers)]).numpy()
            for layer in Layer._all_of(context):
                self._cut(layer, scores)

    def _cut(self, layer: Layer, scores: Floats) -> None:
        sink, recent = self._sizes()
        streams = np.zeros(scores.shape, bool)
        streams.flat[
            np.argsort(scores, None, "stable")[: round(scores.size * self.head_compression_ratio)]
        ] = True
        self._latest = float(streams.mean()) * max(1 - (sink + recent) / max(layer.length, 1), 0)
        if streams[layer.index].any():
            layer.evict(ends_of(layer, sink, np.where(streams[layer.index], recent, layer.lengths)))


def _default_scorer() -> ScorerPress:
    return ExpectedAttentionPress(epsilon=0.02)


@dataclass
class LUKVPress(RatioPress):
    """LUKV gives each head the share of the budget that served it best in calibration.

    `data` has "evicted", [99, layers, H]: each head's ratio at overall ratios of 0.01 to 0.99. Without it,
    all heads get the overall ratio. The ratio of `press` is ignored.
    """

    press: ScorerPress = field(
        default_factory=_default_scorer,
        metadata=a_scorer().metadata,
    )
    sink: int = settings.integer(4)
    window: int = settings.integer(1)
    data: Source | None = data_setting("LUKV", "evicted")

    def _inner(self) -> Sequence[Press]:
        return (self.press,)

    def _table(self, context: Context) -> Floats:
        shape = LUKV_ROWS, context.layers, context.kv_heads
        if self.data is None:
            return np.broadcast_to((np.arange(1, 100, dtype=np.float32) / 100)[:, None, None], shape)
        return data_for(self, context.model).take(type(self).__name__, "evicted", *shape)

    def _check(self, context: Context, tokens: int) -> None:
        if self._ratio_of(tokens):
            self._table(context)
            self.press._check_scoring(context)

    def _scores(self, layer: Layer) -> Array:
        press, counts = (
            retargeted(self.press, compression_ratio=self._ratio_of(layer.length)),
            self._counts(layer),
        )
        scores = press._ends_first(layer, press._formula_scores(layer), counts - self.sink - self.window)
        if not (protected := self.sink + self.window):
            return scores
        # Adding 1 would not raise a large score.
        top = top_score(scores)
        scores = where(
            ends_of(layer, self.sink, self.window), (top + 1).at_least(top * 1.000001), scores.at_most(top)
        )
        if counts.min() >= protected:
            return scores
        return ends_first(layer.context, scores, self.sink, protected, layer.lengths)

    def _counts(self, layer: Layer) -> Ints:
        row = min(max(round(100 * self._ratio_of(layer.length)) - 1, 0), LUKV_ROWS - 1)
        shares = (1 - self._table(layer.context)[row, layer.index]).clip(0, 1) * layer.lengths.astype(
            np.float32
        )
        counts = np.floor(shares).astype(np.int64)
        total = max(round(float(shares.sum())), layer.kv_heads)
        counts[np.argsort(counts - shares, kind="stable")[: max(total - counts.sum(), 0)]] += 1
        at_least_one: Ints = counts.clip(1)
        return at_least_one

    def after_prefill(self, layer: Layer) -> None:
        if self._ratio_of(layer.length) and layer.span > self.press._shortest[0]:
            layer.evict(layer.best(self._scores(layer), self._counts(layer)))


@dataclass
class KVzapPress(ScorerPress):
    """A small network scores each token from the layer's input.

    For "linear", `data` has "weight", [layers, width, H], and "bias". For "mlp" it has "hidden_weight",
    [layers, width, units], "hidden_bias", "output_weight", [layers, units, H], and "output_bias".

    With `shared_budget`, all heads of all layers share one budget, as under KVzip, which keeps more answers.
    """

    model_type: str = settings.choice("mlp", "linear")
    data: Source | None = data_setting("KVzap")
    shared_budget: bool = settings.flag(False, keyword=True)
    _reads_every_input = True
    _head_axes: ClassVar = {"weight": 2, "bias": 1, "output_weight": 2, "output_bias": 1}

    @property
    def _has_even_budget(self) -> bool:
        return not self.shared_budget and super()._has_even_budget

    def after_prefill(self, layer: Layer) -> None:
        if not self.shared_budget:
            return super().after_prefill(layer)
        if self._ratio_of(layer.span):
            # Presses that follow it may evict before `finish`, so scores are kept by their tokens' rows.
            layer.context.notes_of(self)[layer.index] = self._predictions(layer)

    def _finish(self, context: Context) -> None:
        if scores := context.notes_of(self):
            cached = [layer._of_cached(scores.pop(layer.index)) for layer in Layer._all_of(context)]
            evict_lowest(self, context, cached, layerwise=False)

    def _check_scoring(self, context: Context, width: int | None = None) -> None:
        data = data_for(self, context.model, can_calibrate=True)
        if (sizes := (self.model_type, context.layers, context.kv_heads, width)) in data.fitting:
            return
        take = partial(data.take, type(self).__name__)
        for prefix in ("",) if self.model_type == "linear" else ("hidden_", "output_"):
            outputs = None if prefix == "hidden_" else context.kv_heads
            width = take(f"{prefix}weight", context.layers, width, outputs).shape[2]
            take(f"{prefix}bias", context.layers, width)
        data.fitting.add(sizes)

    def _score(self, layer: Layer) -> Array:
        scores = self._predictions(layer)
        return layer._of_cached(scores if layer.kv_heads == len(scores) else scores[layer.heads])

    def _predictions(self, layer: Layer) -> Array:
        x, context = layer._hidden, layer.context
        self._check_scoring(context, x.shape[1])
        part = partial(data_for(self, context.model).on_device, layer=layer.index, place=context.place)
        if self.model_type == "linear":
            return projection(x, part("weight", flip=True), part("bias"))
        inner = matmul(x, part("hidden_weight", dtype=product_dtype(x)))
        return projection(inner, part("output_weight", flip=True), part("output_bias"), part("hidden_bias"))
