"""This module reads FastDeploy's KV caches in NumPy."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastdeploy_ops._upstream.calls import floats

CACHES = {"k": "key_cache", "v": "value_cache"}


def per_head(call: Mapping[str, Any], name: str) -> NDArray[np.float64]:
    """Return scales or zero points as `[head, 1]` or `[head, channel]`."""
    return floats(call[name]).reshape(call["key_cache"].shape[1], -1)


def cached_numbers(call: Mapping[str, Any], side: str, slot: int, count: int) -> NDArray[np.float64]:
    """Return what a slot's first keys ("k") or values ("v") stand for, as `[token, head, channel]`."""
    cache_type, pool = call["cache_quant_type"], call[CACHES[side]]
    blocks = call["block_tables"][slot, : -(-count // pool.shape[2])]
    used = np.arange(len(blocks) * pool.shape[2]).reshape(len(blocks), -1) < count
    stored = stored_tokens(cache_type, CACHES[side], pool[blocks], used)
    numbers = floats(fp8_values(stored) if cache_type.endswith("fp8") else stored)
    if cache_type == "none":
        return numbers
    if cache_type == "block_wise_fp8":
        name = f"cache_{side}_quant_scales"
        scales = stored_tokens(cache_type, name, call[name].reshape(pool.shape[:3])[blocks], used)
        return numbers * floats(scales)[..., None]
    if cache_type == "cache_int8":
        numbers -= 128
    elif cache_type == "cache_int4_zp":
        numbers -= 8 + per_head(call, f"cache_{side}_zp")
    return numbers * per_head(call, f"cache_{side}_dequant_scales")


def stored_tokens(cache_type: str, name: str, pool: NDArray[Any], used: NDArray[np.bool_]) -> NDArray[Any]:
    """Return `[token, head, ...]` for the used tokens."""
    if pool.dtype == np.uint8:
        pool = _unshuffled(pool, name == "value_cache", cache_type == "cache_int4_zp")
    elif pool.ndim < 4:
        pool = pool.reshape(len(used), -1, used.shape[1])
    return np.asarray(pool.swapaxes(1, 2)[used])


def _unshuffled(pool: NDArray[np.uint8], is_value: bool, is_int4: bool) -> NDArray[np.uint8]:
    """Return the codes as `[block, head, token, channel]`. docs/attention.md gives the layout."""
    tokens, channels = np.indices((64, 128))
    u, v, width = (channels, tokens, 64) if is_value else (tokens, channels, 128)
    line, in_piece = u // 16 * 16 + u % 8, v % 8 // 2 * 4 + v // 8 % 2 * 2 + v % 2
    tiles = pool.reshape(*pool.shape[:2], -1)
    if not is_int4:
        return np.asarray(
            tiles[..., (line + v // 16 % 2 * 8) * width + v // 32 * 32 + u // 8 % 2 * 16 + in_piece]
        )
    both = tiles[..., (line + v // 32 % 2 * 8) * width // 2 + v // 64 * 32 + v // 16 % 2 * 16 + in_piece]
    return np.asarray(both >> (u // 8 % 2 * 4).astype(np.uint8) & 15)


def fp8_values(codes: NDArray[np.uint8]) -> NDArray[np.float32]:
    bits = codes.astype(np.uint16)
    values = ((bits & 0x80) << 8 | (bits & 0x7F) << 7).view(np.float16).astype(np.float32) * np.float32(256)
    return np.where(bits & 0x7F == 0x7F, np.float32("nan"), values)
