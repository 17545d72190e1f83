"""Full pages, kept by the tokens that lead up to their end. The least recently used is evicted first."""

import hashlib
from array import array
from collections import OrderedDict
from collections.abc import Iterable
from dataclasses import dataclass

from fastdeploy_ops.cache._blocks import BlockIds, Blocks


@dataclass(slots=True)
class CachedPage:
    key: bytes
    blocks: BlockIds
    users: int = 1


def extend_keys(keys: list[bytes], tokens: list[int], pages: int, page_tokens: int) -> None:
    """A key is a strong hash, since a collision would give a request another's cache."""
    for page in range(len(keys), pages):
        own = array("i", tokens[page * page_tokens : (page + 1) * page_tokens]).tobytes()
        keys.append(hashlib.sha256(keys[-1] + own if keys else own).digest())


class PrefixCache:
    """It is one of the holders of each of its pages' blocks."""

    def __init__(self, blocks: Blocks) -> None:
        self._blocks = blocks
        self._pages: dict[bytes, CachedPage] = {}
        self._idle: OrderedDict[bytes, CachedPage] = OrderedDict()

    @property
    def idle_pages(self) -> int:
        return len(self._idle)

    def match(self, keys: Iterable[bytes]) -> list[CachedPage]:
        """The pages of these keys, up to the first miss."""
        pages = []
        for key in keys:
            if key not in self._pages:
                break
            pages.append(self._pages[key])
        return pages

    def acquire(self, pages: Iterable[CachedPage]) -> None:
        for page in pages:
            page.users += 1
            self._idle.pop(page.key, None)

    def add(self, key: bytes, blocks: BlockIds) -> CachedPage | None:
        """The page has one user. None means that the key has a page already."""
        if key in self._pages:
            if key in self._idle:
                self._idle.move_to_end(key)
            return None
        self._blocks.share(blocks)
        self._pages[key] = page = CachedPage(key, blocks.copy())
        return page

    def release(self, pages: list[CachedPage]) -> None:
        # A later page is useless without those before it, so it goes first.
        for page in reversed(pages):
            page.users -= 1
            if not page.users:
                self._idle[page.key] = page

    def evict(self) -> None:
        key, page = self._idle.popitem(last=False)
        del self._pages[key]
        self._blocks.release(page.blocks)
