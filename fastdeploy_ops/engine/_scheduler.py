"""Turns requests into each step's plan: continuous batching, with chunked prefill and preemption.

Decoding requests come first, and prompts share what is left of the token budget. When blocks run out, the
newest request gives up its own, and is computed again later. The oldest never does, so every request ends.
"""

import heapq
from collections import deque
from dataclasses import dataclass, field

from fastdeploy_ops.engine._block_manager import BlockManager
from fastdeploy_ops.engine._request import NO_SLOT, Request


@dataclass
class Batch:
    """One forward pass: how many tokens each request feeds, guesses included."""

    requests: list[Request] = field(default_factory=list)
    counts: list[int] = field(default_factory=list)
    has_prefill: bool = False


@dataclass
class Plan:
    """Requests that a press must watch run layer by layer, so they have a pass of their own."""

    admitted: list[Request] = field(default_factory=list)
    batch: Batch = field(default_factory=Batch)
    watched: Batch = field(default_factory=Batch)

    @property
    def tokens(self) -> int:
        return sum(self.batch.counts) + sum(self.watched.counts)

    def add(self, request: Request, count: int, is_prefill: bool = False) -> None:
        is_watched = request.fed < request.watched_until and not request.is_ordinary(count)
        batch = self.watched if is_watched else self.batch
        batch.requests.append(request)
        batch.counts.append(count)
        batch.has_prefill |= is_prefill


