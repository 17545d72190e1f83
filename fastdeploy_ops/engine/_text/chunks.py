"""Tokenises a text of any length in bounded memory. A tokenizer needs hundreds of bytes a character."""

import bisect
from collections.abc import Iterator
from typing import Any

_CHUNK_CHARACTERS = 1 << 17
_MOST_CHUNK_CHARACTERS = 1 << 20
_LEAST_MARGIN = 1 << 11
# A tokenizer may put a space before each chunk, which moves the tokens of a run of one character by one.
_SHIFTS = 0, 1, -1


class Chunk:
    """The tokens of the characters from `start` to `end`."""

    def __init__(self, tokenizer: Any, text: str, start: int, end: int) -> None:
        # Unlike `encode`, this call releases the GIL.
        [self._encoding] = tokenizer.encode_batch([text[start:end]], add_special_tokens=False)
        self.start, self.end = start, end
        self.tokens: list[int] = self._encoding.ids

    def span(self, index: int) -> tuple[int, int]:
        """Return the range of the whole text's characters that a token came from."""
        first, last = self._encoding.token_to_chars(index)
        return self.start + first, self.start + last

    def between(self, first: int, last: int) -> range:
        """Return the indices of the tokens that start in this range of characters."""
        indices = range(len(self.tokens))
        low, high = (bisect.bisect_left(indices, (place, 0), key=self.span) for place in (first, last))
        return indices[low:high]

    def located(self, first: int, last: int) -> list[tuple[int, tuple[int, int]]]:
        """Return the tokens that start in this range, each with its span."""
        return [(self.tokens[index], self.span(index)) for index in self.between(first, last)]


def chunks_of(tokenizer: Any, text: str, longest_token: int) -> Iterator[tuple[Chunk, range]]:
    """Yield each chunk and the indices of its tokens that count, so that the caller can stop early.

    A chunk's first and last tokens may differ from those of the whole text. So chunks overlap by three
    margins, and two are joined only if they give the same tokens for the middle one.
    """
    margin = max(_LEAST_MARGIN, 4 * longest_token)
    size = max(_CHUNK_CHARACTERS, 8 * margin)
    chunk, done = Chunk(tokenizer, text, 0, size), 0
    while chunk.end < len(text):
        joint = chunk.end - 2 * margin
        if following := _following(tokenizer, text, chunk, joint, margin, size):
            yield chunk, chunk.between(done, joint)
            chunk, done = following, joint
            continue
        length = chunk.end - chunk.start
        if length >= max(_MOST_CHUNK_CHARACTERS, 2 * size):
            raise ValueError(
                f"expected text that the tokenizer can take in parts, got {length:,} characters without a "
                f"break, from character {chunk.start:,}"
            )
        chunk = Chunk(tokenizer, text, chunk.start, chunk.end + length)
    yield chunk, chunk.between(done, len(text) + 1)


def _following(tokenizer: Any, text: str, chunk: Chunk, joint: int, margin: int, size: int) -> Chunk | None:
    """Return a chunk that agrees with this one after the joint, if there is one."""
    before = chunk.between(joint - 2 * margin, joint - margin)
    expected = chunk.located(joint, joint + margin)
    if not (before and expected):
        return None
    boundary, _ = chunk.span(before[-1])
    for shift in _SHIFTS:
        following = Chunk(tokenizer, text, boundary + shift, joint + size)
        if following.located(joint, joint + margin) == expected:
            return following
    return None
