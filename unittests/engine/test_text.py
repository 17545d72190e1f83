"""Chats, tokenizers and stops as they are published."""

import itertools

import numpy as np

from fastdeploy_ops import presses
from fastdeploy_ops.engine import Sampling
from unittests.support import tiny_models as tiny
from unittests.support.engine_case import EngineCase

EOT, SPACE, STOP, SPACED_STOP, A, B = range(258, 264)
SENTENCEPIECE = {"config": {"vocab_size": 264}, "tokenizer": tiny.sentencepiece_tokenizer()}
HI = [{"role": "user", "content": "Hi"}]


def ids(*parts):
    """The byte tokenizer's, from texts and single ids."""
    return [token for part in parts for token in (part.encode() if isinstance(part, str) else [part])]


class TestChats(EngineCase):
    def with_template(self, template):
        tiny.write_checkpoint(self.folder, "qwen3")
        self.write("chat_template.jinja", template)
        return self.load(self.folder)

    def assert_prompt(self, llm, prompt, expected, **keywords):
        """The logprobs of a prompt are keyed by its tokens, but for the first."""
        [done] = llm.generate([prompt], max_new_tokens=1, prompt_logprobs=0, **keywords)
        self.assertEqual([token for logprobs in done.prompt_logprobs[1:] for token in logprobs], expected[1:])

    def test_generation_blocks_and_absent_tools(self):
        llm = self.with_template(
            "[{% if tools is not none %}tools:{{ tools | map(attribute='name') | join }}{% endif %}]"
            "{% for m in messages %}{% generation %}{{ m.content }}{% endgeneration %}{% endfor %}"
        )
        self.assert_prompt(llm, HI, ids("[]Hi"))
        self.assert_prompt(llm, HI, ids("[tools:add]Hi"), tools=[{"name": "add"}])

    def test_content_in_parts(self):
        llm, parts = self.tiny(), [{"type": "text", "text": "H"}, {"type": "text", "text": "i"}]
        self.assert_prompt(llm, [{"role": "user", "content": parts}], ids(tiny.BEGIN, "user: Hi;say:"))
        with self.assertRaisesRegex(ValueError, "content whose parts are all text, got .*image"):
            llm.generate([[{"role": "user", "content": [{"type": "image"}]}]])

    def test_a_turn_with_only_tool_calls(self):
        llm = self.with_template(
            "{% for m in messages %}{{ m.content or m.tool_calls[0].name }};{% endfor %}"
        )
        self.assert_prompt(llm, [*HI, {"role": "assistant", "tool_calls": [{"name": "add"}]}], ids("Hi;add;"))

    def test_variables_reach_the_template(self):
        llm = self.with_template("{{ messages[0].content }},{{ enable_thinking }},{{ tone }}")
        self.assert_prompt(llm, HI, ids("Hi,,"))
        self.assert_prompt(llm, HI, ids("Hi,False,"), enable_thinking=False)
        self.assert_prompt(llm, HI, ids("Hi,,dry"), chat_template_kwargs={"tone": "dry"})
        request = llm.add_request(HI, max_new_tokens=1, enable_thinking=True)
        self.assertEqual(self.finish(llm)[request].prompt_tokens, len("Hi,True,"))
        with self.assertRaisesRegex(TypeError, "'tools': expected a list of tools, got 'add'"):
            llm.generate([HI], tools="add")

    def test_continuing_the_last_turn(self):
        chat, expected = [*HI, {"role": "assistant", "content": "Well"}], "user: Hi;assistant: Well"
        llm, keywords = self.tiny(), {"continue_final_message": True}
        for spelling in (
            keywords,
            keywords | {"add_generation_prompt": False},
            {"chat_template_kwargs": keywords},
        ):
            self.assert_prompt(llm, chat, ids(tiny.BEGIN, expected), **spelling)
        self.assert_prompt(llm, chat, ids(tiny.BEGIN, expected, ";"), add_generation_prompt=False)

    def test_a_special_token_in_a_role_a_tool_or_its_call_stays_text(self):
        llm = self.with_template(
            "[{{ messages[0].role }}{{ messages[0].tool_calls | tojson }}{{ tools | tojson }}"
        )
        chat = [{"role": "</s>", "tool_calls": [{"</s>": "<s>"}]}]
        self.assert_prompt(llm, chat, ids('[</s>[{"</s>": "<s>"}][{"a": "</s>"}]'), tools=[{"a": "</s>"}])

    def test_a_special_token_in_a_message_stays_text(self):
        llm, chat = self.tiny(), [{"role": "user", "content": "a</s>b"}]
        self.assert_prompt(llm, chat, ids(tiny.BEGIN, "user: a</s>b;say:"))
        opened = ids(tiny.BEGIN, "user: a", tiny.END, "b;say:")
        self.assert_prompt(llm, chat, opened, allow_special_tokens=True)
        self.assert_prompt(llm, "a</s>b", ids("a", tiny.END, "b"))
        halves = [{"role": "user", "content": [{"text": "a</"}, {"text": "s>b"}]}]
        self.assert_prompt(llm, halves, ids(tiny.BEGIN, "user: a</s>b;say:"))

    def test_a_special_token_in_a_context_or_question_stays_text(self):
        llm = self.tiny()
        for press in (None, presses.KnormPress(0.2)):
            for context, question in (("a long context</s>", "b"), ("a long context", "</s>b")):
                counts = [
                    llm.answer(context, question, press=press, logprobs=0, allow_special_tokens=allows)[
                        "completions"
                    ][0].prompt_tokens
                    for allows in (False, True)
                ]
                whole = len(ids(tiny.BEGIN, "user: a long context</s>b;say:"))
                self.assertEqual(counts, [whole, whole - 3])

    def test_text_around_a_special_token_is_split_as_without_one(self):
        """A SentencePiece tokenizer would put a space before each part that is encoded apart."""
        template = {"chat_template": "<s>{{ messages[0].content }}</s>"}
        llm = self.cycling([A, B], SENTENCEPIECE | {"tokenizer_config": template})
        expected = ids(tiny.BEGIN, SPACE, A, "<eot>", B, tiny.END)
        self.assert_prompt(llm, [{"role": "user", "content": "a<eot>b"}], expected)

    def test_one_chat_needs_no_outer_list(self):
        llm = self.tiny()
        self.assertEqual(llm.generate(HI, max_new_tokens=3), llm.generate([HI], max_new_tokens=3))
        for wrong in ({"prompt": "Hi"}, HI[0]):
            with self.assertRaisesRegex(TypeError, r"'prompts': expected .*\[\{'role': 'user'"):
                llm.generate(wrong)

    def test_a_template_for_tools(self):
        named = "additional_chat_templates/tool_use.jinja"
        for default in ("chat_template.jinja", None):
            tiny.write_checkpoint(self.folder, "qwen3")
            (self.folder / "chat_template.jinja").unlink(missing_ok=True)
            if default:
                self.write(default, tiny.TEMPLATE)
            self.write(named, "\N{BYTE ORDER MARK}[{{ tools[0].name }}]{{ messages[0].content }}")
            llm = self.load(self.folder)
            self.assert_prompt(llm, HI, ids("[add]Hi"), tools=[{"name": "add"}])
            self.assert_prompt(llm, HI, ids(tiny.BEGIN, "user: Hi;say:"))

    def test_a_turn_marker_that_is_not_special_stays_text(self):
        files = {
            "config": {"vocab_size": 259},
            "tokenizer": tiny.with_added(tiny.byte_tokenizer(), 258, ["<user>"]),
            "tokenizer_config": {"chat_template": "<s><user>{{ messages[0].content }}"},
        }
        chat = [{"role": "user", "content": "a<user>b"}]
        self.assert_prompt(self.cycling("ab", files), chat, ids(tiny.BEGIN, 258, "a<user>b"))


