"""Full pages, kept by the tokens that lead up to their end. The least recently used is evicted first."""

import hashlib
import itertools
from array import array
from collections import OrderedDict
from collections.abc import Iterable
from dataclasses import dataclass


@dataclass(slots=True)
class CachedPage:
    """A page that is not `ready` is still to be computed, by a pass that others may run before."""

    id: int
    key: bytes
    is_ready: bool
    users: int = 1


def root_key(salts: Iterable[str | None]) -> bytes:
    """Sequences share pages only if their keys have the same root."""
    return hashlib.sha256(ascii(sorted({*map(ascii, salts)})).encode()).digest()


def extend_keys(keys: list[bytes], root: bytes, tokens: list[int], pages: int, page_tokens: int) -> None:
    """A key is a strong hash, since a collision would give a request another's cache."""
    for page in range(len(keys), pages):
        contents = array("i", tokens[page * page_tokens : (page + 1) * page_tokens]).tobytes()
        keys.append(hashlib.sha256((keys[-1] if keys else root) + contents).digest())


class PrefixCache:
    def __init__(self) -> None:
        self._ids = itertools.count()
        self._pages: dict[bytes, CachedPage] = {}
        self._idle: OrderedDict[bytes, CachedPage] = OrderedDict()

    @property
    def pages(self) -> int:
        return len(self._pages)

    @property
    def idle_pages(self) -> int:
        return len(self._idle)

    def match(self, keys: Iterable[bytes]) -> list[CachedPage]:
        """Return the pages of these keys, up to the first miss."""
        pages = []
        for key in keys:
            page = self._pages.get(key)
            if page is None or not page.is_ready:
                break
            pages.append(page)
        return pages

    def acquire(self, pages: Iterable[CachedPage]) -> None:
        for page in pages:
            page.users += 1
            self._idle.pop(page.key, None)

    def add(self, key: bytes, is_ready: bool) -> CachedPage | None:
        """The new page has one user. None means that the key has a page already."""
        if key in self._pages:
            if key in self._idle:
                self._idle.move_to_end(key)
            return None
        self._pages[key] = page = CachedPage(next(self._ids), key, is_ready)
        return page

    def release(self, pages: list[CachedPage]) -> None:
        # A later page is useless without those before it, so it goes first.
        for page in reversed(pages):
            page.users -= 1
            if not page.users:
                self._idle[page.key] = page

    def evict(self) -> int:
        """Forget an idle page, and return its id."""
        key, page = self._idle.popitem(last=False)
        del self._pages[key]
        return page.id
