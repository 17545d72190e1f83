"""Compares two outcomes of an op of the model: its quantisation, routing, experts or activations."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastdeploy_ops._drop_in.comparison import Outcome, as_numbers, difference, row_difference
from fastdeploy_ops._forms import Form

Array = NDArray[Any]
# The distance between two rows, over their length. FastDeploy rounds to 16 bits between steps.
_ROW_TOLERANCE = 0.02
# Each may follow from a number that has been rounded to 16 bits another way.
_SCALE_TOLERANCE, _MOST_CHANGED_CODES = 0.01, 0.05
_COUNTS = "counts", "recv_expert_count", "token_nums_per_expert"


def model_differences(form: Form, call: dict[str, Any], theirs: Outcome, ours: Outcome) -> dict[str, str]:
    found = {name: "is missing" for name in ours.keys() - theirs.keys()}
    found |= {
        name: difference(theirs[name], own)
        for name, own in ours.items()
        if name in theirs and (own.shape, own.dtype) != (theirs[name].shape, theirs[name].dtype)
    }
    if found:
        return found
    theirs, ours = (_settled(form["name"], call, outcome) for outcome in (theirs, ours))
    found = {name: _difference(name, theirs[name], own) for name, own in ours.items()}
    return {name: text for name, text in found.items() if text}


def _settled(op: str, call: dict[str, Any], outcome: Outcome) -> Outcome:
    """Without what FastDeploy leaves unset, or to chance."""
    outcome = dict(outcome)
    masks = [name for name in _COUNTS if name in call]
    masks += ["tokens_expert_prefix_sum"] * bool(call.get("used_in_ep_low_latency"))
    for name in outcome.keys() & {"out", "codes", "scales"}:
        if masks:
            outcome[name] = outcome[name][
                np.arange(outcome[name].shape[1]) < outcome[masks[0]].reshape(-1, 1)
            ]
        elif op == "per_token_quant_padding":
            outcome[name] = outcome[name][: len(outcome["input"])]
    if "scales" in outcome and call.get("use_ue8m0"):
        runs = -(-outcome["codes"].shape[-1] // call["block_size"])
        outcome["scales"] = np.ascontiguousarray(outcome["scales"]).view(np.uint8)[:, :runs]
    if op == "moe_expert_dispatch":
        if call.get("moe_quant_type") != "w4afp8" or call["w4a8_in_scale"] is not None:
            outcome.pop("dequant_scale", None)
        if not len(outcome["input"]):
            del outcome["tokens_expert_prefix_sum"]
    if op.startswith("tritonmoe"):
        _order_within_experts(outcome, call["GEMM_BLOCK_SIZE_M"])
    if "redundant" in op:
        _forget_replicas(outcome, call["redundant_ep_rank_num_plus_one"])
    return outcome


def _order_within_experts(outcome: Outcome, block: int) -> None:
    used = outcome["num_tokens_post_pad"].item()
    outcome["expert_ids"] = outcome["expert_ids"][: used // block]
    choices = outcome["sorted_ids"][:used]
    outcome["sorted_ids"] = choices[np.lexsort((choices, outcome["expert_ids"].repeat(block)))]


def _forget_replicas(outcome: Outcome, most: int) -> None:
    """Each id becomes that of its expert's first replica."""
    table, counts = outcome["expert_id_to_ep_rank_array"].ravel(), outcome["expert_in_rank_num_list"].ravel()
    if len(table) == len(counts) * most:
        rows = zip(table.reshape(-1, most), counts, strict=True)
        first_of = {replica: row[0] for row, count in rows for replica in row[:count]}
        outcome["topk_ids"] = np.array([first_of.get(own, own) for own in outcome["topk_ids"].ravel()])


def _difference(name: str, theirs: Array, ours: Array) -> str:
    if theirs.shape != ours.shape or not (exact := difference(theirs, ours)):
        return difference(theirs, ours)
    if ours.itemsize == 1 and name in ("codes", "out", "permute_input", "scales"):
        gaps = abs(theirs.view(np.int8).astype(int) - ours.view(np.int8))
        gaps[(theirs.view(np.int8) & 127 == 0) & (ours.view(np.int8) & 127 == 0)] = 0  # The two zeros.
        return "" if gaps.max() <= 1 and gaps.mean() <= _MOST_CHANGED_CODES else exact
    if name in ("out", "query", "key"):
        return row_difference(theirs, ours, ours.shape[-1], _ROW_TOLERANCE)
    if name == "scales" and ours.dtype == np.float32:
        return "" if np.allclose(as_numbers(ours), theirs, _SCALE_TOLERANCE, 0, equal_nan=True) else exact
    return exact
