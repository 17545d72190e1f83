"""A speculative step's ops run together here. Each request must get the tokens of the plain step."""

from unittests.support.places import PlaceCase
from unittests.support.serving import HostScheduled, draw_requests
from unittests.support.speculative_serving import Mtp, Speculative, SyncFree, Unified


class TestSpeculativeStep(PlaceCase):
    cards = ()

    def setUp(self):
        super().setUp()
        self.requests = draw_requests(self.rng, 300, plain=True)

    def serve(self, kind, guesses, *settings, slots=64, steps=250):
        server = kind(self, slots, self.requests, guesses, *settings)
        for _ in range(steps):
            server.step()
        self.assertGreater(len(server.finished), slots * steps // 100)
        self.assertGreater(server.parks, slots * steps // 100)
        self.assertEqual(server.run_lengths, set(range(guesses + 2)))
        # A stop sequence's length, and how much of it was in the accepted run.
        splits = {(length, part) for length in range(1, 5) for part in range(min(length, guesses) + 1)}
        self.assertEqual(server.splits, splits)

    def test_the_plain_step_gives_the_expected_tokens(self):
        server = HostScheduled(self, 512, self.requests)
        while set(server.finished) != set(self.requests):
            server.step()

    def test_ngram(self):
        self.serve(Speculative, 4)

    def test_ngram_with_many_slots(self):
        self.serve(Speculative, 3, slots=1100, steps=40)

    def test_ngram_with_sync_free_forms(self):
        self.serve(SyncFree, 3)

    def test_ngram_with_unified_update(self):
        self.serve(Unified, 3)

    def test_mtp_with_one_substep(self):
        self.serve(Mtp, 1, 1)

    def test_mtp_with_three_substeps(self):
        self.serve(Mtp, 3, 3)

    def test_mtp_with_many_slots(self):
        self.serve(Mtp, 2, 2, slots=1100, steps=40)

    def test_hybrid(self):
        self.serve(Mtp, 4, 2)
