import numpy as np

import fastdeploy_ops as ops
from unittests.support.op_case import OpCase
from unittests.support.places import FLOAT_DTYPES, PlaceCase, assert_same_bits, f32, i32
from unittests.support.rows import awkward_rows, softmax

MAX_SEQ_LEN = 16


class TopPCandidates(OpCase):
    op = staticmethod(ops.top_p_candidates)

    @staticmethod
    def reference(
        probs, top_p, candidates_len, max_seq_len, output_padding_offset=None, batch_id_per_token_output=None
    ):
        slots = batch_id_per_token_output
        if slots is None:
            slots = (np.arange(len(probs)) + output_padding_offset) // max_seq_len
        scores = np.zeros((len(probs), candidates_len), probs.dtype)
        tokens, lengths = np.zeros(scores.shape, np.int64), np.zeros(len(probs), np.int32)
        for index, row in enumerate(probs.astype(np.float32)):
            if batch_id_per_token_output is not None and slots[index] < 0:
                continue
            slot = np.clip(slots[index], 0, len(top_p) - 1)
            best = np.argsort(-row, kind="stable")[:candidates_len]
            with np.errstate(all="ignore"):
                reached = np.cumsum(row[best], dtype=np.float32) >= np.float32(top_p[slot])
            length = lengths[index] = reached.argmax() + 1 if reached.any() else len(best)
            tokens[index, :length], scores[index, :length] = best[:length], probs[index, best[:length]]
        return scores, tokens, lengths

    def case(self, probs, top_p, candidates, dtype=np.float32):
        """Each slot has one row."""
        return {
            "probs": np.asarray(probs).astype(dtype),
            "top_p": np.broadcast_to(top_p, len(probs)).astype(dtype),
            "output_padding_offset": i32(np.arange(len(probs)) * (MAX_SEQ_LEN - 1)),
            "candidates_len": candidates,
            "max_seq_len": MAX_SEQ_LEN,
        }

    def example(self, batch):
        slots = np.sort(self.rng.integers(batch // 2 + 1, size=batch))
        column = np.arange(batch) - np.searchsorted(slots, slots)
        dtype = FLOAT_DTYPES[self.rng.integers(3)]
        vocab = self.rng.choice([7, 100, 1001] + [20_001] * (batch < 64))
        return {
            "probs": softmax(3 * self.rng.standard_normal((batch, vocab))).astype(dtype),
            "top_p": self.rng.random(batch // 2 + 2).astype(dtype),
            "output_padding_offset": i32(slots * MAX_SEQ_LEN + column - np.arange(batch)),
            "batch_id_per_token_output": i32(slots),
            "candidates_len": int(self.rng.choice([1, 2, 5, 11, 40])),
            "max_seq_len": MAX_SEQ_LEN,
        }


class TestTopPCandidatesWithSlotIds(TopPCandidates, PlaceCase):
    form = "slot_ids"

    def test_a_row_of_padding_gets_no_candidates(self):
        for vocab, candidates in ((4, 3), (20_001, 300)):
            arguments = self.case(np.full((2, vocab), 1 / vocab), 0.7, candidates)
            outcome = self.check(arguments | {"batch_id_per_token_output": i32([0, -1])})
            self.assertEqual(outcome["actual_candidate_lens"].tolist(), [candidates, 0])
            self.assertFalse(outcome["verify_tokens"][1].any() or outcome["verify_scores"][1].any())


class TestTopPCandidates(TopPCandidates, PlaceCase):
    def test_worked_example_and_unreached_threshold(self):
        outcome = self.check(self.case([[0.1, 0.4, 0.3, 0.2]] * 3, [0.6, 0.95, 0], 3))
        assert_same_bits(outcome["verify_scores"], f32([[0.4, 0.3, 0], [0.4, 0.3, 0.2], [0.4, 0, 0]]))
        self.assertEqual(outcome["verify_tokens"].tolist(), [[1, 2, 0], [1, 2, 3], [1, 0, 0]])
        self.assertEqual(outcome["actual_candidate_lens"].tolist(), [2, 3, 1])

    def test_ties_come_lowest_token_first(self):
        outcome = self.check(self.case([[0.1, 0.3, 0.3, 0.3], [-0.0, -1, 0.0, -0.0]], 2, 3))
        self.assertEqual(outcome["verify_tokens"].tolist(), [[1, 2, 3], [0, 2, 3]])

    def test_awkward_rows_at_real_vocabularies(self):
        for vocab, dtype, candidates in (
            (151_936, FLOAT_DTYPES[0], 5),
            (151_936, FLOAT_DTYPES[2], 100),
            (50_257, FLOAT_DTYPES[0], 256),
            (50_257, FLOAT_DTYPES[1], 5),
            (32_000, FLOAT_DTYPES[2], 17),
            (151_936, FLOAT_DTYPES[0], 1000),
            (50_257, FLOAT_DTYPES[2], 2048),
            (32_000, FLOAT_DTYPES[1], 2400),
        ):
            with self.subTest(vocab=vocab, dtype=dtype, candidates=candidates):
                self.check(self.case(awkward_rows(self.rng, vocab), 2, candidates, dtype))

    def test_every_way_of_splitting_a_row(self):
        rows = awkward_rows(self.rng, 70_001)
        for candidates in (9, 900):
            expected = self.reference(**self.case(rows, 0.99, candidates))
            for batch in (1, 9, 20, 40, 100, 300):
                picked = np.arange(batch) % len(rows)
                returned = self.op(**self.tensors(self.case(rows[picked], 0.99, candidates)))
                for got, want in zip(returned, expected, strict=True):
                    assert_same_bits(got.numpy(), want[picked], f"batch {batch}")

    def test_any_candidate_count(self):
        rows = awkward_rows(self.rng, 3001)
        for dtype in FLOAT_DTYPES:
            for candidates in (16, 17, 257, 700, 3001, 3100):
                with self.subTest(dtype=dtype, candidates=candidates):
                    self.check(self.case(rows, self.rng.choice([0.9, 5], len(rows)), candidates, dtype))
        self.check(self.case(awkward_rows(self.rng, 50_257), 0.97, 600))

    def test_tiny_vocabularies(self):
        for dtype in FLOAT_DTYPES:
            for vocab in range(19):
                self.check(self.case(self.rng.standard_normal((5, vocab)), 100, 6, dtype))

    def test_non_finite_rows_harm_no_other_row(self):
        rows = softmax(4 * self.rng.standard_normal((8, 50_257)))
        rows[1], rows[2], rows[3, ::2], rows[4, 5:], rows[5, 777] = np.nan, -np.inf, np.nan, np.nan, np.inf
        rows[6] *= -1
        for dtype in FLOAT_DTYPES:
            outcome = self.check(self.case(rows, [0.9] * 7 + [np.nan], 8, dtype))
            self.assertEqual(outcome["verify_tokens"][1].tolist(), list(range(8)))
            self.check(self.case(rows, [0.9] * 7 + [np.nan], 400, dtype))

    def test_slot_is_clamped(self):
        arguments = self.case(np.full((2, 10), 0.1), [0.15, 0.35], 5)
        arguments["output_padding_offset"] = i32([2**31 - 1, -(2**31)])
        self.assertEqual(self.check(arguments)["actual_candidate_lens"].tolist(), [4, 2])

    def test_numpy_and_tensor_integers(self):
        tensors = self.tensors({**self.draw(3), "candidates_len": np.int32(4), "max_seq_len": i32([16])})
        self.assertEqual(self.op(**tensors)[1].shape, [3, 4])

    def test_bad_settings_are_named(self):
        arguments = self.case(np.ones((2, 4)), 0.5, 2)
        self.assert_refused(arguments, "candidates_len", 0, "at least 1")
        self.assert_refused(arguments, "candidates_len", 2**31, "at most")
        self.assert_refused(arguments, "candidates_len", 2.5, "integer", TypeError)
        self.assert_refused(arguments, "max_seq_len", 0, "at least 1")
        self.assert_refused(arguments, "top_p", f32([]), "an entry for each slot")
        self.assert_refused(arguments, "top_p", np.ones(2, np.float16), "float32, that of 'probs'")
