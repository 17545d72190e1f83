"""Between text and tokens: Transformers' tokenizer and chat template."""

import functools
import re
import uuid
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import jinja2

from fastdeploy_ops.engine._loading.checkpoint import Checkpoint, CheckpointError
from fastdeploy_ops.engine._loading.transformers import load_tokenizer
from fastdeploy_ops.engine._text.decoder import Decoder
from fastdeploy_ops.engine._text.detokenizer import Pieces

Chat = Sequence[Mapping[str, Any]]


@dataclass(frozen=True)
class ChatOptions:
    """`variables` go to Transformers' `apply_chat_template`."""

    variables: Mapping[str, Any] = field(default_factory=dict)
    allows_special_tokens: bool = False

    @property
    def continues(self) -> bool:
        return bool(self.variables.get("continue_final_message"))


class Text:
    """A checkpoint without tokenizer.json still takes prompts of token ids, and gives no text."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._folder, self._tokenizer = checkpoint.folder, load_tokenizer(checkpoint)
        tokenizer = self._tokenizer
        added = {} if tokenizer is None else tokenizer.backend_tokenizer.get_added_tokens_decoder()
        self._special = {number: token for number, token in added.items() if token.special and token.content}
        self._ids = {token.content: number for number, token in self._special.items()}
        self._any_special = re.compile(
            "|".join(map(re.escape, sorted(self._ids, key=len, reverse=True))) or "(?!)"
        )
        # Stands for a special token's text where that must stay text. No user can guess it.
        self._mark = uuid.uuid4().hex
        decoder = None if tokenizer is None else Decoder(tokenizer.backend_tokenizer, self._special)
        self.pieces = Pieces(decoder, self._any_special)
        self.longest = getattr(tokenizer, "model_max_length", None)
        self.end_token: int | None = getattr(tokenizer, "eos_token_id", None)
        self.has_template = bool(getattr(tokenizer, "chat_template", None))

    def require_tokenizer(self) -> Any:
        if self._tokenizer is None:
            raise CheckpointError(f"{self._folder / 'tokenizer.json'} is missing, so text cannot be used")
        return self._tokenizer

    def as_text(self, text: str, but: int | None = None) -> str:
        """For `encode`, which then reads no special token in this part of its text."""

        def mark(found: re.Match[str]) -> str:
            return found[0] if (number := self._ids[found[0]]) == but else f"{self._mark}x{number}x"

        return self._any_special.sub(mark, text)

    def encode(self, text: str, *, add_special_tokens: bool = False) -> list[int]:
        text.encode()  # Names a lone surrogate, which the tokenizer would call a wrong type.
        backend = self.require_tokenizer().backend_tokenizer
        if self._mark not in text:
            return list(backend.encode(text, add_special_tokens=add_special_tokens).ids)
        # The real special tokens take secret names, so that the others can have their own text back.
        text = self._any_special.sub(lambda found: self._secret_name(self._ids[found[0]]), text)
        text = re.sub(rf"{self._mark}x(\d+)x", lambda found: self._special[int(found[1])].content, text)
        twin, real_ids = self._with_secret_names
        return [
            real_ids.get(own, own) for own in twin.encode(text, add_special_tokens=add_special_tokens).ids
        ]

    def _secret_name(self, token: int) -> str:
        return f"{self._mark}s{token}s"

    @functools.cached_property
    def _with_secret_names(self) -> tuple[Any, dict[int, int]]:
        from tokenizers import AddedToken

        backend = self.require_tokenizer().backend_tokenizer
        twin = type(backend).from_str(backend.to_str())
        twin.encode_special_tokens = True
        twin.add_tokens(
            [
                AddedToken(
                    self._secret_name(number), lstrip=own.lstrip, rstrip=own.rstrip, normalized=own.normalized
                )
                for number, own in self._special.items()
            ]
        )
        return twin, {twin.token_to_id(self._secret_name(number)): number for number in self._special}

    def decode(self, tokens: list[int]) -> str:
        self.require_tokenizer()
        return self.pieces.decode(tokens)

    def render(self, chat: Chat, options: ChatOptions) -> str:
        tokenizer = self.require_tokenizer()
        if not self.has_template:
            raise CheckpointError(
                f"{self._folder} has no chat template, so prompts must be text or token ids"
            )
        variables = {"add_generation_prompt": not options.continues, **options.variables, "tokenize": False}
        try:
            return str(tokenizer.apply_chat_template([*chat], **variables))
        except jinja2.TemplateSyntaxError as error:
            raise CheckpointError(f"the chat template of {self._folder} cannot be read: {error}") from error
        except (jinja2.TemplateError, TypeError) as error:
            raise ValueError(f"the chat template of {self._folder} refused the messages: {error}") from error

    def around_question(self, context: str, options: ChatOptions | None = None) -> tuple[str, str]:
        """The text before and after a question that directly follows `context` in one user message."""
        options = options or ChatOptions()
        context = context if options.allows_special_tokens else self.as_text(context)
        if not self.has_template:
            return (getattr(self._tokenizer, "bos_token", None) or "") + context, "\n"
        question = uuid.uuid4().hex
        parts = self.render([{"role": "user", "content": context + question}], options).split(question)
        if len(parts) != 2:
            raise CheckpointError(f"the chat template of {self._folder} must show a message once, unchanged")
        return parts[0], parts[1]
