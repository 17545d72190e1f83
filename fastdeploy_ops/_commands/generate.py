"""The `generate` command: stream one prompt's text, and report the speed."""

import argparse
import sys
import time

import paddle

from fastdeploy_ops._commands.shared import add_model_arguments, load_model


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("prompt")
    add_model_arguments(parser)
    add("--raw", action="store_true", help="continue the text, without the chat template")
    add("--max-new-tokens", type=int, default=128, metavar="N", help="(default: %(default)s)")
    add("--temperature", type=float, default=0.0, metavar="T", help="(default: 0, which is greedy)")
    add("--top-k", type=int, default=0, metavar="K")
    add("--top-p", type=float, default=1.0, metavar="P")
    add("--seed", type=int)
    add("--stop", action="append", default=[], metavar="TEXT", help="end before this text; can be repeated")
    add("--guesses", type=int, default=0, metavar="N", help="guess up to N tokens a step from n-grams")


def run(options: argparse.Namespace) -> None:
    from fastdeploy_ops.engine import Sampling

    names = ("max_new_tokens", "temperature", "top_k", "top_p", "seed", "stop")
    sampling = Sampling(**{name: getattr(options, name) for name in names})
    llm = load_model(options)
    as_chat = llm.has_chat_template and not options.raw
    prompt = [{"role": "user", "content": options.prompt}] if as_chat else options.prompt

    start = time.perf_counter()
    arrivals = []
    for delta in llm.generate([prompt], sampling, guesses=options.guesses, stream=True):
        arrivals.append(time.perf_counter())
        print(delta.text, end="", flush=True)
    print(flush=True)

    completion = delta.completion
    assert completion is not None
    count = len(completion.tokens)
    report = f"{completion.prompt_tokens} prompt tokens in {arrivals[0] - start:.2f} s, then {count} tokens"
    if count > 1:  # The first came with the prompt.
        report += f" at {(count - 1) / (arrivals[-1] - arrivals[0]):.1f} tokens a second"
    print(f"{report}, on {paddle.get_device()}.", file=sys.stderr)
    if completion.finish_reason == "invalid":
        sys.exit("The model gave logits that are not numbers, so the text ends early.")