class Scheduler:
    """It needs `max_batch + 1` slots. The last can hold the context that the next waiting requests follow."""

    def __init__(self, blocks: BlockManager, max_batch: int, max_batched_tokens: int) -> None:
        self._blocks, self._token_budget = blocks, max_batched_tokens
        self._most_running = min(max_batch, max_batched_tokens)
        self._free_slots = list(range(max_batch + 1))
        self._context: Request | None = None
        self.waiting: deque[Request] = deque()
        self.running: list[Request] = []  # Oldest first.
        self.preemptions = 0

    def schedule(self) -> Plan:
        plan, preemptions = Plan(), self.preemptions
        prefilling = self._schedule_decodes(plan)
        # A request that was just preempted may still wait for its newest token.
        if self.waiting and self.preemptions == preemptions:
            self._admit(plan, prefilling)
        if prefilling:
            self._schedule_prefills(plan, prefilling)
            plan.admitted = [request for request in plan.admitted if request.slot != NO_SLOT]
        return plan

    def advance(self, batch: Batch) -> None:
        """Count a launched batch as done. Later steps can then be planned before its tokens are known."""
        for request, count in zip(batch.requests, batch.counts, strict=True):
            request.fed += count
            if request.fed < request.length:
                continue
            if request.is_context:
                self.running.remove(request)
                continue
            request.length += 1
            if request.length >= request.end:
                self._release(request)

    def settle_guesses(self, request: Request, accepted: int) -> None:
        self._blocks.rewind(request, len(request.guesses) - accepted)
        request.length += accepted
        request.guesses = []

    def remove(self, request: Request) -> None:
        if request.slot != NO_SLOT:
            self._release(request)
        elif request in self.waiting:
            self.waiting.remove(request)
            self._release_unneeded_context()

    def _schedule_decodes(self, plan: Plan) -> list[Request]:
        """Return the running requests that prefill instead."""
        slack, prefilling = self._blocks.start_step(), []
        requests, counts = plan.batch.requests, plan.batch.counts
        # Guesses leave a token for every request, and half the rest for prompts.
        spare = (self._token_budget - len(self.running)) // 2
        for request in self.running:  # Preemption only shortens it from the end.
            fed = request.fed
            if fed < request.prompt_length or fed + 1 < request.length:
                prefilling.append(request)
            elif request.is_simple and slack[request.slot]:
                requests.append(request)
                counts.append(1)
            else:
                guesses = self._guesses(request, spare) if request.most_guesses else []
                if self._make_room(request, 1 + len(guesses)):
                    request.guesses, spare = guesses, spare - len(guesses)
                    plan.add(request, 1 + len(guesses))
        return prefilling

    def _guesses(self, request: Request, most: int) -> list[int]:
        most = min(most, request.most_guesses, request.end - request.length - 1)
        # End tokens are banned for all of a step's rows or for none.
        if (unmet := request.least_length - request.length) > 0:
            most = min(most, unmet - 1)
        if request.is_quantized:
            most = min(most, self._blocks.most_tokens(request) - 1)
        guesses = request.guesser.guess(request.tokens, most) if most > 0 else []
        return guesses if guesses and self._blocks.has_room(request, 1 + len(guesses)) else []

    def _admit(self, plan: Plan, prefilling: list[Request]) -> None:
        while self.waiting and len(self.running) < self._most_running:
            self._release_unneeded_context()
            request = self.waiting[0]
            if (context := request.context) and context.unfed:
                if context is self._context:
                    break
                request = context
            if self.running and not self._blocks.can_admit(request, prefilling):
                break
            if request.is_context:
                self._context = request
            else:
                self.waiting.popleft()
            request.slot = heapq.heappop(self._free_slots)
            request.admissions += 1
            self._blocks.admit(request)
            for group in (self.running, prefilling, plan.admitted):
                group.append(request)
        self._release_unneeded_context()

    def _schedule_prefills(self, plan: Plan, prefilling: list[Request]) -> None:
        """The oldest prompt goes first, but leaves up to half the budget to much shorter ones."""
        oldest, *others = prefilling
        short = sorted((other for other in others if 2 * other.unfed <= oldest.unfed), key=lambda r: r.unfed)
        budget = self._token_budget - plan.tokens
        set_aside = min(sum(request.unfed for request in short), budget // 2)
        self._prefill(plan, oldest, budget - set_aside, is_oldest=True)
        budget = max(self._token_budget - plan.tokens, set_aside)
        for request in dict.fromkeys(short + others):
            budget -= self._prefill(plan, request, budget)

    def _prefill(self, plan: Plan, request: Request, budget: int, is_oldest: bool = False) -> int:
        if request.slot == NO_SLOT or budget <= 0:
            return 0
        self._blocks.reuse_prefix(request)
        count = min(request.unfed, budget)
        if request.is_compressed and request.fed < request.prompt_length:
            if not (count := self._compressed_chunk(request, budget, is_oldest)):
                return 0
        elif request.fed < request.watched_until:
            count = 1  # A press counts the steps.
        elif request.is_quantized:
            count = min(count, self._blocks.most_tokens(request))
        # It waits for blocks, unless no other request runs that could free them.
        may_preempt = is_oldest and not plan.tokens
        if not (may_preempt or self._blocks.has_room(request, count)) or not self._make_room(request, count):
            return 0
        plan.add(request, count, is_prefill=True)
        return count

    def _compressed_chunk(self, request: Request, budget: int, is_oldest: bool) -> int:
        """The cut must not change what a press or 4 bits keep. The oldest prompt may pass the budget."""
        piece = request.prompt_length - request.fed
        if request.prefill_limit:
            piece = min(piece, max(request.prefill_limit - self._blocks.held_tokens(request), 1))
            if not request.is_quantized:
                return min(piece, budget)
        if piece > budget and request.fed < request.whole_from:
            return min(budget, request.whole_from - request.fed)
        return piece if piece <= budget or is_oldest else 0

    def _make_room(self, request: Request, count: int) -> bool:
        """Preempt newer requests until it fits, or else itself. One that runs alone may pass the budget."""
        while len(self.running) > 1 and not self._blocks.has_room(request, count):
            newest = self.running[-1]
            self._release(newest)
            self.preemptions += 1
            if not newest.is_context:
                self.waiting.appendleft(newest)
                self._release_unneeded_context()
            if newest is request:
                return False
        self._blocks.take(request, count)
        return True

    def _release_unneeded_context(self) -> None:
        if self._context and not (self.waiting and self.waiting[0].context is self._context):
            self._release(self._context)

    def _release(self, request: Request) -> None:
        self._blocks.release(request)
        heapq.heappush(self._free_slots, request.slot)
        request.slot = NO_SLOT
        if request in self.running:
            self.running.remove(request)
        if request is self._context:
            self._context = None
