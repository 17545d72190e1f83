"""A built file ends with a checksum, which linkers and loaders ignore and which travels with the file."""

import hashlib
from pathlib import Path

_LABEL = b"\nsha256 "
_SIZE = len(_LABEL) + 64


def seal(path: Path) -> None:
    trailer = _trailer_for(path.read_bytes())
    with path.open("ab") as file:
        file.write(trailer)


def has_valid_seal(image: bytes) -> bool:
    return image[-_SIZE:] == _trailer_for(image[:-_SIZE])


def is_intact(path: Path) -> bool:
    try:
        return has_valid_seal(path.read_bytes())
    except OSError:
        return False


def _trailer_for(content: bytes) -> bytes:
    return _LABEL + hashlib.sha256(content).hexdigest().encode()
