import os
from types import SimpleNamespace

import numpy as np

import fastdeploy_ops as ops
from fastdeploy_ops._upstream.calls import run_on_copies
from fastdeploy_ops._upstream.record import Disagreement
from fastdeploy_ops._upstream.records import RECORDS
from unittests.support.op_case import OpCase
from unittests.support.places import PlaceCase, i32, i64


def look_up(s, slot, min_size, limit):
    prompt, step = s.input_ids[slot, : s.input_ids_len[slot]], s.step_idx[slot]
    if follows_prompt := hasattr(s, "token_ids_all"):
        stored_prompt, history = np.split(s.token_ids_all[slot], [s.prompt_lens[slot]])
        prompt = prompt if s.input_ids_len[slot] else stored_prompt
        end = step + np.count_nonzero(history[step : step + 1] >= 0)
    else:
        history, end = s.pre_ids[slot], step + 1
    if limit <= 0 or end > len(history):
        return []
    for size in range(min(s.max_ngram_size, step), min_size - 1, -1):
        key = history[end - size : end]
        for source in (prompt, history[:step]):
            if len(source) > size:
                hits = (np.lib.stride_tricks.sliding_window_view(source[:-1], size) == key).all(1)
                if hits.any():
                    found = source[hits.argmax() + size :][:limit]
                    return found[np.minimum.accumulate(found) >= 0] if follows_prompt else found
    return []


class Lookup(OpCase):
    def threshold(self):
        return int(os.environ.get(self.variable) or self.default_threshold)

    def example(self, batch, width=24, vocab=None):
        rng, slots, vocab = self.rng, batch + 1, vocab or self.rng.choice([2, 4, 12])
        encoder = i32(rng.choice([0] * 9 + [3], slots))
        history, step_idx = rng.integers(-1, vocab, (slots, width)), rng.integers(width + 1, size=slots)
        return {
            "input_ids": rng.integers(-1, vocab, (slots, width + 3)),
            "input_ids_len": rng.integers(width + 6, size=slots) * (rng.random(slots) < 0.7),
            "pre_ids": history,
            "token_ids_all": history,
            "prompt_lens": rng.integers(9, size=slots),
            "step_idx": step_idx,
            "draft_token_num": i32(rng.integers(7, size=slots)),
            "draft_tokens": rng.integers(100, 200, (slots, 6)),
            "seq_lens_this_time": i32(np.where(encoder, encoder, rng.integers(4, size=slots))[:batch]),
            "seq_lens_encoder": encoder,
            "seq_lens_decoder": i32(rng.integers(6, size=slots)),
            "max_dec_len": step_idx + rng.integers(12, size=slots),
            "max_ngram_size": int(rng.choice([1, 3, 5, 40])),
            "min_ngram_size": int(rng.choice([1, 1, 2])),
            "max_draft_tokens": int(rng.choice([3, 5, 7])),
        }

    def eager_slots(self, batch, **given):
        """Every slot decodes and may take four guesses."""
        arguments = {**self.example(batch), **given}
        ones = np.ones(batch, np.int32)
        state = {"seq_lens_this_time": ones, "seq_lens_decoder": ones, "seq_lens_encoder": 0 * ones}
        limits = {"draft_token_num": 4 * ones, "max_draft_tokens": 4, "max_dec_len": i64(ones) << 40}
        return {**arguments, **state, **limits, **given}

    def test_the_budget_runs_out_at_every_point(self):
        arguments = self.example(14, vocab=2)
        for threshold in range(-1, 60):
            self.set_environment(**{self.variable: str(threshold)})
            self.check(arguments)

    def test_the_budget_runs_out_late_in_a_large_batch(self):
        for threshold in (2500, 3000, 2**31 - 1):
            self.set_environment(**{self.variable: str(threshold)})
            self.check(self.example(1500, vocab=3))

    def test_long_histories(self):
        for batch, width, vocab in ((2, 70_000, 12), (5, 9000, 300), (40, 5000, 6), (3, 40_000, 1)):
            self.check(self.eager_slots(batch, **self.example(batch, width, vocab)))

    def test_a_threshold_that_is_no_number_is_named(self):
        self.set_environment(**{self.variable: "many"})
        with self.assertRaisesRegex(ValueError, f"{self.op.__name__}: {self.variable}: expected .*'many'"):
            self.op(**self.tensors(self.draw(2)))


class NgramMatch(Lookup):
    op, variable, default_threshold = (
        staticmethod(ops.ngram_match),
        "INFER_WITH_REFERENCE_TOKENUM_THRESHOLD",
        128,
    )

    def reference(self, **arguments):
        s, lengths = SimpleNamespace(**arguments), arguments["seq_lens_this_time"]
        slots = range(len(lengths))
        prefills = s.seq_lens_encoder[slots] > 0
        decodes = ~prefills & (s.seq_lens_decoder[slots] != 0)
        limits = np.minimum(s.draft_token_num[slots], s.max_dec_len[slots] - s.step_idx[slots] - 1)
        limits = limits.clip(max=s.draft_tokens.shape[1] - 1)
        lengths[~prefills] = decodes[~prefills]
        for slot in np.flatnonzero(decodes):
            room = (
                self.threshold() - 1 - int(lengths[:slot].sum() + decodes[slot + 1 :].sum() + prefills.sum())
            )
            tokens = look_up(s, slot, 1, min(limits[slot], room)) if room > 1 else []
            s.draft_tokens[slot, 1:][: len(tokens)], lengths[slot] = tokens, 1 + len(tokens)

    def test_room_for_one_guess_goes_unused(self):
        self.set_environment(**{self.variable: "8"})
        text = i64([[1, 1, 2, 3, 4, 5]] * 3)
        sources = dict.fromkeys(("input_ids", "pre_ids", "token_ids_all"), text)
        sizes = {"input_ids_len": i64([6] * 3), "step_idx": i64([1] * 3), "prompt_lens": i64([0] * 3)}
        outcome = self.check(self.eager_slots(3, **sources, **sizes))
        self.assertEqual(outcome["seq_lens_this_time"].tolist(), [5, 1, 1])


