"""A seeded request's tokens do not depend on what else the engine does, or on what befalls it."""

import collections
import contextlib
import copy
import dataclasses
import itertools
import pickle
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np

from fastdeploy_ops import presses as p
from fastdeploy_ops.engine import Sampling
from fastdeploy_ops.engine._runner.runner import Runner
from fastdeploy_ops.engine._scheduler.scheduler import Scheduler
from unittests.support import tiny_models as tiny
from unittests.support.engine_case import EngineCase
from unittests.support.faults import EFFORT, Countdown, at_each_line

REQUESTS = 14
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
    {"cache_salt": "tenant"},
)
COMPRESSIONS = (
    {"cache": "quantized"},
    {"press": p.StreamingLLMPress(0.5, n_sink=0)},
    {"press": p.AdaKVPress(p.KnormPress(0.4))},
    {"press": p.StreamingLLMPress(0.3, n_sink=0), "cache": "quantized"},
    {"press": p.SnapKVPress(0.4, 12)},
    {"press": p.CapPress(0.4)},
    {"press": p.KVzipPress(0.3, chunk_size=40)},
    {"press": p.BlockPress(p.StreamingLLMPress(token_budget=40), 16, blockwise_prefill=True)},
    {"press": p.DecodingPress(p.StreamingLLMPress(), 7, 30), "guesses": 0},
)


def spoil(prompt, sampling, options):
    """Change all that a caller can change after it has queued a request."""
    prompt[:] = [0]
    if sampling.logit_bias:
        sampling.logit_bias[0] = 99.0
    press = options.get("press")
    if isinstance(press, p.DecodingPress):
        press.target_size = 2
    elif press:
        getattr(press, "press", press).compression_ratio = 0.9


