"""Guesses for speculative decoding: what followed the newest tokens when they came before."""

import sys

_LONGEST_NGRAM = 5


class NgramGuesser:
    """It keeps a request's tokens as a string, which Python searches at the speed of C."""

    def __init__(self) -> None:
        self._text = ""

    def guess(self, tokens: list[int], most: int) -> list[int]:
        """The longest n-gram wins, and then its earliest occurrence. `tokens` may only ever grow."""
        self._text += "".join(chr(token % sys.maxunicode) for token in tokens[len(self._text) :])
        for size in range(min(_LONGEST_NGRAM, len(tokens) - 1), 0, -1):
            if (start := self._text.find(self._text[-size:], 0, -1)) >= 0:
                return tokens[start + size : start + size + most]
        return []
