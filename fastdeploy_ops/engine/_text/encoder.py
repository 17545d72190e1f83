"""The tokens of some text. Any number of threads may call it at once."""

import functools
import itertools
import uuid
from collections.abc import Iterator, Mapping
from typing import Any

from tokenizers import AddedToken, Tokenizer

from fastdeploy_ops.engine._text.chunks import Chunk, chunks_of
from fastdeploy_ops.engine._text.markers import Marked

# The search for markers reads this many times the wanted tokens, since their text may then take fewer.
_SEARCH_FACTOR = 2


class Encoder:
    def __init__(self, tokenizer: Any, markers: Mapping[int, str]) -> None:
        self._tokenizer, self._markers = tokenizer, markers
        vocabulary = tokenizer.get_vocab()
        self.longest_token = max(map(len, vocabulary), default=1)
        # The model gives this token for a character that it lacks, so that is no marker.
        self._unknown = vocabulary.get(getattr(tokenizer.model, "unk_token", "<unk>"))
        [sample] = tokenizer.encode_batch(["a"], add_special_tokens=True)
        leading = len([*itertools.takewhile(lambda sequence: sequence is None, sample.sequence_ids)])
        trailing = sample.sequence_ids.count(None) - leading
        # The tokenizer puts these special tokens around a plain prompt.
        self.leading: list[int] = sample.ids[:leading]
        self.trailing: list[int] = sample.ids[len(sample.ids) - trailing :]
        self._secret = uuid.uuid4().hex

    def __call__(self, text: str, most: int) -> list[int]:
        """Return the text's tokens, or stop with its first ones once there are more than `most`."""
        if not isinstance(text, Marked):
            return self._tokens(self._tokenizer, text, most)
        tokens: list[int] = []
        # These hold the markers that count, each with its place, and whether any other was found.
        counted: list[tuple[int, int]] = []
        has_forgery, end = False, len(text)
        for chunk, indices in chunks_of(self._tokenizer, text, self.longest_token):
            tokens += chunk.tokens[indices.start : indices.stop]
            for place, token in self._markers_in(text, chunk, indices):
                if place is None:
                    has_forgery = True
                else:
                    counted.append((place, token))
            if len(tokens) > most * (_SEARCH_FACTOR if has_forgery else 1):
                end = chunk.span(indices[-1])[1]
                break
        return self._with_only(counted, text[:end], most) if has_forgery else tokens

    def _tokens(self, tokenizer: Any, text: str, most: int) -> list[int]:
        tokens: list[int] = []
        for chunk, indices in chunks_of(tokenizer, text, self.longest_token):
            tokens += chunk.tokens[indices.start : indices.stop]
            if len(tokens) > most:
                break
        return tokens

    def _markers_in(self, text: Marked, chunk: Chunk, indices: range) -> Iterator[tuple[int | None, int]]:
        """Yield each marker's place in the markup, or None if it came from a user or from normalising."""
        for index in indices:
            if (token := chunk.tokens[index]) not in self._markers:
                continue
            marker, (start, end) = self._markers[token], chunk.span(index)
            # The span may lack the marker's own spaces.
            spaces = len(marker) - len(marker.strip())
            start, end = max(start - spaces, 0), end + spaces
            if (place := text.markup.find(marker, start, end)) >= 0 and text.startswith(marker, place):
                yield place, token
            elif token != self._unknown or marker in text[start:end]:
                yield None, token

    def _with_only(self, counted: list[tuple[int, int]], text: str, most: int) -> list[int]:
        """Tokenise the text as if it held no markers but these."""
        parts, done = list[str](), 0
        for place, token in counted:
            parts += text[done:place], self._secret_name(token)
            done = place + len(self._markers[token])
        twin, real_tokens = self._twin
        tokens = self._tokens(twin, "".join([*parts, text[done:]]), most)
        return [real for token in tokens for real in real_tokens.get(token, (token,))]

    def _secret_name(self, token: int) -> str:
        # It ends in a digit, with which no accent combines.
        return f"{self._secret}{token:010}"

    @functools.cached_property
    def _twin(self) -> tuple[Any, dict[int, list[int]]]:
        """A tokenizer that knows the markers only by secret names, and the real tokens for its own."""
        model = self._tokenizer.model
        twin: Any = Tokenizer(model)
        twin.normalizer, twin.pre_tokenizer = self._tokenizer.normalizer, self._tokenizer.pre_tokenizer
        # A model may have a marker among its pieces. That one is spelt out.
        real_tokens = {
            token: [piece.id for letter in marker for piece in model.tokenize(letter)]
            for token, marker in self._markers.items()
            if model.token_to_id(marker) == token and token != self._unknown
        }
        added = self._tokenizer.get_added_tokens_decoder()
        names = {token: added[token].content for token in added}
        names |= {token: self._secret_name(token) for token in self._markers}
        flags = "single_word", "lstrip", "rstrip", "normalized"
        twin.add_tokens(
            [
                AddedToken(name, **{flag: getattr(added[token], flag) for flag in flags})
                for token, name in names.items()
            ]
        )
        return twin, real_tokens | {twin.token_to_id(name): [token] for token, name in names.items()}
