"""An evaluation runs prompts under presses, and keeps the results."""

import contextlib
import hashlib
import itertools
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import numpy as np
import paddle
from numpy.typing import NDArray
from tqdm import tqdm

from fastdeploy_ops import __version__
from fastdeploy_ops._checks import checked_integer, refuse
from fastdeploy_ops._needle import report
from fastdeploy_ops._needle.prompts import Prompt, PromptSource
from fastdeploy_ops._needle.rows import VERSION, Row, RowFile, read_kept, write_kept
from fastdeploy_ops._needle.trials import Choice, Trial, trials
from fastdeploy_ops._text_files import writing

if TYPE_CHECKING:
    from fastdeploy_ops.engine import LLM

Cache = Literal["dynamic", "quantized"]
Place = str | os.PathLike[str]
_CALLER = "needle.evaluate"
_MEASURED = "answer", "cache_bytes_before", "cache_bytes_after", "kl_divergence"


@dataclass(frozen=True)
class Result:
    """A result is that of one prompt under one press. The press "none" is the uncompressed model.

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
        """The marks [layers, KV heads, context tokens] are True where a token stayed. No press gives None."""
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
    max_new_tokens: int | None = None,
    data: Place | None = None,
    output: Place | None = None,
) -> list[Result]:
    """Do what the `needle` command does, and return a result for each prompt, cache, press and ratio.

    Args:
        presses: Presses, their classes, or texts as the command takes them.
        lengths: Tokens of prompt and answer. None is 1,024.
        samples: Prompts of each length. None is 10, or all of `ruler`.
        ruler: A file of JSON lines to run instead of generated prompts.
        max_new_tokens: The longest answer. None is a RULER row's `max_new_tokens`, or else 50.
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
    if max_new_tokens is not None:
        max_new_tokens = checked_integer(_CALLER, "max_new_tokens", max_new_tokens, 0)
    rows, *folders = (None if path is None else Path(path).expanduser() for path in (ruler, data, output))
    source = PromptSource(lengths, samples, seed, max_new_tokens, rows)
    return Evaluation(presses, ratios, caches, source, *folders).run(llm)


class _Batch(NamedTuple):
    """One prefill serves all the trials. Each has a heading: the part of its row that is known beforehand."""

    prompt: Prompt
    cache: Cache
    headings: list[Row]


