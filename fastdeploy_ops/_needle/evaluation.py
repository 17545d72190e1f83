"""Runs prompts under presses, and keeps the results."""

import hashlib
import itertools
import os
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import paddle
from numpy.typing import NDArray
from tqdm import tqdm

from fastdeploy_ops import __version__
from fastdeploy_ops._checks import checked_integer, refuse
from fastdeploy_ops._needle import prompts, report
from fastdeploy_ops._needle.prompts import Prompt
from fastdeploy_ops._needle.rows import VERSION, Row, RowFile, read_kept, write_kept
from fastdeploy_ops._needle.trials import Choice, Trial, trials
from fastdeploy_ops._text_files import writing

if TYPE_CHECKING:
    from fastdeploy_ops.engine import LLM

Cache = Literal["dynamic", "quantized"]
Place = str | os.PathLike[str]
_CALLER = "needle.evaluate"
# Stands for the chat template's tokens around the user's text.
_TEMPLATE_TOKENS = 32


@dataclass(frozen=True)
class Result:
    """One prompt under one press. The press "none" is the uncompressed model.

    Attributes:
        score: From 0 to 1, by RULER's rule for the task.
        kl_divergence: From the uncompressed model, in nats a token, over that model's answer.
    """

    task: str | None
    length: int | None
    sample: int
    cache: str
    press: str
    ratio: float | None
    expected: list[str]
    answer: str
    correct: bool
    score: float
    kl_divergence: float
    cache_bytes_before: int
    cache_bytes_after: int
    _kept: NDArray[np.bool_] | Path | None = field(repr=False, compare=False)

    @property
    def kept_tokens(self) -> NDArray[np.bool_] | None:
        """[layers, KV heads, the context's tokens]: True for those that stayed. None without a press."""
        return read_kept(self._kept) if isinstance(self._kept, Path) else self._kept


def evaluate(
    llm: "LLM",
    presses: Sequence[Choice],
    *,
    ratios: Sequence[float] = (0.1, 0.5),
    caches: Sequence[Cache] = ("dynamic",),
    lengths: Sequence[int] | None = None,
    samples: int | None = None,
    ruler: Place | None = None,
    seed: int = 0,
    max_new_tokens: int = 50,
    data: Place | None = None,
    output: Place | None = None,
) -> list[Result]:
    """Do what the `needle` command does, and return a result for each prompt, cache, press and ratio.

    Args:
        presses: Presses, their classes, or texts as the command takes them.
        lengths: Tokens of prompt and answer. None is 1,024.
        samples: Prompts of each length. None is 10, or all of `ruler`.
        ruler: A file of JSON lines to run instead of generated prompts.
        data: A folder with NAME.safetensors, for presses that are given as texts and need data.
        output: A folder for the rows, the table and the plot. Rows that it has are not run again.
    """
    for name, given in (
        ("presses", presses),
        ("ratios", ratios),
        ("caches", caches),
        ("lengths", lengths or ()),
    ):
        if isinstance(given, str) or not isinstance(given, Sequence | np.ndarray):
            refuse(_CALLER, name, "a list", given, TypeError)
    if samples is not None:
        samples = checked_integer(_CALLER, "samples", samples, 1)
    paths = (None if path is None else Path(path).expanduser() for path in (ruler, data, output))
    return Evaluation(presses, ratios, caches, lengths, samples, seed, max_new_tokens, *paths).run(llm)


