"""Guesses from n-grams, for speculative decoding without a draft."""

import sys

_LONGEST_NGRAM = 5


class NgramProposer:
    """It guesses what followed the newest tokens when they came before.

    The longest n-gram wins, and then its earliest occurrence.
    """

    def __init__(self) -> None:
        self._tokens: dict[int, list[int]] = {}
        # Python searches a string at the speed of C.
        self._texts: dict[int, str] = {}

    def admit(self, slot: int, tokens: list[int]) -> None:
        self._tokens[slot], self._texts[slot] = list(tokens), _as_text(tokens)

    def release(self, slot: int) -> None:
        del self._tokens[slot], self._texts[slot]

    def propose(self, slot: int, drawn: list[int], most: int) -> list[int]:
        """Take the tokens that a step has drawn, and return up to `most` that are likely to follow."""
        tokens = self._tokens[slot]
        tokens += drawn
        text = self._texts[slot] = self._texts[slot] + _as_text(drawn)
        end = 0
        for size in range(1, min(_LONGEST_NGRAM, len(text) - 1) + 1):
            # A longer n-gram ends no earlier than a shorter one, so the searches add up to one pass.
            start = text.find(text[-size:], max(end - size, 0), -1)
            if start < 0:
                break
            end = start + size
        return tokens[end : end + most] if end else []


def _as_text(tokens: list[int]) -> str:
    return "".join([chr(token % sys.maxunicode) for token in tokens])
