"""These are the two ways in which we add to FastDeploy's objects."""

import functools
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any


def after_method(owner: Any, name: str, then: Callable[..., object]) -> None:
    """`then` follows each call of a class's method, with the instance and the call's arguments."""
    method = getattr(owner, name)

    @functools.wraps(method)
    def call(self: Any, *arguments: Any, **keywords: Any) -> Any:
        result = method(self, *arguments, **keywords)
        then(self, *arguments, **keywords)
        return result

    setattr(owner, name, call)


def override(target: Any, ours: object, *names: str) -> Any:
    """Give one object our methods of these names, and return those that it had."""
    theirs = SimpleNamespace(**{name: getattr(target, name) for name in names})
    vars(target).update({name: getattr(ours, name) for name in names})
    return theirs
