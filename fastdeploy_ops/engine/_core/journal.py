"""The unfinished requests, and the commits that change them. A commit happens whole or not at all."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from fastdeploy_ops.engine._core.outbox import Outbox
from fastdeploy_ops.engine._core.request import Request, add_runs
from fastdeploy_ops.engine._outputs import Delta, FinishReason
from fastdeploy_ops.engine._scheduler.plan import StepResult

Ending = tuple[FinishReason, BaseException | None]


class Totals(NamedTuple):
    """Of the requests that have ended, up to a commit."""

    commit: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    generated_tokens: int = 0

    def plus(self, requests: Iterable[Request]) -> "Totals":
        _, prompt, cached, generated = self
        for request in requests:
            if request.sequence.admissions:
                prompt += request.sequence.prompt_length
                cached += request.sequence.cached_tokens
                generated += request.output_length
        return Totals(self.commit, prompt, cached, generated)


class _Undo(NamedTuple):
    """What some requests were like before a commit."""

    commit: int
    requests: list[Request]
    lengths: list[int]
    spared_steps: list[int]


class Journal:
    """A commit first notes how to undo it, then changes the requests, and ends with one assignment.

    Only the thread that has the turn may call its methods.

    Attributes:
        unfinished: By their sequences' ids, oldest first.
        totals: Its assignment completes a commit, and shows that commit's deltas to their readers.
    """

    def __init__(self) -> None:
        self.unfinished: dict[int, Request] = {}
        self.totals = Totals()
        self._undo: _Undo | None = None

    def commit(self, result: StepResult, endings: Mapping[Request, Ending]) -> list[Request]:
        """End some requests, and give the others a step's results. Returns all that have ended."""
        number, find = self.totals.commit + 1, self.unfinished.get
        self._note_side_results(result)
        drawing = [[find(id) for id in draws.ids] for draws in result.draws]
        changed = [*endings, *(request for requests in drawing for request in requests if request)]
        lengths = [len(request.tokens) for request in changed]
        self._undo = _Undo(number, changed, lengths, [request.spared_steps for request in changed])

        deltas: dict[Outbox, list[Delta]] = defaultdict(list)
        for request, (reason, error) in endings.items():
            deltas[request.outbox].append(request.finish(reason, error))
            if error:
                request.outbox.errors.setdefault(number, []).append(error)
        ended = list(endings)
        for requests, draws in zip(drawing, result.draws, strict=True):
            ended += add_runs(zip(requests, draws.runs, draws.logprobs, strict=True), deltas)
        for outbox, new in deltas.items():
            outbox.deltas[number] = new
        self.totals = self.totals.plus(ended)._replace(commit=number)

        self._undo = None
        for request in ended:
            del self.unfinished[request.sequence.id]
        return ended

    def recover(self) -> None:
        """Undo or complete a commit that was cut short. It may itself be cut short, and called again."""
        undo = self._undo
        if undo and undo.commit > self.totals.commit:
            for request, length, spared_steps in zip(
                undo.requests, undo.lengths, undo.spared_steps, strict=True
            ):
                request.roll_back(length, spared_steps)
                request.outbox.discard(undo.commit)
        self._undo = None
        self.unfinished = {id: request for id, request in self.unfinished.items() if not request.has_ended}

    def _note_side_results(self, result: StepResult) -> None:
        """These need no undoing. They show only in a completion, and the same step would give them again."""
        for id, scores in result.scores:
            if request := self.unfinished.get(id):
                request.add_scores(scores)
        for id, report in result.reports.items():
            if request := self.unfinished.get(id):
                request.report = report
