"""A press's parameters are dataclass fields that are checked whenever they are set."""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any

from fastdeploy_ops._checks import checked_integer, checked_number, refuse

# A check takes the class's name, the parameter's name and a value, and returns the value to store.
Check = Callable[[str, str, Any], Any]
REQUIRED = dataclasses.MISSING


def setting(default: Any, check: Check, *, keyword: bool = False) -> Any:
    """A default of None also allows None."""

    def check_unless_none(caller: str, name: str, value: Any) -> Any:
        return None if value is None and default is None else check(caller, name, value)

    return dataclasses.field(default=default, kw_only=keyword, metadata={"check": check_unless_none})


def integer(default: int | None, lowest: int = 0, highest: int = 2**29, *, keyword: bool = False) -> Any:
    return setting(default, partial(checked_integer, lowest=lowest, highest=highest), keyword=keyword)


def number(default: Any, lowest: float = 0, highest: float = 1e30) -> Any:
    return setting(default, partial(checked_number, lowest=lowest, highest=highest))


check_ratio = partial(checked_number, lowest=0, highest=1, below=True)


def ratio() -> Any:
    return setting(0.0, check_ratio)


def choice(*options: Any, keyword: bool = False) -> Any:
    """The first option is the default."""

    def check(caller: str, name: str, value: Any) -> Any:
        if not isinstance(value, str | int) or value not in options:
            refuse(caller, name, " or ".join(map(repr, options)), value)
        return value

    return setting(options[0], check, keyword=keyword)


def flag(default: bool, *, keyword: bool = False) -> Any:
    return choice(default, not default, keyword=keyword)


def instance(default: Any, expected: str, *kinds: type) -> Any:
    def check(caller: str, name: str, value: Any) -> Any:
        return value if isinstance(value, kinds) else refuse(caller, name, expected, value, TypeError)

    return setting(default, check)


def is_setting(press: Any, name: str) -> bool:
    field = getattr(press, "__dataclass_fields__", {}).get(name)
    return field is not None and "check" in field.metadata


def checked(press: Any, name: str, value: Any) -> Any:
    if not is_setting(press, name):
        return value
    return press.__dataclass_fields__[name].metadata["check"](type(press).__name__, name, value)
