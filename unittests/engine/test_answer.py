import json

import numpy as np

from fastdeploy_ops import presses as p
from unittests.support import tiny_models as tiny
from unittests.support.engine_case import EngineCase
from unittests.support.numpy_model import NumpyQwen3
from unittests.support.places import cpu_only

CONTEXT = "".join(map(chr, np.random.default_rng(0).integers(97, 123, 200))) + " "
QUESTIONS = ["Why?", "", "How " * 40, "Why?"]


class TestAnswer(EngineCase):
    def test_both_caches_match_numpy_for_each_question_alone(self):
        answers = {}
        for cache in ("dynamic", "quantized"):
            answers[cache] = [
                NumpyQwen3(cache == "quantized").answer(f"user: {CONTEXT}", f"{question};say:It is", 30)
                for question in QUESTIONS
            ]
            for limits in ({}, {"max_batch": 2}, {"max_cache_tokens": 420}):
                result = self.tiny(**limits).answer(
                    CONTEXT, questions=QUESTIONS, answer_prefix="It is", cache=cache, max_new_tokens=30
                )
                self.assertEqual(list(result), ["answers"])
                for text, expected in zip(result["answers"], answers[cache], strict=True):
                    self.assert_reply(text, expected)
        self.assertNotEqual(*([reply.text for reply in replies] for replies in answers.values()))

    def test_pools_have_room_at_every_block_boundary(self):
        llm = self.tiny()
        for context, question in ((0, 0), (56, 58), (57, 59), (58, 121), (121, 122), (185, 123), (5, 187)):
            arguments = {"questions": ["q" * question] * 2, "cache": "quantized", "max_new_tokens": 12}
            self.assertEqual(*llm.answer("c" * context, **arguments)["answers"])

    def test_the_result_follows_the_way_of_asking(self):
        llm = self.tiny()
        [empty] = llm.answer("text", questions=[""], max_new_tokens=5)["answers"]
        self.assertEqual(llm.answer("text", max_new_tokens=5), {"answer": empty})
        self.assertEqual(llm.answer("text", questions=[]), {"answers": []})
        self.assertEqual(llm.answer("text", question="?", max_new_tokens=0), {"answer": ""})

    def test_thinking_reaches_the_template(self):
        got = self.tiny().answer("text", "?", enable_thinking=True, max_new_tokens=9)["answer"]
        self.assert_reply(got, NumpyQwen3(False).answer("user: text", "?;think:", 9))

    def test_without_a_template(self):
        tiny.write_checkpoint(self.folder, "qwen3")
        self.write("tokenizer_config.json", '{"bos_token": "<s>"}')
        got = self.load(self.folder).answer("text", "?", answer_prefix="A", max_new_tokens=9)["answer"]
        self.assert_reply(got, NumpyQwen3(False).answer("text", "?\nA", 9))
        self.write("tokenizer_config.json", "{}")
        llm = self.load(self.folder)
        self.assertEqual(llm.answer("", "?")["answer"], llm.generate("?\n", max_new_tokens=50)[0].text)
        self.assertTrue(llm.answer("", "?" * 300, cache="quantized")["answer"])

    def test_a_long_context_loses_its_end(self):
        llm = self.tiny()
        with self.assertWarnsRegex(UserWarning, "cut from 208 to 17 tokens"):
            cut = llm.answer(CONTEXT, "?", max_context_length=17, max_new_tokens=9)
        self.assertEqual(cut, llm.answer(CONTEXT[:10], "?", max_new_tokens=9))

    def test_by_default_a_context_is_kept_whole_or_refused(self):
        expected = self.tiny().answer(CONTEXT, "?", max_new_tokens=9)
        settings = json.loads((self.folder / "qwen3/tokenizer_config.json").read_text())
        self.write("qwen3/tokenizer_config.json", json.dumps(settings | {"model_max_length": 100}))
        llm = self.load(self.folder / "qwen3")
        self.assertEqual(llm.answer(CONTEXT, "?", max_new_tokens=9), expected)
        for context, question in ((CONTEXT * 3, "?"), (CONTEXT * 2, "?" * 100)):
            with self.assertRaisesRegex(ValueError, "'context': expected at most 512 tokens"):
                llm.answer(context, question)

    def test_an_answer_ends_with_the_window(self):
        llm, context = self.tiny(), "c" * 495
        for press in (None, p.KnormPress(0), p.FinchPress(0), p.DecodingPress(p.KnormPress())):
            [done] = llm.answer(context, "?", press=press, end_tokens=[], logprobs=0)["completions"]
            self.assertEqual((done.prompt_tokens, len(done.tokens), done.finish_reason), (508, 4, "length"))
        self.assertEqual(llm.compare("c" * 499, [p.KnormPress(0.5)], "?", divergence=True)[0]["answer"], "")

    @cpu_only
    def test_the_4_bit_cache_needs_wide_heads(self):
        with self.assertRaisesRegex(ValueError, "^LLM.answer: argument 'cache'.* no multiple of 64, got "):
            self.tiny("qwen2").answer("text", cache="quantized")

    def test_bad_arguments_are_named(self):
        llm = self.tiny()
        for name, arguments in (
            ("questions", {"question": "a", "questions": ["b"]}),
            ("questions", {"questions": "one string"}),
            ("question", {"question": ["a"]}),
            ("context", {"context": None}),
            ("press", {"press": object()}),
            ("cache", {"cache": "static"}),
            ("max_new_tokens", {"max_new_tokens": -1}),
            ("max_context_length", {"max_context_length": 0}),
        ):
            with self.assertRaisesRegex((ValueError, TypeError), f"^LLM.answer: argument '{name}'.*, got "):
                llm.answer(**{"context": "text", **arguments})
