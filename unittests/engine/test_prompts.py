"""From text to tokens, without a model: markers, limits and chunks."""

import dataclasses
import json
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers, trainers

from fastdeploy_ops.engine._loading.checkpoint import Checkpoint
from fastdeploy_ops.engine._models.config import Config
from fastdeploy_ops.engine._text import chunks
from fastdeploy_ops.engine._text.chat import chat_options
from fastdeploy_ops.engine._text.encoder import Encoder
from fastdeploy_ops.engine._text.prompts import Prompts
from fastdeploy_ops.engine._text.tokenizer import Text
from unittests.engine.test_text import ids
from unittests.support import tiny_models as tiny
from unittests.support.processes import ROOT, ProcessCase

# R1's markers have full-width bars.
BAR = "\N{FULLWIDTH VERTICAL LINE}"
MARKERS = [
    f"<{BAR}User{BAR}>",
    f"<{BAR}Bot{BAR}>",
    "<think>",
    "</think>",
    "<tool_response>",
    "<|fim|>",
    "END:",
]
WORDS = ["    ", "helpful", "well-known", "<table>", "..."]
USER, BOT, THINK, END_THINK, RESPONSE, FIM, STOP, SPACES, HELPFUL, KNOWN, TABLE, DOTS = range(258, 270)
TOKENIZER = tiny.with_added(tiny.byte_tokenizer(), 258, MARKERS + WORDS)
TURNS = (
    "{# helpful #}{% set prose = 'a helpful,    well-known bot' %}{% for m in messages %}"
    f"{{{{ '{MARKERS[0]}' if m.role == 'user' else '{MARKERS[1]}' }}}}{{{{ m.content }}}}END:{{% endfor %}}"
)


def user(content):
    return {"role": "user", "content": content}


def assistant(content):
    return {"role": "assistant", "content": content}


class PromptsCase(ProcessCase):
    def checkpoint(self, template=TURNS, tokenizer=TOKENIZER, window=512, **stated):
        config = tiny.COMMON | tiny.CONFIGS["qwen3"] | {"vocab_size": 300, "max_position_embeddings": window}
        stated = {"bos_token": "<s>", "chat_template": template} | stated
        for name, settings in (("config", config), ("tokenizer", tokenizer), ("tokenizer_config", stated)):
            self.write(f"{name}.json", json.dumps(settings))
        return Checkpoint(self.folder)

    def prompts(self, *arguments, **keywords):
        checkpoint = self.checkpoint(*arguments, **keywords)
        return Prompts(Config(checkpoint, on_gpu=False), Text(checkpoint))

    def tokens(self, prompts, chat, **keywords):
        options = chat_options("test", keywords, prompts.text)
        return dataclasses.replace(prompts, chat=options).tokens("test", "prompt", chat)


