"""This module compares two outcomes of `append_attention`, whose kernels round differently.

FastDeploy also overwrites `qkv` and clears the unused part of a quantised block, so neither is compared.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastdeploy_ops._upstream.calls import Call, Outcome
from fastdeploy_ops._upstream.differences import difference, row_difference
from fastdeploy_ops._upstream.records.attention.calls import cache_names, used_tokens

# The distance between a head's two results, over their length. Real scores can be large, and rounding them to
# bfloat16 then moves the weights by a few percent.
_SERVING_TOLERANCE = 0.05
# A number on a rounding boundary may get the next code, which moves the results too. Most must not.
_MOST_CHANGED_CODES = 0.25
_SLACK_FOR_CHANGED_CODES = 4


def attention_differences(
    call: Call, theirs: Outcome, ours: Outcome, tolerance: float = _SERVING_TOLERANCE
) -> dict[str, str]:
    cache_type, found, used = call["cache_quant_type"], {}, used_tokens(ours)
    for name in cache_names(cache_type):
        their_tokens, our_tokens = (
            _tokens(cache_type, name, outcome[name], used) for outcome in (theirs, ours)
        )
        if ours[name].dtype != np.uint8:
            found[name] = difference(their_tokens, our_tokens)
        elif not np.array_equal(their_tokens, our_tokens):
            found[name] = _code_difference(cache_type, their_tokens, our_tokens, _new_tokens(ours))
    changed = any(ours[name].dtype == np.uint8 for name in found)
    size = ours["key_cache"].shape[-1] * (2 if cache_type == "cache_int4_zp" else 1)
    tolerance *= _SLACK_FOR_CHANGED_CODES if changed else 1
    found["fmha_out"] = row_difference(theirs["fmha_out"], ours["fmha_out"], size, tolerance, "heads")
    return {name: text for name, text in found.items() if text}


def _new_tokens(call: Outcome) -> int:
    return max(int(call["seq_lens_this_time"].sum()), 1)


def _tokens(cache_type: str, name: str, pool: NDArray[Any], used: NDArray[np.bool_]) -> NDArray[Any]:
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


def _fp8_values(codes: NDArray[np.uint8]) -> NDArray[np.float32]:
    bits = codes.astype(np.uint16)
    return ((bits & 0x80) << 8 | (bits & 0x7F) << 7).view(np.float16).astype(np.float32) * np.float32(256)


def _code_difference(
    cache_type: str, theirs: NDArray[np.uint8], ours: NDArray[np.uint8], new_tokens: int
) -> str:
    is_fp8 = cache_type.endswith("fp8")
    their_numbers, our_numbers = (
        _fp8_values(codes) if is_fp8 else codes.astype(np.float32) for codes in (theirs, ours)
    )
    gaps = abs(their_numbers - our_numbers)
    # Near 127, bfloat16 itself has steps of half a code.
    allowed = 1 + abs(our_numbers) / 8 if is_fp8 else 2 if cache_type == "cache_int8" else 1
    written = new_tokens * ours[0].size
    if not (gaps > allowed).any() and np.count_nonzero(gaps) <= _MOST_CHANGED_CODES * written:
        return ""
    first = tuple(np.argwhere(gaps == gaps.max())[0].tolist())
    codes = f"{theirs[first]}, and ours {ours[first]}"
    return f"in {np.count_nonzero(gaps)} codes, of {written} written, most at {list(first)}: {codes}"
