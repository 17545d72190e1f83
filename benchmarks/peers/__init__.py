"""The rivals. Each module's `cases(batch)` yields our case's name, the peer's name and its call."""

from collections.abc import Callable

Call = Callable[[], object]
