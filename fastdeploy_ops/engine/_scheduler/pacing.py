"""How many tokens a draft guesses, by the acceptance and the times of steps that have been seen.

What has not been measured lately is assumed to favour the draft, so it is tried. An account pays for those
trials, and earns a small share of all the time that passes. A draft that has proved itself can overdraw it,
and repays that from what it saves.
"""

import math
import statistics
from collections import deque
from collections.abc import Iterable
from typing import NamedTuple

from fastdeploy_ops.engine._scheduler.plan import Batch, Launch, StepPlan, StepResult
from fastdeploy_ops.engine._scheduler.sequence import Sequence

MOST_ADAPTED_GUESSES = 6
# The share of all time that trials may lose, and the steps for which an unused share is kept.
_TOLERANCE, _CREDIT_STEPS = 0.025, 2000
# A median of five does without a shape's first run and its graph's capture.
_SAMPLES, _FRESH_STEPS = 5, 1024
# Another number of guesses needs other graphs, so it must promise this much, and then stays for a while.
_LEAST_GAIN, _HELD_STEPS = 1.04, 8
# The acceptance that a draft is assumed to have, and how many guesses that assumption is worth.
_ASSUMED_ACCEPTANCE, _ASSUMED_GUESSES = 0.7, 3
# Each step, the guesses that were seen lose this share of their weight.
_FORGETTING = 1 / 256
# An unmeasured guess is assumed to cost at most this share of a plain step.
_MOST_ASSUMED_COST = 0.3
# A draft that has proved itself may spend the savings of this many steps in advance.
_ADVANCE_STEPS = 128
# Fewer tokens before a sequence's end leave no room for a guess.
_LEAST_REMAINING = 4
# With fewer tokens than this in the cache, their number makes little difference to a step.
_FEW_TOKENS = 4096


class _Load(NamedTuple):
    """Steps with about as many sequences and cached tokens take about as long."""

    sequences: int
    tokens: int

    @classmethod
    def of(cls, batch: Batch) -> "_Load":
        tokens = max(sum(batch.lengths), _FEW_TOKENS)
        return cls(round(2 * math.log2(len(batch.slots))), round(math.log2(tokens)))


class _Timings:
    """The latest times of decode steps, by their load and their number of guesses."""

    def __init__(self) -> None:
        self._samples: dict[_Load, dict[int, deque[tuple[int, float]]]] = {}

    def add(self, load: _Load, guesses: int, step: int, seconds: float) -> None:
        by_guesses = self._samples.setdefault(load, {})
        by_guesses.setdefault(guesses, deque(maxlen=_SAMPLES)).append((step, seconds))

    def fresh(self, load: _Load, step: int) -> dict[int, float]:
        return {
            guesses: statistics.median(seconds for _, seconds in samples)
            for guesses, samples in self._samples.get(load, {}).items()
            if len(samples) == _SAMPLES and samples[0][0] > step - _FRESH_STEPS
        }


class _Acceptance:
    """For each place in a run of guesses: how often it was reached, and how often it was then right."""

    def __init__(self) -> None:
        self._reached, self._right = [0.0] * MOST_ADAPTED_GUESSES, [0.0] * MOST_ADAPTED_GUESSES

    def add(self, guessed: int, accepted: int) -> None:
        for place in range(min(guessed, accepted + 1, MOST_ADAPTED_GUESSES)):
            self._reached[place] += 1
            self._right[place] += place < accepted

    def forget(self) -> None:
        self._reached, self._right = (
            [count * (1 - _FORGETTING) for count in counts] for counts in (self._reached, self._right)
        )

    def expected(self, assumed: float) -> list[float]:
        """Return how many of 0, 1, 2... guesses will be accepted. An unseen place is like the one before."""
        accepted, rate, reach = [0.0], assumed, 1.0
        for reached, right in zip(self._reached, self._right, strict=True):
            rate = (right + _ASSUMED_GUESSES * rate) / (reached + _ASSUMED_GUESSES)
            reach *= rate
            accepted.append(accepted[-1] + reach)
        return accepted


