"""This module turns a dump of format 1 into a call of a form that still exists.

That format could hold forms which no FastDeploy release has, and it left out the padding of some outcomes.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastdeploy_ops._upstream.calls import Outcome
from fastdeploy_ops._upstream.records.attention.plan import PLAN_OP

# The saved arguments by name. Tensors are arrays.
Given = Mapping[str, Any]
Conversion = Callable[[Given], Given]


@dataclass(frozen=True)
class Migration:
    """A migration turns a deleted form's call into one of the form `entry`.

    Attributes:
        arguments: It returns those that are new, or have other contents. They are not compared.
        difference: What the deleted form did otherwise, so that an outcome may differ for that reason alone.
    """

    entry: str
    arguments: Conversion = lambda given: {}
    difference: str = ""


def _constants(**values: Any) -> Conversion:
    return lambda given: values


def _zeros(like: str, **dtypes: str) -> Conversion:
    return lambda given: {name: np.zeros(len(given[like]), dtype) for name, dtype in dtypes.items()}


def _without_end_tokens(given: Given) -> Given:
    return {"stop_flags": np.zeros(len(given["step_idx"]), bool), "eos_token_ids": np.zeros(0, np.int64)}


def _cut_after(given: Given, steps: str) -> NDArray[Any]:
    """Return `token_ids_all` with -1 after each slot's prompt and that many steps."""
    tokens = given["token_ids_all"]
    slots = min(len(tokens), given["prompt_lens"].size, given[steps].size)
    ends = given["prompt_lens"].ravel()[:slots] + given[steps].ravel()[:slots].clip(0)
    return np.where(np.arange(tokens.shape[1]) < ends[:, None], tokens[:slots], -1)


def _prompt_as_input_ids(given: Given) -> Given:
    return {"input_ids": given["token_ids_all"], "input_ids_len": given["prompt_lens"]}


def _from_one_buffer(given: Given) -> Given:
    return {**_prompt_as_input_ids(given), "token_ids_all": _cut_after(given, "step_idx")}


def _with_mask(given: Given) -> Given:
    return {"mask_encoder_batch": np.zeros_like(given["position_ids"])}


def _chunks_as_decoding(given: Given) -> Given:
    """A slot that decodes gets the positions after its cached tokens."""
    slots = given["seq_lens_this_time"].size
    fed, prefill, cached = (
        given[f"seq_lens_{name}"].ravel()[:slots] for name in ("this_time", "encoder", "decoder")
    )
    is_chunk = (prefill > 0) & (cached > 0)
    lengths = {
        "seq_lens_this_time": np.where(is_chunk, prefill, fed),
        "seq_lens_encoder": prefill * ~is_chunk,
    }
    return {**lengths, **_with_mask(given)}


def _prefill_lengths(given: Given) -> Given:
    """FastDeploy passed its int32 lengths, which the form refused. In int64 steps, 1 stood for a prefill."""
    saved = given["step_idx"]
    return {"seq_lens_encoder": saved if saved.dtype == np.int32 else (saved == 1).astype(np.int32)}


_SAVED_WITHOUT_PADDING = PLAN_OP, "build_sampling_params", "speculate_pre_process"
_SWIGLU = {"hadamard_block_size": 128, "activation": "swiglu"}
_ROLLBACK = _zeros("stop_flags", mask_rollback="int32")
_BUDGET = "shared its budget of tokens out otherwise"
_EMPTIES_STOPPED = Migration("speculate_update", _ROLLBACK, "zeroed a stopped slot's seq_lens_decoder")
_LIMIT_V1, _LIMIT_V2 = (f"speculate_limit_thinking_content_length_{version}" for version in ("v1", "v2"))

