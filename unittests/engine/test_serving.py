"""Requests that come and go between steps."""

import contextlib
import gc
import io
import itertools
import weakref
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

from fastdeploy_ops import presses as p
from fastdeploy_ops._library import library
from fastdeploy_ops.cache import PagedCache
from fastdeploy_ops.engine import Sampling
from unittests.support import tiny_models as tiny
from unittests.support.engine_case import EngineCase
from unittests.support.places import gpu_only

ENDLESS = {"max_new_tokens": 10**6, "end_tokens": []}


class FailingPress(p.Press):
    def compress(self, context, layer, *inputs):
        raise KeyError("from the press")


class TestServing(EngineCase):
    def prompt(self, length):
        return self.rng.integers(128, size=length).tolist()

    def test_steps_return_deltas_by_id(self):
        llm = self.cycling("abcd")
        self.assertEqual((llm.step(), llm.has_unfinished_requests()), ([], False))
        ids = [llm.add_request("a", max_new_tokens=3), llm.add_request("c", Sampling(max_new_tokens=2))]
        steps = [
            [(delta.index, delta.text, bool(delta.completion)) for delta in llm.step()] for _ in range(4)
        ]
        self.assertEqual(ids, [0, 1])
        self.assertEqual(
            steps,
            [[(0, "b", False), (1, "d", False)], [(0, "c", False), (1, "a", True)], [(0, "d", True)], []],
        )
        self.assertFalse(llm.has_unfinished_requests())
        self.assertEqual(llm.decode([*b"hi", tiny.END]), "hi")

    def test_abort_ends_a_running_or_a_waiting_request(self):
        llm = self.cycling("abcd", max_batch=1)
        running, waiting = (llm.add_request("a", **ENDLESS) for _ in range(2))
        last = llm.add_request("b", max_new_tokens=2)
        llm.step(), llm.step()
        for request in (running, waiting, waiting):
            llm.abort(request)
        self.assertEqual(
            {request: (done.text, done.finish_reason) for request, done in self.finish(llm).items()},
            {running: ("bc", "abort"), waiting: ("", "abort"), last: ("cd", "length")},
        )
        llm.abort(last)
        self.assertEqual((llm.step(), llm.stats().cache_bytes_used), ([], 0))
        with self.assertRaisesRegex(ValueError, "LLM.abort: argument 'id': expected one that .*, got 3"):
            llm.abort(3)

    def test_other_calls_share_the_steps_and_keep_their_own_output(self):
        llm = self.cycling("abcd")
        added = llm.add_request("a", max_new_tokens=6)
        stream = llm.generate("b", stream=True, **ENDLESS)
        self.assertEqual(next(stream).text, "c")
        self.assertEqual(llm.generate("c", max_new_tokens=3)[0].text, "dab")
        self.assertEqual([next(stream).text for _ in range(2)], ["d", "a"])
        del stream
        self.assertEqual(self.finish(llm)[added].text, "bcdabc")
        self.assertEqual(llm.stats().running, 0)

    def test_calls_from_threads(self):
        llm = self.cycling("abcd", max_batch=2)

        def generate(prompt):
            return llm.generate(prompt, max_new_tokens=20)[0].text

        with ThreadPoolExecutor(3) as threads:
            texts = list(threads.map(generate, "abcd"))
        self.assertEqual(texts, [("abcd" * 6)[first : first + 20] for first in range(1, 5)])

    def test_a_short_prompt_does_not_wait_for_a_long_one(self):
        llm = self.tiny(max_batched_tokens=32)
        long, short = (llm.add_request(self.prompt(length), **ENDLESS) for length in (400, 4))
        steps = [[delta.index for delta in llm.step()] for _ in range(14)]
        self.assertEqual(steps[:12], [[short]] * 12)
        self.assertCountEqual(steps[13], [short, long])

    def test_no_step_passes_its_budget_of_tokens(self):
        llm, rows = self.tiny(max_batched_tokens=20), []
        run = llm._model.hidden_states
        with mock.patch.object(
            llm._model, "hidden_states", lambda x, *rest: rows.append(len(x)) or run(x, *rest)
        ):
            llm.generate([self.prompt(length) for length in (70, 3, 45)], max_new_tokens=5, guesses=2)
        self.assertEqual(max(rows), 20)

    def test_a_huge_limit_reserves_nothing(self):
        llm = self.tiny(changes={"max_position_embeddings": 2**21})
        llm.add_request([1], **ENDLESS)
        llm.step()
        self.assertLess(llm.stats().cache_bytes_allocated, 10 * llm.stats().cache_bytes_used)

    def test_the_tables_and_the_history_grow_under_a_running_request(self):
        llm, prompt = self.tiny(changes={"max_position_embeddings": 4096}), self.prompt(2040)
        sampling = Sampling(max_new_tokens=24, min_tokens=24, frequency_penalty=0.5, seed=0)
        [completion] = llm.generate([prompt], sampling)
        self.assert_drawn_as_in_a_plain_loop(llm, prompt, sampling, completion.tokens)

    def cached_tokens(self, llm, *prompts, **settings):
        return [done.cached_tokens for done in llm.generate(prompts, **{"max_new_tokens": 1} | settings)]

    def test_whole_pages_of_a_prefix_are_reused(self):
        llm, prompt = self.tiny(), self.prompt(200)
        [first] = llm.generate([prompt], max_new_tokens=70, end_tokens=[])
        other_start = [200, *prompt[1:]]
        prompts = prompt, prompt[:128], prompt[:100] + self.prompt(99), other_start, prompt + first.tokens
        self.assertEqual(self.cached_tokens(llm, *prompts), [192, 64, 64, 0, 256])
        self.assertEqual(llm.stats().cached_tokens, 576)

    def test_prompts_of_one_call_share_a_prefix(self):
        prompts = [self.prompt(130)] * 3
        self.assertEqual(self.cached_tokens(self.tiny(), *prompts), [0, 128, 128])
        self.assertEqual(self.cached_tokens(self.tiny(prefix_caching=False), *prompts), [0, 0, 0])

    def test_4_bit_pages_are_never_reused(self):
        llm, prompt = self.tiny(), self.prompt(200)
        for settings in ({"cache": "quantized"}, {}, {"cache": "quantized"}):
            self.assertEqual(self.cached_tokens(llm, prompt, **settings), [0])

    def test_only_requests_with_the_same_salt_share_a_prefix(self):
        llm, prompt = self.tiny(), self.prompt(200)
        salts = "a", None, "b", "None", "a", "b", None
        hits = [self.cached_tokens(llm, prompt, cache_salt=salt)[0] for salt in salts]
        self.assertEqual(hits, [0, 0, 0, 0, 192, 192, 192])

        def context_hits(*salts):
            chat = [{"role": "user", "content": f"{salts} {'c' * 100}"}]
            samplings = [Sampling(cache_salt=salt, max_new_tokens=1) for salt in salts]
            llm.answer(chat[0]["content"], questions=["?"] * len(salts), sampling=samplings)
            return [self.cached_tokens(llm, chat, cache_salt=salt)[0] for salt in (None, "a", "b")]

        self.assertEqual([context_hits("a", "a"), context_hits("a", "b")], [[0, 64, 0], [0, 0, 0]])

    def test_the_least_recently_used_prefix_is_evicted(self):
        llm, (a, b, c) = self.tiny(max_cache_tokens=320), (self.prompt(130) for _ in range(3))
        hits = [self.cached_tokens(llm, prompt)[0] for prompt in (a, b, a, c, a, b)]
        self.assertEqual(hits, [0, 0, 128, 0, 128, 0])

    def test_counters(self):
        llm = self.tiny(max_cache_tokens=256, max_batch=2)
        for _ in range(3):
            llm.add_request(self.prompt(60), max_new_tokens=100, end_tokens=[])
        llm.step()
        stats = llm.stats()
        self.assertEqual((stats.running, stats.waiting, stats.cache_usage), (2, 1, 0.5))
        self.finish(llm)
        stats = llm.stats()
        self.assertEqual((stats.prompt_tokens, stats.generated_tokens, stats.cache_usage), (180, 300, 0))
        self.assertTrue(stats.preemptions and stats.tokens_per_second and stats.cache_bytes_idle)

    def test_a_bad_request_is_refused_alone_by_its_number(self):
        llm = self.cycling("abcd")
        llm.add_request("a", max_new_tokens=2)
        for prompt, settings in (([999], {}), ("a", {"top_p": 2}), ("a", {"banned_tokens": [999]})):
            with self.assertRaisesRegex(ValueError, "for request 1$"):
                llm.add_request(prompt, **settings)
        with self.assertRaisesRegex(ValueError, r"'logit_bias'.*for prompts\[1\]$"):
            llm.generate(["a", "b"], [Sampling(), Sampling(logit_bias={999: 1})])
        llm.add_request("b", max_new_tokens=2)
        self.assertEqual({id: done.text for id, done in self.finish(llm).items()}, {0: "bc", 1: "cd"})

    def test_an_error_in_a_press_or_a_mask_ends_only_its_request(self):
        llm = self.cycling("abcd")
        for settings, error in (
            ({"press": FailingPress()}, KeyError),
            ({"token_mask": lambda output: [True] * 258 if not output else 1 / 0}, ZeroDivisionError),
            ({"token_mask": lambda output: [0.5]}, ValueError),
            ({"token_mask": lambda output: llm.step()}, RuntimeError),
        ):
            good, bad = llm.add_request("a", max_new_tokens=5), llm.add_request("a", **settings)
            with self.assertRaises(error):
                self.finish(llm)
            completions = self.finish(llm)
            self.assertEqual((completions[good].text, completions[bad].finish_reason), ("bcdab", "abort"))
            self.assertEqual(llm.stats().cache_bytes_used, 0)

    def test_requests_go_on_after_an_interrupted_step(self):
        llm, prompt = self.tiny(), self.prompt(70)
        sampling = Sampling(max_new_tokens=9, temperature=1, seed=3)
        request = llm.add_request(prompt, sampling)
        llm.step(), llm.step()
        llm.add_request(self.prompt(100), max_new_tokens=1)
        with (
            mock.patch.object(llm._model.layers[1], "split", side_effect=KeyboardInterrupt),
            self.assertRaises(KeyboardInterrupt),
        ):
            llm.step()
        self.assert_drawn_as_in_a_plain_loop(llm, prompt, sampling, self.finish(llm)[request].tokens)

    def test_nothing_waits_for_the_cycle_collector(self):
        gc.collect()
        gc.disable()
        self.addCleanup(gc.enable)
        llm, made, start = self.tiny(), weakref.WeakSet(), PagedCache.__init__
        cache = weakref.ref(llm._core.pipeline.runner.cache)
        presses = [None, p.SnapKVPress(0.5, 8), p.DecodingPress(p.KnormPress(), 2, 9)]
        with mock.patch.object(
            PagedCache, "__init__", lambda new, *a, **k: made.add(new) or start(new, *a, **k)
        ):
            for press, kind in itertools.product(presses, ("dynamic", "quantized")):
                llm.generate([self.prompt(70)], press=press, cache=kind, max_new_tokens=5)
                llm.answer("context " * 9, "why?", press=press, cache=kind, max_new_tokens=5)
            llm.compare("context " * 9, presses, max_new_tokens=2)
            llm.logits("text")
        self.assertEqual((len(made), llm.stats().cache_bytes_used), (0, 0))
        del llm
        self.assertIsNone(cache())

    def test_a_progress_bar(self):
        llm = self.tiny()
        for progress in (True, False, None):
            with contextlib.redirect_stderr(io.StringIO()) as printed:
                llm.generate(["a", "b"], max_new_tokens=3, end_tokens=[], progress=progress)
            self.assertRegex(printed.getvalue(), r"2/2 .*6 tokens" if progress else "^$")

    @gpu_only
    def test_steady_steps_are_replayed(self):
        llm = self.tiny()
        for _ in range(3):
            llm.add_request(self.prompt(5), **ENDLESS)
        for _ in range(4):
            llm.step()
        with mock.patch.object(llm._model, "hidden_states", side_effect=AssertionError):
            self.assertEqual([len(llm.step()) for _ in range(20)], [3] * 20)

    @gpu_only
    def test_a_dead_engine_is_not_collected_during_a_capture(self):
        settings = {"max_new_tokens": 8, "end_tokens": []}
        dead, llm = [self.tiny()], self.tiny()
        expected, run = dead[0].generate("a", **settings), llm._model.hidden_states

        def with_garbage(tokens, *others):
            if dead and library().is_capturing(tokens):
                cycle = [dead.pop()]
                cycle.append(cycle)
                del cycle
                self.assertEqual(len([[] for _ in range(10**6)]), 10**6)
            return run(tokens, *others)

        with mock.patch.object(llm._model, "hidden_states", with_garbage):
            self.assertEqual(llm.generate("a", **settings), expected)
        self.assertEqual((dead, gc.isenabled()), ([], True))
