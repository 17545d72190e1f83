"""A call's options for the chat template, and its messages as the template takes them."""

import dataclasses
import inspect
from collections.abc import Iterator, Mapping, Sequence, Set
from typing import Any

import numpy as np

from fastdeploy_ops._checks import refuse
from fastdeploy_ops.engine._loading.transformers import tool_schema
from fastdeploy_ops.engine._text.limits import MOST_DEPTH, VALUE_BYTES, Budget
from fastdeploy_ops.engine._text.tokenizer import ChatOptions, Text

KEYWORDS = {
    "tools": (Sequence, "a list of tools"),
    "enable_thinking": (bool, "True or False"),
    "chat_template_kwargs": (Mapping, "a dict"),
    "continue_final_message": (bool, "True or False"),
    "add_generation_prompt": (bool, "True or False"),
    "allow_special_tokens": (bool, "True or False"),
}


def chat_options(caller: str, keywords: Mapping[str, Any], text: Text) -> ChatOptions:
    given = {name: keywords[name] for name in KEYWORDS if keywords.get(name) is not None}
    for name, value in given.items():
        if not isinstance(value, KEYWORDS[name][0]) or isinstance(value, str):
            refuse(caller, name, KEYWORDS[name][1], value, TypeError)
    allows_special_tokens = given.pop("allow_special_tokens", False)
    variables, spent = {}, 0
    for name, value in given.items():
        budget = Budget(caller, name, spent)
        variables[name], spent = _plain(value, budget), budget.spent
    others = variables.pop("chat_template_kwargs", {})
    return ChatOptions(variables | others, allows_special_tokens, spent)


def is_chat(prompt: Any) -> bool:
    return isinstance(prompt, Sequence) and bool(prompt) and isinstance(prompt[0], Mapping)


def messages_of(chat: Sequence[Any], budget: Budget) -> list[dict[str, Any]]:
    """Return a checked copy of the messages, with each list of parts joined into one string."""
    messages: list[Any] = _plain(chat, budget)
    for message in messages:
        if not (isinstance(message, dict) and "role" in message and {"content", "tool_calls"} & {*message}):
            refuse(budget.caller, budget.argument, "messages that each have a role and content", chat)
        if isinstance(content := message.get("content"), list):
            parts: list[Any] = [part.get("text") if isinstance(part, dict) else part for part in content]
            if not all(isinstance(part, str) for part in parts):
                refuse(budget.caller, budget.argument, "content whose parts are all text", content)
            message["content"] = "".join(parts)
    return messages


def _plain(value: Any, budget: Budget, depth: int = 0) -> Any:
    """Copy a value into JSON's types, so that no text reaches the template inside another object."""
    budget.spend(VALUE_BYTES)
    if depth > MOST_DEPTH:
        refuse(budget.caller, budget.argument, f"values nested at most {MOST_DEPTH} deep", type(value))
    if isinstance(value, str):
        return budget.take(str.__str__(value))
    if value is None or isinstance(value, int | float):
        return value
    if isinstance(value, Mapping):
        return {_key(key, budget): _plain(item, budget, depth + 1) for key, item in value.items()}
    if isinstance(value, Sequence | Set | Iterator):
        return [_plain(item, budget, depth + 1) for item in value]
    return _plain(_contents(value), budget, depth + 1)


def _key(key: Any, budget: Budget) -> Any:
    return _plain(key if isinstance(key, str | int | float | None) else str(key), budget)


def _contents(value: Any) -> Any:
    if isinstance(value, np.generic):
        return value.item()
    if inspect.isfunction(value) or inspect.ismethod(value):
        return tool_schema(value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    # OpenAI's client returns Pydantic models.
    if hasattr(value, "model_dump"):
        return value.model_dump()
    return str(value)
