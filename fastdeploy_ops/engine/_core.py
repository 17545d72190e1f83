"""The loop that lasts: plan a step, launch it, and hand the last one's tokens to their requests."""

import threading
import time
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass

from fastdeploy_ops.engine import _pressing
from fastdeploy_ops.engine._block_manager import BlockManager
from fastdeploy_ops.engine._draws import Draws
from fastdeploy_ops.engine._kv_cache import KVCache
from fastdeploy_ops.engine._models.transformer import Model
from fastdeploy_ops.engine._outputs import Stats
from fastdeploy_ops.engine._request import Request, pass_on_plain_tokens
from fastdeploy_ops.engine._runner import Runner
from fastdeploy_ops.engine._scheduler import Scheduler


@dataclass(frozen=True)
class Limits:
    max_batch: int
    max_batched_tokens: int
    max_cache_tokens: int | None
    prefix_caching: bool


class Core:
    """If it `overlaps`, it launches the next step before it reads this one's tokens."""

    def __init__(self, model: Model, limits: Limits) -> None:
        self._model, self.limits = model, limits
        self.overlaps = model.embeddings.place.is_gpu_place()
        self.lock = threading.RLock()
        self._is_stepping = False
        self._unfinished: dict[Request, None] = {}
        self._aborted: deque[Request] = deque()
        self._failures: dict[Request, Exception] = {}
        self._prompt_tokens = self._cached_tokens = self._generated_tokens = self._past_preemptions = 0
        self._busy_seconds = self._counted_until = 0.0
        self._start_afresh()

    def add(self, requests: Iterable[Request]) -> None:
        with self.lock:
            if not self._unfinished:
                self._counted_until = time.perf_counter()
            for request in requests:
                self._unfinished[request] = None
                self._scheduler.waiting.append(request)

    def abort(self, requests: Iterable[Request]) -> None:
        """Inside a step, as from a callback or the garbage collector, it takes effect when the step ends."""
        with self.lock:
            self._aborted.extend(requests)
            if not self._is_stepping:
                self._end_aborted()

    def step(self) -> None:
        """Send one step's deltas to their outboxes."""
        with self.lock:
            if self._is_stepping:
                raise RuntimeError(
                    "LLM.step: expected a call between steps, got one from a press or a token_mask"
                )
            self._is_stepping = True
            try:
                self._step()
            except BaseException:
                self._recover()
                raise
            finally:
                self._is_stepping = False
                self._end_aborted()
                now = time.perf_counter()
                self._busy_seconds, self._counted_until = self._busy_seconds + now - self._counted_until, now

    def stats(self) -> Stats:
        with self.lock:
            started = [request for request in self._unfinished if request.admissions]
            generated = self._generated_tokens + sum(len(r.tokens) - r.prompt_length for r in started)
            waiting = len(self._scheduler.waiting)
            return Stats(
                running=len(self._unfinished) - waiting,
                waiting=waiting,
                prompt_tokens=self._prompt_tokens + sum(request.prompt_length for request in started),
                cached_tokens=self._cached_tokens + sum(request.cached_tokens for request in started),
                generated_tokens=generated,
                tokens_per_second=generated / self._busy_seconds if generated else 0.0,
                preemptions=self._past_preemptions + self._scheduler.preemptions,
                **self.runner.cache.usage(self._blocks.idle_blocks),
            )

    def _step(self) -> None:
        in_flight = self._in_flight
        if in_flight and self._is_stale(in_flight[0]):
            self._collect(in_flight.popleft())
        if not in_flight:
            self._launch()
        if self.overlaps and not any(draws.delay_next_step for draws in in_flight[0]):
            self._launch()
        self._collect(in_flight.popleft())

    @staticmethod
    def _is_stale(step: list[Draws]) -> bool:
        """Whether it was launched only for requests that have ended since."""
        return bool(step) and all(request.finish_reason for draws in step for request in draws.requests)

    def _launch(self) -> None:
        plan, launched = self._scheduler.schedule(), []
        if not plan.batch.requests and not plan.watched.requests and not plan.admitted and self._in_flight:
            return
        for request in plan.admitted:
            _pressing.place(self.runner, request)
        if plan.batch.requests:
            launched.append(self.runner.launch(plan.batch))
            self._scheduler.advance(plan.batch)
        if plan.watched.requests:
            launched.append(_pressing.launch_watched(self.runner, self._blocks, plan.watched))
            self._scheduler.advance(plan.watched)
        self._in_flight.append([draws for draws in launched if draws])
        if self._failures:
            self._end_failed()

    def _collect(self, step: list[Draws]) -> None:
        for draws in step:
            for request, tokens, logprobs in pass_on_plain_tokens(draws.wait()):
                if request.finish_reason:
                    continue
                if request.guesses:
                    self._scheduler.settle_guesses(request, max(len(tokens) - 1, 0))
                request.add(tokens, logprobs)
                if request.finish_reason:
                    self._forget(request)

    def _end_failed(self) -> None:
        """A context's error is that of each request that follows it."""
        for failed, error in self._failures.items():
            failed.outbox.append(error)
            for request in [r for r in self._unfinished if failed in (r, r.context)]:
                self._abort_now(request)
        self._failures.clear()

    def _end_aborted(self) -> None:
        while self._aborted:
            self._abort_now(self._aborted.popleft())

    def _abort_now(self, request: Request) -> None:
        if request in self._unfinished:
            request.finish("abort")
            self._forget(request)

    def _forget(self, request: Request) -> None:
        del self._unfinished[request]
        self._scheduler.remove(request)
        self._prompt_tokens += request.prompt_length if request.admissions else 0
        self._cached_tokens += request.cached_tokens
        self._generated_tokens += len(request.tokens) - request.prompt_length

    def _start_afresh(self) -> None:
        limits = self.limits
        cache = KVCache(self._model, limits.max_batch + 1, limits.max_cache_tokens)
        self.runner = Runner(self._model, cache, self._failures.__setitem__)
        self._blocks = BlockManager(cache.ledger, cache.packed_ledger, cache.budget, limits.prefix_caching)
        self._scheduler = Scheduler(self._blocks, limits.max_batch, limits.max_batched_tokens)
        self._in_flight: deque[list[Draws]] = deque()

    def _recover(self) -> None:
        """A step that was cut short leaves blocks of unknown contents. So all requests are computed again."""
        self._past_preemptions += self._scheduler.preemptions
        self._failures.clear()
        self._start_afresh()
        self._unfinished = {request: None for request in self._unfinished if not request.finish_reason}
        for request in self._unfinished:
            request.restart()
            self._scheduler.waiting.append(request)
