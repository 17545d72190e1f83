"""Scorers that predict what future queries will attend to."""

from dataclasses import dataclass

import numpy as np
import paddle
from paddle import Tensor

from fastdeploy_ops.presses import _settings as settings
from fastdeploy_ops.presses._layer import Layer
from fastdeploy_ops.presses._math import framed, leverages, norms, unit
from fastdeploy_ops.presses._press import ScorerPress


def _mean_rotation(layer: Layer, count: int) -> Tensor:
    """The mean of RoPE's matrices over the next `count` positions, transposed."""
    context = layer.context
    start = layer.next_position + (0 if layer.is_prefill else context.position_shift)
    angles = context.angles(start + np.arange(count))
    cos, sin = (context.model.rope_gain * wave(angles).mean(0, np.float64) for wave in (np.cos, np.sin))
    first = np.arange(len(cos)) * (1 + context.model.interleaved)
    second = first + (1 if context.model.interleaved else len(cos))
    matrix = np.eye(context.head_size)
    matrix[first, first] = matrix[second, second] = cos
    matrix[first, second] = sin
    matrix[second, first] = -sin
    return context.tensor(matrix)


def _later_queries(layer: Layer, sinks: int) -> Tensor:
    """Unrotated, and without the sinks' own."""
    given = layer.inputs.rows
    return layer.queries(min(given, layer.span - sinks), rotated=False)


@dataclass
class ExpectedAttentionPress(ScorerPress):
    """Keeps the tokens that queries like the context's own would attend to at the next positions."""

    n_future_positions: int = settings.integer(512, 1, 2**20)
    n_sink: int = settings.integer(4)
    use_covariance: bool = settings.flag(True)
    use_vnorm: bool = settings.flag(True)
    epsilon: float = settings.number(0.0)
    _uses_paddle_kernels = True

    @property
    def _shortest(self) -> tuple[int, str]:
        return self.n_sink, "n_sink"

    def _statistics(self, layer: Layer) -> tuple[Tensor, Tensor | None]:
        """The unrotated queries' mean, [H, G, 1, D], and covariance."""
        queries = _later_queries(layer, self.n_sink)
        mean = queries.mean(2, keepdim=True)
        if not self.use_covariance:
            return mean, None
        centred = queries - mean
        return mean, paddle.matmul(centred, centred, transpose_x=True) / queries.shape[2]

    def score(self, layer: Layer) -> Tensor:
        mean, covariance = self._statistics(layer)
        size = layer.context.head_size
        rotation = _mean_rotation(layer, self.n_future_positions)
        # Turning the keys back does the same as turning the statistics.
        keys = paddle.matmul(layer.keys[:, self.n_sink :], rotation, transpose_y=True).unsqueeze(1)
        logits = paddle.matmul(mean, keys, transpose_y=True).squeeze(2) / size**0.5
        if covariance is not None:
            logits += (paddle.matmul(keys, covariance) * keys).sum(-1) / (2 * size)
        scores = paddle.nn.functional.softmax(logits).mean(1)
        if self.use_vnorm:
            scores = (scores + self.epsilon) * norms(layer.values[:, self.n_sink :])
        return framed(scores, self.n_sink, 0, scores.max() + 1)


@dataclass
class CapPress(ScorerPress):
    """Keeps the values that add most to those which the expected query would already read."""

    tau: float = settings.number(5.0)
    n_future_positions: int = settings.integer(512, 1, 2**20)
    n_sink: int = settings.integer(4)
    epsilon: float = settings.number(1e-6)
    _uses_paddle_kernels = True

    @property
    def _shortest(self) -> tuple[int, str]:
        return self.n_sink, "n_sink"

    def score(self, layer: Layer) -> Tensor:
        mean = _later_queries(layer, self.n_sink).mean(2)
        query = unit(paddle.matmul(mean, _mean_rotation(layer, self.n_future_positions)))
        cosines = paddle.matmul(query, unit(layer.keys[:, self.n_sink :]), transpose_y=True).clip(-1, 1)
        weights = (self.tau * (cosines - cosines.max(-1, keepdim=True))).exp()
        values = layer.values[:, self.n_sink :].unsqueeze(1)
        gram = paddle.matmul(values * (weights + self.epsilon).unsqueeze(-1), values, transpose_x=True)
        scores = (weights * leverages(values, gram, 1)).mean(1)
        return framed(scores, self.n_sink, 0, scores.max() + 1)
