"""Argument checks for the classes written in Python, worded like those of the ops."""

import difflib
import functools
import inspect
import reprlib
from collections.abc import Collection, Iterable
from numbers import Integral, Real
from typing import Any, NoReturn, TypeVar

_Class = TypeVar("_Class", bound=type[Any])
_BRIEF = reprlib.Repr()
_BRIEF.maxstring = _BRIEF.maxother = 120


def refuse(
    caller: str, argument: str, expected: str, got: Any, error: type[Exception] = ValueError
) -> NoReturn:
    raise error(f"{caller}: argument '{argument}': expected {expected}, got {_BRIEF.repr(got)}")


def suggestion(unknown: str, known: Iterable[str]) -> str:
    """A sentence to append, or nothing."""
    return "".join(f". Did you mean {name}?" for name in difflib.get_close_matches(unknown, [*known], 1))


def check_keywords(caller: str, given: Iterable[str], known: Collection[str], expected: str) -> None:
    for name in sorted(given):
        if name not in known:
            problem = f"expected {expected}, got an unknown keyword{suggestion(name, known)}"
            raise TypeError(f"{caller}: argument '{name}': {problem}")


def suggesting_keywords(cls: _Class) -> _Class:
    """Its constructor answers an unknown keyword with the nearest."""
    construct, known = cls.__init__, inspect.signature(cls).parameters

    @functools.wraps(construct)
    def checked(self: Any, *arguments: Any, **keywords: Any) -> None:
        check_keywords(cls.__name__, keywords, known, "one of its parameters")
        construct(self, *arguments, **keywords)

    cls.__init__ = checked
    return cls


def checked_integer(caller: str, argument: str, value: Any, lowest: int, highest: int = 2**31 - 1) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral):
        refuse(caller, argument, "an integer", value, TypeError)
    if not lowest <= int(value) <= highest:
        refuse(caller, argument, f"an integer from {lowest:,} to {highest:,}", value)
    return int(value)


def checked_number(
    caller: str, argument: str, value: Any, lowest: float, highest: float, *, below: bool = False
) -> float:
    """With `below`, `highest` itself is refused."""
    if not isinstance(value, Real):
        refuse(caller, argument, "a number", value, TypeError)
    if not lowest <= float(value) <= highest or (below and value == highest):
        end = f"below {highest:.2g}" if below else f"{highest:.2g}"
        refuse(caller, argument, f"a number from {lowest:.2g} to {end}", value)
    return float(value)
