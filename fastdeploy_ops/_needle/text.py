"""Names come from users, and must stay text in a terminal, a plot and a Markdown table."""

import re

# These are control characters, lone surrogates, and the marks that reverse the direction of what follows.
_UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff\u202a-\u202e\u2066-\u2069]")
# An underscore inside a word is no markup. GitHub makes links and emoji of `www.`, `:` and `@`.
_MARKUP = re.compile(r"[\\|$*<>`\[\]~&^{}:@]|(?<![^\W_])_|_(?![^\W_])|(?<=www)\.", re.IGNORECASE)


def printable(name: str) -> str:
    """Return the name on one line, with Python's escapes for the characters that a terminal would obey."""
    return _UNPRINTABLE.sub(lambda found: ascii(found[0])[1:-1], " ".join(name.split()))


def markdown(name: str) -> str:
    return _MARKUP.sub(r"\\\g<0>", printable(name))
