"""Reading the text files that users supply."""

from pathlib import Path


def read_text(path: Path) -> str:
    """With any line ends, and with or without a byte-order mark."""
    try:
        text = path.read_text("utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise ValueError(
            f"{path}, line {line}: expected UTF-8 text. Save the file in that encoding."
        ) from None
    if "\0" in text:
        raise ValueError(f"{path}: expected UTF-8 text, got zero bytes, as in UTF-16 or a binary file")
    return text
