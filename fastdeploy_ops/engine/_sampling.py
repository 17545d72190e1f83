"""A request's settings."""

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from numpy.typing import ArrayLike

from fastdeploy_ops._checks import checked_integer, checked_number, refuse, suggesting_keywords

TokenMask = Callable[[list[int]], ArrayLike | None]

_FLOAT32_MAX = 3.4e38
# What `verify_tokens` takes as float32, under these names.
FLOAT_RANGES = {
    "temperature": (0, _FLOAT32_MAX),
    "top_p": (0, 1),
    "min_p": (0, 1),
    "repetition_penalty": (1.2e-38, _FLOAT32_MAX),
    "frequency_penalty": (-_FLOAT32_MAX, _FLOAT32_MAX),
    "presence_penalty": (-_FLOAT32_MAX, _FLOAT32_MAX),
}
_MOST_BIASES = 4096
_MOST_IDS = 1 << 20
_OPTIONAL_INTEGERS = {"seed": (-(2**63), 2**63 - 1), "logprobs": (0, 256), "prompt_logprobs": (0, 256)}
_INTEGER_RANGES: dict[str, tuple[int, ...]] = {
    "max_new_tokens": (0,),
    "min_tokens": (0,),
    "top_k": (-1,),
    "n": (1, 4096),
    **_OPTIONAL_INTEGERS,
}


@suggesting_keywords
@dataclass(frozen=True, kw_only=True)
class Sampling:
    """One request's settings. The filters and penalties are those of `sample_tokens`; the default is greedy.

    Attributes:
        seed: The same seed, prompt and settings give the same tokens. None draws one, or is 0 if greedy.
        stop: Strings, which end the text and are left out of it, or lists of token ids, which are kept.
        n: How many samples to draw. Sample i has the seed `seed + i`.
        logprobs: Reports each token's logprob, with those of this many likeliest tokens.
        prompt_logprobs: The same, for the prompt's tokens.
        logit_bias: A number to add to the logit of each of these token ids.
        min_tokens: Before this many, no end token is drawn and no stop counts.
        banned_tokens: Ids that are never drawn.
        token_mask: Given the output so far, returns which tokens may come next: a bool for each id, or int32
            words with a bit for each, or None for all. It may be asked about tokens that are only guesses.
        kept_tokens: Reports which of the prompt's tokens each head kept under a press.
        cache_salt: Requests share cached prefixes only if they have the same salt, or both have none.
    """

    max_new_tokens: int = 128
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    seed: int | None = None
    stop: str | Sequence[str | Sequence[int]] = ()
    n: int = 1
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    logit_bias: Mapping[int, float] | None = field(default=None, hash=False)
    min_tokens: int = 0
    banned_tokens: Sequence[int] = ()
    token_mask: TokenMask | None = None
    kept_tokens: bool = False
    cache_salt: str | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        # NumPy's integers would wrap around in later sums.
        for name, bounds in _INTEGER_RANGES.items():
            if (value := getattr(self, name)) is not None or name not in _OPTIONAL_INTEGERS:
                object.__setattr__(self, name, checked_integer("Sampling", name, value, *bounds))
        for name, (lowest, highest) in FLOAT_RANGES.items():
            checked_number("Sampling", name, getattr(self, name), lowest, highest)
        if not (self.token_mask is None or callable(self.token_mask)):
            refuse("Sampling", "token_mask", "a function or None", self.token_mask, TypeError)
        if not isinstance(self.kept_tokens, bool):
            refuse("Sampling", "kept_tokens", "True or False", self.kept_tokens, TypeError)
        if not isinstance(self.cache_salt, str | None):
            refuse("Sampling", "cache_salt", "a string or None", type(self.cache_salt), TypeError)
        if self.cache_salt == "":
            refuse("Sampling", "cache_salt", "None, or a string that is not empty", "")
        # These are copies, so that a caller's later changes do not reach a running request.
        object.__setattr__(self, "stop", _checked_stops(self.stop))
        object.__setattr__(self, "banned_tokens", _checked_ids("banned_tokens", self.banned_tokens))
        object.__setattr__(self, "logit_bias", _checked_biases(self.logit_bias))

    @property
    def has_penalties(self) -> bool:
        return (self.repetition_penalty, self.frequency_penalty, self.presence_penalty) != (1, 0, 0)


def _checked_ids(name: str, ids: Any) -> tuple[int, ...]:
    if not isinstance(ids, Iterable):
        refuse("Sampling", name, "a list of token ids", ids, TypeError)
    listed = list(itertools.islice(ids, _MOST_IDS + 1))
    if len(listed) > _MOST_IDS:
        refuse("Sampling", name, f"at most {_MOST_IDS:,} token ids", "more")
    return tuple(checked_integer("Sampling", name, token, 0) for token in listed)


def _checked_stops(given: Any) -> tuple[str | tuple[int, ...], ...]:
    stops = [given] if isinstance(given, str) else () if given is None else given
    if not isinstance(stops, Sequence) or not all(isinstance(one, Sequence) and one for one in stops):
        refuse("Sampling", "stop", "strings or lists of token ids, none of them empty", given)
    return tuple(one if isinstance(one, str) else _checked_ids("stop", one) for one in stops)


def _checked_biases(given: Any) -> dict[int, float] | None:
    if given is None:
        return None
    if not isinstance(given, Mapping):
        refuse("Sampling", "logit_bias", "a dict from token ids to numbers", given, TypeError)
    if len(given) > _MOST_BIASES:
        refuse("Sampling", "logit_bias", f"at most {_MOST_BIASES:,} tokens", len(given))
    values = (
        bias
        if bias == float("-inf")
        else checked_number("Sampling", "logit_bias", bias, -_FLOAT32_MAX, _FLOAT32_MAX)
        for bias in given.values()
    )
    return dict(zip(_checked_ids("logit_bias", given), values, strict=True))
