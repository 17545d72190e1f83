"""Argument checks for the classes written in Python, worded like those of the ops."""

import reprlib
from numbers import Integral, Real
from typing import Any, NoReturn

_BRIEF = reprlib.Repr()
_BRIEF.maxstring = _BRIEF.maxother = 120


def refuse(
    caller: str, argument: str, expected: str, got: Any, error: type[Exception] = ValueError
) -> NoReturn:
    raise error(f"{caller}: argument '{argument}': expected {expected}, got {_BRIEF.repr(got)}")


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
