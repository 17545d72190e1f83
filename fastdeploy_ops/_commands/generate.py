"""The `generate` command streams one prompt's text, and reports the speed."""

import argparse
import dataclasses
import json
import sys
import time
from pathlib import Path

import paddle

from fastdeploy_ops._commands.shared import DEFAULT_MODEL, add_model_arguments, load_model
from fastdeploy_ops._text_files import decoded
from fastdeploy_ops.presses._naming import parse_press


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("prompt", help="the text, or - to read it from standard input")
    add_model_arguments(parser)
    framing = parser.add_mutually_exclusive_group()
    framing.add_argument("--raw", action="store_true", help="continue the text, without the chat template")
    framing.add_argument("--system", metavar="TEXT", help="a system message before the prompt")
    add(
        "--max-new-tokens",
        type=int,
        default=128,
        metavar="N",
        help="the longest reply (default: %(default)s)",
    )
    add(
        "--temperature",
        type=float,
        default=0.0,
        metavar="T",
        help="divides the logits (default: 0, which is greedy)",
    )
    add("--top-k", type=int, default=0, metavar="K", help="draw from the K likeliest tokens (default: all)")
    add(
        "--top-p",
        type=float,
        default=1.0,
        metavar="P",
        help="draw from the likeliest that sum to P (default: 1)",
    )
    add("--seed", type=int, help="the same one gives the same reply (default: a random one)")
    add("--press", help="compress the prompt's cache, as with 'KeyDiff(0.5)'")
    add("--cache", choices=["dynamic", "quantized"], default="dynamic", help="quantized has 4 bits a number")
    add("--json", action="store_true", help="print the whole completion as one JSON object")
    add("--stop", action="append", default=[], metavar="TEXT", help="end before this text; can be repeated")
    add("--draft", metavar="MODEL", help="a smaller model that guesses tokens, or mtp for the MTP layer")
    add(
        "--guesses",
        type=int,
        metavar="N",
        help="guess up to N tokens a step, by the draft or from n-grams (default: what pays with a draft)",
    )


def run(options: argparse.Namespace) -> None:
    from fastdeploy_ops.engine import Sampling

    names = ("max_new_tokens", "temperature", "top_k", "top_p", "seed", "stop")
    sampling = Sampling(**{name: getattr(options, name) for name in names})
    press = parse_press("--press", options.press)[1] if options.press else None
    text = (
        decoded(Path("standard input"), sys.stdin.buffer.read()) if options.prompt == "-" else options.prompt
    )
    llm = load_model(options, draft=options.draft)
    if options.system is not None and not llm.has_chat_template:
        raise ValueError(
            f"--system: expected a model with a chat template, got {options.model or DEFAULT_MODEL}"
        )
    chat = [{"role": "system", "content": options.system}] * (options.system is not None)
    prompt = [*chat, {"role": "user", "content": text}] if llm.has_chat_template and not options.raw else text

    start = time.perf_counter()
    arrivals = []
    for delta in llm.generate(
        [prompt], sampling, guesses=options.guesses, press=press, cache=options.cache, stream=True
    ):
        arrivals.append(time.perf_counter())
        if not options.json:
            print(delta.text, end="", flush=True)

    completion = delta.completion
    assert completion is not None
    if completion.finish_reason == "abort" and completion.error:
        raise completion.error
    print(json.dumps(dataclasses.asdict(completion)) if options.json else "", flush=True)
    count = len(completion.tokens)
    report = f"{completion.prompt_tokens} prompt tokens in {arrivals[0] - start:.2f} s, then {count} tokens"
    if count > 1:  # The first came with the prompt.
        report += f" at {(count - 1) / (arrivals[-1] - arrivals[0]):.1f} tokens a second"
    if (stats := llm.stats()).guessed_tokens:
        report += f", with {stats.accepted_tokens} of {stats.guessed_tokens} guesses accepted"
    print(f"{report}, on {paddle.get_device()}.", file=sys.stderr)
    if completion.finish_reason == "invalid":
        sys.exit("The model gave logits that are not numbers, so the text ends early.")
