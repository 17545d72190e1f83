"""A call's options for the chat template, and its messages as the template takes them."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from fastdeploy_ops._checks import refuse
from fastdeploy_ops.engine._text.tokenizer import Chat, ChatOptions, Text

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
    others = given.pop("chat_template_kwargs", {})
    variables = {**given, **others}
    if "tools" in variables and not allows_special_tokens:
        variables["tools"] = _with_each_string(variables["tools"], text.as_text)
    return ChatOptions(variables, allows_special_tokens)


def _with_each_string(value: Any, as_text: Callable[[str], str]) -> Any:
    """Through lists and dicts, as those of tools and their calls."""
    if isinstance(value, Mapping):
        return {
            _with_each_string(key, as_text): _with_each_string(own, as_text) for key, own in value.items()
        }
    if isinstance(value, list | tuple):
        return [_with_each_string(own, as_text) for own in value]
    return as_text(value) if isinstance(value, str) else value


def messages_of(caller: str, argument: str, chat: Chat, as_text: Callable[[str], str]) -> Chat:
    """Each content is one string, and every string has been through `as_text`."""

    def joined(message: Any) -> Mapping[str, Any]:
        if (
            not isinstance(message, Mapping)
            or "role" not in message
            or not {"content", "tool_calls"} & {*message}
        ):
            refuse(caller, argument, "messages that each have a role and content", chat)
        content = message.get("content")
        if isinstance(content, list | tuple):
            parts: list[Any] = [part.get("text") if isinstance(part, Mapping) else part for part in content]
            if not all(isinstance(part, str) for part in parts):
                refuse(caller, argument, "content whose parts are all text", content)
            return {**message, "content": "".join(parts)}
        return message

    return [_with_each_string(joined(message), as_text) for message in chat]
