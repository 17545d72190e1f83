"""Turns questions about one context into requests that share as much work as their presses allow."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

from fastdeploy_ops.engine._compression.jobs import Framing, PressJob, Start, counts_steps
from fastdeploy_ops.engine._core.request import Request
from fastdeploy_ops.engine._intake import Forced, Intake, Tokenised, naming, seeds_of
from fastdeploy_ops.engine._sampling import Sampling
from fastdeploy_ops.engine._scheduler import sequence
from fastdeploy_ops.engine._text.prompts import SharedContext
from fastdeploy_ops.presses import Press


class Question(NamedTuple):
    """Its `tokens` follow the context's."""

    tokens: list[int]
    sampling: Sampling
    press: Press | None


def requests_for(
    intake: Intake, context: SharedContext, questions: Sequence[Question], forced: Forced | None = None
) -> list[Request]:
    if not questions:
        return []
    sharing, requests = _Sharing(intake, context, questions), []
    for index, question in enumerate(questions):
        tokens, sampling = context.tokens + question.tokens, question.sampling
        # The answer too must lie within the model's window.
        if sampling.max_new_tokens > (room := max(intake.prompts.config.rope.window - len(tokens), 0)):
            sampling = dataclasses.replace(sampling, max_new_tokens=room)
        prompt = Tokenised(index, "context", tokens, sampling, forced)
        with naming(intake.outbox.name(index)):
            for sample, seed in enumerate(seeds_of(question.sampling)):
                requests.append(intake.request(prompt, sample, seed, *sharing.start_of(question)))
    return requests


class _Sharing:
    """Questions with one press share its work. Those with several share the prefill, if they can."""

    def __init__(self, intake: Intake, context: SharedContext, questions: Sequence[Question]) -> None:
        self._intake, self._tokens = intake, context.tokens
        self._framing = Framing(context.opening, context.suffix)
        self._reports_kept = any(question.sampling.kept_tokens for question in questions)
        self._all_share = _have_one_press(questions)
        sharers = [question for question in questions if self._shares(question)]
        self._shares_press = bool(sharers) and _have_one_press(sharers)
        self._common: sequence.Sequence | None = None
        if not sharers:
            return
        job = None
        if any(question.press for question in sharers):
            job = self._job(sharers[0] if self._shares_press else sharers[0]._replace(press=None))
        self._common = intake.context(self._tokens, (question.sampling for question in sharers), job)

    def start_of(self, question: Question) -> tuple[PressJob | None, sequence.Sequence | None]:
        """Return the job of one of the question's samples, and the context that it follows."""
        press = question.press
        if press and press.reads_question:
            job = self._job(question)
            whole = self._tokens + question.tokens
            return dataclasses.replace(job, tokens=whole, question_tokens=len(question.tokens)), None
        if not self._tokens:
            job = dataclasses.replace(self._job(question), tokens=question.tokens)
            return (job if counts_steps(press) else None), None
        context = self._common
        if not self._shares(question):
            context = self._intake.context(self._tokens, [question.sampling], self._job(question))
        elif press and not self._shares_press:
            return self._job(question, Start.RECORDING), context
        return (self._job(question, Start.CONTEXT) if counts_steps(press) else None), context

    def _shares(self, question: Question) -> bool:
        press, tokens = question.press, len(self._tokens)
        if not tokens or (press and press.reads_question):
            return False
        # A press that evicts during the prefill can share that only with itself.
        return self._all_share or not press or press.prefill_limit(tokens) is None

    def _job(self, question: Question, start: Start = Start.PREFILL) -> PressJob:
        seed = question.sampling.seed or 0
        return PressJob(question.press, self._tokens, self._framing, seed, 0, self._reports_kept, start)


def _have_one_press(questions: Sequence[Question]) -> bool:
    """A press that counts steps changes the context as it goes, so it can serve only one request."""
    first = questions[0]
    if len(questions) == first.sampling.n == 1:
        return True
    return all(question.press is first.press for question in questions) and not counts_steps(first.press)
