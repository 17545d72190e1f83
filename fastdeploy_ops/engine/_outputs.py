"""What the engine reports."""

from dataclasses import dataclass, field
from typing import Literal

import numpy as np
from numpy.typing import NDArray

FinishReason = Literal["stop", "length", "invalid", "abort"]
# For one place in a text: the logprobs of the likeliest tokens, in order, and of the token that is there.
Logprobs = dict[int, float]


@dataclass(frozen=True)
class Completion:
    """A finished request, or one of its `n` samples.

    Attributes:
        tokens: Without the end token. They include those of a stop string.
        finish_reason: "invalid" means that the model gave a row without a usable logit. A request that
            failed has "abort", and its `error`.
        steps: The forward passes that drew its tokens. Accepted guesses make them fewer than the tokens.
        cache_bytes_before: The size of the prompt's blocks without a press.
        cache_bytes_after: With it. Under a press that acts while decoding, both are those of the last step.
        cached_tokens: The prompt's tokens that came from the prefix cache.
        seed: The one that was used, which repeats this sample.
        logprobs: One for each of `tokens`, if asked for.
        prompt_logprobs: One for each of the prompt's tokens, if asked for. The first is None.
        kept_tokens: If asked for under a press: [layers, KV heads, tokens], True for those that stayed.
        end_token: The end token that stopped it, if one did.
        end_logprobs: That token's logprobs, if `logprobs` were asked for.
        error: The exception that ended it: one from its press or its mask, or a MemoryError.
    """

    text: str
    tokens: list[int]
    finish_reason: FinishReason
    prompt_tokens: int
    steps: int
    cache_bytes_before: int = field(default=0, compare=False)
    cache_bytes_after: int = field(default=0, compare=False)
    cached_tokens: int = field(default=0, compare=False)
    seed: int = field(default=0, compare=False)
    logprobs: list[Logprobs] | None = field(default=None, compare=False)
    prompt_logprobs: list[Logprobs | None] | None = field(default=None, compare=False)
    kept_tokens: NDArray[np.bool_] | None = field(default=None, compare=False, repr=False)
    end_token: int | None = field(default=None, compare=False)
    end_logprobs: Logprobs | None = field(default=None, compare=False)
    error: BaseException | None = field(default=None, compare=False)


@dataclass(frozen=True, init=False)
class Delta:
    """What one step added to a request. The last delta of each sample has its `completion`.

    Attributes:
        index: The id from `add_request`, or the prompt's number in `generate`.
        sample: Which of the request's `n` samples it is.
        logprobs: One for each of `tokens`, if asked for.
    """

    index: int
    text: str
    tokens: list[int]
    completion: Completion | None
    sample: int = 0
    logprobs: list[Logprobs] | None = field(default=None, compare=False)

    def __init__(
        self,
        index: int,
        text: str,
        tokens: list[int],
        completion: Completion | None,
        sample: int = 0,
        logprobs: list[Logprobs] | None = None,
    ) -> None:
        # One is made for every token, and a frozen class's own `__init__` takes three times as long.
        fields = self.__dict__
        fields["index"], fields["text"], fields["tokens"] = index, text, tokens
        fields["completion"], fields["sample"], fields["logprobs"] = completion, sample, logprobs


@dataclass(frozen=True)
class Stats:
    """The engine's state, and its totals since it was made. Each of a request's samples counts.

    Attributes:
        prompt_tokens: Of the requests that have started.
        cached_tokens: Those of them that hit the prefix cache.
        tokens_per_second: Generated ones, over the time in which there were unfinished requests.
        cache_bytes_used: By running requests.
        cache_bytes_idle: By pages that only the prefix cache holds.
        cache_bytes_allocated: The pools' size, which grows by need.
        cache_usage: The share of its limit that running requests hold. Without a limit, of the pools' size.
        guessed_tokens: The guesses that have been verified, from a draft or from n-grams.
        accepted_tokens: Those of them that were right.
        acceptance: Their share, or 0 without any guess.
    """

    running: int
    waiting: int
    prompt_tokens: int
    cached_tokens: int
    generated_tokens: int
    tokens_per_second: float
    preemptions: int
    cache_bytes_used: int
    cache_bytes_idle: int
    cache_bytes_allocated: int
    cache_usage: float
    guessed_tokens: int = 0
    accepted_tokens: int = 0
    acceptance: float = 0.0
