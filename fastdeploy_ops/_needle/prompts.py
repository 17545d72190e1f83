"""Prompts with a known answer are generated like RULER's niah_multikey_1, or read from RULER's rows."""

import bisect
import itertools
import json
import random
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from fastdeploy_ops._checks import checked_integer
from fastdeploy_ops._needle.words import ADJECTIVES, FILLER, NOUNS
from fastdeploy_ops._text_files import read_text

_INSTRUCTION = (
    "The text below hides some special magic numbers. Remember them, because you will be asked for one."
)
_NEEDLES = 4
_ANSWER_TOKENS = 128
DEFAULT_ANSWER_LIMIT = 50
# This allows for the chat template's tokens around the user's text.
_TEMPLATE_TOKENS = 32
_DEPTHS = [round(100 * i / 39) for i in range(40)]


@dataclass(frozen=True)
class Prompt:
    source: str  # Messages name the prompt by this.
    length: int | None  # A generated prompt has a nominal length.
    sample: int
    context: str
    question: str
    answer_prefix: str
    expected: tuple[str, ...]
    task: str | None = None
    max_new_tokens: int | None = None  # A RULER row can set this.

    @property
    def content(self) -> tuple[object, ...]:
        content = self.context, self.question, self.answer_prefix, self.expected, self.task
        return content if self.max_new_tokens is None else (*content, self.max_new_tokens)

    def score(self, answer: str) -> float:
        """By RULER's rule, a `qa` task needs any expected string, and another scores the share found."""
        text = re.sub(r"[\x00-\x1f]", "\n", answer.strip()).strip().lower()
        found = [part.lower() in text for part in self.expected]
        return float(any(found)) if (self.task or "").split("_")[0] == "qa" else sum(found) / len(found)


class PromptSource:
    """It checks the options that choose the prompts, and reads any given ones, before a model is needed."""

    def __init__(
        self,
        lengths: Sequence[int] | None,
        samples: int | None,
        seed: int,
        max_new_tokens: int | None,
        ruler: Path | None,
    ) -> None:
        if ruler and lengths:
            raise ValueError("--lengths: expected none, since the rows of --ruler have their own")
        self.given = from_ruler(ruler) if ruler else []
        if max_new_tokens is not None:
            self.given = [replace(prompt, max_new_tokens=None) for prompt in self.given]
        self.max_new_tokens = DEFAULT_ANSWER_LIMIT if max_new_tokens is None else max_new_tokens
        self.lengths = [
            checked_integer("needle.evaluate", "lengths", n, 1, 2**62)
            for n in dict.fromkeys(lengths or [1024])
        ]
        self._samples, self.seed = samples, seed

    def prompts(self, count_tokens: Callable[[str], int]) -> list[Prompt]:
        if self.given:
            return self.given[: self._samples]
        return [
            generated(self.seed, length, sample, lambda text: count_tokens(text) + _TEMPLATE_TOKENS)
            for length, sample in itertools.product(self.lengths, range(self._samples or 10))
        ]

    def answer_limit(self, prompt: Prompt) -> int:
        return prompt.max_new_tokens or self.max_new_tokens


def generated(seed: int, length: int, sample: int, count_tokens: Callable[[str], int]) -> Prompt:
    """`count_tokens` takes the whole user message."""
    rng = random.Random(f"{seed} {length} {sample}")
    keys = rng.sample([f"{adjective}-{noun}" for adjective in ADJECTIVES for noun in NOUNS], _NEEDLES)
    values = [str(rng.randint(1_000_000, 9_999_999)) for _ in keys]
    depths = rng.sample(_DEPTHS, _NEEDLES)
    asked = rng.randrange(_NEEDLES)
    # A sentence has well over four tokens.
    filler = [line for _ in range(length // 4 // len(FILLER) + 1) for line in rng.sample(FILLER, len(FILLER))]
    question = f"Which special magic number does the text give for {keys[asked]}?"
    prefix = f"According to the text, the special magic number for {keys[asked]} is"

    def context_with(count: int) -> str:
        sentences = filler[:count]
        for depth, key, value in sorted(zip(depths, keys, values, strict=True), reverse=True):
            sentences.insert(count * depth // 100, f"The special magic number for {key} is {value}.")
        return f"{_INSTRUCTION}\n{' '.join(sentences)}\n"

    def size_with(count: int) -> int:
        return count_tokens(context_with(count) + question + prefix) + _ANSWER_TOKENS

    count = bisect.bisect_right(range(len(filler) + 1), length, key=size_with) - 1
    if count < 0:
        raise ValueError(
            f"--lengths: expected room for the needles and an answer, {size_with(0)}, got {length}"
        )
    source = f"sample {sample} of length {length}"
    return Prompt(source, length, sample, context_with(count), question, prefix, (values[asked],))


def from_ruler(path: Path) -> list[Prompt]:
    prompts: list[Prompt] = []
    for number, line in enumerate(read_text(path).split("\n"), 1):
        if not line.strip():
            continue
        source = f"{path}, line {number}"
        try:
            row = json.loads(line)
        except ValueError as error:
            raise ValueError(
                f"{source}: expected a JSON object, got invalid JSON: {error.args[0].split(':')[0]}"
            ) from None
        if not isinstance(row, dict):
            raise ValueError(f"{source}: expected a JSON object, got {type(row).__name__}")
        texts = {
            "context": row.get("context"),
            "question": row.get("question"),
            "answer_prefix": row.get("answer_prefix") or "",
            "task": row.get("task") or "",
        }
        for name, text in texts.items():
            if not isinstance(text, str):
                raise ValueError(f"{source}: expected a string in '{name}', got {json.dumps(text)[:60]}")
        answers = answer if isinstance(answer := row.get("answer"), list) else [answer]
        if not answers or not all(type(one) in (str, int) and one != "" for one in answers):
            raise ValueError(
                f"{source}: expected a string or a list of them in 'answer', got {json.dumps(answer)[:60]}"
            )
        context, question, prefix, task = map(str, texts.values())
        expected, limit = tuple(map(str, answers)), _answer_limit(source, row.get("max_new_tokens"))
        prompts.append(
            Prompt(source, None, len(prompts), context, question, prefix, expected, task or None, limit)
        )
    if not prompts:
        raise ValueError(f"{path}: expected a JSON object on each line, got an empty file")
    return prompts


def _answer_limit(source: str, given: object) -> int | None:
    """Pandas writes 128.0 in a column that has gaps, and a converted CSV file has only strings."""
    if given is None or given == "":
        return None
    if found := re.fullmatch(r"([1-9][0-9]{0,8})(\.0)?", str(given).strip()):
        return int(found[1])
    raise ValueError(
        f"{source}: expected a positive integer in 'max_new_tokens', got {json.dumps(given)[:60]}"
    )
