"""The pacer against a simulated device, whose steps take the times of a formula."""

import unittest
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np

from fastdeploy_ops.engine._scheduler.pacing import MOST_ADAPTED_GUESSES, Pacer
from fastdeploy_ops.engine._scheduler.plan import Batch, Draws, Launch, StepPlan, StepResult

SETUP = SimpleNamespace(most_guesses=MOST_ADAPTED_GUESSES, adapts_guesses=True)


@dataclass
class Device:
    """A pass reads the weights in one unit of time, and multiplies `ridge` rows in another."""

    draft_size: float
    acceptance: float
    ridge: int = 100

    def __post_init__(self):
        self.pacer, self.rng, self.seconds = Pacer(self.draft_size), np.random.default_rng(0), 0.0

    def pass_time(self, rows):
        return 1 + rows / self.ridge

    def step(self, batch, launch, runs, seconds):
        seconds *= self.rng.lognormal(0, 0.02) * (5 if self.rng.random() < 0.01 else 1)
        self.seconds += seconds
        result = StepResult([Draws(batch.ids, runs, [])])
        self.pacer.note_step(StepPlan([], [batch], [], {}), launch, result, seconds)

    def serve(self, count, prompt, output):
        """Return how many times as fast as without a draft the batch is served."""
        slots, start = list(range(count)), self.seconds
        prefill = Batch(slots, slots, [prompt] * count, [prompt] * count, [0] * count)
        self.step(prefill, Launch(None, [], {}, {}, 0), [], self.pass_time(count * prompt))
        running = [
            SimpleNamespace(slot=slot, setup=SETUP, length=prompt, end=prompt + output, read=0)
            for slot in slots
        ]
        drafted = {}
        while running := [one for one in running if one.length < one.end]:
            drafted = self.decode(running, drafted)
        plain = self.pass_time(count * prompt) + output * self.pass_time(count)
        return plain * 1.04 / (self.seconds - start)  # The slow steps add 4%.

    def decode(self, running, guesses):
        slots, counts = [one.slot for one in running], [1 + guesses.get(one.slot, 0) for one in running]
        guesses = {slot: guesses[slot] for slot in slots if slot in guesses}
        batch = Batch(slots, slots, [one.length for one in running], counts, guesses=guesses)
        self.pacer.plan_drafts(batch, running)
        drafted, caught_up, budget, accepted = {}, 0, batch.catch_up_tokens, {}
        for one in running:
            missing = one.length - one.read
            right = self.rng.random(guesses.get(one.slot, 0)) < self.acceptance
            accepted[one.slot] = int(np.cumprod(right).sum())
            one.length += 1 + accepted[one.slot]
            if one.slot in batch.drafts and missing <= max(budget, 64):
                budget, caught_up, one.read = budget - missing, caught_up + missing, one.length
                drafted[one.slot] = batch.drafts[one.slot]
        self.pacer.note_guesses(guesses.values(), [accepted[slot] for slot in guesses])
        of_draft = max(drafted.values(), default=0) * self.pass_time(len(drafted))
        of_draft += self.pass_time(caught_up) if caught_up else 0
        runs = [[0] * (1 + count) for count in accepted.values()]
        seconds = self.pass_time(sum(counts)) + self.draft_size * of_draft
        self.step(batch, Launch(None, [], {}, drafted, caught_up), runs, seconds)
        return drafted

    def best_decode_speedup(self, count):
        return max(
            sum(self.acceptance**place for place in range(guesses + 1))
            * self.pass_time(count)
            / (self.pass_time(count * (1 + guesses)) + guesses * self.draft_size * self.pass_time(count))
            for guesses in range(MOST_ADAPTED_GUESSES + 1)
        )


class TestPacer(unittest.TestCase):
    def test_a_draft_that_cannot_pay_loses_under_five_percent(self):
        for size, acceptance, ridge in ((0.1, 0, 100), (0.4, 0.3, 4), (1, 1, 100), (0.15, 0.8, 1)):
            for count, prompt, output in ((1, 30, 400), (1, 4000, 30), (8, 1000, 200), (64, 300, 300)):
                with self.subTest(size=size, acceptance=acceptance, count=count, prompt=prompt):
                    device = Device(size, acceptance, ridge)
                    speedups = [device.serve(count, prompt, output) for _ in range(5)]
                    self.assertGreater(len(speedups) / sum(1 / x for x in speedups), 0.95)

    def test_a_good_draft_gets_most_of_what_the_best_fixed_number_would(self):
        for size, acceptance, count in ((0.1, 0.8, 1), (0.05, 0.6, 4), (0.3, 0.9, 8), (0.05, 0.9, 32)):
            with self.subTest(size=size, acceptance=acceptance, count=count):
                device = Device(size, acceptance)
                device.serve(count, 100, 500)
                self.assertGreater(device.serve(count, 100, 3000), 0.85 * device.best_decode_speedup(count))

    def test_it_follows_the_batch_size_and_the_acceptance(self):
        device = Device(0.1, 0.8, ridge=40)
        for count, acceptance, least in ((1, 0.8, 1.8), (128, 0.4, 0.95), (1, 0, 0.95), (1, 0.8, 1.6)):
            device.acceptance = acceptance
            self.assertGreater(device.serve(count, 100, 3000), least, (count, acceptance))
