from types import SimpleNamespace

import numpy as np

import fastdeploy_ops as ops
from unittests.speculative.test_verification import accepted_by_candidates
from unittests.support.frequencies import assert_frequencies
from unittests.support.op_case import OpCase
from unittests.support.places import PlaceCase, f32, flags, i32, i64, offsets, to_numpy
from unittests.support.row_maps import row_map
from unittests.support.seeded_inputs import (
    draw_adjustments,
    draw_logits,
    draw_reports,
    draw_seeds,
    draw_settings,
    mixed_filters,
    unset,
)
from unittests.support.seeded_reference import (
    Reports,
    adjusted,
    assert_close_reports,
    choose_candidate,
    distribution,
    draw,
    pack_mask,
)


def drawn_at(logits, row, slot, guesses, seeds, positions, settings, step=0, guess=None):
    """Returns the token, and the row after its penalties."""
    values, position = (
        adjusted(logits, row, slot, settings, guesses, step),
        int(positions[slot]) + len(guesses),
    )
    if settings.get("max_candidate_len"):
        return choose_candidate(values, slot, settings, guess, seeds[slot], position), values
    return draw(*distribution(values, slot, settings), seeds[slot], position), values


STATE = "step_idx", "stop_flags", "max_dec_len", "end_tokens"
STATE_OPTIONS = "is_block_step", "out_tokens", "out_lens", "leave_state"


class VerifyTokens(OpCase):
    op = staticmethod(ops.verify_tokens)
    sources = "raw", "filtered_logprobs", "penalized_logprobs"

    @staticmethod
    def reference(logits, **settings):
        s = SimpleNamespace(**settings)
        starts = s.cu_seqlens_q_output
        if starts is None:
            starts = [
                *(np.arange(len(s.output_cum_offsets)) * s.max_seq_len - s.output_cum_offsets),
                len(logits),
            ]
        shape = len(starts) - 1, s.draft_tokens.shape[1]
        accepted, reports = np.full(shape, -1), Reports(shape, settings)
        counts, invalid = np.zeros(shape[0], np.int32), np.zeros(shape[0], bool)
        if s.leave_state and s.out_lens is not None:
            s.out_lens[:] = 0
        if s.leave_state and s.out_tokens is not None:
            s.out_tokens[:] = -1
        has_state = s.step_idx is not None
        for slot, run in enumerate(accepted):
            if has_state and (s.stop_flags[slot] or (s.is_block_step is not None and s.is_block_step[slot])):
                continue
            rows, stops = range(*starts[slot : slot + 2])[: shape[1]], False
            step = int((s.step_idx if has_state else s.positions)[slot])
            refuses = s.reasoning_status is not None and s.reasoning_status[slot] == 1
            guesses = [*s.draft_tokens[slot, 1 : 1 if refuses else len(rows)], None]
            for j, (row, guess) in enumerate(zip(rows, guesses, strict=False)):
                token, values = drawn_at(
                    logits, row, slot, run[:j], s.seeds, s.positions, settings, step, guess
                )
                invalid[slot] |= not (values > -np.inf).any()
                if invalid[slot] and not has_state:
                    break
                at_limit = has_state and step + j + 1 >= s.max_dec_len[slot]
                is_end = has_state and token in s.end_tokens
                run[j] = s.end_tokens[0] if at_limit and not (s.leave_state and is_end) else token
                counts[slot] += 1
                reports.add((slot, j), run[j], logits, row, values, slot)
                if (stops := at_limit or is_end) or token != guess:
                    break
            if has_state and not s.leave_state:
                s.step_idx[slot], s.stop_flags[slot] = step + counts[slot], stops
            if s.out_tokens is not None:
                s.out_tokens[slot, : counts[slot]] = run[: counts[slot]]
            if s.out_lens is not None:
                s.out_lens[slot] = counts[slot]
        return accepted, counts, invalid, *reports.results()

    def assert_output(self, name, got, expected):
        if name not in ("logprob", "top_logprobs", "probability"):
            return super().assert_output(name, got, expected)
        assert_close_reports(got, expected)

    def case(self, logits, drafts, rows, **changes):
        batch = len(rows)
        return {
            **unset(self.params),
            "logits": logits,
            "draft_tokens": i64(drafts),
            "cu_seqlens_q_output": offsets(rows),
            **draw_seeds(self.rng, batch),
            "step_idx": i64([0] * batch),
            "stop_flags": flags([False] * batch),
            "max_dec_len": i64([99] * batch),
            "end_tokens": i64([-5]),
            **changes,
        }

    def example(self, batch):
        width = int(self.rng.choice([1, 4, 4] + [40] * (batch < 10)))
        rows = self.rng.integers(0, width + 2, batch)
        logits = draw_logits(self.rng, rows.sum() + 2)
        settings = draw_settings(self.rng, batch, len(logits), logits.shape[1])
        settings |= {
            "end_tokens": i64([2, 77]),
            "reasoning_status": i32(self.rng.choice([0, 0, 0, 1, 2], batch)),
            "unpenalized_guesses": bool(self.rng.integers(2)),
            "out_tokens": np.full((batch + 1, width + batch % 2), -5),
            "out_lens": i32(np.full(batch + 2, 77)),
            "leave_state": bool(self.rng.integers(2)),
        }
        if batch < 40:
            settings |= draw_reports(self.rng, *logits.shape, self.sources)
        case = self.case(
            logits,
            self.rng.integers(-1, 7, (batch, width)),
            rows,
            **settings,
            step_idx=self.rng.integers(0, 6, batch),
            max_dec_len=self.rng.choice([3, 6, 99, 99], batch),
            stop_flags=self.rng.random(batch) < 0.1,
            is_block_step=self.rng.random(batch) < 0.1 if self.rng.integers(2) else None,
        )
        for slot, (first, drafts) in enumerate(
            zip(case["cu_seqlens_q_output"], case["draft_tokens"], strict=False)
        ):
            for j in range(self.rng.integers(0, max(min(rows[slot], width), 1))):
                drafts[j + 1], _ = drawn_at(
                    logits, first + j, slot, drafts[1 : j + 1], case["seeds"], case["positions"], settings
                )
        return case


