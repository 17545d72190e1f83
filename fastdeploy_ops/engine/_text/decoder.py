"""The text of some tokens."""

import itertools
from collections.abc import Collection, Iterator
from typing import Any


class Decoder:
    """A tokenizer with byte fallback loses a whole run of bytes if one is invalid. This keeps the others."""

    def __init__(self, tokenizer: Any, special: Collection[int]) -> None:
        self._tokenizer, self._special = tokenizer, frozenset(special)
        ids = [tokenizer.token_to_id(f"<0x{byte:02X}>") for byte in range(256)]
        self._byte_ids: list[int] = [] if None in ids else ids
        self._bytes = {token: byte for byte, token in enumerate(self._byte_ids)}

    def __call__(self, tokens: list[int], keeps_special: bool = False) -> str:
        shown = tokens if keeps_special else [token for token in tokens if token not in self._special]
        return str(self._tokenizer.decode([*self._with_valid_bytes(shown)], skip_special_tokens=False))

    def _with_valid_bytes(self, tokens: list[int]) -> Iterator[int]:
        for are_bytes, run in itertools.groupby(tokens, self._bytes.__contains__):
            if are_bytes:
                valid = bytes(map(self._bytes.__getitem__, run)).decode(errors="replace").encode()
                yield from map(self._byte_ids.__getitem__, valid)
            else:
                yield from run
