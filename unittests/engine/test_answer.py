import numpy as np

from fastdeploy_ops.engine import LLM
from unittests import paged
from unittests.engine import tiny_models as tiny
from unittests.engine.case import EngineCase

CONTEXT = "".join(map(chr, np.random.default_rng(0).integers(97, 123, 200))) + " "
QUESTIONS = ["Why?", "", "How " * 40, "Why?"]


class NumpyQwen3:
    """The tiny model on a dense cache, which rounds to 4 bits where the quantized cache should."""

    def __init__(self, quantized):
        self.weights = {
            k: v.astype("float32") for k, v in tiny.weights_of(tiny.COMMON | tiny.CONFIGS["qwen3"]).items()
        }
        self.cache, self.packed, self.quantized = np.zeros((2, 2, 0, 2, 64), "float32"), 0, quantized

    def norm(self, x, name):
        return x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-5) * self.weights[f"model.{name}.weight"]

    def project(self, x, name):
        return x @ self.weights[f"model.{name}_proj.weight"].T

    def feed(self, tokens):
        x, before = self.weights["model.embed_tokens.weight"][tokens], self.cache.shape[2]
        angles = (before + np.arange(len(tokens)))[:, None] * 5e4 ** (-np.arange(32) / 32)
        self.cache = np.pad(self.cache, [(0, 0), (0, 0), (0, len(tokens)), (0, 0), (0, 0)])
        for index, (keys, values) in enumerate(self.cache):
            layer = f"layers.{index}"
            normed = self.norm(x, f"{layer}.input_layernorm")
            q, k, v = (self.project(normed, f"{layer}.self_attn.{n}").reshape(len(x), -1, 64) for n in "qkv")
            q, k = self.norm(q, f"{layer}.self_attn.q_norm"), self.norm(k, f"{layer}.self_attn.k_norm")
            q, k = (paged.rotate(heads, np.cos(angles), np.sin(angles)) for heads in (q, k))
            keys[before:], values[before:] = k, v
            out = [paged.attend(q[:, 2 * h : 2 * h + 2], keys[:, h], values[:, h], before) for h in range(2)]
            x = x + self.project(np.hstack(out).reshape(len(x), -1), f"{layer}.self_attn.o")
            normed = self.norm(x, f"{layer}.post_attention_layernorm")
            gate, up = (self.project(normed, f"{layer}.mlp.{name}") for name in ("gate", "up"))
            x = x + self.project(gate / (1 + np.exp(-gate)) * up, f"{layer}.mlp.down")
        if self.quantized and (before == 0 or before - self.packed >= 127):
            self.cache[:, :, self.packed :] = paged.round_trip(self.cache[:, :, self.packed :])
            self.packed = self.cache.shape[2]
        return int((self.weights["lm_head.weight"] @ self.norm(x[-1], "norm")).argmax())

    def answer(self, opening, question, count):
        self.feed([tiny.BEGIN, *opening.encode()])
        tokens = [self.feed(list(question.encode()))]
        while len(tokens) < count and tokens[-1] != tiny.END:
            tokens.append(self.feed(tokens[-1:]))
        return bytes(token for token in tokens if token < 256).decode(errors="replace")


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
                self.assertEqual(result, {"answers": answers[cache]})
        self.assertNotEqual(*answers.values())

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
        self.assertEqual(got, NumpyQwen3(False).answer("user: text", "?;think:", 9))

    def test_without_a_template(self):
        tiny.write_checkpoint(self.folder, "qwen3")
        self.write("tokenizer_config.json", '{"bos_token": "<s>"}')
        got = LLM(self.folder).answer("text", "?", answer_prefix="A", max_new_tokens=9)["answer"]
        self.assertEqual(got, NumpyQwen3(False).answer("text", "?\nA", 9))
        self.write("tokenizer_config.json", "{}")
        llm = LLM(self.folder)
        self.assertEqual(llm.answer("", "?")["answer"], llm.generate("?\n", max_new_tokens=50)[0].text)
        self.assertTrue(llm.answer("", "?" * 300, cache="quantized")["answer"])

    def test_a_long_context_loses_its_end(self):
        llm = self.tiny()
        with self.assertWarnsRegex(UserWarning, "cut from 208 to 17 tokens"):
            cut = llm.answer(CONTEXT, "?", max_context_length=17, max_new_tokens=9)
        self.assertEqual(cut, llm.answer(CONTEXT[:10], "?", max_new_tokens=9))
        with self.assertWarnsRegex(UserWarning, "to 512 tokens"):
            llm.answer(CONTEXT * 3, max_new_tokens=2)

    def test_bad_arguments_are_named(self):
        llm = self.tiny("qwen2")
        for name, arguments in (
            ("questions", {"question": "a", "questions": ["b"]}),
            ("questions", {"questions": "one string"}),
            ("question", {"question": ["a"]}),
            ("context", {"context": None}),
            ("press", {"press": object()}),
            ("cache", {"cache": "static"}),
            ("cache", {"cache": "quantized"}),
            ("max_new_tokens", {"max_new_tokens": -1}),
            ("max_context_length", {"max_context_length": 0}),
        ):
            with self.assertRaisesRegex((ValueError, TypeError), f"^LLM.answer: argument '{name}'.*, got "):
                llm.answer(**{"context": "text", **arguments})
