"""Passes huge input every way that it can come, with 1 GiB to spare. The checkpoint's window is 2**20."""

import dataclasses
import itertools
import resource
import sys
import unittest
from pathlib import Path

import numpy as np

from fastdeploy_ops.engine._loading.checkpoint import Checkpoint
from fastdeploy_ops.engine._models.config import Config
from fastdeploy_ops.engine._text.chat import chat_options
from fastdeploy_ops.engine._text.prompts import Prompts
from fastdeploy_ops.engine._text.tokenizer import Text

BYTES, WINDOW, IDS = "16,777,216 bytes", "1,048,576 tokens", "4,194,304 tokens"
LONG_TOKEN = 270


def ask(prompt, **keywords):
    options = chat_options("test", keywords, prompts.text)
    return dataclasses.replace(prompts, chat=options).tokens("test", "prompt", prompt)


def user(content):
    return [{"role": "user", "content": content}]


checkpoint, check = Checkpoint(sys.argv[1]), unittest.TestCase()
prompts = Prompts(Config(checkpoint, on_gpu=False), Text(checkpoint))
huge, half, loop = "word " * 4_000_000, "word " * 2_000_000, []
loop.append(loop)
used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + (1 << 30),) * 2)

for argument, limit, call in (
    ("prompt", BYTES, lambda: ask(huge)),
    ("prompt", BYTES, lambda: ask("好" * 7_000_000)),
    ("prompt", BYTES, lambda: ask(user(half) * 2)),
    ("prompt", BYTES, lambda: ask(user([{"text": half}] * 1000))),
    ("prompt", BYTES, lambda: ask(user("") * 10**7)),
    ("prompt", BYTES, lambda: ask(user(half), tools=[{"name": half}])),
    ("tools", BYTES, lambda: ask(user(""), tools=[{"name": huge}])),
    ("tools", "64 deep", lambda: ask(user(""), tools=loop)),
    ("chat_template_kwargs", BYTES, lambda: ask(user(""), chat_template_kwargs={"documents": [{"a": huge}]})),
    ("context", BYTES, lambda: prompts.context("test", huge, None)),
    ("question", BYTES, lambda: prompts.question("test", huge, "", "")),
    ("answer_prefix", BYTES, lambda: prompts.question("test", "", "", huge)),
    ("text", BYTES, lambda: prompts.encode("test", "text", huge)),
    ("stop", BYTES, lambda: prompts.check_stop("test", huge)),
    # These are within the limit on bytes, and would take gigabytes if they were tokenised whole.
    ("prompt", WINDOW, lambda: ask("y" * 16_000_000)),
    ("prompt", WINDOW, lambda: ask(user("😀" + "<" * 16_000_000))),
    ("prompt", WINDOW, lambda: ask(range(10**30))),
    ("prompt", WINDOW, lambda: ask(np.broadcast_to(1, 10**12))),
    ("prompt", WINDOW, lambda: prompts.with_question("test", "prompt", range(10**12), 5)),
    ("tokens", IDS, lambda: prompts.ids("test", "tokens", itertools.count())),
    ("tokens", "33,554,432 bytes", lambda: prompts.text.decode([LONG_TOKEN] * 10**6)),
):
    with check.assertRaisesRegex(ValueError, f"argument '{argument}': expected .*{limit}"):
        call()
with check.assertWarnsRegex(UserWarning, "cut from [0-9,]+ or more to 5 tokens"):
    check.assertEqual(prompts.context("test", huge, 5).tokens[1:], [*b"word"])
print("All were refused")
