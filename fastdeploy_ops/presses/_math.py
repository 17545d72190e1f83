"""Formulas that several scorers share, in Paddle's own ops."""

from collections.abc import Iterator

import numpy as np
import paddle
from paddle import Tensor

from fastdeploy_ops.presses._layer import Layer

# Products with an entry for each pair of tokens are computed in pieces of about this many numbers.
_PIECE = 1 << 22


def pieces(count: int, numbers_each: int) -> Iterator[slice]:
    step = max(_PIECE // numbers_each, 1)
    return (slice(start, min(start + step, count)) for start in range(0, count, step))


def squares(vectors: Tensor) -> Tensor:
    return (vectors * vectors).sum(-1)


def norms(vectors: Tensor) -> Tensor:
    return squares(vectors).sqrt()


def unit(vectors: Tensor) -> Tensor:
    return vectors / norms(vectors).clip(min=1e-12).unsqueeze(-1)


def standardized(scores: Tensor) -> Tensor:
    """Over all heads and tokens together."""
    centred = scores - scores.mean()
    count = scores.shape[0] * scores.shape[1]
    return centred / ((centred * centred).sum() / max(count - 1, 1)).sqrt().clip(min=1e-6)


def framed(scores: Tensor, before: int, after: int, value: Tensor | float) -> Tensor:
    """Give the tokens before and after those of `scores` one value."""
    first, last = (
        [paddle.zeros([scores.shape[0], n], "float32") + value] if n else [] for n in (before, after)
    )
    return paddle.concat([*first, scores, *last], 1)


def with_ends(scores: Tensor, first: int, last: int, value: Tensor | float) -> Tensor:
    """Replace the scores of the first and the last few tokens."""
    tokens = scores.shape[1]
    if first + last >= tokens:
        return paddle.zeros_like(scores) + value
    return framed(scores[:, first : tokens - last], first, last, value)


def output_norms(layer: Layer, order: int) -> Tensor:
    """[H, G, T]: the 1-norm or 2-norm of each value after each query head's output projection."""
    weights = layer.output_weights
    values = layer.values.unsqueeze(1)
    if order == 2:
        gram = paddle.matmul(weights, weights, transpose_y=True)
        squared: Tensor = (values * paddle.matmul(values, gram)).sum(-1)
        return squared.clip(min=0).sqrt()
    parts = pieces(layer.length, weights.shape[0] * weights.shape[1] * weights.shape[3])
    return paddle.concat([paddle.matmul(values[:, :, part], weights).abs().sum(-1) for part in parts], -1)


def leverages(vectors: Tensor, gram: Tensor, ridge: float) -> Tensor:
    """x (gram + ridge I)^-1 x^T for each row x. Rounding cannot make the small inverse fail.

    A head whose numbers are not finite gets NaN, so that it cannot fail its request's neighbours.
    """
    matrices = gram.numpy().astype(np.float64)
    is_finite = np.isfinite(matrices).all((-2, -1), keepdims=True)
    sizes, axes = np.linalg.eigh(np.where(is_finite, matrices, 0))
    whitening = np.where(is_finite, axes / np.sqrt(sizes.clip(0) + ridge)[..., None, :], np.nan)
    return squares(paddle.matmul(vectors, paddle.to_tensor(whitening.astype(np.float32), place=gram.place)))
