"""Turns sequences into each step's plan: continuous batching, with chunked prefill and preemption.

Decoding sequences come first, and prompts share what is left of the token budget. When blocks run out, the
newest sequence gives up its blocks, and is computed again later. The oldest never does, so every one ends.
"""

import heapq
from collections import OrderedDict, deque
from typing import NamedTuple

from fastdeploy_ops.engine._scheduler.block_manager import BlockManager
from fastdeploy_ops.engine._scheduler.layout import Blocks
from fastdeploy_ops.engine._scheduler.pacing import Pacer
from fastdeploy_ops.engine._scheduler.passes import Pass, Passes
from fastdeploy_ops.engine._scheduler.plan import Launch, StepPlan, StepResult
from fastdeploy_ops.engine._scheduler.policies import Route
from fastdeploy_ops.engine._scheduler.sequence import NO_SLOT, Sequence


class StepLimits(NamedTuple):
    sequences: int
    tokens: int


class Counts(NamedTuple):
    preemptions: int = 0
    guessed_tokens: int = 0
    accepted_tokens: int = 0

    def plus(self, other: "Counts") -> "Counts":
        return Counts(*map(sum, zip(self, other, strict=True)))


class Scheduler:
    """Each `schedule` is followed by `advance` once the plan is launched, and later by `update`.

    It needs one slot more than it runs sequences. That holds the context which the next waiting ones follow.
    It has a `pacer` if the guesses come from a draft.
    """

    def __init__(self, blocks: BlockManager, slots: int, pacer: Pacer | None) -> None:
        self.blocks, self.pacer = blocks, pacer
        self.running: list[Sequence] = []  # Oldest first.
        self.counts = Counts()
        self._oldest_lacks_room = False
        self._waiting: OrderedDict[int, Sequence] = OrderedDict()
        self._resident: dict[int, Sequence] = {}
        self._free_slots = list(range(slots))
        self._context: Sequence | None = None
        # These belong to the plan that is being made or launched.
        self._passes = Passes()
        self._ordered_passes: list[Pass] = []
        self._measured: dict[Sequence, None] = {}
        # The sequences that are likely to have guesses from n-grams.
        self._guessing: set[int] = set()
        # For each step that has been planned and not yet updated: how many guesses it verifies for whom.
        self._verifying: deque[dict[Sequence, int]] = deque()

    @property
    def can_plan_ahead(self) -> bool:
        """Whether the next step can be planned without the tokens of the last."""
        return bool(self.pacer) or not (self._guessing or any(self._verifying))

    def add(self, sequence: Sequence) -> None:
        self._waiting[sequence.id] = sequence

    def remove(self, sequence: Sequence) -> None:
        if sequence.slot != NO_SLOT:
            self._release(sequence)
        elif self._waiting.pop(sequence.id, None):
            self._release_unneeded_context()

    def schedule(self, limits: StepLimits) -> StepPlan:
        self._passes, self._measured = Passes(), {}
        unsettled = self._verifying[-1] if self._verifying else {}
        self._verifying.append({})
        preemptions = self.counts.preemptions
        prefilling = self._schedule_decodes(limits.tokens)
        # Newcomers must not take the blocks that the oldest prompt is waiting for.
        is_blocked, self._oldest_lacks_room = self._oldest_lacks_room, False
        if self._waiting and self.counts.preemptions == preemptions and not is_blocked:
            self._admit(prefilling, min(limits))
        if prefilling:
            self._schedule_prefills(prefilling, limits.tokens)
        self._ordered_passes = self._passes.in_order()
        batches = [one.batch() for one in self._ordered_passes]
        if self.pacer and batches and self._ordered_passes[0].route is Route.ORDINARY:
            self.pacer.plan_drafts(batches[0], self._ordered_passes[0].sequences)
        return StepPlan(
            self.blocks.take_changes(),
            batches,
            [sequence.slot for sequence in self._measured],
            {sequence.slot: count for sequence, count in unsettled.items() if sequence.slot != NO_SLOT},
        )

    def advance(self, launch: Launch) -> None:
        """Count the launched plan as done. The next can then be made before this one's tokens are known."""
        self.blocks.pools.sizes = launch.pool_sizes
        ended = []
        for one in self._ordered_passes:
            if one.has_prefill:
                self._advance_prefills(one)
            for sequence, count in zip(one.sequences, one.counts, strict=True):
                sequence.fed += count
                sequence.slack -= count
                if sequence.fed >= sequence.length and sequence.end is not None:
                    sequence.length = sequence.fed + 1
                    if sequence.length >= sequence.end and not sequence.unsettled:
                        ended.append(sequence)
        for id, count in launch.drafted.items():
            self._resident[id].guesses = count
        for sequence, size in zip(self._measured, launch.slot_sizes, strict=True):
            self.blocks.note_size(sequence, size)
            sequence.slack = sequence.policy.slack(sequence) if _is_decoding(sequence) else 0
        for sequence in ended:
            self._release(sequence)
        self._passes, self._ordered_passes, self._measured = Passes(), [], {}

    def update(self, result: StepResult) -> None:
        """Take back the guesses that were wrong, and note the next ones."""
        if verified := self._verifying.popleft():
            runs = {id: run for draws in result.draws for id, run in zip(draws.ids, draws.runs, strict=True)}
            # A step whose masked sequences have all ended draws nothing.
            accepted = [max(len(runs.get(sequence.id, ())) - 1, 0) for sequence in verified]
            for (sequence, guessed), count in zip(verified.items(), accepted, strict=True):
                self._settle_guesses(sequence, guessed, count)
            self.counts = self.counts.plus(Counts(0, sum(verified.values()), sum(accepted)))
            if self.pacer:
                self.pacer.note_guesses(verified.values(), accepted)
        if self.pacer:
            return
        for id, guesses in result.guesses.items():
            if id in self._resident:
                self._resident[id].guesses = len(guesses)
                if guesses:
                    self._guessing.add(id)
                else:
                    self._guessing.discard(id)

    def _advance_prefills(self, one: Pass) -> None:
        for sequence in one.unshared:
            self.blocks.stop_sharing(sequence)
        for sequence, count in zip(one.sequences, one.counts, strict=True):
            unscored = sequence.unscored
            sequence.unscored = range(max(unscored.start, sequence.fed + count), unscored.stop)
            if count < sequence.unfed:
                continue
            if sequence.end is None:
                self.running.remove(sequence)
            elif sequence.setup.most_guesses:
                self._guessing.add(sequence.id)

    def _settle_guesses(self, sequence: Sequence, guessed: int, accepted: int) -> None:
        sequence.length -= guessed - accepted
        sequence.unsettled -= guessed
        if sequence.slot == NO_SLOT:
            return
        if accepted < guessed:
            self.blocks.rewind(sequence, guessed - accepted)
        elif sequence.length == sequence.end and not sequence.unsettled:
            self._release(sequence)
        else:
            sequence.slack = sequence.policy.slack(sequence)

    def _schedule_decodes(self, budget: int) -> list[Sequence]:
        """Return the running sequences that prefill instead."""
        ordinary, prefilling = self._passes[Route.ORDINARY], []
        sequences, counts = ordinary.sequences, ordinary.counts
        # Guesses leave a token for every sequence, and half the rest for prompts.
        spare = (budget - len(self.running)) // 2
        for sequence in list(self.running):
            if sequence.slack > 0 and not sequence.guesses:
                sequences.append(sequence)
                counts.append(1)
            elif sequence.slot == NO_SLOT:
                continue  # An older one has just preempted it.
            elif _is_decoding(sequence):
                spare -= self._decode(sequence, spare)
            else:
                prefilling.append(sequence)
        return prefilling

    def _decode(self, sequence: Sequence, most_guesses: int) -> int:
        """Return how many guesses it takes."""
        guesses = self._usable_guesses(sequence, most_guesses) if sequence.guesses else 0
        count, sequence.guesses = 1 + guesses, 0
        if count <= sequence.slack:
            self._passes[Route.ORDINARY].add(sequence, count)
        elif guesses and self.blocks.has_room(sequence.policy.need(sequence, count)):
            self._feed(sequence, count)
        else:
            self._feed(sequence, 1)
            return 0
        if guesses:
            # A sequence whose steps are observed has no guesses.
            self._passes[Route.ORDINARY].guesses[sequence.slot] = guesses
            self._verifying[-1][sequence] = guesses
            sequence.unsettled += guesses
        return guesses

    def _usable_guesses(self, sequence: Sequence, most: int) -> int:
        assert sequence.end is not None
        limit = min(sequence.end - sequence.length - 1, sequence.policy.most_guesses(sequence))
        # End tokens are banned for all of a step's rows or for none.
        unmet = sequence.prompt_length + sequence.setup.sampling.min_tokens - sequence.length
        if unmet > 0:
            limit = min(limit, unmet - 1)
        # The next step is planned without the fate of a draft's guesses, so it too must be within the limit.
        if self.pacer:
            limit -= 1
        return max(min(sequence.guesses, most, limit), 0)

    def _admit(self, prefilling: list[Sequence], most_running: int) -> None:
        ahead = Blocks()
        for sequence in prefilling:
            ahead = ahead.plus(sequence.policy.need_ahead(sequence, sequence.fed))
        while self._waiting and len(self.running) < most_running:
            self._release_unneeded_context()
            sequence = self._next_waiting
            if len(sequence.tokens) < sequence.length:
                break  # It was preempted, and its newest token is still on its way.
            if (context := sequence.context) and context.unfed:
                if context is self._context:
                    break
                sequence = context
            fits = self.blocks.has_room(self.blocks.need_to_admit(sequence, ahead))
            if self.running and not fits:
                break
            self._give_slot(sequence)
            prefilling.append(sequence)
            if sequence.context and not fits:
                # It then need not copy the blocks that it changes.
                self._release(sequence.context)
            ahead = ahead.plus(sequence.policy.need_ahead(sequence, sequence.fed))
            self.blocks.provide(ahead, evicts=False)
        self._release_unneeded_context()

    def _give_slot(self, sequence: Sequence) -> None:
        if sequence.end is None:
            self._context = sequence
        else:
            del self._waiting[sequence.id]
        sequence.slot = heapq.heappop(self._free_slots)
        sequence.admissions += 1
        self._resident[sequence.id] = sequence
        self.running.append(sequence)
        self.blocks.admit(sequence)
        self._measured[sequence] = None

    def _schedule_prefills(self, prefilling: list[Sequence], step_tokens: int) -> None:
        """The oldest prompt goes first, but leaves up to half the budget to much shorter ones."""
        oldest, *others = prefilling
        short = sorted((other for other in others if 2 * other.unfed <= oldest.unfed), key=lambda s: s.unfed)
        budget = step_tokens - self._passes.tokens
        set_aside = min(sum(sequence.unfed for sequence in short), budget // 2)
        self._prefill(oldest, budget - set_aside, is_oldest=True)
        budget = max(step_tokens - self._passes.tokens, set_aside)
        for sequence in dict.fromkeys(short + others):
            budget -= self._prefill(sequence, budget)

    def _prefill(self, sequence: Sequence, budget: int, is_oldest: bool = False) -> int:
        """Return how many tokens it feeds."""
        if sequence.slot == NO_SLOT or budget <= 0:
            return 0
        self.blocks.reuse_prefix(sequence)
        if not (count := sequence.policy.chunk(sequence, budget, may_exceed=is_oldest)):
            return 0
        # It waits for blocks, unless no other sequence runs that could free them.
        may_preempt = is_oldest and not self._passes.tokens
        if not may_preempt and not self.blocks.has_room(sequence.policy.need(sequence, count)):
            self._oldest_lacks_room |= is_oldest
            return 0
        if not (one := self._feed(sequence, count)):
            return 0
        one.has_prefill = True
        return count

    def _feed(self, sequence: Sequence, count: int) -> Pass | None:
        """Preempt newer sequences until its next tokens fit, or else itself. Return the pass with them."""
        need = sequence.policy.need(sequence, count)
        while not self.blocks.has_room(need):
            if len(self.running) == 1:
                # Its need is only a bound, so it gets all that there is.
                if self._context and self._context is not sequence:
                    self._release(self._context)
                break
            victim = self._victim_for(sequence, need)
            self._preempt(victim)
            if victim is sequence:
                return None
        route, observed_rows = sequence.policy.route(sequence, count)
        self._passes[route].add(sequence, count, observed_rows)
        self.blocks.take(sequence, count, need, route)
        self._measured[sequence] = None
        return self._passes[route]

    def _victim_for(self, sequence: Sequence, need: Blocks) -> Sequence:
        """Return the newest sequence whose blocks would help. The oldest of all is never the one."""
        if self.blocks.lacks_only_packed_blocks(need):
            for other in reversed(self.running[1:]):
                if other.setup.is_quantized or other is sequence:
                    return other
        return self.running[-1]

    def _preempt(self, sequence: Sequence) -> None:
        self._release(sequence)
        self.counts = self.counts.plus(Counts(preemptions=1))
        if sequence.end is not None:
            self._waiting[sequence.id] = sequence
            self._waiting.move_to_end(sequence.id, last=False)
            self._release_unneeded_context()

    @property
    def _next_waiting(self) -> Sequence:
        return next(iter(self._waiting.values()))

    def _release_unneeded_context(self) -> None:
        if self._context and not (self._waiting and self._next_waiting.context is self._context):
            self._release(self._context)

    def _release(self, sequence: Sequence) -> None:
        self.blocks.release(sequence)
        heapq.heappush(self._free_slots, sequence.slot)
        sequence.leave_slot()
        del self._resident[sequence.id]
        self._measured.pop(sequence, None)
        self._guessing.discard(sequence.id)
        if sequence in self.running:
            self.running.remove(sequence)
        if sequence is self._context:
            self._context = None


def _is_decoding(sequence: Sequence) -> bool:
    return sequence.fed >= sequence.prompt_length and sequence.unfed == 1 and not sequence.unscored
