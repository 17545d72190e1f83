import os
from types import SimpleNamespace

import numpy as np

import fastdeploy_ops as ops
from unittests.support.op_case import OpCase
from unittests.support.places import PlaceCase, f32, flags, gpu_only, i32, i64
from unittests.support.processes import ProcessCase
from unittests.support.row_maps import first_row, row_map, rows_per_slot

END, OTHER_END, VOCAB = 90, 7, 40
SAMPLING, TOP_K = "SPECULATE_VERIFY_USE_TARGET_SAMPLING", "SPECULATE_VERIFY_USE_TOPK"


def accepted_by_candidates(guesses, candidates, lengths):
    refused = (i for i, guess in enumerate(guesses) if guess not in candidates[i, : lengths[i]])
    return next(refused, len(guesses))


def accepted_with_window(guesses, candidates, lengths, window):
    count = accepted_by_candidates(guesses, candidates, lengths)
    if len(guesses) <= count + window or candidates.shape[1] < 2:
        return count
    wanted = [candidates[count, 1], *candidates[count + 1 :, 0][:window]]
    is_padding = guesses[count] == 0 and lengths[count] < 2
    return count + window + 1 if guesses[count:][: window + 1] == wanted and not is_padding else count


def accepted_by_match(guesses, wanted):
    return next((i for i, guess in enumerate(guesses) if guess != wanted[i]), len(guesses))


def drawn(candidates, scores, length, top_p):
    """The examples' scores give every uniform number the same draw."""
    reached = np.cumsum(scores[:length]) >= top_p
    return candidates[reached.argmax() if reached.any() else 0]


def cut_at_stop(tokens, allowed, end_tokens, keeps_end_token):
    """Return the tokens to emit, and whether they stop the slot."""
    for index, token in enumerate(tokens):
        if index + 1 >= allowed:
            return [
                *tokens[:index],
                token if keeps_end_token and token in end_tokens else end_tokens[0],
            ], True
        if token in end_tokens:
            return tokens[: index + 1], True
    return tokens, False


def draw_step(rng, batch, width=None, max_seq_len=64):
    """Return arguments for both ops, under the names of `speculate_verify`."""
    slots, width = batch + 2, width or int(rng.choice([2, 4, 6, 9]))
    encoder = i32(rng.choice([0, 0, 0, 0, 9], slots))
    lengths = i32(np.where(encoder, encoder, np.minimum(rng.integers(2 * width, size=slots), width))[:batch])
    lengths[:2] = np.maximum(lengths[:2], 1)
    rows = rows_per_slot(lengths, encoder)
    count, choices = rows.sum(), int(rng.choice([1, 3, 3, 5]))
    candidates = rng.integers(VOCAB if width < 10 else 5, size=(count, choices))
    samples = np.where(rng.random(count) < 0.8, candidates[:, 0], candidates[:, -1])
    luck = rng.random(count) * min(1, 6 / width)
    guesses = np.select([luck < 0.1, luck < 0.2], [samples + 1, candidates[:, 1 % choices]], candidates[:, 0])
    guesses = np.where(rng.random(count) < 6 / width, guesses, candidates[:, 0])
    drafts, step_idx = rng.integers(-1, VOCAB, (slots, width)), rng.integers(20, size=slots)
    for slot, slot_guesses in enumerate(np.split(guesses, np.cumsum(rows))[:batch]):
        drafts[slot, 1 : len(slot_guesses)] = slot_guesses[:-1]
    return {
        **row_map(rows, max_seq_len),
        "sampled_token_ids": samples,
        "accept_tokens": np.full((slots, width), -5),
        "accept_num": i32(np.full(slots, 77)),
        "step_idx": step_idx,
        "stop_flags": rng.random(slots) < 0.1,
        "seq_lens_encoder": encoder,
        "seq_lens_decoder": i32(step_idx + 3),
        "draft_tokens": drafts,
        "seq_lens_this_time": lengths,
        "verify_tokens": candidates,
        "verify_scores": f32(np.arange(choices) == rng.integers(choices, size=(count, 1))),
        "max_dec_len": step_idx + rng.integers(4 * width, size=slots),
        "end_tokens": i64([END, OTHER_END]),
        "is_block_step": rng.random(slots) < 0.1,
        "actual_candidate_len": i32(rng.choice([0, 1, 1, 1, 1, 1, 1, 2, 3, 9] if width < 10 else [1], count)),
        "actual_draft_token_nums": i32(np.full(slots, width - 1)),
        "topp": f32(rng.uniform(0.1, 1, slots)),
        "reasoning_status": i32(rng.choice([0, 0, 0, 0, 1, 2], slots)),
        "verify_window": int(rng.choice([0, 1, 2, 2])),
        "enable_topp": bool(rng.integers(2)),
        "benchmark_mode": bool(rng.random() < 0.1),
        "accept_all_drafts": bool(rng.random() < 0.1),
    }