class StatefulVerifyTokens(VerifyTokens):
    def test_rows_from_padding_offsets(self):
        case = self.example(30)
        padding = row_map(np.diff(case["cu_seqlens_q_output"]))
        del padding["cu_seqlens_q_output"]
        self.check(case | padding | {"cu_seqlens_q_output": None})
        self.assert_refused(case | padding, "cu_seqlens_q_output", case["cu_seqlens_q_output"], "it or")
        self.assert_refused(case | padding | {"cu_seqlens_q_output": None}, "max_seq_len", 0, "at least 1")

    def test_few_results_are_the_default(self):
        result = self.op(**self.tensors(self.case(f32([[0, 1]]), [[0]], [1])))
        self.assertEqual(result[3:], (None,) * 5)

    def test_logprobs_follow_the_state_before_the_call(self):
        """The slot stops, and passes its minimum length. Its positions are `step_idx` itself."""
        ends = {"end_tokens": i64([2]), "min_dec_len": 1, "positions": i64([0])}
        case = self.case(
            f32([[0, 9, 20]] * 2), [[0, 1]], [2], **ends, return_logprob=True, penalized_logprobs=True
        )
        tensors = self.tensors(case)
        result = self.op(**tensors | {"positions": tensors["step_idx"]})
        self.assertEqual(
            (result.accept_tokens.numpy().tolist(), tensors["stop_flags"].numpy()[0]), ([[1, 2]], True)
        )
        np.testing.assert_allclose(result.logprob.numpy(), [[0, 0]], atol=1e-3)


