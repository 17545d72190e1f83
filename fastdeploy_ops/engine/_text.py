"""Between text and tokens: the tokenizer and the chat template."""

import functools
import json
import uuid
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, NoReturn

import jinja2
import jinja2.sandbox
from tokenizers import Tokenizer

from fastdeploy_ops.engine._checkpoint import Checkpoint, CheckpointError, blaming
from fastdeploy_ops.engine._detokenizer import Pieces

Chat = Sequence[Mapping[str, Any]]


def _reject(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _decode(tokenizer: Any, tokens: list[int]) -> str:
    return str(tokenizer.decode(tokens, skip_special_tokens=True)) if tokenizer else ""


class Text:
    """A checkpoint without tokenizer.json still takes prompts of token ids, and gives no text."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._folder, self._tokenizer = checkpoint.folder, None
        if definition := checkpoint.settings("tokenizer.json"):
            with blaming(self._folder / "tokenizer.json"):
                tokenizer: Any = Tokenizer.from_str(
                    json.dumps(definition | {"padding": None, "truncation": None})
                )
                # From tokenizers 1.0, a compiled object encodes. Transformers pins an earlier release.
                self._tokenizer = tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer

        self.pieces = Pieces(functools.partial(_decode, self._tokenizer), self._tokenizer is not None)
        self.special_ids = {token["id"] for token in definition.get("added_tokens", []) if token["special"]}
        settings = checkpoint.settings("special_tokens_map.json") | checkpoint.settings(
            "tokenizer_config.json"
        )
        self.longest = settings.get("model_max_length")
        self._special = {
            name: token.get("content") if isinstance(token, dict) else token
            for name, token in settings.items()
            if name.endswith("_token") and isinstance(token, str | dict)
        }
        self._template_file = self._folder / "chat_template.jinja"
        self._template_source = settings.get("chat_template")
        self.has_template = bool(self._template_source) or self._template_file.exists()

    def _require_tokenizer(self) -> Any:
        if self._tokenizer is None:
            raise CheckpointError(f"{self._folder / 'tokenizer.json'} is missing, so text cannot be used")
        return self._tokenizer

    def encode(self, text: str, *, add_special_tokens: bool = False) -> list[int]:
        text.encode()  # Names a lone surrogate, which the tokenizer would call a wrong type.
        return list(
            map(int, self._require_tokenizer().encode(text, add_special_tokens=add_special_tokens).ids)
        )

    def decode(self, tokens: list[int]) -> str:
        return _decode(self._require_tokenizer(), tokens)

    def render(self, chat: Chat, **options: Any) -> str:
        template = self._template
        try:
            return template.render(messages=chat, add_generation_prompt=True, **self._special, **options)
        except (jinja2.TemplateError, TypeError) as error:
            raise ValueError(f"the chat template of {self._folder} refused the messages: {error}") from error

    def around_question(self, context: str, **options: Any) -> tuple[str, str]:
        """The text before and after a question that directly follows `context` in one user message."""
        if not self.has_template:
            return (self._special.get("bos_token") or "") + context, "\n"
        question = uuid.uuid4().hex
        parts = self.render([{"role": "user", "content": context + question}], **options).split(question)
        if len(parts) != 2:
            raise CheckpointError(f"the chat template of {self._folder} must show a message once, unchanged")
        return parts[0], parts[1]

    @functools.cached_property
    def _template(self) -> jinja2.Template:
        if not self.has_template:
            raise CheckpointError(
                f"{self._folder} has no chat template, so prompts must be text or token ids"
            )
        environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        environment.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)
        environment.globals |= {
            "raise_exception": _reject,
            "strftime_now": lambda form: datetime.now().strftime(form),
        }
        with blaming(f"the chat template of {self._folder}"):
            source: Any = self._template_source
            if self._template_file.exists():
                source = self._template_file.read_text("utf-8-sig")
            elif isinstance(source, list):
                source = {entry["name"]: entry["template"] for entry in source}["default"]
            return environment.from_string(source)
