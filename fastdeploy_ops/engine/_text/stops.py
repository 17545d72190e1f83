"""A request's stop sequences. A token costs a look-up for each of their lengths, however many they are."""

import bisect
from collections.abc import Iterable, Sequence

from fastdeploy_ops.engine._text.decoder import Decoder


class StopStrings:
    """Stop strings are looked for in the text, and left out of it."""

    def __init__(self, stops: Iterable[str]) -> None:
        self._all = {*stops}
        self._sorted, self._lengths = sorted(self._all), sorted({*map(len, self._all)})

    def __bool__(self) -> bool:
        return bool(self._all)

    def first_in(self, text: str, known: int) -> int | None:
        """Return the start of the earliest stop that ends after the first `known` characters."""
        places = (
            (at, size)
            for size in self._lengths
            for at in range(max(known + 1 - size, 0), len(text) + 1 - size)
        )
        return min((at for at, size in places if text[at : at + size] in self._all), default=None)

    def unfinished_in(self, text: str) -> int:
        """Return how many last characters could still grow into a stop."""
        for size in range(min(len(text), self._lengths[-1] - 1), 0, -1):
            end = text[-size:]
            after = bisect.bisect_right(self._sorted, end)
            if after < len(self._sorted) and self._sorted[after].startswith(end):
                return size
        return 0


class StopTokens:
    """Lists of ids, and strings with a special token, which the text never shows. Both are kept."""

    def __init__(self, ids: Iterable[Sequence[int]], strings: Sequence[str], decoder: Decoder | None) -> None:
        self._ids = {*map(tuple, ids)}
        self._lengths = {*map(len, self._ids)}
        self._strings, self._decoder = StopStrings(strings), decoder
        # A token has at least a byte, and the first may lose a space.
        self._most_tokens = 1 + max((len(string.encode()) for string in strings), default=0)

    def end(self, tokens: list[int], generated: int) -> bool:
        """Return whether the last token completes a stop, within the last `generated`."""
        if any(size <= generated and tuple(tokens[-size:]) in self._ids for size in self._lengths):
            return True
        if not (self._strings and self._decoder):
            return False
        newest = tokens[-min(self._most_tokens, generated) :]
        before, after = (self._decoder(run, keeps_special=True) for run in (newest[:-1], newest))
        known = len(before.rstrip("\N{REPLACEMENT CHARACTER}"))
        return self._strings.first_in(after, known) is not None