class TestWithoutState(VerifyTokens, PlaceCase):
    def without_state(self, case):
        return case | dict.fromkeys(STATE + STATE_OPTIONS) | {"leave_state": False}

    def example(self, batch):
        case = super().example(batch)
        ends = None if case["min_dec_len"] is None else case["end_tokens"]
        return self.without_state(case) | {"end_tokens": ends}

    def chain(self, guesses, position, allowed_tokens):
        """Position p favours token p + 1, and allows nothing from `allowed_tokens` on."""
        positions = position + np.arange(guesses + 1)
        allowed = np.repeat(positions[:, None] < allowed_tokens, 32, axis=1)
        return ops.verify_tokens(
            *map(self.tensor, (f32(np.eye(32)[positions + 1]), i64([positions]), offsets([guesses + 1]))),
            seeds=self.tensor(i64([7])),
            positions=self.tensor(i64([position])),
            temperature=0,
            allowed_mask=self.tensor(pack_mask(allowed)),
            return_logprob=True,
        )

    def test_a_mask_that_runs_out_loses_no_token(self):
        for guesses in (0, 1, 2, 3, 7, 11):
            output, is_invalid = [], False
            while not is_invalid:
                result = self.chain(guesses, len(output), allowed_tokens=8)
                tokens, count = result.accept_tokens.numpy()[0], result.accept_num.numpy()[0]
                output += tokens[:count].tolist()
                is_invalid = result.invalid.numpy()[0]
                self.assertTrue(count > 0 or is_invalid)
                self.assertEqual(tokens[count:].tolist(), [-1] * (guesses + 1 - count))
                np.testing.assert_array_equal(np.isfinite(result.logprob.numpy()[0]), tokens >= 0)
            self.assertEqual(output, list(range(1, 9)), guesses)

    def test_only_a_row_that_the_run_reaches_is_invalid(self):
        """The unusable rows follow a wrong guess, a right one and nothing. The last one is padding."""
        usable, unusable = [0, 9], [np.nan, -np.inf]
        logits = f32([usable, unusable, usable, unusable, unusable, usable, usable, unusable])
        case = self.case(logits, [[0, 0], [0, 1], [0, 0], [0, 1]], [2, 2, 2, 1], temperature=0)
        outcome = self.check(self.without_state(case))
        self.assertEqual(outcome["accept_tokens"].tolist(), [[1, -1], [1, -1], [-1, -1], [1, -1]])
        self.assertEqual(outcome["invalid"].tolist(), [False, True, True, False])

    def test_the_minimum_length_counts_from_the_positions_and_an_end_token_stops_nothing(self):
        case = self.without_state(self.case(f32([[0, 9, 20]] * 3), [[0, 1, 2]], [3], temperature=0))
        outcome = self.check(case | {"positions": i64([4]), "min_dec_len": 5, "end_tokens": i64([2])})
        self.assertEqual(outcome["accept_tokens"].tolist(), [[1, 2, 2]])

    def test_a_part_of_the_state_is_refused_by_name(self):
        whole = self.case(f32([[0, 1]]), [[0]], [1])
        options = flags([0]), i64([[0]]), i32([0]), True
        parts = {name: whole[name] for name in STATE} | dict(zip(STATE_OPTIONS, options, strict=True))
        for name, value in parts.items():
            self.assert_refused(self.without_state(whole), name, value, f"a tensor, since '{name}' is set")
        for name in STATE:
            self.assert_refused(whole, name, None, "a tensor, since")


