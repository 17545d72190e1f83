"""No output shows a draft's mistakes, so these tests look at its logits and at what is accepted."""

import contextlib
import json
from unittest import mock

import numpy as np

from fastdeploy_ops import presses as p
from fastdeploy_ops.engine import CheckpointError, Sampling
from fastdeploy_ops.engine._models.layers import to_float32
from fastdeploy_ops.engine._runner.drafts.small_model import SmallModelDrafter
from fastdeploy_ops.engine._runner.sampler import Sampler
from fastdeploy_ops.engine._scheduler.pacing import Pacer
from unittests.support import numpy_mtp
from unittests.support import tiny_models as tiny
from unittests.support.engine_case import EngineCase
from unittests.support.places import gpu_only
from unittests.support.quantized_models import SIZES

# Few tokens are likely, so that even a poor draft is often right.
OFTEN_RIGHT = {"temperature": 1.0, "logit_bias": dict.fromkeys(b"ab", 9.0), "end_tokens": [], "seed": 1}


class DraftCase:
    """A subclass has `engine(**options)`, and `expected_logits(tokens, guesses)`."""

    @contextlib.contextmanager
    def checking_logits(self, llm):
        """Yields a list that gets the number of each guess that is made."""
        llm._core.pipeline.runner.graphs, numbers, made, guess = None, [], [], Sampler.guess

        def record(sampler, logits, first_rows, features, number):
            rows, history, lengths = to_float32(logits), sampler.history.numpy(), sampler.lengths.numpy()
            for row, slot in enumerate(np.flatnonzero(np.diff(first_rows.numpy()))):
                made.append((history[slot, : lengths[slot]].tolist(), number, rows[row]))
            guess(sampler, logits, first_rows, features, number)

        with mock.patch.object(Sampler, "guess", record):
            yield numbers
        for tokens, number, logits in made[:: max(len(made) // 50, 1) | 1]:
            np.testing.assert_allclose(
                logits, self.expected_logits(tokens, number - 1), atol=self.near_tie or 2e-4
            )
        numbers += [number for _, number, _ in made]

    def test_logits_through_chunks_overlap_preemption_and_masks(self):
        prompts = [tiny.TOKENS[start:][:length] for start, length in ((0, 1), (1, 62), (2, 70), (3, 130))]
        for overlaps, mask in ((False, None), (True, None), (True, lambda _: None)):
            llm = self.engine(max_batched_tokens=40, max_cache_tokens=320, prefix_caching=False)
            llm._core.overlaps = overlaps
            with self.subTest(overlaps=overlaps, mask=mask), self.checking_logits(llm) as numbers:
                llm.generate(prompts, max_new_tokens=140, guesses=3, token_mask=mask, **OFTEN_RIGHT)
            stats = llm.stats()
            self.assertEqual({*numbers}, {1, 2, 3})
            self.assertTrue(stats.preemptions and 0.1 < stats.acceptance < 0.95, stats)
            self.assertEqual(stats.acceptance, stats.accepted_tokens / stats.guessed_tokens)

    def test_logits_after_prefix_hits_in_the_same_step_and_later(self):
        llm = self.engine()
        with self.checking_logits(llm) as numbers:
            first = llm.generate([tiny.TOKENS], max_new_tokens=60, guesses=2, n=3, **OFTEN_RIGHT)
            [later] = llm.generate(
                [tiny.TOKENS + first[0].tokens], max_new_tokens=20, guesses=2, **OFTEN_RIGHT
            )
        self.assertEqual([done.cached_tokens for done in (*first, later)], [0, 128, 128, 192])
        self.assertGreater(len(numbers), 100)

    def test_a_press_or_the_4_bit_cache_changes_no_answer(self):
        llm, context = self.engine(), bytes(range(32, 127)).decode() * 2
        for options in ({}, {"press": p.KnormPress(0.5)}, {"cache": "quantized"}):
            options |= {"questions": ["a", "bc"], "max_new_tokens": 150, **OFTEN_RIGHT}
            before = llm.stats().accepted_tokens
            guessed, plain = (
                llm.answer(context, guesses=guesses, **options)["answers"] for guesses in (4, 0)
            )
            self.assertGreater(llm.stats().accepted_tokens, before + 50)
            # On a GPU a near-tie can part them, and the same noise then soon joins them again.
            differing = sum(map(str.__ne__, "".join(guessed), "".join(plain)))
            self.assertLessEqual(differing, 30 if self.on_gpu else 0)

    def test_a_step_is_launched_before_the_last_ones_guesses_are_known(self):
        llm = self.engine()
        llm._core.overlaps = True
        llm.add_request("abc", guesses=3, max_new_tokens=99, **OFTEN_RIGHT)
        for _ in range(10):
            llm.step()
        [step] = llm._core.pipeline._in_flight
        self.assertEqual((step.plan.unsettled, step.plan.batches[0].guesses), ({0: 3}, {0: 3}))

    @gpu_only
    def test_graphs_guess_what_eager_steps_do(self):
        for mask in (None, lambda _: None):
            counts = []
            for has_graphs in (True, False):
                llm = self.engine()
                if not has_graphs:
                    llm._core.pipeline.runner.graphs = None
                llm.generate(
                    ["abc", "d", "ef"], max_new_tokens=200, guesses=3, token_mask=mask, **OFTEN_RIGHT
                )
                counts.append(llm.stats().accepted_tokens)
            self.assertAlmostEqual(*counts, delta=counts[1] // 10)

    def test_by_default_the_pacer_decides_except_under_a_press_that_counts_steps(self):
        llm = self.engine()

        def always_two(pacer, speedups, may_start):
            pacer._guesses = 2

        with mock.patch.object(Pacer, "_choose", always_two):
            llm.generate(
                "abc", press=p.DecodingPress(p.KnormPress(), 7, 30), max_new_tokens=40, **OFTEN_RIGHT
            )
            llm.generate("abc", guesses=0, max_new_tokens=40, **OFTEN_RIGHT)
            self.assertEqual(llm.stats().guessed_tokens, 0)
            with self.checking_logits(llm) as numbers:
                llm.generate("abc", max_new_tokens=40, **OFTEN_RIGHT)
        self.assertEqual({*numbers}, {1, 2})


class TestDraftModel(DraftCase, EngineCase):
    def setUp(self):
        super().setUp()
        changes = {"num_hidden_layers": 1, "num_key_value_heads": 1, "head_dim": 128}
        self.draft = tiny.write_checkpoint(self.folder / "draft", "qwen3", changes)
        self.draft_alone = self.load(self.draft)

    def engine(self, **options):
        return self.tiny(draft=self.draft, **options)

    def expected_logits(self, tokens, guesses):
        return self.draft_alone.logits(tokens)[-1]

    def test_the_model_as_its_own_draft_is_right_under_any_sampling(self):
        llm = self.tiny(draft=tiny.write_checkpoint(self.folder / "same", "qwen3"))
        llm._core.overlaps = True
        samplings = [
            Sampling(),
            Sampling(temperature=1.2, top_p=0.9, top_k=50, min_p=0.01, seed=3),
            Sampling(temperature=0.7, repetition_penalty=1.5, frequency_penalty=0.5, presence_penalty=0.3),
            Sampling(temperature=1, banned_tokens=range(100), logit_bias={200: 3.0}, logprobs=2),
        ]
        done = llm.generate([tiny.TOKENS[:70]] * 4, samplings, max_new_tokens=101, guesses=4, end_tokens=[])
        self.assertGreaterEqual(llm.stats().acceptance, 0.9 if self.on_gpu else 1)
        self.assertLessEqual(max(one.steps for one in done), 30 if self.on_gpu else 22)

    def test_quantization_applies_to_the_draft_too(self):
        """In 16 bits, a copy of the model would often disagree with its 4-bit form."""
        same = tiny.write_checkpoint(self.folder / "same", "qwen3", SIZES)
        llm = self.tiny(changes=SIZES, dtype=None, quantization="wint4", draft=same)
        llm.generate([tiny.TOKENS[:70]], max_new_tokens=101, guesses=4, end_tokens=[], temperature=1, seed=1)
        self.assertGreaterEqual(llm.stats().acceptance, 0.85 if self.on_gpu else 1)

    def test_it_reads_a_shared_prefix_once_and_only_what_it_missed(self):
        llm, read, prepare = self.engine(), [], SmallModelDrafter.prepare

        def counting(drafter, *arguments):
            drafting = prepare(drafter, *arguments)
            read.append(drafter.caught_up)
            return drafting

        with mock.patch.object(SmallModelDrafter, "prepare", counting):
            llm.generate([tiny.TOKENS], guesses=0)
            self.assertEqual(sum(read), 0)
            for _ in range(2):
                llm.generate([tiny.TOKENS], guesses=2, n=2, **OFTEN_RIGHT)
        self.assertEqual(sum(read), 149 + 3 * 21)

    def test_a_request_goes_on_without_guesses_past_the_drafts_window(self):
        short = tiny.write_checkpoint(self.folder / "short", "qwen3", {"max_position_embeddings": 20})
        llm = self.tiny(draft=short)
        [done] = llm.generate("abc", guesses=3, max_new_tokens=60, end_tokens=[])
        self.assertEqual(len(done.tokens), 60)
        self.assertTrue(5 < llm.stats().guessed_tokens < 30)

    def test_another_vocabulary_is_refused(self):
        tokenizer = tiny.byte_tokenizer()
        vocab = tokenizer["model"]["vocab"]
        vocab["a"], vocab["b"] = vocab["b"], vocab["a"]
        (self.draft / "tokenizer.json").write_text(json.dumps(tokenizer))
        with self.assertRaisesRegex(ValueError, "'draft': .* got draft, whose token 97 is 'b' and not 'a'"):
            self.engine()
        tiny.write_checkpoint(self.draft, "qwen3", {"vocab_size": 300})
        (self.draft / "tokenizer.json").unlink()
        with self.assertRaisesRegex(ValueError, "'draft': .* which has 300 tokens and not 258"):
            self.engine()

    def test_mistakes_are_named(self):
        with self.assertRaisesRegex(TypeError, "'draft': expected a Hugging Face name, a folder or 'mtp'"):
            self.tiny(draft=True)
        with self.assertRaisesRegex(ValueError, "'draft': .* since qwen3 has no MTP layer"):
            self.tiny(draft="mtp")
        (self.draft / "model.safetensors").unlink()
        with self.assertRaisesRegex(CheckpointError, "draft/model.safetensors is missing"):
            self.engine()


class TestMtp(DraftCase, EngineCase):
    def setUp(self):
        super().setUp()
        self.expected_logits = numpy_mtp.NumpyMtp().logits

    def engine(self, **options):
        return self.tiny(numpy_mtp.NAME, numpy_mtp.CHANGES, draft="mtp", **options)

    def test_more_tokens_than_its_cache_holds_cost_only_guesses(self):
        press = p.BlockPress(p.StreamingLLMPress(token_budget=40), 16, blockwise_prefill=True)
        options = {"press": press, "max_new_tokens": 30, **OFTEN_RIGHT}
        llm = self.engine(max_cache_tokens=128, max_batch=1)
        [guessed], [plain] = (llm.generate([tiny.TOKENS * 3], guesses=count, **options) for count in (3, 0))
        self.assertEqual(guessed.tokens, plain.tokens)
        self.assertLess(guessed.steps, 30)
