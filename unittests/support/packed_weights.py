"""Paddle's int8 and int4 weights in NumPy, from the position of each code."""

import numpy as np


def bits_of(name):
    return int(name[-1])


def positions(depth, width, bits):
    """Return the index of each code of a weight [K, N], in bytes for int8 and in nibbles for int4."""
    k, n = np.arange(depth)[:, None], np.arange(width)
    if bits == 8:
        return n // 2 * 2 * depth + n % 2 * 64 + (k // 64 * 128 + k % 64 // 16 * 16 + k % 8 * 2 + k % 16 // 8)
    in_line = k % 64 // 32 * 32 + k % 8 // 2 * 8 + k % 2 * 4 + k % 32 // 8
    return n // 4 * 4 * depth + n % 4 * 64 + (k // 64 * 256 + in_line)


def pack(values, bits):
    depth, width = values.shape
    codes = np.zeros(values.size, np.uint8)
    codes[positions(depth, width, bits)] = values + 2 ** (bits - 1)
    if bits == 4:
        codes = codes[::2] | codes[1::2] << 4
    return codes.view(np.int8).reshape(-1, depth)


def unpack(packed, bits):
    codes = packed.view(np.uint8).ravel()
    if bits == 4:
        codes = np.stack([codes & 15, codes >> 4], -1).ravel()
    depth = packed.shape[1]
    return codes[positions(depth, codes.size // depth, bits)].astype(np.float32) - 2 ** (bits - 1)


def scale_of_each(scales, depth, group_size):
    if group_size == -1:
        return scales.astype(np.float32).reshape(1, -1)
    return scales.astype(np.float32).repeat(group_size, 0)[:depth]


def quantize(weight, bits, group_size):
    """Return the codes, and the scales as [groups, N]."""
    depth, largest, numbers = len(weight), np.float32(2 ** (bits - 1) - 1), weight.astype(np.float32)
    starts = np.arange(0, depth, depth if group_size == -1 else group_size)
    scales = (np.maximum.reduceat(abs(numbers), starts) / largest).astype(weight.dtype)
    divisors = scale_of_each(scales, depth, group_size)
    usable = np.isfinite(divisors) & (divisors != 0)
    quotients = np.divide(numbers, divisors, np.zeros_like(numbers), where=usable).astype(np.float64)
    return pack(np.trunc(quotients + np.copysign(0.5, quotients)).clip(-largest, largest), bits), scales


def dequantize(packed, scales, bits, group_size, zero_points=None):
    """The products are exact in float32."""
    values, depth = unpack(packed, bits), packed.shape[1]
    if zero_points is not None:
        values += 2 ** (bits - 1) - scale_of_each(zero_points, depth, group_size).clip(max=2**bits)
    return values * scale_of_each(scales, depth, group_size)


def random_packed(rng, depth, width, bits, group_size, dtype):
    """Return any codes, the lowest too, with scales that give sums of about 1."""
    shape = (width,) if group_size == -1 else (-(-depth // group_size), width)
    scales = rng.uniform(0.5, 3, shape) / 2 ** (bits - 1) / np.sqrt(depth)
    return rng.integers(-128, 128, (width * bits // 8, depth), np.int8), scales.astype(dtype)
