import numpy as np

import fastdeploy_ops as ops
from unittests.support.frequencies import assert_frequencies
from unittests.support.op_case import OpCase
from unittests.support.places import PlaceCase, f32, flags, i32, i64, offsets, to_numpy
from unittests.support.seeded_inputs import (
    draw_adjustments,
    draw_logits,
    draw_seeds,
    draw_settings,
    mixed_filters,
)
from unittests.support.seeded_reference import adjusted, distribution, draw, pack_mask


def drawn_at(logits, row, slot, guesses, seeds, positions, settings):
    tokens, logprobs = distribution(adjusted(logits, row, slot, settings, guesses), slot, settings)
    return draw(tokens, logprobs, seeds[slot], int(positions[slot]) + len(guesses)), len(tokens) == 0


class TestVerifyTokens(OpCase, PlaceCase):
    op = staticmethod(ops.verify_tokens)

    @staticmethod
    def reference(
        logits, draft_tokens, cu_seqlens_q_output, seeds, positions, step_idx, stop_flags, max_dec_len,
        end_tokens, is_block_step, **settings,
    ):  # fmt: skip
        batch, width = len(cu_seqlens_q_output) - 1, draft_tokens.shape[1]
        accepted, counts, invalid = (
            np.full((batch, width), -1),
            np.zeros(batch, np.int32),
            np.zeros(batch, bool),
        )
        for slot in range(batch):
            if stop_flags[slot] or (is_block_step is not None and is_block_step[slot]):
                continue
            for j, row in enumerate(range(*cu_seqlens_q_output[slot : slot + 2])[:width]):
                if j > 0 and draft_tokens[slot, j] != accepted[slot, j - 1]:
                    break
                token, unusable = drawn_at(logits, row, slot, accepted[slot, :j], seeds, positions, settings)
                step_idx[slot] += 1
                at_limit = step_idx[slot] >= max_dec_len[slot]
                accepted[slot, j], counts[slot] = end_tokens[0] if at_limit else token, j + 1
                invalid[slot] |= unusable
                if at_limit or token in end_tokens:
                    stop_flags[slot] = True
                    break
        return accepted, counts, invalid

    def case(self, logits, drafts, rows, **changes):
        batch = len(rows)
        return {
            **dict.fromkeys(self.params),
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
        case = self.case(
            logits,
            self.rng.integers(-1, 7, (batch, width)),
            rows,
            **settings,
            step_idx=self.rng.integers(0, 6, batch),
            max_dec_len=self.rng.choice([3, 6, 99, 99], batch),
            stop_flags=self.rng.random(batch) < 0.1,
            is_block_step=self.rng.random(batch) < 0.1 if self.rng.integers(2) else None,
            end_tokens=i64([2, 77]),
        )
        for slot, (first, drafts) in enumerate(
            zip(case["cu_seqlens_q_output"], case["draft_tokens"], strict=False)
        ):
            for j in range(self.rng.integers(0, max(min(rows[slot], width), 1))):
                drafts[j + 1], _ = drawn_at(
                    logits, first + j, slot, drafts[1 : j + 1], case["seeds"], case["positions"], settings
                )
        return case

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
                output + own[:j]
                for output, own in zip(outputs, guesses, strict=True)
                for j in range(len(own) + 1)
            ]
            rows = [len(own) + 1 for own in guesses]
            drafts = self.tensor(i64([[0, *own] + [-1] * (self.width - 1 - len(own)) for own in guesses]))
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
