"""This module compares two outcomes of a quantisation, routing, expert or activation op."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastdeploy_ops._upstream.calls import Call, Outcome
from fastdeploy_ops._upstream.differences import Comparison, difference, first_rows, row_difference

Array = NDArray[Any]
# It takes from an outcome what FastDeploy leaves unset, or to chance.
Settle = Callable[[Call, Outcome], Outcome]
# The distance between two rows, over their length. FastDeploy rounds to 16 bits between steps.
_ROW_TOLERANCE = 0.02
# Each may follow from a number that has been rounded to 16 bits another way.
_SCALE_TOLERANCE, _MOST_CHANGED_CODES = 0.01, 0.05


def close_after(*steps: Settle) -> Comparison:
    def compare(call: Call, theirs: Outcome, ours: Outcome) -> dict[str, str]:
        found = {name: "is missing" for name in ours.keys() - theirs.keys()}
        found |= {
            name: difference(theirs[name], array)
            for name, array in ours.items()
            if name in theirs and (array.shape, array.dtype) != (theirs[name].shape, theirs[name].dtype)
        }
        if found:
            return found
        for settle in steps:
            theirs, ours = settle(call, theirs), settle(call, ours)
        found = {name: _difference(name, theirs[name], array) for name, array in ours.items()}
        return {name: text for name, text in found.items() if text}

    return compare


def _difference(name: str, theirs: Array, ours: Array) -> str:
    if theirs.shape != ours.shape or not (exact := difference(theirs, ours)):
        return difference(theirs, ours)
    if ours.itemsize == 1 and name in ("codes", "out", "permute_input", "scales"):
        gaps = abs(theirs.view(np.int8).astype(int) - ours.view(np.int8))
        gaps[(theirs.view(np.int8) & 127 == 0) & (ours.view(np.int8) & 127 == 0)] = 0  # The two zeros.
        return "" if gaps.max() <= 1 and gaps.mean() <= _MOST_CHANGED_CODES else exact
    if name in ("out", "query", "key", "c"):
        return row_difference(theirs, ours, ours.shape[-1], _ROW_TOLERANCE)
    if name == "scales" and ours.dtype == np.float32:
        return "" if np.allclose(ours, theirs, _SCALE_TOLERANCE, 0, equal_nan=True) else exact
    return exact


def counted_rows(counts: str) -> Settle:
    """Each expert's rows past its count are unset."""

    def settle(call: Call, outcome: Outcome) -> Outcome:
        limits = outcome[counts].reshape(-1, 1)
        names = outcome.keys() & {"out", "codes", "scales"}
        return outcome | {name: outcome[name][np.arange(outcome[name].shape[1]) < limits] for name in names}

    return settle


def counted_rows_if_masked(call: Call, outcome: Outcome) -> Outcome:
    if call["used_in_ep_low_latency"]:
        return counted_rows("tokens_expert_prefix_sum")(call, outcome)
    return outcome


def unpadded_rows(call: Call, outcome: Outcome) -> Outcome:
    return first_rows(outcome, len(outcome["input"]), "codes", "scales")


def unpacked_exponents(call: Call, outcome: Outcome) -> Outcome:
    """Four exponents share a word, and those past the last run are unset."""
    if not call.get("use_ue8m0"):
        return outcome
    runs = -(-outcome["codes"].shape[-1] // call["block_size"])
    return outcome | {"scales": np.ascontiguousarray(outcome["scales"]).view(np.uint8)[:, :runs]}


def dispatched_rows(call: Call, outcome: Outcome) -> Outcome:
    unset = set()
    if call["moe_quant_type"] != "w4afp8" or call["w4a8_in_scale"] is not None:
        unset.add("dequant_scale")
    if call["moe_quant_type"] != "w4afp8":
        unset.add("max_tokens_per_expert")
    if not len(outcome["input"]):
        unset.add("tokens_expert_prefix_sum")
    return {name: array for name, array in outcome.items() if name not in unset}


def ordered_within_experts(call: Call, outcome: Outcome) -> Outcome:
    block, used = call["GEMM_BLOCK_SIZE_M"], outcome["num_tokens_post_pad"].item()
    experts, choices = outcome["expert_ids"][: used // block], outcome["sorted_ids"][:used]
    return outcome | {
        "expert_ids": experts,
        "sorted_ids": choices[np.lexsort((choices, experts.repeat(block)))],
    }


def first_replicas(call: Call, outcome: Outcome) -> Outcome:
    """Each id becomes that of its expert's first replica."""
    most = call["redundant_ep_rank_num_plus_one"]
    table, counts = outcome["expert_id_to_ep_rank_array"].ravel(), outcome["expert_in_rank_num_list"].ravel()
    if len(table) != len(counts) * most:
        return outcome
    rows = zip(table.reshape(-1, most), counts, strict=True)
    first_of = {replica: row[0] for row, count in rows for replica in row[:count]}
    return outcome | {
        "topk_ids": np.array([first_of.get(chosen, chosen) for chosen in outcome["topk_ids"].ravel()])
    }