class Evaluation:
    """It checks what it can before a model is loaded."""

    def __init__(
        self,
        presses: Sequence[Choice],
        ratios: Sequence[float],
        caches: Sequence[Cache],
        lengths: Sequence[int] | None,
        samples: int | None,
        seed: int,
        max_new_tokens: int,
        ruler: Path | None,
        data: Path | None,
        output: Path | None,
    ) -> None:
        if ruler and lengths:
            raise ValueError("--lengths: expected none, since the rows of --ruler have their own")
        if data and not data.is_dir():
            raise ValueError(f"--data: expected a folder, got {data}")
        self._trials, self._caches = trials(presses, [*map(float, ratios)], data), [*dict.fromkeys(caches)]
        self._given = prompts.from_ruler(ruler) if ruler else []
        self._lengths = [
            checked_integer(_CALLER, "lengths", n, 1, 2**62) for n in dict.fromkeys(lengths or [1024])
        ]
        self._samples, self._seed, self._max_new_tokens, self._output = samples, seed, max_new_tokens, output
        self._kept: dict[str, NDArray[np.bool_] | None] = {}
        self._rows: dict[str, Row] = {}
        self._file = None
        if output:
            with writing(output):
                output.mkdir(parents=True, exist_ok=True)
            self._file = RowFile(output / "rows.jsonl")
            self._rows = self._file.rows
        self.table = ""

    def run(self, llm: "LLM") -> list[Result]:
        """Ranks that share an output folder share the prompts, and each returns all the results."""
        asked = self._prompts(llm)
        setup = _digest(
            __version__, llm._digest(), self._seed, self._max_new_tokens, [p.content for p in self._given]
        )
        batches = [
            (
                prompt,
                cache,
                [(trial, self._heading(llm, setup, prompt, cache, trial)) for trial in self._trials],
            )
            for prompt, cache in itertools.product(asked, self._caches)
        ]
        rank, ranks = (
            (paddle.distributed.get_rank(), paddle.distributed.get_world_size()) if self._file else (0, 1)
        )
        share = batches[rank::ranks]
        done = sum(row["key"] in self._rows for *_, batch in share for _, row in batch)
        with tqdm(
            desc="Answers", total=len(share) * len(self._trials), initial=done, unit="answer"
        ) as progress:
            for prompt, cache, batch in share:
                if missing := [(trial, row) for trial, row in batch if row["key"] not in self._rows]:
                    self._store([*self._answer(llm, prompt, cache, missing)])
                    progress.update(len(missing))
        keys = [row["key"] for *_, batch in batches for _, row in batch]
        # If another rank fails, the launcher ends this one.
        while self._file and not self._rows.keys() >= {*keys}:
            time.sleep(0.5)
            self._file.reload()
        if self._file and rank == 0:
            self._file.put_last(keys)
            self._report(setup, str(llm.info.name))
        return [self._result(self._rows[key]) for key in keys]

    def _prompts(self, llm: "LLM") -> list[Prompt]:
        def count_tokens(text: str) -> int:
            return len(llm.encode(text)) + _TEMPLATE_TOKENS

        most = llm._prompts.longest_context(_CALLER, None)
        if self._given:
            asked = self._given[: self._samples]
            for prompt in asked:
                if (tokens := len(llm.encode(llm._text.around_question(prompt.context)[0]))) > most:
                    raise ValueError(
                        f"{prompt.source}: expected at most the model's {most:,} tokens, got {tokens:,}"
                    )
            return asked
        if max(self._lengths) > most:
            raise ValueError(
                f"--lengths: expected at most the model's {most:,} tokens, got {max(self._lengths):,}"
            )
        places = itertools.product(self._lengths, range(self._samples or 10))
        return [prompts.generated(self._seed, length, sample, count_tokens) for length, sample in places]

    def _heading(self, llm: "LLM", setup: str, prompt: Prompt, cache: str, trial: Trial) -> Row:
        row: Row = {"setup": setup, "model": llm.info.name, "seed": self._seed, "task": prompt.task}
        row |= {"length": prompt.length, "sample": prompt.sample, "cache": cache, "press": trial.name}
        row |= {"variant": trial.variant, "ratio": trial.ratio, "expected": list(prompt.expected)}
        return {"key": _digest(row, prompt.content)} | row

    def _answer(
        self, llm: "LLM", prompt: Prompt, cache: Cache, batch: Sequence[tuple[Trial, Row]]
    ) -> Iterator[Row]:
        arguments = prompt.question, prompt.answer_prefix, cache, self._max_new_tokens
        presses = [trial.press for trial, _ in batch]
        try:
            results = llm.compare(
                prompt.context, presses, *arguments, seed=self._seed, kept_tokens=True, divergence=True
            )
        except ValueError as error:
            raise ValueError(f"{prompt.source}: {error}") from error
        for (_, row), result in zip(batch, results, strict=True):
            kept, score = result.pop("kept_tokens"), prompt.score(result["answer"])
            file = f"kept/{row['key']}.npz" if self._output and kept is not None else None
            if self._output and file:
                write_kept(self._output / file, kept)
            else:
                self._kept[row["key"]] = kept
            yield row | result | {"correct": score == 1, "score": score, "kept": file}

    def _store(self, rows: Sequence[Row]) -> None:
        if self._file:
            self._file.add(rows)
        else:
            self._rows |= {row["key"]: row for row in rows}

    def _result(self, row: Row) -> Result:
        kept = self._output / row["kept"] if self._output and row["kept"] else self._kept.get(row["key"])
        return Result(*(row[own.name] for own in fields(Result)[:-1]), kept)  # type: ignore[call-arg]

    def _report(self, setup: str, title: str) -> None:
        """Of a press whose data or code has changed, it shows only the variant that ran last."""
        assert self._output
        rows = [row for row in self._rows.values() if row["version"] == VERSION and row.get("setup") == setup]
        latest = {row["press"]: row["variant"] for row in rows}
        results = report.summarize(row for row in rows if row["variant"] == latest[row["press"]])
        self.table = report.table(results)
        with writing(path := self._output / "table.md"):
            path.write_text(self.table, "utf-8")
        report.plot(results, title, self._output / "plot.png")


def _digest(*parts: Any) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:24]
