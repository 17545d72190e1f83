"""Recipes for presses' data. Each is a press that watches some contexts, and evicts nothing."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import numpy as np
import paddle
from numpy.typing import NDArray
from tqdm import tqdm

from fastdeploy_ops.presses._calibrated import DUO_RECENT, DUO_SINK, LUKV_ROWS, LUKVPress, retrieval_scores
from fastdeploy_ops.presses._context import Context, Inputs
from fastdeploy_ops.presses._layer import Layer
from fastdeploy_ops.presses._math import output_norms
from fastdeploy_ops.presses._press import Press, Room
from fastdeploy_ops.presses._replayed import KVzipPress, attention_received

Array = NDArray[Any]
_SINKS = 4


class Recipe(Press):
    sequel = ""  # The text after the present context.
    _uses_paddle_kernels = True

    def __init__(self, samples: int) -> None:
        self._samples = samples
        self._rng = np.random.default_rng(0)
        self._sums: dict[str, dict[int, Any]] = defaultdict(lambda: defaultdict(float))
        self._lists: dict[str, dict[int, list[Array]]] = defaultdict(lambda: defaultdict(list))

    def arrays(self) -> dict[str, Any]:
        raise NotImplementedError

    def _add(self, layer: int, **terms: Any) -> None:
        for name, term in terms.items():
            self._sums[name][layer] += np.asarray(term, np.float64)

    def _sum(self, name: str) -> Array:
        return np.stack(list(self._sums[name].values()))

    def _some(self, rows: range, in_all: int) -> Array:
        """This sample's share of `in_all` random rows."""
        return self._rng.choice(rows, min(-(-in_all // self._samples), len(rows)), replace=False)


class QFilterRecipe(Recipe):
    """The rotated queries' main direction, signed so that most of them point against it."""

    def _after_prefill(self, layer: Layer) -> None:
        queries = layer.queries()
        self._add(layer.index, gram=paddle.matmul(queries, queries, transpose_x=True))
        self._lists["voters"][layer.index].append(queries.numpy()[:, :, self._some(range(layer.length), 512)])

    def arrays(self) -> dict[str, Any]:
        directions = np.linalg.eigh(self._sum("gram"))[1][..., -1]
        for own, voters in zip(directions, self._lists["voters"].values(), strict=True):
            own[(np.concatenate(voters, 2) @ own[..., None] > 0).mean((2, 3)) > 0.5] *= -1
        return {"filters": directions.mean(2)}


class StatsRecipe(Recipe):
    def _after_prefill(self, layer: Layer) -> None:
        queries = layer.queries(layer.length - _SINKS, rotated=False).flatten(0, 1).astype("float64")
        gram = paddle.matmul(queries, queries, transpose_x=True)
        self._add(layer.index, count=queries.shape[1], total=queries.sum(1), gram=gram)

    def arrays(self) -> dict[str, Any]:
        count = self._sum("count")[0]
        mean = self._sum("total") / count
        return {
            "mean": mean,
            "covariance": (self._sum("gram") - count * mean[..., None] * mean[..., None, :]) / (count - 1),
        }


class DuoRecipe(Recipe):
    def _after_prefill(self, layer: Layer) -> None:
        self._add(layer.index, scores=retrieval_scores(layer))

    def arrays(self) -> dict[str, Any]:
        return {"scores": self._sum("scores") / self._samples, "sink": DUO_SINK, "recent": DUO_RECENT}


class LUKVRecipe(Recipe):
    """Measures how much the text after a context uses each token, in the order of LUKV's default scorer."""

    def extra_room(self, tokens: int) -> Room:
        return Room(len(self.sequel.encode()))

    def _after_prefill(self, layer: Layer) -> None:
        scores = LUKVPress(0.5)._scores(layer).numpy()
        layer.context.notes_of(self)[layer.index] = np.argsort(-scores, kind="stable")

    def finish(self, context: Context) -> None:
        assert context.replay
        orders = context.notes_of(self)
        uses = []

        def observe(index: int, inputs: Inputs) -> None:
            probe = Layer.of_probe(context, index, inputs)
            use = (attention_received(probe, "mean") * output_norms(probe, 2)).sum(1).numpy()
            # Layers' outputs differ in size by far more than they do in importance.
            uses.append(np.take_along_axis(use, orders[index], 1) / max(use.sum(), 1e-30))

        context.replay.probe(context.replay.as_request(self.sequel, []), observe)
        self._add(0, evicted=greedy_shares(np.stack(uses)))

    def arrays(self) -> dict[str, Any]:
        return {"evicted": self._sum("evicted")[0] / self._samples}


def greedy_shares(uses: Array) -> Array:
    """From [layers, heads, tokens in the order kept], each head's ratio at overall ratios of 0.01 to 0.99."""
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


def _falling_slopes(totals: Array) -> Array:
    """Those of the least concave curve above the totals: a poor bin is worth taking to reach a rich one."""
    gaps = np.arange(1, len(totals)) - np.arange(len(totals) - 1)[:, None]
    slopes = np.where(gaps > 0, (totals[1:] - totals[:-1, None]) / gaps.clip(1), np.inf)
    best_later = np.maximum.accumulate(slopes[:, ::-1], 1)[:, ::-1]
    return best_later.min(0)  # type: ignore[no-any-return]


class KVzapRecipe(Recipe):
    """Fits both networks to the logarithm of KVzip's plus-normalised scores."""

    _ROWS = 8192
    _RIDGE = 0.01
    _STEPS = 300
    _BATCH = 256
    _teacher = KVzipPress(kvzip_plus_normalization=True)

    def extra_room(self, tokens: int) -> Room:
        return self._teacher.extra_room(tokens)

    def _after_prefill(self, layer: Layer) -> None:
        assert layer.context.replay
        scored = range(max(layer.context.replay.opening, _SINKS), layer.length)
        rows = np.r_[:_SINKS, self._some(scored, self._ROWS)]
        layer.context.notes_of(self)[layer.index] = rows
        self._lists["inputs"][layer.index].append(layer.hidden.numpy()[rows])

    def finish(self, context: Context) -> None:
        for index, scores in enumerate(self._teacher._scores(context)):
            picked = scores.numpy().T[context.notes_of(self)[index]]
            picked[:_SINKS] = picked.max(0)  # KVzip keeps the sinks by a rule, which the networks must learn.
            self._lists["targets"][index].append(np.log(picked.clip(1e-12)))

    def arrays(self) -> dict[str, Any]:
        layers: Iterable[int] = tqdm(self._lists["inputs"], "Fitting KVzap", unit="layer")
        fits = [
            self._fit(*(np.concatenate(self._lists[name][i]) for name in ("inputs", "targets")))
            for i in layers
        ]
        return {name: np.stack([fit[name] for fit in fits]) for name in fits[0]}

    def _fit(self, x: Array, y: Array) -> dict[str, Array]:
        centre = x.mean(0)
        spread = x.std(0).clip(1e-6)
        level = y.mean(0)
        x = (x - centre) / spread
        y = y - level
        linear = np.linalg.solve(x.T @ x / len(x) + self._RIDGE * np.eye(x.shape[1]), x.T @ y / len(x))
        hidden, hidden_bias, output, output_bias = self._train(x, y)
        # The scaling of the inputs moves into the first map.
        linear = linear / spread[:, None]
        hidden = hidden / spread[:, None]
        return {
            "weight": linear,
            "bias": level - centre @ linear,
            "hidden_weight": hidden,
            "hidden_bias": hidden_bias - centre @ hidden,
            "output_weight": output,
            "output_bias": output_bias + level,
        }

    def _train(self, x: Array, y: Array) -> list[Array]:
        width = x.shape[1]
        units = max(x.shape[1] // 8, 16)
        heads = y.shape[1]
        start = (
            self._rng.standard_normal((width, units)) / width**0.5,
            np.zeros(units),
            np.zeros((units, heads)),
            np.zeros(heads),
        )
        weights = [paddle.to_tensor(array.astype(np.float32), stop_gradient=False) for array in start]
        schedule = paddle.optimizer.lr.CosineAnnealingDecay(0.005, self._STEPS)
        optimizer = paddle.optimizer.AdamW(schedule, parameters=weights, weight_decay=0.5)
        for _ in range(self._STEPS):
            rows = self._rng.integers(len(x), size=self._BATCH)
            inner = paddle.nn.functional.gelu(
                paddle.matmul(paddle.to_tensor(x[rows]), weights[0]) + weights[1]
            )
            errors = paddle.matmul(inner, weights[2]) + weights[3] - paddle.to_tensor(y[rows])
            (errors * errors).mean().backward()
            optimizer.step()
            optimizer.clear_grad()
            schedule.step()
        return [weight.numpy() for weight in weights]


RECIPES: dict[str, type[Recipe]] = {
    "QFilter": QFilterRecipe,
    "ExpectedAttentionStats": StatsRecipe,
    "DuoAttention": DuoRecipe,
    "LUKV": LUKVRecipe,
    "KVzap": KVzapRecipe,
}
