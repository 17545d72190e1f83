import json

import numpy as np

import fastdeploy_ops as ops
from fastdeploy_ops.engine import Sampling
from unittests.support import tiny_models as tiny
from unittests.support.engine_case import EngineCase
from unittests.support.numpy_model import text_of


class TestGenerate(EngineCase):
    def traffic(self, count):
        rng = np.random.default_rng(5)
        # ASCII, since the output would complete a prompt's unfinished character.
        prompts = [rng.integers(128, size=rng.choice([1, 7, 63, 64, 130])).tolist() for _ in range(count)]
        kinds = (
            {},
            {"temperature": 0.2},
            {"temperature": 1.0, "top_k": 2},
            {"temperature": 0.9, "top_p": 0.5, "min_p": 0.1},
            {"repetition_penalty": 0.7, "frequency_penalty": 0.1, "presence_penalty": -0.4},
        )
        return prompts, [
            Sampling(max_new_tokens=int(rng.integers(0, 45)), seed=2**62 + i, **kinds[i % 5])
            for i in range(count)
        ]

    def test_each_request_gets_the_tokens_of_a_plain_loop(self):
        prompts, samplings = self.traffic(15)
        for limits, guesses, version in (
            ({}, 0, "2.3"),
            ({"max_batch": 1}, 2, "2.4"),
            ({"max_batch": 4}, 5, "2.6"),
            ({"max_cache_tokens": 200}, 3, "2.3"),
        ):
            with self.subTest(limits=limits, guesses=guesses):
                self.addCleanup(ops.set_upstream_version, ops.set_upstream_version(version))
                llm = self.tiny("qwen2", {"head_dim": 64}, **limits)
                completions = llm.generate(prompts, samplings, guesses=guesses)
                for prompt, sampling, completion in zip(prompts, samplings, completions, strict=True):
                    self.assert_drawn_as_in_a_plain_loop(llm, prompt, sampling, completion.tokens)
                    self.assertEqual(completion.text, text_of(completion.tokens))
                saved = sum(max(len(one.tokens) - one.steps, 0) for one in completions)
                self.assertEqual(saved > 0, guesses > 0)

    def test_a_request_joins_while_others_run(self):
        samplings = [Sampling(max_new_tokens=count) for count in (6, 2, 2)]
        deltas = self.tiny(max_batch=2).generate([[1], [2], [3]], samplings, end_tokens=[], stream=True)
        self.assertEqual([delta.index for delta in deltas], [0, 1, 0, 1, 0, 2, 0, 2, 0, 0])

    def test_streams_add_up_to_the_completions(self):
        llm, (prompts, samplings) = self.tiny(), self.traffic(10)
        deltas = list(llm.generate(prompts, samplings, guesses=3, stream=True))
        for index, completion in enumerate(llm.generate(prompts, samplings, guesses=3)):
            streamed = [delta for delta in deltas if delta.index == index]
            self.assertEqual("".join(delta.text for delta in streamed), completion.text)
            self.assertEqual([token for delta in streamed for token in delta.tokens], completion.tokens)
            self.assertEqual(
                [delta.completion for delta in streamed], [None] * (len(streamed) - 1) + [completion]
            )

    def test_seeds(self):
        llm = self.tiny()
        samplings = [Sampling(temperature=1, seed=seed, max_new_tokens=20) for seed in (7, 7, 8, None, None)]
        drawn = [tuple(one.tokens) for one in llm.generate(["a"] * 5, samplings, end_tokens=[])]
        self.assertEqual(drawn[0], drawn[1])
        self.assertEqual(len({*drawn}), 4)

    def test_stops_at_every_place_in_a_speculative_run(self):
        text = "abcdefghij"
        llm, later = self.cycling(text), text * 2
        for guesses in (0, 1, 4, 12):
            for size in (1, 2, 5):
                stops = [later[start : start + size] for start in range(10)]
                samplings = [Sampling(stop=["az", stop]) for stop in stops]
                samplings += [Sampling(stop=[[1, 2], list(stop.encode())]) for stop in stops]
                completions = llm.generate([text] * 20, samplings, guesses=guesses)
                expected = [later[: start + kept] for kept in (0, size) for start in range(10)]
                self.assertEqual([one.text for one in completions], expected)
                self.assertEqual([len(one.tokens) for one in completions], [*range(size, size + 10)] * 2)
                self.assertEqual({one.finish_reason for one in completions}, {"stop"})

    def test_the_first_of_a_stop_an_end_token_and_the_limit_wins(self):
        llm = self.cycling("abcdefgh")
        for guesses in (0, 6):
            for settings, text, reason in (
                ({"stop": [b"bc"], "end_tokens": b"e"}, "abc", "stop"),
                ({"stop": "de", "end_tokens": b"e"}, "abcd", "stop"),
                ({"stop": ["cd", "bcd"]}, "a", "stop"),
                ({"stop": "de", "max_new_tokens": 4}, "abcd", "length"),
                ({"stop": "de", "max_new_tokens": 5}, "abc", "stop"),
                ({"max_new_tokens": 0}, "", "length"),
                ({"end_tokens": b"a"}, "", "stop"),
            ):
                [completion] = llm.generate("abcdefgh", guesses=guesses, **settings)
                self.assertEqual((completion.text, completion.finish_reason), (text, reason), settings)

    def test_a_stream_holds_back_half_a_character_or_stop(self):
        llm = self.cycling("a日bcd")
        deltas = llm.generate("d", max_new_tokens=10, stop="bcx", stream=True)
        self.assertEqual(
            [delta.text for delta in deltas], ["a", "", "", "日", "", "", "bcd", "a", "", "\ufffd"]
        )

    def test_bytes_that_make_no_whole_text_still_stream(self):
        llm, pieces = self.tiny(), [b"\xe6", b"\x97", b"\xa5", b"\xff", b"\xf0\x9f", "日".encode() + b"\xe6"]
        for _ in range(5):
            forced = b"".join(pieces[index] for index in self.rng.integers(len(pieces), size=90))
            masks = np.eye(tiny.VOCAB, dtype=bool)[list(forced)]
            settings = {
                "token_mask": lambda output, masks=masks: masks[len(output)],
                "max_new_tokens": len(forced),
            }
            texts = [delta.text for delta in llm.generate("a", stream=True, **settings)]
            self.assertEqual("".join(texts), forced.decode(errors="replace"))
        deltas = llm.generate("a", logit_bias={0xFF: 99}, max_new_tokens=200, stream=True)
        self.assertLess(max(len(delta.text) for delta in deltas), 20)

    def test_a_special_token_as_a_stop_string(self):
        [completion] = self.cycling([*b"ab", tiny.BEGIN, *b"cd"]).generate("d", stop="<s>")
        self.assertEqual((completion.text, completion.finish_reason), ("ab", "stop"))

    def test_a_prompt_that_ends_inside_a_character(self):
        [completion] = self.cycling("a日bcd").generate([list("a日".encode()[:-1])], max_new_tokens=3)
        self.assertEqual(completion.text, "日bc")

    def test_the_models_window_ends_a_request(self):
        completions = self.tiny().generate(
            [[5] * 510, [5] * 512], end_tokens=[], guesses=4, max_new_tokens=2**31 - 1
        )
        self.assertEqual(
            [(len(one.tokens), one.finish_reason) for one in completions], [(3, "length"), (1, "length")]
        )

    def test_end_tokens_come_from_the_generation_config(self):
        self.write("generation_config.json", json.dumps({"eos_token_id": [3, ord("c")]}))
        self.assertEqual(self.cycling("abcd").generate("d")[0].text, "ab")

    def test_an_overflowing_request_harms_no_other(self):
        expected = self.tiny().generate([[1, 2]], max_new_tokens=9)
        llm = self.tiny()
        row = llm._model.embeddings[tiny.BEGIN]
        row.copy_(self.tensor(np.full_like(row.numpy(), np.nan)), True)
        self.assertNotIn(tiny.BEGIN, expected[0].tokens)
        bad, good = llm.generate([[tiny.BEGIN], [1, 2]], max_new_tokens=9)
        self.assertEqual((bad.finish_reason, bad.tokens), ("invalid", []))
        self.assertEqual([good], expected)

    def test_chats_go_through_the_template(self):
        llm, chat = self.tiny(), [{"role": "user", "content": " hi "}]
        self.assertEqual(*llm.generate([chat, [tiny.BEGIN, *b"user: hi;say:"]], max_new_tokens=9))
        with self.assertRaisesRegex(ValueError, "refused the messages: no tools here"):
            llm.generate([[{"role": "tool", "content": ""}]])

    def test_bad_arguments_are_named_before_any_step(self):
        llm = self.tiny(max_cache_tokens=300)
        self.assertEqual(llm.generate([]), [])
        for prompts, settings, pattern in (
            (["a", ""], {}, r"'prompts\[1\]': expected 1 to 512 tokens"),
            ([[1] * 513], {}, "1 to 512 tokens"),
            ([[1] * 200], {}, "max_cache_tokens = 300"),
            ([[1, 258]], {}, "from 0 to 257"),
            ([[1.5]], {}, "an integer"),
            ([1, 2], {}, "a list of token ids"),
            (None, {}, "'prompts'"),
            ([[{"text": "a"}]], {}, "role and content"),
            ("a", {"sampling": [Sampling()] * 2}, "'sampling'"),
            ("a", {"sampling": {}}, "'sampling'"),
            ("a", {"temperature": float("nan")}, "'temperature'"),
            ("a", {"top_p": 2}, "'top_p'"),
            ("a", {"top_k": 0.5}, "'top_k'"),
            ("a", {"max_new_tokens": -1}, "'max_new_tokens'"),
            ("a", {"seed": 2**63}, "'seed'"),
            ("a", {"stop": ""}, "'stop'"),
            ("a", {"stop": [5]}, "'stop'"),
            ("a", {"guesses": -1}, "'guesses'"),
            ("a", {"end_tokens": 5}, "'end_tokens'"),
            ("a", {"max_tokens": 5}, "'max_tokens'"),
        ):
            with self.subTest(pattern), self.assertRaisesRegex((ValueError, TypeError), f"{pattern}.*, got "):
                llm.generate(prompts, **settings, stream=True)
        for options in (
            {"dtype": "float32" if self.on_gpu else "float16"},
            {"max_batch": 0},
            {"max_cache_tokens": 0},
        ):
            with self.assertRaisesRegex(ValueError, f"^LLM: argument '{min(options)}'"):
                self.tiny(**options)
