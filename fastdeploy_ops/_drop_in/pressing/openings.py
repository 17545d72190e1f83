"""A chat's opening is all that its template puts before the user's first words, such as the system prompt.

Only the process that applies the template has the messages, so the count travels with the request.
"""

import copy
import functools
import itertools
import operator
from contextvars import ContextVar
from types import ModuleType
from typing import Any

from fastdeploy_ops._drop_in.hooks import after_method, override

_KEY = "fastdeploy_ops_opening"
_INSTRUCTING_ROLES = "system", "developer"
# No user's text starts like this.
_STAND_IN = {"role": "user", "content": "\u241a"}
_latest = ContextVar(_KEY, default=0)


def opening_of(request: Any) -> int:
    return max(int(getattr(request, _KEY, 0)), 0)


class _Processor:
    """A request is a dict or a `Request`, and both take keys."""

    def __init__(self, processor: Any, min_tokens: int) -> None:
        self._min_tokens = min_tokens
        entries = [name for name in ("process_request_dict", "process_request") if hasattr(processor, name)]
        self._theirs = override(processor, self, "messages2ids", *entries)

    def process_request_dict(self, request: Any, *arguments: Any, **keywords: Any) -> Any:
        return self._with_opening(self._theirs.process_request_dict, request, *arguments, **keywords)

    def process_request(self, request: Any, *arguments: Any, **keywords: Any) -> Any:
        return self._with_opening(self._theirs.process_request, request, *arguments, **keywords)

    def messages2ids(self, request: Any, **keywords: Any) -> Any:
        tokens = self._theirs.messages2ids(request, **keywords)
        if len(tokens) >= self._min_tokens:
            twin = copy.copy(request)
            instructions = itertools.takewhile(_instructs, request["messages"])
            twin["messages"] = [*instructions, _STAND_IN]
            is_same = map(operator.eq, tokens, self._theirs.messages2ids(twin, **keywords))
            _latest.set(sum(itertools.takewhile(bool, is_same)))
        return tokens

    @staticmethod
    def _with_opening(process: Any, request: Any, *arguments: Any, **keywords: Any) -> Any:
        _latest.set(0)
        processed = process(request, *arguments, **keywords)
        request[_KEY] = _latest.get()
        return processed


def _instructs(message: Any) -> bool:
    return message["role"] in _INSTRUCTING_ROLES


def measure_openings(module: ModuleType, min_tokens: int) -> None:
    after_method(
        module.InputPreprocessor, "create_processor", lambda maker: _Processor(maker.processor, min_tokens)
    )


def carry_openings(module: ModuleType) -> None:
    """FastDeploy drops the keys that it does not know."""
    from_dict, to_dict = module.Request.from_dict, module.Request.to_dict

    @functools.wraps(from_dict)
    def from_dict_with_opening(fields: dict[str, Any]) -> Any:
        request = from_dict(fields)
        setattr(request, _KEY, fields.get(_KEY, 0))
        return request

    @functools.wraps(to_dict)
    def to_dict_with_opening(request: Any) -> Any:
        return to_dict(request) | {_KEY: opening_of(request)}

    module.Request.from_dict = staticmethod(from_dict_with_opening)
    module.Request.to_dict = to_dict_with_opening
