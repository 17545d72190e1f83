"""Plans steps, launches them and collects their results. It is thrown away whenever a step is cut short."""

import time
from collections import Counter, deque
from collections.abc import Mapping
from dataclasses import dataclass

from fastdeploy_ops.engine._core.journal import Ending
from fastdeploy_ops.engine._core.masks import mask_rows
from fastdeploy_ops.engine._core.parts import Parts
from fastdeploy_ops.engine._core.request import Request
from fastdeploy_ops.engine._scheduler.plan import Admit, Launch, StepPlan, StepResult
from fastdeploy_ops.engine._scheduler.scheduler import StepLimits


@dataclass
class _StepInFlight:
    plan: StepPlan
    started: float
    launch: Launch | None = None


class Pipeline:
    def __init__(self, parts: Parts) -> None:
        self.scheduler, self.runner = parts.scheduler(), parts.runner()
        self._vocab = parts.model.config.vocab
        self._in_flight: deque[_StepInFlight] = deque()
        self._uncommitted: list[_StepInFlight] = []
        self._guesses: dict[int, list[int]] = {}  # Those of the last result.
        self._collected_at = 0.0

    def step(
        self, requests: Mapping[int, Request], limits: StepLimits, overlaps: bool
    ) -> tuple[StepResult, dict[Request, Ending]]:
        """Return the next results for these requests, and the ones that have failed.

        If it `overlaps`, it launches the step after that before it waits.
        """
        if self._in_flight and _is_stale(self._in_flight[0].plan, requests):
            self._collect()
        if not self._in_flight:
            self._launch(limits)
        failures = self._draw_masked(requests)
        if overlaps and self.scheduler.can_plan_ahead:
            self._launch(limits)
        self._uncommitted = [self._in_flight[0]]
        result = self._collect()
        for id, report in result.reports.items():
            if report.error and id in requests:
                failures[requests[id]] = "abort", report.error
        return result, failures

    def note_commit(self) -> None:
        self._uncommitted = []

    def rest(self) -> None:
        """Free what the requests that have ended still hold on the runner, when no step is coming."""
        self.runner.apply(self.scheduler.blocks.take_changes())

    def tokens_in_flight(self) -> Counter[int]:
        """For the id of each sequence that a step is working on: how many of its tokens."""
        tokens: Counter[int] = Counter()
        for step in (*self._uncommitted, *self._in_flight):
            tokens.update({new.id: len(new.tokens) for new in step.plan.changes if isinstance(new, Admit)})
            for batch in step.plan.batches:
                tokens.update(dict(zip(batch.ids, batch.counts, strict=True)))
        return tokens

    def _launch(self, limits: StepLimits) -> None:
        started = time.perf_counter()
        step = _StepInFlight(self.scheduler.schedule(limits), started)
        self._in_flight.append(step)
        step.launch = self.runner.launch(step.plan)
        self.scheduler.advance(step.launch)

    def _draw_masked(self, requests: Mapping[int, Request]) -> dict[Request, Ending]:
        """The masks are computed while the device runs the forward pass."""
        masks, failures = {}, dict[Request, Ending]()
        launch = self._in_flight[0].launch
        if not (launch and launch.wanted_masks):
            return failures
        for id, guesses in launch.wanted_masks.items():
            if request := requests.get(id):
                rows = mask_rows(request, self._guesses.get(id, [])[:guesses], self._vocab)
                if isinstance(rows, BaseException):
                    failures[request] = "abort", rows
                else:
                    masks[id] = rows
        self.runner.draw_masked(masks)
        return failures

    def _collect(self) -> StepResult:
        result = self.runner.collect()
        self.scheduler.update(result)
        step, now = self._in_flight.popleft(), time.perf_counter()
        if self.scheduler.pacer and step.launch:
            seconds = now - max(step.started, self._collected_at)
            self.scheduler.pacer.note_step(step.plan, step.launch, result, seconds)
        self._guesses, self._collected_at = result.guesses, now
        return result


def _is_stale(plan: StepPlan, requests: Mapping[int, Request]) -> bool:
    """Whether none of these requests has a result in it. They may have ended, or it only feeds a context."""
    admitted = [change.id for change in plan.changes if isinstance(change, Admit)]
    return all(requests.keys().isdisjoint(ids) for ids in (admitted, *(batch.ids for batch in plan.batches)))
