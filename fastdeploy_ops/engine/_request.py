"""A request: its settings, and its output as tokens arrive."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from fastdeploy_ops._checks import checked_integer, checked_number, refuse
from fastdeploy_ops.presses import Press

FinishReason = Literal["stop", "length", "invalid"]

_INCOMPLETE = "\N{REPLACEMENT CHARACTER}"
_FLOAT32_MAX = 3.4e38
_RANGES = {
    "temperature": (0, _FLOAT32_MAX),
    "top_p": (0, 1),
    "min_p": (0, 1),
    "repetition_penalty": (1.2e-38, _FLOAT32_MAX),
    "frequency_penalty": (-_FLOAT32_MAX, _FLOAT32_MAX),
    "presence_penalty": (-_FLOAT32_MAX, _FLOAT32_MAX),
}
# What `verify_tokens` takes for each request, under these names.
FILTERS = {**dict.fromkeys(_RANGES, "float32"), "top_k": "int64"}


@dataclass(frozen=True, kw_only=True)
class Sampling:
    """One request's settings. The filters and penalties are those of `sample_tokens`; the default is greedy.

    Attributes:
        seed: The same seed, prompt and settings give the same tokens. None draws a seed.
        stop: Strings, which end the text and are left out of it, or lists of token ids, which are kept.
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

    def __post_init__(self) -> None:
        checked_integer("Sampling", "max_new_tokens", self.max_new_tokens, 0)
        checked_integer("Sampling", "top_k", self.top_k, -1)
        if self.seed is not None:
            checked_integer("Sampling", "seed", self.seed, -(2**63), 2**63 - 1)
        for name, (lowest, highest) in _RANGES.items():
            checked_number("Sampling", name, getattr(self, name), lowest, highest)
        stops: Any = [self.stop] if isinstance(self.stop, str) else self.stop
        if not isinstance(stops, Sequence) or not all(isinstance(one, Sequence) and one for one in stops):
            refuse("Sampling", "stop", "strings or lists of token ids, none of them empty", self.stop)
        frozen = [
            one if isinstance(one, str) else tuple(checked_integer("Sampling", "stop", t, 0) for t in one)
            for one in stops
        ]
        object.__setattr__(self, "stop", tuple(frozen))


@dataclass(frozen=True)
class Completion:
    """A finished request.

    Attributes:
        tokens: Without the end token. They include those of a stop string.
        finish_reason: "invalid" means that the model gave a row without a usable logit.
        steps: The forward passes that it took part in. Accepted guesses make them fewer than its tokens.
        cache_bytes_before: The size of the prompt's blocks without a press.
        cache_bytes_after: With it. Under DecodingPress, both are those of the last step.
    """

    text: str
    tokens: list[int]
    finish_reason: FinishReason
    prompt_tokens: int
    steps: int
    cache_bytes_before: int = field(default=0, compare=False)
    cache_bytes_after: int = field(default=0, compare=False)


@dataclass(frozen=True)
class Delta:
    """What one step added to the prompt numbered `index`. Its last delta has the `completion`."""

    index: int
    text: str
    tokens: list[int]
    completion: Completion | None


def completions(deltas: Iterator[Delta]) -> list[Completion]:
    finished = {delta.index: delta.completion for delta in deltas if delta.completion}
    return [finished[index] for index in sorted(finished)]


class Request:
    def __init__(
        self,
        index: int,
        prompt: list[int],
        sampling: Sampling,
        room: int,
        decode: Callable[[list[int]], str],
        press: Press | None = None,
    ) -> None:
        self.press, self.cache_bytes = press, (0, 0)
        self.index, self.prompt, self.sampling, self._decode = index, prompt, sampling, decode
        self.limit = min(sampling.max_new_tokens, room)
        self.stop_strings = [stop for stop in sampling.stop if isinstance(stop, str)]
        self.stop_tokens = [stop for stop in sampling.stop if not isinstance(stop, str)]
        self.tokens: list[int] = []
        self.finish_reason: FinishReason | None = None if self.limit else "length"
        self.steps = self.fed = 0
        self._text, self._sent = "", 0
        # A token's text can depend on those before it, so new ones are decoded after some settled ones.
        self._settled, self._pending = prompt[-4:], list[int]()

    def add(self, tokens: list[int], ends: list[int], otherwise: FinishReason | None = None) -> Delta:
        """Take a step's tokens, up to the first that ends the request. `otherwise` ends it after them."""
        known = len(self.tokens)
        for token in tokens:
            if self.finish_reason is None:
                self._append(token, ends)
        self.finish_reason = self.finish_reason or otherwise
        completion = None
        if self.finish_reason:
            self._settle(force=True)
            completion = Completion(
                self._text, self.tokens, self.finish_reason, len(self.prompt), self.steps, *self.cache_bytes
            )
        start, self._sent = self._sent, len(self._text) - (0 if completion else self._possible_stop())
        return Delta(self.index, self._text[start : self._sent], self.tokens[known:], completion)

    def _append(self, token: int, ends: list[int]) -> None:
        if token in ends:
            self.finish_reason = "stop"
            return
        self.tokens.append(token)
        self._pending.append(token)
        self._settle()
        if self.finish_reason is None and len(self.tokens) == self.limit:
            self.finish_reason = "length"

    def _settle(self, force: bool = False) -> None:
        """Move the pending tokens' text to the output, unless it ends inside a character."""
        before, after = self._decode(self._settled), self._decode(self._settled + self._pending)
        # A prompt of token ids can end inside a character.
        new = after[len(before if after.startswith(before) else before.rstrip(_INCOMPLETE)) :]
        text = self._text + new
        found = [at for stop in self.stop_strings if (at := text.find(stop, self._sent)) >= 0]
        if found:
            self._text, self._pending, self.finish_reason = text[: min(found)], [], "stop"
        elif force or (new and not new.endswith(_INCOMPLETE)):
            self._text, self._settled, self._pending = text, self._pending, []

    def _possible_stop(self) -> int:
        """How much of the text's end could still grow into a stop string."""
        sizes = (n for stop in self.stop_strings for n in range(len(stop)) if self._text.endswith(stop[:n]))
        return max(sizes, default=0)
