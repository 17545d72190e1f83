"""The `needle` command: how often each press still finds a hidden number, and in how much memory."""

import argparse
import hashlib
import itertools
import time
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

import paddle
from tqdm import tqdm

from fastdeploy_ops._commands.shared import add_model_arguments, load_model, positive
from fastdeploy_ops._needle import prompts
from fastdeploy_ops._needle.rows import Row, RowFile
from fastdeploy_ops._needle.trials import Trial, trials

if TYPE_CHECKING:
    from fastdeploy_ops.engine import LLM

_DEFAULT_PRESSES = ["Knorm", "KeyDiff", "StreamingLLM", "SnapKV", "TOVA", "ExpectedAttention"]
# Stands for the chat template's tokens around the user's text.
_TEMPLATE_TOKENS = 32


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    default = "(default: %(default)s)"
    calls = "names, or calls such as 'AdaKV(SnapKV(window_size=32))'"
    add("--presses", nargs="+", default=_DEFAULT_PRESSES, metavar="PRESS", help=f"{calls} {default}")
    add("--ratios", nargs="+", type=float, default=[0.1, 0.5], metavar="R", help=default)
    add("--caches", nargs="+", choices=["dynamic", "quantized"], default=["dynamic"], help=default)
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
        help="JSON lines with context, question and answer, to run instead",
    )
    add("--seed", type=int, default=0, help=default)
    add("--max-new-tokens", type=positive, default=50, metavar="N", help=default)
    add("--data", type=Path, metavar="FOLDER", help="holds NAME.safetensors for the presses that need data")
    add("--batch", type=positive, default=16, metavar="N", help=f"answers decoded at once {default}")
    add("--output", type=Path, default=Path("needle-results"), metavar="FOLDER", help=default)
    add_model_arguments(parser)


def run(options: argparse.Namespace) -> None:
    if find_spec("matplotlib") is None:
        raise ModuleNotFoundError("needle needs matplotlib. Install this package with its extra `engine`.")
    if options.ruler and options.lengths:
        raise ValueError("--lengths: expected none, since the rows of --ruler have their own")
    if options.data and not options.data.is_dir():
        raise ValueError(f"--data: expected a folder, got {options.data}")
    plans = {(own.name, own.ratio): own for own in trials(options.presses, options.ratios, options.data)}
    asked = prompts.from_ruler(options.ruler)[: options.samples] if options.ruler else []
    options.output.mkdir(parents=True, exist_ok=True)
    stored = RowFile(options.output / "rows.jsonl")
    llm = load_model(options, [plan.press for plan in plans.values() if plan.press], max_batch=options.batch)
    rows = _evaluate(llm, asked or _generate(llm, options), list(plans.values()), stored, options)
    if paddle.distributed.get_rank() == 0:
        _report(_gather(rows, stored), llm, options)


def _gather(wanted: Sequence[Row], stored: RowFile) -> list[Row]:
    """Wait for the other ranks' rows. If one fails, the launcher ends this one."""
    keys = [row["key"] for row in wanted]
    while not stored.rows.keys() >= {*keys}:
        time.sleep(0.5)
        stored.reload()
    stored.put_last(keys)
    return [stored.rows[row["key"]] | row for row in wanted]


def _report(rows: Sequence[Row], llm: "LLM", options: argparse.Namespace) -> None:
    from fastdeploy_ops._needle import report

    results = report.summarize(rows)
    (options.output / "table.md").write_text(report.table(results), "utf-8")
    report.plot(results, str(llm.info.name), options.output / "plot.png")
    print(f"{report.table(results)}\nWrote rows.jsonl, table.md and plot.png to {options.output}")


def _generate(llm: "LLM", options: argparse.Namespace) -> list[prompts.Prompt]:
    return [
        prompts.generated(options.seed, length, sample, lambda text: len(llm.encode(text)) + _TEMPLATE_TOKENS)
        for length in dict.fromkeys(options.lengths or [1024])
        for sample in range(options.samples or 10)
    ]


def _evaluate(
    llm: "LLM",
    asked: Sequence[prompts.Prompt],
    plans: Sequence[Trial],
    stored: RowFile,
    options: argparse.Namespace,
) -> list[Row]:
    """Run this rank's share of the prompts. Returns the headings of all ranks' rows."""

    def heading(prompt: prompts.Prompt, cache: str, trial: Trial) -> Row:
        row = {"model": llm.info.name, "seed": options.seed, "length": prompt.length, "sample": prompt.sample}
        row |= {"cache": cache, "press": trial.name, "ratio": trial.ratio, "expected": list(prompt.expected)}
        rest = llm.info.fingerprint, prompt.context, prompt.question, prompt.answer_prefix, trial.data
        return {
            "key": hashlib.sha256(ascii((row, rest, options.max_new_tokens)).encode()).hexdigest()[:24]
        } | row

    batches = [
        (prompt, cache, [(trial, heading(prompt, cache, trial)) for trial in plans])
        for prompt, cache in itertools.product(asked, dict.fromkeys(options.caches))
    ]
    wanted = [row for *_, batch in batches for _, row in batch]
    share = batches[paddle.distributed.get_rank() :: paddle.distributed.get_world_size()]
    done = sum(row["key"] in stored.rows for *_, batch in share for _, row in batch)
    with tqdm(desc="Answers", total=len(share) * len(plans), initial=done, unit="answer") as progress:
        for prompt, cache, batch in share:
            if not (batch := [(trial, row) for trial, row in batch if row["key"] not in stored.rows]):
                continue
            texts = prompt.question, prompt.answer_prefix
            try:
                results = llm.compare(
                    prompt.context,
                    [trial.press for trial, _ in batch],
                    *texts,
                    cache,
                    options.max_new_tokens,
                    seed=options.seed,
                )
            except ValueError as error:
                raise ValueError(f"{prompt.source}: {error}") from error
            stored.add(
                row | result | {"correct": all(part in result["answer"] for part in prompt.expected)}
                for (_, row), result in zip(batch, results, strict=True)
            )
            progress.update(len(batch))
    return wanted
