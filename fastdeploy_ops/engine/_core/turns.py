"""Lets one thread at a time drive the engine, while the others can still queue and abort requests.

Threading's conditions are written in Python, so Ctrl-C can leave their lock held. This is built on single
operations of a list and a queue instead, each of which happens whole or not at all.
"""

import contextlib
import queue
import threading
from collections.abc import Callable


class _Turn:
    def __init__(self) -> None:
        self.thread = threading.get_ident()
        self._has_ended = False
        self._listeners: list[queue.SimpleQueue[None]] = []

    def wait(self) -> None:
        listener: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._listeners.append(listener)
        if not self._has_ended:
            listener.get()

    def end(self) -> None:
        self._has_ended = True
        for listener in self._listeners:
            listener.put(None)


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
            while (current := self._line[0]) is not turn and waits:
                current.wait()
            if current is turn:
                work()
            self._end(turn)
        except BaseException:
            # Unlike `finally`, this also covers an interrupt while the turn ends.
            self._end(turn)
            raise
        return current is turn

    def wait(self) -> None:
        """Wait for the end of the present turn, if there is one."""
        if current := self._current():
            current.wait()

    def _current(self) -> _Turn | None:
        return next(iter(self._line), None)

    def _end(self, turn: _Turn) -> None:
        with contextlib.suppress(ValueError):
            self._line.remove(turn)
        turn.end()
