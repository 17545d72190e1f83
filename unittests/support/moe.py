"""Routing and the experts in NumPy."""

import numpy as np

from unittests.support.places import f32


def best(values, count):
    """NaN comes last, and ties go to the lower index."""
    return np.lexsort((-np.nan_to_num(values, posinf=np.inf, neginf=-np.inf), np.isnan(values)))[:, :count]


def probabilities(logits):
    logits = np.nan_to_num(logits.astype(np.float64), nan=-np.inf, posinf=3e38, neginf=-np.inf)
    weights = np.exp(logits - logits.max(1, keepdims=True, initial=-3e38))
    return f32(over_sums(weights))


def over_sums(weights):
    sums = weights.sum(1, keepdims=True)
    return weights / np.where(sums == 0, 1, sums)


def chosen(values, bias, count):
    """Returns the ids, and their values without the bias."""
    ids = best(values if bias is None else values + bias.ravel(), count)
    return ids, np.take_along_axis(values, ids, 1)


def spaced_logits(rng, tokens, experts):
    """Any two are equal or far apart, so that no choice depends on rounding."""
    return f32(rng.integers(-24, 24, (tokens, experts)) / 8)


def spaced_bias(rng, experts):
    """It outweighs any probability."""
    return f32(rng.integers(-1, 2, experts) * 1.5)


def expert_mlp(x, gate_up, down, bias=0, activation="swiglu"):
    def rounded(numbers):
        return numbers.astype(x.dtype).astype(np.float64)

    y = rounded(x.astype(np.float64) @ gate_up.astype(np.float64) + f32(bias))
    if activation == "swiglu":
        gate, up = np.hsplit(y, 2)
        hidden = gate / (1 + np.exp(-gate)) * up
    else:
        gate, up = y[:, ::2].clip(max=7), y[:, 1::2].clip(-7, 7)
        hidden = gate / (1 + np.exp(-1.702 * gate)) * (up + 1)
    return (rounded(hidden) @ down.astype(np.float64)).astype(x.dtype)


def expert_weights(rng, experts, width, inner, dtype):
    shapes = {"up_gate_proj_weight": (width, 2 * inner), "down_proj_weight": (inner, width)}
    return {
        name: (rng.standard_normal((experts, *shape), np.float32) / shape[0] ** 0.5).astype(dtype)
        for name, shape in shapes.items()
    }


def assert_rows_near(got, expected, label):
    """A hidden number may round the other way, which moves a whole row a little."""
    assert (got.dtype, got.shape) == (expected.dtype, expected.shape), f"{label}: {got.dtype} {got.shape}"
    step = {"float32": 1e-5, "float16": 2e-3, "bfloat16": 1.6e-2}[got.dtype.name]
    largest = abs(f32(expected)).max(-1, keepdims=True, initial=0)
    np.testing.assert_array_less(abs(f32(got) - f32(expected)) - step * largest, step / 16, label)