def one_slot(rng, drafts, candidates, lengths, **settings):
    """Return a running slot at step 10 that takes each row's first candidate when it closes."""
    return {
        **draw_step(rng, 1, len(drafts)),
        **row_map([len(candidates)]),
        "draft_tokens": i64([drafts]),
        "seq_lens_this_time": i32([len(drafts)]),
        "verify_tokens": i64(candidates),
        "verify_scores": np.ones(np.shape(candidates), np.float32),
        "sampled_token_ids": i64(candidates)[:, 0],
        "actual_candidate_len": i32(lengths),
        **dict.fromkeys(("stop_flags", "is_block_step"), flags([False])),
        **dict.fromkeys(("seq_lens_encoder", "reasoning_status"), i32([0])),
        **dict.fromkeys(("enable_topp", "benchmark_mode", "accept_all_drafts"), False),
        "step_idx": i64([10]),
        "max_dec_len": i64([99]),
        "verify_window": 2,
        **settings,
    }


def coin_flips(slots):
    """Each slot draws its only token from 11, 12 and 13. A tenth of the mass is left over."""
    lengths = np.ones(slots, np.int32)
    return {
        **draw_step(np.random.default_rng(0), slots, 2),
        **row_map(lengths),
        **dict.fromkeys(("stop_flags", "is_block_step"), np.zeros(slots, bool)),
        "seq_lens_this_time": lengths,
        "verify_tokens": i64([[11, 12, 13, 14]] * slots),
        "verify_scores": f32([[0.2, 0.15, 0.1, 0.5]] * slots),
        "actual_candidate_len": 3 * lengths,
        "topp": f32(lengths / 2),
        "max_dec_len": np.full(slots, 999),
        "enable_topp": True,
    }


class DrawCase:
    def drawn_tokens(self, tensors):
        return tensors[self.params_that("written")[0]].numpy()[:2000, 0]

    def test_draw_frequencies(self):
        tensors, draws = self.tensors(self.taken(self.renamed(coin_flips(2000)))), []
        for _ in range(10):
            self.op(**tensors)
            draws.append(self.drawn_tokens(tensors))
        self.assertEqual(len({draw.tobytes() for draw in draws}), 10)
        counts, expected = np.bincount(np.concatenate(draws) - 11), 20_000 * np.array([0.5, 0.3, 0.2])
        self.assertLess(((counts - expected) ** 2 / expected).sum(), 28)  # Chi-square, at 1 in a million.

    @gpu_only
    def test_draws_differ_between_graph_replays(self):
        tensors, draws = self.tensors(self.taken(self.renamed(coin_flips(2000)))), set()
        with self.capture() as graph:
            self.op(**tensors)
        for _ in range(5):
            graph.replay()
            draws.add(self.drawn_tokens(tensors).tobytes())
        self.assertEqual(len(draws), 5)


