"""Routing and the experts in NumPy."""

import numpy as np

from unittests.support import gemm_weights
from unittests.support.places import f32

UNQUANTIZED = gemm_weights.Kind("columns")
PARTS_OF_WEIGHT = "weight", "scale", "zero_points"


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


def expert_mlp(x, multiply, bias=0, activation="swiglu"):
    """`multiply(rows, name)` applies the expert's weight of that name."""
    y = (multiply(x, "up_gate_proj") + f32(bias)).astype(x.dtype).astype(np.float64)
    if activation == "swiglu":
        gate, up = np.hsplit(y, 2)
        hidden = gate / (1 + np.exp(-gate)) * up
    else:
        gate, up = y[:, ::2].clip(max=7), y[:, 1::2].clip(-7, 7)
        hidden = gate / (1 + np.exp(-1.702 * gate)) * (up + 1)
    return multiply(hidden.astype(x.dtype), "down_proj").astype(x.dtype)


def multiplier(weights, expert, weight_format, on_gpu):
    """`weights` has an op's arguments for all the experts."""

    def multiply(rows, name):
        stacks = [weights.get(f"{name}_{part}") for part in PARTS_OF_WEIGHT]
        parts = [None if stack is None else stack[expert] for stack in stacks]
        return gemm_weights.product(rows, weight_format, *parts, on_gpu)

    return multiply


def expert_weights(rng, experts, width, inner, dtype, kind=UNQUANTIZED):
    arguments = {}
    for name, sizes in {"up_gate_proj": (width, 2 * inner), "down_proj": (inner, width)}.items():
        weights = [gemm_weights.random_weight(rng, kind, *sizes, dtype) for _ in range(experts)]
        for part, arrays in zip(PARTS_OF_WEIGHT, zip(*weights, strict=True), strict=True):
            arguments[f"{name}_{part}"] = None if arrays[0] is None else np.stack(arrays)
    return arguments


def assert_rows_near(got, expected, label, step=None):
    """A hidden number may round the other way, which moves a whole row a little."""
    assert (got.dtype, got.shape) == (expected.dtype, expected.shape), f"{label}: {got.dtype} {got.shape}"
    step = step or {"float32": 1e-5, "float16": 2e-3, "bfloat16": 1.6e-2}[got.dtype.name]
    largest = abs(f32(expected)).max(-1, keepdims=True, initial=0)
    np.testing.assert_array_less(abs(f32(got) - f32(expected)) - step * largest, step / 16, label)
