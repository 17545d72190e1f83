"""From what a caller passes to checked token ids."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from fastdeploy_ops._checks import checked_integer, refuse
from fastdeploy_ops.engine._models.config import Config
from fastdeploy_ops.engine._text.chat import messages_of
from fastdeploy_ops.engine._text.tokenizer import ChatOptions, Text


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
        # Tokenizers without a limit store a huge number.
        stated = self.text.longest
        return stated if isinstance(stated, int) and 0 < stated < 2**29 else self.config.rope.window
