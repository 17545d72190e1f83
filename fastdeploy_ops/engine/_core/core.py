"""The engine's loop, for any number of threads. An exception or an interrupt anywhere in it loses nothing.

Only the requests last. The scheduler, the runner and the cache are replaced after a step that was cut short,
and the requests are then computed again from their tokens.
"""

import itertools
import time
import traceback
from collections import deque
from collections.abc import Callable, Iterable
from typing import TypeVar

from fastdeploy_ops.engine._core.isolation import Throttle, Trial
from fastdeploy_ops.engine._core.journal import Ending, Journal
from fastdeploy_ops.engine._core.parts import Parts
from fastdeploy_ops.engine._core.pipeline import Pipeline
from fastdeploy_ops.engine._core.request import Request
from fastdeploy_ops.engine._core.turns import Turns
from fastdeploy_ops.engine._outputs import Stats
from fastdeploy_ops.engine._runner.observers import SharedError
from fastdeploy_ops.engine._scheduler.plan import StepResult
from fastdeploy_ops.engine._scheduler.pools import UNLIMITED
from fastdeploy_ops.engine._scheduler.scheduler import Counts

Result = TypeVar("Result")


class Core:
    """Any thread can append to `_arrivals` and `_endings`. The rest changes only in a turn.

    Attributes:
        overlaps: It launches the next step before it reads this one's tokens.
    """

    def __init__(self, parts: Parts) -> None:
        self.parts, self.overlaps = parts, parts.is_on_gpu
        self.pipeline = Pipeline(parts)
        self._turns, self._journal, self._throttle = Turns(), Journal(), Throttle(parts.limits)
        self._arrivals: deque[Request] = deque()
        self._endings: deque[tuple[Request, Ending]] = deque()
        # It is set while a turn changes anything, and so stays set after one that was cut short.
        self._is_dirty = False
        self._trial: Trial | None = None
        self._suspect: Request | None = None
        self._steps, self._past_counts = 0, Counts()
        self._busy_seconds = self._counted_until = 0.0

    @property
    def last_commit(self) -> int:
        """The deltas up to this commit can be read."""
        return self._journal.totals.commit

    def add(self, requests: Iterable[Request]) -> None:
        self._arrivals.extend(list(requests))

    def abort(self, requests: Iterable[Request]) -> None:
        """It never waits. While a step runs, it takes effect at the end of that step."""
        self._endings.extend([(request, ("abort", None)) for request in requests])
        self._settle()

    def step(self) -> None:
        """Run one step, or wait for the one that another thread is running."""
        if self._turns.is_mine:
            raise RuntimeError(
                "LLM.step: expected a call between steps, got one from a press or a token_mask"
            )
        steps = self._steps
        while self._steps == steps:
            if not self._turns.run(self._guarded_step, waits=False):
                self._turns.wait()
        self._settle()

    def between_steps(self, work: Callable[[], Result]) -> Result:
        """Use the device while no step does, since a graph's capture would take in any other work."""
        if self._turns.is_mine:
            return work()

        def work_after_repairs() -> Result:
            self._guarded(self._receive)
            return work()

        result = self._turns.result_of(work_after_repairs)
        self._settle()
        return result

    def stats(self) -> Stats:
        self._settle()
        scheduler, layout, budget = self.pipeline.scheduler, self.parts.layout, self.parts.budget
        unfinished = [request for request in list(self._journal.unfinished.values()) if not request.has_ended]
        totals = self._journal.totals.plus(unfinished)
        running = sum(request.sequence.is_running for request in unfinished)
        allocated = layout.bytes(scheduler.blocks.pools.sizes)
        limit = allocated if budget.most_bytes == UNLIMITED else budget.most_bytes
        # The scheduler may count a block that a fork shares twice.
        used = min(layout.bytes(scheduler.blocks.busy), allocated)
        counts = self._past_counts.plus(scheduler.counts)
        return Stats(
            running=running,
            waiting=len(unfinished) - running + len(self._arrivals),
            prompt_tokens=totals.prompt_tokens,
            cached_tokens=totals.cached_tokens,
            generated_tokens=totals.generated_tokens,
            tokens_per_second=totals.generated_tokens / self._busy_seconds if self._busy_seconds else 0.0,
            preemptions=counts.preemptions,
            cache_bytes_used=used,
            cache_bytes_idle=layout.bytes(scheduler.blocks.idle),
            cache_bytes_allocated=allocated,
            cache_usage=used / max(limit, 1),
            guessed_tokens=counts.guessed_tokens,
            accepted_tokens=counts.accepted_tokens,
            acceptance=counts.accepted_tokens / max(counts.guessed_tokens, 1),
        )

    def _settle(self) -> None:
        """Carry out what is pending, unless another thread has the turn. That one then does it afterwards."""
        while self._endings or self._is_dirty:
            if not self._turns.run(lambda: self._guarded(self._receive), waits=False):
                return

    def _guarded(self, work: Callable[[], None]) -> None:
        if self._is_dirty:
            self._recover()
        self._is_dirty = True
        work()
        if not self._journal.unfinished:
            self.pipeline.rest()
            self._throttle.lift()
        self._is_dirty = False

    def _guarded_step(self) -> None:
        try:
            self._guarded(self._step)
        except BaseException as error:
            # The traceback would keep the step's tensors, whose memory the next step needs.
            traceback.clear_frames(error.__traceback__)
            if not (isinstance(error, Exception) and self._blame(error)):
                raise
        self._steps += 1

    def _step(self) -> None:
        self._receive()
        if not self._journal.unfinished:
            return
        overlaps = self.overlaps and not self._trial
        result, failures = self.pipeline.step(self._journal.unfinished, self._throttle.limits, overlaps)
        self._commit(result, failures)
        self.pipeline.note_commit()
        self._throttle.count_step()
        now = time.perf_counter()
        self._busy_seconds, self._counted_until = self._busy_seconds + now - self._counted_until, now

    def _receive(self) -> None:
        """Take in the arrivals and the endings. Each leaves its queue only once it is safely elsewhere."""
        unfinished, endings = self._journal.unfinished, dict[Request, Ending]()
        if not unfinished:
            self._counted_until = time.perf_counter()
        # These come first, so that each of their requests is among the arrivals or past them.
        pending = list(self._endings)
        while self._arrivals:
            request = self._arrivals[0]
            if not request.needs_model:
                self._endings.append((request, ("length", None)))
            if request.sequence.id not in unfinished:
                unfinished[request.sequence.id] = request
                if request.needs_model and not self._trial:
                    self.pipeline.scheduler.add(request.sequence)
            self._arrivals.popleft()
        for request, ending in pending:
            if request.sequence.id in unfinished:
                endings.setdefault(request, ending)
        if endings:
            self._commit(StepResult(), endings)
        for _ in pending:
            self._endings.popleft()
        if self._trial:
            self._go_on_with_trial(self._trial)

    def _commit(self, result: StepResult, endings: dict[Request, Ending]) -> None:
        for request in self._journal.commit(result, endings):
            self.pipeline.scheduler.remove(request.sequence)

    def _recover(self) -> None:
        """It may itself be cut short, and is then called again."""
        self._journal.recover()
        broken = self.pipeline
        broken.runner.close()
        pipeline = Pipeline(self.parts)
        for request in self._journal.unfinished.values():
            request.restart()
            if request.needs_model and not self._trial:
                pipeline.scheduler.add(request.sequence)
        counts = self._past_counts.plus(broken.scheduler.counts)
        self.pipeline, self._past_counts, self._suspect = pipeline, counts, None

    def _blame(self, error: Exception) -> bool:
        """Return whether the error is the engine's to deal with, so that the caller need not hear of it."""
        if culprit := self._suspect:
            self._end_culprit(culprit, error)
            return True
        tokens, suspects = self.pipeline.tokens_in_flight(), {}
        for request in self._journal.unfinished.values():
            sequence = request.sequence
            # A context's first follower stands in for it.
            count = tokens[sequence.id] + (tokens.pop(sequence.context.id, 0) if sequence.context else 0)
            if count and request.needs_model:
                suspects[request] = count
        if not suspects:
            # It failed while it planned, for the running requests and the next one.
            oldest = itertools.islice(
                self._journal.unfinished.values(), len(self.pipeline.scheduler.running) + 1
            )
            suspects = {request: len(request.tokens) for request in oldest if request.needs_model}
        if not suspects:
            return False
        crowd = max(len(self.pipeline.scheduler.running), 1) if isinstance(error, MemoryError) else None
        self._trial = Trial(sorted(suspects, key=suspects.__getitem__, reverse=True), crowd)
        return isinstance(error, MemoryError | SharedError)

    def _end_culprit(self, culprit: Request, error: Exception) -> None:
        context, failed = culprit.sequence.context, [culprit]
        if context and self.pipeline.tokens_in_flight()[context.id]:
            failed = [
                other for other in self._journal.unfinished.values() if other.sequence.context is context
            ]
        for request in failed:
            self._endings.append((request, ("abort", _named(error, request))))
        self._trial = self._suspect = None

    def _go_on_with_trial(self, trial: Trial) -> None:
        """During a trial, the scheduler knows only the suspect whose turn it is."""
        scheduler, suspect = self.pipeline.scheduler, trial.suspect()
        if suspect and suspect is self._suspect:
            return
        if self._suspect:
            scheduler.remove(self._suspect.sequence)
        self._suspect = suspect
        if suspect:
            scheduler.add(suspect.sequence)
            return
        if trial.crowd:
            self._throttle.lower(trial.crowd)
        self._trial = None
        for request in self._journal.unfinished.values():
            if request.needs_model:
                scheduler.add(request.sequence)


def _named(error: Exception, request: Request) -> Exception:
    if not isinstance(error, MemoryError):
        return error
    outbox, cause = request.outbox, str(error).strip()
    return MemoryError(
        f"{outbox.caller}: {outbox.name(request.index)} ran out of memory at {len(request.tokens):,} tokens, "
        f"though it ran alone. {cause}".strip()
    )