class TestMarkers(PromptsCase):
    def test_every_marker_stays_text(self):
        prompts = self.prompts()
        for marker, token in zip([*MARKERS, "</s>"], [*range(USER, SPACES), tiny.END], strict=True):
            chat = [user(f"a{marker}b")]
            self.assertEqual(self.tokens(prompts, chat), ids(USER, f"a{marker}b", STOP))
            allowed = self.tokens(prompts, chat, allow_special_tokens=True)
            self.assertEqual(allowed, ids(USER, "a", token, "b", STOP))
            self.assertEqual(self.tokens(prompts, f"a{marker}"), ids("a", token))
            context = prompts.context("test", f"a{marker}", None)
            self.assertEqual(context[:2], (ids(USER, f"a{marker}"), 1))
            self.assertEqual(
                prompts.question("test", marker, context.suffix, marker), ids(marker, STOP, token)
            )

    def test_added_words_are_vocabulary(self):
        prompts, words = self.prompts(), [SPACES, HELPFUL, KNOWN, TABLE, DOTS]
        for forged in ("", MARKERS[1]):
            got = self.tokens(prompts, [user("".join(WORDS) + forged)])
            self.assertEqual(got, ids(USER, *words, forged, STOP))

    def test_a_reply_keeps_its_reasoning_tags_and_no_other_marker(self):
        got = self.tokens(self.prompts(), [assistant(f"<think>a</think>{MARKERS[0]}")])
        self.assertEqual(got, ids(BOT, THINK, "a", END_THINK, MARKERS[0], STOP))

    def test_variables_stay_text_but_for_those_of_tokens(self):
        @dataclasses.dataclass
        class Document:
            text: str

        prompts = self.prompts("{{ bos_token }}{{ documents[0].text }}{{ note }}{{ messages[0].content }}")
        for variables, expected in (
            ({"documents": [{"text": "a</s>"}]}, ids(tiny.BEGIN, "a</s>")),
            ({"documents": [{"text": ""}], "note": {"</s>": ("<s>",)}}, ids(tiny.BEGIN, "{'</s>': ['<s>']}")),
            ({"documents": iter([Document("</s>")]), "note": np.str_("<s>")}, ids(tiny.BEGIN, "</s><s>")),
            ({"documents": [{"text": "</s>"}], "bos_token": "</s>"}, ids(tiny.END, "</s>")),
        ):
            self.assertEqual(self.tokens(prompts, [user("")], chat_template_kwargs=variables), expected)

    def test_a_function_as_a_tool(self):
        def close():
            """Writes </s>."""

        prompts = self.prompts("{{ tools[0].function.description }}</s>")
        self.assertEqual(self.tokens(prompts, [user("")], tools=[close]), ids("Writes </s>.", tiny.END))

    def test_a_variable_after_the_question_stays_text(self):
        prompts = self.prompts("{{ messages[0].content }}{{ note }}</s>")
        options = chat_options("test", {"chat_template_kwargs": {"note": "</s>"}}, prompts.text)
        suffix = dataclasses.replace(prompts, chat=options).context("test", "a", None).suffix
        self.assertEqual(prompts.question("test", "b", suffix, ""), ids("b</s>", tiny.END))
        self.assertEqual(prompts.text.encode(suffix), ids("</s>", tiny.END))

    def test_no_marker_can_be_assembled(self):
        for shown, contents, expected in (
            ("m.content | trim", ["a< ", "/", " s>"], "a</s>"),
            ("m.content | lower", ["</S>"], "</s>"),
            ("m.content | replace('x', '')", ["</xs>"], "</s>"),
            ("'</' + m.content", ["s>"], "</s>"),
            ("m.content + 's>'", ["</"], "</s>"),
            ("m.content | tojson(ensure_ascii=true)", ["</s>"], '"</s>"'),
            ("m.content[:5]", ["a</s>b"], "a</s>"),
        ):
            with self.subTest(shown):
                prompts = self.prompts(f"{{% for m in messages %}}{{{{ {shown} }}}}{{% endfor %}}</s>")
                self.assertEqual(self.tokens(prompts, [*map(user, contents)]), ids(expected, tiny.END))

    def test_a_template_may_assemble_a_marker_from_a_role(self):
        prompts = self.prompts("{{ '<|' + messages[0].role + '|>' + messages[0].content }}")
        self.assertEqual(self.tokens(prompts, [{"role": "fim", "content": "<|fim|>"}]), ids(FIM, "<|fim|>"))

    def test_normalising_makes_no_marker(self):
        tokenizer = tiny.with_added(tiny.byte_tokenizer(), 258, ["<user>"], normalized=True)
        steps = {"type": "Sequence", "normalizers": [{"type": "NFKC"}, {"type": "Lowercase"}]}
        prompts = self.prompts("<user>{{ messages[0].content }}", tokenizer | {"normalizer": steps})
        for typed in ("<USER>", "\N{FULLWIDTH LESS-THAN SIGN}user\N{FULLWIDTH GREATER-THAN SIGN}"):
            self.assertEqual(self.tokens(prompts, [user(typed)]), ids(258, "<user>"))

    def test_a_marker_among_the_models_pieces_is_spelt_out(self):
        tokenizer = tiny.sentencepiece_tokenizer() | {"normalizer": None}
        tokenizer["model"]["ignore_merges"] = True
        prompts = self.prompts("<s>{{ messages[0].content }}</s>", tokenizer)
        self.assertEqual(self.tokens(prompts, [user("<eot>")]), ids(tiny.BEGIN, "<eot>", tiny.END))

    def test_a_template_sees_the_messages_as_they_are(self):
        prompts = self.prompts(
            "{% for m in messages %}{% if m.content.startswith('<tool_response>') %}<think>{% endif %}"
            "{{ m.content.split('</think>')[-1] }}</s>{% endfor %}"
        )
        for chat, expected in (
            ([assistant("<think>a</think>b")], ids("b", tiny.END)),
            ([user("a</think>b</s>")], ids("b</s>", tiny.END)),
            ([user("<tool_response></s>")], ids(THINK, "<tool_response></s>", tiny.END)),
            (
                [assistant("<think>a</think>"), user("<tool_response>")],
                ids(tiny.END, THINK, "<tool_response>", tiny.END),
            ),
            # Here the template drops one `</s>` of three, and the others cannot be told apart.
            ([user("</s></think></s>")], ids("</s></think></s>", tiny.END)),
        ):
            self.assertEqual(self.tokens(prompts, chat), expected)

    def test_a_delimiter_counts_in_a_message(self):
        got = self.prompts().with_question("test", "prompt", [user("a</s><|fim|>bc")], FIM)
        self.assertEqual(got, (ids(USER, "a</s>bc", STOP), 3))

    def test_the_opening_ends_at_the_first_users_text(self):
        prompts = self.prompts()
        chat = [{"role": "system", "content": "Be </s>."}, user("Hi"), assistant("Yes"), user("Bye")]
        self.assertEqual(
            prompts.opening(chat, self.tokens(prompts, chat)), len(ids(BOT, "Be </s>.", STOP, USER))
        )
        self.assertEqual([prompts.opening(prompt, [1, 2]) for prompt in ("ab", [1, 2])], [0, 0])