class Verify(OpCase):
    op, renamed = staticmethod(ops.speculate_verify), dict

    @staticmethod
    def reference(accept_all_drafts, reasoning_status=None, sampled_token_ids=None, **arguments):
        s = SimpleNamespace(**arguments)
        by_samples = sampled_token_ids is not None and os.environ.get(SAMPLING) == "1"
        for slot, fed in enumerate(s.seq_lens_this_time):
            if s.stop_flags[slot] or s.is_block_step[slot]:
                continue
            rows = slice(first_row(s, slot), None)
            candidates, lengths = s.verify_tokens[rows], s.actual_candidate_len[rows]
            guesses = s.draft_tokens[slot, 1 : min(fed, s.accept_tokens.shape[1])].tolist()
            reasons = reasoning_status is not None and reasoning_status[slot] == 1
            if s.seq_lens_encoder[slot] or s.benchmark_mode or reasons:
                count = 0
            elif accept_all_drafts:
                count = len(guesses)
            elif by_samples or os.environ.get(TOP_K) == "1":
                count = accepted_by_match(
                    guesses, sampled_token_ids[rows] if by_samples else candidates[:, 0]
                )
            else:
                count = accepted_with_window(guesses, candidates, lengths, s.verify_window)
            if fed == 0:
                tokens = []
            elif by_samples:
                tokens = [*guesses[:count], sampled_token_ids[rows][count]]
            else:
                choices = lengths[count] * s.enable_topp
                tokens = [
                    *guesses[:count],
                    drawn(candidates[count], s.verify_scores[rows][count], choices, s.topp[slot]),
                ]
            tokens, stops = cut_at_stop(tokens, s.max_dec_len[slot] - s.step_idx[slot], s.end_tokens, False)
            s.accept_tokens[slot, : len(tokens)], s.accept_num[slot] = tokens, len(tokens)
            s.step_idx[slot] += len(tokens)
            s.stop_flags[slot] = stops or os.environ.get("PREFILL_NODE_ONE_STEP_STOP") == "1"

    def example(self, batch):
        return draw_step(self.rng, batch)

    def test_every_mode_is_read_on_every_call(self):
        for sampling, top_k, one_step in ("100", "010", "110", "001", "000"):
            self.set_environment(**{SAMPLING: sampling, TOP_K: top_k, "PREFILL_NODE_ONE_STEP_STOP": one_step})
            for _ in range(8):
                self.check(self.draw(60))


class TestVerify(DrawCase, Verify, PlaceCase):
    def emitted(self, *slot, **settings):
        outcome = self.check(one_slot(self.rng, *slot, **settings))
        self.assertEqual(outcome["step_idx"][0], 10 + outcome["accept_num"][0])
        return outcome["accept_tokens"][0, : outcome["accept_num"][0]].tolist()

    def test_worked_example(self):
        self.assertEqual(
            self.emitted([5, 8, 3, 6], [[9, 8], [3, 0], [4, 17], [1, 0]], [2, 1, 2, 1]), [8, 3, 4]
        )

    def test_a_window_is_emitted_one_token_at_a_time(self):
        slot = [5, 8, 3, 4, 1], [[9, 8], [3, 0], [4, 0], [1, 0], [2, 0]], [1] * 5
        self.assertEqual(self.emitted(*slot), [8, 3, 4, 1])
        self.assertEqual(self.emitted(*slot, max_dec_len=i64([13])), [8, 3, END])
        self.assertEqual(self.emitted(*slot, end_tokens=i64([END, 3])), [8, 3])

    def test_token_zero_does_not_match_the_padding(self):
        self.assertEqual(self.emitted([5, 0, 3, 4], [[9, 0], [3, 0], [4, 0], [1, 0]], [1] * 4), [9])

    def test_a_length_past_the_row_stays_inside_it(self):
        slot = [5, 8], [[8], [3], [4], [1]], [1] * 4
        self.assertEqual(self.emitted(*slot, seq_lens_this_time=i32([4])), [8, 3])

    def test_runs_longer_than_a_warp(self):
        longest = 0
        for _ in range(6):
            counts = self.check({**draw_step(self.rng, 30, 150), "accept_all_drafts": False})["accept_num"]
            longest = max(longest, counts[counts != 77].max())
        self.assertGreater(longest, 64)

    def test_offsets_that_wrap_past_two_to_the_31(self):
        self.check(draw_step(self.rng, 3000, max_seq_len=2**20))

    def test_bad_settings_are_named(self):
        arguments = self.example(4)
        self.assert_refused(arguments, "verify_window", -1, "at least 0")
        self.set_environment(**{SAMPLING: "1"})
        self.assert_refused(arguments, "sampled_token_ids", i64([1]), "a token for each")


class TestVerifyWithoutSamples(Verify, PlaceCase):
    form = "no_samples"


class TestVerifyWithFirstRows(Verify, PlaceCase):
    form = "first_rows"


