"""The cache never takes more memory than `max_cache_tokens` tokens do at full precision."""

import contextlib
import itertools
from unittest import mock

import numpy as np

from fastdeploy_ops import presses as p
from fastdeploy_ops.cache._elastic import ElasticPool
from fastdeploy_ops.engine._core.pipeline import Pipeline
from fastdeploy_ops.engine._scheduler.pools import Budget
from unittests.support.engine_case import EngineCase

CACHES = ("dynamic", "quantized")


class GreedyPress(p.Press):
    """It runs more extra tokens than its `extra_room` owns up to."""

    def finish(self, context):
        context.replay.probe([1] * 300, lambda *_: None)


class TestCacheLimit(EngineCase):
    def text(self, length):
        return bytes(self.rng.integers(97, 123, length).tolist()).decode()

    @contextlib.contextmanager
    def limited(self, tokens, **options):
        """The tensors are measured whenever one is replaced, so a peak inside a step counts too."""
        llm, sizes, reallocate = self.tiny(max_cache_tokens=tokens, **options), [0], ElasticPool.reallocate

        def measured(pool, blocks):
            reallocate(pool, blocks)
            tensors = [tensor for one in llm._core.pipeline.runner.cache._pools for tensor in one.tensors]
            sizes.append(sum(int(tensor.size) * tensor.element_size() for tensor in tensors))

        with mock.patch.object(ElasticPool, "reallocate", measured):
            yield llm
        self.assertTrue(0 < max(sizes) <= self.cache_bytes(tokens), max(sizes) / self.cache_bytes(tokens))

    def assert_same_results(self, results, expected):
        for result, wanted in zip(results, expected, strict=True):
            self.assertEqual(result.keys(), wanted.keys())
            self.assertEqual(result["cache_bytes_after"], wanted["cache_bytes_after"])
            self.assertTrue(self.on_gpu or result["answer"] == wanted["answer"])

    def test_a_comparison_fits_where_one_press_does(self):
        context, roomy = self.text(290), self.tiny()
        presses = [p.KnormPress(0.1), None, p.ThinKPress(0.5), p.KeyRerotationPress(p.KnormPress(0.2))]
        presses.append(p.DecodingPress(p.KnormPress(), 2, 250))
        for cache, tokens in itertools.product(CACHES, (320, 448, 640)):
            options = {"cache": cache, "max_new_tokens": 6, "divergence": True}
            with self.limited(tokens) as llm:
                results = llm.compare(context, presses, "Why?", **options)
            self.assert_same_results(results, roomy.compare(context, presses, "Why?", **options))

    def test_questions_fit_where_one_does(self):
        context, options = self.text(290), {"questions": ["a", "b", "c"], "max_new_tokens": 6}
        for press, cache in itertools.product((None, p.AdaKVPress(p.KnormPress(0.05))), CACHES):
            with self.limited(320) as llm:
                result = llm.answer(context, press=press, cache=cache, **options)
            self.assertTrue(
                self.on_gpu or result == self.tiny().answer(context, press=press, cache=cache, **options)
            )

    def test_logits_fill_the_cache_exactly(self):
        prompt, later = [*self.text(100).encode()], self.text(28)
        for press in (p.ThinKPress(0), p.KnormPress(0), p.DecodingPress(p.KnormPress())):
            with self.limited(128) as llm:
                logits = llm.logits(prompt, press, continuation=later)
            np.testing.assert_allclose(
                logits, llm.logits(prompt, continuation=later), atol=self.near_tie or 1e-4
            )

    def test_newcomers_do_not_starve_an_older_pressed_prompt(self):
        llm, ended = self.tiny(max_cache_tokens=1024, max_batched_tokens=128), []
        oldest = llm.add_request(self.text(450), press=p.KnormPress(0.5), max_new_tokens=2)
        for _ in range(12):
            llm.add_request(self.text(10), max_new_tokens=16, end_tokens=[])
            ended += [delta.index for delta in llm.step() if delta.completion]
        self.assertEqual(ended[:1], [oldest])

    def test_4_bit_requests_leave_plain_ones_alone_in_pools_that_fill_a_gpu(self):
        llm = self.tiny(changes={"max_position_embeddings": 8192})
        parts, settings = llm._core.parts, {"max_new_tokens": 200, "end_tokens": []}
        parts.budget = Budget.of(parts.layout, None, self.cache_bytes(6000))
        llm._core.pipeline = Pipeline(parts)
        plain = {llm.add_request(self.text(300), **settings) for _ in range(6)}
        self.assertEqual(len(llm.step()), 6)
        # The first of these fit the reserve, and then outgrow it.
        packed = {llm.add_request(self.text(60), cache="quantized", **settings) for _ in range(7)}
        steps = [{delta.index for delta in llm.step()} for _ in range(199)]
        self.assertTrue(packed & steps[1] and llm.stats().preemptions)
        self.assertTrue(all(plain <= step for step in steps))
        self.assertEqual({len(done.tokens) for done in self.finish(llm).values()}, {200})

    def test_extra_passes_count(self):
        for press in (p.KVzipPress(0.5), p.KVComposePress(0.5)):
            with self.limited(320) as llm:
                with self.assertRaisesRegex(ValueError, r"max_cache_tokens, which is 320 .* the room of \d+"):
                    llm.generate(self.text(300), press=press, max_new_tokens=2)
                completions = llm.generate([self.text(128)] * 3, press=press, max_new_tokens=2)
            self.assertEqual([done.error for done in completions], [None] * 3)

    def test_a_press_that_takes_more_than_it_said_fails_alone(self):
        with self.limited(128) as llm, self.assertLogs("fastdeploy_ops.engine"):
            good, bad = llm.generate(["a", "b"], press=[None, GreedyPress()], max_new_tokens=3, end_tokens=[])
        self.assertEqual((len(good.tokens), type(bad.error)), (3, MemoryError))
        self.assertIsNone(self.tiny().generate("b", press=GreedyPress(), max_new_tokens=1)[0].error)

    def test_both_pools_share_the_limit(self):
        prompts, roomy = [self.text(length) for length in (300, 70, 200, 300, 130, 10)], self.tiny()
        settings = {"max_new_tokens": 70, "end_tokens": [], "logprobs": 0}
        for caches in (CACHES * 3, ["dynamic"] * 3 + ["quantized"] * 3, ["quantized"] * 3 + ["dynamic"] * 3):
            with self.limited(512) as llm:
                ids = [
                    llm.add_request(one, cache=cache, **settings)
                    for one, cache in zip(prompts, caches, strict=True)
                ]
                completions = self.finish(llm)
            for id, prompt, cache in zip(ids, prompts, caches, strict=True):
                [expected] = roomy.generate(prompt, cache=cache, **settings)
                self.assertEqual(len(completions[id].tokens), 70)
                self.assertTrue(self.on_gpu or completions[id] == expected)

    def test_a_pool_shrinks_under_a_running_request(self):
        prompt, settings = self.text(100), {"max_new_tokens": 40, "end_tokens": [], "seed": 0}
        with self.limited(512, prefix_caching=False) as llm:
            llm.add_request(self.text(380), max_new_tokens=3)
            running = llm.add_request(prompt, **settings)
            deltas = [delta for _ in range(8) for delta in llm.step()]
            llm.add_request(self.text(100), cache="quantized", max_new_tokens=2)
            while llm.has_unfinished_requests():
                deltas += llm.step()
            self.assertEqual(llm.stats().preemptions, 0)
        self.assertLess(deltas.index(next(d for d in deltas if d.index == 2)), 20)
        tokens = self.completions_of(deltas)[running, 0].tokens
        logits = llm.logits([*prompt.encode(), *tokens])[len(prompt) - 1 : -1]
        self.assertLessEqual((logits.max(1) - logits[range(40), tokens]).max(), self.near_tie)
