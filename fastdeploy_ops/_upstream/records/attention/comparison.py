"""This module compares two outcomes of `append_attention`, whose kernels round differently.

FastDeploy also overwrites `qkv` and clears the unused part of a quantised block, so neither is compared.
"""

import numpy as np
from numpy.typing import NDArray

from fastdeploy_ops._upstream.calls import Call, Outcome
from fastdeploy_ops._upstream.differences import difference, row_difference
from fastdeploy_ops._upstream.records.attention.calls import cache_names, head_size, used_tokens
from fastdeploy_ops._upstream.records.attention.layout import fp8_values, stored_tokens

# The distance between a head's two results, over their length. Real scores can be large, and rounding them to
# bfloat16 then moves the weights by a few percent.
SERVING_TOLERANCE = 0.05
# A number on a rounding boundary may get the next code, which moves the results too. Most must not.
_MOST_CHANGED_CODES = 0.25
_SLACK_FOR_CHANGED_CODES = 4


def cache_differences(call: Call, theirs: Outcome, ours: Outcome) -> dict[str, str]:
    """A cache whose codes differ within the limits has an empty text."""
    cache_type, found, used = call["cache_quant_type"], {}, used_tokens(ours)
    for name in cache_names(cache_type):
        their_tokens, our_tokens = (
            stored_tokens(cache_type, name, outcome[name], used) for outcome in (theirs, ours)
        )
        if ours[name].dtype != np.uint8:
            found[name] = difference(their_tokens, our_tokens)
        elif not np.array_equal(their_tokens, our_tokens):
            found[name] = _code_difference(cache_type, their_tokens, our_tokens, _new_tokens(ours))
    return found


def attention_differences(
    call: Call, theirs: Outcome, ours: Outcome, tolerance: float = SERVING_TOLERANCE
) -> dict[str, str]:
    found = cache_differences(call, theirs, ours)
    changed = any(ours[name].dtype == np.uint8 for name in found)
    tolerance *= _SLACK_FOR_CHANGED_CODES if changed else 1
    found["fmha_out"] = row_difference(
        theirs["fmha_out"], ours["fmha_out"], head_size(call), tolerance, "heads"
    )
    return {name: text for name, text in found.items() if text}


def _new_tokens(call: Outcome) -> int:
    return max(int(call["seq_lens_this_time"].sum()), 1)


def _code_difference(
    cache_type: str, theirs: NDArray[np.uint8], ours: NDArray[np.uint8], new_tokens: int
) -> str:
    is_fp8 = cache_type.endswith("fp8")
    their_numbers, our_numbers = (
        fp8_values(codes) if is_fp8 else codes.astype(np.float32) for codes in (theirs, ours)
    )
    gaps = np.where(theirs == ours, 0, abs(their_numbers - our_numbers))
    # Near 127, bfloat16 itself has steps of half a code.
    allowed = 1 + abs(our_numbers) / 8 if is_fp8 else 2 if cache_type == "cache_int8" else 1
    is_near = (gaps == 0) | (gaps <= allowed)  # A code may stand for NaN.
    written = new_tokens * ours[0].size
    if is_near.all() and np.count_nonzero(gaps) <= _MOST_CHANGED_CODES * written:
        return ""
    first = tuple(map(int, np.unravel_index(gaps.argmax(), gaps.shape)))
    codes = f"{theirs[first]}, and ours {ours[first]}"
    return f"in {np.count_nonzero(gaps)} codes, of {written} written, most at {list(first)}: {codes}"
