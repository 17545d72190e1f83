"""Between text and tokens: Transformers' tokenizer and chat template."""

import collections
import re
import uuid
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import jinja2

from fastdeploy_ops._checks import refuse
from fastdeploy_ops.engine._loading.checkpoint import Checkpoint, CheckpointError
from fastdeploy_ops.engine._loading.transformers import load_tokenizer
from fastdeploy_ops.engine._text.decoder import Decoder
from fastdeploy_ops.engine._text.detokenizer import Pieces
from fastdeploy_ops.engine._text.encoder import Encoder
from fastdeploy_ops.engine._text.limits import MOST_DECODED_BYTES, MOST_TOKENS
from fastdeploy_ops.engine._text.markers import Disguise, Marked, Markers, any_of

Chat = Sequence[Mapping[str, Any]]
# A model writes these inside its turn, and they come back in the next request's history.
_REPLY_TAGS = "<think>", "</think>", "<tool_call>", "</tool_call>"


@dataclass(frozen=True)
class ChatOptions:
    """`variables` go to Transformers' `apply_chat_template`, and count as `size` bytes of each chat."""

    variables: Mapping[str, Any] = field(default_factory=dict)
    allows_special_tokens: bool = False
    size: int = 0

    @property
    def continues(self) -> bool:
        return bool(self.variables.get("continue_final_message"))


class Text:
    """A checkpoint without tokenizer.json still takes prompts of token ids, and gives no text."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._folder, self._tokenizer = checkpoint.folder, load_tokenizer(checkpoint)
        backend = getattr(self._tokenizer, "backend_tokenizer", None)
        added = backend.get_added_tokens_decoder() if backend else {}
        special = {
            number: token.content for number, token in added.items() if token.special and token.content
        }
        templates = getattr(self._tokenizer, "chat_template", None) or {}
        self._markers = Markers(added, templates.values())
        self._encoder = Encoder(backend, self._markers.texts) if backend else None
        decoder = Decoder(backend, special) if backend else None
        self.pieces = Pieces(decoder, re.compile(any_of(special.values())))
        self.end_token: int | None = getattr(self._tokenizer, "eos_token_id", None)
        self.has_template = bool(templates)

    def vocabulary(self) -> dict[int, str]:
        """Return the tokens by their ids, without the added ones. Without a tokenizer there are none."""
        if self._tokenizer is None:
            return {}
        backend = self._tokenizer.backend_tokenizer
        added = backend.get_added_tokens_decoder()
        return {id: piece for piece, id in backend.get_vocab(False).items() if id not in added}

    def require_tokenizer(self) -> Encoder:
        if self._encoder is None:
            raise CheckpointError(f"{self._folder / 'tokenizer.json'} is missing, so text cannot be used")
        return self._encoder

    def encode(self, text: str, *, add_special_tokens: bool = False, most: int = MOST_TOKENS) -> list[int]:
        """Return the text's tokens, or stop with its first ones once there are more than `most`."""
        encoder = self.require_tokenizer()
        tokens = encoder(text, most)
        return [*encoder.leading, *tokens, *encoder.trailing] if add_special_tokens else tokens

    def decode(self, tokens: list[int]) -> str:
        if len(tokens) * self.require_tokenizer().longest_token > MOST_DECODED_BYTES:
            piece = self._tokenizer.backend_tokenizer.id_to_token
            size = sum(
                len(piece(token) or "") * count for token, count in collections.Counter(tokens).items()
            )
            if size > MOST_DECODED_BYTES:
                refuse("LLM.decode", "tokens", f"at most {MOST_DECODED_BYTES:,} bytes of text", size)
        return self.pieces.decode(tokens)

    def render(self, chat: Chat, options: ChatOptions, delimiter: int | None = None) -> Marked:
        """Return the template's text. Of the markers in users' text, only `delimiter` counts."""
        self.require_tokenizer()
        if not self.has_template:
            raise CheckpointError(
                f"{self._folder} has no chat template, so prompts must be text or token ids"
            )
        variables = {"add_generation_prompt": not options.continues, **options.variables, "tokenize": False}
        if options.allows_special_tokens:
            return Marked(self._apply_template(chat, variables))
        trusted = [self._markers.texts[delimiter]] if delimiter in self._markers.texts else []

        def template(disguise: Disguise) -> str:
            return self._apply_template(
                [_disguised_message(message, disguise, trusted) for message in chat],
                {
                    name: value if _is_trusted(name, value) else _disguised(value, disguise)
                    for name, value in variables.items()
                },
            )

        return self._markers.render(template)

    def _apply_template(self, chat: Chat, variables: Mapping[str, Any]) -> str:
        try:
            return str(self._tokenizer.apply_chat_template([*chat], **variables))
        except jinja2.TemplateSyntaxError as error:
            raise CheckpointError(f"the chat template of {self._folder} cannot be read: {error}") from error
        except (jinja2.TemplateError, TypeError) as error:
            raise ValueError(f"the chat template of {self._folder} refused the messages: {error}") from error

    def around_question(self, context: str, options: ChatOptions | None = None) -> tuple[Marked, Marked]:
        """Return the text before and after a question that directly follows `context` in one user message."""
        options = options or ChatOptions()
        if not self.has_template:
            begin = Marked(getattr(self._tokenizer, "bos_token", None) or "")
            return begin + as_text(context, options), Marked("\n")
        question = placeholder()
        text = self.render([{"role": "user", "content": context + question}], options)
        if text.count(question) != 1:
            raise CheckpointError(f"the chat template of {self._folder} must show a message once, unchanged")
        place = text.index(question)
        return text.part(0, place), text.part(place + len(question))


def as_text(typed: str, options: ChatOptions) -> Marked:
    """Return what a user has typed, in which no marker counts unless the options allow it."""
    return Marked(typed, None if options.allows_special_tokens else "\0" * len(typed))


def placeholder() -> str:
    """Return a text that no user can guess, and that a change of case leaves alone."""
    return str(uuid.uuid4().int)


def _is_trusted(name: Any, value: Any) -> bool:
    """Return whether a variable is there to hold markup, as `bos_token` is."""
    return isinstance(value, str) and (name == "chat_template" or str(name).endswith("_token"))


def _disguised_message(message: Mapping[str, Any], disguise: Disguise, trusted: list[str]) -> dict[str, Any]:
    if message["role"] == "assistant":
        trusted = [*trusted, *_REPLY_TAGS]
    return {
        _disguised(key, disguise): _disguised(value, disguise, trusted if key == "content" else ())
        for key, value in message.items()
    }


def _disguised(value: Any, disguise: Disguise, trusted: Collection[str] = ()) -> Any:
    if isinstance(value, str):
        return disguise(value, trusted)
    if isinstance(value, dict):
        return {_disguised(key, disguise): _disguised(item, disguise) for key, item in value.items()}
    if isinstance(value, list):
        return [_disguised(item, disguise) for item in value]
    return value
