"""Writes a matrix in each published format, in NumPy. Each function gives the tensors and their numbers."""

import numpy as np

from unittests.support.float8 import codes_of
from unittests.support.places import BFLOAT16


def per_block(reduction, matrix, block):
    for axis, size in enumerate(block):
        matrix = reduction.reduceat(
            matrix, np.arange(0, matrix.shape[axis], size or matrix.shape[axis]), axis
        )
    return matrix


def per_number(of_blocks, shape, block):
    return (
        of_blocks.astype(np.float32)
        .repeat(block[0] or shape[0], 0)
        .repeat(block[1] or shape[1], 1)[: shape[0], : shape[1]]
    )


def rounded(weight, bits, group_size, is_symmetric, scale_dtype=np.float16):
    """Return the codes [N, K], the scales and zero points [N, groups], and the numbers."""
    weight, block, top = weight.astype(np.float32), (1, max(group_size, 0)), 2**bits - 1
    low, high = per_block(np.minimum, weight, block), per_block(np.maximum, weight, block)
    scales = ((2 * np.maximum(-low, high) if is_symmetric else high - low) / top).astype(scale_dtype)
    zeros = (
        np.full(scales.shape, 2 ** (bits - 1))
        if is_symmetric
        else (-low / np.float32(scales)).round().clip(0, top)
    )
    steps, offsets = (per_number(x, weight.shape, block) for x in (scales, zeros))
    codes = ((weight / steps).round() + offsets).clip(0, top)
    return codes.astype(int), scales, zeros.astype(int), (codes - offsets) * steps


def words_of(codes, bits, order=None):
    """Pack along the last axis."""
    count = 32 // bits
    runs = np.pad(codes % 2**bits, [(0, 0), (0, -codes.shape[1] % count)]).reshape(len(codes), -1, count)
    return (
        (runs[..., order or slice(None)] << bits * np.arange(count)).sum(-1).astype(np.uint32).view(np.int32)
    )


def gptq(weight, bits=4, group_size=128, sym=True, less=1):
    codes, scales, zeros, numbers = rounded(weight, bits, group_size, sym)
    groups = np.arange(weight.shape[1], dtype=np.int32) // (group_size if group_size > 0 else 2**30)
    tensors = {"qweight": words_of(codes, bits).T, "qzeros": words_of(zeros.T - less, bits)}
    return tensors | {"scales": scales.T, "g_idx": groups}, numbers


def awq(weight, group_size=128):
    codes, scales, zeros, numbers = rounded(weight, 4, group_size, False)
    qweight, qzeros = (words_of(x.T, 4, [0, 2, 4, 6, 1, 3, 5, 7]) for x in (codes, zeros))
    return {"qweight": qweight, "qzeros": qzeros, "scales": scales.T}, numbers


def pack_quantized(weight, bits=4, group_size=128, sym=True, packs_zero_points=True):
    codes, scales, zeros, numbers = rounded(weight, bits, group_size, sym, BFLOAT16)
    tensors = {
        "weight_packed": words_of(codes, bits),
        "weight_scale": scales,
        "weight_shape": np.int64(weight.shape),
    }
    if not packs_zero_points:
        tensors["weight_zero_point"] = (zeros - 2 ** (bits - 1)).astype(np.int8)
    elif not sym:
        tensors["weight_zero_point"] = words_of(zeros.T, bits).T
    return tensors, numbers


def fp8(weight, block, name="weight_scale", scale_shape=None):
    """A size of 0 in the block stands for all."""
    scales = per_block(np.maximum, abs(weight.astype(np.float32)), block) / 448
    steps = per_number(scales, weight.shape, block)
    codes = codes_of(weight.astype(np.float32) / steps)
    scales = scales if scale_shape is None else scales.reshape(scale_shape)
    return {"weight": codes, name: scales, "input_scale": np.ones((), np.float32)}, codes.astype(
        np.float32
    ) * steps
