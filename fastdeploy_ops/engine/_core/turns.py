"""Lets threads take turns at something, such as driving the engine.

An interrupt at the wrong moment can leave one of threading's locks held for good. This is built on single
operations of a list and a queue instead, each of which happens whole or not at all.
"""

import contextlib
import queue
import threading
from collections.abc import Callable
from typing import TypeVar

Result = TypeVar("Result")

# A second interrupt can keep a turn from waking its waiters, so they also look for themselves.
_SECONDS_BETWEEN_LOOKS = 0.1


class _Turn:
    def __init__(self) -> None:
        self.thread = threading.get_ident()
        self.has_ended = False
        self.waiters: list[queue.SimpleQueue[None]] = []

    def wait(self) -> None:
        signal: queue.SimpleQueue[None] = queue.SimpleQueue()
        self.waiters.append(signal)
        while not self.has_ended:
            with contextlib.suppress(queue.Empty):
                signal.get(timeout=_SECONDS_BETWEEN_LOOKS)


class Turns:
    """Threads get their turns in the order in which they ask."""

    def __init__(self) -> None:
        self._line: list[_Turn] = []

    @property
    def is_mine(self) -> bool:
        current = self._current()
        return current is not None and current.thread == threading.get_ident()

    def run(self, work: Callable[[], None], *, waits: bool) -> bool:
        """Do the work in a turn. If another has the turn and it never `waits`, return False instead."""
        turn = _Turn()
        try:
            self._line.append(turn)
            while (current := self._current()) and current is not turn and waits:
                current.wait()
            if current is turn:
                work()
            turn.has_ended = True
        except BaseException:
            # No second interrupt can come before this assignment, and any thread can then do the rest.
            turn.has_ended = True
            raise
        finally:
            self._remove(turn)
        return current is turn

    def result_of(self, work: Callable[[], Result]) -> Result:
        """Do the work in a turn, which may be one that this thread has already."""
        if self.is_mine:
            return work()
        results = []
        self.run(lambda: results.append(work()), waits=True)
        return results[0]

    def wait(self) -> None:
        """Wait for the end of the present turn, if there is one."""
        if current := self._current():
            current.wait()

    def _current(self) -> _Turn | None:
        while (first := next(iter(self._line), None)) and first.has_ended:
            self._remove(first)
        return first

    def _remove(self, turn: _Turn) -> None:
        with contextlib.suppress(ValueError):
            self._line.remove(turn)
        for signal in turn.waiters:
            signal.put(None)
