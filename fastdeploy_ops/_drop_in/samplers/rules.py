"""This module picks the rule for a call's draft tokens, or delegates the call. It never waits for the GPU."""

import enum
import functools
from collections.abc import Callable
from typing import Any

from fastdeploy_ops._library import library


class Rule(enum.Enum):
    """The values are those of FastDeploy's `VerifyStrategy`."""

    CANDIDATES = 0
    GREEDY = 1
    EXACT = 2


@functools.cache
def _getenv() -> Callable[[str], bytes]:
    return library().getenv  # type: ignore[no-any-return]


def _is_set(variable: str) -> bool:
    return _getenv()(variable) not in (b"", b"0")


def keeps_sampling_mask(metadata: Any) -> bool:
    return bool(getattr(metadata, "keep_sampling_mask", False))


def is_naive(sampler: Any) -> bool:
    """Return whether it is 2.6's speculative step without guesses."""
    return sampler.spec_method in (None, "naive")


def refuses_all_guesses(sampler: Any) -> bool:
    return bool(sampler.speculative_benchmark_mode or vars(sampler).get("config_reject_all"))


def why_not_plain(metadata: Any) -> str:
    """Return the reason for which a call needs FastDeploy's method, or else nothing."""
    if keeps_sampling_mask(metadata):
        return "sampling mask"
    if _is_set("FD_DETERMINISTIC_LOG_MODE"):
        return "FD_DETERMINISTIC_LOG_MODE"
    if _getenv()("FD_SAMPLING_CLASS").lower() in (b"base_non_truncated", b"air"):
        return "FD_SAMPLING_CLASS"
    return ""


def why_not_speculative(sampler: Any, release: str, accepts_all: bool) -> str:
    if accepts_all or vars(sampler).get("config_accept_all"):
        return "all guesses accepted"
    if release == "2.6":
        return ""
    if _is_set("SPECULATE_VERIFY_USE_TOPK") and not _is_set("SPECULATE_VERIFY_USE_TARGET_SAMPLING"):
        return "SPECULATE_VERIFY_USE_TOPK"
    return ""


def rule_of(sampler: Any, release: str, verifies_exactly: bool | None) -> Rule:
    """The rule of candidates changes the model's distribution, so only an operator's setting chooses it."""
    if release != "2.6":
        is_lossy = verifies_exactly is False and not _is_set("SPECULATE_VERIFY_USE_TARGET_SAMPLING")
        return Rule.CANDIDATES if is_lossy else Rule.EXACT
    rule = Rule(sampler.verify_strategy.value)
    return Rule.EXACT if is_naive(sampler) or (rule is Rule.CANDIDATES and verifies_exactly) else rule
