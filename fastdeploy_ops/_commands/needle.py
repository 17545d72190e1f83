"""The `needle` command shows how often each press still finds a hidden number, and in how much memory."""

import argparse
from importlib.util import find_spec
from pathlib import Path

from fastdeploy_ops._commands.shared import add_model_arguments, load_model, positive
from fastdeploy_ops._needle.evaluation import Evaluation
from fastdeploy_ops._needle.prompts import DEFAULT_ANSWER_LIMIT, PromptSource
from fastdeploy_ops._needle.server import Server, score_server
from fastdeploy_ops.presses._naming import NAMES

_DEFAULT_PRESSES = ["Knorm", "KeyDiff", "StreamingLLM", "SnapKV", "TOVA", "ExpectedAttention"]
_DEFAULT_RATIOS, _DEFAULT_CACHE = [0.1, 0.5], "dynamic"
# A server has made these choices itself.
_ENGINE_OPTIONS = "presses", "ratios", "caches", "data", "revision", "quantization", "device"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = f"The presses: {', '.join(NAMES)}."
    add = parser.add_argument
    default = "(default: %(default)s)"
    calls = "names, your own as module.Class, or calls such as 'AdaKV(SnapKV(window_size=32))'"
    add("--presses", nargs="+", metavar="PRESS", help=f"{calls} (default: {' '.join(_DEFAULT_PRESSES)})")
    add(
        "--ratios",
        nargs="+",
        type=float,
        metavar="R",
        help=f"shares of the tokens to remove (default: {' '.join(map(str, _DEFAULT_RATIOS))})",
    )
    add(
        "--caches",
        nargs="+",
        choices=["dynamic", "quantized"],
        help=f"quantized has 4 bits a number (default: {_DEFAULT_CACHE})",
    )
    add(
        "--lengths", nargs="+", type=positive, metavar="N", help="tokens of prompt and answer (default: 1024)"
    )
    add(
        "--samples",
        type=positive,
        metavar="N",
        help="prompts of each length (default: 10, or all of --ruler)",
    )
    add(
        "--ruler",
        type=Path,
        metavar="FILE",
        help="JSON lines with context, question, answer and task, to run instead",
    )
    add("--seed", type=int, default=0, help=f"fixes the prompts and random presses {default}")
    add(
        "--max-new-tokens",
        type=positive,
        metavar="N",
        help=f"the longest answer (default: a RULER row's max_new_tokens, or else {DEFAULT_ANSWER_LIMIT})",
    )
    add("--data", type=Path, metavar="FOLDER", help="holds NAME.safetensors for the presses that need data")
    add("--batch", type=positive, default=16, metavar="N", help=f"answers decoded at once {default}")
    add(
        "--output",
        type=Path,
        default=Path("needle-results"),
        metavar="FOLDER",
        help=f"for the rows, table and plot {default}",
    )
    add(
        "--server",
        metavar="URL",
        help="score this OpenAI-compatible server as it is, with its first model or --model",
    )
    add_model_arguments(parser)


def run(options: argparse.Namespace) -> None:
    source = PromptSource(
        options.lengths, options.samples, options.seed, options.max_new_tokens, options.ruler
    )
    if options.server is None:
        _run_engine(options, source)
        return
    for name in _ENGINE_OPTIONS:
        if getattr(options, name) is not None:
            raise ValueError(f"--{name}: expected none with --server, whose own settings decide that")
    table = score_server(Server(options.server, options.model), source, options.batch, options.output)
    print(f"{table}\nWrote rows.jsonl and table.md to {options.output}")


def _run_engine(options: argparse.Namespace, source: PromptSource) -> None:
    if find_spec("matplotlib") is None:
        raise ModuleNotFoundError("needle needs matplotlib. Install this package with its extra `engine`.")
    presses, ratios = options.presses or _DEFAULT_PRESSES, options.ratios or _DEFAULT_RATIOS
    caches = options.caches or [_DEFAULT_CACHE]
    evaluation = Evaluation(presses, ratios, caches, source, options.data, options.output)
    evaluation.run(load_model(options, max_batch=options.batch))
    if evaluation.table:
        print(f"{evaluation.table}\nWrote rows.jsonl, table.md and plot.png to {options.output}")
