"""A request's sample and its output. This is all that outlasts a failed step."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from fastdeploy_ops.engine._core.outbox import Outbox
from fastdeploy_ops.engine._outputs import Completion, Delta, FinishReason, Logprobs
from fastdeploy_ops.engine._sampling import Sampling
from fastdeploy_ops.engine._scheduler.plan import PromptScores, Report
from fastdeploy_ops.engine._scheduler.sequence import Sequence
from fastdeploy_ops.engine._text.detokenizer import Detokenizer, Pieces
from fastdeploy_ops.engine._text.stops import StopStrings, StopTokens


class Request:
    """Its `tokens` are its sequence's: the prompt, with any context before it, and then the output.

    Attributes:
        plain_until: Below this length, only an end token or part of a character needs `add`.
        spared_steps: How many more tokens of output it has than steps that drew for it.
    """

    def __init__(
        self,
        sequence: Sequence,
        sampling: Sampling,
        pieces: Pieces,
        outbox: Outbox,
        index: int,
        sample: int,
        report: Report,
    ) -> None:
        self.sequence, self.sampling, self.pieces, self.report = sequence, sampling, pieces, report
        self.outbox, self.index, self.sample = outbox, index, sample
        self.tokens, self.end_tokens = sequence.tokens, sequence.setup.end_tokens
        self.plain_until = self.spared_steps = 0
        self.has_ended = False
        self._first_length, self._scored = len(self.tokens), sequence.unscored
        self._logprobs: list[Logprobs] | None = None if sampling.logprobs is None else []
        self._scores: list[PromptScores] = []
        strings = [stop for stop in sampling.stop if isinstance(stop, str)]
        hidden = [*filter(pieces.any_special.search, strings)]
        ids = [stop for stop in sampling.stop if not isinstance(stop, str)]
        self._stop_strings = StopStrings({*strings} - {*hidden})
        self._stop_tokens = StopTokens(ids, hidden, pieces.decoder) if ids or hidden else None
        self._read_text_again()

    @property
    def output(self) -> list[int]:
        return self.tokens[self._first_length :]

    @property
    def output_length(self) -> int:
        return len(self.tokens) - self._first_length

    @property
    def needs_model(self) -> bool:
        """A press runs even for no tokens, to report its bytes."""
        sequence, context = self.sequence, self.sequence.context
        is_observed = sequence.setup.observer_job or (context and context.setup.observer_job)
        return bool(sequence.end != self._first_length or self._scored or is_observed)

    def logits(self) -> NDArray[np.float32]:
        """Return those of the scored rows, if its setup keeps them."""
        return np.concatenate([scores for scores in self._scores if isinstance(scores, np.ndarray)])

    def add_scores(self, scores: PromptScores) -> None:
        self._scores.append(scores)

    def add(self, drawn: list[int], logprobs: list[Logprobs] | None) -> Delta:
        """Take a step's tokens, up to the first that ends the request.

        Without tokens, the model gave no usable logit.
        """
        self._catch_up()
        tokens, end = self.tokens, self.sequence.end
        known = len(tokens)
        reason: FinishReason | None = None
        if known == end:
            self.spared_steps += 1  # It wanted only the forward pass.
            reason = "length"
        elif not drawn:
            reason = "invalid"
        end_token = None
        for token in drawn:
            if reason:
                break
            if token in self.end_tokens:
                reason, end_token = "stop", token
                break
            tokens.append(token)
            may_stop = self.output_length >= self.sampling.min_tokens
            if self._text.add(token, may_stop) or (may_stop and self._ends_in_stop()):
                reason = "stop"
            elif len(tokens) == end:
                reason = "length"
        added = len(tokens) - known
        self._read_length = len(tokens)
        self.spared_steps += added - 1
        end_logprobs = logprobs[added] if logprobs and end_token is not None else None
        if logprobs is not None and self._logprobs is not None:
            logprobs = logprobs[:added]
            self._logprobs += logprobs
        if reason:
            return self._finish(reason, tokens[known:], logprobs, end_token, end_logprobs)
        needs_checks = self.sampling.stop or self._logprobs is not None
        self.plain_until = end - 1 if end and self._text.is_between_characters and not needs_checks else 0
        return Delta(self.index, self._text.take(), drawn, None, self.sample, logprobs)

    def finish(self, reason: FinishReason, error: BaseException | None = None) -> Delta:
        """End it between two tokens."""
        self._catch_up()
        return self._finish(reason, [], None, error=error)

    def roll_back(self, length: int, spared_steps: int) -> None:
        """Return to the state at this length, from any state in the middle of a later `add` or `finish`."""
        del self.tokens[length:]
        if self._logprobs is not None:
            del self._logprobs[self.output_length :]
        self.spared_steps, self.plain_until, self.has_ended = spared_steps, 0, False
        self._read_text_again()

    def restart(self) -> None:
        """Get its sequence ready for a new scheduler."""
        self.sequence.restart()
        self.sequence.unscored = self._scored[sum(map(len, self._scores)) :]

    def _finish(
        self,
        reason: FinishReason,
        newest: list[int],
        logprobs: list[Logprobs] | None,
        end_token: int | None = None,
        end_logprobs: Logprobs | None = None,
        error: BaseException | None = None,
    ) -> Delta:
        self.has_ended, self.plain_until = True, 0
        rest, text = self._text.finish()
        sequence = self.sequence
        completion = Completion(
            text,
            self.output,
            reason,
            sequence.prompt_length,
            self.output_length - self.spared_steps,
            *self.report.cache_bytes,
            cached_tokens=sequence.cached_tokens,
            seed=sequence.setup.seed,
            logprobs=self._logprobs,
            prompt_logprobs=self._prompt_logprobs(),
            kept_tokens=self.report.kept_tokens if self.sampling.kept_tokens else None,
            end_token=end_token,
            end_logprobs=end_logprobs,
            error=error,
        )
        logprobs = None if self._logprobs is None else logprobs or []
        return Delta(self.index, rest, newest, completion, self.sample, logprobs)

    def _prompt_logprobs(self) -> list[Logprobs | None] | None:
        if self.sampling.prompt_logprobs is None:
            return None
        unscored: list[Logprobs | None] = [None] * (self._scored.start + 1)
        return unscored + [logprobs for scores in self._scores for logprobs in scores]

    def _read_text_again(self) -> None:
        text = Detokenizer(self.pieces, self.tokens[: self._first_length][-4:], self._stop_strings)
        for token in self.output:
            text.add(token, may_stop=False)
        text.take()
        self._text, self._read_length = text, len(self.tokens)

    def _catch_up(self) -> None:
        """Tell the detokenizer of the tokens that came through `add_runs`."""
        if passed := self.tokens[self._read_length :]:
            self._text.note_sent(passed)
            self._read_length = len(self.tokens)

    def _ends_in_stop(self) -> bool:
        return bool(self._stop_tokens and self._stop_tokens.end(self.tokens, self.output_length))


def add_runs(
    runs: Iterable[tuple[Request | None, list[int], list[Logprobs] | None]], deltas: dict[Outbox, list[Delta]]
) -> list[Request]:
    """Give each request its tokens, and each outbox's list its deltas. Returns the requests that end.

    Few tokens need `Request.add`, and this loop is much of a step's host time.
    """
    ended: list[Request] = []
    for request, run, logprobs in runs:
        if request is None or request.has_ended:
            continue
        tokens = request.tokens
        if (
            len(run) == 1
            and len(tokens) < request.plain_until
            and (token := run[0]) not in request.end_tokens
            and (text := request.pieces[token]) is not None
        ):
            tokens.append(token)
            deltas[request.outbox].append(Delta(request.index, text, run, None, request.sample))
            continue
        deltas[request.outbox].append(request.add(run, logprobs))
        if request.has_ended:
            ended.append(request)
    return ended