class TestNgramMatch(NgramMatch, PlaceCase):
    def guesses(self, prompt, history):
        sources = {"input_ids": i64([prompt]), "pre_ids": i64([history])}
        sizes = {"input_ids_len": i64([len(prompt)]), "step_idx": i64([len(history) - 1])}
        outcome = self.check(
            self.eager_slots(1, **sources, **sizes, max_ngram_size=3, draft_token_num=i32([3]))
        )
        return outcome["draft_tokens"][0, 1 : outcome["seq_lens_this_time"][0]].tolist()

    def test_worked_examples(self):
        self.assertEqual(self.guesses([4, 7, 8, 1, 2, 7, 8, 3], [-1, 5, 7, 8]), [1, 2, 7])
        self.assertEqual(self.guesses([1, 2], [-1, 6, 9, 4, 6, 9]), [4, 6])

    def test_size_then_source_then_position(self):
        self.assertEqual(self.guesses([9, 50, 0], [-1, 6, 9, 4, 6, 9]), [4, 6])
        self.assertEqual(self.guesses([0, 6, 9, 50, 6, 9, 51], [-1, 6, 9, 4, 6, 9]), [50, 6, 9])
        self.assertEqual(self.guesses([0, 6, 9], [-1, 6, 9]), [])

    def test_tokens_that_differ_only_past_32_bits(self):
        self.assertEqual(self.guesses([9 + 2**32, 1, 9, 2], [-1, 9]), [2])


class TestNgramMatchOnTokenIdsAll(NgramMatch, PlaceCase):
    form = "token_ids_all"

    def served(self, row, prompt_len, step):
        """The state is as the runner of 2.6 leaves it, without a prompt in `input_ids`."""
        state = {
            "token_ids_all": i64([row]),
            "prompt_lens": i64([prompt_len]),
            "step_idx": i64([step]),
            "input_ids_len": i64([0]),
        }
        return self.taken(self.eager_slots(1, **state, max_ngram_size=3))

    def guesses(self, *state):
        outcome = self.check(self.served(*state))
        return outcome["draft_tokens"][0, 1 : outcome["seq_lens_this_time"][0]].tolist()

    def test_it_finds_matches_in_the_output_and_in_the_prompt(self):
        self.assertEqual(self.guesses([1, 2, 6, 9, 4, 6, 9, -1, -1], 2, 5), [4, 6, 9])
        self.assertEqual(self.guesses([7, 8, 3, 5, 7, 8, -1], 4, 2), [3, 5])
        self.assertEqual(self.guesses([7, 8, 3, 5, 7, 8], 4, 2), [3, 5])

    def test_shadow_mode_knows_that_fastdeploy_proposes_nothing(self):
        record, arguments = RECORDS["ngram_match"], self.served([7, 8, 3, 5, 7, 8, -1], 4, 2)
        form, call = record.form(self.form), self.tensors(arguments)
        ours = run_on_copies(form, call)
        for length, is_known in ((1, True), (2, False)):
            theirs = ours | {"draft_tokens": arguments["draft_tokens"], "seq_lens_this_time": i32([length])}
            self.assertEqual(bool(record.known_difference(Disagreement(form, call, theirs, ours))), is_known)

    def test_an_output_that_starts_at_column_one(self):
        self.assertEqual(self.guesses([1, 2, -1, 6, 9, 4, 6, 9, -1], 2, 5), [4, 6])

    def test_the_gap_of_a_resumed_request_is_never_proposed(self):
        self.assertEqual(self.guesses([7, 8, -1, -1, -1, -1, 7, -1], 4, 3), [8])


class TestHybrid(Lookup, PlaceCase):
    op, variable, default_threshold = staticmethod(ops.hybrid_mtp_ngram), "SPEC_TOKENUM_THRESHOLD", 1024

    def reference(self, **arguments):
        s, lengths = SimpleNamespace(**arguments), arguments["seq_lens_this_time"]
        slots, widest = range(len(lengths)), min(s.max_draft_tokens + 1, s.draft_tokens.shape[1])
        limits = np.minimum(widest - lengths, s.max_dec_len[slots] - s.step_idx[slots] - 1) * (lengths != 0)
        for turn, slot in enumerate(np.flatnonzero(limits > 0), start=1):
            room = self.threshold() - int(
                lengths[: slot + 1].sum() + (s.seq_lens_decoder[slots] > 0).sum() - turn
            )
            tokens = look_up(s, slot, s.min_ngram_size, min(limits[slot], room)) if room > 1 else []
            s.draft_tokens[slot, lengths[slot] :][: len(tokens)] = tokens
            lengths[slot] += len(tokens)

    def test_worked_example(self):
        state = {
            "draft_tokens": i64([[2, 5, 6, -1, -1]]),
            "seq_lens_this_time": i32([3]),
            "pre_ids": i64([[2, 5, 6]]),
            "step_idx": i64([2]),
            "input_ids": i64([[3, 5, 6, 9, 1, 4]]),
            "input_ids_len": i64([6]),
        }
        outcome = self.check(self.eager_slots(1, **state, max_ngram_size=3, min_ngram_size=2))
        self.assertEqual(outcome["draft_tokens"].tolist(), [[2, 5, 6, 9, 1]])
