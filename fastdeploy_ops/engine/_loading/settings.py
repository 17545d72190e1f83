"""Reads typed values from a checkpoint's JSON settings."""

import math
from typing import Any, NoReturn

from fastdeploy_ops.engine._loading.checkpoint import CheckpointError


class Settings:
    """A null counts as absent. Without a default, a setting is required."""

    def __init__(self, source: object, values: dict[str, Any]) -> None:
        self._source = source
        self.values = {name: value for name, value in values.items() if value is not None}

    def __contains__(self, name: str) -> bool:
        return name in self.values

    def get(self, name: str, default: Any = None) -> Any:
        return self.values.get(name, default)

    def refuse(self, name: str, expected: str) -> NoReturn:
        raise CheckpointError(f"{self._source}: {name}: expected {expected}, got {self.get(name)!r}")

    def require_absent(self, *names: str) -> None:
        """An empty value counts as absent too."""
        for name in names:
            if self.get(name):
                self.refuse(name, "none, since it is not supported")

    def count(self, name: str, default: int | None = None) -> int:
        value = self.get(name, default)
        return value if type(value) is int and value > 0 else self.refuse(name, "a positive integer")

    def integer(self, name: str, lowest: int) -> int:
        value = self.get(name)
        return (
            value
            if type(value) is int and value >= lowest
            else self.refuse(name, f"an integer, {lowest} or more")
        )

    def number(self, name: str, default: float | None = None) -> float:
        value = self.get(name, default)
        is_valid = type(value) in (int, float) and 0 < value < math.inf
        return float(value) if is_valid else self.refuse(name, "a positive number")

    def choice(self, name: str, *supported: Any, required: bool = False) -> Any:
        """The first choice is the default."""
        value = self.get(name, None if required else supported[0])
        return value if value in supported else self.refuse(name, " or ".join(map(repr, supported)))

    def section(self, name: str) -> "Settings":
        values = self.get(name, {})
        if not isinstance(values, dict):
            self.refuse(name, "an object")
        return Settings(f"{self._source}: {name}", values)