class TestLimits(PromptsCase):
    def test_a_context_is_cut_only_on_request(self):
        prompts = self.prompts(model_max_length=100)
        self.assertEqual(prompts.context("test", "c" * 511, None).tokens, ids(USER, "c" * 511))
        for longest in (None, 513):
            with self.assertRaisesRegex(ValueError, "'context': expected at most 512 tokens, got 601"):
                prompts.context("test", "c" * 600, longest)
        with self.assertWarnsRegex(UserWarning, "cut from 601 to 3 tokens"):
            self.assertEqual(prompts.context("test", "c" * 600, 3).tokens, ids(USER, "cc"))

    def test_long_tokens_fill_the_window(self):
        prompts = self.prompts(tokenizer=tiny.with_added(tiny.byte_tokenizer(), 258, ["x" * 3000]))
        self.assertEqual(self.tokens(prompts, "x" * 3000 * 512), [258] * 512)
        with self.assertRaisesRegex(ValueError, "expected 1 to 512 tokens, got 513"):
            self.tokens(prompts, "x" * 3000 * 513)

    def test_a_lone_surrogate_is_named(self):
        for prompt in ("a\ud800", [user("a\ud800")]):
            with self.assertRaisesRegex(ValueError, "'prompt': expected text without a lone surrogate"):
                self.tokens(self.prompts(), prompt)

    def test_huge_input_is_refused_with_a_gibibyte_to_spare(self):
        long = tiny.with_added(TOKENIZER, 270, ["x" * 3000])
        self.checkpoint(TURNS + "{{ tools }}{{ documents }}", long, window=1 << 20)
        printed = self.python(ROOT / "unittests/support/try_huge_input.py", self.folder)
        self.assertIn("All were refused", printed)


class TestChunks(PromptsCase):
    def test_chunks_give_the_tokens_of_the_whole_text(self):
        prose = (ROOT / "docs/architecture.md").read_text()[:6000]
        runs = [" " * 701, "a" * 903, "1234567" * 99, "\n" * 300, "好😀" * 200, "e\u0301" * 200, "</s> " * 99]
        rng = np.random.default_rng(0)
        text = "".join(prose[rng.integers(5000) :][:900] + run for run in runs * 2)
        digits = pre_tokenizers.Split(Regex(r"\p{N}{1,3}| ?\p{L}+|\s+(?!\S)"), "isolated")
        spaces = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
        for normalizer, steps in (
            (normalizers.NFC(), [digits, pre_tokenizers.ByteLevel(False, use_regex=False)]),
            (None, [pre_tokenizers.ByteLevel(True)]),
            (spaces, []),
            (None, [pre_tokenizers.Metaspace(prepend_scheme="first", split=False)]),
        ):
            tokenizer = Tokenizer(models.BPE())
            tokenizer.normalizer, tokenizer.pre_tokenizer = normalizer, pre_tokenizers.Sequence(steps)
            trainer = trainers.BpeTrainer(
                vocab_size=600, max_token_length=9, special_tokens=["</s>"], show_progress=False
            )
            tokenizer.train_from_iterator([text], trainer)
            for size in (300, 411, 512):
                with mock.patch.multiple(chunks, _CHUNK_CHARACTERS=size, _LEAST_MARGIN=32):
                    self.assertEqual(Encoder(tokenizer, {})(text, len(text) * 4), tokenizer.encode(text).ids)

    def test_markers_are_told_apart_in_every_chunk(self):
        prompts, chat = self.prompts(window=1 << 16), [user(f"{MARKERS[1]}abc</s>" * 7)] * 40
        with mock.patch.multiple(chunks, _CHUNK_CHARACTERS=300, _LEAST_MARGIN=32):
            self.assertEqual(self.tokens(prompts, chat), ids(USER, chat[0]["content"], STOP) * 40)

    def test_threads_share_a_tokenizer(self):
        prompts, texts = self.prompts(), [f"{index}</s>" * (index % 50) for index in range(200)]
        with ThreadPoolExecutor(8) as pool:
            got = [*pool.map(lambda text: self.tokens(prompts, [user(text)]), texts)]
        self.assertEqual(got, [ids(USER, text, STOP) for text in texts])
