"""The calls of FastDeploy's samplers that only its own method can serve. Nothing here waits for the GPU."""

import functools
from collections.abc import Callable
from typing import Any

from fastdeploy_ops._library import library

TOP_P, GREEDY, TARGET_MATCH = range(3)
_FIRST_CANDIDATE = -1
_SWITCHES = "enf_gen_phase_tag", "speculative_benchmark_mode", "config_accept_all", "config_reject_all"


@functools.cache
def _getenv() -> Callable[[str], bytes]:
    return library().getenv  # type: ignore[no-any-return]


def _is_set(variable: str) -> bool:
    return _getenv()(variable) not in (b"", b"0")


def _why_not_either(metadata: Any, config: Any) -> str:
    if config is not None and getattr(config.model_config, "enable_entropy", False):
        return "entropy"
    if getattr(metadata, "keep_sampling_mask", False):
        return "sampling mask"
    if _is_set("FD_DETERMINISTIC_LOG_MODE"):
        return "FD_DETERMINISTIC_LOG_MODE"
    if _getenv()("FD_SAMPLING_CLASS").lower() in (b"base_non_truncated", b"air"):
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


def why_not_speculative(sampler: Any, metadata: Any, config: Any, state: Any, strategy: Any) -> str:
    if metadata.max_num_logprobs is not None:
        return "logprobs"
    if switch := next(filter(vars(sampler).get, _SWITCHES), ""):
        return switch
    if state["draft_tokens"].shape[1] == 1:
        return "no guesses"
    if strategy not in (TOP_P, GREEDY, TARGET_MATCH):
        return "another acceptance rule"
    return _why_not_either(metadata, config)


def strategy_of(sampler: Any, is_an_attribute: bool) -> Any:
    """Before 2.6, environment variables choose it."""
    if is_an_attribute:
        return getattr(strategy := sampler.verify_strategy, "value", strategy)
    if _is_set("SPECULATE_VERIFY_USE_TARGET_SAMPLING"):
        return TARGET_MATCH
    return _FIRST_CANDIDATE if _is_set("SPECULATE_VERIFY_USE_TOPK") else TOP_P
