"""From what a caller passes to checked token ids. Any number of threads may call it at once."""

import itertools
import warnings
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from fastdeploy_ops._checks import checked_integer, refuse
from fastdeploy_ops.engine._models.config import Config
from fastdeploy_ops.engine._text.chat import is_chat, messages_of
from fastdeploy_ops.engine._text.limits import MOST_BYTES, MOST_TOKENS, Budget
from fastdeploy_ops.engine._text.tokenizer import ChatOptions, Text, as_text, placeholder

# The warning about a cut counts this many of the lost tokens.
_COUNTED_TOKENS = 1 << 18


class SharedContext(NamedTuple):
    """The tokens up to a question, how many of them open the template, and the text after the question.

    `suffix` knows which of its markers count, so it must reach `question` or `Text.encode` as it is.
    """

    tokens: list[int]
    opening: int
    suffix: str


@dataclass(frozen=True)
class Prompts:
    config: Config
    text: Text
    chat: ChatOptions = field(default_factory=ChatOptions)

    @property
    def end_tokens(self) -> list[int]:
        token = self.text.end_token
        if token is None or token >= self.config.vocab:
            return [*self.config.end_tokens]
        return [*self.config.end_tokens, token]

    @property
    def _window(self) -> int:
        return self.config.rope.window

    def encode(self, caller: str, argument: str, text: Any) -> list[int]:
        """Return the text's tokens, with no special token added."""
        tokens = self.text.encode(Budget(caller, argument).take(text))
        _check_count(caller, argument, len(tokens), 0, MOST_TOKENS)
        return tokens

    def tokens(self, caller: str, argument: str, prompt: Any) -> list[int]:
        return self._checked(caller, argument, self._encoded(caller, argument, prompt, self._window))

    def with_question(
        self, caller: str, argument: str, prompt: Any, delimiter: int | None
    ) -> tuple[list[int], int]:
        """Return the tokens without the delimiter, and how many of them followed it."""
        if delimiter is None:
            refuse(caller, "press", "one with a delimiter_token_id, to find the prompt's question", None)
        tokens = self._encoded(caller, argument, prompt, self._window + 1, delimiter)
        _check_count(caller, argument, len(tokens) - 1, -1, self._window)
        if (count := tokens.count(delimiter)) != 1 or tokens[-1] == delimiter:
            got = f"{count} delimiters" if count != 1 else "no question"
            refuse(caller, argument, f"a context, one delimiter {delimiter}, and a question", got)
        at = tokens.index(delimiter)
        return self._checked(caller, argument, tokens[:at] + tokens[at + 1 :]), len(tokens) - at - 1

    def opening(self, prompt: Any, tokens: list[int]) -> int:
        """Return how many of a chat's tokens come before the first user message's text."""
        if not is_chat(prompt):
            return 0
        messages, mark = messages_of(prompt, Budget("LLM", "prompt")), placeholder()
        first = next((message for message in messages if message["role"] == "user"), None)
        if first is None:
            return 0
        first["content"] = mark
        text = self.text.render(messages, self.chat)
        before = self.text.encode(text.part(0, max(text.find(mark), 0)), most=len(tokens))
        # The opening's last characters may share a token with the message's first.
        pairs = zip(before, tokens, strict=False)
        return sum(1 for _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs))

    def longest_context(self, caller: str, given: int | None) -> int:
        return self._window if given is None else checked_integer(caller, "max_context_length", given, 1)

    def context(self, caller: str, context: Any, max_context_length: int | None) -> SharedContext:
        """Tokenise a context. Only `max_context_length` cuts it, and one past the window is refused."""
        if self.chat.continues:
            refuse(caller, "continue_final_message", "False, since 'answer_prefix' starts the reply", True)
        if not isinstance(context, str):
            refuse(caller, "context", "a string", context, TypeError)
        longest = self.longest_context(caller, max_context_length)
        may_cut = max_context_length is not None and longest <= self._window
        most = longest + _COUNTED_TOKENS if may_cut else self._window
        tokens: list[int] = []
        # A context that is to be cut may pass the limit on bytes. A character has at most four.
        if may_cut and len(context) > (readable := (MOST_BYTES - self.chat.size) // 4):
            tokens, suffix = self._framed(caller, context[:readable], most)
        is_partial = len(tokens) > longest
        if not is_partial:
            tokens, suffix = self._framed(caller, context, most)
        if may_cut and len(tokens) > longest:
            count = f"{len(tokens):,}" + (" or more" if is_partial or len(tokens) > most else "")
            warnings.warn(f"The context is cut from {count} to {longest:,} tokens.", stacklevel=3)
            tokens = tokens[:longest]
        _check_count(caller, "context", len(tokens), 0, self._window)
        opening = len(self._framed(caller, "", self._window)[0])
        return SharedContext(self.ids(caller, "context", tokens), min(opening, len(tokens)), suffix)

    def question(self, caller: str, question: Any, suffix: str, answer_prefix: Any) -> list[int]:
        """Return the tokens that follow a context."""
        text = as_text(Budget(caller, "question").take(question), self.chat) + suffix
        text += Budget(caller, "answer_prefix").take(answer_prefix)
        # The refusal of too many tokens names the longer of the two.
        argument = "answer_prefix" if len(answer_prefix) > len(question) else "question"
        return self._checked(caller, argument, self.text.encode(text, most=self._window))

    def check_stop(self, caller: str, stop: str | Sequence[int]) -> None:
        if isinstance(stop, str):
            self.text.require_tokenizer()
            Budget(caller, "stop").take(stop)
        else:
            self.ids(caller, "stop", stop)

    def ids(self, caller: str, argument: str, ids: Iterable[int]) -> list[int]:
        if not isinstance(ids, Iterable):
            refuse(caller, argument, "a list of token ids", ids, TypeError)
        tokens = _first_ids(caller, argument, ids, MOST_TOKENS)
        _check_count(caller, argument, len(tokens), 0, MOST_TOKENS)
        # Checking a long prompt's ids one by one would delay its first token.
        if {*map(type, tokens)} == {int} and min(tokens) >= 0 and max(tokens) < self.config.vocab:
            return tokens
        return [checked_integer(caller, argument, token, 0, self.config.vocab - 1) for token in tokens]

    def _framed(self, caller: str, context: str, most: int) -> tuple[list[int], str]:
        context = Budget(caller, "context", self.chat.size).take(context)
        before, suffix = self.text.around_question(context, self.chat)
        return self.text.encode(before, most=most), suffix

    def _encoded(
        self, caller: str, argument: str, prompt: Any, most: int, delimiter: int | None = None
    ) -> list[int]:
        """Return the prompt's unchecked tokens, or more than `most` of its first ones."""
        if isinstance(prompt, str):
            return self.text.encode(Budget(caller, argument).take(prompt), add_special_tokens=True, most=most)
        if is_chat(prompt):
            messages = messages_of(prompt, Budget(caller, argument, self.chat.size))
            return self.text.encode(self.text.render(messages, self.chat, delimiter), most=most)
        if not isinstance(prompt, list | tuple | range | np.ndarray):
            refuse(caller, argument, "text, a list of token ids or a list of messages", prompt, TypeError)
        return _first_ids(caller, argument, prompt, min(most, MOST_TOKENS))

    def _checked(self, caller: str, argument: str, tokens: list[int]) -> list[int]:
        _check_count(caller, argument, len(tokens), 1, self._window)
        return self.ids(caller, argument, tokens)


def _first_ids(caller: str, argument: str, ids: Iterable[int], most: int) -> list[int]:
    """Read one id past `most` and no further, since there may be no end to them."""
    if not isinstance(ids, np.ndarray):
        return [*itertools.islice(ids, most + 1)]
    if ids.ndim != 1:
        refuse(caller, argument, "token ids on one axis", ids.shape, TypeError)
    return list(ids[: most + 1].tolist())


def _check_count(caller: str, argument: str, count: int, least: int, most: int) -> None:
    """Refuse a count of tokens, which may have stopped early if it is past `most`."""
    if least <= count <= most:
        return
    expected = f"{least} to {most:,}" if least > 0 else f"at most {most:,}"
    got = f"{count:,} or more" if count > most else count
    raise ValueError(f"{caller}: argument '{argument}': expected {expected} tokens, got {got}")
