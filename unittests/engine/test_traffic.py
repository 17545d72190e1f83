"""A seeded request's tokens do not depend on what else the engine does."""

import collections
import dataclasses

import numpy as np

from fastdeploy_ops import presses as p
from fastdeploy_ops.engine import Sampling
from unittests.support import tiny_models as tiny
from unittests.support.engine_case import EngineCase

SEEDS, REQUESTS = 8, 14
# Few tokens are likely, so that guesses often hit.
FAVOURED = dict.fromkeys(b"abc", 7.0)
KINDS = (
    {},
    {"temperature": 1.0},
    {"temperature": 0.7, "logit_bias": FAVOURED},
    {"logit_bias": FAVOURED | {tiny.END: 7.5}, "min_tokens": 9},
    {"temperature": 0.8, "top_k": 3, "banned_tokens": range(40)},
    {"repetition_penalty": 1.3, "frequency_penalty": 0.2, "presence_penalty": -0.5},
    {"token_mask": lambda output: np.arange(tiny.VOCAB) % 64 == len(output) % 3},
    {"prompt_logprobs": 1},
)
COMPRESSIONS = (
    {"cache": "quantized"},
    {"press": p.StreamingLLMPress(0.5, n_sink=0)},
    {"press": p.AdaKVPress(p.KnormPress(0.4))},
    {"press": p.StreamingLLMPress(0.3, n_sink=0), "cache": "quantized"},
    {"press": p.SnapKVPress(0.4, 12)},
    {"press": p.CapPress(0.4)},
    {"press": p.BlockPress(p.StreamingLLMPress(token_budget=40), 16, blockwise_prefill=True)},
    {"press": p.DecodingPress(p.StreamingLLMPress(), 7, 30), "guesses": 0},
)


class TestTraffic(EngineCase):
    def pick(self, choices):
        return choices[self.rng.integers(len(choices))]

    def request(self, prefixes):
        prompt = self.pick(prefixes) + self.rng.integers(128, size=self.pick([1, 2, 30, 64])).tolist()
        length, seed = self.pick([1, 5, 30, 70, 140]), int(self.rng.integers(2**62))
        sampling = Sampling(
            max_new_tokens=length, seed=seed, logprobs=self.pick([None, 2]), **self.pick(KINDS)
        )
        options = {"guesses": self.pick([0, 0, 0, 4])}
        if self.rng.random() < 0.4:
            return prompt, dataclasses.replace(sampling, logprobs=0), options | self.pick(COMPRESSIONS)
        return prompt, sampling, options

    def serve(self, llm, requests):
        waiting, deltas = list(requests), collections.defaultdict(list)
        while waiting or llm.has_unfinished_requests():
            while waiting and self.rng.random() < 0.3:
                prompt, sampling, options = waiting.pop(0)
                newest = llm.add_request(prompt, sampling, **options)
            if len(waiting) < len(requests) and self.rng.random() < 0.02:
                llm.abort(int(self.rng.integers(newest + 1)))
            for delta in llm.step():
                deltas[delta.index].append(delta)
        for own in deltas.values():
            self.assertEqual(
                [delta.completion is not None for delta in own], [False] * (len(own) - 1) + [True]
            )
            self.assertEqual([token for delta in own for token in delta.tokens], own[-1].completion.tokens)
            self.assertEqual("".join(delta.text for delta in own), own[-1].completion.text)
        return [deltas[index][-1].completion for index in range(len(requests))]

    def assert_as_if_alone(self, alone, prompt, sampling, options, own):
        if options.keys() == {"guesses"}:
            self.assert_drawn_as_in_a_plain_loop(
                alone, prompt, sampling, own.tokens, own.finish_reason != "abort"
            )
            if own.logprobs:
                self.assert_logprobs(alone, prompt + own.tokens, own.logprobs, 2)
            if own.prompt_logprobs and own.tokens:
                self.assert_logprobs(alone, prompt, own.prompt_logprobs[1:], 1)
            return
        if self.on_gpu:  # A near-tie must not end the comparison.
            forced = np.eye(tiny.VOCAB, dtype=bool)[[*own.tokens, 0]]
            sampling = Sampling(
                max_new_tokens=len(own.tokens), logprobs=0, token_mask=lambda done: forced[len(done)]
            )
        [expected] = alone.generate([prompt], sampling, **options | {"guesses": 0})
        self.assertEqual(
            own.tokens, expected.tokens[: len(own.tokens) if own.finish_reason == "abort" else None]
        )
        gaps = [
            abs(a[t] - b[t]) for t, a, b in zip(own.tokens, own.logprobs, expected.logprobs, strict=False)
        ]
        # Rounding can move a number to the next 4-bit code, or evict another token.
        self.assertLessEqual(sum(gaps), (0.1 if self.on_gpu else 0.002) * len(gaps))

    def assert_all_blocks_are_back(self, llm):
        self.assertEqual(llm.stats().cache_bytes_used, 0)
        cache, prefixes = llm._core.runner.cache, llm._core._blocks._prefixes
        while prefixes.idle_pages:
            prefixes.evict()
        for ledger in (cache.ledger, cache.packed_ledger):
            self.assertEqual((ledger.blocks.used, ledger.blocks.holders.any()), (0, False))

    def test_random_traffic_in_a_small_cache(self):
        alone, seen = self.tiny(prefix_caching=False), collections.Counter()
        for seed in range(SEEDS):
            self.rng = np.random.default_rng(seed)
            limits = {
                "max_batch": self.pick([2, 5, 32]),
                "max_batched_tokens": self.pick([9, 50, 2048]),
                "max_cache_tokens": self.pick([384, 384, 640, 1024]),
            }
            llm = self.tiny(**limits)
            llm._core.overlaps = seed % 4 > 0
            if seed % 3 == 2:
                llm._core.runner.graphs = None
            prefixes = [self.rng.integers(128, size=length).tolist() for length in (0, 63, 64, 130)]
            requests = [self.request(prefixes) for _ in range(REQUESTS)]
            for index, (request, own) in enumerate(zip(requests, self.serve(llm, requests), strict=True)):
                with self.subTest(seed=seed, request=index):
                    self.assert_as_if_alone(alone, *request, own)
                seen.update(aborts=own.finish_reason == "abort", guesses=own.steps < len(own.tokens))
            seen.update(preemptions=llm.stats().preemptions, hits=llm.stats().cached_tokens)
            self.assert_all_blocks_are_back(llm)
        self.assertGreater(min(seen.values()), 3, seen)
