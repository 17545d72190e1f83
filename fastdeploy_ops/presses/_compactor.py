"""Compactor and its two parts, which do not depend on the question."""

from dataclasses import dataclass

import paddle
from paddle import Tensor

from fastdeploy_ops.presses import _settings as settings
from fastdeploy_ops.presses._layer import Layer, padded
from fastdeploy_ops.presses._math import framed, leverages, norms, pieces, standardized
from fastdeploy_ops.presses._press import ScorerPress

_RIDGE = 0.01


@dataclass
class NonCausalAttnPress(ScorerPress):
    """Keeps what gets most attention within its chunk, without a causal mask."""

    chunk_size: int = settings.integer(256, 1, 2**14)
    _reads_every_input = True
    _uses_paddle_kernels = True

    def score(self, layer: Layer) -> Tensor:
        heads = layer.kv_heads
        size = self.chunk_size
        tokens = layer.length
        whole = tokens + -tokens % size
        queries = padded(layer.of_cached(layer.queries().transpose([0, 2, 1, 3])), 1, whole)
        group, width = queries.shape[2:]
        queries = queries.reshape([heads, -1, size * group, width])
        keys = padded(layer.keys, 1, whole).reshape([heads, -1, size, width])
        sums = [
            paddle.nn.functional.softmax(paddle.matmul(queries[:, at], keys[:, at], transpose_y=True)).sum(2)
            for at in pieces(whole // size, heads * group * size * size)
        ]
        received = paddle.concat(sums, 1).reshape([heads, whole])[:, :tokens] / group
        spread = framed(received * norms(layer.values), 1, 1, 0.0)
        return standardized((spread[:, :-2] + spread[:, 1:-1] + spread[:, 2:]) / 3)


@dataclass
class LeverageScorePress(ScorerPress):
    """Keeps the unrotated keys that are outliers, by their leverage in a random sketch."""

    sketch_dimension: int = settings.integer(48, 1, 2**12)
    _reads_every_input = True
    _uses_paddle_kernels = True

    def score(self, layer: Layer) -> Tensor:
        keys = layer.of_cached(layer.new_keys(rotated=False))
        sketch = layer.sketch(layer.kv_heads, keys.shape[2], self.sketch_dimension)
        # With more columns than channels, only the ridge keeps the inverse finite. That needs float64.
        sketched = paddle.matmul(keys - keys.mean(1, keepdim=True), sketch)
        precise = sketched.astype("float64")
        return standardized(leverages(sketched, paddle.matmul(precise, precise, transpose_x=True), _RIDGE))


@dataclass
class CompactorPress(ScorerPress):
    """NonCausalAttn plus `blending` times LeverageScore. By default, `blending` is the ratio."""

    sink_size_start: int = settings.integer(8)
    sink_size_end: int = settings.integer(4)
    chunk_size: int = settings.integer(256, 1, 2**14)
    sketch_dimension: int = settings.integer(48, 1, 2**12)
    blending: float | None = settings.number(None)
    _reads_every_input = True
    _uses_paddle_kernels = True

    def score(self, layer: Layer) -> Tensor:
        if layer.length <= self.sink_size_start + self.sink_size_end:
            return paddle.zeros([layer.kv_heads, layer.length], "float32")
        middle = layer.part(self.sink_size_start, layer.length - self.sink_size_end)
        blending = self._ratio_of(layer.length) if self.blending is None else self.blending
        scores = blending * LeverageScorePress(sketch_dimension=self.sketch_dimension).score(middle)
        scores += NonCausalAttnPress(chunk_size=self.chunk_size).score(middle)
        return framed(scores, self.sink_size_start, self.sink_size_end, scores.max())
