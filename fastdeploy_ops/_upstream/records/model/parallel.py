"""These records cover expert parallelism. In their trials, a token has some of this rank's experts."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from fastdeploy_ops._host_ops.adapters import ep_moe_expert_dispatch
from fastdeploy_ops._upstream.calls import Call, Outcome
from fastdeploy_ops._upstream.record import TRIAL_TOKENS, OpRecord
from fastdeploy_ops._upstream.records.model.comparison import close_after
from fastdeploy_ops._upstream.records.model.samples import trial_on

if TYPE_CHECKING:  # Under Paddle 2.6.2, loading it here could crash.
    from numpy.random import Generator

_ALIGNMENT = 128
_COUNTS = "token_nums_per_expert"


def _choices(rng: Generator, experts: int, width: int) -> NDArray[np.int64]:
    ids = np.argsort(rng.random((TRIAL_TOKENS, experts + width)), 1)[:, :width]
    return np.where(ids < experts, ids, -1)


def _received(call: Call, rng: Generator, tokens: str, experts: int) -> dict[str, Any]:
    """Small integers are valid in every dtype, and as fp8 codes."""
    names = [name for name in (tokens, "scale") if name in call]
    arrays = {name: rng.integers(1, 100, (TRIAL_TOKENS, call[name].shape[1])) for name in names}
    return arrays | {"topk_ids": _choices(rng, experts, call["topk_ids"].shape[1])}


def _counted(call: Call, rng: Generator) -> dict[str, Any]:
    experts = len(call[_COUNTS])
    sample = _received(call, rng, "input", experts)
    ids = sample["topk_ids"]
    counts = np.bincount(ids[ids >= 0], minlength=experts)
    sample["topk_weights"] = rng.random(ids.shape)
    if "scale" not in call:
        return sample | {_COUNTS: counts.tolist(), "token_nums_this_rank": int(counts.sum())}
    padded = -(-counts // _ALIGNMENT) * _ALIGNMENT
    rows = int(padded.sum()) if call["use_in_ep"] else -1
    return sample | {_COUNTS: counts, f"{_COUNTS}_padded": padded, "token_nums_this_rank_padded": rows}


def _masked(call: Call, rng: Generator) -> dict[str, Any]:
    return _received(call, rng, "x", call["num_local_experts"]) | {"max_token_num": _ALIGNMENT}


def _sorted_outputs(call: Call, rng: Generator) -> dict[str, Any]:
    experts = call["top_k_indices"].shape[1]
    is_chosen = rng.random((experts, TRIAL_TOKENS)) < 0.3
    is_chosen[0] = True
    rows = int(is_chosen.sum())
    return {
        "ffn_out": rng.standard_normal((rows, call["ffn_out"].shape[1])),
        "expert_scales_float": rng.random(rows),
        "permute_indices_per_token": np.where(is_chosen, is_chosen.cumsum().reshape(experts, -1) - 1, -1),
        "top_k_indices": np.where(is_chosen.T, np.arange(experts), -1),
    }


def _masked_outputs(call: Call, rng: Generator) -> dict[str, Any]:
    experts, _, width = call["x"].shape
    ids = _choices(rng, experts, call["indice_map"].shape[1])
    ids[ids.max(1) < 0, 0] = 0
    return {
        "x": rng.standard_normal((experts, _ALIGNMENT, width)),
        "indice_map": np.where(ids < 0, -1, ids * _ALIGNMENT + np.arange(TRIAL_TOKENS)[:, None]),
        "topk_weights": rng.random(ids.shape),
        "num_worst_tokens": TRIAL_TOKENS,
    }


def _by_token(call: Call, outcome: Outcome) -> Outcome:
    """FastDeploy fills an expert's rows in any order, so they are compared in the order of the tokens."""
    outcome = {name: array for name, array in outcome.items() if name != "dequant_scale"}
    if "permuted_indice_map" in outcome:
        places = outcome.pop("permuted_indice_map")
        stacks = {name: np.concatenate(outcome[name]) for name in ("permute_x", "permute_scale")}
    else:
        places = outcome.pop("permute_indices_per_token")
        names = "permute_input", "permute_scale", "dst_weights", "m_indices", "expert_idx_per_token"
        stacks = {name: outcome[name] for name in names if name in outcome}
        outcome["dst_indices"] = outcome["dst_indices"].T[places >= 0]
    filled = {name: rows[places[places >= 0]] for name, rows in stacks.items()}
    return outcome | filled | {"choices with a row": places >= 0}


def _named_out(call: Call, outcome: Outcome) -> Outcome:
    """FastDeploy leaves a token without rows unset."""
    return {"out": outcome["depermuted_x"][outcome["indice_map"][: call["num_worst_tokens"]].max(1) >= 0]}


RECORDS = [
    OpRecord(
        "ep_moe_expert_dispatch",
        {"2.3": "no_scale", "2.4": ""},
        function=ep_moe_expert_dispatch,
        results=[
            "permute_input",
            "permute_indices_per_token",
            "token_nums_per_expert_cumsum",
            "dst_weights",
            "dst_indices",
            "cumsum_idx_gpu",
            "expert_idx_per_token",
            "dequant_scale",
        ],
        result_counts={"no_scale": 7},
        trial=trial_on(_counted, [_COUNTS, "token_nums_this_rank"]),
        compare=close_after(_by_token),
    ),
    OpRecord(
        "ep_moe_expert_dispatch_fp8",
        trial=trial_on(_counted, ["token_nums_this_rank_padded"]),
        compare=close_after(_by_token),
    ),
    OpRecord(
        "ep_moe_expert_combine",
        trial=trial_on(_sorted_outputs, ["permute_indices_per_token"]),
        compare=close_after(),
    ),
    OpRecord(
        "prefill_permute_to_masked_gemm",
        trial=trial_on(_masked, ["max_token_num"]),
        compare=close_after(_by_token),
    ),
    OpRecord(
        "depermute_prefill_combine",
        trial=trial_on(_masked_outputs, ["x", "num_worst_tokens"]),
        compare=close_after(_named_out),
    ),
]