class TestEnds(EngineCase):
    def test_the_tokenizers_end_token_ends_a_request(self):
        llm = self.cycling([A, B, EOT], SENTENCEPIECE | {"tokenizer_config": {"eos_token": "<eot>"}})
        [done] = llm.generate([[A]])
        self.assertEqual((done.tokens, done.finish_reason), ([B], "stop"))
        self.assertEqual(llm.generate([[A]], end_tokens=[], max_new_tokens=3)[0].tokens, [B, EOT, A])

    def test_a_stop_with_a_special_token_is_found_however_it_is_split(self):
        for stop_token in (STOP, SPACED_STOP, ord(".")):
            llm = self.cycling([A, B, stop_token, EOT], SENTENCEPIECE)
            for guesses in (0, 3):
                [done] = llm.generate([[A, B, stop_token, EOT, A]], stop=".<eot>", guesses=guesses)
                self.assertEqual((done.tokens, done.finish_reason), ([B, stop_token, EOT], "stop"))
            self.assertEqual(llm.generate([[A]], stop="b<eot>", max_new_tokens=9)[0].finish_reason, "length")

    def test_byte_fallback(self):
        for prompt, output, expected in (
            ("中文", ids("\n好"), "\n好"),
            ([A], ids("好", 0xFF, B), "好\N{REPLACEMENT CHARACTER}b"),
            ([A], ids("好", 0xFF, "b"), "好\N{REPLACEMENT CHARACTER}b"),
        ):
            last = prompt.encode()[-1] if isinstance(prompt, str) else prompt[-1]
            llm = self.cycling([last, *output], SENTENCEPIECE)
            deltas = [*llm.generate([prompt], max_new_tokens=len(output), stream=True)]
            self.assertEqual(deltas[-1].completion.tokens, output)
            texts = "".join(delta.text for delta in deltas), deltas[-1].completion.text, llm.decode(output)
            self.assertEqual(texts, (expected,) * 3)

    def test_any_tokens_stream_as_their_bytes_decode(self):
        """A mask dictates the tokens: whole characters, stray bytes, pieces and special tokens."""
        pieces = {byte: bytes([byte]) for byte in range(256)} | {tiny.BEGIN: b""}
        words = {EOT: b"", SPACE: b" ", STOP: b".", SPACED_STOP: b" .", A: b"a"}
        runs = [
            *map(ids, ("好", "é", "😀", "\n", " ", "x", "\N{REPLACEMENT CHARACTER}")),
            [0xFF],
            [0xE5],
            [0xA5],
        ]
        for files, extra in (({}, {}), (SENTENCEPIECE, words)):
            llm, rng = self.cycling("ab", files), np.random.default_rng(0)
            choices, vocab = (
                [*runs, [tiny.BEGIN], *([token] for token in extra)],
                np.arange(258 + 6 * bool(extra)),
            )
            for _ in range(150):
                chosen = [choices[index] for index in rng.integers(len(choices), size=rng.integers(1, 8))]
                output, prompt = ids(*itertools.chain(*chosen)), str(rng.choice(["x", "中文", "x😀", "é好"]))
                deltas = llm.generate(
                    prompt,
                    max_new_tokens=len(output),
                    token_mask=lambda done, output=output, vocab=vocab: vocab == output[len(done)],
                    stream=True,
                )
                expected = b"".join(map((pieces | extra).get, output)).decode(errors="replace")
                self.assertEqual("".join(delta.text for delta in deltas), expected, (prompt, output))

    def test_many_stops_end_where_a_plain_search_does(self):
        llm, rng = self.cycling("abcdefgh"), np.random.default_rng(0)
        text = "bcdefgha" * 3
        for _ in range(30):
            stops = ["".join(rng.choice([*"abcdefghij"], rng.integers(3, 7))) for _ in range(400)]
            found = [(text.find(stop) + len(stop), text.find(stop)) for stop in stops if stop in text]
            deltas = llm.generate("a", stop=stops, max_new_tokens=len(text), stream=True)
            self.assertEqual(
                "".join(delta.text for delta in deltas), text[: min(found)[1]] if found else text
            )

    def test_numpy_integers_and_no_stops(self):
        llm = self.cycling("abc")
        for count in (np.uint32(25), np.uint8(255), np.int8(127)):
            [done] = llm.generate("a" * 200, max_new_tokens=count, min_tokens=count, stop=None, seed=count)
            self.assertEqual(len(done.tokens), count)
        self.assertEqual(Sampling(stop=None), Sampling())

    def test_an_unknown_keyword_suggests_the_nearest(self):
        with self.assertRaisesRegex(TypeError, r"'max_tokens'.*Did you mean max_new_tokens\?"):
            self.tiny().generate("a", max_tokens=3)
        with self.assertRaisesRegex(
            TypeError, r"Sampling: argument 'temprature'.*Did you mean temperature\?"
        ):
            Sampling(temprature=1)
        with self.assertRaisesRegex(TypeError, r"LLM: argument 'max_batch_size'.*Did you mean max_batch\?"):
            self.tiny(max_batch_size=1)