class TestCandidateRule(StatefulVerifyTokens, PlaceCase):
    sources = "raw", "penalized_logprobs"

    def example(self, batch):
        return super().example(batch) | {"max_candidate_len": int(self.rng.choice([1, 5, 5, 256]))}

    def test_it_accepts_what_fastdeploys_ops_accept(self):
        batch, vocab, width = 24, 151_937, 4
        logits = self.rng.standard_normal((batch * width, vocab), np.float32)
        logits[:, 5:12] += 11
        drafts, top_p = self.rng.integers(5, 12, (batch, width)), f32(self.rng.uniform(0.3, 1, batch))
        outcome = self.check(self.case(logits, drafts, [width] * batch, top_p=top_p, max_candidate_len=5))
        weights = np.exp(logits.astype(np.float64))
        given = (
            f32(weights / weights.sum(1, keepdims=True)),
            top_p,
            row_map([width] * batch)["output_padding_offset"],
        )
        _, candidates, lengths = (
            result.numpy() for result in ops.top_p_candidates(*map(self.tensor, given), 5, 64)
        )
        for slot, count in enumerate(outcome["accept_num"]):
            rows = slice(slot * width, None)
            accepted = accepted_by_candidates(drafts[slot, 1:], candidates[rows], lengths[rows])
            self.assertEqual(count, accepted + 1)
        self.assertEqual(set(outcome["accept_num"]), {1, 2, 3, 4})

    def test_frequencies_of_the_added_token(self):
        """The fifth of top-p that the two candidates leave goes to the first."""
        batch = 40_000
        logits = f32(np.log([[0.4, 0.24, 0.2, 0.16]] * batch))
        case = self.case(logits, [[0]] * batch, [1] * batch, top_p=0.8, max_candidate_len=2)
        assert_frequencies(self.op(**self.tensors(case)).accept_tokens.numpy()[:, 0], np.array([0.7, 0.3]))

    def test_it_has_no_filtered_distribution(self):
        self.assert_refused(self.example(2), "filtered_logprobs", True, "False")


class TestVerifyTokens(StatefulVerifyTokens, PlaceCase):
    def test_worked_example(self):
        """All guesses right, one wrong, padding, an end token, the length limit, and a stopped slot."""
        logits = np.tile(np.eye(9, dtype=np.float32)[[1, 2, 3]], (6, 1))
        logits[10, 8] = 5
        case = self.case(
            logits,
            [[0, 1, 2], [0, 1, 5], [0, -1, 2], [0, 1, 8], [0, 1, 2], [0, 1, 2]],
            [3] * 6,
            temperature=0,
            end_tokens=i64([7, 8]),
            max_dec_len=i64([9, 9, 9, 9, 2, 9]),
            stop_flags=flags([0, 0, 0, 0, 0, 1]),
        )
        outcome = self.check(case)
        expected = [[1, 2, 3], [1, 2, -1], [1, -1, -1], [1, 8, -1], [1, 7, -1], [-1, -1, -1]]
        self.assertEqual(outcome["accept_tokens"].tolist(), expected)
        self.assertEqual(outcome["step_idx"].tolist(), [3, 2, 1, 2, 2, 0])
        self.assertEqual(outcome["stop_flags"].tolist(), [0, 0, 0, 1, 1, 1])

    def test_prefill_node_stops_every_slot(self):
        self.set_environment(PREFILL_NODE_ONE_STEP_STOP="1")
        tensors = self.tensors(self.case(f32([[0, 1]]), [[0]], [1]))
        self.assertEqual(self.op(**tensors).accept_num.numpy().tolist(), [1])
        self.assertEqual(tensors["stop_flags"].numpy().tolist(), [True])

    def test_frequencies_of_pairs(self):
        """The first token is the model's whatever was guessed, and so is the one after an accepted guess."""
        batch, first, second = 60_000, np.array([0.5, 0.3, 0.2]), np.array([0.1, 0.6, 0.3])
        case = self.case(f32(np.log([first, second] * batch)), [[0, 1]] * batch, [2] * batch)
        tokens = self.op(**self.tensors(case)).accept_tokens.numpy()
        assert_frequencies(tokens[:, 0], first)
        assert_frequencies(tokens[tokens[:, 0] == 1, 1], second)
        self.assertTrue((tokens[tokens[:, 0] != 1, 1] == -1).all())


