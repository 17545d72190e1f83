"""The settings beyond filters and stops, with and without guesses."""

import dataclasses
import itertools

import numpy as np

from fastdeploy_ops import presses as p
from fastdeploy_ops.engine import Sampling
from unittests.support import tiny_models as tiny
from unittests.support.engine_case import EngineCase

GUESSES = (0, 3)
PROMPT = [*b"abcabcabdabc" * 7]


def allowing(tokens):
    return np.isin(np.arange(tiny.VOCAB), list(tokens))


class TestSettings(EngineCase):
    def test_each_sample_repeats_from_its_seed(self):
        llm, sampling = self.tiny(), Sampling(temperature=1, max_new_tokens=8, n=3)
        completions = llm.generate([PROMPT, [5]], sampling, guesses=2)
        self.assertEqual([done.prompt_tokens for done in completions], [84] * 3 + [1] * 3)
        self.assertEqual([done.seed - completions[0].seed for done in completions[:3]], [0, 1, 2])
        self.assertEqual([done.cached_tokens for done in completions[:3]], [0, 64, 64])
        for done in completions[:3]:
            self.assert_drawn_as_in_a_plain_loop(
                llm, PROMPT, dataclasses.replace(sampling, seed=done.seed), done.tokens
            )

    def test_samples_share_an_id(self):
        llm = self.tiny()
        llm.add_request("a", n=2, max_new_tokens=1)
        self.assertEqual([(delta.index, delta.sample) for delta in llm.step()], [(0, 0), (0, 1)])
        self.assertFalse(llm.has_unfinished_requests())

    def test_logprobs_are_the_models_own(self):
        counts = (0, 1, 5, None)
        samplings = [
            Sampling(logprobs=n, prompt_logprobs=n, max_new_tokens=12, logit_bias={97: 9, 98: 9})
            for n in counts
        ]
        for guesses, chunk in itertools.product(GUESSES, (7, 2048)):
            llm = self.tiny(max_batched_tokens=chunk)
            llm.generate([PROMPT], max_new_tokens=1)
            *completions, silent = llm.generate([PROMPT] * 4, samplings, guesses=guesses)
            for done, likeliest in zip(completions, counts, strict=False):
                self.assertEqual((len(done.logprobs), len(done.prompt_logprobs)), (12, len(PROMPT)))
                self.assertIsNone(done.prompt_logprobs[0])
                self.assert_logprobs(
                    llm, PROMPT + done.tokens, done.prompt_logprobs[1:] + done.logprobs, likeliest
                )
                self.assertEqual(done.steps < 12, guesses > 0)
            self.assertEqual((silent.logprobs, silent.prompt_logprobs), (None, None))

    def test_a_prompt_is_scored_without_any_output(self):
        llm = self.tiny()
        [done] = llm.generate([tiny.TOKENS * 2], prompt_logprobs=2, max_new_tokens=0)
        self.assertEqual((done.tokens, done.finish_reason, len(done.prompt_logprobs)), ([], "length", 300))
        self.assert_logprobs(llm, tiny.TOKENS * 2, done.prompt_logprobs[1:], 2)

    def test_the_end_token_has_its_logprobs(self):
        llm = self.tiny()
        for guesses in GUESSES:
            settings = {
                "logprobs": 2,
                "guesses": guesses,
                "token_mask": lambda output: allowing([(PROMPT + PROMPT)[len(output)]]),
            }
            [done] = llm.generate([PROMPT], end_tokens=b"d", **settings)
            self.assertEqual((done.text, done.end_token), ("abcabcab", ord("d")))
            self.assert_logprobs(llm, [*PROMPT, *b"abcabcabd"], [*done.logprobs, done.end_logprobs], 2)
            [cut] = llm.generate([PROMPT], max_new_tokens=3, **settings)
            self.assertEqual((cut.end_token, cut.end_logprobs), (None, None))

    def test_deltas_carry_their_logprobs(self):
        deltas = list(self.cycling("abcd").generate("abcdab", logprobs=0, stop="bc", guesses=3, stream=True))
        self.assertEqual([[*entry] for delta in deltas for entry in delta.logprobs], [[c] for c in b"cdabc"])

    def test_biases_bans_and_a_least_length(self):
        llm = self.cycling("abcd")
        ends = {"end_tokens": b"c", "logit_bias": {ord("a"): 0.5}}
        for guesses, (settings, text) in itertools.product(
            GUESSES,
            (
                ({"logit_bias": {ord("x"): 99}}, "xxxxxxxx"),
                ({"logit_bias": {ord("c"): -np.inf, ord("a"): 0.5}}, "abababab"),
                ({"banned_tokens": b"d", "logit_bias": {ord("b"): 0.5}}, "abcbcbcb"),
                (ends | {"min_tokens": 2}, "ab"),
                (ends | {"min_tokens": 3}, "abab"),
                (ends | {"min_tokens": 6}, "ababab"),
                ({"stop": "bc", "min_tokens": 4}, "abcda"),
            ),
        ):
            [done] = llm.generate("abcdabcd", guesses=guesses, max_new_tokens=8, **settings)
            self.assertEqual(done.text, text, (guesses, settings))

    def test_a_mask_as_bools_or_bits(self):
        def spelled(output):
            return allowing([[*b"abcdxabcd", tiny.END][len(output)]])

        def bits(output):
            return np.packbits(np.pad(spelled(output), (0, 62)), bitorder="little").view(np.int32)

        llm = self.cycling("abcd")
        for guesses in GUESSES:
            samplings = [
                Sampling(token_mask=mask, max_new_tokens=12) for mask in (spelled, lambda _: None, bits)
            ]
            completions = llm.generate(["abcdabcd"] * 3, samplings, guesses=guesses)
            self.assertEqual([done.text for done in completions], ["abcdxabcd", "abcd" * 3, "abcdxabcd"])
            self.assertEqual(completions[0].steps < 10, guesses > 0)

    def test_a_mask_that_allows_nothing(self):
        [done] = self.tiny().generate("a", token_mask=lambda _: allowing([]))
        self.assertEqual((done.tokens, done.finish_reason), ([], "invalid"))

    def test_answer_takes_the_options_of_generate(self):
        llm, context = self.tiny(), "context " * 12
        settings = {"temperature": 1, "seed": 4, "max_new_tokens": 6, "banned_tokens": range(128, 258)}
        result = llm.answer(context, "why?", n=2, logprobs=0, guesses=2, **settings)
        prompt = [tiny.BEGIN, *f"user: {context}why?;say:".encode()]
        self.assertEqual(result["answer"], result["completions"][0].text)
        for seed, done in enumerate(result["completions"], 4):
            self.assert_drawn_as_in_a_plain_loop(
                llm, prompt, Sampling(**settings | {"seed": seed}), done.tokens
            )
            self.assert_logprobs(llm, prompt + done.tokens, done.logprobs, 0)

    def test_a_press_for_each_request(self):
        llm, presses = self.tiny(), [p.KnormPress(0.5), None, p.StreamingLLMPress(0.75)]
        completions = llm.generate([[7] * 256] * 3, press=presses, max_new_tokens=2)
        self.assertEqual(
            [done.cache_bytes_before / done.cache_bytes_after for done in completions], [2, 1, 4]
        )
        result = llm.answer("x" * 249, questions=["a", "b", "c"], press=presses, max_new_tokens=2)
        self.assertEqual(result["cache_bytes_after"], [done.cache_bytes_after for done in completions])

    def test_bad_settings_are_named(self):
        llm = self.tiny()
        for name, value in (
            ("n", 0),
            ("logprobs", 257),
            ("prompt_logprobs", -1),
            ("logit_bias", [1]),
            ("logit_bias", {"a": 1}),
            ("logit_bias", {1: float("nan")}),
            ("min_tokens", 0.5),
            ("banned_tokens", 5),
            ("banned_tokens", [258]),
            ("banned_tokens", itertools.repeat(1)),
            ("token_mask", [True]),
            ("cache_salt", ""),
            ("cache_salt", 7),
            ("cache", "small"),
            ("press", "Knorm"),
        ):
            with self.subTest(name), self.assertRaisesRegex((ValueError, TypeError), f"'{name}'.*, got "):
                llm.add_request("a", **{name: value})
        self.assertFalse(llm.has_unfinished_requests())
