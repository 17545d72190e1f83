"""A recipe makes a press's data. It is a press that watches some contexts, and evicts nothing."""

from collections import defaultdict
from typing import Any

import numpy as np
import paddle
from numpy.typing import NDArray

from fastdeploy_ops._arrays import Array, concatenate, dot, where
from fastdeploy_ops.presses._calibrated import DUO_RECENT, DUO_SINK, LUKV_ROWS, LUKVPress, retrieval_scores
from fastdeploy_ops.presses._context import Context
from fastdeploy_ops.presses._history import Inputs
from fastdeploy_ops.presses._layer import Layer
from fastdeploy_ops.presses._math import moments, output_norms
from fastdeploy_ops.presses._network_fit import fit_networks
from fastdeploy_ops.presses._press import Press, Room
from fastdeploy_ops.presses._replayed import LEADING_TOKENS, KVzipPress, attention_received

Numbers = NDArray[Any]
_SINKS = 4


class Recipe(Press):
    sequel = ""  # The text after the present context.

    def __init__(self, samples: int) -> None:
        self._samples = samples
        self._rng = np.random.default_rng(0)
        self._sums: dict[str, dict[int, Any]] = defaultdict(lambda: defaultdict(float))
        self._lists: dict[str, dict[int, list[Any]]] = defaultdict(lambda: defaultdict(list))

    def arrays(self) -> dict[str, Any]:
        raise NotImplementedError

    def _inputs_read(self, context: Context) -> None:
        return None

    def _add_moments(self, layer: int, queries: Array) -> None:
        mean, covariance = (moment.numpy().astype(np.float64) for moment in moments(queries))
        count, squares = queries.shape[2], covariance + mean[..., None] * mean[..., None, :]
        self._add(layer, count=count, total=count * mean, gram=count * squares)

    def _add(self, layer: int, **terms: Any) -> None:
        for name, term in terms.items():
            self._sums[name][layer] += np.asarray(term, np.float64)

    def _sum(self, name: str) -> Numbers:
        return np.stack(list(self._sums[name].values()))

    def _some(self, rows: range, in_all: int) -> Numbers:
        """Return this sample's share of `in_all` random rows."""
        return self._rng.choice(rows, min(-(-in_all // self._samples), len(rows)), replace=False)


class QFilterRecipe(Recipe):
    """A filter is the rotated queries' main direction, signed so that most of them point against it."""

    def after_prefill(self, layer: Layer) -> None:
        queries = layer._queries()
        self._add_moments(layer.index, queries)
        voters = Array.from_host(self._some(range(layer.length), 512), queries.place)
        self._lists["voters"][layer.index].append(queries.take(voters, 2).numpy())

    def arrays(self) -> dict[str, Any]:
        grouped = self._lists["voters"][0][0].shape[:2]
        directions = np.linalg.eigh(self._sum("gram"))[1][..., -1]
        directions = directions.reshape(len(directions), *grouped, -1)
        for in_layer, voters in zip(directions, self._lists["voters"].values(), strict=True):
            in_layer[(np.concatenate(voters, 2) @ in_layer[..., None] > 0).mean((2, 3)) > 0.5] *= -1
        return {"filters": directions.mean(2)}


class StatsRecipe(Recipe):
    def after_prefill(self, layer: Layer) -> None:
        self._add_moments(layer.index, layer._queries(layer.length - _SINKS, rotated=False))

    def arrays(self) -> dict[str, Any]:
        count = self._sum("count")[0]
        mean, gram = self._sum("total") / count, self._sum("gram")
        return {
            "mean": mean,
            "covariance": (gram - count * mean[..., None] * mean[..., None, :]) / (count - 1),
        }


class DuoRecipe(Recipe):
    def after_prefill(self, layer: Layer) -> None:
        self._add(layer.index, scores=retrieval_scores(layer))

    def arrays(self) -> dict[str, Any]:
        return {"scores": self._sum("scores") / self._samples, "sink": DUO_SINK, "recent": DUO_RECENT}


class LUKVRecipe(Recipe):
    """The recipe measures how much the text after a context uses each token, in LUKV's default order."""

    def extra_room(self, tokens: int) -> Room:
        return Room(len(self.sequel.encode()) + LEADING_TOKENS)

    def after_prefill(self, layer: Layer) -> None:
        scores = LUKVPress(0.5)._scores(layer).numpy()
        layer.context.notes_of(self)[layer.index] = np.argsort(-scores, kind="stable")

    def _finish(self, context: Context) -> None:
        assert context.replay
        orders = context.notes_of(self)
        uses = []

        def observe(index: int, inputs: Inputs) -> None:
            probe = Layer.of_probe(context, index, inputs)
            use = dot(attention_received(probe, "mean"), output_norms(probe, 2), 1).numpy()
            # Layers' outputs differ in size by far more than they do in importance.
            uses.append(np.take_along_axis(use, orders[index], 1) / max(use.sum(), 1e-30))

        context.replay.probe(context.replay.as_request(self.sequel, []), observe)
        self._add(0, evicted=greedy_shares(np.stack(uses)))

    def arrays(self) -> dict[str, Any]:
        return {"evicted": self._sum("evicted")[0] / self._samples}


def greedy_shares(uses: Numbers) -> Numbers:
    """Return each head's ratio at overall ratios of 0.01 to 0.99, from [layers, heads, ranked tokens]."""
    bins = LUKV_ROWS + 1
    tokens = uses.shape[-1]
    edges = np.linspace(0, tokens, bins + 1)
    totals = (np.interp(edges, range(tokens + 1), [0, *head.cumsum()]) for head in uses.reshape(-1, tokens))
    worth = np.array(list(map(_falling_slopes, totals)))
    worth[:, 0] = np.inf  # Every head keeps its sinks.
    # Ties go to the earlier bin, so that heads of equal worth share evenly.
    ranks = np.argsort(-worth.T, None, "stable").argsort().reshape(bins, -1)
    kept = [(ranks < (bins - percent) * len(worth)).mean(0) for percent in range(1, bins)]
    return 1 - np.reshape(kept, (LUKV_ROWS, *uses.shape[:2]))


def _falling_slopes(totals: Numbers) -> Numbers:
    """Return the slopes of the totals' concave hull, since a poor bin is worth taking to reach a rich one."""
    gaps = np.arange(1, len(totals)) - np.arange(len(totals) - 1)[:, None]
    slopes = np.where(gaps > 0, (totals[1:] - totals[:-1, None]) / gaps.clip(1), np.inf)
    best_later = np.maximum.accumulate(slopes[:, ::-1], 1)[:, ::-1]
    return best_later.min(0)  # type: ignore[no-any-return]


class KVzapRecipe(Recipe):
    """The recipe fits both networks to the logarithm of KVzip's plus-normalised scores."""

    # Each takes two bytes for each channel of each layer.
    _CPU_ROWS, _GPU_ROWS = 1 << 15, 1 << 18
    _teacher = KVzipPress(kvzip_plus_normalization=True)

    def extra_room(self, tokens: int) -> Room:
        return Room(self._teacher._longest_pass(tokens))

    def after_prefill(self, layer: Layer) -> None:
        assert layer.context.replay
        scored = range(max(layer.context.replay.opening, _SINKS), layer.length)
        in_all = self._GPU_ROWS if layer.context.place.is_gpu_place() else self._CPU_ROWS
        rows = Array.from_host(np.r_[:_SINKS, self._some(scored, in_all)], layer.context.place)
        layer.context.notes_of(self)[layer.index] = rows
        self._lists["inputs"][layer.index].append(layer._hidden.take(rows, 0).astype(paddle.float16))

    def _finish(self, context: Context) -> None:
        for index, scores in enumerate(self._teacher._scores(context)):
            picked = scores.take(context.notes_of(self)[index][None], 1)
            # KVzip keeps the sinks by a rule, which the networks must learn from finite targets.
            picked = where(picked >= np.inf, 1, picked)
            picked[:, :_SINKS] = picked.max(1)[:, None]
            self._lists["targets"][index].append(picked.at_least(1e-12).log().transpose(1, 0))

    def arrays(self) -> dict[str, Any]:
        return fit_networks(self._joined("inputs"), self._joined("targets"))

    def _joined(self, name: str) -> Array:
        layers = self._lists.pop(name)
        first = layers[0][0]
        whole = Array.empty((len(layers), sum(map(len, layers[0])), first.shape[1]), first.place, first.dtype)
        for index in range(len(whole)):
            whole[index] = concatenate(layers.pop(index))
        return whole


RECIPES: dict[str, type[Recipe]] = {
    "QFilter": QFilterRecipe,
    "ExpectedAttentionStats": StatsRecipe,
    "DuoAttention": DuoRecipe,
    "LUKV": LUKVRecipe,
    "KVzap": KVzapRecipe,
}