class TestVerifyDraftTokens(DrawCase, OpCase, PlaceCase):
    op = staticmethod(ops.verify_draft_tokens)

    @staticmethod
    def reference(**arguments):
        s = SimpleNamespace(**arguments)
        s.step_output_len[:], s.step_output_ids[:] = 0, -1
        for slot, fed in enumerate(s.seq_lens_this_time):
            if s.stop_flags[slot] or s.is_block_step[slot] or fed == 0:
                continue
            row, guesses = first_row(s, slot), s.step_input_ids[slot, 1:fed].tolist()
            if s.seq_lens_encoder[slot] or s.reject_all or s.reasoning_status[slot] == 1:
                count = 0
            elif s.accept_all:
                guesses = [5 if guess in s.end_tokens else guess for guess in guesses]
                count = len(guesses)
            elif s.verify_strategy:
                count = accepted_by_match(guesses, s.target_tokens[row:])
            else:
                count = accepted_by_candidates(guesses, s.candidate_ids[row:], s.candidate_lens[row:])
            row += count
            if s.verify_strategy:
                closing = s.target_tokens[row]
            else:
                closing = drawn(
                    s.candidate_ids[row], s.candidate_scores[row], s.candidate_lens[row], s.topp[slot]
                )
            allowed = s.max_dec_len[slot] - s.step_idx[slot]
            tokens, _ = cut_at_stop([*guesses[:count], closing], allowed, s.end_tokens, keeps_end_token=True)
            s.step_output_ids[slot, : len(tokens)], s.step_output_len[slot] = tokens, len(tokens)

    @staticmethod
    def renamed(step):
        names = {
            "step_output_ids": "accept_tokens",
            "step_output_len": "accept_num",
            "step_input_ids": "draft_tokens",
            "target_tokens": "sampled_token_ids",
            "candidate_ids": "verify_tokens",
            "candidate_scores": "verify_scores",
            "candidate_lens": "actual_candidate_len",
            "reject_all": "benchmark_mode",
            "accept_all": "accept_all_drafts",
        }
        return {**step, **{new: step[old] for new, old in names.items()}, "verify_strategy": 0}

    def example(self, batch):
        return {
            **self.renamed(draw_step(self.rng, batch)),
            "verify_strategy": int(self.rng.choice([0, 0, 1, 2])),
        }

    def emitted(self, *slot, **settings):
        outcome = self.check(self.renamed(one_slot(self.rng, *slot, **settings)))
        return outcome["step_output_ids"][0, : outcome["step_output_len"][0]].tolist()

    def test_there_is_no_window(self):
        self.assertEqual(self.emitted([5, 8, 3, 4], [[9, 8], [3, 0], [4, 0], [1, 0]], [1] * 4), [9])

    def test_the_rest_of_every_row_is_minus_one(self):
        slot = one_slot(self.rng, [5, 8, 6], [[8], [3], [4]], [1] * 3)
        outcome = self.check(self.renamed(slot))
        self.assertEqual(outcome["step_output_ids"].tolist(), [[8, 3, -1], [-1] * 3, [-1] * 3])

    def test_accepting_all_hides_a_guessed_end_token(self):
        self.assertEqual(
            self.emitted([1, END, 3], [[8], [8], [4]], [1] * 3, accept_all_drafts=True), [5, 3, 4]
        )

    def test_an_accepted_end_token_ends_the_run_and_is_kept_at_the_limit(self):
        slot = [5, OTHER_END, 3], [[OTHER_END], [3], [4]], [1] * 3
        self.assertEqual(self.emitted(*slot), [OTHER_END])
        self.assertEqual(self.emitted(*slot, max_dec_len=i64([11])), [OTHER_END])

    def test_each_strategy_needs_only_its_own_tensors(self):
        candidates = ("candidate_ids", "candidate_scores", "candidate_lens")
        for strategy, needed, spare in (
            (0, candidates, ["target_tokens"]),
            (1, ["target_tokens"], candidates),
        ):
            arguments = {**self.example(9), "verify_strategy": strategy}
            self.check({**arguments, **dict.fromkeys(spare)})
            for name in needed:
                self.assert_refused(arguments, name, None, "a tensor, since")
        self.assert_refused(arguments, "verify_strategy", 3, "at most 2")


class TestRanks(ProcessCase):
    def test_ranks_with_different_seeds_draw_alike(self):
        program = """
            import sys, numpy.random, paddle
            from unittests.speculative import test_verification as tests
            from unittests.support import places
            paddle.seed(int(sys.argv[1]))
            case = (tests.TestVerifyOnGpu if places.HAS_GPU else tests.TestVerify)()
            case.setUp()
            tensors = case.tensors(case.taken(tests.coin_flips(40)))
            calls = [lambda: case.op(**tensors)] * 2
            if case.on_gpu:
                with case.capture() as graph:
                    case.op(**tensors)
                calls += [graph.replay] * 2
            for call in calls:
                call()
                print("drew", case.drawn_tokens(tensors).tolist())
        """
        path = self.write("rank.py", program)
        first, second = (self.python(path, seed).split("drew")[1:] for seed in (1, 2))
        self.assertEqual(first, second)
        self.assertNotEqual(first[0], first[1])
