"""A call's options for the chat template, and its messages as the template takes them."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from fastdeploy_ops._checks import refuse
from fastdeploy_ops.engine._text import Chat, ChatOptions

KEYWORDS = {
    "tools": (Sequence, "a list of tools"),
    "enable_thinking": (bool, "True or False"),
    "chat_template_kwargs": (Mapping, "a dict"),
    "continue_final_message": (bool, "True or False"),
    "allow_special_tokens": (bool, "True or False"),
}


def chat_options(caller: str, keywords: Mapping[str, Any]) -> ChatOptions:
    given = {name: keywords[name] for name in KEYWORDS if keywords.get(name) is not None}
    for name, value in given.items():
        if not isinstance(value, KEYWORDS[name][0]) or isinstance(value, str):
            refuse(caller, name, KEYWORDS[name][1], value, TypeError)
    variables = {name: given[name] for name in ("tools", "enable_thinking") if name in given}
    return ChatOptions(
        variables | dict(given.get("chat_template_kwargs", {})),
        given.get("continue_final_message", False),
        given.get("allow_special_tokens", False),
    )


def messages_of(caller: str, argument: str, chat: Chat, as_text: Callable[[str], str]) -> Chat:
    """Each content is one string, which has been through `as_text`."""

    def with_text(message: Any) -> Mapping[str, Any]:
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
            content = "".join(parts)
        return {**message, "content": as_text(content)} if isinstance(content, str) else message

    return [*map(with_text, chat)]
