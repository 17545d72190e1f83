"""The limits on what a caller passes, which are checked before a template or a tokenizer runs."""

from typing import Any

from fastdeploy_ops._checks import refuse

# This is 16 bytes a token for a window of a million. A template holds a few copies of its text.
MOST_BYTES = 1 << 24
# A few tokens of a vocabulary can stand for much text.
MOST_DECODED_BYTES = 1 << 25
# A list of this many ids takes about 160 MB.
MOST_TOKENS = 1 << 22
# A chat's list or dict takes memory even if it holds no text.
VALUE_BYTES = 16
MOST_DEPTH = 64


class Budget:
    """Counts the bytes of one prompt's text, and refuses the first that passes the limit."""

    def __init__(self, caller: str, argument: str, spent: int = 0) -> None:
        self.caller, self.argument, self.spent = caller, argument, spent

    def spend(self, size: int) -> None:
        self.spent += size
        if self.spent > MOST_BYTES:
            raise ValueError(
                f"{self.caller}: argument '{self.argument}': expected at most {MOST_BYTES:,} bytes of text, "
                f"got {self.spent:,} or more"
            )

    def take(self, text: Any) -> str:
        """Return the text once its type and size have been checked."""
        if not isinstance(text, str):
            refuse(self.caller, self.argument, "a string", text, TypeError)
        # The characters are counted first, since counting bytes makes a copy.
        self.spend(len(text))
        try:
            size = len(text.encode())
        except UnicodeEncodeError as error:
            refuse(self.caller, self.argument, "text without a lone surrogate", text[error.start :][:20])
        self.spend(size - len(text))
        return text