class TestTraffic(EngineCase):
    model, changes, guesses, seeds = "qwen3", None, (0, 0, 0, 4), 8

    def setUp(self):
        super().setUp()
        # All steps take as long, so a draft's guesses always pay, and the runs repeat.
        clock = mock.patch(
            "fastdeploy_ops.engine._core.pipeline.time", perf_counter=itertools.count().__next__
        )
        clock.start()
        self.addCleanup(clock.stop)
        self.alone, self.seen = (
            self.tiny(self.model, self.changes, prefix_caching=False),
            collections.Counter(),
        )

    def engine(self, **options):
        return self.tiny(self.model, self.changes, **options)

    def pick(self, choices):
        return choices[self.rng.integers(len(choices))]

    def engines(self, seeds):
        """Yields engines with small caches, each with its requests."""
        for seed in range(seeds * EFFORT):
            self.rng = np.random.default_rng([seed, seeds])
            llm = self.engine(
                max_batch=self.pick([2, 5, 32]),
                max_batched_tokens=self.pick([9, 50, 2048]),
                max_cache_tokens=self.pick([384, 384, 640, 1024]),
            )
            llm._core.overlaps = seed % 4 > 0
            if seed % 3 == 2:
                llm._core.pipeline.runner.graphs = None
            prefixes = [self.rng.integers(128, size=length).tolist() for length in (0, 63, 64, 130)]
            # A cache with one pool fills up further, and so preempts more.
            kinds = [kind for kind in COMPRESSIONS if seed % 2 or "cache" not in kind]
            yield llm, [self.request(prefixes, kinds) for _ in range(REQUESTS)]
            stats, most = llm.stats(), self.cache_bytes(llm._core.parts.max_cache_tokens)
            self.seen.update(preemptions=stats.preemptions, hits=stats.cached_tokens)
            self.assertLessEqual(stats.cache_bytes_allocated, most)
            self.assert_all_blocks_are_back(llm)

    def request(self, prefixes, compressions):
        prompt = self.pick(prefixes) + self.rng.integers(128, size=self.pick([1, 2, 30, 64])).tolist()
        length, seed = self.pick([1, 5, 30, 70, 140, 140]), int(self.rng.integers(2**62))
        sampling = Sampling(
            max_new_tokens=length, seed=seed, logprobs=self.pick([None, 2]), **self.pick(KINDS)
        )
        options = {"guesses": self.pick(self.guesses)}
        if self.rng.random() < 0.4:
            return prompt, dataclasses.replace(sampling, logprobs=0), options | self.pick(compressions)
        return prompt, sampling, options

    def serve(self, llm, requests, step=None):
        waiting, deltas = copy.deepcopy(requests), []
        while waiting or llm.has_unfinished_requests():
            while waiting and self.rng.random() < 0.3:
                prompt, sampling, options = copy.deepcopy(waiting.pop(0))
                newest = llm.add_request(prompt, sampling, **options)
                spoil(prompt, sampling, options)
            if len(waiting) < len(requests) and self.rng.random() < 0.02:
                llm.abort(int(self.rng.integers(newest + 1)))
            deltas += (step or llm.step)()
        return list(self.completions_of(deltas).values())

    def assert_as_if_alone(self, requests, completions):
        for index, ((prompt, sampling, options), done) in enumerate(zip(requests, completions, strict=True)):
            with self.subTest(request=index, options=options):
                if options.keys() == {"guesses"}:
                    self.assert_plain(prompt, sampling, done)
                else:
                    self.assert_compressed(prompt, sampling, options, done)
            self.seen.update(aborts=done.finish_reason == "abort", guesses=done.steps < len(done.tokens))

    def assert_plain(self, prompt, sampling, done):
        is_whole = done.finish_reason != "abort"
        self.assert_drawn_as_in_a_plain_loop(self.alone, prompt, sampling, done.tokens, is_whole)
        if done.logprobs:
            self.assert_logprobs(self.alone, prompt + done.tokens, done.logprobs, 2)
        if done.prompt_logprobs and done.tokens:
            self.assertEqual(len(done.prompt_logprobs), len(prompt))
            self.assert_logprobs(self.alone, prompt, done.prompt_logprobs[1:], 1)

    def assert_compressed(self, prompt, sampling, options, done):
        """On a GPU, it may leave the tokens of its run alone, but only at a near-tie."""
        with_all = dataclasses.replace(sampling, logprobs=256 if self.on_gpu else 0)
        [free] = self.alone.generate([prompt], with_all, **options | {"guesses": 0})
        ours, theirs = ([*one.tokens, one.end_token] for one in (done, free))
        if done.finish_reason == "abort":
            ours.pop()
        same = next((at for at, token in enumerate(ours) if token != theirs[at]), len(ours))
        if same < len(ours):
            self.assertTrue(self.on_gpu, (ours, theirs))
            logprobs = [*free.logprobs, free.end_logprobs][same]
            row = np.full(tiny.VOCAB, min(logprobs.values()), np.float32)
            row[list(logprobs)] = list(logprobs.values())
            # Rounding can move a number to the next 4-bit code, or evict another token.
            self.assert_can_draw(row, prompt, sampling, ours[:same], ours[same], 8 * self.near_tie)
        pairs = zip(done.tokens[:same], done.logprobs, free.logprobs, strict=False)
        gaps = [abs(first[token] - second[token]) for token, first, second in pairs]
        self.assertLessEqual(sum(gaps), (0.1 if self.on_gpu else 0.002) * len(gaps))

    def assert_all_blocks_are_back(self, llm):
        self.assertEqual(llm.stats().cache_bytes_used, 0)
        cache = llm._core.pipeline.runner.cache
        self.assertEqual(len(cache._kept_pages) * self.cache_bytes(64), llm.stats().cache_bytes_idle)
        if kept := set(cache._kept_pages):
            cache.drop_pages(kept)
        pools = list(cache._pools)
        if drafter := llm._core.pipeline.runner.drafter:
            self.assertLessEqual(drafter.cache._kept_pages.keys(), kept)
            drafter.cache.drop(kept)
            pools += drafter.cache._pools
        for pool in pools:
            self.assertEqual((pool.ledger.blocks.used, pool.ledger.blocks.holders.any()), (0, False))

    def test_random_traffic_in_a_small_cache(self):
        for llm, requests in self.engines(self.seeds):
            pipeline = llm._core.pipeline

            def advance(scheduler, launch, cache=pipeline.runner.cache, advance=Scheduler.advance):
                """The scheduler counts blocks by itself, and the runner's ledgers must agree."""
                held = [pool.ledger.blocks.used for pool in cache._elastic]
                with mock.patch.object(scheduler, "_release", ended := mock.Mock()):
                    advance(scheduler, launch)
                counted = scheduler.blocks.busy.plus(scheduler.blocks.idle)
                self.assertTrue(0 <= counted.plain - held[0] <= 4 * len(scheduler.running), (counted, held))
                self.assertEqual(counted.packed, held[1])
                for call in ended.call_args_list:
                    scheduler._release(*call.args)

            with mock.patch.object(Scheduler, "advance", advance):
                completions = self.serve(llm, requests)
            self.assertIs(llm._core.pipeline, pipeline)
            self.assert_as_if_alone(requests, completions)
        self.assertGreater(min(self.seen.values()), 3, self.seen)

    def test_interrupts_and_failed_allocations(self):
        for llm, requests in self.engines(3):

            def step(llm=llm):
                lines = int(self.rng.integers(self.pick([30, 300, 1500])))
                fault = self.pick([Countdown(lines), Countdown(lines // 3, MemoryError, "/_runner/")])
                befalls = at_each_line(fault) if self.rng.random() < 0.06 else contextlib.nullcontext()
                deltas = []
                with contextlib.suppress(KeyboardInterrupt, MemoryError), befalls:
                    deltas = llm.step()
                self.seen.update(faults=fault.lines < 0)
                return deltas

            self.assert_as_if_alone(requests, self.serve(llm, requests, step))
        self.assertGreater(self.seen["faults"], 15)

    def test_threads_share_the_steps(self):
        for llm, requests in self.engines(2):

            def generate(request, llm=llm):
                prompt, sampling, options = request
                llm.stats(), llm.logits(prompt[:3])
                deltas = llm.generate([prompt], sampling, stream=True, **options)
                return self.completions_of(deltas)[0, 0]

            with ThreadPoolExecutor(4) as threads:
                generated = threads.map(generate, requests[5:])
                completions = [*self.serve(llm, requests[:5]), *generated]
            self.assert_as_if_alone(requests, completions)

    def test_another_runner_gets_the_same_results_from_the_pickled_plans(self):
        for llm, requests in self.engines(1):
            calls, runner = [], llm._core.pipeline.runner
            for name in ("launch", "draw_masked", "collect", "apply"):

                def record(*arguments, name=name, runner=runner, calls=calls):
                    if name == "apply" and calls[-1][2] == "running":
                        return Runner.apply(runner, *arguments)
                    calls.append(call := [name, pickle.dumps(arguments), "running"])
                    result = getattr(Runner, name)(runner, *arguments)
                    call[2] = pickle.dumps(result)
                    return result

                setattr(runner, name, record)
            self.serve(llm, requests)
            limits = (parts := llm._core.parts).limits
            other = self.engine(
                max_batch=limits.sequences,
                max_batched_tokens=limits.tokens,
                max_cache_tokens=parts.max_cache_tokens,
            )
            rank = other._core.pipeline.runner
            for name, arguments, result in calls:
                self.assertEqual(getattr(rank, name)(*pickle.loads(arguments)), pickle.loads(result))
            self.assertGreater(len(calls), 100)


class TestTrafficWithDraftModel(TestTraffic):
    guesses, seeds = (None, 0, 1, 3, 5), 6

    def engine(self, **options):
        """Some drafts are mostly right. The others are unrelated, and have more tokens than the model."""
        changes = {"vocab_size": 300} if options["max_batch"] == 5 else {"rms_norm_eps": 0.01}
        return super().engine(draft=tiny.write_checkpoint(self.folder / "draft", "qwen3", changes), **options)


class TestTrafficWithMtp(TestTraffic):
    model, changes, guesses, seeds = "ernie4_5_bias", {"num_nextn_predict_layers": 1}, (None, 0, 1, 3), 4

    def engine(self, **options):
        return super().engine(draft="mtp", **options)
