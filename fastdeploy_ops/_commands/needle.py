"""The `needle` command shows how often each press still finds a hidden number, and in how much memory."""

import argparse
from importlib.util import find_spec
from pathlib import Path

from fastdeploy_ops._commands.shared import add_model_arguments, load_model, positive
from fastdeploy_ops._needle.evaluation import ANSWER_TOKENS, Evaluation
from fastdeploy_ops.presses._naming import NAMES

_DEFAULT_PRESSES = ["Knorm", "KeyDiff", "StreamingLLM", "SnapKV", "TOVA", "ExpectedAttention"]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = f"The presses: {', '.join(NAMES)}."
    add = parser.add_argument
    default = "(default: %(default)s)"
    calls = "names, your own as module.Class, or calls such as 'AdaKV(SnapKV(window_size=32))'"
    add("--presses", nargs="+", default=_DEFAULT_PRESSES, metavar="PRESS", help=f"{calls} {default}")
    add(
        "--ratios",
        nargs="+",
        type=float,
        default=[0.1, 0.5],
        metavar="R",
        help=f"shares of the tokens to remove {default}",
    )
    add(
        "--caches",
        nargs="+",
        choices=["dynamic", "quantized"],
        default=["dynamic"],
        help=f"quantized has 4 bits a number {default}",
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
        help=f"the longest answer (default: a RULER row's max_new_tokens, or else {ANSWER_TOKENS})",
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
    add_model_arguments(parser)


def run(options: argparse.Namespace) -> None:
    if find_spec("matplotlib") is None:
        raise ModuleNotFoundError("needle needs matplotlib. Install this package with its extra `engine`.")
    names = "presses ratios caches lengths samples seed max_new_tokens ruler data output"
    evaluation = Evaluation(**{name: getattr(options, name) for name in names.split()})
    evaluation.run(load_model(options, max_batch=options.batch))
    if evaluation.table:
        print(f"{evaluation.table}\nWrote rows.jsonl, table.md and plot.png to {options.output}")
