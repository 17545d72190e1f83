"""For each layer, a request remembers the inputs of its earlier chunks, and which tokens are left."""

import enum
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import paddle
from paddle import Tensor

from fastdeploy_ops._arrays import Array, concatenate, where
from fastdeploy_ops.cache._blocks import Ints


class Inputs(NamedTuple):
    """These are the inputs of a layer's attention, before RoPE, with a row for each of the newest tokens."""

    q: Tensor | None = None
    k: Tensor | None = None
    hidden: Tensor | None = None

    @property
    def rows(self) -> int:
        return next((part.shape[0] for part in self if part is not None), 0)

    def part(self, start: int, end: int) -> "Inputs":
        return Inputs(*(None if part is None else part[start:end] for part in self))


def newest_of(runs: Sequence[Inputs], count: int | None = None) -> Inputs:
    """Copy the last `count` rows of consecutive runs, or all. A part that some run lacks is None."""
    skipped = 0 if count is None else sum(run.rows for run in runs) - count
    wanted = []
    for run in runs:
        if skipped < run.rows:
            wanted.append((run, max(skipped, 0)))
        skipped -= run.rows

    def joined(name: str) -> Tensor | None:
        parts = [(getattr(run, name), first) for run, first in wanted]
        if not parts or any(rows is None for rows, _ in parts):
            return None
        return concatenate([Array.of(rows)[first:] for rows, first in parts]).tensor()

    return Inputs(*map(joined, Inputs._fields))


class _Eviction(NamedTuple):
    keep: Array
    lengths: Ints  # From before it.
    fed: int


class Phase(enum.Enum):
    """A layer is PREFILLED from its last chunk until `Press.finish`."""

    PREFILLING = enum.auto()
    PREFILLED = enum.auto()
    DECODING = enum.auto()


@dataclass
class History:
    """Marks become indices only when something asks for those, which few presses do.

    Attributes:
        fed: The tokens that the layer has been given.
        held: Its longest head's tokens after the last chunk, while the prefill lasts.
        step_tokens: The tokens of the latest step, or 0 before the first.
        positions: Where the keys are rotated to, if not to their own rows.
    """

    fed: int = 0
    held: int = 0
    phase: Phase = Phase.PREFILLING
    step_tokens: int = 0
    chunks: list[Inputs] = field(default_factory=list)
    positions: Array | None = None
    _rows: Array | None = None
    _latest: _Eviction | None = None  # The one that left `_rows`, or that they have yet to go through.
    _is_applied: bool = True

    @property
    def has_evicted(self) -> bool:
        return self._latest is not None

    def note_eviction(self, keep: Array, lengths: Ints) -> None:
        if self.has_evicted:
            self._rows = self.rows(lengths, keep.place)
        self._latest, self._is_applied = _Eviction(keep, lengths, self.fed), False

    def rows(self, lengths: Ints, place: Any) -> Array:
        """Return each cached token's row in the prefill, [H, T]. Places past a head's end mean nothing."""
        places = Array.arange(int(lengths.max()), place)
        if self._latest is None:
            return Array.full((len(lengths), len(places)), places, place, paddle.int32)
        if not self._is_applied:
            self._apply(self._latest, len(places))
        assert self._rows is not None
        if added := self.fed - self._latest.fed:
            # Only chunks follow an eviction, and their heads are equally long.
            newest = Array.full((len(lengths), added), places[:added] + self._latest.fed, place)
            return concatenate([self._rows[:, : len(places) - added], newest], 1)
        return self._rows[:, : len(places)]

    def _apply(self, eviction: _Eviction, longest: int) -> None:
        width, place = int(eviction.lengths.max()), eviction.keep.place
        exists = Array.arange(width, place) < Array.from_host(eviction.lengths[:, None], place)
        order = where(exists, eviction.keep[:, :width].padded(1, width, True), 0).falling_order()[:, :longest]
        self._rows = order.copy() if self._rows is None else self._rows.take(order, 1)
        self.positions = None if self.positions is None else self.positions.take(order, 1)
        self._is_applied = True
