"""From what a caller passes to checked token ids."""

import os
import uuid
import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from fastdeploy_ops._checks import checked_integer, refuse
from fastdeploy_ops.engine._models.config import Config
from fastdeploy_ops.engine._text.chat import messages_of
from fastdeploy_ops.engine._text.tokenizer import ChatOptions, Text


class SharedContext(NamedTuple):
    """The tokens up to a question, how many of them open the template, and the text after the question."""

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
        own = self.text.end_token
        return [*self.config.end_tokens, *([own] if own is not None and own < self.config.vocab else [])]

    def as_text(self, text: str, but: int | None = None) -> str:
        """What a user has typed, in which a special token is only text."""
        return text if self.chat.allows_special_tokens else self.text.as_text(text, but)

    def tokens(self, caller: str, argument: str, prompt: Any) -> list[int]:
        return self._checked(caller, argument, self._encoded(caller, argument, prompt))

    def with_question(
        self, caller: str, argument: str, prompt: Any, delimiter: int | None
    ) -> tuple[list[int], int]:
        """The tokens without the delimiter, and how many of them followed it."""
        if delimiter is None:
            refuse(caller, "press", "one with a delimiter_token_id, to find the prompt's question", None)
        tokens = list(self._encoded(caller, argument, prompt, delimiter))
        if (count := tokens.count(delimiter)) != 1 or tokens[-1] == delimiter:
            got = f"{count} delimiters" if count != 1 else "no question"
            refuse(caller, argument, f"a context, one delimiter {delimiter}, and a question", got)
        at = tokens.index(delimiter)
        return self._checked(caller, argument, tokens[:at] + tokens[at + 1 :]), len(tokens) - at - 1

    def _encoded(self, caller: str, argument: str, prompt: Any, delimiter: int | None = None) -> Any:
        if isinstance(prompt, str):
            prompt = self.text.encode(prompt, add_special_tokens=True)
        elif isinstance(prompt, Sequence) and prompt and isinstance(prompt[0], Mapping):
            messages = messages_of(caller, argument, prompt, lambda text: self.as_text(text, delimiter))
            prompt = self.text.encode(self.text.render(messages, self.chat))
        elif not isinstance(prompt, list | tuple | range | np.ndarray):
            refuse(caller, argument, "text, a list of token ids or a list of messages", prompt, TypeError)
        return prompt

    def _checked(self, caller: str, argument: str, prompt: Any) -> list[int]:
        if not 0 < len(prompt) <= self.config.rope.window:
            refuse(caller, argument, f"1 to {self.config.rope.window:,} tokens", len(prompt))
        return self.ids(caller, argument, prompt)

    def check_stop(self, caller: str, stop: str | Sequence[int]) -> None:
        self.text.require_tokenizer() if isinstance(stop, str) else self.ids(caller, "stop", stop)

    def ids(self, caller: str, argument: str, ids: Iterable[int]) -> list[int]:
        if not isinstance(ids, Iterable):
            refuse(caller, argument, "a list of token ids", ids, TypeError)
        tokens = ids.tolist() if isinstance(ids, np.ndarray) else list(ids)
        # Checking a long prompt's ids one by one would delay its first token.
        if {*map(type, tokens)} == {int} and min(tokens) >= 0 and max(tokens) < self.config.vocab:
            return tokens
        return [checked_integer(caller, argument, token, 0, self.config.vocab - 1) for token in tokens]

    def longest_context(self, caller: str, given: int | None) -> int:
        if given is not None:
            return checked_integer(caller, "max_context_length", given, 1)
        return self.config.rope.window

    def encode(self, caller: str, argument: str, text: Any) -> list[int]:
        """Return the text's tokens, with no special token added."""
        return self.text.encode(_string(caller, argument, text))

    def opening(self, prompt: Any, tokens: list[int]) -> int:
        """Return how many of a chat's tokens come before the first user message's text."""
        if not (isinstance(prompt, Sequence) and prompt and isinstance(prompt[0], Mapping)):
            return 0
        messages, mark = [*messages_of("", "", prompt, self.as_text)], uuid.uuid4().hex
        first = next((index for index, message in enumerate(messages) if message["role"] == "user"), None)
        if first is None:
            return 0
        messages[first] = {**messages[first], "content": mark}
        before = self.text.encode(self.text.render(messages, self.chat).partition(mark)[0])
        return len(os.path.commonprefix([before, tokens]))

    def context(self, caller: str, context: Any, max_context_length: int | None) -> SharedContext:
        if self.chat.continues:
            refuse(caller, "continue_final_message", "False, since 'answer_prefix' starts the reply", True)
        longest = self.longest_context(caller, max_context_length)
        before, suffix = self.text.around_question(_string(caller, "context", context), self.chat)
        tokens = self.ids(caller, "context", self.text.encode(before))
        if max_context_length is not None and len(tokens) > longest:
            warnings.warn(f"The context is cut from {len(tokens):,} to {longest:,} tokens.", stacklevel=4)
            tokens = tokens[:longest]
        if len(tokens) > self.config.rope.window:
            refuse(caller, "context", f"at most {self.config.rope.window:,} tokens", len(tokens))
        opening = len(self.text.encode(self.text.around_question("", self.chat)[0]))
        return SharedContext(tokens, min(opening, len(tokens)), suffix)

    def question(self, caller: str, question: Any, suffix: str, answer_prefix: Any) -> list[int]:
        """Return the tokens that follow a context."""
        text = self.as_text(_string(caller, "question", question)) + suffix
        tokens = self.text.encode(text + _string(caller, "answer_prefix", answer_prefix))
        return self._checked(caller, "question", tokens)


def _string(caller: str, argument: str, text: Any) -> str:
    return text if isinstance(text, str) else refuse(caller, argument, "a string", text, TypeError)