class TestWholeGenerations(PlaceCase):
    """A stand-in model's logits and grammar mask depend on the last two tokens."""

    batch, vocab, longest, width, end = 40, 3001, 48, 5, 11

    def setUp(self):
        super().setUp()
        self.logits = f32(2.5 * self.rng.standard_normal((97, self.vocab)))
        self.logits[:, :30] += 5  # A few tokens recur, so that penalties matter.
        self.masks = pack_mask(self.rng.random((97, self.vocab)) < 0.8)
        self.limits = self.rng.integers(1, self.longest + 1, self.batch)
        settings = {**mixed_filters(self.batch), **draw_adjustments(self.rng, self.batch, 1, self.vocab)}
        for name in ("history", "history_lens", "allowed_mask"):
            del settings[name]
        self.settings = self.tensors({**settings, "seeds": np.arange(self.batch) // 2})

    def forward(self, texts, outputs):
        states = [(31 * ([0, 0, *text])[-2] + ([0, *text])[-1]) % 97 for text in texts]
        history = i64([output + [-1] * (self.longest - len(output)) for output in outputs])
        return self.tensors(
            {"logits": self.logits[states], "allowed_mask": self.masks[states], "history": history}
        )

    def generate_plainly(self):
        outputs = [[] for _ in range(self.batch)]
        for step in range(self.longest):
            positions = self.tensor(i64([step] * self.batch))
            tokens = ops.sample_tokens(
                **self.forward(outputs, outputs), **self.settings, positions=positions
            ).tokens
            for output, token, limit in zip(outputs, tokens.numpy().tolist(), self.limits, strict=True):
                if self.end not in output:
                    output.append(self.end if step + 1 >= limit else token)
        return outputs

    def generate_with(self, guess):
        outputs, steps, zeros = [[] for _ in range(self.batch)], 0, i32([0] * self.batch)
        state = self.tensors({"step_idx": i64(zeros), "stop_flags": flags(zeros)})
        limits = self.tensors({"max_dec_len": self.limits, "end_tokens": i64([self.end])})
        while not to_numpy(state["stop_flags"]).all():
            guesses = [guess(slot, len(output)) for slot, output in enumerate(outputs)]
            texts = [
                output + run[:j]
                for output, run in zip(outputs, guesses, strict=True)
                for j in range(len(run) + 1)
            ]
            rows = [len(run) + 1 for run in guesses]
            drafts = self.tensor(i64([[0, *run] + [-1] * (self.width - 1 - len(run)) for run in guesses]))
            result = ops.verify_tokens(
                **self.forward(texts, outputs),
                draft_tokens=drafts,
                cu_seqlens_q_output=self.tensor(offsets(rows)),
                positions=state["step_idx"],
                **state,
                **limits,
                **self.settings,
            )
            counts = result.accept_num.numpy()
            for output, tokens, count in zip(outputs, result.accept_tokens.numpy(), counts, strict=True):
                output += tokens[:count].tolist()
            self.assert_update_reads(result, drafts, rows, outputs)
            steps += (counts > 0).sum()
        return outputs, steps

    def assert_update_reads(self, result, drafts, rows, outputs):
        zeros = [0] * self.batch
        encoder, decoder, nums, rollback = (self.tensor(i32(zeros)) for _ in range(4))
        stop, parked = self.tensor(flags(zeros)), self.tensor(flags(zeros))
        ops.speculate_update(
            encoder, decoder, self.tensor(flags([1])), drafts, nums, result.accept_tokens, result.accept_num,
            stop, self.tensor(i32(rows)), parked, self.tensor(i64([self.batch])), rollback,
        )  # fmt: skip
        for slot in np.flatnonzero(result.accept_num.numpy()):
            self.assertEqual(drafts.numpy()[slot, 0], outputs[slot][-1])

    def test_speculation_changes_no_token(self):
        plain = self.generate_plainly()
        total = sum(map(len, plain))
        self.assertGreater(total, 10 * self.batch)

        def right(slot, done):
            return plain[slot][done : done + self.width - 1]

        def partly_right(slot, done):
            spoiled = [
                int(self.rng.choice([token, -1, 3], p=[0.7, 0.15, 0.15])) for token in right(slot, done)
            ]
            return spoiled[: self.rng.integers(self.width)]

        def wrong(slot, done):
            return [token + 1 for token in right(slot, done)]

        steps = []
        for guess in (right, partly_right, wrong):
            outputs, taken = self.generate_with(guess)
            self.assertEqual(outputs, plain, guess.__name__)
            steps.append(taken)
        self.assertEqual(steps[0], sum(-(-len(output) // self.width) for output in plain))
        self.assertTrue(steps[0] < steps[1] < steps[2] == total, steps)