MIGRATIONS = {
    "eagle_get_self_hidden_states__padded": Migration(
        "eagle_get_self_hidden_states__padded", _prefill_lengths
    ),
    "get_position_ids_and_mask_encoder_batch__after_cache": Migration(
        "get_position_ids_and_mask_encoder_batch", _chunks_as_decoding
    ),
    "get_position_ids_and_mask_encoder_batch__no_mask": Migration(
        "get_position_ids_and_mask_encoder_batch", _with_mask
    ),
    "get_token_penalty_multi_scores__up_to_cur_len": Migration(
        "get_token_penalty_multi_scores__token_ids_all",
        lambda given: {"token_ids_all": _cut_after(given, "cur_len")},
    ),
    "hybrid_mtp_ngram__later_budget": Migration("hybrid_mtp_ngram", difference=_BUDGET),
    "hybrid_mtp_ngram__padded": Migration(
        "hybrid_mtp_ngram", _prompt_as_input_ids, f"could pad the drafts, and {_BUDGET}"
    ),
    "limit_thinking_content_length_v1__no_end_tokens": Migration(
        "limit_thinking_content_length_v1", _without_end_tokens
    ),
    "limit_thinking_content_length_v2__no_stop_flags": Migration(
        "limit_thinking_content_length_v2", _zeros("step_idx", stop_flags="bool")
    ),
    "masked_per_token_quant__ue8m0": Migration(
        "masked_per_token_quant", difference="could round the scales to powers of two"
    ),
    "moe_expert_dispatch__no_quant_type": Migration("moe_expert_dispatch", _constants(moe_quant_type="none")),
    "moe_expert_ffn__no_activation": Migration("moe_expert_ffn", _constants(**_SWIGLU)),
    "moe_expert_ffn__no_estimate": Migration(
        "moe_expert_ffn", _constants(estimate_total_token_nums=-1, **_SWIGLU)
    ),
    "ngram_match__one_buffer": Migration(
        "ngram_match__token_ids_all", _from_one_buffer, f"could propose negative tokens, and {_BUDGET}"
    ),
    "ngram_match__padded": Migration(
        "ngram_match__token_ids_all",
        _from_one_buffer,
        f"could pad the drafts or propose negative tokens, and {_BUDGET}",
    ),
    "noaux_tc__always_renormalizes": Migration("noaux_tc", _constants(renormalize=True)),
    "rebuild_padding__no_logprobs": Migration(
        "rebuild_padding", _constants(first_token_out=None, enable_logprob=False)
    ),
    "recover_decode_task__no_drafts": Migration(
        "recover_decode_task",
        _constants(
            draft_tokens=None, step_draft_tokens=None, step_seq_lens_this_time=None, max_draft_tokens=0
        ),
    ),
    "set_value_by_flags_and_idx__no_hole": Migration(
        "set_value_by_flags_and_idx__token_ids_all", lambda given: {"prompt_lens": given["prompt_lens"] - 1}
    ),
    "set_value_by_flags_and_idx__step_zero": Migration(
        "set_value_by_flags_and_idx", difference="also wrote at step 0"
    ),
    "speculate_get_output_padding_offset__int32_count": Migration("speculate_get_output_padding_offset"),
    "speculate_get_padding_offset__sync_free": Migration(
        "speculate_get_padding_offset", lambda given: {"token_num": np.array([given["token_num"]], np.int64)}
    ),
    f"{_LIMIT_V1}__no_decoder": Migration(_LIMIT_V1, _zeros("step_idx", seq_lens_decoder="int32")),
    f"{_LIMIT_V1}__no_end_tokens": Migration(_LIMIT_V1, _without_end_tokens),
    f"{_LIMIT_V2}__no_decoder": Migration(_LIMIT_V2, _zeros("step_idx", seq_lens_decoder="int32")),
    f"{_LIMIT_V2}__no_stop_flags": Migration(_LIMIT_V2, _zeros("step_idx", stop_flags="bool")),
    "speculate_schedule_cache__no_chunks": Migration(
        "speculate_schedule_cache", _zeros("stop_flags", prompt_lens="int64", seq_lens_encoder="int32")
    ),
    "speculate_update__empties_stopped": _EMPTIES_STOPPED,
    "speculate_update_v3": Migration("speculate_update", _ROLLBACK),
    "speculate_update_v3__empties_stopped": _EMPTIES_STOPPED,
    "update_inputs_v1__reports_stopped_chunks": Migration(
        "update_inputs_v1", lambda given: {"stop_nums": np.array([len(given["stop_flags"])], np.int64)}
    ),
}


def completed(op: str, theirs: Outcome, ours: Outcome, uncompared: set[str]) -> Outcome:
    """Return FastDeploy's saved outcome, with ours wherever the dump has nothing to compare."""
    theirs = theirs | {name: ours[name] for name in uncompared & ours.keys()}
    if op not in _SAVED_WITHOUT_PADDING:
        return theirs
    return theirs | {
        name: np.concatenate([theirs[name], ours[name][len(theirs[name]) :]])
        for name in theirs.keys() & ours.keys()
    }
