"""Reading the text files that users supply, and writing files for them."""

import contextlib
import io
from collections.abc import Iterator
from pathlib import Path


def read_text(path: Path) -> str:
    return decoded(path, path.read_bytes())


def decoded(path: Path, content: bytes) -> str:
    """With any line ends, and with or without a byte-order mark."""
    try:
        text = io.TextIOWrapper(io.BytesIO(content), "utf-8-sig").read()
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise ValueError(
            f"{path}, line {line}: expected UTF-8 text. Save the file in that encoding."
        ) from None
    if "\0" in text:
        raise ValueError(f"{path}: expected UTF-8 text, got zero bytes, as in UTF-16 or a binary file")
    return text


@contextlib.contextmanager
def writing(path: Path) -> Iterator[None]:
    """Make a failure name the file. That of a full disk does not."""
    try:
        yield
    except OSError as error:
        raise OSError(error.errno, f"Cannot write {path}: {error.strerror or error}") from error
