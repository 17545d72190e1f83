"""The `generate` command, and what all commands share."""

import contextlib
import io
import json
import os
import subprocess
import sys
from unittest import mock

from fastdeploy_ops import presses
from fastdeploy_ops.__main__ import _parsers, main
from unittests.support.engine_case import EngineCase
from unittests.support.quantized_models import SIZES


class TestGenerateCommand(EngineCase):
    def words(self, *arguments, model=None):
        device = () if self.on_gpu else ("--device", "cpu")
        return ["generate", *device, "--model", *map(str, (model or self.folder, *arguments))]

    def printed(self, words, given=b""):
        with (
            contextlib.redirect_stdout(io.StringIO()) as printed,
            contextlib.redirect_stderr(io.StringIO()),
            mock.patch.object(sys, "stdin", io.TextIOWrapper(io.BytesIO(given))),
        ):
            main(words)
        return printed.getvalue()

    def test_only_the_text_and_the_speed_are_printed(self):
        self.cycling("abcd")
        command = "-m", "fastdeploy_ops", *self.words("--raw", "d")
        output = self.python(*command, "--max-new-tokens", 6, "--guesses", 2)
        report = (
            rf"1 prompt tokens in [\d.]+ s, then 6 tokens at [\d.]+ tokens a second.* on {self.device()}\."
        )
        # On a GPU, Paddle first logs the card.
        self.assertRegex(output, "^" * (not self.on_gpu) + rf"abcdab\n{report}")
        (self.folder / "model.safetensors").write_text("short")
        output = self.python(*command, status=1)
        self.assertIn("model.safetensors is damaged", output)
        self.assertNotIn("Traceback", output)

    def test_options_give_what_the_library_gives(self):
        llm, text = self.tiny(dtype=None), "A long prompt, with é. " * 9
        chat = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": text}]
        [expected] = llm.generate(chat, max_new_tokens=9, press=presses.KnormPress(0.5), cache="quantized")
        options = "--system", "Be brief.", "--press", "Knorm(0.5)", "--cache", "quantized", "--json"
        words = self.words("-", *options, "--max-new-tokens", 9, model=self.folder / "qwen3")
        for encoding in ("utf-8", "utf-8-sig"):
            got = json.loads(self.printed(words, text.encode(encoding)))
            for name in ("text", "tokens", "prompt_tokens", "finish_reason"):
                self.assertEqual(got[name], getattr(expected, name))

    def test_quantization(self):
        replies = set()
        for name in ("wint8", "wint4", "fp8"):
            llm = self.tiny(changes=SIZES, dtype=None, quantization=name)
            words = self.words(
                "--raw", "Hello", "--json", "--quantization", name, model=self.folder / "qwen3"
            )
            tokens = json.loads(self.printed([*words, "--max-new-tokens", "30"]))["tokens"]
            self.assertEqual(tokens, llm.generate("Hello", max_new_tokens=30)[0].tokens)
            replies.add(tuple(tokens))
        self.assertGreater(len(replies), 1)

    def test_a_draft(self):
        self.cycling("abcd")
        words = self.words("--raw", "d", "--max-new-tokens", 20, "--draft", self.folder, "--guesses", 3)
        output = self.python("-m", "fastdeploy_ops", *words)
        self.assertRegex(output, r"(abcd){5}\n.*, with (\d\d) of \2 guesses accepted")

    def test_a_bad_press_is_named_before_the_model_loads(self):
        with self.assertRaisesRegex(SystemExit, "--press: Knrm: .*expected one of"):
            self.printed(self.words("Hi", "--press", "Knrm", model=self.folder / "absent/x/y"))

    def test_a_closed_pipe_ends_quietly(self):
        self.cycling("abcd")
        reading, writing = os.pipe()
        os.close(reading)
        self.addCleanup(os.close, writing)
        command = sys.executable, "-m", "fastdeploy_ops", *self.words("--raw", "d")
        result = subprocess.run(
            command, stdout=writing, stderr=subprocess.PIPE, text=True, env=self.environment(), timeout=300
        )
        self.assertEqual(result.returncode, 141)
        self.assertNotRegex(result.stderr, "Traceback|Broken|Exception")

    def test_an_unknown_option_suggests_the_nearest(self):
        with contextlib.redirect_stderr(io.StringIO()) as printed, self.assertRaises(SystemExit):
            main(["generate", "Hi", "--max-tokens", "3"])
        self.assertIn("--max-tokens 3. Did you mean --max-new-tokens?", printed.getvalue())

    def test_every_option_has_help(self):
        _, commands = _parsers()
        for name, parser in commands.items():
            for action in parser._actions:
                self.assertRegex(action.help or "", r"^[^(]", (name, action.dest))
        self.assertRegex(commands["needle"].format_help(), r"(?s)presses:.*AdaKV.*KVzap.*SnapKV")
