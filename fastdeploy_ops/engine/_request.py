"""One sequence in the engine: what was asked, how far it has come, and its output."""

from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from fastdeploy_ops.engine._guesses import NgramGuesser
from fastdeploy_ops.engine._outputs import Completion, Delta, FinishReason, Logprobs
from fastdeploy_ops.engine._sampling import Sampling
from fastdeploy_ops.engine._text.detokenizer import Detokenizer, Pieces
from fastdeploy_ops.engine._text.stops import StopStrings, StopTokens

if TYPE_CHECKING:
    from fastdeploy_ops.engine._prefix_cache import CachedPage
    from fastdeploy_ops.engine._pressing import Pressing

# Where the deltas of a call's requests wait for it. An error in it ended one of them.
Outbox = deque[Delta | Exception]
NO_SLOT = -1


@dataclass(eq=False, slots=True)
class Request:
    """A request's sample. Or a context that several follow, which is computed once and draws nothing.

    Attributes:
        tokens: The prompt, with any context before it, and then the output as far as the host has it.
        limit: The most tokens of output.
        is_compressed: A press or the 4-bit cache changes its blocks.
        whole_from: If so, its prompt is an ordinary one up to here, and the rest is fed in one piece.
        prefill_limit: Or a press evicts between its chunks, none of which may leave more tokens than this.
        shares_pages: Its prompt uses the prefix cache.
        extra_tokens: What a press adds to each head: in one layer at a time, and for good.
        watched_until: A press sees its forward passes while `fed` is below this.
        length: Its tokens, including one that the device is still drawing.
        least_length: Below it, no end token is drawn and no stop counts.
        end: The length at which it stops.
        fed: The tokens that have gone through the model, or are on their way.
        is_simple: Decoding it takes nothing but a token a step.
        plain_until: Below this length, only an end token or part of a character needs `add`.
    """

    tokens: list[int]
    pieces: Pieces
    outbox: Outbox
    index: int = 0
    sample: int = 0
    sampling: Sampling = field(default_factory=Sampling)
    seed: int = 0
    limit: int = 0
    end_tokens: frozenset[int] = frozenset()
    most_guesses: int = 0
    context: "Request | None" = None
    is_context: bool = False
    is_quantized: bool = False
    pressing: "Pressing | None" = None
    extra_tokens: tuple[int, int] = (0, 0)
    watched_until: int = 0
    whole_from: int = 0
    prefill_limit: int | None = None
    cache_bytes: tuple[int, int] = (0, 0)
    kept_tokens: NDArray[np.bool_] | None = None

    prompt_length: int = field(init=False)
    is_compressed: bool = field(init=False)
    is_simple: bool = field(init=False)
    length: int = field(init=False)
    least_length: int = field(init=False)
    end: int = field(init=False)
    slot: int = field(default=NO_SLOT, init=False)
    fed: int = field(default=0, init=False)
    position_shift: int = field(default=0, init=False)
    guesser: NgramGuesser = field(default_factory=NgramGuesser, init=False)
    guesses: list[int] = field(default_factory=list, init=False)

    # Its place in the prefix cache: a key for each full page, how many it has offered, and those it holds.
    shares_pages: bool = field(default=False, init=False)
    page_keys: list[bytes] = field(default_factory=list, init=False)
    offered_pages: int = field(default=0, init=False)
    cached_pages: "list[CachedPage]" = field(default_factory=list, init=False)

    admissions: int = field(default=0, init=False)
    cached_tokens: int = field(default=0, init=False)
    plain_until: int = field(default=0, init=False)
    _steps: int = field(default=0, init=False)
    finish_reason: FinishReason | None = field(default=None, init=False)
    logprobs: list[Logprobs] | None = field(init=False)
    prompt_logprobs: list[Logprobs | None] | None = field(init=False)
    logits: list[NDArray[np.float32]] | None = field(default=None, init=False)
    _scored_until: int = field(init=False)
    _text: Detokenizer = field(init=False)
    _stop_tokens: StopTokens | None = field(init=False)
    _checked_length: int = field(init=False)  # Later tokens came through `pass_on_plain_tokens`.

    def __post_init__(self) -> None:
        sampling, context = self.sampling, self.context
        self.prompt_length = self.length = self._checked_length = len(self.tokens)
        self.end, self._scored_until = self.length + self.limit, self.length - 1
        self.whole_from *= not self.is_quantized
        self.is_compressed = bool(self.is_quantized or self.pressing or (context and context.is_compressed))
        self.is_simple = not (self.most_guesses or self.is_quantized or self.watched_until > self.length)
        self.logprobs = None if sampling.logprobs is None else []
        unscored = 1 + (context.length if context else 0)
        self.prompt_logprobs = None if sampling.prompt_logprobs is None else [None] * unscored
        strings = [stop for stop in sampling.stop if isinstance(stop, str)]
        hidden = [*filter(self.pieces.any_special.search, strings)]
        self._text = Detokenizer(self.pieces, self.tokens, StopStrings({*strings} - {*hidden}))
        ids = [stop for stop in sampling.stop if not isinstance(stop, str)]
        self._stop_tokens = StopTokens(ids, hidden, self.pieces.decoder) if ids or hidden else None
        self.least_length = self.length + sampling.min_tokens

    @property
    def unfed(self) -> int:
        return self.length - self.fed

    @property
    def unscored(self) -> range:
        """The columns whose logits `prompt_logprobs` still needs."""
        if self.prompt_logprobs is None:
            return range(0)
        return range(len(self.prompt_logprobs) - 1, self._scored_until)

    def is_ordinary(self, count: int) -> bool:
        """Whether its next tokens need no press, and take their blocks as any request's do."""
        is_past = self.fed >= max(self.prompt_length, self.watched_until)
        return not self.is_compressed or is_past or self.fed + count <= self.whole_from

    def force(self, output: list[int], first_row: int) -> None:
        """Feed these tokens as if they had been drawn, draw none, and keep the `logits` from a row on."""
        # A row is scored when the token after it is known, so one more follows.
        self.tokens += [*output, 0]
        self.length = self.end = self._checked_length = len(self.tokens)
        self.limit, self._scored_until = 0, self.length - 1
        self.logits, self.prompt_logprobs = [], [None] * (first_row + 1)

    def restart(self) -> None:
        """Forget its place in a cache that is gone, and any token that was on its way."""
        self.slot, self.length, self.guesses = NO_SLOT, len(self.tokens), []
        self.fed, self.offered_pages, self.cached_pages = 0, 0, []
        if self.context:
            self.context.restart()

    def add(self, drawn: list[int], logprobs: list[Logprobs] | None = None) -> None:
        """Take a step's tokens, up to the first that ends the request, and send its delta.

        Without tokens, the model gave no usable logit.
        """
        self._catch_up()
        self._steps += 1
        tokens = self.tokens
        known = length = len(tokens)
        reason: FinishReason | None = "length" if not self.limit else None if drawn else "invalid"
        for token in drawn:
            if reason:
                break
            if token in self.end_tokens:
                reason = "stop"
                break
            tokens.append(token)
            length += 1
            may_stop = length >= self.least_length
            if self._text.add(token, may_stop) or (may_stop and self._ends_in_stop()):
                reason = "stop"
            elif length == self.end:
                reason = "length"
        if logprobs is not None and self.logprobs is not None:
            logprobs = logprobs[: length - known]
            self.logprobs += logprobs
        self._checked_length = length
        if reason:
            self.finish(reason, tokens[known:], logprobs)
            return
        self.outbox.append(Delta(self.index, self._text.take(), drawn, None, self.sample, logprobs))
        needs_checks = self.most_guesses or self.sampling.stop or self.logprobs is not None
        self.plain_until = self.end - 1 if self._text.is_between_characters and not needs_checks else 0

    def finish(
        self, reason: FinishReason, newest: list[int] | None = None, logprobs: list[Logprobs] | None = None
    ) -> None:
        self._catch_up()
        self.finish_reason, self.plain_until = reason, 0
        rest, text = self._text.finish()
        completion = Completion(
            text,
            self.tokens[self.prompt_length :],
            reason,
            self.prompt_length,
            self._steps,
            *self.cache_bytes,
            cached_tokens=self.cached_tokens,
            seed=self.seed,
            logprobs=self.logprobs,
            prompt_logprobs=self.prompt_logprobs,
            kept_tokens=self.kept_tokens,
        )
        logprobs = None if self.logprobs is None else logprobs or []
        self.outbox.append(Delta(self.index, rest, newest or [], completion, self.sample, logprobs))

    def _catch_up(self) -> None:
        if passed := self.tokens[self._checked_length :]:
            self._text.note_sent(passed)
            self._steps, self._checked_length = self._steps + len(passed), len(self.tokens)

    def _ends_in_stop(self) -> bool:
        return bool(
            self._stop_tokens and self._stop_tokens.end(self.tokens, len(self.tokens) - self.prompt_length)
        )


# A request without tokens had no usable logit.
Drawn = tuple[Request, list[int], list[Logprobs] | None]


def pass_on_plain_tokens(drawn: Iterable[Drawn]) -> Iterator[Drawn]:
    """Yield what needs `Request.add`. Few tokens do, and this loop is much of a step's host time."""
    for request, run, logprobs in drawn:
        tokens = request.tokens
        if (
            run
            and len(tokens) < request.plain_until
            and (token := run[0]) not in request.end_tokens
            and (text := request.pieces[token]) is not None
        ):
            tokens.append(token)
            request.outbox.append(Delta(request.index, text, run, None, request.sample))
        else:
            yield request, run, logprobs
