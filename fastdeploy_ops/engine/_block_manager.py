"""The scheduler's view of the cache: what a request needs, whether that fits, and what it can reuse."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from fastdeploy_ops.cache._blocks import blocks_for
from fastdeploy_ops.cache._ledger import FULL_RESIDUAL, Ledger
from fastdeploy_ops.engine._prefix_cache import CachedPage, PrefixCache, extend_keys
from fastdeploy_ops.engine._request import Request


@dataclass
class Budget:
    """The most blocks of each pool. Past `kept` full-precision ones, idle pages make way for new ones."""

    plain: int
    packed: int
    kept: int


class Need(NamedTuple):
    plain: int = 0
    packed: int = 0

    def plus(self, other: "Need") -> "Need":
        return Need(self.plain + other.plain, self.packed + other.packed)


class BlockManager:
    def __init__(self, plain: Ledger, packed: Ledger | None, budget: Budget, caches_prefixes: bool) -> None:
        self._plain, self._packed, self._budget = plain, packed, budget
        self._page_tokens, self._page_blocks = plain.block_size, plain.page_blocks
        self._caches_prefixes = caches_prefixes
        self._prefixes = PrefixCache(plain.blocks)
        # Blocks that the planned step will take as it runs.
        self._promised = Need()

    @property
    def idle_blocks(self) -> int:
        return self._prefixes.idle_pages * self._page_blocks

    def start_step(self) -> list[int]:
        """Return how many tokens each slot can add without a new block."""
        self._promised = Need()
        slack: list[int] = self._plain.slack.tolist()
        return slack

    def can_admit(self, request: Request, prefilling: Iterable[Request]) -> bool:
        """Whether all its tokens fit beside those of the prompts that have yet to be fed."""
        hits = self._hits(request)
        need = self._need_to_prefill(request, len(hits) * self._page_tokens)
        need = need.plus(Need(sum(not page.users for page in hits) * self._page_blocks))
        for other in prefilling:
            need = need.plus(self._need_to_prefill(other, other.fed))
        return self._fits(need)

    def admit(self, request: Request) -> None:
        if context := request.context:
            for ledger in self._ledgers_of(request):
                ledger.fork(context.slot, request.slot)
            request.fed = context.fed
        self.reuse_prefix(request)

    def reuse_prefix(self, request: Request) -> None:
        """Skip the next pages of a prefill, as far as the prefix cache has them."""
        if hits := self._hits(request):
            self._prefixes.acquire(hits)
            self._plain.append_pages(request.slot, np.stack([page.blocks for page in hits]))
            request.cached_pages += hits
            request.fed += len(hits) * self._page_tokens
            request.offered_pages = request.fed // self._page_tokens
            if request.admissions == 1:
                request.cached_tokens += len(hits) * self._page_tokens

    def most_tokens(self, request: Request) -> int:
        """The longest run of output that a 4-bit cache packs just as it would pack single tokens."""
        return max(FULL_RESIDUAL - self._plain.lengths.item(request.slot), 1)

    def has_room(self, request: Request, count: int) -> bool:
        return self._fits(self._need(request, count))

    def take(self, request: Request, count: int) -> None:
        """Get the blocks for `count` more tokens, even past the budget."""
        need = self._need(request, count)
        limit = min(self._budget.plain, self._budget.kept) - self._promised.plain - need.plain
        while need.plain and self._plain.blocks.used > limit and self._prefixes.idle_pages:
            self._prefixes.evict()
        if request.is_compressed and request.fed < max(request.prompt_length, request.watched_until):
            self._promised = self._promised.plus(need)
            return
        self._promised = self._promised.plus(Need(packed=need.packed))
        self._plain.reserve(request.slot, count)
        # A step writes all its keys before it reads any, so later requests of the same step can hit these.
        self._offer_pages(request, request.fed + count)

    def rewind(self, request: Request, count: int) -> None:
        """Drop the newest tokens, which are never packed ones."""
        ledger, slot = self._plain, request.slot
        lengths = ledger.head_lengths(slot) if slot in ledger.shortfalls else ledger.lengths.item(slot)
        ledger.truncate(slot, lengths - count)
        request.fed -= count

    def release(self, request: Request) -> None:
        self._offer_pages(request, request.fed)
        self._prefixes.release(request.cached_pages)
        for ledger in self._ledgers_of(request):
            ledger.truncate(request.slot, 0)
        request.fed, request.offered_pages, request.cached_pages = 0, 0, []

    def _ledgers_of(self, request: Request) -> list[Ledger]:
        return [self._plain, self._packed] if self._packed and request.is_quantized else [self._plain]

    def _is_cacheable(self, request: Request) -> bool:
        return self._caches_prefixes and not request.is_compressed and not request.context

    def _hits(self, request: Request) -> list[CachedPage]:
        first, inside = divmod(request.fed, self._page_tokens)
        if inside or not self._is_cacheable(request):
            return []
        # The last token must run, for its logits.
        end = (request.unscored.start if request.unscored else request.length - 1) // self._page_tokens
        extend_keys(request.page_keys, request.tokens, end, self._page_tokens)
        return self._prefixes.match(request.page_keys[first:end])

    def _offer_pages(self, request: Request, fed: int) -> None:
        end = min(fed, len(request.tokens)) // self._page_tokens
        if end <= request.offered_pages or not self._is_cacheable(request):
            return
        extend_keys(request.page_keys, request.tokens, end, self._page_tokens)
        for column in range(request.offered_pages, end):
            if page := self._prefixes.add(
                request.page_keys[column], self._plain.tables[request.slot][column]
            ):
                request.cached_pages.append(page)
        request.offered_pages = end

    def _fits(self, need: Need) -> bool:
        plain = self._plain.blocks.used - self.idle_blocks + self._promised.plain + need.plain
        packed = (self._packed.blocks.used if self._packed else 0) + self._promised.packed + need.packed
        return (not need.plain or plain <= self._budget.plain) and (
            not need.packed or packed <= self._budget.packed
        )

    def _need(self, request: Request, count: int) -> Need:
        if request.is_compressed and request.fed < request.prompt_length:
            return self._need_to_compress(request, count)
        plain = self._plain.most_blocks_for(request.slot, count)
        residual = self._plain.lengths.item(request.slot)
        if not request.is_quantized or residual < FULL_RESIDUAL:
            return Need(plain)
        return Need(plain, self._blocks(residual + count) + self._page_blocks)

    def _need_to_prefill(self, request: Request, cached: int) -> Need:
        fed = max(cached, request.context.length if request.context else 0)
        if request.is_compressed:
            return self._need_to_compress(request, request.length - fed)
        # A context's last page is copied.
        shared = fed - fed % self._page_tokens if request.context else fed
        return Need(self._blocks(request.length) - self._blocks(shared))

    def _need_to_compress(self, request: Request, count: int) -> Need:
        passing, staying = request.extra_tokens
        layers = self._plain.heads_shape[0]
        if request.context:
            # Its own press copies the context, and any request copies the last page.
            copied = request.context.length if request.pressing else self._page_tokens
            own, one_layer = self._blocks(count + staying), self._blocks(passing) // layers
            if request.is_quantized:
                return Need(own + one_layer, self._blocks(copied))
            return Need(own + one_layer + self._blocks(copied))
        if request.is_quantized:
            return Need(
                self._blocks(max(count, passing)) // layers + self._blocks(staying), self._blocks(count)
            )
        return Need(self._blocks(count + staying) + self._blocks(passing) // layers)

    def _blocks(self, tokens: int) -> int:
        return blocks_for(tokens, self._page_tokens) * self._page_blocks
