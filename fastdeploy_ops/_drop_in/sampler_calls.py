"""FastDeploy's samplers as one call of `sample_tokens` or `verify_tokens`. Nothing here waits for the GPU."""

import os
from typing import Any

from paddle import Tensor

from fastdeploy_ops import _ops

Keywords = dict[str, Any]
PLAIN_PENALTY = "get_token_penalty_multi_scores"
SPECULATIVE_PENALTY = "speculate_get_token_penalty_multi_scores"
_TOP_P, _GREEDY, _TARGET_MATCH = range(3)


def _is_set(variable: str) -> bool:
    return os.environ.get(variable, "0") not in ("", "0")


def _why_not_either(metadata: Any, config: Any) -> str:
    if config is not None and getattr(config.model_config, "enable_entropy", False):
        return "entropy"
    if getattr(metadata, "keep_sampling_mask", False):
        return "sampling mask"
    if _is_set("FD_DETERMINISTIC_LOG_MODE"):
        return "FD_DETERMINISTIC_LOG_MODE"
    if os.environ.get("FD_SAMPLING_CLASS", "").lower() in ("base_non_truncated", "air"):
        return "FD_SAMPLING_CLASS"
    return ""


def why_not_plain(sampler: Any, metadata: Any, config: Any) -> str:
    """The reason for which a call needs FastDeploy's own method, or else nothing."""
    if not hasattr(sampler, "guided_decoding"):
        return "an older layout"
    if metadata.max_num_logprobs is not None and sampler.logprobs_mode not in ("raw_logprobs", "raw_logits"):
        return "processed logprobs"
    if metadata.enable_early_stop:
        return "early stop"
    return _why_not_either(metadata, config)


def why_not_speculative(sampler: Any, metadata: Any, config: Any, state: Any, leaves_state: bool) -> str:
    if metadata.max_num_logprobs is not None:
        return "logprobs"
    own = vars(sampler)
    for name in ("enf_gen_phase_tag", "speculative_benchmark_mode", "config_accept_all", "config_reject_all"):
        if own.get(name):
            return name
    if leaves_state and state["draft_tokens"].shape[1] == 1:
        return "the naive method"
    if not leaves_state and _is_set("SPECULATE_VERIFY_USE_TOPK") and strategy_of(sampler, False) == _TOP_P:
        return "SPECULATE_VERIFY_USE_TOPK"
    if strategy_of(sampler, leaves_state) not in (_TOP_P, _GREEDY, _TARGET_MATCH):
        return "an unknown strategy"
    return _why_not_either(metadata, config)


def strategy_of(sampler: Any, leaves_state: bool) -> Any:
    if leaves_state:
        return getattr(strategy := sampler.verify_strategy, "value", strategy)
    return _TARGET_MATCH if _is_set("SPECULATE_VERIFY_USE_TARGET_SAMPLING") else _TOP_P


def _shared_settings(metadata: Any, penalty_label: str) -> Keywords:
    after_prompt = penalty_label in ("token_ids_all", "up_to_cur_len")
    return {
        "seeds": metadata.seed,
        "positions": metadata.step_idx,
        "temperature": metadata.temperature,
        "top_k": metadata.top_k,
        "top_p": metadata.top_p,
        "repetition_penalty": metadata.repetition_penalties,
        "frequency_penalty": metadata.frequency_penalties,
        "presence_penalty": metadata.presence_penalties,
        "history": metadata.token_ids_all if after_prompt else metadata.pre_token_ids,
        "history_starts": metadata.prompt_lens if after_prompt else None,
        "history_lens": metadata.step_idx,
        "banned_tokens": metadata.bad_words_token_ids,
        "banned_lens": metadata.bad_words_token_len if penalty_label else None,
        "min_dec_len": metadata.min_dec_lens,
        "end_tokens": metadata.eos_token_ids,
    }


def draw_plain(logits: Tensor, metadata: Any, penalty_label: str) -> Tensor:
    """Returns the tokens as [B, 1]."""
    settings = _shared_settings(metadata, penalty_label)
    tokens = _ops.sample_tokens(
        logits,
        **settings,
        min_p=metadata.min_p,
        history_slack=int(penalty_label != "up_to_cur_len"),
        prompt_ids=metadata.prompt_ids if settings["history_starts"] is None else settings["history"],
        prompt_lens=metadata.prompt_lens,
    ).tokens
    return tokens.reshape_([-1, 1])


def _leading(tensor: Tensor, count: int) -> Tensor:
    return tensor if tensor.shape[0] == count else tensor[:count]


def speculative_keywords(
    sampler: Any,
    metadata: Any,
    config: Any,
    state: Any,
    max_model_len: int,
    labels: dict[str, str],
    is_exact: bool,
) -> Keywords:
    """`labels` has the forms of the ops that FastDeploy's method calls."""
    leaves_state = "verify_draft_tokens" in labels
    penalty_label = labels[SPECULATIVE_PENALTY]
    slots = state["seq_lens_this_time"].shape[0]
    keywords = _shared_settings(metadata, penalty_label) | {
        "draft_tokens": state["draft_tokens"],
        "step_idx": state["step_idx"],
        "stop_flags": state["stop_flags"],
        "max_dec_len": state["max_dec_len"],
        "is_block_step": state["is_block_step"],
        "out_tokens": state["accept_tokens"],
        "out_lens": state["accept_num"],
        "history_slack": int(penalty_label != "token_ids_all"),
        "unpenalized_guesses": True,
        "leave_state": leaves_state,
    }
    verify_label = labels.get("speculate_verify")
    if leaves_state or verify_label == "first_rows":
        keywords["cu_seqlens_q_output"] = _leading(state["cu_seqlens_q_output"], slots + 1)
    else:
        offsets = _leading(state["output_cum_offsets"], slots)
        keywords |= {"cu_seqlens_q_output": None, "output_cum_offsets": offsets, "max_seq_len": max_model_len}
    if leaves_state or verify_label in ("first_rows", "reasoning"):
        keywords["reasoning_status"] = state["reasoning_status"]
    strategy = strategy_of(sampler, leaves_state)
    if strategy == _GREEDY:
        keywords["top_k"] = 1
    elif strategy == _TOP_P and not is_exact:
        own = vars(sampler).get("speculative_max_candidate_len")
        keywords["max_candidate_len"] = own or config.speculative_config.max_candidate_len
    return keywords


def advance_seeds(sampler: Any, metadata: Any, state: Any, increment: int) -> None:
    """From 2.6 the sampler advances the seeds, and only when it draws from them."""
    if strategy_of(sampler, True) == _TARGET_MATCH:
        slots = state["seq_lens_this_time"], state["cu_seqlens_q_output"]
        _ops.build_sampling_params(metadata.top_p, metadata.top_k, metadata.seed, *slots, 0, increment)
