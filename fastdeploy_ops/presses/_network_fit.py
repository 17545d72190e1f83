"""This module fits KVzap's two networks, for all layers at once, on the device that has the samples."""

import math
from typing import Any

import numpy as np
import paddle
from numpy.typing import NDArray
from tqdm import tqdm

from fastdeploy_ops._arrays import Array, matmul, multiply_add

Floats = NDArray[Any]
_RIDGE = 0.01
_BATCH, _EPOCHS, _LEAST_STEPS = 256, 12, 600
_RATE, _WEIGHT_DECAY = 0.004, 0.3
_MOMENTUM, _SQUARES_MOMENTUM = 0.9, 0.99


def fit_networks(x: Array, y: Array) -> dict[str, Floats]:
    """Return KVzap's arrays, from inputs [layers, rows, width] and targets. It overwrites the inputs."""
    level = y.mean(1)
    y = y - level[:, None]
    centres, spreads, linear = map(np.array, zip(*(_regress(x[i], y[i]) for i in range(len(x))), strict=True))
    hidden, hidden_bias, output, output_bias = _train(x, y)
    # The scaling of the inputs moves into the first map.
    linear, hidden = linear / spreads[..., None], hidden / spreads[..., None]
    return {
        "weight": linear,
        "bias": level.numpy() - (centres[:, None] @ linear)[:, 0],
        "hidden_weight": hidden,
        "hidden_bias": (hidden_bias - centres[:, None] @ hidden)[:, 0],
        "output_weight": output,
        "output_bias": output_bias[:, 0] + level.numpy(),
    }


def _regress(x: Array, y: Array) -> tuple[Floats, Floats, Floats]:
    """Standardise one layer's inputs in place. Return their centre and spread, and a ridge regression."""
    mean = x.mean(0)
    centred = x - mean
    centre = mean.numpy().astype(np.float64)
    covariance = (matmul(centred, centred, transpose_a=True) / len(x)).numpy().astype(np.float64)
    del centred  # It is as large as the standardised copy that follows.
    spread = np.sqrt(covariance.diagonal()).clip(1e-6)
    x[...] = standard = (x - Array.from_host(centre, x.place)) / Array.from_host(spread, x.place)
    correlations = covariance / np.outer(spread, spread) + _RIDGE * np.eye(len(spread))
    return (
        centre,
        spread,
        np.linalg.solve(correlations, matmul(standard, y, transpose_a=True).numpy() / len(x)),
    )


def _train(x: Array, y: Array) -> list[Floats]:
    (layers, rows, width), heads, rng = x.shape, y.shape[2], np.random.default_rng(0)
    units = max(width // 8, 16)
    first = rng.standard_normal((layers, width, units)) / width**0.5
    start = (
        first,
        np.zeros((layers, 1, units)),
        np.zeros((layers, units, heads)),
        np.zeros((layers, 1, heads)),
    )
    weights = [_Adam(Array.from_host(values, x.place)) for values in start]
    steps = max(_EPOCHS * rows // _BATCH, _LEAST_STEPS)
    picks = Array.from_host(rng.integers(rows, size=(steps, 1, _BATCH)), x.place, np.int32)
    for step in tqdm(range(steps), "Fitting KVzap", unit="step"):
        batch = x.take(picks[step], 1).astype(paddle.float32)
        gradients = _gradients(batch, y.take(picks[step], 1), *(weight.values for weight in weights))
        rate = _RATE * (1 + math.cos(math.pi * step / steps)) / 2
        for weight, gradient in zip(weights, gradients, strict=True):
            weight.update(gradient, rate, step + 1)
    return [weight.values.numpy() for weight in weights]


def _gradients(
    x: Array, y: Array, hidden: Array, hidden_bias: Array, output: Array, output_bias: Array
) -> list[Array]:
    """Return the gradients of half the summed squared error."""
    inner = matmul(x, hidden) + hidden_bias
    below = multiply_add((inner * 0.5**0.5).erf(), 0.5, 0.5)
    active = inner * below
    errors = matmul(active, output) + output_bias - y
    slopes = multiply_add((inner * inner * -0.5).exp(times=(2 * math.pi) ** -0.5), inner, below)
    inner_errors = matmul(errors, output, transpose_b=True) * slopes
    return [
        matmul(x, inner_errors, transpose_a=True),
        inner_errors.sum(1)[:, None],
        matmul(active, errors, transpose_a=True),
        errors.sum(1)[:, None],
    ]


class _Adam:
    """This is one weight under AdamW. Paddle's optimizers need its kernels, which a GPU may lack."""

    def __init__(self, values: Array) -> None:
        self.values = values
        self._sums = self._squares = Array.full(values.shape, 0, values.place)
        self._decay = _WEIGHT_DECAY if values.shape[1] > 1 else 0

    def update(self, gradient: Array, rate: float, count: int) -> None:
        self._sums = multiply_add(self._sums, _MOMENTUM, gradient)
        self._squares = multiply_add(self._squares, _SQUARES_MOMENTUM, gradient * gradient)
        # These turn the two sums into means.
        first, second = ((1 - decay) / (1 - decay**count) for decay in (_MOMENTUM, _SQUARES_MOMENTUM))
        step = self._sums / multiply_add(self._squares.sqrt(), -(second**0.5) / (first * rate), -1e-6)
        self.values = multiply_add(self.values, 1 - rate * self._decay, step)
