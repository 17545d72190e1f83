"""This module judges one outcome of `append_attention` by the reference.

Quantisation can move a result by 25%, and a fault by only 4%. So the cache must hold the reference's keys and
values within a code, and the result must be the reference's attention over that same cache.
"""

from collections import defaultdict

import numpy as np

from fastdeploy_ops._upstream.calls import Call, Outcome, floats, tensor_like
from fastdeploy_ops._upstream.record import Misfit, Referee
from fastdeploy_ops._upstream.records.attention.calls import head_size, slot_lengths
from fastdeploy_ops._upstream.records.attention.layout import CACHES, cached_numbers, per_head
from fastdeploy_ops._upstream.records.attention.reference import Floats, Slot

# This is the distance between two heads, over their length. Rounding to bfloat16 explains less than 1%.
_RESULT_TOLERANCE = 0.02
# A number is rounded to bfloat16 up to four times, and then to the nearest code. fp8 keeps four bits of that.
_ROUNDING, _CODE_ROUNDING, _FP8_ROUNDING = 2**-6, 0.75, 2**-4
_CODE_RANGES = {"cache_int8": (-127, 127), "cache_fp8": (-448, 448), "cache_int4_zp": (-8, 7)}
_QUANTIZATION = [f"cache_{side}_{name}" for side in "kv" for name in ("quant_scales", "dequant_scales", "zp")]


def attention_misfit(given: Call, outcome: Outcome) -> Misfit | None:
    size, result = head_size(given), outcome["fmha_out"]
    shape = len(given["qkv"]), given["qkv"].shape[1] - 2 * given["key_cache"].shape[1] * size
    if (result.dtype, result.shape) != (given["qkv"].dtype, shape):
        return Misfit(f"'fmha_out' is {result.dtype} {list(result.shape)}")
    # For each output and head: its error, or 0 if it fits.
    errors: dict[str, list[Floats]] = defaultdict(list)
    with np.errstate(all="ignore"):
        for index in np.flatnonzero(slot_lengths(given)).tolist():
            slot = Slot(given, index)
            held = {side: cached_numbers(given | outcome, side, index, slot.length) for side in CACHES}
            for side, name in CACHES.items():
                errors[name].append(_cache_errors(given, slot, side, held[side]))
            expected = slot.attention(held["k"], held["v"])
            distances = _distances(floats(result[slot.rows]).reshape(expected.shape), expected)
            errors["fmha_out"].append(np.where(distances <= _RESULT_TOLERANCE, 0, distances))
    joined = {name: np.concatenate(parts) for name, parts in errors.items()}
    if not (texts := [_in_words(name, heads) for name, heads in joined.items() if heads.any()]):
        return None
    return Misfit("; ".join(texts), not all(np.isfinite(heads).all() for heads in joined.values()))


def _distances(found: Floats, expected: Floats) -> Floats:
    lengths = np.maximum(np.linalg.norm(expected, axis=2), 1e-6)
    return np.asarray(np.linalg.norm(found - expected, axis=2) / lengths)


def _cache_errors(given: Call, slot: Slot, side: str, held: Floats) -> Floats:
    """The older tokens must stay as they were."""
    new, slack = _storable(given, side, slot.keys if side == "k" else slot.values)
    older = cached_numbers(given, side, slot.index, slot.length)[: slot.cached]
    expected = np.concatenate([older, new])
    fits = abs(held - expected) <= np.concatenate([np.zeros_like(older), slack])
    return np.where(fits.all(2), 0, _distances(held, expected))


def _storable(given: Call, side: str, numbers: Floats) -> tuple[Floats, Floats]:
    """Return the numbers within the cache's range, and how far its rounding may move each."""
    cache_type = given["cache_quant_type"]
    if cache_type == "none":
        return numbers, _ROUNDING * abs(numbers) + 1e-4
    if cache_type == "block_wise_fp8":
        step = abs(numbers).max(2, keepdims=True) / 448
    else:
        step = per_head(given, f"cache_{side}_dequant_scales")
        zero = per_head(given, f"cache_{side}_zp") if cache_type == "cache_int4_zp" else 0
        lowest, highest = _CODE_RANGES[cache_type]
        numbers = numbers.clip((lowest - zero) * step, (highest - zero) * step)
    relative = _ROUNDING + (_FP8_ROUNDING if cache_type.endswith("fp8") else 0)
    return numbers, relative * abs(numbers) + _CODE_ROUNDING * step


def _in_words(name: str, errors: Floats) -> str:
    if broken := np.count_nonzero(~np.isfinite(errors)):
        return f"'{name}' is NaN or infinite in {broken} of {errors.size} heads"
    return f"'{name}' is off by up to {errors.max():.1%} in {np.count_nonzero(errors)} of {errors.size} heads"


def _controls(real: Call) -> dict[str, Call]:
    """One control keeps all but the cache, and the other keeps the cache. Samples take only their shapes."""
    _, heads, block_size, _ = real["key_cache"].shape
    size, place = head_size(real), real["qkv"].place
    cache = tensor_like(real["qkv"], np.zeros((1, heads, block_size, size)), place)
    unquantized = {"cache_quant_type": "none", **dict.fromkeys(CACHES.values(), cache)}
    plain: Call = {
        "use_neox_rotary_style": False,
        "speculate_decoder": False,
        "speculate_max_draft_token_num": 1,
        "attn_mask": None,
    }
    if real["rotary_embs"] is not None:
        plain["rotary_embs"] = tensor_like(real["rotary_embs"], np.zeros(size // 2), place)
    if real["cache_quant_type"] == "cache_int4_zp":
        # FastDeploy's prefill applies flat scales twice, and those with a row for each head once.
        plain |= {name: real[name].reshape([heads, -1]) for name in _QUANTIZATION}
    return {
        "an unquantised cache": real | unquantized | dict.fromkeys(_QUANTIZATION),
        "interleaved rotation and no drafts": real | plain,
    }


def _fatal_fault(real: Call) -> str:
    """That kernel loads `qkv_out_scales` without asking whether there are any."""
    if (
        real["cache_quant_type"] == "cache_int4_zp"
        and real["use_neox_rotary_style"]
        and real["speculate_decoder"]
    ):
        return "it reads a null pointer with an int4 cache, neox rotation and drafts"
    return ""


ATTENTION_REFEREE = Referee(attention_misfit, _controls, _fatal_fault)
