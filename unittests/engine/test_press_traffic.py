"""Presses among other requests: chunks, the prefix cache, short prompts, and what kvpress generates."""

import itertools
import json

import numpy as np

from fastdeploy_ops import presses as p
from unittests.engine.test_pressing import CACHES, CONTEXT, TOKENS, all_presses
from unittests.support.engine_case import FIXTURES, EngineCase
from unittests.support.places import cpu_only

GOLDEN = json.loads((FIXTURES / "kvpress_generation.json").read_text())


def build(description):
    if not isinstance(description, dict):
        return description
    return getattr(p, description["name"])(
        **{key: build(value) for key, value in description.items() if key != "name"}
    )


class TestPressTraffic(EngineCase):
    def generate(self, llm, prompts, press, **options):
        return llm.generate(
            prompts, press=press, max_new_tokens=6, end_tokens=[], kept_tokens=True, **options
        )

    def assert_alike(self, first, second):
        if self.on_gpu:  # Another cut of the prompt rounds differently.
            self.assertLess((first.kept_tokens != second.kept_tokens).mean(), 0.03)
        else:
            np.testing.assert_array_equal(first.kept_tokens, second.kept_tokens)
            self.assertEqual(
                (first.tokens, first.cache_bytes_after), (second.tokens, second.cache_bytes_after)
            )

    @cpu_only
    def test_every_case_generates_what_kvpress_does(self):
        engines = [self.load(FIXTURES / "tiny_llama", max_batched_tokens=tokens) for tokens in (2048, 23)]
        for case, llm in itertools.product(GOLDEN["cases"], engines):
            with self.subTest(case["id"]):
                press, held = build(case["press"]), []
                if "draw" in case:
                    press.draw = lambda layer, count, u=case["draw"]: np.full((layer.kv_heads, count), u)

                options = {"end_tokens": [], "logprobs": 0, "max_new_tokens": 13, "stream": True}
                for delta in llm.generate([case["prompt"]], press=press, **options):
                    held.append(llm._core.pipeline.runner.cache.lengths(0).tolist())
                    done = delta.completion
                self.assertEqual(done.tokens[:12], case["tokens"])
                logprobs = [entry[token] for entry, token in zip(done.logprobs, case["tokens"], strict=False)]
                np.testing.assert_allclose(logprobs, case["logprobs"], atol=GOLDEN["logprob_tolerance"])
                self.assertEqual((held[0], held[11]), (case["held_after_prompt"], case["held_at_end"]))

    def test_chunks_and_prefix_hits_change_nothing(self):
        whole, chunked = self.tiny(prefix_caching=False), self.tiny(max_batched_tokens=37)
        [plain] = self.generate(whole, [TOKENS], None)
        for press in all_presses(0.5):
            with self.subTest(type(press)):
                prompt = [len(type(press).__name__), *TOKENS]
                [expected] = self.generate(whole, [prompt], press)
                for _ in range(2):
                    self.assert_alike(self.generate(chunked, [prompt], press)[0], expected)
        for press, hits in (
            (p.KnormPress(0.5), 128),
            (p.SnapKVPress(0.5, 64), 64),
            (p.CapPress(0.5), 0),
            (None, 128),
        ):
            self.generate(chunked, [TOKENS], p.AdaKVPress(p.KnormPress(0.5)))
            [done] = self.generate(chunked, [TOKENS], press)
            self.assertEqual(done.cached_tokens, hits)
        self.assertEqual(
            done.tokens[: 1 if self.on_gpu else None], plain.tokens[: 1 if self.on_gpu else None]
        )
        self.assertEqual(chunked.stats().cache_bytes_used, 0)

    def test_a_neighbour_decodes_during_a_pressed_prefill(self):
        llm = self.tiny(max_batched_tokens=20)
        llm.add_request(TOKENS, press=p.SnapKVPress(0.5, 8))
        short = llm.add_request([1, 2], max_new_tokens=4, end_tokens=[])
        self.assertEqual({delta.index for _ in range(5) for delta in llm.step()}, {short})

    def test_a_short_prompt_does_not_fail_its_batch(self):
        llm = self.tiny()
        long, short = self.generate(llm, [TOKENS, TOKENS[:64]], p.SnapKVPress(0.5))
        self.assertEqual((long.kept_tokens.sum(2).max(), short.kept_tokens.all()), (len(TOKENS) // 2, True))

    def test_whole_model_presses_leave_every_layer_a_token(self):
        llm = self.tiny()
        for press in (
            p.KVComposePress(0.99),
            p.KVComposePress(0.99, False),
            p.KVzipPress(0.99),
            p.KVzipPress(0.99, True),
        ):
            self.assertTrue(self.generate(llm, [[1, 2]], press)[0].kept_tokens.any((1, 2)).all(), press)

    def test_a_blockwise_prefill_reads_a_prompt_larger_than_the_cache(self):
        prompt, options = TOKENS * 3, {"block_size": 24, "blockwise_prefill": True}
        for inner, cache in itertools.product(
            (p.KeyDiffPress(token_budget=40), p.SnapKVPress(0.9, 4)), CACHES
        ):
            # The 4-bit cache holds the newest chunks at full precision, beside its own blocks.
            most = 128 if cache == "dynamic" else 192
            engines = [self.tiny(max_cache_tokens=most, max_batched_tokens=step) for step in (2048, 10)]
            first, second = (
                self.generate(llm, [prompt], p.BlockPress(inner, **options), cache=cache)[0]
                for llm in engines
            )
            self.assert_alike(first, second)
            self.assertTrue((first.kept_tokens.sum(2) == (inner.token_budget or len(prompt) // 10)).all())
            self.assertLessEqual(engines[0].stats().cache_bytes_allocated, self.cache_bytes(most))
        self.assertRaisesRegex(
            ValueError, "max_cache_tokens", self.generate, engines[0], [prompt], p.BlockPress(inner)
        )

    def test_presses_with_a_prefill_of_their_own_can_be_compared(self):
        llm = self.tiny()
        presses = [p.FinchPress(0.5), None, p.BlockPress(p.KnormPress(0.5), 16, True), p.KnormPress(0.5)]
        results = llm.compare(CONTEXT, presses, "Why?", max_new_tokens=5)
        for press, result in zip(presses, results, strict=True):
            alone = llm.answer(CONTEXT, questions=["Why?", "How?"], press=press, max_new_tokens=5)
            self.assertTrue(self.on_gpu or alone["answers"][0] == result["answer"])
            self.assertEqual(result["cache_bytes_after"] < result["cache_bytes_before"], press is not None)

    def test_finchs_delimiter(self):
        llm, press = self.tiny(), p.FinchPress(0.5, delimiter_token_id=10**6)
        [done] = self.generate(llm, [[*TOKENS, 10**6, 5, 6]], press)
        self.assertEqual((done.prompt_tokens, done.kept_tokens[..., -2:].all()), (len(TOKENS) + 2, True))
        for prompt, got in (
            ([1, 2], "0 delim"),
            ([1, 10**6, 2, 10**6, 3], "2 delim"),
            ([1, 10**6], "no question"),
        ):
            self.assertRaisesRegex(
                ValueError, f"'prompts\\[0\\]'.*{got}", self.generate, llm, [prompt], press
            )
        self.assertRaisesRegex(
            ValueError, "delimiter_token_id", self.generate, llm, [TOKENS], p.FinchPress(0.5)
        )
        narrow = p.FinchPress(0.5, 4, delimiter_token_id=9)
        self.assertRaisesRegex(ValueError, "'chunk_length'", self.generate, llm, [[1, 9, 2, 3]], narrow)

    def test_logits_under_a_press_are_those_that_generate_draws_from(self):
        llm = self.tiny()
        for press in p.AdaKVPress(p.KnormPress(0.7)), p.DecodingPress(p.KnormPress(), 2, 30), p.CapPress(0.7):
            [done] = self.generate(llm, [TOKENS], press, logprobs=0)
            logits, plain = (llm.logits(TOKENS, one, continuation=done.tokens) for one in (press, None))
            self.assertEqual(logits.shape, plain.shape)
            slack = self.near_tie or 1e-4
            np.testing.assert_allclose(logits[: len(TOKENS)], plain[: len(TOKENS)], atol=slack)
            self.assertGreater(abs(logits[-1] - plain[-1]).max(), 0.1)
            rows = logits[len(TOKENS) - 1 : -1]
            logprobs = rows[range(6), done.tokens] - np.logaddexp.reduce(rows, 1)
            np.testing.assert_allclose(
                logprobs,
                [entry[t] for entry, t in zip(done.logprobs, done.tokens, strict=True)],
                atol=5 * slack,
            )

    def test_divergence_grows_with_the_ratio(self):
        presses = [p.KnormPress(0), p.KnormPress(0.2), p.KnormPress(0.9)]
        results = self.tiny().compare(CONTEXT, presses, "Why?", max_new_tokens=8, divergence=True)
        none, some, most = (result["kl_divergence"] for result in results)
        self.assertTrue(none < 1e-4 < some < most, results)