class Pacer:
    """`size` is the draft's weights as a share of the model's."""

    def __init__(self, size: float) -> None:
        self._size = size
        self._timings, self._acceptance = _Timings(), _Acceptance()
        self._guesses = self._step = self._changed_at = 0
        self._credit = 0.0  # In seconds.
        self._prefill_seconds = math.inf  # The least that a prompt's token has taken.
        self._served = 1.0  # The share of the sequences that the draft could guess for, of those that asked.

    def plan_drafts(self, batch: Batch, sequences: list[Sequence]) -> None:
        """Fill in the batch's `drafts` and `catch_up_tokens`."""
        adapting, remaining = [], 0
        for sequence in sequences:
            setup, left = sequence.setup, (sequence.end or 0) - sequence.length
            if not setup.most_guesses or left < _LEAST_REMAINING or sequence.slot in batch.silent:
                continue
            if setup.adapts_guesses:
                adapting.append(sequence.slot)
                remaining += min(left, _ADVANCE_STEPS)
            else:
                batch.drafts[sequence.slot] = setup.most_guesses
        times = self._timings.fresh(_Load.of(batch), self._step)
        if not adapting or 0 not in times:
            return
        share = len(adapting) / len(sequences)
        proven = max(self._speedups(times, share, assumed=0)) if len(times) > 1 else 1
        advance = (1 - 1 / proven) * times[0] * remaining / len(adapting)
        self._choose(self._speedups(times, share * self._served), may_start=self._credit + advance >= 0)
        if not self._guesses:
            return
        batch.drafts |= dict.fromkeys(adapting, self._guesses)
        # Only a decode step shows what catching up has cost.
        if batch.first_columns is None:
            token_seconds = self._size * min(self._prefill_seconds, times[0] / len(sequences))
            batch.catch_up_tokens = max(int((self._credit + advance) / token_seconds), 0)

    def note_guesses(self, guessed: Iterable[int], accepted: Iterable[int]) -> None:
        for counts in zip(guessed, accepted, strict=True):
            self._acceptance.add(*counts)

    def note_step(self, plan: StepPlan, launch: Launch, result: StepResult, seconds: float) -> None:
        self._step += 1
        self._acceptance.forget()
        self._credit += _TOLERANCE * seconds - max(self._credit, 0) / _CREDIT_STEPS
        if not plan.batches or seconds <= 0:
            return
        batch, *others = plan.batches
        if batch.first_columns is not None:
            tokens = sum(sum(one.counts) for one in plan.batches)
            self._prefill_seconds = min(self._prefill_seconds, seconds / tokens)
        elif result.draws and not others and not batch.observed:
            self._note_decode(batch, launch, sum(map(len, result.draws[0].runs)), seconds)

    def _note_decode(self, batch: Batch, launch: Launch, tokens: int, seconds: float) -> None:
        load = _Load.of(batch)
        verified, drafted = (max(counts.values(), default=0) for counts in (batch.guesses, launch.drafted))
        if verified == drafted and not launch.caught_up:
            self._timings.add(load, drafted, self._step, seconds)
        self._served = len(launch.drafted) / len(batch.drafts) if drafted and not launch.caught_up else 1
        if verified or drafted or launch.caught_up:
            plain = self._timings.fresh(load, self._step).get(0)
            saved = 0 if plain is None else plain * tokens / len(batch.slots) - seconds
            # Savings do not pay for later trials, or the traffic of that time would see too large a loss.
            self._credit = min(self._credit + saved, max(self._credit, 0))

    def _speedups(
        self, times: dict[int, float], share: float, assumed: float = _ASSUMED_ACCEPTANCE
    ) -> list[float]:
        """Return that of 0, 1, 2... guesses, if this share of the sequences gets them."""
        speedups, measured = [], [guesses for guesses in times if guesses]
        for guesses, accepted in enumerate(self._acceptance.expected(assumed)):
            cost = min(self._size, _MOST_ASSUMED_COST)
            if measured:
                nearest = min(measured, key=lambda other: abs(other - guesses))
                cost = max(times[nearest] / times[0] - 1, 0) / nearest
            speedups.append((1 + share * accepted) / (1 + guesses * cost))
        return speedups

    def _choose(self, speedups: list[float], may_start: bool) -> None:
        current, best = speedups[self._guesses], speedups.index(max(speedups))
        may_change = self._step - self._changed_at >= _HELD_STEPS if self._guesses else may_start
        if may_change and (speedups[best] > _LEAST_GAIN * current or current < 1):
            self._guesses, self._changed_at = best, self._step
