"""A request's text as its tokens arrive, up to a stop string."""

import re

from fastdeploy_ops.engine._text.decoder import Decoder
from fastdeploy_ops.engine._text.stops import StopStrings

_INCOMPLETE = "\N{REPLACEMENT CHARACTER}"
# A character has at most four bytes, so later tokens cannot change the text of any but the last few.
_MOST_PENDING = 16


class Pieces(dict[int, str | None]):
    """Each token's text in the middle of a sentence, or None if that is not whole characters."""

    def __init__(self, decoder: Decoder | None, any_special: re.Pattern[str]) -> None:
        self.decoder, self.any_special = decoder, any_special

    def decode(self, tokens: list[int]) -> str:
        return self.decoder(tokens) if self.decoder else ""

    def __missing__(self, token: int) -> str | None:
        # A tokenizer may drop the space before the first word.
        alone = self.decode([token])
        piece = self.decode([token, token])[len(alone) :]
        self[token] = None if _INCOMPLETE in piece or _INCOMPLETE in alone else piece
        return self[token]


class Detokenizer:
    def __init__(self, pieces: Pieces, prompt: list[int], stops: StopStrings) -> None:
        self._pieces, self._stops = pieces, stops
        self._sent: list[str] = []
        self._unsent = ""
        # A token's text can depend on those before it, so new ones are decoded after some settled ones.
        self._settled, self._pending = prompt[-4:], list[int]()
        self.is_between_characters = not pieces.decoder

    def add(self, token: int, may_stop: bool) -> bool:
        """Return whether a stop string is complete."""
        piece = self._pieces[token]
        if piece == "":
            return False
        if piece is None or not self.is_between_characters:
            self._pending.append(token)
            piece = self._pending_text()
            self.is_between_characters = bool(piece) and not piece.endswith(_INCOMPLETE)
            if may_stop and self._cut_at_stop(piece):
                return True
            if self.is_between_characters:
                self._unsent, self._settled, self._pending = self._unsent + piece, self._pending, []
            elif len(self._pending) >= _MOST_PENDING:
                self._settle_older_tokens(piece)
        else:
            if self._stops and may_stop and self._cut_at_stop(piece):
                return True
            self._unsent += piece
            self._settled = [token]
        return False

    def note_sent(self, tokens: list[int]) -> None:
        """The caller has sent these tokens' pieces itself, from between two characters."""
        self._sent += filter(None, map(self._pieces.__getitem__, tokens))
        self._settled = next(([token] for token in reversed(tokens) if self._pieces[token]), self._settled)

    def take(self) -> str:
        """Return the new text, without an end that could still grow into a stop string."""
        text, self._unsent = self._unsent, ""
        if self._stops:
            held = self._stops.unfinished_in(text)
            text, self._unsent = text[: len(text) - held], text[len(text) - held :]
        self._sent.append(text)
        return text

    def finish(self) -> tuple[str, str]:
        """Return the rest of the text, and all of it."""
        rest = self._unsent + (self._pending_text() if self._pending else "")
        return rest, "".join(self._sent) + rest

    def _settle_older_tokens(self, piece: str) -> None:
        """Bytes that never make a whole character must not be decoded again at every token."""
        self._settled, self._pending = self._pending[-8:-4], self._pending[-4:]
        self._unsent += piece.removesuffix(self._pending_text())

    def _pending_text(self) -> str:
        decode = self._pieces.decode
        before, after = decode(self._settled), decode(self._settled + self._pending)
        # A prompt of token ids can end inside a character.
        return after[len(before if after.startswith(before) else before.rstrip(_INCOMPLETE)) :]

    def _cut_at_stop(self, piece: str) -> bool:
        text = self._unsent + piece
        if (at := self._stops.first_in(text, len(self._unsent))) is not None:
            self._unsent, self._pending = text[:at], []
        return at is not None
