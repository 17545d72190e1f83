"""Tells the markers that a chat template writes from the same characters in a user's text.

A marker is an added token that gives a chat its structure. The template runs twice: on the messages as they
are, which gives the text, and on a disguised copy, in which only the template's markers can appear.
"""

import collections
import itertools
import json
import re
import sys
import unicodedata
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any

import jinja2

_TAG = re.compile(r"<[^<>]+>|\[/?[A-Z][A-Z_0-9]+\]")
# Some vocabularies have these as words.
_HTML = re.compile(
    r"</?([abipsu]|h[1-6r]|br|em|strong|su[bp]|code|pre|blockquote|[ou]l|li|div|span|img|html|body"
    r"|table|caption|t[dhr]|thead|tbody|tfoot)>"
)
_PUNCTUATION = re.compile(r"[^\w\s]")
_WORDS = re.compile(r"[^\W_]+([\s'-]+[^\W_]+)*")
_QUOTED = "data", "string"
# The stand-ins are letters without a case from here on, which neither `repr` nor a filter changes.
_FIRST_STAND_IN = 0xA000

# Takes a string and the markers that count in it, and returns what the template gets in its place.
Disguise = Callable[[str, Collection[str]], str]


class Marked(str):
    """Text in which a marker counts only where `markup`, a string of the same length, has it too."""

    markup: str

    def __new__(cls, text: str, markup: str | None = None) -> "Marked":
        marked = super().__new__(cls, text)
        marked.markup = str(text) if markup is None else markup
        return marked

    def __add__(self, other: str) -> "Marked":
        """Every marker in a plain string counts."""
        return Marked(super().__add__(other), self.markup + getattr(other, "markup", other))

    def part(self, start: int, end: int | None = None) -> "Marked":
        return Marked(self[start:end], self.markup[start:end])


def any_of(strings: Iterable[str]) -> str:
    """Return a pattern that finds the longest of the strings."""
    return "|".join(map(re.escape, sorted(strings, key=len, reverse=True))) or "(?!)"


def _literals(template: str) -> list[str]:
    """Return a template's text and quoted strings, without its code."""
    try:
        return [value for _, kind, value in jinja2.Environment().lex(template) if kind in _QUOTED]
    except jinja2.TemplateSyntaxError:
        return []  # The first chat reports it.


def _is_marker(token: Any, written: str) -> bool:
    text = token.content.strip()
    if token.special:
        return bool(token.content)
    # Words, spaces and single signs are vocabulary, even if the template's prose has them.
    if len(text) < 2 or _WORDS.fullmatch(text):
        return False
    return text in written or bool(_TAG.fullmatch(text) and not _HTML.fullmatch(text))


class Markers:
    def __init__(self, added: Mapping[int, Any], templates: Iterable[str]) -> None:
        written = "\0".join(itertools.chain.from_iterable(map(_literals, templates)))
        self.texts: dict[int, str] = {
            number: token.content for number, token in added.items() if _is_marker(token, written)
        }
        self._any = re.compile(any_of(self.texts.values()))
        # A disguise replaces each marker's first and last sign wherever they stand, so that neither joining
        # strings nor a template's filter can assemble one. A marker without a sign loses its first letter.
        signs = {text: _PUNCTUATION.findall(text) for text in self.texts.values()}
        self._signs = {sign for found in signs.values() for sign in found[:1] + found[-1:]}
        self._words = {text for text, found in signs.items() if not found}
        self._any_word = re.compile(any_of(self._words))

    def render(self, template: Callable[[Disguise], str]) -> Marked:
        """Run a template, which passes each of the user's strings through the function that it is given."""
        strings: list[str] = []

        def unchanged(string: str, trusted: Collection[str]) -> str:
            strings.extend(_split(string, trusted)[::2])
            return string

        text = template(unchanged)
        typed = "\0".join(strings)
        originals = {sign for sign in self._signs if sign in typed}
        originals |= {word[0] for word in self._words if word in typed}
        if not originals:
            return Marked(text)
        stand_ins = dict(zip(originals, _unused_letters({*text, *typed}), strict=False))
        markup = template(lambda string, trusted: self._disguised(string, trusted, stand_ins))
        revealed = markup
        for original, stand_in in stand_ins.items():
            # A template may escape what is not ASCII.
            escaped = json.dumps(stand_in).strip('"')
            if escaped not in text:
                markup, revealed = markup.replace(escaped, stand_in), revealed.replace(escaped, stand_in)
            revealed = revealed.replace(stand_in, original)
        if revealed == text:
            return Marked(text, markup)
        return self._aligned(text, Marked(revealed, markup), typed)

    def _disguised(self, string: str, trusted: Collection[str], stand_ins: Mapping[str, str]) -> str:
        def disguise(part: str) -> str:
            for sign in self._signs & stand_ins.keys():
                part = part.replace(sign, stand_ins[sign])
            return self._any_word.sub(lambda word: stand_ins[word[0][0]] + word[0][1:], part)

        parts = _split(string, trusted)
        parts[::2] = map(disguise, parts[::2])
        return "".join(parts)

    def _aligned(self, text: str, disguised: Marked, typed: str) -> Marked:
        """Mark the text of a template that has looked into the messages, and so took another path.

        If it is unclear who wrote a marker, the result is that of the disguised messages.
        """
        counted = collections.defaultdict(list)
        for found in self._any.finditer(disguised):
            counted[found[0]].append(disguised.markup.startswith(found[0], found.start()))
        verdicts: dict[str, Iterator[bool]] = {}
        for marker, count in collections.Counter(found[0] for found in self._any.finditer(text)).items():
            if count == len(counted[marker]):
                verdicts[marker] = iter(counted[marker])
            elif marker not in typed and all(counted[marker]):
                verdicts[marker] = itertools.repeat(True)
            elif not any(counted[marker]):
                verdicts[marker] = itertools.repeat(False)
            else:
                return disguised
        markup = self._any.sub(
            lambda found: found[0] if next(verdicts[found[0]]) else "\0" * len(found[0]), text
        )
        return Marked(text, markup)


def _split(string: str, trusted: Collection[str]) -> list[str]:
    """Return a user's text and the trusted markers in it, by turns."""
    return re.split(f"({any_of(trusted)})", string) if trusted else [string]


def _unused_letters(used: Collection[str]) -> Iterator[str]:
    for letter in map(chr, range(_FIRST_STAND_IN, sys.maxunicode + 1)):
        if letter not in used and unicodedata.category(letter) == "Lo":
            yield letter
    raise ValueError("expected text that lacks some of Unicode's letters, got them all")
