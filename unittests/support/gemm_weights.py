"""Weights of every format in NumPy, and the products that they stand for."""

from typing import NamedTuple

import numpy as np

from unittests.support import packed_weights
from unittests.support.float8 import codes_of
from unittests.support.places import FLOAT8

BLOCK = 128


class Kind(NamedTuple):
    format: str
    scaled: str | int = "outputs"  # Or "tensor", "blocks", or the size of a group.
    has_zero_points: bool = False


PACKED_KINDS = [
    Kind(name, scaled, has_zero_points)
    for has_zero_points in (False, True)
    for scaled in ("outputs", 64, 128)
    for name in ("int8", "int4")
]
FP8_KINDS = [Kind("fp8", scaled) for scaled in ("outputs", "blocks", "tensor")]
QUANTIZED_KINDS = PACKED_KINDS + FP8_KINDS
# These are M, K and N. On an H100 they reach each tile: whole, with K split, and sharing its rows.
_DEPTHS_AND_WIDTHS = {
    5: [
        (192, 144),
        (192, 16400),
        (320, 2064),
        (1088, 144),
        (1088, 2064),
        (1088, 8208),
        (2112, 144),
        (2112, 1040),
    ],
    13: [(192, 144), (320, 144), (320, 16400), (1088, 144), (2112, 144)],
    27: [(192, 144), (192, 16400), (320, 144), (1088, 144), (1088, 16400)],
    50: [(192, 16400), (1088, 1040), (1088, 4112), (4160, 528)],
    100: [(192, 24592), (2112, 528)],
    200: [(192, 144), (320, 144), (1088, 144), (4160, 144)],
    500: [(192, 144), (1088, 144), (4160, 1040)],
    1100: [(2112, 144)],
    2200: [(192, 528), (2112, 144)],
    4200: [(192, 528), (192, 4112)],
}
SIZES_OF_TILES = [(rows, *size) for rows, sizes in _DEPTHS_AND_WIDTHS.items() for size in sizes]


def random_fp8(rng, *shape):
    return codes_of(rng.standard_normal(shape, np.float32) * 64)


def random_weight(rng, kind, depth, width, dtype):
    """Return a weight, its scales and its zero points. Sums with normal rows are about 1."""
    if kind.format == "columns":
        return (
            (rng.standard_normal((depth, width), np.float32) / max(depth, 1) ** 0.5).astype(dtype),
            None,
            None,
        )
    if kind.format == "fp8":
        shape = {"tensor": 1, "outputs": width, "blocks": (-(-width // BLOCK), -(-depth // BLOCK))}[
            kind.scaled
        ]
        return random_fp8(rng, width, depth), np.float32(rng.uniform(0.3, 2, shape) / 64 / depth**0.5), None
    bits, group_size = packed_weights.bits_of(kind.format), -1 if kind.scaled == "outputs" else kind.scaled
    weight, scales = packed_weights.random_packed(rng, depth, width, bits, group_size, dtype)
    zero_points = rng.integers(0, 17 if bits == 4 else 256, scales.shape, np.uint8)
    return weight, scales, zero_points if kind.has_zero_points else None


def scaled_fp8(codes, scales, rows_of_block=1):
    """`scales` have one row or column for all, or one for each block."""
    scales = scales.reshape(len(scales), -1).astype(np.float64)
    if len(scales) > 1:
        scales = scales.repeat(rows_of_block, 0)[: len(codes)]
    if scales.shape[1] > 1:
        scales = scales.repeat(BLOCK, 1)[:, : codes.shape[1]]
    return codes.view(FLOAT8).astype(np.float64) * scales


def fp8_matrix(weight, scales):
    return scaled_fp8(weight, scales, 1 if scales.size == len(scales) == len(weight) else BLOCK).T


def through_fp8(x, is_in_blocks):
    x = x.astype(np.float32)
    if is_in_blocks:
        largest = np.maximum.reduceat(abs(x), np.arange(0, x.shape[1], BLOCK), 1).clip(1e-10)
        return scaled_fp8(codes_of(x * 448 / largest.repeat(BLOCK, 1)[:, : x.shape[1]]), largest / 448)
    scales = abs(x).max(1, keepdims=True) / 448
    return scaled_fp8(codes_of(x * np.where(scales == 0, 0, 1 / scales)), scales)


def nearest(result, references):
    """A GPU applies a group's scale to the sums, or to the weights, which it must then round to 16 bits.

    The tile decides, so a test has a reference for each way. This gives the index of the one that was taken.
    """
    errors = (abs(result.astype(np.float64) - reference) for reference in references)
    return np.argmin([error.sum(where=np.isfinite(error)) for error in errors])


def product(x, weight_format, weight, scales, zero_points, is_rounded):
    """Multiply in float64. With `is_rounded`, weights that have groups or zero points get x's dtype first."""
    if weight_format in ("int8", "int4"):
        groups = len(np.atleast_2d(scales))
        group_size = -1 if groups == 1 else 64 if groups == x.shape[1] // 64 else 128
        matrix = packed_weights.dequantize(
            weight, scales, packed_weights.bits_of(weight_format), group_size, zero_points
        )
        if is_rounded and (groups > 1 or zero_points is not None):
            matrix = matrix.astype(x.dtype)
        return x.astype(np.float64) @ matrix.astype(np.float64)
    if weight_format == "fp8" and x.dtype == np.float32:
        return x @ fp8_matrix(weight, scales)
    if weight_format == "fp8" and len(x):
        return through_fp8(x, scales.size > len(scales)) @ fp8_matrix(weight, scales)
    return x.astype(np.float64) @ (weight.T if weight_format == "fp8" else weight).astype(np.float64)


def slack_of_fp8_sums(on_gpu):
    """Hopper's tensor cores add fp8 products with about 14 bits. This is the error in sums of about 1."""
    return 2e-2 if on_gpu else 1e-4