class Evaluation:
    """An evaluation checks what it can before a model is loaded."""

    def __init__(
        self,
        presses: Sequence[Choice],
        ratios: Sequence[float],
        caches: Sequence[Cache],
        source: PromptSource,
        data: Path | None,
        output: Path | None,
    ) -> None:
        if data and not data.is_dir():
            raise ValueError(f"--data: expected a folder, got {data}")
        self._trials, self._caches = trials(presses, [*map(float, ratios)], data), [*dict.fromkeys(caches)]
        self._source, self._seed, self._output = source, source.seed, output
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
        given = [prompt.content for prompt in self._source.given]
        setup = _digest(__version__, llm._digest(), self._seed, self._source.max_new_tokens, given)
        batches = [
            _Batch(prompt, cache, [self._heading(llm, setup, prompt, cache, trial) for trial in self._trials])
            for prompt, cache in itertools.product(asked, self._caches)
        ]
        rank, ranks = paddle.distributed.get_rank(), paddle.distributed.get_world_size()
        if self._file and ranks > 1:
            # A rank goes through the others' shares too. That waits for them, and runs what they cannot
            # supply, such as the rows of a press whose fingerprint differs between ranks.
            for owner in (*range(rank, ranks), *range(rank)):
                with self._file.share_lock(owner):
                    self._file.reload()
                    share = batches[owner::ranks]
                    if owner == rank or any(map(self._missing, share)):
                        self._run_batches(llm, share)
        else:
            self._run_batches(llm, batches)
        headings = [heading for batch in batches for heading in batch.headings]
        if self._file and rank == 0:
            self._file.put_last(headings)
            self._report(setup, ", ".join(filter(None, (llm.info.name, llm._quantization))))
        return [self._result(self._rows[heading["key"]] | heading) for heading in headings]

    def _prompts(self, llm: "LLM") -> list[Prompt]:
        window, longest = llm._prompts.longest_context(_CALLER, None), max(self._source.lengths)
        if not self._source.given and longest > window:
            raise ValueError(f"--lengths: expected at most the model's {window:,} tokens, got {longest:,}")
        asked = self._source.prompts(lambda text: len(llm.encode(text)))
        for prompt in asked:
            with _naming(prompt.source):
                self._check_room(llm, prompt, window)
        return asked

    def _check_room(self, llm: "LLM", prompt: Prompt, window: int) -> None:
        """The engine stops at the window, and an answer that it cut would count against the press."""
        context = llm._prompts.context(_CALLER, prompt.context, None)
        question = llm._prompts.question(_CALLER, prompt.question, context.suffix, prompt.answer_prefix)
        tokens, limit = len(context.tokens) + len(question), self._source.answer_limit(prompt)
        if tokens + limit > window:
            raise ValueError(
                f"expected at most the model's {window:,} tokens, got {tokens:,} of context and question, "
                f"and max_new_tokens of {limit:,}"
            )

    def _heading(self, llm: "LLM", setup: str, prompt: Prompt, cache: str, trial: Trial) -> Row:
        """The key has the press's name and not its label, which depends on the other presses of a run."""
        row: Row = {"setup": setup, "model": llm.info.name, "seed": self._seed, "task": prompt.task}
        # The keys of an unquantised model stay those that earlier releases stored.
        row |= {"quantization": llm._quantization} if llm._quantization else {}
        row |= {"length": prompt.length, "sample": prompt.sample, "cache": cache, "press": trial.name}
        row |= {"variant": trial.variant, "ratio": trial.ratio, "expected": list(prompt.expected)}
        return {"key": _digest(row, prompt.content)} | row | {"press": trial.label}

    def _missing(self, batch: _Batch) -> list[tuple[Trial, Row]]:
        pairs = zip(self._trials, batch.headings, strict=True)
        return [(trial, heading) for trial, heading in pairs if heading["key"] not in self._rows]

    def _run_batches(self, llm: "LLM", batches: Sequence[_Batch]) -> None:
        total = len(batches) * len(self._trials)
        done = total - sum(len(self._missing(batch)) for batch in batches)
        with tqdm(desc="Answers", total=total, initial=done, unit="answer") as progress:
            for batch in batches:
                if missing := self._missing(batch):
                    self._answer(llm, batch.prompt, batch.cache, missing)
                    progress.update(len(missing))

    def _answer(self, llm: "LLM", prompt: Prompt, cache: Cache, missing: Sequence[tuple[Trial, Row]]) -> None:
        """Store the rows of the presses that answer, and then raise the first error of the others."""
        arguments = prompt.question, prompt.answer_prefix, cache, self._source.answer_limit(prompt)
        presses = [trial.press for trial, _ in missing]
        labels = ", ".join(dict.fromkeys(trial.label for trial, _ in missing))
        with _naming(f"{prompt.source}: {labels}"):
            results = llm.compare(
                prompt.context, presses, *arguments, seed=self._seed, kept_tokens=True, divergence=True
            )
        rows, failures = [], []
        for (trial, heading), result in zip(missing, results, strict=True):
            if result.get("error") is None:
                rows.append(self._row(prompt, heading, result))
            else:
                failures.append((trial, result["error"]))
        self._store(rows)
        if failures:
            trial, error = failures[0]
            ratio = "" if trial.ratio is None else f" at ratio {trial.ratio:g}"
            with _naming(f"{prompt.source}: {trial.label}{ratio}"):
                raise error

    def _row(self, prompt: Prompt, heading: Row, result: dict[str, Any]) -> Row:
        kept, score = result["kept_tokens"], prompt.score(result["answer"])
        file = f"kept/{heading['key']}.npz" if self._output and kept is not None else None
        if self._output and file:
            write_kept(self._output / file, kept)
        else:
            self._kept[heading["key"]] = kept
        measured = {name: result[name] for name in _MEASURED}
        return heading | measured | {"correct": score == 1, "score": score, "kept": file}

    def _store(self, rows: Sequence[Row]) -> None:
        if self._file:
            self._file.add(rows)
        else:
            self._rows |= {row["key"]: row for row in rows}

    def _result(self, row: Row) -> Result:
        kept = self._output / row["kept"] if self._output and row["kept"] else self._kept.get(row["key"])
        return Result(*(row[column.name] for column in fields(Result)[:-1]), kept)  # type: ignore[call-arg]

    def _report(self, setup: str, title: str) -> None:
        """Of a press whose data or code has changed, the report shows only the variant that ran last."""
        assert self._output
        rows = [row for row in self._rows.values() if row["version"] == VERSION and row.get("setup") == setup]
        latest = {row["press"]: row["variant"] for row in rows}
        results = report.summarize(row for row in rows if row["variant"] == latest[row["press"]])
        self.table = report.table(results)
        with writing(path := self._output / "table.md"):
            path.write_text(self.table, "utf-8")
        report.plot(results, title, self._output / "plot.png")


@contextlib.contextmanager
def _naming(subject: str) -> Iterator[None]:
    """Make an error say which prompt or press it is about. It keeps its type, which callers may catch."""
    try:
        yield
    except Exception as error:
        message = f"{subject}: {error}"
        arguments, error.args = error.args, (message,)
        if str(error) in (message, repr(message)):
            raise
        # Some errors, such as OSError, do not show their arguments.
        error.args = arguments
        raise ValueError(message) from error


def _digest(*parts: Any) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:24]
