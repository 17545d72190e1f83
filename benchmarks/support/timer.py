"""The timer measures our calls and their rivals' in wall-clock microseconds. It needs no framework."""

import itertools
import math
import statistics
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from typing import Any

Call = Callable[[], object]
RUNS = 5
# Three times Hopper's L2.
COLD_BYTES = 160 << 20
_MOST_COPIES = 8192
_LONG_CALL = 2000


class Turns:
    """Each call is the next of `calls`."""

    def __init__(self, calls: Iterable[Call]) -> None:
        self.calls = list(calls)
        self._turns = itertools.cycle(self.calls)

    def __call__(self) -> object:
        return next(self._turns)()


def microseconds(call: Call) -> float:
    start = time.perf_counter()
    call()
    return (time.perf_counter() - start) * 1e6


@dataclass
class Timer:
    """A framework gives the timer three functions.

    Attributes:
        wait: Returns when the device has done its work.
        capture: Puts a call into a CUDA graph, and gives the graph's replay.
        clone: Copies a tensor.
        is_cold: Whether `with_cold` takes effect.
    """

    wait: Call
    capture: Callable[[Call], AbstractContextManager[Call]]
    clone: Callable[[Any], Any]
    is_cold: bool = True

    def median(self, call: Call, repeats: int, runs: int = RUNS, before_run: Call = lambda: None) -> float:
        """A run is `repeats` calls and one wait. One more run warms up."""

        def run() -> None:
            for _ in range(repeats):
                call()
            self.wait()

        times = []
        for _ in range(1 + runs):
            before_run()
            times.append(microseconds(run) / repeats)
        return statistics.median(times[1:])

    def eager(self, call: Call) -> float:
        """Time back-to-back calls, enough to fill about 10 ms."""
        return self.median(call, min(max(int(10_000 / self.median(call, 1)), 1), 2000))

    def replayed(self, call: Call, calls: int = 20, replays: int = 10) -> float:
        # One long call is enough to hide the launch, and many would take seconds.
        if self.median(call, 1) > _LONG_CALL:
            calls = replays = 2
        elif isinstance(call, Turns):
            # Only whole rounds keep each input's uses equally far apart.
            rounds = len(call.calls) * math.ceil(calls / len(call.calls))
            calls, replays = rounds, math.ceil(calls * replays / rounds)

        def fill() -> None:
            for _ in range(calls):
                call()

        with self.capture(fill) as replay:
            return self.median(replay, replays) / calls

    def with_cold(self, calls: Sequence["partial[Any]"], cold: Sequence[Any], bytes_read: int) -> Turns:
        """Time the calls in turn, on so many copies of the tensors `cold` that each reuse misses L2."""
        copies = min(math.ceil(COLD_BYTES / bytes_read), _MOST_COPIES) if cold and self.is_cold else 1
        tensors = [{}, *({id(tensor): self.clone(tensor) for tensor in cold} for _ in range(copies - 1))]
        count = copies * math.ceil(len(calls) / copies)
        return Turns(_on_copies(calls[turn % len(calls)], tensors[turn % copies]) for turn in range(count))


def _on_copies(call: "partial[Any]", copies: dict[int, Any]) -> Call:
    keywords = {name: copies.get(id(value), value) for name, value in call.keywords.items()}
    return partial(call.func, *(copies.get(id(value), value) for value in call.args), **keywords)
