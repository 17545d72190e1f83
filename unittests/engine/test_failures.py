"""Whatever befalls one request or one step, the other requests get their output."""

import asyncio
import contextlib
import itertools
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np

from fastdeploy_ops import presses as p
from fastdeploy_ops.engine import Sampling
from fastdeploy_ops.engine._core.request import Request
from fastdeploy_ops.engine._scheduler.block_manager import BlockManager
from fastdeploy_ops.engine._text.tokenizer import Text
from unittests.support import tiny_models as tiny
from unittests.support.engine_case import EngineCase
from unittests.support.faults import EFFORT, Countdown, at_each_line
from unittests.support.places import cpu_only

ENDLESS = {"max_new_tokens": 10**6, "end_tokens": []}
# A wait this long means that a thread is stuck.
PATIENCE = 60


class FailingPress(p.Press):
    def __init__(self, error):
        self.error = error

    def after_prefill(self, layer):
        raise self.error("from the press")


def failing_after(tokens):
    return lambda output: None if len(output) < tokens else 1 / 0


class TestFailures(EngineCase):
    def drain(self, llm, errors=()):
        """Return the completions by id, and what the steps raised."""
        deltas, raised = [], []
        while llm.has_unfinished_requests():
            try:
                deltas += llm.step()
            except errors as error:
                raised.append(error)
        return {index: done for (index, _), done in self.completions_of(deltas).items()}, raised

    def test_an_interrupt_at_any_line_changes_no_output(self):
        llm, threads = self.cycling("a日bcd", prefix_caching=False), ThreadPoolExecutor(1)
        self.addCleanup(threads.shutdown, wait=False)

        def serve(visit):
            llm.add_request("da", max_new_tokens=5, logprobs=1, prompt_logprobs=0, stop="bx")
            llm.add_request("cda日", max_new_tokens=4, guesses=2, token_mask=lambda _: None)
            llm.add_request("b", max_new_tokens=0)
            llm.add_request("bcd", max_new_tokens=3, press=p.KnormPress(0.5))
            llm.add_request("b", max_new_tokens=2, token_mask=failing_after(1))
            deltas, interrupts = [], 0
            while llm.has_unfinished_requests():
                try:
                    with contextlib.suppress(ZeroDivisionError), at_each_line(visit):
                        deltas += llm.step()
                except KeyboardInterrupt:
                    interrupts += 1
            self.assertEqual(llm.stats().cache_bytes_used, 0)
            # Nothing may stay locked against other threads.
            threads.submit(llm.abort, 0).result(PATIENCE)
            return interrupts, [
                (
                    done.text,
                    done.tokens,
                    done.finish_reason,
                    [[*entry] for entry in done.logprobs or ()],
                    len(done.prompt_logprobs or ()),
                )
                for done in self.completions_of(deltas).values()
            ]

        llm._core.overlaps = True
        serve(lambda *_: None)
        lines = []
        _, expected = serve(lambda *line: lines.append(line))
        self.assertEqual([text for text, *_ in expected], ["日bc", "bcda", "", "a\ufffd", "c"])
        # Each line of the code that outlasts a step is tried, and a sample of the others.
        last_visits = {line: moment for moment, line in enumerate(lines)}
        lasting = [moment for (file, _), moment in last_visits.items() if self.is_lasting(file)]
        sampled = self.rng.choice(len(lines), min(40 * EFFORT, len(lines)), replace=False).tolist()
        for moment in lasting + sampled:
            interrupts, outputs = serve(Countdown(moment))
            self.assertEqual(outputs, expected, lines[moment])
            self.assertLessEqual(interrupts, 1)
        self.assertGreater(len(lasting), 150)

    @staticmethod
    def is_lasting(file):
        return any(part in file for part in ("/_core/", "/_added", "/_llm", "/detokenizer"))

    def test_an_interrupt_while_it_recovers_from_another(self):
        llm = self.cycling("abcd")
        for moment in range(0, 300, 7):
            request = llm.add_request("a", max_new_tokens=6, stop="x")
            deltas = llm.step()
            for fault in (Countdown(8, within="/_core/request"), Countdown(moment)):
                with contextlib.suppress(KeyboardInterrupt), at_each_line(fault):
                    deltas += llm.step()
            while llm.has_unfinished_requests():
                deltas += llm.step()
            self.assertEqual(self.completions_of(deltas)[request, 0].text, "bcdabc")

    def limiting_rows(self, llm, most):
        run = llm._model.hidden_states

        def limited(tokens, *others):
            if len(tokens) > most:
                raise MemoryError("no room")
            return run(tokens, *others)

        llm._core.pipeline.runner.graphs = None
        return mock.patch.object(llm._model, "hidden_states", limited)

    def test_a_request_that_runs_out_of_memory_ends_by_name(self):
        llm = self.cycling("abcd")
        first = llm.add_request("a", max_new_tokens=9)
        deltas = llm.step()
        large, last = llm.add_request("a" * 300, cache="quantized"), llm.add_request("b", max_new_tokens=3)
        with self.limiting_rows(llm, 200):
            with self.assertRaisesRegex(MemoryError, "request 1 ran out of memory at 300 tokens.*no room"):
                for _ in range(9):
                    deltas += llm.step()
            while llm.has_unfinished_requests():
                deltas += llm.step()
            completions = self.completions_of(deltas)
            self.assertEqual(
                [completions[id, 0].text for id in (first, large, last)], ["bcdabcdab", "", "cda"]
            )
            self.assertIsInstance(completions[large, 0].error, MemoryError)

            with self.assertLogs("fastdeploy_ops.engine"):
                good, bad = llm.generate(["a", "a" * 300], cache="quantized", max_new_tokens=2)
            self.assertEqual((good.text, bad.finish_reason), ("bc", "abort"))
            self.assertIn("LLM.generate: prompts[1] ran out", str(bad.error))
            with self.assertRaisesRegex(MemoryError, "LLM.answer: question 0"):
                llm.answer("a" * 300, questions=["a"] * 3, cache="quantized")

    def test_requests_that_run_out_of_memory_only_together_all_end_well(self):
        llm = self.cycling("abcd", prefix_caching=False)
        with self.limiting_rows(llm, 150):
            completions = llm.generate(["a" * 100] * 6, max_new_tokens=7)
        self.assertEqual({done.text for done in completions}, {"bcdabcd"})

    def test_any_error_that_comes_back_ends_its_request(self):
        llm = self.cycling("abcd")
        for error in (MemoryError, OSError):
            good = llm.add_request("a", max_new_tokens=5)
            bad = llm.add_request("b", max_new_tokens=5, prompt_logprobs=0, seed=1)
            other = llm.add_request("dab", max_new_tokens=5, prompt_logprobs=0)
            with mock.patch("fastdeploy_ops.engine._runner.runner.score_prompt", side_effect=error):
                completions, raised = self.drain(llm, error)
            self.assertEqual([completions[id].text for id in (good, bad, other)], ["bcdab", "cdabc", ""])
            self.assertIs(raised[-1], completions[other].error)

    def test_an_error_on_the_host_is_blamed_too(self):
        llm = self.cycling("abcd")
        for owner, name in ((Request, "add"), (BlockManager, "admit")):
            method = getattr(owner, name)

            def failing(self, *arguments, method=method):
                sequence = self.sequence if isinstance(self, Request) else arguments[0]
                if sequence.prompt_length == 2:
                    raise MemoryError
                return method(self, *arguments)

            with mock.patch.object(owner, name, failing), self.assertLogs("fastdeploy_ops.engine"):
                completions = llm.generate(["a", "ab", "abc"], max_new_tokens=3)
            self.assertEqual([done.text for done in completions], ["bcd", "", "dab"])

    def test_a_press_that_fails_for_one_prompt_of_a_batch(self):
        llm, score = self.cycling("abcd"), p.KnormPress._score

        def failing(press, heads):
            return 1 / 0 if 7 in heads.lengths else score(press, heads)

        with mock.patch.object(p.KnormPress, "_score", failing), self.assertLogs("fastdeploy_ops.engine"):
            completions = llm.generate(["a" * 6, "a" * 7, "a" * 8], press=p.KnormPress(0.5), max_new_tokens=3)
        self.assertEqual([done.text for done in completions], ["bcd", "", "bcd"])

    def test_one_prompt_of_a_call_fails_alone(self):
        llm, good = self.cycling("abcd"), Sampling(max_new_tokens=5)
        for sampling, press, text, error in (
            (Sampling(token_mask=failing_after(2)), None, "bc", ZeroDivisionError),
            (good, FailingPress(KeyError), "", KeyError),
            (good, FailingPress(asyncio.CancelledError), "", asyncio.CancelledError),
            (
                Sampling(token_mask=mock.Mock(side_effect=asyncio.CancelledError)),
                None,
                "",
                asyncio.CancelledError,
            ),
            (good, FailingPress(MemoryError), "", MemoryError),
        ):
            arguments = {"sampling": [good, sampling, good], "press": [None, press, None]}
            with self.assertLogs("fastdeploy_ops.engine") as logs:
                completions = llm.generate(["a"] * 3, **arguments)
                streamed = self.completions_of(llm.generate(["a"] * 3, stream=True, **arguments))
                answered = llm.answer("context", questions=["a"] * 3, **arguments)
            self.assertIn("1 of 3 requests failed. The first was prompts[1]", logs.output[0])
            self.assertEqual([done.text for done in completions], ["bcdab", text, "bcdab"])
            self.assertEqual(list(streamed.values()), completions)
            self.assertEqual([type(done.error) for done in completions], [type(None), error, type(None)])
            self.assertEqual([answer is None for answer in answered["answers"]], [False, True, False])
            self.assertIsInstance(answered["errors"][1], error)
            self.assertRaises(error, llm.generate, "a", sampling, press=press)

    def test_one_press_of_a_comparison_fails_alone(self):
        llm, presses = self.tiny(), [p.KnormPress(0.5), FailingPress(KeyError)]
        [expected] = llm.compare("context", presses[:1], max_new_tokens=4, divergence=True)
        with self.assertLogs("fastdeploy_ops.engine"):
            good, bad = llm.compare("context", presses, max_new_tokens=4, divergence=True)
        self.assertEqual((good["answer"], bad["answer"]), (expected["answer"], None))
        self.assertAlmostEqual(good["kl_divergence"], expected["kl_divergence"], 3)
        self.assertIsInstance(bad["error"], KeyError)

    def test_guesses_do_not_change_where_a_mask_ends_a_request(self):
        llm = self.cycling("abcd")

        def eight_tokens(output):
            return np.full(tiny.VOCAB, len(output) < 8)

        def fails_off_the_path(output):
            return None if bytes(output) == b"bcdabcdab"[: len(output)] else 1 / 0

        for guesses in (0, 1, 3, 7):
            [done] = llm.generate("abcdabcdabcda", token_mask=eight_tokens, guesses=guesses)
            self.assertEqual((done.text, done.finish_reason), ("bcdabcda", "invalid"))
            [done] = llm.generate(
                "abcxabxa", token_mask=fails_off_the_path, guesses=guesses, max_new_tokens=9
            )
            self.assertEqual((done.text, done.error), ("bcdabcdab", None))
            request = llm.add_request("abcdabcdabcda", token_mask=failing_after(6), guesses=guesses)
            self.assertEqual(self.drain(llm, ZeroDivisionError)[0][request].text, "bcdabc")

    def test_no_call_waits_for_a_step_in_another_thread(self):
        llm, inside, go_on = self.cycling("abcd", max_batch=1), threading.Event(), threading.Event()

        def blocking(_):
            inside.set()
            self.assertTrue(go_on.wait(PATIENCE))

        endless = llm.add_request("a", token_mask=blocking, **ENDLESS)
        with ThreadPoolExecutor(1) as threads:
            waiting = threads.submit(llm.generate, "b", max_new_tokens=2)
            self.assertTrue(inside.wait(PATIENCE))
            llm.abort(endless)
            llm.add_request("c", max_new_tokens=1)
            self.assertEqual(llm.stats().waiting, 2)
            go_on.set()
            self.assertEqual(waiting.result(PATIENCE)[0].text, "cd")
        completions, _ = self.drain(llm)
        self.assertEqual(
            [(done.text, done.error) for done in completions.values()], [("b", None), ("d", None)]
        )

    def test_no_step_waits_for_a_tokenizer_in_another_thread(self):
        llm, inside, go_on, encode = self.cycling("abcd"), threading.Event(), threading.Event(), Text.encode

        def slow(text, *arguments, **keywords):
            inside.set()
            self.assertTrue(go_on.wait(PATIENCE))
            return encode(text, *arguments, **keywords)

        with mock.patch.object(Text, "encode", slow), ThreadPoolExecutor(1) as threads:
            adding = threads.submit(llm.add_request, "a", max_new_tokens=1)
            self.assertTrue(inside.wait(PATIENCE))
            first = llm.add_request([*b"b"], max_new_tokens=2)
            self.assertEqual(self.drain(llm)[0][first].text, "cd")
            go_on.set()
            self.assertEqual(adding.result(PATIENCE), 1)

    @cpu_only
    def test_a_real_lack_of_memory(self):
        folder = tiny.write_checkpoint(self.folder / "wide", "qwen3", {"max_position_embeddings": 2**21})
        script = f"""
            import resource, psutil
            from fastdeploy_ops.engine import LLM
            llm = LLM({str(folder)!r})
            [expected] = llm.generate([[1, 2]], max_new_tokens=20)
            limit = psutil.Process().memory_info().vms + (256 << 20)
            resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
            small, large, other = llm.generate([[1, 2], [3] * 400_000, [1, 2]], max_new_tokens=20)
            print(small == expected == other, str(large.error)[:42])
        """
        self.assertEqual(
            self.python(self.write("script.py", script)).splitlines()[-1],
            "True LLM.generate: prompts[1] ran out of memory",
        )

    def test_the_work_of_a_call_grows_no_faster_than_the_queue(self):
        def lines_of_each_call(waiting):
            llm, counts = self.cycling("abcd", max_batch=2), []
            stream = llm.generate([[*b"a"]] * waiting, stream=True, **ENDLESS)
            next(stream)
            ids = [llm.add_request([*b"a"], **ENDLESS) for _ in range(waiting)]
            calls = [llm.step, llm.step, llm.stats, lambda: llm.abort(ids[-1]), stream.close]
            calls.append(lambda: llm.answer("a", questions=["b"] * waiting, max_new_tokens=0))
            for call in calls:
                lines = itertools.count()
                with at_each_line(lambda *_, lines=lines: next(lines)):
                    call()
                counts.append(next(lines))
            return np.array(counts)

        np.testing.assert_array_less(lines_of_each_call(300), 10 * lines_of_each_call(30))
