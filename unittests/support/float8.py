"""fp8 codes by `ml_dtypes`, and comparisons of results that may round another way."""

import numpy as np

from unittests.support.places import FLOAT8, assert_same_bits, f32

# One step of each dtype, and a little for float32's sums.
RELATIVE = {"float32": 3e-6, "float16": 1e-3, "bfloat16": 8e-3}


def codes_of(numbers):
    """NaN has one code, whatever its sign."""
    return (
        np.where(np.isnan(numbers), np.nan, np.clip(f32(numbers), -448, 448))
        .astype(np.float32)
        .astype(FLOAT8)
    )


def magnitudes(numbers):
    return np.where(np.isnan(numbers), 0, abs(numbers))


def every_value(dtype):
    return np.arange(1 << 16, dtype=np.uint16).view(dtype)


def assert_near(got, expected, label, steps=1, absolute=1e-7):
    assert (got.dtype, got.shape) == (expected.dtype, expected.shape), f"{label}: {got.dtype} {got.shape}"
    np.testing.assert_allclose(
        f32(got), f32(expected), steps * RELATIVE[got.dtype.name], absolute, err_msg=label
    )


def assert_near_codes(got, expected, label):
    """A few may be the neighbouring code."""
    gaps = abs(got.view(np.uint8).astype(int) - expected.view(np.uint8))
    assert gaps.max(initial=0) <= 1 and gaps.sum() <= 8 + 0.002 * gaps.size, (
        f"{label}: {gaps.sum()} of {gaps.size}"
    )
    assert_same_bits(got[gaps == 0], expected[gaps == 0], label)
